//! Finds where the header or a row of binary COPY data ends.

use super::{Found, bad_format};
use crate::error::Result;

const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";
const WITH_OIDS: i32 = 1 << 16;

pub fn scan_header(input: &[u8], last: bool) -> Result<Found> {
    const UNRECOGNIZED: &str = "COPY file signature not recognized";
    const NO_LENGTH: &str = "invalid COPY file header (missing length)";
    let Some((signature, rest)) = input.split_at_checked(SIGNATURE.len()) else { return short(last, UNRECOGNIZED) };
    if signature != SIGNATURE {
        return Err(bad_format(UNRECOGNIZED));
    }
    match int_at(rest, 0) {
        None => return short(last, "invalid COPY file header (missing flags)"),
        Some(flags) if flags & WITH_OIDS != 0 => return Err(bad_format("invalid COPY file header (WITH OIDS)")),
        Some(flags) if flags >> 16 != 0 => return Err(bad_format("unrecognized critical flags in COPY file header")),
        Some(_) => {}
    }
    let Some(extension) = int_at(rest, 4) else { return short(last, NO_LENGTH) };
    let length = SIGNATURE.len() + 8 + usize::try_from(extension).map_err(|_| bad_format(NO_LENGTH))?;
    if input.len() < length {
        return short(last, "invalid COPY file header (wrong length)");
    }
    Ok(Found::Record { content: length, length })
}

#[derive(Default)]
pub struct TupleScanner {
    /// Bytes after the count, and fields, of the current row that have been passed.
    bytes: usize,
    fields: i16,
}

impl TupleScanner {
    /// `input` starts at the row's first byte. With `last`, nothing follows it.
    pub fn scan(&mut self, input: &[u8], last: bool) -> Result<Found> {
        const CUT_OFF: &str = "unexpected EOF in COPY data";
        // Postgres needs no trailer, and overlooks half of one.
        let Some((count, rest)) = input.split_first_chunk() else {
            return Ok(if last { Found::End { content: 0 } } else { Found::Incomplete });
        };
        let count = match i16::from_be_bytes(*count) {
            -1 => return Ok(Found::Trailer),
            count @ ..-1 => return Err(bad_format(format!("row field count is {count}"))),
            count => count,
        };
        while self.fields < count {
            let size = match int_at(rest, self.bytes) {
                None => return short(last, CUT_OFF),
                Some(..-1) => return Err(bad_format("invalid field size")),
                Some(size) => 4 + usize::try_from(size).unwrap_or(0),
            };
            if rest.len() - self.bytes < size {
                return short(last, CUT_OFF);
            }
            self.bytes += size;
            self.fields += 1;
        }
        let length = 2 + std::mem::take(self).bytes;
        Ok(Found::Record { content: length, length })
    }
}

fn int_at(bytes: &[u8], at: usize) -> Option<i32> {
    bytes.get(at..)?.first_chunk().copied().map(i32::from_be_bytes)
}

fn short(last: bool, message: &str) -> Result<Found> {
    if last { Err(bad_format(message)) } else { Ok(Found::Incomplete) }
}
