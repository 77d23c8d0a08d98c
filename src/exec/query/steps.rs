//! Runs a pipeline: each step's rows are gathered for the later ones, and the last one's are the client's.

mod chosen;

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;

use super::launch::Launch;
use super::prepare::Prepared;
use super::render::{Column, Portal, Rendered, arrays};
use crate::backend::{Conn, Own};
use crate::error::{Error, Result, code, field};
use crate::exec::attempts::missed_row;
use crate::exec::budget::Budget;
use crate::exec::context::Context;
use crate::exec::run::view::StepSnapshot;
use crate::exec::statement::{Call, Description, Fetch, Job, Statement};
use crate::exec::stream::{Source, Stream};
use crate::exec::utility::explain::Explaining;
use crate::exec::{Executor, oids};
use crate::placement::schema::Holds;
use crate::placement::{HOME, KeyKind, KeyValue, MachineId, MachineSet, Scheme, ShardMap};
use crate::plan::{Access, InsertRow, KeyUpdate, Pipeline, Place, Purpose, RowKey, Step, StepSql};
use crate::sql::constant::Values;
use crate::sql::quote;
use crate::sql::tree::RelId;
use crate::txn::View;
use crate::wire::response::Tag;
use crate::wire::{oid, row};

/// The constraint that a machine names when it rejects a row which it doesn't own.
const PLACEMENT_GUARD: &str = "keyway_shard_guard";

/// One run of a pipeline.
pub struct Run<'a> {
    pub job: &'a Job<'a>,
    pub pipeline: &'a Pipeline,
    description: &'a Description,
    snapshot: StepSnapshot,
    budget: Budget,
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

/// A step made ready for its machines.
struct Dispatch<'a> {
    machines: MachineSet,
    inputs: HashMap<usize, Vec<Bytes>>,
    routed: HashMap<(RelId, MachineId), Vec<Bytes>>,
    /// For an INSERT, each row's key and machine.
    keys: Vec<(Vec<KeyValue<'a>>, MachineId)>,
    last_row: Option<MachineId>,
}

/// A row with no key goes to home, which rejects it as Postgres would.
fn owner<'a>(key: impl IntoIterator<Item = KeyValue<'a>>, scheme: &Scheme, map: &ShardMap) -> MachineId {
    scheme.shard_of_row(key).map_or(HOME, |shard| map.owner(shard))
}

fn key_in(body: &[u8], column: usize, kind: KeyKind) -> KeyValue<'_> {
    row::fields(body).nth(column).flatten().map_or(KeyValue::Null, |bytes| kind.read_binary(bytes))
}

/// The machines that a step may need, before its inputs narrow them.
pub fn candidates(step: &Step, values: &Values<'_>, map: &ShardMap) -> MachineSet {
    match (&step.place, &step.sql) {
        (_, StepSql::Rows { rows, scheme, computed_by, .. }) if computed_by.iter().all(Option::is_none) => {
            row_keys(rows, scheme, values, Vec::new()).map(|key| owner(key, scheme, map)).collect()
        }
        (Place::Owners(keys), _) => keys.machines(values, map),
        (Place::Home, _) => MachineSet::only(HOME),
        (Place::Anywhere, _) => MachineSet::EMPTY,
    }
}

/// `computed` has the values for each column of the key.
fn row_keys<'a>(
    rows: &'a [InsertRow],
    scheme: &Scheme,
    values: &Values<'a>,
    mut computed: Vec<&'a [Bytes]>,
) -> impl Iterator<Item = Vec<KeyValue<'a>>> {
    rows.iter().map(move |row| {
        let parts = row.key.iter().zip(&scheme.kinds).enumerate().map(|(part, (value, &kind))| match value {
            RowKey::Constant(constant) => constant.key(kind, values),
            RowKey::Computed => {
                let next = computed.get_mut(part).and_then(|rest| rest.split_off_first());
                next.map_or(KeyValue::Null, |body| key_in(body, 0, kind))
            }
        });
        parts.collect()
    })
}

