//! COPY FROM. Only a row's key is decoded; its own bytes go to the machine that owns it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use bytes::{Bytes, BytesMut};

use super::statement::Call;
use super::{Context, Executor};
use crate::error::{Error, Result, code, field};
use crate::placement::schema::{Placement, Relation, Trait};
use crate::placement::{HOME, KeyKind, KeyValue, MachineId, MachineSet};
use crate::plan::{self, Access};
use crate::sql::copy::Copy;
use crate::sql::quote;
use crate::wire::copy::{Dialect, Encoder, Format, KeyField, Piece, Row, Splitter, append_field};
use crate::wire::response::Tag;
use crate::wire::{Frame, put_body, row};

/// The client is read no further while a machine has this much unsent.
const HIGH_WATER: usize = 256 * 1024;
/// More lines than the sockets and the machine can hold unread, so a failing one is still known.
const REMEMBERED_LINES: usize = 1 << 20;
/// How many bytes of rows get their keys at a time, when the key has a default.
const SEGMENT: usize = 2 << 20;

const EMPTY_BINARY: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

fn header_of(columns: &[&String], dialect: &Dialect) -> BytesMut {
    let (mut names, mut line) = (BytesMut::new(), BytesMut::new());
    row::put_row(&mut names, columns.iter().map(|name| Some(name.as_bytes())));
    Encoder::new(dialect.clone(), Vec::new()).encode(&names, &mut line);
    line
}

/// What one machine has been given.
#[derive(Default)]
struct Share {
    unsent: BytesMut,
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

/// Deals rows out to the machines.
struct Dealer<'a> {
    table: &'a Relation,
    context: &'a Context,
    dialect: Dialect,
    kind: KeyKind,
    shares: Vec<Share>,
    last_row: Option<MachineId>,
}

impl Dealer<'_> {
    fn preamble(&mut self, bytes: &[u8]) {
        let lines = u64::from(!matches!(self.dialect.format, Format::Binary));
        for share in &mut self.shares {
            share.unsent.extend_from_slice(bytes);
            share.note(1..1 + lines);
        }
    }

    /// A row whose key can't be read goes to home, for Postgres's own error.
    fn row(&mut self, row: &Row<'_>) {
        let read = |key| {
            if matches!(self.dialect.format, Format::Binary) {
                self.kind.read_binary(key)
            } else {
                self.kind.read_text(key)
            }
        };
        let machine = if let Some(KeyValue::Key(key)) = row.key.map(read) {
            self.context.snapshot.map.owner(key.shard())
        } else {
            HOME
        };
        self.last_row = Some(machine);
        let (share, end) = (&mut self.shares[machine], row.line + u64::from(row.lines));
        // Until it has seen a line end, Postgres doesn't count quoted line feeds.
        let counted = if share.lines == 0 && !row.bytes.ends_with(b"\r\n") { 1 } else { row.lines.into() };
        share.unsent.extend_from_slice(row.bytes);
        share.note(end - counted..end);
    }

    /// Gives the error the line number in the client's file, which is also returned.
    fn locate(&self, machine: MachineId, error: Error) -> (u64, Error) {
        let head = format!("COPY {}, line ", self.table.name);
        let Some((before, rest)) = error.get(field::CONTEXT).and_then(|context| context.split_once(&head)) else {
            return (u64::MAX, error);
        };
        let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        let line = number.parse().ok().and_then(|line| self.shares[machine].client_line(line));
        let context =
            format!("{before}{head}{}{after}", line.map_or_else(|| "unknown".to_owned(), |line| line.to_string()));
        (line.unwrap_or(u64::MAX), error.with(field::CONTEXT, context))
    }
}

/// Rows that wait for their keys.
#[derive(Default)]
struct Segment {
    preamble: BytesMut,
    rows: Vec<(Bytes, u64, u32)>,
    size: usize,
}

enum Event {
    Data(Bytes),
    End,
    /// A machine has failed, and is at the end of its request.
    Failed(MachineId, Error),
}

