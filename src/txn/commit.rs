//! Committing on several machines at once.
//!
//! One writer, the decider, never prepares: its own COMMIT, which holds a decision row, is the moment
//! at which the whole transaction commits. Whatever fails afterwards, recovery finds that row and
//! finishes the others; whatever fails before, it finds none and rolls them back.

use std::future::poll_fn;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::future::join_all;
use tokio::time::timeout;
use tracing::warn;

use super::id::CommitId;
use super::transaction::{CLEAN_UP_LIMIT, Member};
use super::{Transaction, recovery};
use crate::backend::Reply;
use crate::catalog::Snapshot;
use crate::error::{Error, Result, code};
use crate::pause;
use crate::placement::{HOME, MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::quote;

const GATE_AND_PREPARE: &str = "SELECT keyway.commit_durably(); SET LOCAL lock_timeout = 0; LOCK TABLE keyway.gate IN ROW EXCLUSIVE MODE; PREPARE TRANSACTION";

fn unknown_outcome(cause: &Error) -> Error {
    Error::new(code::OUTCOME_UNKNOWN, format!("the transaction may or may not have committed: {}", cause.message()))
        .hint("It is whole or absent. Check before you run it again.")
}

/// In a failed transaction COMMIT and PREPARE answer ROLLBACK, with no error.
fn expect_tag(reply: Reply, tag: &str) -> Result<Reply> {
    if reply.tag.text() == tag { Ok(reply) } else { Err(rolled_back()) }
}

/// Postgres's own words would blame a PREPARE that the client never sent.
fn unpreparable(error: Error) -> Error {
    if error.code() != code::NOT_SUPPORTED || !error.message().contains("PREPARE") {
        return error;
    }
    Error::refusal(
        "this transaction can't commit on several machines, because of where it notified or used temporary tables",
        "Have it notify on one machine only: keep its triggers to one key, or send NOTIFY from the client.",
    )
    .detail(format!("The machine said: {}.", error.message()))
}

fn rolled_back() -> Error {
    Error::new(code::TRANSACTION_ROLLBACK, "the transaction was rolled back on all machines").hint("Run it again.")
}

impl Transaction {
    /// The error for a lost reply to a statement that was to commit by itself.
    pub fn in_doubt(&self, cause: Error) -> Error {
        let lost =
            self.members.iter().any(|member| member.lease.conn.is_broken() && member.access > Some(Access::Reads));
        if lost { unknown_outcome(&cause) } else { cause }
    }

    pub fn note_unpreparable(&mut self, machines: MachineSet) {
        self.unpreparable = self.unpreparable.union(machines);
    }

    /// Gives the machines' notices. The members stay until `end`; after an error, roll back.
    /// A cancel can stop the deferred checks or a lone writer's COMMIT, but not a two-phase commit.
    pub async fn commit(
        &mut self,
        snapshot: &Snapshot,
        poll_cancel: impl Fn(&Context<'_>) -> Poll<()>,
    ) -> Result<Vec<Bytes>> {
        let (mut notices, mut writers) = (Vec::new(), self.machines());
        if writers.len() > 1 {
            writers = tokio::select! {
                biased;
                writers = self.writers(&mut notices) => writers?,
                () = poll_fn(|cx| poll_cancel(cx)) => return Err(Error::cancelled()),
            };
        }
        // Home is first, so it decides whenever it wrote, unless only another holds what can't be prepared.
        let bound = if self.pins { self.unpreparable.union(MachineSet::only(HOME)) } else { self.unpreparable };
        let Some(decider) = writers.intersection(bound).first().or(writers.first()) else {
            return Ok(self.commit_readers(self.machines()).await);
        };
        let others = writers.minus(MachineSet::only(decider));
        notices.extend(if others.is_empty() {
            let conn = self.conn(decider)?;
            conn.query(b"COMMIT");
            let reply = conn.finish_or_cancel(poll_cancel).await.map_err(|cause| self.in_doubt(cause))?;
            expect_tag(reply, "COMMIT")?.notices
        } else {
            self.two_phase(decider, others, snapshot).await?
        });
        // Readers go last: one may hold a lock that guards the writes, or a NOTIFY about them.
        notices.extend(self.commit_readers(self.machines().minus(writers)).await);
        Ok(notices)
    }

    /// A SELECT can write and an UPDATE may not, so where several may have, the machines are asked.
    /// Deferred checks run now, since they can wait for row locks and must not do so inside the gate.
    async fn writers(&mut self, notices: &mut Vec<Bytes>) -> Result<MachineSet> {
        let may_write = |member: &Member| member.access > Some(Access::Reads);
        if self.members.iter().filter(|member| may_write(member)).count() > 1 {
            let ask = async |member: &mut Member| {
                // Postgres doesn't time the checks that a commit runs.
                const CHECK: &str = "SET LOCAL statement_timeout = 0; SET CONSTRAINTS ALL IMMEDIATE";
                const CHECK_AND_ASK: &str = "SET LOCAL statement_timeout = 0; SET CONSTRAINTS ALL IMMEDIATE; \
                                             SELECT pg_catalog.pg_current_xact_id_if_assigned()";
                let is_known = member.access == Some(Access::Writes);
                let reply = member.lease.conn.run(if is_known { CHECK } else { CHECK_AND_ASK }).await?;
                let wrote = is_known || reply.text(0, 0).is_some();
                member.access = Some(if wrote { Access::Writes } else { Access::Reads });
                Ok(reply.notices)
            };
            let asked = join_all(self.members.iter_mut().filter(|member| may_write(member)).map(ask)).await;
            notices.extend(asked.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten());
        }
        Ok(self.members.iter().filter(|member| may_write(member)).map(|member| member.machine).collect())
    }

    async fn commit_readers(&mut self, readers: MachineSet) -> Vec<Bytes> {
        if readers.is_empty() {
            return Vec::new();
        }
        let replies = timeout(CLEAN_UP_LIMIT, self.each(readers, |_| "COMMIT".to_owned())).await;
        replies.into_iter().flatten().flatten().flat_map(|reply| reply.notices).collect()
    }

    async fn each(&mut self, machines: MachineSet, sql: impl Fn(MachineId) -> String) -> Vec<Result<Reply>> {
        let requests = self.conns(machines).map(|(machine, conn)| {
            conn.query(sql(machine).as_bytes());
            conn.finish()
        });
        join_all(requests).await
    }

    async fn two_phase(&mut self, decider: MachineId, others: MachineSet, snapshot: &Snapshot) -> Result<Vec<Bytes>> {
        metrics::counter!("keyway_two_phase_commits_total").increment(1);
        let (catalog, writable) = (std::sync::Arc::clone(&self.catalog), self.writable_again(decider));
        let conn = self.conn(decider)?;
        let id = CommitId::new(&catalog.cluster, snapshot.machines[decider].id, conn.pid, conn.started);
        let named = |command: &str, machine: MachineId| {
            format!("{command} {}", quote::literal(&id.prepared_name(snapshot.machines[machine].id)))
        };
        pause::at("commit-begun").await;
        // The row goes in before anything is prepared. Recovery, which can see only prepared
        // transactions, then always meets it, and waits for its fate.
        conn.run(&format!("{writable}SELECT keyway.decide({})", quote::literal(id.decision()))).await?;
        pause::at("commit-recorded").await;

        // `decide` took the first gate, which keeps out the readers that go through it. The rest are
        // taken at once; a reader that meets them out of order gives way.
        let replies = self.each(others, |machine| named(GATE_AND_PREPARE, machine)).await;
        let replies: Vec<Result<Reply>> =
            replies.into_iter().map(|reply| expect_tag(reply.map_err(unpreparable)?, "PREPARE TRANSACTION")).collect();
        let prepared: MachineSet =
            others.iter().zip(&replies).filter(|(_, reply)| reply.is_ok()).map(|(machine, _)| machine).collect();
        pause::at("commit-prepared").await;
        let conn = self.conn(decider)?;
        let outcome = match replies.into_iter().collect::<Result<Vec<Reply>>>() {
            Err(cause) => conn.run("ROLLBACK").await.and(Err(cause.clone())).or(Err(cause)),
            Ok(replies) => match conn.run("COMMIT").await {
                Ok(last) => expect_tag(last, "COMMIT")
                    .map(|last| replies.into_iter().chain([last]).flat_map(|reply| reply.notices).collect()),
                // Only the decision row can say what became of it.
                Err(cause) if conn.is_broken() => {
                    return match timeout(CLEAN_UP_LIMIT, recovery::settle_afresh(&catalog, &id)).await {
                        Ok(Ok(true)) => Ok(Vec::new()),
                        Ok(Ok(false)) => Err(rolled_back().detail(cause.message())),
                        _ => Err(unknown_outcome(&cause)),
                    };
                }
                Err(cause) => Err(cause),
            },
        };

        pause::at("commit-decided").await;
        let command = if outcome.is_ok() { "COMMIT PREPARED" } else { "ROLLBACK PREPARED" };
        let finished = timeout(CLEAN_UP_LIMIT, self.each(prepared, |machine| named(command, machine))).await;
        if !finished.is_ok_and(|replies| replies.iter().all(Result::is_ok)) {
            // The control role can finish what this one can't, say after SET LOCAL ROLE.
            if !timeout(CLEAN_UP_LIMIT, recovery::settle(&catalog, &id)).await.is_ok_and(|settled| settled.is_ok()) {
                warn!(commit = id.decision(), "left a decided commit for recovery to finish");
            }
        }
        pause::at("commit-finished").await;
        outcome
    }
}
