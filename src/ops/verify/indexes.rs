//! Whether each global index has an entry for every value in its column, with that row's key, and no others.
//!
//! An entry and its row are mostly on different machines, so each side is summed over all of them.

use std::collections::{BTreeMap, HashSet};
use std::pin::pin;

use futures::TryStreamExt;
use futures::future::try_join_all;
use tokio_postgres::binary_copy::BinaryCopyOutStream;
use tokio_postgres::types::Type;

use super::report::{Check, Report, counted};
use super::survey::{Map, copy_columns};
use crate::error::{Error, Result};
use crate::placement::{Key, KeyKind};
use crate::replication::Checksum;
use crate::txn::cluster_snapshot::Reader;

struct Index {
    table: String,
    /// The indexed column, and then the key's.
    columns: Vec<String>,
    kinds: Vec<KeyKind>,
    /// COPY leaves out such a column, and a query could run the table owner's code as the control role.
    is_generated: bool,
}

/// `readers` are all the machines, at one moment, with home first.
pub async fn compare(readers: &[Reader], map: &Map, skipped: &HashSet<String>, report: &mut Report) -> Result<()> {
    let home = &readers[0];
    let indexes = list(home, skipped).await?;
    if !indexes.is_empty() && !map.moving.is_empty() {
        report.notes.push("Global indexes are not compared with their tables while a move is running.".into());
        return Ok(());
    }
    for (&id, index) in &indexes {
        let Index { table, columns, .. } = index;
        if index.is_generated {
            report
                .notes
                .push(format!("The global index on generated column {} of {table} was not compared.", columns[0]));
            continue;
        }
        let tally = async |reader| Ok::<_, Error>([rows(reader, id, index).await?, entries(reader, id, index).await?]);
        let tallies = try_join_all(readers.iter().map(tally)).await?;
        let [rows, entries] = [0, 1].map(|side| tallies.iter().map(|own| own[side]).sum::<Checksum>());
        if rows != entries {
            let how = match rows.rows == entries.rows {
                true => "it has other values or keys".to_owned(),
                false => format!("it has {}, and the table {}", counted(entries.rows, "value"), rows.rows),
            };
            let message = format!("the global index on column {} of table {table} is wrong: {how}", columns[0]);
            report.add(Check::Index, &home.name, table, message);
        }
    }
    Ok(())
}

async fn list(home: &Reader, skipped: &HashSet<String>) -> Result<BTreeMap<i32, Index>> {
    let query = "SELECT i.id, format('%I.%I', i.schema_name, i.table_name), (i.column_name || b.key_columns)::text[],
                        (to_jsonb(k.kind) || (b.scheme::jsonb -> 'kinds'))::text, a.attgenerated <> ''
                 FROM keyway.index_binding i JOIN keyway.binding b USING (relation)
                 JOIN pg_attribute a ON (a.attrelid, a.attnum) = (i.relation::oid, i.column_number)
                 JOIN keyway.key_type k ON k.type = a.atttypid";
    let mut indexes = BTreeMap::new();
    for row in home.query(query, &[]).await? {
        let kinds =
            serde_json::from_str(row.try_get(3)?).map_err(|_| Error::internal("a key is of an unknown kind"))?;
        let index = Index { table: row.try_get(1)?, columns: row.try_get(2)?, kinds, is_generated: row.try_get(4)? };
        if !skipped.contains(&index.table) {
            indexes.insert(row.try_get(0)?, index);
        }
    }
    Ok(indexes)
}

impl Index {
    /// A time is left out, since its entry has it in its writer's zone.
    fn add<'a>(&self, checksum: &mut Checksum, value: &str, key: impl Iterator<Item = Option<Key<'a>>>) {
        let parts = key.zip(&self.kinds[1..]).filter(|(_, kind)| !kind.is_time());
        checksum.add((value, parts.map(|(part, _)| part.map(|own| own.to_string())).collect::<Vec<_>>()));
    }
}

async fn rows(reader: &Reader, id: i32, index: &Index) -> Result<Checksum> {
    // The indexed column may be one of a compound key's.
    let mut distinct = index.columns.clone();
    distinct.sort();
    distinct.dedup();
    let (mut rows, mut checksum) = (pin!(copy_columns(reader, &index.table, &distinct).await?), Checksum::default());
    while let Some(row) = rows.try_next().await? {
        let bytes = |column: &String| row.try_get::<&[u8]>(distinct.binary_search(column).ok()?).ok();
        let mut parts =
            index.columns.iter().zip(&index.kinds).map(|(column, kind)| kind.read_binary(bytes(column)?).known());
        if let Some(value) = parts.next().flatten() {
            index.add(&mut checksum, &format!("{id}:{value}"), parts);
        }
    }
    reader.unlock().await.map(|()| checksum)
}

async fn entries(reader: &Reader, id: i32, index: &Index) -> Result<Checksum> {
    let query = format!("SELECT entry, key FROM keyway.index_entry WHERE entry >= '{id}:' AND entry < '{id};'");
    let stream = reader.copy_out(&format!("COPY ({query}) TO STDOUT (FORMAT binary)")).await?;
    let mut rows = pin!(BinaryCopyOutStream::new(stream, &[Type::TEXT, Type::TEXT_ARRAY]));
    let mut checksum = Checksum::default();
    while let Some(row) = rows.try_next().await? {
        let key: Vec<Option<&str>> = row.try_get(1)?;
        let parts = key.iter().zip(&index.kinds[1..]).map(|(text, kind)| kind.read_text((*text)?.as_bytes()).known());
        index.add(&mut checksum, row.try_get(0)?, parts);
    }
    reader.unlock().await.map(|()| checksum)
}
