//! What one machine holds.
//!
//! Rows are read with COPY, which plans nothing. Planning a query can run the functions in a table's
//! indexes, and here they would have the control role's rights.

use std::collections::{BTreeMap, HashSet};
use std::pin::pin;

use futures::TryStreamExt;
use tokio_postgres::binary_copy::BinaryCopyOutStream;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use crate::error::{Error, Result};
use crate::placement::{KeyValue, SHARDS, Scheme};
use crate::replication::Checksum;
use crate::sql::quote;
use crate::txn::cluster_snapshot::Reader;

/// Waits of half a second for DDL to release a table whose definition is to be printed.
const SCHEMA_ATTEMPTS: usize = 120;

/// Home's word on where rows belong.
pub struct Map {
    /// Each shard's machine id.
    pub owners: Vec<i32>,
    /// The shards that a machine, by id, may hold without owning them.
    pub moving: HashSet<(i32, usize)>,
    /// Machines that get no statements any more, so their copies are stale.
    pub leaving: Vec<i32>,
}

impl Map {
    pub async fn read(home: &Reader) -> Result<Self> {
        let query = "SELECT ARRAY(SELECT machine_id FROM keyway.shard ORDER BY number),
                            ARRAY(SELECT id FROM keyway.machine WHERE state = 'leaving'),
                            to_regclass('keyway.foreign_shards') IS NOT NULL";
        let row = home.query_one(query, &[]).await?;
        let mut map = Self { owners: row.try_get(0)?, leaving: row.try_get(1)?, moving: HashSet::new() };
        if map.owners.len() != SHARDS {
            return Err(Error::internal(format!("the map on home has {} shards, not {SHARDS}", map.owners.len())));
        }
        if row.try_get(2)? {
            for row in home.query("SELECT machine_id, shard FROM keyway.foreign_shards", &[]).await? {
                map.moving.insert((row.try_get(0)?, row.try_get::<_, i32>(1)? as usize));
            }
        }
        Ok(map)
    }
}

pub struct Survey {
    pub id: i32,
    pub name: String,
    pub is_home: bool,
    pub major_version: i32,
    /// Whether DDL that is in no transaction, such as CREATE INDEX CONCURRENTLY, is running.
    pub is_indexing: bool,
    /// The bitmap that its guards read.
    pub owned: Vec<u8>,
    /// By kind and name.
    pub schema: BTreeMap<(String, String), Definition>,
    /// A table, and what is wrong with its guards.
    pub guard_faults: Vec<(String, String)>,
    pub tables: BTreeMap<String, Result<Contents>>,
}

pub struct Definition {
    /// The name of the table that it is part of.
    pub table: Option<String>,
    pub facts: String,
    /// What Postgres printed, which differs between its versions.
    pub printed: String,
}

pub enum Contents {
    Sharded(Strays),
    Reference(Checksum),
    /// The number of rows off home. Those on home aren't read.
    Plain(u64),
}

#[derive(Default)]
pub struct Strays {
    pub null_keys: u64,
    pub rows: u64,
    /// One of their keys, and its shard.
    pub example: Option<(String, usize)>,
}

