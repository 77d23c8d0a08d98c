//! Grows a cluster from three machines to four and drains one again, under pgbench's default load through two
//! proxies. The servers sync to disk.
//!
//!     cargo bench --bench moves
//!
//! `BENCH_SCALE` (100,000 accounts each), `BENCH_CLIENTS` (for each proxy) and `BENCH_SECONDS` change the run.

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use std::process::Stdio;
use std::time::{Duration, Instant};

use common::*;
use nix::sys::signal::Signal;
use support::*;
use tokio_postgres::Client;

const SUMS: &str = "SELECT sum(abalance) FROM pgbench_accounts UNION ALL SELECT sum(tbalance) FROM pgbench_tellers
    UNION ALL SELECT sum(bbalance) FROM pgbench_branches UNION ALL SELECT sum(delta) FROM pgbench_history";

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (scale, clients) = (setting("BENCH_SCALE", 20), setting("BENCH_CLIENTS", 4));
    let calm = Duration::from_secs(setting("BENCH_SECONDS", 15) as u64);
    let (three, fourth) = (Machines::private(3).await, Machines::private(1).await);
    let cluster =
        Cluster::builder().machines(three.clone()).setting("threads = 1").config(&pgbench_rules()).start().await;
    cluster.proxy_login().pgbench(&format!("--initialize --quiet --scale {scale}")).await;
    for (machines, index) in [(&three, 0), (&three, 1), (&three, 2), (&fourth, 0)] {
        machines.configure(index, &[("fsync", "on")]).await;
    }
    let (second, client) = (cluster.another_proxy(&[]).await, cluster.proxy().await);
    run(&client, "CHECKPOINT").await;
    print_hardware();
    println!("Postgres {}", value(&client, "SHOW server_version").await);
    println!("{} accounts, {clients} clients on each of two proxies, the default rate limit\n", scale * 100_000);

    let mut loads = Vec::new();
    for login in [cluster.proxy_login(), second.login()] {
        let mut pgbench = login.tool("pgbench").await.into_std();
        loads.push(Process::spawn(pgbench.args(["-n", "-c", &clients.to_string(), "-T", "3600"])));
    }
    let url = format!("postgres://127.0.0.1:{}/{}", fourth.port(0), cluster.database);
    tokio::time::sleep(calm / 3).await;
    println!("{:<16}{:>9}{:>9}{:>12}", "phase", "seconds", "tps", "of before");
    for commands in [&[&["machine", "add", "m4", &url][..], &["rebalance"]][..], &[&["machine", "drain", "m2"]]] {
        let before = throughput(&client, tokio::time::sleep(calm)).await;
        println!("{:<16}{:>9.1}{:>9.0}", "before", before.0, before.1);
        for command in commands {
            let (seconds, tps) = throughput(&client, cluster.succeed(command)).await;
            println!(
                "{:<16}{seconds:>9.1}{tps:>9.0}{:>11.0}%",
                command[..command.len().min(2)].join(" "),
                100.0 * tps / before.1
            );
        }
    }
    cluster.succeed(&["machine", "remove", "m2"]).await;
    for load in &mut loads {
        // This is how pgbench's own timer ends a run.
        let status = load.stop(Signal::SIGALRM).await;
        assert!(status.success() && load.output().contains("number of failed transactions: 0 "), "{}", load.output());
    }
    let sums = rows(&client, SUMS).await;
    assert!(sums.iter().all(|sum| *sum == sums[0]), "{sums:?}");
    cluster.succeed(&["verify"]).await;
    println!("\nNo transaction failed, the four sums agree, and keyway verify is clean.\n");
    let moves =
        "SELECT format('%-6s%-6s%7s%9s%7s%18s', source, target, shards, rows_copied, holds, round(longest_hold_ms))
                 FROM keyway.moves ORDER BY id";
    println!("from  to     shards     rows  holds  longest hold, ms\n{}", rows(&client, moves).await.join("\n"));

    unthrottled(&cluster, &client, &fourth.login(0).database(&cluster.database)).await;
}

/// How many seconds it took, and the transactions in each.
async fn throughput(client: &Client, work: impl Future) -> (f64, f64) {
    let count = async || value(client, "SELECT count(*) FROM pgbench_history").await.parse::<f64>().unwrap();
    let (before, start) = (count().await, Instant::now());
    work.await;
    let after = count().await;
    (start.elapsed().as_secs_f64(), (after - before) / start.elapsed().as_secs_f64())
}

/// Moves 1,000 shards from `m3` to `m4` with no load, and pipes the same rows between the same tables.
async fn unthrottled(cluster: &Cluster, client: &Client, target: &Login) {
    run(client, "TRUNCATE pgbench_history; ANALYZE").await;
    let shards =
        "SELECT string_agg(shard::text, ',') FROM (SELECT shard FROM keyway.shards WHERE machine = 'm3' LIMIT 1000) s";
    let (shards, source, stored) = (value(client, shards).await, cluster.machine(2).await, target.connect().await);
    let moving = format!("pgbench_accounts WHERE (hashint8extended(aid, 4096) & 4095)::int = ANY ('{{{shards}}}')");

    let start = Instant::now();
    let mut read = cluster.machine_login(2).tool("psql").await.into_std();
    let mut read =
        read.args(["-c", &format!("COPY (SELECT * FROM {moving}) TO STDOUT")]).stdout(Stdio::piped()).spawn().unwrap();
    let mut write = target.tool("psql").await;
    write.args([
        "-qc",
        "SET session_replication_role = replica; SET keyway.copying = on",
        "-c",
        "COPY pgbench_accounts FROM STDIN",
    ]);
    assert!(
        write.stdin(read.stdout.take().unwrap()).status().await.unwrap().success() && read.wait().unwrap().success()
    );
    let pipe_seconds = start.elapsed().as_secs_f64();
    let piped: f64 = value(&stored, &format!("SELECT count(*) FROM {moving}")).await.parse().unwrap();
    run(&stored, &format!("DELETE FROM {moving}")).await;
    run(&stored, "VACUUM pgbench_accounts").await;

    let read_rows = async || {
        // A backend reports its counts when it ends, or has been idle for a second.
        tokio::time::sleep(Duration::from_millis(1500)).await;
        let sql = "SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 'pgbench_accounts'";
        value(&source, sql).await.parse::<f64>().unwrap()
    };
    let size: f64 = value(&cluster.machine(2).await, "SELECT count(*) FROM pgbench_accounts").await.parse().unwrap();
    let before = read_rows().await;
    cluster.succeed(&["move", "--shards", &shards, "--to", "m4", "--rate", "unlimited"]).await;
    let scans = (read_rows().await - before) / size;
    let rate: f64 = value(client, "SELECT rows_copied / copy_seconds FROM keyway.moves ORDER BY id DESC LIMIT 1")
        .await
        .parse()
        .unwrap();
    println!("\n1,000 shards, unthrottled and with no load");
    println!("COPY | COPY              {:>9.0} rows/s", piped / pipe_seconds);
    println!("move, with its checksum  {rate:>9.0} rows/s, {:.2} of the pipe", rate * pipe_seconds / piped);
    println!("Besides the pass that deletes, the source read its table {scans:.1} times.");
}
