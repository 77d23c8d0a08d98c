//! The harness that the tests and the benchmarks share.
//!
//! Four machines and the oracle start once, when first needed. A [`Cluster`] is one test's own database on each of
//! them, with its own proxy. Everything is stopped and deleted when this process ends, however it ends.

mod cluster;
mod commits;
mod databases;
mod login;
mod machines;
mod pauses;
mod ports;
mod process;
mod proxy;
mod raw;
mod relay;
mod released;
mod replica;
mod script;
mod sql;

pub use cluster::{Builder, Cluster};
pub use commits::{COMMIT_POINTS, COUNT_PREPARED, Told};
pub use login::{CONTROL, Login, PASSWORD, SUPERUSER, VERIFIER};
pub use machines::{Machines, postgres_program};
pub use pauses::Pauses;
pub use ports::Ports;
pub use process::{Finished, PATIENCE, Process, Scratch, current, keyway, wait_until};
pub use proxy::Proxy;
pub use raw::{GSS_REQUEST, Raw, SSL_REQUEST};
pub use relay::Relay;
pub use released::released;
pub use replica::Replica;
pub use script::{Format, Script};
pub use sql::{BACKEND, eventually, failure, interleaving, rows, run, sqlstate, value};
