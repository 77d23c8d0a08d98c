//! Messages towards a server: read from clients, written to machines.

use std::ops::Range;

use bytes::{BufMut, Bytes, BytesMut};
use smallvec::SmallVec;

use super::row::put_field;
use super::{Reader, put_body, put_frame, tag};
use crate::error::{Error, Result, code};

pub type Types = SmallVec<[u32; 6]>;

pub struct Parse {
    pub name: Bytes,
    pub sql: Bytes,
    pub types: Types,
}

impl Parse {
    pub fn read(body: &Bytes) -> Result<Self> {
        let mut reader = Reader(body);
        let (name, sql) = (body.slice_ref(reader.string()?), body.slice_ref(reader.string()?));
        let types = (0..reader.u16()?).map(|_| reader.u32()).collect::<Result<_>>()?;
        reader.end()?;
        Ok(Self { name, sql, types })
    }
}

/// A list of format codes: none for all text, one for all, or one each.
#[derive(Clone, Copy, Debug, Default)]
pub struct Formats<'a>(&'a [u8]);

impl Formats<'_> {
    pub fn any_binary(self) -> bool {
        self.0.contains(&1)
    }

    pub fn codes(self) -> Vec<bool> {
        self.0.chunks(2).map(|code| code == [0, 1]).collect()
    }

    pub fn is_binary(self, index: usize) -> bool {
        let index = if self.0.len() == 2 { 0 } else { index };
        self.0.get(index * 2 + 1) == Some(&1)
    }

    /// Checks that they suit a result of so many columns.
    pub fn check(self, columns: usize) -> Result<()> {
        let count = self.0.len() / 2;
        if count > 1 && count != columns && columns > 0 {
            return Err(Error::protocol(format!(
                "bind message has {count} result formats but query has {columns} columns"
            )));
        }
        Ok(())
    }
}

/// The part of a Bind after its two names: parameters and result formats, as the client wrote them.
#[derive(Clone, Debug, Default)]
pub struct Arguments {
    bytes: Bytes,
    formats: Range<usize>,
    /// Where each value's length field starts.
    values: SmallVec<[u32; 6]>,
    results: Range<usize>,
}

pub struct Bind {
    pub portal: Bytes,
    pub statement: Bytes,
    pub arguments: Arguments,
}

impl Bind {
    pub fn read(body: &Bytes) -> Result<Self> {
        let mut reader = Reader(body);
        let (portal, statement) = (body.slice_ref(reader.string()?), body.slice_ref(reader.string()?));
        let bytes = body.slice_ref(reader.0);
        let at = |reader: &Reader<'_>| bytes.len() - reader.0.len();
        let codes = |reader: &mut Reader<'_>| -> Result<Range<usize>> {
            let count = reader.u16()?;
            let start = at(reader);
            for _ in 0..count {
                if let code @ 2.. = reader.u16()? {
                    return Err(Error::new(code::INVALID_PARAMETER, format!("unsupported format code: {code}")));
                }
            }
            Ok(start..at(reader))
        };
        let formats = codes(&mut reader)?;
        let mut values = SmallVec::new();
        for _ in 0..reader.u16()? {
            values.push(at(&reader) as u32);
            reader.value()?;
        }
        let results = codes(&mut reader)?;
        reader.end()?;
        let (codes, count) = (formats.len() / 2, values.len());
        if codes > 1 && codes != count {
            return Err(Error::protocol(format!("bind message has {codes} parameter formats but {count} parameters")));
        }
        Ok(Self { portal, statement, arguments: Arguments { bytes, formats, values, results } })
    }
}

/// One parameter of a statement.
#[derive(Clone, Copy, Debug)]
pub struct Value<'a> {
    pub bytes: Option<&'a [u8]>,
    pub binary: bool,
}

impl<'a> Value<'a> {
    pub const NULL: Self = Self { bytes: None, binary: false };

    pub fn text(text: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { bytes: Some(text.as_ref()), binary: false }
    }
}

impl Arguments {
    /// What a client would have bound.
    pub fn new(values: &[Value<'_>], binary_results: &[bool]) -> Result<Self> {
        const HEADER: usize = 5;
        let mut message = BytesMut::new();
        bind(&mut message, b"", b"", values, binary_results);
        Ok(Bind::read(&message.freeze().slice(HEADER..))?.arguments)
    }

    pub fn count(&self) -> usize {
        self.values.len()
    }

    /// A copy that shares no buffer.
    pub fn owned(&self) -> Self {
        Self { bytes: Bytes::copy_from_slice(&self.bytes), ..self.clone() }
    }

    /// The same parameters, with every result in one format.
    pub fn with_results(&self, binary: bool) -> Self {
        let parameters = if self.bytes.is_empty() { &[0; 4] } else { &self.bytes[..self.results.start - 2] };
        let bytes: Bytes = [parameters, &[0, 1, 0, binary.into()]].concat().into();
        Self { results: bytes.len() - 2..bytes.len(), bytes, ..self.clone() }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn get(&self, index: usize) -> Option<Value<'_>> {
        let bytes = Reader(&self.bytes[*self.values.get(index)? as usize..]).value().ok()?;
        Some(Value { bytes, binary: Formats(&self.bytes[self.formats.clone()]).is_binary(index) })
    }

    pub fn values(&self) -> impl Iterator<Item = Value<'_>> {
        (0..self.count()).filter_map(|index| self.get(index))
    }

