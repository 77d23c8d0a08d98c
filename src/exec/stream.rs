//! Rows from several machines as one result, read no faster than the client takes them.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::budget::{Budget, ROW_OVERHEAD};
use super::direct::Relay;
use super::query::launch::KeyCheck;
use super::statement::{Fetch, Outcome};
use super::{Executor, failed_transaction, oids};
use crate::catalog::Snapshot;
use crate::error::{Error, Result, field};
use crate::merge::{KWay, SortKey};
use crate::placement::{MachineId, MachineSet};
use crate::txn::State;
use crate::wire::request::{self, Arguments};
use crate::wire::response::Tag;
use crate::wire::tag;

/// The most that a machine is asked for at a time, for a portal that may be suspended.
const MAX_BATCH: u32 = 1000;

/// A portal with rows left.
pub enum Cursor {
    Direct { machine: MachineId, portal: Vec<u8>, columns: oids::Columns },
    Spread(Box<Stream>),
}

pub struct Stream {
    snapshot: Arc<Snapshot>,
    portal: Vec<u8>,
    machines: MachineSet,
    /// Those with a request under way, and those whose portal has rows that weren't asked for yet.
    busy: MachineSet,
    paused: MachineSet,
    /// Rows read ahead, by the machine's rank.
    queues: Vec<VecDeque<Bytes>>,
    batch: u32,
    /// Rows read from the machines that the metric doesn't have yet.
    uncounted: u64,
    has_sent_rows: bool,
    pub budget: Budget,
    /// For errors about the budget.
    pub step: usize,
    pub source: Source,
    pub skip: u64,
    pub remaining: Option<u64>,
    /// How many columns the client sees, where there are more.
    pub shown: Option<usize>,
    pub translated: oids::Columns,
    /// The client's own statement and arguments are running, so descriptions and positions are its own.
    pub as_written: Option<Arguments>,
    pub describes: bool,
    /// The client speaks the simple protocol, which has no NoData.
    pub is_simple: bool,
    /// The sum of the machines' tags.
    pub tag: Tag,
    pub is_write: bool,
    /// Its rows go to the client, who is owed replies once a machine has accepted it.
    pub is_last: bool,
    /// The cursor from which its portal fetches, if it reads under a kept snapshot.
    pub cursor: Option<String>,
    /// Due when it has given its last row.
    pub key_check: Option<KeyCheck>,
}

pub enum Source {
    AnyOrder,
    Sorted { heap: KWay, hungry: MachineSet, previous: Option<Option<Vec<u8>>> },
    Held(VecDeque<Bytes>),
}

impl Source {
    /// With `distinct`, a row whose keys equal the previous row's is dropped.
    pub fn sorted(machines: MachineSet, keys: Vec<SortKey>, distinct: bool) -> Self {
        Self::Sorted { heap: KWay::new(machines.len(), keys), hungry: machines, previous: distinct.then_some(None) }
    }
}

impl Stream {
    /// For machines that have been sent their requests. A named portal is bound but not yet executed.
    pub fn new(machines: MachineSet, portal: Vec<u8>, snapshot: &Arc<Snapshot>, budget: Budget) -> Self {
        Self {
            snapshot: Arc::clone(snapshot),
            machines,
            busy: machines,
            paused: if portal.is_empty() { MachineSet::EMPTY } else { machines },
            portal,
            queues: vec![VecDeque::new(); machines.len()],
            batch: 0,
            uncounted: 0,
            has_sent_rows: false,
            budget,
            step: 0,
            source: Source::AnyOrder,
            skip: 0,
            remaining: None,
            shown: None,
            translated: oids::Columns::default(),
            as_written: None,
            describes: false,
            is_simple: false,
            tag: Tag::default(),
            is_write: false,
            is_last: true,
            cursor: None,
            key_check: None,
        }
    }

    /// Whether every row goes to the client whole, as soon as it has been read.
    fn is_plain(&self) -> bool {
        matches!(self.source, Source::AnyOrder)
            && (self.skip, self.remaining, self.shown) == (0, None, None)
            && self.portal.is_empty()
    }
}

