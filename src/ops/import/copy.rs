//! Copying the tables, each in a transaction of its own.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::Stream;
use indicatif::HumanCount;

use super::Import;
use super::source::ImportedTable;
use crate::backend::Conn;
use crate::error::Result;
use crate::pause;
use crate::replication::{CHUNK, copy_in, copy_out};

pub(super) const SAY_EVERY: Duration = Duration::from_secs(2);

impl Import<'_> {
    /// After a kill, the tables that are left get a later snapshot, and skip the changes that it has.
    pub(super) async fn copy(&mut self, tables: &[ImportedTable]) -> Result<()> {
        let left: Vec<&ImportedTable> =
            tables.iter().filter(|table| !self.progress.copied.contains_key(&table.name)).collect();
        if left.is_empty() {
            return Ok(());
        }
        let (mut snapshot, position) = self.snapshot().await?;
        for table in left {
            self.cluster.run("BEGIN").await?;
            let rows = self.copy_table(&mut snapshot, table).await?;
            pause::at("import-copying").await;
            self.progress.copied.insert(table.name.clone(), position);
            self.progress.commit(&mut self.cluster).await?;
            pause::at("import-copied-table").await;
            self.cluster.run(&format!("ANALYZE {}", table.name)).await?;
            (self.request.say)(&format!("Copied {}: {} rows.", table.name, HumanCount(rows)));
        }
        Ok(())
    }

    async fn copy_table(&mut self, snapshot: &mut Conn, table: &ImportedTable) -> Result<u64> {
        let (name, say, start) = (&table.name, self.request.say, Instant::now());
        let say_count = |rows: u64| {
            let [done, all, rate] =
                [rows, table.rows.max(rows), (rows as f64 / start.elapsed().as_secs_f64()) as u64].map(HumanCount);
            say(&format!("Copying {name}: {done} of about {all} rows, {rate} rows/s."));
        };
        load(&mut self.cluster, table, copy_out(snapshot, &table.copy_sql(name, "TO STDOUT")), say_count).await
    }
}

/// Gives the number of rows, and now and then tells `say_count` of those so far.
pub(super) async fn load(
    cluster: &mut Conn,
    table: &ImportedTable,
    rows: impl Stream<Item = Result<Bytes>>,
    say_count: impl Fn(u64),
) -> Result<u64> {
    let (mut count, mut said_at) = (0, Instant::now());
    let sent = async |rows, _| {
        count += rows as u64;
        if said_at.elapsed() > SAY_EVERY {
            say_count(count);
            said_at = Instant::now();
        }
    };
    Ok(copy_in(cluster, &table.copy_sql(&table.name, "FROM STDIN"), rows, CHUNK, sent).await?.rows)
}
