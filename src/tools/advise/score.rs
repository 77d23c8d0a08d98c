//! How well a candidate spreads the rows and the workload.

use std::collections::HashMap;

use serde::Serialize;

use super::candidate::Candidate;
use super::demand::{Stretch, Use, Wanted};
use super::design::{Design, LARGE_COPY, Role};
use super::layout::{Layout, RECENT};
use super::source::{Database, Sample};
use super::ties::Ties;
use crate::config::HOME;
use crate::error::Result;
use crate::placement::SHARDS;

/// With fewer keys than this for each machine, they can't be dealt out evenly.
const FEW_KEYS: f64 = 100.0;

pub struct Study<'a> {
    pub database: &'a Database,
    pub uses: &'a [Use],
    pub ties: Ties,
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
        let (table, sample) = (self.database.table(), &self.sample);
        let layout = Layout::new(table, sample, candidate, self.machines)?;
        let columns = &layout.columns;
        let designs: Vec<_> =
            columns.iter().map(|&key| Design::new(self.database, &self.ties, key, columns.len() == 1)).collect();
        let schemas = designs.iter().map(Design::schema).collect::<Result<Vec<_>>>()?;
        let recent = self.recent_shares(&layout);

        let (mut requests, mut by_statement, mut refusals) = (vec![0.0; self.machines], Vec::new(), Vec::new());
        for (place, own) in self.uses.iter().enumerate() {
            let mut reach = vec![0.0; self.machines];
            match schemas.iter().map(|schema| own.plan(schema, self.database)).collect::<Result<Vec<_>>>() {
                Ok(plans) => {
                    let (route, examples) = &plans[0];
                    for example in 0..examples.len() {
                        let wanted: Vec<&Wanted> = plans.iter().map(|(_, examples)| &examples[example]).collect();
                        let new_rows = recent.as_ref().filter(|_| own.inserts);
                        let mut one = layout.reach(&wanted, self.spans.get(&(place, columns[0])), new_rows);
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
        let starts = candidate.by_range.then(|| layout.starts());
        let later: Vec<String> = columns[1..].iter().map(|&column| table.columns[column].written.clone()).collect();
        let keyless = 1.0 - layout.rows.len() as f64 / sample.rows as f64;
        let mut stored: Vec<f64> = layout.shares(|_| true).iter().map(|share| share * (1.0 - keyless)).collect();
        stored[HOME] += keyless;
        let mut score = Score {
            name: candidate.to_string(),
            available,
            distinct_values: distinct as u64,
            shards: (distinct as u64).min(SHARDS as u64),
            rows_without_key: ((sample.rows - layout.rows.len()) as f64 * scale).round() as u64,
            row_skew: skew(&stored),
            request_skew: skew(&requests),
            recent_share: recent.as_deref().map(greatest),
            machines_per_query: requests.iter().sum(),
            machines_by_statement: by_statement,
            warnings: Vec::new(),
            rules: if available { designs[0].rules(&later, starts.as_deref()) } else { Vec::new() },
        };
        score.warnings = self.warnings(&score, &layout, &designs[0]);
        score.warnings.extend(refusals.into_iter().take(3).map(|(own, refusal)| Warning {
            kind: "refused_statement",
            message: format!("Keyway would refuse {}: {}.", own.text, refusal.message()),
        }));
        Ok(score)
    }

    fn recent_shares(&self, layout: &Layout<'_>) -> Option<Vec<f64>> {
        let times = &self.sample.columns[&self.time_column?].ranks;
        let mut sorted = times.clone();
        sorted.sort_unstable();
        let since = sorted[((1.0 - RECENT) * sorted.len() as f64) as usize].max(Some(0));
        Some(layout.shares(|row| times[row.place] >= since)).filter(|shares| greatest(shares) > 0.0)
    }

    fn warnings(&self, score: &Score, layout: &Layout<'_>, design: &Design<'_>) -> Vec<Warning> {
        let Score { distinct_values: values, rows_without_key: keyless, .. } = *score;
        let (mut warnings, machines, rows) = (Vec::new(), self.machines as f64, layout.rows.len() as f64);
        let mut warn = |kind, message| warnings.push(Warning { kind, message });
        if (values as f64) < FEW_KEYS * machines {
            warn("few_values", format!("It has only {values} values, too few to spread evenly or to split later."));
        }
        if keyless > 0 {
            warn("no_key", format!("About {keyless} rows have no key. At best they all go to one shard."));
        }
        if let Some(share) = score.recent_share.filter(|share| *share > 0.9 && score.row_skew / machines < 0.75) {
            let share = percent(share);
            let message =
                format!("It keeps growing: {share} of the recent rows are on one machine, which takes all new ones.");
            warn("growing", message);
        }
        if let Some(most) = layout.keys().max_by_key(|same| same.len())
            && most.len() as f64 > (rows / machines / 2.0).max(1.0)
        {
            let (key, share) = (layout.key_text(&most[0]), percent(most.len() as f64 / rows));
            warn("giant_key", format!("The key {key:?} has {share} of the rows, which only salting can spread."));
        }
        let updating = self.uses.iter().filter(|own| own.updated.iter().any(|column| layout.columns.contains(column)));
        if let share @ f64::MIN_POSITIVE.. = updating.map(|own| own.share).sum::<f64>() {
            let share = percent(share);
            warn("updated", format!("{share} of the statements set it, which can move a row to another machine."));
        }
        for (table, role) in self.database.tables.iter().zip(&design.roles) {
            if *role == Role::Reference && table.bytes > LARGE_COPY {
                let (name, size) = (&table.written, bytesize::ByteSize(table.bytes.unsigned_abs()));
                warn("large_reference", format!("Table {name}, of {size}, would be copied to every machine."));
            }
        }
        warnings
    }
}

/// By Haas and Stokes's estimator, as Postgres's ANALYZE does. `scale` is the table's rows for each sampled one.
fn estimate_distinct(layout: &Layout<'_>, scale: f64) -> f64 {
    let (rows, distinct) = (layout.rows.len() as f64, layout.keys().count() as f64);
    let lone = layout.keys().filter(|same| same.len() == 1).count() as f64;
    if rows == 0.0 { 0.0 } else { (rows * distinct / (rows - lone + lone / scale)).round() }
}
