//! Watching a statement's backends while its replies are held back.

use std::future::{pending, poll_fn};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::time::sleep_until;
use tokio_postgres::types::Type;

use super::StatementRun;
use super::attempt::{GAVE_WAY, KEY_CHANGE, no_mark};
use crate::backend::Ahead;
use crate::catalog::Snapshot;
use crate::error::{Error, Result, code, field};
use crate::placement::{MachineId, MachineSet};
use crate::txn::Tries;
use crate::txn::gate::{Mark, Pass};

/// Most statements end before the first look.
const FIRST_LOOK: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const LOOK_LIMIT: Duration = Duration::from_secs(1);

/// A bound statement takes its snapshot as soon as it is executed, and its backend then shows an `xmin`. An open
/// cursor gives it one too, which is why the statement must also have run for a moment.
const LOOK: &str = "SELECT coalesce(wait_event_type = 'Lock', false),
        state IN ('active', 'disabled') AND backend_xmin IS NOT NULL AND coalesce(query_start < now() - interval '2 ms', true),
        keyway.microseconds(coalesce(query_start, now())), pg_sequence_last_value('keyway.last_commit')
    FROM pg_stat_get_activity($1)";

/// A statement that is taking its snapshots as it runs.
pub struct Watched<'a> {
    pub pass: Pass,
    pub tries: &'a mut Tries,
    /// It was bound before. Otherwise only its replies show that it has its snapshot.
    pub starts_at_once: bool,
}

struct Look {
    is_waiting: bool,
    has_started: bool,
    mark: Mark,
}

enum Event {
    Read(MachineId, Ahead),
    Looked(Vec<(MachineId, Option<Look>)>),
}

async fn look(snapshot: &Snapshot, machine: MachineId, pid: i32) -> Result<Look> {
    let client = snapshot.machines[machine].control(LOOK_LIMIT).await?;
    let row = client.query_typed_one(LOOK, &[(&pid, Type::INT4)]).await?;
    let mark = Mark { clock: row.try_get(2)?, last_commit: row.try_get(3)? };
    Ok(Look { is_waiting: row.try_get(0)?, has_started: row.try_get::<_, Option<bool>>(1)? == Some(true), mark })
}

fn gave_way() -> Error {
    Error::new(code::DEADLOCK, "deadlock detected").with(field::CONSTRAINT, GAVE_WAY)
}

/// Waits until the machines have ended their requests, or one has failed, or they have too much to say. Their
/// replies are left to be read. Gives false if the snapshots don't agree, and an error to give way.
pub async fn read_ahead(run: &mut StatementRun<'_>, machines: MachineSet, view: Option<Watched<'_>>) -> Result<bool> {
    if let Some(attempt) = &mut run.attempt {
        attempt.locked_on = attempt.locked_on.union(machines);
        run.txn.offer_to_yield(attempt.may_yield());
    }
    let outcome = watch_backends(run, machines, view).await;
    // One that gives way stays in the queues for its locks until it is undone.
    run.txn.offer_to_yield(outcome.as_ref().is_err_and(|error| error.get(field::CONSTRAINT) == Some(GAVE_WAY)));
    outcome
}

