//! Queries that need more than forwarding: several machines, or work before and after.

use std::cell::Cell;
use std::rc::Rc;

use super::launch::{Launch, binds_together, start_on_machines};
use super::prepare::{plan_spread, plan_trusting};
use super::render::{Portal, Rendered};
use super::rules::change_rules;
use super::steps::run_steps;
use super::upsert::run_upsert;
use crate::activity::Strategy;
use crate::backend::{Conn, StatementKey, is_custom};
use crate::error::{Error, Result, code, field};
use crate::exec::attempts::with_attempts;
use crate::exec::budget::Budget;
use crate::exec::direct::{add_call, portal_for};
use crate::exec::effects::{after_effects, before_effects};
use crate::exec::run::attempt::Locks;
use crate::exec::statement::prepared::{Plan, Prepared, count};
use crate::exec::stream::deliver::{hold_rows, pull_row};
use crate::exec::{Call, Fetch, Job, Outcome, Source, StatementRun, Stream, defer, deliver, oids, run_direct};
use crate::merge::{Groups, TypedMerge};
use crate::placement::MachineSet;
use crate::plan::{Access, Tables, Trust};
use crate::sql::command::Level;
use crate::sql::constant::Values;
use crate::sql::names::Effect;
use crate::txn::custom;

pub async fn run_indirect(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
    let Job { call, context, route, .. } = *job;
    if call.fetch == Fetch::Nothing && (route.access == Access::Writes || route.has_effects() || job.needs.may_draw) {
        return defer(run, call).await;
    }
    // A plain read needs no transaction, which saves it a round trip.
    if route.access > Access::Reads
        || route.has_effects()
        || call.fetch != Fetch::All
        || context.default_level >= Level::RepeatableRead
    {
        run.open_transaction();
    }
    if route.effects.has(Effect::ChangesRules) {
        return change_rules(run, job).await;
    }
    // For those that it is sure to set, a connection that knows them already will do. A call for any other may fail.
    let names = || route.config_calls.iter().filter_map(|own| own.name(&job.values));
    if job.needs.only_sets && run.txn.machines().is_empty() {
        custom::note(run.txn, names().take_while(|name| is_custom(name)));
    }
    run_with_effects(run, job, machines).await.inspect_err(|_| custom::doubt(run.txn, names()))
}

async fn run_with_effects(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
    let Job { call, context, route, .. } = *job;
    if route.has_effects() && (route.upsert.is_some() || call.fetch != Fetch::All) {
        let stream = match &route.upsert {
            Some(upsert) => Box::pin(run_upsert(run, job, machines, upsert)).await?,
            None => run_ahead(run, job, machines).await?,
        };
        return deliver(run, stream, call.fetch).await;
    }
    before_effects(run, call, route, context).await?;
    // Like a SET, this ties the transaction to no machine, unless it must take the snapshot of all.
    if job.needs.only_sets && !route.config_calls.is_empty() && run.level(context) != Level::RepeatableRead {
        let machine = run.join_any(context).await?;
        let outcome = run_direct(run, call, machine, context).await?;
        return after_effects(run, call, route, Some(&job.values), MachineSet::only(machine), context)
            .await
            .map(|()| outcome);
    }
    let outcome = if machines.len() > 1 {
        let stream = run_spread(run, job, machines).await?;
        deliver(run, stream, call.fetch).await?
    } else {
        let machine = run.enlist_one(machines, route.access, context).await?;
        run_direct(run, call, machine, context).await?
    };
    after_effects(run, call, route, Some(&job.values), machines, context).await?;
    Ok(outcome)
}

