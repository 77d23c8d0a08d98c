//! Values, and having Postgres work them out. They travel in binary, which no setting changes.

use bytes::Bytes;

use super::{cannot_interpret, run_statement};
use crate::error::{Error, Result, code, field};
use crate::exec::{Call, Context, Description, Fetch, Outcome, Statement, StatementRun, description_in};
use crate::placement::schema::TypeForm;
use crate::wire::request::{Arguments, Value};
use crate::wire::response::Field;
use crate::wire::{oid, row};

/// The protocol counts a statement's parameters in 16 bits.
pub const MAX_VALUES: usize = u16::MAX as usize;

#[derive(Clone)]
pub struct Datum {
    pub oid: u32,
    pub bytes: Option<Bytes>,
    pub is_binary: bool,
}

impl Datum {
    pub fn new(oid: u32, bytes: Option<&[u8]>) -> Self {
        Self { oid, bytes: bytes.map(Bytes::copy_from_slice), is_binary: true }
    }
}

#[derive(Clone)]
pub struct Type {
    pub sql: String,
    /// Without its domains.
    pub oid: u32,
    pub modifier: i32,
    pub is_row: bool,
}

impl Type {
    pub fn builtin(sql: &str, oid: u32) -> Self {
        Self { sql: sql.to_owned(), oid, modifier: -1, is_row: false }
    }

    pub async fn of(run: &mut StatementRun<'_>, sql: &str) -> Result<Self> {
        let (context, null) = (run.context().await?, format!("SELECT CAST(NULL AS {sql})"));
        let description = description_in(run, &Statement::unnamed(null.into(), Default::default()), &context).await;
        let description = description.map_err(|error| error.without(field::POSITION))?;
        let own = description.fields.iter().flatten().next().ok_or_else(|| Error::internal("a cast has no column"))?;
        Ok(Self { sql: sql.to_owned(), ..Self::of_field(own, &context)? })
    }

    pub fn of_field(own: &Field, context: &Context) -> Result<Self> {
        let known = context
            .snapshot
            .schema
            .type_of(own.type_oid)
            .ok_or_else(|| cannot_interpret("a temporary type".to_owned()))?;
        Ok(Self {
            sql: known.name.clone(),
            oid: known.oid,
            modifier: own.modifier as i32,
            is_row: known.form == TypeForm::Composite,
        })
    }

    /// A domain may forbid nulls, so the cast is never reached.
    pub fn null_sql(&self) -> String {
        format!("CASE WHEN false THEN CAST(NULL AS {}) END", self.sql)
    }

    /// The value as PL/pgSQL would assign it. Unlike that, a cast alone would cut a long string short.
    pub fn assigned_sql(&self, value: &str) -> Result<String> {
        let assigned = format!("keyway.assigned({value}, {})", self.null_sql());
        let fitted = match self.oid {
            _ if self.modifier < 0 => assigned,
            oid::VARCHAR => format!("pg_catalog.varchar({assigned}, {}, false)", self.modifier),
            oid::BPCHAR => format!("pg_catalog.bpchar({assigned}, {}, false)", self.modifier),
            oid::NUMERIC | oid::TIMESTAMP | oid::TIMESTAMPTZ | oid::TIME | oid::INTERVAL => assigned,
            _ => return Err(cannot_interpret(format!("a variable of type {}", self.sql))),
        };
        Ok(format!("CAST({fitted} AS {})", self.sql))
    }
}

#[derive(Default)]
pub struct Parameters(Vec<Datum>);

impl Parameters {
    pub fn of_call(call: Call<'_>, description: &Description) -> Self {
        let given = call.arguments.into_iter().flat_map(Arguments::values).zip(&description.parameters);
        Self(given.map(|(value, &oid)| Datum { is_binary: value.binary, ..Datum::new(oid, value.bytes) }).collect())
    }

    /// Gives its `$n`.
    pub fn add(&mut self, datum: Datum) -> String {
        self.0.push(datum);
        format!("${}", self.0.len())
    }

    pub fn bind(&self, sql: String, binary_results: &[bool]) -> Result<(Statement, Arguments)> {
        if self.0.len() > MAX_VALUES {
            return Err(too_many_values());
        }
        if self.0.iter().any(|own| matches!(own.oid, oid::RECORD | oid::RECORD_ARRAY)) {
            return Err(cannot_interpret("a value of an unnamed row type".to_owned()));
        }
        let values: Vec<Value<'_>> =
            self.0.iter().map(|own| Value { bytes: own.bytes.as_deref(), binary: own.is_binary }).collect();
        let statement = Statement::unnamed(sql.into(), self.0.iter().map(|own| own.oid).collect());
        Ok((statement, Arguments::new(&values, binary_results)?))
    }
}

pub fn too_many_values() -> Error {
    Error::new(
        code::LIMIT_EXCEEDED,
        format!("a function that uses several keys' rows can return at most {MAX_VALUES} values"),
    )
    .hint("Send its query from the client, or put it in a view.")
}

pub struct Rows {
    /// Absent for a statement that gives none.
    pub columns: Option<Vec<(String, u32)>>,
    pub rows: Vec<Vec<Datum>>,
    pub count: u64,
}

/// Runs one of the code's statements as a statement of the transaction.
pub async fn query(
    run: &mut StatementRun<'_>,
    sql: String,
    parameters: &Parameters,
    is_binary: bool,
    depth: usize,
) -> Result<Rows> {
    let ((statement, arguments), context) = (parameters.bind(sql, &[is_binary])?, run.context().await?);
    let description = description_in(run, &statement, &context).await.map_err(|error| match error.code() {
        // Postgres checked the syntax when the function was made.
        code::SYNTAX_ERROR => {
            cannot_interpret("a variable that is named like a keyword or an alias".to_owned()).detail(error.message())
        }
        _ => error.without(field::POSITION),
    })?;
    let call =
        Call { statement: &statement, arguments: Some(&arguments), describe: None, fetch: Fetch::All, last: false };
    let mut own = StatementRun::new(run.worker, run.client, run.env, run.txn);
    let (outcome, buffered) = own.buffering(async |own| run_statement(own, call, depth).await).await?;
    own.end_statement();
    if !own.changed_settings.is_empty() {
        return Err(cannot_interpret("a change of settings".to_owned()));
    }
    let named = |own: &Field| (String::from_utf8_lossy(&own.name).into_owned(), own.type_oid);
    let read = |body: &Bytes| {
        let datum =
            |(value, oid): (Option<&[u8]>, u32)| Datum { oid, bytes: value.map(|own| body.slice_ref(own)), is_binary };
        row::fields(body).zip(description.column_types()).map(datum).collect()
    };
    Ok(Rows {
        columns: description.fields.as_ref().map(|fields| fields.iter().map(named).collect()),
        rows: buffered.rows.iter().map(read).collect(),
        count: if let Outcome::Done(tag) = outcome { tag.rows() } else { 0 },
    })
}
