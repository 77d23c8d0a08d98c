//! Rows from several machines as one result, read no faster than the client takes them.

pub mod deliver;

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::budget::Budget;
use super::key_check::KeyCheck;
use super::oids;
use crate::catalog::Snapshot;
use crate::merge::{KWay, SortKey};
use crate::placement::{MachineId, MachineSet};
use crate::wire::request::Arguments;
use crate::wire::response::Tag;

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
            tag: Tag::default(),
            is_write: false,
            is_last: true,
            cursor: None,
            key_check: None,
        }
    }

    /// For a write that has run.
    pub fn holding(self, rows: VecDeque<Bytes>, tag: Tag) -> Self {
        Self { source: Source::Held(rows), is_write: true, tag, ..self }
    }

    /// Whether every row goes to the client whole, as soon as it has been read.
    fn is_plain(&self) -> bool {
        matches!(self.source, Source::AnyOrder)
            && (self.skip, self.remaining, self.shown) == (0, None, None)
            && self.portal.is_empty()
    }
}

/// The session sends the tag, after any commit that the statement's success depends on.
pub enum Outcome {
    Done(Tag),
    Empty,
    Suspended(Box<Cursor>),
    /// Bound, with nothing started on any machine.
    Deferred,
}
