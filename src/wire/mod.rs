//! The Postgres protocol as bytes: frames, the few messages that Keyway looks inside, and COPY data.

pub mod copy;
pub mod oid;
pub mod row;
