//! DDL is sent to every machine as written. What it did is then read from `pg_catalog` by `keyway.reconcile`, in the same
//! transaction, which guards new tables and refuses what can't hold across machines.

use itertools::Itertools;

use super::fill::fill;
use super::foreign_keys::alter_with_foreign_keys;
use super::passwords::NewPassword;
use super::reading::{check_calls, gives_number};
use super::temporary::is_temporary;
use super::times::{filling_with_one_time, with_absolute_times};
use crate::error::{Error, Result};
use crate::exec::attempts::with_attempts;
use crate::exec::effects::foreign_keys::refuse_pending;
use crate::exec::effects::interleave::interleave_sequences;
use crate::exec::effects::reference::repair_copies;
use crate::exec::effects::schema::{begin_change, reconcile, rough_context};
use crate::exec::run::attempt::Locks;
use crate::exec::{Call, Context, StatementRun};
use crate::placement::MachineSet;
use crate::placement::schema::{Event, Placement};
use crate::plan::{self, Access};
use crate::sql::command::{Definition, object_kind, subject_table};
use crate::sql::extent::Extent;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::txn::custom;
use crate::wire::response::Tag;

const DEFINES_BY_QUERY: &[&str] = &["create policy", "alter policy", "create materialized view", "create cast"];

pub async fn on_home_alone(run: &mut StatementRun<'_>, text: &Text<'_>, context: &Context) -> Result<Tag> {
    run.enlist(run.only_home(), Access::MayWrite, context).await?;
    run.env.change_context();
    run.txn.distrust_settings();
    Ok(run.ask(run.home(), text.sql, &[]).await?.tag)
}

