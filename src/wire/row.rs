//! The body of a DataRow: a count, then each field behind its length, which is -1 for NULL.

use bytes::{BufMut, Bytes, BytesMut};

const COUNT_BYTES: usize = 2;
const NULL_LENGTH: i32 = -1;

/// The fields of a row, `None` for NULL. It stops early if the row is malformed.
#[derive(Clone, Debug)]
pub struct Fields<'a> {
    rest: &'a [u8],
    left: u16,
}

pub fn fields(body: &[u8]) -> Fields<'_> {
    match body.split_first_chunk() {
        Some((count, rest)) => Fields { rest, left: u16::from_be_bytes(*count) },
        None => Fields { rest: &[], left: 0 },
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Option<&'a [u8]>;

    fn next(&mut self) -> Option<Self::Item> {
        let left = self.left.checked_sub(1)?;
        let (length, rest) = self.rest.split_first_chunk()?;
        let (field, rest) = match i32::from_be_bytes(*length) {
            NULL_LENGTH => (None, rest),
            length => {
                let (field, rest) = rest.split_at_checked(usize::try_from(length).ok()?)?;
                (Some(field), rest)
            }
        };
        *self = Self { rest, left };
        Some(field)
    }
}

/// Appends a row's body, with no frame header.
pub fn put_row<'a>(out: &mut BytesMut, fields: impl IntoIterator<Item = Option<&'a [u8]>>) {
    let start = out.len();
    out.put_u16(0);
    let mut count = 0usize;
    for field in fields {
        put_field(out, field);
        count += 1;
    }
    out[start..start + COUNT_BYTES].copy_from_slice(&(count as u16).to_be_bytes());
}

pub fn put_field(out: &mut BytesMut, field: Option<&[u8]>) {
    out.put_i32(field.map_or(NULL_LENGTH, |bytes| bytes.len() as i32));
    out.put_slice(field.unwrap_or_default());
}

/// Appends the body of a row cut to its first `columns`.
pub fn put_prefix(out: &mut BytesMut, body: &[u8], columns: usize) {
    let mut fields = fields(body);
    let all = fields.rest;
    let count = fields.by_ref().take(columns).count();
    out.put_u16(count as u16);
    out.put_slice(&all[..all.len() - fields.rest.len()]);
}

/// The same as a copy of its own.
pub fn prefix(body: &[u8], columns: usize) -> Bytes {
    let mut copy = BytesMut::with_capacity(body.len());
    put_prefix(&mut copy, body, columns);
    copy.freeze()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIELDS: [Option<&[u8]>; 4] = [Some(b"ab"), None, Some(b""), Some(b"c")];
    const BODY: &[u8] = b"\0\x04\0\0\0\x02ab\xff\xff\xff\xff\0\0\0\0\0\0\0\x01c";

    #[test]
    fn writes_and_reads_a_row() {
        let mut out = BytesMut::from("before");
        put_row(&mut out, FIELDS);
        assert_eq!(out, [b"before", BODY].concat());
        assert!(fields(BODY).eq(FIELDS));
    }

    #[test]
    fn cuts_a_row_to_any_width() {
        for columns in 0..6 {
            let (mut cut, mut expected) = (BytesMut::new(), BytesMut::new());
            put_prefix(&mut cut, BODY, columns);
            put_row(&mut expected, FIELDS.into_iter().take(columns));
            assert_eq!(cut, expected);
        }
    }

    #[test]
    fn stops_at_a_malformed_field() {
        for end in 0..BODY.len() {
            let read: Vec<_> = fields(&BODY[..end]).collect();
            assert!(read.len() < FIELDS.len() && FIELDS.starts_with(&read));
        }
        assert_eq!(fields(b"\0\x01\xff\xff\xff\xfe").count(), 0);
    }
}
