//! Code that Keyway can't read runs where its statement does, and is judged by what it did there.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::exec::Executor;
use crate::exec::context::Context;
use crate::exec::statement::Call;
use crate::placement::{HOME, MachineId, MachineSet};
use crate::sql::names::{Conduct, Effects};
use crate::sql::quote;
use crate::sql::text::Text;

/// A running statement's.
pub struct Observation {
    pub conduct: Conduct,
    /// A call of `keyway.footprint`.
    footprint: String,
    /// Those that have noted how things stood before it.
    pub machines: MachineSet,
    /// It uses no table by itself, so that it may be run again on the other machines.
    is_repeatable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Footprint {
    settings: BTreeMap<String, Option<String>>,
    /// Scans, and rows read or written.
    tables: BTreeMap<String, (u64, u64)>,
    files: u64,
    /// Rows changed in the system catalogs.
    catalogs: u64,
    roles: u64,
}

/// One machine's footprints from before and after.
struct Change(MachineId, Footprint, Footprint);

impl Change {
    fn used_table(&self, needs_rows: bool) -> Option<&String> {
        let is_used = |(name, now): &(&String, &(u64, u64))| {
            let before = self.1.tables.get(*name).copied().unwrap_or_default();
            now.1 != before.1 || !needs_rows && now.0 != before.0
        };
        self.2.tables.iter().find(is_used).map(|(name, _)| name)
    }
}

fn partial_use(code: &str, table: &str) -> Error {
    Error::refusal(
        format!("function \"{code}\" used table {table}, of which one machine has only a part"),
        "Keyway can't read its code. Send its statements from the client, or make the table a reference table.",
    )
}

fn partial_change(code: &str) -> Error {
    Error::refusal(
        format!("function \"{code}\" changed the schema or emptied a table, and can't do the same on every machine"),
        "Send that DDL from the client, or call the function in a statement of its own.",
    )
}

impl Observation {
    pub fn of(effects: &Effects) -> Option<Box<Self>> {
        let conduct = Some(&effects.conduct).filter(|own| own.needs_watching())?;
        // Code that is known to keep to a key may use any table's rows for that key.
        let spared = match effects.opaque_function.is_none() && effects.triggers.is_empty() {
            true => quote::text_array(effects.tables.iter().map(|table| &table.name)),
            false => "NULL".to_owned(),
        };
        let (names, writes) =
            (quote::text_array(conduct.settings.keys()), effects.tables.iter().any(|table| table.is_written));
        let footprint = format!("keyway.footprint({names}, {}, {spared}, {writes})", conduct.unread.is_some());
        let is_repeatable = effects.tables.is_empty() && !conduct.keeps_state;
        Some(Box::new(Self { conduct: conduct.clone(), footprint, machines: MachineSet::EMPTY, is_repeatable }))
    }
}

/// The statement's own use of a table hides any other, so code must not be able to name that table.
pub fn check_arguments(call: Call<'_>, effects: &Effects, context: &Context) -> Result<()> {
    let (Some(code), Some(table)) = (&effects.conduct.unread, &effects.sharded) else { return Ok(()) };
    let refuse = |code: &str, use_of_it: &str, table: &str| {
        Err(Error::refusal(
            format!("function \"{code}\" {use_of_it} table {table}, of which one machine has only a part"),
            "Call it in a statement that doesn't use that table, so that Keyway can see whether it reads the rows.",
        ))
    };
    if let Some(code) = &effects.conduct.may_read_any {
        return refuse(code, "may use", table);
    }
    // The route is that of the statement's shape, which may have come with other literals.
    let own = context.names().effects(&Text::from_bytes(&call.statement.sql, context.standard_strings)?).conduct;
    let parameter = |number: &usize| str::from_utf8(call.arguments?.get(number.checked_sub(1)?)?.bytes?).ok();
    for value in own.strings.iter().map(String::as_str).chain(own.parameters.iter().filter_map(parameter)) {
        let is_used = |table: &String| effects.tables.iter().any(|own| own.name == *table);
        if let Some(table) = context.names().effects_of_code(value).sharded.filter(is_used) {
            return refuse(code, "is given the name of", &table);
        }
    }
    Ok(())
}

impl Executor {
    /// Before the statement's first request to each of these machines.
    pub fn start_observing(&mut self, machines: MachineSet) {
        let Some(observation) = &mut self.running.observation else { return };
        let sql = format!("SELECT pg_catalog.set_config('keyway.footprint', {}, true)", observation.footprint);
        self.txn.conns(machines.minus(observation.machines)).for_each(|(_, conn)| conn.precede(&sql));
        observation.machines = observation.machines.union(machines);
    }

    /// Also after an error, which undoes nothing in a library's memory. That stays with this session, or is ended.
    pub fn end_observation(&mut self) -> Option<Box<Observation>> {
        let observation = self.running.observation.take()?;
        let marked = if observation.conduct.keeps_state { observation.machines } else { MachineSet::EMPTY };
        if marked.intersection(self.txn.machines()).contains(HOME) {
            self.txn.pin();
            self.has_loaded = true;
        }
        self.txn.conns(marked.minus(MachineSet::only(HOME))).for_each(|(_, conn)| conn.retire());
        Some(observation)
    }

