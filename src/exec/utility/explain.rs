//! `EXPLAIN (ROUTE)`, and plain EXPLAIN of a statement for several machines.

use bytes::Bytes;

use crate::error::{Error, Result};
use crate::exec::describe::postgres_error_or;
use crate::exec::direct::send_as_written;
use crate::exec::interpreter::{explain_interpreting, needs_interpreter};
use crate::exec::query::explaining::{Explaining, machine_names, row_of};
use crate::exec::query::launch::enlist_many;
use crate::exec::query::prepare::plan_spread;
use crate::exec::query::render::Rendered;
use crate::exec::query::spread::run_indirect;
use crate::exec::query::steps::run_steps;
use crate::exec::statement::prepared::Plan;
use crate::exec::{
    Call, Description, Fetch, Job, Outcome, StatementRun, deliver_rows, description_in, run_direct, with_job,
};
use crate::placement::MachineSet;
use crate::plan::{Access, Place, machines_of_step};
use crate::sql::command::{self, Explain};
use crate::sql::constant::Values;
use crate::sql::names::Effect;
use crate::wire::oid;
use crate::wire::response::{Field, Tag};

pub fn route_fields() -> Vec<Field> {
    vec![
        Field::new("strategy", oid::TEXT, -1),
        Field::new("machines", oid::INT4, 4),
        Field::new("detail", oid::TEXT, -1),
    ]
}

/// One row of `EXPLAIN (ROUTE)`.
struct Line(String, MachineSet, String);

impl Line {
    fn encode(self, call: Call<'_>) -> Bytes {
        let (Self(strategy, machines, detail), binary) =
            (self, call.arguments.is_some_and(|own| own.results().is_binary(1)));
        let (count, detail) =
            (machines.len().max(1) as i32, detail.replace(crate::plan::OWNED_SHARDS, "<its own shards>"));
        let count = if binary { count.to_be_bytes().to_vec() } else { count.to_string().into_bytes() };
        row_of([strategy.as_bytes(), &count, detail.as_bytes()])
    }
}

pub async fn execute_explain(run: &mut StatementRun<'_>, call: Call<'_>, explain: &Explain) -> Result<Outcome> {
    let inner = call.statement.inner(explain.statement.clone());
    if !command::is_query(&inner.sql) {
        let error = Error::refusal(
            "only SELECT, INSERT, UPDATE, DELETE and MERGE can be explained",
            "Explain the query inside it.",
        );
        return Err(if explain.route { error } else { postgres_error_or(run, error, call.statement).await });
    }
    let arguments = call.arguments.map(|arguments| arguments.with_results(false));
    let inner_call =
        Call { statement: &inner, arguments: arguments.as_ref(), describe: None, fetch: Fetch::All, ..call };
    let outcome = with_job(run, inner_call, async |run, job, machines| {
        let confined = job.confining(call.statement, explain.statement.clone());
        let call = Call { statement: confined.as_ref().unwrap_or(call.statement), ..call };
        let (description, rows) = if explain.route {
            explain_route(run, call, job, machines).await?
        } else if machines.len() > 1 {
            explain_each(run, call, explain, job, machines).await?
        } else if explain.analyze {
            return run_indirect(run, &Job { call, ..*job }, machines).await;
        } else {
            let machine = run.enlist_one(machines, Access::Reads, job.context).await?;
            return run_direct(run, call, machine, job.context).await;
        };
        run.client.describe(call, &description)?;
        deliver_rows(run, rows, Tag::new("EXPLAIN"), call.fetch).await
    })
    .await;
    match outcome {
        Err(refusal) if explain.route && needs_interpreter(&refusal) => {
            let (detail, context) = (explain_interpreting(run, &inner, &refusal).await?, run.context().await?);
            let parameters = description_in(run, &inner, &context).await?.parameters.clone();
            run.client.describe(call, &Description { parameters, fields: Some(route_fields()) })?;
            let line = Line("code".into(), context.snapshot.map.machines(), detail);
            deliver_rows(run, vec![line.encode(call)], Tag::new("EXPLAIN"), call.fetch).await
        }
        outcome => outcome,
    }
}

async fn explain_route(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    job: &Job<'_>,
    machines: MachineSet,
) -> Result<(Description, Vec<Bytes>)> {
    let parameters = description_in(run, job.call.statement, job.context).await?.parameters.clone();
    let job = &Job { values: Values { types: &parameters, ..job.values }, ..*job };
    let mut lines = route_lines(run, job, machines).await?;
    for (effect, detail) in [
        (Effect::Supplies, "each new value of a unique index is looked for on all machines"),
        (Effect::Refers, "a foreign key's other rows are looked for on all machines, or on those of their key"),
    ] {
        lines.extend(
            job.route
                .effects
                .has(effect)
                .then(|| Line("check".into(), job.context.snapshot.map.machines(), detail.into())),
        );
    }
    let rows = lines.into_iter().map(|line| line.encode(call)).collect();
    Ok((Description { parameters, fields: Some(route_fields()) }, rows))
}

