//! Writes fields as COPY TO does.

use bytes::{BufMut, BytesMut};

use super::{Dialect, Format};
use crate::wire::row::{fields, put_field};

pub struct Encoder {
    dialect: Dialect,
    force_quote: Vec<bool>,
}

impl Encoder {
    /// Columns past the end of `force_quote` are not forced, so an empty one suits a header line.
    pub fn new(dialect: Dialect, force_quote: Vec<bool>) -> Self {
        Self { dialect, force_quote }
    }

    /// Appends one row, given the body of a DataRow: binary for `Format::Binary`, otherwise text.
    pub fn encode(&self, data_row_body: &[u8], out: &mut BytesMut) {
        let dialect = &self.dialect;
        if dialect.format == Format::Binary {
            return out.put_slice(data_row_body);
        }
        let one_column = data_row_body.starts_with(&[0, 1]);
        for (column, field) in fields(data_row_body).enumerate() {
            if column > 0 {
                out.put_u8(dialect.delimiter);
            }
            match field {
                None => out.put_slice(&dialect.null),
                Some(value) if dialect.format == Format::Text => put_text(dialect, value, out),
                Some(value) => {
                    let like_end_marker = one_column && value == b"\\.";
                    put_csv(dialect, value, like_end_marker || self.force_quote.get(column) == Some(&true), out);
                }
            }
        }
        out.put_u8(b'\n');
    }
}

/// Copies a row or header line from the splitter, with `value` as one more last field.
pub fn append_field(dialect: &Dialect, row: &[u8], value: &[u8], out: &mut BytesMut) {
    if dialect.format == Format::Binary {
        let (count, rest) = row.split_first_chunk().unwrap_or((&[0, 0], &[]));
        out.put_u16(u16::from_be_bytes(*count).wrapping_add(1));
        out.put_slice(rest);
        return put_field(out, Some(value));
    }
    let ends_in_escape = |text: &[u8]| {
        dialect.format == Format::Text && text.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1
    };
    let mut content = row;
    for ending in [b"\n", b"\r"] {
        content = content.strip_suffix(ending).filter(|before| !ends_in_escape(before)).unwrap_or(content);
    }
    // Postgres drops a backslash at the very end of the data. Kept, it would escape the new delimiter.
    out.put_slice(&content[..content.len() - usize::from(ends_in_escape(content))]);
    out.put_u8(dialect.delimiter);
    match value {
        _ if dialect.format == Format::Csv => put_csv(dialect, value, false, out),
        // The NULL marker is matched before escapes are read, so another spelling keeps the value.
        [first, rest @ ..] if value == dialect.null => {
            out.put_slice(&[b'\\', b'0' + (first >> 6), b'0' + (first >> 3 & 7), b'0' + (first & 7)]);
            put_text(dialect, rest, out);
        }
        _ => put_text(dialect, value, out),
    }
    out.put_slice(&row[content.len()..]);
}

fn put_text(dialect: &Dialect, value: &[u8], out: &mut BytesMut) {
    put_escaped(value, out, |byte| match byte {
        0x08..=0x0d => Some([b'\\', b"btnvfr"[usize::from(byte - 0x08)]]),
        _ => (byte == b'\\' || byte == dialect.delimiter).then_some([b'\\', byte]),
    });
}

fn put_csv(dialect: &Dialect, value: &[u8], force_quote: bool, out: &mut BytesMut) {
    let Dialect { delimiter, quote, escape, .. } = *dialect;
    let special = |&byte: &u8| byte == delimiter || byte == quote || byte == b'\n' || byte == b'\r';
    if !(force_quote || value == dialect.null || value.iter().any(special)) {
        return out.put_slice(value);
    }
    out.put_u8(quote);
    put_escaped(value, out, |byte| (byte == quote || byte == escape).then_some([escape, byte]));
    out.put_u8(quote);
}

fn put_escaped(value: &[u8], out: &mut BytesMut, escaped: impl Fn(u8) -> Option<[u8; 2]>) {
    let mut start = 0;
    for (at, &byte) in value.iter().enumerate() {
        if let Some(pair) = escaped(byte) {
            out.put_slice(&value[start..at]);
            out.put_slice(&pair);
            start = at + 1;
        }
    }
    out.put_slice(&value[start..]);
}