    pub fn results(&self) -> Formats<'_> {
        Formats(&self.bytes[self.results.clone()])
    }
}

pub(super) fn put_string(out: &mut BytesMut, text: &[u8]) {
    out.put_slice(text);
    out.put_u8(0);
}

pub fn query(out: &mut BytesMut, sql: &[u8]) {
    put_frame(out, tag::QUERY, |out| put_string(out, sql));
}

pub fn parse(out: &mut BytesMut, name: &[u8], sql: &[u8], types: &[u32]) {
    put_frame(out, tag::PARSE, |out| {
        put_string(out, name);
        put_string(out, sql);
        out.put_u16(types.len() as u16);
        types.iter().for_each(|&oid| out.put_u32(oid));
    });
}

/// A Bind with the client's own bytes under other names.
pub fn rebind(out: &mut BytesMut, portal: &[u8], statement: &[u8], arguments: &Arguments) {
    put_frame(out, tag::BIND, |out| {
        put_string(out, portal);
        put_string(out, statement);
        out.put_slice(if arguments.bytes.is_empty() { &[0; 6] } else { &arguments.bytes });
    });
}

pub fn bind(out: &mut BytesMut, portal: &[u8], statement: &[u8], values: &[Value<'_>], binary_results: &[bool]) {
    put_frame(out, tag::BIND, |out| {
        put_string(out, portal);
        put_string(out, statement);
        out.put_u16(values.len() as u16);
        values.iter().for_each(|value| out.put_u16(value.binary.into()));
        out.put_u16(values.len() as u16);
        values.iter().for_each(|value| put_field(out, value.bytes));
        out.put_u16(binary_results.len() as u16);
        binary_results.iter().for_each(|&binary| out.put_u16(binary.into()));
    });
}

/// What a Describe or Close names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Object {
    Statement = b'S',
    Portal = b'P',
}

impl Object {
    pub fn read(body: &[u8]) -> Result<(Self, &[u8])> {
        let mut reader = Reader(body);
        let object = match reader.u8()? {
            b'S' => Self::Statement,
            b'P' => Self::Portal,
            other => return Err(Error::protocol(format!("invalid message subtype {other}"))),
        };
        let name = reader.string()?;
        reader.end()?;
        Ok((object, name))
    }

    fn put(self, out: &mut BytesMut, tag: u8, name: &[u8]) {
        put_frame(out, tag, |out| {
            out.put_u8(self as u8);
            put_string(out, name);
        });
    }
}

pub fn describe(out: &mut BytesMut, object: Object, name: &[u8]) {
    object.put(out, tag::DESCRIBE, name);
}

pub fn close(out: &mut BytesMut, object: Object, name: &[u8]) {
    object.put(out, tag::CLOSE, name);
}

/// A `max_rows` of 0 means all.
pub fn execute(out: &mut BytesMut, portal: &[u8], max_rows: u32) {
    put_frame(out, tag::EXECUTE, |out| {
        put_string(out, portal);
        out.put_u32(max_rows);
    });
}

pub fn flush(out: &mut BytesMut) {
    put_body(out, tag::FLUSH, &[]);
}

pub fn sync(out: &mut BytesMut) {
    put_body(out, tag::SYNC, &[]);
}

/// What usually follows a Bind of the unnamed portal: perhaps a Describe of that or of the unnamed statement, an
/// Execute for all rows, and a Sync. Gives what is described, and the length of it all.
pub fn usual_ending(input: &[u8]) -> Option<(Option<Object>, usize)> {
    const EXECUTE_AND_SYNC: &[u8] = b"E\0\0\0\x09\0\0\0\0\0S\0\0\0\x04";
    let (describe, rest) = match input {
        [tag::DESCRIBE, 0, 0, 0, 6, b'P', 0, rest @ ..] => (Some(Object::Portal), rest),
        [tag::DESCRIBE, 0, 0, 0, 6, b'S', 0, rest @ ..] => (Some(Object::Statement), rest),
        _ => (None, input),
    };
    rest.strip_prefix(EXECUTE_AND_SYNC).map(|rest| (describe, input.len() - rest.len()))
}
