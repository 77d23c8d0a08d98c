//! What one machine holds.
//!
//! Rows are read with COPY, which plans nothing. Planning a query can run the functions in a table's
//! indexes, and here they would have the control role's rights.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hasher};
use std::pin::pin;

use futures::TryStreamExt;
use tokio_postgres::binary_copy::BinaryCopyOutStream;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::moment::Reader;
use crate::error::{Error, Result};
use crate::placement::{KeyKind, KeyValue, SHARDS};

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
    Reference(Digest),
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

#[derive(Default, PartialEq)]
pub struct Digest {
    pub rows: u64,
    /// A sum, so that the order of the rows doesn't matter.
    hash: u64,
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
        let key_kinds =
            HashMap::from([("integer", KeyKind::Integer), ("text", KeyKind::Text), ("uuid", KeyKind::Uuid)]);
        let tables =
            "SELECT format('%I.%I', t.schema_name, t.table_name), kind, quote_ident(key_columns[1]), key_kinds[1]
                      FROM keyway.user_relation t LEFT JOIN keyway.binding b ON b.relation::oid = t.relation
                      WHERE relkind = 'r' ORDER BY 1";
        for row in reader.query(tables, &[]).await? {
            let table: String = row.try_get(0)?;
            if skipped.contains(&table) {
                continue;
            }
            let key_kind = row.try_get::<_, Option<&str>>(3)?.and_then(|kind| key_kinds.get(kind));
            let contents = match (row.try_get(1)?, key_kind) {
                (None, _) if survey.is_home => Ok(Contents::Plain(0)),
                (None, _) => digest(reader, &table).await.map(|digest| Contents::Plain(digest.rows)),
                (Some("reference"), _) => digest(reader, &table).await.map(Contents::Reference),
                (_, Some(&kind)) => {
                    strays(reader, &table, row.try_get(2)?, kind, &allowed).await.map(Contents::Sharded)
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

async fn digest(reader: &Reader, table: &str) -> Result<Digest> {
    let mut rows = pin!(reader.copy_out(&format!("COPY {table} TO STDOUT")).await?);
    let mut digest = Digest::default();
    // Postgres sends each row in a message of its own.
    while let Some(row) = rows.try_next().await? {
        let mut hasher = DefaultHasher::new();
        hasher.write(&row);
        digest = Digest { rows: digest.rows + 1, hash: digest.hash.wrapping_add(hasher.finish()) };
    }
    Ok(digest)
}

async fn strays(reader: &Reader, table: &str, column: &str, kind: KeyKind, allowed: &[bool]) -> Result<Strays> {
    let stream = reader.copy_out(&format!("COPY {table} ({column}) TO STDOUT (FORMAT binary)")).await?;
    // As a bytea, any value comes as it was sent.
    let mut rows = pin!(BinaryCopyOutStream::new(stream, &[Type::BYTEA]));
    let mut strays = Strays::default();
    while let Some(row) = rows.try_next().await? {
        match row.try_get::<Option<&[u8]>>(0)?.map_or(KeyValue::Null, |bytes| kind.read_binary(bytes)) {
            KeyValue::Null => strays.null_keys += 1,
            KeyValue::Key(key) if allowed[key.shard().number()] => {}
            KeyValue::Key(key) => {
                strays.rows += 1;
                strays.example.get_or_insert_with(|| (key.to_string(), key.shard().number()));
            }
            KeyValue::Unknown => return Err(Error::internal(format!("its key {column} is not of the rule's type"))),
        }
    }
    Ok(strays)
}
