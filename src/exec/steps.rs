//! Runs a pipeline: each step's rows are gathered for the later ones, and the last one's are the client's.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;

use super::budget::Budget;
use super::explain::Explaining;
use super::prepare::Prepared;
use super::render::{self, Column, Finish, Rendered};
use super::statement::{Call, Description, Fetch, Job};
use super::stream::{Source, Stream};
use super::{Executor, oids};
use crate::activity::Strategy;
use crate::error::{Error, Result, code, field};
use crate::placement::schema::Holds;
use crate::placement::{HOME, KeyKind, KeyValue, MachineId, MachineSet, Scheme, ShardMap};
use crate::plan::{Access, InsertRow, KeyUpdate, Pipeline, Place, Purpose, RowKey, Step, StepSql};
use crate::sql::constant::Values;
use crate::sql::quote;
use crate::sql::tree::RelId;
use crate::wire::response::Tag;
use crate::wire::{oid, row};

/// The constraint that a machine names when it rejects a row which it doesn't own.
const PLACEMENT_GUARD: &str = "keyway_shard_guard";

/// What the steps so far have given.
struct Gathered<'a> {
    columns: &'a [Vec<Column>],
    rows: Vec<Vec<Bytes>>,
}

/// A step made ready for its machines.
struct Dispatch<'a> {
    step: usize,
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
pub(super) fn candidates(step: &Step, values: &Values<'_>, map: &ShardMap) -> MachineSet {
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
    fn new(index: usize, step: &'a Step, gathered: &'a Gathered<'_>, job: &Job<'a>) -> Result<Self> {
        let snapshot = &job.context.snapshot;
        let mut dispatch = Self {
            step: index,
            machines: candidates(step, &job.values, &snapshot.map),
            inputs: HashMap::new(),
            routed: HashMap::new(),
            keys: Vec::new(),
            last_row: None,
        };
        if let StepSql::Rows { rows, scheme, computed_by, .. } = &step.sql {
            let computed = computed_by.iter().map(|step| step.map_or(&[][..], |step| &gathered.rows[step]));
            dispatch.keys = row_keys(rows, scheme, &job.values, computed.collect())
                .map(|key| (key.clone(), owner(key, scheme, &snapshot.map)))
                .collect();
            dispatch.machines = dispatch.keys.iter().map(|(_, machine)| *machine).collect();
            dispatch.last_row = dispatch.keys.last().map(|(_, machine)| *machine);
        }
        let mut shares = Vec::new();
        for routing in &step.routings {
            let (columns, scheme) =
                (routing.columns.iter().map(|&at| &gathered.columns[routing.step][at]), &*routing.scheme);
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
                let rows = &gathered.rows[routing.step];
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
        dispatch.machines =
            if matches!(step.place, Place::Owners(_)) { dispatch.machines.or_home() } else { dispatch.machines };
        for (routing, owners) in &shares {
            for machine in dispatch.machines.iter() {
                let own = gathered.rows[routing.step].iter().zip(owners).filter(|(_, owner)| **owner == machine);
                dispatch.routed.insert(
                    (routing.rel, machine),
                    render::arrays(&gathered.columns[routing.step], own.map(|(body, _)| body)),
                );
            }
        }
        for (input, _) in step.inputs().filter(|(_, rel)| shares.iter().all(|(routing, _)| Some(routing.rel) != *rel)) {
            dispatch
                .inputs
                .entry(input)
                .or_insert_with(|| render::arrays(&gathered.columns[input], gathered.rows[input].iter()));
        }
        Ok(dispatch)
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

impl Executor {
    pub(super) async fn steps(
        &mut self,
        job: &Job<'_>,
        prepared: &Prepared,
        pipeline: &Pipeline,
        columns: &[Vec<Column>],
        mut explaining: Option<&mut Explaining>,
    ) -> Result<Stream> {
        self.runs_as(if pipeline.is_split_insert() { Strategy::Merge } else { Strategy::Finish });
        self.check_styles(columns, job)?;
        if pipeline.checks_privileges {
            self.check_privileges(job).await?;
        }
        let mut gathered = Gathered { columns, rows: vec![Vec::new(); pipeline.steps.len()] };
        let mut budget = Budget::new(&self.worker);
        let (mut counts, last) = (vec![0; pipeline.steps.len()], pipeline.steps.len() - 1);
        for &index in &pipeline.order {
            let step = &pipeline.steps[index];
            let mut dispatch = Dispatch::new(index, step, &gathered, job)?;
            if dispatch.machines.is_empty() {
                dispatch.machines = MachineSet::only(self.join_any(job.context).await?);
            }
            self.enlist_many(dispatch.machines, step.access, job).await?;
            self.sequences.note_last_row(dispatch.last_row);
            if let Some(explaining) = &mut explaining {
                let finish = Finish { portal: b"", binary: &[], execute: true };
                self.send_step(step, &dispatch, &gathered, job, &explaining.prefix, finish)?;
                explaining.add(index, dispatch.machines, self.replies(dispatch.machines).await?, job.context);
                if index == last || !explaining.analyze {
                    continue;
                }
            }
            let for_client = index == last || pipeline.steps[last].stayed() == Some(index);
            let shown = for_client.then_some(&*prepared.description);
            let mut stream = self.start_step(step, &dispatch, &gathered, shown, job, budget)?;
            if index == last && dispatch.keys.is_empty() && step.key_update.is_none() {
                self.complete_write(&mut stream, job.call.fetch).await?;
                return Ok(stream);
            }
            let rows = self.collect(&mut stream).await.map_err(|error| as_refusal(error, pipeline, step))?;
            let width = shown.map_or(columns[index].len(), |shown| shown.column_types().count());
            let mut rows = dispatch.in_listed_order(rows, width, step.returned_key());
            counts[index] = stream.tag.rows();
            if let Some(stayed) = step.stayed() {
                rows.extend(std::mem::take(&mut gathered.rows[stayed]));
                counts[index] += counts[stayed];
            }
            if index == last {
                if step.key_update.is_some() {
                    stream.tag = Tag::counted("UPDATE", counts[index]);
                }
                stream.source = Source::Held(rows);
                return Ok(stream);
            }
            (gathered.rows[index], budget) = (rows.into(), stream.budget);
        }
        Ok(Stream::new(MachineSet::EMPTY, Vec::new(), &job.context.snapshot, budget))
    }

    /// Some columns travel as text, which in some styles doesn't read back as the same value: a zone's
    /// abbreviation may be another zone's too, a day may be read as a month, and a float may be rounded.
    fn check_styles(&self, columns: &[Vec<Column>], job: &Job<'_>) -> Result<()> {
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

    /// `shown` is the client's description, for a step whose rows are the client's.
    fn start_step(
        &mut self,
        step: &Step,
        dispatch: &Dispatch<'_>,
        gathered: &Gathered<'_>,
        shown: Option<&Description>,
        job: &Job<'_>,
        budget: Budget,
    ) -> Result<Stream> {
        let (is_write, formats, snapshot) =
            (step.access == Access::Writes, job.values.arguments.results(), &job.context.snapshot);
        let portal = if shown.is_some() && !is_write { self.portal_for(job.call) } else { Vec::new() };
        let mut binary: Vec<bool> = match shown {
            Some(shown) => (0..shown.column_types().count()).map(|column| formats.is_binary(column)).collect(),
            None => gathered.columns[dispatch.step].iter().map(Column::is_binary).collect(),
        };
        let width = binary.len();
        binary.extend(step.returned_key().iter().map(|_| true));
        self.send_step(
            step,
            dispatch,
            gathered,
            job,
            "",
            Finish { portal: &portal, binary: &binary, execute: portal.is_empty() },
        )?;

        let mut stream = Stream::new(dispatch.machines, portal, snapshot, budget);
        (stream.step, stream.is_last, stream.is_write) = (dispatch.step, shown.is_some(), is_write);
        if let Some(shown) = shown {
            stream.shown = (binary.len() > width || width == 0).then_some(width);
            stream.translated = oids::Columns::of(shown.column_types(), formats, snapshot);
        }
        Ok(stream)
    }

    fn send_step(
        &mut self,
        step: &Step,
        dispatch: &Dispatch<'_>,
        gathered: &Gathered<'_>,
        job: &Job<'_>,
        prefix: &str,
        finish: Finish<'_>,
    ) -> Result<()> {
        for machine in dispatch.machines.iter() {
            let mut rendered = Rendered::new(prefix, job.values.types, gathered.columns);
            dispatch.render(step, machine, &mut rendered)?;
            let input = |step, rel| {
                dispatch.routed.get(&(rel, machine)).or_else(|| dispatch.inputs.get(&step)).map(Vec::as_slice)
            };
            rendered.send((machine, self.txn.conn(machine)?), &job.context.snapshot, job.call.arguments, input, finish);
        }
        Ok(())
    }

    /// EXPLAIN checks a statement's privileges without running it.
    async fn check_privileges(&mut self, job: &Job<'_>) -> Result<()> {
        let machine = if job.route.needs_home {
            self.join_one(HOME, job.context).await?
        } else {
            self.join_any(job.context).await?
        };
        let sql = [b"EXPLAIN ", &job.call.statement.sql[..]].concat();
        let statement = super::Statement::unnamed(sql.into(), job.values.types.into());
        let arguments = job.values.arguments.with_results(false);
        let call =
            Call { statement: &statement, arguments: Some(&arguments), describe: None, fetch: Fetch::All, last: false };
        self.send_as_written(call, machine, b"", Fetch::All, job.context)?;
        self.replies(MachineSet::only(machine)).await.map(drop)
    }
}

/// Some errors come from how the statement was cut into steps, and are no fault of its own.
fn as_refusal(error: Error, pipeline: &Pipeline, step: &Step) -> Error {
    if let Some(KeyUpdate::InPlace(why)) = step.key_update
        && error.get(field::CONSTRAINT) == Some(PLACEMENT_GUARD)
    {
        return Error::refusal(
            format!("a row can't move to another machine, because {why}"),
            "Insert a row with the new key and delete the old one.",
        );
    }
    if !pipeline.checks_privileges || error.code() != code::NO_PRIVILEGE {
        return error;
    }
    Error::refusal(
        format!("across machines this statement needs more privileges: {}", error.message()),
        "Grant them, or restrict the statement to one key.",
    )
}