/// Effects are followed up only once, so the query runs to its end however few rows are wanted.
async fn run_ahead(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Stream> {
    let stream = run_and_hold(run, job, machines).await?;
    after_effects(run, job.call, job.route, Some(&job.values), machines, job.context).await.map(|()| stream)
}

/// All but what comes after the query.
pub async fn run_and_hold(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Stream> {
    before_effects(run, job.call, job.route, job.context).await?;
    let whole = &Job { call: Call { fetch: Fetch::All, ..job.call }, ..*job };
    let mut stream = if machines.len() > 1 {
        run_spread(run, whole, machines).await?
    } else {
        run.runs_as(Strategy::Direct);
        let machine = run.enlist_one(machines, job.route.access, job.context).await?;
        start_as_written(run, whole, MachineSet::only(machine)).await?
    };
    hold_rows(run, &mut stream).await?;
    // The planner doesn't read a statement that only home could run, so it may be a write.
    stream.is_write |= stream.tag.split().is_some_and(|(verb, _)| !matches!(verb, "SELECT" | "FETCH"));
    Ok(stream)
}

async fn run_spread(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Stream> {
    if let Some(refusal) = &job.route.unsplittable {
        return Err(Error::clone(refusal));
    }
    // Only its own text has the check of its types, so the client's is run in its place.
    if job.call.statement.infers_types && !job.runs_as_written() {
        run.has_answered = false;
        return Err(Error::new(code::UNKNOWN_STATEMENT, "this statement can't stay prepared"));
    }
    let prepared = if job.runs_as_written() { None } else { Some(plan_spread(run, job).await?) };
    let mut values = Values { ..job.values };
    if let Some(prepared) = &prepared {
        run.describe(job.call, &prepared.description)?;
        values.types = &prepared.description.parameters;
    }
    let job = &Job { values, ..*job };
    let plan = prepared.as_deref().map(|prepared| (prepared, &prepared.plan));
    run.runs_as(match plan {
        Some((_, Plan::Steps(pipeline, _))) if !pipeline.is_split_insert() => Strategy::Finish,
        _ => Strategy::Merge,
    });
    let is_described = Cell::new(plan.is_some());
    let start = async |run: &mut StatementRun<'_>| {
        if let Some(choosing) = plan_after_miss(run, job, plan.map(|(_, plan)| plan)).await?
            && let Plan::Steps(pipeline, columns) = &choosing.plan
        {
            if !is_described.replace(true) {
                run.describe(job.call, &choosing.description)?;
            }
            let job = &Job { values: Values { types: &choosing.description.parameters, ..job.values }, ..*job };
            return Box::pin(run_steps(run, job, &choosing, pipeline, columns, None)).await;
        }
        match plan {
            None => start_as_written(run, job, machines).await,
            Some((prepared, Plan::Merge(merge))) => start_merge(run, job, prepared, merge).await,
            Some((prepared, Plan::Steps(pipeline, columns))) => {
                run_steps(run, job, prepared, pipeline, columns, None).await
            }
        }
    };
    let may_start_over = |access, tables: &Tables| !tables.locks.is_empty() || access == Access::Writes && tables.reads;
    let may_start_over = match plan {
        Some((_, Plan::Steps(pipeline, _))) => {
            pipeline.steps.iter().any(|step| may_start_over(step.access, &step.tables))
        }
        _ => may_start_over(job.route.access, &job.route.tables),
    };
    let mut stream = match may_start_over {
        true => Box::pin(with_attempts(run, Locks::Rows, !run.txn.may_have_written(), start)).await?,
        false => start(run).await?,
    };
    // A write runs to its end at the first Execute, however few rows that asks for.
    if stream.is_write && job.call.fetch != Fetch::All {
        hold_rows(run, &mut stream).await?;
    }
    Ok(stream)
}

/// A machine can say only that some row has left a table, which may happen all the time. So a statement that
/// has heard so twice goes on by a plan that knows its own rows, if there is one.
async fn plan_after_miss(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    usual: Option<&Plan>,
) -> Result<Option<Rc<Prepared>>> {
    let chooses = |plan: &Plan| matches!(plan, Plan::Steps(pipeline, _) if pipeline.steps.iter().any(|step| step.chosen.is_some()));
    if run.attempt.as_ref().is_none_or(|attempt| attempt.misses < 2) || usual.is_some_and(chooses) {
        return Ok(None);
    }
    match Box::pin(plan_trusting(run, job, Trust::NotEvenWrites, None)).await {
        // One that a machine has had a part in has failed the transaction.
        Err(error) if error.code() == code::NOT_SUPPORTED && error.get(field::DETAIL).is_none() => Ok(None),
        prepared => prepared.map(|own| Some(own).filter(|own| chooses(&own.plan))),
    }
}

/// Starts the client's own statement.
async fn start_as_written(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Stream> {
    let (call, is_write, snapshot) = (job.call, job.route.access == Access::Writes, &job.context.snapshot);
    let portal = if is_write { Vec::new() } else { portal_for(run.env, run.txn, call) };
    // Otherwise DDL could have one machine fail a prepared statement when another's rows have gone out.
    let fails_first = !is_write && binds_together(run, machines, &job.route.tables, job.context);
    run.has_answered &= !fails_first || call.describe.is_none();
    let unnamed = (run.is_auto_prepared && run.has_answered).then(|| call.statement.inner(0..call.statement.sql.len()));
    let call = Call { statement: unnamed.as_ref().unwrap_or(call.statement), ..call };
    let only_bound = Call { describe: None, fetch: Fetch::Nothing, ..call };
    let bind = |machine, conn: &mut Conn| add_call(conn, only_bound, machine, &portal, job.context);
    let launch = Launch {
        describes: call.describe.is_some(),
        is_as_written: true,
        ..Launch::whole(job, machines, &portal, &bind)
    };
    let key_check = start_on_machines(run, job, &launch).await?;
    run.has_answered = true;
    let mut stream = Stream::new(machines, portal, snapshot, Budget::new(run.worker));
    (stream.as_written, stream.is_write) = (Some(job.values.arguments.clone()), is_write);
    stream.key_check = key_check;
    stream.describes = call.describe.is_some();
    if let Some(known) = call.statement.described() {
        stream.translated = oids::Columns::of(known.column_types(), job.values.arguments.results(), snapshot);
    }
    Ok(stream)
}

async fn start_merge(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    prepared: &Prepared,
    merge: &TypedMerge,
) -> Result<Stream> {
    let (plan, snapshot, formats) = (&merge.plan, &job.context.snapshot, job.values.arguments.results());
    let machines = plan.keys.machines(&job.values, &snapshot.map).or(run.home());
    let portal = if merge.groups.is_some() { Vec::new() } else { portal_for(run.env, run.txn, job.call) };
    let binary: Vec<bool> =
        plan.shown_as.iter().map(|shown| shown.is_none_or(|column| formats.is_binary(column))).collect();
    let mut rendered = Rendered::new("", job, &[]);
    rendered.add(&plan.sql)?;
    rendered.column_types = Some(&prepared.column_types);
    // The machines keep the step of a statement that is prepared, unless its text depends on the map.
    let digest = job.call.statement.digest.filter(|_| !job.owned_only);
    rendered.key = digest.map(|digest| StatementKey { digest: !digest, context: job.context.id });
    let bound = Portal { name: &portal, binary: &binary, cursor: None };
    let bind = |machine, conn: &mut Conn| rendered.bind(machine, conn, bound);
    let key_check = start_on_machines(run, job, &Launch::whole(job, machines, &portal, &bind)).await?;

    let mut stream = Stream::new(machines, portal, snapshot, Budget::new(run.worker));
    stream.key_check = key_check;
    let shown = prepared.description.column_types().count();
    stream.shown = Some(shown).filter(|&shown| merge.groups.is_some() || shown < binary.len());
    stream.remaining = count(plan.limit.as_ref(), &job.values).flatten();
    stream.skip = count(plan.offset.as_ref(), &job.values).flatten().unwrap_or(0);
    let Some((keys, outputs)) = &merge.groups else {
        stream.translated = oids::Columns::of(prepared.description.column_types(), formats, snapshot);
        if !merge.order.is_empty() {
            stream.source = Source::sorted(machines, merge.order.clone(), plan.distinct);
        }
        return Ok(stream);
    };
    let is_binary = (0..).map(|index| index >= shown || formats.is_binary(index));
    let mut groups = Groups::new(keys.clone(), outputs.iter().cloned().zip(is_binary).collect());
    while let Some((_, row)) = pull_row(run, &mut stream, machines).await? {
        let before = groups.size();
        groups.add(&row)?;
        stream.budget.spend(groups.size().saturating_sub(before), 0)?;
    }
    stream.source = Source::Held(groups.finish(&merge.order)?.into());
    Ok(stream)
}
