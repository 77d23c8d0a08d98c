//! Committing on several machines at once.
//!
//! One writer, the decider, never prepares: its own COMMIT, which holds a decision row, is the moment
//! at which the whole transaction commits. Whatever fails afterwards, recovery finds that row and
//! finishes the others; whatever fails before, it finds none and rolls them back.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::future::join_all;
use itertools::Itertools;
use tokio::time::timeout;
use tracing::warn;

use super::id::CommitId;
use super::{CLEAN_UP_LIMIT, Member, Transaction, recovery};
use crate::backend::{Own, Reply};
use crate::catalog::{Catalog, Snapshot};
use crate::error::{Error, Result, code};
use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::quote;
use crate::wire::request::Value;

const FLUSH_AND_COMMIT: &str = "SELECT keyway.flush_draws(); COMMIT";
const FLUSHED: &str = "SELECT pg_catalog.pg_wal_lsn_diff(pg_catalog.pg_current_wal_flush_lsn(), '0/0')";

/// A member whose part must commit with the others' or not at all.
struct Participant {
    machine: MachineId,
    /// It has only locks or notifications at stake.
    only_locks: bool,
    /// Empty if it is the only one.
    transaction_id: String,
}

fn unknown_outcome(cause: &Error) -> Error {
    Error::new(code::OUTCOME_UNKNOWN, format!("the transaction may or may not have committed: {}", cause.message()))
        .hint("It is whole or absent. Check before you run it again.")
}

/// In a failed transaction COMMIT and PREPARE answer ROLLBACK, with no error.
fn expect_tag(reply: Reply, tag: &str) -> Result<Reply> {
    if reply.tag.text() == tag { Ok(reply) } else { Err(rolled_back()) }
}

