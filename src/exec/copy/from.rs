//! COPY FROM. Only a row's key is decoded; its own bytes go to the machine that owns it.

mod dealer;
mod segment;
mod times;

use std::future::poll_fn;
use std::task::{Poll, ready};

use bytes::{Bytes, BytesMut};

use self::dealer::{Dealer, Failure, Share};
use self::segment::{Segment, copy_segment};
use self::times::{clock_columns, widened};
use super::listed_columns;
use crate::error::{Error, Result, code};
use crate::exec::client::client_gone;
use crate::exec::effects::indexes::finish_indexing;
use crate::exec::effects::reference::{ship_changes, start_shipping};
use crate::exec::query::relative::holds_times;
use crate::exec::query::stand_ins::share_time;
use crate::exec::run::draws::note_last_row;
use crate::exec::{Call, Context, StatementRun};
use crate::placement::schema::{self, Placement, Relation};
use crate::placement::{MachineId, MachineSet, Scheme};
use crate::plan::{self, Access};
use crate::sql::copy::Copy;
use crate::sql::names::Effect;
use crate::sql::{clocks, quote};
use crate::txn::Transaction;
use crate::wire::copy::{Dialect, Encoder, Format, KeyField, Piece, Splitter};
use crate::wire::response::Tag;
use crate::wire::{Frame, put_body, row, tag};

/// The client is read no further while a machine has this much unsent.
const HIGH_WATER: usize = 256 * 1024;
/// How many bytes of rows get their keys at a time, when home has to work those out.
const SEGMENT: usize = 2 << 20;

const EMPTY_BINARY: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

fn header_of(columns: &[&String], dialect: &Dialect) -> BytesMut {
    let (mut names, mut line) = (BytesMut::new(), BytesMut::new());
    row::put_row(&mut names, columns.iter().map(|name| Some(name.as_bytes())));
    Encoder::new(dialect.clone(), Vec::new()).encode(&names, &mut line);
    line
}

enum Event {
    Data(Bytes),
    End,
    /// A machine has failed, and is at the end of its request.
    Failed(MachineId, Error),
}

pub async fn copy_in(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    copy: &Copy,
    table: Option<&Relation>,
    context: &Context,
) -> Result<Tag> {
    run.open_transaction();
    if let Some(table) = table {
        let max_depth = run.worker.config().limits.max_nesting_depth;
        plan::check_bulk_write(table, schema::Event::Insert, context.names(), max_depth)?;
        if context.names().effects_of_write(table, schema::Event::Insert).has(Effect::StoredClock) {
            share_time(run, run.only_home(), b"", context).await?;
        }
    }
    if let Some((table, (key, scheme))) = table.and_then(|table| Some((table, table.key()?))) {
        let effects = context.names().effects_of_code(&format!("INSERT INTO {}", quote::name(&table.name)));
        run.indexing = effects.has(Effect::Indexed).then_some(MachineSet::EMPTY);
        let tag = copy_dealt(run, call, copy, Dealer::new(copy, table, key, scheme, context)?).await?;
        return finish_indexing(run, context).await.map(|()| tag);
    }
    let effects = table.map(|table| context.names().effects_of_code(&quote::name(&table.name))).unwrap_or_default();
    if table.is_some_and(|table| matches!(table.placement, Placement::View { .. })) && effects.sharded.is_some() {
        return Err(Error::refusal(
            "COPY into a view of sharded tables is not supported",
            "Copy into the table itself.",
        ));
    }
    let sets_off =
        |table| context.names().effects_of_write(table, schema::Event::Insert).has(Effect::FunctionWritesReference);
    let (home, ships) = (run.only_home(), effects.has(Effect::Reference) || table.is_some_and(sets_off));
    if ships {
        start_shipping(run, context).await?;
    }
    run.enlist(home, Access::MayWrite, context).await?;
    let lacks_time = |table: &&Relation| {
        let mut left = table.columns.iter().filter(|own| !copy.columns.is_empty() && !copy.columns.contains(&own.name));
        run.txn.current.timekeeper != Some(run.home())
            && left.any(|own| clocks::clock_default(own, context.names()).is_some())
    };
    let tag = match table.filter(lacks_time) {
        Some(_) if !copy.with_client => {
            return Err(clocks::own_time("a default of this table", "Use STDIN, as psql's \\copy does."));
        }
        Some(table) => copy_dealt(run, call, copy, Dealer::new(copy, table, &[], &Scheme::default(), context)?).await?,
        None => copy_to_home(run, call, copy).await?,
    };
    if ships {
        ship_changes(run, context).await?;
    }
    Ok(tag)
}

