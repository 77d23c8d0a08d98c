//! Giving `'now'`, `'today'` and their kin the transaction's one time, in literals and in parameters.

use super::stand_ins::share_time;
use crate::error::{Error, Result, code};
use crate::exec::{Call, Context, Statement, StatementRun, description_in, oids};
use crate::placement::schema::{Holds, Schema};
use crate::placement::{MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::constant::Values;
use crate::sql::relative::{self, absolute, may_be_relative};
use crate::sql::session::replace;
use crate::sql::text::Text;
use crate::wire::oid;
use crate::wire::request::{self, Arguments, Value};

/// Each takes a round trip, and Postgres parses the statement for each.
const MAX_TRIALS: usize = 100;

/// What to send in place of the client's own, where that differs.
#[derive(Default)]
pub struct Reworded {
    pub statement: Option<Statement>,
    pub arguments: Option<Arguments>,
}

impl Reworded {
    pub fn in_place_of<'a>(&'a self, call: Call<'a>) -> Call<'a> {
        let statement = self.statement.as_ref().unwrap_or(call.statement);
        Call { statement, arguments: self.arguments.as_ref().or(call.arguments), ..call }
    }
}

fn may_be_time(value: &Value<'_>) -> bool {
    !value.binary && value.bytes.is_some_and(may_be_relative)
}

pub fn may_have_relative_time(values: &Values<'_>) -> bool {
    values.literals.iter().any(|token| may_be_relative(&values.sql[token.range()]))
        || values.arguments.values().any(|value| may_be_time(&value))
}

/// Whether it is a date or time, or is made of them.
pub fn holds_times(type_oid: u32, schema: &Schema) -> bool {
    schema.type_of(type_oid).is_some_and(|own| match own.holds {
        Some(Holds::Base(inner) | Holds::Bounds(inner) | Holds::Ranges(inner)) => holds_times(inner, schema),
        _ => {
            own.oid < oid::FIRST_USER
                && ["time", "date", "_ts", ".ts"].iter().any(|word| own.name.contains(word))
                && ![oid::TSVECTOR, oid::TSQUERY].contains(&own.oid)
        }
    })
}

pub async fn with_absolute_times(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    machines: MachineSet,
    context: &Context,
) -> Result<Reworded> {
    let (text, mut reworded) = (Text::from_bytes(&call.statement.sql, context.standard_strings)?, Reworded::default());
    let types = call.statement.inner(0..0).declared;
    let sql = absolute_literals(run, &text, Some(&types), machines, context).await?;
    reworded.statement = sql.map(|sql| call.statement.reworded(sql));
    let Some(arguments) = call.arguments.filter(|own| own.values().any(|value| may_be_time(&value))) else {
        return Ok(reworded);
    };
    let description = description_in(run, &call.statement.inner(0..text.sql.len()), context).await?;
    let is_time = |(value, oid): &(Value<'_>, &u32)| may_be_time(value) && holds_times(**oid, &context.snapshot.schema);
    let typed = || arguments.values().zip(description.parameters.iter().chain(std::iter::repeat(&oid::UNSPECIFIED)));
    if typed().any(|own| is_time(&own)) {
        let times = times(run, machines, context).await?;
        let replaced = |own: (Value<'_>, &u32)| {
            Some(absolute(str::from_utf8(own.0.bytes.filter(|_| is_time(&own))?).ok()?, &times))
        };
        let new: Vec<Option<String>> = typed().map(replaced).collect();
        let values: Vec<Value<'_>> =
            arguments.values().zip(&new).map(|(own, new)| new.as_ref().map_or(own, Value::text)).collect();
        reworded.arguments = Some(Arguments::new(&values, &arguments.results().codes())?);
    }
    Ok(reworded)
}

/// The statement with those of its strings written out that are times. DDL has no `types`.
pub async fn absolute_literals(
    run: &mut StatementRun<'_>,
    text: &Text<'_>,
    types: Option<&[u32]>,
    machines: MachineSet,
    context: &Context,
) -> Result<Option<String>> {
    let (groups, mut found) = (relative::strings(text), Vec::new());
    if groups.is_empty() {
        return Ok(None);
    } else if groups.len() > MAX_TRIALS {
        return Err(Error::refusal(
            format!(
                "over {MAX_TRIALS} of this statement's strings may be times such as 'now', by each machine's own clock"
            ),
            "Use now() or CURRENT_DATE for times, or pass the strings as parameters.",
        ));
    }
    let times = times(run, machines, context).await?;
    let (garbled, knows_names) =
        (std::array::from_fn(|_| "garbled".to_owned()), run.txn.is_pinned() || types.is_none());
    let machine = if knows_names { run.join_one(run.home(), context).await? } else { run.join_any(context).await? };
    for group in groups {
        let trial = replace(text, group.iter().map(|&at| (at..at + 1, absolute(text.at(at), &garbled))).collect());
        if types.is_some() && relative::is_cast_from_text(text, group[0])
            || is_bad_time(run, machine, &trial, types, context).await?
        {
            found.extend(group.into_iter().map(|at| (at..at + 1, absolute(text.at(at), &times))));
        }
    }
    Ok((!found.is_empty()).then(|| replace(text, found)))
}

/// What each of `RELATIVE_TIMES` means in this transaction, in forms that no setting changes.
async fn times(run: &mut StatementRun<'_>, machines: MachineSet, context: &Context) -> Result<[String; 4]> {
    share_time(run, machines, b"", context).await?;
    let machine = run.txn.current.timekeeper.unwrap_or(run.home());
    run.join_one(machine, context).await?;
    run.send_time(MachineSet::only(machine));
    run.txn.note_access(MachineSet::only(machine), Access::Reads);
    let sql = "SELECT pg_catalog.to_json(keyway.now()), pg_catalog.to_json(today), pg_catalog.to_json(today + 1), \
               pg_catalog.to_json(today - 1) FROM keyway.\"current_date\"() today";
    let reply = run.ask(machine, sql, &[]).await?;
    // A date may follow a time only if it has no dashes.
    let written = |at: usize| reply.text(0, at).unwrap_or_default().trim_matches('"').replace('T', " ");
    Ok(std::array::from_fn(|at| if at == 0 { written(at) } else { written(at).replace('-', "") }))
}

/// Only Postgres knows a string's type. It shows that by how it fails on nonsense in the string's place.
async fn is_bad_time(
    run: &mut StatementRun<'_>,
    machine: MachineId,
    sql: &str,
    types: Option<&[u32]>,
    context: &Context,
) -> Result<bool> {
    const SAVEPOINT: &str = "SAVEPOINT \"keyway: time\"";
    let only = MachineSet::only(machine);
    run.ask(machine, SAVEPOINT, &[]).await?;
    let conn = run.txn.conn(machine)?;
    match types {
        Some(types) => {
            request::parse(conn.request(), b"", sql.as_bytes(), &oids::on_machine(types, machine, &context.snapshot));
            conn.sync();
        }
        // Postgres reads DDL's strings only as it runs.
        None => conn.call(sql, &[], false),
    }
    run.muted = only;
    let outcome = run.replies(only).await;
    run.muted = MachineSet::EMPTY;
    let is_bad = match outcome {
        Err(error) if !error.code().starts_with(['2', '3', '4']) || error.code() == code::DEADLOCK => {
            return Err(error);
        }
        outcome => outcome.is_err_and(|error| error.code() == code::BAD_TIME),
    };
    run.txn.quiesce().await;
    run.txn.conn(machine)?.query(format!("ROLLBACK TO {SAVEPOINT}; RELEASE {SAVEPOINT}").as_bytes());
    run.replies(only).await.map(|_| is_bad)
}
