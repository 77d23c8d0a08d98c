//! What one thread's sessions are doing, as far as barriers care.
//!
//! A session checks the catalog's version and updates its footprint with no await in between, and the
//! task that passes barriers runs on the same thread. So whatever that task doesn't see has yet to
//! start, and will start under a snapshot at least as new as the task's.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::timeout;

use super::moving::{Move, Moves, Phase};
use super::{Catalog, Snapshot};
use crate::placement::MachineSet;

const HOLD_POLL: Duration = Duration::from_millis(1);
const POLL: Duration = Duration::from_millis(5);

/// One session's transaction, from its first statement that uses rows.
#[derive(Default)]
pub struct Footprint {
    /// Those under which its first and latest statements were routed; 0 before the first.
    first_epoch: i64,
    epoch: i64,
    is_running: bool,
    /// The snapshot's version when the session began the work that it is at, of whatever kind.
    pub began_at: Option<u64>,
    /// Those that its statements were routed to, and those where it was open after the last.
    machines: MachineSet,
    members: MachineSet,
    /// The moves whose shards it has used, each with the epoch at which it first did.
    touched: SmallVec<[(i64, i64); 1]>,
}

impl Footprint {
    /// Of what it did before it knew of a move, only the machines are known.
    fn touched_at(&self, running: &Move) -> Option<i64> {
        let unknowingly = self.epoch < running.first_epoch && self.machines.contains(running.source);
        self.touched.iter().find(|(id, _)| *id == running.id).map(|(_, epoch)| *epoch).or(unknowingly.then_some(0))
    }

    fn delays(&self, running: &Move, version: u64) -> bool {
        let began_at = self.began_at.or((self.first_epoch > 0).then_some(0));
        match running.phase {
            Phase::Draining if running.is_of_home => began_at.is_some_and(|own| own < version),
            Phase::Holding if running.is_of_home => began_at.is_some(),
            Phase::Preparing => {
                self.is_running && self.epoch < running.first_epoch && self.machines.contains(running.target)
            }
            Phase::Draining => self.touched_at(running).is_some_and(|epoch| epoch < running.barrier),
            Phase::Holding => self.touched_at(running).is_some(),
            Phase::Cleaning | Phase::Working => false,
        }
    }

    /// Whether a hold on tables is still waiting for it, and so must let it through.
    pub fn is_awaited(&self, moves: &Moves) -> bool {
        self.first_epoch >= moves.first_epoch.max(1)
            && moves.table_hold.is_some_and(|barrier| self.first_epoch < barrier)
    }

    /// Between statements, with the machines on which the transaction is open.
    pub fn rest(&mut self, members: MachineSet) {
        match members.is_empty() {
            true => *self = Self::default(),
            false => (self.is_running, self.members) = (false, members),
        }
    }
}

#[derive(Default)]
pub struct Traffic {
    footprints: RefCell<Vec<Weak<RefCell<Footprint>>>>,
    passed: RefCell<Vec<i64>>,
}

impl Traffic {
    pub fn add_session(&self) -> Rc<RefCell<Footprint>> {
        let (footprint, mut all) = (Rc::default(), self.footprints.borrow_mut());
        if all.len() == all.capacity() {
            all.retain(|own| own.strong_count() > 0);
            let sessions = all.len();
            all.reserve(sessions);
        }
        all.push(Rc::downgrade(&footprint));
        footprint
    }

    /// Starts a statement, unless a move holds it. `touches` are positions in the snapshot's moves.
    pub fn admit(&self, own: &mut Footprint, snapshot: &Snapshot, machines: MachineSet, touches: MachineSet) -> bool {
        let moves = snapshot.moves.running.iter().enumerate();
        for (_, running) in moves
            .clone()
            .filter(|(at, running)| touches.contains(*at) && running.phase == Phase::Holding && !running.is_of_home)
        {
            // An older transaction may hold locks that the draining ones want, so it is let in while it can be.
            let is_early =
                (1..running.barrier).contains(&own.first_epoch) && !self.passed.borrow().contains(&running.barrier);
            // The mover may have stopped waiting for this proxy when it was evicted.
            let is_awaited = own.first_epoch >= snapshot.moves.first_epoch;
            if !(is_awaited && (is_early || own.touched_at(running).is_some())) {
                return false;
            }
        }
        for (at, running) in moves.filter(|(_, running)| running.phase != Phase::Cleaning) {
            if let Some(epoch) = own.touched_at(running).or(touches.contains(at).then_some(snapshot.epoch))
                && own.touched.iter().all(|(id, _)| *id != running.id)
            {
                own.touched.push((running.id, epoch));
            }
        }
        if own.first_epoch == 0 {
            own.first_epoch = snapshot.epoch;
        }
        (own.epoch, own.is_running, own.machines) = (snapshot.epoch, true, own.machines.union(machines));
        true
    }

    /// Reports each barrier once no session of this thread delays it. Never returns.
    pub async fn pass_barriers(&self, catalog: &Catalog, worker: usize) {
        let mut changes = catalog.changes();
        loop {
            let snapshot = catalog.snapshot();
            // Sessions go by the version, which is stored just after the snapshot.
            let pause = if snapshot.version == catalog.version() {
                self.look(&snapshot, catalog, worker)
            } else {
                Some(HOLD_POLL)
            };
            drop(snapshot);
            match pause {
                Some(pause) => drop(timeout(pause, changes.changed()).await),
                None => drop(changes.changed().await),
            }
        }
    }

    /// Gives the time until the next look, if a barrier is still delayed.
    fn look(&self, snapshot: &Snapshot, catalog: &Catalog, worker: usize) -> Option<Duration> {
        let (moves, footprints) = (&snapshot.moves, self.footprints.borrow());
        let (mut passed, mut polls) = (Vec::new(), Vec::new());
        let mut judge = |barrier: i64, poll: Duration, delays: &dyn Fn(&Footprint) -> bool| {
            let is_delayed = footprints.iter().filter_map(Weak::upgrade).any(|own| delays(&own.borrow()));
            if is_delayed { polls.push(poll) } else { passed.push(barrier) }
        };
        for running in &moves.running {
            match running.phase {
                Phase::Preparing | Phase::Draining => {
                    judge(running.barrier, POLL, &|own| own.delays(running, snapshot.version))
                }
                Phase::Holding => judge(running.barrier, HOLD_POLL, &|own| own.delays(running, snapshot.version)),
                Phase::Cleaning | Phase::Working => {}
            }
        }
        if !moves.leaving.union(moves.paused).is_empty() {
            let used = |own: &Footprint| own.machines.union(own.members);
            judge(moves.members_epoch, POLL, &|own| !used(own).intersection(moves.leaving).is_empty());
        }
        if let Some(barrier) = moves.table_hold {
            judge(barrier, POLL, &|own| (1..barrier).contains(&own.first_epoch));
        }
        if self.passed.replace(passed.clone()) != passed {
            catalog.pass(worker, passed);
        }
        polls.into_iter().min()
    }
}
