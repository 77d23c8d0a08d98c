//! Many rows in and out: COPY into a table, and reading it back, in any order and by an indexed column.
//! One Postgres, PgBouncer in front of it, and Keyway in front of four.
//!
//!     cargo bench --bench stream [-- copy read]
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

const QUERY: &str = "SELECT id, happened, payload FROM events";

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (rounds, count) = (setting("BENCH_ROUNDS", 5), setting("BENCH_ROWS", 1_000_000));
    let mut cluster = Cluster::builder().setting("threads = 1").start().await;
    cluster.sharded("events", "id", "id bigint PRIMARY KEY, happened bigint NOT NULL, payload text").await;
    print_hardware();
    println!("{count} rows, medians of {rounds} rounds");

    let (data, clients) = (generate(count), [cluster.oracle().await, cluster.proxy().await]);
    let sample = async |side: usize| [load(&clients[side], &data, count).await];
    if is_wanted("copy") {
        let [[single], [sharded]] = interleaved(rounds, sample).await;
        println!("\nCOPY: {single:.0} ms into one Postgres, {sharded:.0} ms into four; ratio {:.2}", sharded / single);
    } else {
        _ = (sample(0).await, sample(1).await);
    }
    if is_wanted("read") {
        cluster.both("CREATE INDEX ON events (happened)").await;
        cluster.both("VACUUM ANALYZE events").await;
        // Memory that loading left with the allocator would hide what streaming needs.
        cluster.server.restart().await;
        compare_reads(&cluster, rounds, count).await;
    }
}

async fn compare_reads(cluster: &Cluster, rounds: usize, count: usize) {
    let bouncer = PgBouncer::start(&[cluster.oracle_login()]).await;
    let clients = [cluster.oracle().await, bouncer.login(0, "session").connect().await, cluster.proxy().await];
    let proxies = [None, Some(bouncer.process.pid()), Some(cluster.server.pid())];
    for client in &clients {
        run(client, "SELECT count(*) FROM events").await;
    }
    let memory_before = memory(cluster.server.pid(), "VmRSS");
    for order in ["", " ORDER BY happened"] {
        let sample = async |side: usize| {
            let spent = || proxies[side].map_or(0.0, |pid| cpu_time(pid).as_secs_f64() * 1e3);
            let before = spent();
            let [first_row, all_rows] = read(&clients[side], order, count).await;
            [first_row, all_rows, spent() - before]
        };
        let figures: [_; 3] = interleaved(rounds, sample).await;
        println!("\n{QUERY}{order}\n              first row, ms  all rows, ms  proxy CPU, ms");
        for (name, [first_row, all_rows, cpu]) in ["one Postgres", "PgBouncer", "Keyway"].into_iter().zip(figures) {
            println!("{name:<14}{first_row:>13.1}{all_rows:>14.0}{cpu:>15.0}");
        }
        println!("Keyway's CPU is {:.2} times PgBouncer's.", figures[2][2] / figures[1][2]);
    }
    println!("\nKeyway's peak memory grew by {:.1} MiB.", memory(cluster.server.pid(), "VmHWM") - memory_before);
}

fn generate(count: usize) -> Vec<Bytes> {
    const BATCH: usize = 1000;
    let mut random = StdRng::seed_from_u64(1);
    // Nearly in order of arrival, as a time column is.
    let mut row = |id| format!("{id}\t{}\t{:064x}\n", id * 10 + random.random_range(0..1000), random.random::<u128>());
    let batch = |first| (first..count.min(first + BATCH)).map(&mut row).collect::<String>().into();
    (0..count).step_by(BATCH).map(batch).collect()
}

/// Gives the milliseconds that it took.
async fn load(client: &Client, data: &[Bytes], count: usize) -> f64 {
    run(client, "TRUNCATE events").await;
    let start = Instant::now();
    let mut copy = pin!(client.copy_in("COPY events FROM STDIN").await.unwrap());
    for batch in data {
        copy.send(batch.clone()).await.unwrap();
    }
    assert_eq!(copy.finish().await.unwrap(), count as u64);
    start.elapsed().as_secs_f64() * 1e3
}

/// Gives the milliseconds to the first row and to the last.
async fn read(client: &Client, order: &str, count: usize) -> [f64; 2] {
    let start = Instant::now();
    let elapsed = || start.elapsed().as_secs_f64() * 1e3;
    let mut stream = pin!(client.query_raw(&format!("{QUERY}{order}"), [0; 0]).await.unwrap());
    let (mut first_row, mut seen, mut latest) = (None, 0, i64::MIN);
    while let Some(row) = stream.try_next().await.unwrap() {
        first_row.get_or_insert_with(elapsed);
        let happened = row.get(1);
        assert!(order.is_empty() || latest <= happened, "the rows are out of order");
        (seen, latest) = (seen + 1, happened);
    }
    assert_eq!(seen, count);
    [first_row.unwrap(), elapsed()]
}
