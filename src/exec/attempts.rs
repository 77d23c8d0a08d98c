//! Statements that may start over, unnoticed by their clients.
//!
//! One that takes locks on several machines at once can form a ring with another, where one server would have
//! queued them. So when it waits on one machine, it *gives way*: it undoes its work on all, and tries again with
//! more patience. A write also starts over if its snapshots didn't agree, or if a row that it wanted changed its key.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::try_join_all;
use tokio::time::sleep;

use super::Executor;
use crate::backend::duration;
use crate::error::{Error, Result, code, field};
use crate::pause;
use crate::placement::MachineSet;
use crate::plan::Route;
use crate::txn::{State, Tries};
use crate::wire::tag;

/// The constraints that errors name, by which `with_attempts` knows them. The catalog raises the second too.
const TORN: &str = "keyway_snapshot";
pub const KEY_CHANGE: &str = "keyway_key_change";
pub const GAVE_WAY: &str = "keyway_gave_way";

const FIRST_PATIENCE: Duration = Duration::from_millis(8);
/// A statement on rows gives way by itself only so often, and only while that costs little. Then it waits where it
/// is, and gives way only when the detector finds a ring.
const MAX_GIVING_WAY: u32 = 6;
const CHEAP_TO_REPEAT: Duration = Duration::from_millis(300);
/// DDL's tries grow long enough for the detectors to see a true deadlock.
const LONGEST_TRY: Duration = Duration::from_millis(1600);
/// A ring that outlasts so many yields in a row passes through the transaction's earlier locks.
const MAX_YIELDS: u32 = 2;
const MAX_HELD_NOTICES: usize = 64 * 1024;
/// The longest that a statement is kept from a table which DDL waits for. It may hold what that DDL's blocker needs.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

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

impl Executor {
    pub fn tries(&self) -> Tries {
        self.running.attempt.as_ref().map_or_else(|| Tries::new(self.patience()), |attempt| attempt.tries)
    }

    /// The error that has a write start over because its snapshots didn't agree.
    pub fn start_over_with(&mut self, tries: Tries) -> Error {
        self.running.attempt.iter_mut().for_each(|attempt| attempt.tries = tries);
        Error::new(code::SERIALIZATION_FAILURE, "could not take one snapshot of several machines")
            .with(field::CONSTRAINT, TORN)
    }

    /// A notice of a try that is undone would come again.
    pub fn pass_notice(&mut self, body: Bytes) {
        let Some(attempt) = &mut self.running.attempt else { return self.client.send(tag::NOTICE_RESPONSE, &body) };
        attempt.notice_bytes += body.len();
        attempt.notices.push(Bytes::copy_from_slice(&body));
        if attempt.notice_bytes > MAX_HELD_NOTICES {
            self.release_notices();
        }
    }

    pub fn release_notices(&mut self) {
        if let Some(attempt) = &mut self.running.attempt {
            attempt.notices.drain(..).for_each(|body| self.client.send(tag::NOTICE_RESPONSE, &body));
            attempt.notice_bytes = 0;
        }
    }

