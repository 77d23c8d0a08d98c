//! The statements of tests/cases, through the proxy and on one plain Postgres: rows, their order, column names and
//! types, command tags, SQLSTATEs and the tables after a write must all be the same.

pub mod case;
pub mod compare;
pub mod shop;

use case::{Case, lines};
use compare::{Pair, Verdict};
use shop::Shop;

use crate::support::{Cluster, Format, Login};

const DIRECT: &str = include_str!("../../cases/direct.sql");
const MERGE: &str = include_str!("../../cases/merge.sql");
const FINISH: &str = include_str!("../../cases/finish.sql");
const WRITE: &str = include_str!("../../cases/write.sql");
const WRITE_ACROSS: &str = include_str!("../../cases/write-across.sql");
const TRAPS: &str = include_str!("../../cases/traps.sql");
const REGRESSIONS: &str = include_str!("../../cases/regressions.sql");

fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "{} cases differ:\n{}", faults.len(), faults.join("\n"));
}

/// One in `every` of all the cases, except those that wait for a move to end.
pub fn share(first: usize, every: usize) -> Vec<&'static str> {
    let files = [DIRECT, MERGE, FINISH, WRITE, WRITE_ACROSS, TRAPS, REGRESSIONS];
    let cases = files.into_iter().flat_map(lines).filter(|line| !line.starts_with("TRUNCATE"));
    cases.skip(first).step_by(every).collect()
}

pub async fn assert_same(logins: &[Login; 2], files: &[&str]) {
    let mut pair = Pair::connect(logins).await;
    let mut faults = Vec::new();
    for line in files.iter().flat_map(|file| lines(file)) {
        for format in [Format::Text, Format::Binary] {
            faults.push(match pair.judge(&Case::parse(line), format).await {
                Verdict::Same(_) => continue,
                Verdict::Refused(message) => format!("{line}\n    refused: {message}"),
                Verdict::Wrong(difference) => format!("{line}\n    WRONG {difference}"),
            });
            break;
        }
    }
    assert_none(&faults);
}

async fn assert_proxy_matches(files: &[&str]) {
    let cluster = Cluster::new().await;
    assert_same(&Shop::FULL.load(&cluster).await, files).await;
}

#[tokio::test]
async fn keyed_reads() {
    assert_proxy_matches(&[DIRECT]).await;
}

#[tokio::test]
async fn what_cannot_be_planned_is_refused() {
    let cluster = Cluster::new().await;
    let mut pair = Pair::connect(&Shop::FULL.load(&cluster).await).await;
    for line in lines(include_str!("../../cases/refused.sql")) {
        assert!(matches!(pair.judge(&Case::parse(line), Format::Text).await, Verdict::Refused(_)), "{line}");
    }
}

#[tokio::test]
async fn merged_reads() {
    assert_proxy_matches(&[MERGE]).await;
}

#[tokio::test]
async fn finished_reads() {
    assert_proxy_matches(&[FINISH]).await;
}

#[tokio::test]
async fn writes() {
    assert_proxy_matches(&[WRITE, WRITE_ACROSS]).await;
}

#[tokio::test]
async fn traps_and_regressions() {
    assert_proxy_matches(&[TRAPS, REGRESSIONS]).await;
}

#[tokio::test]
async fn a_statement_that_is_prepared_for_its_client_gives_the_same() {
    let cluster = Cluster::new().await;
    let logins = Shop::FULL.load(&cluster).await;
    cluster.server.pauses.switch_off("prepare-probation");
    assert_same(&logins, &[DIRECT, MERGE, FINISH, WRITE, WRITE_ACROSS, TRAPS, REGRESSIONS]).await;
    assert!(cluster.server.metric("keyway_auto_prepared_statements_total").await > 100.0);
}

/// On a busy computer any statement may have to take its snapshots again.
#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_statement_that_starts_over_gives_the_same() {
    let cluster = Cluster::new().await;
    let logins = Shop::FULL.load(&cluster).await;
    cluster.server.pauses.switch_off("first-try");
    assert_same(&logins, &[MERGE, FINISH, WRITE_ACROSS, TRAPS, REGRESSIONS]).await;
}

#[tokio::test]
async fn keyed_reads_go_to_one_machine() {
    let cluster = Cluster::new().await;
    let mut pair = Pair::connect(&Shop::FULL.load(&cluster).await).await;
    let mut faults = Vec::new();
    for line in lines(DIRECT) {
        let case = Case::parse(line);
        if pair.oracle.ask(&case.script("", Format::Text), true).await.is_err() {
            continue;
        }
        let route = pair.tested.ask(&case.script("EXPLAIN (ROUTE) ", Format::Text), true).await;
        let first_row = route.iter().flatten().find(|line| line.starts_with("Row "));
        if !first_row.is_some_and(|row| row.starts_with("Row direct|1|")) {
            faults.push(format!("{line}\n    {route:?}"));
        }
    }
    assert_none(&faults);
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn each_case_has_one_right_answer() {
    let files = [DIRECT, MERGE, FINISH, WRITE, WRITE_ACROSS, TRAPS, REGRESSIONS];
    assert_same(&Shop::FULL.load_twins("cases").await, &files).await;
}

#[tokio::test]
async fn the_comparison_sees_each_kind_of_difference() {
    let mut pair = Pair::connect(&Shop::SMALL.load_twins("altered").await).await;
    let changes = "UPDATE coupons SET percent = -1 WHERE code = 'SAVE9'; ALTER TABLE flagged ALTER reason TYPE varchar";
    pair.tested.query(changes).await.unwrap();
    for line in [
        "SELECT * FROM coupons",
        "SELECT code FROM coupons ORDER BY percent < 0, code DESC",
        "SELECT reason FROM flagged",
        "SELECT 1 / (percent + 1) * 0 FROM coupons",
        "DELETE FROM coupons WHERE code = 'SAVE1'",
    ] {
        assert!(matches!(pair.judge(&Case::parse(line), Format::Binary).await, Verdict::Wrong(_)), "{line}");
    }
}
