//! One mover's attempt at a move: its place in the catalog, its progress, and its connections.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_postgres::types::Type;

use super::barrier::{Fences, Roll};
use super::tables::MovedTable;
use super::{CONTROL_LIMIT, Mover, RENEW_EVERY, shard_set, with_id};
use crate::backend::{self, Conn};
use crate::catalog::{self, Machine};
use crate::error::{Error, Result, code};
use crate::placement::ShardSet;
use crate::replication;

/// The SQLSTATE of a failure that another attempt may not meet.
pub const AGAIN: &str = code::SERIALIZATION_FAILURE;

/// The turn is over: the move was cancelled or taken over, or its hold was released.
pub const SUPERSEDED: &str = "55006";

/// Postgres's own limit on a row.
const MAX_FRAME: usize = 1 << 30;

const SETTINGS: &[(&str, &str)] = &[
    // With `pg_keyway` on it, no policy hides a row.
    ("search_path", "pg_catalog, public, pg_keyway, pg_temp"),
    ("row_security", "on"),
    ("quote_all_identifiers", "off"),
    ("client_connection_check_interval", "1s"),
    ("wal_sender_timeout", "60s"),
    ("max_parallel_workers_per_gather", "0"),
    ("jit", "off"),
    // The commits that matter wait for the disk, on behalf of all before them.
    ("synchronous_commit", "off"),
];

/// Stored with the move, for whoever watches it.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Progress {
    pub rows_expected: u64,
    pub rows_copied: u64,
    pub bytes_copied: u64,
    pub copy_seconds: f64,
    pub holds: u32,
    pub longest_hold_ms: f64,
}

/// One attempt at what is left of a move.
pub struct Turn<'a> {
    pub mover: &'a Mover,
    pub id: i64,
    pub number: i32,
    pub source: Machine,
    pub target: Machine,
    pub shards: ShardSet,
    /// Bytes a second.
    pub rate: Option<u64>,
    pub state: String,
    pub barrier: i64,
    pub machines: Vec<Machine>,
    fences: Fences,
    progress: Mutex<Progress>,
    copying_since: Mutex<Option<Instant>>,
}

impl<'a> Turn<'a> {
    pub async fn begin(mover: &'a Mover, id: i64, last_error: Option<&Error>) -> Result<Option<Self>> {
        let (machines, last_error) = (mover.machines().await?, last_error.map(Error::to_string));
        let next = "SELECT *, progress::text AS so_far FROM keyway.next_turn($1, $2, $3)";
        let Some(row) = mover.home().await?.query_opt(next, &[&id, &mover.name, &last_error]).await? else {
            return Ok(None);
        };
        Ok(Some(Self {
            mover,
            id,
            number: row.try_get("turn")?,
            source: with_id(&machines, row.try_get("source_id")?)?.clone(),
            target: with_id(&machines, row.try_get("target_id")?)?.clone(),
            shards: shard_set(row.try_get("shards")?),
            rate: row.try_get::<_, Option<i64>>("rate")?.map(i64::unsigned_abs),
            state: row.try_get("state")?,
            barrier: row.try_get("barrier")?,
            machines,
            fences: Fences::default(),
            progress: Mutex::new(serde_json::from_str(row.try_get("so_far")?).unwrap_or_default()),
            copying_since: Mutex::default(),
        }))
    }

    /// Such a move has no shards, and takes the plain tables.
    pub fn is_of_home(&self) -> bool {
        self.shards.is_empty()
    }

    pub async fn tables_on(&self, machine: &Machine) -> Result<Vec<MovedTable>> {
        MovedTable::list(machine, self.is_of_home()).await
    }

    pub fn publication(&self) -> String {
        format!("keyway_move_{}", self.id)
    }

    pub fn slot(&self) -> String {
        format!("{}{}", self.label(), self.number)
    }

