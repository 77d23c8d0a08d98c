//! The existing database: its tables, and a sample of one. Nothing here writes.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_postgres::Client;

use crate::error::{Error, Result, code};
use crate::placement::KeyKind;
use crate::placement::schema::{Definitions, Objects};
use crate::sql::quote;

/// A larger table is sampled by pages, which is less even but doesn't read all of it.
const SCAN_BYTES: i64 = 1 << 30;

pub struct Database {
    pub tables: Vec<SourceTable>,
    pub path: Vec<String>,
    pub definitions: Arc<Definitions>,
}

#[derive(Deserialize)]
pub struct SourceTable {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// As SQL, qualified unless it is in `public`.
    pub written: String,
    pub bytes: i64,
    /// Absent for a table.
    pub view: Option<String>,
    pub columns: Vec<Column>,
    pub uniques: Vec<Unique>,
    pub references: Vec<Reference>,
}

#[derive(Deserialize)]
pub struct Column {
    pub name: String,
    /// As SQL.
    pub written: String,
    pub type_oid: u32,
    pub type_name: String,
    /// Set if Keyway can hash it.
    pub kind: Option<KeyKind>,
    pub is_time: bool,
    /// Its values can be sorted.
    pub is_scalar: bool,
    /// It is drawn from a sequence.
    pub is_serial: bool,
    /// Its default never repeats.
    pub is_drawn: bool,
}

/// Columns are positions in their table's list.
#[derive(Deserialize)]
pub struct Unique {
    pub name: String,
    pub is_primary: bool,
    pub columns: Vec<usize>,
}

#[derive(Deserialize)]
pub struct Reference {
    pub name: String,
    pub target: u32,
    /// Its own column, and the target's.
    pub pairs: Vec<(usize, usize)>,
}

async fn json<T: DeserializeOwned>(client: &Client, query: &str) -> Result<T> {
    let row = client.query_one(query, &[]).await?;
    serde_json::from_str(row.try_get(0)?).map_err(|cause| Error::internal(format!("cannot read the schema: {cause}")))
}

impl Database {
    pub async fn read(client: &Client) -> Result<Self> {
        let objects: Objects = json(client, include_str!("definitions.sql")).await?;
        let path = client.query_one("SELECT current_schemas(false)::text[]", &[]).await?.try_get(0)?;
        Ok(Self {
            tables: json(client, include_str!("tables.sql")).await?,
            path,
            definitions: Arc::new(objects.into()),
        })
    }

    pub fn position(&self, oid: u32) -> Option<usize> {
        self.tables.iter().position(|table| table.oid == oid)
    }

    pub async fn choose(&self, client: &Client, name: Option<&str>) -> Result<usize> {
        let tables = self.tables.iter().enumerate().filter(|(_, table)| table.view.is_none());
        let Some(name) = name else {
            let largest = tables.max_by_key(|(_, table)| table.bytes).map(|(at, _)| at);
            return largest.ok_or_else(|| Error::new(code::WRONG_STATE, "the database has no tables"));
        };
        let oid: Option<u32> = client.query_one("SELECT to_regclass($1)::oid", &[&name]).await?.try_get(0)?;
        tables.into_iter().find(|(_, table)| Some(table.oid) == oid).map(|(at, _)| at).ok_or_else(|| {
            Error::new(code::INVALID_PARAMETER, format!("there is no table {name}"))
                .hint("Write it as in SQL. Of a partitioned table, name the topmost.")
        })
    }
}

impl SourceTable {
    /// By its name as SQL has it.
    pub fn column(&self, written: &str) -> Result<usize> {
        let name = quote::unquote_name(written);
        self.columns.iter().position(|column| column.name == name && column.is_scalar).ok_or_else(|| {
            let usable = self.columns.iter().filter(|column| column.is_scalar).map(|column| column.written.as_str());
            Error::new(
                code::INVALID_PARAMETER,
                format!("table {} has no column {written} that can be a key", self.written),
            )
            .hint(format!("Choose from {}.", usable.collect::<Vec<_>>().join(", ")))
        })
    }

    /// A serial column follows the order of arrival, where a time may be a birthday.
    pub fn time_column(&self) -> Option<usize> {
        let first = |test: fn(&Column) -> bool| self.columns.iter().position(test);
        first(|column| column.is_serial).or(first(|column| column.is_time))
    }
}

pub struct Sample {
    /// Of the whole table; an estimate unless the sample is all of it.
    pub table_rows: f64,
    pub rows: usize,
    /// By the column's position.
    pub columns: HashMap<usize, Values>,
}

/// One column of the sample.
pub struct Values {
    /// Distinct, as text, in Postgres's order.
    pub sorted: Vec<String>,
    /// Each row's place among them; `None` for NULL.
    pub ranks: Vec<Option<u32>>,
}

impl Sample {
    pub async fn take(
        client: &Client,
        table: &SourceTable,
        columns: impl Iterator<Item = usize>,
        wanted: u32,
    ) -> Result<Self> {
        let (name, mut columns) = (quote::qualified(&[&table.schema, &table.name]), Vec::from_iter(columns));
        columns.sort_unstable();
        columns.dedup();
        let table_rows = match table.bytes > SCAN_BYTES {
            true => estimate_rows(client, &name).await?,
            false => client.query_one(&format!("SELECT count(*)::float8 FROM {name}"), &[]).await?.try_get(0)?,
        };
        let (method, percent) =
            (if table.bytes > SCAN_BYTES { "SYSTEM" } else { "BERNOULLI" }, 100.0 * f64::from(wanted) / table_rows);
        let sampling =
            if percent < 100.0 { format!("TABLESAMPLE {method} ({percent}) REPEATABLE (0)") } else { String::new() };
        let pair = |&at: &usize| {
            format!("{0}::text, dense_rank() OVER (ORDER BY {0})::int4", quote::name(&table.columns[at].name))
        };
        let list: Vec<String> = columns.iter().map(pair).collect();
        let rows = client.query(&format!("SELECT {} FROM {name} {sampling}", list.join(", ")), &[]).await?;
        if rows.is_empty() {
            return Err(Error::new(code::WRONG_STATE, format!("table {} has no rows to judge by", table.written))
                .hint("Name another with --table. A role that row-level security applies to may see none."));
        }
        let mut sample = Self { table_rows, rows: rows.len(), columns: HashMap::new() };
        for (place, column) in columns.into_iter().enumerate() {
            let mut values = Values { sorted: Vec::new(), ranks: Vec::new() };
            for row in &rows {
                let (text, rank) =
                    (row.try_get::<_, Option<&str>>(2 * place)?, row.try_get::<_, i32>(2 * place + 1)? as usize - 1);
                if let Some(text) = text {
                    values.sorted.resize(values.sorted.len().max(rank + 1), String::new());
                    text.clone_into(&mut values.sorted[rank]);
                }
                values.ranks.push(text.map(|_| rank as u32));
            }
            sample.columns.insert(column, values);
        }
        Ok(sample)
    }
}

/// The planner's estimate covers partitions, and tables that were never analyzed.
async fn estimate_rows(client: &Client, name: &str) -> Result<f64> {
    let plan = client.query(&format!("EXPLAIN SELECT FROM {name}"), &[]).await?;
    let top: &str = plan.first().map(|row| row.try_get(0)).transpose()?.unwrap_or_default();
    let rows = top.rsplit_once(" rows=").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    rows.ok_or_else(|| Error::internal("cannot read the planner's estimate"))
}