impl<'a> Dispatch<'a> {
    /// A step that no machine has rows for runs on `spare`.
    fn new(step: &'a Step, run: &'a Run<'_>, spare: MachineId) -> Result<Self> {
        let (job, snapshot) = (run.job, &run.job.context.snapshot);
        let mut dispatch = Self {
            machines: candidates(step, &job.values, &snapshot.map),
            inputs: HashMap::new(),
            routed: HashMap::new(),
            keys: Vec::new(),
            last_row: None,
        };
        if let StepSql::Rows { rows, scheme, computed_by, .. } = &step.sql {
            let computed = computed_by.iter().map(|step| step.map_or(&[][..], |step| &run.rows[step]));
            dispatch.keys = row_keys(rows, scheme, &job.values, computed.collect())
                .map(|key| (key.clone(), owner(key, scheme, &snapshot.map)))
                .collect();
            dispatch.machines = dispatch.keys.iter().map(|(_, machine)| *machine).collect();
            dispatch.last_row = dispatch.keys.last().map(|(_, machine)| *machine);
        }
        let mut shares = Vec::new();
        for routing in &step.routings {
            let (columns, scheme) =
                (routing.columns.iter().map(|&at| &run.columns[routing.step][at]), &*routing.scheme);
            let is_exact = (columns.clone().filter_map(|column| column.collation.as_ref()))
                .all(|name| snapshot.schema.collation(name).is_some_and(|own| own.deterministic));
            if !is_exact && routing.purpose == Purpose::Matching {
                return Err(Error::refusal(
                    "a shard key can't be matched under a nondeterministic collation",
                    "Compare it with COLLATE \"default\".",
                ));
            }
            let has_kinds = columns.map(Column::key_kind).eq(scheme.kinds.iter().copied().map(Some));
            if has_kinds && (is_exact || routing.purpose == Purpose::Storing) {
                let rows = &run.rows[routing.step];
                let key = |body: &'a Bytes| {
                    routing.columns.iter().zip(&scheme.kinds).map(|(&at, &kind)| key_in(body, at, kind))
                };
                let owners: Vec<MachineId> = rows.iter().map(|body| owner(key(body), scheme, &snapshot.map)).collect();
                if routing.prunes {
                    dispatch.machines = dispatch.machines.intersection(owners.iter().copied().collect());
                }
                if routing.purpose == Purpose::Storing {
                    dispatch.last_row = owners.last().copied();
                }
                if routing.purpose == Purpose::Storing && step.probe.is_some() {
                    dispatch.keys = owners.iter().map(|&owner| (Vec::new(), owner)).collect();
                }
                shares.push((routing, owners));
            }
        }
        if dispatch.machines.is_empty() {
            dispatch.machines = MachineSet::only(spare);
        }
        for (routing, owners) in &shares {
            for machine in dispatch.machines.iter() {
                let own = run.rows[routing.step].iter().zip(owners).filter(|(_, owner)| **owner == machine);
                dispatch
                    .routed
                    .insert((routing.rel, machine), arrays(&run.columns[routing.step], own.map(|(body, _)| body)));
            }
        }
        for (input, _) in step.inputs().filter(|(_, rel)| shares.iter().all(|(routing, _)| Some(routing.rel) != *rel)) {
            dispatch.inputs.entry(input).or_insert_with(|| arrays(&run.columns[input], run.rows[input].iter()));
        }
        Ok(dispatch)
    }

    /// Each machine's SQL for the step.
    fn render_all<'r>(&self, run: &Run<'r>, index: usize, prefix: &str) -> Result<Vec<Rendered<'r>>> {
        let render = |machine| {
            let mut rendered = Rendered::new(prefix, run.job.values.types, run.columns);
            rendered.candidates = run.candidates[index];
            self.render(&run.pipeline.steps[index], machine, &mut rendered).map(|()| rendered)
        };
        self.machines.iter().map(render).collect()
    }

    fn input(&self, machine: MachineId, step: usize, rel: RelId) -> Option<&[Bytes]> {
        self.routed.get(&(rel, machine)).or_else(|| self.inputs.get(&step)).map(Vec::as_slice)
    }

    fn render(&self, step: &Step, machine: MachineId, rendered: &mut Rendered<'_>) -> Result<()> {
        let (head, rows, tail, kinds) = match &step.sql {
            StepSql::Whole(sql) => return rendered.add(sql),
            StepSql::Rows { head, rows, tail, scheme, .. } => (head, rows, tail, &scheme.kinds),
        };
        rendered.add(head)?;
        for (index, (row, (key, _))) in
            rows.iter().zip(&self.keys).filter(|(_, (_, owner))| *owner == machine).enumerate()
        {
            rendered.sql.push_str(if index == 0 { "" } else { ", " });
            for (sql, part) in &row.pieces {
                rendered.add(sql)?;
                match part.map(|part| (&key[part], kinds[part])) {
                    Some((KeyValue::Key(key), kind)) => {
                        rendered.sql += &format!("CAST({} AS {})", quote::literal(&key.to_string()), kind.type_name())
                    }
                    Some(_) => rendered.sql.push_str("NULL"),
                    None => {}
                }
            }
        }
        rendered.add(tail)
    }

    /// Puts an INSERT's RETURNING rows in the order of its source. Each machine keeps the order
    /// of its own, and where rows may have been skipped, the key that follows their `width` columns tells which were.
    fn in_listed_order(&self, rows: Vec<(MachineId, Bytes)>, width: usize, kinds: &[KeyKind]) -> VecDeque<Bytes> {
        if self.keys.is_empty() {
            return rows.into_iter().map(|(_, body)| body).collect();
        }
        let mut queues: HashMap<MachineId, VecDeque<Bytes>> = HashMap::new();
        rows.into_iter().for_each(|(machine, body)| queues.entry(machine).or_default().push_back(body));
        let next = |(key, machine): &(Vec<KeyValue<'_>>, MachineId)| {
            queues.get_mut(machine)?.pop_front_if(|body| {
                (width..).zip(kinds).zip(key).all(|((column, &kind), own)| key_in(body, column, kind) == *own)
            })
        };
        let mut ordered: VecDeque<Bytes> = self.keys.iter().filter_map(next).collect();
        ordered.extend(queues.into_values().flatten());
        ordered
    }
}

