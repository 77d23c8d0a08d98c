//! The Postgres protocol as bytes: frames, the few messages that Keyway looks inside, and COPY data.

pub mod array;
pub mod charset;
pub mod copy;
mod link;
pub mod nested;
pub mod oid;
mod reader;
pub mod request;
pub mod response;
pub mod row;
pub mod tag;

pub use link::{Frame, Link, put_body, put_frame, split_frame};
pub use reader::Reader;

/// The microseconds from 1970 to 2000, from which Postgres counts time in binary.
pub const POSTGRES_EPOCH: i64 = 946_684_800_000_000;
