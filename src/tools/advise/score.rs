//! How well a candidate spreads the rows and the workload.

use std::collections::HashMap;

use serde::Serialize;

use super::Candidate;
use super::demand::{Stretch, Use, Wanted};
use super::design::{Design, Role};
use super::layout::{Layout, Reach};
use super::source::{Database, Sample};
use crate::config::HOME;
use crate::error::Result;
use crate::placement::SHARDS;

/// This part of the rows counts as recent.
const RECENT: f64 = 0.05;
/// With fewer keys than this for each machine, they can't be dealt out evenly.
const FEW_KEYS: f64 = 100.0;
/// Past this size a reference table is worth a warning.
const LARGE_COPY: i64 = 1 << 30;

pub struct Study<'a> {
    pub database: &'a Database,
    pub focus: usize,
    pub uses: &'a [Use],
    pub spans: HashMap<(usize, usize), Stretch>,
    pub sample: Sample,
    pub time_column: Option<usize>,
    pub machines: usize,
}

#[derive(Serialize)]
pub struct Score {
    pub name: String,
    /// Whether Keyway can shard this way.
    pub available: bool,
    pub distinct_values: u64,
    /// The logical shards that those can fill.
    pub shards: u64,
    pub rows_without_key: u64,
    /// The busiest machine against the mean.
    pub row_skew: f64,
    pub request_skew: f64,
    /// The busiest machine's part of the recent rows.
    pub recent_share: Option<f64>,
    /// The mean over the workload, and then each statement's.
    pub machines_per_query: f64,
    pub machines_by_statement: Vec<f64>,
    pub warnings: Vec<Warning>,
    pub rules: Vec<String>,
    pub refused_constraints: Vec<String>,
}

#[derive(Serialize)]
pub struct Warning {
    pub kind: &'static str,
    pub message: String,
}

