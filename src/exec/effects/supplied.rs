//! Values that a statement supplies for a unique index without the shard key, which may be on any other machine.
//!
//! The rows are stored first, and their values are then looked for elsewhere. So of two transactions with one value,
//! at least one meets the other's entry in the index, committed or not. Those that supply a few values also *claim*
//! them on home, where the second waits for the first as it would on one server. Draws and large batches claim
//! nothing, and whoever meets an entry that it can't see waits for the transactions that have made any.

use std::time::{Duration, Instant};

use tokio_postgres::types::Type;

use crate::error::{Error, Result, code, field};
use crate::exec::{Context, StatementRun};
use crate::placement::{MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::command::{Level, is_query};
use crate::txn::Wait;
use crate::wire::request::Value;

const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub async fn finish_probing(run: &mut StatementRun<'_>, context: &Context) -> Result<()> {
    let Some(noting) = run.probing.take() else { return Ok(()) };
    let mut pending = noting.machines.intersection(run.txn.machines());
    while !pending.is_empty() {
        let asked = std::mem::take(&mut pending);
        let replies = run.ask_each(asked, "SELECT * FROM keyway.take_supplied()", &[]).await?;
        for (machine, reply) in asked.iter().zip(&replies) {
            let others = context.snapshot.map.machines().minus(MachineSet::only(machine));
            if let Some(batch) = reply.text(0, 0).filter(|_| !others.is_empty()) {
                let checked = check_batch(run, batch, reply.text(0, 1) == Some("t"), others, context).await;
                checked.map_err(|error| error.without(field::CONTEXT))?;
            }
            if reply.text(0, 2) == Some("t") {
                pending = pending.union(MachineSet::only(machine));
            }
        }
    }
    Ok(())
}

async fn check_batch(
    run: &mut StatementRun<'_>,
    batch: &str,
    is_bulk: bool,
    others: MachineSet,
    context: &Context,
) -> Result<()> {
    let home = run.only_home();
    run.join(others.union(home), &context.snapshot).await?;
    if is_bulk && probe_for(run, batch, others).await?.is_empty() {
        return Ok(());
    }
    run.txn.note_access(home, Access::Writes);
    run.ask(run.home(), "SELECT keyway.claim_values($1)", &[Value::text(batch)]).await?;
    // Whoever had the claim may still be prepared where the row is.
    run.txn.note_seen(true);
    let keeps_snapshot = run.level(context) >= Level::RepeatableRead;
    if !keeps_snapshot {
        run.txn.await_commits(others, Wait::Inline, &context.snapshot, run.patience());
    }
    for (machine, time) in probe_for(run, batch, others).await? {
        outlast_rivals(run, batch, machine, time, keeps_snapshot, context).await?;
        // Only this transaction can tell a row that it has deleted from one that has just been committed.
        if !keeps_snapshot {
            probe_for(run, batch, MachineSet::only(machine)).await?;
        }
    }
    Ok(())
}

/// Gives the machines that may have one of the values out of this transaction's sight, each with its time.
async fn probe_for(run: &mut StatementRun<'_>, batch: &str, others: MachineSet) -> Result<Vec<(MachineId, i64)>> {
    run.txn.note_access(others, Access::Reads);
    // A sequence that has passed the values must not fall back in a crash, nor a row that had one return.
    run.txn.rely_on(others);
    let replies = run.ask_each(others, "SELECT keyway.probe_values($1)", &[Value::text(batch)]).await?;
    Ok(others
        .iter()
        .zip(replies)
        .filter_map(|(machine, reply)| Some((machine, reply.text(0, 0)?.parse().ok()?)))
        .collect())
}

async fn outlast_rivals(
    run: &mut StatementRun<'_>,
    batch: &str,
    machine: MachineId,
    time: i64,
    keeps_snapshot: bool,
    context: &Context,
) -> Result<()> {
    let (pid, began) = (run.txn.conn(machine)?.pid, Instant::now());
    loop {
        let control = run.worker.database.catalog.control(machine).await?;
        let values = [
            (&batch as _, Type::TEXT),
            (&pid as _, Type::INT4),
            (&time as _, Type::INT8),
            (&keeps_snapshot as _, Type::BOOL),
        ];
        let row = control.query_typed_one("SELECT * FROM keyway.probe_again($1, $2, $3, $4)", &values).await?;
        if !row.try_get::<_, bool>(0)? && !row.try_get::<_, Vec<&str>>(1)?.into_iter().any(|sql| may_draw(sql, context))
        {
            return Ok(());
        }
        drop(control);
        // No lock shows this wait to the deadlock detector.
        if began.elapsed() > run.patience() {
            let message = "a unique value of this statement may be in a row that an open transaction has written";
            return Err(Error::new(code::SERIALIZATION_FAILURE, message).hint("Run the transaction again."));
        }
        run.client.rest_for(LONGEST_PAUSE.min(began.elapsed() / 2)).await?;
    }
}

/// Whether a statement that another client is running may draw from a sequence.
fn may_draw(sql: &str, context: &Context) -> bool {
    let conduct = context.names().effects_of_code(sql).conduct;
    !is_query(sql.as_bytes()) || !conduct.nextvals.is_empty() || conduct.unread.is_some()
}
