//! What a keyed query costs: `pgbench -S` straight to one Postgres, through PgBouncer to that one, and
//! through Keyway to four. No TLS.
//!
//!     cargo bench --bench keyed [-- cpu latency options machines clients memory]
//!
//! `BENCH_ROUNDS`, `BENCH_SECONDS`, `BENCH_SCALE` and `BENCH_THREADS` (Keyway's) change the run.

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use std::slice::from_ref;

use common::*;
use futures::{StreamExt, stream};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use support::*;

const CLIENTS: usize = 16;
const IDLE_CLIENTS: usize = 10_000;
const MODES: [&str; 3] = ["simple", "extended", "prepared"];

/// A login, and the process of the proxy behind it.
type Side = (Login, Option<u32>);

struct Bench {
    cluster: Cluster,
    bouncer: PgBouncer,
    rounds: usize,
    seconds: usize,
    initialize: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let (rounds, seconds, scale) =
        (setting("BENCH_ROUNDS", 15), setting("BENCH_SECONDS", 1), setting("BENCH_SCALE", 4));
    // One thread, as PgBouncer has.
    let threads = setting("BENCH_THREADS", 1);
    let cluster = Cluster::builder().setting(&format!("threads = {threads}")).config(&pgbench_rules()).start().await;
    let initialize = format!("--initialize --quiet --scale {scale}");
    for login in [cluster.oracle_login(), cluster.proxy_login()] {
        login.pgbench(&initialize).await;
    }
    let bouncer = PgBouncer::start(&[cluster.oracle_login()]).await;
    print_hardware();
    println!("{}, Postgres {}", bouncer.version, value(&cluster.oracle().await, "SHOW server_version").await);
    println!("scale {scale}, {threads} Keyway thread(s), medians of {rounds} rounds of {seconds} s");

    let mut bench = Bench { cluster, bouncer, rounds, seconds, initialize };
    if is_wanted("cpu") {
        bench.cpu().await;
    }
    if is_wanted("latency") {
        bench.latency().await;
    }
    if is_wanted("options") {
        bench.options().await;
    }
    if is_wanted("clients") {
        bench.clients().await;
    }
    if is_wanted("machines") {
        bench.machines().await;
    }
    if is_wanted("memory") {
        bench.memory().await;
    }
}

/// Before 1.21, PgBouncer can't share a connection that has prepared statements.
fn pool_mode(mode: &str) -> &'static str {
    if mode == "prepared" { "session" } else { "transaction" }
}

fn cpu_micros(proxy: Option<u32>) -> f64 {
    proxy.map_or(0.0, |pid| cpu_time(pid).as_secs_f64() * 1e6)
}

fn print_latency_heading(subject: &str) {
    println!("\nOne client, {subject}: the µs that are added, their ratio, and the proxy's CPU µs");
    println!("mode      straight µs{:>20}{:>20}{:>20}", "PgBouncer", "Keyway", "busy_poll = true");
}

fn print_latencies(mode: &str, [[straight, _], proxies @ ..]: [[f64; 2]; 4]) {
    let added = |tps: f64| 1e6 / tps - 1e6 / straight;
    let ratio = |tps: f64| added(tps) / added(proxies[0][0]);
    let cells = proxies.map(|[tps, cpu]| format!("{:>8.1}{:>6.2}{cpu:>6.1}", added(tps), ratio(tps)));
    println!("{mode:<10}{:>11.1}{}", 1e6 / straight, cells.concat());
}

/// Gives queries a second, their number, and the proxy's CPU time for all in microseconds.
async fn run_pgbench((login, proxy): &Side, options: &str) -> [f64; 3] {
    let before = cpu_micros(*proxy);
    let report = login.pgbench(&format!("-n -j 2 {options}")).await;
    [figure(&report, "tps = "), figure(&report, "actually processed: "), cpu_micros(*proxy) - before]
}

/// Gives queries a second, and the proxy's CPU time for each in microseconds. A run of one query for each client is
/// subtracted, so that logging in doesn't count.
async fn net_of_logins(side: &Side, options: &str, length: &str) -> [f64; 2] {
    let [_, few, logins] = run_pgbench(side, &format!("{options} -t 1")).await;
    let [tps, many, all] = run_pgbench(side, &format!("{options} {length}")).await;
    [tps, (all - logins) / (many - few)]
}