/// Postgres's own words would blame a PREPARE that the client never sent.
fn explain_unpreparable(error: Error) -> Error {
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

fn token(catalog: &Catalog, participant: &Participant, snapshot: &Snapshot) -> String {
    catalog.commit_token(snapshot.machines[participant.machine].id, &participant.transaction_id)
}

/// The error for a lost reply to a statement that was to commit by itself.
pub fn in_doubt(txn: &Transaction, cause: Error) -> Error {
    let lost = txn.members.iter().any(|member| member.lease.conn.is_broken() && member.access > Some(Access::Reads));
    if lost { unknown_outcome(&cause) } else { cause }
}

/// Commits on all members, in two phases if several take part, and gives their notices. They stay until `end`; after an error, roll back.
/// A cancel can stop the deferred checks or a single writer's COMMIT, but not a two-phase commit.
pub async fn commit(
    txn: &mut Transaction,
    snapshot: &Snapshot,
    poll_cancel: impl Fn(&Context<'_>) -> Poll<()>,
) -> Result<Vec<Bytes>> {
    let mut notices = Vec::new();
    let mut participants = tokio::select! {
        biased;
        participants = participants(txn, &mut notices) => participants?,
        () = poll_fn(|cx| poll_cancel(cx)) => return Err(Error::cancelled()),
    };
    // Only the decider may be unpreparable. A member that only holds locks takes part if there is a writer and it can be
    // prepared. Home also does if every writer can be. The rest commit last, with the readers.
    let unpreparable = if txn.is_pinned() {
        txn.current.unpreparable.union(MachineSet::only(txn.home))
    } else {
        txn.current.unpreparable
    };
    let writers: MachineSet = participants.iter().filter(|own| !own.only_locks).map(|own| own.machine).collect();
    let may_stay = |machine| {
        writers.intersection(unpreparable).is_empty() && machine == txn.home || !unpreparable.contains(machine)
    };
    participants.retain(|own| !own.only_locks || !writers.is_empty() && may_stay(own.machine));
    let taking_part: MachineSet = participants.iter().map(|own| own.machine).collect();
    let mut readers = txn.machines().minus(taking_part);

    // What the writes rest on must be durable first, and come first in the change stream.
    let relied_on = readers.intersection(txn.current.relied_on);
    if !relied_on.is_empty() {
        let (positions, catalog) =
            (flush(txn, relied_on, unpreparable, snapshot, &mut notices).await?, Arc::clone(&txn.catalog));
        readers = readers.minus(relied_on.minus(unpreparable));
        for (machine, conn) in txn.conns(writers) {
            let token = catalog.commit_token(snapshot.machines[machine].id, &format!("after {positions}"));
            conn.precede_own(Own::MarkAfter, &[Value::text(&positions), Value::text(&token)]);
        }
    }

    // Home decides whenever it takes part, unless only another holds what can't be prepared.
    let prefer_home =
        |machines: MachineSet| Some(txn.home).filter(|&home| machines.contains(home)).or(machines.first());
    match prefer_home(taking_part.intersection(unpreparable)).or(prefer_home(taking_part)) {
        None => {}
        Some(only) if taking_part.len() == 1 => {
            let sql = if txn.current.relied_on.contains(only) { FLUSH_AND_COMMIT } else { "COMMIT" };
            let conn = txn.conn(only)?;
            conn.query(sql.as_bytes());
            let reply = conn.finish_or_cancel(poll_cancel).await.map_err(|cause| in_doubt(txn, cause))?;
            notices.extend(expect_tag(reply, "COMMIT")?.notices);
        }
        Some(decider) => notices.extend(two_phase(txn, decider, &participants, snapshot).await?),
    }
    // Readers go last, as one may have notified.
    if !readers.is_empty() {
        let replies = timeout(CLEAN_UP_LIMIT, each(txn, readers, |_| "COMMIT".to_owned())).await;
        for reply in replies.unwrap_or_default() {
            match reply {
                Ok(reply) => notices.extend(reply.notices),
                Err(error) if error.code() == code::CONNECTION_FAILURE => {}
                Err(error) if taking_part.is_empty() => return Err(error),
                Err(error) => warn!("a machine that only read failed to commit: {}", error.message()),
            }
        }
    }
    Ok(notices)
}

/// Makes these members' logs durable, and commits on those that aren't `kept`. Gives each machine's id and how far its log has come.
async fn flush(
    txn: &mut Transaction,
    machines: MachineSet,
    kept: MachineSet,
    snapshot: &Snapshot,
    notices: &mut Vec<Bytes>,
) -> Result<String> {
    let (ended, mut positions) = (machines.minus(kept), Vec::new());
    for machine in machines.intersection(kept).iter() {
        let position: i64 =
            txn.catalog.control(machine).await?.query_one_scalar("SELECT keyway.log_position()", &[]).await?;
        positions.push(format!("{} {position}", snapshot.machines[machine].id));
    }
    // In a failed transaction, the first of these fails.
    for (machine, reply) in ended.iter().zip(each(txn, ended, |_| format!("{FLUSH_AND_COMMIT}; {FLUSHED}")).await) {
        let reply = reply?;
        let position = reply.rows.len().checked_sub(1).and_then(|last| reply.text(last, 0)).ok_or_else(rolled_back)?;
        positions.push(format!("{} {position}", snapshot.machines[machine].id));
        notices.extend(reply.notices);
    }
    Ok(positions.join(" "))
}

/// A SELECT can write and an UPDATE may not, so where several may have, the machines are asked.
/// Deferred checks run now, since they can wait for row locks and must not do so inside the gate.
async fn participants(txn: &mut Transaction, notices: &mut Vec<Bytes>) -> Result<Vec<Participant>> {
    let (is_alone, may_hold_more_than_rows) = (txn.members.len() == 1, txn.current.may_hold_more_than_rows);
    let was_writable = if txn.is_read_only_in_savepoint() { txn.machines() } else { txn.current.kept_writable };
    let mut asked: Vec<&mut Member> =
        txn.members.iter_mut().filter(|member| is_alone || member.access > Some(Access::Reads)).collect();
    if let [only] = &asked[..] {
        return Ok(vec![Participant { machine: only.machine, only_locks: false, transaction_id: String::new() }]);
    }
    let home_has_notified = txn.current.unpreparable.contains(txn.home);
    let ask = async |member: &mut &mut Member| {
        let (machine, has_notified) = (member.machine, home_has_notified && member.machine == txn.home);
        let conn = &mut member.lease.conn;
        // Postgres doesn't time the checks that a commit runs.
        conn.precede_own(Own::NoTimeout, &[]);
        conn.start_with_own(Own::CheckConstraints, &[]);
        match member.access {
            Some(Access::Writes) if was_writable.contains(machine) => {
                conn.call("SELECT pg_catalog.pg_current_xact_id()::pg_catalog.xid", &[], false)
            }
            Some(Access::MayWrite) if may_hold_more_than_rows || has_notified => {
                let question = format!(
                    "SELECT CASE WHEN stake IS NULL THEN pg_catalog.pg_current_xact_id_if_assigned() \
                     ELSE pg_catalog.pg_current_xact_id() END::pg_catalog.xid, stake FROM keyway.stake({has_notified}) stake"
                );
                conn.call(&question, &[], false);
            }
            // Where it was read-only from the start, a write has failed.
            access => {
                conn.start_with_own(
                    Own::TransactionId,
                    &[Value::text(if access == Some(Access::Writes) { "t" } else { "f" })],
                );
                conn.sync();
            }
        }
        let reply = conn.finish().await?;
        let only_locks = reply.text(0, 1) == Some("locks");
        let participant = reply.text(0, 0).map(|id| Participant { machine, only_locks, transaction_id: id.to_owned() });
        member.access = Some(if participant.is_some() && !only_locks { Access::Writes } else { Access::Reads });
        Ok((participant, reply.notices))
    };
    let mut participants = Vec::new();
    for (participant, own) in join_all(asked.iter_mut().map(ask)).await.into_iter().collect::<Result<Vec<_>>>()? {
        participants.extend(participant.filter(|own| !own.only_locks || !pause::is_off("lock-holders")));
        notices.extend(own);
    }
    Ok(participants)
}

async fn each(txn: &mut Transaction, machines: MachineSet, sql: impl Fn(MachineId) -> String) -> Vec<Result<Reply>> {
    let requests = txn.conns(machines).map(|(machine, conn)| {
        conn.query(sql(machine).as_bytes());
        conn.finish()
    });
    join_all(requests).await
}

async fn two_phase(
    txn: &mut Transaction,
    decider: MachineId,
    all: &[Participant],
    snapshot: &Snapshot,
) -> Result<Vec<Bytes>> {
    metrics::counter!("keyway_two_phase_commits_total").increment(1);
    let (catalog, members) = (Arc::clone(&txn.catalog), txn.machines());
    let others: MachineSet = all.iter().map(|own| own.machine).filter(|&machine| machine != decider).collect();
    let conn = txn.conn(decider)?;
    let id = CommitId::new(&catalog.cluster, snapshot.machines[decider].id, conn.pid, conn.started);
    let name = |machine: MachineId| id.prepared_name(snapshot.machines[machine].id);
    let named = |command: &str, machine: MachineId| format!("{command} {}", quote::literal(&name(machine)));
    // Each prepared machine holds an advisory lock for each of these. A session that has used one of them may know of the
    // commit, and waits for that lock. See `txn::seen`.
    let used = if txn.is_pinned() { members.union(MachineSet::only(txn.home)) } else { members };
    let used = format!("{{{}}}", used.iter().map(|machine| snapshot.machines[machine].id).format(","));
    let parts = format!("{} {}", id.decision(), all.iter().map(|own| snapshot.machines[own.machine].id).format(" "));
    let enter = |txn: &mut Transaction, own: &Participant| {
        let (releases, token) = (txn.writable_again(own.machine), token(&catalog, own, snapshot));
        let conn = txn.conn(own.machine)?;
        releases.iter().for_each(|sql| conn.precede(sql));
        match own.machine == decider {
            true => conn.precede_own(Own::Decide, &[&token, id.decision(), &parts].map(Value::text)),
            false => conn.precede_own(Own::EnterGate, &[&token, &name(own.machine), &used, &parts].map(Value::text)),
        }
        Ok::<_, Error>(())
    };
    pause::at("commit-begun").await;
    txn.gates.forget_readings();
    // The row goes in before anything is prepared. Recovery, which can see only prepared
    // transactions, then always meets it, and waits for its fate.
    all.iter().filter(|own| own.machine == decider).try_for_each(|own| enter(txn, own))?;
    let conn = txn.conn(decider)?;
    conn.sync();
    conn.finish().await?;
    pause::at("commit-recorded").await;

    // `decide` took the first gate, which keeps out whoever takes them in order. The rest are taken at once.
    all.iter().filter(|own| own.machine != decider).try_for_each(|own| enter(txn, own))?;
    let replies = each(txn, others, |machine| named("PREPARE TRANSACTION", machine)).await;
    let replies: Vec<Result<Reply>> = replies
        .into_iter()
        .map(|reply| expect_tag(reply.map_err(explain_unpreparable)?, "PREPARE TRANSACTION"))
        .collect();
    let prepared: MachineSet =
        others.iter().zip(&replies).filter(|(_, reply)| reply.is_ok()).map(|(machine, _)| machine).collect();
    pause::at("commit-prepared").await;
    let conn = txn.conn(decider)?;
    let outcome = match replies.into_iter().collect::<Result<Vec<Reply>>>() {
        Err(cause) => conn.run("ROLLBACK").await.and(Err(cause.clone())).or(Err(cause)),
        Ok(replies) => match conn.run("COMMIT").await {
            Ok(last) => expect_tag(last, "COMMIT")
                .map(|last| replies.into_iter().chain([last]).flat_map(|reply| reply.notices).collect()),
            // Only the decision row can say what became of it.
            Err(cause) if conn.is_broken() => {
                txn.seen.hear(members);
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
    let finished = timeout(CLEAN_UP_LIMIT, each(txn, prepared, |machine| named(command, machine))).await;
    if !finished.is_ok_and(|replies| replies.iter().all(Result::is_ok)) {
        txn.seen.hear(members);
        // The control role can finish what this one can't, say after SET LOCAL ROLE.
        if !timeout(CLEAN_UP_LIMIT, recovery::settle(&catalog, &id)).await.is_ok_and(|settled| settled.is_ok()) {
            warn!(commit = id.decision(), "left a decided commit for recovery to finish");
        }
    }
    pause::at("commit-finished").await;
    outcome
}
