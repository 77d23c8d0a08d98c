//! What the statements of a proxy add up to: by shape, by shard, by machine and by key. No sockets.
//!
//! A statement only appends an [`Event`] to its thread's list. The lists are added to the [`Totals`] in bulk,
//! while those are in the cache. Counts of requests fade, so that they show the last minute or so.

mod keys;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use serde::Serialize;
use smart_default::SmartDefault;

pub use self::keys::KeyName;
use self::keys::TopKeys;
use crate::placement::{MAX_MACHINES, MachineSet, SHARDS};

/// A request counts for 1/e as much after this long.
const FADE: Duration = Duration::from_secs(60);
const MAX_SHAPES: usize = 2000;
const REPORTED_SHAPES: usize = 200;
/// More than are shown, since a key may rank higher over all proxies than on any one.
const REPORTED_KEYS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    Direct,
    Merge,
    Finish,
}

impl Strategy {
    pub const ALL: [Self; 3] = [Self::Direct, Self::Merge, Self::Finish];

    pub fn name(self) -> &'static str {
        ["direct", "merge", "finish"][self as usize]
    }
}

/// A statement without its values.
#[derive(Debug)]
pub struct Shape {
    digest: u64,
    pub text: String,
    /// A sharded table that it names.
    table: Option<String>,
}

impl Shape {
    pub fn new(text: String, table: Option<String>) -> Arc<Self> {
        let digest = std::hash::BuildHasher::hash_one(&foldhash::quality::FixedState::default(), &text);
        Arc::new(Self { digest, text, table })
    }
}

/// One statement that has ended.
pub struct Event {
    pub shape: Arc<Shape>,
    pub strategy: Strategy,
    pub machines: MachineSet,
    /// If it had just one.
    pub key: Option<KeyName>,
    pub time: Duration,
    pub has_failed: bool,
}

#[derive(Clone, Default, Serialize)]
struct Usage {
    calls: u64,
    errors: u64,
    seconds: f64,
    max_seconds: f64,
    /// Summed over the calls.
    machines: u64,
}

/// A shape's digest, and how it ran.
type ShapeKey = (u64, Strategy);

#[derive(SmartDefault)]
pub struct Totals {
    shapes: foldhash::HashMap<ShapeKey, (Arc<Shape>, Usage)>,
    /// Requests with one key, and by machine all others.
    #[default(vec![0.0; SHARDS])]
    shards: Vec<f32>,
    #[default(vec![0.0; MAX_MACHINES])]
    unkeyed: Vec<f32>,
    keys: TopKeys,
    /// The time that the counts cover, faded as they are.
    seconds: f64,
}

/// Rates are of requests a second.
#[derive(Serialize)]
pub struct Summary {
    #[serde(skip)]
    pub shard_rates: Option<Vec<f32>>,
    /// How long a time the rates are over, which tells how sure they are.
    seconds: f64,
    unkeyed_rates: HashMap<String, f64>,
    keys: Vec<KeySummary>,
    statements: Vec<ShapeSummary>,
}

#[derive(Serialize)]
struct KeySummary {
    key: String,
    table: Option<String>,
    shard: usize,
    rate: f64,
}

#[derive(Serialize)]
struct ShapeSummary {
    statement: String,
    strategy: Strategy,
    #[serde(flatten)]
    usage: Usage,
}

impl Totals {
    pub fn add(&mut self, Event { shape, strategy, machines, key, time, has_failed }: Event) {
        match key {
            Some(key) => {
                self.shards[key.shard()] += 1.0;
                self.keys.add(key, &shape);
            }
            None => machines.iter().for_each(|machine| self.unkeyed[machine] += 1.0),
        }
        if self.shapes.len() >= MAX_SHAPES {
            self.shapes = self.costliest(MAX_SHAPES / 2).into_iter().collect();
        }
        let (_, usage) = self.shapes.entry((shape.digest, strategy)).or_insert_with(|| (shape, Usage::default()));
        usage.calls += 1;
        usage.errors += u64::from(has_failed);
        usage.seconds += time.as_secs_f64();
        usage.max_seconds = usage.max_seconds.max(time.as_secs_f64());
        usage.machines += machines.len().max(1) as u64;
    }

    fn costliest(&self, count: usize) -> Vec<(ShapeKey, (Arc<Shape>, Usage))> {
        let all = self.shapes.iter().sorted_by(|(_, (_, a)), (_, (_, b))| b.seconds.total_cmp(&a.seconds));
        all.take(count).map(|(key, own)| (*key, own.clone())).collect()
    }

