//! Turns a step's SQL into one machine's request. Earlier steps' rows go along as array parameters,
//! one for each column, since a temporary table would keep the transaction from being prepared.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Write;
use std::hash::Hash;
use std::ops::Range;

use bytes::Bytes;

use crate::backend::{Conn, Own, StatementKey};
use crate::error::{Error, Result, code};
use crate::exec::statement::digest_of;
use crate::exec::{Job, oids};
use crate::placement::MachineId;
use crate::plan::{CANDIDATES, Column, ColumnTypes, OWNED_SHARDS, PIECE};
use crate::sql::print::{Piece, Sql};
use crate::sql::tree::RelId;
use crate::wire::array::ArrayBuilder;
use crate::wire::request::{self, Value};
use crate::wire::{oid, row};

const DEFAULT_COLLATION: &str = "\"default\"";

/// The arrays that a step is sent.
#[derive(Default)]
pub struct Inputs {
    /// By the step that gave the rows.
    pub whole: HashMap<usize, Vec<Bytes>>,
    /// Where a machine gets only the rows for its own keys.
    pub routed: HashMap<(RelId, MachineId), Vec<Bytes>>,
}

/// A step's rows as one array for each column.
pub fn arrays<'r>(columns: &[Column], rows: impl Iterator<Item = &'r Bytes>) -> Vec<Bytes> {
    let builder = |column: &Column| ArrayBuilder::new(if column.is_binary() { column.type_oid } else { oid::TEXT });
    let mut builders: Vec<ArrayBuilder> = columns.iter().map(builder).collect();
    for body in rows {
        builders.iter_mut().zip(row::fields(body)).for_each(|(builder, field)| builder.push(field));
    }
    builders.into_iter().map(|builder| builder.finish().freeze()).collect()
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Parameter {
    Client(usize),
    Input { step: usize, rel: RelId, column: usize },
}

/// The rows whose hash leaves `number` when divided by `of`, which is a power of two.
#[derive(Clone, Copy, smart_default::SmartDefault)]
pub struct TablePiece {
    pub number: u32,
    #[default(1)]
    pub of: u32,
}

/// SQL with its parameters numbered afresh, since each must be used.
pub struct Rendered<'a> {
    pub sql: String,
    /// What `CANDIDATES` stands for.
    pub candidates: u64,
    pub piece: TablePiece,
    /// Set if the machines are to keep it prepared.
    pub key: Option<StatementKey>,
    /// Each machine checks these once it has their tables' locks.
    pub column_types: Option<&'a ColumnTypes>,
    /// Without them, the arrays are NULL.
    pub inputs: Option<&'a Inputs>,
    /// Where each use of a parameter stands in the text.
    uses: Vec<Range<usize>>,
    parameters: Vec<Parameter>,
    types: Vec<u32>,
    /// One for all of a parameter's uses, so that Postgres still finds repeated expressions equal.
    numbers: HashMap<Parameter, usize>,
    job: &'a Job<'a>,
    columns: &'a [Vec<Column>],
}

/// The portal that a step is bound to, and the formats of its columns.
#[derive(Clone, Copy)]
pub struct Portal<'a> {
    pub name: &'a [u8],
    pub binary: &'a [bool],
    /// If it is to read under the snapshot that the machine keeps, a name for the cursor that does.
    pub cursor: Option<&'a str>,
}

impl<'a> Rendered<'a> {
    pub fn new(prefix: &str, job: &'a Job<'a>, columns: &'a [Vec<Column>]) -> Self {
        let (candidates, piece, key, column_types, inputs, uses, parameters, types, numbers) = Default::default();
        Self {
            sql: prefix.to_owned(),
            candidates,
            piece,
            key,
            column_types,
            inputs,
            uses,
            parameters,
            types,
            numbers,
            job,
            columns,
        }
    }

    pub fn types(&self) -> &[u32] {
        &self.types
    }

