//! Starting statements while shards move.
//!
//! A statement that uses rows first *enters*: it tells the barriers what it will touch, and waits if
//! those shards are being handed over. DDL instead waits for all moves to end.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{Context, StatementRun};
use crate::catalog::Snapshot;
use crate::error::{Error, Result, code};
use crate::placement::{MachineSet, ShardMap};
use crate::txn::{State, Transaction, View};
use crate::wire::response::Severity;

/// Naming a table also has the backend notice that its guards have changed.
const KEEPS_SNAPSHOT: &str = "SELECT pg_catalog.current_setting('transaction_isolation') IN ('repeatable read', 'serializable') \
    WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_am WHERE false)";
const FOR_EVER: Duration = Duration::from_secs(1 << 30);

/// Enters at once, if the context is current and no move concerns the transaction.
pub fn enter_at_once(run: &mut StatementRun<'_>, context: &Context, machines: MachineSet) -> bool {
    let moves = &context.snapshot.moves;
    moves.running.is_empty()
        && run.txn.joined_before(moves.last_flip).is_empty()
        && admit_to_shards(run, context, machines, MachineSet::EMPTY)
}

fn admit_to_shards(run: &mut StatementRun<'_>, context: &Context, machines: MachineSet, touches: MachineSet) -> bool {
    // A pipeline's steps may go wherever its inputs lead.
    let is_spread = machines.len() > 1 || run.minds_view(context);
    let machines = if is_spread { context.snapshot.map.machines() } else { machines };
    run.is_current(context)
        && run.worker.traffic.admit(&mut run.env.footprint.borrow_mut(), &context.snapshot, machines, touches)
}

/// `owners` routes the statement's keys by any map. `strays` says that code of the user's may write
/// other keys of the same machine. False means that the statement must be routed afresh.
pub async fn enter_shards(
    run: &mut StatementRun<'_>,
    context: &Context,
    machines: MachineSet,
    strays: bool,
    owners: impl Fn(&ShardMap) -> MachineSet,
) -> Result<bool> {
    refuse_older_snapshot(run, context, &owners).await?;
    let moves = &context.snapshot.moves;
    // A transaction that takes its snapshot everywhere at once may read any shard from it later.
    let mut touches = if run.minds_view(context) { moves.by_shard.machines() } else { owners(&moves.by_shard) };
    for (at, running) in moves.running.iter().enumerate().filter(|_| strays) {
        if machines.contains(running.source) || machines.contains(running.target) {
            touches = touches.union(MachineSet::only(at));
        }
    }
    if admit_to_shards(run, context, machines, touches) {
        return Ok(true);
    }
    if run.is_current(context) {
        metrics::counter!("keyway_held_statements_total").increment(1);
    }
    let limit = run.worker.config().pool.wait_timeout;
    if !await_change(run, context, limit).await? {
        return Err(Error::new(code::LOCK_NOT_AVAILABLE, format!("a move has held these shards for {limit:?}"))
            .hint("Run the statement again. keyway status shows whether home or the move's target is down."));
    }
    Ok(false)
}

/// For a statement on a table that is about to get another rule. False means that it must be routed afresh.
pub async fn pass_table_hold(run: &mut StatementRun<'_>, context: &Context) -> Result<bool> {
    let (limit, is_awaited) =
        (run.worker.config().pool.wait_timeout, run.env.footprint.borrow().is_awaited(&context.snapshot.moves));
    if is_awaited {
        return Ok(true);
    }
    metrics::counter!("keyway_held_statements_total").increment(1);
    if !await_change(run, context, limit).await? {
        return Err(Error::new(
            code::LOCK_NOT_AVAILABLE,
            format!("a table has been held for resharding for {limit:?}"),
        )
        .hint("Run the statement again when keyway reshard has finished."));
    }
    Ok(false)
}

/// For a statement whose keys aren't known. Nor are its tables, so it waits while any is held.
pub async fn enter_everywhere(run: &mut StatementRun<'_>) -> Result<Rc<Context>> {
    loop {
        let context = run.context().await?;
        if context.snapshot.schema.has_held_table() && !pass_table_hold(run, &context).await? {
            continue;
        }
        if enter_shards(run, &context, context.snapshot.map.machines(), false, ShardMap::machines).await? {
            return Ok(context);
        }
    }
}