impl Executor {
    /// Reads one reply from one of the busy machines, and gives it if it is a row.
    async fn read(&mut self, stream: &mut Stream, from: MachineSet) -> Result<Option<(MachineId, Bytes)>> {
        let rewritten = stream.as_written.is_none();
        let (machine, frame) =
            self.next(from).await.map_err(|error| if rewritten { error.without(field::POSITION) } else { error })?;
        let only = MachineSet::only(machine);
        stream.uncounted += u64::from(rewritten && frame.tag == tag::DATA_ROW);
        match frame.tag {
            tag::DATA_ROW if stream.translated.affect(machine) => {
                return Ok(Some((
                    machine,
                    stream.translated.translate(&frame.body, machine, &stream.snapshot).freeze(),
                )));
            }
            tag::DATA_ROW => return Ok(Some((machine, frame.body))),
            tag::PARSE_COMPLETE if stream.is_last => self.client.acknowledge_parse(),
            tag::BIND_COMPLETE if stream.is_last => self.client.acknowledge(),
            tag::ROW_DESCRIPTION if std::mem::take(&mut stream.describes) => {
                let formats = stream.as_written.as_ref().map(Arguments::results).unwrap_or_default();
                self.relay_description(&frame.body, machine, &mut stream.translated, formats, &stream.snapshot)?;
            }
            tag::NO_DATA if std::mem::take(&mut stream.describes) && !stream.is_simple => {
                self.client.send(tag::NO_DATA, &[])
            }
            tag::COMMAND_COMPLETE => {
                (stream.tag, stream.paused) = (stream.tag.plus(&Tag(frame.body)), stream.paused.minus(only))
            }
            tag::READY_FOR_QUERY => {
                stream.busy = stream.busy.minus(only);
                if stream.busy.is_empty() {
                    self.worker.counters.gathered_rows.increment(std::mem::take(&mut stream.uncounted));
                }
            }
            _ => {}
        }
        Ok(None)
    }

    /// The next row of any of these machines; `None` when they have no more.
    pub async fn pull(&mut self, stream: &mut Stream, wanted: MachineSet) -> Result<Option<(MachineId, Bytes)>> {
        loop {
            if !stream.portal.is_empty() {
                for machine in wanted.iter() {
                    if let Some(row) = stream.queues[stream.machines.rank(machine)].pop_front() {
                        stream.budget.refund(row.len() + ROW_OVERHEAD);
                        return Ok(Some((machine, row)));
                    }
                }
                for machine in wanted.intersection(stream.paused).minus(stream.busy).iter() {
                    let conn = self.txn.conn(machine)?;
                    request::execute(conn.request(), &stream.portal, stream.batch);
                    conn.sync();
                    stream.busy = stream.busy.union(MachineSet::only(machine));
                }
            }
            let from = wanted.intersection(stream.busy);
            if from.is_empty() {
                return Ok(None);
            }
            if let Some(row) = self.read(stream, from).await? {
                return Ok(Some(row));
            }
        }
    }

    /// Every row, counted against the statement's budget.
    pub async fn collect(&mut self, stream: &mut Stream) -> Result<Vec<(MachineId, Bytes)>> {
        let mut rows = Vec::new();
        while let Some((machine, row)) = self.pull(stream, stream.machines).await? {
            stream.budget.spend(row.len() + ROW_OVERHEAD, stream.step)?;
            rows.push((machine, row));
        }
        Ok(rows)
    }

    /// Reads all that the client may ask for, and keeps it within the statement's budget.
    pub async fn hold(&mut self, stream: &mut Stream) -> Result<()> {
        if !matches!(stream.source, Source::Held(_)) {
            let wanted = stream.remaining.map_or(u64::MAX, |rows| rows.saturating_add(stream.skip));
            let mut rows = VecDeque::new();
            while (rows.len() as u64) < wanted
                && let Some(row) = self.next_row(stream).await?
            {
                stream.budget.spend(row.len() + ROW_OVERHEAD, stream.step)?;
                rows.push_back(row);
            }
            stream.source = Source::Held(rows);
        }
        self.park(stream, false).await
    }