impl Executor {
    pub(super) async fn copy_in(
        &mut self,
        call: Call<'_>,
        copy: &Copy,
        table: Option<&Relation>,
        context: &Context,
    ) -> Result<Tag> {
        self.open_transaction();
        if let Some((table, (key, kind))) = table.and_then(|table| Some((table, table.key()?))) {
            if table.has(Trait::StatementTriggers) {
                let cause =
                    format!("\"{}\" has a statement-level trigger, which would fire on each machine", table.name);
                return Err(Error::refusal(cause, "Use INSERT for one key at a time, or a row-level trigger."));
            }
            plan::check_copy(table, context.names(), self.worker.config().limits.max_nesting_depth)?;
            let shares = context.snapshot.machines.iter().map(|_| Share::default()).collect();
            return self
                .copy_sharded(
                    call,
                    copy,
                    key,
                    Dealer { table, context, dialect: copy.dialect()?, kind, shares, last_row: None },
                )
                .await;
        }
        let reach = table.map(|table| context.names().reach_of_code(&quote::name(&table.name))).unwrap_or_default();
        if table.is_some_and(|table| matches!(table.placement, Placement::View { .. })) && reach.sharded.is_some() {
            return Err(Error::refusal(
                "COPY into a view of sharded tables is not supported",
                "Copy into the table itself.",
            ));
        }
        let home = MachineSet::only(HOME);
        if reach.reference {
            self.start_shipping(context).await?;
        }
        self.enlist(home, Access::MayWrite, context).await?;
        if copy.with_client {
            self.start_copy(home, &call.statement.sql, true).await?;
            loop {
                match self.copy_event(home).await? {
                    Event::Data(data) => put_body(&mut self.txn.conn(HOME)?.link.output, b'd', &data),
                    Event::End => break self.txn.conn(HOME)?.end_copy(true),
                    Event::Failed(_, error) => return Err(error),
                }
            }
        } else {
            self.txn.conn(HOME)?.query(&call.statement.sql);
        }
        let tag = self.replies(home).await?.pop().unwrap_or_default().tag;
        if reach.reference {
            self.ship(context).await?;
        }
        Ok(tag)
    }

    /// Waits until every machine is ready for data, and only then asks the client for it.
    async fn start_copy(&mut self, machines: MachineSet, sql: &[u8], invite: bool) -> Result<()> {
        self.txn.conns(machines).for_each(|(_, conn)| conn.query(sql));
        let mut waiting = machines;
        while !waiting.is_empty() {
            match self.next(waiting).await? {
                (machine, Frame { tag: b'G', body }) => {
                    waiting = waiting.minus(MachineSet::only(machine));
                    if invite && waiting.is_empty() {
                        self.client.send(b'G', &body);
                        self.client.took_sync = false;
                    }
                }
                (_, Frame { tag: b'Z', .. }) => return Err(Error::protocol("a machine did not start the COPY")),
                _ => {}
            }
        }
        Ok(())
    }

    /// The machines are written to only when the client's buffered messages are used up, so that
    /// many small ones make one write.
    async fn copy_event(&mut self, machines: MachineSet) -> Result<Event> {
        loop {
            let frame = poll_fn(|cx| {
                loop {
                    let has_room = |executor: &mut Self| {
                        executor.txn.conns(machines).all(|(_, conn)| conn.link.output.len() < HIGH_WATER)
                    };
                    if has_room(self)
                        && let Some(frame) = self.client.link.take()?
                    {
                        return Poll::Ready(Ok::<_, Error>(Ok(frame)));
                    }
                    for (machine, conn) in self.txn.conns(machines) {
                        while !self.client.is_congested()
                            && let Poll::Ready(reply) = conn.poll_reply(cx)
                        {
                            match reply {
                                Ok(notice) if notice.tag == b'N' => self.client.send(b'N', &notice.body),
                                Ok(_) => {}
                                Err(error) => return Poll::Ready(Ok(Err(Event::Failed(machine, error)))),
                            }
                        }
                    }
                    let (unread, was_congested) = (self.client.link.unread(), self.client.is_congested());
                    if let Poll::Ready(interrupt) = self.client.poll_interrupt(cx) {
                        return Poll::Ready(Err(interrupt.into()));
                    }
                    // The machines weren't polled to the end, so nothing of theirs would wake us.
                    if was_congested && !self.client.is_congested() {
                        continue;
                    }
                    if !has_room(self) {
                        return Poll::Pending;
                    }
                    if self.client.link.unread() == unread
                        && !self.client.link.has_frame()
                        && !std::task::ready!(self.client.poll_more(cx))
                    {
                        return Poll::Ready(Err(super::client::Interrupt::Gone.into()));
                    }
                }
            });
            match frame.await? {
                Ok(Frame { tag: b'd', body }) => return Ok(Event::Data(body)),
                Ok(Frame { tag: b'c', .. }) => return Ok(Event::End),
                Ok(Frame { tag: b'H' | b'S', .. }) => {}
                Ok(Frame { tag: b'f', body }) => {
                    let why = String::from_utf8_lossy(body.strip_suffix(&[0]).unwrap_or(&body));
                    return Err(Error::new(code::CANCELED, format!("COPY from stdin failed: {why}")));
                }
                Ok(Frame { tag, .. }) => {
                    return Err(Error::protocol(format!("unexpected message type 0x{tag:02X} during COPY from stdin")));
                }
                Err(failed) => return Ok(failed),
            }
        }
    }

