//! Having a transaction's members take their snapshots together.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use tokio::time::{sleep, timeout_at};

use super::gate::{Mark, Pass, Verdict};
use super::{Transaction, Wait};
use crate::backend::{Conn, Own};
use crate::catalog::Snapshot;
use crate::error::{Error, Result, code};
use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::command::{ExportedSnapshot, Level, Modes};
use crate::sql::quote;

/// How long the gates are held for a statement. It may need longer to be planned, so each failure doubles this.
const FIRST_HOLD: Duration = Duration::from_millis(30);
const LONGEST_HOLD: Duration = Duration::from_millis(500);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(20);

/// What the members' snapshots have to do with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default)]
pub enum View {
    /// Each takes its own, for each statement or when it is first used.
    #[default]
    Separate,
    /// The members have only locked tables, and must share a snapshot before anything takes one.
    Due,
    /// New members have joined, and have yet to begin.
    Starting,
    /// The members share one, which no other machine can join.
    Shared,
}

/// One statement's tries at snapshots that agree.
#[derive(Clone, Copy)]
pub struct Tries {
    failures: u32,
    /// It holds the gates even the first time, since starting over would cost much or be noticed.
    pub is_careful: bool,
    patience: Duration,
    /// Set by the first wait or failure.
    deadline: Option<Instant>,
}

impl Tries {
    pub fn new(patience: Duration) -> Self {
        Self { failures: 0, is_careful: false, patience, deadline: None }
    }

    fn deadline(&mut self) -> Instant {
        *self.deadline.get_or_insert_with(|| Instant::now() + self.patience)
    }
}

impl Transaction {
    /// Readings for snapshots on these members, and the members that they cover: `needed`, and most often `others`.
    pub async fn pass(
        &mut self,
        needed: MachineSet,
        others: MachineSet,
        tries: &mut Tries,
        snapshot: &Snapshot,
    ) -> Result<(Pass, MachineSet)> {
        let machines = needed.union(others);
        let newest = self.conns(machines).map(|(_, conn)| conn.opened_at).max().unwrap_or_else(Instant::now);
        if tries.failures == 0
            && !tries.is_careful
            && let Some(pass) = self.gates.remembered(machines, newest)
        {
            return Ok((pass, machines));
        }
        if pause::is_off("gate") {
            return Ok((Pass::without_readings(), machines));
        }
        let hold =
            if tries.is_careful { LONGEST_HOLD } else { LONGEST_HOLD.min(FIRST_HOLD * (1 << tries.failures.min(5))) };
        let mut blocker = String::new();
        while let Ok(Some(pass)) = timeout_at(tries.deadline().into(), self.gates.hold(hold)).await {
            match pass.covers(needed, others) {
                Ok(covered) if pass.is_newer_than(newest) => return Ok((pass, covered)),
                Ok(_) => continue,
                Err(machine) => blocker = format!(" on machine \"{}\"", snapshot.machines[machine].dialer.name),
            }
            drop(pass);
            self.conns(needed).try_for_each(|(_, conn)| conn.check_alive())?;
            sleep(ASK_AGAIN_AFTER).await;
        }
        let message = format!("this statement waited {:?} for commits{blocker} to finish", tries.patience);
        Err(Error::new(code::LOCK_NOT_AVAILABLE, message)
            .hint("Run it again. `keyway status` shows the commits that are in doubt."))
    }

    /// Whether the snapshots that gave these marks agree. If not, the statement may try again.
    pub fn agrees(&self, pass: &Pass, marks: &[(MachineId, Mark)], tries: &mut Tries) -> Result<bool> {
        let verdict = self.gates.judge(pass, marks, tries.failures);
        if verdict == Verdict::Agreed {
            metrics::counter!("keyway_consistent_reads_total").increment(1);
            return Ok(true);
        }
        let cause = if verdict == Verdict::Torn { "commit" } else { "delay" };
        metrics::counter!("keyway_snapshots_retaken_total", "cause" => cause).increment(1);
        tries.failures += 1;
        if tries.failures > 3 && Instant::now() > tries.deadline() {
            return Err(Error::new(
                code::SERIALIZATION_FAILURE,
                "could not take one snapshot of several machines in time",
            )
            .hint("Run the statement again. If it is slow to plan, run it at REPEATABLE READ."));
        }
        // The time that this try spent waiting for a lock is not held against the next.
        tries.deadline = tries.deadline.filter(|_| tries.failures > 3);
        Ok(false)
    }

    /// Joins the machines, but of those that aren't `needed` only the ones that can be reached. Gives all that did.
    pub async fn join_reachable(
        &mut self,
        needed: MachineSet,
        wanted: MachineSet,
        snapshot: &Snapshot,
    ) -> Result<MachineSet> {
        let mut spare = wanted.minus(needed);
        loop {
            let members = self.machines();
            spare =
                spare.iter().filter(|&machine| members.contains(machine) || !self.pools.seems_down(machine)).collect();
            match self.join(needed.union(spare), snapshot, super::Leasing::Usual).await {
                Err(error)
                    if error.code() == code::CANNOT_CONNECT
                        && spare.minus(members).iter().any(|machine| self.pools.seems_down(machine)) => {}
                joined => return joined.map(|()| needed.union(spare)),
            }
        }
    }

