//! Machines that fall silent, and primaries that change.

use nix::sys::signal::Signal;
use serde_json::Value;

use super::*;
use crate::fixtures::*;

const IN_USE: &str = "SELECT inet_server_port() FROM items WHERE id = ";

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_silent_machine_fails_what_waits_for_it_and_rejoins() {
    let (cluster, keys) = items(Cluster::builder().config("[pool]\nconnect_timeout = \"2s\"")).await;
    let (proxy, relays) = cluster.relayed_proxy().await;
    let (client, open) = (proxy.login().connect().await, proxy.login().connect().await);
    for silent in [2, 0] {
        run(&client, ALL_ITEMS).await;
        run(&open, &format!("BEGIN; {}", note(keys[silent]))).await;
        relays[silent].black_hole();
        let keyed = note(keys[silent]);
        let others = async {
            let client = proxy.login().connect().await;
            assert_eq!(
                value(&client, &format!("UPDATE items SET note = note WHERE id = {} RETURNING id", keys[1])).await,
                keys[1].to_string()
            );
        };
        // The first two were under way on connections that looked sound.
        let (fan_out, within, ()) = tokio::join!(failure(&client, ALL_ITEMS), failure(&open, &keyed), others);
        for error in [fan_out, within, failure(&client, &keyed).await] {
            let expected = format!("machine \"m{}\": it has stopped answering", silent + 1);
            assert!(error.code().code().starts_with("08") && error.message().contains(&expected), "{error:?}");
        }
        run(&open, "ROLLBACK").await;
        relays[silent].heal();
        eventually(&client, "SELECT count(*) FROM items", "100").await;
    }
}

