//! Functions and triggers that use sharded tables.
