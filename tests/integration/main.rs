//! Tests of the built program against real Postgres servers. One plain Postgres is the oracle.

pub mod support;

mod cancel;
mod catalog;
mod copy;
mod ddl;
mod deadlock;
mod dev;
mod differential;
mod finish;
mod fixtures;
mod hazards;
mod limits;
mod login;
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
mod writes;
