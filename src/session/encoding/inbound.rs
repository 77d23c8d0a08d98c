//! A client's messages into UTF-8.
//!
//! What can't be converted is replaced by a byte that is never valid UTF-8. The statement then fails just
//! where it would in Postgres, and that error is given the true cause on its way out.

use bytes::{BufMut, Bytes, BytesMut};

use super::{Errand, Transcoder};
use crate::error::{Error, Result, code};
use crate::exec::{ClientSocket, oids};
use crate::placement::schema::Schema;
use crate::sql::command::is_query;
use crate::sql::copy::Copy;
use crate::sql::shape;
use crate::sql::text::Text;
use crate::wire::charset::Charset;
use crate::wire::nested::{self, Layout, Rewriter};
use crate::wire::request::{self, Bind, Value};
use crate::wire::{Frame, Link, Reader, oid, tag};

const INVALID: &[u8] = b"\xff";

fn frame(tag: u8, body: impl Into<Bytes>) -> Frame {
    Frame { tag, body: body.into() }
}

/// A Parse that fails at once.
pub fn failing_message() -> Frame {
    frame(tag::PARSE, [b"keyway\0", INVALID, b"\0\0\0"].concat())
}

/// Converts the text inside binary values.
pub struct Recoding<'a> {
    pub charset: &'a Charset,
    pub schema: &'a Schema,
    pub inward: bool,
}

impl Rewriter for Recoding<'_> {
    fn layout(&self, type_oid: u32) -> Layout {
        // Binary XML names its own encoding.
        if type_oid == oid::XML && self.inward { Layout::Fixed } else { oids::layout(type_oid, self.schema) }
    }

    fn leaf(&self, value: &[u8], layout: Layout, out: &mut BytesMut) -> Result<()> {
        match layout {
            Layout::Text if self.inward => self.charset.decode(value, out),
            Layout::Text => self.charset.encode(value, out),
            // ASCII is the same in every encoding, whatever the bytes mean.
            Layout::Unknown if !value.is_ascii() => Err(Error::refusal(
                format!("a binary value of this type can't be converted for client encoding {}", self.charset.name),
                "Use the text format, or UTF8.",
            )),
            _ => {
                out.put_slice(value);
                Ok(())
            }
        }
    }
}

/// The data of these isn't in the client's encoding, or doesn't pass through here.
fn check_copy(sql: &[u8]) -> Result<()> {
    let text = Text::from_bytes(sql, true)?;
    let Some(copy) = text.is(0, "copy").then(|| Copy::read(&text)).flatten() else { return Ok(()) };
    if copy.with_client == Text::new(&copy.tail, true).mentions("encoding") {
        return Err(Error::refusal(
            "with this client encoding, COPY takes the ENCODING option for a server's file and only then",
            "Set client_encoding to the data's encoding, or to UTF8.",
        ));
    }
    Ok(())
}

/// Makes `current_setting('client_encoding')` read the name under which the machines keep it.
fn redirect_setting(sql: BytesMut) -> BytesMut {
    let Ok(text) = Text::from_bytes(&sql, true) else { return sql };
    let (mut new, mut copied) = (BytesMut::new(), 0);
    for at in 2..text.len() {
        if text.at(at).eq_ignore_ascii_case("'client_encoding'") && text.after(at - 2, "current_setting (").is_some() {
            let name = text.span(at..at + 1).start + 1;
            new.put_slice(&sql[copied..name]);
            new.put_slice(b"keyway.");
            copied = name;
        }
    }
    new.put_slice(&sql[copied..]);
    new
}

impl Transcoder {
    pub fn take_converted(&mut self, link: &mut Link<ClientSocket>) -> Result<Option<Frame>> {
        if let Some(frame) = self.queue.pop_front() {
            if self.queue.is_empty() {
                self.errand = Errand::None;
            }
            return Ok(Some(frame));
        }
        if let Errand::Describing { bind, parameters, results } = std::mem::replace(&mut self.errand, Errand::None) {
            // With no description, the session is skipping messages after an error.
            let converted = parameters.zip(results).and_then(|(types, results)| self.bind(&bind, &types, results));
            return Ok(Some(frame(tag::BIND, converted.unwrap_or(bind))));
        }
        // The session finds what is malformed.
        Ok(link.take()?.map(|original| self.convert_request(&original).unwrap_or(original)))
    }

