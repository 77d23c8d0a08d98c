//! Decodes one field of a row, as Postgres would.

use memchr::memchr2;

use super::{Dialect, Format, bad_format};
use crate::error::Result;
use crate::wire::row::fields;

/// Where the key is in each row, and the CSV options that name its column.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyField {
    pub position: usize,
    pub force_not_null: bool,
    pub force_null: bool,
}

impl KeyField {
    /// `row` has no line ending. `scratch` holds the value only if it had escapes or quotes.
    pub fn read<'a>(self, dialect: &Dialect, row: &'a [u8], scratch: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>> {
        scratch.clear();
        match dialect.format {
            Format::Text => Ok(self.read_text(dialect, row, scratch)),
            Format::Csv => self.read_csv(dialect, row, scratch),
            Format::Binary => Ok(fields(row).nth(self.position).flatten()),
        }
    }

    fn read_text<'a>(self, dialect: &Dialect, mut row: &'a [u8], scratch: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        for _ in 0..self.position {
            row = split_text(row, dialect.delimiter).1?;
        }
        let (raw, _) = split_text(row, dialect.delimiter);
        if raw == dialect.null {
            return None;
        }
        if !raw.contains(&b'\\') {
            return Some(raw);
        }
        unescape(raw, scratch);
        Some(scratch)
    }

    fn read_csv<'a>(self, dialect: &Dialect, mut row: &'a [u8], scratch: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>> {
        for _ in 0..self.position {
            let end = walk_csv(dialect, row, |_| {})?;
            let Some(rest) = row.get(end + 1..) else { return Ok(None) };
            row = rest;
        }
        let raw = &row[..walk_csv(dialect, row, |_| {})?];
        if !raw.contains(&dialect.quote) {
            return Ok((raw != dialect.null || self.force_not_null).then_some(raw));
        }
        walk_csv(dialect, raw, |data| scratch.extend_from_slice(data))?;
        Ok((*scratch != dialect.null || !self.force_null).then_some(scratch))
    }
}

/// The first field, still escaped, and what follows its delimiter.
fn split_text(row: &[u8], delimiter: u8) -> (&[u8], Option<&[u8]>) {
    let mut at = 0;
    while let Some(offset) = memchr2(delimiter, b'\\', &row[at..]) {
        at += offset;
        if row[at] == delimiter {
            return (&row[..at], Some(&row[at + 1..]));
        }
        if at + 1 == row.len() {
            // Postgres drops a backslash that has nothing to escape.
            return (&row[..at], None);
        }
        at += 2;
    }
    (row, None)
}

fn unescape(mut raw: &[u8], out: &mut Vec<u8>) {
    loop {
        let (byte, rest) = match raw {
            [b'\\', b'0'..=b'7', ..] => number(&raw[1..], 8, 3),
            [b'\\', b'x', digit, ..] if digit.is_ascii_hexdigit() => number(&raw[2..], 16, 2),
            [b'\\', b'b', rest @ ..] => (0x08, rest),
            [b'\\', b't', rest @ ..] => (b'\t', rest),
            [b'\\', b'n', rest @ ..] => (b'\n', rest),
            [b'\\', b'v', rest @ ..] => (0x0b, rest),
            [b'\\', b'f', rest @ ..] => (0x0c, rest),
            [b'\\', b'r', rest @ ..] => (b'\r', rest),
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => (*byte, rest),
            [] => return,
        };
        out.push(byte);
        raw = rest;
    }
}

/// The low byte of the number that starts `text`, and the text after it.
fn number(text: &[u8], radix: u32, max_digits: usize) -> (u8, &[u8]) {
    let digits = text.iter().take(max_digits).map_while(|&byte| char::from(byte).to_digit(radix));
    let (value, length) = digits.fold((0, 0), |(value, length), digit| (value * radix + digit, length + 1));
    (value as u8, &text[length..])
}

/// Hands the first field's data to `data`, and returns where the field ends. Quotes may open and close anywhere in it.
fn walk_csv(dialect: &Dialect, row: &[u8], mut data: impl FnMut(&[u8])) -> Result<usize> {
    let Dialect { delimiter, quote, escape, .. } = *dialect;
    let mut at = 0;
    loop {
        let end = memchr2(delimiter, quote, &row[at..]).map_or(row.len(), |offset| at + offset);
        data(&row[at..end]);
        if row.get(end) != Some(&quote) {
            return Ok(end);
        }
        at = end + 1;
        loop {
            let offset = memchr2(quote, escape, &row[at..]);
            let end = at + offset.ok_or_else(|| bad_format("unterminated CSV quoted field"))?;
            data(&row[at..end]);
            at = end + 1;
            if row[end] == escape && row.get(at).is_some_and(|&next| next == quote || next == escape) {
                data(&row[at..=at]);
                at += 1;
            } else if row[end] == quote {
                break;
            } else {
                data(&[escape]);
            }
        }
    }
}