    pub fn note(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.progress.lock());
    }

    /// Gives the barrier of the new state.
    pub async fn advance(&self, from: &[&str], to: &str, hold: Option<Duration>) -> Result<i64> {
        self.step(from, to, hold, None).await
    }

    pub async fn step(&self, from: &[&str], to: &str, hold: Option<Duration>, error: Option<&str>) -> Result<i64> {
        let (home, seconds) = (self.mover.home().await?, hold.map(|hold| hold.as_secs_f64()));
        let values = [
            (&self.id as _, Type::INT8),
            (&self.number as _, Type::INT4),
            (&from as _, Type::TEXT_ARRAY),
            (&to as _, Type::TEXT),
            (&seconds as _, Type::FLOAT8),
            (&error as _, Type::TEXT),
        ];
        // This reads to the end of the reply, so the step has committed.
        let row = home.query_typed_one("SELECT keyway.advance_move($1, $2, $3, $4, $5, $6)", &values).await?;
        row.try_get::<_, Option<i64>>(0)?.ok_or_else(superseded)
    }

    pub async fn pass(&self, barrier: i64) -> Result<()> {
        // A proxy that has been cut off must not go on as if home had stayed.
        let fenced = if self.is_of_home() { self.machines.iter().collect() } else { vec![&self.source, &self.target] };
        self.fences.wait(self.mover, barrier, &fenced).await
    }

    pub async fn begin_copy(&self, tables: &[MovedTable]) -> Result<()> {
        let owned = "SELECT greatest(count(*), 1) FROM keyway.shard WHERE machine_id = $1";
        let owned: i64 = self.mover.home().await?.query_one_scalar(owned, &[&self.source.id]).await?;
        let all = tables.iter().map(|table| table.rows).sum::<u64>();
        let rows_expected = if self.is_of_home() { all } else { all * self.shards.len() as u64 / owned as u64 };
        self.note(|own| *own = Progress { rows_expected, rows_copied: 0, bytes_copied: 0, copy_seconds: 0.0, ..*own });
        self.advance(&["preparing"], "copying", None).await?;
        *self.copying_since.lock() = Some(Instant::now());
        Ok(())
    }

    pub fn stop_clock(&self) {
        if let Some(since) = self.copying_since.lock().take() {
            self.note(|own| (own.copy_seconds, own.rows_expected) = (since.elapsed().as_secs_f64(), own.rows_copied));
        }
    }

    pub async fn report(&self) -> Result<()> {
        if let Some(since) = *self.copying_since.lock() {
            self.note(|progress| progress.copy_seconds = since.elapsed().as_secs_f64());
        }
        let progress = serde_json::to_string(&*self.progress.lock()).unwrap_or_default();
        let report = "UPDATE keyway.move SET progress = $3::text::jsonb WHERE id = $1 AND turn = $2";
        let report = async || {
            Ok::<_, Error>(self.mover.home().await?.execute(report, &[&self.id, &self.number, &progress]).await? > 0)
        };
        // The move's own row may have gone to the new home.
        let is_own = report().await? || self.is_of_home() && self.mover.machines().await.and(report().await)?;
        if is_own { Ok(()) } else { Err(superseded()) }
    }

    /// Runs beside the steps, and ends them when the turn is over or the source keeps too much WAL.
    pub async fn watch(&self) -> Result<Infallible> {
        let minding = async {
            loop {
                sleep(RENEW_EVERY).await;
                match self.report().await {
                    // A copy needn't start over because home was away.
                    Err(error) if !catalog::is_outage(&error) => return Err(error),
                    _ if self.state == "preparing" => self.check_machines().await?,
                    _ => {}
                }
            }
        };
        // What a silent proxy left open, on any machine, may be what the move is waiting for.
        let fencing = async {
            // Not the barriers' own record: this roll call spares proxies that a barrier may have passed over.
            let fences = Fences::default();
            loop {
                sleep(RENEW_EVERY).await;
                if let Ok(roll) = Roll::call(self.mover, self.barrier).await {
                    join_all(self.machines.iter().map(|machine| fences.raise(machine, &roll))).await;
                }
            }
        };
        tokio::select! {
            outcome = minding => outcome,
            never = fencing => never,
        }
    }

    async fn check_machines(&self) -> Result<()> {
        let kept = "SELECT coalesce(max(pg_current_wal_lsn() - restart_lsn), 0)::int8 FROM pg_replication_slots
                    WHERE slot_name = $1";
        let (source, limit) = (self.source.control(CONTROL_LIMIT).await?, self.mover.config().moves.max_wal as u64);
        let kept: i64 = source.query_typed_one(kept, &[(&self.slot(), Type::TEXT)]).await?.try_get(0)?;
        if kept > 0 && kept.unsigned_abs() > limit {
            return Err(Error::new(
                code::LIMIT_EXCEEDED,
                format!("the move kept over {} of WAL on its source", ByteSize(limit)),
            )
            .hint("Move fewer shards at a time, or raise moves.rate or moves.max_wal."));
        }
        // A target that has stopped answering would otherwise hold the copy up for ever.
        Ok(self.target.control(CONTROL_LIMIT).await?.batch_execute("").await?)
    }

    /// What the names of all this move's connections, and its slots, start with.
    pub fn label(&self) -> String {
        format!("keyway_{}_{}_", self.mover.members.cluster, self.id)
    }

    /// The first statement of a transaction that writes.
    pub fn check_sql(&self) -> String {
        format!("SELECT keyway.check_claim({}, {})", self.id, self.number)
    }

    pub async fn connect(&self, machine: &Machine, replication: bool) -> Result<Conn> {
        let name = self.slot();
        let own = [("application_name", name.as_str()), ("replication", if replication { "database" } else { "off" })];
        let settings = [replication::SETTINGS, SETTINGS, &own].concat();
        let mut conn =
            backend::connect_unadmitted(&machine.dialer, &self.mover.config().control, &settings, MAX_FRAME).await?;
        conn.run(replication::AS_REPLICA).await.map(|_| conn)
    }
}

pub fn superseded() -> Error {
    Error::new(SUPERSEDED, "the move was cancelled or taken over, or its hold ran out of time")
}
