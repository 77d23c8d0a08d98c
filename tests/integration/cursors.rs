//! SQL cursors.
