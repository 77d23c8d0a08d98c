//! A statement that names one row by its primary key, but not by its shard key, tries single machines first.
//!
//! A row that is found there is the whole answer. A wrong guess costs only that try.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use crate::exec::{Fetch, Job, StatementRun};
use crate::placement::{Key, MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::command::Level;
use crate::sql::names::Effect;
use crate::txn::State;

/// Each machine draws the ids that leave certain remainders. This is a multiple of the usual divisors.
const REMAINDERS: i64 = 16 * 3 * 5 * 7;
/// So many machines cost less to try in turn than to read at one moment, and take little longer.
const MAX_IN_TURN: usize = 4;
/// A shape gains one for each row that it finds, and loses this much for each that doesn't exist. It is tried in turn above this.
const MISS: u8 = 4;

/// The row that a statement names.
pub struct Sought {
    /// Digests of its key, and of the keys that the same machine is likely to have made.
    row: u64,
    kin: Option<u64>,
}

impl Sought {
    /// If it may be guessed at.
    pub fn of(run: &StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Option<Self> {
        let (row, route) = (job.route.single_row.as_ref().filter(|_| machines.len() > 1)?, job.route);
        let is_plain =
            !(job.owned_only || route.needs_home || route.has_effects() || route.effects.has(Effect::MayAct))
                && (job.call.fetch == Fetch::All && (route.access < Access::Writes || route.as_written));
        let (value, hasher) = (row.value.key(row.kind, &job.values).known()?, FixedState::default());
        let kin =
            if let Key::Integer(id) = value { Some(hasher.hash_one((id % REMAINDERS, row.family))) } else { None };
        (is_plain && job.context.fan_out && run.level(job.context) < Level::RepeatableRead)
            .then(|| Self { row: hasher.hash_one((row.family, value.sortable())), kin })
    }

    /// Where the row was last seen, or else the transaction's one machine, or else where its kin were seen. A read
    /// that mostly finds its row goes on to the other machines.
    pub fn guesses(
        &self,
        run: &StatementRun<'_>,
        job: &Job<'_>,
        all: MachineSet,
    ) -> impl Iterator<Item = MachineId> + use<> {
        let (own, sightings) = (Some(run.txn.used()).filter(|used| used.len() == 1), &run.worker.sightings);
        let first = sightings.get(self.row).or(own.and_then(MachineSet::first)).or_else(|| sightings.get(self.kin?));
        let first = first.filter(|&machine| all.contains(machine));
        let is_alone = run.txn.state() == State::Idle && job.route.access == Access::Reads;
        let goes_on = is_alone && all.len() <= MAX_IN_TURN && job.needs.finds.get() > MISS;
        first.into_iter().chain(all.iter().filter(move |&machine| goes_on && Some(machine) != first))
    }

    pub fn note(&self, run: &StatementRun<'_>, job: &Job<'_>, found_on: Option<MachineId>) {
        let Some(machine) = found_on else { return job.needs.finds.update(|finds| finds.saturating_sub(MISS)) };
        job.needs.finds.update(|finds| (finds + 1).min(8 * MISS));
        self.kin.into_iter().chain([self.row]).for_each(|digest| run.worker.sightings.note(digest, machine));
    }
}
