//! Typical reports over a shop, from one Postgres and from four through Keyway, at two sizes.
//!
//!     cargo bench --bench reports
//!
//! `BENCH_ROUNDS` and `BENCH_ORDERS` change the run. The smaller shop has a tenth of the orders.

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use common::*;
use futures::SinkExt;
use rand::prelude::*;
use support::*;
use tokio_postgres::Client;

/// Each has one right order of rows, so that the answers can be compared.
const REPORTS: [(&str, &str); 13] = [
    ("grand total", "SELECT count(*), sum(total), avg(total), max(placed) FROM orders"),
    ("group by day", "SELECT placed, count(*), sum(total) FROM orders GROUP BY placed ORDER BY placed"),
    ("group by enum", "SELECT status, count(*), avg(total) FROM orders GROUP BY status ORDER BY status"),
    ("group by collated text", "SELECT city, count(*), sum(total) FROM orders GROUP BY city ORDER BY city"),
    ("top orders", "SELECT user_id, id, total FROM orders ORDER BY total DESC, id LIMIT 10"),
    ("top users", "SELECT user_id, sum(total) FROM orders GROUP BY user_id ORDER BY 2 DESC, 1 LIMIT 10"),
    ("HAVING", "SELECT placed, sum(total) / count(*) FROM orders GROUP BY placed HAVING avg(total) > 250 ORDER BY 1"),
    ("count(DISTINCT)", "SELECT status, count(DISTINCT product_id) FROM orders GROUP BY status ORDER BY status"),
    (
        "join, reference",
        "SELECT p.category, sum(o.total) FROM orders o JOIN products p ON p.id = o.product_id GROUP BY 1 ORDER BY 1",
    ),
    (
        "join, co-located",
        "SELECT u.country, count(*), sum(o.total) FROM users u JOIN orders o ON o.user_id = u.id GROUP BY 1 ORDER BY 1",
    ),
    (
        "one user, not co-located",
        "SELECT o.id, o.total, s.carrier FROM orders o JOIN shipments s ON s.order_id = o.id \
         WHERE o.user_id = 42 ORDER BY o.id",
    ),
    ("above the average", "SELECT count(*), sum(total) FROM orders WHERE total > (SELECT avg(total) FROM orders)"),
    ("window", "SELECT placed, sum(sum(total)) OVER (ORDER BY placed) FROM orders GROUP BY placed ORDER BY placed"),
];

/// Users grow with the orders, so one user's share is the same at any size.
const ORDERS_PER_USER: usize = 10;
const PRODUCTS: usize = 200;
const STATUSES: [&str; 5] = ["placed", "paid", "shipped", "delivered", "cancelled"];
const CITIES: [&str; 8] = ["Århus", "amsterdam", "Berlin", "Évora", "Kyoto", "de Bilt", "Ōsaka", "Zürich"];
const COUNTRIES: [&str; 6] = ["BR", "DE", "IN", "JP", "KE", "US"];
/// A quick report is repeated for this long, and its mean is the round's sample.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(50);

struct Figures {
    strategy: String,
    /// In milliseconds.
    postgres: f64,
    keyway: f64,
    result_rows: usize,
    moved_rows: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (rounds, orders) = (setting("BENCH_ROUNDS", 7), setting("BENCH_ORDERS", 1_000_000));
    assert!(orders >= 10_000, "BENCH_ORDERS must be at least 10000");
    print_hardware();
    let (few, many) = (measure_shop(orders / 10, rounds).await, measure_shop(orders, rounds).await);

    println!("\nGrowth from {} orders to {orders}", orders / 10);
    println!("{:<26}{:>14}{:>13}{:>22}", "report", "Postgres time", "Keyway time", "rows moved");
    for ((name, _), (few, many)) in REPORTS.iter().zip(few.iter().zip(&many)) {
        let (postgres, keyway) = (many.postgres / few.postgres, many.keyway / few.keyway);
        let moved = format!("{} to {}", few.moved_rows, many.moved_rows);
        println!("{name:<26}{postgres:>13.1}x{keyway:>12.1}x{moved:>22}");
    }
    println!("\nRows moved is the growth of keyway_gathered_rows_total. Every answer was the same as one Postgres's.");
}

