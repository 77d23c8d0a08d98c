//! Tests of the built program against real Postgres servers. One plain Postgres is the oracle.

pub mod support;

mod dev;
mod differential;
mod random;