    async fn copy_sharded(&mut self, call: Call<'_>, copy: &Copy, key: usize, mut dealer: Dealer<'_>) -> Result<Tag> {
        let (table, all) = (dealer.table, dealer.context.snapshot.map.machines());
        let key_name = &table.columns[key].name;
        let stored = table
            .columns
            .iter()
            .filter(|column| column.generated != Some(crate::placement::schema::Generated::Expression));
        let listed: Vec<&String> = if copy.columns.is_empty() {
            stored.map(|column| &column.name).collect()
        } else {
            copy.columns.iter().collect()
        };
        let position = listed.iter().position(|name| *name == key_name);
        let (force_not_null, force_null) =
            (copy.forces("force_not_null", key_name), copy.forces("force_null", key_name));
        let key_field = KeyField { position: position.unwrap_or(0), force_not_null, force_null };
        let version = dealer.context.reported.get("server_version").and_then(|version| version.get(..2)?.parse().ok());
        let max_row = self.worker.config().limits.max_message_size;
        let mut splitter = Splitter::new(dealer.dialect.clone(), key_field, max_row).for_version(version.unwrap_or(15));

        self.enlist(all, Access::MayWrite, dealer.context).await?;
        self.start_copy(all, &call.statement.sql, true).await?;
        // With no key in the rows, this COPY only checks the statement. Later ones carry the keys.
        let mut segment = position.is_none().then(Segment::default);
        if segment.is_some() {
            match dealer.dialect.format {
                Format::Binary => dealer.preamble(EMPTY_BINARY),
                _ if dealer.dialect.header => dealer.preamble(&header_of(&listed, &dealer.dialect)),
                _ => {}
            }
            self.end_copy(all, &mut dealer, None).await?;
        }
        let (copying, mut tag) = (if segment.is_some() { MachineSet::EMPTY } else { all }, Tag::counted("COPY", 0));
        loop {
            let event = self.copy_event(copying).await?;
            let mut sink = |piece: Piece<'_>| {
                match (piece, &mut segment) {
                    (Piece::Preamble(bytes), None) => dealer.preamble(bytes),
                    (Piece::Row(row), None) => dealer.row(&row),
                    (Piece::Preamble(bytes), Some(segment)) => segment.preamble.extend_from_slice(bytes),
                    (Piece::Row(row), Some(segment)) => {
                        segment.size += row.bytes.len() + 64;
                        segment.rows.push((Bytes::copy_from_slice(row.bytes), row.line, row.lines));
                    }
                }
                Ok(())
            };
            let (split, ended) = match event {
                Event::Data(data) => (splitter.feed(&data, &mut sink), false),
                Event::End => (splitter.finish(&mut sink), true),
                Event::Failed(machine, error) => {
                    return self
                        .end_copy(
                            all.minus(MachineSet::only(machine)),
                            &mut dealer,
                            Some(Failure::Machine(machine, error)),
                        )
                        .await;
                }
            };
            let failure = split.err().map(|error| {
                Failure::Own(splitter.line(), error.context(&format!("COPY {}, line {}", table.name, splitter.line())))
            });
            match &mut segment {
                None if ended || failure.is_some() => return self.end_copy(all, &mut dealer, failure).await,
                None => self.send_shares(all, &mut dealer),
                Some(segment) if ended || failure.is_some() || segment.size > SEGMENT => {
                    tag = tag.plus(&self.copy_segment(copy, key, segment, &mut dealer, failure).await?);
                    if ended {
                        return Ok(tag);
                    }
                }
                Some(_) => {}
            }
        }
    }

    fn send_shares(&mut self, machines: MachineSet, dealer: &mut Dealer<'_>) {
        for (machine, conn) in self.txn.conns(machines) {
            let unsent = &mut dealer.shares[machine].unsent;
            if !unsent.is_empty() {
                put_body(&mut conn.link.output, b'd', unsent);
                unsent.clear();
            }
        }
    }

    /// Lets the machines finish what they have, even after a failure: one of them may fail at an
    /// earlier line, which is the error that one Postgres would give.
    async fn end_copy(
        &mut self,
        mut busy: MachineSet,
        dealer: &mut Dealer<'_>,
        failure: Option<Failure>,
    ) -> Result<Tag> {
        self.send_shares(busy, dealer);
        self.sequences.note_last_row(dealer.last_row);
        self.txn.conns(busy).for_each(|(_, conn)| conn.end_copy(true));
        let (mut failures, mut tag) = (Vec::from_iter(failure), Tag::default());
        while !busy.is_empty() {
            match self.next(busy).await {
                Ok((_, Frame { tag: b'C', body })) => tag = tag.plus(&Tag(body)),
                Ok((machine, Frame { tag: b'Z', .. })) => busy = busy.minus(MachineSet::only(machine)),
                Ok(_) => {}
                Err(error) => {
                    let Some((machine, _)) = self.txn.conns(busy).find(|(_, conn)| conn.has_failed()) else {
                        return Err(error);
                    };
                    busy = busy.minus(MachineSet::only(machine));
                    failures.push(Failure::Machine(machine, error));
                }
            }
        }
        let located = failures.into_iter().map(|failure| match failure {
            Failure::Own(line, error) => (line, error),
            Failure::Machine(machine, error) => dealer.locate(machine, error),
        });
        located.min_by_key(|(line, _)| *line).map_or(Ok(tag), |(_, error)| Err(error))
    }

    /// Evaluates the key's default for each waiting row, and copies the rows with their keys added.
    async fn copy_segment(
        &mut self,
        copy: &Copy,
        key: usize,
        segment: &mut Segment,
        dealer: &mut Dealer<'_>,
        failure: Option<Failure>,
    ) -> Result<Tag> {
        let (table, snapshot) = (dealer.table, &dealer.context.snapshot);
        let (column, binary, all) =
            (&table.columns[key], matches!(dealer.dialect.format, Format::Binary), snapshot.map.machines());
        let type_name = snapshot.schema.type_of(column.type_oid).map_or(dealer.kind.type_name(), |known| &known.name);
        let sql = format!(
            "SELECT CAST({} AS {type_name}) FROM pg_catalog.generate_series(1, {})",
            plan::default_sql(table, key),
            segment.rows.len()
        );
        self.txn.conn(HOME)?.call(&sql, &[], binary);
        let keys = self.replies(MachineSet::only(HOME)).await?.pop().unwrap_or_default().rows;

        let columns: Vec<String> = copy.columns.iter().chain([&column.name]).map(|name| quote::name(name)).collect();
        let sql =
            format!("COPY {} ({}) {}", quote::qualified(&[&table.schema, &table.name]), columns.join(", "), copy.tail);
        self.start_copy(all, sql.as_bytes(), false).await?;
        dealer.shares.fill_with(Share::default);
        let mut bytes = BytesMut::new();
        if !segment.preamble.is_empty() {
            match binary {
                true => bytes.extend_from_slice(&segment.preamble),
                false => append_field(&dealer.dialect, &segment.preamble, column.name.as_bytes(), &mut bytes),
            }
            dealer.preamble(&bytes);
        }
        segment.size = 0;
        for ((own, line, lines), key) in segment.rows.drain(..).zip(&keys) {
            let Some(key) = row::fields(key).next().flatten() else {
                let message = format!(
                    "null value in column \"{}\" of relation \"{}\" violates not-null constraint",
                    column.name, table.name
                );
                return Err(Error::new(code::NOT_NULL_VIOLATION, message).hint("Every row needs its shard key."));
            };
            bytes.clear();
            append_field(&dealer.dialect, &own, key, &mut bytes);
            dealer.row(&Row { bytes: &bytes, key: Some(key), line, lines });
        }
        self.end_copy(all, dealer, failure).await
    }
}

enum Failure {
    /// Found by the proxy, at this line.
    Own(u64, Error),
    Machine(MachineId, Error),
}
