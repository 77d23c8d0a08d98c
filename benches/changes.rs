//! The change stream: how fast a consumer gets a backlog from one Postgres, and from Keyway in front of four. Then Keyway's lag
//! under half the load that its stream can carry, and its memory while a consumer reads nothing.
//!
//!     cargo bench --bench changes
//!
//! `BENCH_ROUNDS`, `BENCH_TRANSACTIONS` and `BENCH_SECONDS` change the run.

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use std::time::{Instant, SystemTime};

use common::*;
use support::*;

const SCHEMA: &str =
    "CREATE TABLE events (owner bigint, number int, body text); CREATE PUBLICATION feed FOR TABLE events";
/// From 1970 to 2000.
const EPOCH_SECONDS: f64 = 946_684_800.0;
const START: &str = "START_REPLICATION SLOT own LOGICAL 0/0 (proto_version '1', publication_names 'feed')";
const CLIENTS: usize = 4;

/// A replication connection with a new slot.
async fn consumer(login: &Login) -> Raw {
    let mut session = login.raw_with(&[("replication", "database")]).await;
    session.play(&Script::queries(["CREATE_REPLICATION_SLOT own LOGICAL pgoutput NOEXPORT_SNAPSHOT"])).await;
    session
}

/// Reads so many inserts. Gives the seconds that it took, and each transaction's lag.
async fn consume(mut session: Raw, inserts: usize) -> (f64, Vec<f64>) {
    let (start, mut seen, mut lags) = (Instant::now(), 0, Vec::new());
    session.play(&Script::new().send_query(START).until(b'W')).await;
    loop {
        let (tag, body) = session.frame().await.unwrap();
        assert_eq!(tag, b'd', "{body:?}");
        match body.get(25) {
            Some(b'I') => seen += 1,
            Some(b'C') => {
                let committed = i64::from_be_bytes(body[43..51].try_into().unwrap()) as f64 / 1e6 + EPOCH_SECONDS;
                lags.push(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() - committed);
                if seen >= inserts {
                    break;
                }
            }
            _ => {}
        }
    }
    let seconds = start.elapsed().as_secs_f64();
    assert_eq!(seen, inserts);
    session.play(&Script::new().copy_done().until_ready()).await;
    session.play(&Script::queries(["DROP_REPLICATION_SLOT own WAIT", "TRUNCATE events"])).await;
    (seconds, lags)
}

/// It comes first, while the allocator has no spare memory.
async fn stall(cluster: &Cluster) {
    const ROWS: usize = 400_000;
    let (mut session, client) = (consumer(&cluster.proxy_login()).await, cluster.proxy().await);
    let fill =
        |owner| format!("INSERT INTO events SELECT {owner}, n, repeat('x', 1000) FROM generate_series(1, 200) n");
    run(&client, &fill(0)).await;
    let before = memory(cluster.server.pid(), "VmRSS");
    session.play(&Script::new().send_query(START).until(b'W')).await;
    for owner in 1..ROWS / 200 {
        run(&client, &fill(owner)).await;
    }
    let growth = memory(cluster.server.pid(), "VmRSS") - before;
    println!("A consumer that is {} MB behind takes {growth:.0} MiB in the proxy.", ROWS / 1000);
    session.play(&Script::new().copy_done().until_ready()).await;
    consume(session, ROWS).await;
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (rounds, most, seconds) =
        (setting("BENCH_ROUNDS", 3), setting("BENCH_TRANSACTIONS", 20_000), setting("BENCH_SECONDS", 5));
    let cluster =
        Cluster::builder().machines(Machines::private(4).await).own_oracle().setting("threads = 1").start().await;
    run(&cluster.proxy().await, "SELECT keyway.shard_table('events', 'owner')").await;
    let (logins, folder) = ([cluster.oracle_login(), cluster.proxy_login()], Scratch::create());
    for login in &logins {
        run(&login.connect().await, SCHEMA).await;
    }
    print_hardware();
    stall(&cluster).await;
    println!(
        "{:<22}{:>12}{:>12}{:>7}{:>12}{:>14}{:>12}",
        "changes a second", "Postgres", "Keyway", "ratio", "load", "median lag ms", "longest ms"
    );
    for (shape, rows, owners, share) in
        [("1 row", 1, 1, 1), ("100 rows of one key", 100, 1, 10), ("8 rows of 8 keys", 8, 8, 10)]
    {
        let values = (0..rows)
            .map(|row| format!("(:owner{}, {row}, '{}')", row % owners, "x".repeat(80)))
            .collect::<Vec<_>>()
            .join(", ");
        let draws: String = (0..owners).map(|owner| format!("\\set owner{owner} random(1, 1000000)\n")).collect();
        let script = folder.path().join("script.sql");
        std::fs::write(&script, format!("{draws}INSERT INTO events VALUES {values}")).unwrap();
        let write = async |side: usize, each: usize, pace: &str| {
            figure(
                &logins[side]
                    .pgbench(&format!("-n -M prepared -c {CLIENTS} -t {each} -f {}{pace}", script.display()))
                    .await,
                "tps = ",
            )
        };
        let each = most / share / CLIENTS;
        let [[postgres], [keyway]] = interleaved(rounds, async |side| {
            let (session, inserts) = (consumer(&logins[side]).await, each * CLIENTS * rows);
            write(side, each, "").await;
            [inserts as f64 / consume(session, inserts).await.0]
        })
        .await;
        // The writers may be unable to reach that.
        let rate = (keyway as usize / 2 / rows).min(write(1, each, "").await as usize);
        let (session, each, pace) = (consumer(&logins[1]).await, rate * seconds / CLIENTS, format!(" -R {rate}"));
        let (tps, (_, lags)) = tokio::join!(write(1, each, &pace), consume(session, each * CLIENTS * rows));
        let (load, longest) = (tps * rows as f64, 1e3 * lags.iter().copied().fold(0.0, f64::max));
        println!(
            "{shape:<22}{postgres:>12.0}{keyway:>12.0}{:>7.2}{load:>12.0}{:>14.0}{longest:>12.0}",
            keyway / postgres,
            1e3 * median(lags)
        );
    }
}
