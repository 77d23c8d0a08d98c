//! Runs a pipeline: each step's rows are gathered for the later ones, and the last one's are the client's.

mod chosen;
mod dispatch;
mod pieces;
mod snapshot;

use std::collections::VecDeque;

use bytes::Bytes;

use self::chosen::{check_chosen, check_copies, lock_first_rows, must_skip, secure_chosen};
use self::dispatch::Dispatch;
use self::pieces::{Remedy, remedy, run_pieces};
use self::snapshot::{StepSnapshot, snapshot_for_steps};
use super::explaining::Explaining;
use super::launch::{Launch, enlist_many, start_on_machines};
use super::prepare::{join_for_checks, plan_cut};
use super::render::{Portal, TablePiece};
use crate::backend::{Conn, Own};
use crate::error::{Error, Result, code, field};
use crate::exec::budget::Budget;
use crate::exec::describe::check_privileges_on;
use crate::exec::direct::portal_for;
use crate::exec::run::attempt::missed_row;
use crate::exec::run::draws::note_last_row;
use crate::exec::statement::prepared::{Plan, Prepared};
use crate::exec::stream::deliver::{close_portals, close_stream, collect_rows, park_stream};
use crate::exec::{Description, Job, Source, StatementRun, Stream, oids};
use crate::placement::MachineSet;
use crate::placement::schema::Holds;
use crate::plan::{Access, Column, Cut, KeyUpdate, Pipeline, Place, Purpose, Step, StepSql};
use crate::sql::quote;
use crate::txn::View;
use crate::wire::oid;
use crate::wire::response::Tag;

/// The constraint that a machine names when it rejects a row which it doesn't own.
pub const PLACEMENT_GUARD: &str = "keyway_shard_guard";

/// How far a pipeline has got.
pub struct Progress<'a> {
    pub job: &'a Job<'a>,
    pub pipeline: &'a Pipeline,
    prepared: &'a Prepared,
    snapshot: StepSnapshot,
    budget: Budget,
    piece: TablePiece,
    /// Set with the error of a step that has gone past the budget, if the statement can still succeed.
    remedy: Option<Remedy>,
    /// By step, as are the rest.
    pub columns: &'a [Vec<Column>],
    pub rows: Vec<Vec<Bytes>>,
    /// How many rows it has written.
    pub counts: Vec<u64>,
    /// How many candidates for locking it is to give.
    pub candidates: Vec<u64>,
    /// The rows that it chose have been locked, and were all there.
    pub is_secured: Vec<bool>,
}

impl Progress<'_> {
    /// A step that is run on demand asks what has become of rows since.
    fn snapshot_for(&self, index: usize) -> StepSnapshot {
        if self.pipeline.order.contains(&index) { self.snapshot } else { StepSnapshot::Own }
    }

    /// The client's description, for a step whose rows are the client's.
    fn shown(&self, index: usize) -> Option<&Description> {
        let last = self.pipeline.steps.len() - 1;
        (index == last || self.pipeline.steps[last].stayed() == Some(index)).then_some(&*self.prepared.description)
    }
}

