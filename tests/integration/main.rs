//! Tests of the built program against real Postgres servers. One plain Postgres is the oracle.

pub mod support;

mod bank;
mod cancel;
mod catalog;
mod commit_faults;
mod consistent;
mod copy;
mod ddl;
mod deadlock;
mod dev;
mod differential;
mod finish;
mod fixtures;
mod functions;
mod hazards;
mod ids;
mod limits;
mod login;
mod machines;
mod moves;
mod outages;
mod pgbench;
mod placement;
mod plans;
mod protocol;
mod random;
mod recovery;
mod sessions;
mod settings;
mod tls;
mod transactions;
mod unity;
mod verify;
mod writes;
