//! The clients, their pace, and what they count.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use serde::Serialize;
use smart_default::SmartDefault;
use tokio::sync::Semaphore;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::info;

use super::Settings;
use super::audit::{Ledger, Told};
use super::shop::Shopper;
use super::workload::{Operation, Request, Requests};
use crate::backend::{Connection, Target};
use crate::error::{Error, Result, code};
use crate::placement::{Key, SHARDS};

/// So that a client with nowhere to connect doesn't spin.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const MAP_EVERY: Duration = Duration::from_secs(2);
/// The most points on a run's timeline.
const MAX_POINTS: u64 = 600;

/// Microseconds, to three digits.
pub type Latencies = Histogram<u64>;

fn latencies() -> Latencies {
    Histogram::new(3).expect("three digits are within the five that a histogram can keep")
}

pub fn milliseconds(latencies: &Latencies, quantile: f64) -> f64 {
    latencies.value_at_quantile(quantile) as f64 / 1e3
}

#[derive(Clone, Serialize)]
pub struct Errors {
    pub sqlstate: String,
    pub count: u64,
    pub example: String,
}

#[derive(Clone, Serialize)]
pub struct Moment {
    pub second: f64,
    pub per_second: f64,
    pub errors_per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
}

#[derive(SmartDefault)]
pub struct Tally {
    /// By operation, of those that succeeded.
    #[default(std::array::from_fn(|_| latencies()))]
    pub latencies: [Latencies; Operation::ALL.len()],
    pub failures: [u64; Operation::ALL.len()],
    /// By SQLSTATE, with the first message.
    pub errors: BTreeMap<String, Errors>,
    pub timeline: Vec<Moment>,
    pub by_machine: BTreeMap<String, u64>,
    /// Since the last point.
    #[default(latencies())]
    recent: Latencies,
    recent_errors: u64,
    /// Since the shard map was last read.
    #[default(vec![0; SHARDS])]
    by_shard: Vec<u64>,
    fan_outs: u64,
}

pub struct Run {
    /// Marks this run's rows.
    pub id: i64,
    pub elapsed: Duration,
    /// Operations that came due and were never started.
    pub backlog: u64,
    pub tally: Tally,
    pub ledgers: Vec<Ledger>,
}

struct Shared {
    settings: Arc<Settings>,
    id: i64,
    start: Instant,
    is_over: AtomicBool,
    /// At a fixed rate, a permit for each operation that is due, and how many have been taken.
    due: Semaphore,
    taken: AtomicU64,
    tally: Mutex<Tally>,
}

impl Tally {
    fn note(&mut self, request: Request, latency: Duration, outcome: &Result<()>) {
        if let Err(error) = outcome {
            self.failures[request.operation as usize] += 1;
            self.recent_errors += 1;
            let first = || Errors { sqlstate: error.code().to_owned(), count: 0, example: error.message().to_owned() };
            self.errors.entry(error.code().to_owned()).or_insert_with(first).count += 1;
            return;
        }
        for histogram in [&mut self.latencies[request.operation as usize], &mut self.recent] {
            let _ = histogram.record(latency.as_micros() as u64);
        }
        let users = match request.operation {
            Operation::Report => &[][..],
            Operation::Transfer => &[request.user, request.other],
            _ => &[request.user],
        };
        self.fan_outs += u64::from(users.is_empty());
        users.iter().for_each(|&user| self.by_shard[Key::Integer(user).shard().number()] += 1);
    }

    fn add_point(&mut self, end: Duration) {
        let second = end.as_secs_f64();
        let length = second - self.timeline.last().map_or(0.0, |last| last.second);
        let counts = [self.recent.len(), std::mem::take(&mut self.recent_errors)];
        let [per_second, errors_per_second] = counts.map(|count| count as f64 / length);
        let [p50_ms, p99_ms] = [0.5, 0.99].map(|quantile| milliseconds(&self.recent, quantile));
        self.timeline.push(Moment { second, per_second, errors_per_second, p50_ms, p99_ms });
        self.recent.reset();
    }

    fn credit_machines(&mut self, map: &Map) {
        for (machine, shards) in map {
            let keyed: u64 =
                shards.iter().filter_map(|&shard| self.by_shard.get_mut(shard as usize).map(std::mem::take)).sum();
            *self.by_machine.entry(machine.clone()).or_default() += keyed + self.fan_outs;
        }
        self.fan_outs = 0;
    }
}

