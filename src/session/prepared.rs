//! The session's named statements, whether Parse or SQL's PREPARE made them, and SQL's EXECUTE.
//!
//! EXECUTE turns its arguments into bound parameters, so it is routed as a driver's statement is.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;

use crate::error::{Error, Result, code, field};
use crate::exec::{
    Call, Fetch, Job, Statement, StatementRun, oids, read_description, run_for_session, timestamp, with_job,
};
use crate::placement::MachineSet;
use crate::plan::Column;
use crate::sql::command::{Execute, Prepare};
use crate::sql::lex::Kind;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::txn::State;
use crate::wire::request::{self, Arguments, Object, Types, Value};
use crate::wire::response::Tag;
use crate::wire::{oid, row};

/// A statement on a machine that serves one request.
const SCRATCH: &str = "kw_scratch";

#[derive(Default)]
pub struct Statements {
    by_name: HashMap<Bytes, Named>,
    pub bytes: usize,
}

struct Named {
    statement: Rc<Statement>,
    /// What it was counted at.
    size: usize,
    since: Instant,
    /// The PREPARE that made it, unless a Parse did.
    source: Option<Box<str>>,
}

impl Statements {
    pub fn get(&self, name: &[u8]) -> Result<Rc<Statement>> {
        self.by_name.get(name).map(|own| Rc::clone(&own.statement)).ok_or_else(|| {
            let name = String::from_utf8_lossy(name);
            Error::new(code::UNKNOWN_STATEMENT, format!("prepared statement \"{name}\" does not exist"))
        })
    }

    pub fn remove(&mut self, name: &[u8]) {
        self.bytes -= self.by_name.remove(name).map_or(0, |own| own.size);
    }

    /// `other_bytes` is what else the session holds.
    pub fn add(
        &mut self,
        run: &mut StatementRun<'_>,
        name: &[u8],
        statement: Statement,
        other_bytes: usize,
    ) -> Result<()> {
        if self.by_name.contains_key(name) {
            let name = String::from_utf8_lossy(name);
            return Err(Error::new(code::DUPLICATE_STATEMENT, format!("prepared statement \"{name}\" already exists")));
        }
        let size = statement.size() + name.len();
        run.check_session_size(self.bytes + other_bytes + size)?;
        self.bytes += size;
        self.by_name.insert(
            Bytes::copy_from_slice(name),
            Named { statement: Rc::new(statement), size, since: Instant::now(), source: None },
        );
        Ok(())
    }

    pub fn deallocate(&mut self, name: Option<&str>) -> Result<Tag> {
        let Some(name) = name.map(str::as_bytes) else {
            *self = Self::default();
            return Ok(Tag::new("DEALLOCATE ALL"));
        };
        self.get(name)?;
        self.remove(name);
        Ok(Tag::new("DEALLOCATE"))
    }

    /// A machine runs the PREPARE under another name, and says what it made of the types.
    pub async fn prepare(&mut self, run: &mut StatementRun<'_>, text: &Text<'_>, prepare: &Prepare) -> Result<Tag> {
        let context = run.context().await?;
        run.take_due_snapshot().await?;
        let machine = run.join_any(&context).await?;
        let name = text.span(1..2);
        let sql = format!("{} {SCRATCH} {}", &text.sql[..name.start], &text.sql[name.end..]);
        let conn = run.txn.conn(machine)?;
        request::close(conn.request(), Object::Statement, SCRATCH.as_bytes());
        conn.precede(&sql);
        request::describe(conn.request(), Object::Statement, SCRATCH.as_bytes());
        request::close(conn.request(), Object::Statement, SCRATCH.as_bytes());
        conn.sync();
        let description = read_description(run, machine, &context).await.map_err(|error| {
            let position = error.get(field::POSITION).and_then(|position| position.parse::<usize>().ok());
            match position.and_then(|position| (position + text.at(1).chars().count()).checked_sub(SCRATCH.len() + 2)) {
                Some(position) => error.with(field::POSITION, position.to_string()),
                None => error,
            }
        })?;
        if run.txn.state() == State::Idle {
            run.txn.release();
        }
        let statement =
            Statement::named(text.sql[prepare.query.clone()].as_bytes(), Types::from_slice(&description.parameters));
        statement.keep_description(context.id, description.into());
        self.add(run, prepare.name.as_bytes(), statement, text.sql.len())?;
        if let Some(own) = self.by_name.get_mut(prepare.name.as_bytes()) {
            (own.source, own.size, self.bytes) =
                (Some(text.sql.into()), own.size + text.sql.len(), self.bytes + text.sql.len());
        }
        Ok(Tag::new("PREPARE"))
    }

    /// The rows of `pg_prepared_statements`.
    pub fn list(&self) -> serde_json::Value {
        let row = |(name, own): (&Bytes, &Named)| {
            let (description, sql) = (own.statement.described(), String::from_utf8_lossy(&own.statement.sql));
            let results =
                description.as_ref().filter(|own| own.fields.is_some()).map(|own| Vec::from_iter(own.column_types()));
            serde_json::json!({
                "name": String::from_utf8_lossy(name), "statement": own.source.as_deref().unwrap_or(&sql),
                "prepare_time": timestamp(own.since), "from_sql": own.source.is_some(), "generic_plans": 0, "custom_plans": 0,
                "parameter_types": description.as_ref().map_or(&own.statement.declared[..], |own| &own.parameters), "result_types": results,
            })
        };
        self.by_name.iter().map(row).collect()
    }
}

