//! Following a statement's draws from sequences.
//!
//! One that may draw is followed, in the same write, by a question for what it drew. The session keeps the answers,
//! and sends them along with a statement that asks.

use std::borrow::Cow;
use std::collections::BTreeSet;

use bytes::Bytes;

use super::StatementRun;
use crate::cold::cold;
use crate::error::{Error, Result};
use crate::exec::sequences::{Drawn, LAST};
use crate::exec::statement::needs::Findings;
use crate::exec::{Context, Database, Job};
use crate::placement::{MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::constant::Values;
use crate::sql::names::{Effect, Names, Nextvals};
use crate::sql::quote;
use crate::txn::State;
use crate::wire::oid;

#[derive(Default)]
pub struct Draws {
    /// Set if a question follows each of its requests, to the sequences that this is about.
    question: Option<Option<Bytes>>,
    /// A deferred trigger may draw as it commits.
    may_draw_late: bool,
    /// It calls the stand-ins for `currval` and `lastval`.
    recalls: bool,
    /// Code that it runs calls Postgres's own, which give the connection's values.
    read_in_code: bool,
    /// What it draws may be stored on another machine.
    hands_out: bool,
    /// The machine with an INSERT's last row, whose values count as the latest, and those once known.
    latest: Option<(MachineId, Drawn)>,
    /// The sequences whose values must rise, and the schema that they are of.
    rising: Option<(BTreeSet<String>, u64)>,
    /// A connection may have values of one in its cache, which others have since passed or been supplied with.
    is_cached: bool,
}

impl Draws {
    /// Whether all its draws are made once it has given its last row.
    pub fn end_with_rows(&self) -> bool {
        !self.may_draw_late
    }

    fn of(nextvals: &Nextvals, rising: Option<(BTreeSet<String>, u64)>, context: &Context) -> Self {
        let is_cached = context.snapshot.schema.cached_sequences.iter().any(|own| nextvals.sequences.contains(own));
        Self { rising, is_cached, ..Self::default() }
    }
}

/// With the sequences that this execution's literals and parameters name.
pub fn with_literals<'a>(nextvals: &'a Nextvals, values: &Values<'_>, names: Names<'_>) -> Cow<'a, Nextvals> {
    let mut all = Cow::Borrowed(nextvals);
    for token in nextvals.literals.iter().filter_map(|&index| values.literals.get(index)) {
        let name = quote::unquote_string(&values.sql[token.range()], values.standard_strings);
        all.to_mut().add_named(name.as_deref().and_then(|name| str::from_utf8(name).ok()), names);
    }
    for &index in &nextvals.parameters {
        let is_text = values.types.get(index).is_some_and(|own| [oid::TEXT, oid::VARCHAR].contains(own));
        let name = values.arguments.get(index).filter(|own| is_text || !own.binary).and_then(|own| own.bytes);
        all.to_mut().add_named(name.and_then(|name| str::from_utf8(name).ok()), names);
    }
    all
}

pub async fn watch_sequences(run: &mut StatementRun<'_>, job: &Job<'_>, machines: MachineSet) {
    let (&Findings { may_draw, recalls, names_a_write, .. }, effects) = (&job.needs.findings, &job.route.effects);
    if !may_draw && !recalls {
        return;
    }
    let nextvals = with_literals(&effects.conduct.nextvals, &job.values, job.context.names());
    let hands_out = may_draw && (machines.len() > 1 || !names_a_write);
    // Its commit makes the draws durable.
    if hands_out {
        run.open_transaction();
    }
    let rising =
        if effects.has(Effect::SetsSequence) { None } else { learn_furthest(run, &nextvals, job.context).await };
    run.draws = Some(Box::new(Draws {
        question: may_draw.then(|| nextvals.array()),
        may_draw_late: effects.conduct.defers && run.txn.state() == State::Idle,
        recalls,
        read_in_code: nextvals.read_in_code,
        hands_out,
        ..Draws::of(&nextvals, rising, job.context)
    }));
}

pub async fn watch_code(run: &mut StatementRun<'_>, nextvals: &Nextvals, context: &Context) {
    if !nextvals.is_empty() {
        let (rising, question) = (learn_furthest(run, nextvals, context).await, Some(nextvals.array()));
        run.draws = Some(Box::new(Draws { question, may_draw_late: true, ..Draws::of(nextvals, rising, context) }));
    }
}

/// Nothing can follow a COPY in its own write, so `ask_after_copy` asks instead.
pub async fn watch_copy(run: &mut StatementRun<'_>, nextvals: &Nextvals, context: &Context) {
    let rising = learn_furthest(run, nextvals, context).await;
    run.draws =
        (!nextvals.is_empty()).then(|| Box::new(Draws { hands_out: true, ..Draws::of(nextvals, rising, context) }));
}

async fn learn_furthest(
    run: &StatementRun<'_>,
    nextvals: &Nextvals,
    context: &Context,
) -> Option<(BTreeSet<String>, u64)> {
    // The transaction may have restarted a sequence, or have locked it.
    if nextvals.sequences.is_empty() || run.env.changes.schema {
        return None;
    }
    let (furthest, snapshot) = (&run.worker.database.furthest, &context.snapshot);
    let due = furthest.due(&nextvals.sequences, snapshot.schema_id);
    if !due.is_empty() {
        cold(|| furthest.ask(due, snapshot)).await;
    }
    Some((nextvals.sequences.clone(), snapshot.schema_id))
}

