//! ON CONFLICT on a unique index without the shard key, whose conflicting row may be on any machine.
//!
//! The INSERT first runs where its key belongs. If that stores a duplicate of another machine's row, it is undone and sent to
//! that machine, where Postgres meets the conflict itself. Should the row be gone by then, the placement guard rejects the new one.
//!
//! An INSERT that must run whole, and whose keys can't be read, finds its machine in the same way.

mod rows;

use std::cell::{OnceCell, RefCell};

use itertools::Itertools;

use self::rows::Batch;
use super::spread::run_and_hold;
use super::steps::PLACEMENT_GUARD;
use crate::error::{Error, Result, code, field};
use crate::exec::attempts::with_attempts;
use crate::exec::effects::after_effects;
use crate::exec::run::attempt::{CONFLICT_ELSEWHERE, Locks};
use crate::exec::{Call, Job, StatementRun, Stream, description_in};
use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::plan::Upsert;
use crate::sql::constant::Values;

/// How often the conflicting row may vanish before it is reached.
const MAX_SEARCHES: u32 = 4;

/// Postgres looks for the conflict first, so such an error stands only if no machine has one.
const CHECKED_AFTER_CONFLICT: [&str; 2] = [code::UNIQUE_VIOLATION, code::FOREIGN_KEY_VIOLATION];

/// For the row that a try has duplicated.
struct Search {
    /// Why it began, which is the answer if no machine takes the statement.
    duplicate: Error,
    /// The machines to try, last first.
    candidates: Vec<MachineId>,
    earlier_searches: u32,
}

pub async fn run_upsert(run: &mut StatementRun<'_>, job: &Job<'_>, own: MachineSet, upsert: &Upsert) -> Result<Stream> {
    // No try may send the client a description.
    let mut description = None;
    if job.call.describe.is_some() && upsert.gives_rows {
        let own = description.insert(description_in(run, job.call.statement, job.context).await?);
        run.describe(job.call, own)?;
    } else if job.call.describe.is_some() && !run.speaks_simple {
        run.client.owe_description(None, Default::default());
    }
    let values = Values { types: description.as_ref().map_or(job.values.types, |own| &own.parameters), ..job.values };
    let (job, search) =
        (&Job { call: Call { describe: None, ..job.call }, values, ..*job }, RefCell::new(None::<Search>));
    if upsert.is_whole && upsert.is_portable && own.len() > 1 {
        let duplicate = Error::refusal(
            "an INSERT that calls set_config can't store rows on several machines",
            "Insert one key at a time.",
        );
        search.replace(Some(Search { duplicate, candidates: own.iter().collect(), earlier_searches: 0 }));
    }
    let batch = OnceCell::new();
    let attempt = async |run: &mut StatementRun<'_>| {
        if batch.get().is_some() {
            return Ok(None);
        }
        let candidate = search.borrow().as_ref().and_then(|search| search.candidates.last().copied());
        let machines = candidate.map_or(own, MachineSet::only);
        let (error, is_local) = match run_and_hold(run, job, machines).await {
            Ok(stream) => match after_effects(run, job.call, job.route, Some(&job.values), machines, job.context).await
            {
                Ok(()) => return Ok(Some(stream)),
                Err(error) => (error, false),
            },
            Err(error) => (error, true),
        };
        let is_violation = CHECKED_AFTER_CONFLICT.contains(&error.code()) && !upsert.arbiters.is_empty();
        if candidate.is_some() && (is_violation || error.get(field::CONSTRAINT) == Some(PLACEMENT_GUARD)) {
            return Err(search
                .borrow_mut()
                .as_mut()
                .map_or(error.clone(), |search| search.pass_over(error, is_local, upsert)));
        }
        // The statement's own update has broken such a constraint, where the conflict was found.
        if !is_violation || is_local && is_conflict(&error, upsert) {
            return Err(error);
        }
        let earlier_searches = search.take().map_or(0, |earlier| earlier.earlier_searches + 1);
        // A global index notices a duplicate on its entry's machine, which needn't be the row's.
        let candidates = if is_conflict(&error, upsert) && !job.route.indexes {
            run.txn
                .conns(run.txn.machines())
                .filter(|(_, conn)| conn.has_failed())
                .map(|(machine, _)| machine)
                .collect()
        } else {
            job.context.snapshot.map.machines().iter().filter(|&other| own != MachineSet::only(other)).collect_vec()
        };
        let is_batch = upsert.is_portable && !upsert.is_whole && is_conflict(&error, upsert);
        if is_batch && Batch::of(job).is_some_and(|own| batch.set(own).is_ok()) {
            return Err(start_over());
        }
        if !upsert.is_portable || earlier_searches == MAX_SEARCHES || candidates.is_empty() {
            return Err(unresolved(error, upsert));
        }
        search.replace(Some(Search { duplicate: error, candidates, earlier_searches }));
        pause::at("upsert-conflict-found").await;
        Err(start_over())
    };
    let stream = with_attempts(run, Locks::Rows, !run.txn.may_have_written(), attempt).await?;
    run.txn.release_statement();
    match (stream, batch.get()) {
        (Some(stream), _) => Ok(stream),
        (None, Some(batch)) => {
            (run.probing, run.referring, run.indexing) = (None, None, None);
            batch.run(run, job).await
        }
        (None, None) => Err(Error::internal("an upsert has no result")),
    }
}

impl Search {
    /// When the current candidate has not taken the statement. Gives the error that ends the try.
    fn pass_over(&mut self, error: Error, is_local: bool, upsert: &Upsert) -> Error {
        self.candidates.pop();
        // Unless a later one has the conflict, this is the statement's own fault.
        if CHECKED_AFTER_CONFLICT.contains(&error.code()) && is_conflict(&self.duplicate, upsert) {
            if is_local && is_conflict(&error, upsert) {
                return error;
            }
            self.duplicate = error;
        }
        if self.candidates.is_empty() && !is_conflict(&self.duplicate, upsert) {
            self.duplicate.clone()
        } else {
            start_over()
        }
    }
}

fn start_over() -> Error {
    Error::internal("the conflict is on another machine").with(field::CONSTRAINT, CONFLICT_ELSEWHERE)
}

fn is_conflict(duplicate: &Error, upsert: &Upsert) -> bool {
    upsert.arbiters.iter().any(|name| duplicate.get(field::CONSTRAINT) == Some(name))
}

/// A duplicate that ON CONFLICT would have dealt with is no fault of the client's.
fn unresolved(duplicate: Error, upsert: &Upsert) -> Error {
    if !is_conflict(&duplicate, upsert) {
        return duplicate;
    }
    Error::refusal(
        "this ON CONFLICT met a row on another machine, and can't be run there",
        "Insert one row at a time, with no subquery or trigger on sharded tables, and leave the row's key as it is.",
    )
    .detail(duplicate.get(field::DETAIL).unwrap_or_default())
}
