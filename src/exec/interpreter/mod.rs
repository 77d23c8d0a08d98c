//! Code that no one machine can run, since it uses the rows of many keys. The proxy follows its control flow, and sends each
//! of its statements as a client would, in the caller's transaction.
//!
//! A call is run ahead of the statement that makes it, which then gets the result in its place. So the statement must make
//! it exactly once, and neither may see what the other writes.

mod definition;
mod evaluate;
mod frame;
mod steps;
mod triggers;

use itertools::Itertools;

use self::definition::{Definition, Returns};
use self::evaluate::{Datum, Parameters, Rows, query};
use self::frame::Frame;
use self::triggers::Firing;
use super::utility::code::run_code;
use super::{
    Call, Context, Description, Fetch, Outcome, Statement, StatementRun, defer, description_in, execute_query,
};
use crate::error::{Error, Result, code, field};
use crate::plan::{NEEDS_FIRING, NEEDS_INTERPRETER};
use crate::sql::command::{Command, classify, is_query};
use crate::sql::copy::Copy;
use crate::sql::from::has_alias;
use crate::sql::names::Effect;
use crate::sql::program::site::{Site, first_site, sharded_calls};
use crate::sql::program::{Obstacle, Step, read_plpgsql};
use crate::sql::quote;
use crate::sql::session::replace;
use crate::sql::text::Text;
use crate::wire::request::Object;
use crate::wire::response::Tag;

/// Each level takes some of the thread's stack.
const MAX_CALLS: usize = 8;

pub fn needs_interpreter(error: &Error) -> bool {
    matches!(error.get(field::CONSTRAINT), Some(NEEDS_INTERPRETER | NEEDS_FIRING))
}

fn cannot_interpret(obstacle: Obstacle) -> Error {
    Error::refusal(
        format!("this code uses the rows of several keys, and can't be run a statement at a time: it has {obstacle}"),
        "Send its statements from the client. If it keeps to the key in one argument, declare so with keyway.route_function.",
    )
}

/// For a statement whose refusal `needs_interpreter`.
pub async fn interpret(run: &mut StatementRun<'_>, call: Call<'_>, refusal: Error) -> Result<Outcome> {
    interpret_within(run, call, refusal, 0).await
}

/// What is to be interpreted for a statement.
enum Code<'a> {
    Block(Step),
    Call(Site<'a>, Box<Definition>),
    Triggers(Firing<'a>),
}

/// The planner's words name the function, and say how to declare its key.
fn still_refused(refusal: &Error, obstacle: &str) -> Error {
    let detail = format!("Its code can't be run a statement at a time either: it has {obstacle}.");
    refusal.clone().without(field::CONSTRAINT).detail(detail)
}

async fn find_code<'a>(
    run: &mut StatementRun<'_>,
    text: &Text<'_>,
    refusal: &Error,
    context: &'a Context,
) -> Result<Code<'a>> {
    let fires = refusal.get(field::CONSTRAINT) == Some(NEEDS_FIRING);
    let found = match (!is_query(text.sql.as_bytes())).then(|| classify(text)).transpose()? {
        _ if !context.standard_strings => Err("standard_conforming_strings off".to_owned()),
        None | Some(Command::Copy(Copy { inward: true, .. })) if fires => {
            Firing::of(run, text, context).await?.map(Code::Triggers)
        }
        Some(Command::Do { code }) if !text.mentions("language") || text.mentions("plpgsql") => {
            read_plpgsql(&code).map(Code::Block)
        }
        None | Some(Command::Call) => {
            match first_site(text, context.names()).and_then(|site| check_apart(text, site, context)) {
                Ok(site) => Definition::read(run, &site, context)
                    .await?
                    .map(|definition| Code::Call(site, Box::new(definition))),
                Err(obstacle) => Err(obstacle),
            }
        }
        Some(_) => return Err(refusal.clone().without(field::CONSTRAINT)),
    };
    found.map_err(|obstacle| still_refused(refusal, &obstacle))
}

/// For EXPLAIN (ROUTE): what would be interpreted.
pub async fn explain_interpreting(
    run: &mut StatementRun<'_>,
    statement: &Statement,
    refusal: &Error,
) -> Result<String> {
    let context = run.context().await?;
    let text = Text::from_bytes(&statement.sql, context.standard_strings)?;
    Ok(match find_code(run, &text, refusal, &context).await? {
        Code::Call(_, definition) => format!("the statements of function \"{}\" run one at a time", definition.name),
        Code::Block(_) | Code::Triggers(_) => {
            "its statement-level triggers fire once, a statement at a time".to_owned()
        }
    })
}

