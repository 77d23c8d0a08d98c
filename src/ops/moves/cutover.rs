//! Handing the shards over: the only part of a move during which statements wait.
//!
//! Each hold is rehearsed first, with nobody waiting. So a long transaction, or a target that lags,
//! delays the move and not the traffic, and a hold is given about as long as its rehearsal took.
//!
//! The first hold that succeeds only takes a snapshot on both machines, under which their rows are then compared.

use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::follow::Markers;
use super::tables::MovedTable;
use super::turn::{AGAIN, Turn};
use super::work::Work;
use super::{CONTROL_LIMIT, copy, home};
use crate::catalog::Machine;
use crate::error::{Error, Result};
use crate::pause;
use crate::sql::quote;

const SHORTEST_LIMIT: Duration = Duration::from_millis(60);
/// Time for a step of the switch, before any proxy may release the hold or finish the switch.
const SWITCH_ALLOWANCE: Duration = Duration::from_secs(1);

struct Cutover<'a> {
    turn: &'a Turn<'a>,
    markers: &'a Markers,
    /// The state in which the move left its publication.
    published: &'a str,
    sent: u64,
    /// The two machines have been found to have the same rows.
    is_proved: bool,
}

/// Returns once the map has flipped.
pub async fn run(
    turn: &Turn<'_>,
    tables: &[MovedTable],
    source: &mut Work<'_>,
    target: &mut Work<'_>,
    markers: &Markers,
    published: &str,
) -> Result<()> {
    let (mut cutover, max_hold) =
        (Cutover { turn, markers, published, sent: 0, is_proved: false }, turn.mover.config().moves.max_hold);
    let mut floor = SHORTEST_LIMIT;
    loop {
        pause::at("move-following").await;
        cutover.catch_up().await?;
        if turn.is_of_home() && cutover.is_proved && home::is_read_directly(turn).await? {
            sleep(SWITCH_ALLOWANCE).await;
            continue;
        }
        let barrier = turn.advance(&["following"], "draining", None).await?;
        pause::at("move-draining").await;
        let rehearsal = Instant::now();
        turn.pass(barrier).await?;
        cutover.mark(false).await?;
        let limit = (2 * rehearsal.elapsed()).max(floor).min(max_hold);
        // Until holds have failed, one is tried only if it promises to be short.
        if rehearsal.elapsed() <= floor.min(max_hold) {
            let start = Instant::now();
            let has_held = cutover.hold(source, target, limit).await?;
            let has_flipped = has_held && cutover.is_proved;
            if has_flipped {
                switch(turn, Some(source), target).await?;
            }
            turn.note(|progress| {
                progress.holds += 1;
                progress.longest_hold_ms = progress.longest_hold_ms.max(start.elapsed().as_secs_f64() * 1e3);
            });
            if has_flipped {
                return Ok(());
            } else if has_held {
                cutover.compare(tables, source, target).await?;
                continue;
            }
            sleep(4 * limit).await;
        } else {
            turn.advance(&["draining"], "following", None).await?;
        }
        floor = floor.mul_f64(1.5).min(max_hold);
    }
}

/// Repeats a query that needs the machine's gate until it gives true.
async fn insist(machine: &Machine, query: &str) -> Result<()> {
    let mut pause = Duration::ZERO;
    while !machine.control(CONTROL_LIMIT).await?.query_typed_one(query, &[]).await?.try_get::<_, bool>(0)? {
        // Other commits queued behind the attempt.
        sleep(pause).await;
        pause = (2 * pause).clamp(Duration::from_millis(20), Duration::from_millis(500));
    }
    Ok(())
}

