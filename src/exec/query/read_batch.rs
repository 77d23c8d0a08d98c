//! Autocommit reads that are ready at the same moment share one request, and so one write and one read.
//!
//! A *read batch* is executions of one statement, on one machine and with the same settings, so that none waits for a lock
//! that it would not have met alone. The session that came first *leads*: it leases the connection, sends them all
//! with one Sync, and hands out the results. They share a transaction, which starts after each has been asked for
//! and ends before any is answered, so each sees what it might have seen alone.
//!
//! A batch is only an attempt. After an error, a notice, a long result or a long wait, each runs alone, and what the
//! machine still says on the shared connection is thrown away. So only statements that can be run twice take part,
//! and no client's error, cancel or timeout ever ends another's statement.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::channel::oneshot;
use tokio::task::{spawn_local, yield_now};
use tokio::time::timeout;

use super::forward;
use crate::backend::{Conn, StatementKey};
use crate::cold::cold;
use crate::error::Result;
use crate::exec::direct::{add_call, relay_result};
use crate::exec::statement::batches::{Follower, ReadBatches};
use crate::exec::statement::eligibility::PATIENCE;
use crate::exec::{Call, Context, Fetch, Job, Outcome, StatementRun};
use crate::net::let_others_run;
use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::command::Level;
use crate::txn::{Leasing, Transaction, add_wait};
use crate::wire::{request, split_frame, tag};

/// Of a text, and of its arguments.
const MAX_SIZE: usize = 4096;
/// After a batch, so many leaders in a row may look for followers in vain. Each look is a system call.
const LOOKS: u8 = 4;

/// For a keyed read that is a transaction by itself, and may be run twice.
pub fn batches_for<'a>(
    run: &StatementRun<'_>,
    job: &Job<'a>,
    machines: MachineSet,
) -> Option<(&'a ReadBatches, MachineId)> {
    let Call { statement, arguments, fetch, last, .. } = job.call;
    let is_whole = last && fetch == Fetch::All && run.txn.holds_nothing() && job.is_direct(machines);
    let is_small = statement.sql.len() <= MAX_SIZE && arguments.is_none_or(|own| own.size() <= MAX_SIZE);
    let is_plain = run.leasing == Leasing::Usual && !run.client.link.converts();
    job.needs.batches.as_ref().zip(machines.first()).filter(|_| is_whole && is_small && is_plain)
}

/// Or alone, which shows whether the statement is quick enough for batches.
pub async fn send_in_batch(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    batches: &ReadBatches,
    machine: MachineId,
) -> Result<Outcome> {
    let (start, context, only) = (run.client.link.presence.since.get(), job.context, MachineSet::only(machine));
    if run.worker.pipelines_reads.get()
        && (batches.eligibility.is_eligible() || pause::is_off("read-batch-eligibility"))
        // The wait would take the snapshot that the reads share.
        && (context.default_level < Level::RepeatableRead || ahead_of(run.txn, machine, context).is_empty())
        && let Some(result) = lead_or_follow(run, job, batches, machine).await?
    {
        run.txn.seen.note_wait(machine, start);
        run.txn.seen.hear(only);
        batches.eligibility.note_shared(start.elapsed());
        return relay_result(run, &result, job.call, machine, context);
    }
    run.join(only, &context.snapshot).await?;
    let (pool_wait, outcome) = (start.elapsed(), forward(run, job, only).await);
    batches.eligibility.note_alone(start.elapsed(), pool_wait, outcome.is_err());
    outcome
}

fn ahead_of(txn: &Transaction, machine: MachineId, context: &Context) -> MachineSet {
    if context.consistent_reads { txn.ahead_of(machine) } else { MachineSet::EMPTY }
}

