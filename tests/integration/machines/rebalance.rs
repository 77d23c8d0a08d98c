//! Rebalancing and draining, from the command line and by a proxy.

use nix::sys::signal::Signal;

use super::{add, assert_fails};
use crate::support::*;

const SHARDS: &str = "SELECT string_agg(shards::text, ' ' ORDER BY id) FROM keyway.machines";

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_cluster_grows_and_shrinks() {
    let cluster = Cluster::builder().machines(Machines::private(2).await).start().await;
    cluster.sharded("t", "k", "k int PRIMARY KEY, id serial, pad text").await;
    let (client, home) = (cluster.proxy().await, cluster.machine(0).await);
    run(&client, "INSERT INTO t (k, pad) SELECT k, repeat('x', 100) FROM generate_series(1, 9000) k").await;
    let newcomer = add(&cluster, "m3").await.connect().await;
    cluster.succeed(&["rebalance", "pin", "--shards", "4000-4095"]).await;

    let plan = cluster.command(&["rebalance", "--dry-run", "--json"]).await.json();
    assert_eq!(plan["moves"].as_array().unwrap().len(), 2, "{plan}");
    for machine in plan["machines"].as_array().unwrap() {
        assert!((0.32..0.35).contains(&machine["after"]["share"].as_f64().unwrap()), "{plan}");
    }
    let printed = cluster.succeed(&["rebalance", "--dry-run"]).await.stdout;
    assert!(printed.contains("0.0% (0 B, 0 shards)") && printed.contains("33.3%"), "{printed}");
    assert_eq!(value(&home, SHARDS).await, "2048 2048 0");

    cluster.succeed(&["rebalance", "--rate", "unlimited"]).await;
    assert_eq!(value(&newcomer, "SELECT count(*) BETWEEN 2900 AND 3100 FROM t").await, "t");
    assert_eq!(value(&home, "SELECT DISTINCT machine FROM keyway.shards WHERE shard >= 4000").await, "m2");
    assert!(cluster.succeed(&["rebalance"]).await.stdout.contains("Nothing to move"));
    run(&client, "INSERT INTO t (k) SELECT generate_series(9001, 10000)").await;

    assert_fails(&cluster, &["machine", "remove", "m2"], "keyway machine drain m2").await;
    assert_fails(&cluster, &["machine", "drain", "m2"], "unpin --shards 4000-4095").await;
    assert_fails(&cluster, &["machine", "drain", "m9"], "there is no machine").await;
    cluster.succeed(&["rebalance", "unpin", "--shards", "0-4095"]).await;
    cluster.succeed(&["machine", "drain", "m2", "--dry-run"]).await;
    assert_eq!(value(&home, "SELECT count(*) FROM keyway.machine WHERE state = 'active'").await, "3");
    cluster.succeed(&["machine", "drain", "m2"]).await;
    cluster.succeed(&["machine", "remove", "m2"]).await;
    cluster.succeed(&["machine", "drain", "m1"]).await;
    assert_eq!(value(&home, SHARDS).await, "0 4096");
    assert_fails(&cluster, &["machine", "remove", "m1"], "is home").await;
    assert_fails(&cluster, &["machine", "drain", "m3"], "no machine but").await;
    assert_eq!(value(&client, "SELECT count(*), count(DISTINCT id), sum(k) FROM t").await, "10000|10000|50005000");

    cluster.succeed(&["machine", "set", "m1", "--active", "--weight", "3"]).await;
    let plan = cluster.command(&["rebalance", "--dry-run", "--json"]).await.json();
    assert!((0.74..0.76).contains(&plan["machines"][0]["after"]["share"].as_f64().unwrap()), "{plan}");
}

#[tokio::test]
async fn a_full_machine_starts_one_rebalance_among_two_proxies() {
    let cluster = Cluster::builder().config("[rebalance]\nstart_at = \"80%\"").start().await;
    let (_second, home) = (cluster.another_proxy(&[]).await, cluster.machine(0).await);
    run(&home, "UPDATE keyway.machine SET weight = CASE name WHEN 'm1' THEN 0.5 WHEN 'm2' THEN 1.5 ELSE 1 END").await;
    cluster.succeed(&["machine", "set", "m1", "--capacity", "1MiB"]).await;
    eventually(&home, "SELECT string_agg(concat_ws(' ', source, target, state), ',') FROM keyway.moves", "m1 m2 done")
        .await;
    assert_eq!(value(&home, SHARDS).await, "512 1536 1024 1024");
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_dev_cluster_starts_again_on_other_ports_after_its_machines_changed() {
    Machines::oracle().await;
    let (folder, ports) = (Scratch::create(), [Ports::claim(), Ports::claim()]);
    let command = |arguments: &str| {
        let mut command = keyway();
        command.current_dir(folder.path()).args(arguments.split(' '));
        command
    };
    let start = async |ports: &Ports| {
        let dev = format!("dev --machines 2 --password {PASSWORD} --port {} --http-port {}", ports.first, ports.http());
        Process::spawn(&mut command(&dev)).ready().await
    };
    let mut dev = start(&ports[0]).await;
    let add = format!("machine add m3 postgres://127.0.0.1:{}/third", ports[0].first + 2);
    for arguments in [add.as_str(), "machine drain m2", "machine remove m2"] {
        let finished = Finished::run(command(arguments)).await;
        assert!(finished.status.success(), "{arguments}: {}", finished.output());
    }
    run(&Login::superuser(ports[0].first + 2, "postgres").connect().await, "DROP DATABASE keyway WITH (FORCE)").await;
    assert!(dev.stop(Signal::SIGTERM).await.success());

    let _dev = start(&ports[1]).await;
    let client = Login::superuser(ports[1].first, "keyway").connect().await;
    run(&client, "CREATE TABLE reaches_every_machine ()").await;
    assert_eq!(value(&client, SHARDS).await, "2048 2048");
}