pub async fn run_steps(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    prepared: &Prepared,
    pipeline: &Pipeline,
    columns: &[Vec<Column>],
    mut explaining: Option<&mut Explaining>,
) -> Result<Stream> {
    if pipeline.checks_privileges {
        let machine = join_for_checks(run, job).await?;
        check_privileges_on(run, machine, job.call, job.values.types, job.context).await?;
    }
    let snapshot =
        if explaining.is_some() { StepSnapshot::Own } else { snapshot_for_steps(run, job, pipeline).await? };
    check_styles(columns, snapshot, job)?;
    let (budget, steps) = (Budget::new(run.worker), pipeline.steps.len());
    let (rows, counts, candidates) = (vec![Vec::new(); steps], vec![0; steps], vec![0; steps]);
    let (is_secured, piece, remedy) = (vec![false; steps], TablePiece::default(), None);
    let mut progress = Progress {
        job,
        pipeline,
        prepared,
        snapshot,
        budget,
        piece,
        remedy,
        columns,
        rows,
        counts,
        candidates,
        is_secured,
    };
    progress.count_candidates(explaining.is_none())?;
    let (mut result, mut overflow) = (None, None);
    for &index in &pipeline.order {
        if let Some(explaining) = &mut explaining {
            explain_step(run, &progress, index, explaining).await?;
            if index + 1 == steps || !explaining.analyze {
                continue;
            }
        }
        let outcome = match &pipeline.pieces {
            Some(own) if index == *own.end() => {
                Box::pin(run_pieces(run, &mut progress, own.clone())).await.map(|()| None)
            }
            Some(own) if own.contains(&index) => continue,
            _ => run_step(run, &mut progress, index).await,
        };
        match (outcome, progress.remedy) {
            (Err(error), Some(Remedy::Replan(cut))) if explaining.is_none() => {
                overflow = Some((error, cut));
                break;
            }
            (outcome, _) => result = outcome?,
        }
    }
    if let StepSnapshot::Kept(machines) = snapshot {
        close_portals(run.txn, machines, Own::KeepSnapshot.name());
    }
    if let Some((error, cut)) = overflow {
        drop(progress);
        let prepared = Box::pin(plan_cut(run, job, Some(cut))).await?;
        let Plan::Steps(pipeline, columns) = &prepared.plan else { return Err(error) };
        if pipeline.pieces.is_none() && cut != Cut::Copies {
            return Err(error);
        }
        return Box::pin(run_steps(run, job, &prepared, pipeline, columns, None)).await;
    }
    Ok(result.unwrap_or_else(|| Stream::new(MachineSet::EMPTY, Vec::new(), &job.context.snapshot, progress.budget)))
}

/// Gives the last step's rows, and keeps any other's.
async fn run_step(run: &mut StatementRun<'_>, progress: &mut Progress<'_>, index: usize) -> Result<Option<Stream>> {
    let (step, is_last) = (&progress.pipeline.steps[index], index + 1 == progress.pipeline.steps.len());
    if let Some((chosen, limit)) = step.chosen.as_ref().and_then(|chosen| Some((chosen, chosen.limit.as_ref()?))) {
        progress.rows[index] = lock_first_rows(run, progress, index, (chosen, limit)).await?;
        return Ok(None);
    }
    // The rows that an earlier step has locked may still be prepared where this one is to lock their copies.
    if step.access == Access::MayWrite && !step.tables.reads && !step.tables.locks.is_empty() {
        run.txn.note_seen(true);
    }
    let keeps_order = matches!(step.sql, StepSql::Rows { .. })
        || step.probe.is_some() && step.routings.iter().any(|routing| routing.purpose == Purpose::Storing);
    if is_last && !keeps_order && step.key_update.is_none() && step.chosen.is_none() {
        let budget = std::mem::replace(&mut progress.budget, Budget::new(run.worker));
        let dispatch = dispatch_step(run, progress, index).await?;
        return start_step(run, progress, index, &dispatch, budget).await.map(Some);
    }
    if let Some(chosen) = &step.chosen {
        let mut rows = std::mem::take(&mut progress.rows[chosen.step]);
        rows.retain(|own| !must_skip(run, progress, index, own));
        progress.rows[chosen.step] = rows;
        secure_chosen(run, progress, chosen).await?;
    }
    let (mut stream, mut rows) = gather_step(run, progress, index).await?;
    progress.counts[index] = stream.tag.rows();
    if let Some(chosen) = &step.chosen {
        check_chosen(run, progress, chosen, progress.counts[index]).await?;
    }
    if let Some(stayed) = step.stayed() {
        rows.extend(std::mem::take(&mut progress.rows[stayed]));
        progress.counts[index] += progress.counts[stayed];
    }
    if !is_last {
        progress.rows[index] = rows.into();
        return step.skips.iter().try_for_each(|skips| check_copies(run, progress, index, skips)).map(|()| None);
    }
    if step.key_update.is_some() {
        stream.tag = Tag::counted("UPDATE", progress.counts[index]);
    }
    std::mem::swap(&mut stream.budget, &mut progress.budget);
    stream.source = Source::Held(rows);
    Ok(Some(stream))
}

