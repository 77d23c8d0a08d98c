//! Which machine gets each row of a COPY, and which of the client's lines it was.

use std::collections::VecDeque;

use bytes::BytesMut;

use super::times::AddedColumn;
use crate::error::{Error, Result, field};
use crate::exec::context::Context;
use crate::placement::schema::Relation;
use crate::placement::{KeyKind, KeyValue, MachineId, Scheme, Shard};
use crate::sql::clocks::own_time;
use crate::sql::copy::Copy;
use crate::sql::relative::may_be_relative;
use crate::wire::copy::{Dialect, Format, KeyField, Row, append_field};

/// More lines than the sockets and the machine can hold unread, so a failing one is still known.
const REMEMBERED_LINES: usize = 1 << 20;

/// What one machine has been given.
#[derive(Default)]
pub struct Share {
    pub unsent: BytesMut,
    lines: u64,
    /// The client's line numbers for the machine's latest lines.
    recent: VecDeque<u32>,
}

impl Share {
    fn note(&mut self, client_lines: std::ops::Range<u64>) {
        for line in client_lines {
            if self.recent.len() == REMEMBERED_LINES {
                self.recent.pop_front();
            }
            self.recent.push_back(line as u32);
            self.lines += 1;
        }
    }

    fn client_line(&self, line: u64) -> Option<u64> {
        let back = self.lines.checked_sub(line)? as usize;
        self.recent.get(self.recent.len().checked_sub(back + 1)?).map(|&line| line.into())
    }
}

/// Copies a row or header line, with more fields at its end.
pub fn put_line<'a>(dialect: &Dialect, line: &[u8], mut added: impl Iterator<Item = &'a [u8]>, out: &mut BytesMut) {
    let (start, Some(first)) = (out.len(), added.next()) else { return out.extend_from_slice(line) };
    append_field(dialect, line, first, out);
    for value in added {
        let shorter = out[start..].to_vec();
        out.truncate(start);
        append_field(dialect, &shorter, value, out);
    }
}

/// An error at one of the client's lines.
pub struct Failure {
    pub line: u64,
    pub error: Error,
}

/// Deals rows out to the machines.
pub struct Dealer<'a> {
    pub table: &'a Relation,
    pub context: &'a Context,
    pub dialect: Dialect,
    pub key: &'a [usize],
    pub scheme: &'a Scheme,
    /// For each column of the key, its place in the client's rows, if they have it.
    pub fields: Vec<Option<KeyField>>,
    /// Those that are dates or times.
    pub times: Vec<KeyField>,
    /// These go at the end of every row.
    pub added: Vec<AddedColumn>,
    pub shares: Vec<Share>,
    pub last_row: Option<MachineId>,
}

impl<'a> Dealer<'a> {
    /// With no key, all rows go to home.
    pub fn new(
        copy: &Copy,
        table: &'a Relation,
        key: &'a [usize],
        scheme: &'a Scheme,
        context: &'a Context,
    ) -> Result<Self> {
        let (dialect, shares) = (copy.dialect()?, context.snapshot.machines.iter().map(|_| Share::default()).collect());
        let (fields, times, added) = Default::default();
        Ok(Self { table, context, dialect, key, scheme, fields, times, added, shares, last_row: None })
    }

    pub fn is_binary(&self) -> bool {
        self.dialect.format == Format::Binary
    }

    pub fn read<'v>(&self, kind: KeyKind, value: Option<&'v [u8]>) -> KeyValue<'v> {
        let Some(value) = value else { return KeyValue::Null };
        if self.is_binary() { kind.read_binary(value) } else { kind.read_text(value) }
    }

    /// A column of the key, without escapes or quotes.
    pub fn field(&self, part: usize, row: &Row<'_>) -> Option<Vec<u8>> {
        self.fields[part]?.read(&self.dialect, &row.bytes[..row.content], &mut Vec::new()).ok()?.map(<[u8]>::to_vec)
    }

    pub fn check_times(&self, row: &Row<'_>) -> Result<()> {
        let is_relative = |field: &KeyField| matches!(field.read(&self.dialect, &row.bytes[..row.content], &mut Vec::new()), Ok(Some(own)) if may_be_relative(own));
        match self.times.iter().any(is_relative) {
            true => {
                Err(own_time("a time such as 'now' in COPY's data", "Write out the time, or leave it to a default."))
            }
            false => Ok(()),
        }
    }

    pub fn preamble(&mut self, bytes: &[u8]) {
        let lines = u64::from(!self.is_binary());
        let names = self.added.iter().filter(|_| lines > 0).map(|(name, _)| name.as_bytes());
        for share in &mut self.shares {
            put_line(&self.dialect, bytes, names.clone(), &mut share.unsent);
            share.note(1..1 + lines);
        }
    }

    /// For a row that has all of its key.
    pub fn row(&mut self, row: &Row<'_>) {
        let later: Vec<Option<Vec<u8>>> = (1..self.key.len()).map(|part| self.field(part, row)).collect();
        let values = [row.key].into_iter().chain(later.iter().map(Option::as_deref));
        let key = values.zip(&self.scheme.kinds).map(|(value, &kind)| self.read(kind, value));
        self.deal(row, self.scheme.shard_of_row(key));
    }

    /// A row whose key can't be read goes to home, for Postgres's own error.
    pub fn deal(&mut self, row: &Row<'_>, shard: Option<Shard>) {
        let map = &self.context.snapshot.map;
        let machine = shard.filter(|_| !self.key.is_empty()).map_or(map.home, |shard| map.owner(shard));
        self.last_row = Some(machine);
        let (share, end) = (&mut self.shares[machine], row.line + u64::from(row.lines));
        // Until it has seen a line end, Postgres doesn't count quoted line feeds.
        let counted = if share.lines == 0 && !row.bytes.ends_with(b"\r\n") { 1 } else { row.lines.into() };
        put_line(&self.dialect, row.bytes, self.added.iter().map(|(_, value)| &value[..]), &mut share.unsent);
        share.note(end - counted..end);
    }

    /// Gives the error the line number in the client's file.
    pub fn locate(&self, machine: MachineId, error: Error) -> Failure {
        let head = format!("COPY {}, line ", self.table.name);
        let Some((before, rest)) = error.get(field::CONTEXT).and_then(|context| context.split_once(&head)) else {
            return Failure { line: u64::MAX, error };
        };
        let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        let line = number.parse().ok().and_then(|line| self.shares[machine].client_line(line));
        let context =
            format!("{before}{head}{}{after}", line.map_or_else(|| "unknown".to_owned(), |line| line.to_string()));
        Failure { line: line.unwrap_or(u64::MAX), error: error.with(field::CONTEXT, context) }
    }
}
