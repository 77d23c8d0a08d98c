//! Applying the source's changes to the cluster, several of its transactions in each of ours.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use bytesize::ByteSize;
use tokio::time::{Instant, timeout_at};

use super::Import;
use super::copy::SAY_EVERY;
use super::pending::{MAX_BYTES, Pending};
use super::schema::schema_changed;
use super::source::ImportedTable;
use crate::backend::Conn;
use crate::error::{Error, Result, code};
use crate::ops::queries::text;
use crate::pause;
use crate::replication::pgoutput::{Change, Datum, Message, Row};
use crate::replication::{column_list, keep_up, queue, settle, stream};
use crate::wire::row;

const BATCH_TIME: Duration = Duration::from_millis(100);
/// The cluster has caught up when it takes no longer than this to apply what came in meanwhile.
const SHORT_LAG: Duration = Duration::from_millis(500);

pub struct Follower<'a> {
    stream: Conn,
    tables: &'a [ImportedTable],
    /// Each with the position before which its table's copy has the commits.
    pending: HashMap<u32, (Pending<'a>, u64)>,
    pending_bytes: usize,
    /// Where the commit lies of the transaction that is being read.
    current: Option<u64>,
    /// Set while the cluster has a transaction open, with when it should end.
    batch_end: Option<Instant>,
    said_at: Instant,
}

impl<'a> Follower<'a> {
    pub async fn start(import: &Import<'_>, tables: &'a [ImportedTable]) -> Result<Self> {
        let (mut stream, name) = (import.replication().await?, &import.progress.name);
        // A killed run's sender may not have noticed yet.
        let end_other = format!(
            "SELECT pg_terminate_backend(active_pid, 10000) FROM pg_catalog.pg_replication_slots WHERE slot_name = '{name}'"
        );
        stream.run(&end_other).await?;
        stream::start(&mut stream, name, name);
        Ok(Self {
            stream,
            tables,
            pending: HashMap::new(),
            pending_bytes: 0,
            current: None,
            batch_end: None,
            said_at: Instant::now(),
        })
    }

    pub async fn catch_up(&mut self, import: &mut Import<'_>) -> Result<()> {
        loop {
            let (start, mark) = (Instant::now(), import.mark().await?);
            self.apply_before(import, mark).await?;
            if start.elapsed() < SHORT_LAG {
                return Ok(());
            }
        }
    }

    async fn next(&mut self) -> Result<Bytes> {
        stream::next(&mut self.stream, code::CONNECTION_FAILURE).await
    }

    /// Applies every commit before this position, and none after it. One must follow.
    pub async fn apply_before(&mut self, import: &mut Import<'_>, end: u64) -> Result<()> {
        while self.current.is_none_or(|commit| commit < end) {
            let deadline = self.batch_end.filter(|_| self.current.is_none()).unwrap_or(Instant::now() + SAY_EVERY);
            if let Some(body) = timeout_at(deadline, self.next()).await.ok().transpose()? {
                let message = Message::read(&body)?;
                if matches!(message.change, Change::Other) && self.current.is_none() && self.batch_end.is_none() {
                    // Nothing is under way, so the source may forget what it has read for other tables.
                    stream::confirm(&mut self.stream, message.position);
                }
                self.apply(import, message.change).await?;
            }
            if self.current.is_none() && self.batch_end.is_some_and(|end| end <= Instant::now()) {
                self.commit(import).await?;
            }
            if self.pending_bytes > MAX_BYTES {
                self.write(&mut import.cluster).await?;
            }
            keep_up(&mut import.cluster).await?;
            if self.said_at.elapsed() > SAY_EVERY {
                self.say_lag(import).await?;
            }
        }
        self.commit(import).await
    }

    /// Whether any row was changed between where it has stopped and a later mark. It can't go on after this.
    pub async fn finds_changes_before(&mut self, mark: u64) -> Result<bool> {
        loop {
            match Message::read(&self.next().await?)?.change {
                Change::Begin { commit } if commit >= mark => return Ok(false),
                Change::Insert { .. } | Change::Update { .. } | Change::Delete { .. } | Change::Truncate { .. } => {
                    return Ok(true);
                }
                _ => {}
            }
        }
    }

