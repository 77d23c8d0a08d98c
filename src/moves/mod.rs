//! Moving logical shards between live machines.

pub mod balance;