    async fn next_row(&mut self, stream: &mut Stream) -> Result<Option<Bytes>> {
        loop {
            let hungry = match &mut stream.source {
                Source::AnyOrder => return Ok(self.pull(stream, stream.machines).await?.map(|(_, row)| row)),
                Source::Held(rows) => return Ok(rows.pop_front()),
                Source::Sorted { hungry, .. } => *hungry,
            };
            let pulled = if hungry.is_empty() { None } else { self.pull(stream, hungry).await? };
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
    async fn park(&mut self, stream: &mut Stream, keep_rows: bool) -> Result<()> {
        while !stream.busy.is_empty() {
            if let Some((machine, row)) = self.read(stream, stream.busy).await?.filter(|_| keep_rows) {
                stream.budget.spend(row.len() + ROW_OVERHEAD, stream.step)?;
                stream.queues[stream.machines.rank(machine)].push_back(row);
            }
        }
        Ok(())
    }

    /// Sends the client the rows that it asked for.
    pub async fn deliver(&mut self, mut stream: Stream, fetch: Fetch) -> Result<Outcome> {
        let wanted = match fetch {
            Fetch::Nothing => 0,
            Fetch::Rows(rows) => u64::from(rows),
            Fetch::All => u64::MAX,
        };
        // One machine is asked for exactly what the client wants, so that it evaluates no more.
        stream.batch = fetch.max_rows().min(if stream.machines.len() > 1 { MAX_BATCH } else { u32::MAX });
        if matches!(stream.source, Source::Held(_)) {
            self.client.acknowledge();
        }
        let mut sent = 0;
        if fetch == Fetch::All && stream.is_plain() {
            let machines = stream.machines;
            while let Some((machine, row)) = self.pull(&mut stream, machines).await? {
                self.emit(&row, None)?;
                let more = if stream.translated.affect(machine) { 0 } else { self.pass_rows(machine)? };
                stream.uncounted += if stream.as_written.is_none() { more } else { 0 };
                sent += 1 + more;
            }
        }
        while sent < wanted && stream.remaining != Some(0) {
            let Some(row) = self.next_row(&mut stream).await? else { break };
            if stream.skip > 0 {
                stream.skip -= 1;
                continue;
            }
            self.emit(&row, stream.shown)?;
            (sent, stream.remaining) = (sent + 1, stream.remaining.map(|rows| rows - 1));
            if self.client.is_congested() {
                self.relieve().await?;
            }
        }
        // Outside a transaction the portal ends with this batch, so nothing is kept for later.
        self.park(&mut stream, sent == wanted && self.txn.state() != State::Idle).await?;
        self.client.acknowledge();
        stream.has_sent_rows |= sent > 0;
        if sent == wanted {
            return Ok(Outcome::Suspended(Box::new(Cursor::Spread(Box::new(stream)))));
        }
        if let Some(check) = stream.key_check.take() {
            self.check_key_changes(&check).await?;
        }
        // Postgres counts only the rows of a portal's last Execute.
        let tag = match stream.tag.split() {
            _ if !stream.is_write => Tag::counted("SELECT", sent),
            Some((verb, _)) if stream.has_sent_rows => Tag::counted(verb, sent),
            _ => stream.tag.clone(),
        };
        self.close_stream(&stream);
        Ok(Outcome::Done(tag))
    }

    pub async fn resume(&mut self, cursor: Box<Cursor>, fetch: Fetch) -> Result<Outcome> {
        let machines = match &*cursor {
            Cursor::Direct { machine, .. } => MachineSet::only(*machine),
            Cursor::Spread(stream) => stream.machines,
        };
        self.txn.note_heard(machines);
        self.fetch_more(cursor, fetch).await.inspect(|_| self.txn.note_seen(true))
    }

    async fn fetch_more(&mut self, mut cursor: Box<Cursor>, fetch: Fetch) -> Result<Outcome> {
        if self.txn.state() == State::Failed {
            return Err(failed_transaction());
        }
        let (machine, portal, columns) = match &mut *cursor {
            Cursor::Direct { machine, portal, columns } => (*machine, portal, columns),
            Cursor::Spread(_) => {
                let Cursor::Spread(stream) = *cursor else { return Err(Error::internal("a stream was expected")) };
                return self.deliver(*stream, fetch).await;
            }
        };
        let context = self.context().await?;
        let conn = self.txn.conn(machine)?;
        request::execute(conn.request(), portal, fetch.max_rows());
        conn.sync();
        match self.relay(Relay::new(machine, columns, request::Formats::default(), &context)).await? {
            Some(outcome) => {
                self.close(&cursor);
                Ok(outcome)
            }
            None => Ok(Outcome::Suspended(cursor)),
        }
    }

    /// Closes the machines' portals, along with their next request.
    pub fn close(&mut self, cursor: &Cursor) {
        match cursor {
            Cursor::Direct { machine, portal, .. } => self.close_portals(MachineSet::only(*machine), portal),
            Cursor::Spread(stream) => self.close_stream(stream),
        }
    }

    pub fn close_stream(&mut self, stream: &Stream) {
        self.close_portals(stream.machines, &stream.portal);
        self.close_portals(stream.machines, stream.cursor.as_ref().map_or(b"", |name| name.as_bytes()));
    }

    pub fn close_portals(&mut self, machines: MachineSet, portal: &[u8]) {
        self.txn.conns(machines).filter(|_| !portal.is_empty()).for_each(|(_, conn)| conn.close_portal(portal));
    }
}
