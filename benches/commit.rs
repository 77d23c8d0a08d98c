//! What it costs to commit on several machines, and to read them consistently. The servers sync to disk.
//!
//!     cargo bench --bench commit
//!
//! `BENCH_ROUNDS`, `BENCH_SECONDS` and `BENCH_CLIENTS` change the run.

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use std::path::PathBuf;

use common::*;
use support::*;

struct Case {
    name: &'static str,
    login: Login,
    script: PathBuf,
    /// The case that it is compared with.
    baseline: usize,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (rounds, seconds) = (setting("BENCH_ROUNDS", 5), setting("BENCH_SECONDS", 2));
    let clients = setting("BENCH_CLIENTS", 8);
    let builder = Cluster::builder().user("plain", "").user("hasty", "consistent_reads = false");
    let cluster = builder.start().await;
    cluster.sharded("accounts", "id", "id bigint, slot int, balance bigint, PRIMARY KEY (id, slot)").await;
    let keys: [i64; 4] = cluster.keys().await;
    // Each client has rows of its own, so none waits for another's.
    for key in keys {
        cluster.both(&format!("INSERT INTO accounts SELECT {key}, generate_series(0, {}), 0", 3 * clients)).await;
    }
    cluster.both("GRANT ALL ON accounts TO PUBLIC").await;
    Machines::oracle().await.configure(0, &[("fsync", "on")]).await;
    for index in 0..cluster.machines.count {
        cluster.machines.configure(index, &[("fsync", "on")]).await;
    }

    let folder = Scratch::create();
    let (direct, plain) = (cluster.oracle_login().user("plain"), cluster.proxy_login().user("plain"));
    let read = ["SELECT sum(balance) FROM accounts".to_owned()];
    let cases = [
        ("commit, straight to Postgres", &direct, &transfer(&keys, [1, 1, 1])[..], 0),
        ("commit, one machine", &plain, &transfer(&keys, [1, 1, 1]), 0),
        ("commit, two machines", &plain, &transfer(&keys, [1, 1, 2]), 1),
        ("commit, three machines", &plain, &transfer(&keys, [1, 2, 3]), 1),
        ("read of four, not consistent", &cluster.proxy_login().user("hasty"), &read, 4),
        ("read of four, consistent", &plain, &read, 4),
    ]
    .map(|(name, login, statements, baseline)| {
        let script = folder.write(&name.replace(' ', "-"), statements.join(";\n") + ";\n");
        Case { name, login: login.clone(), script, baseline }
    });

    print_hardware();
    println!("Postgres {}", value(&cluster.oracle().await, "SHOW server_version").await);
    println!("Medians of {rounds} rounds of {seconds} s. Latency has 1 client, and throughput {clients}.");
    println!("Each commit is of three updates.\n");
    for case in &cases {
        tps(case, clients, 1).await;
    }
    // The cases take turns, in an order that rotates, so that drift falls on all alike.
    let mut samples = cases.each_ref().map(|_| Vec::new());
    for index in (0..rounds).flat_map(|round| (round..round + cases.len()).map(|turn| turn % cases.len())) {
        samples[index].push([1e3 / tps(&cases[index], 1, seconds).await, tps(&cases[index], clients, seconds).await]);
    }
    let medians = samples.map(|samples| [0, 1].map(|figure| median(samples.iter().map(|sample| sample[figure]))));
    println!("{:<30}{:>8}{:>8}{:>9}{:>8}  ratios are to", "", "ms", "ratio", "tps", "ratio");
    for (case, [latency, tps]) in cases.iter().zip(medians) {
        let ([base_latency, base_tps], base) = (medians[case.baseline], cases[case.baseline].name);
        let (slower, share) = (latency / base_latency, tps / base_tps);
        println!("{:<30}{latency:>8.3}{slower:>8.2}{tps:>9.0}{share:>8.2}  {base}", case.name);
    }

    let (proxy, relays) = cluster.relayed_proxy().await;
    let statements = transfer(&keys, [1, 1, 1]).map(|sql| sql.replace(":client_id", "0"));
    let (direct, proxied) = cluster.round_trips(&proxy, &relays, &statements.each_ref().map(String::as_str)).await;
    println!("\nRound trips to Postgres of a transaction on one machine: {direct} straight, {proxied} through Keyway");
}

fn transfer(keys: &[i64], machines: [usize; 3]) -> [String; 5] {
    let update = |leg: usize| {
        let key = keys[machines[leg]];
        format!("UPDATE accounts SET balance = balance + 1 WHERE id = {key} AND slot = 3 * :client_id + {leg}")
    };
    ["BEGIN".into(), update(0), update(1), update(2), "COMMIT".into()]
}

async fn tps(case: &Case, clients: usize, seconds: usize) -> f64 {
    let report = case.login.pgbench(&format!("-n -c {clients} -T {seconds} -f {}", case.script.display())).await;
    figure(&report, "tps = ")
}
