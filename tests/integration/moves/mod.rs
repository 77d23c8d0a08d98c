//! Moving shards.

mod commands;
mod faults;
mod rows;
mod traffic;

use std::ops::Deref;

use tokio_postgres::Client;

use crate::support::*;

/// In the order in which a move reaches them.
const STEPS: [&str; 12] = [
    "move-recorded",
    "move-published",
    "move-copying",
    "move-copied",
    "move-following",
    "move-draining",
    "move-holding",
    "move-drained",
    "move-switching",
    "move-flipped",
    "move-cleaning",
    "move-cleaned",
];

/// The first half of the second of four machines' shards.
const HALF_OF_M2: &str = "1024-1535";

const LEFT_BEHIND: &str = "SELECT (SELECT count(*) FROM pg_replication_slots WHERE database = current_database())
    + (SELECT count(*) FROM pg_publication) + (SELECT count(*) FROM keyway.move_claim WHERE is_open)
    + (SELECT count(*) FROM keyway.borrowed_identity) + (SELECT count(*) FROM keyway.spoiled_shard)";

/// A `keyway move` that a test can stop at its steps.
pub struct Paused {
    process: Process,
    pauses: Pauses,
}

impl Deref for Paused {
    type Target = Pauses;

    fn deref(&self) -> &Pauses {
        &self.pauses
    }
}

impl Paused {
    fn start(cluster: &Cluster, shards: &str, to: &str, step: &str) -> Self {
        let pauses = Pauses::create();
        pauses.arm(step);
        Self { process: cluster.spawn(&["move", "--shards", shards, "--to", to], &[pauses.env()]), pauses }
    }

    pub async fn at(cluster: &Cluster, shards: &str, to: &str, step: &str) -> Self {
        let paused = Self::start(cluster, shards, to, step);
        paused.reached(step).await;
        paused
    }

    pub async fn go(&self, from: &str, to: &str) {
        self.arm(to);
        self.release(from);
        self.reached(to).await;
    }

    pub async fn finish(mut self, from: &str) {
        self.release(from);
        assert!(self.process.wait().await.success(), "{}", self.process.output());
    }
}

/// Nothing of any move is left, and every row is on its owner.
pub async fn assert_clean(cluster: &Cluster) {
    assert_eq!(cluster.on_machines(LEFT_BEHIND).await, vec!["0"; cluster.machines.count]);
    cluster.succeed(&["verify"]).await;
}

pub async fn assert_same(cluster: &Cluster, queries: &[&str]) {
    let (proxy, oracle) = (cluster.proxy().await, cluster.oracle().await);
    for query in queries {
        assert_eq!(rows(&proxy, query).await, rows(&oracle, query).await, "{query}");
    }
}

/// The least positive keys of these shards.
async fn keys_in<const N: usize>(client: &Client, first: u32, last: u32) -> [i64; N] {
    let query = format!(
        "SELECT k FROM generate_series(1::int8, 1000) k WHERE hashint8extended(k, 4096) & 4095 BETWEEN {first} AND {last}"
    );
    let keys = rows(client, &query).await;
    std::array::from_fn(|index| keys[index].parse().unwrap())
}

/// Accounts 1 to 500, with no money.
async fn with_accounts(builder: Builder) -> Cluster {
    let cluster = builder.start().await;
    cluster.sharded("accounts", "id", "id bigint PRIMARY KEY, balance bigint NOT NULL").await;
    cluster.both("INSERT INTO accounts SELECT n, 0 FROM generate_series(1, 500) n").await;
    cluster
}
