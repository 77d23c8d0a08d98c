//! Foreign keys whose two rows may be on different machines.
//!
//! Each machine notes what its rows have done, and the other half follows here, under Postgres's own locks. A new row locks
//! its target FOR KEY SHARE until the commit, so whoever removes the target waits for that commit, and then sees the row.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::backend::Reply;
use crate::error::{Error, Result, field};
use crate::exec::run::members::constraints_set_in_code;
use crate::exec::{Context, StatementRun};
use crate::pause;
use crate::placement::{MachineId, MachineSet, Shard};
use crate::plan::Access;
use crate::sql::command::{ConstraintMode, Level};
use crate::sql::names::{Effect, Effects};
use crate::sql::quote;
use crate::txn::Wait;
use crate::wire::request::Value;

/// The numbers of some of a batch's changes.
type Changes = BTreeSet<u32>;

/// Changes of one kind for one foreign key, as `keyway.take_references` gives them.
struct Batch<'a> {
    sealed: &'a str,
    kind: &'a str,
    changes: Changes,
    origin: MachineId,
    /// Where the rows that are pointed to may be, and those that point.
    targets: MachineSet,
    sources: MachineSet,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Target,
    Source,
}

impl<'a> Batch<'a> {
    fn read(reply: &'a Reply, origin: MachineId, context: &Context) -> Option<Self> {
        let map = &context.snapshot.map;
        let machines = |column| match reply.text(0, column) {
            None => map.machines(),
            Some(list) => {
                let shards = list.split(' ').filter_map(|own| Shard::new(own.parse().ok()?));
                shards.map(|shard| map.owner(shard)).collect::<MachineSet>().or(map.home)
            }
        };
        let (sealed, kind, changes) =
            (reply.text(0, 0)?, reply.text(0, 1)?, (1..=reply.text(0, 2)?.parse().ok()?).collect());
        Some(Self { sealed, kind, changes, origin, targets: machines(3), sources: machines(4) })
    }

    fn is_addition(&self) -> bool {
        matches!(self.kind, "added" | "validated")
    }
}

/// CASCADE, SET NULL and SET DEFAULT, and whatever those set off. They all come before any check, as in Postgres.
pub async fn carry_out_actions(run: &mut StatementRun<'_>, effects: &Effects, context: &Context) -> Result<()> {
    let mut pending = run.referring.filter(|_| effects.has(Effect::Cascades)).unwrap_or_default();
    while !pending.is_empty() {
        for (machine, reply) in take_batches(run, &mut pending, true, &[]).await? {
            let Some(batch) = Batch::read(&reply, machine, context) else { continue };
            require_latest(run, context)?;
            if let Some(cause) = effects.confined_by.as_ref().filter(|_| batch.sources != run.only_home()) {
                return Err(Error::refusal(
                    format!("a foreign key's action must run on other machines than home, and {cause}"),
                    "Change the rows that point to the others first.",
                ));
            }
            if batch.kind == "updated"
                && !find(run, &batch, Side::Target, batch.changes.clone(), context).await?.is_empty()
            {
                return Err(Error::refusal(
                    "a foreign key's action across machines can't follow a value that passes from one row to another",
                    "Update the rows in separate statements.",
                ));
            }
            run.txn.note_seen(true);
            run.enlist(batch.sources, Access::MayWrite, context).await?;
            run.txn.rely_on(batch.sources.minus(MachineSet::only(machine)));
            await_commits(run, batch.sources, context);
            let apply = "SELECT keyway.apply_action($1, pg_catalog.current_setting('search_path'))";
            // In machine order, so that two statements with the same rows queue instead of deadlocking.
            for machine in batch.sources.iter() {
                run.ask(machine, apply, &[Value::text(batch.sealed)])
                    .await
                    .map_err(|error| error.without(field::CONTEXT))?;
            }
            pending = pending.union(batch.sources);
        }
    }
    Ok(())
}

/// The checks that are due at the end of a statement.
pub async fn finish_referring(run: &mut StatementRun<'_>, context: &Context) -> Result<()> {
    let Some(machines) = run.referring.take() else { return Ok(()) };
    let machines = machines.intersection(run.txn.machines());
    run.txn.conns(machines).for_each(|(_, conn)| conn.precede("SET LOCAL keyway.referring = off"));
    let modes: Vec<ConstraintMode> = run.env.changes.constraint_modes.iter().map(|(_, mode)| mode.clone()).collect();
    check(run, machines, &modes, context).await
}

/// After SET CONSTRAINTS, which `modes` has.
pub async fn set_constraints(run: &mut StatementRun<'_>, modes: Vec<ConstraintMode>) -> Result<()> {
    let depth = run.txn.depth();
    for mut mode in modes {
        if mode.name.is_some() && mode.schemas.is_empty() {
            mode.schemas = run.context().await?.names().path.to_vec();
        }
        let known = &mut run.env.changes.constraint_modes;
        let differs = |own: &ConstraintMode| (&own.name, &own.schemas) != (&mode.name, &mode.schemas);
        known.retain(|(own_depth, own)| *own_depth < depth || mode.name.is_some() && differs(own));
        known.push((depth, mode));
    }
    if run.env.changes.deferred_on.is_empty() {
        return Ok(());
    }
    let context = run.context().await?;
    run.referring = Some(run.env.changes.deferred_on);
    finish_referring(run, &context).await
}

/// Before DDL on these tables, which Postgres doesn't allow while they have checks to come.
pub async fn refuse_pending(run: &mut StatementRun<'_>, tables: &[String]) -> Result<()> {
    let machines = run.env.changes.deferred_on.intersection(run.txn.machines());
    let sql = format!("SELECT keyway.refuse_pending({}::pg_catalog.regclass[])", quote::text_array(tables));
    run.ask_each(machines, &sql, &[]).await.map(drop).map_err(|error| error.without(field::CONTEXT))
}

