//! A query's first stage: its route, its machines, and whatever it must wait for before it may use them.
//!
//! Most queries wait for nothing, so each wait is a test here and a step that is kept out of line.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Instant;

use itertools::Itertools;

use super::relative::{Reworded, may_have_relative_time, with_absolute_times};
use super::stand_ins::{show_clocks, spans_clocks};
use super::tenant::{check_confined, keys_by_settings};
use crate::activity::KeyName;
use crate::cold::cold;
use crate::error::{Error, Result, field};
use crate::exec::aside::{LONG_STATEMENT, aside};
use crate::exec::attempts::LONGEST_HOLD;
use crate::exec::describe::postgres_error_or;
use crate::exec::effects::indexes::look_up;
use crate::exec::effects::interleave::interleave_sequences;
use crate::exec::placement::{enter_at_once, enter_shards, may_meet_foreign_rows, pass_table_hold};
use crate::exec::quota::{Standing, Turn};
use crate::exec::run::attempt::FIRST_PATIENCE;
use crate::exec::statement::Routed;
use crate::exec::worker::record::key_of;
use crate::exec::{Call, Context, Description, Fetch, Job, Statement, StatementRun, description_in, with_literals};
use crate::placement::{MachineSet, ShardMap};
use crate::plan::{Access, Route};
use crate::sql::constant::Values;
use crate::sql::lex::Lexer;
use crate::sql::lists;
use crate::sql::names::Effect;
use crate::sql::text::Text;
use crate::txn::State;
use crate::wire::request::{Arguments, Object};