pub async fn run(settings: &Arc<Settings>, is_sharded: bool, stop: impl Future<Output = ()>) -> Result<Run> {
    let targets = (0..settings.targets.len()).cycle().take(settings.clients.into());
    let mut shoppers = Vec::new();
    // A few at a time, since each login costs both ends some milliseconds of hashing.
    for group in targets.collect::<Vec<_>>().chunks(16) {
        let open = async |&target: &usize| Shopper::open(&settings.targets[target]).await.map(|own| (target, own));
        shoppers.extend(try_join_all(group.iter().map(open)).await?);
    }
    let mut watcher = MapWatcher { targets: &settings.targets, next: 0, connection: None, map: Map::new() };
    if is_sharded {
        watcher.read().await;
    }
    info!("running {} clients for {}", settings.clients, humantime::format_duration(settings.duration));
    let shared = Arc::new(Shared {
        settings: Arc::clone(settings),
        id: rand::random(),
        start: Instant::now(),
        is_over: AtomicBool::new(false),
        due: Semaphore::new(0),
        taken: AtomicU64::new(0),
        tally: Mutex::default(),
    });
    let clients: Vec<_> =
        (0..).zip(shoppers).map(|(number, first)| tokio::spawn(client(Arc::clone(&shared), number, first))).collect();
    let pacer = settings.rate.map(|rate| {
        let shared = Arc::clone(&shared);
        tokio::task::spawn_blocking(move || shared.keep_pace(rate))
    });
    let watching = async {
        loop {
            sleep(MAP_EVERY).await;
            watcher.read().await;
            shared.tally.lock().credit_machines(&watcher.map);
        }
    };
    tokio::select! {
        () = shared.keep_time() => {}
        () = watching, if is_sharded => {}
        () = stop => {}
    }
    shared.is_over.store(true, Ordering::Relaxed);
    shared.due.close();
    let elapsed = shared.start.elapsed();
    let broke = |cause: tokio::task::JoinError| Error::internal(cause.to_string());
    let ledgers = try_join_all(clients).await.map_err(broke)?.into_iter().collect::<Result<_>>()?;
    let due = if let Some(pacer) = pacer { pacer.await.map_err(broke)? } else { 0 };
    let mut tally = std::mem::take(&mut *shared.tally.lock());
    tally.credit_machines(&watcher.map);
    let backlog = due.saturating_sub(shared.taken.load(Ordering::Relaxed));
    Ok(Run { id: shared.id, elapsed, backlog, tally, ledgers })
}

impl Shared {
    async fn keep_time(&self) {
        let whole = self.settings.duration;
        let (step, mut end) = (Duration::from_secs(whole.as_secs().div_ceil(MAX_POINTS).max(1)), Duration::ZERO);
        while end < whole {
            end = whole.min(end + step);
            sleep_until((self.start + end).into()).await;
            self.tally.lock().add_point(end);
        }
    }

    fn due_at(&self, operation: u64, rate: u32) -> Instant {
        self.start + Duration::from_secs(operation) / rate
    }

    /// On a thread of its own, since tokio's timers would add up to a millisecond to every latency.
    /// Gives how many operations came due.
    fn keep_pace(&self, rate: u32) -> u64 {
        let mut issued = 0;
        while !self.is_over.load(Ordering::Relaxed) && self.due_at(issued, rate) < self.start + self.settings.duration {
            match self.due_at(issued, rate).checked_duration_since(Instant::now()) {
                Some(wait) => std::thread::sleep(wait),
                None => {
                    self.due.add_permits(1);
                    issued += 1;
                }
            }
        }
        issued
    }

    /// The moment from which the next operation's latency counts; `None` at the end.
    async fn next_start(&self) -> Option<Instant> {
        let Some(rate) = self.settings.rate else { return (!self.is_over.load(Ordering::Relaxed)).then(Instant::now) };
        self.due.acquire().await.ok()?.forget();
        Some(self.due_at(self.taken.fetch_add(1, Ordering::Relaxed), rate))
    }
}

async fn client(shared: Arc<Shared>, number: u16, (mut target, first): (usize, Shopper)) -> Result<Ledger> {
    let settings = &shared.settings;
    let (mut requests, mut ledger, mut kept) = (Requests::new(settings, number)?, Ledger::new(number), Some(first));
    while let Some(start) = shared.next_start().await {
        let request = requests.next();
        let attempt = timeout(settings.timeout, async {
            loop {
                let shopper = match &mut kept {
                    Some(shopper) => shopper,
                    None => kept.insert(Shopper::open(&settings.targets[target]).await?),
                };
                match shopper.perform(request, shared.id, ledger.next_id()).await {
                    // As a pool does with a connection that was closed while it was idle.
                    Err(error) if shopper.connection.ended_idle(&error) => kept = None,
                    outcome => return outcome,
                }
            }
        });
        let late = |_| Err(Error::new(code::OUTCOME_UNKNOWN, format!("no answer in {:?}", settings.timeout)));
        let outcome = attempt.await.unwrap_or_else(late);
        shared.tally.lock().note(request, start.elapsed(), &outcome);
        ledger.note(request.operation, Told::of(&outcome, kept.as_ref().is_some_and(|own| own.may_have_committed)));
        let Err(error) = outcome else { continue };
        // A lost connection may be the proxy's fault or a machine's, so the next target gets its turn.
        let is_usable = match &kept {
            Some(Shopper { connection, .. }) if !error.code().starts_with("08") => {
                matches!(timeout(settings.timeout, connection.batch_execute("ROLLBACK")).await, Ok(Ok(())))
            }
            _ => false,
        };
        if !is_usable {
            (kept, target) = (None, (target + 1) % settings.targets.len());
            sleep(RETRY_PAUSE).await;
        }
    }
    Ok(ledger)
}

/// Each machine's shards.
type Map = Vec<(String, Vec<i32>)>;

/// Follows the shard map, so that requests are credited to the machine that owned their key at the time.
struct MapWatcher<'a> {
    targets: &'a [Target],
    next: usize,
    connection: Option<Connection>,
    map: Map,
}

impl MapWatcher<'_> {
    /// Keeps the last map if it can't.
    async fn read(&mut self) {
        let reading = async {
            let connection = match self.connection.take() {
                Some(connection) => connection,
                None => self.targets[self.next % self.targets.len()].connect().await?,
            };
            let query = "SELECT name, ARRAY(SELECT shard FROM keyway.shards WHERE machine = name) FROM keyway.machines";
            let rows = connection.query_typed(query, &[]).await?;
            self.map = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect::<Result<_>>()?;
            self.connection = Some(connection);
            Ok::<_, Error>(())
        };
        if !matches!(timeout(MAP_EVERY, reading).await, Ok(Ok(()))) {
            self.next += 1;
        }
    }
}
