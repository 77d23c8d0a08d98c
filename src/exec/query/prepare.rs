//! Completes a plan with what only Postgres knows: the type and collation of each column that moves.

use std::rc::Rc;

use super::render::{Column, Rendered};
use crate::error::{Error, Result, code, field};
use crate::exec::context::Context;
use crate::exec::describe::{describe_on, description_in};
use crate::exec::run::StatementRun;
use crate::exec::statement::prepared::{Plan, Prepared, TypedMerge};
use crate::exec::statement::{Description, Job};
use crate::merge::{Combine, Comparable, SortKey};
use crate::placement::schema::{Function, Holds, TypeForm};
use crate::placement::{HOME, MachineId, MachineSet};
use crate::plan::{self, Merge, Order, Part, Pipeline, StepSql, Trust};
use crate::sql::constant::Values;
use crate::sql::print::Sql;
use crate::sql::text::Text;
use crate::wire::oid;

/// Whether it calls a function that may treat a domain's value unlike its base type's. Casting to the domain for the others
/// would only cost, and would fail on a value that breaks a NOT VALID check.
fn tells_domains(text: &Text<'_>, context: &Context) -> bool {
    let schema = &context.snapshot.schema;
    let is_polymorphic = |oid: &u32| schema.type_of(*oid).is_none_or(|own| own.form == TypeForm::Pseudo);
    let mut called = (0..text.len()).filter(|&at| text.is(at + 1, "(")).filter_map(|at| text.name(at));
    called.any(|name| {
        let all: Vec<&Function> = schema.functions_named(&name).collect();
        let may_tell = |own: &&Function| all.len() > 1 || own.takes.iter().flatten().any(is_polymorphic);
        matches!(&*name, "pg_typeof" | "array_agg") || all.iter().filter(|own| own.schema != "pg_catalog").any(may_tell)
    })
}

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
        return Err(Error::refusal(
            format!("{why}, whose rows only the home machine has"),
            "Make that table a reference table, or shard it by the same key.",
        ));
    }
    let prepared = plan_trusting(run, job, Trust::Constants).await?;
    let described = Values { types: &prepared.description.parameters, ..job.values };
    if prepared.holds_for(&described) { Ok(prepared) } else { plan_trusting(run, job, Trust::Nothing).await }
}

pub async fn plan_trusting(run: &mut StatementRun<'_>, job: &Job<'_>, trust: Trust) -> Result<Rc<Prepared>> {
    let (statement, context) = (job.call.statement.inner(0..job.call.statement.sql.len()), job.context);
    let key = (statement.text_key(context), trust, job.owned_only);
    if let Some(prepared) = run.worker.prepared.get(&key) {
        return Ok(prepared);
    }
    let text = Text::from_bytes(&statement.sql, context.standard_strings)?;
    let mut tree = plan::resolve(&text, context.names(), run.worker.config().limits.max_nesting_depth)?;
    plan::unite_repeats(&mut tree)?;
    let needs_home = plan::keep_settings_at_home(&mut tree.query) || job.route.needs_home;
    let tree = if job.owned_only { plan::restrict_to_owned(tree) } else { tree };
    let merge = plan::merge(&tree).filter(|_| trust == Trust::Constants && !needs_home);
    let gives_rows = tree.query.width() > 0;
    let pipeline = plan::pipeline(tree, context.snapshot.map.machines().len(), trust);
    // Describing a long list of rows would cost home as much as inserting them costs the others.
    let only_lists_rows = pipeline.as_ref().is_ok_and(Pipeline::is_split_insert);
    let description = match only_lists_rows && !gives_rows && job.values.arguments.count() == 0 {
        true => Rc::default(),
        false => description_in(run, &statement, context).await?,
    };
    let mut typed = None;
    if let Some(merge) = merge {
        let columns = probe_columns(run, &merge.sql, job, &description, &[]).await?;
        typed = columns.and_then(|columns| type_merge(merge, &columns, job));
    }
    let plan = match typed {
        Some(merge) => Plan::Merge(Box::new(merge)),
        None => type_steps(run, pipeline?, job, &description).await?,
    };
    let size = 4 * statement.sql.len()
        + 32 * text.len()
        + if let Plan::Steps(_, columns) = &plan { 2048 * columns.len() } else { 0 };
    Ok(run.worker.prepared.insert((key.0.owned(), trust, key.2), Prepared { description, plan }, size))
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
            describe_part(run, sql, job, description, &columns).await?;
        }
        let found = match &step.probe {
            Some(probe) if is_last && step.access != plan::Access::Writes => {
                let (_, own) = describe_part(run, probe, job, description, &columns).await?;
                // An empty select list is given a column, which the client is not shown.
                if description.column_types().next().is_some() && !own.column_types().eq(description.column_types()) {
                    return Err(as_refusal(Error::new("42804", "its columns have other types than the statement's")));
                }
                Some(Vec::new())
            }
            Some(probe) if !is_last => probe_columns(run, probe, job, description, &columns).await?,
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
    description: &Description,
    earlier: &[Vec<Column>],
) -> Result<(MachineId, Description)> {
    let mut rendered = Rendered::new("", &description.parameters, earlier);
    rendered.add(sql)?;
    let machine =
        if job.route.needs_home { run.join_one(HOME, job.context).await? } else { run.join_any(job.context).await? };
    let own = describe_on(
        run,
        machine,
        rendered.sql_for(machine, &job.context.snapshot).as_bytes(),
        rendered.types(),
        job.context,
    )
    .await
    .map_err(as_refusal)?;
    Ok((machine, own))
}

