//! Transactions that span machines.

pub mod deadlock;
pub mod id;
pub mod recovery;
