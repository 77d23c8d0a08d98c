//! Global indexes: finding a row's key by another column, and carrying a statement's changes to the entries' machines.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::exec::Executor;
use crate::exec::context::Context;
use crate::exec::statement::Job;
use crate::placement::{HOME, Key, MachineId, MachineSet};
use crate::plan::{Access, Lookup, Route};
use crate::sql::command::Level;
use crate::sql::constant::Values;
use crate::wire::request::Value;

impl Executor {
    /// The one machine that the statement needs, or none, if an index can tell.
    pub async fn look_up(
        &mut self,
        route: &Route,
        values: &Values<'_>,
        context: &Context,
    ) -> Result<Option<MachineSet>> {
        // The row may have another key by the time that the statement runs, which it must then notice.
        let is_safe = |lookup: &&Lookup| lookup.shows_a_miss || !context.consistent_reads;
        let lookup = route.lookup.as_deref().filter(is_safe).filter(|_| self.level(context) < Level::RepeatableRead);
        let Some((lookup, entry)) = lookup.and_then(|own| Some((own, own.entry(values)?))) else { return Ok(None) };
        let map = &context.snapshot.map;
        let machine = self.join_one(map.owner(Key::Text(entry.as_bytes().into()).shard()), context).await?;
        self.await_commits(MachineSet::only(machine), true, context);
        let reply = self.ask(machine, "SELECT keyway.find_key($1)", &[Value::text(&entry)]).await?;
        self.txn.note_seen(true);
        self.txn.seen.hear(MachineSet::only(machine));
        let Some(key) = (0..reply.rows.len()).map(|row| reply.text(row, 0)).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let home = if route.needs_home { MachineSet::only(HOME) } else { MachineSet::EMPTY };
        Ok(Some(lookup.keys(&key).machines(values, map).union(home)).filter(|machines| machines.len() <= 1))
    }

    /// For a statement that found no row on `asked`: where to run it again, if the row has taken another key.
    pub async fn look_up_again(&mut self, job: &Job<'_>, asked: MachineSet) -> Result<Option<MachineSet>> {
        let found = self.look_up(job.route, &job.values, job.context).await?.or(job.fallback);
        Ok(found.filter(|found| !found.minus(asked).is_empty()))
    }

    /// Without this, a machine refuses to change an indexed row.
    pub fn start_indexing(&mut self, machines: MachineSet) {
        self.running.indexing = self.running.indexing.map(|noting| noting.union(machines));
        self.txn.conns(machines).for_each(|(_, conn)| conn.precede("SET LOCAL keyway.indexing = on"));
    }

    pub async fn finish_indexing(&mut self, context: &Context) -> Result<()> {
        let Some(machines) = self.running.indexing.take().map(|noting| noting.intersection(self.txn.machines())) else {
            return Ok(());
        };
        // A value may have passed from one row to another.
        self.carry_entries(machines, false, context).await?;
        self.carry_entries(machines, true, context).await
    }

    pub async fn carry_entries(&mut self, mut pending: MachineSet, adding: bool, context: &Context) -> Result<()> {
        let owners: Vec<MachineId> = context.snapshot.map.owners().collect();
        while !pending.is_empty() {
            let asked = std::mem::take(&mut pending);
            let replies =
                self.ask_each(asked, &format!("SELECT * FROM keyway.take_index_changes({adding})"), &[]).await?;
            let mut batches: BTreeMap<MachineId, Vec<&str>> = BTreeMap::new();
            for (machine, reply) in asked.iter().zip(&replies) {
                if reply.text(0, 1) == Some("t") {
                    pending = pending.union(MachineSet::only(machine));
                }
                for (shard, sealed) in
                    (0..reply.rows.len()).filter_map(|row| reply.text(row, 0).zip(reply.text(row, 2)))
                {
                    let owner = shard.parse().ok().and_then(|shard: usize| owners.get(shard));
                    batches
                        .entry(*owner.ok_or_else(|| Error::internal("an entry has no shard"))?)
                        .or_default()
                        .push(sealed);
                }
            }
            let targets: MachineSet = batches.keys().copied().collect();
            if !targets.is_empty() {
                self.join(targets, &context.snapshot).await?;
                self.txn.note_access(targets, Access::Writes);
            }
            // In machine order, so that two statements with the same values queue instead of deadlocking.
            for (machine, sealed) in batches {
                let list = format!("{{{}}}", sealed.join(","));
                let applied = self.ask(machine, "SELECT keyway.apply_index_changes($1)", &[Value::text(&list)]).await;
                applied.map_err(|error| error.without(crate::error::field::CONTEXT))?;
            }
        }
        Ok(())
    }
}
