//! `EXPLAIN (ROUTE)`, and plain EXPLAIN of a statement for several machines.

use bytes::{Bytes, BytesMut};

use crate::backend::Reply;
use crate::error::{Error, Result};
use crate::exec::Executor;
use crate::exec::context::Context;
use crate::exec::query::prepare::Plan;
use crate::exec::query::render::Rendered;
use crate::exec::query::steps::candidates;
use crate::exec::statement::{Call, Description, Fetch, Job, Outcome};
use crate::exec::stream::Source;
use crate::placement::{HOME, MachineSet};
use crate::plan::{Access, Place};
use crate::sql::command::{self, Explain};
use crate::sql::constant::Values;
use crate::wire::response::{Field, Tag};
use crate::wire::{oid, row};

pub fn route_fields() -> Vec<Field> {
    vec![
        Field::new("strategy", oid::TEXT, -1),
        Field::new("machines", oid::INT4, 4),
        Field::new("detail", oid::TEXT, -1),
    ]
}

/// Collects the machines' own plans.
pub struct Explaining {
    /// The statement up to the one that it explains.
    pub prefix: String,
    pub analyze: bool,
    headings: bool,
    rows: Vec<Bytes>,
}

fn row_of<'a>(fields: impl IntoIterator<Item = &'a [u8]>) -> Bytes {
    let mut body = BytesMut::new();
    row::put_row(&mut body, fields.into_iter().map(Some));
    body.freeze()
}

fn names(machines: MachineSet, context: &Context) -> String {
    let names: Vec<&str> =
        machines.iter().map(|machine| context.snapshot.machines[machine].dialer.name.as_str()).collect();
    if names.is_empty() { "any machine".to_owned() } else { names.join(", ") }
}

impl Explaining {
    pub fn add(&mut self, step: usize, machines: MachineSet, replies: Vec<Reply>, context: &Context) {
        for (machine, reply) in machines.iter().zip(replies) {
            if !self.headings {
                self.rows.extend(reply.rows);
                continue;
            }
            self.rows.push(row_of([
                format!("Step {} on {}", step + 1, names(MachineSet::only(machine), context)).as_bytes()
            ]));
            let lines = (0..reply.rows.len()).filter_map(|row| reply.text(row, 0));
            self.rows.extend(lines.map(|line| row_of([format!("  {line}").as_bytes()])));
        }
    }
}

/// One row of `EXPLAIN (ROUTE)`.
struct Line(String, usize, String);

impl Executor {
    pub async fn explain(&mut self, call: Call<'_>, explain: &Explain) -> Result<Outcome> {
        let inner = call.statement.inner(explain.statement.clone());
        if !command::is_query(&inner.sql) {
            let error = Error::refusal(
                "only SELECT, INSERT, UPDATE, DELETE and MERGE can be explained",
                "Explain the query inside it.",
            );
            return Err(if explain.route { error } else { self.postgres_error_or(error, call.statement).await });
        }
        let arguments = call.arguments.map(|arguments| arguments.with_results(false));
        let inner_call =
            Call { statement: &inner, arguments: arguments.as_ref(), describe: None, fetch: Fetch::All, ..call };
        self.with_job(inner_call, async |executor, job, machines| {
            let (description, rows) = if explain.route {
                executor.explain_route(call, job, machines).await?
            } else if machines.len() <= 1 {
                return if explain.analyze {
                    executor.indirect(&Job { call, ..*job }, machines).await
                } else {
                    executor.explain_on_one(call, job, machines).await
                };
            } else {
                executor.explain_each(call, explain, job, machines).await?
            };
            executor.owe_description(call, &description)?;
            let mut stream = executor.stream(MachineSet::EMPTY, Vec::new(), job);
            (stream.source, stream.is_write, stream.tag) = (Source::Held(rows.into()), true, Tag::new("EXPLAIN"));
            executor.deliver(stream, call.fetch).await
        })
        .await
    }

    async fn explain_on_one(&mut self, call: Call<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
        let machine = self.enlist_one(machines, Access::Reads, job.context).await?;
        self.direct(call, machine, job.context).await
    }

    async fn explain_route(
        &mut self,
        call: Call<'_>,
        job: &Job<'_>,
        machines: MachineSet,
    ) -> Result<(Description, Vec<Bytes>)> {
        let parameters = self.description(job.call.statement, job.context).await?.parameters.clone();
        let job = &Job { values: Values { types: &parameters, ..job.values }, ..*job };
        let lines = self.route_lines(job, machines).await?;
        let binary = call.arguments.is_some_and(|arguments| arguments.results().is_binary(1));
        let encode = |Line(strategy, count, detail): Line| {
            let detail = detail.replace(crate::plan::OWNED_SHARDS, "<its own shards>");
            let count = if binary { (count as i32).to_be_bytes().to_vec() } else { count.to_string().into_bytes() };
            row_of([strategy.as_bytes(), &count, detail.as_bytes()])
        };
        let rows = lines.into_iter().map(encode).collect();
        Ok((Description { parameters, fields: Some(route_fields()) }, rows))
    }