    pub fn sql_for(&self, machine: MachineId) -> Cow<'_, str> {
        self.filled(&self.sql, machine)
    }

    fn filled<'s>(&self, sql: &'s str, machine: MachineId) -> Cow<'s, str> {
        if !sql.contains('\0') {
            return sql.into();
        }
        let owned = self.job.context.snapshot.map.shards_of(machine).literal();
        let piece = format!("# {} & {}", self.piece.number, self.piece.of - 1);
        sql.replace(OWNED_SHARDS, &owned)
            .replace(CANDIDATES, &self.candidates.to_string())
            .replace(PIECE, &piece)
            .into()
    }

    /// The text as a pattern for Postgres's `format`, with an argument in place of each parameter.
    fn pattern(&self) -> String {
        let (mut pattern, mut at) = (String::new(), 0);
        for own in &self.uses {
            let (before, number) = (self.sql[at..own.start].replace('%', "%%"), &self.sql[own.start + 1..own.end]);
            let _ = write!(pattern, "{before}%{number}$s");
            at = own.end;
        }
        pattern + &self.sql[at..].replace('%', "%%")
    }

    fn write_parameter(&mut self, parameter: Parameter, type_oid: u32) {
        let number = *self.numbers.entry(parameter).or_insert_with(|| {
            self.parameters.push(parameter);
            self.types.push(type_oid);
            self.types.len()
        });
        let start = self.sql.len();
        let _ = write!(self.sql, "${number}");
        self.uses.push(start..self.sql.len());
    }

    pub fn add(&mut self, sql: &Sql) -> Result<()> {
        let missing = || Error::new(code::UNDEFINED_PARAMETER, "a parameter of the statement was not given");
        for piece in &sql.0 {
            match *piece {
                Piece::Text(ref text) => self.sql.push_str(text),
                Piece::Parameter(index) => {
                    let type_oid = *self.job.values.types.get(index).ok_or_else(missing)?;
                    self.write_parameter(Parameter::Client(index), type_oid);
                }
                Piece::TypeOf { step, column } => self.sql.push_str(&self.columns[step][column].type_name),
                Piece::Input { step, rel, width } => self.input(step, rel, width),
            }
        }
        if self.types.len() >= usize::from(u16::MAX) {
            return Err(Error::new(
                code::LIMIT_EXCEEDED,
                "the statement would need more than 65535 parameters on a machine",
            ));
        }
        Ok(())
    }

    /// `unnest` loses collations, and would flatten arrays, which therefore come as text.
    fn input(&mut self, step: usize, rel: RelId, width: usize) {
        let columns = self.columns[step].get(..width).unwrap_or(&self.columns[step]);
        let mut values = Vec::new();
        for (index, column) in columns.iter().enumerate() {
            let mut value = if column.is_binary() {
                format!("c{index}")
            } else {
                format!("CAST(c{index} AS {})", column.type_name)
            };
            // An outer join makes nulls that the domain may forbid, and a CASE would have the base type.
            if let Some(domain) = &column.domain {
                value = format!("(SELECT CAST({value} AS {domain}) WHERE c{index} IS NOT NULL)");
            }
            let collation = column.collation.as_ref().filter(|name| *name != DEFAULT_COLLATION);
            values.push(collation.map_or(value.clone(), |name| format!("{value} COLLATE {name}")));
        }
        // In FROM, `unnest` would copy each array to a tuplestore, which takes twice as long. WITH keeps FOR UPDATE off it.
        self.sql += "(WITH t AS (SELECT ";
        for (index, column) in columns.iter().enumerate() {
            self.sql += if index == 0 { "pg_catalog.unnest(" } else { ", pg_catalog.unnest(" };
            let array_oid = column.binary_array.unwrap_or(oid::TEXT_ARRAY);
            self.write_parameter(Parameter::Input { step, rel, column: index }, array_oid);
            let _ = write!(self.sql, ") AS c{index}");
        }
        let _ = write!(self.sql, ") SELECT {} FROM t)", values.join(", "));
    }

    /// Runs it as a request of its own, with text results.
    pub fn send(&self, machine: MachineId, conn: &mut Conn) {
        self.bind(machine, conn, Portal { name: b"", binary: &[], cursor: None });
        request::execute(conn.request(), b"", 0);
        conn.sync();
    }

    /// A parameter that the client has not bound is NULL.
    pub fn bind(&self, machine: MachineId, conn: &mut Conn, portal: Portal<'_>) {
        let (arguments, snapshot) = (self.job.call.arguments, &self.job.context.snapshot);
        if let Some(types) = self.column_types {
            let sql = types.check(snapshot.schema_version_on(machine));
            conn.precede_prepared(StatementKey { digest: digest_of(&sql), context: 0 }, sql.as_bytes());
        }
        let given = self.parameters.iter().zip(&self.types).map(|(parameter, &type_oid)| match *parameter {
            Parameter::Client(index) => {
                let value = arguments.and_then(|arguments| arguments.get(index)).unwrap_or(Value::NULL);
                (value, oids::parameter(value, type_oid, machine, snapshot))
            }
            Parameter::Input { step, rel, column } => {
                let arrays =
                    self.inputs.and_then(|own| own.routed.get(&(rel, machine)).or_else(|| own.whole.get(&step)));
                (Value { bytes: arrays.map(|arrays| &arrays[column][..]), binary: true }, None)
            }
        });
        let given: Vec<_> = given.collect();
        let mut values: Vec<Value<'_>> =
            given.iter().map(|(own, new)| Value { bytes: new.as_deref().or(own.bytes), ..*own }).collect();
        let mut types = oids::on_machine(&self.types, machine, snapshot);
        let Some(cursor) = portal.cursor else {
            let sql = self.sql_for(machine);
            let name = self.key.map(|key| conn.prepare(key, sql.as_bytes(), || types.clone()));
            if name.is_none() {
                request::parse(conn.request(), b"", sql.as_bytes(), &types);
            }
            let name = name.as_ref().map_or(&[][..], |own| own.as_bytes());
            return request::bind(conn.request(), portal.name, name, &values, portal.binary);
        };
        // A function can't pass on any number of parameters, so the machine writes them into the text.
        let literals: Vec<String> = (1..=types.len()).map(|number| format!("keyway.literal(${number})")).collect();
        let text = format!(
            "SELECT '{cursor}', pg_catalog.format(${}, VARIADIC ARRAY[{}]::pg_catalog.text[])",
            types.len() + 1,
            literals.join(", ")
        );
        let pattern = self.pattern();
        let pattern = self.filled(&pattern, machine);
        types.push(oid::TEXT);
        values.push(Value::text(&*pattern));
        let out = conn.request();
        request::parse(out, b"", text.as_bytes(), &types);
        request::bind(out, b"kw_step", b"", &values, &[]);
        request::execute(out, Own::KeepSnapshot.name(), 1);
        request::parse(out, b"", format!("FETCH ALL FROM {cursor}").as_bytes(), &[]);
        request::bind(out, portal.name, b"", &[], portal.binary);
        conn.hide_result();
    }
}
