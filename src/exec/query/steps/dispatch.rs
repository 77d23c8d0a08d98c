//! Which machines a step runs on, and what each is sent.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use itertools::Itertools;

use super::Progress;
use crate::error::{Error, Result};
use crate::exec::query::render::{Inputs, Rendered, arrays};
use crate::placement::{KeyKind, KeyValue, MachineId, MachineSet};
use crate::plan::{Column, Purpose, Step, StepSql, key_in, machines_of_step, owner_of, row_keys};
use crate::sql::quote;

/// A step made ready for its machines.
pub struct Dispatch<'a> {
    pub machines: MachineSet,
    inputs: Inputs,
    /// For an INSERT, each row's machine.
    owners: Vec<MachineId>,
    /// Each row's key, if that is computed or returned.
    keys: Vec<Vec<KeyValue<'a>>>,
    pub last_row: Option<MachineId>,
}

impl<'a> Dispatch<'a> {
    /// A step that no machine has rows for runs on `spare`.
    pub fn new(step: &'a Step, progress: &'a Progress<'_>, spare: MachineId) -> Result<Self> {
        let (job, snapshot) = (progress.job, &progress.job.context.snapshot);
        let machines = machines_of_step(step, &job.values, &snapshot.map);
        let mut dispatch =
            Self { machines, inputs: Inputs::default(), owners: Vec::new(), keys: Vec::new(), last_row: None };
        if let StepSql::Rows { rows, scheme, computed_by, returns_key, .. } = &step.sql {
            let needs_keys = *returns_key || computed_by.iter().any(Option::is_some);
            let computed = computed_by.iter().map(|step| step.map_or(&[][..], |step| &progress.rows[step]));
            dispatch.owners = row_keys(rows, scheme, &job.values, computed.collect())
                .inspect(|key| dispatch.keys.extend(needs_keys.then(|| key.clone())))
                .map(|key| owner_of(key, scheme, &snapshot.map))
                .collect();
            dispatch.machines = dispatch.owners.iter().copied().collect();
            dispatch.last_row = dispatch.owners.last().copied();
        }
        let mut shares = Vec::new();
        for routing in &step.routings {
            let (columns, scheme) =
                (routing.columns.iter().map(|&at| &progress.columns[routing.step][at]), &*routing.scheme);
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
                let rows = &progress.rows[routing.step];
                let key = |body: &'a Bytes| {
                    routing.columns.iter().zip(&scheme.kinds).map(|(&at, &kind)| key_in(body, at, kind))
                };
                let owners: Vec<MachineId> =
                    rows.iter().map(|body| owner_of(key(body), scheme, &snapshot.map)).collect();
                if routing.prunes {
                    dispatch.machines = dispatch.machines.intersection(owners.iter().copied().collect());
                }
                if routing.purpose == Purpose::Storing {
                    dispatch.last_row = owners.last().copied();
                }
                if routing.purpose == Purpose::Storing && step.probe.is_some() {
                    dispatch.owners.clone_from(&owners);
                }
                shares.push((routing, owners));
            }
        }
        dispatch.machines = dispatch.machines.or(spare);
        let Inputs { whole, routed } = &mut dispatch.inputs;
        for (routing, owners) in &shares {
            let (columns, rows) = (&progress.columns[routing.step], &progress.rows[routing.step]);
            for machine in dispatch.machines.iter() {
                let own = rows.iter().zip(owners).filter(|(_, owner)| **owner == machine);
                routed.insert((routing.rel, machine), arrays(columns, own.map(|(body, _)| body)));
            }
        }
        for (input, _) in step.inputs().filter(|(_, rel)| shares.iter().all(|(routing, _)| Some(routing.rel) != *rel)) {
            whole.entry(input).or_insert_with(|| arrays(&progress.columns[input], progress.rows[input].iter()));
        }
        Ok(dispatch)
    }

    /// Each machine's SQL for the step.
    pub fn render_all<'r>(&'r self, progress: &Progress<'r>, index: usize, prefix: &str) -> Result<Vec<Rendered<'r>>> {
        let render = |machine| {
            let mut rendered = Rendered::new(prefix, progress.job, progress.columns);
            (rendered.candidates, rendered.inputs) = (progress.candidates[index], Some(&self.inputs));
            (rendered.piece, rendered.column_types) = (progress.piece, Some(&progress.prepared.column_types));
            self.render(&progress.pipeline.steps[index], machine, &mut rendered).map(|()| rendered)
        };
        self.machines.iter().map(render).collect()
    }

    fn render(&self, step: &Step, machine: MachineId, rendered: &mut Rendered<'_>) -> Result<()> {
        let (head, rows, tail, kinds) = match &step.sql {
            StepSql::Whole(sql) => return rendered.add(sql),
            StepSql::Rows { head, rows, tail, scheme, .. } => (head, rows, tail, &scheme.kinds),
        };
        rendered.add(head)?;
        let own_rows = self.owners.iter().positions(|&owner| owner == machine);
        for (index, row) in own_rows.enumerate() {
            rendered.sql.push_str(if index == 0 { "" } else { ", " });
            for (sql, part) in rows.pieces(row).iter() {
                rendered.add(sql)?;
                match part.map(|part| (&self.keys[row][part], kinds[part])) {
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
    pub fn in_listed_order(&self, rows: Vec<(MachineId, Bytes)>, width: usize, kinds: &[KeyKind]) -> VecDeque<Bytes> {
        if self.owners.is_empty() {
            return rows.into_iter().map(|(_, body)| body).collect();
        }
        let mut queues: HashMap<MachineId, VecDeque<Bytes>> = HashMap::new();
        rows.into_iter().for_each(|(machine, body)| queues.entry(machine).or_default().push_back(body));
        let next = |(row, machine): (usize, &MachineId)| {
            let key = self.keys.get(row).into_iter().flatten();
            queues.get_mut(machine)?.pop_front_if(|body| {
                (width..).zip(kinds).zip(key).all(|((column, &kind), own)| key_in(body, column, kind) == *own)
            })
        };
        let mut ordered: VecDeque<Bytes> = self.owners.iter().enumerate().filter_map(next).collect();
        ordered.extend(queues.into_values().flatten());
        ordered
    }
}
