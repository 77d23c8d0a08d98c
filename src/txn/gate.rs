//! Telling whether snapshots on several machines show each commit whole or not at all.
//!
//! A commit across machines holds every writer's *gate* from before it is decided until it ends there, and sets
//! that machine's `last_commit` on entering. A *reading* is that value at a moment when no commit was in the gate.
//! If a statement takes its snapshots after the readings, and then finds each value unchanged, no commit was under
//! way on any of its machines, and the snapshots agree.
//!
//! That test alone keeps reads right. While such commits are rare, remembered readings pass it. Otherwise the proxy
//! holds the gates for a moment, on connections of its own and for all the statements that wait, so that they do.

mod keeper;
mod quiet;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::wire::row;

/// Clocks drift apart, and the readings have the machines' times.
const REMEMBER_FOR: Duration = Duration::from_secs(10);
/// The snapshots of one statement may always be this far apart in time.
const LEAST_WINDOW: Duration = Duration::from_millis(25);

#[derive(Default)]
pub struct Gates {
    requests: Mutex<Vec<Request>>,
    wake: Notify,
    remembered: Mutex<Option<Arc<Readings>>>,
    /// A moving average, in microseconds.
    usual_window: AtomicU64,
    promises: quiet::Promises,
}

struct Request {
    hold: Duration,
    reply: oneshot::Sender<Pass>,
}

struct Readings {
    began: Instant,
    by_machine: Vec<Reading>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    Taken {
        last_commit: i64,
        /// The machine's clock when the readings began.
        clock: i64,
        /// Commits that are in doubt here, and have stayed in the gate, also used these machines.
        partners: MachineSet,
    },
    /// Commits were still in the gate, or the first connection to it was being opened.
    Busy,
    /// The machine is out of reach, or a commit has stopped in its gate.
    Missing,
}

/// Readings, and a hold on the gates that lasts at most until this is dropped.
pub struct Pass {
    readings: Arc<Readings>,
    hold: Option<mpsc::Sender<()>>,
}

/// What a machine says once it has taken a snapshot. The clock is in microseconds since 1970.
#[derive(Clone, Copy)]
pub struct Mark {
    pub last_commit: i64,
    pub clock: i64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Agreed,
    /// A commit across machines may show on only some.
    Torn,
    /// So much time lay between the snapshots that separate commits could easily show in the wrong order.
    FarApart,
}

impl Mark {
    /// From a binary row that starts with the two.
    pub fn read(body: &[u8]) -> Option<Self> {
        let mut numbers = row::fields(body).map(|field| Some(i64::from_be_bytes(field?.try_into().ok()?)));
        Some(Self {
            last_commit: numbers.next()??,
            clock: numbers.next()??.saturating_add(crate::wire::POSTGRES_EPOCH),
        })
    }
}

impl Gates {
    /// The latest readings, if they may still hold.
    pub fn remembered(&self, machines: MachineSet, newest_connection: Instant) -> Option<Pass> {
        let pass = Pass { readings: self.remembered.lock().clone()?, hold: None };
        let is_fresh = pass.is_newer_than(newest_connection) && pass.readings.began.elapsed() < REMEMBER_FOR;
        (is_fresh && pass.is_settled(machines)).then_some(pass)
    }

    pub fn forget_readings(&self) {
        *self.remembered.lock() = None;
    }

    /// New readings, with the gates held for `hold` at most. Gives nothing if the proxy is stopping.
    pub async fn hold(&self, hold: Duration) -> Option<Pass> {
        let (reply, pass) = oneshot::channel();
        self.requests.lock().push(Request { hold, reply });
        self.wake.notify_one();
        pass.await.ok()
    }

    /// `failures` is how often the statement has had to start over, which widens the window that it may have.
    pub fn judge(&self, pass: &Pass, marks: &[(MachineId, Mark)], failures: u32) -> Verdict {
        if marks.len() < 2 || pause::is_off("gate") {
            return Verdict::Agreed;
        }
        if failures == 0 && pause::is_off("first-try") {
            return Verdict::Torn;
        }
        let (mut first, mut last) = (i64::MAX, i64::MIN);
        for (machine, mark) in marks {
            match pass.reading(*machine) {
                Reading::Taken { last_commit, clock, .. } if last_commit == mark.last_commit => {
                    let time = mark.clock.saturating_sub(clock);
                    (first, last) = (first.min(time), last.max(time));
                }
                _ => {
                    self.remembered.lock().take_if(|readings| Arc::ptr_eq(readings, &pass.readings));
                    return Verdict::Torn;
                }
            }
        }
        // A round trip takes as long as the load makes it, so the bound follows what is usual.
        let (window, usual) = (last.abs_diff(first), self.usual_window.load(Ordering::Relaxed));
        let bound = (4 * usual).max(LEAST_WINDOW.as_micros() as u64) << failures.min(6);
        self.usual_window.store((15 * usual + window.min(bound)) / 16, Ordering::Relaxed);
        if window <= bound {
            return Verdict::Agreed;
        }
        // A machine's clock may have been set.
        self.forget_readings();
        Verdict::FarApart
    }
}

impl Pass {
    /// For a test that has switched the gate off.
    pub fn without_readings() -> Self {
        Self { readings: Arc::new(Readings { began: Instant::now(), by_machine: Vec::new() }), hold: None }
    }

    /// A machine that restarts can repeat a value, so readings don't count for a connection opened after them.
    pub fn is_newer_than(&self, connection: Instant) -> bool {
        connection < self.readings.began
    }

    fn reading(&self, machine: MachineId) -> Reading {
        self.readings.by_machine.get(machine).copied().unwrap_or(Reading::Missing)
    }

    fn partners(&self, machine: MachineId) -> Option<MachineSet> {
        if let Reading::Taken { partners, .. } = self.reading(machine) { Some(partners) } else { None }
    }

    pub fn holds_gates(&self) -> bool {
        self.hold.is_some()
    }

    /// Whether every commit that had begun on these machines had ended there, so that none need be waited for.
    pub fn is_settled(&self, machines: MachineSet) -> bool {
        machines.iter().all(|machine| self.partners(machine) == Some(MachineSet::EMPTY))
    }

    /// The machines on which snapshots can agree: all the `needed` ones, and those of the others that no commit
    /// in doubt stands between. Otherwise, the machine to wait for.
    pub fn covers(&self, needed: MachineSet, others: MachineSet) -> Result<MachineSet, MachineId> {
        if let Some(busy) = needed.union(others).iter().find(|&machine| self.reading(machine) == Reading::Busy) {
            return Err(busy);
        }
        let (mut covered, mut shunned) = (MachineSet::EMPTY, MachineSet::EMPTY);
        for machine in needed.iter().chain(others.minus(needed).iter()) {
            match self.partners(machine) {
                Some(partners) if !shunned.contains(machine) && partners.intersection(covered).is_empty() => {
                    (covered, shunned) = (covered.union(MachineSet::only(machine)), shunned.union(partners));
                }
                // One snapshot agrees with itself.
                _ if needed == MachineSet::only(machine) => return Ok(needed),
                _ if needed.contains(machine) => return Err(machine),
                _ => {}
            }
        }
        if covered.is_empty() { Err(others.first().unwrap_or_default()) } else { Ok(covered) }
    }
}