async fn interpret_within(run: &mut StatementRun<'_>, call: Call<'_>, refusal: Error, depth: usize) -> Result<Outcome> {
    if depth == MAX_CALLS {
        return Err(still_refused(&refusal, &format!("calls that are over {MAX_CALLS} deep")));
    }
    if depth == 0 {
        run.client.forget_description();
    }
    let context = run.context().await?;
    let text = Text::from_bytes(&call.statement.sql, context.standard_strings)?;
    let code = find_code(run, &text, &refusal, &context).await?;
    if call.fetch == Fetch::Nothing {
        return defer(run, call).await;
    }
    // A COPY has said already that it has no rows.
    let call = if text.is(0, "copy") { Call { describe: None, ..call } } else { call };
    let description = description_in(run, call.statement, &context).await?;
    if call.describe == Some(Object::Statement) {
        run.client.owe_parameters(&description.parameters);
    }
    run.describe(call, &description)?;
    run.open_transaction();
    let call = Call { describe: None, last: false, ..call };
    let (site, definition) = match code {
        Code::Call(site, definition) => (site, definition),
        Code::Triggers(firing) => return firing.run(run, call, &text, depth).await,
        Code::Block(block) => {
            steps::run_block(run, &mut Frame::of_block(depth), &block).await?;
            run.client.acknowledge();
            return Ok(Outcome::Done(Tag::new("DO")));
        }
    };
    check_alias(&text, &site, &definition).map_err(|obstacle| still_refused(&refusal, obstacle))?;
    // What depends on the rest of the statement can't be described without it.
    let for_each_row = |error: Error| match error.code() {
        code::UNDEFINED_COLUMN | code::UNDEFINED_TABLE => still_refused(&refusal, "a call for each row"),
        _ => error,
    };
    if let Some(subquery) = site.subquery.clone() {
        let alone = Statement::unnamed(text.slice(subquery).to_owned().into(), description.parameters[..].into());
        description_in(run, &alone, &context).await.map_err(for_each_row)?;
    }
    let mut parameters = Parameters::of_call(call, &description);
    let arguments =
        evaluate_arguments(run, &text, &site, &definition, &parameters, depth).await.map_err(for_each_row)?;
    let rows = steps::run_function(run, &definition, arguments, depth).await?;
    if text.is(0, "call") {
        run.client.acknowledge();
        return Ok(Outcome::Done(Tag::new("CALL")));
    }
    let result = result_sql(&text, &site, &definition, rows, &mut parameters);
    let sql = replace(&text, vec![(site.tokens.clone(), result)]);
    match run_with_result(run, call, &description, sql, &parameters, depth).await? {
        Outcome::Done(tag) if site.needs_row && tag.rows() == 0 => {
            Err(still_refused(&refusal, "a call that no row has needed"))
        }
        outcome => Ok(outcome),
    }
}

/// Refuses a call that shares a snapshot or changed rows with the statement around it.
fn check_apart<'a>(text: &Text<'_>, site: Site<'a>, context: &Context) -> Result<Site<'a>, Obstacle> {
    // Other such calls come after this one, as in Postgres.
    let calls = sharded_calls(text, context.names());
    let blanks = calls.iter().map(|(tokens, _)| (tokens.clone(), "NULL".to_owned()));
    let outer = context.names().effects_of_code(&replace(text, blanks.collect()));
    let inner = context.names().effects_of_function(site.function);
    let is_shared = |family: &u32| !site.function.volatile || inner.conduct.used_by_code.contains(family);
    let passed = site.arguments.iter().map(|(_, tokens)| context.names().effects_of_code(text.slice(tokens.clone())));
    if outer.conduct.used_by_code.iter().any(is_shared)
        || !site.function.volatile && passed.flat_map(|own| own.tables).any(|own| own.is_written)
        || !site.function.volatile && calls.len() > 1
    {
        return Err("a call in a statement that reads the same tables, or the same snapshot".to_owned());
    }
    match () {
        () if inner.has(Effect::Settings) => Err("a change of settings".to_owned()),
        () if inner.conduct.reads_query_text => Err("a call of current_query or pg_trigger_depth".to_owned()),
        () => Ok(site),
    }
}

