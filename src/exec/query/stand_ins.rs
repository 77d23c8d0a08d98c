//! One time, and one session's sequence values, whichever machines a statement runs on.

use crate::error::{Error, Result, code, field};
use crate::exec::Executor;
use crate::exec::context::Context;
use crate::exec::statement::{Call, Job, Needs, Outcome, Statement};
use crate::placement::{HOME, MachineSet};
use crate::plan::{Access, Route};
use crate::sql::text::Text;
use crate::sql::{clocks, quote, session};
use crate::txn::State;

impl Executor {
    pub fn needs_session(&self, route: &Route, needs: &Needs, machines: MachineSet) -> bool {
        (needs.reads_clock && self.spans_clocks(machines))
            || needs.recalls
            || needs.lists_channels
            || route.effects.conduct.leftovers.any()
            || !route.effects.conduct.custom.is_empty()
            || needs.question.is_some()
            || route.introspects
    }

    /// Runs a query that reads the clock or uses sequences.
    pub async fn run_for_session(&mut self, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
        let replaced = self.with_stand_ins(job.call.statement, job, machines, job.needs.recalls).await?;
        self.watch_sequences(job, machines).await;
        let call = Call { statement: replaced.as_ref().unwrap_or(job.call.statement), ..job.call };
        let outcome = self.run(&Job { call, ..*job }, machines).await;
        self.sequences.end_statement();
        self.confine(&job.route.effects.conduct, machines);
        outcome.map_err(|error| if replaced.is_some() { error.without(field::POSITION) } else { error })
    }

    /// The statement, which is the job's or holds it, with calls of the catalog's stand-ins. Gives `None`
    /// if it is right as it is.
    pub async fn with_stand_ins(
        &mut self,
        statement: &Statement,
        job: &Job<'_>,
        machines: MachineSet,
        last_values: bool,
    ) -> Result<Option<Statement>> {
        let context = job.context;
        let clock = job.needs.reads_clock && self.spans_clocks(machines);
        if clock {
            self.share_time(machines, &statement.sql, context).await?;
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
        let mut text = Text::from_bytes(&statement.sql, context.standard_strings)?;
        // The job's own statement has had its defaults and views written out, but not one that holds it.
        let shown = if clock { clocks::shown(&text, context.names())? } else { None };
        shown.iter().for_each(|own| text = Text::new(&own.sql, context.standard_strings));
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

    /// The call's statement with the defaults and views that read the clock written out, if it has any.
    pub async fn show_clocks(&mut self, call: Call<'_>, types: &[u32], context: &Context) -> Result<Option<Statement>> {
        let text = Text::from_bytes(&call.statement.sql, context.standard_strings)?;
        let Some(shown) = clocks::shown(&text, context.names())? else { return Ok(None) };
        let statement = call.statement.reworded(shown.sql);
        if shown.needs_more {
            self.take_due_snapshot().await?;
            let machine = self.join_any(context).await?;
            self.check_privileges_on(machine, call, types, context).await?;
            let checked =
                self.check_privileges_on(machine, Call { statement: &statement, ..call }, types, context).await;
            checked.map_err(|error| match error.code() {
                code::NO_PRIVILEGE => clocks::own_time(
                    "a view or default that this role can't see into",
                    "Grant it SELECT on the view's tables, or INSERT on the column.",
                )
                .detail(error.message()),
                _ => error.without(field::POSITION),
            })?;
        }
        Ok(Some(statement))
    }

    /// Whether a statement on these machines can't read the clocks there.
    pub fn spans_clocks(&self, machines: MachineSet) -> bool {
        let machines = if self.txn.pins { machines.or_home() } else { machines };
        let used = if self.txn.state() == State::Idle { MachineSet::EMPTY } else { self.txn.used() };
        self.txn.time.is_some() || machines.union(used).len() > 1
    }

    /// Takes the transaction's time from the machine that it used first, and the statement's if `sql` may ask for that.
    pub async fn share_time(&mut self, machines: MachineSet, sql: &[u8], context: &Context) -> Result<()> {
        self.open_transaction();
        if self.txn.time.is_some() && !Text::from_bytes(sql, context.standard_strings)?.mentions("statement_timestamp")
        {
            return Ok(());
        }
        let first = self.txn.timekeeper.or(self.txn.used().first()).or(machines.first()).unwrap_or(HOME);
        if self.txn.timekeeper.is_none() {
            self.enlist(MachineSet::only(first), Access::Reads, context).await?;
        }
        let first = self.txn.timekeeper.unwrap_or(first);
        self.txn
            .time
            .clone()
            .iter()
            .for_each(|time| self.txn.conns(MachineSet::only(first)).for_each(|(_, conn)| conn.precede(time)));
        // JSON's form of a time reads the same under any DateStyle.
        let times = "SELECT pg_catalog.to_json(keyway.now()), pg_catalog.to_json(pg_catalog.statement_timestamp())";
        let reply = self.ask(first, times, &[]).await?;
        let [now, statement] = [0, 1].map(|at| quote::literal(reply.text(0, at).unwrap_or_default().trim_matches('"')));
        self.txn.time = Some(format!(
            "SELECT pg_catalog.set_config('keyway.now', {now}, true), pg_catalog.set_config('keyway.statement_time', {statement}, true)"
        ));
        Ok(())
    }
}