impl Bench {
    async fn measure(&self, side: &Side, mode: &str) -> [f64; 2] {
        net_of_logins(side, &format!("-S -c {CLIENTS} -M {mode}"), &format!("-T {}", self.seconds)).await
    }

    fn keyway(&self) -> Side {
        (self.cluster.proxy_login(), Some(self.cluster.server.pid()))
    }

    fn straight(&self) -> Side {
        (self.cluster.oracle_login(), None)
    }

    fn pooled(&self, mode: &str) -> Side {
        (self.bouncer.login(0, pool_mode(mode)), Some(self.bouncer.process.pid()))
    }

    async fn cpu(&self) {
        println!(
            "\n{CLIENTS} clients. In prepared mode PgBouncer pools by session; all else is pooled by transaction."
        );
        println!("mode      straight tps  PgBouncer tps  Keyway tps  PgBouncer µs  Keyway µs  ratio");
        for mode in MODES {
            let sides = [self.straight(), self.pooled(mode), self.keyway()];
            let sample = async |side: usize| self.measure(&sides[side], mode).await;
            let [[straight, _], [pooled, pooler], [sharded, keyway]] = interleaved(self.rounds, sample).await;
            let ratio = keyway / pooler;
            println!("{mode:<10}{straight:>12.0}{pooled:>15.0}{sharded:>12.0}{pooler:>14.1}{keyway:>11.1}{ratio:>7.2}");
        }
    }

    /// Another proxy on the same machines, with lines put before and after its config.
    async fn variant(&self, before: &str, after: &str) -> (Proxy, Side) {
        let config = std::fs::read_to_string(self.cluster.config_path()).unwrap();
        self.proxy(&format!("{before}\n{config}\n{after}")).await
    }

    async fn proxy(&self, config: &str) -> (Proxy, Side) {
        let folder = Scratch::create();
        let proxy = Proxy::start(&folder.write("keyway.toml", config), &self.cluster.database, Vec::new()).await;
        let side = (proxy.login(), Some(proxy.pid()));
        (proxy, side)
    }

    async fn latency(&self) {
        let (_proxy, polling) = self.variant("busy_poll = true", "").await;
        self.latency_on_same_machines(&polling).await;
        // Here Keyway's four servers take turns, and so run from colder caches than PgBouncer's one.
        print_latency_heading("pgbench, with Keyway on four machines and the others on one");
        for mode in MODES {
            let sides = [self.straight(), self.pooled(mode), self.keyway(), polling.clone()];
            let (options, length) = (format!("-S -M {mode}"), format!("-T {}", self.seconds));
            let sample = async |side: usize| net_of_logins(&sides[side], &options, &length).await;
            print_latencies(mode, interleaved(self.rounds.div_ceil(3), sample).await);
        }
    }

    /// Postgres does the same work on every side, since without Keyway the client chooses the machine.
    async fn latency_on_same_machines(&self, polling: &Side) {
        let machines = [0, 1, 2, 3].map(|machine| self.cluster.machine_login(machine));
        let (keys, bouncer) = (find_keys(&machines).await, PgBouncer::start(&machines).await);
        let (keyway, count) = (self.keyway(), self.seconds * 5000);
        let proxies = [None, Some(bouncer.process.pid()), keyway.1, polling.1];
        print_latency_heading("all on the same four machines");
        for mode in MODES {
            let pools = [0, 1, 2, 3].map(|machine| bouncer.login(machine, pool_mode(mode)));
            let mut readers = Vec::new();
            for logins in [&machines, &pools, from_ref(&keyway.0), from_ref(&polling.0)] {
                readers.push(KeyReader::connect(logins, mode).await);
            }
            let sample = async |side: usize| {
                let before = cpu_micros(proxies[side]);
                let tps = readers[side].read(&keys, count).await;
                [tps, (cpu_micros(proxies[side]) - before) / count as f64]
            };
            print_latencies(mode, interleaved(self.rounds, sample).await);
        }
    }

    /// What pipelining and batching save, and what counting costs.
    async fn options(&self) {
        let (_first, alone) = self.variant("pipeline_reads = false", "").await;
        let (_second, unbatched) = self.variant("io_uring = false", "").await;
        let (_third, uncounted) = self.variant("", "[activity]\ntrack = false").await;
        let names = ["PgBouncer", "Keyway", "without pipeline_reads", "without io_uring", "without activity.track"];
        let sides = [self.pooled("simple"), self.keyway(), alone, unbatched, uncounted];
        let sample = async |side: usize| self.measure(&sides[side], "simple").await;
        let figures = interleaved::<5, 2>(self.rounds, sample).await;
        println!("\n{:<24}    tps  CPU µs  ratio", "simple");
        for (name, [tps, cpu]) in names.into_iter().zip(figures) {
            println!("{name:<24}{tps:>7.0}{cpu:>8.1}{:>7.2}", cpu / figures[0][1]);
        }
    }

