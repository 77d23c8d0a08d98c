//! Changing the schema on every machine, in one transaction that no move overlaps.

use std::rc::Rc;

use super::indexes::carry_entries;
use super::supplied::finish_probing;
use crate::error::{Result, field};
use crate::exec::direct::send_as_written;
use crate::exec::placement::{await_no_moves, learn_members};
use crate::exec::run::Probing;
use crate::exec::{Call, Context, Fetch, StatementRun};
use crate::placement::MachineSet;
use crate::plan::Access;
use crate::sql::extent::Extent;
use crate::wire::request::Value;

pub fn others(context: &Context) -> MachineSet {
    context.snapshot.map.machines().minus(MachineSet::only(context.snapshot.map.home))
}

/// A context for statements that read no names unless there are temporary tables. Within a
/// migration, loading the real one would read the whole schema after each statement.
pub async fn rough_context(run: &mut StatementRun<'_>, exact: bool) -> Result<Rc<Context>> {
    match run.env.changes.earlier.clone().filter(|_| !exact && !run.txn.is_pinned()) {
        Some(context) => Ok(context),
        None => run.context().await,
    }
}

pub async fn join_all(run: &mut StatementRun<'_>, context: &Context) -> Result<MachineSet> {
    let all = context.snapshot.map.machines();
    if run.minds_view(context) {
        run.align_view(all, context).await?;
    }
    join_all_as_they_are(run, context).await
}

pub async fn join_all_as_they_are(run: &mut StatementRun<'_>, context: &Context) -> Result<MachineSet> {
    let all = context.snapshot.map.machines();
    run.join(all, &context.snapshot).await?;
    run.txn.note_access(all, Access::MayWrite);
    Ok(all)
}

/// Joins all machines for a change to the schema, which no move may overlap.
pub async fn begin_change(run: &mut StatementRun<'_>, exact: bool) -> Result<Rc<Context>> {
    await_no_moves(run).await?;
    loop {
        let context = rough_context(run, exact).await?;
        join_all(run, &context).await?;
        if !learn_members(run, &context.snapshot, true).await? {
            return Ok(context);
        }
        (run.env.context, run.env.changes.earlier) = (None, None);
    }
}

pub async fn reconcile(run: &mut StatementRun<'_>, extent: &Extent, context: &Context) -> Result<()> {
    run.env.changes.schema = true;
    run.env.changes.earlier = run.env.context.take().or(run.env.changes.earlier.take());
    // A new unique index has checked only each machine's own rows.
    run.join(context.snapshot.map.machines(), &context.snapshot).await?;
    run.probing = Some(Probing::of_all_indexes(MachineSet::EMPTY));
    run.start_noting(context.snapshot.map.machines());
    let outcome = on_home_then_others(run, &format!("keyway.reconcile($1, {})", extent.sql()), context).await;
    // The catalog's call stack would bury the hint.
    outcome.map_err(|error| if error.get(field::HINT).is_some() { error.without(field::CONTEXT) } else { error })?;
    finish_probing(run, context).await?;
    // A new global index gets the rows that are there.
    carry_entries(run, context.snapshot.map.machines(), true, context).await
}

/// Runs what home has run, whose rows and notices the client has had.
pub async fn repeat_call(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    machines: MachineSet,
    context: &Context,
) -> Result<()> {
    for machine in machines.iter() {
        send_as_written(run.txn, Call { describe: None, ..call }, machine, b"", Fetch::All, context)?;
    }
    run.muted = machines;
    run.replies(machines).await?;
    run.muted = MachineSet::EMPTY;
    Ok(())
}

/// Makes a call on home, then on the others with home's answer as `$1`.
pub async fn on_home_then_others(run: &mut StatementRun<'_>, call: &str, context: &Context) -> Result<()> {
    let (all, sql) = (context.snapshot.map.machines(), format!("SELECT {call}"));
    run.join(all, &context.snapshot).await?;
    run.txn.note_access(all, Access::MayWrite);
    let reply = run.ask(run.home(), &sql, &[Value::NULL]).await?;
    let answer = reply.text(0, 0).map_or(Value::NULL, Value::text);
    run.follow(all.minus(run.only_home()), &sql, &[answer]).await
}