    /// `elapsed` is the time since the last summary, and `names` are the machines'.
    pub fn summarize(&mut self, elapsed: Duration, names: &[&str]) -> Summary {
        let seconds = (self.seconds + elapsed.as_secs_f64()).max(1e-3);
        let rate = |count: f32| f64::from(count) / seconds;
        let keys = self.keys.top(REPORTED_KEYS).map(|(key, count, shape)| KeySummary {
            key: key.to_string(),
            table: shape.table.clone(),
            shard: key.shard(),
            rate: rate(count),
        });
        let statements = self.costliest(REPORTED_SHAPES).into_iter();
        let summary = Summary {
            shard_rates: (self.shards.iter().any(|count| *count > 0.0))
                .then(|| self.shards.iter().map(|&count| rate(count) as f32).collect()),
            seconds,
            unkeyed_rates: names.iter().zip(&self.unkeyed).map(|(&name, &count)| (name.into(), rate(count))).collect(),
            keys: keys.collect(),
            statements: statements
                .map(|((_, strategy), (shape, usage))| ShapeSummary { statement: shape.text.clone(), strategy, usage })
                .collect(),
        };
        let factor = (-elapsed.div_duration_f32(FADE)).exp();
        self.shards.iter_mut().chain(&mut self.unkeyed).for_each(|count| *count = faded(*count, factor));
        self.keys.fade(factor);
        self.seconds = seconds * f64::from(factor);
        summary
    }
}

/// What is left of a single request goes after five minutes.
fn faded(count: f32, factor: f32) -> f32 {
    if count < 0.007 { 0.0 } else { count * factor }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn event(shape: &Arc<Shape>, key: i64, micros: u64) -> Event {
        let (key, time) =
            (Some(KeyName::Integer(key, crate::placement::Key::Integer(key).shard())), Duration::from_micros(micros));
        let (strategy, machines) = (Strategy::Direct, MachineSet::only(0));
        Event { shape: Arc::clone(shape), strategy, machines, key, time, has_failed: false }
    }

    #[test]
    fn the_busiest_keys_stand_out_from_endless_others() {
        let (mut totals, mut random) = (Totals::default(), StdRng::seed_from_u64(1));
        let shape = Shape::new("SELECT ?".into(), None);
        for turn in 0..200_000 {
            // Each of 20 keys has half a percent of the requests.
            let key = if turn % 10 == 0 { turn / 10 % 20 } else { random.random_range(100..i64::MAX) };
            totals.add(event(&shape, key, 1));
        }
        let summary = totals.summarize(Duration::from_secs(10), &[]);
        for own in &summary.keys[..20] {
            assert!(
                own.key.parse::<i64>().unwrap() < 20 && (80.0..=100.0).contains(&own.rate),
                "{} {}",
                own.key,
                own.rate
            );
        }
        assert!((summary.shard_rates.unwrap().iter().sum::<f32>() - 20_000.0).abs() < 1.0);
    }

    #[test]
    fn a_steady_rate_reads_true_and_fades_when_it_stops() {
        let (mut totals, shape, step) =
            (Totals::default(), Shape::new("SELECT ?".into(), None), Duration::from_secs(5));
        for _ in 0..100 {
            (0..50).for_each(|_| totals.add(event(&shape, 42, 1)));
            assert!((totals.summarize(step, &[]).shard_rates.unwrap()[2095] - 10.0).abs() < 0.01);
        }
        let rates: Vec<_> = (0..200).map(|_| totals.summarize(step, &[]).keys.first().map(|own| own.rate)).collect();
        assert!((rates[11].unwrap() - 10.0 / std::f64::consts::E).abs() < 0.1 && rates[199].is_none(), "{rates:?}");
    }

    #[test]
    fn a_costly_shape_outlasts_endless_cheap_ones() {
        let mut totals = Totals::default();
        totals.add(event(&Shape::new("costly".into(), None), 1, 1000));
        for number in 0..3 * MAX_SHAPES {
            totals.add(event(&Shape::new(format!("cheap {number}"), None), 1, 1));
        }
        assert!(totals.shapes.len() <= MAX_SHAPES);
        assert_eq!(totals.summarize(Duration::from_secs(1), &[]).statements[0].statement, "costly");
    }
}
