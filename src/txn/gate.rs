//! Seeing each commit across machines whole or not at all.
//!
//! Such a commit holds every writer's gate from before it is decided until it ends on that machine. So
//! while a reader holds the gates of all its machines, no commit has ended on only some of them.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::Transaction;
use crate::catalog::Snapshot;
use crate::error::{Error, Result, code};
use crate::pause;
use crate::placement::MachineSet;
use crate::plan::Access;

/// Commits queue behind a waiting reader, so it soon gives way. The machine ends one whose proxy has
/// stopped. None of these statements takes a snapshot.
const ENTER: &str = "SAVEPOINT \"keyway: gate\"; SET LOCAL idle_in_transaction_session_timeout = '4s'; \
    SET LOCAL lock_timeout = '100ms'";
const LOCK: &str = "LOCK TABLE keyway.gate IN SHARE MODE; SET LOCAL lock_timeout = 0";
const LEAVE: [&str; 2] = ["ROLLBACK TO \"keyway: gate\"", "RELEASE \"keyway: gate\""];
const FIRST_BACKOFF: Duration = Duration::from_millis(5);
const MAX_BACKOFF: Duration = Duration::from_millis(400);

/// What the members' snapshots have to do with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    /// Each takes its own, when it likes.
    Separate,
    /// The members have only locked tables, and must share a snapshot before anything takes one.
    Due,
    /// New members are starting, and have yet to catch up on the log.
    Starting,
    /// The members share one, which no other machine can join.
    Shared,
    /// The same for one statement, in a READ COMMITTED transaction that goes on with other members.
    Borrowed,
}

impl Transaction {
    /// Locks the gates in machine order, as commits do, and keeps them until `leave_gates`.
    pub async fn enter_gates(&mut self, machines: MachineSet, patience: Duration) -> Result<()> {
        let sql = if pause::is_off("gate") { ENTER.to_owned() } else { format!("{ENTER}; {LOCK}") };
        let (mut backoff, mut blocker) = (FIRST_BACKOFF, String::new());
        let attempts = async {
            'attempt: loop {
                let mut entered = MachineSet::EMPTY;
                for machine in machines.iter() {
                    entered = entered.union(MachineSet::only(machine));
                    let conn = self.conn(machine)?;
                    match conn.run(&sql).await {
                        Err(error) if matches!(error.code(), code::LOCK_NOT_AVAILABLE | code::DEADLOCK) => {
                            blocker = format!(" on machine \"{}\"", conn.dialer.name);
                            metrics::counter!("keyway_gate_retries_total").increment(1);
                            self.leave_gates(entered).await?;
                            sleep(backoff).await;
                            backoff = MAX_BACKOFF.min(backoff * 2);
                            continue 'attempt;
                        }
                        reply => drop(reply?),
                    }
                }
                return Ok(());
            }
        };
        timeout(patience, attempts).await.unwrap_or_else(|_| {
            let message = format!("a consistent read waited {patience:?} for commits{blocker} to finish");
            Err(Error::new(code::LOCK_NOT_AVAILABLE, message)
                .hint("Run it again. `keyway status` shows the commits that are in doubt."))
        })?;
        pause::at("gate-entered").await;
        Ok(())
    }

    /// Also undoes all that was done since `enter_gates`, except that a transaction keeps its snapshot.
    pub async fn leave_gates(&mut self, machines: MachineSet) -> Result<()> {
        let sql = LEAVE.join("; ");
        join_all(self.conns(machines).map(|(_, conn)| conn.run(&sql))).await.into_iter().try_for_each(|r| r.map(drop))
    }

    /// Replaces the members, which must hold nothing that the log doesn't, with REPEATABLE READ ones that
    /// share a snapshot. A machine that isn't `needed` is left out if it can't be reached.
    pub async fn restart(
        &mut self,
        needed: MachineSet,
        wanted: MachineSet,
        snapshot: &Snapshot,
        patience: Duration,
    ) -> Result<()> {
        self.dismiss(|_| true).await;
        self.view = View::Starting;
        let mut spare = wanted.minus(needed);
        loop {
            spare = spare.iter().filter(|&machine| !self.pools.seems_down(machine)).collect();
            match self.join(needed.union(spare), snapshot).await {
                Err(error)
                    if error.code() == code::CANNOT_CONNECT
                        && spare.iter().any(|machine| self.pools.seems_down(machine)) => {}
                joined => break joined?,
            }
        }
        self.share_snapshot(patience).await
    }

    /// Has members that have no snapshot yet take theirs together.
    pub async fn share_snapshot(&mut self, patience: Duration) -> Result<()> {
        let machines = self.machines();
        self.enter_gates(machines, patience).await?;
        // Cut short, this leaves snapshots on some machines, and no savepoint undoes those.
        self.savepoints_in_doubt = self.view == View::Due;
        let log = if self.view == View::Starting { &self.log[..] } else { &[] };
        let requests = self.members.iter_mut().map(|member| {
            let conn = &mut member.lease.conn;
            ["SELECT"].iter().chain(&LEAVE).for_each(|sql| conn.precede(sql));
            log.iter().for_each(|entry| entry.replay(conn));
            conn.sync();
            conn.finish()
        });
        join_all(requests).await.into_iter().try_for_each(|reply| reply.map(drop))?;
        metrics::counter!("keyway_consistent_reads_total").increment(1);
        self.note_access(machines, Access::Reads);
        (self.view, self.savepoints_in_doubt) = (View::Shared, false);
        Ok(())
    }

    /// Lets go of members that serve one statement only, or that failed to start.
    pub async fn end_borrowing(&mut self) {
        if matches!(self.view, View::Starting | View::Borrowed) {
            self.dismiss(|_| true).await;
            self.view = View::Separate;
        }
    }
}
