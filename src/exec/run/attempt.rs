//! What a statement that may start over keeps from one try to the next. See `exec::attempts`.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::error::{Error, code, field};
use crate::pause;
use crate::placement::MachineSet;
use crate::txn::Tries;

/// The constraints that errors name, by which `with_attempts` knows them. The catalog raises the second too.
pub const TORN: &str = "keyway_snapshot";

pub const KEY_CHANGE: &str = "keyway_key_change";

pub const CONFLICT_ELSEWHERE: &str = "keyway_conflict_elsewhere";

pub const GAVE_WAY: &str = "keyway_gave_way";

pub const FIRST_PATIENCE: Duration = Duration::from_millis(8);

/// A statement on rows gives way by itself only so often, and only while that costs little. Then it waits where it
/// is, and gives way only when the detector finds a ring.
const MAX_GIVING_WAY: u32 = 6;

const CHEAP_TO_REPEAT: Duration = Duration::from_millis(300);

/// DDL's tries grow long enough for the detectors to see a true deadlock.
const LONGEST_TRY: Duration = Duration::from_millis(1600);

/// A ring that outlasts so many yields in a row passes through the transaction's earlier locks.
const MAX_YIELDS: u32 = 2;

/// What a statement may wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locks {
    Rows,
    Tables,
}

pub struct Attempt {
    pub locks: Locks,
    /// Its transaction held no lock before it, so no deadlock through it is a true one.
    pub is_first: bool,
    /// Of the current try.
    pub began: Instant,
    pub locked_on: MachineSet,
    /// Earlier tries that gave way, those among the last in a row that the detector ended, and those that missed a row.
    pub gave_way: u32,
    pub yields: u32,
    pub misses: u32,
    /// The candidates that SKIP LOCKED must pass over, since a copy of theirs was locked.
    pub skipped: HashSet<Bytes>,
    pub tries: Tries,
    /// When the session's `lock_timeout` runs out, counted over all tries.
    pub lock_deadline: Option<Instant>,
    /// The bodies of the current try's notices.
    pub notices: Vec<Bytes>,
    pub notice_bytes: usize,
}

pub fn no_mark() -> Error {
    Error::internal("a machine gave no mark")
}

pub fn missed_row() -> Error {
    Error::new(
        code::SERIALIZATION_FAILURE,
        "could not serialize access due to a concurrent update of rows on several machines",
    )
    .hint("Run the transaction again.")
    .with(field::CONSTRAINT, KEY_CHANGE)
}

impl Attempt {
    pub fn new(tries: Tries, locks: Locks, is_first: bool) -> Self {
        let (locked_on, gave_way, yields, misses, skipped, lock_deadline, notices, notice_bytes) = Default::default();
        let began = Instant::now();
        Self {
            locks,
            is_first,
            began,
            locked_on,
            gave_way,
            yields,
            misses,
            skipped,
            tries,
            lock_deadline,
            notices,
            notice_bytes,
        }
    }

    /// How long it may wait on the machine of this rank before it gives way, after working for so long.
    pub fn patience(&self, rank: usize, worked: Duration) -> Option<Duration> {
        match self.locks {
            _ if pause::is_off("giving-way") => None,
            // Whoever has got further waits longer, so that of two in a ring only one gives way.
            Locks::Rows => Some(FIRST_PATIENCE * (1 << self.gave_way.min(4)) * (1 + rank.min(3) as u32))
                .filter(|_| self.gave_way < MAX_GIVING_WAY && worked < CHEAP_TO_REPEAT && self.locked_on.len() > 1),
            Locks::Tables => Some(LONGEST_TRY.min(3 * FIRST_PATIENCE * (1 << (self.gave_way / 2).min(8))).max(worked)),
        }
    }

    pub fn may_yield(&self) -> bool {
        (self.is_first || self.yields < MAX_YIELDS) && !pause::is_off("giving-way")
    }

    pub fn waits_for_tables(&self) -> bool {
        self.locks == Locks::Tables
    }
}
