//! A statement that names one row by its primary key, but not by its shard key, tries one machine first.
//!
//! A row that is found there is the whole answer. A wrong guess costs only that try.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use crate::exec::{Fetch, Job, StatementRun};
use crate::placement::{MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::command::Level;

/// Tells the statement's row from others, if it may be guessed at.
pub fn row_digest(run: &StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Option<u64> {
    let (row, route, call) = (job.route.single_row.as_ref().filter(|_| machines.len() > 1)?, job.route, job.call);
    // A second try gets no description, by which the OIDs in binary values would be translated.
    let needs_description =
        call.arguments.is_some_and(|own| own.results().any_binary()) && call.statement.described().is_none();
    let is_plain = !(job.owned_only || route.needs_home || route.has_effects() || route.effects.may_act)
        && (call.fetch == Fetch::All && (route.access < Access::Writes || route.as_written));
    let value = row.value.key(row.kind, &job.values).known()?;
    (is_plain && !needs_description && job.context.fan_out && run.level(job.context) < Level::RepeatableRead)
        .then(|| FixedState::default().hash_one((row.family, value.sortable())))
}

/// Where the row was last seen, or else the one machine that the transaction is on.
pub fn guess(run: &StatementRun<'_>, digest: u64, machines: MachineSet) -> Option<MachineId> {
    let own = Some(run.txn.used()).filter(|used| used.len() == 1).and_then(MachineSet::first);
    run.worker.sightings.get(digest).or(own).filter(|&machine| machines.contains(machine))
}