/// Two machines, one of which has a replica that is listed before its primary.
async fn replicated(machine: usize, builder: Builder) -> (Cluster, Replica, i64) {
    let machines = Machines::private(2).await;
    let replica = Replica::of(&machines, machine).await;
    let cluster = builder.machines(machines).replica(machine, replica.port()).config(QUICK_REPORTS).start().await;
    cluster.sharded("items", "id", "id bigint PRIMARY KEY, note text").await;
    let keys: [i64; 2] = cluster.keys().await;
    run(&cluster.proxy().await, &format!("INSERT INTO items VALUES {}", list(keys, |id| format!("({id}, 'old')"))))
        .await;
    eventually(&replica.login().database(&cluster.database).connect().await, "SELECT count(*) FROM items", "1").await;
    (cluster, replica, keys[machine])
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_promotion_under_load_loses_no_acknowledged_write() {
    // Home decides commits across machines, and the other machine prepares them.
    for machine in [0, 1] {
        let (cluster, replica, _) = replicated(machine, Cluster::builder()).await;
        let (second, standby) =
            (cluster.another_proxy(&[]).await, replica.login().database(&cluster.database).connect().await);
        cluster.machines.configure(machine, &[("synchronous_standby_names", "*")]).await;
        eventually(&cluster.machine(machine).await, "SELECT sync_state FROM pg_stat_replication", "sync").await;
        let urls = [cluster.proxy_login().url(), second.login().url()];
        let mut load = "bench --users 500 --clients 8 --duration 1h --mix view,order,checkout,transfer --json"
            .split(' ')
            .collect::<Vec<_>>();
        load.extend(urls.iter().flat_map(|url| ["--url", url]));
        let mut load = cluster.spawn(&load, &[]);
        eventually(&standby, "SELECT count(*) > 200 FROM keyway_bench.payments", "t").await;
        cluster.machines.crash(machine).await;
        replica.promote().await;
        let so_far = value(&standby, "SELECT count(*) FROM keyway_bench.payments").await;
        eventually(&standby, &format!("SELECT count(*) > {so_far} + 200 FROM keyway_bench.payments"), "t").await;
        assert!(load.stop(Signal::SIGINT).await.success(), "{}", load.output());
        let output = load.output();
        let report: Value = serde_json::from_str(&output[output.find("{\n").unwrap()..]).unwrap();
        // Only what was under way failed. What came meanwhile was held.
        assert!(report["total"]["errors"].as_u64().unwrap() <= 3 * 8, "{}", report["errors"]);
        cluster.succeed(&["verify"]).await;
    }
}

#[tokio::test]
async fn statements_wait_for_a_new_primary_but_not_for_ever() {
    let (cluster, mut replica, key) = replicated(1, Cluster::builder().config("[pool]\nfailover_wait = \"8s\"")).await;
    let (client, admin) = (cluster.proxy().await, cluster.proxy().await);
    assert_eq!(value(&client, &format!("{IN_USE}{key}")).await, cluster.machines.port(1).to_string());
    cluster.machines.crash(1).await;
    let roles = "SELECT string_agg(role, ',' ORDER BY role) FROM keyway.hosts WHERE machine = 'm2'";
    eventually(&admin, roles, "down,replica").await;
    let update = format!("UPDATE items SET note = 'new' WHERE id = {key} RETURNING inet_server_port()");
    let promotion = async {
        eventually(&admin, "SELECT state FROM keyway.clients WHERE statement LIKE 'UPDATE%'", "active").await;
        replica.promote().await;
    };
    assert_eq!(tokio::join!(value(&client, &update), promotion).0, replica.port().to_string());
    eventually(&admin, "SELECT timeline FROM keyway.machine WHERE name = 'm2'", "2").await;

    // The old primary comes back while the new one is down. Not even a proxy that starts now may use it.
    replica.crash().await;
    cluster.machines.start(1).await;
    let newcomer = cluster.another_proxy(&[]).await;
    let late = newcomer.login().connect().await;
    let errors = tokio::join!(failure(&client, &update), failure(&late, &update));
    for error in [errors.0, errors.1] {
        assert!(error.code().code() == "08001" && error.message().contains("a former primary"), "{error:?}");
    }
    replica.start(&[]).await;
    eventually(&late, &update, &replica.port().to_string()).await;
    assert_eq!(value(&cluster.machine(1).await, "SELECT note FROM items").await, "old");
}

#[tokio::test]
async fn a_primary_that_outlives_a_promotion_is_shut_to_every_proxy() {
    let (cluster, replica, key) = replicated(1, Cluster::builder()).await;
    // This one knows only the old primary, and can't hear from home either.
    let config =
        std::fs::read_to_string(cluster.config_path()).unwrap().replace(&format!("127.0.0.1:{},", replica.port()), "");
    let (home, folder) = (Relay::to(cluster.machines.port(0)).await, Scratch::create());
    let config = config.replace(&format!(":{}/", cluster.machines.port(0)), &format!(":{}/", home.port));
    let blind = Proxy::start(&folder.write("blind.toml", config), &cluster.database, Vec::new()).await;
    let (client, stray) = (cluster.proxy().await, blind.login().connect().await);
    let update = format!("UPDATE items SET note = 'stray' WHERE id = {key}");
    run(&stray, &format!("BEGIN; {update}")).await;
    home.black_hole();

    replica.promote().await;
    eventually(&client, &format!("{IN_USE}{key}"), &replica.port().to_string()).await;
    failure(&stray, "COMMIT").await;
    assert!(failure(&stray, &update).await.message().contains("no longer the primary"));
    assert_eq!(value(&cluster.machine(1).await, "SELECT note FROM items").await, "old");
    let status = cluster.succeed(&["status", "--json"]).await.json();
    assert_eq!([0, 1].map(|host| &status["machines"][1]["hosts"][host]["role"]), ["primary", "deposed"]);
    assert_eq!(cluster.server.metric("keyway_failovers_total{machine=\"m2\"}").await, 1.0);
}

#[tokio::test]
async fn nothing_is_acknowledged_that_the_synchronous_replica_lacks() {
    let (cluster, mut replica, key) = replicated(1, Cluster::builder()).await;
    let ([home_key], client) = (cluster.keys().await, cluster.proxy().await);
    cluster.server.pauses.switch_off("recovery");
    replica.crash().await;
    cluster.machines.configure(1, &[("synchronous_standby_names", "*")]).await;
    cluster.machines.restart(1).await;
    eventually(&client, &note(key), "old").await;

    // Cancelled while it waits for the replica, Postgres would warn and report success.
    let (mut alone, primary) = (cluster.proxy_login().raw().await, cluster.machine(1).await);
    let waiting = |sql: &str| {
        format!("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query LIKE '%{sql}%'")
    };
    alone.play(&Script::new().send_query(&format!("UPDATE items SET note = 'alone' WHERE id = {key}"))).await;
    eventually(&primary, &waiting("alone"), "1").await;
    alone.cancel().await;
    assert_eq!(lines(&alone.play(&Script::new().until_ready()).await, "Error"), ["08007"]);

    run(&client, "SET synchronous_commit = off").await;
    let both = format!("UPDATE items SET note = 'both' WHERE id IN ({home_key}, {key})");
    tokio::join!(run(&client, &both), async {
        eventually(&primary, &waiting("PREPARE TRANSACTION"), "1").await;
        replica.start(&[]).await;
    });
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_promotion_that_loses_a_slot_ends_the_change_stream_with_an_error() {
    let (cluster, replica, _) = replicated(1, Cluster::builder()).await;
    run(&cluster.proxy().await, "CREATE PUBLICATION feed FOR TABLE items").await;
    let mut session = cluster.proxy_login().raw_with(&[("replication", "database")]).await;
    session.play(&Script::queries(["CREATE_REPLICATION_SLOT own LOGICAL pgoutput NOEXPORT_SNAPSHOT"])).await;
    session
        .play(
            &Script::new().send_query("START_REPLICATION SLOT own LOGICAL 0/0 (publication_names 'feed')").until(b'W'),
        )
        .await;
    cluster.machines.crash(1).await;
    replica.promote().await;
    let transcript = session.play(&Script::new().until_ready()).await.join("\n");
    assert!(transcript.contains("Error 55000"), "{transcript}");
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_promotion_keeps_the_change_stream_where_postgres_can_keep_the_slot() {
    let (cluster, mut replica, key) = replicated(1, Cluster::builder()).await;
    let (client, primary) = (cluster.proxy().await, cluster.machine(1).await);
    let can_keep = value(&primary, "SELECT current_setting('server_version_num')::int >= 170000").await == "t";
    if can_keep {
        run(&primary, "SELECT pg_create_physical_replication_slot('standby', true)").await;
        cluster.machines.configure(1, &[("synchronized_standby_slots", "standby")]).await;
        replica.crash().await;
        let source = format!("primary_conninfo={}", cluster.machines.login(1).url());
        replica
            .start(&[&source, "primary_slot_name=standby", "hot_standby_feedback=on", "sync_replication_slots=on"])
            .await;
    }
    run(&client, "CREATE PUBLICATION feed FOR TABLE items").await;
    let mut session = cluster.proxy_login().raw_with(&[("replication", "database")]).await;
    session.query("CREATE_REPLICATION_SLOT own LOGICAL pgoutput NOEXPORT_SNAPSHOT").await;
    let (standby, write) = (replica.login().database(&cluster.database).connect().await, |note: &str| {
        format!("UPDATE items SET note = '{note}' WHERE id = {key}")
    });
    if can_keep {
        // A replica keeps its copy only once the consumer has got as far as that.
        let mut tool = cluster.proxy_login().tool("pg_recvlogical").await;
        tool.args(["-d", &cluster.database, "--slot", "own", "--start", "-F", "1", "-f", "/dev/null"]);
        let mut consumer = tool.args(["-o", "publication_names=feed"]).spawn().unwrap();
        wait_until("the replica has the slot", async || {
            run(&primary, "SELECT pg_log_standby_snapshot()").await;
            value(&standby, "SELECT count(*) FROM pg_replication_slots WHERE NOT temporary").await == "1"
        })
        .await;
        consumer.kill().await.unwrap();
    }
    run(&client, &write("before")).await;
    eventually(&standby, "SELECT note FROM items", "before").await;
    cluster.machines.crash(1).await;
    replica.promote().await;
    eventually(&client, &format!("{} RETURNING note", write("after")), "after").await;
    session.play(&Script::new().send_query("START_REPLICATION SLOT own LOGICAL 0/0 (publication_names 'feed')")).await;
    let mut seen = String::new();
    while !seen.contains(if can_keep { "after" } else { "no longer has the changes" }) {
        let (tag, body) = session.frame().await.unwrap();
        seen += &String::from_utf8_lossy(&body);
        assert_ne!(tag, b'Z', "{seen}");
    }
    assert_eq!(seen.matches("before").count(), usize::from(can_keep));
}
