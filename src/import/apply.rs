//! Writing single rows through a proxy. The statements are queued, and the caller waits for their results.

use super::source::ImportedTable;
use crate::backend::{Conn, StatementKey};
use crate::error::{Error, Result};
use crate::replication::pgoutput::{Datum, Row};
use crate::sql::quote;
use crate::wire::request::{self, Value};
use crate::wire::row;

const BATCH_BYTES: usize = 256 << 10;

/// Waits for the queued statements once there are many.
pub async fn keep_up(cluster: &mut Conn) -> Result<()> {
    if cluster.link.output.len() > BATCH_BYTES { settle(cluster).await } else { Ok(()) }
}

pub async fn settle(cluster: &mut Conn) -> Result<()> {
    cluster.sync();
    cluster.finish().await.map(drop)
}

/// One table's statements. An update is a delete and an insert, which also serves for a row that changes its key.
pub struct Applier<'a> {
    pub table: &'a ImportedTable,
    key: Vec<usize>,
    /// The columns that a row is found by.
    lookup: Vec<usize>,
    insert: String,
    /// What follows FROM, for one row.
    same_row: String,
}

fn value<'r>(datum: &'r Datum<'_>) -> Value<'r> {
    if let Datum::Text(text) = datum { Value::text(text) } else { Value::NULL }
}

impl<'a> Applier<'a> {
    pub fn new(table: &'a ImportedTable) -> Self {
        let ImportedTable { name, columns, .. } = table;
        let key: Vec<usize> = (0..columns.len()).filter(|&at| table.key.contains(&columns[at].name)).collect();
        let is_unique = columns.iter().any(|column| column.identifies);
        let lookup: Vec<usize> = (0..columns.len()).filter(|&at| !is_unique || columns[at].identifies).collect();
        let equality = |(number, &at): (usize, &usize)| match (quote::name(&columns[at].name), &columns[at].equality) {
            (own, Some((base, equals))) => {
                format!("CAST({own} AS {base}) {equals} CAST(${number} AS {base})")
            }
            (own, _) if is_unique || key.contains(&at) => format!("{own} = ${number}"),
            // Not every type has an equality, and some equalities ignore differences.
            (own, _) => format!(
                "num_nulls({own}) = num_nulls(${number}::text) AND format('%s', {own}) = coalesce(${number}, '') COLLATE \"C\""
            ),
        };
        let equal = (1..).zip(&lookup).map(equality).collect::<Vec<_>>().join(" AND ");
        let same_row = match is_unique {
            true => format!("ONLY {name} WHERE {equal}"),
            false => format!(
                "ONLY {name} WHERE {}ctid = (SELECT ctid FROM ONLY {name} WHERE {equal} LIMIT 1)",
                key.iter().map(|at| equality((at + 1, at)) + " AND ").collect::<String>()
            ),
        };
        let values: Vec<String> = (1..=columns.len()).map(|number| format!("${number}")).collect();
        let insert = format!(
            "INSERT INTO {name} ({}) OVERRIDING SYSTEM VALUE VALUES ({})",
            table.column_list(),
            values.join(", ")
        );
        Self { table, key, lookup, insert, same_row }
    }

    fn send(&self, cluster: &mut Conn, kind: u64, sql: &str, values: &[Value<'_>]) {
        let name = cluster.prepare(
            StatementKey { digest: self.table.oid.into(), context: kind },
            sql.as_bytes(),
            Default::default,
        );
        request::bind(cluster.request(), b"", name.as_bytes(), values, &[]);
        request::execute(cluster.request(), b"", 0);
    }

    pub fn lacks_key(&self, row: &Row<'_>) -> bool {
        self.key.iter().any(|&at| row[at] == Datum::Null)
    }

    pub fn insert(&self, cluster: &mut Conn, new: &Row<'_>) {
        self.send(cluster, 0, &self.insert, &new.iter().map(value).collect::<Vec<_>>());
    }

    fn identity<'r>(&self, old: &'r Row<'_>) -> Vec<Value<'r>> {
        self.lookup.iter().map(|&at| value(&old[at])).collect()
    }

    pub fn delete(&self, cluster: &mut Conn, old: &Row<'_>) {
        self.send(cluster, 1, &format!("DELETE FROM {}", self.same_row), &self.identity(old));
    }

    pub fn empty(&self, cluster: &mut Conn) {
        self.send(cluster, 3, &format!("DELETE FROM ONLY {}", self.table.name), &[]);
    }

    pub async fn update(&self, cluster: &mut Conn, old: Option<Row<'_>>, new: Row<'_>) -> Result<()> {
        let mut stored = bytes::Bytes::new();
        let (old, mut new) = (old.unwrap_or_else(|| new.clone()), new);
        // The log leaves out a large value that hasn't changed, so it is taken from the row itself.
        if new.contains(&Datum::Unchanged) {
            self.send(
                cluster,
                2,
                &format!("SELECT {} FROM {}", self.table.column_list(), self.same_row),
                &self.identity(&old),
            );
            cluster.sync();
            let missing = || {
                Error::new("XX001", format!("the cluster lacks a row of table {} that was updated", self.table.name))
            };
            stored = cluster.finish().await?.rows.pop().ok_or_else(missing)?;
        }
        for (datum, field) in new.iter_mut().zip(row::fields(&stored)).filter(|(datum, _)| **datum == Datum::Unchanged)
        {
            *datum = field.map_or(Datum::Null, Datum::Text);
        }
        self.delete(cluster, &old);
        self.insert(cluster, &new);
        Ok(())
    }
}
