//! Completes a plan with what only Postgres knows: the type and collation of each column that moves.

use std::rc::Rc;

use super::render::Rendered;
use crate::error::{Error, Result, code, field};
use crate::exec::aside::aside;
use crate::exec::statement::prepared::{Plan, Prepared};
use crate::exec::{Context, Description, Job, StatementRun, describe_on, description_in};
use crate::merge::type_merge;
use crate::placement::schema::Holds;
use crate::placement::{MachineId, MachineSet};
use crate::plan::{self, Column, Cut, Pipeline, Spread, StepSql, Terms, Trust};
use crate::sql::constant::Values;
use crate::sql::print::Sql;
use crate::sql::text::Text;

/// The client's statement was valid, so a fault that Postgres finds in a rewritten part is ours.
fn as_refusal(error: Error) -> Error {
    if !error.code().starts_with("42") || error.code() == code::NO_PRIVILEGE {
        return error.without(field::POSITION);
    }
    Error::refusal(
        "Keyway can't split this statement between machines",
        "Simplify it, or restrict each sharded table to one key.",
    )
    .detail(format!("A part of it failed with: {}", error.message()))
}

pub async fn plan_spread(run: &mut StatementRun<'_>, job: &Job<'_>) -> Result<Rc<Prepared>> {
    if let Some(why) = &job.route.effects.confined_by {
        let refusal = Error::refusal(
            format!("{why}, whose rows only the home machine has"),
            "Make that table a reference table, or shard it by the same key.",
        );
        let can_fire = job.route.effects.conduct.confined_by_statement;
        return Err(if can_fire { refusal.with(field::CONSTRAINT, plan::NEEDS_FIRING) } else { refusal });
    }
    plan_cut(run, job, None).await
}

pub async fn plan_cut(run: &mut StatementRun<'_>, job: &Job<'_>, cut: Option<Cut>) -> Result<Rc<Prepared>> {
    let prepared = plan_trusting(run, job, Trust::Constants, cut).await?;
    let described = Values { types: &prepared.description.parameters, ..job.values };
    if prepared.holds_for(&described) { Ok(prepared) } else { plan_trusting(run, job, Trust::Nothing, cut).await }
}

pub async fn plan_trusting(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    trust: Trust,
    cut: Option<Cut>,
) -> Result<Rc<Prepared>> {
    let (statement, context) = (job.call.statement.inner(0..job.call.statement.sql.len()), job.context);
    let terms = Terms { trust, machines: context.snapshot.map.machines().len(), owned_only: job.owned_only, cut };
    let key = (statement.text_key(context), terms);
    if let Some(prepared) = run.worker.prepared.get(&key) {
        return Ok(prepared);
    }
    let (sql, own, needs_home) = (statement.sql.clone(), Context::clone(context), job.route.needs_home);
    let max_depth = run.worker.config().limits.max_nesting_depth;
    let planned = aside(sql.len(), move || {
        let text = Text::from_bytes(&sql, own.standard_strings)?;
        Ok((plan::spread(&text, own.names(), needs_home, terms, max_depth)?, text.len()))
    });
    let (Spread { merge, pipeline, gives_rows, column_types }, tokens) = run.client.wait(planned).await?;
    // Describing a long list of rows would cost home as much as inserting them costs the others.
    let only_lists_rows = pipeline.as_ref().is_ok_and(Pipeline::is_split_insert);
    let description = match only_lists_rows && !gives_rows && job.values.arguments.count() == 0 {
        true => Rc::default(),
        false => description_in(run, &statement, context).await?,
    };
    let job = &Job { values: Values { types: &description.parameters, ..job.values }, ..*job };
    let mut typed = None;
    if let Some(merge) = merge {
        let columns = probe_columns(run, &merge.sql, job, &[]).await?;
        typed = columns.and_then(|columns| type_merge(merge, &columns, &context.snapshot.schema));
    }
    let plan = match typed {
        Some(merge) => Plan::Merge(Box::new(merge)),
        None => type_steps(run, pipeline?, job, &description).await?,
    };
    let size = 4 * statement.sql.len()
        + 32 * tokens
        + column_types.known.len()
        + if let Plan::Steps(_, columns) = &plan { 2048 * columns.len() } else { 0 };
    Ok(run.worker.prepared.insert((key.0.owned(), terms), Prepared { description, plan, column_types }, size))
}

