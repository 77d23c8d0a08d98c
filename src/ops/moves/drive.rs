//! The steps of one move, and what happens when one of them fails.
//!
//! ```text
//! queued -> preparing -> copying -> following <-> draining -> holding -> switching -> cleaning -> done
//!              ^------- any failure before the switch, or else -> undoing -> failed, cancelled
//! ```

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tracing::{info, warn};

use super::follow::{self, Markers};
use super::turn::{AGAIN, SUPERSEDED, Turn};
use super::work::Work;
use super::{Mover, RENEW_EVERY, check, copy, cutover, home};
use crate::catalog::share_home_marks;
use crate::error::{Error, Result, code};
use crate::{catalog, pause, replication};

/// Before the switch, a move is rolled back after this many attempts, or this long an outage.
const MAX_ATTEMPTS: u32 = 10;
const MAX_OUTAGE: Duration = Duration::from_secs(60);
const BEFORE_SWITCH: &[&str] = &["preparing", "copying", "following", "draining", "holding"];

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
            outcome = run(&turn, &needs_whole_rows) => outcome,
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

async fn run(turn: &Turn<'_>, needs_whole_rows: &HashSet<String>) -> Result<()> {
    pause::at("move-recorded").await;
    if turn.state == "switching" {
        cutover::switch(turn, None, &mut Work::claim(turn, &turn.target).await?).await?;
    }
    let (mut source, mut target) = tokio::try_join!(Work::claim(turn, &turn.source), Work::claim(turn, &turn.target))?;
    let ending = if turn.state == "undoing" {
        target.delete_rows(&turn.tables_on(&turn.target).await?).await?;
        "failed"
    } else {
        if turn.state == "preparing" {
            hand_over(turn, &mut source, &mut target, needs_whole_rows).await?;
            let gain = if turn.is_of_home() { "is now home" } else { "now owns the shards" };
            info!(r#move = turn.id, "machine \"{}\" {gain}", turn.target.dialer.name);
        }
        // No barrier is due: every proxy passed the hold, and the next map that it sees is the new one.
        pause::at("move-flipped").await;
        source.own(false).await?;
        source.end_stream().await?;
        pause::at("move-cleaning").await;
        source.outlast_writers().await?;
        target.await_replicas().await?;
        source.delete_rows(&turn.tables_on(&turn.source).await?).await?;
        "done"
    };
    if turn.is_of_home() {
        home::clean_up(turn, if ending == "done" { &mut source } else { &mut target }).await?;
    }
    pause::at("move-cleaned").await;
    tokio::try_join!(source.finish(), target.finish())?;
    share_home_marks(&turn.mover.home.load_full(), &[turn.source.clone(), turn.target.clone()]).await;
    turn.report().await?;
    turn.advance(&["cleaning", "undoing"], ending, None).await.map(drop)
}

async fn hand_over(
    turn: &Turn<'_>,
    source: &mut Work<'_>,
    target: &mut Work<'_>,
    whole: &HashSet<String>,
) -> Result<()> {
    // DDL that has committed on home may still be prepared here, and then holds this lock.
    for conn in [&mut source.conn, &mut target.conn] {
        conn.run("SELECT keyway.lock_rules()").await?;
    }
    let tables = check::pair(&turn.source, &turn.target, turn.is_of_home()).await?;
    // From here every statement that could meet a foreign row on the target leaves it out.
    turn.pass(turn.barrier).await?;
    target.delete_rows(&tables).await?;
    target.spare_old_rows(&tables).await?;
    if turn.is_of_home() {
        home::prepare(turn, source, target).await?;
    }
    let published = source.publish(&tables, whole).await?;
    pause::at("move-published").await;

    let mut stream = turn.connect(&turn.source, true).await?;
    replication::stream::snapshot(&mut stream, &turn.slot()).await?;
    turn.begin_copy(&tables).await?;
    for table in &tables {
        let is_exact = copy::table(turn, table, &mut stream, &mut target.conn).await?;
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
    turn.stop_clock();
    // A table that had next to no rows has no statistics to plan by.
    for table in turn.tables_on(&turn.target).await? {
        let stale =
            format!("SELECT FROM pg_class WHERE oid = {} AND pg_relation_size(oid) / 8192 > 2 * relpages", table.oid);
        if target.finds_rows(&stale).await? {
            target.conn.run(&format!("ANALYZE (SKIP_LOCKED) {}", table.name)).await?;
        }
    }
    pause::at("move-copied").await;

    turn.advance(&["copying"], "following", None).await?;
    let markers = Markers::new();
    tokio::select! {
        biased;
        flipped = cutover::run(turn, &tables, source, target, &markers, &published) => flipped,
        Err(error) = follow::run(turn, &tables, &mut stream, &markers) => Err(error),
    }
}
