//! What an operator sees: `keyway status` and its kin, the dashboard, metrics and health checks.

mod dashboard;
pub mod html;
pub mod http;
pub mod machines;
mod metric_help;
pub mod metrics;
mod overview;
pub mod publish;
pub mod restore_point;
pub mod status;
mod without_home;

use std::io::{ErrorKind, Write};

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::error::{Error, Result};

pub fn print<T: Serialize>(report: &T, json: bool, render: fn(&T) -> String) -> Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? } else { render(report) };
    match writeln!(std::io::stdout(), "{text}") {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(Error::internal(format!("cannot print: {cause}"))),
        _ => Ok(()),
    }
}

/// Columns of text; `None` if there are no rows.
pub fn grid<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Option<String> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    (!table.is_empty()).then(|| table.trim_fmt())
}
