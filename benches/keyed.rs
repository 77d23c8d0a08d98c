//! `pgbench -S` straight to one Postgres, through PgBouncer to that one, and through Keyway to four. No TLS.
//!
//!     cargo bench --bench keyed
//!
//! `BENCH_ROUNDS`, `BENCH_SECONDS`, `BENCH_SCALE` and `BENCH_THREADS` (Keyway's) change the run.

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use common::*;
use nix::unistd::{Uid, User};
use support::*;

const CLIENTS: usize = 16;
const MODES: [&str; 3] = ["simple", "extended", "prepared"];
const KEYS: [(&str, &str); 4] = [("accounts", "aid"), ("history", "aid"), ("tellers", "tid"), ("branches", "bid")];

struct Sample {
    tps: f64,
    /// The proxy's CPU time for each query, in microseconds.
    cpu: Option<f64>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (rounds, seconds, scale) = (setting("BENCH_ROUNDS", 5), setting("BENCH_SECONDS", 5), setting("BENCH_SCALE", 4));
    // One thread, as PgBouncer has.
    let threads = setting("BENCH_THREADS", 1);
    let rules = KEYS.map(|(table, key)| format!("[[tables]]\nname = \"pgbench_{table}\"\nkey = \"{key}\"\n"));
    let cluster = Cluster::builder().setting(&format!("threads = {threads}")).config(&rules.concat()).start().await;
    let (direct, keyway) = (cluster.oracle_login(), cluster.proxy_login());
    for login in [&direct, &keyway] {
        login.pgbench(&format!("--initialize --quiet --scale {scale}")).await;
    }
    let bouncer = PgBouncer::start(&direct).await;

    print_hardware();
    println!("{}, Postgres {}", bouncer.version, value(&cluster.oracle().await, "SHOW server_version").await);
    println!("scale {scale}, {CLIENTS} clients, {threads} Keyway thread(s), medians of {rounds} rounds of {seconds} s");
    println!("In prepared mode PgBouncer pools by session; all else is pooled by transaction.\n");
    println!("{:<10}{:<11}{:>9}{:>18}", "mode", "through", "tps", "proxy µs/query");
    for mode in MODES {
        // Before 1.21, PgBouncer can't share a connection that has prepared statements.
        let pooled = bouncer.login(if mode == "prepared" { "session" } else { "transaction" });
        let targets = [
            ("direct", &direct, None),
            ("PgBouncer", &pooled, Some(bouncer.process.pid())),
            ("Keyway", &keyway, Some(cluster.server.pid())),
        ];
        for (_, login, pid) in targets {
            measure(login, pid, mode, 1).await;
        }
        // The targets take turns, in an order that rotates, so that drift falls on all alike.
        let mut samples: [Vec<Sample>; 3] = Default::default();
        for index in (0..rounds).flat_map(|round| (0..3).map(move |turn| (round + turn) % 3)) {
            let (_, login, pid) = targets[index];
            samples[index].push(measure(login, pid, mode, seconds).await);
        }
        let cpu = |index: usize| median(samples[index].iter().filter_map(|sample| sample.cpu));
        for (index, (name, _, pid)) in targets.into_iter().enumerate() {
            let tps = median(samples[index].iter().map(|sample| sample.tps));
            let cpu = pid.map_or("-".into(), |_| format!("{:.1}", cpu(index)));
            println!("{mode:<10}{name:<11}{tps:>9.0}{cpu:>18}");
        }
        println!("{mode:<10}Keyway's CPU is {:.2} times PgBouncer's\n", cpu(2) / cpu(1));
    }
}

async fn measure(login: &Login, proxy: Option<u32>, mode: &str, seconds: usize) -> Sample {
    let before = proxy.map(cpu_time);
    let report = login.pgbench(&format!("-S -n -c {CLIENTS} -j 2 -M {mode} -T {seconds}")).await;
    let spent = proxy.map(cpu_time).zip(before).map(|(after, before)| after - before);
    let figure = |label: &str| -> f64 {
        let rest = report.split_once(label).unwrap_or_else(|| panic!("no {label:?} in:\n{report}")).1;
        rest.split_whitespace().next().unwrap().parse().unwrap()
    };
    Sample { tps: figure("tps = "), cpu: spent.map(|spent| spent.as_secs_f64() * 1e6 / figure("actually processed: ")) }
}

struct PgBouncer {
    process: Process,
    version: String,
    ports: Ports,
    _folder: Scratch,
}

impl PgBouncer {
    async fn start(server: &Login) -> Self {
        let program = find_pgbouncer().unwrap_or_else(install_pgbouncer);
        let version = String::from_utf8(Command::new(&program).arg("--version").output().unwrap().stdout).unwrap();
        let (ports, folder) = (Ports::claim(), Scratch::create());
        let users = folder.write("users.txt", format!("\"{}\" \"{}\"\n", server.user, server.password));
        let target = format!("host=127.0.0.1 port={} dbname={}", server.port, server.database);
        let config = format!(
            "[databases]\ntransaction = {target} pool_mode=transaction\nsession = {target} pool_mode=session\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
             auth_type = scram-sha-256\nauth_file = {}\ndefault_pool_size = 50\nserver_tls_sslmode = disable\n\
             log_connections = 0\nlog_disconnections = 0\n",
            ports.first,
            users.display()
        );
        let mut command = Command::new(program);
        command.arg(folder.write("pgbouncer.ini", config));
        if Uid::effective().is_root() {
            let nobody = User::from_name("nobody").unwrap().expect("PgBouncer won't run as root");
            command.uid(nobody.uid.as_raw()).gid(nobody.gid.as_raw());
        }
        let process = Process::spawn(&mut command).listening(ports.first).await;
        Self { process, version: version.lines().next().unwrap().into(), ports, _folder: folder }
    }

    fn login(&self, pool_mode: &str) -> Login {
        Login::superuser(self.ports.first, pool_mode)
    }
}

fn find_pgbouncer() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    folders.map(|folder| folder.join("pgbouncer")).find(|program| program.is_file())
}

fn install_pgbouncer() -> PathBuf {
    let sudo = if Uid::effective().is_root() { "" } else { "sudo " };
    let install = format!("{sudo}apt-get update -qq; {sudo}apt-get install -y -qq pgbouncer");
    eprintln!("PgBouncer was not found. Installing it with `{install}`.");
    Command::new("sh").args(["-c", &install]).status().unwrap();
    find_pgbouncer().expect("install pgbouncer and run this again")
}
