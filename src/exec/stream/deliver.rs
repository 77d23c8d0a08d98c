//! Reading a stream's rows from its machines, and giving them to the client.

use std::collections::VecDeque;

use bytes::Bytes;

use super::{Cursor, Outcome, Source, Stream};
use crate::error::{Result, field};
use crate::exec::budget::{Budget, ROW_OVERHEAD};
use crate::exec::direct::{Relay, relay_description, relay_replies};
use crate::exec::key_check::check_key_changes;
use crate::exec::{Fetch, StatementRun, failed_transaction};
use crate::placement::{MachineId, MachineSet};
use crate::txn::{State, Transaction};
use crate::wire::request::{self, Arguments};
use crate::wire::response::Tag;
use crate::wire::tag;

/// The most that a machine is asked for at a time, for a portal that may be suspended.
const MAX_BATCH: u32 = 1000;

/// Reads one reply from one of the busy machines, and gives it if it is a row.
async fn read_reply(
    run: &mut StatementRun<'_>,
    stream: &mut Stream,
    from: MachineSet,
) -> Result<Option<(MachineId, Bytes)>> {
    let rewritten = stream.as_written.is_none();
    let (machine, frame) =
        run.next(from).await.map_err(|error| if rewritten { error.without(field::POSITION) } else { error })?;
    let only = MachineSet::only(machine);
    stream.uncounted += u64::from(rewritten && frame.tag == tag::DATA_ROW);
    match frame.tag {
        tag::DATA_ROW if stream.translated.affect(machine) => {
            return Ok(Some((machine, stream.translated.translate(&frame.body, machine, &stream.snapshot).freeze())));
        }
        tag::DATA_ROW => return Ok(Some((machine, frame.body))),
        tag::PARSE_COMPLETE if stream.is_last => run.client.acknowledge_parse(),
        tag::BIND_COMPLETE if stream.is_last => run.client.acknowledge(),
        tag::ROW_DESCRIPTION if std::mem::take(&mut stream.describes) => {
            let formats = stream.as_written.as_ref().map(Arguments::results).unwrap_or_default();
            relay_description(run.client, &frame.body, machine, &mut stream.translated, formats, &stream.snapshot)?;
        }
        tag::NO_DATA if std::mem::take(&mut stream.describes) && !run.speaks_simple => {
            run.client.send(tag::NO_DATA, &[])
        }
        tag::COMMAND_COMPLETE => {
            let tag = Tag(frame.body);
            run.found_on = if tag.rows() > 0 { Some(machine) } else { run.found_on };
            (stream.tag, stream.paused) = (stream.tag.plus(&tag), stream.paused.minus(only))
        }
        tag::READY_FOR_QUERY => {
            stream.busy = stream.busy.minus(only);
            if stream.busy.is_empty() {
                run.worker.counters.gathered_rows.increment(std::mem::take(&mut stream.uncounted));
            }
        }
        _ => {}
    }
    Ok(None)
}

/// The next row of any of these machines; `None` when they have no more.
pub async fn pull_row(
    run: &mut StatementRun<'_>,
    stream: &mut Stream,
    wanted: MachineSet,
) -> Result<Option<(MachineId, Bytes)>> {
    loop {
        if !stream.portal.is_empty() {
            for machine in wanted.iter() {
                if let Some(row) = stream.queues[stream.machines.rank(machine)].pop_front() {
                    stream.budget.refund(row.len() + ROW_OVERHEAD);
                    return Ok(Some((machine, row)));
                }
            }
            for machine in wanted.intersection(stream.paused).minus(stream.busy).iter() {
                let conn = run.txn.conn(machine)?;
                request::execute(conn.request(), &stream.portal, stream.batch);
                conn.sync();
                stream.busy = stream.busy.union(MachineSet::only(machine));
            }
        }
        let from = wanted.intersection(stream.busy);
        if from.is_empty() {
            return Ok(None);
        }
        if let Some(row) = read_reply(run, stream, from).await? {
            return Ok(Some(row));
        }
    }
}

