//! Copying the tables, each in a transaction of its own.

use std::time::{Duration, Instant};

use indicatif::HumanCount;

use super::Import;
use super::progress::Progress;
use super::source::ImportedTable;
use crate::backend::Conn;
use crate::error::Result;
use crate::pause;
use crate::replication::{CHUNK, CopyIn, column_list};

pub(super) const SAY_EVERY: Duration = Duration::from_secs(2);

impl Import<'_> {
    /// After a kill, the tables that are left get a later snapshot, and skip the changes that it has.
    pub(super) async fn copy(&mut self, progress: &mut Progress, tables: &[ImportedTable]) -> Result<()> {
        let left: Vec<&ImportedTable> =
            tables.iter().filter(|table| !progress.copied.contains_key(&table.name)).collect();
        if left.is_empty() {
            return Ok(());
        }
        let (mut snapshot, position) = self.snapshot().await?;
        for table in left {
            self.cluster.run("BEGIN").await?;
            let rows = self.copy_table(&mut snapshot, table).await?;
            pause::at("import-copying").await;
            progress.copied.insert(table.name.clone(), position);
            progress.commit(&mut self.cluster).await?;
            pause::at("import-copied-table").await;
            self.cluster.run(&format!("ANALYZE {}", table.name)).await?;
            (self.request.say)(&format!("Copied {}: {} rows.", table.name, HumanCount(rows)));
        }
        Ok(())
    }

    async fn copy_table(&mut self, snapshot: &mut Conn, table: &ImportedTable) -> Result<u64> {
        let (name, columns) = (&table.name, column_list(&table.columns));
        let mut copy = CopyIn::start(&mut self.cluster, &format!("COPY {name} ({columns}) FROM STDIN"), CHUNK).await?;
        snapshot.query(format!("COPY {name} ({columns}) TO STDOUT").as_bytes());
        let (start, mut said_at) = (Instant::now(), Instant::now());
        while snapshot.is_busy() {
            copy.fill_from(snapshot).await?;
            copy.flush().await?;
            let rows = copy.checksum.rows;
            if said_at.elapsed() > SAY_EVERY {
                let [done, all, rate] =
                    [rows, table.rows.max(rows), (rows as f64 / start.elapsed().as_secs_f64()) as u64].map(HumanCount);
                (self.request.say)(&format!("Copying {name}: {done} of about {all} rows, {rate} rows/s."));
                said_at = Instant::now();
            }
        }
        Ok(copy.finish().await?.rows)
    }
}
