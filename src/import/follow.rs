//! Applying the source's changes to the cluster, several of its transactions in each of ours.

use std::collections::HashMap;
use std::future::poll_fn;
use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::{Instant, timeout_at};

use super::copy::SAY_EVERY;
use super::progress::Progress;
use super::schema::schema_changed;
use super::source::Table;
use super::{Import, text};
use crate::backend::{Conn, StatementKey};
use crate::error::{Error, Result, code};
use crate::moves::changes::{self, Change, Datum, Message, Row};
use crate::pause;
use crate::sql::quote;
use crate::wire::request::{self, Value};
use crate::wire::{put_body, row};

const BATCH_BYTES: usize = 256 << 10;
const BATCH_TIME: Duration = Duration::from_millis(100);
/// The cluster has caught up when it takes no longer than this to apply what came in meanwhile.
const SHORT_LAG: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub enum Until {
    /// Every commit before this position has been applied, and none after it. One must follow.
    Position(u64),
    CaughtUp,
    Stopped,
}

pub struct Follower<'a> {
    stream: Conn,
    tables: &'a [Table],
    appliers: HashMap<u32, Applier<'a>>,
    /// Where the commit lies of the transaction that is being read.
    current: Option<u64>,
    /// Set while the cluster has a transaction open, with when it should end.
    batch_end: Option<Instant>,
    said_at: Instant,
}

/// One table's statements. An update is a delete and an insert, which also serves for a row that changes its key.
struct Applier<'a> {
    table: &'a Table,
    key: Vec<usize>,
    /// The columns that a row is found by.
    lookup: Vec<usize>,
    insert: String,
    /// What follows FROM, for one row.
    same_row: String,
    /// Its copy has the commits before this position.
    copied_at: u64,
}

fn value<'r>(datum: &'r Datum<'_>) -> Value<'r> {
    if let Datum::Text(text) = datum { Value::text(text) } else { Value::NULL }
}