impl Run<'_> {
    /// A step that is run on demand asks what has become of rows since.
    fn snapshot_for(&self, index: usize) -> StepSnapshot {
        if self.pipeline.order.contains(&index) { self.snapshot } else { StepSnapshot::Own }
    }

    /// The client's description, for a step whose rows are the client's.
    fn shown(&self, index: usize) -> Option<&Description> {
        let last = self.pipeline.steps.len() - 1;
        (index == last || self.pipeline.steps[last].stayed() == Some(index)).then_some(self.description)
    }
}

impl Executor {
    pub async fn steps(
        &mut self,
        job: &Job<'_>,
        prepared: &Prepared,
        pipeline: &Pipeline,
        columns: &[Vec<Column>],
        mut explaining: Option<&mut Explaining>,
    ) -> Result<Stream> {
        if pipeline.checks_privileges {
            self.check_privileges(job).await?;
        }
        let snapshot =
            if explaining.is_some() { StepSnapshot::Own } else { self.snapshot_for_steps(job, pipeline).await? };
        self.check_styles(columns, snapshot, job)?;
        let (description, budget, steps) = (&*prepared.description, Budget::new(&self.worker), pipeline.steps.len());
        let (rows, counts, candidates) = (vec![Vec::new(); steps], vec![0; steps], vec![0; steps]);
        let is_secured = vec![false; steps];
        let mut run =
            Run { job, pipeline, description, snapshot, budget, columns, rows, counts, candidates, is_secured };
        run.count_candidates(explaining.is_none())?;
        let mut result = None;
        for &index in &pipeline.order {
            if let Some(explaining) = &mut explaining {
                self.explain_step(&run, index, explaining).await?;
                if index + 1 == steps || !explaining.analyze {
                    continue;
                }
            }
            result = self.run_step(&mut run, index).await?;
        }
        if let StepSnapshot::Kept(machines) = snapshot {
            self.close_portals(machines, Own::KeepSnapshot.name());
        }
        Ok(result.unwrap_or_else(|| Stream::new(MachineSet::EMPTY, Vec::new(), &job.context.snapshot, run.budget)))
    }

