//! Whether a value of a unique index without the shard key is on two machines.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::pin::pin;

use foldhash::quality::FixedState;
use futures::TryStreamExt;
use tokio_postgres::Row;

use super::report::{Check, Report, counted};
use super::survey::{Map, copy_columns};
use crate::error::Result;
use crate::placement::KeyKind;
use crate::txn::cluster_snapshot::Reader;

/// At 16 bytes each. A larger table is read several times, for a part of its values each time.
const MAX_VALUES: u64 = 16 << 20;

/// Each index of plain columns that has all the rows of one table, with the kinds of its columns where they are those of keys.
const INDEXES: &str = "
    SELECT p.name, format('%I.%I', schema_name, table_name), ARRAY(SELECT k.name::text FROM unnest(keys) k),
           (SELECT jsonb_agg(keyway.key_kind(type::regtype)) FROM unnest(keys))::text
    FROM keyway.probed_index p JOIN keyway.binding USING (relation) JOIN pg_class c ON c.oid = relation
    WHERE relkind = 'r' AND predicate = 'true' AND (SELECT bool_and(k.name IS NOT NULL) FROM unnest(keys) k)
      AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = ANY (columns) AND attgenerated <> '')";

/// `readers` are all the machines, at one moment, with home first.
pub async fn find(readers: &[Reader], map: &Map, skipped: &HashSet<String>, report: &mut Report) -> Result<()> {
    let home = &readers[0];
    for index in home.query(INDEXES, &[]).await? {
        let (name, table): (&str, &str) = (index.try_get(0)?, index.try_get(1)?);
        if !map.moving.is_empty() {
            report.notes.push("Duplicates across machines are not looked for while a move is running.".into());
            break;
        }
        if skipped.contains(table) {
            continue;
        }
        if let (count @ 1.., sample) = duplicates(readers, &index).await? {
            let found = counted(count, "duplicate");
            let message = format!("unique index {name} has {found} across machines, such as ({sample})");
            report.add(Check::Index, &home.name, table, message);
        }
    }
    Ok(())
}

async fn duplicates(readers: &[Reader], index: &Row) -> Result<(u64, String)> {
    let (table, columns): (&str, Vec<String>) = (index.try_get(1)?, index.try_get(2)?);
    let kinds: Vec<Option<KeyKind>> = serde_json::from_str(index.try_get(3)?).unwrap_or_default();
    let (mut count, mut sample) = (0, String::new());
    let (counting, mut rows) = (format!("SELECT count(*) FROM ONLY {table}"), 0);
    for reader in readers {
        rows += reader.query_one(&counting, &[]).await?.try_get::<_, i64>(0)?.unsigned_abs();
    }
    let passes = rows.div_ceil(MAX_VALUES);
    for pass in 0..passes {
        let mut seen = HashSet::new();
        for reader in readers {
            let mut rows = pin!(copy_columns(reader, table, &columns).await?);
            while let Some(row) = rows.try_next().await? {
                let values = (0..columns.len()).map(|column| row.try_get::<&[u8]>(column).ok());
                let Some(values) = values.collect::<Option<Vec<_>>>() else { continue };
                let hash = [1, 2].map(|seed| FixedState::with_seed(seed).hash_one(&values));
                if hash[0] % passes == pass && !seen.insert(hash) {
                    let shown = |(bytes, kind): (&&[u8], &Option<KeyKind>)| {
                        Some((*kind)?.read_binary(bytes).known()?.to_string())
                    };
                    let shown = values.iter().zip(&kinds).map(|own| shown(own).unwrap_or_else(|| "?".to_owned()));
                    (count, sample) = (count + 1, shown.collect::<Vec<_>>().join(", "));
                }
            }
            reader.unlock().await?;
        }
    }
    Ok((count, sample))
}