impl Survey {
    pub async fn take(reader: &Reader, map: &Map, skipped: &HashSet<String>) -> Result<Self> {
        let query = r"SELECT keyway.at_home(), current_setting('server_version_num')::int / 10000, keyway.owned_shards(),
                             EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND state = 'active'
                                     AND query ~* '\mindex\s+concurrently\M|\mreindex\M')";
        let row = reader.query_one(query, &[]).await?;
        let mut survey = Self {
            id: reader.id,
            name: reader.name.clone(),
            is_home: row.try_get(0)?,
            major_version: row.try_get(1)?,
            owned: row.try_get(2)?,
            is_indexing: row.try_get(3)?,
            schema: schema(reader).await?,
            guard_faults: Vec::new(),
            tables: BTreeMap::new(),
        };
        for row in reader.query("SELECT * FROM keyway.guard_faults() ORDER BY 1, 2", &[]).await? {
            survey.guard_faults.push((row.try_get(0)?, row.try_get(1)?));
        }
        let allowed: Vec<bool> = (0..SHARDS)
            .map(|shard| map.owners[shard] == reader.id || map.moving.contains(&(reader.id, shard)))
            .collect();
        let tables = "SELECT format('%I.%I', t.schema_name, t.table_name), kind, key_columns::text[], scheme::text
                      FROM keyway.user_relation t LEFT JOIN keyway.binding b ON b.relation::oid = t.relation WHERE relkind = 'r'
                      UNION ALL
                      SELECT relation::text, 'sharded', key_columns, scheme::text FROM keyway.placed
                      WHERE relation = 'keyway.index_entry'::regclass ORDER BY 1";
        for row in reader.query(tables, &[]).await? {
            let table: String = row.try_get(0)?;
            if skipped.contains(&table) {
                continue;
            }
            let scheme = row.try_get::<_, Option<&str>>(3)?.and_then(|json| serde_json::from_str(json).ok());
            let contents = match (row.try_get(1)?, scheme) {
                (None, _) if survey.is_home => Ok(Contents::Plain(0)),
                (None, _) => checksum(reader, &table).await.map(|checksum| Contents::Plain(checksum.rows)),
                (Some("reference"), _) => checksum(reader, &table).await.map(Contents::Reference),
                (_, Some(scheme)) => {
                    strays(reader, &table, row.try_get(2)?, &scheme, &allowed).await.map(Contents::Sharded)
                }
                (_, None) => Err(Error::internal("its key is of an unknown kind")),
            };
            reader.unlock().await?;
            survey.tables.insert(table, contents);
        }
        Ok(survey)
    }
}

async fn schema(reader: &Reader) -> Result<BTreeMap<(String, String), Definition>> {
    let mut attempts = 1..SCHEMA_ATTEMPTS;
    let rows = loop {
        // Printing locks one table after another. Giving way before Postgres looks for a deadlock spares the DDL.
        reader.batch_execute("SET LOCAL lock_timeout = '500ms'").await?;
        let outcome = reader.query("SELECT * FROM keyway.schema_items()", &[]).await;
        reader.unlock().await?;
        match outcome {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) && attempts.next().is_some() => {}
            outcome => break outcome?,
        }
    };
    let item = |row: tokio_postgres::Row| {
        let text = |column| row.try_get::<_, Option<String>>(column).map(Option::unwrap_or_default);
        Ok(((text(0)?, text(1)?), Definition { table: row.try_get(2)?, facts: text(3)?, printed: text(4)? }))
    };
    rows.into_iter().map(item).collect()
}

async fn checksum(reader: &Reader, table: &str) -> Result<Checksum> {
    // Postgres sends each row in a message of its own.
    Ok(Checksum::of(reader.copy_out(&format!("COPY {table} TO STDOUT")).await?).await?)
}

/// Each value is given as a bytea, and so as it was sent. No column may be named twice.
pub async fn copy_columns(reader: &Reader, table: &str, columns: &[String]) -> Result<BinaryCopyOutStream> {
    let list = columns.iter().map(|name| quote::name(name)).collect::<Vec<_>>().join(", ");
    let stream = reader.copy_out(&format!("COPY {table} ({list}) TO STDOUT (FORMAT binary)")).await?;
    Ok(BinaryCopyOutStream::new(stream, &vec![Type::BYTEA; columns.len()]))
}

async fn strays(reader: &Reader, table: &str, key: Vec<String>, scheme: &Scheme, allowed: &[bool]) -> Result<Strays> {
    let mut rows = pin!(copy_columns(reader, table, &key).await?);
    let mut strays = Strays::default();
    while let Some(row) = rows.try_next().await? {
        let mut parts = Vec::new();
        for (at, kind) in scheme.kinds.iter().enumerate() {
            match row.try_get::<Option<&[u8]>>(at)?.map_or(KeyValue::Null, |bytes| kind.read_binary(bytes)) {
                KeyValue::Key(part) => parts.push(part),
                KeyValue::Null => {}
                KeyValue::Unknown => {
                    return Err(Error::internal(format!("its key {} is not of the rule's type", key.join(", "))));
                }
            }
        }
        let shard = if parts.len() == key.len() { scheme.shard(&parts) } else { scheme.shard_of_row([KeyValue::Null]) };
        match shard.map(|shard| shard.number()) {
            None => strays.null_keys += 1,
            Some(shard) if allowed[shard] => {}
            Some(shard) => {
                strays.rows += 1;
                strays.example.get_or_insert_with(|| {
                    (parts.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "), shard)
                });
            }
        }
    }
    Ok(strays)
}