/// Every row, counted against the statement's budget.
pub async fn collect_rows(run: &mut StatementRun<'_>, stream: &mut Stream) -> Result<Vec<(MachineId, Bytes)>> {
    let mut rows = Vec::new();
    while let Some((machine, row)) = pull_row(run, stream, stream.machines).await? {
        stream.budget.spend(row.len() + ROW_OVERHEAD, stream.step)?;
        rows.push((machine, row));
    }
    Ok(rows)
}

/// Reads all that the client may ask for, and keeps it within the statement's budget.
pub async fn hold_rows(run: &mut StatementRun<'_>, stream: &mut Stream) -> Result<()> {
    if !matches!(stream.source, Source::Held(_)) {
        let wanted = stream.remaining.map_or(u64::MAX, |rows| rows.saturating_add(stream.skip));
        let mut rows = VecDeque::new();
        while (rows.len() as u64) < wanted
            && let Some(row) = next_row(run, stream).await?
        {
            stream.budget.spend(row.len() + ROW_OVERHEAD, stream.step)?;
            rows.push_back(row);
        }
        stream.source = Source::Held(rows);
    }
    park_stream(run, stream, false).await
}

async fn next_row(run: &mut StatementRun<'_>, stream: &mut Stream) -> Result<Option<Bytes>> {
    loop {
        let hungry = match &mut stream.source {
            Source::AnyOrder => return Ok(pull_row(run, stream, stream.machines).await?.map(|(_, row)| row)),
            Source::Held(rows) => return Ok(rows.pop_front()),
            Source::Sorted { hungry, .. } => *hungry,
        };
        let pulled = if hungry.is_empty() { None } else { pull_row(run, stream, hungry).await? };
        let Source::Sorted { heap, hungry, previous } = &mut stream.source else { continue };
        if let Some((machine, row)) = pulled {
            heap.push(stream.machines.rank(machine), row)?;
            *hungry = hungry.minus(MachineSet::only(machine));
            if !hungry.is_empty() {
                continue;
            }
        }
        // Every machine now has its least row in the heap, or has no more.
        let Some((rank, row)) = heap.pop() else { return Ok(None) };
        *hungry = stream.machines.iter().nth(rank).map_or(MachineSet::EMPTY, MachineSet::only);
        match previous {
            Some(Some(key)) if key == heap.last_key() => {}
            Some(key) => {
                *key = Some(heap.last_key().to_vec());
                return Ok(Some(row));
            }
            None => return Ok(Some(row)),
        }
    }
}

/// Reads the machines' requests to their ends, so that other statements can use the connections.
pub async fn park_stream(run: &mut StatementRun<'_>, stream: &mut Stream, keep_rows: bool) -> Result<()> {
    while !stream.busy.is_empty() {
        if let Some((machine, row)) = read_reply(run, stream, stream.busy).await?.filter(|_| keep_rows) {
            stream.budget.spend(row.len() + ROW_OVERHEAD, stream.step)?;
            stream.queues[stream.machines.rank(machine)].push_back(row);
        }
    }
    Ok(())
}

