//! Copies a value in binary form, changing the type OIDs and the plain values that are inside it.

use bytes::{BufMut, BytesMut};

use super::Reader;
use crate::error::{Error, Result, code};

const MAX_NESTING: usize = 32;

/// What a type's binary form is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The same bytes on any machine and in any encoding.
    Fixed,
    /// Characters in the client's encoding, perhaps behind a small version number.
    Text,
    Unknown,
    Array,
    Composite,
    /// With the type of its bounds.
    Range(u32),
    /// With the type of its ranges.
    Multirange(u32),
}

pub trait Rewriter {
    fn layout(&self, type_oid: u32) -> Layout;

    /// For an OID found in a value: the one to write, and the one that `layout` knows.
    fn retype(&self, type_oid: u32) -> (u32, u32) {
        (type_oid, type_oid)
    }

    /// Appends a value that holds no others.
    fn leaf(&self, value: &[u8], _layout: Layout, out: &mut BytesMut) -> Result<()> {
        out.put_slice(value);
        Ok(())
    }
}

/// Appends a value behind its length, which is filled in afterwards.
pub fn put_sized(out: &mut BytesMut, value: impl FnOnce(&mut BytesMut) -> Result<()>) -> Result<()> {
    let start = out.len();
    out.put_u32(0);
    value(out)?;
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

/// A malformed value gives a protocol violation.
pub fn rewrite(value: &[u8], type_oid: u32, rewriter: &impl Rewriter, out: &mut BytesMut) -> Result<()> {
    rewrite_at(0, value, type_oid, rewriter, out)
}

fn rewrite_at(depth: usize, value: &[u8], type_oid: u32, rewriter: &impl Rewriter, out: &mut BytesMut) -> Result<()> {
    if depth > MAX_NESTING {
        return Err(Error::new(code::TOO_COMPLEX, "a binary value is nested too deeply"));
    }
    let (mut reader, layout) = (Reader(value), rewriter.layout(type_oid));
    let retype = |reader: &mut Reader<'_>, out: &mut BytesMut| -> Result<u32> {
        let (written, known) = rewriter.retype(reader.u32()?);
        out.put_u32(written);
        Ok(known)
    };
    let header = match layout {
        Layout::Fixed | Layout::Text | Layout::Unknown => return rewriter.leaf(value, layout, out),
        Layout::Array => 8,
        Layout::Composite | Layout::Multirange(_) => 4,
        Layout::Range(_) => 1,
    };
    out.put_slice(reader.bytes(header)?);
    let common_type = match layout {
        Layout::Array => {
            let element = retype(&mut reader, out)?;
            out.put_slice(reader.bytes(8 * Reader(value).u32()? as usize)?);
            Some(element)
        }
        Layout::Range(inner) | Layout::Multirange(inner) => Some(inner),
        _ => None,
    };
    while !reader.0.is_empty() {
        let member_type = common_type.map_or_else(|| retype(&mut reader, out), Ok)?;
        match reader.value()? {
            Some(member) => put_sized(out, |out| rewrite_at(depth + 1, member, member_type, rewriter, out))?,
            None => out.put_i32(-1),
        }
    }
    Ok(())
}