    async fn say_lag(&mut self, import: &mut Import<'_>) -> Result<()> {
        let lag = format!(
            "SELECT greatest(pg_current_wal_lsn() - confirmed_flush_lsn, 0)::int8 FROM pg_catalog.pg_replication_slots WHERE slot_name = '{}'",
            import.progress.name
        );
        let lag = ByteSize(text(&mut import.source, &lag).await?.parse().unwrap_or(0));
        (import.request.say)(&format!("Applying changes, {lag} of the source's log behind."));
        self.said_at = Instant::now();
        Ok(())
    }

    async fn write(&mut self, cluster: &mut Conn) -> Result<()> {
        for (pending, _) in self.pending.values_mut() {
            pending.write(cluster).await?;
        }
        self.pending_bytes = 0;
        settle(cluster).await
    }

    /// Between the source's transactions. The source is told only of what the cluster has committed.
    async fn commit(&mut self, Import { cluster, progress, .. }: &mut Import<'_>) -> Result<()> {
        if self.batch_end.take().is_some() {
            self.write(cluster).await?;
            progress.commit(cluster).await?;
            pause::at("import-applied").await;
            stream::confirm(&mut self.stream, progress.applied);
        }
        Ok(())
    }

    async fn apply(&mut self, Import { cluster, progress, .. }: &mut Import<'_>, change: Change<'_>) -> Result<()> {
        let tables = match &change {
            Change::Begin { commit } => {
                self.current = Some(*commit);
                return Ok(());
            }
            Change::Commit { end } => {
                (self.current, progress.applied) = (None, progress.applied.max(*end));
                return Ok(());
            }
            Change::Describe { table: oid, columns } => {
                // A partition's root is described along with it.
                let Some(table) = self.tables.iter().find(|table| table.oid == *oid) else { return Ok(()) };
                let is_same = table.columns.iter().map(|column| column.name.as_bytes()).eq(columns.iter().copied());
                let copied_at = progress.copied.get(&table.name).filter(|_| is_same).ok_or_else(schema_changed)?;
                self.pending.entry(*oid).or_insert_with(|| (Pending::new(table), *copied_at));
                return Ok(());
            }
            Change::Insert { table, .. } | Change::Update { table, .. } | Change::Delete { table, .. } => {
                std::slice::from_ref(table)
            }
            Change::Truncate { tables } => tables,
            Change::Marker(_) | Change::Other => return Ok(()),
        };
        for oid in tables {
            let (pending, copied_at) = self.pending.get_mut(oid).ok_or_else(schema_changed)?;
            // The source sends again what it was not told had been applied.
            if self.current < Some(progress.applied.max(*copied_at)) {
                continue;
            }
            if self.batch_end.is_none() {
                cluster.run("BEGIN").await?;
                self.batch_end = Some(Instant::now() + BATCH_TIME);
            }
            let table = pending.table;
            let is_whole = |row: &Row<'_>| row.len() == table.columns.len();
            match &change {
                Change::Insert { new, .. } if is_whole(new) => self.pending_bytes += pending.insert(new),
                Change::Delete { old, .. } if is_whole(old) => self.pending_bytes += pending.delete(old),
                Change::Update { old, new, .. } if is_whole(new) && old.iter().all(is_whole) => {
                    self.pending_bytes += update(cluster, pending, old.as_ref().unwrap_or(new), new).await?;
                }
                Change::Truncate { .. } => {
                    pending.clear();
                    queue(cluster, None, &format!("DELETE FROM ONLY {}", table.name), []);
                }
                _ => return Err(schema_changed()),
            }
        }
        Ok(())
    }
}

/// The log leaves out a large value that hasn't changed, so it is taken from the row itself.
async fn update(cluster: &mut Conn, pending: &mut Pending<'_>, old: &Row<'_>, new: &Row<'_>) -> Result<usize> {
    let (Pending { table, applier, .. }, mut stored) = (&*pending, pending.find(old).unwrap_or_default());
    if new.contains(&Datum::Unchanged) && stored.is_empty() {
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
    Ok(pending.delete(old) + pending.insert(&new))
}