async fn watch_backends(
    run: &mut StatementRun<'_>,
    machines: MachineSet,
    mut view: Option<Watched<'_>>,
) -> Result<bool> {
    let (snapshot, began) = (run.snapshot(), Instant::now());
    let (mut running, mut unmarked, mut marks) = (machines, machines, Vec::new());
    let (mut pause, mut look_at, mut waiting_since, mut minds_waits) = (FIRST_LOOK, began + FIRST_LOOK, began, true);
    loop {
        if let Some(Watched { pass, tries, .. }) = view.take_if(|_| unmarked.is_empty())
            && !run.txn.agrees(&pass, &marks, tries)?
        {
            return Ok(false);
        }
        if view.is_none() {
            unmarked = MachineSet::EMPTY;
        }
        if running.union(unmarked).is_empty() {
            return Ok(true);
        }
        let watched = if minds_waits && run.attempt.is_some() { running.union(unmarked) } else { unmarked };
        match next_event(run, running, watched, look_at, &snapshot).await? {
            Event::Read(_, Ahead::Failed(error)) => return judge_failure(run, error),
            Event::Read(machine, ahead) => {
                running = running.minus(MachineSet::only(machine));
                if let Ahead::Ended(Some(row)) = ahead
                    && unmarked.contains(machine)
                {
                    marks.push((machine, Mark::read(&row).ok_or_else(no_mark)?));
                    unmarked = unmarked.minus(MachineSet::only(machine));
                } else if running.is_empty() {
                    look_at = Instant::now();
                }
            }
            Event::Looked(looks) => {
                let starts_at_once = view.as_ref().is_some_and(|view| view.starts_at_once);
                for (machine, look) in &looks {
                    match look {
                        _ if !unmarked.contains(*machine) => continue,
                        Some(look) if !running.contains(*machine) || starts_at_once && look.has_started => {
                            marks.push((*machine, look.mark));
                        }
                        None if began.elapsed() > run.patience() => return Err(no_mark()),
                        _ => continue,
                    }
                    unmarked = unmarked.minus(MachineSet::only(*machine));
                }
                let blocked = looks.iter().find(|(_, look)| look.as_ref().is_some_and(|look| look.is_waiting));
                if blocked.is_none() {
                    waiting_since = Instant::now();
                }
                let rank = blocked.map(|(machine, _)| machines.rank(*machine));
                minds_waits = mind_wait(run, rank, waiting_since)?;
                look_at = Instant::now() + pause;
                pause = LONGEST_PAUSE.min(pause * 3 / 2);
            }
        }
    }
}

async fn next_event(
    run: &mut StatementRun<'_>,
    running: MachineSet,
    watched: MachineSet,
    look_at: Instant,
    snapshot: &Snapshot,
) -> Result<Event> {
    let backends: Vec<(MachineId, i32)> = run.txn.conns(watched).map(|(machine, conn)| (machine, conn.pid)).collect();
    let looking = async {
        if backends.is_empty() {
            pending::<()>().await;
        }
        sleep_until(look_at.into()).await;
        join_all(backends.iter().map(async |&(machine, pid)| (machine, look(snapshot, machine, pid).await.ok()))).await
    };
    let txn = &mut *run.txn;
    let reading = poll_fn(|cx| {
        let mut polled = txn.conns(running).map(|(machine, conn)| conn.poll_ahead(cx).map(|ahead| (machine, ahead)));
        polled.find(Poll::is_ready).unwrap_or(Poll::Pending)
    });
    let event = async {
        tokio::select! {
            biased;
            (machine, ahead) = reading => Ok(Event::Read(machine, ahead)),
            looks = looking => Ok(Event::Looked(looks)),
        }
    };
    run.client.wait(event).await
}

/// `rank` is that of the first machine where the statement waits for a lock. Gives whether to look again.
fn mind_wait(run: &mut StatementRun<'_>, rank: Option<usize>, since: Instant) -> Result<bool> {
    let Some(attempt) = &mut run.attempt else { return Ok(false) };
    let Some(patience) = attempt.patience(rank.unwrap_or(0), since - attempt.began) else { return Ok(false) };
    if rank.is_some() && attempt.lock_deadline.is_some_and(|deadline| deadline <= Instant::now()) {
        return Err(Error::new(code::LOCK_NOT_AVAILABLE, "canceling statement due to lock timeout"));
    }
    if rank.is_some() && since.elapsed() >= patience {
        attempt.yields = 0;
        return Err(gave_way());
    }
    Ok(true)
}

/// Any failure but one that has the statement start over is left to be read in its turn.
fn judge_failure(run: &mut StatementRun<'_>, error: Option<Error>) -> Result<bool> {
    match (error, &mut run.attempt) {
        (Some(error), _) if error.get(field::CONSTRAINT) == Some(KEY_CHANGE) => Err(error),
        (Some(error), Some(attempt))
            if error.code() == code::CANCELED && attempt.may_yield() && run.txn.is_deadlock_victim() =>
        {
            attempt.yields += 1;
            Err(gave_way())
        }
        _ => Ok(true),
    }
}
