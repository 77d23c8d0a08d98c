//! The steps of one move, and what happens when one of them fails.
//!
//! ```text
//! queued -> preparing -> copying -> following <-> draining -> holding -> switching -> cleaning -> done
//!              ^------- any failure before the switch, or else -> undoing -> failed, cancelled
//! ```

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_postgres::types::Type;
use tracing::{info, warn};

use super::barrier::{Fences, Roll};
use super::follow::{self, Markers};
use super::tables::MovedTable;
use super::work::Work;
use super::{CONTROL_LIMIT, Mover, RENEW_EVERY, check, copy, cutover, shard_set, with_id};
use crate::catalog::{self, Machine};
use crate::error::{Error, Result, code};
use crate::pause;
use crate::placement::ShardSet;

/// The SQLSTATE of a failure that another attempt may not meet.
pub const AGAIN: &str = code::SERIALIZATION_FAILURE;
/// The turn is over: the move was cancelled or taken over, or its hold was released.
const SUPERSEDED: &str = "55006";
/// Before the switch, a move is rolled back after this many attempts, or this long an outage.
const MAX_ATTEMPTS: u32 = 10;
const MAX_OUTAGE: Duration = Duration::from_secs(60);
const BEFORE_SWITCH: &[&str] = &["preparing", "copying", "following", "draining", "holding"];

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
    state: String,
    barrier: i64,
    machines: Vec<Machine>,
    fences: Fences,
    progress: Mutex<Progress>,
    copying_since: Mutex<Option<Instant>>,
}

