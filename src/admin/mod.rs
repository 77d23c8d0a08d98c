//! What an operator sees: `keyway status`, metrics and health checks.

pub mod http;
pub mod status;
pub mod verify;