/// Whether a statement on several machines must leave out the rows that each doesn't own. An older
/// transaction's snapshot may show some that have since been deleted.
pub fn may_meet_foreign_rows(txn: &Transaction, context: &Context) -> bool {
    !context.snapshot.moves.foreign.is_empty() || !txn.joined_before(context.snapshot.epoch).is_empty()
}

/// Waits for a newer snapshot than the context's, holding no connection that it can do without.
async fn await_change(run: &mut StatementRun<'_>, context: &Context, limit: Duration) -> Result<bool> {
    let (mut changes, deadline) = (run.worker.database.catalog.changes(), Instant::now() + limit);
    if !run.is_current(context) {
        return Ok(true);
    }
    match run.txn.state() {
        State::Idle => run.txn.release(),
        _ => run.txn.dismiss_unused().await,
    }
    let began_at = run.env.footprint.borrow().began_at;
    run.env.footprint.borrow_mut().rest(run.txn.machines());
    run.env.footprint.borrow_mut().began_at = began_at;
    let change = async { Ok(timeout_at(deadline, changes.changed()).await.is_ok()) };
    run.client.wait(change).await
}

/// A snapshot from before a flip lacks the rows that its machine has gained. One from before tables were
/// resharded lacks the last changes to their shadows.
async fn refuse_older_snapshot(
    run: &mut StatementRun<'_>,
    context: &Context,
    owners: impl Fn(&ShardMap) -> MachineSet,
) -> Result<()> {
    let snapshot = &context.snapshot;
    if run.txn.joined_before(snapshot.moves.last_flip).is_empty() {
        return Ok(());
    }
    // Its members have only locked tables, and a query would give each a snapshot of its own.
    if run.txn.current.view == View::Due {
        run.txn.note_epoch(snapshot.epoch);
        return Ok(());
    }
    run.txn.dismiss_unused().await;
    let older = run.txn.joined_before(snapshot.moves.last_flip);
    let replies = run.ask_each(older, KEEPS_SNAPSHOT, &[]).await?;
    if replies.iter().all(|reply| reply.text(0, 0) == Some("f")) {
        run.txn.note_epoch(snapshot.epoch);
        return Ok(());
    }
    let is_missed = |(owner, &flipped_at): (usize, &i64)| run.txn.joined_before(flipped_at).contains(owner);
    let missed: Vec<usize> =
        snapshot.map.owners().zip(&*snapshot.moves.flipped_at).map(is_missed).map(usize::from).collect();
    let is_resharded = !run.txn.joined_before(snapshot.moves.reshard_epoch).is_empty();
    if is_resharded || missed.contains(&1) && owners(&ShardMap::new(missed, 2)?).contains(1) {
        return Err(Error::new(code::SERIALIZATION_FAILURE, "could not serialize access due to a concurrent move")
            .detail("The rows have moved to another machine since this transaction took its snapshot.")
            .hint("Run the transaction again."));
    }
    Ok(())
}

/// Before DDL. A transaction that has done something may be what a move is waiting for, so it
/// doesn't wait, and `learn_members` refuses it.
pub async fn await_no_moves(run: &mut StatementRun<'_>) -> Result<()> {
    let mut has_said = false;
    while run.txn.used().is_empty() && !run.snapshot().moves.running.is_empty() {
        let context = run.context().await?;
        let Some(running) = context.snapshot.moves.running.first() else { continue };
        if !std::mem::replace(&mut has_said, true) {
            run.client
                .report(Severity::Notice, &Error::new("00000", format!("waiting for move {} to end", running.id)));
        }
        // A move of home must not wait for it in turn.
        run.env.footprint.borrow_mut().began_at = None;
        await_change(run, &context, FOR_EVER).await?;
    }
    run.env.footprint.borrow_mut().began_at.get_or_insert(run.worker.database.catalog.version());
    Ok(())
}

/// Whether machines have come or gone since the snapshot; if so, the catalog now has them. One that
/// joins locks out DDL and writes to reference tables, so whoever has begun either learns of it
/// here. `alone` takes DDL's lock, which also keeps moves from starting.
pub async fn learn_members(run: &mut StatementRun<'_>, snapshot: &Snapshot, alone: bool) -> Result<bool> {
    let reply = run.ask(run.home(), &format!("SELECT keyway.members_epoch({alone})"), &[]).await?;
    let has_changed = reply.text(0, 0).and_then(|epoch| epoch.parse().ok()) > Some(snapshot.moves.members_epoch);
    if has_changed {
        run.worker.database.catalog.refresh().await?;
    }
    Ok(has_changed)
}
