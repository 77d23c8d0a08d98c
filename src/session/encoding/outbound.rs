//! Replies out of UTF-8.

use bytes::{BufMut, BytesMut};

use super::inbound::Recoding;
use super::{Errand, Fault, Show, Stage, Transcoder};
use crate::error::{Error, Result, code, field};
use crate::wire::charset::UNTRANSLATABLE;
use crate::wire::nested::{self, put_sized};
use crate::wire::response::{self, Field, Severity};
use crate::wire::{Reader, oid, put_body, put_frame, row, split_frame, tag};

const HEADER: usize = 5;
const MACHINES_ENCODING: &[u8] = b"UTF8";

impl Transcoder {
    /// Converts the frames that have been written since the last call.
    pub fn convert_replies(&mut self, output: &mut BytesMut) {
        if self.converted == output.len() {
            return;
        }
        let fresh = output[self.converted..].to_vec();
        output.truncate(self.converted);
        let mut rest = &fresh[..];
        while let Some((tag, body)) = split_frame(&mut rest) {
            if !self.is_for_errand(tag, body)
                && let Err(error) = self.reply(tag, body, output)
            {
                self.fault = Some(Fault { error, stage: Stage::New });
            }
        }
        self.converted = output.len();
    }

    fn is_for_errand(&mut self, tag: u8, body: &[u8]) -> bool {
        match (&mut self.errand, tag) {
            (Errand::Opening, tag::PARSE_COMPLETE | tag::BIND_COMPLETE | tag::EMPTY_QUERY_RESPONSE) => {}
            (Errand::Describing { parameters, .. }, tag::PARAMETER_DESCRIPTION) => {
                *parameters = response::read_parameter_types(body).ok()
            }
            (Errand::Describing { parameters: Some(_), results, .. }, tag::ROW_DESCRIPTION | tag::NO_DATA) => {
                let fields = Field::read_all(body).ok();
                let is_show = |fields: &Vec<Field>| matches!(&fields[..], [only] if only.name == b"client_encoding");
                self.show = if fields.as_ref().is_some_and(is_show) { Show::Perhaps } else { Show::No };
                *results = Some(fields.map(|fields| fields.iter().map(|field| field.type_oid).collect()));
            }
            _ => return false,
        }
        true
    }

    fn reply(&mut self, tag: u8, body: &[u8], out: &mut BytesMut) -> Result<()> {
        if self.show == Show::Held {
            let was_show = (tag, body) == (tag::COMMAND_COMPLETE, b"SHOW\0");
            let name = if was_show { self.charset.name.as_bytes() } else { MACHINES_ENCODING };
            put_frame(out, tag::DATA_ROW, |out| row::put_row(out, [Some(name)]));
            self.show = Show::Perhaps;
        }
        match tag {
            tag::ERROR_RESPONSE => self.error(body, out),
            tag::READY_FOR_QUERY => self.ready(body, out),
            tag::PARAMETER_STATUS => put_frame(out, tag, |out| self.charset.encode_roughly(body, out)),
            tag::NOTIFICATION_RESPONSE => self.notification(body, out),
            _ if self.fault.is_some() => {}
            tag::NOTICE_RESPONSE => put_frame(out, tag, |out| self.charset.encode_roughly(body, out)),
            tag::DATA_ROW if self.show == Show::Perhaps && row::fields(body).eq([Some(MACHINES_ENCODING)]) => {
                self.show = Show::Held;
            }
            tag::DATA_ROW => try_frame(out, tag, |out| self.row(body, out))?,
            tag::ROW_DESCRIPTION => try_frame(out, tag, |out| self.description(body, out))?,
            tag::COPY_DATA => try_frame(out, tag, |out| self.copy_row(body, out))?,
            tag::COPY_IN_RESPONSE | tag::COPY_OUT_RESPONSE => {
                put_body(out, tag, body);
                self.cut.clear();
                if body.first() == Some(&1) {
                    let cause = format!("binary COPY is not supported with client encoding {}", self.charset.name);
                    return Err(Error::refusal(cause, "Use the text or CSV format, or UTF8."));
                }
            }
            _ => put_body(out, tag, body),
        }
        Ok(())
    }

    fn description(&mut self, body: &[u8], out: &mut BytesMut) -> Result<()> {
        let (mut reader, mut columns, mut name) = (Reader(body), Vec::new(), &[][..]);
        out.put_slice(reader.bytes(2)?);
        while !reader.0.is_empty() {
            name = reader.string()?;
            self.charset.encode(name, out)?;
            let rest = reader.bytes(18)?;
            out.put_u8(0);
            out.put_slice(rest);
            columns.push((rest[17] == 1).then_some(Reader(&rest[6..]).u32()?));
        }
        // During an Execute this may describe an earlier portal.
        if !self.in_execute {
            self.show = if columns.len() == 1 && name == b"client_encoding" { Show::Perhaps } else { Show::No };
            self.columns = Some(columns.into());
        }
        Ok(())
    }

