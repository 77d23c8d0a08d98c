//! The task that takes the readings and holds the gates, in turns with the commits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout, timeout_at};
use tokio_postgres::SimpleQueryMessage;
use tracing::debug;

use super::{Gates, Pass, Reading, Readings};
use crate::catalog::{Catalog, Link, Machine, Snapshot};
use crate::error::{Error, Result};
use crate::pause;
use crate::placement::{MachineId, MachineSet};

/// Commits queue behind a wait for the gate, so the first is short. Each that fails doubles the next.
const FIRST_WAIT: Duration = Duration::from_millis(100);
const MAX_DOUBLINGS: u32 = 3;
/// How long a machine may take to answer, beyond the wait that it was given.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);
/// How long a turn waits for a connection that is being opened, and how soon one that failed is tried again.
const CONNECT_WAIT: Duration = Duration::from_millis(500);
/// For the first connection, which a busy machine may be slow to give. A transaction would otherwise have to do without that machine.
const FIRST_CONNECT_WAIT: Duration = Duration::from_secs(3);
/// While commits are running, they have the gates for so many times as long as the last turn kept them out.
const COMMITS_SHARE: f64 = 1.25;
const LONGEST_STAY: Duration = Duration::from_millis(10);
const LONGEST_REST: Duration = Duration::from_millis(250);
/// Readings that a commit outdates sooner than this are not worth remembering.
const QUIET_FOR: Duration = Duration::from_millis(50);

enum Connection {
    Closed { retry_at: Instant },
    Opening { task: JoinHandle<Result<Link>>, since: Instant },
    Open(Link),
}

struct Gate {
    connection: Connection,
    /// Waits in a row that have failed.
    failures: u32,
    made: Instant,
}

impl Gates {
    pub async fn run(self: Arc<Self>, catalog: Arc<Catalog>) {
        tokio::join!(self.take_turns(&catalog), self.collect_promises(&catalog));
    }

    async fn take_turns(&self, catalog: &Catalog) {
        let (mut gates, mut previous) = (Vec::new(), None::<Arc<Readings>>);
        loop {
            while self.requests.lock().is_empty() {
                self.wake.notified().await;
            }
            let snapshot = catalog.snapshot();
            connect(&mut gates, &snapshot).await;
            let readings = Arc::new(take_readings(&mut gates, &snapshot).await);
            let commits = |readings: &Readings| readings.by_machine.iter().map(last_commit).collect::<Vec<_>>();
            let is_quiet = previous.replace(Arc::clone(&readings)).is_none_or(|before| {
                commits(&before) == commits(&readings) || readings.began > before.began + QUIET_FOR
            });
            *self.remembered.lock() = Some(Arc::clone(&readings)).filter(|_| is_quiet);
            metrics::counter!("keyway_gate_holds_total").increment(1);
            pause::at("gate-entered").await;

            // Getting the gates is most of a turn's cost, so busy readers keep them for as long again.
            let until = Instant::now() + LONGEST_STAY.min(readings.began.elapsed());
            while self.serve(&readings).await > 1 && Instant::now() < until {
                if self.requests.lock().is_empty() {
                    let _ = timeout_at(until.into(), self.wake.notified()).await;
                }
            }
            join_all(gates.iter_mut().map(Gate::release)).await;
            if !is_quiet || readings.began.elapsed() > QUIET_FOR {
                sleep(LONGEST_REST.min(readings.began.elapsed().mul_f64(COMMITS_SHARE))).await;
            }
        }
    }

    /// Lets the waiting statements take their snapshots, and gives their number. One whose connection is newer than
    /// the readings finds that out, and asks again.
    async fn serve(&self, readings: &Arc<Readings>) -> usize {
        let (requests, (hold, mut released)) = (std::mem::take(&mut *self.requests.lock()), mpsc::channel(1));
        let (count, limit) = (requests.len(), requests.iter().map(|request| request.hold).max().unwrap_or_default());
        for request in requests {
            let _ = request.reply.send(Pass { readings: Arc::clone(readings), hold: Some(hold.clone()) });
        }
        drop(hold);
        let _ = timeout(limit, released.recv()).await;
        count
    }
}

fn last_commit(reading: &Reading) -> Option<i64> {
    if let Reading::Taken { last_commit, .. } = reading { Some(*last_commit) } else { None }
}