    async fn route_lines(&mut self, job: &Job<'_>, machines: MachineSet) -> Result<Vec<Line>> {
        let (context, route) = (job.context, job.route);
        let whole = |strategy: &str, machines: MachineSet, detail: String| {
            Line(strategy.to_owned(), machines.len().max(1), detail)
        };
        if machines.len() <= 1 {
            let shard = route
                .keys
                .named(&job.values)
                .map(|(_, shard)| format!("shard {} ", shard.number()))
                .unwrap_or_default();
            let was_looked_up = route.machines(&job.values, &context.snapshot.map).len() > 1;
            let found = if was_looked_up { ", as one machine's part of a global index says" } else { "" };
            let shipped = if route.ships { ", and its changes to reference tables on all machines" } else { "" };
            return Ok(vec![whole(
                "direct",
                machines,
                format!("{shard}on {}{found}{shipped}", names(machines, context)),
            )]);
        }
        if job.runs_as_written() {
            return Ok(vec![whole("merge", machines, format!("as written on {}", names(machines, context)))]);
        }
        let prepared = self.prepare(job).await?;
        let step =
            |index: usize, on: MachineSet, detail: String| Line(format!("step {}", index + 1), on.len().max(1), detail);
        let pipeline = match &prepared.plan {
            Plan::Merge(merge) => {
                let detail = format!("on {}; the proxy {}", names(machines, context), merge.plan.work());
                return Ok(vec![whole("merge", machines, detail), step(0, machines, merge.plan.sql.to_string())]);
            }
            Plan::Steps(pipeline, _) => pipeline,
        };
        let (mut lines, mut all) = (Vec::new(), MachineSet::EMPTY);
        let on_demand = (0..pipeline.steps.len()).filter(|index| !pipeline.order.contains(index));
        for index in pipeline.order.iter().copied().chain(on_demand) {
            let when = if pipeline.order.contains(&index) { "" } else { "only if a row was missed, " };
            let own = &pipeline.steps[index];
            let on = candidates(own, &job.values, &context.snapshot.map);
            let on = if matches!(own.place, Place::Owners(_)) && on.is_empty() { MachineSet::only(HOME) } else { on };
            all = all.union(on);
            lines.push(step(index, on, format!("{when}on {}{}: {}", names(on, context), own.routing_note(), own.sql)));
        }
        let strategy = if pipeline.is_split_insert() { "merge" } else { "finish" };
        lines.insert(0, whole(strategy, all, format!("{} on {}", pipeline.summary(), names(all, context))));
        Ok(lines)
    }

    async fn explain_each(
        &mut self,
        call: Call<'_>,
        explain: &Explain,
        job: &Job<'_>,
        machines: MachineSet,
    ) -> Result<(Description, Vec<Bytes>)> {
        let (context, route) = (job.context, job.route);
        let outer = self.description(call.statement, context).await?;
        let prefix = String::from_utf8_lossy(&call.statement.sql[..explain.statement.start]).into_owned();
        let mut explaining =
            Explaining { prefix, analyze: explain.analyze, headings: explain.plain_text, rows: Vec::new() };
        let job = &Job { values: Values { types: &outer.parameters, ..job.values }, ..*job };
        self.open_transaction();
        let prepared = if job.runs_as_written() { None } else { Some(self.prepare(job).await?) };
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
                self.steps(job, prepared, pipeline, columns, Some(&mut explaining)).await?;
            }
            _ if explain.analyze && (route.effects.supplies || route.effects.conduct.needs_watching()) => {
                return Err(Error::refusal(
                    "across machines, EXPLAIN ANALYZE can't check this statement's unique values or its code",
                    "Use EXPLAIN or EXPLAIN (ROUTE).",
                ));
            }
            other => {
                self.enlist_many(machines, route.access, job).await?;
                if let Some((_, Plan::Merge(merge))) = other {
                    let mut rendered = Rendered::new(&explaining.prefix, job.values.types, &[]);
                    rendered.add(&merge.plan.sql)?;
                    self.txn
                        .conns(machines)
                        .for_each(|conn| rendered.send(conn, &context.snapshot, call.arguments, |_, _| None));
                } else {
                    let call = Call { arguments: job.call.arguments, describe: None, ..call };
                    machines
                        .iter()
                        .try_for_each(|machine| self.send_as_written(call, machine, b"", Fetch::All, context))?;
                }
                explaining.add(0, machines, self.replies(machines).await?, context);
            }
        }
        Ok((Description { parameters: outer.parameters.clone(), fields: outer.fields.clone() }, explaining.rows))
    }
}