/// Runs a step to its end, and gives its rows, which count against the run's budget.
pub async fn gather_step(
    run: &mut StatementRun<'_>,
    progress: &mut Progress<'_>,
    index: usize,
) -> Result<(Stream, VecDeque<Bytes>)> {
    let (step, budget) =
        (&progress.pipeline.steps[index], std::mem::replace(&mut progress.budget, Budget::new(run.worker)));
    let dispatch = dispatch_step(run, progress, index).await?;
    let mut stream = start_step(run, progress, index, &dispatch, budget).await?;
    let rows = match collect_rows(run, &mut stream).await {
        Ok(rows) => rows,
        Err(error) => {
            if let Some(remedy) = remedy(progress, index, &stream.budget) {
                park_stream(run, &mut stream, false).await?;
                close_stream(run.txn, &stream);
                (progress.remedy, progress.budget) = (Some(remedy), stream.budget);
            }
            return Err(as_refusal(error, progress.pipeline, step));
        }
    };
    close_stream(run.txn, &stream);
    if let Some(KeyUpdate::Departures(table)) = &step.key_update {
        let note = format!("SELECT keyway.note_key_change({})", quote::literal(table));
        run.txn.conns(rows.iter().map(|(machine, _)| *machine).collect()).for_each(|(_, conn)| conn.precede(&note));
    }
    let width = progress.shown(index).map_or(progress.columns[index].len(), |shown| shown.column_types().count());
    let rows = dispatch.in_listed_order(rows, width, step.returned_key());
    std::mem::swap(&mut stream.budget, &mut progress.budget);
    Ok((stream, rows))
}

async fn dispatch_step<'r>(
    run: &mut StatementRun<'_>,
    progress: &'r Progress<'_>,
    index: usize,
) -> Result<Dispatch<'r>> {
    let step = &progress.pipeline.steps[index];
    let spare = match (progress.snapshot_for(index), &step.place) {
        (StepSnapshot::Kept(machines), _) if step.tables.reads && !step.needs_latest() => machines.first(),
        (_, Place::Owners(_)) if run.txn.current.view == View::Shared => run.txn.machines().first(),
        (_, Place::Anywhere) => Some(run.join_any(progress.job.context).await?),
        _ => None,
    };
    Dispatch::new(step, progress, spare.unwrap_or(run.home()))
}

async fn explain_step(
    run: &mut StatementRun<'_>,
    progress: &Progress<'_>,
    index: usize,
    explaining: &mut Explaining,
) -> Result<()> {
    let (job, dispatch) = (progress.job, dispatch_step(run, progress, index).await?);
    let (machines, rendered) = (dispatch.machines, dispatch.render_all(progress, index, &explaining.prefix)?);
    enlist_many(run, machines, progress.pipeline.steps[index].access, job).await?;
    for ((machine, conn), rendered) in run.txn.conns(machines).zip(&rendered) {
        rendered.send(machine, conn);
    }
    explaining.add(index, machines, run.replies(machines).await?, job.context);
    Ok(())
}

/// Some columns travel as text, which in some styles doesn't read back as the same value: a zone's
/// abbreviation may be another zone's too, a day may be read as a month, and a float may be rounded.
fn check_styles(columns: &[Vec<Column>], snapshot: StepSnapshot, job: &Job<'_>) -> Result<()> {
    // Under a kept snapshot every array travels as text.
    if snapshot != StepSnapshot::Own && !job.context.array_nulls {
        return Err(Error::refusal(
            "without array_nulls, this statement's rows can't move between machines",
            "Turn it on.",
        ));
    }
    let mut lossy: Vec<&str> = Vec::new();
    if let Some(style) = job.context.reported.get("DateStyle").filter(|style| !style.starts_with("ISO")) {
        lossy.extend(["timestamptz", "tstz"]);
        if style.ends_with("YMD") || style == "German, MDY" {
            lossy.extend(["date", "timestamp", "tsrange", "tsmultirange"]);
        }
    }
    // The names of Postgres's own array types start with an underscore.
    lossy.extend((!job.context.array_nulls).then_some("._"));
    if job.context.rounds_floats {
        lossy.extend(["float", "point", "line", "lseg", "box", "path", "polygon", "circle"]);
    }
    let may_change = |column: &&Column| match job.context.snapshot.schema.type_of(column.type_oid) {
        _ if lossy.is_empty() || column.is_binary() => false,
        Some(known) if known.oid < oid::FIRST_USER => lossy.iter().any(|word| known.name.contains(word)),
        known => known.is_none_or(|known| known.holds != Some(Holds::Label)),
    };
    columns.iter().flatten().find(may_change).map_or(Ok(()), |column| {
        Err(Error::refusal(
            format!("in this session's style, values of type {} can't move between machines", column.type_name),
            "Use DateStyle ISO, an extra_float_digits above 0, and array_nulls.",
        ))
    })
}