impl Cutover<'_> {
    /// Returns when the target has all that the source had committed. A position in the log wouldn't
    /// do: with `synchronous_commit = off`, an acknowledged commit can lie beyond what has been flushed.
    async fn mark(&mut self, is_last: bool) -> Result<()> {
        self.sent += 1;
        let (number, text) = (self.sent, format!("{}{}", self.markers.prefix, self.sent));
        self.markers.last.send_replace(is_last.then_some(number));
        // On the target, a commit that is still prepared may have spoiled the copy.
        let mark = format!("SELECT keyway.mark_changes({})", quote::literal(&text));
        tokio::try_join!(insist(&self.turn.source, &mark), insist(&self.turn.target, "SELECT keyway.pass_gate()"))?;
        let _ = self.markers.applied.subscribe().wait_for(|applied| *applied >= number).await;
        Ok(())
    }

    /// Until the lag has stopped shrinking.
    async fn catch_up(&mut self) -> Result<()> {
        let mut previous = Duration::MAX;
        loop {
            let start = Instant::now();
            self.mark(false).await?;
            if start.elapsed() < SHORTEST_LIMIT / 2 || start.elapsed() >= previous {
                return Ok(());
            }
            previous = start.elapsed();
        }
    }

    /// Under the snapshots that `hold` took.
    async fn compare(&mut self, tables: &[MovedTable], source: &mut Work<'_>, target: &mut Work<'_>) -> Result<()> {
        for table in tables {
            let [here, there] = [&mut source.conn, &mut target.conn].map(|conn| copy::checksum(self.turn, table, conn));
            let (here, there) = tokio::try_join!(here, there)?;
            if here != there {
                let (name, rows) = (&table.name, (there.rows, here.rows));
                return Err(Error::new(
                    AGAIN,
                    format!("table {name} differs on the target, which has {} of {} rows", rows.0, rows.1),
                ));
            }
        }
        tokio::try_join!(source.conn.run("COMMIT"), target.conn.run("COMMIT"))?;
        self.is_proved = true;
        Ok(())
    }

    /// Gives whether it got the two machines level. Unless the shards are then to be switched, the hold has been released.
    async fn hold(&mut self, source: &mut Work<'_>, target: &mut Work<'_>, limit: Duration) -> Result<bool> {
        let turn = self.turn;
        let barrier = turn.advance(&["draining"], "holding", Some(limit + SWITCH_ALLOWANCE)).await?;
        pause::at("move-holding").await;
        let drained = async {
            turn.pass(barrier).await?;
            self.mark(true).await
        };
        let is_level = timeout(limit, drained).await.ok().transpose()?.is_some()
            && (!turn.is_of_home() || !self.is_proved || home::may_lock_tables(source, target).await?);
        if is_level && !self.is_proved {
            let snapshot = "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ; SELECT";
            tokio::try_join!(source.conn.run(snapshot), target.conn.run(snapshot))?;
            // Had a proxy released the hold meanwhile, the snapshots would be of two moments.
            turn.advance(&["holding"], "following", None).await?;
        } else if !is_level {
            turn.advance(&["holding", "following"], "following", None).await?;
        }
        if !is_level || !self.is_proved {
            self.markers.last.send_replace(None);
            return Ok(is_level);
        }
        pause::at("move-drained").await;
        // Writers of reference rows have been drained too, so this can't change any more.
        let (is_spoiled, published) = tokio::try_join!(target.is_spoiled(), source.publication_state())?;
        if published != self.published {
            return Err(Error::new(AGAIN, "the move's publication was changed, so the target may lack rows"));
        }
        if is_spoiled {
            return Err(Error::new(AGAIN, "a reference row changed while copied rows pointed at it"));
        }
        if turn.is_of_home() {
            home::confirm(turn, source).await?;
        }
        // In the change stream, the shards' next changes must follow their last ones.
        let last: i64 =
            turn.source.control(CONTROL_LIMIT).await?.query_one_scalar("SELECT keyway.log_position()", &[]).await?;
        target
            .write(&format!("SET LOCAL synchronous_commit = on; SELECT keyway.mark('after {} {last}')", turn.source.id))
            .await?;
        // The point of no return: nobody can release the hold from here on, only finish the switch.
        turn.advance(&["holding"], "switching", Some(SWITCH_ALLOWANCE)).await.map(|_| true)
    }
}

/// Has the machines' guards agree with the new map, and then flips it, which ends the hold.
pub async fn switch(turn: &Turn<'_>, source: Option<&mut Work<'_>>, target: &mut Work<'_>) -> Result<()> {
    pause::at("move-switching").await;
    if turn.is_of_home() {
        return home::switch(turn, source).await;
    }
    // Traffic needn't wait for a source that is down. Cleaning sees to its guards.
    let narrowed = async {
        if let Some(source) = source
            && timeout(SWITCH_ALLOWANCE / 2, source.own(false)).await.is_err()
        {
            source.conn.abandon();
        }
    };
    tokio::join!(target.own(true), narrowed).0?;
    turn.advance(&["switching"], "cleaning", None).await.map(drop)
}
