//! Transactions that span machines.

mod commit;
pub mod deadlock;
pub mod id;
pub mod recovery;
mod transaction;

pub use transaction::{State, Transaction};
