//! Comparing, merging and adding the rows that machines return, exactly as Postgres would.
//!
//! Rows are bodies of DataRows. Values that are compared or added are in binary format, which no setting changes.

mod group;
mod key;
mod kway;
mod numeric;
#[cfg(test)]
mod tests;
mod typed;

pub use group::{Combine, Groups};
pub use key::{Comparable, SortKey, encode_key};
pub use kway::KWay;
pub use typed::{TypedMerge, type_merge};

use crate::error::{Error, Result};
use crate::wire::row::fields;

fn field(row: &[u8], column: usize) -> Result<Option<&[u8]>> {
    fields(row)
        .nth(column)
        .ok_or_else(|| Error::protocol(format!("a machine sent a row with no column {}", column + 1)))
}

fn fixed<const N: usize>(value: &[u8]) -> Result<[u8; N]> {
    value.try_into().map_err(|_| malformed())
}

fn malformed() -> Error {
    Error::protocol("a machine sent a value that does not fit its type")
}