/// Gives the query's replies. After `None` it must be run alone, and its machine may have joined.
async fn lead_or_follow(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    batches: &ReadBatches,
    machine: MachineId,
) -> Result<Option<Bytes>> {
    let Job { call, context, .. } = *job;
    if let Some(batch) = batches.find(machine, context, run.txn) {
        let (sender, result) = oneshot::channel();
        batch.followers.borrow_mut().push(Follower {
            statement: call.statement.clone(),
            arguments: call.arguments.cloned(),
            describe: call.describe,
            ahead: ahead_of(run.txn, machine, context),
            result: sender,
        });
        drop(batch);
        return run.client.wait(async { Ok(result.await.ok()) }).await;
    }
    let followers = await_followers(run, batches, machine, context).await?;
    if followers.is_empty() {
        return Ok(None);
    }
    let ahead = followers.iter().fold(ahead_of(run.txn, machine, context), |all, follower| all.union(follower.ahead));
    let (limit, conn) = (run.patience(), run.txn.conn(machine)?);
    if !ahead.is_empty() {
        add_wait((machine, conn), ahead, |_| Duration::ZERO, &context.snapshot, limit);
    }
    for call in followers.iter().map(Follower::call).chain([call]) {
        add_call(conn, call, machine, b"", context);
    }
    forbid_writes(conn);
    conn.sync();
    run.worker.counters.pipelined.increment(1 + followers.len() as u64);
    let patience = if pause::is_off("read-batch-patience") { 600 * PATIENCE } else { PATIENCE };
    let results = async { Ok(timeout(patience, poll_fn(|cx| conn.poll_shared_result(cx))).await.ok().flatten()) };
    match run.client.wait(results).await {
        Ok(Some(mut results)) => {
            if !ahead.is_empty() {
                next_result(&mut results);
            }
            // A follower's client may have cancelled.
            followers.into_iter().for_each(|follower| drop(follower.result.send(next_result(&mut results))));
            Ok(Some(next_result(&mut results)))
        }
        failure => {
            abandon_batch(run.txn, batches, machine)?;
            failure
        }
    }
}

/// Has the machine join, and gives those that have come meanwhile.
async fn await_followers(
    run: &mut StatementRun<'_>,
    batches: &ReadBatches,
    machine: MachineId,
    context: &Context,
) -> Result<Vec<Follower>> {
    let (mut batch, only) = (Some(batches.open(machine, context, run.txn)), MachineSet::only(machine));
    if !run.txn.join_at_once(only, &context.snapshot, Leasing::Usual) {
        cold(|| async {
            // A follower's own wait starts only when it is let go, so that is done long before the pool gives up.
            let limit = run.worker.config().pool.wait_timeout / 10;
            let mut enlisting = pin!(run.join(only, &context.snapshot));
            match timeout(limit, &mut enlisting).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    batch = None;
                    enlisting.await
                }
            }
        })
        .await?;
    }
    run.note_enlisted(only, Access::Reads);
    if batches.looks_left.get() > 0 {
        // The replies that are ready go out and the sockets are looked at again, but nothing is waited for.
        yield_now().await;
    }
    let_others_run().await;
    if cfg!(debug_assertions) {
        cold(|| pause::at("read-batch-open")).await;
    }
    let followers = batch.map(|batch| batch.followers.take()).unwrap_or_default();
    batches.looks_left.update(|looks_left| if followers.is_empty() { looks_left.saturating_sub(1) } else { LOOKS });
    Ok(followers)
}

#[cold]
fn abandon_batch(txn: &mut Transaction, batches: &ReadBatches, machine: MachineId) -> Result<()> {
    metrics::counter!("keyway_pipelines_broken_total").increment(1);
    batches.eligibility.suspend();
    // Any of its Parses may have been skipped.
    txn.conn(machine)?.forget_statements();
    let mut abandoned = Box::new(txn.split_off());
    spawn_local(async move { abandoned.fail().await });
    Ok(())
}

/// Takes the replies up to the first CommandComplete off the front.
fn next_result(results: &mut Bytes) -> Bytes {
    let mut rest = &results[..];
    while split_frame(&mut rest).is_some_and(|(tag, _)| tag != tag::COMMAND_COMPLETE) {}
    results.split_to(results.len() - rest.len())
}

/// A write that the schema didn't reveal, or that DDL has just added, would be doubled if the batch committed and
/// was then abandoned. This fails its transaction first. It comes last, where a read-only mode would show to the reads.
fn forbid_writes(conn: &mut Conn) {
    const CHECK: &[u8] = b"/* Fails if a pipelined read wrote. */ \
        SELECT WHERE pg_catalog.pg_current_xact_id_if_assigned()::pg_catalog.text::boolean";
    let name = conn.prepare(StatementKey { digest: 0, context: 0 }, CHECK, Default::default);
    request::bind(conn.request(), b"", name.as_bytes(), &[], &[]);
    request::execute(conn.request(), b"", 0);
}
