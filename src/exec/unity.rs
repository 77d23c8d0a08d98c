//! One time, and one session's sequence values, whichever machines a statement runs on.

use super::statement::{Call, Job, Needs, Outcome};
use super::{Context, Executor, Statement};
use crate::error::{Error, Result, field};
use crate::placement::{HOME, MachineSet};
use crate::plan::Access;
use crate::plan::Route;
use crate::sql::text::Text;
use crate::sql::{quote, session};
use crate::txn::State;

impl Executor {
    pub(super) fn needs_session(&self, route: &Route, needs: &Needs, machines: MachineSet) -> bool {
        (needs.reads_clock && self.spans_clocks(machines))
            || needs.recalls
            || needs.lists_channels
            || needs.traces.any()
            || needs.question.is_some()
            || route.introspects
    }

    /// Runs a query that reads the clock or uses sequences.
    pub(super) async fn run_for_session(&mut self, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
        job.needs.traces.check()?;
        let replaced = self.with_stand_ins(job.call.statement, job, machines, job.needs.recalls).await?;
        self.watch_sequences(job, machines).await;
        let call = Call { statement: replaced.as_ref().unwrap_or(job.call.statement), ..job.call };
        let outcome = self.run(&Job { call, ..*job }, machines).await;
        self.sequences.end_statement();
        self.confine(job.needs.traces, machines);
        outcome.map_err(|error| if replaced.is_some() { error.without(field::POSITION) } else { error })
    }

    /// The statement, which is the job's or holds it, with calls of the catalog's stand-ins. Gives `None`
    /// if it is right as it is.
    pub(super) async fn with_stand_ins(
        &mut self,
        statement: &Statement,
        job: &Job<'_>,
        machines: MachineSet,
        last_values: bool,
    ) -> Result<Option<Statement>> {
        let context = job.context;
        let clock = job.needs.reads_clock && self.spans_clocks(machines);
        if clock {
            self.share_time(machines, context).await?;
        }
        if job.needs.lists_channels && machines.len() > 1 {
            return Err(Error::refusal(
                "pg_listening_channels can't be used across machines",
                "Call it in a query of its own.",
            ));
        }
        let introspects = job.route.introspects && machines.len() <= 1;
        if !clock && !last_values && !job.needs.lists_channels && !introspects {
            return Ok(None);
        }
        let text = Text::from_bytes(&statement.sql, context.standard_strings)?;
        let mut replacements = if clock { session::clock_calls(&text, context.names()) } else { Vec::new() };
        if last_values {
            replacements.extend(session::last_value_calls(&text, context.names()));
        }
        if job.needs.lists_channels {
            replacements.extend(self.with_channels(&text));
        }
        if introspects {
            replacements.extend(self.hide_own_objects(&text, context).await?);
        }
        Ok(Some(statement.reworded(session::replace(&text, replacements))))
    }

    /// Whether a statement on these machines can't read the clocks there.
    pub(super) fn spans_clocks(&self, machines: MachineSet) -> bool {
        let machines = if self.txn.pins { machines.or_home() } else { machines };
        let used = if self.txn.state() == State::Idle { MachineSet::EMPTY } else { self.txn.used() };
        self.txn.time.is_some() || machines.union(used).len() > 1
    }

    async fn share_time(&mut self, machines: MachineSet, context: &Context) -> Result<()> {
        self.open_transaction();
        if self.txn.time.is_none() && self.txn.timekeeper.is_none() {
            let first = self.txn.used().first().or(machines.first()).unwrap_or(HOME);
            self.enlist(MachineSet::only(first), Access::Reads, context).await?;
        }
        self.fix_time().await
    }

    /// Takes the transaction's time from the machine that it used first.
    async fn fix_time(&mut self) -> Result<()> {
        if let Some(machine) = self.txn.timekeeper.filter(|_| self.txn.time.is_none()) {
            // JSON's form of a time reads the same under any DateStyle.
            let reply = self.ask(machine, "SELECT pg_catalog.to_json(pg_catalog.now())", &[]).await?;
            let time = quote::literal(reply.text(0, 0).unwrap_or_default().trim_matches('"'));
            self.txn.time = Some(format!("SET LOCAL keyway.now = {time}"));
        }
        Ok(())
    }
}
