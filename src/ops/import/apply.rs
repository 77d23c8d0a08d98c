//! Applying changes through a proxy, which takes many statements at a time.

use super::source::ImportedTable;
use crate::backend::Conn;
use crate::error::{Error, Result};
use crate::replication::pgoutput::{Datum, Row};
use crate::replication::{Applier, column_list, queue};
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

/// The log leaves out a large value that hasn't changed, so it is taken from the row itself.
pub async fn update(
    cluster: &mut Conn,
    table: &ImportedTable,
    applier: &Applier,
    old: &Row<'_>,
    new: &Row<'_>,
) -> Result<()> {
    let mut stored = bytes::Bytes::new();
    if new.contains(&Datum::Unchanged) {
        let read =
            format!("SELECT {} FROM ONLY {} WHERE {}", column_list(&table.columns), table.name, applier.same_row);
        queue(cluster, None, &read, applier.identity(old));
        cluster.sync();
        let missing =
            || Error::new("XX001", format!("the cluster lacks a row of table {} that was updated", table.name));
        stored = cluster.finish().await?.rows.pop().ok_or_else(missing)?;
    }
    let mut new = new.clone();
    for (datum, field) in new.iter_mut().zip(row::fields(&stored)).filter(|(datum, _)| **datum == Datum::Unchanged) {
        *datum = field.map_or(Datum::Null, Datum::Text);
    }
    applier.delete(cluster, old);
    applier.insert(cluster, &new);
    Ok(())
}