/// An argument as a parameter's text, where that is sure to give the value that Postgres would.
fn plain_value<'a>(text: &Text<'a>, tokens: &Range<usize>, type_oid: u32) -> Option<Option<Cow<'a, [u8]>>> {
    let (first, last) = (tokens.start, tokens.end - 1);
    let is_integer = matches!(type_oid, oid::INT2 | oid::INT4 | oid::INT8);
    let is_exact = |byte: u8| (byte.is_ascii_digit() && is_integer) || (type_oid == oid::NUMERIC && byte <= b'9');
    let is_number = text.kind(last) == Some(Kind::Number) && text.at(last).bytes().all(is_exact);
    match tokens.len() {
        1 if text.is(first, "null") => Some(None),
        1 if is_number || (type_oid == oid::BOOL && text.is_any(first, &["true", "false"])) => {
            Some(Some(text.at(first).as_bytes().into()))
        }
        1 if text.kind(first) == Some(Kind::String) => {
            quote::unquote_string(text.at(first).as_bytes(), text.standard_strings).map(Some)
        }
        2 if is_number && text.is(first, "-") => Some(Some(format!("-{}", text.at(last)).into_bytes().into())),
        _ => None,
    }
}

pub async fn arguments_of(
    run: &mut StatementRun<'_>,
    text: &Text<'_>,
    execute: &Execute,
    types: &[u32],
    results: &[bool],
) -> Result<Arguments> {
    // Postgres ignores the arguments of a statement that has no parameters.
    if !types.is_empty() && types.len() != execute.arguments.len() {
        let message = format!("wrong number of parameters for prepared statement \"{}\"", execute.name);
        let detail = format!("Expected {} parameters but got {}.", types.len(), execute.arguments.len());
        return Err(Error::new(code::SYNTAX_ERROR, message).detail(detail));
    }
    let plain = execute.arguments.iter().zip(types).map(|(tokens, &oid)| plain_value(text, tokens, oid));
    if let Some(plain) = plain.collect::<Option<Vec<_>>>() {
        let values: Vec<_> = plain.iter().map(|bytes| Value { bytes: bytes.as_deref(), binary: false }).collect();
        return Arguments::new(&values, results);
    }
    let snapshot = &run.context().await?.snapshot;
    // The text of a float or a time may not give its value back.
    let binary: Vec<bool> =
        types.iter().map(|&oid| Column::new(oid, &snapshot.schema).is_some_and(|column| column.is_binary())).collect();
    let list: Vec<&str> = execute.arguments.iter().map(|tokens| text.slice(tokens.clone())).collect();
    let row = evaluate_arguments(run, &list.join(", "), types, &binary).await.map_err(|error| {
        let message = error.message().replace(SCRATCH, &execute.name);
        error.without(field::POSITION).with(field::MESSAGE, message)
    })?;
    let values: Vec<_> = row::fields(&row).zip(binary).map(|(bytes, binary)| Value { bytes, binary }).collect();
    Arguments::new(&values, results)
}

/// Has a machine's own EXECUTE check, convert and give back the expressions, wherever a SELECT of
/// them would run.
async fn evaluate_arguments(run: &mut StatementRun<'_>, list: &str, types: &[u32], binary: &[bool]) -> Result<Bytes> {
    run.open_transaction();
    let select = Statement::unnamed(format!("SELECT {list}").into(), Types::new());
    let echo = Statement::unnamed(format!("EXECUTE {SCRATCH} ({list})").into(), Types::new());
    let parameters: Vec<String> = (1..=types.len()).map(|number| format!("${number}")).collect();
    let arguments = Arguments::new(&[], binary)?;
    let call = Call { statement: &select, arguments: Some(&arguments), describe: None, fetch: Fetch::All, last: false };
    let work = async |run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet| {
        if machines.len() > 1 {
            return Err(Error::refusal(
                "the arguments of this EXECUTE need several machines",
                "Work them out in a query of their own.",
            ));
        }
        let machine = run.enlist_one(machines, job.route.access, job.context).await?;
        let (out, sql) = (run.txn.conn(machine)?.request(), format!("SELECT {}", parameters.join(", ")));
        request::close(out, Object::Statement, SCRATCH.as_bytes());
        let types = oids::on_machine(types, machine, &job.context.snapshot);
        request::parse(out, SCRATCH.as_bytes(), sql.as_bytes(), &types);
        let job = Job { call: Call { statement: &echo, ..call }, ..*job };
        run_for_session(run, &job, MachineSet::only(machine)).await
    };
    let (_, mut buffered) = run.buffering(async |run| with_job(run, call, work).await).await?;
    buffered.rows.pop().ok_or_else(|| Error::internal("the arguments of EXECUTE gave no row"))
}
