//! The existing database: its tables, and a sample of one. Nothing here writes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use itertools::Itertools;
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
    /// Which of them is to be sharded.
    pub focus: usize,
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
    /// No other relation can have a rule.
    pub is_table: bool,
    /// It could be a reference table.
    pub is_copyable: bool,
    /// The schemas and names of its partitions, and of the tables that inherit from it.
    pub children: Vec<[String; 2]>,
    /// Absent for a table.
    pub view: Option<String>,
    pub columns: Vec<Column>,
    /// Columns are positions in their table's list.
    pub primary_key: Vec<usize>,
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
}

#[derive(Deserialize)]
pub struct Reference {
    pub target: u32,
    /// Its own column, and the target's.
    pub pairs: Vec<(usize, usize)>,
}

async fn json<T: DeserializeOwned>(client: &Client, query: &str) -> Result<T> {
    let row = client.query_one(query, &[]).await?;
    serde_json::from_str(row.try_get(0)?).map_err(|cause| Error::internal(format!("cannot read the schema: {cause}")))
}

impl Database {
    /// The focus is the table of this name, or else the largest.
    pub async fn read(client: &Client, name: Option<&str>) -> Result<Self> {
        let objects: Objects = json(client, include_str!("definitions.sql")).await?;
        let path = client.query_one("SELECT current_schemas(false)::text[]", &[]).await?.try_get(0)?;
        let tables: Vec<SourceTable> = json(client, include_str!("tables.sql")).await?;
        let focus = choose(client, &tables, name).await?;
        Ok(Self { tables, focus, path, definitions: Arc::new(objects.into()) })
    }

    /// The one that is to be sharded.
    pub fn table(&self) -> &SourceTable {
        &self.tables[self.focus]
    }

    pub fn position(&self, oid: u32) -> Option<usize> {
        self.tables.iter().position(|table| table.oid == oid)
    }
}

async fn choose(client: &Client, tables: &[SourceTable], name: Option<&str>) -> Result<usize> {
    let mut places = tables.iter().positions(|table| table.is_table);
    let Some(name) = name else {
        let largest = places.max_by_key(|&at| tables[at].bytes);
        return largest.ok_or_else(|| Error::new(code::WRONG_STATE, "the database has no tables"));
    };
    let oid: Option<u32> = client.query_one("SELECT to_regclass($1)::oid", &[&name]).await?.try_get(0)?;
    places.find(|&at| Some(tables[at].oid) == oid).ok_or_else(|| {
        Error::new(code::INVALID_PARAMETER, format!("there is no table {name}"))
            .hint("Write it as in SQL. Of a partitioned table, name the topmost.")
    })
}

impl SourceTable {
    /// By its name as SQL has it.
    pub fn column(&self, written: &str) -> Result<usize> {
        let name = quote::unquote_name(written);
        self.columns.iter().position(|column| column.name == name && column.is_scalar).ok_or_else(|| {
            let usable = self.columns.iter().filter(|column| column.is_scalar).map(|column| &column.written).join(", ");
            let message = format!("table {} has no column {written} that can be a key", self.written);
            Error::new(code::INVALID_PARAMETER, message).hint(format!("Choose from {usable}."))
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
    pub async fn take(client: &Client, table: &SourceTable, columns: BTreeSet<usize>, wanted: u32) -> Result<Self> {
        let name = quote::qualified(&[&table.schema, &table.name]);
        let count = format!("SELECT count(*)::float8 FROM {name}");
        let (method, table_rows) = match table.bytes > SCAN_BYTES {
            true => ("SYSTEM", estimate_rows(client, &name).await?),
            false => ("BERNOULLI", client.query_one(&count, &[]).await?.try_get(0)?),
        };
        let percent = 100.0 * f64::from(wanted) / table_rows;
        let sampling =
            if percent < 100.0 { format!("TABLESAMPLE {method} ({percent}) REPEATABLE (0)") } else { String::new() };
        let pair = |&at: &usize| {
            format!("{0}::text, dense_rank() OVER (ORDER BY {0})::int4", quote::name(&table.columns[at].name))
        };
        let list = columns.iter().map(pair).join(", ");
        let rows = client.query(&format!("SELECT {list} FROM {name} {sampling}"), &[]).await?;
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
