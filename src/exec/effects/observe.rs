//! Code that Keyway can't read runs where its statement does, and is judged by what it did there.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::confine_temporary_tables;
use super::reference::repair_copies;
use super::schema::{begin_change, reconcile, repeat_call};
use crate::error::{Error, Result};
use crate::exec::run::observation::Observation;
use crate::exec::{Call, ChangedSetting, Context, StatementRun};
use crate::placement::{MachineId, MachineSet};
use crate::sql::extent::Extent;
use crate::sql::names::{Conduct, Effects};
use crate::sql::text::Text;
use crate::wire::request::Value;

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
    fn has_changed_roles(&self) -> bool {
        self.1.roles != self.2.roles
    }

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

/// The statement's own use of a table hides any other, so code must not be able to name that table.
pub fn check_arguments(call: Call<'_>, effects: &Effects, context: &Context) -> Result<()> {
    let (Some(code), Some(table)) = (&effects.conduct.unread, &effects.sharded) else { return Ok(()) };
    let refuse = |code: &str, use_of_it: &str, table: &str| {
        Err(Error::refusal(
            format!("function \"{code}\" {use_of_it} table {table}, of which one machine has only a part"),
            "Call it in a statement that doesn't use that table, so that Keyway can see whether it reads the rows. \
             If it is a trigger's, and keeps to its row's key, declare that with keyway.route_function.",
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

pub async fn finish_observing(run: &mut StatementRun<'_>, call: Call<'_>, context: &Context) -> Result<()> {
    let Some(observation) = run.end_observation() else { return Ok(()) };
    run.txn.distrust_settings();
    let (code, changes) =
        (observation.conduct.unread.as_deref().unwrap_or_default(), changes_of(run, &observation).await?);
    let may_define = changes.iter().any(|Change(_, before, now)| before.catalogs != now.catalogs);
    let has_defined = may_define && has_lasting_change(run, &changes, context).await?;
    // DDL looks into the tables that it makes. If it finds no rows on any machine, it has missed none.
    if let Some(table) = changes.iter().find_map(|change| change.used_table(has_defined)) {
        return Err(partial_use(code, table));
    }
    if has_defined {
        if !observation.is_repeatable || observation.machines != run.only_home() {
            return Err(partial_change(code));
        }
        repeat_elsewhere(run, call, &observation, changes.iter().any(Change::has_changed_roles)).await?;
    } else if changes.iter().any(|Change(_, before, now)| before.files != now.files) {
        return Err(partial_change(code));
    }
    if may_define {
        confine_temporary_tables(run).await?;
    }
    for Change(machine, before, now) in &changes {
        for name in now.settings.keys().chain(before.settings.keys().filter(|own| !now.settings.contains_key(*own))) {
            if before.settings.get(name) != now.settings.get(name) {
                let is_local = observation.conduct.settings.get(name) == Some(&false);
                let change = if is_local { ChangedSetting::Local } else { ChangedSetting::Either };
                run.changed_settings.push(change(name.clone(), *machine));
            }
        }
    }
    Ok(())
}

/// Runs DDL that stores a query's rows on home, which would miss any sharded rows that its code reads. Also gives
/// the refusal, if it did.
pub async fn filling_on_home<T>(
    run: &mut StatementRun<'_>,
    fill: impl AsyncFnOnce(&mut StatementRun<'_>) -> Result<T>,
) -> Result<(T, Result<()>)> {
    let (footprint, conduct) = ("keyway.footprint('{}', true, '{}', false)".to_owned(), Conduct::default());
    run.observation =
        Some(Box::new(Observation { conduct, footprint, machines: MachineSet::EMPTY, is_repeatable: false }));
    run.start_observing(run.only_home());
    let outcome = fill(run).await?;
    let Some(observation) = run.end_observation() else { return Ok((outcome, Ok(()))) };
    let refusal =
        changes_of(run, &observation).await?.iter().find_map(|change| change.used_table(false)).map(|table| {
            Error::refusal(
                format!("a function in this query used table {table}, of which one machine has only a part"),
                "Fill a table with INSERT, from a query that names its tables.",
            )
        });
    Ok((outcome, refusal.map_or(Ok(()), Err)))
}

async fn changes_of(run: &mut StatementRun<'_>, observation: &Observation) -> Result<Vec<Change>> {
    let machines = observation.machines.intersection(run.txn.machines());
    let sql = format!("SELECT pg_catalog.current_setting('keyway.footprint', true), {}", observation.footprint);
    let replies = run.ask_each(machines, &sql, &[]).await?;
    let change = |(machine, reply): (MachineId, &crate::backend::Reply)| {
        let [before, now] = [0, 1].map(|column| serde_json::from_str(reply.text(0, column)?).ok());
        Some(Change(machine, before?, now?))
    };
    machines.iter().zip(&replies).map(change).collect::<Option<_>>().ok_or_else(|| {
        Error::refusal("this statement's code has reset all settings, Keyway's too", "Have it reset them by name.")
    })
}

/// As opposed to one to temporary objects.
async fn has_lasting_change(run: &mut StatementRun<'_>, changes: &[Change], context: &Context) -> Result<bool> {
    let all = context.snapshot.map.machines();
    if all.len() == 1 || changes.iter().any(Change::has_changed_roles) {
        return Ok(true);
    }
    run.join(all, &context.snapshot).await?;
    agree_on(run, all, "SELECT keyway.schema_digest()").await.map(|agree| !agree)
}

async fn agree_on(run: &mut StatementRun<'_>, all: MachineSet, question: &str) -> Result<bool> {
    let digests = run.ask_each(all, question, &[]).await?;
    Ok(digests.iter().all(|digest| digest.rows == digests[0].rows))
}

async fn repeat_elsewhere(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    observation: &Observation,
    has_changed_roles: bool,
) -> Result<()> {
    let (code, context) = (observation.conduct.unread.as_deref().unwrap_or_default(), begin_change(run, false).await?);
    let all = context.snapshot.map.machines();
    let (others, footprint) = (all.minus(run.only_home()), observation.footprint.clone());
    let sequences = run.ask(run.home(), "SELECT keyway.used_sequences()", &[]).await?;
    run.follow(others, "SELECT keyway.begin_repeating($1)", &[Value::text(sequences.text(0, 0).unwrap_or("{}"))])
        .await?;
    run.observation = Some(Box::new(Observation { conduct: observation.conduct.clone(), footprint, ..*observation }));
    run.start_observing(others);
    run.txn.conns(others).for_each(|(_, conn)| conn.precede("SET LOCAL keyway.repeating = on"));
    // It has worked on home, so an error here is no fault of the statement's.
    repeat_call(run, call, others, &context).await.map_err(|error| partial_change(code).detail(error.message()))?;
    if let Some(mut repeated) = run.end_observation() {
        repeated.machines = others;
        let changes = changes_of(run, &repeated).await?;
        if let Some(table) = changes.iter().find_map(|change| change.used_table(true)) {
            return Err(partial_use(code, table));
        }
        if changes.iter().any(|change| change.has_changed_roles() != has_changed_roles) {
            return Err(partial_change(code));
        }
    }
    run.follow(others, "SELECT keyway.end_repeating()", &[]).await?;
    require_equal_schemas(run, code, &context).await?;
    reconcile(run, &Extent::All, &context).await?;
    match_new_columns(run, code, &context).await
}

/// After `code` has run on every machine, each of which has worked out the defaults of new columns by itself.
pub async fn match_new_columns(run: &mut StatementRun<'_>, code: &str, context: &Context) -> Result<()> {
    let (mut values, mut copies) = (BTreeMap::new(), BTreeSet::new());
    for reply in run.ask_each(context.snapshot.map.machines(), "SELECT * FROM keyway.new_values()", &[]).await? {
        for row in 0..reply.rows.len() {
            let [table, column, value] = [0, 1, 2].map(|at| reply.text(row, at).unwrap_or_default().to_owned());
            if column.is_empty() {
                copies.insert(table);
            } else if values.insert((table.clone(), column), value.clone()).is_some_and(|other| other != value) {
                return Err(Error::refusal(
                    format!(
                        "function \"{code}\" added a column to table {table}, whose default differs between machines"
                    ),
                    "Send that DDL from the client.",
                ));
            }
        }
    }
    for table in copies {
        repair_copies(run, &table, context).await?;
    }
    Ok(())
}

/// After `code` has run on every machine, each of which had noted its footprint.
pub async fn require_equal_schemas(run: &mut StatementRun<'_>, code: &str, context: &Context) -> Result<()> {
    let question = "SELECT keyway.schema_digest(), keyway.role_change()";
    if agree_on(run, context.snapshot.map.machines(), question).await? { Ok(()) } else { Err(partial_change(code)) }
}
