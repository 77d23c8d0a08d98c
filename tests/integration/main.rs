//! Tests of the built program against real Postgres servers. One plain Postgres is the oracle.

pub mod support;

mod cancel;
mod copy;
mod ddl;
mod dev;
mod fixtures;
mod limits;
mod login;
mod outages;
mod pgbench;
mod placement;
mod protocol;
mod settings;
mod tls;
mod transactions;
mod writes;
mod differential;
mod random;
