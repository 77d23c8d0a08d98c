//! A run's results, as data and as text.

use itertools::Itertools;
use serde::Serialize;

use super::Settings;
use super::audit::Audit;
use super::load::{Errors, Latencies, Moment, Run, milliseconds};
use super::workload::Operation;
use crate::admin::grid;

#[derive(Serialize)]
pub struct Report {
    pub targets: Vec<String>,
    pub users: u32,
    pub clients: u16,
    pub rate: Option<u32>,
    pub skew: String,
    pub mix: String,
    pub seed: u64,
    pub seconds: f64,
    pub total: Figures,
    pub operations: Vec<Figures>,
    /// Operations that came due and were never started.
    pub backlog: u64,
    pub errors: Vec<Errors>,
    pub machines: Vec<MachineShare>,
    pub timeline: Vec<Moment>,
    pub check: Audit,
}

/// Latencies are of the operations that succeeded.
#[derive(Serialize)]
pub struct Figures {
    pub name: &'static str,
    pub completed: u64,
    pub errors: u64,
    pub per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub p999_ms: f64,
    pub max_ms: f64,
}

#[derive(Serialize)]
pub struct MachineShare {
    pub name: String,
    pub requests: u64,
    pub share: f64,
}

pub(super) const OPERATION_HEADS: [&str; 8] =
    ["OPERATION", "COMPLETED", "ERRORS", "PER SECOND", "P50 MS", "P99 MS", "P99.9 MS", "MAX MS"];
pub(super) const MACHINE_HEADS: [&str; 3] = ["MACHINE", "REQUESTS", "SHARE"];
pub(super) const ERROR_HEADS: [&str; 3] = ["SQLSTATE", "COUNT", "FIRST MESSAGE"];

impl Figures {
    fn new(name: &'static str, latencies: &Latencies, errors: u64, seconds: f64) -> Self {
        let [p50_ms, p99_ms, p999_ms, max_ms] =
            [0.5, 0.99, 0.999, 1.0].map(|quantile| milliseconds(latencies, quantile));
        let (completed, per_second) = (latencies.len(), latencies.len() as f64 / seconds);
        Self { name, completed, errors, per_second, p50_ms, p99_ms, p999_ms, max_ms }
    }
}

impl Report {
    pub(super) fn new(settings: &Settings, run: &Run, check: Audit) -> Self {
        let (tally, seconds) = (&run.tally, run.elapsed.as_secs_f64());
        let mut all = Latencies::new_from(&tally.latencies[0]);
        tally.latencies.iter().for_each(|own| _ = all.add(own));
        let operations = Operation::ALL.into_iter().zip(&tally.latencies).zip(tally.failures);
        let operations =
            operations.map(|((operation, own), errors)| Figures::new(operation.name(), own, errors, seconds));
        let all_requests = tally.by_machine.values().sum::<u64>().max(1) as f64;
        let machines = tally.by_machine.iter().map(|(name, &requests)| MachineShare {
            name: name.clone(),
            requests,
            share: requests as f64 / all_requests,
        });
        Self {
            targets: settings.targets.iter().map(|target| target.name().to_owned()).collect(),
            users: settings.users,
            clients: settings.clients,
            rate: settings.rate,
            skew: settings.skew.to_string(),
            mix: settings.mix.to_string(),
            seed: settings.seed,
            seconds,
            total: Figures::new("all", &all, tally.failures.iter().sum(), seconds),
            operations: operations.filter(|figures| figures.completed + figures.errors > 0).collect(),
            backlog: run.backlog,
            errors: tally.errors.values().cloned().collect(),
            machines: machines.collect(),
            timeline: tally.timeline.clone(),
            check,
        }
    }

    pub(super) fn summary(&self) -> String {
        let Self { clients, seconds, users, skew, backlog, .. } = self;
        let pace = match self.rate {
            Some(rate) => format!("at {rate} operations a second, of which {backlog} were still waiting at the end"),
            None => "in a closed loop".to_owned(),
        };
        format!("{clients} clients on {} for {seconds:.1} s, {pace}. {users} users, {skew}.", self.targets.join(", "))
    }

    pub(super) fn verdict(&self) -> String {
        let Audit { acknowledged, failed, unknown, missing, surplus, partial, unbalanced, error } = &self.check;
        let told =
            format!("{acknowledged} acknowledged writes ({failed} more failed, and {unknown} had no known outcome)");
        match error {
            Some(error) => format!("NOT CHECKED: {error}"),
            None if self.check.has_passed() => format!("Checked {told}: none is missing, doubled or half done."),
            None => format!(
                "FAILED: of {told}, {missing} are missing, {surplus} have rows that they shouldn't, and {partial} are \
                 half done. {unbalanced} balances are wrong."
            ),
        }
    }

    pub(super) fn operation_rows(&self) -> impl Iterator<Item = [String; 8]> {
        self.operations.iter().chain([&self.total]).map(|own| {
            let [p50, p99, p999, max] = [own.p50_ms, own.p99_ms, own.p999_ms, own.max_ms].map(|ms| format!("{ms:.2}"));
            let rate = format!("{:.0}", own.per_second);
            [own.name.to_owned(), own.completed.to_string(), own.errors.to_string(), rate, p50, p99, p999, max]
        })
    }

    pub(super) fn machine_rows(&self) -> impl Iterator<Item = [String; 3]> {
        self.machines
            .iter()
            .map(|own| [own.name.clone(), own.requests.to_string(), format!("{:.1}%", 100.0 * own.share)])
    }

    pub(super) fn error_rows(&self) -> impl Iterator<Item = [String; 3]> {
        self.errors.iter().map(|own| [own.sqlstate.clone(), own.count.to_string(), own.example.clone()])
    }

    pub fn render(&self) -> String {
        let sections = [
            Some(self.summary()),
            grid(OPERATION_HEADS, self.operation_rows()),
            grid(MACHINE_HEADS, self.machine_rows()),
            grid(ERROR_HEADS, self.error_rows()),
            Some(self.verdict()),
        ];
        sections.into_iter().flatten().join("\n\n")
    }
}