/// The client's data goes there unread.
async fn copy_to_home(run: &mut StatementRun<'_>, call: Call<'_>, copy: &Copy) -> Result<Tag> {
    let home = run.only_home();
    if copy.with_client {
        start_copy(run, home, &call.statement.sql, true).await?;
        loop {
            match copy_event(run, home).await? {
                Event::Data(data) => put_body(&mut run.txn.conn(run.home())?.link.output, tag::COPY_DATA, &data),
                Event::End => break run.txn.conn(run.home())?.end_copy(true),
                Event::Failed(_, error) => return Err(error),
            }
        }
    } else {
        run.txn.conn(run.home())?.query(&call.statement.sql);
    }
    Ok(run.replies(home).await?.pop().unwrap_or_default().tag)
}

/// Waits until every machine is ready for data, and only then asks the client for it.
pub async fn start_copy(run: &mut StatementRun<'_>, machines: MachineSet, sql: &[u8], invite: bool) -> Result<()> {
    run.txn.conns(machines).for_each(|(_, conn)| conn.query(sql));
    let mut waiting = machines;
    while !waiting.is_empty() {
        match run.next(waiting).await? {
            (machine, Frame { tag: tag::COPY_IN_RESPONSE, body }) => {
                waiting = waiting.minus(MachineSet::only(machine));
                if invite && waiting.is_empty() {
                    run.client.send(tag::COPY_IN_RESPONSE, &body);
                    run.client.took_sync = false;
                }
            }
            (_, Frame { tag: tag::READY_FOR_QUERY, .. }) => {
                return Err(Error::protocol("a machine did not start the COPY"));
            }
            _ => {}
        }
    }
    Ok(())
}

/// The machines are written to only when the client's buffered messages are used up, so that
/// many small ones make one write.
async fn copy_event(run: &mut StatementRun<'_>, machines: MachineSet) -> Result<Event> {
    let has_room = |txn: &mut Transaction| txn.conns(machines).all(|(_, conn)| conn.link.output.len() < HIGH_WATER);
    poll_fn(|cx| {
        loop {
            if has_room(run.txn)
                && let Some(Frame { tag, body }) = run.client.link.take(false)?
            {
                return Poll::Ready(match tag {
                    tag::COPY_DATA => Ok(Event::Data(body)),
                    tag::COPY_DONE => Ok(Event::End),
                    tag::FLUSH | tag::SYNC => continue,
                    tag::COPY_FAIL => {
                        let why = String::from_utf8_lossy(body.strip_suffix(&[0]).unwrap_or(&body));
                        Err(Error::new(code::CANCELED, format!("COPY from stdin failed: {why}")))
                    }
                    _ => Err(Error::protocol(format!("unexpected message type 0x{tag:02X} during COPY from stdin"))),
                });
            }
            for (machine, conn) in run.txn.conns(machines) {
                while !run.client.is_congested()
                    && let Poll::Ready(reply) = conn.poll_reply(cx)
                {
                    match reply {
                        Ok(Frame { tag: tag::NOTICE_RESPONSE, body }) => run.client.send(tag::NOTICE_RESPONSE, &body),
                        Ok(_) => {}
                        Err(error) => return Poll::Ready(Ok(Event::Failed(machine, error))),
                    }
                }
            }
            let (unread, was_congested) = (run.client.link.unread(), run.client.is_congested());
            if let Poll::Ready(stop) = run.client.poll_interrupt(cx) {
                return Poll::Ready(Err(stop.into()));
            }
            // The machines weren't polled to the end, so nothing of theirs would wake us.
            if was_congested && !run.client.is_congested() {
                continue;
            }
            if !has_room(run.txn) {
                return Poll::Pending;
            }
            if run.client.link.unread() == unread && !run.client.link.has_frame() && !ready!(run.client.poll_more(cx)) {
                return Poll::Ready(Err(client_gone()));
            }
        }
    })
    .await
}