impl<'a> Applier<'a> {
    fn new(table: &'a Table, copied_at: u64) -> Self {
        let Table { name, columns, .. } = table;
        let key: Vec<usize> = (0..columns.len()).filter(|&at| table.key.contains(&columns[at].name)).collect();
        let is_unique = columns.iter().any(|column| column.identifies);
        let lookup: Vec<usize> = (0..columns.len()).filter(|&at| !is_unique || columns[at].identifies).collect();
        let equality = |(number, &at): (usize, &usize)| match quote::name(&columns[at].name) {
            own if is_unique || key.contains(&at) => format!("{own} = ${number}"),
            // Not every type has an equality, and some equalities ignore differences.
            own => format!(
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
        Self { table, key, lookup, insert, same_row, copied_at }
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

    fn insert(&self, cluster: &mut Conn, new: &Row<'_>) -> Result<()> {
        if self.key.iter().any(|&at| new[at] == Datum::Null) {
            return Err(Error::new(code::NOT_NULL_VIOLATION, format!("a row with no shard key was written to table {}", self.table.name))
                .hint("Make the column NOT NULL on the source. Then end this import with --abort, empty the cluster, and start again."));
        }
        self.send(cluster, 0, &self.insert, &new.iter().map(value).collect::<Vec<_>>());
        Ok(())
    }

    fn identity<'r>(&self, old: &'r Row<'_>) -> Vec<Value<'r>> {
        self.lookup.iter().map(|&at| value(&old[at])).collect()
    }

    fn delete(&self, cluster: &mut Conn, old: &Row<'_>) {
        self.send(cluster, 1, &format!("DELETE FROM {}", self.same_row), &self.identity(old));
    }

    async fn update(&self, cluster: &mut Conn, old: Option<Row<'_>>, new: Row<'_>) -> Result<()> {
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
        self.insert(cluster, &new)
    }
}

impl<'a> Follower<'a> {
    pub async fn start(import: &Import<'_>, progress: &Progress, tables: &'a [Table]) -> Result<Self> {
        let (mut stream, name) = (import.replication().await?, &progress.name);
        // A killed run's sender may not have noticed yet.
        let end_other = format!(
            "SELECT pg_terminate_backend(active_pid, 10000) FROM pg_catalog.pg_replication_slots WHERE slot_name = '{name}'"
        );
        stream.run(&end_other).await?;
        let options = format!("proto_version '1', publication_names '{name}', messages 'true'");
        stream.query(format!("START_REPLICATION SLOT {name} LOGICAL 0/0 ({options})").as_bytes());
        Ok(Self { stream, tables, appliers: HashMap::new(), current: None, batch_end: None, said_at: Instant::now() })
    }

    pub async fn run(&mut self, import: &mut Import<'_>, progress: &mut Progress, until: Until) -> Result<()> {
        match until {
            Until::Position(position) => self.apply_before(import, progress, position).await,
            Until::Stopped => self.apply_before(import, progress, u64::MAX).await,
            Until::CaughtUp => loop {
                let (start, mark) = (Instant::now(), import.mark().await?);
                self.apply_before(import, progress, mark).await?;
                if start.elapsed() < SHORT_LAG {
                    return Ok(());
                }
            },
        }
    }

    async fn apply_before(&mut self, import: &mut Import<'_>, progress: &mut Progress, end: u64) -> Result<()> {
        while self.current.is_none_or(|commit| commit < end) {
            let deadline = self.batch_end.filter(|_| self.current.is_none()).unwrap_or(Instant::now() + SAY_EVERY);
            let frame = timeout_at(deadline, poll_fn(|cx| self.stream.poll_reply(cx))).await.ok().transpose()?;
            match frame {
                Some(frame) if frame.tag == b'd' => {
                    let message = Message::read(&frame.body)?;
                    if matches!(message.change, Change::Other) && self.current.is_none() && self.batch_end.is_none() {
                        // Nothing is under way, so the source may forget what it has read for other tables.
                        put_body(&mut self.stream.link.output, b'd', &changes::feedback(message.position));
                    }
                    self.apply(&mut import.cluster, progress, message.change).await?;
                }
                Some(frame) if matches!(frame.tag, b'c' | b'C' | b'Z') => {
                    return Err(Error::new(code::CONNECTION_FAILURE, "the source ended its stream of changes"));
                }
                _ => {}
            }
            if self.current.is_none() && self.batch_end.is_some_and(|end| end <= Instant::now()) {
                self.commit(&mut import.cluster, progress).await?;
            } else if import.cluster.link.output.len() > BATCH_BYTES {
                import.cluster.sync();
                import.cluster.finish().await?;
            }
            if self.said_at.elapsed() > SAY_EVERY {
                self.say_lag(import, progress).await?;
            }
        }
        self.commit(&mut import.cluster, progress).await
    }

    /// Whether any row was changed between where it has stopped and a later mark. It can't go on after this.
    pub async fn finds_changes_before(&mut self, mark: u64) -> Result<bool> {
        loop {
            let frame = poll_fn(|cx| self.stream.poll_reply(cx)).await?;
            match Message::read(&frame.body)?.change {
                Change::Begin { commit } if commit >= mark => return Ok(false),
                Change::Insert { .. } | Change::Update { .. } | Change::Delete { .. } | Change::Truncate { .. } => {
                    return Ok(true);
                }
                _ => {}
            }
        }
    }

    async fn say_lag(&mut self, import: &mut Import<'_>, progress: &Progress) -> Result<()> {
        let lag = format!(
            "SELECT greatest(pg_current_wal_lsn() - confirmed_flush_lsn, 0)::int8 FROM pg_catalog.pg_replication_slots WHERE slot_name = '{}'",
            progress.name
        );
        let lag = ByteSize(text(&mut import.source, &lag).await?.parse().unwrap_or(0));
        (import.request.say)(&format!("Applying changes, {lag} of the source's log behind."));
        self.said_at = Instant::now();
        Ok(())
    }

    /// Between the source's transactions. The source is told only of what the cluster has committed.
    async fn commit(&mut self, cluster: &mut Conn, progress: &Progress) -> Result<()> {
        if self.batch_end.take().is_some() {
            cluster.sync();
            cluster.finish().await?;
            progress.commit(cluster).await?;
            pause::at("import-applied").await;
            put_body(&mut self.stream.link.output, b'd', &changes::feedback(progress.applied));
        }
        Ok(())
    }

    async fn apply(&mut self, cluster: &mut Conn, progress: &mut Progress, change: Change<'_>) -> Result<()> {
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
                self.appliers.insert(*oid, Applier::new(table, *copied_at));
                return Ok(());
            }
            Change::Insert { table, .. } | Change::Update { table, .. } | Change::Delete { table, .. } => {
                std::slice::from_ref(table)
            }
            Change::Truncate { tables } => tables,
            Change::Marker(_) | Change::Other => return Ok(()),
        };
        for table in tables {
            let applier = self.appliers.get(table).ok_or_else(schema_changed)?;
            // The source sends again what it was not told had been applied.
            if self.current < Some(progress.applied.max(applier.copied_at)) {
                continue;
            }
            if self.batch_end.is_none() {
                cluster.run("BEGIN").await?;
                self.batch_end = Some(Instant::now() + BATCH_TIME);
            }
            let is_whole = |row: &Row<'_>| row.len() == applier.table.columns.len();
            match &change {
                Change::Insert { new, .. } if is_whole(new) => applier.insert(cluster, new)?,
                Change::Delete { old, .. } if is_whole(old) => applier.delete(cluster, old),
                Change::Update { old, new, .. } if is_whole(new) && old.iter().all(is_whole) => {
                    applier.update(cluster, old.clone(), new.clone()).await?;
                }
                Change::Truncate { .. } => {
                    applier.send(cluster, 3, &format!("DELETE FROM ONLY {}", applier.table.name), &[])
                }
                _ => return Err(schema_changed()),
            }
        }
        Ok(())
    }
}
