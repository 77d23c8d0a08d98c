//! COPY data. On the way in it is cut into rows, and only each row's key is decoded: machines get the client's own
//! bytes. On the way out it is written from DataRows.

mod binary;
mod encode;
mod key;
mod lines;
mod split;
#[cfg(test)]
mod tests;

pub use encode::{Encoder, append_field};
pub use key::KeyField;
pub use split::{Piece, Row, Splitter};

use crate::error::{Error, code};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Csv,
    Binary,
}

/// The options of a COPY statement that decide what its bytes mean.
#[derive(Clone, Debug)]
pub struct Dialect {
    pub format: Format,
    pub delimiter: u8,
    pub null: Vec<u8>,
    pub quote: u8,
    pub escape: u8,
    pub header: bool,
}

impl Dialect {
    /// Postgres's defaults. A statement that sets QUOTE but not ESCAPE sets both.
    pub fn new(format: Format) -> Self {
        let (delimiter, null) = if format == Format::Csv { (b',', "") } else { (b'\t', "\\N") };
        Self { format, delimiter, null: null.into(), quote: b'"', escape: b'"', header: false }
    }
}

/// What a scanner found at the start of the unread input.
enum Found {
    /// More input is needed. The scanner remembers how far it got, so a long row is read once.
    Incomplete,
    /// A header or a row of `length` bytes, of which `content` come before its line ending.
    Record { content: usize, length: usize },
    /// The data ends after `content` more bytes.
    End { content: usize },
    /// The two bytes that close binary data.
    Trailer,
}

fn bad_format(message: impl Into<String>) -> Error {
    Error::new(code::BAD_COPY_FORMAT, message)
}
