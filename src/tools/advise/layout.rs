//! The sample's rows on the machines, under one candidate.

use std::collections::HashMap;
use std::ops::Range;

use super::source::{Sample, SourceTable};
use crate::error::Result;
use crate::placement::{Key, KeyKind, MachineId, MachineSet, ShardMap};

/// For each machine, the chance that a statement goes to it.
pub type Reach = Vec<f64>;

pub struct Layout {
    /// The rows that have a key, in its order.
    pub rows: Vec<Row>,
    pub machines: usize,
    /// Set for a hash of one column, whose values can be placed without having been sampled.
    hashed: Option<(KeyKind, ShardMap)>,
    /// The machines of each sampled value of the first column.
    by_first: HashMap<String, MachineSet>,
}

pub struct Row {
    /// Its place in the sample.
    pub place: usize,
    /// Each column's rank.
    pub key: Vec<u32>,
    pub machine: MachineId,
}

fn owner(kind: KeyKind, text: &str, map: &ShardMap) -> MachineId {
    let key = kind.read_text(text.as_bytes()).known().unwrap_or(Key::Text(text.as_bytes().into()));
    map.owner(key.shard())
}

impl Layout {
    /// Ranges are cut so that they hold equal numbers of rows, as far as whole keys allow.
    pub fn new(
        table: &SourceTable,
        sample: &Sample,
        columns: &[usize],
        by_range: bool,
        machines: usize,
    ) -> Result<Self> {
        let values: Vec<_> = columns.iter().map(|column| &sample.columns[column]).collect();
        let keyed = (0..sample.rows).filter_map(|place| {
            Some(Row { place, key: values.iter().map(|own| own.ranks[place]).collect::<Option<_>>()?, machine: 0 })
        });
        let mut rows: Vec<Row> = keyed.collect();
        rows.sort_by(|a, b| a.key.cmp(&b.key));
        let kind = table.columns[columns[0]].kind.filter(|_| columns.len() == 1).unwrap_or(KeyKind::Text);
        let (map, all, mut before) = (ShardMap::even(machines)?, rows.len(), 0);
        let mut by_first: HashMap<String, MachineSet> = HashMap::new();
        for same in rows.chunk_by_mut(|a, b| a.key == b.key) {
            let parts: Vec<&str> =
                values.iter().zip(&same[0].key).map(|(own, &rank)| own.sorted[rank as usize].as_str()).collect();
            let machine = if by_range {
                (before + same.len() / 2) * machines / all
            } else {
                owner(kind, &parts.join("\0"), &map)
            };
            same.iter_mut().for_each(|row| row.machine = machine);
            let holders = by_first.entry(parts[0].to_owned()).or_default();
            *holders = holders.union(MachineSet::only(machine));
            before += same.len();
        }
        Ok(Self { rows, machines, hashed: (!by_range && columns.len() == 1).then_some((kind, map)), by_first })
    }

    /// Each machine's part of the chosen rows.
    pub fn shares(&self, is_chosen: impl Fn(&Row) -> bool) -> Vec<f64> {
        let mut counts = vec![0.0; self.machines];
        self.rows.iter().filter(|row| is_chosen(row)).for_each(|row| counts[row.machine] += 1.0);
        let all = counts.iter().sum::<f64>().max(1.0);
        counts.into_iter().map(|count| count / all).collect()
    }

    /// For a statement that gives the first columns of a row's key, where each row is as likely as any other.
    pub fn reach_of_prefix(&self, columns: usize) -> Reach {
        let mut reach = vec![0.0; self.machines];
        for same in self.rows.chunk_by(|a, b| a.key[..columns] == b.key[..columns]) {
            let machines: MachineSet = same.iter().map(|row| row.machine).collect();
            machines.iter().for_each(|machine| reach[machine] += same.len() as f64 / self.rows.len() as f64);
        }
        reach
    }

    fn reach_of(&self, machines: MachineSet) -> Reach {
        (0..self.machines).map(|machine| f64::from(machines.contains(machine))).collect()
    }

    pub fn reach_of_value(&self, first: &str) -> Option<Reach> {
        let machines = match &self.hashed {
            Some((kind, map)) => MachineSet::only(owner(*kind, first, map)),
            None => *self.by_first.get(first)?,
        };
        Some(self.reach_of(machines))
    }

    pub fn reach_of_ranks(&self, first: Range<u32>) -> Reach {
        self.reach_of(self.rows.iter().filter(|row| first.contains(&row.key[0])).map(|row| row.machine).collect())
    }

    /// The first key of each machine's range but the first's, as `keyway.range_table` takes them.
    pub fn starts(&self, sample: &Sample, columns: &[usize]) -> Vec<String> {
        let written = |rows: &[Row]| {
            let parts =
                columns.iter().zip(&rows[0].key).map(|(column, &rank)| &sample.columns[column].sorted[rank as usize]);
            let quoted = |part: &String| format!("\"{}\"", part.replace('\\', "\\\\").replace('"', "\\\""));
            match columns.len() {
                1 => parts.cloned().collect(),
                _ => format!("{{{}}}", parts.map(quoted).collect::<Vec<_>>().join(",")),
            }
        };
        self.rows.chunk_by(|a, b| a.machine == b.machine).skip(1).map(written).collect()
    }

    /// How many rows each key has.
    pub fn key_sizes(&self) -> impl Iterator<Item = (&Row, usize)> {
        self.rows.chunk_by(|a, b| a.key == b.key).map(|same| (&same[0], same.len()))
    }
}
