//! Machines and connections that fail.

use crate::fixtures::*;
use crate::support::*;

fn note(id: i64) -> String {
    format!("SELECT note FROM items WHERE id = {id}")
}

#[tokio::test]
async fn a_failed_machine_fails_what_needs_it_and_nothing_else() {
    let (cluster, keys) = items(Cluster::builder().machines(Machines::private(4).await)).await;
    let client = cluster.proxy().await;
    for down in [2, 0] {
        run(&client, &note(keys[1])).await;
        cluster.machines.crash(down).await;
        for sql in [ALL_ITEMS, "SELECT count(*) FROM items", "DELETE FROM items", &note(keys[down])] {
            let error = failure(&client, sql).await;
            let is_outage = ["08", "57"].contains(&&error.code().code()[..2]);
            assert!(is_outage && format!("{error:?}").contains(&format!("m{}", down + 1)), "{sql}: {error:?}");
        }
        let newcomer = cluster.proxy().await;
        for id in keys.into_iter().filter(|id| *id != keys[down]) {
            assert_eq!(value(&client, &note(id)).await, format!("n{id}"));
            assert_eq!(value(&newcomer, &note(id)).await, format!("n{id}"));
        }
        cluster.machines.start(down).await;
        eventually(&client, "SELECT count(*) FROM items", "100").await;
    }
}

#[tokio::test]
async fn losing_a_connection_fails_the_transaction_but_not_the_session() {
    let (cluster, [a, b, ..]) = empty_items(Cluster::builder().one_connection()).await;
    let client = cluster.proxy().await;
    run(&client, "SET work_mem = '9MB'").await;
    run(&client, &format!("BEGIN; {}", insert(a))).await;
    let backend = value(&client, &format!("{} RETURNING {BACKEND}", insert(b))).await;
    assert_eq!(value(&cluster.machine(1).await, &format!("SELECT pg_terminate_backend({backend}, 60000)")).await, "t");
    failure(&client, "COMMIT").await;
    assert_empty(&cluster, "items").await;
    assert_eq!(value(&client, &format!("{} RETURNING current_setting('work_mem')", insert(b))).await, "9MB");
}

#[tokio::test]
async fn a_connection_that_died_in_the_pool_is_not_handed_out() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().one_connection()).await;
    let client = cluster.proxy().await;
    let backend = value(&client, &format!("SELECT {BACKEND} FROM items WHERE id = {b}")).await;
    assert_eq!(value(&cluster.machine(1).await, &format!("SELECT pg_terminate_backend({backend}, 60000)")).await, "t");
    assert_eq!(value(&client, &note(b)).await, format!("n{b}"));
}

#[tokio::test]
async fn a_restarted_proxy_finds_its_rules_and_rows() {
    let (mut cluster, _) = items(Cluster::builder()).await;
    cluster.server.restart().await;
    assert_eq!(lines(&cluster.same(Script::queries([&insert(101), ALL_ITEMS])).await, "Row").len(), 101);
    assert_placed(&cluster, "items", "id").await;
    assert!(cluster.server.process.stop(nix::sys::signal::Signal::SIGTERM).await.success());
}
