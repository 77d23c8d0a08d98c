//! What consistent reads and exact, rising ids cost, against commit `9d136ff`, which had neither. The servers sync to disk.
//!
//!     cargo bench --bench visibility [-- quiet busy ids outage]
//!
//! `BENCH_ROUNDS`, `BENCH_SECONDS` and `BENCH_CLIENTS` change the run.

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use common::*;
use futures::future::join_all;
use support::*;

const KEYED_READ: &str = "\\set id random(1, 100000)\nSELECT balance FROM accounts WHERE id = :id;";
const ONE_MACHINE: &str = "\\set id random(1, 100000)\nBEGIN;\nSELECT balance FROM accounts WHERE id = :id;
UPDATE accounts SET balance = balance + 1 WHERE id = :id;\nCOMMIT;";
const FAN_OUT: &str = "SELECT sum(balance) FROM tills";
const IN_STEPS: &str = "SELECT count(*) FROM tills WHERE balance >= (SELECT avg(balance) FROM tills)";
const DRAWN: &str = "\\set k random(1, 100000)\nINSERT INTO notes (author, body) VALUES (:k, 'x');";
const SUPPLIED: &str =
    "\\set k random(1, 100000)\n\\set id random(-900000000000000, -1)\nINSERT INTO notes VALUES (:id, :k, 'x');";
const COPIED_ROWS: usize = 300_000;

/// Each client has rows of its own, so none waits for another's.
fn transfer(from: i64, to: i64) -> String {
    let leg = |key| format!("UPDATE tills SET balance = balance + 1 WHERE id = {key} AND slot = :client_id;");
    format!("BEGIN;\n{}\n{}\nCOMMIT;", leg(from), leg(to))
}

struct Bench {
    /// The release's, and this build's.
    clusters: [Cluster; 2],
    folder: Scratch,
    rounds: usize,
    seconds: usize,
    clients: usize,
}

impl Bench {
    /// Runs these loads at once, each a name, pgbench's protocol and a script.
    async fn compare<const N: usize>(&self, loads: [(&str, &str, &str); N]) {
        let (clients, seconds) = (self.clients, self.seconds);
        let arguments = loads.map(|(name, protocol, script)| {
            let script = self.folder.write(&name.replace(' ', "-"), script);
            format!("-n -M {protocol} -c {clients} -T {seconds} -f {}", script.display())
        });
        let sample = async |side: usize| -> [f64; N] {
            let login = self.clusters[side].proxy_login();
            let reports = join_all(arguments.iter().map(|own| login.pgbench(own))).await;
            std::array::from_fn(|load| figure(&reports[load], "tps = "))
        };
        let [before, now] = interleaved(self.rounds, sample).await;
        for (((name, ..), before), now) in loads.iter().zip(before).zip(now) {
            print_line(name, before, now);
        }
    }

    async fn copy_with_ids(&self) {
        let data: String = (1..=COPIED_ROWS).map(|id| format!("{id}\t{}\tnote {id}\n", id % 5000)).collect();
        let script = Script::new().copy("COPY notes FROM STDIN", data.as_bytes().chunks(1 << 16));
        let sample = async |side: usize| -> [f64; 1] {
            run(&self.clusters[side].proxy().await, "TRUNCATE notes RESTART IDENTITY").await;
            let (mut session, start) = (self.clusters[side].proxy_login().raw().await, std::time::Instant::now());
            let transcript = session.play(&script).await;
            assert!(transcript.iter().any(|line| line.contains(&COPIED_ROWS.to_string())), "{transcript:?}");
            [COPIED_ROWS as f64 / start.elapsed().as_secs_f64()]
        };
        let [[before], [now]] = interleaved(self.rounds, sample).await;
        print_line("rows of a COPY that supplies ids", before, now);
        for cluster in &self.clusters {
            run(&cluster.proxy().await, "TRUNCATE notes RESTART IDENTITY").await;
        }
    }
}

fn print_line(name: &str, before: f64, now: f64) {
    println!("{name:<44}{before:>9.0}{now:>9.0}{:>7.2}", now / before);
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (machines, clients) = (Machines::private(4).await, setting("BENCH_CLIENTS", 8));
    let start = async |program| {
        let cluster = Cluster::builder().machines(machines.clone()).program(program).start().await;
        cluster.sharded("accounts", "id", "id bigint PRIMARY KEY, balance bigint").await;
        cluster.sharded("tills", "id", "id bigint, slot int, balance bigint, PRIMARY KEY (id, slot)").await;
        let client = cluster.proxy().await;
        run(&client, "INSERT INTO accounts SELECT n, 0 FROM generate_series(1, 100000) n").await;
        for key in cluster.keys::<4>().await {
            run(&client, &format!("INSERT INTO tills SELECT {key}, generate_series(0, {clients}), 0")).await;
        }
        run(&client, "VACUUM ANALYZE").await;
        cluster
    };
    let clusters = [start(released()).await, start(current()).await];
    let keys: [i64; 4] = clusters[0].keys().await;
    for index in 0..machines.count {
        machines.configure(index, &[("fsync", "on")]).await;
    }
    let (rounds, seconds) = (setting("BENCH_ROUNDS", 7), setting("BENCH_SECONDS", 2));
    let bench = Bench { clusters, folder: Scratch::create(), rounds, seconds, clients };

    print_hardware();
    println!("Medians of {rounds} rounds of {seconds} s, with {clients} clients for each line.\n");
    println!("{:<44}{:>9}{:>9}{:>7}", "per second", "release", "now", "ratio");
    let across = transfer(keys[1], keys[2]);
    if is_wanted("quiet") {
        bench.compare([("keyed reads, prepared", "prepared", KEYED_READ)]).await;
        bench.compare([("keyed reads, simple protocol", "simple", KEYED_READ)]).await;
        bench.compare([("transactions on one machine", "prepared", ONE_MACHINE)]).await;
        bench.compare([("fan-outs", "prepared", FAN_OUT)]).await;
        bench.compare([("fan-outs in two steps", "prepared", IN_STEPS)]).await;
    }
    if is_wanted("busy") {
        bench.compare([("commits on two machines", "prepared", &across)]).await;
        let commits = ("commits on two machines, beside fan-outs", "prepared", &*across);
        bench.compare([commits, ("fan-outs, beside those commits", "prepared", FAN_OUT)]).await;
    }
    if is_wanted("ids") {
        for cluster in &bench.clusters {
            cluster.sharded("notes", "author", "id bigserial PRIMARY KEY, author bigint, body text").await;
        }
        bench.copy_with_ids().await;
        bench.compare([("inserts that draw an id", "prepared", DRAWN)]).await;
        bench.compare([("inserts that supply an id", "prepared", SUPPLIED)]).await;
    }
    if is_wanted("outage") {
        machines.crash(3).await;
        let others = format!("{FAN_OUT} WHERE id IN ({}, {}, {})", keys[0], keys[1], keys[2]);
        let keyed = format!("{FAN_OUT} WHERE id = {}", keys[1]);
        let commits = ("one machine down: commits on two others", "prepared", &*across);
        let reads = ("one machine down: reads of the other three", "prepared", &*others);
        bench.compare([commits, reads, ("one machine down: keyed reads", "prepared", &keyed)]).await;
    }
}
