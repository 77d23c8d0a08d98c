//! Queries: SELECT, INSERT, UPDATE, DELETE and MERGE.
//!
//! Each is admitted (`admit`) and then sent, in its prepared form if it is `hot`. A keyed one goes `direct`, with one write each way, and may share that with
//! others (`read_batch`). Any other is `spread`: as written, as a merge, or in `steps`.

pub mod admit;
pub mod explaining;
mod guess;
mod hot;
pub mod launch;
pub mod prepare;
mod read_batch;
pub mod relative;
pub mod render;
mod rules;
pub mod spread;
pub mod stand_ins;
pub mod steps;
mod tenant;
mod upsert;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::admit::with_job;
use self::guess::Sought;
use self::hot::{HotRun, hot_run, may_come_from_preparing};
use self::read_batch::{batches_for, send_in_batch};
use self::spread::run_indirect;
use self::stand_ins::{needs_session, with_stand_ins};
use super::effects::confine;
use super::effects::indexes::look_up_again;
use super::effects::notifications::gather_notifications;
use super::run::draws::{ask_after_failure, watch_sequences, with_literals};
use super::statement::needs::Needs;
use super::worker::record::key_of;
use super::{Call, Fetch, Job, Outcome, StatementRun, Worker, description_in, failed_transaction, run_direct};
use crate::activity::{Event, Shape, Strategy};
use crate::cold::cold;
use crate::error::{Result, field};
use crate::placement::MachineSet;
use crate::plan::Access;
use crate::sql::command::Level;
use crate::sql::constant::Values;
use crate::txn::{Leasing, State, Transaction};
use crate::wire::request::Object;

/// A query that takes longer is not run before its snapshots are known to agree.
const SLOW_QUERY: Duration = Duration::from_millis(100);

pub async fn execute_query(run: &mut StatementRun<'_>, call: Call<'_>) -> Result<Outcome> {
    if run.txn.state() == State::Failed {
        return Err(failed_transaction());
    }
    if !call.last {
        run.open_transaction();
    }
    let mut hot = hot_run(run, call);
    loop {
        let prepared = hot.as_ref().and_then(|hot| hot.prepared.as_ref());
        let sent = prepared.map_or(call, |(statement, own)| Call { statement, arguments: Some(own), ..call });
        (run.is_auto_prepared, run.speaks_simple) = (prepared.is_some(), run.speaks_simple || call.arguments.is_none());
        let (sql, needs) = (&call.statement.sql, hot.as_ref().map(|hot| &hot.plan.1));
        let outcome =
            with_job(run, sent, async |run, job, machines| send_and_record(run, job, machines, sql, needs).await).await;
        let Some(HotRun { plan, prepared, may_start_over }) = hot.take() else { return outcome };
        let (time, eligibility) =
            (run.client.link.presence.since.get().elapsed(), plan.1.hot.iter().map(|own| &own.eligibility));
        if prepared.is_none() {
            eligibility.for_each(|own| own.note_alone(time, Duration::ZERO, outcome.is_err()));
            return outcome;
        }
        eligibility.clone().for_each(|own| own.note_shared(time));
        run.worker.counters.auto_prepared.increment(1);
        match outcome {
            Err(error) if may_start_over && !run.has_answered && may_come_from_preparing(&error) => {
                eligibility.for_each(|own| own.suspend());
                cold(|| run.txn.undo_statement()).await?
            }
            Err(error) => {
                // A machine that had the statement already has answered no Parse.
                if error.get(field::POSITION).is_none() {
                    run.client.acknowledge_parse();
                }
                return Err(error.without(field::POSITION));
            }
            outcome => return outcome,
        }
    }
}

/// `client_needs` is set for a hot shape, whose job may be for the prepared form.
async fn send_and_record(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    all: MachineSet,
    client_sql: &[u8],
    client_needs: Option<&Needs>,
) -> Result<Outcome> {
    let shape = &client_needs.unwrap_or(job.needs).shape;
    run.client.link.presence.shape.set(Some(Arc::clone(shape)));
    let sought = Sought::of(run, job, all);
    let (machines, outcome) = match &sought {
        Some(sought) => send_guessing(run, job, all, sought).await,
        None => send_following_index(run, job, all).await,
    };
    record_query(run, client_sql, shape, job, machines, outcome.is_err());
    outcome.inspect(|_| run.end_statement())
}

/// Tries the likely machines one by one, and then all. Also gives the machines that it ran on last.
async fn send_guessing(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    all: MachineSet,
    sought: &Sought,
) -> (MachineSet, Result<Outcome>) {
    for machine in sought.guesses(run, job, all) {
        (run.is_guessing, run.has_answered) = (true, false);
        let outcome = send(run, job, MachineSet::only(machine)).await;
        if !std::mem::take(&mut run.is_guessing) || outcome.is_err() {
            sought.note(run, job, Some(machine));
            return (MachineSet::only(machine), outcome);
        }
        run.end_statement();
    }
    let sent = cold(|| send_following_index(run, job, all)).await;
    sought.note(run, job, run.found_on);
    sent
}

