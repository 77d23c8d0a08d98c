//! Writing single rows, whose values are text. The statements are queued, and `settle` waits for their results.

use itertools::Itertools;
use serde::Deserialize;

use super::pgoutput::{Datum, Row};
use crate::backend::{Conn, StatementKey};
use crate::error::Result;
use crate::sql::quote;
use crate::wire::request::{self, Value};

const BATCH_BYTES: usize = 256 << 10;
/// A statement writes up to 64 rows.
const SIZES: usize = 7;

/// Of a table, without the generated ones.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Column {
    pub name: String,
    /// Without it, a parameter takes its type from its use.
    pub type_name: Option<String>,
    /// Without its domains.
    pub base_type: String,
    pub is_nullable: bool,
    /// No UPDATE can assign it.
    pub is_fixed: bool,
    /// It is part of the unique index that the log names rows by. Having `equals` says so too.
    pub identifies: bool,
    /// That index's operator.
    pub equals: Option<String>,
}

impl Column {
    pub fn parameter(&self, number: usize) -> String {
        self.type_name.as_ref().map_or_else(|| format!("${number}"), |name| format!("CAST(${number} AS {name})"))
    }
}

pub fn column_list(columns: &[Column]) -> String {
    columns.iter().map(|column| quote::name(&column.name)).collect::<Vec<_>>().join(", ")
}

/// One table's statements. An update is a delete and an insert, which also serves for a row that changes its key.
pub struct Applier {
    oid: u32,
    /// The places of the shard key's columns.
    pub key: Vec<usize>,
    /// Those of the columns that a row is found by.
    pub lookup: Vec<usize>,
    /// The condition for one row, with `lookup` as the first parameters.
    pub same_row: String,
    /// For one row, two, four and so on.
    inserts: Vec<String>,
    deletes: Vec<String>,
}

impl Applier {
    /// `scope` is a condition for the rows that it may touch, if the log doesn't name them by their shard key.
    pub fn new(oid: u32, table: &str, columns: &[Column], key: &[String], scope: Option<String>) -> Self {
        let key: Vec<usize> = key.iter().filter_map(|name| columns.iter().position(|own| own.name == *name)).collect();
        let identifies = |column: &Column| column.identifies || column.equals.is_some();
        let is_unique = columns.iter().any(identifies);
        let lookup: Vec<usize> = (0..columns.len()).filter(|&at| !is_unique || identifies(&columns[at])).collect();
        let equality = |(number, &at): (usize, &usize)| {
            let column @ Column { name, base_type: base, .. } = &columns[at];
            let (own, mut old) = (quote::name(name), column.parameter(number));
            match &column.equals {
                Some(equals) => format!("CAST({own} AS {base}) {equals} CAST({old} AS {base})"),
                // A proxy routes by the first condition, and an index serves the second.
                None if key.contains(&at) && column.is_nullable => {
                    format!("({own} IS NOT DISTINCT FROM {old}) AND ({own} = {old} OR {own} IS NULL)")
                }
                None if is_unique || key.contains(&at) => format!("{own} = {old}"),
                // Not every type has an equality, and some equalities ignore differences. With a type, both sides
                // are read and printed, which changes an xml value.
                None => {
                    old += if column.type_name.is_none() { "::text" } else { "" };
                    format!(
                        "num_nulls({own}) = num_nulls({old}) AND format('%s', {own}) = format('%s', {old}) COLLATE \"C\""
                    )
                }
            }
        };
        let mut conditions: Vec<String> = (1..).zip(&lookup).map(equality).collect();
        if !is_unique {
            let one = format!("ctid = (SELECT ctid FROM ONLY {table} WHERE {} LIMIT 1)", conditions.join(" AND "));
            // A proxy routes it by these.
            conditions = key.iter().map(|at| equality((at + 1, at))).chain([one]).collect();
        }
        let scope = scope.filter(|_| !key.iter().all(|own| lookup.contains(own)));
        conditions.extend(scope.clone());
        let (names, same_row) = (column_list(columns), conditions.join(" AND "));
        // A proxy must be able to keep the plans of all tables' statements.
        let counts = (0..SIZES).map(|power| 1 << power).filter(|&count| count == 1 || count * columns.len() <= 1024);
        let values = |row: usize| {
            columns.iter().zip(row * columns.len() + 1..).map(|(column, number)| column.parameter(number)).join(", ")
        };
        let insert = |count: usize| {
            let rows = (0..count).map(values).join("), (");
            format!("INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE VALUES ({rows})")
        };
        let found = |row: usize| match row {
            0 => same_row.clone(),
            _ => (row * lookup.len() + 1..).zip(&lookup).map(equality).chain(scope.clone()).join(" AND "),
        };
        let delete = |count: usize| format!("DELETE FROM ONLY {table} WHERE {}", (0..count).map(found).join(" OR "));
        // Two conditions that are equal would find the same one of several equal rows.
        let deletes = counts.clone().filter(|&count| is_unique || count == 1).map(delete).collect();
        Self { oid, inserts: counts.map(insert).collect(), deletes, key, lookup, same_row }
    }

