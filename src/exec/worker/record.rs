//! Noting each statement: for the metrics, for the `keyway.*` views, and in the log if it was slow.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;
use std::time::Duration;

use metrics::{Counter, Histogram, counter, histogram};
use parking_lot::Mutex;
use tracing::warn;

use super::Worker;
use crate::activity::{Event, KeyName, Strategy};
use crate::config::User;
use crate::error::Error;
use crate::placement::{MachineId, MachineSet};
use crate::plan::Route;
use crate::sql::command::is_query;
use crate::sql::constant::Values;
use crate::sql::redact::{MAX_BYTES, redact};

const BATCH: usize = 512;
/// A client can raise any SQLSTATE that it likes.
const MAX_SQLSTATES: usize = 200;

/// One thread's events that the totals don't have yet.
#[derive(Default)]
pub struct Recorder {
    events: RefCell<Vec<Event>>,
    /// With no machine, for statements on several.
    latencies: RefCell<HashMap<(Strategy, Option<MachineId>), Histogram, foldhash::fast::RandomState>>,
    statements: RefCell<HashMap<(Strategy, MachineId), Counter, foldhash::fast::RandomState>>,
}

impl Worker {
    pub fn flush_events(&self) {
        let (Recorder { events, latencies, statements }, snapshot) = (&self.recorder, self.database.catalog.snapshot());
        let (mut events, mut latencies, mut statements) =
            (events.borrow_mut(), latencies.borrow_mut(), statements.borrow_mut());
        let name = |machine: Option<MachineId>| {
            machine.map_or_else(String::new, |at| snapshot.machines[at].dialer.name.clone())
        };
        for &Event { strategy, machines, time, .. } in &*events {
            let only = machines.first().filter(|_| machines.len() == 1);
            let latency =
                || histogram!("keyway_statement_seconds", "strategy" => strategy.name(), "machine" => name(only));
            latencies.entry((strategy, only)).or_insert_with(latency).record(time);
            for machine in machines.iter() {
                let labels = || [("strategy", strategy.name().to_owned()), ("machine", name(Some(machine)))];
                let count = || counter!("keyway_machine_statements_total", &labels());
                statements.entry((strategy, machine)).or_insert_with(count).increment(1);
            }
        }
        let mut totals = self.database.totals.lock();
        events.drain(..).for_each(|event| totals.add(event));
    }

    pub fn note_query(&self, event: Event) {
        let mut events = self.recorder.events.borrow_mut();
        events.push(event);
        if events.len() >= BATCH {
            drop(events);
            self.flush_events();
        }
    }

    #[cold]
    pub fn log_slow(
        &self,
        sql: &[u8],
        standard_strings: bool,
        user: &User,
        (strategy, machines): (&str, MachineSet),
        time: Duration,
    ) {
        // A utility statement may hold a password.
        let statement = match self.config().log.literals && is_query(sql) {
            true => String::from_utf8_lossy(&sql[..sql.len().min(MAX_BYTES)]).into_owned(),
            false => redact(sql, standard_strings),
        };
        let (ms, user) = ((time.as_secs_f64() * 1e4).round() / 10.0, user.name.as_str());
        warn!(ms, user, strategy, machines = machines.len(), statement, "slow statement");
    }
}

pub fn key_of(route: &Route, values: &Values<'_>) -> Option<KeyName> {
    route.keys.named(values).map(|(parts, shard)| KeyName::new(&parts, shard))
}

pub fn count_error(error: &Error) {
    static SEEN: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);
    let mut seen = SEEN.lock();
    if seen.len() < MAX_SQLSTATES && error.code().len() == 5 {
        seen.insert(error.code().to_owned());
    }
    let (class, state) = match seen.get(error.code()) {
        Some(state) => (state.chars().take(2).collect(), state.clone()),
        None => ("other".to_owned(), "other".to_owned()),
    };
    counter!("keyway_errors_total", "class" => class, "sqlstate" => state).increment(1);
}