/// If a global index chose the machine and no row was found, looks it up again. Also gives the machines that it ran on last.
async fn send_following_index(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    all: MachineSet,
) -> (MachineSet, Result<Outcome>) {
    // Only a portal that has run shows whether an index's answer still held.
    let mut machines = job.fallback.filter(|_| job.call.fetch == Fetch::Nothing).unwrap_or(all);
    run.has_answered = machines.len() > 1;
    let mut outcome = send(run, job, machines).await;
    while job.fallback.is_some() && matches!(&outcome, Ok(Outcome::Done(tag)) if tag.rows() == 0) {
        run.end_statement();
        match cold(|| look_up_again(run, job, machines)).await {
            Ok(Some(next)) => machines = next,
            Ok(None) => break,
            Err(error) => return (machines, Err(error)),
        }
        let again = Job { call: Call { describe: None, ..job.call }, ..*job };
        run.has_answered = true;
        outcome = cold(|| send(run, &again, machines)).await;
    }
    (machines, outcome)
}

async fn send(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
    let needs_session = needs_session(run.txn, job.route, job.needs, machines);
    if job.call.describe == Some(Object::Statement) && (needs_session || !job.is_direct(machines)) {
        return cold(|| describe_and_send(run, job, machines)).await;
    }
    if needs_session {
        return cold(|| run_for_session(run, job, machines)).await;
    }
    run.leasing = replicas_since(run.worker, run.txn, job, machines).map_or(Leasing::Usual, Leasing::Replicas);
    let outcome = match batches_for(run, job, machines) {
        Some((batches, machine)) => send_in_batch(run, job, batches, machine).await,
        None => forward(run, job, machines).await,
    };
    run.leasing = Leasing::Usual;
    outcome
}

/// For a query whose own machine won't describe it along the way.
async fn describe_and_send(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
    let description = description_in(run, job.call.statement, job.context).await?;
    run.client.owe_parameters(&description.parameters);
    run.client.owe_description(description.fields.as_deref(), Default::default());
    let values = Values { types: &description.parameters, ..job.values };
    send(run, &Job { call: Call { describe: None, ..job.call }, values, ..*job }, machines).await
}

pub async fn forward(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
    let Job { call, context, route, .. } = *job;
    // The commit makes sure that the session's locks are held until the write is decided.
    if run.txn.has_session_locks && route.access > Access::Reads && machines != run.only_home() {
        run.open_transaction();
    }
    if !job.is_direct(machines) {
        return cold(|| run_indirect(run, job, machines)).await;
    }
    let machine = run.enlist_one(machines, route.access, context).await?;
    run_direct(run, call, machine, context).await
}

fn record_query(
    run: &mut StatementRun<'_>,
    sql: &[u8],
    shape: &Arc<Shape>,
    job: &Job<'_>,
    mut machines: MachineSet,
    has_failed: bool,
) {
    let time = run.client.link.presence.since.get().elapsed();
    job.needs.is_slow.set(time > SLOW_QUERY);
    // A statement that was only bound has yet to run.
    let Some(strategy) = run.strategy.take().or(has_failed.then_some(Strategy::Direct)) else { return };
    if machines.is_empty() {
        machines = run.txn.used().first().map_or(machines, MachineSet::only);
    }
    if time >= run.worker.slow_statement.get() {
        run.worker.log_slow(sql, job.context.standard_strings, &run.env.user, (strategy.name(), machines), time);
    }
    if run.worker.tracks_activity.get() {
        let (shape, key) = (Arc::clone(shape), key_of(job.route, &job.values));
        run.worker.note_query(Event { shape, strategy, machines, key, time, has_failed });
    }
}

/// For a statement that may read replicas, the time before which they must have every commit: the
/// session's own, the catalog's, and all that are older than the bound on lag.
fn replicas_since(
    worker: &Worker,
    txn: &Transaction,
    &Job { call, context, route, needs, .. }: &Job<'_>,
    machines: MachineSet,
) -> Option<Instant> {
    let may_use_them = context.replica_reads
        && (call.last && call.fetch == Fetch::All && txn.state() == State::Idle)
        && (route.access == Access::Reads && !route.has_effects() && !route.needs_home && !needs.names_unlogged)
        && ((machines.len() < 2 || !context.consistent_reads) && context.default_level < Level::RepeatableRead)
        && (!txn.is_pinned() && !txn.is_in_session_mode() && context.snapshot.moves.running.is_empty());
    let oldest = may_use_them.then(|| Instant::now().checked_sub(worker.config().pool.max_replica_lag))?;
    oldest.into_iter().chain([txn.wrote_at, context.snapshot.read_at]).max()
}

/// Runs a query that reads the clock or uses sequences.
pub async fn run_for_session(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
    let replaced = with_stand_ins(run, job.call.statement, job, machines, job.needs.recalls).await?;
    if job.route.effects.conduct.leftovers.notifies {
        gather_notifications(run, machines, &job.context.snapshot).await?;
    }
    watch_sequences(run, job, machines).await;
    let call = Call { statement: replaced.as_ref().unwrap_or(job.call.statement), ..job.call };
    let outcome = forward(run, &Job { call, ..*job }, machines).await;
    if outcome.is_err() && job.needs.may_draw {
        let nextvals = with_literals(&job.route.effects.conduct.nextvals, &job.values, job.context.names());
        cold(|| ask_after_failure(run, &nextvals)).await;
    }
    run.draws = None;
    confine(run.txn, &job.route.effects.conduct, machines);
    outcome.map_err(|error| if replaced.is_some() { error.without(field::POSITION) } else { error })
}
