//! What a query on one machine must bring about on the others.

mod indexes;
mod interleave;
pub mod observe;
mod supplied;

use self::observe::{Observation, check_arguments};
use super::Executor;
use super::context::Context;
use super::statement::Call;
use crate::error::{Error, Result};
use crate::placement::{HOME, MachineSet};
use crate::plan::{Access, Route};
use crate::sql::constant::Values;
use crate::sql::names::{Conduct, Effects};
use crate::txn::State;
use crate::wire::request::Value;
use crate::wire::{row, tag};

impl Executor {
    pub async fn before_effects(&mut self, call: Call<'_>, route: &Route, context: &Context) -> Result<()> {
        check_arguments(call, &route.effects, context)?;
        if route.effects.reads_last_value {
            self.check_last_values()?;
        }
        if route.effects.session_locks {
            self.txn.pin();
            self.txn.has_session_locks = true;
        }
        if route.ships {
            self.start_shipping(context).await?;
        }
        self.running.indexing = route.indexes.then_some(MachineSet::EMPTY);
        self.begin_checks(call, &route.effects)
    }

    /// For what can be checked only once the statement has run.
    pub fn begin_checks(&mut self, call: Call<'_>, effects: &Effects) -> Result<()> {
        let ends_with_it = call.last && matches!(self.txn.state(), State::Idle | State::Implicit);
        if effects.conduct.sets_unnamed.is_some_and(|may_last| may_last || !ends_with_it) {
            return Err(Error::refusal(
                "this statement's code changes a setting whose name Keyway can't read, so other machines would miss it",
                "Name the setting with a literal, or set it from the client.",
            ));
        }
        self.running.sets_sequence = effects.sets_sequence;
        self.changes.unguarded.extend_from_slice(&effects.conduct.unguarded);
        self.changes.unguarded.sort_unstable();
        self.changes.unguarded.dedup();
        (self.running.probing, self.running.observation) =
            (effects.supplies.then_some(MachineSet::EMPTY), Observation::of(effects));
        Ok(())
    }

    /// A lock that code has taken on home's copy of a reference row stops no foreign key's check elsewhere. That shows
    /// only to a transaction which goes on to read the rows that point to it.
    pub fn check_guarded(&self, route: &Route, machines: MachineSet) -> Result<()> {
        let reads_elsewhere = route.tables.reads && machines != MachineSet::only(HOME);
        match route.effects.tables.iter().find(|own| reads_elsewhere && self.changes.unguarded.contains(&own.family)) {
            Some(table) => Err(Error::refusal(
                format!(
                    "a function has locked a reference row FOR UPDATE, which didn't keep new rows out of \"{}\"",
                    table.name
                ),
                "Have the function use FOR NO KEY UPDATE, and if new rows must wait, lock the row from the client.",
            )),
            None => Ok(()),
        }
    }

    pub async fn after_effects(
        &mut self,
        call: Call<'_>,
        route: &Route,
        values: Option<&Values<'_>>,
        ran_on: MachineSet,
        context: &Context,
    ) -> Result<()> {
        self.txn.release_statement();
        self.finish_observing(call, context).await?;
        self.finish_probing(context).await.map_err(|error| match error.code() {
            "23505" if route.effects.conduct.catches_duplicates => Error::refusal(
                "a duplicate is on another machine, where this code's exception handler can't catch it",
                "Catch the error in the client, or add the shard key to the constraint.",
            )
            .detail(error.message()),
            _ => error,
        })?;
        // What code has set must not reach the next client.
        if route.effects.settings_in_code || (route.effects.settings && route.config_calls.is_empty()) {
            self.txn.distrust_settings();
            self.follow_names_in_session_mode();
        }
        if route.effects.defines {
            self.confine_temporary_tables().await?;
        }
        self.finish_indexing(context).await?;
        if route.ships {
            self.ship(context).await?;
        }
        if route.effects.sets_sequence {
            self.align_sequences(context).await?;
        }
        if route.effects.settings {
            // A plan for several machines leaves `set_config` to home.
            let machine = match ran_on.len() {
                2.. if !route.config_calls.is_empty() => self.join_one(HOME, context).await?,
                _ => ran_on.first().or(self.txn.used().first()).unwrap_or(HOME),
            };
            for (call, values) in route.config_calls.iter().filter_map(|call| Some((call, values?))) {
                if let Some(name) = call.name(values)
                    && let Some(local) = call.local.truth(values)
                {
                    // The commit could then not write its decision.
                    if name == "transaction_read_only" && self.txn.used().len() > 1 {
                        let cause = "set_config can't change transaction_read_only once several machines are in use";
                        return Err(Error::refusal(cause, "Use SET TRANSACTION READ ONLY."));
                    }
                    self.spread_setting(&name, local, machine).await?;
                    self.follow_timeout(&name, local).await?;
                } else {
                    return Err(Error::refusal(
                        "Keyway can't read this set_config's arguments",
                        "Give them as plain literals.",
                    ));
                }
            }
        }
        Ok(())
    }

