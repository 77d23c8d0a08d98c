//! Unique values that a statement supplies in place of their defaults, which may be on any other machine.

use super::{Context, Executor};
use crate::error::{Result, field};
use crate::placement::{HOME, MachineSet};
use crate::plan::Access;
use crate::sql::command::Level;
use crate::txn::Wait;
use crate::wire::request::Value;

impl Executor {
    /// From here the machines note the values that they are given.
    pub(super) fn start_probing(&mut self, machines: MachineSet) {
        self.probing = self.probing.map(|noting| noting.union(machines));
        self.txn.conns(machines).for_each(|(_, conn)| conn.precede("SET LOCAL keyway.probing = on"));
    }

    pub(super) async fn finish_probing(&mut self, context: &Context) -> Result<()> {
        let Some(noting) = self.probing.take() else { return Ok(()) };
        let mut pending = noting.intersection(self.txn.machines());
        while !pending.is_empty() {
            let asked = std::mem::take(&mut pending);
            let replies = self.ask_each(asked, "SELECT * FROM keyway.take_supplied()", &[]).await?;
            for (machine, reply) in asked.iter().zip(&replies) {
                if let (Some(claim), Some(probe)) = (reply.text(0, 0), reply.text(0, 1)) {
                    let others = context.snapshot.map.machines().minus(MachineSet::only(machine));
                    self.probe_for(claim, probe, others, context)
                        .await
                        .map_err(|error| error.without(field::CONTEXT))?;
                }
                if reply.text(0, 2) == Some("t") {
                    pending = pending.union(MachineSet::only(machine));
                }
            }
        }
        Ok(())
    }

    async fn probe_for(&mut self, claim: &str, probe: &str, others: MachineSet, context: &Context) -> Result<()> {
        if others.is_empty() {
            return Ok(());
        }
        let home = MachineSet::only(HOME);
        self.join(others.union(home), &context.snapshot).await?;
        self.txn.note_access(home, Access::Writes);
        self.ask(HOME, "SELECT keyway.claim_values($1)", &[Value::text(claim)]).await?;
        // Whoever had the claim may still be prepared where the row is.
        self.txn.note_seen(true);
        if self.level(context) < Level::RepeatableRead {
            self.txn.await_commits(others, Wait::Inline, &context.snapshot, self.patience());
        }
        self.txn.note_access(others, Access::Reads);
        // A sequence that has passed the values must not fall back in a crash.
        others.iter().for_each(|machine| self.txn.note_draw(machine));
        self.ask_each(others, "SELECT keyway.probe_values($1)", &[Value::text(probe)]).await.map(drop)
    }
}