/// Returns when the move has finished, or is no longer this mover's.
pub async fn to_its_end(mover: &Mover, id: i64) {
    let (mut last_error, mut attempts, mut outage_since) = (None::<Error>, 0, None);
    let mut needs_whole_rows = HashSet::new();
    loop {
        let turn = match Turn::begin(mover, id, last_error.as_ref()).await {
            Ok(Some(turn)) => turn,
            Ok(None) => return,
            Err(error) => {
                warn!(r#move = id, "cannot read the move: {}", error.message());
                sleep(4 * RENEW_EVERY).await;
                continue;
            }
        };
        let start = Instant::now();
        let outcome = tokio::select! {
            outcome = turn.run(&needs_whole_rows) => outcome,
            Err(error) = turn.watch() => Err(error),
        };
        let Err(error) = outcome else { return };
        let _ = turn.report().await;
        needs_whole_rows.extend(follow::lacked_values(&error).map(str::to_owned));
        let gives_up = match error.code() {
            _ if catalog::is_outage(&error) => {
                outage_since = outage_since.filter(|_| start.elapsed() < MAX_OUTAGE).or(Some(Instant::now()));
                outage_since.is_some_and(|since| since.elapsed() > MAX_OUTAGE)
            }
            AGAIN | SUPERSEDED | code::DEADLOCK | code::CANCELED => {
                (attempts, outage_since) = (attempts + 1, None);
                attempts >= MAX_ATTEMPTS
            }
            _ => true,
        };
        last_error = Some(error).filter(|error| error.code() != SUPERSEDED && turn.state != "undoing");
        if let Some(error) = &last_error {
            warn!(r#move = id, "an attempt failed: {}", error.message());
        }
        let reason =
            last_error.as_ref().map_or_else(|| "its holds kept running out of time".to_owned(), Error::to_string);
        if gives_up && turn.step(BEFORE_SWITCH, "undoing", None, Some(&reason)).await.is_ok() {
            continue;
        }
        sleep(RENEW_EVERY).await;
    }
}

impl<'a> Turn<'a> {
    async fn begin(mover: &'a Mover, id: i64, last_error: Option<&Error>) -> Result<Option<Self>> {
        let (machines, last_error) = (mover.machines().await?, last_error.map(Error::to_string));
        let next = "SELECT *, progress::text AS so_far FROM keyway.next_turn($1, $2, $3)";
        let Some(row) = mover.home().await?.query(next, &[&id, &mover.name, &last_error]).await?.pop() else {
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

    async fn step(&self, from: &[&str], to: &str, hold: Option<Duration>, error: Option<&str>) -> Result<i64> {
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
        let rows = home.query_typed("SELECT keyway.advance_move($1, $2, $3, $4, $5, $6)", &values).await?;
        rows.first().map(|row| row.try_get::<_, Option<i64>>(0)).transpose()?.flatten().ok_or_else(superseded)
    }

    pub async fn pass(&self, barrier: i64) -> Result<()> {
        self.fences.wait(self.mover, barrier, &[&self.source, &self.target]).await
    }

    async fn run(&self, needs_whole_rows: &HashSet<String>) -> Result<()> {
        pause::at("move-recorded").await;
        if self.state == "switching" {
            cutover::switch(self, None, &mut Work::claim(self, &self.target).await?).await?;
        }
        let (mut source, mut target) =
            tokio::try_join!(Work::claim(self, &self.source), Work::claim(self, &self.target))?;
        let ending = if self.state == "undoing" {
            target.delete_rows(&MovedTable::list(&self.target).await?).await?;
            "failed"
        } else {
            if self.state == "preparing" {
                self.hand_over(&mut source, &mut target, needs_whole_rows).await?;
                info!(r#move = self.id, "machine \"{}\" now owns the shards", self.target.dialer.name);
            }
            // No barrier is due: every proxy passed the hold, and the next map that it sees is the new one.
            pause::at("move-flipped").await;
            source.own(false).await?;
            source.end_stream().await?;
            pause::at("move-cleaning").await;
            source.outlast_writers().await?;
            target.await_replicas().await?;
            source.delete_rows(&MovedTable::list(&self.source).await?).await?;
            "done"
        };
        pause::at("move-cleaned").await;
        tokio::try_join!(source.finish(), target.finish())?;
        self.report().await?;
        self.advance(&["cleaning", "undoing"], ending, None).await.map(drop)
    }

    async fn hand_over(&self, source: &mut Work<'_>, target: &mut Work<'_>, whole: &HashSet<String>) -> Result<()> {
        // DDL that has committed on home may still be prepared here, and then holds this lock.
        for conn in [&mut source.conn, &mut target.conn] {
            conn.run("SELECT keyway.lock_rules()").await?;
        }
        let tables = check::pair(&self.source, &self.target).await?;
        // From here every statement that could meet a foreign row on the target leaves it out.
        self.pass(self.barrier).await?;
        target.delete_rows(&tables).await?;
        let published = source.publish(&tables, |table| whole.contains(&table.name)).await?;
        pause::at("move-published").await;

        let mut stream = self.connect(&self.source, true).await?;
        stream.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").await?;
        stream
            .run(&format!("CREATE_REPLICATION_SLOT {} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'use')", self.slot()))
            .await?;
        self.begin_copy(&tables).await?;
        for table in &tables {
            let is_exact = copy::table(self, table, &mut stream, &mut target.conn).await?;
            if !is_exact {
                let state = if target.is_spoiled().await? { AGAIN } else { "XX001" };
                return Err(Error::new(
                    state,
                    format!("the target's copy of table {} differs from the source's", table.name),
                ));
            }
            pause::at("move-copying").await;
        }
        stream.run("COMMIT").await?;
        self.stop_clock();
        // A table that had next to no rows has no statistics to plan by.
        for table in MovedTable::list(&self.target).await? {
            let stale = format!(
                "SELECT FROM pg_class WHERE oid = {} AND pg_relation_size(oid) / 8192 > 2 * relpages",
                table.oid
            );
            if !target.conn.run(&stale).await?.rows.is_empty() {
                target.conn.run(&format!("ANALYZE (SKIP_LOCKED) {}", table.name)).await?;
            }
        }
        pause::at("move-copied").await;

        self.advance(&["copying"], "following", None).await?;
        let markers = Markers::new();
        tokio::select! {
            biased;
            flipped = cutover::run(self, &tables, source, target, &markers, &published) => flipped,
            Err(error) = follow::run(self, &tables, &mut stream, &markers) => Err(error),
        }
    }

    async fn begin_copy(&self, tables: &[MovedTable]) -> Result<()> {
        let owned = "SELECT greatest(count(*), 1) FROM keyway.shard WHERE machine_id = $1";
        let owned: i64 = self.mover.home().await?.query_one(owned, &[&self.source.id]).await?.try_get(0)?;
        let rows_expected =
            tables.iter().map(|table| table.rows).sum::<u64>() * self.shards.len() as u64 / owned as u64;
        self.note(|own| *own = Progress { rows_expected, rows_copied: 0, bytes_copied: 0, copy_seconds: 0.0, ..*own });
        self.advance(&["preparing"], "copying", None).await?;
        *self.copying_since.lock() = Some(Instant::now());
        Ok(())
    }

    fn stop_clock(&self) {
        if let Some(since) = self.copying_since.lock().take() {
            self.note(|own| (own.copy_seconds, own.rows_expected) = (since.elapsed().as_secs_f64(), own.rows_copied));
        }
    }

    async fn report(&self) -> Result<()> {
        if let Some(since) = *self.copying_since.lock() {
            self.note(|progress| progress.copy_seconds = since.elapsed().as_secs_f64());
        }
        let progress = serde_json::to_string(&*self.progress.lock()).unwrap_or_default();
        let report = "UPDATE keyway.move SET progress = $3::text::jsonb WHERE id = $1 AND turn = $2";
        match self.mover.home().await?.execute(report, &[&self.id, &self.number, &progress]).await? {
            0 => Err(superseded()),
            _ => Ok(()),
        }
    }

    /// Runs beside the steps, and ends them when the turn is over or the source keeps too much WAL.
    async fn watch(&self) -> Result<Infallible> {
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
}

fn superseded() -> Error {
    Error::new(SUPERSEDED, "the move was cancelled or taken over, or its hold ran out of time")
}
