//! Ten minutes of mixed traffic, with clients that come, go and vanish, ever new statements, moves, reloads
//! and scrapes. The proxy's memory and open files should stay level.
//!
//!     cargo bench --bench soak
//!
//! `BENCH_SECONDS` changes the run.

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use std::time::Duration;

use common::*;
use nix::sys::signal::Signal;
use support::*;
use tokio::time::sleep;

const SAMPLES: u32 = 10;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let length = Duration::from_secs(setting("BENCH_SECONDS", 600) as u64);
    let cluster = Cluster::builder().config("[pool]\nsize = 8\n[limits]\nplan_cache_size = \"8MiB\"").start().await;
    let (login, pid) = (cluster.proxy_login(), cluster.server.pid());
    let mut load =
        cluster.spawn(&["bench", "--url", &login.url(), "--duration", "1d", "--rate", "1000", "--skew", "zipf"], &[]);
    wait_until("the load runs", async || load.output().contains("running")).await;

    let visitors = async {
        for visit in 0.. {
            let mut client = login.raw().await;
            for turn in 0..20 {
                let keys: Vec<String> = (0..=(visit + turn) % 200).map(|key| (key * 7 + visit).to_string()).collect();
                let sql = format!(
                    "SELECT count(*) AS n_{visit}_{turn} FROM keyway_bench.users WHERE id IN ({})",
                    keys.join(",")
                );
                client
                    .play(&Script::new().parse(&format!("s{turn}"), &sql, &[]).call(&format!("s{turn}"), &[]).sync())
                    .await;
            }
            client.query("SELECT 1 / 0").await;
            client.play(&Script::new().send_query("BEGIN; SELECT * FROM keyway_bench.users").until(b'D')).await;
            sleep(Duration::from_millis(100)).await;
        }
    };
    let operator = async {
        for target in ["m2", "m1"].into_iter().cycle() {
            let moved = cluster.command(&["move", "--shards", "0-63", "--to", target]).await;
            assert!(moved.status.success(), "{}", moved.output());
            nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.cast_signed()), Signal::SIGHUP).unwrap();
            for path in ["/metrics", "/"] {
                assert!(cluster.server.get(path, Some((SUPERUSER, PASSWORD))).await.contains("200 OK"));
                sleep(Duration::from_secs(5)).await;
            }
        }
    };
    let samples = async {
        print_hardware();
        println!("seconds  resident MiB  open files");
        for sample in 1..=SAMPLES {
            sleep(length / SAMPLES).await;
            let files = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
            println!("{:>7}{:>14.1}{files:>12}", (length * sample / SAMPLES).as_secs(), memory(pid, "VmRSS"));
        }
    };
    tokio::select! {
        () = samples => {}
        _ = async { tokio::join!(visitors, operator) } => {}
    }
    let status = load.stop(Signal::SIGINT).await;
    println!("\n{}", load.output());
    assert!(status.success());
}