    fn row(&self, body: &[u8], out: &mut BytesMut) -> Result<()> {
        if body.is_ascii() {
            out.put_slice(body);
            return Ok(());
        }
        out.put_slice(Reader(body).bytes(2)?);
        for (column, value) in row::fields(body).enumerate() {
            // A portal from before the encoding was set has no known columns.
            let binary = self.columns.as_ref().and_then(|columns| columns.get(column).copied());
            match (value, binary.unwrap_or(Some(oid::UNSPECIFIED))) {
                (None, _) => out.put_i32(-1),
                (Some(value), None) => put_sized(out, |out| self.charset.encode(value, out))?,
                (Some(value), Some(type_oid)) => {
                    let snapshot = self.catalog.snapshot();
                    let recoding = Recoding { charset: &self.charset, schema: &snapshot.schema, inward: false };
                    put_sized(out, |out| nested::rewrite(value, type_oid, &recoding, out))?;
                }
            }
        }
        Ok(())
    }

    fn copy_row(&self, body: &[u8], out: &mut BytesMut) -> Result<()> {
        // The row was escaped before its conversion.
        if let Some(character) = self.charset.lookalike(body) {
            let cause = format!("COPY can't write U+{:04X} in {}", u32::from(character), self.charset.name);
            return Err(Error::refusal(cause, "Use SELECT, or UTF8."));
        }
        self.charset.encode(body, out)
    }

    fn error(&mut self, body: &[u8], out: &mut BytesMut) {
        let is_fatal = body.split(|&byte| byte == 0).any(|field| field == b"VFATAL");
        let (mut error, bad_input) = (Error::from_body(body), self.bad_input.take());
        let cause = match self.fault.take() {
            // What became of a connection or a commit matters more.
            Some(fault) if !is_fatal && !error.code().starts_with("08") => Some(fault.error),
            _ => bad_input.filter(|_| error.code() == code::INVALID_ENCODING),
        };
        if let Some(cause) = cause {
            error = error.get(field::CONTEXT).into_iter().fold(cause, Error::context);
        }
        // As in Postgres, an error that can't be converted gives way to the error of converting it.
        let unconvertible =
            error.fields().find_map(|(_, text)| self.charset.encode(text.as_bytes(), &mut BytesMut::new()).err());
        if let Some(cause) = unconvertible.filter(|cause| cause.code() == UNTRANSLATABLE)
            && !is_fatal
            && !error.code().starts_with("08")
        {
            error = cause;
        }
        self.report(if is_fatal { Severity::Fatal } else { Severity::Error }, &error, out);
        self.portals.remove(&std::mem::take(&mut self.latest_portal));
    }

    fn report(&self, severity: Severity, error: &Error, out: &mut BytesMut) {
        let mut plain = BytesMut::new();
        response::report(&mut plain, severity, error);
        put_frame(out, plain[0], |out| self.charset.encode_roughly(&plain[HEADER..], out));
    }

    fn ready(&mut self, status: &[u8], out: &mut BytesMut) {
        // The statement ended with no wait at which it could be interrupted.
        if let Some(fault) = self.fault.take() {
            self.report(Severity::Error, &fault.error, out);
        }
        (self.bad_input, self.idle, self.in_query, self.in_execute) = (None, status == b"I", false, false);
        self.latest_portal.clear();
        if self.idle {
            self.portals.clear();
        }
        put_body(out, tag::READY_FOR_QUERY, status);
    }

    fn notification(&self, body: &[u8], out: &mut BytesMut) {
        let sent = try_frame(out, tag::NOTIFICATION_RESPONSE, |out| {
            out.put_slice(Reader(body).bytes(4)?);
            self.charset.encode(&body[4..], out)
        });
        if let Err(error) = sent {
            self.report(Severity::Warning, &error.detail("A notification was dropped."), out);
        }
    }
}

/// Appends a whole frame, or nothing.
fn try_frame(out: &mut BytesMut, tag: u8, body: impl FnOnce(&mut BytesMut) -> Result<()>) -> Result<()> {
    let (start, mut outcome) = (out.len(), Ok(()));
    put_frame(out, tag, |out| outcome = body(out));
    outcome.inspect_err(|_| out.truncate(start))
}
