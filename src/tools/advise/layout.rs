//! The sample's rows on the machines, under one candidate.

use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;

use super::candidate::Candidate;
use super::demand::{Stretch, Wanted};
use super::source::{Sample, SourceTable, Values};
use crate::error::Result;
use crate::placement::{Key, KeyKind, MachineId, MachineSet, ShardMap};

/// This part of the rows counts as recent.
pub const RECENT: f64 = 0.05;

/// For each machine, the chance that a statement goes to it.
pub type Reach = Vec<f64>;

pub struct Layout<'a> {
    /// The key's columns, as positions in the table and as they were sampled.
    pub columns: Vec<usize>,
    values: Vec<&'a Values>,
    by_range: bool,
    /// The rows that have a key, in its order.
    pub rows: Vec<Row>,
    machines: usize,
    /// Set for a hash of one column, whose values can be placed without having been sampled.
    hashed: Option<(KeyKind, ShardMap)>,
    /// The machines of each sampled value of the first column.
    by_first: HashMap<&'a str, MachineSet>,
    /// By how many of the key's columns a statement gives.
    prefixes: Vec<Reach>,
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

/// The value of each column of a row's key.
fn parts<'a>(values: &[&'a Values], row: &Row) -> Vec<&'a str> {
    values.iter().zip(&row.key).map(|(own, &rank)| own.sorted[rank as usize].as_str()).collect()
}

/// For a statement that gives the first columns of a row's key, where each row is as likely as any other.
fn reach_of_prefix(rows: &[Row], columns: usize, machines: usize) -> Reach {
    let mut reach = vec![0.0; machines];
    for same in rows.chunk_by(|a, b| a.key[..columns] == b.key[..columns]) {
        let machines: MachineSet = same.iter().map(|row| row.machine).collect();
        machines.iter().for_each(|machine| reach[machine] += same.len() as f64 / rows.len() as f64);
    }
    reach
}

impl<'a> Layout<'a> {
    /// Ranges are cut so that they hold equal numbers of rows, as far as whole keys allow.
    pub fn new(table: &SourceTable, sample: &'a Sample, candidate: &Candidate, machines: usize) -> Result<Self> {
        let (columns, by_range) = (candidate.positions(table)?, candidate.by_range);
        let values: Vec<_> = columns.iter().map(|column| &sample.columns[column]).collect();
        let keyed = (0..sample.rows).filter_map(|place| {
            Some(Row { place, key: values.iter().map(|own| own.ranks[place]).collect::<Option<_>>()?, machine: 0 })
        });
        let mut rows: Vec<Row> = keyed.sorted_by(|a, b| a.key.cmp(&b.key)).collect();
        let kind = table.columns[columns[0]].kind.filter(|_| columns.len() == 1).unwrap_or(KeyKind::Text);
        let (map, all, mut before) = (ShardMap::even(machines)?, rows.len(), 0);
        let mut by_first: HashMap<&str, MachineSet> = HashMap::new();
        for same in rows.chunk_by_mut(|a, b| a.key == b.key) {
            let parts = parts(&values, &same[0]);
            let machine = if by_range {
                (before + same.len() / 2) * machines / all
            } else {
                owner(kind, &parts.join("\0"), &map)
            };
            same.iter_mut().for_each(|row| row.machine = machine);
            let holders = by_first.entry(parts[0]).or_default();
            *holders = holders.union(MachineSet::only(machine));
            before += same.len();
        }
        let hashed = (!by_range && columns.len() == 1).then_some((kind, map));
        let prefixes = (0..=columns.len()).map(|length| reach_of_prefix(&rows, length, machines)).collect();
        Ok(Self { columns, values, by_range, rows, machines, hashed, by_first, prefixes })
    }

    /// Each machine's part of the chosen rows.
    pub fn shares(&self, is_chosen: impl Fn(&Row) -> bool) -> Vec<f64> {
        let mut counts = vec![0.0; self.machines];
        self.rows.iter().filter(|row| is_chosen(row)).for_each(|row| counts[row.machine] += 1.0);
        let all = counts.iter().sum::<f64>().max(1.0);
        counts.into_iter().map(|count| count / all).collect()
    }

    /// `wanted` is by column. A key that isn't known is that of any row, or for an INSERT that of a new one.
    pub fn reach(&self, wanted: &[&Wanted], stretch: Option<&Stretch>, new_rows: Option<&Reach>) -> Reach {
        let given: Vec<&Vec<Option<String>>> = wanted.iter().map_while(|keys| keys.as_ref()).collect();
        let last_rank = self.rows.get(((1.0 - RECENT) * self.rows.len() as f64) as usize).map_or(0, |row| row.key[0]);
        match (given.len(), stretch.filter(|_| self.by_range), new_rows) {
            (0, Some(Stretch::Ranks(ranks)), _) => return self.reach_of_ranks(ranks.clone()),
            (0, Some(Stretch::Latest), _) => return self.reach_of_ranks(last_rank..u32::MAX),
            // The proxy works out a key that is left to its default or given as an expression.
            (length, _, Some(new_rows)) if length < wanted.len() => return new_rows.clone(),
            (length, ..) if length == 0 || (length < wanted.len() && !self.by_range) => {
                return vec![1.0; self.machines];
            }
            _ => {}
        }
        let any = new_rows.unwrap_or(&self.prefixes[given.len()]);
        let mut missed = vec![1.0; self.machines];
        let repeats: usize = given[1..].iter().map(|keys| keys.len()).product();
        for first in given[0] {
            let known = first.as_deref().filter(|_| given.len() == 1).and_then(|value| self.reach_of_value(value));
            for (missed, chance) in missed.iter_mut().zip(known.as_ref().unwrap_or(any)) {
                *missed *= (1.0 - chance).max(0.0).powf(repeats as f64);
            }
        }
        missed.into_iter().map(|missed| 1.0 - missed).collect()
    }

    fn reach_of(&self, machines: MachineSet) -> Reach {
        (0..self.machines).map(|machine| f64::from(machines.contains(machine))).collect()
    }

    fn reach_of_value(&self, first: &str) -> Option<Reach> {
        let machines = match &self.hashed {
            Some((kind, map)) => MachineSet::only(owner(*kind, first, map)),
            None => *self.by_first.get(first)?,
        };
        Some(self.reach_of(machines))
    }

    fn reach_of_ranks(&self, first: Range<u32>) -> Reach {
        self.reach_of(self.rows.iter().filter(|row| first.contains(&row.key[0])).map(|row| row.machine).collect())
    }

    /// The first key of each machine's range but the first's, as `keyway.range_table` takes them.
    pub fn starts(&self) -> Vec<String> {
        let quoted = |part: &&str| format!("\"{}\"", part.replace('\\', "\\\\").replace('"', "\\\""));
        let written = |rows: &[Row]| match &parts(&self.values, &rows[0])[..] {
            [only] => (*only).to_owned(),
            several => format!("{{{}}}", several.iter().map(quoted).join(",")),
        };
        self.rows.chunk_by(|a, b| a.machine == b.machine).skip(1).map(written).collect()
    }

    /// The rows of each key.
    pub fn keys(&self) -> impl Iterator<Item = &[Row]> {
        self.rows.chunk_by(|a, b| a.key == b.key)
    }

    pub fn key_text(&self, row: &Row) -> String {
        parts(&self.values, row).join(", ")
    }
}
