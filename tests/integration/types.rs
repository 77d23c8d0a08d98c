//! Users' types, whose OIDs differ between machines.