/// A subquery stands in for a call in FROM, so its alias means a row of no type, even if it has one column.
fn check_alias(text: &Text<'_>, site: &Site<'_>, definition: &Definition) -> Result<(), &'static str> {
    let Returns::Rows { columns, .. } = &definition.returns else { return Ok(()) };
    if text.after(site.tokens.end, "with ordinality").is_some() {
        return Err("a call WITH ORDINALITY");
    }
    let place = has_alias(text, site.tokens.end).then(|| text.skip(site.tokens.end, &["as"]));
    let alias = place.and_then(|at| text.name(at)).unwrap_or_else(|| site.function.name.clone());
    let is_column = place.is_none_or(|at| !text.is(at + 1, "("))
        && columns.iter().any(|(name, _)| name.is_empty() || *name == alias);
    let is_used = (0..text.len())
        .any(|at| Some(at) != place && text.name(at).as_ref() == Some(&alias) && !text.is_any(at + 1, &[".", "("]));
    match is_used && !is_column && (columns.len() == 1 || text.mentions("pg_typeof")) {
        true => Err("a result that is used as a whole row"),
        false => Ok(()),
    }
}

async fn evaluate_arguments(
    run: &mut StatementRun<'_>,
    text: &Text<'_>,
    site: &Site<'_>,
    definition: &Definition,
    parameters: &Parameters,
    depth: usize,
) -> Result<Vec<Datum>> {
    let casts = definition.inputs().enumerate().map(|(at, own)| {
        let by_name = site.arguments.iter().find(|(label, _)| label.as_ref() == Some(&own.name));
        let given = by_name.or_else(|| site.arguments.get(at).filter(|(label, _)| label.is_none()));
        let value = given.map(|(_, tokens)| text.slice(tokens.clone())).or(own.default.as_deref());
        format!("CAST(({}) AS {})", value.unwrap_or("NULL"), own.type_sql)
    });
    let Rows { mut rows, .. } = query(run, format!("SELECT {}", casts.format(", ")), parameters, true, depth).await?;
    rows.pop().filter(|_| rows.is_empty()).ok_or_else(|| cannot_interpret("a set among its arguments".to_owned()))
}

/// What stands in for the call.
fn result_sql(
    text: &Text<'_>,
    site: &Site<'_>,
    definition: &Definition,
    rows: Vec<Vec<Datum>>,
    parameters: &mut Parameters,
) -> String {
    let alias = text.skip(site.tokens.end, &["as"]);
    let has_alias = site.is_in_from && has_alias(text, site.tokens.end);
    let own_name = quote::name(&site.function.name);
    let named = if site.is_in_from && !has_alias { own_name.as_str() } else { "" };
    let mut rows =
        rows.into_iter().map(|row| row.into_iter().map(|datum| parameters.add(datum)).join(", ")).collect_vec();
    let columns = match &definition.returns {
        Returns::Value(own) => return format!("CAST({} AS {}) {named}", rows.pop().unwrap_or_default(), own.sql),
        Returns::Rows { columns, .. } => columns,
    };
    let is_empty = rows.is_empty();
    rows.extend(is_empty.then(|| columns.iter().map(|(_, own)| own.null_sql()).join(", ")));
    // A function's one unnamed column is called what the function is.
    let fallback = if has_alias { text.at(alias) } else { &own_name };
    let names = columns.iter().map(|(name, _)| if name.is_empty() { fallback.to_owned() } else { quote::name(name) });
    format!(
        "(SELECT * FROM (VALUES ({})) result ({}) WHERE {}) {named}",
        rows.join("), ("),
        names.format(", "),
        !is_empty
    )
}

async fn run_with_result(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    description: &Description,
    sql: String,
    parameters: &Parameters,
    depth: usize,
) -> Result<Outcome> {
    let formats = call.arguments.map(|own| own.results().codes()).unwrap_or_default();
    let (statement, arguments) = parameters.bind(sql, &formats)?;
    let context = run.context().await?;
    if !description_in(run, &statement, &context).await?.column_types().eq(description.column_types()) {
        return Err(cannot_interpret("a result that is used as a whole row".to_owned()));
    }
    run.speaks_simple |= call.arguments.is_none();
    run_statement(run, Call { statement: &statement, arguments: Some(&arguments), ..call }, depth).await
}

/// A query or a CALL, in any way that it can be run.
async fn run_statement(run: &mut StatementRun<'_>, call: Call<'_>, depth: usize) -> Result<Outcome> {
    let outcome = match is_query(&call.statement.sql) {
        true => Box::pin(execute_query(run, call)).await,
        false => Box::pin(run_code(run, call, &Text::from_bytes(&call.statement.sql, true)?, None)).await,
    };
    match outcome {
        Err(refusal) if needs_interpreter(&refusal) => Box::pin(interpret_within(run, call, refusal, depth + 1)).await,
        outcome => outcome,
    }
    .map_err(|error| error.without(field::POSITION))
}
