//! Machines that are paused, down with no shards, or at a new address.

use super::assert_fails;
use crate::support::*;

const HELD: &str = "keyway_held_statements_total";

async fn with_items(machines: usize) -> Cluster {
    let cluster = Cluster::builder().machines(Machines::private(machines).await).start().await;
    cluster.sharded("items", "id", "id bigint PRIMARY KEY").await;
    cluster.both("INSERT INTO items SELECT generate_series(1, 100)").await;
    cluster
}

#[tokio::test]
async fn statements_wait_while_a_paused_machine_restarts() {
    let cluster = with_items(2).await;
    let (keys, open, other) = (cluster.keys::<2>().await, cluster.proxy().await, cluster.proxy().await);
    let touch = |machine: usize| format!("UPDATE items SET id = id WHERE id = {}", keys[machine]);
    run(&open, &format!("BEGIN; {}", touch(1))).await;
    assert_fails(&cluster, &["pause", "m2", "--timeout", "300ms"], "nothing is paused").await;
    run(&open, "COMMIT").await;

    let count = value(&open, "SELECT count(*) FROM items").await;
    for (machine, name) in [(1, "m2"), (0, "m1")] {
        cluster.succeed(&["pause", name]).await;
        assert!(cluster.succeed(&["machine", "list"]).await.stdout.contains("paused"));
        let (held, write, reader) = (cluster.server.metric(HELD).await, touch(machine), cluster.proxy().await);
        let restart = async {
            wait_until("both wait", async || cluster.server.metric(HELD).await >= held + 2.0).await;
            cluster.machines.restart(machine).await;
            run(&other, &touch(1 - machine)).await;
            cluster.succeed(&["resume", name]).await;
        };
        let ((), counted, ()) = tokio::join!(run(&open, &write), value(&reader, "SELECT count(*) FROM items"), restart);
        assert_eq!(counted, count);
    }
}

#[tokio::test]
async fn a_machine_with_no_shards_fails_no_read_while_it_is_down() {
    let cluster = with_items(3).await;
    cluster.reference("kinds", "id bigint").await;
    cluster.succeed(&["machine", "drain", "m3"]).await;
    cluster.machines.crash(2).await;
    let reads = "
        SELECT count(*), max(id) FROM items
        SELECT id FROM items ORDER BY id LIMIT 3
        SELECT count(*) FROM items a JOIN items b ON a.id = b.id + 1
        SELECT count(*) FROM items LEFT JOIN kinds USING (id)
        SELECT count(*) FROM kinds
        SELECT count(*) FROM items WHERE id IN (SELECT max(id) FROM items)
        BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM items; SELECT 1; COMMIT
        BEGIN; SELECT count(*) FROM items; COMMIT";
    crate::apps::agree(&cluster, reads).await;
    let dump = cluster.proxy_login().tool("psql").await.args(["-c", "COPY items TO STDOUT"]).output().await.unwrap();
    assert!(dump.status.success() && !dump.stdout.is_empty(), "{dump:?}");
}

#[tokio::test]
async fn proxies_follow_a_machine_to_its_new_address() {
    let mut cluster = with_items(2).await;
    let (mut client, ports) = (cluster.proxy().await, Ports::claim());
    let count = value(&client, "SELECT count(*) FROM items").await;
    assert_fails(&cluster, &["machine", "set", "m2", "--url", &cluster.machine_login(0).url()], "is machine \"m1\"")
        .await;
    for (machine, name) in [(1, "m2"), (0, "m1")] {
        let moved = Login { port: ports.first + machine as u16, ..cluster.machine_login(machine) };
        cluster.succeed(&["pause", name]).await;
        cluster.machines.crash(machine).await;
        Machines::pg_ctl(&cluster.machines.data(machine), &["start", "-o", &format!("-p {}", moved.port)]).await;
        cluster.succeed(&["machine", "set", name, "--url", &moved.url()]).await;
        cluster.succeed(&["resume"]).await;
        assert_eq!(value(&client, "SELECT count(*) FROM items").await, count);
        assert!(cluster.succeed(&["machine", "list"]).await.stdout.contains(&moved.port.to_string()));
        cluster.server.restart().await;
        client = cluster.proxy().await;
        assert_eq!(value(&client, "SELECT count(*) FROM items").await, count);
        // Home is found by way of the other machine, so the file must have that one right.
        let text = std::fs::read_to_string(cluster.config_path()).unwrap();
        std::fs::write(
            cluster.config_path(),
            text.replace(&cluster.machines.port(1).to_string(), &(ports.first + 1).to_string()),
        )
        .unwrap();
    }
    Machines::pg_ctl(&cluster.machines.data(0), &["restart", "-o", &format!("-p {}", cluster.machines.port(0))]).await;
    cluster.succeed(&["machine", "set", "m1", "--url", &cluster.machine_login(0).url()]).await;
    eventually(
        &cluster.machine(0).await,
        "SELECT count(*) > 0 FROM keyway.proxy WHERE seen_at > pg_postmaster_start_time()",
        "t",
    )
    .await;
    assert_eq!(value(&client, "SELECT count(*) FROM items").await, count);
}