/// Routes a query and passes it, with its machines, to `work`.
pub async fn with_job<T>(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    work: impl AsyncFnOnce(&mut StatementRun<'_>, &Job<'_>, MachineSet) -> Result<T>,
) -> Result<T> {
    let (mut is_charged, mut has_queued, mut has_interleaved) = (!run.env.user.has_quotas(), false, false);
    let reworded: OnceCell<Box<Reworded>> = OnceCell::new();
    let confined: OnceCell<Box<Statement>> = OnceCell::new();
    let columnar =
        if call.statement.sql.len() > LONG_STATEMENT { cold(|| as_columns(run, call.statement)).await? } else { None };
    let call = columnar.as_deref().map_or(call, |statement| Call { statement, ..call });
    loop {
        let call = confined.get().map_or(call, |statement| Call { statement, ..call });
        let call = reworded.get().map_or(call, |own| own.in_place_of(call));
        let (statement, context) = (call.statement, run.context().await?);
        let routed = match statement.sql.len() > LONG_STATEMENT {
            true => {
                cold(|| {
                    run.client
                        .wait(async { Ok(run.worker.route_long(statement, call.arguments.is_some(), &context).await) })
                })
                .await?
            }
            false => run.worker.route(statement, call.arguments.is_some_and(|own| own.count() > 0), &context),
        };
        let Routed { plan, literals } = match routed {
            Ok(routed) => routed,
            Err(refusal) => return Err(cold(|| postgres_error_or(run, refusal, statement)).await),
        };
        let (route, needs) = &*plan;
        if let Some(confinement) = needs.confinement.as_ref().filter(|_| confined.get().is_none()) {
            let sql = confinement.applied_to(&Text::from_bytes(&statement.sql, context.standard_strings)?);
            confined.get_or_init(|| Box::new(statement.reworded(sql)));
            continue;
        }
        if route.effects.has(Effect::Held) && !cold(|| pass_table_hold(run, &context)).await? {
            continue;
        }
        let none = Arguments::default();
        let arguments = call.arguments.unwrap_or(&none);
        let mut description = None;
        // One that is reworded passes its description on.
        if needs.hides_clock && call.describe == Some(Object::Statement) {
            description = Some(description_in(run, statement, &context).await?);
        } else if statement.routes_by_description(route, arguments) {
            description = Some(description_for_routing(run, call, &context).await?);
        }
        let values = statement.values(&literals, arguments, description.as_deref(), &context);
        if !std::mem::replace(&mut is_charged, true) {
            cold(|| async { await_turn(run, key_of(route, &values).as_ref()).await }).await?;
        }
        if let Some(confinement) = &needs.confinement {
            cold(|| check_confined(run, confinement, &values, &context)).await?;
        }
        let (mut machines, mut keys) = (route.machines(&values, &context.snapshot.map), Cow::Borrowed(&route.keys));
        // The settings may change before a portal that is only bound runs.
        if let Some(open) = route.by_settings.as_ref().filter(|_| machines.len() > 1 && call.fetch != Fetch::Nothing) {
            let narrowed = cold(|| keys_by_settings(run, open, &context)).await?;
            let needed = route.machines_of(&narrowed, &values, &context.snapshot.map);
            if needed.len() <= 1 {
                (machines, keys) = (needed, Cow::Owned(narrowed));
            }
        }
        if spans_clocks(run.txn, machines)
            && reworded.get().is_none()
            && (needs.hides_clock || may_have_relative_time(&values))
        {
            let new = cold(|| with_one_time(run, call, &values, needs.hides_clock, machines, &context)).await?;
            if (new.statement.is_some() || new.arguments.is_some()) && reworded.set(Box::new(new)).is_ok() {
                continue;
            }
        }
        if needs.may_draw && !context.snapshot.schema.free_sequences.is_empty() && !has_interleaved {
            let nextvals = with_literals(&route.effects.conduct.nextvals, &values, context.names());
            has_interleaved = cold(|| interleave_sequences(run, &nextvals, machines, &context)).await?;
            if has_interleaved {
                continue;
            }
        }
        let is_open = run.txn.state() != State::Idle;
        if run.worker.database.catalog.awaited.has_any() && (is_open || machines.len() > 1) && !has_queued {
            cold(|| queue_behind_ddl(run, route)).await?;
            has_queued = true;
            continue;
        }
        let reached = if route.reaches_any_shard() { context.snapshot.map.machines() } else { machines };
        if !enter_at_once(run, &context, reached) {
            let owners = |map: &ShardMap| {
                if route.reaches_any_shard() { map.machines() } else { keys.machines(&values, map) }
            };
            if !cold(|| enter_shards(run, &context, reached, route.runs_trusted_code(), owners)).await? {
                continue;
            }
        }
        let owned_only = machines.len() > 1 && may_meet_foreign_rows(run.txn, &context);
        let mut fallback = None;
        if route.lookup.is_some()
            && machines.len() > 1
            && !owned_only
            && let Some(found) = cold(|| look_up(run, route, &values, &context)).await?
        {
            fallback = (context.consistent_reads && found.len() == 1).then_some(machines);
            machines = found;
        }
        if !run.env.changes.unguarded.is_empty() {
            check_guarded(run, route, machines)?;
        }
        run.txn.current.may_hold_more_than_rows |=
            route.access > Access::Reads && (route.effects.has(Effect::Plain | Effect::MayLock));
        for table in route.effects.tables.iter().filter(|_| is_open) {
            if !run.env.changes.tables.contains(&table.family) {
                run.env.changes.tables.push(table.family);
            }
        }
        run.stores_draws = route.effects.has(Effect::DrawsUnique);
        let job = Job { call, context: &context, route, needs, values, owned_only, fallback };
        let outcome = work(run, &job, machines).await;
        return outcome.map_err(|error| {
            if reworded.get().is_some() || confined.get().is_some() || columnar.is_some() {
                error.without(field::POSITION)
            } else {
                error
            }
        });
    }
}