/// The columns of a query; `None` if one can't travel.
async fn probe_columns(
    run: &mut StatementRun<'_>,
    sql: &Sql,
    job: &Job<'_>,
    description: &Description,
    earlier: &[Vec<Column>],
) -> Result<Option<Vec<Column>>> {
    let snapshot = &job.context.snapshot;
    let (machine, own) = describe_part(run, sql, job, description, earlier).await?;
    let Some(mut columns) = own.column_types().map(|oid| Column::new(oid, snapshot)).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    let collatable =
        |&index: &usize| snapshot.schema.type_of(columns[index].type_oid).is_some_and(|known| known.collatable);
    let asked: Vec<usize> = (0..columns.len()).filter(collatable).collect();
    // A description has only a domain's base type.
    let minds_domains = snapshot.schema.user_types().any(|own| matches!(own.holds, Some(Holds::Base(_))))
        && tells_domains(&Text::from_bytes(&job.call.statement.sql, job.context.standard_strings)?, job.context);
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
    let mut rendered = Rendered::new(&head, &description.parameters, earlier);
    rendered.add(sql)?;
    let names: Vec<String> = (0..columns.len()).map(|index| format!("c{index}")).collect();
    rendered.sql += &format!(") AS part ({}) ON false", names.join(", "));
    rendered.send((machine, run.txn.conn(machine)?), snapshot, job.call.arguments, |_, _| None);
    let replies = run.replies(MachineSet::only(machine)).await.map_err(|error| error.without(field::POSITION))?;
    for index in typed {
        columns[index].domain = replies[0].text(0, asked.len() + index).map(str::to_owned);
    }
    for (position, index) in asked.into_iter().enumerate() {
        columns[index].collation = replies[0].text(0, position).map(str::to_owned);
    }
    Ok(Some(columns))
}

/// Gives `None` unless the proxy compares and adds every such column exactly as Postgres does.
fn type_merge(plan: Merge, columns: &[Column], job: &Job<'_>) -> Option<TypedMerge> {
    let comparable = |column: usize, in_order: bool| {
        let kind = Comparable::of(columns[column].type_oid)?;
        let collation = columns[column].collation.as_ref().and_then(|name| job.context.snapshot.schema.collation(name));
        let agrees = collation.is_some_and(|collation| collation.bytewise || (collation.deterministic && !in_order));
        (agrees || !kind.is_collatable()).then_some(kind)
    };
    let key = |order: &Order, kind| SortKey {
        column: order.column,
        kind,
        descending: order.descending,
        nulls_first: order.nulls_first,
    };
    let Some(grouping) = &plan.grouping else {
        let order =
            plan.order.iter().map(|order| Some(key(order, comparable(order.column, true)?))).collect::<Option<_>>()?;
        return Some(TypedMerge { plan, order, groups: None });
    };
    let exact = |column: usize| Some(columns[column].type_oid).filter(|oid| matches!(*oid, oid::INT8 | oid::NUMERIC));
    let combine = |part: &Part| {
        Some(match *part {
            Part::Key(column) => Combine::First { column },
            Part::Count(column) => Combine::Count { column },
            Part::Sum(column) => Combine::Sum { column, type_oid: exact(column)? },
            Part::Avg { sum, count } => Combine::Avg { sum, sum_type_oid: exact(sum)?, count },
            Part::Extreme { shown, compared, greatest } => {
                Combine::Extreme { shown, compared, kind: comparable(compared, true)?, greatest }
            }
        })
    };
    let output_kind = |order: &Order| match grouping.outputs[order.column] {
        Part::Key(column) | Part::Count(column) | Part::Sum(column) | Part::Extreme { compared: column, .. } => {
            comparable(column, true)
        }
        Part::Avg { .. } => Comparable::of(oid::NUMERIC),
    };
    let order = plan.order.iter().map(|order| Some(key(order, output_kind(order)?))).collect::<Option<_>>()?;
    let group_key = |&column: &usize| {
        Some(SortKey { column, kind: comparable(column, false)?, descending: false, nulls_first: false })
    };
    let keys = grouping.keys.iter().map(group_key).collect::<Option<_>>()?;
    let outputs = grouping.outputs.iter().map(combine).collect::<Option<_>>()?;
    Some(TypedMerge { plan, order, groups: Some((keys, outputs)) })
}