    /// Runs `work`, which must give the client nothing that it couldn't give twice, until it needn't start over.
    /// `is_first` says that the transaction has neither written nor locked anything yet.
    pub async fn with_attempts<T>(
        &mut self,
        locks: Locks,
        is_first: bool,
        work: impl AsyncFn(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if self.running.attempt.is_some() {
            return work(self).await;
        }
        let began = Instant::now();
        self.running.attempt = Some(Box::new(Attempt {
            locks,
            is_first,
            began,
            locked_on: MachineSet::EMPTY,
            gave_way: 0,
            yields: 0,
            misses: 0,
            skipped: HashSet::new(),
            tries: Tries::new(self.patience()),
            lock_deadline: None,
            notices: Vec::new(),
            notice_bytes: 0,
        }));
        self.txn.mark_statement();
        let mut table_locks = TableLocks::default();
        let outcome = loop {
            let outcome = match self.lock_tables_first(&mut table_locks).await {
                Ok(()) => work(self).await,
                Err(error) => Err(error),
            };
            let Err(error) = outcome else { break outcome };
            if let Err(error) = self.start_over(error, began, &mut table_locks).await {
                break Err(error);
            }
        };
        self.release_notices();
        self.running.attempt = None;
        if !table_locks.names.is_empty() {
            let _ = self.worker.cluster.catalog.await_tables(&table_locks.names(), Duration::ZERO).await;
        }
        outcome
    }

    /// Undoes the try that ended with this error, or gives the error for the client.
    async fn start_over(&mut self, error: Error, first_began: Instant, table_locks: &mut TableLocks) -> Result<()> {
        let patience = self.patience();
        let Some(attempt) = &mut self.running.attempt else { return Err(error) };
        let (cause, locks) = (error.get(field::CONSTRAINT).unwrap_or_default(), attempt.locks);
        match cause {
            TORN => {}
            KEY_CHANGE if attempt.misses < 3 || first_began.elapsed() < patience => attempt.misses += 1,
            GAVE_WAY => attempt.gave_way += 1,
            _ if table_locks.has_failed(&error) => {}
            _ => return Err(error),
        }
        (attempt.notices, attempt.notice_bytes, attempt.locked_on) = (Vec::new(), 0, MachineSet::EMPTY);
        let is_first_wait = cause == GAVE_WAY && attempt.gave_way == 1;
        metrics::counter!("keyway_statements_restarted_total").increment(1);
        if cause == GAVE_WAY && locks == Locks::Tables {
            self.learn_table_locks(table_locks).await;
        }
        self.running.muted = MachineSet::EMPTY;
        self.running.observation.iter_mut().for_each(|observation| observation.machines = MachineSet::EMPTY);
        self.txn.undo_statement().await?;
        if is_first_wait {
            self.join_somewhere(&self.worker.cluster.catalog.snapshot()).await?;
            let limit = duration(&self.shown("SHOW lock_timeout").await?);
            self.running
                .attempt
                .iter_mut()
                .for_each(|own| own.lock_deadline = (!limit.is_zero()).then(|| Instant::now() + limit));
        }
        if cause == GAVE_WAY {
            // Those who were waiting for its locks get them, and two that gave way together don't meet again.
            let rest = FIRST_PATIENCE.mul_f64(rand::random::<f64>() + if locks == Locks::Tables { 2.0 } else { 0.0 });
            self.rest_for(rest).await?;
        }
        self.running.attempt.iter_mut().for_each(|attempt| attempt.began = Instant::now());
        Ok(())
    }

    pub async fn rest_for(&mut self, time: Duration) -> Result<()> {
        let resting = async {
            sleep(time).await;
            Ok(())
        };
        self.client.unless_interrupted(self.clock.within(resting)).await
    }

    /// Notes the locks that DDL holds or waits for, and has the proxies keep newcomers from those tables.
    async fn learn_table_locks(&mut self, table_locks: &mut TableLocks) {
        let catalog = std::sync::Arc::clone(&self.worker.cluster.catalog);
        let backends: Vec<_> = self.txn.conns(self.txn.machines()).map(|(machine, conn)| (machine, conn.pid)).collect();
        let ask = async |&(machine, pid): &(_, i32)| -> Result<_> {
            Ok(catalog.control(machine).await?.query("SELECT * FROM keyway.table_locks($1)", &[&pid]).await?)
        };
        // Without them it only takes longer.
        for row in try_join_all(backends.iter().map(ask)).await.unwrap_or_default().into_iter().flatten() {
            table_locks.names.extend(row.try_get::<_, String>(0));
            table_locks.statements.extend(row.try_get::<_, String>(1).ok().filter(|_| !table_locks.are_refused));
        }
        if let Some(patience) = self.running.attempt.as_ref().and_then(|attempt| attempt.patience(0, Duration::ZERO)) {
            let _ = catalog.await_tables(&table_locks.names(), patience + LONGEST_HOLD / 2).await;
        }
    }

    /// Takes the locks that an earlier try wanted, so that no long work is done before the wait.
    async fn lock_tables_first(&mut self, table_locks: &mut TableLocks) -> Result<()> {
        table_locks.is_taking = true;
        let is_open = self.txn.state() != State::Idle;
        for statement in table_locks.statements.iter().filter(|_| is_open) {
            self.follow(self.txn.machines(), statement, &[]).await?;
        }
        table_locks.is_taking = false;
        Ok(())
    }

    /// Before a statement that could hold a table on one machine while it waits for it on another.
    pub async fn queue_behind_ddl(&mut self, route: &Route) -> Result<()> {
        let (catalog, began) = (std::sync::Arc::clone(&self.worker.cluster.catalog), Instant::now());
        let is_new = |family| !self.changes.tables.contains(&family);
        let new: Vec<&str> =
            route.effects.tables.iter().filter(|own| is_new(own.family)).map(|own| &*own.name).collect();
        while !self.changes.schema
            && began.elapsed() < LONGEST_HOLD
            && new.iter().any(|name| catalog.awaited.contains(name))
        {
            self.rest_for(FIRST_PATIENCE).await?;
        }
        Ok(())
    }
}

/// What a DDL statement's earlier tries have shown that it locks.
#[derive(Default)]
struct TableLocks {
    names: BTreeSet<String>,
    statements: BTreeSet<String>,
    is_taking: bool,
    are_refused: bool,
}

impl TableLocks {
    fn names(&self) -> Vec<String> {
        self.names.iter().cloned().collect()
    }

    /// LOCK may need other rights than the statement, and a table may have been renamed. It then goes without.
    fn has_failed(&mut self, error: &Error) -> bool {
        let has_failed = self.is_taking && ["42", "3F"].iter().any(|class| error.code().starts_with(class));
        if has_failed {
            (self.statements, self.are_refused) = (BTreeSet::new(), true);
        }
        has_failed
    }
}