/// Before any gate is held, so that no commit waits for a machine that doesn't answer.
async fn connect(gates: &mut Vec<Gate>, snapshot: &Snapshot) {
    let closed = || Connection::Closed { retry_at: Instant::now() };
    gates.resize_with(snapshot.machines.len(), || Gate { connection: closed(), failures: 0, made: Instant::now() });
    let connecting = gates.iter_mut().zip(&snapshot.machines).map(async |(gate, machine)| {
        if !snapshot.present().any(|own| own.id == machine.id) {
            gate.connection = closed();
        } else {
            gate.connect(machine).await;
        }
    });
    join_all(connecting).await;
}

/// In machine order, in which commits take their first gate too. So neither holds one that the other waits for.
async fn take_readings(gates: &mut [Gate], snapshot: &Snapshot) -> Readings {
    let (began, mut by_machine) = (Instant::now(), Vec::new());
    for (machine, gate) in gates.iter_mut().enumerate() {
        let reading = gate.hold(machine, began, snapshot).await.unwrap_or_else(|error| {
            debug!(machine = snapshot.machines[machine].dialer.name, "cannot hold the gate: {}", error.message());
            gate.connection = Connection::Closed { retry_at: Instant::now() };
            Reading::Busy
        });
        by_machine.push(reading);
    }
    Readings { began, by_machine }
}

impl Gate {
    async fn connect(&mut self, machine: &Machine) {
        let is_due = match &self.connection {
            Connection::Closed { retry_at } => *retry_at <= Instant::now(),
            Connection::Opening { .. } => false,
            Connection::Open(link) => link.is_closed(),
        };
        if is_due {
            let machine = machine.clone();
            let task = tokio::spawn(async move {
                let link = machine.connect(10 * ANSWER_LIMIT).await?;
                link.close_at(None);
                // The machine ends the hold of a proxy that has stopped.
                link.batch_execute("SET idle_in_transaction_session_timeout = '2s'").await?;
                Ok(link)
            });
            self.connection = Connection::Opening { task, since: Instant::now() };
        }
        if let Connection::Opening { task, since } = &mut self.connection
            && let Ok(outcome) = timeout_at((*since + CONNECT_WAIT).into(), task).await
        {
            self.connection = match outcome {
                Ok(Ok(link)) => Connection::Open(link),
                _ => Connection::Closed { retry_at: Instant::now() + CONNECT_WAIT },
            };
        }
    }

    async fn hold(&mut self, machine: MachineId, began: Instant, snapshot: &Snapshot) -> Result<Reading> {
        let Connection::Open(link) = &self.connection else {
            let is_coming = matches!(self.connection, Connection::Opening { .. })
                && self.made.elapsed() < FIRST_CONNECT_WAIT
                && !snapshot.machines[machine].dialer.is_down();
            return Ok(if is_coming { Reading::Busy } else { Reading::Missing });
        };
        let wait = FIRST_WAIT * (1 << self.failures.min(MAX_DOUBLINGS));
        let ids: Vec<i32> = snapshot.machines.iter().map(|machine| machine.id).collect();
        let sql = format!(
            "BEGIN; SELECT state, last_commit, clock, to_json(partners) FROM keyway.hold_gate({}, {}, ARRAY{ids:?})",
            wait.as_millis(),
            self.failures > 0
        );
        let answer = timeout(wait + ANSWER_LIMIT, link.simple_query(&sql)).await;
        let messages = answer.map_err(|_| Error::internal("it did not answer"))??;
        let row = messages.iter().find_map(|own| if let SimpleQueryMessage::Row(row) = own { Some(row) } else { None });
        let field = |index: usize| row.and_then(|row| row.try_get(index).ok()?).unwrap_or_default();
        self.failures = if field(0) == "held" { 0 } else { self.failures.saturating_add(1) };
        Ok(match (field(0), field(1).parse(), field(2).parse::<i64>(), serde_json::from_str::<Vec<i32>>(field(3))) {
            ("held" | "in doubt", Ok(last_commit), Ok(clock), Ok(partners)) => {
                let mut partners: MachineSet = (0..ids.len()).filter(|&at| partners.contains(&ids[at])).collect();
                // It stays unsettled, even if its partners have left the cluster.
                if field(0) == "in doubt" {
                    partners = partners.union(MachineSet::only(machine));
                }
                let clock = clock.saturating_sub(began.elapsed().as_micros() as i64);
                Reading::Taken { last_commit, clock, partners }
            }
            ("busy", ..) => {
                metrics::counter!("keyway_gate_retries_total").increment(1);
                Reading::Busy
            }
            _ => Reading::Missing,
        })
    }

    async fn release(&mut self) {
        if let Connection::Open(link) = &self.connection
            && !matches!(timeout(ANSWER_LIMIT, link.batch_execute("ROLLBACK")).await, Ok(Ok(())))
        {
            self.connection = Connection::Closed { retry_at: Instant::now() };
        }
    }
}