    /// Each side has its number of clients, who share the queries. A time limit might pass before so many have logged in.
    async fn cpu_with_clients(&self, sides: [(Side, usize); 2], rounds: usize, queries: usize) -> [f64; 2] {
        let sample = async |side: usize| {
            let (side, clients) = &sides[side];
            net_of_logins(side, &format!("-S -c {clients}"), &format!("-t {}", self.seconds * queries / clients)).await
        };
        interleaved(rounds, sample).await.map(|[_, cpu]| cpu)
    }

    /// PgBouncer shows how much of the growth is the kernel's.
    async fn clients(&self) {
        println!("\nCPU µs a query  100 clients  1,000 clients  ratio");
        for (name, side) in [("PgBouncer", self.pooled("simple")), ("Keyway", self.keyway())] {
            let sides = [100, 1000].map(|clients| (side.clone(), clients));
            let [few, many] = self.cpu_with_clients(sides, self.rounds.div_ceil(2), 50_000).await;
            println!("{name:<16}{few:>11.1}{many:>15.1}{:>7.2}", many / few);
        }
    }

    /// The 32 machines are eight databases on each of the four servers.
    async fn machines(&self) {
        let servers = &self.cluster.machines;
        let own = std::fs::read_to_string(self.cluster.config_path()).unwrap();
        let mut config = own[..own.find("[[machines]]").unwrap()].to_owned() + &pgbench_rules();
        for machine in 0..32 {
            run(&servers.login(machine % 4).connect().await, &format!("CREATE DATABASE part_{machine}")).await;
            let url = format!("postgres://127.0.0.1:{}/part_{machine}", servers.port(machine % 4));
            config += &format!("[[machines]]\nname = \"m{machine}\"\nurl = \"{url}\"\n");
        }
        let (_first, wide) = self.proxy(&config).await;
        wide.0.pgbench(&self.initialize).await;
        println!("\nCPU µs a query           4 machines  32 machines  ratio");
        for clients in [4, CLIENTS, 48] {
            let sides = [(self.keyway(), clients), (wide.clone(), clients)];
            self.compare_widths(&format!("{clients} clients"), sides).await;
        }
        // Reads share requests less often the fewer clients a machine has. These two leave that effect out.
        self.compare_widths("4 clients a machine", [(self.keyway(), 4 * 4), (wide, 4 * 32)]).await;
        let (_second, narrow) = self.variant("pipeline_reads = false", "").await;
        let (_third, wide) = self.proxy(&format!("pipeline_reads = false\n{config}")).await;
        self.compare_widths("without pipeline_reads", [(narrow, CLIENTS), (wide, CLIENTS)]).await;
    }

    async fn compare_widths(&self, name: &str, sides: [(Side, usize); 2]) {
        let [few, many] = self.cpu_with_clients(sides, self.rounds, 12_800).await;
        println!("{name:<24}{few:>11.1}{many:>13.1}{:>7.2}", many / few);
    }

    /// Each client runs one keyed query, and then stays silent.
    async fn memory(&mut self) {
        // Memory that earlier clients left with the allocator would hide what these need.
        self.cluster.server.restart().await;
        println!("\nResident KiB for each of {IDLE_CLIENTS} idle clients");
        for (name, (login, pid)) in [("PgBouncer", self.pooled("simple")), ("Keyway", self.keyway())] {
            let open = async |key: usize| {
                let client = login.connect().await;
                run(&client, &format!("SELECT abalance FROM pgbench_accounts WHERE aid = {key}")).await;
                client
            };
            let _first: Vec<_> = stream::iter(0..100).map(open).buffered(8).collect().await;
            let before = memory(pid.unwrap(), "VmRSS");
            let _rest: Vec<_> = stream::iter(0..IDLE_CLIENTS).map(open).buffered(8).collect().await;
            println!("{name:<10}{:>6.2}", (memory(pid.unwrap(), "VmRSS") - before) * 1024.0 / IDLE_CLIENTS as f64);
        }
    }
}