    /// Replaces the members, which must hold nothing that the log doesn't, with REPEATABLE READ ones that share a
    /// snapshot. `lock_tables` may add to each one's request, ahead of its mark.
    pub async fn restart(
        &mut self,
        needed: MachineSet,
        wanted: MachineSet,
        snapshot: &Snapshot,
        mut tries: Tries,
        lock_tables: impl Fn(MachineId, &mut Conn),
    ) -> Result<()> {
        self.dismiss(|_| true).await;
        self.current.view = View::Starting;
        self.join_reachable(needed, wanted, snapshot).await?;
        let begin = format!("BEGIN{}", Modes { level: Some(Level::RepeatableRead), ..self.current.modes });
        let covered = loop {
            let (pass, covered) = self.pass(needed, self.machines(), &mut tries, snapshot).await?;
            // A single snapshot is not tested against the readings, which may be old.
            if covered.len() < 2 || !pass.is_settled(covered) {
                self.await_commits(covered, Wait::Apart, snapshot, tries.patience);
            }
            for (machine, conn) in self.conns(covered) {
                conn.roll_back_first();
                conn.begin(&begin);
                lock_tables(machine, conn);
            }
            let marks = self.take_marks(covered).await?;
            if self.agrees(&pass, &marks, &mut tries)? {
                break covered;
            }
        };
        self.dismiss(|member| !covered.contains(member.machine)).await;
        self.finish_start();
        Ok(())
    }

    /// Like `restart`, with snapshots that are known to agree.
    pub async fn import_snapshot(&mut self, exported: &ExportedSnapshot, snapshot: &Snapshot) -> Result<()> {
        let part = |machine: MachineId| {
            exported.parts.iter().find(|part| part.0 == snapshot.machines[machine].id).map(|part| &part.1)
        };
        if snapshot.map.machines().iter().any(|machine| part(machine).is_none()) {
            return Err(Error::new(
                code::SERIALIZATION_FAILURE,
                "the cluster's machines have changed since this snapshot was exported",
            )
            .hint("Make the slot afresh."));
        }
        self.dismiss(|_| true).await;
        self.current.view = View::Starting;
        self.join(snapshot.map.machines(), snapshot, super::Leasing::Usual).await?;
        let begin = format!("BEGIN{}", Modes { level: Some(Level::RepeatableRead), ..self.current.modes });
        for (machine, conn) in self.conns(snapshot.map.machines()) {
            conn.roll_back_first();
            conn.begin(&begin);
            conn.run(&format!("SET TRANSACTION SNAPSHOT {}", quote::literal(part(machine).map_or("", String::as_str))))
                .await?;
        }
        self.note_epoch(exported.epoch.min(snapshot.epoch));
        self.finish_start();
        Ok(())
    }

    fn finish_start(&mut self) {
        // Some of the log's statements would have taken a snapshot.
        for member in &mut self.members {
            self.current.log.iter().for_each(|entry| entry.replay(&mut member.lease.conn));
        }
        self.note_access(self.machines(), Access::Reads);
        self.current.view = View::Shared;
    }

    /// Has members that have begun, and have no snapshot yet, take theirs together. They get only one try.
    pub async fn share_snapshot(&mut self, snapshot: &Snapshot, tries: Tries) -> Result<()> {
        let (machines, mut tries) = (self.machines(), Tries { is_careful: true, ..tries });
        let (pass, _) = self.pass(machines, MachineSet::EMPTY, &mut tries, snapshot).await?;
        // Cut short, this leaves snapshots on some machines, and no savepoint undoes those.
        self.current.savepoints_in_doubt = true;
        let marks = self.take_marks(machines).await?;
        if self.gates.judge(&pass, &marks, u32::MAX) != Verdict::Agreed {
            return Err(Error::new(code::SERIALIZATION_FAILURE, "could not take one snapshot of several machines")
                .hint("Run the transaction again."));
        }
        metrics::counter!("keyway_consistent_reads_total").increment(1);
        self.note_access(machines, Access::Reads);
        (self.current.view, self.current.savepoints_in_doubt) = (View::Shared, false);
        Ok(())
    }

    async fn take_marks(&mut self, machines: MachineSet) -> Result<Vec<(MachineId, Mark)>> {
        let requests = self.conns(machines).map(async |(machine, conn)| {
            conn.start_with_own(Own::Mark, &[]);
            conn.sync_early();
            let reply = conn.finish().await?;
            let mark = reply.rows.first().and_then(|row| Mark::read(row));
            Ok((machine, mark.ok_or_else(|| Error::internal("a machine gave no mark"))?))
        });
        try_join_all(requests).await
    }

    /// Lets go of members that failed to start.
    pub(super) async fn abandon_start(&mut self) {
        if self.current.view == View::Starting {
            self.dismiss(|_| true).await;
            self.current.view = View::Separate;
        }
    }
}
