//! Transactions that span machines.

mod commit;
pub mod deadlock;
pub mod id;
mod modes;
pub mod recovery;
mod savepoints;
mod transaction;

pub use transaction::{State, Transaction};
