//! Seeded random statements, through the proxy and on one plain Postgres.
//!
//! `KEYWAY_RANDOM_QUERIES` and `KEYWAY_RANDOM_SEED` choose the run. Each statement is reported as a line that can go
//! into tests/cases/regressions.sql.

mod catalog;
mod expression;
mod from;
mod generator;
mod query;
mod values;
mod write;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use generator::Generator;
use tokio::sync::Mutex;

use crate::differential::case::Case;
use crate::differential::compare::{Pair, Verdict};
use crate::differential::shop::Shop;
use crate::support::{Cluster, Format, Login};

const SESSIONS: usize = 2;
const REPORTED_STATEMENTS: usize = 30;
/// Rolled-back writes leave dead rows, which would soon outnumber the live ones.
const STATEMENTS_PER_VACUUM: u64 = 2000;
const UNIQUE_VIOLATION: &str = "23505";

struct Run {
    seed: u64,
    statements: u64,
    next: AtomicU64,
    /// Held for each write, since two at once could wait for each other's rows.
    writing: Mutex<()>,
}

/// Statements, each with what was wrong.
#[derive(Default)]
struct Findings {
    wrong: Vec<(String, String)>,
    refused: Vec<(String, String)>,
    /// Both sides failed alike, so the statement tested little.
    invalid: Vec<(String, String)>,
}

pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

impl Run {
    async fn session(self: Arc<Self>, mut pair: Pair) -> Findings {
        let mut findings = Findings::default();
        loop {
            let index = self.next.fetch_add(1, Ordering::Relaxed);
            if index >= self.statements {
                return findings;
            }
            if (index + 1).is_multiple_of(STATEMENTS_PER_VACUUM) {
                let (tested, oracle) = tokio::join!(pair.tested.query("VACUUM"), pair.oracle.query("VACUUM"));
                tested.and(oracle).expect("VACUUM failed");
            }
            let line = Generator::statement(self.seed, index);
            let case = Case::parse(&line);
            let _writing = if case.writes() { Some(self.writing.lock().await) } else { None };
            match pair.judge(&case, if index.is_multiple_of(2) { Format::Text } else { Format::Binary }).await {
                Verdict::Same(Some(error)) if !error.starts_with(UNIQUE_VIOLATION) => {
                    findings.invalid.push((line, error))
                }
                Verdict::Same(_) => {}
                Verdict::Refused(message) => findings.refused.push((line, message)),
                Verdict::Wrong(difference) => findings.wrong.push((line, difference)),
            }
        }
    }
}

async fn assert_same(logins: &[Login; 2]) {
    let (seed, statements) = (setting("KEYWAY_RANDOM_SEED", 1), setting("KEYWAY_RANDOM_QUERIES", 300));
    let run = Arc::new(Run { seed, statements, next: AtomicU64::new(0), writing: Mutex::new(()) });
    let mut sessions = Vec::new();
    for _ in 0..SESSIONS {
        sessions.push(tokio::spawn(run.clone().session(Pair::connect(logins).await)));
    }
    let Findings { mut wrong, mut refused, mut invalid } = Findings::default();
    for session in sessions {
        let findings = session.await.unwrap();
        wrong.extend(findings.wrong);
        refused.extend(findings.refused);
        invalid.extend(findings.invalid);
    }

    wrong.sort_by_key(|(line, _)| line.len());
    for (line, difference) in wrong.iter().take(REPORTED_STATEMENTS) {
        println!("{line}\n    WRONG {difference}");
    }
    print_by_message("refused", &refused);
    print_by_message("invalid", &invalid);
    let (wrong, refused, invalid) = (wrong.len(), refused.len(), invalid.len());
    let summary = format!("seed {seed}, {statements} statements: {wrong} wrong, {refused} refused, {invalid} invalid");
    println!("{summary}");
    assert!(wrong == 0 && (refused.max(invalid) as u64) * 100 < statements, "{summary}");
}

/// The commonest messages, each with its count and its shortest statement.
fn print_by_message(label: &str, findings: &[(String, String)]) {
    let mut by_message = BTreeMap::<_, Vec<_>>::new();
    for (line, message) in findings {
        by_message.entry(message).or_default().push(line);
    }
    let mut by_message = Vec::from_iter(by_message);
    by_message.sort_by_key(|(_, lines)| Reverse(lines.len()));
    for (message, lines) in by_message.iter().take(REPORTED_STATEMENTS) {
        println!(
            "{}\n    {label} {} times: {message}",
            lines.iter().min_by_key(|line| line.len()).unwrap(),
            lines.len()
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn proxy_answers_as_postgres_does() {
    let cluster = Cluster::new().await;
    assert_same(&Shop::SMALL.load(&cluster).await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn proxy_answers_the_same_when_it_prepares_every_statement() {
    let cluster = Cluster::new().await;
    let logins = Shop::SMALL.load(&cluster).await;
    cluster.server.pauses.switch_off("prepare-probation");
    assert_same(&logins).await;
    assert!(cluster.server.metric("keyway_auto_prepared_statements_total").await > 0.0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_statement_has_one_right_answer() {
    assert_same(&Shop::SMALL.load_twins("random").await).await;
}