    pub fn insert(&self, target: &mut Conn, new: &Row<'_>) {
        self.insert_some(target, std::iter::once(new.iter().copied()));
    }

    pub fn delete(&self, target: &mut Conn, old: &Row<'_>) {
        self.delete_some(target, std::iter::once(self.identity(old)));
    }

    /// This and the next take as many rows as suit one statement.
    pub fn insert_some<'r>(&self, target: &mut Conn, rows: impl ExactSizeIterator<Item: Iterator<Item = Datum<'r>>>) {
        self.queue_some(target, &self.inserts, 0, rows);
    }

    /// Each row is given as its `identity`.
    pub fn delete_some<'r>(&self, target: &mut Conn, rows: impl ExactSizeIterator<Item: Iterator<Item = Datum<'r>>>) {
        self.queue_some(target, &self.deletes, SIZES, rows);
    }

    fn queue_some<'r>(
        &self,
        target: &mut Conn,
        statements: &[String],
        first_key: usize,
        rows: impl ExactSizeIterator<Item: Iterator<Item = Datum<'r>>>,
    ) {
        let Some(power) = rows.len().checked_ilog2().map(|most| (statements.len() - 1).min(most as usize)) else {
            return;
        };
        let key = StatementKey { digest: self.oid.into(), context: (first_key + power) as u64 };
        queue(target, Some(key), &statements[power], rows.take(1 << power).flatten());
    }

    /// The values for `same_row`.
    pub fn identity<'r>(&self, old: &Row<'r>) -> impl Iterator<Item = Datum<'r>> {
        self.lookup.iter().map(|&at| old[at])
    }
}

/// With a key, the statement stays prepared.
pub fn queue<'r>(target: &mut Conn, key: Option<StatementKey>, sql: &str, data: impl IntoIterator<Item = Datum<'r>>) {
    let name = key.map(|key| target.prepare(key, sql.as_bytes(), Default::default));
    if name.is_none() {
        request::parse(target.request(), b"", sql.as_bytes(), &[]);
    }
    let value = |datum| if let Datum::Text(text) = datum { Value::text(text) } else { Value::NULL };
    let values: Vec<Value<'_>> = data.into_iter().map(value).collect();
    request::bind(target.request(), b"", name.as_ref().map_or(&[], |own| own.as_bytes()), &values, &[]);
    request::execute(target.request(), b"", 0);
}

/// Waits for the queued statements once there are many.
pub async fn keep_up(target: &mut Conn) -> Result<()> {
    if target.link.output.len() > BATCH_BYTES { settle(target).await } else { Ok(()) }
}

pub async fn settle(target: &mut Conn) -> Result<()> {
    target.sync();
    target.finish().await.map(drop)
}
