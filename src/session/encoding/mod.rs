//! A client's encoding.

pub mod charsets;
pub mod inbound;
mod outbound;
