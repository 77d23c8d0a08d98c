//! Transactions that span machines.

pub mod cluster_snapshot;
mod commit;
pub mod deadlock;
pub mod gate;
pub mod id;
mod modes;
mod own;
pub mod recovery;
mod savepoints;
mod seen;
mod transaction;
mod view;

pub use own::NAMING;
pub use seen::{Wait, add_wait};
pub use transaction::{Leasing, State, Transaction};
pub use view::{Tries, View};