    /// After a statement on these machines, even one that failed: an error undoes few of these.
    pub fn confine(&mut self, Conduct { leftovers, custom, .. }: &Conduct, machines: MachineSet) {
        self.txn.note_custom(custom);
        let machines = if machines.is_empty() { self.txn.used() } else { machines };
        if leftovers.notifies {
            self.txn.note_unpreparable(machines);
        }
        if leftovers.holds && self.txn.used().contains(HOME) {
            self.txn.pin();
            self.txn.has_session_locks = true;
        }
        for (machine, conn) in self.txn.conns(self.txn.used()) {
            if leftovers.prepares || (leftovers.holds && machine != HOME && machines == MachineSet::only(machine)) {
                conn.retire();
            }
        }
    }

    /// After `setval`.
    pub async fn align_sequences(&mut self, context: &Context) -> Result<()> {
        self.on_home_then_others("keyway.align_sequences", context).await?;
        self.worker.cluster.furthest.forget();
        // A sequence that was set back must pass the ids that other machines have.
        self.running.probing = Some(context.snapshot.map.machines());
        self.finish_probing(context).await.map(|()| self.running.sets_sequence = false)
    }

    /// After code that may have made temporary tables. On home they stay with the session, and
    /// elsewhere they end with the transaction.
    pub async fn confine_temporary_tables(&mut self) -> Result<()> {
        let machines = self.txn.used();
        let replies = self.ask_each(machines, "SELECT pg_catalog.pg_my_temp_schema() <> 0", &[]).await?;
        for (machine, _) in machines.iter().zip(replies).filter(|(_, reply)| reply.text(0, 0) == Some("t")) {
            if machine == HOME {
                self.txn.pin();
                (self.changes.context, self.context) = (true, None);
            } else {
                self.txn.conn(machine)?.retire();
                self.txn.note_unpreparable(MachineSet::only(machine));
            }
        }
        Ok(())
    }

    /// From here home records what changes in reference tables.
    pub async fn start_shipping(&mut self, context: &Context) -> Result<()> {
        self.enlist(MachineSet::only(HOME), Access::MayWrite, context).await?;
        self.txn.conn(HOME)?.precede("SET LOCAL keyway.shipping = on");
        Ok(())
    }

    /// Applies home's recorded changes to the other copies. Rows are shipped, not the statement, so
    /// `now()` and serial values agree.
    pub async fn ship(&mut self, context: &Context) -> Result<()> {
        let snapshot = match self.learn_members(&context.snapshot, false).await? {
            true => &self.worker.cluster.catalog.snapshot(),
            false => &context.snapshot,
        };
        let (home, all) = (MachineSet::only(HOME), snapshot.map.machines());
        self.txn.conn(HOME)?.call("SELECT keyway.take_changes()", &[], false);
        loop {
            match self.next(home).await?.1 {
                frame if frame.tag == tag::DATA_ROW => {
                    self.join(all, snapshot).await?;
                    self.txn.note_access(all, Access::Writes);
                    let batch = Value { bytes: row::fields(&frame.body).next().flatten(), binary: false };
                    self.running.muted = all.minus(home);
                    self.ask_each(all.minus(home), "SELECT keyway.apply_changes($1)", &[batch]).await?;
                    self.running.muted = MachineSet::EMPTY;
                }
                frame if frame.tag == tag::READY_FOR_QUERY => return Ok(()),
                _ => {}
            }
        }
    }

    /// Calls a catalog function on home, then on the others with home's answer.
    pub async fn on_home_then_others(&mut self, function: &str, context: &Context) -> Result<()> {
        let (all, sql) = (context.snapshot.map.machines(), format!("SELECT {function}($1)"));
        self.join(all, &context.snapshot).await?;
        self.txn.note_access(all, Access::MayWrite);
        let reply = self.ask(HOME, &sql, &[Value::NULL]).await?;
        let answer = reply.text(0, 0).map_or(Value::NULL, Value::text);
        self.follow(all.minus(MachineSet::only(HOME)), &sql, &[answer]).await
    }
}
