//! What a session has seen stays seen.
//!
//! A commit ends on its machines one after another, and Postgres's readers don't wait for a prepared transaction.
//! But it is prepared on all before it shows on any. So before a statement runs on a machine, it waits there for
//! the transactions that were prepared before the session last heard from another. Once one is in doubt, only the
//! sessions that have heard from one of its own machines go on waiting.

use std::fmt::Write;
use std::time::{Duration, Instant};

use super::{State, Transaction};
use crate::backend::{Conn, Own};
use crate::catalog::Snapshot;
use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::wire::request::Value;

/// By machine.
#[derive(Default)]
pub struct Seen(Vec<Contact>);

#[derive(Clone, Copy, Default)]
struct Contact {
    heard: Option<Instant>,
    /// All that the session had heard before this has been waited for here.
    waited: Option<Instant>,
}

/// Where a wait goes in a machine's request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// In the statement's own transaction, which must take a new snapshot for it.
    Inline,
    /// In a transaction of its own, ahead of the client's.
    Apart,
}

impl Seen {
    fn contact(&mut self, machine: MachineId) -> &mut Contact {
        if self.0.len() <= machine {
            self.0.resize(machine + 1, Contact::default());
        }
        &mut self.0[machine]
    }

    /// These machines may have shown the session a commit, which its next statement on another machine must wait for.
    pub fn hear(&mut self, machines: MachineSet) {
        let now = Instant::now();
        machines.iter().for_each(|machine| self.contact(machine).heard = Some(now));
    }

    pub fn note_wait(&mut self, machine: MachineId, began: Instant) {
        self.contact(machine).waited = Some(began);
    }

    fn ahead_of(&self, machine: MachineId) -> MachineSet {
        let waited = self.0.get(machine).and_then(|own| own.waited);
        let is_ahead =
            |&other: &MachineId| other != machine && self.0[other].heard.is_some_and(|at| Some(at) >= waited);
        (0..self.0.len()).filter(is_ahead).filter(|_| !pause::is_off("waiting")).collect()
    }
}

/// Adds the wait to a request that has bound no portal yet. `age` is the time since a machine was heard from.
pub fn add_wait(
    (own, conn): (MachineId, &mut Conn),
    ahead: MachineSet,
    age: impl Fn(MachineId) -> Duration,
    snapshot: &Snapshot,
    limit: Duration,
) {
    let own = snapshot.machines.get(own).map_or(0, |machine| machine.id);
    let mut request = format!("{{\"own\":{own},\"limit\":{},\"ages\":{{", limit.as_millis());
    for (place, (other, machine)) in ahead.iter().filter_map(|at| Some((at, snapshot.machines.get(at)?))).enumerate() {
        let _ = write!(request, "{}\"{}\":{}", if place == 0 { "" } else { "," }, machine.id, age(other).as_millis());
    }
    conn.start_with_own(Own::AwaitCommits, &[Value::text(&(request + "}}"))]);
}

impl Transaction {
    /// The machines that may have shown the session a commit which is still prepared on this one.
    pub fn ahead_of(&self, machine: MachineId) -> MachineSet {
        let ahead = self.seen.ahead_of(machine);
        if ahead.is_empty() || self.gates.is_quiet(machine, Instant::now()) { MachineSet::EMPTY } else { ahead }
    }

    /// Has these members' next requests wait for the commits that the session may have seen.
    pub fn await_commits(&mut self, machines: MachineSet, wait: Wait, snapshot: &Snapshot, limit: Duration) {
        for at in 0..self.members.len() {
            let member = &self.members[at];
            let (machine, must_rejoin) = (member.machine, wait == Wait::Apart && self.current.state != State::Idle);
            // One that has run a query has its snapshot, or has waited for this statement already.
            if !machines.contains(machine)
                || member.waiting_since.is_some()
                || member.lease.conn.is_replica()
                || must_rejoin && member.access.is_some()
            {
                continue;
            }
            let ahead = self.ahead_of(machine);
            if ahead.is_empty() {
                continue;
            }
            let (now, member) = (Instant::now(), &mut self.members[at]);
            let (conn, seen) = (&mut member.lease.conn, &self.seen);
            if wait == Wait::Apart {
                conn.roll_back_first();
                conn.precede("BEGIN ISOLATION LEVEL READ COMMITTED");
            }
            add_wait(
                (machine, conn),
                ahead,
                |other| seen.0[other].heard.map_or(Duration::ZERO, |at| now - at),
                snapshot,
                limit,
            );
            conn.hide_result();
            member.waiting_since = Some(now);
            if wait == Wait::Apart {
                conn.precede("COMMIT");
                self.catch_up(at);
            }
        }
    }

    /// For members that give rows of an earlier statement, which a lock or a function may have made newer.
    pub fn note_heard(&mut self, machines: MachineSet) {
        self.members.iter_mut().for_each(|member| member.has_spoken |= machines.contains(member.machine));
    }

    /// After a statement. A machine whose connection was lost in it has told the client nothing.
    pub fn note_seen(&mut self, has_succeeded: bool) {
        let mut heard = MachineSet::EMPTY;
        for member in &mut self.members {
            let (conn, waiting_since) = (&member.lease.conn, member.waiting_since.take());
            if let Some(began) = waiting_since.filter(|_| has_succeeded && !conn.is_composing()) {
                self.seen.note_wait(member.machine, began);
            }
            if std::mem::take(&mut member.has_spoken) && !conn.is_broken() {
                heard = heard.union(MachineSet::only(member.machine));
            }
        }
        if !heard.is_empty() {
            self.seen.hear(heard);
        }
    }
}
