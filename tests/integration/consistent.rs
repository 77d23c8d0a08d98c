//! Reads that are never torn.