    /// Gives the last step's rows, and keeps any other's.
    async fn run_step(&mut self, run: &mut Run<'_>, index: usize) -> Result<Option<Stream>> {
        let (step, is_last) = (&run.pipeline.steps[index], index + 1 == run.pipeline.steps.len());
        if let Some((chosen, limit)) = step.chosen.as_ref().and_then(|chosen| Some((chosen, chosen.limit.as_ref()?))) {
            run.rows[index] = self.lock_first_rows(run, index, (chosen, limit)).await?;
            return Ok(None);
        }
        // The rows that an earlier step has locked may still be prepared where this one is to lock their copies.
        if step.access == Access::MayWrite && !step.tables.reads && !step.tables.locks.is_empty() {
            self.txn.note_seen(true);
        }
        let keeps_order = matches!(step.sql, StepSql::Rows { .. })
            || step.probe.is_some() && step.routings.iter().any(|routing| routing.purpose == Purpose::Storing);
        if is_last && !keeps_order && step.key_update.is_none() && step.chosen.is_none() {
            let budget = std::mem::replace(&mut run.budget, Budget::new(&self.worker));
            let dispatch = self.dispatch(run, index).await?;
            return self.start_step(run, index, &dispatch, budget).await.map(Some);
        }
        if let Some(chosen) = &step.chosen {
            let mut rows = std::mem::take(&mut run.rows[chosen.step]);
            rows.retain(|own| !self.must_skip(run, index, own));
            run.rows[chosen.step] = rows;
            self.secure_chosen(run, chosen).await?;
        }
        let (mut stream, mut rows) = self.gather_step(run, index).await?;
        run.counts[index] = stream.tag.rows();
        if let Some(chosen) = &step.chosen {
            self.check_chosen(run, chosen, run.counts[index]).await?;
        }
        if let Some(stayed) = step.stayed() {
            rows.extend(std::mem::take(&mut run.rows[stayed]));
            run.counts[index] += run.counts[stayed];
        }
        if !is_last {
            run.rows[index] = rows.into();
            return step.skips.iter().try_for_each(|skips| self.check_copies(run, index, skips)).map(|()| None);
        }
        if step.key_update.is_some() {
            stream.tag = Tag::counted("UPDATE", run.counts[index]);
        }
        std::mem::swap(&mut stream.budget, &mut run.budget);
        stream.source = Source::Held(rows);
        Ok(Some(stream))
    }

    /// Runs a step to its end, and gives its rows, which count against the run's budget.
    pub async fn gather_step(&mut self, run: &mut Run<'_>, index: usize) -> Result<(Stream, VecDeque<Bytes>)> {
        let (step, budget) =
            (&run.pipeline.steps[index], std::mem::replace(&mut run.budget, Budget::new(&self.worker)));
        let dispatch = self.dispatch(run, index).await?;
        let mut stream = self.start_step(run, index, &dispatch, budget).await?;
        let rows = self.collect(&mut stream).await.map_err(|error| as_refusal(error, run.pipeline, step))?;
        self.close_stream(&stream);
        if let Some(KeyUpdate::Departures(table)) = &step.key_update {
            let note = format!("SELECT keyway.note_key_change({})", quote::literal(table));
            self.txn
                .conns(rows.iter().map(|(machine, _)| *machine).collect())
                .for_each(|(_, conn)| conn.precede(&note));
        }
        let width = run.shown(index).map_or(run.columns[index].len(), |shown| shown.column_types().count());
        let rows = dispatch.in_listed_order(rows, width, step.returned_key());
        std::mem::swap(&mut stream.budget, &mut run.budget);
        Ok((stream, rows))
    }

    async fn dispatch<'r>(&mut self, run: &'r Run<'_>, index: usize) -> Result<Dispatch<'r>> {
        let step = &run.pipeline.steps[index];
        let spare = match (run.snapshot_for(index), &step.place) {
            (StepSnapshot::Kept(machines), _) if step.tables.reads && !step.needs_latest() => machines.first(),
            (_, Place::Owners(_)) if self.txn.view == View::Shared => self.txn.machines().first(),
            (_, Place::Anywhere) => Some(self.join_any(run.job.context).await?),
            _ => None,
        };
        Dispatch::new(step, run, spare.unwrap_or(HOME))
    }

