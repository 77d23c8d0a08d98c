//! Setting up a cluster, and opening one that exists.

use std::fs;

use crate::support::{
    Cluster, Machines, Ports, Process, Scratch, eventually, keyway, run, sqlstate, value, wait_until,
};

/// Starts a proxy with the cluster's settings as edited, and returns what it said as it gave up.
async fn refusal(cluster: &Cluster, edit: impl Fn(String) -> String) -> String {
    let (folder, ports) = (Scratch::create(), Ports::claim());
    let config = folder.write("keyway.toml", edit(fs::read_to_string(cluster.config_path()).unwrap()));
    let mut serve = keyway();
    serve.arg("serve").arg("--config").arg(config).arg(format!("--listen=127.0.0.1:{}", ports.first));
    let mut process = Process::spawn(serve.arg(format!("--http-listen=127.0.0.1:{}", ports.http())));
    assert!(!process.wait().await.success());
    process.output()
}

async fn assert_refuses(cluster: &Cluster, edit: impl Fn(String) -> String, reason: &str) {
    let output = refusal(cluster, edit).await;
    assert!(output.contains(reason), "expected {reason:?} in:\n{output}");
}

async fn uninstall(cluster: &mut Cluster) {
    cluster.server.kill().await;
    for index in 0..cluster.machines.count {
        run(&cluster.machine(index).await, "DROP SCHEMA keyway CASCADE").await;
    }
}

#[tokio::test]
async fn two_proxies_starting_at_once_set_up_one_cluster() {
    let mut cluster = Cluster::new().await;
    uninstall(&mut cluster).await;
    let _proxies = tokio::join!(cluster.another_proxy(&[]), cluster.another_proxy(&[]));
    let names = cluster.on_machines("SELECT cluster FROM keyway.identity").await;
    assert!(names.iter().all(|name| *name == names[0]), "{names:?}");
    let runs = "SELECT string_agg(shards::text, ' ') FROM keyway.machines";
    assert_eq!(value(&cluster.machine(0).await, runs).await, "1024 1024 1024 1024");
}

#[tokio::test]
async fn a_setup_that_was_cut_short_is_finished() {
    let mut cluster = Cluster::new().await;
    uninstall(&mut cluster).await;
    // This makes the third machine fail after the first two have committed.
    run(&cluster.machine(2).await, "CREATE SCHEMA keyway").await;
    assert_refuses(&cluster, |text| text, "already exists").await;
    let begun = value(&cluster.machine(1).await, "SELECT cluster FROM keyway.identity").await;
    run(&cluster.machine(2).await, "DROP SCHEMA keyway").await;
    cluster.server.restart().await;
    assert_eq!(cluster.on_machines("SELECT cluster FROM keyway.identity").await, [begun.as_str(); 4]);
}

#[tokio::test]
async fn only_home_may_bring_rows_to_a_new_cluster() {
    let mut cluster = Cluster::new().await;
    uninstall(&mut cluster).await;
    for index in 0..4 {
        run(&cluster.machine(index).await, "CREATE TABLE t (id int); INSERT INTO t VALUES (1)").await;
    }
    assert_refuses(&cluster, |text| text, "machine \"m2\" already has rows in table public.t").await;
    assert_eq!(cluster.on_machines("SELECT to_regnamespace('keyway')").await, ["NULL"; 4]);
    for index in 1..4 {
        run(&cluster.machine(index).await, "DELETE FROM t").await;
    }
    cluster.server.restart().await;
    assert_eq!(value(&cluster.proxy().await, "SELECT id FROM t").await, "1");
    assert_eq!(sqlstate(&cluster.machine(1).await, "INSERT INTO t VALUES (2)").await, "0A000");
}

#[tokio::test]
async fn one_database_cannot_be_two_machines() {
    let mut cluster = Cluster::new().await;
    uninstall(&mut cluster).await;
    let [first, second] = [0, 1].map(|index| cluster.machines.port(index));
    let twice = |text: String| text.replace(&format!("127.0.0.1:{second}"), &format!("localhost:{first}"));
    assert_refuses(&cluster, twice, "is the same database as another machine").await;
}

#[tokio::test]
async fn settings_that_contradict_the_catalog_are_refused() {
    let cluster = Cluster::new().await;
    let swap =
        |a: &'static str, b: &'static str| move |text: String| text.replace(a, "\0").replace(b, a).replace('\0', b);
    assert_refuses(&cluster, swap("\"m2\"", "\"m3\""), "given for machine \"m2\" is machine \"m3\"").await;
    assert_refuses(&cluster, swap("\"m1\"", "\"m2\""), "given for machine \"m2\" is machine \"m1\"").await;
    assert_refuses(&cluster, swap("\"m4\"", "\"m5\""), "machine \"m5\" is not part of this cluster").await;
    run(&cluster.machine(0).await, "UPDATE keyway.identity SET format = format + 1, oldest_format = format + 1").await;
    assert_refuses(&cluster, |text| text, "Upgrade Keyway").await;
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_machine_that_was_down_at_the_start_gets_the_new_functions_later() {
    let machines = Machines::private(2).await;
    let mut cluster = Cluster::builder().machines(machines.clone()).start().await;
    for index in 0..2 {
        run(&cluster.machine(index).await, "DROP VIEW keyway.moves; UPDATE keyway.identity SET routines = 'older'")
            .await;
    }
    cluster.server.kill().await;
    machines.crash(1).await;
    cluster.server.restart().await;
    assert_eq!(value(&cluster.proxy().await, "SELECT count(*) FROM keyway.moves").await, "0");
    machines.start(1).await;
    eventually(&cluster.machine(1).await, "SELECT count(*) FROM keyway.moves", "0").await;

    machines.configure(1, &[("max_prepared_transactions", "0")]).await;
    machines.restart(1).await;
    assert_refuses(&cluster, |text| text, "Set max_prepared_transactions").await;
}

#[tokio::test]
async fn another_proxy_learns_of_a_new_table() {
    let cluster = Cluster::new().await;
    let other = cluster.another_proxy(&[]).await;
    let client = other.login().connect().await;
    let [.., last] = cluster.keys::<4>().await;
    cluster.sharded("t", "k", "k int8").await;
    let insert = format!("INSERT INTO t VALUES ({last})");
    wait_until("the other proxy routes the row", async || client.batch_execute(&insert).await.is_ok()).await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM t").await, ["0", "0", "0", "1"]);
}
