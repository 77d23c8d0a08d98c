//! What big things cost: long statements, a large value in a reference table, COPY under a global index, and a backlog.
//!
//!     cargo bench --bench bulk [-- statements value index import reshard]

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use std::cell::Cell;
use std::time::{Duration, Instant};

use common::*;
use itertools::Itertools;
use nix::sys::signal::Signal;
use support::*;

const ROWS: usize = 100_000;
const MIB: f64 = (1 << 20) as f64;

/// Forgets the process's peak, and gives its size.
fn reset_peak(pid: u32) -> f64 {
    std::fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
    memory(pid, "RssAnon")
}

/// Without its code and shared buffers.
fn peak(pid: u32) -> f64 {
    memory(pid, "VmHWM") - memory(pid, "RssShmem") - memory(pid, "RssFile")
}

async fn statements() {
    let mut cluster = Cluster::builder().setting("threads = 1").start().await;
    cluster.sharded("items", "id", "id int, note text").await;
    cluster.sharded("timed", "id", "id int, note text, at timestamptz DEFAULT now()").await;
    let (rows, ids) = ((0..ROWS).map(|id| format!("({id},'n{id}')")).join(","), (0..2 * ROWS).join(","));
    println!("statement        MiB  memory / size  time / Postgres's  another client's longest wait / time");
    for (name, sql) in [
        ("INSERT", format!("INSERT INTO items VALUES {rows}")),
        ("with now()", format!("INSERT INTO timed VALUES {rows}")),
        ("IN", format!("SELECT count(*) FROM items WHERE id IN ({ids})")),
        ("FROM VALUES", format!("UPDATE items SET note = n FROM (VALUES {rows}) v (k, n) WHERE id = k")),
    ] {
        cluster.server.restart().await;
        let (oracle, client, other) = (cluster.oracle().await, cluster.proxy().await, cluster.proxy().await);
        // Both clients find connections to all machines ready.
        for _ in 0..2 {
            let warm = "SELECT count(pg_sleep(0.01)) FROM (SELECT 1 FROM items UNION SELECT 1 FROM timed) t";
            tokio::join!(run(&client, warm), run(&other, warm));
        }
        let start = Instant::now();
        run(&oracle, &sql).await;
        let (straight, before, start, took) =
            (start.elapsed(), reset_peak(cluster.server.pid()), Instant::now(), Cell::new(None));
        let ping = async {
            let mut longest = Duration::ZERO;
            while took.get().is_none() {
                let start = Instant::now();
                run(&other, "SELECT 1").await;
                longest = longest.max(start.elapsed());
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            longest
        };
        let long = async {
            run(&client, &sql).await;
            took.set(Some(start.elapsed()));
        };
        let (longest, size) = (tokio::join!(ping, long).0, sql.len() as f64 / MIB);
        let (grown, took) = ((peak(cluster.server.pid()) - before) / size, took.get().unwrap());
        let (slower, waited) = (took.div_duration_f64(straight), longest.div_duration_f64(took));
        println!("{name:<14}{size:>6.1}{grown:>15.1}{slower:>19.2}{waited:>38.2}");
    }
}

async fn large_value() {
    let cluster = Cluster::builder().one_connection().machines(Machines::private(2).await);
    let cluster = cluster.start().await;
    cluster.reference("files", "id int PRIMARY KEY, body bytea").await;
    let (client, body) = (cluster.proxy().await, Vec::from_iter(rand::random_iter::<u8>().take(100_000_000)));
    run(&client, "INSERT INTO files VALUES (0, '')").await;
    let listed = "SELECT string_agg(pid::text, ' ') FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()";
    let measure =
        |pids: &String| pids.split(' ').map(|pid| pid.parse().unwrap()).map(|pid| (pid, reset_peak(pid))).collect_vec();
    let before = cluster.on_machines(listed).await.iter().map(measure).collect_vec();
    client.execute("INSERT INTO files VALUES (1, $1)", &[&body]).await.unwrap();
    let is_alive = |(pid, _): &&(u32, f64)| std::path::Path::new(&format!("/proc/{pid}")).exists();
    let grown = |machine: usize| {
        before[machine].iter().filter(is_alive).map(|(pid, size)| peak(*pid) - size).fold(0.0, f64::max)
    };
    let [home, copy] = [0, 1].map(|machine| grown(machine) * MIB / body.len() as f64);
    println!("100 MB in a reference table: a backend's memory / size is {home:.1} on home, {copy:.1} on a copy");
}

async fn global_index() {
    let cluster = Cluster::new().await;
    let (client, mut raw) = (cluster.proxy().await, cluster.proxy_login().raw().await);
    run(&client, "SELECT keyway.shard_table('without', 'id'), keyway.shard_table('under', 'id')").await;
    run(&client, "SELECT keyway.global_index('under', 'email')").await;
    run(&client, "CREATE TABLE without (id int PRIMARY KEY, email text); CREATE INDEX ON without (email)").await;
    run(&client, "CREATE TABLE under (id int PRIMARY KEY, email text UNIQUE)").await;
    let copy = async |side: usize| {
        let table = ["without", "under"][side];
        let data: String = (0..ROWS).map(|id| format!("{id}\t{:x}@example.com\n", rand::random::<u64>())).join("");
        run(&client, &format!("TRUNCATE {table}")).await;
        for machine in 0..cluster.machines.count {
            run(&cluster.machine(machine).await, "VACUUM keyway.index_entry").await;
        }
        let start = Instant::now();
        let said =
            raw.play(&Script::new().copy(&format!("COPY {table} FROM STDIN"), data.as_bytes().chunks(65536))).await;
        assert!(said.iter().any(|line| line.ends_with(&format!("COPY {ROWS}"))), "{said:?}");
        [start.elapsed().as_secs_f64()]
    };
    let [[without], [under]] = interleaved(3, copy).await;
    println!(
        "COPY of {ROWS} rows: {without:.2} s with a local index, {:.1} times that with a global one",
        under / without
    );
}

/// The importer is stopped while the source runs pgbench's transaction.
async fn import() {
    let (cluster, count) = (Cluster::builder().own_oracle().config(&pgbench_rules()).start().await, 10_000);
    cluster.oracle_login().pgbench("-i -q").await;
    let mut process =
        cluster.spawn(&["import", "--from", &cluster.oracle_login().url(), "--to", &cluster.proxy_login().url()], &[]);
    wait_until("it follows", async || process.output().contains("Following")).await;
    process.signal(Signal::SIGSTOP);
    cluster.oracle_login().pgbench(&format!("-n -M prepared -t {count}")).await;
    let (client, start) = (cluster.proxy().await, Instant::now());
    process.signal(Signal::SIGCONT);
    while value(&client, "SELECT count(*) FROM pgbench_history").await != count.to_string() {
        assert!(process.exit_status().is_none(), "{}", process.output());
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    println!(
        "import works off a backlog at {:.0} transactions a second",
        f64::from(count) / start.elapsed().as_secs_f64()
    );
}

async fn reshard() {
    let cluster = Cluster::new().await;
    cluster.proxy_login().pgbench("-i -q").await;
    let mut pgbench = cluster.proxy_login().tool("pgbench").await.into_std();
    let _load = Process::spawn(pgbench.args("-n -N -M prepared -c 8 -R 1000 -T 60".split(' ')));
    let (client, url) = (cluster.proxy().await, cluster.proxy_login().url());
    let done = async || value(&client, "SELECT count(*) FROM pgbench_history").await.parse::<f64>().unwrap();
    // The load's logins and first plans are no part of the reshard.
    tokio::time::sleep(Duration::from_secs(3)).await;
    let (before, start) = (done().await, Instant::now());
    let rate = async || (done().await - before) / start.elapsed().as_secs_f64();
    let mut process = cluster.spawn(&["reshard", "--proxy", &url, "pgbench_accounts=aid", "pgbench_history=aid"], &[]);
    assert!(process.wait().await.success(), "{}", process.output());
    let (took, meanwhile) = (start.elapsed(), rate().await);
    // pgbench makes up for what was held at the end.
    tokio::time::sleep(Duration::from_secs(2)).await;
    println!(
        "reshard took {took:.1?} under {meanwhile:.0} transactions a second, of 1000 offered; {:.0} with the next 2 s",
        rate().await
    );
    println!("{}", process.output().lines().last().unwrap_or_default());
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    print_hardware();
    if is_wanted("statements") {
        statements().await;
    }
    if is_wanted("value") {
        large_value().await;
    }
    if is_wanted("index") {
        global_index().await;
    }
    if is_wanted("import") {
        import().await;
    }
    if is_wanted("reshard") {
        reshard().await;
    }
}
