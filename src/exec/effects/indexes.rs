//! Global indexes: finding a row's key by another column, and carrying a statement's changes to the entries' machines.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::exec::{Context, Job, StatementRun};
use crate::placement::{Key, MachineId, MachineSet};
use crate::plan::{Access, Lookup, Route};
use crate::sql::command::Level;
use crate::sql::constant::Values;
use crate::wire::request::Value;

/// The one machine that the statement needs, or none, if an index can tell.
pub async fn look_up(
    run: &mut StatementRun<'_>,
    route: &Route,
    values: &Values<'_>,
    context: &Context,
) -> Result<Option<MachineSet>> {
    // The row may have another key by the time that the statement runs, which it must then notice.
    let is_safe = |lookup: &&Lookup| lookup.shows_a_miss || !context.consistent_reads;
    let lookup = route.lookup.as_deref().filter(is_safe).filter(|_| run.level(context) < Level::RepeatableRead);
    let Some((lookup, entry)) = lookup.and_then(|own| Some((own, own.entry(values)?))) else { return Ok(None) };
    let map = &context.snapshot.map;
    let machine = run.join_one(map.owner(Key::Text(entry.as_bytes().into()).shard()), context).await?;
    run.await_commits(MachineSet::only(machine), true, context);
    let reply = run.ask(machine, "SELECT keyway.find_key($1)", &[Value::text(&entry)]).await?;
    run.txn.note_seen(true);
    run.txn.seen.hear(MachineSet::only(machine));
    let Some(key) = (0..reply.rows.len()).map(|row| reply.text(row, 0)).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    let home = if route.needs_home { run.only_home() } else { MachineSet::EMPTY };
    Ok(Some(lookup.keys(&key).machines(values, map).union(home)).filter(|machines| machines.len() <= 1))
}

/// For a statement that found no row on `asked`: where to run it again, if the row has taken another key.
pub async fn look_up_again(run: &mut StatementRun<'_>, job: &Job<'_>, asked: MachineSet) -> Result<Option<MachineSet>> {
    let found = look_up(run, job.route, &job.values, job.context).await?.or(job.fallback);
    Ok(found.filter(|found| !found.minus(asked).is_empty()))
}

pub async fn finish_indexing(run: &mut StatementRun<'_>, context: &Context) -> Result<()> {
    let Some(machines) = run.indexing.take().map(|noting| noting.intersection(run.txn.machines())) else {
        return Ok(());
    };
    // A value may have passed from one row to another.
    carry_entries(run, machines, false, context).await?;
    carry_entries(run, machines, true, context).await
}

pub async fn carry_entries(
    run: &mut StatementRun<'_>,
    mut pending: MachineSet,
    adding: bool,
    context: &Context,
) -> Result<()> {
    let owners: Vec<u8> = context.snapshot.map.owners().map(|owner| owner as u8).collect();
    let take = format!("SELECT * FROM keyway.take_index_changes({adding}, $1)");
    let mut is_bulk = false;
    while !pending.is_empty() {
        let asked = std::mem::take(&mut pending);
        let replies = run.ask_each(asked, &take, &[Value { bytes: Some(&owners), binary: true }]).await?;
        let mut batches: BTreeMap<MachineId, Vec<&str>> = BTreeMap::new();
        for (machine, reply) in asked.iter().zip(&replies) {
            if reply.text(0, 1) == Some("t") {
                pending = pending.union(MachineSet::only(machine));
            }
            for (owner, sealed) in (0..reply.rows.len()).filter_map(|row| reply.text(row, 0).zip(reply.text(row, 2))) {
                let owner = owner.parse().map_err(|_| Error::internal("an entry has no machine"))?;
                batches.entry(owner).or_default().push(sealed);
            }
        }
        let targets: MachineSet = batches.keys().copied().collect();
        if !targets.is_empty() {
            run.join(targets, &context.snapshot).await?;
            run.txn.note_access(targets, Access::Writes);
        }
        // In machine order, so that two statements with the same values queue instead of deadlocking.
        // One that takes several rounds has no such order, so its machines work at once.
        is_bulk |= !pending.is_empty();
        for together in Vec::from_iter(batches).chunks(if is_bulk { usize::MAX } else { 1 }) {
            for (machine, sealed) in together {
                let list = format!("{{{}}}", sealed.join(","));
                run.txn.conn(*machine)?.call("SELECT keyway.apply_index_changes($1)", &[Value::text(&list)], false);
            }
            let applied = run.replies(together.iter().map(|(machine, _)| *machine).collect()).await;
            applied.map_err(|error| error.without(crate::error::field::CONTEXT))?;
        }
    }
    Ok(())
}