pub async fn define(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    text: &Text<'_>,
    definition: &Definition,
) -> Result<Tag> {
    let names_catalog = |at| text.name(at).is_some_and(|name| name == "keyway");
    if text.after_any(0, &["drop schema", "alter schema"]).is_some() && (0..text.len()).any(names_catalog) {
        return Err(Error::refusal("schema \"keyway\" holds the cluster's state", "Leave it out."));
    }
    run.open_transaction();
    let rewrites = definition.alters.is_some() && ["add", "type", "expression"].iter().any(|own| text.mentions(own));
    let calls_functions = rewrites || text.after_any(0, DEFINES_BY_QUERY).is_some();
    let reshapes = rewrites || (definition.alters.is_some() && text.mentions("drop"));
    let exact = calls_functions
        || reshapes
        || definition.alters.is_some() && ["disable", "attach"].iter().any(|own| text.mentions(own))
        || definition.fills.is_some();
    let context = rough_context(run, exact).await?;
    if run.txn.is_pinned() && is_temporary(text, &context)? {
        return on_home_alone(run, text, &context).await;
    }
    let altered = definition.alters.as_ref().filter(|_| rewrites).and_then(|name| context.names().relation(name));
    if altered.is_some_and(|table| table.placement == Placement::Reference || table.key().is_some()) {
        let nextvals = context.names().effects_of_code(text.sql).conduct.nextvals;
        interleave_sequences(run, &nextvals, context.snapshot.map.machines(), &context).await?;
    }
    let is_first = !run.txn.may_have_written();
    let context = begin_change(run, exact).await?;
    let all = context.snapshot.map.machines();
    // DDL can run code, whose SET must not reach the next client.
    run.txn.distrust_settings();
    // Postgres defines a custom setting to check a SET clause.
    let clauses = (0..text.len()).filter(|&at| text.is(at, "set")).filter_map(|at| text.qualified_name(at + 1));
    let names = clauses.filter(|(_, end)| text.is_any(*end, &["=", "to"])).map(|(name, _)| name.join("."));
    custom::doubt(run.txn, names.filter(|_| text.is_any(object_kind(text), &["function", "procedure", "routine"])));
    let is_shared = text.is(0, "truncate") || definition.fills.as_ref().is_some_and(|what| what.is_view);
    if is_shared && context.key_column.is_some() {
        return Err(plan::cannot_confine("TRUNCATE or a materialized view"));
    }
    if !run.env.changes.deferred_on.is_empty() {
        refuse_pending(run, &tables_rewritten(text, definition, &context)).await?;
    }
    if definition.truncates_only {
        let (names, max_depth) = (context.names(), run.worker.config().limits.max_nesting_depth);
        let tables = (0..text.len()).filter(|&at| !text.follows(at, &["."]));
        for table in tables.filter_map(|at| names.relation(&text.qualified_name(at)?.0)) {
            plan::check_bulk_write(table, Event::Truncate, names, max_depth)?;
        }
        return lock_everywhere(run, all, is_first, text.sql).await;
    }
    if calls_functions {
        check_calls(text, &context)?;
    }
    if let Some(what) = &definition.fills {
        return fill(run, call, text, what, &context).await;
    }
    let absolute = with_absolute_times(run, text, &context).await?;
    let text = &Text::new(absolute.as_deref().unwrap_or(text.sql), text.standard_strings);
    let password = NewPassword::of(run, text).await?;
    let text = &Text::new(password.as_ref().map_or(text.sql, |own| &own.sql), text.standard_strings);
    let altered = definition.alters.as_ref().filter(|_| reshapes).and_then(|name| context.names().relation(name));
    let name = altered.map(|table| quote::qualified(&[&table.schema, &table.name])).unwrap_or_default();
    // Postgres won't drop or retype a column that a trigger's condition reads.
    let is_guarded = |name: String| {
        altered.is_some_and(|table| {
            let checked = table.columns.iter().positions(|own| own.is_checked);
            table.guarded_columns().chain(checked).any(|at| table.columns[at].name == name)
        })
    };
    let recomputes = |at| text.after(at + 1, "set expression").is_some() && text.name(at).is_some_and(is_guarded);
    if (0..text.len()).any(recomputes) {
        return Err(Error::refusal(
            "SET EXPRESSION would change the column's values past a constraint that spans machines",
            "In one transaction, drop the constraint, set the expression, and add the constraint again.",
        ));
    }
    let retypes = |at| text.after_any(at + 1, &["type", "set data type"]).is_some();
    let drops = |at| text.follows(at, &["drop", "column", "exists"]) && text.is_any(at + 1, &["", ",", "restrict"]);
    let lifts_guard = (0..text.len()).any(|at| (retypes(at) || drops(at)) && text.name(at).is_some_and(is_guarded));
    let filling = match altered {
        Some(table) => filling_with_one_time(run, text, table, &context).await?,
        None => None,
    };
    let (sql, defaults) = filling.as_ref().map_or((text.sql, None), |(sql, defaults)| (sql, defaults.as_ref()));
    let change = async |run: &mut StatementRun<'_>| {
        if text.is(0, "alter") && (0..text.len()).any(|at| text.is(at, "increment") && gives_number(text, at + 1)) {
            run.txn.conn(run.home())?.precede("SET LOCAL keyway.increment_given = on");
        }
        if text.is_any(0, &["do", "call"]) {
            let note = "SELECT pg_catalog.set_config('keyway.footprint', keyway.work_done(NULL, false)::pg_catalog.text, true)";
            run.txn.conns(all).for_each(|(_, conn)| conn.precede(note));
        }
        if lifts_guard {
            run.lead_then_follow(all, &format!("SELECT keyway.lift_guard({})", quote::literal(&name))).await?;
        }
        if filling.is_some() && run.txn.current.time.is_some() {
            run.join(all, &context.snapshot).await?;
            run.send_time(all);
        }
        let tag = match &definition.alters {
            Some(table) => {
                alter_with_foreign_keys(run, &Text::new(sql, text.standard_strings), table, &context).await?
            }
            None => run.lead_then_follow(all, sql).await?.tag,
        };
        if let Some(defaults) = defaults {
            run.follow(all, defaults, &[]).await?;
        }
        reconcile(run, &Extent::of(text), &context).await.map(|()| tag)
    };
    // These lock no table, and within a savepoint Postgres wouldn't let the transaction use an enum's new values.
    let is_of_enum =
        text.after(0, "create type").is_some() || text.find(0, "add value").is_some() && text.is(1, "type");
    let tag = match is_of_enum {
        true => change(run).await?,
        false => with_attempts(run, Locks::Tables, is_first, change).await?,
    };
    if let Some(password) = &password {
        password.record(run).await?;
    }
    if let Some(name) = text.after_any(0, &["create policy", "alter policy"]).and_then(|_| subject_table(text))
        && text.mentions("from")
    {
        let (context, max_depth) = (run.context().await?, run.worker.config().limits.max_nesting_depth);
        context
            .names()
            .relation(&name)
            .map_or(Ok(()), |table| plan::check_policies(table, context.names(), max_depth))?;
    }
    if rewrites && altered.is_some_and(|table| table.placement == Placement::Reference) {
        repair_copies(run, &name, &context).await?;
    }
    Ok(tag)
}

/// Those that must have no checks to come. Dropping a foreign key needs that of its target too.
fn tables_rewritten(text: &Text<'_>, definition: &Definition, context: &Context) -> Vec<String> {
    let names: Vec<Vec<String>> = if text.after_any(0, &["truncate", "drop table"]).is_some() {
        (1..text.len())
            .filter(|&at| !text.follows(at, &["."]))
            .filter_map(|at| Some(text.qualified_name(at)?.0))
            .collect()
    } else if text.is(0, "create") && text.is(object_kind(text), "index") {
        subject_table(text).into_iter().collect()
    } else {
        definition.alters.iter().filter(|_| !text.mentions("rename")).cloned().collect()
    };
    let mut tables: Vec<_> = names.iter().filter_map(|name| context.names().relation(name)).collect();
    let dropped: Vec<String> = (0..text.len())
        .filter_map(|at| text.name(text.skip(text.after(at, "drop constraint")?, &["if exists"])))
        .collect();
    tables.extend(
        context
            .snapshot
            .schema
            .relations()
            .filter(|own| own.remote_references.iter().any(|name| dropped.contains(name))),
    );
    tables.iter().map(|table| quote::qualified(&[&table.schema, &table.name])).collect()
}

pub async fn lock_everywhere(run: &mut StatementRun<'_>, all: MachineSet, is_first: bool, sql: &str) -> Result<Tag> {
    let lock = async |run: &mut StatementRun<'_>| Ok(run.lead_then_follow(all, sql).await?.tag);
    with_attempts(run, Locks::Tables, is_first, lock).await
}
