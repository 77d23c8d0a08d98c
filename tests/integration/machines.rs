//! Adding, draining and removing machines, and rebalancing.