pub async fn ask_after_copy(run: &mut StatementRun<'_>, nextvals: &Nextvals) -> Result<()> {
    if run.draws.is_none() {
        return Ok(());
    }
    let mut asked = MachineSet::EMPTY;
    for (machine, conn) in run.txn.conns(run.txn.machines()).filter(|(_, conn)| conn.drawn.is_some()) {
        conn.ask_drawn(nextvals.array());
        conn.sync();
        asked = asked.union(MachineSet::only(machine));
    }
    run.replies(asked).await.map(drop)
}

/// An error takes back no draw. Only a machine that is in no transaction can still be asked.
pub async fn ask_after_failure(run: &mut StatementRun<'_>, nextvals: &Nextvals) {
    run.txn.quiesce().await;
    for machine in run.txn.used().iter() {
        let Ok(conn) = run.txn.conn(machine) else { continue };
        let can_tell = conn.is_clean() && conn.drawn.is_some();
        if can_tell {
            conn.ask_drawn(nextvals.array());
            conn.sync();
        }
        if !can_tell || conn.finish().await.is_err() || collect_sequences(run, machine).is_err() {
            run.env.sequences.doubt_after(nextvals);
        }
    }
}

/// Readies the connections for their next request, which is the watched statement's.
pub fn prime_sequences(run: &mut StatementRun<'_>, machines: MachineSet, access: Access) {
    let Some(watch) = run.draws.as_ref().filter(|watch| watch.recalls || access > Access::Reads) else {
        return;
    };
    let setting = watch.recalls.then(|| run.env.sequences.as_setting());
    for (machine, conn) in run.txn.conns(machines) {
        let Database { furthest, catalog, .. } = &run.worker.database;
        let lifts = watch.rising.as_ref().map(|(names, schema)| furthest.lifts(machine, names, *schema));
        let has_lifted = lifts.iter().flatten().inspect(|lift| lift.precede(conn, &catalog.secret)).count() > 0;
        let is_overtaken = |drawn: &Drawn| watch.read_in_code && run.env.sequences.has_overtaken(drawn);
        // The stand-ins prefer the connection's values, which must then be this statement's own.
        if conn.drawn.as_ref().is_none_or(is_overtaken) || watch.recalls || watch.is_cached || has_lifted {
            conn.discard_sequences();
        }
        setting.iter().for_each(|sql| conn.precede(sql));
        watch.question.iter().for_each(|names| conn.ask_drawn(names.clone()));
    }
}

/// Where the transaction both supplies values and stores drawn ones, others must know to wait for it.
pub fn show_stored_draws(run: &mut StatementRun<'_>, machines: MachineSet) {
    let both = machines.intersection(run.env.changes.supplied_on).intersection(run.env.changes.stored_draws_on);
    run.txn.conns(both).for_each(|(_, conn)| conn.precede("SELECT keyway.note_unclaimed()"));
}

/// At the end of a machine's request.
pub fn collect_sequences(run: &mut StatementRun<'_>, machine: MachineId) -> Result<()> {
    let conn = run.txn.conn(machine)?;
    let Some(now) = conn.take_answer().and_then(|json| serde_json::from_slice::<Drawn>(&json).ok()) else {
        return Ok(());
    };
    // What the connection drew for an earlier statement may since have been overtaken elsewhere.
    let known = conn.drawn.get_or_insert_default();
    let mut drawn: Drawn = now.clone().into_iter().filter(|(name, new)| known.get(name) != Some(new)).collect();
    if let Some(&last) = now.get(LAST).filter(|last| drawn.values().any(|value| value == *last)) {
        drawn.insert(LAST.to_owned(), last);
    }
    known.extend(now);
    if !drawn.is_empty() && run.draws.as_ref().is_some_and(|watch| watch.hands_out) {
        run.txn.rely_on(MachineSet::only(machine));
    }
    if let Some((_, schema)) = run.draws.as_ref().and_then(|watch| watch.rising.as_ref()) {
        run.worker.database.furthest.note(machine, &drawn, *schema);
    }
    let reserves = &run.env.changes.reserves;
    if let Some((name, _)) =
        drawn.iter().find(|(name, own)| reserves.get(*name).is_some_and(|(_, all)| !all.contains(own)))
    {
        return Err(Error::refusal(
            format!(
                "sequence {name} has only begun to count on several machines, and a rollback would repeat so many values"
            ),
            "Run the transaction again.",
        ));
    }
    let mut latest = Drawn::new();
    if let Some((own, values)) = run.draws.as_mut().and_then(|watch| watch.latest.as_mut()) {
        if *own == machine {
            values.clone_from(&drawn);
        }
        latest.clone_from(values);
    }
    run.env.sequences.learn(drawn);
    run.env.sequences.learn(latest);
    Ok(())
}

/// Where the calls can't be replaced, only the connection's own values can serve.
pub fn check_last_values(run: &mut StatementRun<'_>) -> Result<()> {
    if run.draws.as_ref().is_some_and(|watch| watch.recalls) {
        return Ok(());
    }
    if !run.txn.has_only_written_on_one_machine() {
        return Err(Error::refusal(
            "here currval and lastval work only in a transaction that has written on exactly one machine",
            "Call them in a query or a write of their own, or use INSERT ... RETURNING.",
        ));
    }
    run.draws.get_or_insert_default();
    Ok(())
}

pub fn note_last_row(run: &mut StatementRun<'_>, machine: Option<MachineId>) {
    run.draws.iter_mut().for_each(|draws| draws.latest = machine.map(|machine| (machine, Drawn::new())));
}