async fn route_lines(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Vec<Line>> {
    let (context, route) = (job.context, job.route);
    let names = |machines| machine_names(machines, context);
    if machines.len() <= 1 {
        let shard =
            route.keys.named(&job.values).map(|(_, shard)| format!("shard {} ", shard.number())).unwrap_or_default();
        let was_looked_up = route.machines(&job.values, &context.snapshot.map).len() > 1;
        let found = if was_looked_up { ", as one machine's part of a global index says" } else { "" };
        let shipped = if route.ships { ", and its changes to reference tables on all machines" } else { "" };
        return Ok(vec![Line("direct".into(), machines, format!("{shard}on {}{found}{shipped}", names(machines)))]);
    }
    if job.runs_as_written() {
        return Ok(vec![Line("merge".into(), machines, format!("as written on {}", names(machines)))]);
    }
    let prepared = plan_spread(run, job).await?;
    let pipeline = match &prepared.plan {
        Plan::Merge(merge) => {
            let detail = format!("on {}; the proxy {}", names(machines), merge.plan.work());
            let step = Line("step 1".into(), machines, merge.plan.sql.to_string());
            return Ok(vec![Line("merge".into(), machines, detail), step]);
        }
        Plan::Steps(pipeline, _) => pipeline,
    };
    let (mut lines, mut all) = (Vec::new(), MachineSet::EMPTY);
    let on_demand = (0..pipeline.steps.len()).filter(|index| !pipeline.order.contains(index));
    for index in pipeline.order.iter().copied().chain(on_demand) {
        let when = if pipeline.order.contains(&index) { "" } else { "only if a row was missed, " };
        let own = &pipeline.steps[index];
        let on = machines_of_step(own, &job.values, &context.snapshot.map);
        let on = if matches!(own.place, Place::Owners(_)) && on.is_empty() { run.only_home() } else { on };
        all = all.union(on);
        let detail = format!("{when}on {}{}: {}", names(on), own.routing_note(), own.sql);
        lines.push(Line(format!("step {}", index + 1), on, detail));
    }
    let strategy = if pipeline.is_split_insert() { "merge" } else { "finish" };
    lines.insert(0, Line(strategy.into(), all, format!("{} on {}", pipeline.summary(), names(all))));
    Ok(lines)
}

async fn explain_each(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    explain: &Explain,
    job: &Job<'_>,
    machines: MachineSet,
) -> Result<(Description, Vec<Bytes>)> {
    let (context, route) = (job.context, job.route);
    let outer = description_in(run, call.statement, context).await?;
    let prefix = String::from_utf8_lossy(&call.statement.sql[..explain.statement.start]).into_owned();
    let mut explaining =
        Explaining { prefix, analyze: explain.analyze, headings: explain.plain_text, rows: Vec::new() };
    let job = &Job { values: Values { types: &outer.parameters, ..job.values }, ..*job };
    run.open_transaction();
    let prepared = if job.runs_as_written() { None } else { Some(plan_spread(run, job).await?) };
    match prepared.as_ref().map(|prepared| (prepared, &prepared.plan)) {
        Some((prepared, Plan::Steps(pipeline, columns))) => {
            // Each step but the last runs twice: once for its plan, once for its rows.
            let repeats_effects = pipeline.steps.iter().rev().skip(1).any(|step| step.access == Access::Writes);
            if explain.analyze && (repeats_effects || route.has_effects()) {
                return Err(Error::refusal(
                    "EXPLAIN ANALYZE can't follow a write in several steps",
                    "Use EXPLAIN or EXPLAIN (ROUTE).",
                ));
            }
            run_steps(run, job, prepared, pipeline, columns, Some(&mut explaining)).await?;
        }
        _ if explain.analyze
            && (route.effects.has(Effect::Supplies | Effect::Refers) || route.effects.conduct.needs_watching()) =>
        {
            return Err(Error::refusal(
                "across machines, EXPLAIN ANALYZE can't check this statement's constraints or its code",
                "Use EXPLAIN or EXPLAIN (ROUTE).",
            ));
        }
        other => {
            enlist_many(run, machines, route.access, job).await?;
            if let Some((_, Plan::Merge(merge))) = other {
                let mut rendered = Rendered::new(&explaining.prefix, job, &[]);
                rendered.add(&merge.plan.sql)?;
                run.txn.conns(machines).for_each(|(machine, conn)| rendered.send(machine, conn));
            } else {
                let call = Call { arguments: job.call.arguments, describe: None, ..call };
                machines
                    .iter()
                    .try_for_each(|machine| send_as_written(run.txn, call, machine, b"", Fetch::All, context))?;
            }
            explaining.add(0, machines, run.replies(machines).await?, context);
        }
    }
    Ok((Description { parameters: outer.parameters.clone(), fields: outer.fields.clone() }, explaining.rows))
}