async fn type_steps(
    run: &mut StatementRun<'_>,
    pipeline: Pipeline,
    job: &Job<'_>,
    description: &Description,
) -> Result<Plan> {
    let mut columns: Vec<Vec<Column>> = Vec::new();
    for (index, step) in pipeline.steps.iter().enumerate() {
        let is_last = index + 1 == pipeline.steps.len();
        // No probe covers a write's conditions.
        if let (plan::Access::Writes, StepSql::Whole(sql), 1..) = (step.access, &step.sql, index) {
            describe_part(run, sql, job, &columns).await?;
        }
        let found = match &step.probe {
            Some(probe) if is_last && step.access != plan::Access::Writes => {
                let (_, own) = describe_part(run, probe, job, &columns).await?;
                // An empty select list is given a column, which the client is not shown.
                if description.column_types().next().is_some() && !own.column_types().eq(description.column_types()) {
                    return Err(as_refusal(Error::new("42804", "its columns have other types than the statement's")));
                }
                Some(Vec::new())
            }
            Some(probe) if !is_last => probe_columns(run, probe, job, &columns).await?,
            _ => Some(Vec::new()),
        };
        columns.push(found.ok_or_else(|| {
            Error::refusal(
                "a value of an anonymous record type can't move between machines",
                "Select its fields, or use to_jsonb.",
            )
        })?);
    }
    Ok(Plan::Steps(pipeline, columns))
}

async fn describe_part(
    run: &mut StatementRun<'_>,
    sql: &Sql,
    job: &Job<'_>,
    earlier: &[Vec<Column>],
) -> Result<(MachineId, Description)> {
    let mut rendered = Rendered::new("", job, earlier);
    rendered.add(sql)?;
    let machine = join_for_checks(run, job).await?;
    let own = describe_on(run, machine, rendered.sql_for(machine).as_bytes(), rendered.types(), job.context).await;
    Ok((machine, own.map_err(as_refusal)?))
}

/// Joins a machine that knows all that the statement names.
pub async fn join_for_checks(run: &mut StatementRun<'_>, job: &Job<'_>) -> Result<MachineId> {
    if job.route.needs_home { run.join_one(run.home(), job.context).await } else { run.join_any(job.context).await }
}

/// The columns of a query; `None` if one can't travel.
async fn probe_columns(
    run: &mut StatementRun<'_>,
    sql: &Sql,
    job: &Job<'_>,
    earlier: &[Vec<Column>],
) -> Result<Option<Vec<Column>>> {
    let snapshot = &job.context.snapshot;
    let (machine, own) = describe_part(run, sql, job, earlier).await?;
    let columns: Option<Vec<Column>> = own.column_types().map(|oid| Column::new(oid, &snapshot.schema)).collect();
    let Some(mut columns) = columns else { return Ok(None) };
    let collatable =
        |&index: &usize| snapshot.schema.type_of(columns[index].type_oid).is_some_and(|known| known.collatable);
    let asked: Vec<usize> = (0..columns.len()).filter(collatable).collect();
    // A description has only a domain's base type.
    let minds_domains = snapshot.schema.user_types().any(|own| matches!(own.holds, Some(Holds::Base(_))))
        && plan::tells_domains(
            &Text::from_bytes(&job.call.statement.sql, job.context.standard_strings)?,
            &snapshot.schema,
        );
    let typed = 0..if minds_domains { columns.len() } else { 0 };
    if asked.is_empty() && typed.is_empty() {
        return Ok(Some(columns));
    }
    let collations = asked.iter().map(|index| format!("pg_catalog.pg_collation_for(c{index})"));
    let domains = typed.clone().map(|index| {
        format!(
            "(SELECT pg_catalog.format_type(t.oid, NULL) FROM pg_catalog.pg_type t \
             WHERE t.oid = pg_catalog.pg_typeof(c{index}) AND t.typtype = 'd')"
        )
    });
    let questions = collations.chain(domains).collect::<Vec<_>>().join(", ");
    let head = format!("SELECT {questions} FROM (SELECT) AS one LEFT JOIN (");
    let mut rendered = Rendered::new(&head, job, earlier);
    rendered.add(sql)?;
    let names: Vec<String> = (0..columns.len()).map(|index| format!("c{index}")).collect();
    rendered.sql += &format!(") AS part ({}) ON false", names.join(", "));
    rendered.send(machine, run.txn.conn(machine)?);
    let replies = run.replies(MachineSet::only(machine)).await.map_err(|error| error.without(field::POSITION))?;
    for index in typed {
        columns[index].domain = replies[0].text(0, asked.len() + index).map(str::to_owned);
    }
    for (position, index) in asked.into_iter().enumerate() {
        columns[index].collation = replies[0].text(0, position).map(str::to_owned);
    }
    Ok(Some(columns))
}
