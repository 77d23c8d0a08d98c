//! Which reads must see each commit across machines whole, and how each kind of transaction gets that.

use std::time::Duration;

use super::statement::{Call, Fetch, Job};
use super::{Context, Executor};
use crate::catalog::Snapshot;
use crate::error::{Error, Result, code};
use crate::placement::{HOME, MachineSet};
use crate::plan::Access;
use crate::sql::bind::bind;
use crate::sql::command::Level;
use crate::sql::text::Text;
use crate::sql::walk::Node;
use crate::txn::{State, View};

/// How long a read may keep commits waiting. The machines allow a gate's holder a little more.
const GATED_LIMIT: Duration = Duration::from_secs(3);
/// Volatile functions that do nothing which a rollback would undo.
const HARMLESS: &[&str] = &["random", "gen_random_uuid", "clock_timestamp", "timeofday", "nextval", "pg_sleep"];
const USE_REPEATABLE_READ: &str = "Run it in a REPEATABLE READ transaction, or outside any transaction.";

/// How one READ COMMITTED statement on several machines is kept from being torn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Guard {
    None,
    /// Nothing else is left of the transaction, so all of it becomes REPEATABLE READ.
    Snapshot,
    /// The transaction holds nothing yet, so REPEATABLE READ members stand in for the statement.
    BorrowedSnapshot,
    /// The members must stay, so the gates are held until the last row is read.
    Gates,
}

impl Executor {
    pub(super) fn level(&self, context: &Context) -> Level {
        self.txn.modes.level.unwrap_or(context.default_level)
    }

