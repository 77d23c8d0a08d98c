//! Reading from streaming replicas.

use tokio_postgres::Client;

use super::*;
use crate::fixtures::*;

/// Both machines have a replica. The keys are the machines' own.
async fn replicated(lag: &str) -> (Cluster, [Replica; 2], [i64; 2]) {
    let machines = Machines::private(2).await;
    let replicas = [Replica::of(&machines, 0).await, Replica::of(&machines, 1).await];
    let builder = Cluster::builder().machines(machines).replica(0, replicas[0].port()).replica(1, replicas[1].port());
    let cluster = builder
        .user("reader", "replica_reads = true")
        .config(&format!("[pool]\nmax_replica_lag = \"{lag}\""))
        .start()
        .await;
    cluster.sharded("items", "id", "id bigint PRIMARY KEY, note text").await;
    let keys = cluster.keys().await;
    cluster
        .both(&format!(
            "GRANT ALL ON items TO reader; INSERT INTO items VALUES {}",
            list(keys, |id| format!("({id}, 'old')"))
        ))
        .await;
    (cluster, replicas, keys)
}

/// The row's note, and whether a replica answered.
fn read(key: i64) -> String {
    format!("SELECT note, current_setting('in_hot_standby') FROM items WHERE id = {key}")
}

async fn reader(cluster: &Cluster, key: i64) -> Client {
    let client = cluster.proxy_login().user("reader").connect().await;
    eventually(&client, &read(key), "old|on").await;
    client
}

#[tokio::test]
async fn only_autocommit_reads_that_ask_for_it_go_to_replicas() {
    let (cluster, mut replicas, [a, b]) = replicated("1h").await;
    let (client, plain) = (reader(&cluster, b).await, cluster.proxy().await);
    let fan_out = "SELECT count(*), min(current_setting('in_hot_standby') || id * 0) FROM items";
    assert_eq!(value(&client, fan_out).await, "2|off0");
    run(&client, "SET keyway.consistent_reads = off").await;
    eventually(&client, fan_out, "2|on0").await;
    let bound = client.query_one("SELECT current_setting('in_hot_standby') FROM items WHERE id = $1", &[&a]).await;
    assert_eq!(bound.unwrap().get::<_, &str>(0), "on");
    assert_eq!(value(&plain, &read(b)).await, "old|off");
    for sql in [format!("{} FOR UPDATE", read(b)), format!("BEGIN; {}; COMMIT", read(b))] {
        assert_eq!(value(&client, &sql).await, "old|off", "{sql}");
    }
    run(&plain, "SELECT keyway.shard_table('scratch', 'id')").await;
    run(&plain, "CREATE UNLOGGED TABLE scratch (id bigint)").await;
    run(&plain, "SET keyway.replica_reads = on; SET keyway.consistent_reads = off").await;
    eventually(&plain, &read(b), "old|on").await;
    assert_eq!(value(&plain, "SELECT count(*) FROM scratch").await, "0");
    eventually(&plain, "SELECT count(DISTINCT note), min(current_setting('in_hot_standby')) FROM items", "1|on").await;
    assert_eq!(sqlstate(&plain, "SET keyway.replica_reads = perhaps").await, "22023");

    replicas[1].crash().await;
    assert_eq!(value(&plain, &read(b)).await, "old|off");
    replicas[1].start(&[]).await;
    eventually(&plain, &read(b), "old|on").await;
}

#[tokio::test]
async fn a_session_reads_its_own_writes_and_the_current_map() {
    let (cluster, replicas, [a, b]) = replicated("1h").await;
    let (writer, onlooker) = (reader(&cluster, b).await, reader(&cluster, b).await);
    run(&writer, "SET synchronous_commit = off").await;
    eventually(&writer, &read(b), "old|on").await;
    replicas[1].pause_replay().await;
    run(&writer, &format!("UPDATE items SET note = 'new' WHERE id = {b}")).await;
    assert_eq!([value(&writer, &read(b)).await, value(&onlooker, &read(b)).await], ["new|off", "old|on"]);

    // The paused replica lacks the rows that its machine gains.
    cluster.succeed(&["move", "--table", "items", "--key", &a.to_string(), "--to", "m2"]).await;
    assert_eq!(value(&onlooker, &read(a)).await, "old|off");
    replicas[1].resume_replay().await;
    eventually(&onlooker, &read(a), "old|on").await;
    eventually(&writer, &read(b), "new|on").await;
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_replica_that_lags_is_passed_over() {
    let (cluster, replicas, [_, b]) = replicated("2s").await;
    let client = reader(&cluster, b).await;
    replicas[1].pause_replay().await;
    run(&cluster.proxy().await, &format!("UPDATE items SET note = 'new' WHERE id = {b}")).await;
    eventually(&client, &read(b), "new|off").await;
    let lag = format!("keyway_replica_lag_seconds{{machine=\"m2\",host=\"127.0.0.1:{}\"}}", replicas[1].port());
    assert!(cluster.server.metric(&lag).await >= 2.0);
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_proxy_that_missed_a_move_is_not_answered_by_the_old_owners_replica() {
    let (cluster, replicas, [_, b]) = replicated("1h").await;
    // It reaches only the second machine's replica directly.
    let (proxy, relays) = cluster.relayed_proxy().await;
    let client = proxy.login().user("reader").connect().await;
    eventually(&client, &read(b), "old|on").await;
    relays.iter().for_each(Relay::black_hole);
    cluster.succeed(&["move", "--table", "items", "--key", &b.to_string(), "--to", "m1"]).await;
    eventually(&replicas[1].login().database(&cluster.database).connect().await, "SELECT count(*) FROM items", "0")
        .await;
    assert_eq!(sqlstate(&client, &read(b)).await, "40001");
    relays.iter().for_each(Relay::heal);
    eventually(&client, &note(b), "old").await;
}