    fn convert_request(&mut self, Frame { tag, body }: &Frame) -> Option<Frame> {
        let (was_idle, mut reader) = (self.idle, Reader(body));
        self.in_query = *tag == tag::QUERY || (self.in_query && matches!(*tag, tag::COPY_DATA | tag::COPY_DONE));
        self.idle &= !matches!(*tag, tag::QUERY | tag::PARSE | tag::BIND | tag::EXECUTE);
        match *tag {
            tag::QUERY => {
                let sql = self.sql(reader.string().ok()?);
                let query = frame(tag::QUERY, [&sql[..], b"\0", reader.0].concat());
                (self.in_execute, self.columns) = (false, None);
                let gives_rows = is_query(&sql) || Text::from_bytes(&sql, true).is_ok_and(|text| text.is(0, "copy"));
                if !(was_idle && gives_rows && shape::statements(&sql, true).len() == 1) {
                    return Some(query);
                }
                self.errand = Errand::Opening;
                self.queue.extend([frame(tag::BIND, vec![0; 8]), frame(tag::EXECUTE, vec![0; 5]), query]);
                Some(frame(tag::PARSE, vec![0; 4]))
            }
            tag::PARSE => {
                let (name, sql) = (reader.string().ok()?, self.sql(reader.string().ok()?));
                Some(frame(tag::PARSE, [name, b"\0", &sql, b"\0", reader.0].concat()))
            }
            tag::BIND => {
                let statement = Bind::read(body).ok()?.statement;
                self.errand = Errand::Describing { bind: body.clone(), parameters: None, results: None };
                Some(frame(tag::DESCRIBE, [b"S", &statement[..], b"\0"].concat()))
            }
            tag::EXECUTE => {
                (self.in_execute, self.columns) = (true, self.portals.get(reader.string().ok()?).cloned());
                None
            }
            tag::CLOSE if reader.u8().ok()? == b'P' => {
                self.portals.remove(reader.string().ok()?);
                None
            }
            // The data ends at its first bad character.
            tag::COPY_DATA if self.bad_input.is_some() => Some(frame(tag::COPY_DATA, Bytes::new())),
            tag::COPY_DATA => Some(self.copy_data(body)),
            tag::COPY_DONE if !self.cut.is_empty() => {
                let cut = std::mem::take(&mut self.cut);
                self.bad_input = self.bad_input.take().or(self.charset.decode(&cut, &mut BytesMut::new()).err());
                self.queue.push_back(frame(tag::COPY_DONE, body.clone()));
                Some(frame(tag::COPY_DATA, INVALID))
            }
            tag::COPY_FAIL => {
                let mut reason = BytesMut::new();
                self.charset.decode(body, &mut reason).ok().map(|()| frame(tag::COPY_FAIL, reason))
            }
            _ => None,
        }
    }

    fn sql(&mut self, original: &[u8]) -> BytesMut {
        let mut sql = BytesMut::with_capacity(original.len());
        let checked = self.charset.decode(original, &mut sql).and_then(|()| {
            let mut others = shape::statements(&sql, true).into_iter().filter(|range| !is_query(&sql[range.clone()]));
            others.try_for_each(|range| check_copy(&sql[range]))
        });
        match checked {
            Ok(()) if memchr::memmem::find(&sql.to_ascii_lowercase(), b"'client_encoding'").is_some() => {
                redirect_setting(sql)
            }
            Ok(()) => sql,
            Err(error) => {
                self.bad_input.get_or_insert(error);
                INVALID.into()
            }
        }
    }

    fn bind(&mut self, body: &Bytes, types: &[u32], results: Option<Vec<u32>>) -> Option<Bytes> {
        let Bind { portal, statement, arguments } = Bind::read(body).ok()?;
        let snapshot = self.catalog.snapshot();
        let recoding = Recoding { charset: &self.charset, schema: &snapshot.schema, inward: true };
        let mut converted = Vec::new();
        for (value, &type_oid) in arguments.values().zip(types.iter().chain(std::iter::repeat(&0))) {
            let (bytes, mut out) = (value.bytes.unwrap_or_default(), BytesMut::new());
            let outcome = match value.binary && value.bytes.is_some() {
                true => nested::rewrite(bytes, type_oid, &recoding, &mut out),
                false => self.charset.decode(bytes, &mut out),
            };
            converted.push(match outcome {
                Ok(()) => (value.bytes.map(|_| out), value.binary),
                // It is malformed, which the machine will say in Postgres's words.
                Err(error) if error.code() == code::PROTOCOL_VIOLATION => (Some(bytes.into()), true),
                Err(error) => {
                    self.bad_input.get_or_insert(error);
                    (Some(INVALID.into()), false)
                }
            });
        }
        let (formats, name) = (arguments.results(), Bytes::copy_from_slice(&portal));
        match results {
            Some(types) => {
                let columns = types.iter().enumerate().map(|(column, &oid)| formats.is_binary(column).then_some(oid));
                self.portals.insert(name.clone(), columns.collect())
            }
            None => self.portals.remove(&name),
        };
        self.latest_portal = name;
        let values: Vec<_> =
            converted.iter().map(|(bytes, binary)| Value { bytes: bytes.as_deref(), binary: *binary }).collect();
        let mut message = BytesMut::new();
        request::bind(&mut message, &portal, &statement, &values, &formats.codes());
        Some(message.freeze().slice(5..))
    }

    fn copy_data(&mut self, data: &[u8]) -> Frame {
        let (data, mut out) = ([&std::mem::take(&mut self.cut), data].concat(), BytesMut::new());
        match self.charset.decode_part(&data, &mut out) {
            Ok(cut) => self.cut = cut.to_vec(),
            Err(error) => {
                self.bad_input.get_or_insert(error);
                out.put_slice(INVALID);
            }
        }
        frame(tag::COPY_DATA, out)
    }
}
