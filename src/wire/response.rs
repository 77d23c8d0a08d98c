//! Messages towards a client: read from machines, written to clients.

use bytes::{BufMut, Bytes, BytesMut};

use super::request::{Formats, put_string};
use super::{Reader, put_body, put_frame, tag};
use crate::error::{Error, Result};

/// One column of a RowDescription.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub name: Vec<u8>,
    pub table: u32,
    pub column: u16,
    pub type_oid: u32,
    pub size: u16,
    pub modifier: u32,
}

impl Field {
    pub fn new(name: &str, type_oid: u32, size: i16) -> Self {
        Self { name: name.into(), table: 0, column: 0, type_oid, size: size as u16, modifier: u32::MAX }
    }

    pub fn read_all(body: &[u8]) -> Result<Vec<Self>> {
        let mut reader = Reader(body);
        let field = |reader: &mut Reader<'_>| {
            let (name, table, column) = (reader.string()?.to_vec(), reader.u32()?, reader.u16()?);
            let field =
                Self { name, table, column, type_oid: reader.u32()?, size: reader.u16()?, modifier: reader.u32()? };
            reader.u16().map(|_format| field)
        };
        (0..reader.u16()?).map(|_| field(&mut reader)).collect()
    }
}

pub fn row_description(out: &mut BytesMut, fields: &[Field], formats: Formats<'_>) {
    put_frame(out, tag::ROW_DESCRIPTION, |out| {
        out.put_u16(fields.len() as u16);
        for (index, field) in fields.iter().enumerate() {
            put_string(out, &field.name);
            out.put_u32(field.table);
            out.put_u16(field.column);
            out.put_u32(field.type_oid);
            out.put_u16(field.size);
            out.put_u32(field.modifier);
            out.put_u16(formats.is_binary(index).into());
        }
    });
}

/// Copies a RowDescription, changing each column's type and dropping its table, whose OID only that machine knows.
pub fn retyped_row_description(out: &mut BytesMut, body: &[u8], retype: impl Fn(u32) -> u32) -> Result<()> {
    put_body(out, tag::ROW_DESCRIPTION, body);
    let mut reader = Reader(body);
    for _ in 0..reader.u16()? {
        reader.string()?;
        reader.bytes(6)?;
        let at = out.len() - reader.0.len();
        out[at - 6..at].fill(0);
        let type_oid = retype(reader.u32()?);
        out[at..at + 4].copy_from_slice(&type_oid.to_be_bytes());
        reader.bytes(8)?;
    }
    Ok(())
}

pub fn read_parameter_types(body: &[u8]) -> Result<Vec<u32>> {
    let mut reader = Reader(body);
    (0..reader.u16()?).map(|_| reader.u32()).collect()
}

pub fn parameter_description(out: &mut BytesMut, types: &[u32]) {
    put_frame(out, tag::PARAMETER_DESCRIPTION, |out| {
        out.put_u16(types.len() as u16);
        types.iter().for_each(|&oid| out.put_u32(oid));
    });
}

pub fn parameter_status(out: &mut BytesMut, name: &str, value: &str) {
    put_frame(out, tag::PARAMETER_STATUS, |out| {
        put_string(out, name.as_bytes());
        put_string(out, value.as_bytes());
    });
}

#[derive(Clone, Copy)]
pub enum Severity {
    Notice,
    Warning,
    Error,
    Fatal,
}

pub fn report(out: &mut BytesMut, severity: Severity, error: &Error) {
    let (tag, label) = match severity {
        Severity::Notice => (tag::NOTICE_RESPONSE, "NOTICE"),
        Severity::Warning => (tag::NOTICE_RESPONSE, "WARNING"),
        Severity::Error => (tag::ERROR_RESPONSE, "ERROR"),
        Severity::Fatal => (tag::ERROR_RESPONSE, "FATAL"),
    };
    put_frame(out, tag, |out| {
        for (field, text) in [(b'S', label), (b'V', label)].into_iter().chain(error.fields()) {
            out.put_u8(field);
            // A NUL would end the field early and turn the rest of a user's text into fields.
            out.extend(text.bytes().filter(|&byte| byte != 0));
            out.put_u8(0);
        }
        out.put_u8(0);
    });
}

/// The body of a CommandComplete.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tag(pub Bytes);

impl Tag {
    pub fn new(text: &str) -> Self {
        Self([text.as_bytes(), &[0]].concat().into())
    }

    pub fn counted(verb: &str, rows: u64) -> Self {
        Self::new(&format!("{verb} {rows}"))
    }

    pub fn text(&self) -> &str {
        str::from_utf8(self.0.strip_suffix(&[0]).unwrap_or_default()).unwrap_or_default()
    }

    /// The words before the row count, and the count.
    pub fn split(&self) -> Option<(&str, u64)> {
        let (verb, count) = self.text().rsplit_once(' ')?;
        Some((verb, count.parse().ok()?))
    }

    pub fn rows(&self) -> u64 {
        self.split().map_or(0, |(_, rows)| rows)
    }

    /// The tag of one statement that did the work of both.
    pub fn plus(&self, other: &Self) -> Self {
        self.split().map_or_else(|| other.clone(), |(verb, rows)| Self::counted(verb, rows + other.rows()))
    }
}
