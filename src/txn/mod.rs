//! Transactions that span machines.

mod commit;
pub mod deadlock;
mod gate;
pub mod id;
mod modes;
pub mod moment;
mod own;
pub mod recovery;
mod savepoints;
mod transaction;

pub use gate::View;
pub use own::NAMING;
pub use transaction::{State, Transaction};