/// As a tree, a long `FROM (VALUES ...)` would take over a hundred times its size.
async fn as_columns(run: &mut StatementRun<'_>, statement: &Statement) -> Result<Option<Box<Statement>>> {
    let (sql, context) = (statement.sql.clone(), Context::clone(&*run.context().await?));
    let rewrite = aside(sql.len(), move || {
        let words = || Lexer::new(&sql, context.standard_strings).map(|token| &sql[token.range()]);
        if !words().tuple_windows().any(|(open, word)| open == b"(" && word.eq_ignore_ascii_case(b"values")) {
            return Ok(None);
        }
        let (text, schema) = (Text::from_bytes(&sql, context.standard_strings)?, &context.snapshot.schema);
        // Arrays don't nest, and `unnest` takes a composite apart.
        let is_users =
            |name: &str| schema.user_types().any(|own| own.name.to_lowercase().contains(&name.to_lowercase()));
        let is_builtin = |name: &str| !name.starts_with('_') && !name.starts_with("pg_") && !is_users(name);
        Ok(lists::with_columns(&text, is_builtin).filter(|_| context.names().effects(&text).touches_sharded()))
    });
    Ok(run.client.wait(rewrite).await?.map(|sql| Box::new(statement.reworded(sql))))
}

/// An unnamed statement doesn't keep it, so that its machine infers the types of text under the tables' locks.
async fn description_for_routing(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    context: &Context,
) -> Result<Rc<Description>> {
    let (statement, is_text) = (call.statement, call.arguments.is_none_or(|own| own.values().all(|own| !own.binary)));
    match is_text && statement.digest.is_none() && statement.described().is_none() {
        true => cold(|| async { description_in(run, &statement.inner(0..statement.sql.len()), context).await }).await,
        false => description_in(run, statement, context).await,
    }
}

/// Writes out whatever would read each machine's own clock, other than a call.
async fn with_one_time(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    values: &Values<'_>,
    hides_clock: bool,
    machines: MachineSet,
    context: &Context,
) -> Result<Reworded> {
    let mut reworded = Reworded::default();
    if may_have_relative_time(values) {
        reworded = with_absolute_times(run, call, machines, context).await?;
    }
    if hides_clock && let Some(shown) = show_clocks(run, reworded.in_place_of(call), values.types, context).await? {
        reworded.statement = Some(shown);
    }
    Ok(reworded)
}

/// Before a statement that could hold a table on one machine while it waits for it on another.
pub async fn queue_behind_ddl(run: &mut StatementRun<'_>, route: &Route) -> Result<()> {
    let (catalog, began) = (&run.worker.database.catalog, Instant::now());
    let is_new = |family| !run.env.changes.tables.contains(&family);
    let new: Vec<&str> = route.effects.tables.iter().filter(|own| is_new(own.family)).map(|own| &*own.name).collect();
    while !run.env.changes.schema
        && began.elapsed() < LONGEST_HOLD
        && new.iter().any(|name| catalog.awaited.contains(name))
    {
        run.client.rest_for(FIRST_PATIENCE).await?;
    }
    Ok(())
}

/// A lock that code has taken on home's copy of a reference row stops no foreign key's check elsewhere. That shows
/// only to a transaction which goes on to read the rows that point to it.
fn check_guarded(run: &StatementRun<'_>, route: &Route, machines: MachineSet) -> Result<()> {
    let reads_elsewhere = route.tables.reads && machines != run.only_home();
    match route.effects.tables.iter().find(|own| reads_elsewhere && run.env.changes.unguarded.contains(&own.family)) {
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

async fn await_turn(run: &mut StatementRun<'_>, key: Option<&KeyName>) -> Result<()> {
    let standing = match run.env.turn.is_none() && run.txn.used().is_empty() {
        _ if run.txn.is_pinned() => Standing::Pinned,
        true => Standing::Starting,
        false => Standing::InTransaction,
    };
    match (standing, run.txn.state()) {
        (Standing::Starting, State::Idle) => run.txn.release(),
        (Standing::Starting, _) => run.txn.dismiss_unused().await,
        _ => {}
    }
    let (quotas, patience, mut new) = (&run.worker.database.quotas, run.patience(), None);
    let turn = run.env.turn.as_deref_mut().unwrap_or_else(|| new.insert(Turn::default()));
    run.client.wait(quotas.take_turn(turn, &run.env.user, key, standing, patience)).await?;
    run.env.turn = run.env.turn.take().or(new.map(Box::new));
    Ok(())
}
