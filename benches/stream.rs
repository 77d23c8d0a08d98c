//! `ORDER BY` an indexed column over a large table, from one Postgres and from four through Keyway.
//!
//!     cargo bench --bench stream
//!
//! `BENCH_ROUNDS` and `BENCH_ROWS` change the run.

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use std::pin::pin;
use std::time::Instant;

use bytes::Bytes;
use common::*;
use futures::{SinkExt, TryStreamExt};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use support::*;
use tokio_postgres::Client;

const QUERY: &str = "SELECT id, happened, payload FROM events ORDER BY happened";

/// In milliseconds.
struct Sample {
    first_row: f64,
    all_rows: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (rounds, count) = (setting("BENCH_ROUNDS", 5), setting("BENCH_ROWS", 1_000_000));
    let mut cluster = Cluster::new().await;
    cluster.sharded("events", "id", "id bigint PRIMARY KEY, happened bigint NOT NULL, payload text").await;
    for client in [cluster.oracle().await, cluster.proxy().await] {
        load(&client, count).await;
    }
    cluster.both("CREATE INDEX ON events (happened)").await;
    cluster.both("VACUUM ANALYZE events").await;

    // Memory that loading left with the allocator would hide what streaming needs.
    cluster.server.restart().await;
    let clients = [cluster.oracle().await, cluster.proxy().await];
    for client in &clients {
        run(client, "SELECT count(*) FROM events").await;
    }
    let memory_before = memory(cluster.server.pid(), "VmRSS");
    let mut samples: [Vec<Sample>; 2] = Default::default();
    for index in (0..rounds).flat_map(|round| [round % 2, 1 - round % 2]) {
        samples[index].push(measure(&clients[index], count).await);
    }

    print_hardware();
    println!("{QUERY}\n{count} rows, medians of {rounds} rounds\n");
    println!("{:<22}{:>14}{:>14}", "", "first row, ms", "all rows, ms");
    let all_rows = |index: usize| median(samples[index].iter().map(|sample| sample.all_rows));
    for (index, name) in ["one Postgres", "Keyway, four machines"].into_iter().enumerate() {
        let first_row = median(samples[index].iter().map(|sample| sample.first_row));
        println!("{name:<22}{first_row:>14.1}{:>14.0}", all_rows(index));
    }
    println!("\nKeyway takes {:.2} times as long in all.", all_rows(1) / all_rows(0));
    println!("Its peak memory grew by {:.1} MiB.", memory(cluster.server.pid(), "VmHWM") - memory_before);
}

async fn load(client: &Client, count: usize) {
    const BATCH: usize = 1000;
    let mut random = StdRng::seed_from_u64(1);
    let mut copy = pin!(client.copy_in("COPY events FROM STDIN").await.unwrap());
    for first in (0..count).step_by(BATCH) {
        // Nearly in order of arrival, as a time column is.
        let row = |id| format!("{id}\t{}\t{:064x}\n", id * 10 + random.random_range(0..1000), random.random::<u128>());
        copy.send(Bytes::from((first..count.min(first + BATCH)).map(row).collect::<String>())).await.unwrap();
    }
    assert_eq!(copy.finish().await.unwrap(), count as u64);
}

async fn measure(client: &Client, count: usize) -> Sample {
    let start = Instant::now();
    let elapsed = || start.elapsed().as_secs_f64() * 1e3;
    let mut stream = pin!(client.query_raw(QUERY, [0; 0]).await.unwrap());
    let (mut first_row, mut seen, mut latest) = (None, 0, i64::MIN);
    while let Some(row) = stream.try_next().await.unwrap() {
        first_row.get_or_insert_with(elapsed);
        let happened = row.get(1);
        assert!(latest <= happened, "the rows are out of order");
        (seen, latest) = (seen + 1, happened);
    }
    assert_eq!(seen, count);
    Sample { first_row: first_row.unwrap(), all_rows: elapsed() }
}