/// After code that may have run SET CONSTRAINTS, which reaches only the checks on its own machine.
pub fn confine_constraints(run: &mut StatementRun<'_>, effects: &Effects) -> Result<()> {
    let changes = &mut run.env.changes;
    if effects.conduct.sets_constraints && !changes.schema {
        changes.constraints_set_on = Some(run.txn.writers());
    }
    let spans = |own: MachineSet| own.len() > 1 || effects.has(Effect::Refers) || !changes.deferred_on.is_empty();
    if changes.constraints_set_on.is_some_and(spans) { Err(constraints_set_in_code()) } else { Ok(()) }
}

/// Before a commit.
pub async fn check_deferred(run: &mut StatementRun<'_>) -> Result<()> {
    set_constraints(run, vec![ConstraintMode { name: None, schemas: Vec::new(), defers: false }]).await
}

/// Takes a batch from each pending machine, and leaves those pending that have more.
async fn take_batches(
    run: &mut StatementRun<'_>,
    pending: &mut MachineSet,
    wants_actions: bool,
    modes: &[ConstraintMode],
) -> Result<Vec<(MachineId, Reply)>> {
    let (asked, sql) = (
        pending.intersection(run.txn.machines()),
        format!("SELECT * FROM keyway.take_references({wants_actions}, $1)"),
    );
    let modes = serde_json::json!(Vec::from_iter(modes.iter().map(|mode| (&mode.name, mode.defers, &mode.schemas))))
        .to_string();
    let replies =
        run.ask_each(asked, &sql, &[Value::text(&modes)]).await.map_err(|error| error.without(field::CONTEXT))?;
    let saying = |column| {
        asked.iter().zip(&replies).filter(|(_, own)| own.text(0, column) == Some("t")).map(|(at, _)| at).collect()
    };
    (*pending, run.env.changes.deferred_on) = (saying(5), run.env.changes.deferred_on.union(saying(6)));
    Ok(asked.iter().zip(replies).collect())
}

async fn check(
    run: &mut StatementRun<'_>,
    mut pending: MachineSet,
    modes: &[ConstraintMode],
    context: &Context,
) -> Result<()> {
    while !pending.is_empty() {
        for (machine, reply) in take_batches(run, &mut pending, false, modes).await? {
            let Some(batch) = Batch::read(&reply, machine, context) else { continue };
            if let Some(number) = violations(run, &batch, context).await?.first() {
                let reject = format!("SELECT keyway.reject_change($1, {number})");
                run.ask(machine, &reject, &[Value::text(batch.sealed)])
                    .await
                    .map_err(|error| error.without(field::CONTEXT))?;
            }
        }
    }
    Ok(())
}

/// The changes whose values some row points to, and no target has. The side that usually settles that is asked first.
async fn violations(run: &mut StatementRun<'_>, batch: &Batch<'_>, context: &Context) -> Result<Changes> {
    let all = batch.changes.clone();
    if batch.is_addition() {
        let missing = &all - &find(run, batch, Side::Target, all.clone(), context).await?;
        return find(run, batch, Side::Source, missing, context).await;
    }
    require_latest(run, context)?;
    let used = find(run, batch, Side::Source, all, context).await?;
    match batch.kind {
        "restricted" => Ok(used),
        _ => Ok(&used - &find(run, batch, Side::Target, used.clone(), context).await?),
    }
}

/// Those of the changes whose values a row on that side has, which is then locked.
async fn find(
    run: &mut StatementRun<'_>,
    batch: &Batch<'_>,
    side: Side,
    mut wanted: Changes,
    context: &Context,
) -> Result<Changes> {
    let machines = if side == Side::Target { batch.targets } else { batch.sources };
    let (own, mut found) = (machines.intersection(MachineSet::only(batch.origin)), Changes::new());
    pause::at("reference-checking").await;
    // The batch's own machine may spare the others a part in the commit.
    for machines in [own, machines.minus(own)] {
        if machines.is_empty() || wanted.is_empty() {
            continue;
        }
        run.join(machines, &context.snapshot).await?;
        run.txn.note_access(machines, Access::MayWrite);
        if side == Side::Source {
            run.txn.rely_on(machines.minus(own));
        }
        await_commits(run, machines, context);
        let sql = format!("SELECT keyway.find_references($1, {}, $2)", side == Side::Target);
        let numbers = format!("{{{}}}", wanted.iter().join(","));
        let replies = run.ask_each(machines, &sql, &[Value::text(batch.sealed), Value::text(&numbers)]).await;
        for reply in replies.map_err(|error| error.without(field::CONTEXT))? {
            found.extend((0..reply.rows.len()).filter_map(|row| reply.text(row, 0)?.parse::<u32>().ok()));
        }
        wanted = &wanted - &found;
    }
    Ok(found)
}

/// Whoever had locked the statement's rows may still be prepared on these machines.
fn await_commits(run: &mut StatementRun<'_>, machines: MachineSet, context: &Context) {
    run.txn.note_seen(true);
    if run.level(context) < Level::RepeatableRead {
        run.txn.await_commits(machines, Wait::Inline, &context.snapshot, run.patience());
    }
}

/// Postgres looks past the snapshot for the rows that point to a removed one, which no query can.
fn require_latest(run: &StatementRun<'_>, context: &Context) -> Result<()> {
    if run.level(context) < Level::RepeatableRead {
        return Ok(());
    }
    Err(Error::refusal(
        "a foreign key across machines can't be checked against the removal of its target from an old snapshot",
        "Delete the row, or change its referenced columns, at isolation level READ COMMITTED.",
    ))
}
