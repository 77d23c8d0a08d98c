//! Deadlocks between machines end as they do within one Postgres.

use tokio_postgres::Client;

use crate::support::{Cluster, PATIENCE, eventually, run, value};

const WAITING: &str =
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";

/// A table with one row on each of the first three machines.
async fn accounts() -> (Cluster, [i64; 3]) {
    let cluster = Cluster::new().await;
    cluster.sharded("accounts", "id", "id int8 PRIMARY KEY, n int DEFAULT 0").await;
    let keys = cluster.keys().await;
    for key in keys {
        cluster.both(&format!("INSERT INTO accounts VALUES ({key})")).await;
    }
    (cluster, keys)
}

fn bump(key: i64) -> String {
    format!("UPDATE accounts SET n = n + 1 WHERE id = {key}")
}

async fn hold(client: &Client, key: i64) {
    run(client, "BEGIN").await;
    run(client, &bump(key)).await;
}

/// Updates one more row and ends the transaction. Returns the SQLSTATE.
async fn finish(client: &Client, key: i64) -> String {
    let outcome = tokio::time::timeout(PATIENCE, client.batch_execute(&bump(key))).await.expect("still waiting");
    run(client, "COMMIT").await;
    outcome.map_or_else(|error| error.code().unwrap().code().to_owned(), |()| "00000".to_owned())
}

#[tokio::test]
async fn the_younger_of_two_transactions_loses() {
    let (cluster, [a, b, _]) = accounts().await;
    let (older, younger) = (cluster.proxy().await, cluster.proxy().await);
    hold(&older, a).await;
    hold(&younger, b).await;
    let outcomes = tokio::join!(finish(&older, b), finish(&younger, a));
    assert_eq!(outcomes, ("00000".into(), "40P01".into()));
    assert_eq!(value(&younger, "SELECT sum(n) FROM accounts").await, "2");
}

#[tokio::test]
async fn a_cycle_through_two_proxies_loses_one_transaction() {
    let (cluster, [a, b, c]) = accounts().await;
    let other = cluster.another_proxy(&[]).await;
    let clients = [cluster.proxy().await, other.login().connect().await, cluster.proxy().await];
    for (client, key) in clients.iter().zip([a, b, c]) {
        hold(client, key).await;
    }
    let outcomes = tokio::join!(finish(&clients[0], b), finish(&clients[1], c), finish(&clients[2], a));
    assert_eq!(outcomes, ("00000".into(), "00000".into(), "40P01".into()));
}

#[tokio::test]
async fn a_long_wait_is_not_a_deadlock() {
    let (cluster, [a, b, _]) = accounts().await;
    let (holder, waiter) = (cluster.proxy().await, cluster.proxy().await);
    hold(&holder, b).await;
    hold(&waiter, a).await;
    let release = async {
        eventually(&cluster.machine(1).await, WAITING, "1").await;
        // The detector publishes the waiter at each look. Let it take three.
        let home = cluster.machine(0).await;
        for _ in 0..3 {
            run(&home, "DELETE FROM keyway.waiting").await;
            eventually(&home, "SELECT count(*) FROM keyway.waiting", "1").await;
        }
        run(&holder, "COMMIT").await;
    };
    assert_eq!(tokio::join!(finish(&waiter, b), release).0, "00000");
}

/// Each wants the connection that the other would hold, were it not for the permits.
#[tokio::test]
async fn transactions_do_not_wait_for_each_others_connections() {
    let cluster = Cluster::builder().one_connection().start().await;
    cluster.sharded("accounts", "id", "id int8 PRIMARY KEY, n int DEFAULT 0").await;
    let [a, b] = cluster.keys().await;
    cluster.both(&format!("INSERT INTO accounts VALUES ({a}), ({b})")).await;
    let repeat = async |first, second| {
        let client = cluster.proxy().await;
        for _ in 0..10 {
            hold(&client, first).await;
            assert_eq!(finish(&client, second).await, "00000");
        }
    };
    tokio::join!(repeat(a, b), repeat(b, a));
    assert_eq!(value(&cluster.proxy().await, "SELECT sum(n) FROM accounts").await, "40");
}
