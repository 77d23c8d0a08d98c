//! Connections to the machines.

mod dial;

pub use dial::{Dialer, Stream};