/// Sends the client the rows that it asked for.
pub async fn deliver(run: &mut StatementRun<'_>, mut stream: Stream, fetch: Fetch) -> Result<Outcome> {
    let wanted = match fetch {
        Fetch::Nothing => 0,
        Fetch::Rows(rows) => u64::from(rows),
        Fetch::All => u64::MAX,
    };
    // One machine is asked for exactly what the client wants, so that it evaluates no more.
    stream.batch = fetch.max_rows().min(if stream.machines.len() > 1 { MAX_BATCH } else { u32::MAX });
    if matches!(stream.source, Source::Held(_)) {
        run.client.acknowledge();
    }
    let mut sent = 0;
    if fetch == Fetch::All && stream.is_plain() {
        let machines = stream.machines;
        while let Some((machine, row)) = pull_row(run, &mut stream, machines).await? {
            run.emit(&row, None)?;
            let more = if stream.translated.affect(machine) { 0 } else { run.pass_rows(machine)? };
            stream.uncounted += if stream.as_written.is_none() { more } else { 0 };
            sent += 1 + more;
        }
    }
    while sent < wanted && stream.remaining != Some(0) {
        let Some(row) = next_row(run, &mut stream).await? else { break };
        if stream.skip > 0 {
            stream.skip -= 1;
            continue;
        }
        run.emit(&row, stream.shown)?;
        (sent, stream.remaining) = (sent + 1, stream.remaining.map(|rows| rows - 1));
        if run.client.is_congested() {
            run.client.relieve().await?;
        }
    }
    // Outside a transaction the portal ends with this batch, so nothing is kept for later.
    park_stream(run, &mut stream, sent == wanted && run.txn.state() != State::Idle).await?;
    run.client.acknowledge();
    stream.has_sent_rows |= sent > 0;
    if sent == wanted {
        return Ok(Outcome::Suspended(Box::new(Cursor::Spread(Box::new(stream)))));
    }
    if let Some(check) = stream.key_check.take() {
        check_key_changes(run, &check).await?;
    }
    // Postgres counts only the rows of a portal's last Execute.
    let tag = match stream.tag.split() {
        _ if !stream.is_write => Tag::counted("SELECT", sent),
        Some((verb, _)) if stream.has_sent_rows => Tag::counted(verb, sent),
        _ => stream.tag.clone(),
    };
    close_stream(run.txn, &stream);
    Ok(Outcome::Done(tag))
}

pub async fn resume(run: &mut StatementRun<'_>, cursor: Box<Cursor>, fetch: Fetch) -> Result<Outcome> {
    let machines = match &*cursor {
        Cursor::Direct { machine, .. } => MachineSet::only(*machine),
        Cursor::Spread(stream) => stream.machines,
    };
    run.txn.note_heard(machines);
    fetch_more(run, cursor, fetch).await.inspect(|_| run.txn.note_seen(true))
}

async fn fetch_more(run: &mut StatementRun<'_>, mut cursor: Box<Cursor>, fetch: Fetch) -> Result<Outcome> {
    if run.txn.state() == State::Failed {
        return Err(failed_transaction());
    }
    let (machine, portal, columns) = match *cursor {
        Cursor::Direct { machine, ref portal, ref mut columns } => (machine, portal, columns),
        Cursor::Spread(stream) => return deliver(run, *stream, fetch).await,
    };
    let context = run.context().await?;
    let conn = run.txn.conn(machine)?;
    request::execute(conn.request(), portal, fetch.max_rows());
    conn.sync();
    match relay_replies(run, Relay::new(machine, columns, request::Formats::default(), &context)).await? {
        Some(outcome) => {
            close_portal(run.txn, &cursor);
            Ok(outcome)
        }
        None => Ok(Outcome::Suspended(cursor)),
    }
}

/// Closes the machines' portals, along with their next request.
pub fn close_portal(txn: &mut Transaction, cursor: &Cursor) {
    match cursor {
        Cursor::Direct { machine, portal, .. } => close_portals(txn, MachineSet::only(*machine), portal),
        Cursor::Spread(stream) => close_stream(txn, stream),
    }
}

pub fn close_stream(txn: &mut Transaction, stream: &Stream) {
    close_portals(txn, stream.machines, &stream.portal);
    close_portals(txn, stream.machines, stream.cursor.as_ref().map_or(b"", |name| name.as_bytes()));
}

pub fn close_portals(txn: &mut Transaction, machines: MachineSet, portal: &[u8]) {
    txn.conns(machines).filter(|_| !portal.is_empty()).for_each(|(_, conn)| conn.close_portal(portal));
}

/// For a statement whose rows are all at hand.
pub async fn deliver_rows(run: &mut StatementRun<'_>, rows: Vec<Bytes>, tag: Tag, fetch: Fetch) -> Result<Outcome> {
    let empty = Stream::new(MachineSet::EMPTY, Vec::new(), &run.snapshot(), Budget::new(run.worker));
    deliver(run, empty.holding(rows.into(), tag), fetch).await
}
