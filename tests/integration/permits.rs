//! How many transactions a proxy keeps open, and that they never wait for each other's connections in a ring.

use futures::future::join_all;
use tokio_postgres::Client;

use crate::fixtures::*;
use crate::support::*;

/// On each machine, two connections go with permits for it alone, and one with the permit for all machines.
const TWO_AND_ONE: &str = "size = 3\nsingle_machine_share = \"70%\"";
const ONE_AND_ONE: &str = "size = 2\nsingle_machine_share = \"50%\"\nwait_timeout = \"2s\"";

async fn logs(pool: &str) -> (Cluster, [i64; 4]) {
    let pool = format!("[pool]\n{pool}\n[activity]\ninterval = \"100ms\"");
    let (cluster, keys) = items(Cluster::builder().setting("threads = 1").config(&pool)).await;
    cluster.sharded("log", "key", "key bigint").await;
    (cluster, keys)
}

fn append(key: i64) -> String {
    format!("INSERT INTO log VALUES ({key})")
}

async fn open(cluster: &Cluster, sql: &str) -> Client {
    let client = cluster.proxy().await;
    run(&client, &format!("BEGIN; {sql}")).await;
    client
}

#[tokio::test]
async fn by_default_a_pools_size_of_transactions_can_each_have_every_machine() {
    let (cluster, [a, b, c, _]) = logs("size = 2\nwait_timeout = \"2s\"").await;
    let both = [open(&cluster, &append(a)).await, open(&cluster, &append(b)).await];
    let third = cluster.proxy().await;
    assert_eq!(sqlstate(&third, &format!("BEGIN; {}", append(c))).await, "53300");
    for client in &both {
        assert_eq!(value(client, "SELECT count(*) FROM log").await, "1");
    }
}

#[tokio::test]
async fn each_machine_adds_room_for_transactions_and_all_of_them_can_go_on_to_others() {
    let (cluster, keys) = logs(TWO_AND_ONE).await;
    let mut clients = Vec::new();
    for key in keys.iter().chain(&keys) {
        clients.push(open(&cluster, &append(*key)).await);
    }
    let (watcher, late) = (cluster.proxy().await, cluster.proxy().await);
    assert_eq!(value(&watcher, "SELECT count(*) FROM items").await, "100");

    let ninth = format!("BEGIN; {}; COMMIT", append(keys[1]));
    tokio::join!(run(&late, &ninth), async {
        eventually(&watcher, "SELECT busy, waiting FROM keyway.pools WHERE machine = 'm2'", "2|1").await;
        let go_on = async |(at, client): (usize, &Client)| {
            run(client, &format!("{}; {}; COMMIT", append(keys[(at + 1) % 4]), append(keys[(at + 3) % 4]))).await;
        };
        join_all(clients.iter().enumerate().map(go_on)).await;
    });
    assert_eq!(value(&watcher, "SELECT count(*) FROM log").await, "25");
}

#[tokio::test]
async fn a_lock_holder_goes_on_while_its_waiter_has_the_permit_for_all_machines() {
    let (cluster, [_, b, c, _]) = logs(TWO_AND_ONE).await;
    let holder = open(&cluster, &format!("UPDATE items SET note = 'first' WHERE id = {b}")).await;
    let others = [open(&cluster, &append(c)).await, open(&cluster, &append(c)).await];
    let (waiter, watcher) = (cluster.proxy().await, cluster.proxy().await);
    let (on_c, goes_on) =
        ("SELECT busy, waiting FROM keyway.pools WHERE machine = 'm3'", format!("{}; COMMIT", append(c)));
    tokio::join!(run(&waiter, "UPDATE items SET note = note || ', second'"), async {
        eventually(&watcher, on_c, "3|0").await;
        tokio::join!(run(&holder, &goes_on), async {
            eventually(&watcher, on_c, "3|1").await;
            run(&others[0], "COMMIT").await;
        });
    });
    assert_eq!(value(&watcher, &format!("SELECT note FROM items WHERE id = {b}")).await, "first, second");
}

#[tokio::test]
async fn the_holder_of_a_sessions_lock_starts_a_transaction_on_a_full_machine() {
    let (cluster, [_, b, ..]) = logs(ONE_AND_ONE).await;
    let holder = cluster.proxy().await;
    run(&holder, "SELECT pg_advisory_lock(1)").await;
    let _other = open(&cluster, &append(b)).await;
    run(&holder, &format!("BEGIN; {}; COMMIT", append(b))).await;
    assert_eq!(value(&holder, "SELECT count(*) FROM log").await, "1");
}

#[tokio::test]
async fn what_any_machine_can_do_goes_to_one_with_room() {
    let (cluster, [a, b, ..]) = logs(ONE_AND_ONE).await;
    let _on_home = open(&cluster, &append(a)).await;
    let mut clients = Vec::new();
    for _ in 0..3 {
        clients.push(open(&cluster, "SET LOCAL app.tenant = '7'; SELECT 1").await);
    }
    let tenant = format!("SELECT current_setting('app.tenant') FROM items WHERE id = {b}");
    assert_eq!(value(&clients[2], &tenant).await, "7");
}

#[tokio::test]
async fn a_permit_comes_back_however_its_connection_leaves() {
    let (cluster, [a, b, ..]) = logs(ONE_AND_ONE).await;
    let next = cluster.proxy().await;
    let gets_in = async |key| run(&next, &format!("BEGIN; {}; COMMIT", append(key))).await;

    let holder = open(&cluster, &append(b)).await;
    assert_eq!(sqlstate(&next, &format!("BEGIN; {}", append(b))).await, "53300");
    run(&next, "ROLLBACK").await;
    gets_in(a).await;
    assert_eq!(sqlstate(&holder, "SELECT 1 / 0").await, "22012");
    gets_in(b).await;

    drop(open(&cluster, &append(b)).await);
    gets_in(b).await;

    let _pinned = open(&cluster, &format!("{}; SELECT pg_advisory_lock(1)", append(a))).await;
    gets_in(a).await;

    let everywhere = open(&cluster, &format!("{}; SELECT count(*) FROM log", append(b))).await;
    gets_in(b).await;
    run(&everywhere, "COMMIT").await;
    assert_eq!(value(&next, "SELECT count(*) FROM items").await, "100");

    let _moved_on = open(&cluster, &format!("SET LOCAL work_mem = '5MB'; {}", append(b))).await;
    gets_in(a).await;
}

#[tokio::test]
async fn a_crowd_of_mixed_transactions_finishes_on_a_few_connections() {
    let (cluster, keys) = logs(TWO_AND_ONE).await;
    let work = async |number: usize| {
        let (client, mut written) = (cluster.proxy().await, 0);
        for round in number..number + 8 {
            run(&client, "BEGIN").await;
            for step in 0..=round % 3 {
                run(&client, &append(keys[(number + step * round) % 4])).await;
                written += 1;
            }
            if round % 5 == 0 {
                assert_eq!(value(&client, "SELECT count(*) FROM items").await, "100");
            }
            run(&client, "COMMIT").await;
        }
        written
    };
    let written: usize = join_all((0..40).map(work)).await.into_iter().sum();
    let client = cluster.proxy().await;
    assert_eq!(value(&client, "SELECT count(*) FROM log").await, written.to_string());
}
