//! What an operator sees: `keyway status`, `keyway verify`, metrics and health checks.

pub mod http;
pub mod status;
pub mod verify;

use std::io::{ErrorKind, Write};

use serde::Serialize;

use crate::error::{Error, Result};

fn print<T: Serialize>(report: &T, json: bool, render: fn(&T) -> String) -> Result<()> {
    let text = match json {
        true => serde_json::to_string_pretty(report).map_err(|cause| Error::internal(cause.to_string()))?,
        false => render(report),
    };
    match writeln!(std::io::stdout(), "{text}") {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(Error::internal(format!("cannot print: {cause}"))),
        _ => Ok(()),
    }
}
