use std::collections::BTreeSet;

use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::plan::{Machine, Shard, owners};
use crate::placement::SHARDS;

const MIB: u64 = 1 << 20;

fn equal(count: usize) -> Vec<Machine> {
    vec![Machine { weight: 1.0, draining: false }; count]
}

/// Equal runs of shards on the first `machines`.
fn spread(machines: usize, mut bytes: impl FnMut(usize) -> u64) -> Vec<Shard> {
    (0..SHARDS).map(|shard| Shard { owner: shard * machines / SHARDS, bytes: bytes(shard), pinned: false }).collect()
}

fn after(machines: &[Machine], shards: &[Shard], threshold: f64) -> Vec<Shard> {
    shards.iter().zip(owners(machines, shards, threshold)).map(|(shard, owner)| Shard { owner, ..*shard }).collect()
}

fn sums(machines: &[Machine], shards: &[Shard], measure: fn(&Shard) -> u64) -> Vec<u64> {
    (0..machines.len()).map(|machine| shards.iter().filter(|shard| shard.owner == machine).map(measure).sum()).collect()
}

/// The bytes that moved, and between which machines.
fn cost(before: &[Shard], after: &[Shard]) -> (u64, BTreeSet<(usize, usize)>) {
    let moved = || before.iter().zip(after).filter(|(old, new)| old.owner != new.owner);
    (moved().map(|(old, _)| old.bytes).sum(), moved().map(|(old, new)| (old.owner, new.owner)).collect())
}

#[test]
fn a_ninth_machine_takes_a_ninth_of_the_data() {
    let mut random = StdRng::seed_from_u64(1);
    let shards = spread(8, |_| random.random_range(MIB..2 * MIB));
    let (bytes, pairs) = cost(&shards, &after(&equal(9), &shards, 0.05));
    let part = bytes as f64 / shards.iter().map(|shard| shard.bytes).sum::<u64>() as f64;
    assert!((0.108..0.112).contains(&part), "{part}");
    assert_eq!(pairs, (0..8).map(|source| (source, 8)).collect());
}

#[test]
fn an_empty_cluster_is_evened_by_count_and_weight() {
    let mut machines = equal(3);
    machines[2].weight = 2.0;
    assert_eq!(sums(&machines, &after(&machines, &spread(2, |_| 0), 0.05), |_| 1), [1024, 1024, 2048]);
}

#[test]
fn nothing_moves_within_the_threshold() {
    let shards = spread(4, |shard| if shard < 1024 { 1050 } else { 1000 });
    assert!(cost(&shards, &after(&equal(4), &shards, 0.05)).1.is_empty());
    assert_eq!(cost(&shards, &after(&equal(4), &shards, 0.01)).1, [(0, 1), (0, 2), (0, 3)].into());
}

#[test]
fn a_giant_shard_stays_and_two_part() {
    let one = spread(4, |shard| if shard == 7 { 100_000 * MIB } else { MIB / 8 });
    assert!(cost(&one, &after(&equal(4), &one, 0.05)).1.is_empty());
    let two = spread(4, |shard| if shard < 2 { 10_000 * MIB } else { MIB });
    let placed = after(&equal(4), &two, 0.05);
    assert_ne!(placed[0].owner, placed[1].owner);
}

#[test]
fn a_new_machine_gets_empty_shards_when_no_tenant_can_move() {
    let shards = spread(3, |shard| if shard % 1400 == 0 { 1000 * MIB } else { 0 });
    let placed = after(&equal(4), &shards, 0.05);
    assert_eq!((cost(&shards, &placed).0, sums(&equal(4), &placed, |_| 1)), (0, vec![1024; 4]));
}

fn cluster() -> impl Strategy<Value = (Vec<Machine>, Vec<Shard>)> {
    let machine = (prop_oneof![Just(1.0), 0.2..5.0], prop::bool::weighted(0.2));
    (prop::collection::vec(machine, 2..10), 0..5, any::<bool>(), any::<u64>()).prop_map(
        |(machines, kind, pins, seed)| {
            let mut machines: Vec<_> =
                machines.into_iter().map(|(weight, draining)| Machine { weight, draining }).collect();
            let mut random = StdRng::seed_from_u64(seed);
            let (kept, filled) = (random.random_range(0..machines.len()), random.random_range(1..=machines.len()));
            machines[kept].draining = false;
            let mut shards = spread(filled, |_| match kind {
                0 => random.random_range(0..2),
                1 => random.random_range(0..MIB),
                2 => (1000.0 / random.random_range(1e-7..1.0)) as u64,
                3 => u64::from(random.random_bool(0.002)) * 100 * MIB,
                _ => u64::from(random.random_bool(0.05)) * random.random_range(0..MIB),
            });
            shards.iter_mut().for_each(|shard| shard.pinned = pins && random.random_bool(0.1));
            (machines, shards)
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_plan_keeps_the_rules_and_is_final((machines, shards) in cluster(), threshold in prop_oneof![Just(0.0), 0.0..0.3]) {
        let placed = after(&machines, &shards, threshold);
        for (old, new) in shards.iter().zip(&placed) {
            let is_allowed = if old.pinned { new.owner == old.owner } else { !machines[new.owner].draining };
            prop_assert!(is_allowed);
        }
        prop_assert_eq!(cost(&placed, &after(&machines, &placed, threshold)).1, BTreeSet::new());
    }

    #[test]
    fn small_shards_end_even_for_the_least_cost(
        weights in prop::collection::vec(0.5..3.0, 2..10), filled in 1..10_usize, seed: u64, threshold in 0.03..0.2,
    ) {
        let machines: Vec<_> = weights.iter().map(|&weight| Machine { weight, draining: false }).collect();
        let mut random = StdRng::seed_from_u64(seed);
        let shards = spread(filled.min(machines.len()), |_| random.random_range(MIB..3 * MIB));
        let placed = after(&machines, &shards, threshold);
        let (before, now) = (sums(&machines, &shards, |shard| shard.bytes), sums(&machines, &placed, |shard| shard.bytes));
        let level = before.iter().sum::<u64>() as f64 / weights.iter().sum::<f64>();
        let mut surplus = 0.0;
        for (machine, weight) in weights.iter().enumerate() {
            prop_assert!((now[machine] as f64 / (level * weight) - 1.0).abs() <= threshold + 0.03);
            surplus += (before[machine] as f64 - level * weight).max(0.0);
        }
        let (bytes, pairs) = cost(&shards, &placed);
        prop_assert!(bytes as f64 <= surplus * 1.01);
        prop_assert!(pairs.len() < 2 * machines.len());
    }
}
