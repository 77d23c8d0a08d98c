//! Which snapshot a statement gets: that of its transaction at REPEATABLE READ, and otherwise its own.

use super::StatementRun;
use crate::backend::Conn;
use crate::error::{Error, Result, code};
use crate::exec::context::Context;
use crate::placement::{MachineId, MachineSet};
use crate::sql::command::{ExportedSnapshot, Level};
use crate::txn::{State, Tries, View, Wait};

pub fn out_of_reach(machine: MachineId, context: &Context) -> Error {
    let name = &context.snapshot.machines[machine].dialer.name;
    let message = format!("machine \"{name}\" was out of reach, or had a commit in doubt, when the snapshot was taken");
    Error::new(code::CANNOT_CONNECT, message).hint("Run the transaction again.")
}

impl StatementRun<'_> {
    pub fn level(&self, context: &Context) -> Level {
        self.txn.current.modes.level.unwrap_or(context.default_level)
    }

    fn wants_one_snapshot(&self, context: &Context) -> bool {
        self.txn.state() != State::Idle
            && self.level(context) == Level::RepeatableRead
            && context.snapshot.map.machines().len() > 1
            && (context.consistent_reads
                || self.txn.current.modes.read_only.unwrap_or(context.default_read_only)
                || self.txn.is_read_only_in_savepoint())
    }

    /// Whether a statement on several machines has to take its own snapshots together.
    pub fn wants_statement_snapshot(&self, context: &Context) -> bool {
        context.consistent_reads
            && self.level(context) < Level::RepeatableRead
            && self.txn.current.view == View::Separate
    }

    /// Has the next requests to these members wait for the commits that the session may have seen elsewhere.
    pub fn await_commits(&mut self, machines: MachineSet, is_query: bool, context: &Context) {
        if context.consistent_reads && self.txn.current.view == View::Separate {
            // Some utility statements must be the first of their transaction.
            let shares_transaction = is_query || self.txn.state() != State::Idle;
            let is_inline = shares_transaction && self.level(context) < Level::RepeatableRead;
            let wait = if is_inline { Wait::Inline } else { Wait::Apart };
            self.txn.await_commits(machines, wait, &context.snapshot, self.patience());
        }
    }

    /// Whether `align_view` has anything to do.
    pub fn minds_view(&self, context: &Context) -> bool {
        self.txn.current.view != View::Separate || self.wants_one_snapshot(context)
    }

    /// Before a client's statement runs on these machines, in a transaction that has or wants one snapshot.
    pub async fn align_view(&mut self, machines: MachineSet, context: &Context) -> Result<()> {
        self.take_due_snapshot().await?;
        let used = self.txn.used();
        match self.txn.current.view {
            View::Separate if used.is_empty() => {
                self.restart(machines, context.snapshot.map.machines(), context, |_, _| {}).await?
            }
            // It has only locked tables or notified.
            View::Separate if self.txn.current.timekeeper.is_none() && !self.env.changes.schema => {
                self.join(context.snapshot.map.machines(), &context.snapshot).await?;
                self.txn.current.view = View::Due;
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
        let missing = machines.minus(self.txn.machines()).first().filter(|_| self.txn.current.view != View::Separate);
        missing.map_or(Ok(()), |machine| Err(out_of_reach(machine, context)))
    }

    /// LOCK takes no snapshot, so that the first query sees what the lock waited for.
    pub async fn defers_snapshot(&mut self, context: &Context) -> bool {
        if self.txn.current.view == View::Separate && self.txn.used().is_empty() && self.wants_one_snapshot(context) {
            self.txn.dismiss_unused().await;
            self.txn.current.view = View::Due;
        }
        self.txn.current.view == View::Due
    }

    /// Before anything that would give one member a snapshot of its own.
    pub async fn take_due_snapshot(&mut self) -> Result<()> {
        if self.txn.current.view != View::Due {
            return Ok(());
        }
        if self.txn.used().is_empty() {
            self.txn.current.view = View::Separate;
            return Ok(());
        }
        let (snapshot, tries) = (self.snapshot(), Tries::new(self.patience()));
        self.client.wait(self.txn.share_snapshot(&snapshot, tries)).await
    }

    /// Fails unless the transaction could import a snapshot.
    pub async fn require_no_snapshot(&mut self) -> Result<()> {
        let context = self.context().await?;
        if self.txn.state() != State::Block
            || self.level(&context) != Level::RepeatableRead
            || !self.txn.used().is_empty()
            || self.txn.has_savepoints()
        {
            return Err(Error::new(
                "25001",
                "a slot's snapshot must be taken before any query, in a REPEATABLE READ transaction",
            ));
        }
        Ok(())
    }

    pub async fn import_snapshot(&mut self, exported: &ExportedSnapshot) -> Result<()> {
        self.require_no_snapshot().await?;
        // The proxy that exported it may know of a newer map.
        if self.snapshot().epoch < exported.epoch {
            self.client.wait(self.worker.database.catalog.refresh()).await?;
        }
        let context = self.context().await?;
        self.client.wait(self.txn.import_snapshot(exported, &context.snapshot)).await
    }

    pub async fn restart(
        &mut self,
        needed: MachineSet,
        wanted: MachineSet,
        context: &Context,
        lock_tables: impl Fn(MachineId, &mut Conn),
    ) -> Result<()> {
        let tries = Tries::new(self.patience());
        let restarting = self.txn.restart(needed, wanted, &context.snapshot, tries, lock_tables);
        self.client.wait(restarting).await
    }
}
