//! Which snapshots a statement gets: those of its transaction at REPEATABLE READ, and otherwise its own.

use std::time::Duration;

use crate::backend::{Conn, Own};
use crate::error::{Error, Result, code};
use crate::exec::Executor;
use crate::exec::context::Context;
use crate::exec::query::steps::candidates;
use crate::exec::statement::{Fetch, Job};
use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::plan::{Access, Pipeline, Step};
use crate::sql::command::Level;
use crate::txn::{State, Tries, View, Wait};
use crate::wire::request;

/// How the steps that read tables come to read them at one moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepSnapshot {
    /// There is at most one such step, or the transaction has one snapshot, or none is wanted.
    Own,
    /// These machines keep one in a portal, under which each such step is opened.
    Kept(MachineSet),
}

fn out_of_reach(machine: MachineId, context: &Context) -> Error {
    let name = &context.snapshot.machines[machine].dialer.name;
    let message = format!("machine \"{name}\" was out of reach, or had a commit in doubt, when the snapshot was taken");
    Error::new(code::CANNOT_CONNECT, message).hint("Run the transaction again.")
}

impl StepSnapshot {
    /// Whether a step on these machines is to be opened under the kept snapshot.
    pub fn serves(self, step: &Step, machines: MachineSet, context: &Context) -> Result<bool> {
        match self {
            Self::Kept(kept) if step.tables.reads && !step.needs_latest() => {
                machines.minus(kept).first().map_or(Ok(true), |machine| Err(out_of_reach(machine, context)))
            }
            _ => Ok(false),
        }
    }
}

impl Executor {
    pub fn level(&self, context: &Context) -> Level {
        self.txn.modes.level.unwrap_or(context.default_level)
    }

    pub fn patience(&self) -> Duration {
        self.worker.config().pool.wait_timeout
    }

    fn wants_one_snapshot(&self, context: &Context) -> bool {
        self.txn.state() != State::Idle
            && self.level(context) == Level::RepeatableRead
            && context.snapshot.map.machines().len() > 1
            && (context.consistent_reads
                || self.txn.modes.read_only.unwrap_or(context.default_read_only)
                || self.txn.is_read_only_in_savepoint())
    }

    /// Whether a statement on several machines has to take its own snapshots together.
    pub fn wants_statement_snapshot(&self, context: &Context) -> bool {
        context.consistent_reads && self.level(context) < Level::RepeatableRead && self.txn.view == View::Separate
    }

    /// Has the next requests to these members wait for the commits that the session may have seen elsewhere.
    pub fn await_commits(&mut self, machines: MachineSet, is_query: bool, context: &Context) {
        if context.consistent_reads && self.txn.view == View::Separate {
            // Some utility statements must be the first of their transaction.
            let shares_transaction = is_query || self.txn.state() != State::Idle;
            let is_inline = shares_transaction && self.level(context) < Level::RepeatableRead;
            let wait = if is_inline { Wait::Inline } else { Wait::Apart };
            self.txn.await_commits(machines, wait, &context.snapshot, self.patience());
        }
    }

    /// Whether `align_view` has anything to do.
    pub fn minds_view(&self, context: &Context) -> bool {
        self.txn.view != View::Separate || self.wants_one_snapshot(context)
    }

    /// Before a client's statement runs on these machines, in a transaction that has or wants one snapshot.
    pub async fn align_view(&mut self, machines: MachineSet, context: &Context) -> Result<()> {
        self.take_due_snapshot().await?;
        let used = self.txn.used();
        match self.txn.view {
            View::Separate if used.is_empty() => {
                self.restart(machines, context.snapshot.map.machines(), context, |_, _| {}).await?
            }
            // It has only locked tables or notified.
            View::Separate if self.txn.timekeeper.is_none() && !self.changes.schema => {
                self.join(context.snapshot.map.machines(), &context.snapshot).await?;
                self.txn.view = View::Due;
                self.take_due_snapshot().await?;
            }
            View::Separate if used.union(machines).len() > 1 => {
                return Err(Error::refusal(
                    "this transaction took its snapshot before it asked for consistent reads",
                    "Set READ ONLY or keyway.consistent_reads before its first query.",
                ));
            }
            _ => {}
        }
        let missing = machines.minus(self.txn.machines()).first().filter(|_| self.txn.view != View::Separate);
        missing.map_or(Ok(()), |machine| Err(out_of_reach(machine, context)))
    }