    pub async fn finish_observing(&mut self, call: Call<'_>, context: &Context) -> Result<()> {
        let Some(observation) = self.end_observation() else { return Ok(()) };
        self.txn.distrust_settings();
        let (code, changes) =
            (observation.conduct.unread.as_deref().unwrap_or_default(), self.changes_of(&observation).await?);
        let may_define = changes.iter().any(|Change(_, before, now)| before.catalogs != now.catalogs);
        let has_defined = may_define && self.has_lasting_change(&changes, context).await?;
        // DDL looks into the tables that it makes. If it finds no rows on any machine, it has missed none.
        if let Some(table) = changes.iter().find_map(|change| change.used_table(has_defined)) {
            return Err(partial_use(code, table));
        }
        if has_defined {
            if !observation.is_repeatable || observation.machines != MachineSet::only(HOME) {
                return Err(partial_change(code));
            }
            self.repeat_elsewhere(call, &observation).await?;
        } else if changes.iter().any(|Change(_, before, now)| before.files != now.files) {
            return Err(partial_change(code));
        }
        if may_define {
            self.confine_temporary_tables().await?;
        }
        for Change(machine, before, now) in &changes {
            for name in now.settings.keys().chain(before.settings.keys().filter(|own| !now.settings.contains_key(*own)))
            {
                if before.settings.get(name) != now.settings.get(name) {
                    self.adopt_setting(name, observation.conduct.settings.get(name) != Some(&false), *machine).await?;
                }
            }
        }
        Ok(())
    }

    /// Runs DDL that stores a query's rows on home, which would miss any sharded rows that its code reads. Also gives
    /// the refusal, if it did.
    pub async fn filling_on_home<T>(
        &mut self,
        fill: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, Result<()>)> {
        let (footprint, conduct) = ("keyway.footprint('{}', true, '{}', false)".to_owned(), Conduct::default());
        self.running.observation =
            Some(Box::new(Observation { conduct, footprint, machines: MachineSet::EMPTY, is_repeatable: false }));
        self.start_observing(MachineSet::only(HOME));
        let outcome = fill(self).await?;
        let Some(observation) = self.end_observation() else { return Ok((outcome, Ok(()))) };
        let refusal =
            self.changes_of(&observation).await?.iter().find_map(|change| change.used_table(false)).map(|table| {
                Error::refusal(
                    format!("a function in this query used table {table}, of which one machine has only a part"),
                    "Fill a table with INSERT, from a query that names its tables.",
                )
            });
        Ok((outcome, refusal.map_or(Ok(()), Err)))
    }

    async fn changes_of(&mut self, observation: &Observation) -> Result<Vec<Change>> {
        let machines = observation.machines.intersection(self.txn.machines());
        let sql = format!("SELECT pg_catalog.current_setting('keyway.footprint', true), {}", observation.footprint);
        let replies = self.ask_each(machines, &sql, &[]).await?;
        let change = |(machine, reply): (MachineId, &crate::backend::Reply)| {
            let [before, now] = [0, 1].map(|column| serde_json::from_str(reply.text(0, column)?).ok());
            Some(Change(machine, before?, now?))
        };
        machines.iter().zip(&replies).map(change).collect::<Option<_>>().ok_or_else(|| {
            Error::refusal("this statement's code has reset all settings, Keyway's too", "Have it reset them by name.")
        })
    }

    /// As opposed to one to temporary objects.
    async fn has_lasting_change(&mut self, changes: &[Change], context: &Context) -> Result<bool> {
        let all = context.snapshot.map.machines();
        if all.len() == 1 || changes.iter().any(|Change(_, before, now)| before.roles != now.roles) {
            return Ok(true);
        }
        self.join(all, &context.snapshot).await?;
        self.schemas_agree(all).await.map(|agree| !agree)
    }

    async fn schemas_agree(&mut self, all: MachineSet) -> Result<bool> {
        let digests = self.ask_each(all, "SELECT keyway.schema_digest()", &[]).await?;
        Ok(digests.iter().all(|digest| digest.rows == digests[0].rows))
    }

    async fn repeat_elsewhere(&mut self, call: Call<'_>, observation: &Observation) -> Result<()> {
        let (code, context) =
            (observation.conduct.unread.as_deref().unwrap_or_default(), self.begin_change(false).await?);
        let all = context.snapshot.map.machines();
        let (others, footprint) = (all.minus(MachineSet::only(HOME)), observation.footprint.clone());
        self.running.observation =
            Some(Box::new(Observation { conduct: observation.conduct.clone(), footprint, ..*observation }));
        self.start_observing(others);
        // It has worked on home, so an error here is no fault of the statement's.
        self.repeat_call(call, others, &context).await.map_err(|error| partial_change(code).detail(error.message()))?;
        if let Some(mut repeated) = self.end_observation() {
            repeated.machines = others;
            if let Some(table) = self.changes_of(&repeated).await?.iter().find_map(|change| change.used_table(true)) {
                return Err(partial_use(code, table));
            }
        }
        if !self.schemas_agree(all).await? {
            return Err(partial_change(code));
        }
        self.reconcile(&context).await
    }
}