fn greatest(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

fn skew(values: &[f64]) -> f64 {
    greatest(values) * values.len() as f64 / values.iter().sum::<f64>().max(f64::MIN_POSITIVE)
}

fn percent(share: f64) -> String {
    format!("{:.0}%", (100.0 * share).max(1.0))
}

impl Score {
    /// The work on the busiest machine for each query, against an ideal key's.
    pub fn cost(&self) -> f64 {
        self.machines_per_query * self.request_skew.max(self.row_skew)
    }
}

impl Study<'_> {
    pub fn score(&self, candidate: &Candidate) -> Result<Score> {
        let (table, sample) = (&self.database.tables[self.focus], &self.sample);
        let columns = candidate.positions(table)?;
        let layout = Layout::new(table, sample, &columns, candidate.by_range, self.machines)?;
        let designs: Vec<Design<'_>> =
            columns.iter().map(|&key| Design::new(self.database, self.focus, key, columns.len() == 1)).collect();
        let schemas = designs.iter().map(Design::schema).collect::<Result<Vec<_>>>()?;
        let recent = self.recent_shares(&layout);
        let prefixes: Vec<Reach> = (0..=columns.len()).map(|length| layout.reach_of_prefix(length)).collect();

        let (mut requests, mut by_statement, mut refusals) = (vec![0.0; self.machines], Vec::new(), Vec::new());
        for (place, own) in self.uses.iter().enumerate() {
            let mut reach = vec![0.0; self.machines];
            match schemas.iter().map(|schema| own.plan(schema, self.database)).collect::<Result<Vec<_>>>() {
                Ok(plans) => {
                    let (route, examples) = &plans[0];
                    for example in 0..examples.len() {
                        let wanted: Vec<&Wanted> = plans.iter().map(|(_, examples)| &examples[example]).collect();
                        let stretch = self.spans.get(&(place, columns[0])).filter(|_| candidate.by_range);
                        let new_rows = recent.as_ref().filter(|_| own.inserts);
                        let mut one = self.reach(&layout, &prefixes, &wanted, candidate.by_range, stretch, new_rows);
                        one[HOME] = if route.needs_home { 1.0 } else { one[HOME] };
                        // Every machine has a copy, so a write goes to all and a read to any.
                        if route.ships || greatest(&one) == 0.0 {
                            one.fill(if route.ships { 1.0 } else { 1.0 / self.machines as f64 });
                        }
                        reach.iter_mut().zip(one).for_each(|(sum, one)| *sum += one / examples.len() as f64);
                    }
                }
                Err(refusal) => {
                    reach.fill(1.0);
                    refusals.push((own, refusal));
                }
            }
            requests.iter_mut().zip(&reach).for_each(|(sum, chance)| *sum += own.share * chance);
            by_statement.push(reach.iter().sum::<f64>());
        }

        let scale = sample.table_rows / sample.rows as f64;
        let distinct = estimate_distinct(&layout, scale);
        let available = columns.iter().all(|&column| table.columns[column].kind.is_some());
        let starts = candidate.by_range.then(|| layout.starts(sample, &columns));
        let later: Vec<String> = columns[1..].iter().map(|&column| table.columns[column].written.clone()).collect();
        let mut score = Score {
            name: candidate.to_string(),
            available,
            distinct_values: distinct as u64,
            shards: (distinct as u64).min(SHARDS as u64),
            rows_without_key: ((sample.rows - layout.rows.len()) as f64 * scale).round() as u64,
            row_skew: skew(&layout.shares(|_| true)),
            request_skew: skew(&requests),
            recent_share: recent.as_deref().map(greatest),
            machines_per_query: requests.iter().sum(),
            machines_by_statement: by_statement,
            warnings: Vec::new(),
            rules: if available { designs[0].rules(&later, starts.as_deref()) } else { Vec::new() },
            refused_constraints: designs.iter().filter(|_| available).flat_map(Design::refused).collect(),
        };
        score.warnings = self.warnings(&score, &layout, &columns, &designs[0]);
        score.warnings.extend(refusals.into_iter().take(3).map(|(own, refusal)| Warning {
            kind: "refused_statement",
            message: format!("Keyway would refuse {}: {}.", own.text, refusal.message()),
        }));
        Ok(score)
    }

    /// `wanted` is by column. A key that isn't known is that of any row, or for an INSERT that of a new one.
    fn reach(
        &self,
        layout: &Layout,
        prefixes: &[Reach],
        wanted: &[&Wanted],
        by_range: bool,
        stretch: Option<&Stretch>,
        new_rows: Option<&Reach>,
    ) -> Reach {
        let given: Vec<&Vec<Option<String>>> = wanted.iter().map_while(|keys| keys.as_ref()).collect();
        let last_rank =
            layout.rows.get(((1.0 - RECENT) * layout.rows.len() as f64) as usize).map_or(0, |row| row.key[0]);
        match (given.len(), stretch, new_rows) {
            (0, Some(Stretch::Ranks(ranks)), _) => return layout.reach_of_ranks(ranks.clone()),
            (0, Some(Stretch::Latest), _) => return layout.reach_of_ranks(last_rank..u32::MAX),
            // The proxy works out a key that is left to its default or given as an expression.
            (length, _, Some(new_rows)) if length < wanted.len() => return new_rows.clone(),
            (length, ..) if length == 0 || (length < wanted.len() && !by_range) => return vec![1.0; self.machines],
            _ => {}
        }
        let any = new_rows.unwrap_or(&prefixes[given.len()]);
        let mut missed = vec![1.0; self.machines];
        let repeats: usize = given[1..].iter().map(|keys| keys.len()).product();
        for first in given[0] {
            let known = first.as_deref().filter(|_| given.len() == 1).and_then(|value| layout.reach_of_value(value));
            let one = known.as_ref().unwrap_or(any);
            missed
                .iter_mut()
                .zip(one)
                .for_each(|(missed, chance)| *missed *= (1.0 - chance).max(0.0).powf(repeats as f64));
        }
        missed.into_iter().map(|missed| 1.0 - missed).collect()
    }

    fn recent_shares(&self, layout: &Layout) -> Option<Vec<f64>> {
        let times = &self.sample.columns[&self.time_column?].ranks;
        let mut sorted = times.clone();
        sorted.sort_unstable();
        let since = sorted[((1.0 - RECENT) * sorted.len() as f64) as usize].max(Some(0));
        Some(layout.shares(|row| times[row.place] >= since)).filter(|shares| greatest(shares) > 0.0)
    }

    fn warnings(&self, score: &Score, layout: &Layout, columns: &[usize], design: &Design<'_>) -> Vec<Warning> {
        let (mut warnings, machines) = (Vec::new(), self.machines as f64);
        let mut warn = |kind, message| warnings.push(Warning { kind, message });
        if (score.distinct_values as f64) < FEW_KEYS * machines {
            warn(
                "few_values",
                format!("It has only {} values, too few to spread evenly or to split later.", score.distinct_values),
            );
        }
        if score.rows_without_key > 0 {
            warn(
                "no_key",
                format!("About {} rows have no key, and can't be stored until they get one.", score.rows_without_key),
            );
        }
        if let Some(share) = score.recent_share.filter(|share| *share > 0.9 && score.row_skew / machines < 0.75) {
            warn(
                "growing",
                format!(
                    "It keeps growing: {} of the recent rows are on one machine, which takes all new ones.",
                    percent(share)
                ),
            );
        }
        if let Some((row, rows)) = layout.key_sizes().max_by_key(|(_, rows)| *rows)
            && rows as f64 > (layout.rows.len() as f64 / machines / 2.0).max(1.0)
        {
            let parts = columns
                .iter()
                .zip(&row.key)
                .map(|(column, &rank)| self.sample.columns[column].sorted[rank as usize].as_str());
            let (key, share) = (parts.collect::<Vec<_>>().join(", "), percent(rows as f64 / layout.rows.len() as f64));
            warn("giant_key", format!("The key {key:?} has {share} of the rows, which only salting can spread."));
        }
        let updating = self.uses.iter().filter(|own| own.updated.iter().any(|column| columns.contains(column)));
        if let share @ f64::MIN_POSITIVE.. = updating.map(|own| own.share).sum::<f64>() {
            warn(
                "updated",
                format!("{} of the statements set it, which can move a row to another machine.", percent(share)),
            );
        }
        for (table, _) in self.database.tables.iter().zip(&design.roles).filter(|(_, role)| **role == Role::Reference) {
            if table.bytes > LARGE_COPY {
                let size = bytesize::ByteSize(table.bytes.unsigned_abs());
                warn(
                    "large_reference",
                    format!("Table {}, of {size}, would be copied to every machine.", table.written),
                );
            }
        }
        warnings
    }
}

/// By Haas and Stokes's estimator, as Postgres's ANALYZE does. `scale` is the table's rows for each sampled one.
fn estimate_distinct(layout: &Layout, scale: f64) -> f64 {
    let (rows, distinct) = (layout.rows.len() as f64, layout.key_sizes().count() as f64);
    let lone = layout.key_sizes().filter(|(_, rows)| *rows == 1).count() as f64;
    if rows == 0.0 { 0.0 } else { (rows * distinct / (rows - lone + lone / scale)).round() }
}