async fn start_step(
    run: &mut StatementRun<'_>,
    progress: &Progress<'_>,
    index: usize,
    dispatch: &Dispatch<'_>,
    budget: Budget,
) -> Result<Stream> {
    let (job, step, shown, machines) =
        (progress.job, &progress.pipeline.steps[index], progress.shown(index), dispatch.machines);
    let (is_write, formats, snapshot) =
        (step.access == Access::Writes, job.values.arguments.results(), &job.context.snapshot);
    let may_suspend = shown.is_some() && !is_write && step.chosen.is_none();
    let portal = if may_suspend { portal_for(run.env, run.txn, job.call) } else { Vec::new() };
    let mut binary: Vec<bool> = match shown {
        Some(shown) => (0..shown.column_types().count()).map(|column| formats.is_binary(column)).collect(),
        None => progress.columns[index].iter().map(Column::is_binary).collect(),
    };
    let width = binary.len();
    binary.extend(step.returned_key().iter().map(|_| true));
    let cursor = progress.snapshot_for(index).serves(step, machines, job.context)?.then(|| run.env.new_name("cursor"));
    let rendered = dispatch.render_all(progress, index, "")?;
    let bound = Portal { name: &portal, binary: &binary, cursor: cursor.as_deref() };
    let bind = |machine, conn: &mut Conn| rendered[machines.rank(machine)].bind(machine, conn, bound);
    note_last_row(run, dispatch.last_row);
    let launch = Launch {
        access: step.access,
        tables: &step.tables,
        takes_snapshot: cursor.is_none() && step.chosen.is_none() && progress.pipeline.order.contains(&index),
        is_last: shown.is_some(),
        ..Launch::whole(job, machines, &portal, &bind)
    };
    let key_check =
        start_on_machines(run, job, &launch).await.map_err(|error| as_refusal(error, progress.pipeline, step))?;

    let mut stream = Stream::new(machines, portal, snapshot, budget);
    (stream.step, stream.is_last, stream.is_write) = (index, shown.is_some(), is_write);
    (stream.cursor, stream.key_check) = (cursor, key_check);
    if let Some(shown) = shown {
        stream.shown = (binary.len() > width || width == 0).then_some(width);
        stream.translated = oids::Columns::of(shown.column_types(), formats, snapshot);
    }
    Ok(stream)
}

/// Some errors come from how the statement was cut into steps, and are no fault of its own.
fn as_refusal(error: Error, pipeline: &Pipeline, step: &Step) -> Error {
    match step.key_update.as_ref().filter(|_| error.get(field::CONSTRAINT) == Some(PLACEMENT_GUARD)) {
        Some(KeyUpdate::InPlace(why)) => {
            let cause = format!("a row can't move to another machine, because {why}");
            return Error::refusal(cause, "Insert a row with the new key and delete the old one.");
        }
        // Another transaction has changed the row since the step before found that it would stay.
        Some(KeyUpdate::Stayers) => return missed_row(),
        _ => {}
    }
    let last_write = pipeline.order.iter().map(|&at| &pipeline.steps[at]).rfind(|own| own.access == Access::Writes);
    let is_early = step.key_update.is_none() && last_write.is_some_and(|last| !std::ptr::eq(last, step));
    if error.code() == code::FOREIGN_KEY_VIOLATION && is_early {
        return Error::refusal(
            "across machines, a foreign key is checked after each of a statement's writes, and one failed",
            "Put the writes in an order in which each holds, or make the foreign key deferred.",
        )
        .detail(error.message());
    }
    // A step names the types of its inputs, which the statement may not have.
    if error.code() != code::NO_PRIVILEGE || !pipeline.checks_privileges && !error.message().contains("for schema") {
        return error;
    }
    Error::refusal(
        format!("across machines this statement needs more privileges: {}", error.message()),
        "Grant them, or restrict the statement to one key.",
    )
}
