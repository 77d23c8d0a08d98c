//! A query's first stage: its route, its machines, and whatever it must wait for before it may use them.
//!
//! Most queries wait for nothing, so each wait is a test here and a step that is kept out of line.

use std::cell::OnceCell;
use std::time::Instant;

use super::stand_ins::{show_clocks, spans_clocks};
use crate::activity::KeyName;
use crate::cold::cold;
use crate::error::{Error, Result, field};
use crate::exec::aside::LONG_STATEMENT;
use crate::exec::attempts::LONGEST_HOLD;
use crate::exec::describe::postgres_error_or;
use crate::exec::effects::indexes::look_up;
use crate::exec::effects::interleave::interleave_sequences;
use crate::exec::placement::{enter_at_once, enter_shards, may_meet_foreign_rows, pass_table_hold};
use crate::exec::quota::{Standing, Turn};
use crate::exec::run::attempt::FIRST_PATIENCE;
use crate::exec::statement::Routed;
use crate::exec::worker::record::key_of;
use crate::exec::{Call, Job, Statement, StatementRun, description_in, with_literals};
use crate::placement::{MachineSet, ShardMap};
use crate::plan::{Access, Route};
use crate::sql::names::Effect;
use crate::txn::State;
use crate::wire::request::{Arguments, Object};

/// Routes a query and passes it, with its machines, to `work`.
pub async fn with_job<T>(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    work: impl AsyncFnOnce(&mut StatementRun<'_>, &Job<'_>, MachineSet) -> Result<T>,
) -> Result<T> {
    let (mut is_charged, mut has_queued, mut has_interleaved) = (!run.env.user.has_quotas(), false, false);
    let reworded: OnceCell<Box<Statement>> = OnceCell::new();
    loop {
        let call = Call { statement: reworded.get().map_or(call.statement, |own| own), ..call };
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
        if route.effects.has(Effect::Held) && !cold(|| pass_table_hold(run, &context)).await? {
            continue;
        }
        let none = Arguments::default();
        let arguments = call.arguments.unwrap_or(&none);
        let mut description = None;
        // One that is reworded passes its description on.
        if statement.routes_by_description(route, arguments)
            || needs.hides_clock && call.describe == Some(Object::Statement)
        {
            description = Some(description_in(run, statement, &context).await?);
        }
        let values = statement.values(&literals, arguments, description.as_deref(), &context);
        if !std::mem::replace(&mut is_charged, true) {
            cold(|| async { await_turn(run, key_of(route, &values).as_ref()).await }).await?;
        }
        let mut machines = route.machines(&values, &context.snapshot.map);
        if needs.hides_clock && reworded.get().is_none() && spans_clocks(run.txn, machines) {
            let shown = cold(|| show_clocks(run, call, values.types, &context)).await?;
            if shown.is_some_and(|own| reworded.set(Box::new(own)).is_ok()) {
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
                if route.reaches_any_shard() { map.machines() } else { route.keys.machines(&values, map) }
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
        return outcome.map_err(|error| if reworded.get().is_some() { error.without(field::POSITION) } else { error });
    }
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