    /// LOCK takes no snapshot, so that the first query sees what the lock waited for.
    pub async fn defers_snapshot(&mut self, context: &Context) -> bool {
        if self.txn.view == View::Separate && self.txn.used().is_empty() && self.wants_one_snapshot(context) {
            self.txn.dismiss_unused().await;
            self.txn.view = View::Due;
        }
        self.txn.view == View::Due
    }

    /// Before anything that would give one member a snapshot of its own.
    pub async fn take_due_snapshot(&mut self) -> Result<()> {
        if self.txn.view != View::Due {
            return Ok(());
        }
        if self.txn.used().is_empty() {
            self.txn.view = View::Separate;
            return Ok(());
        }
        let (snapshot, tries) = (self.worker.cluster.catalog.snapshot(), Tries::new(self.patience()));
        self.client.unless_interrupted(self.clock.within(self.txn.share_snapshot(&snapshot, tries))).await
    }

    async fn restart(
        &mut self,
        needed: MachineSet,
        wanted: MachineSet,
        context: &Context,
        lock_tables: impl Fn(MachineId, &mut Conn),
    ) -> Result<()> {
        let tries = Tries::new(self.patience());
        let restarting = self.txn.restart(needed, wanted, &context.snapshot, tries, lock_tables);
        self.client.unless_interrupted(self.clock.within(restarting)).await
    }

    /// Takes one snapshot for all the steps of a statement, before the first of them.
    pub async fn snapshot_for_steps(&mut self, job: &Job<'_>, pipeline: &Pipeline) -> Result<StepSnapshot> {
        let (context, map) = (job.context, &job.context.snapshot.map);
        let steps = pipeline.order.iter().map(|&index| &pipeline.steps[index]);
        let reading: Vec<(&Step, MachineSet)> = (steps.filter(|step| step.tables.reads && !step.needs_latest()))
            .map(|step| (step, candidates(step, &job.values, map)))
            .collect();
        if reading.len() < 2 || !self.wants_statement_snapshot(context) {
            return Ok(StepSnapshot::Own);
        }
        let (mut needed, mut wanted) = (MachineSet::EMPTY, MachineSet::EMPTY);
        for &(step, machines) in &reading {
            wanted = wanted.union(machines);
            // Its inputs may lead it to only some.
            if !step.routings.iter().any(|routing| routing.prunes) {
                needed = needed.union(machines);
            }
        }
        wanted = wanted.or_home();
        // As in Postgres, the tables are locked first. A snapshot from before a TRUNCATE would show them empty.
        let lock_tables = |machine: MachineId, conn: &mut Conn| {
            let here = reading.iter().filter(|(_, machines)| machines.is_empty() || machines.contains(machine));
            for naming in here.filter_map(|(step, _)| step.tables.naming.as_ref()) {
                request::parse(conn.request(), b"", naming.as_bytes(), &[]);
            }
        };
        self.open_transaction();
        // Postgres runs no cursor's query in parallel, so where nothing can tell, the transaction's level is raised.
        if self.is_alone_in_transaction(job) {
            return self.restart(needed, wanted, context, lock_tables).await.map(|()| StepSnapshot::Own);
        }
        let joining = self.txn.join_reachable(needed, wanted, &context.snapshot);
        let machines = self.client.unless_interrupted(self.clock.within(joining)).await?;
        self.enlist_without_waiting(machines, Access::Reads, context).await?;
        let keep = |machine: MachineId, conn: &mut Conn| {
            lock_tables(machine, conn);
            conn.bind_own(Own::KeepSnapshot, &[]);
        };
        self.bind_until_agreed(machines, Own::KeepSnapshot.name(), context, &keep, false).await?;
        Ok(StepSnapshot::Kept(machines))
    }

    /// Whether the statement only reads, and its transaction holds nothing else and ends with it.
    fn is_alone_in_transaction(&self, Job { call, route, .. }: &Job<'_>) -> bool {
        (call.last && call.fetch == Fetch::All && self.txn.state() == State::Implicit)
            && (route.access == Access::Reads && !route.has_effects())
            && (!self.txn.may_have_written() && self.txn.log_size() == 0 && !self.changes.portals)
            && !self.has_new_held_cursor()
            && memchr::memmem::find(&call.statement.sql, b"transaction_isolation").is_none()
            && !pause::is_off("raised-level")
    }
}
