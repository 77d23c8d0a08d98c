//! Unique values that a statement supplies in place of their defaults, which may be on any other machine.
//!
//! The rows are stored first, and their values are then looked for elsewhere. So of two transactions with one value,
//! at least one meets the other's entry in the index, committed or not. Those that supply a few values also *claim*
//! them on home, where the second waits for the first as it would on one server. Draws and large batches claim
//! nothing, and whoever meets an entry that it can't see waits for the transactions that have made any.

use std::time::{Duration, Instant};

use tokio_postgres::types::Type;

use crate::error::{Error, Result, code, field};
use crate::exec::Executor;
use crate::exec::context::Context;
use crate::placement::{HOME, MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::command::Level;
use crate::txn::Wait;
use crate::wire::request::Value;

const LONGEST_PAUSE: Duration = Duration::from_millis(50);

impl Executor {
    /// From here the machines note the values that they are given.
    pub fn start_probing(&mut self, machines: MachineSet) {
        self.running.probing = self.running.probing.map(|noting| noting.union(machines));
        self.txn.conns(machines).for_each(|(_, conn)| conn.precede("SET LOCAL keyway.probing = on"));
    }

    pub async fn finish_probing(&mut self, context: &Context) -> Result<()> {
        let Some(noting) = self.running.probing.take() else { return Ok(()) };
        let mut pending = noting.intersection(self.txn.machines());
        while !pending.is_empty() {
            let asked = std::mem::take(&mut pending);
            let replies = self.ask_each(asked, "SELECT * FROM keyway.take_supplied()", &[]).await?;
            for (machine, reply) in asked.iter().zip(&replies) {
                let others = context.snapshot.map.machines().minus(MachineSet::only(machine));
                if let Some(batch) = reply.text(0, 0).filter(|_| !others.is_empty()) {
                    let checked = self.check_batch(batch, reply.text(0, 1) == Some("t"), others, context).await;
                    checked.map_err(|error| error.without(field::CONTEXT))?;
                }
                if reply.text(0, 2) == Some("t") {
                    pending = pending.union(MachineSet::only(machine));
                }
            }
        }
        Ok(())
    }

    async fn check_batch(&mut self, batch: &str, is_bulk: bool, others: MachineSet, context: &Context) -> Result<()> {
        let home = MachineSet::only(HOME);
        self.join(others.union(home), &context.snapshot).await?;
        if is_bulk && self.probe_for(batch, others).await?.is_empty() {
            return Ok(());
        }
        self.txn.note_access(home, Access::Writes);
        self.ask(HOME, "SELECT keyway.claim_values($1)", &[Value::text(batch)]).await?;
        // Whoever had the claim may still be prepared where the row is.
        self.txn.note_seen(true);
        let keeps_snapshot = self.level(context) >= Level::RepeatableRead;
        if !keeps_snapshot {
            self.txn.await_commits(others, Wait::Inline, &context.snapshot, self.patience());
        }
        for (machine, time) in self.probe_for(batch, others).await? {
            self.outlast_rivals(batch, machine, time, keeps_snapshot).await?;
            // Only this transaction can tell a row that it has deleted from one that has just been committed.
            if !keeps_snapshot {
                self.probe_for(batch, MachineSet::only(machine)).await?;
            }
        }
        Ok(())
    }

    /// Gives the machines that may have one of the values out of this transaction's sight, each with its time.
    async fn probe_for(&mut self, batch: &str, others: MachineSet) -> Result<Vec<(MachineId, i64)>> {
        self.txn.note_access(others, Access::Reads);
        // A sequence that has passed the values must not fall back in a crash.
        others.iter().for_each(|machine| self.txn.note_draw(machine));
        let replies = self.ask_each(others, "SELECT keyway.probe_values($1)", &[Value::text(batch)]).await?;
        Ok(others
            .iter()
            .zip(replies)
            .filter_map(|(machine, reply)| Some((machine, reply.text(0, 0)?.parse().ok()?)))
            .collect())
    }

    async fn outlast_rivals(&mut self, batch: &str, machine: MachineId, time: i64, keeps_snapshot: bool) -> Result<()> {
        let (pid, began) = (self.txn.conn(machine)?.pid, Instant::now());
        loop {
            let control = self.worker.cluster.catalog.control(machine).await?;
            let values = [
                (&batch as _, Type::TEXT),
                (&pid as _, Type::INT4),
                (&time as _, Type::INT8),
                (&keeps_snapshot as _, Type::BOOL),
            ];
            if !control
                .query_typed_one("SELECT keyway.probe_again($1, $2, $3, $4)", &values)
                .await?
                .try_get::<_, bool>(0)?
            {
                return Ok(());
            }
            drop(control);
            // No lock shows this wait to the deadlock detector.
            if began.elapsed() > self.patience() {
                let message = "a unique value of this statement may be in a row that an open transaction has written";
                return Err(Error::new(code::SERIALIZATION_FAILURE, message).hint("Run the transaction again."));
            }
            self.rest_for(LONGEST_PAUSE.min(began.elapsed() / 2)).await?;
        }
    }
}
