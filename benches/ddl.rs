//! DDL among 100 and among 5,000 tables or partitions, and a migration of 200 statements against one Postgres.
//!
//!     cargo bench --bench ddl [-- tables partitions]
//!
//! `BENCH_TABLES` and `BENCH_ROUNDS` change the run.

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use std::time::Instant;

use common::*;
use support::*;
use tokio_postgres::Client;

const COLUMNS: &str = "(id bigserial PRIMARY KEY, tenant int8 NOT NULL, at timestamptz DEFAULT now())";
const PARENT: &str = "CREATE TABLE events (tenant int8, day int, PRIMARY KEY (tenant, day)) PARTITION BY LIST (day)";
const ALTER: &str = "ALTER TABLE t0 ADD n int; ALTER TABLE t0 DROP n";
const PARTITION: &str = "CREATE TABLE fresh PARTITION OF events FOR VALUES IN (0); DROP TABLE fresh";

/// Milliseconds for these statements, each sent by itself.
async fn time(client: &Client, statements: &str) -> f64 {
    let began = Instant::now();
    for sql in statements.split(';') {
        run(client, sql).await;
    }
    began.elapsed().as_secs_f64() * 1e3
}

async fn furnished(kind: &str, count: usize) -> Cluster {
    let cluster = Cluster::new().await;
    let client = cluster.proxy().await;
    run(&client, &format!("SELECT keyway.shard_table('t0', 'tenant'); CREATE TABLE t0 {COLUMNS}")).await;
    run(&client, &format!("SELECT keyway.shard_table('events', 'tenant'); {PARENT}")).await;
    // Straight on the machines, which is quicker.
    for batch in (1..count).collect::<Vec<_>>().chunks(250) {
        let create = |n| match kind {
            "tables" => format!("CREATE TABLE t{n} {COLUMNS};"),
            _ => format!("CREATE TABLE t{n} PARTITION OF events FOR VALUES IN ({n});"),
        };
        let creates: String = batch.iter().map(create).collect();
        for machine in 0..cluster.machines.count {
            run(&cluster.machine(machine).await, &creates).await;
        }
        let rules = match kind {
            "tables" => batch.iter().map(|n| format!("keyway.shard_table('t{n}', 'tenant')")).collect(),
            _ => vec!["keyway.shard_table('events', 'tenant')".to_owned()],
        };
        run(&client, &format!("SELECT {}", rules.join(", "))).await;
    }
    run(&client, "ANALYZE").await;
    cluster
}

fn migration(round: usize) -> String {
    let table = |n| {
        let name = format!("m{round}_{n}");
        format!(
            "CREATE TABLE {name} {COLUMNS}; ALTER TABLE {name} ADD note text; CREATE INDEX ON {name} (tenant, at);
             ALTER TABLE {name} ALTER note SET NOT NULL"
        )
    };
    (0..50).map(table).collect::<Vec<_>>().join(";")
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (rounds, many) = (setting("BENCH_ROUNDS", 15), setting("BENCH_TABLES", 5000));
    print_hardware();
    println!("four machines; milliseconds, as medians of {rounds} rounds");
    for kind in ["tables", "partitions"].into_iter().filter(|kind| is_wanted(kind)) {
        let clusters = [furnished(kind, 100).await, furnished(kind, many).await];
        let clients = [clusters[0].proxy().await, clusters[1].proxy().await];
        for (name, pair) in [("add or drop a column", ALTER), ("create or drop a partition", PARTITION)] {
            let [[few], [more]] = interleaved(rounds, async |side| [time(&clients[side], pair).await / 2.0]).await;
            println!("{name}: {few:.1} among 100 {kind}, {more:.1} among {many}, {:.2} times", more / few);
        }
        let oracle = clusters[1].oracle().await;
        for (round, (name, begin, end)) in
            [("in autocommit", "", ""), ("in a transaction", "BEGIN;", ";COMMIT")].into_iter().enumerate()
        {
            for n in 0..50 {
                run(&clients[1], &format!("SELECT keyway.shard_table('m{round}_{n}', 'tenant')")).await;
            }
            let script = format!("{begin}{}{end}", migration(round));
            let (alone, keyway) = (time(&oracle, &script).await, time(&clients[1], &script).await);
            println!(
                "200 statements {name}: {alone:.0} on one Postgres, {keyway:.0} here, {:.1} times",
                keyway / alone
            );
        }
    }
}