async fn copy_dealt(run: &mut StatementRun<'_>, call: Call<'_>, copy: &Copy, mut dealer: Dealer<'_>) -> Result<Tag> {
    let table = dealer.table;
    let all = if dealer.key.is_empty() { run.only_home() } else { dealer.context.snapshot.map.machines() };
    let listed = listed_columns(copy, table);
    let field = |&column: &usize| {
        let name = &table.columns[column].name;
        let [force_not_null, force_null] = ["force_not_null", "force_null"].map(|option| copy.forces(option, name));
        Some(KeyField { position: listed.iter().position(|own| *own == name)?, force_not_null, force_null })
    };
    dealer.fields = dealer.key.iter().map(field).collect();
    let is_time =
        |&at: &usize| !dealer.is_binary() && holds_times(table.columns[at].type_oid, &dealer.context.snapshot.schema);
    dealer.times = (0..table.columns.len()).filter(is_time).filter_map(|at| field(&at)).collect();
    let key_field = dealer.fields.first().copied().flatten().unwrap_or_default();
    let version = dealer.context.reported.get("server_version").and_then(|version| version.get(..2)?.parse().ok());
    let max_row = run.worker.config().limits.max_message_size;
    let mut splitter = Splitter::new(dealer.dialect.clone(), key_field, max_row).for_version(version.unwrap_or(15));

    run.enlist(all, Access::MayWrite, dealer.context).await?;
    let added = clock_columns(run, copy, table, all, dealer.context).await?;
    start_copy(run, all, &call.statement.sql, true).await?;
    // If columns are to be added or home is to work out keys, this COPY only checks the statement.
    let has_times = !dealer.is_binary() && dealer.scheme.kinds.iter().any(|kind| kind.is_time());
    let mut segment = (has_times || dealer.fields.iter().any(Option::is_none)).then(Segment::default);
    if segment.is_some() || !added.is_empty() {
        match dealer.dialect.format {
            Format::Binary => dealer.preamble(EMPTY_BINARY),
            _ if dealer.dialect.header => dealer.preamble(&header_of(&listed, &dealer.dialect)),
            _ => {}
        }
        end_copy(run, all, &mut dealer, None).await?;
    }
    if segment.is_none() && !added.is_empty() {
        let wider = widened(copy, table, added.iter().map(|(name, _)| name));
        start_copy(run, all, wider.as_bytes(), false).await?;
        dealer.shares.fill_with(Share::default);
    }
    dealer.added = added;
    let (copying, mut tag) = (if segment.is_some() { MachineSet::EMPTY } else { all }, Tag::counted("COPY", 0));
    loop {
        let event = copy_event(run, copying).await?;
        let mut sink = |piece: Piece<'_>| {
            if let Piece::Row(row) = &piece {
                dealer.check_times(row)?;
            }
            match (piece, &mut segment) {
                (Piece::Preamble(bytes), None) => dealer.preamble(bytes),
                (Piece::Row(row), None) => dealer.row(&row),
                (Piece::Preamble(bytes), Some(segment)) => segment.preamble.extend_from_slice(bytes),
                (Piece::Row(row), Some(segment)) => segment.add(&row, &dealer),
            }
            Ok(())
        };
        let (split, ended) = match event {
            Event::Data(data) => (splitter.feed(&data, &mut sink), false),
            Event::End => (splitter.finish(&mut sink), true),
            Event::Failed(machine, error) => {
                let failure = dealer.locate(machine, error);
                return end_copy(run, all.minus(MachineSet::only(machine)), &mut dealer, Some(failure)).await;
            }
        };
        let line = splitter.line();
        let failure = split
            .err()
            .map(|error| Failure { line, error: error.context(&format!("COPY {}, line {line}", table.name)) });
        match &mut segment {
            None if ended || failure.is_some() => return end_copy(run, all, &mut dealer, failure).await,
            None => send_shares(run.txn, all, &mut dealer),
            Some(segment) if ended || failure.is_some() || segment.size > SEGMENT => {
                tag = tag.plus(&copy_segment(run, (&call.statement.sql, copy), segment, &mut dealer, failure).await?);
                if ended {
                    return Ok(tag);
                }
            }
            Some(_) => {}
        }
    }
}

fn send_shares(txn: &mut Transaction, machines: MachineSet, dealer: &mut Dealer<'_>) {
    for (machine, conn) in txn.conns(machines) {
        let unsent = &mut dealer.shares[machine].unsent;
        if !unsent.is_empty() {
            put_body(&mut conn.link.output, tag::COPY_DATA, unsent);
            unsent.clear();
        }
    }
}

/// Lets the machines finish what they have, even after a failure: one of them may fail at an
/// earlier line, which is the error that one Postgres would give.
pub async fn end_copy(
    run: &mut StatementRun<'_>,
    mut busy: MachineSet,
    dealer: &mut Dealer<'_>,
    failure: Option<Failure>,
) -> Result<Tag> {
    send_shares(run.txn, busy, dealer);
    note_last_row(run, dealer.last_row);
    run.txn.conns(busy).for_each(|(_, conn)| conn.end_copy(true));
    let (mut failures, mut tag) = (Vec::from_iter(failure), Tag::default());
    while !busy.is_empty() {
        match run.next(busy).await {
            Ok((_, Frame { tag: tag::COMMAND_COMPLETE, body })) => tag = tag.plus(&Tag(body)),
            Ok((machine, Frame { tag: tag::READY_FOR_QUERY, .. })) => busy = busy.minus(MachineSet::only(machine)),
            Ok(_) => {}
            Err(error) => {
                let Some((machine, _)) = run.txn.conns(busy).find(|(_, conn)| conn.has_failed()) else {
                    return Err(error);
                };
                busy = busy.minus(MachineSet::only(machine));
                failures.push(dealer.locate(machine, error));
            }
        }
    }
    failures.into_iter().min_by_key(|failure| failure.line).map_or(Ok(tag), |first| Err(first.error))
}