    fn patience(&self) -> Duration {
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

    /// Whether `align_view` has anything to do.
    pub(super) fn minds_view(&self, context: &Context) -> bool {
        self.txn.view != View::Separate || self.wants_one_snapshot(context)
    }

    /// Before a client's statement runs on these machines, in a transaction that has or wants one snapshot.
    pub(super) async fn align_view(&mut self, machines: MachineSet, context: &Context) -> Result<()> {
        self.take_due_snapshot().await?;
        let (snapshot, used) = (&context.snapshot, self.txn.used());
        match self.txn.view {
            View::Separate if used.is_empty() => self.restart(machines, snapshot.map.machines(), snapshot).await?,
            View::Separate if used.union(machines).len() > 1 => {
                return Err(Error::refusal(
                    "this transaction took its snapshot before it asked for consistent reads",
                    "Set READ ONLY or keyway.consistent_reads before its first query.",
                ));
            }
            _ => {}
        }
        if self.txn.view == View::Separate {
            return Ok(());
        }
        machines.minus(self.txn.machines()).first().map_or(Ok(()), |machine| {
            let name = &snapshot.machines[machine].dialer.name;
            let message = format!("machine \"{name}\" was out of reach when this transaction took its snapshot");
            Err(Error::new(code::CANNOT_CONNECT, message).hint("Run the transaction again."))
        })
    }

    /// LOCK takes no snapshot, so that the first query sees what the lock waited for.
    pub(super) async fn defers_snapshot(&mut self, context: &Context) -> bool {
        if self.txn.view == View::Separate && self.txn.used().is_empty() && self.wants_one_snapshot(context) {
            self.txn.dismiss_unused().await;
            self.txn.view = View::Due;
        }
        self.txn.view == View::Due
    }

    /// Before anything that would give one member a snapshot of its own.
    pub(super) async fn take_due_snapshot(&mut self) -> Result<()> {
        if self.txn.view != View::Due {
            return Ok(());
        }
        if self.txn.used().is_empty() {
            self.txn.view = View::Separate;
            return Ok(());
        }
        let patience = self.patience();
        self.client.unless_interrupted(self.clock.within(self.txn.share_snapshot(patience))).await
    }

    async fn restart(&mut self, needed: MachineSet, wanted: MachineSet, snapshot: &Snapshot) -> Result<()> {
        let patience = self.patience();
        self.client.unless_interrupted(self.clock.within(self.txn.restart(needed, wanted, snapshot, patience))).await
    }

    /// For a statement that only reads.
    pub(super) fn guard(&self, call: Call<'_>, machines: MachineSet, context: &Context) -> Guard {
        if !context.consistent_reads || machines.len() < 2 || self.level(context) >= Level::RepeatableRead {
            return Guard::None;
        }
        let holds_something = self.txn.may_have_written()
            || self.changes.portals
            || self.cursors.values().any(|cursor| !cursor.held)
            || self.has_new_held_cursor()
            || (self.changes.any_setting && self.txn.has_savepoints());
        match () {
            () if holds_something => Guard::Gates,
            () if call.last && self.txn.state() != State::Block => Guard::Snapshot,
            () if call.fetch == Fetch::All => Guard::BorrowedSnapshot,
            () => Guard::Gates,
        }
    }

    /// Writes and row locks keep READ COMMITTED's own rule: they wait for a row and take its latest version.
    pub(super) fn guard_for_query(&self, job: &Job<'_>, machines: MachineSet) -> Result<Guard> {
        let (guard, context) = (self.guard(job.call, machines, job.context), job.context);
        if guard == Guard::None || job.route.access == Access::Writes {
            return Ok(Guard::None);
        }
        if job.route.access == Access::Reads && !job.route.has_effects() {
            return Ok(guard);
        }
        let text = Text::from_bytes(&job.call.statement.sql, context.standard_strings)?;
        let tree = bind(&text, context.names(), self.worker.config().limits.max_nesting_depth)?;
        if Node::Query(&tree.query).has_locks() {
            return Ok(Guard::None);
        }
        // The other two guards end in a rollback.
        let rest: Vec<&str> = (0..text.len()).filter(|&at| !text.is_any(at, HARMLESS)).map(|at| text.at(at)).collect();
        let is_volatile = context.names().reach(&Text::new(&rest.join(" "), context.standard_strings)).volatile;
        if guard != Guard::Snapshot && (is_volatile || job.route.has_effects()) {
            return Err(Error::refusal(
                "a consistent read can't call a volatile function in a READ COMMITTED transaction",
                format!("Declare the function STABLE if it is. {USE_REPEATABLE_READ}"),
            ));
        }
        Ok(guard)
    }

    /// Runs `read`, which must leave nothing to be fetched unless the guard is `Snapshot` or `None`.
    pub(super) async fn guarded<T>(
        &mut self,
        guard: Guard,
        machines: MachineSet,
        context: &Context,
        read: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if guard == Guard::None {
            return read(self).await;
        }
        context.check_fan_out(machines)?;
        self.open_transaction();
        // A step that no machine has rows for runs on home, and may read reference tables there.
        let with_home = machines.union(MachineSet::only(HOME));
        if guard == Guard::Gates {
            return self.behind_gates(with_home, context, read).await;
        }
        if self.changes.read_clock {
            self.fix_time().await?;
        }
        self.restart(machines, with_home, &context.snapshot).await?;
        if guard == Guard::BorrowedSnapshot {
            self.txn.view = View::Borrowed;
        }
        let outcome = read(self).await?;
        self.txn.end_borrowing().await;
        Ok(outcome)
    }

    async fn behind_gates<T>(
        &mut self,
        machines: MachineSet,
        context: &Context,
        read: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (machines, patience) = (machines.union(self.txn.used()), self.patience());
        self.join(machines, &context.snapshot).await?;
        self.txn.note_access(machines, Access::Reads);
        self.client.unless_interrupted(self.clock.within(self.txn.enter_gates(machines, patience))).await?;
        metrics::counter!("keyway_consistent_reads_total").increment(1);
        let outcome = tokio::time::timeout(GATED_LIMIT, read(self)).await.unwrap_or_else(|_| {
            let message = format!("canceling a consistent read that has held up commits for {GATED_LIMIT:?}");
            Err(Error::new(code::CANCELED, message).hint(USE_REPEATABLE_READ))
        })?;
        self.client.unless_interrupted(self.txn.leave_gates(machines)).await.map(|()| outcome)
    }
}
