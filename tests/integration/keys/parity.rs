//! The fixed cases and the random statements over each method: at rest, and while a move's target and then its source
//! hold foreign rows. Some statements that suit the usual keys are refused under others, but none may be wrong.

use super::*;
use crate::differential::case::Case;
use crate::differential::compare::{Pair, Verdict};
use crate::differential::share;
use crate::differential::shop::Shop;
use crate::moves::Paused;
use crate::random::{Generator, setting};

const METHODS: [&str; 4] = [
    include_str!("../../cases/rules/compound.sql"),
    include_str!("../../cases/rules/ranges.sql"),
    include_str!("../../cases/rules/salts.sql"),
    include_str!("../../cases/rules/indexes.sql"),
];

/// `statements` gives those for each of the three stages. The caller drops the cluster once all of its runs have ended: dropping a
/// database blocks the thread, and waits for any login that another run has begun.
async fn assert_never_wrong(shop: Shop, statements: impl Fn(usize) -> Vec<String>) -> Cluster {
    let cluster = Cluster::new().await;
    let mut pair = Pair::connect(&shop.load(&cluster).await).await;
    let (mut wrong, mut refused, mut all) = (Vec::new(), Vec::new(), 0);
    let mut check = async |stage: usize| {
        for (line, format) in statements(stage).into_iter().zip([Format::Text, Format::Binary].into_iter().cycle()) {
            all += 1;
            match pair.judge(&Case::parse(&line), format).await {
                Verdict::Same(_) => {}
                Verdict::Refused(message) => refused.push(format!("{message}: {line}")),
                Verdict::Wrong(difference) => wrong.push(format!("{line}\n    WRONG at stage {stage}: {difference}")),
            }
        }
    };
    check(0).await;
    let mover = Paused::at(&cluster, "2048-2815", "m1", "move-following").await;
    check(1).await;
    mover.go("move-following", "move-cleaning").await;
    check(2).await;
    mover.finish("move-cleaning").await;
    assert_clean(&cluster).await;
    refused.sort();
    println!(
        "{}{all} statements: {} wrong, {} refused\n{}",
        shop.rules,
        wrong.len(),
        refused.len(),
        refused.join("\n")
    );
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(refused.len() * 10 < all);
    cluster
}

async fn random(rules: &'static str, each: u64) -> Cluster {
    let seed = setting("KEYWAY_RANDOM_SEED", 1);
    let statements = |stage| (0..each).map(|at| Generator::statement(seed, stage as u64 * each + at)).collect();
    assert_never_wrong(Shop::SMALL.with_rules(rules), statements).await
}

#[tokio::test]
async fn a_few_random_statements_over_one_method() {
    random(METHODS[0], 15).await;
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn many_random_statements_over_each_method() {
    futures::future::join_all(METHODS.map(|rules| random(rules, setting("KEYWAY_RANDOM_QUERIES", 300)))).await;
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn every_case_over_each_method() {
    let cases = |_| share(0, 1).into_iter().map(str::to_owned).collect();
    futures::future::join_all(METHODS.map(|rules| assert_never_wrong(Shop::FULL.with_rules(rules), cases))).await;
}