async fn measure_shop(orders: usize, rounds: usize) -> Vec<Figures> {
    let cluster = Cluster::new().await;
    let clients = [cluster.oracle().await, cluster.proxy().await];
    create(&cluster).await;
    tokio::join!(load(&clients[0], orders), load(&clients[1], orders));

    let show = async |name| value(&clients[0], &format!("SHOW {name}")).await;
    let (version, workers) = (show("server_version").await, show("max_parallel_workers_per_gather").await);
    println!("\n{orders} orders, medians of {rounds} rounds; Postgres {version}, up to {workers} parallel workers");
    let workers = value(&cluster.machine(0).await, "SHOW max_parallel_workers_per_gather").await;
    println!("Keyway has {} machines, each with up to {workers}", cluster.machines.count);
    println!(
        "{:<26}{:<9}{:>13}{:>12}{:>7}{:>13}{:>12}",
        "report", "strategy", "Postgres, ms", "Keyway, ms", "ratio", "result rows", "rows moved"
    );
    let mut all = Vec::new();
    for (name, sql) in REPORTS {
        let figures = measure(&cluster, &clients, sql, rounds).await;
        let Figures { strategy, postgres, keyway, result_rows, moved_rows } = &figures;
        let ratio = keyway / postgres;
        println!("{name:<26}{strategy:<9}{postgres:>13.2}{keyway:>12.2}{ratio:>7.2}{result_rows:>13}{moved_rows:>12}");
        all.push(figures);
    }
    all
}

/// `clients` are one Postgres's and Keyway's.
async fn measure(cluster: &Cluster, clients: &[Client; 2], sql: &str, rounds: usize) -> Figures {
    let route = rows(&clients[1], &format!("EXPLAIN (ROUTE) {sql}")).await;
    let strategy = route[0].split('|').next().unwrap().to_owned();

    // This first run also warms the caches on both sides.
    let (expected, before) = (rows(&clients[0], sql).await, gathered_rows(cluster).await);
    assert_eq!(rows(&clients[1], sql).await, expected, "{sql}");
    let moved_rows = gathered_rows(cluster).await - before;

    let mut samples: [Vec<f64>; 2] = Default::default();
    for index in (0..rounds).flat_map(|round| [round % 2, 1 - round % 2]) {
        let (start, mut runs) = (Instant::now(), 0);
        while start.elapsed() < SHORTEST_SAMPLE {
            assert_eq!(rows(&clients[index], sql).await, expected, "{sql}");
            runs += 1;
        }
        samples[index].push(start.elapsed().as_secs_f64() * 1e3 / f64::from(runs));
    }
    let [postgres, keyway] = samples.map(median);
    Figures { strategy, postgres, keyway, result_rows: expected.len(), moved_rows }
}

async fn gathered_rows(cluster: &Cluster) -> u64 {
    cluster.server.metric("keyway_gathered_rows_total").await as u64
}

async fn create(cluster: &Cluster) {
    cluster.both(&format!("CREATE TYPE order_status AS ENUM ('{}')", STATUSES.join("', '"))).await;
    cluster.reference("products", "id int PRIMARY KEY, category text NOT NULL").await;
    cluster.sharded("users", "id", "id bigint PRIMARY KEY, country text NOT NULL").await;
    let orders = "user_id bigint, id bigint, product_id int NOT NULL, status order_status NOT NULL, \
                  city text COLLATE \"en-x-icu\" NOT NULL, total numeric(10, 2) NOT NULL, placed date NOT NULL, \
                  PRIMARY KEY (user_id, id)";
    cluster.sharded("orders", "user_id", orders).await;
    cluster.sharded("shipments", "order_id", "order_id bigint PRIMARY KEY, carrier text NOT NULL").await;
}

async fn load(client: &Client, orders: usize) {
    copy(client, "products", PRODUCTS, |id, _| format!("{id}\tcategory {}\n", id % 20)).await;
    let users = orders / ORDERS_PER_USER;
    copy(client, "users", users, |id, random| format!("{id}\t{}\n", COUNTRIES.choose(random).unwrap())).await;
    let order = |id, random: &mut StdRng| {
        let (user, product) = (id % users, random.random_range(0..PRODUCTS));
        let (status, city) = (STATUSES.choose(random).unwrap(), CITIES.choose(random).unwrap());
        let (cents, month, day) =
            (random.random_range(0..50_000), random.random_range(1..=12), random.random_range(1..=28));
        format!("{user}\t{id}\t{product}\t{status}\t{city}\t{}.{:02}\t2025-{month}-{day}\n", cents / 100, cents % 100)
    };
    copy(client, "orders", orders, order).await;
    copy(client, "shipments", orders, |id, _| format!("{id}\tcarrier {}\n", id % 7)).await;
}

async fn copy(client: &Client, table: &str, count: usize, row: impl Fn(usize, &mut StdRng) -> String) {
    const BATCH: usize = 1000;
    let mut random = StdRng::seed_from_u64(1);
    let mut sink = pin!(client.copy_in(&format!("COPY {table} FROM STDIN")).await.unwrap());
    for first in (0..count).step_by(BATCH) {
        let batch: String = (first..count.min(first + BATCH)).map(|id| row(id, &mut random)).collect();
        sink.send(Bytes::from(batch)).await.unwrap();
    }
    assert_eq!(sink.finish().await.unwrap(), count as u64);
    client.batch_execute(&format!("VACUUM ANALYZE {table}")).await.unwrap();
}