    async fn explain_step(&mut self, run: &Run<'_>, index: usize, explaining: &mut Explaining) -> Result<()> {
        let (job, dispatch) = (run.job, self.dispatch(run, index).await?);
        let (machines, rendered) = (dispatch.machines, dispatch.render_all(run, index, &explaining.prefix)?);
        self.enlist_many(machines, run.pipeline.steps[index].access, job).await?;
        for ((machine, conn), rendered) in self.txn.conns(machines).zip(&rendered) {
            let input = |step, rel| dispatch.input(machine, step, rel);
            rendered.send((machine, conn), &job.context.snapshot, job.call.arguments, input);
        }
        explaining.add(index, machines, self.replies(machines).await?, job.context);
        Ok(())
    }

    /// Some columns travel as text, which in some styles doesn't read back as the same value: a zone's
    /// abbreviation may be another zone's too, a day may be read as a month, and a float may be rounded.
    fn check_styles(&self, columns: &[Vec<Column>], snapshot: StepSnapshot, job: &Job<'_>) -> Result<()> {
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
        &mut self,
        run: &Run<'_>,
        index: usize,
        dispatch: &Dispatch<'_>,
        budget: Budget,
    ) -> Result<Stream> {
        let (job, step, shown, machines) = (run.job, &run.pipeline.steps[index], run.shown(index), dispatch.machines);
        let (is_write, formats, snapshot) =
            (step.access == Access::Writes, job.values.arguments.results(), &job.context.snapshot);
        let portal =
            if shown.is_some() && !is_write && step.chosen.is_none() { self.portal_for(job.call) } else { Vec::new() };
        let mut binary: Vec<bool> = match shown {
            Some(shown) => (0..shown.column_types().count()).map(|column| formats.is_binary(column)).collect(),
            None => run.columns[index].iter().map(Column::is_binary).collect(),
        };
        let width = binary.len();
        binary.extend(step.returned_key().iter().map(|_| true));
        let cursor = run.snapshot_for(index).serves(step, machines, job.context)?.then(|| {
            self.portals_opened += 1;
            format!("kw_cursor_{}", self.portals_opened)
        });
        let (rendered, bound) = (
            dispatch.render_all(run, index, "")?,
            Portal { name: &portal, binary: &binary, cursor: cursor.as_deref() },
        );
        let bind = |machine, conn: &mut Conn| {
            let input = |step, rel| dispatch.input(machine, step, rel);
            rendered[machines.rank(machine)].bind((machine, conn), snapshot, job.call.arguments, input, bound);
        };
        self.sequences.note_last_row(dispatch.last_row);
        let launch = Launch {
            access: step.access,
            tables: &step.tables,
            takes_snapshot: cursor.is_none() && step.chosen.is_none() && run.pipeline.order.contains(&index),
            is_last: shown.is_some(),
            ..Launch::whole(job, machines, &portal, &bind)
        };
        let key_check = self.launch(job, &launch).await.map_err(|error| as_refusal(error, run.pipeline, step))?;

        let mut stream = Stream::new(machines, portal, snapshot, budget);
        (stream.step, stream.is_last, stream.is_write) = (index, shown.is_some(), is_write);
        (stream.cursor, stream.key_check) = (cursor, key_check);
        if let Some(shown) = shown {
            stream.shown = (binary.len() > width || width == 0).then_some(width);
            stream.translated = oids::Columns::of(shown.column_types(), formats, snapshot);
        }
        Ok(stream)
    }

    async fn check_privileges(&mut self, job: &Job<'_>) -> Result<()> {
        let machine = if job.route.needs_home {
            self.join_one(HOME, job.context).await?
        } else {
            self.join_any(job.context).await?
        };
        self.check_privileges_on(machine, job.call, job.values.types, job.context).await
    }

    /// EXPLAIN checks a statement's privileges without running it.
    pub async fn check_privileges_on(
        &mut self,
        machine: MachineId,
        call: Call<'_>,
        types: &[u32],
        context: &Context,
    ) -> Result<()> {
        let statement = Statement::unnamed([b"EXPLAIN ", &call.statement.sql[..]].concat().into(), types.into());
        let arguments = call.arguments.cloned().unwrap_or_default().with_results(false);
        let call =
            Call { statement: &statement, arguments: Some(&arguments), describe: None, fetch: Fetch::All, last: false };
        self.send_as_written(call, machine, b"", Fetch::All, context)?;
        self.replies(MachineSet::only(machine)).await.map(drop)
    }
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
