//! Commands that could lose rows, or reach the wrong cluster.

use super::*;
use crate::moves::Paused;

#[tokio::test]
async fn a_restored_home_reaches_only_machines_that_it_has_adopted() {
    let cluster = with_items(Cluster::builder().machines(Machines::private(2).await)).await;
    let mut copies = [Replica::copy(&cluster.machines, 0).await, Replica::copy(&cluster.machines, 1).await];
    for copy in &mut copies {
        copy.start(&[]).await;
        copy.promote().await;
    }
    let (folder, original) = (Scratch::create(), std::fs::read_to_string(cluster.config_path()).unwrap());
    let readdress = |text: &str, at: usize| {
        text.replace(&format!(":{}/", cluster.machines.port(at)), &format!(":{}/", copies[at].port()))
    };
    let half = folder.write("half.toml", readdress(&original, 0));
    let whole = folder.write("whole.toml", readdress(&readdress(&original, 0), 1));
    let command = async |name: &str, config: &std::path::Path| {
        let mut command = keyway();
        command.args([name, "--config"]).arg(config);
        Finished::run(command).await
    };
    for (name, config, cause) in
        [("serve", &half, "another home"), ("adopt", &half, "old address"), ("serve", &whole, "another home")]
    {
        let finished = command(name, config).await;
        assert!(!finished.status.success() && finished.stderr.contains(cause), "{name}: {}", finished.output());
    }
    for name in ["adopt", "verify"] {
        let finished = command(name, &whole).await;
        assert!(finished.status.success(), "{name}: {}", finished.output());
    }
    let restored = Proxy::start(&whole, &cluster.database, Vec::new()).await;
    assert_eq!(rows(&restored.login().connect().await, "DELETE FROM items RETURNING k").await.len(), 40);
    assert_eq!(value(&cluster.proxy().await, "SELECT count(*) FROM items").await, "40");
}

#[tokio::test]
async fn a_home_that_is_restored_in_its_own_place_is_noticed() {
    let mut cluster = with_items(Cluster::builder().machines(Machines::private(2).await)).await;
    let (machines, other) = (cluster.machines.clone(), cluster.machine(1).await);
    let (data, backup) = (machines.data(0), machines.data(0).with_extension("backup"));
    machines.crash(0).await;
    assert!(std::process::Command::new("cp").arg("-a").args([&data, &backup]).status().unwrap().success());
    machines.start(0).await;
    cluster.succeed(&["move", "--shards", "0-999", "--to", "m2"]).await;
    let progress = value(&cluster.machine(0).await, "SELECT keyway.home_progress()").await;
    eventually(&other, "SELECT max(progress) FROM keyway.known_home", &progress).await;

    let client = cluster.proxy().await;
    machines.crash(0).await;
    std::fs::remove_dir_all(&data).and_then(|()| std::fs::rename(&backup, &data)).unwrap();
    machines.start(0).await;
    let error = failure(&client, "SELECT count(*) FROM items").await;
    assert!(error.message().contains("a later state"), "{error:?}");
    cluster.server.process.stop(nix::sys::signal::Signal::SIGTERM).await;
    let refused = cluster.command(&["serve"]).await;
    assert!(!refused.status.success() && refused.stderr.contains("a later state"), "{}", refused.output());
}

#[tokio::test]
async fn a_publication_of_all_tables_is_refused_and_one_that_exists_stops_no_move() {
    let cluster = with_items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    for what in ["ALL TABLES", "TABLES IN SCHEMA keyway"] {
        assert_refused(&client, &format!("CREATE PUBLICATION feed FOR {what}"), "Keyway's own tables").await;
    }
    cluster.on_machines("CREATE PUBLICATION feed FOR ALL TABLES; SELECT 1").await;
    cluster.succeed(&["move", "--shards", "1024-2047", "--to", "m1"]).await;
    assert_same(&cluster, &["CREATE TABLE later ()", "SELECT count(*) FROM items"]).await;
    cluster.succeed(&["verify"]).await;
}

#[tokio::test]
async fn a_move_whose_publication_loses_a_table_starts_over() {
    let cluster = with_items(Cluster::builder()).await;
    let moving = Paused::at(&cluster, "1024-2047", "m1", "move-copied").await;
    run(&cluster.machine(1).await, "ALTER PUBLICATION keyway_move_1 DROP TABLE items").await;
    cluster.both("INSERT INTO items SELECT g, g FROM generate_series(41, 80) g").await;
    moving.finish("move-copied").await;
    assert_same(&cluster, &["SELECT count(*) FROM items"]).await;
}

#[tokio::test]
async fn a_move_whose_target_differs_starts_over() {
    let cluster = with_items(Cluster::builder()).await;
    let moving = Paused::at(&cluster, "1024-2047", "m1", "move-following").await;
    let spoil = "SET session_replication_role = replica; SET keyway.copying = on; \
        UPDATE items SET n = 0 WHERE keyway.shard_of('items', k) >= 1024";
    run(&cluster.machine(0).await, spoil).await;
    moving.finish("move-following").await;
    assert_same(&cluster, &["SELECT * FROM items ORDER BY k"]).await;
}

/// From Postgres 17 on, these include `transaction_timeout`.
#[tokio::test]
async fn a_databases_timeouts_stop_no_move() {
    let cluster = with_items(Cluster::builder()).await;
    let limit = format!(
        "DO $$ DECLARE own text; BEGIN FOR own IN SELECT name FROM pg_settings WHERE name ~ 'transaction.*_timeout' LOOP
             EXECUTE format('ALTER DATABASE {} SET %s = 200', own); END LOOP; END $$; SELECT 1",
        cluster.database
    );
    cluster.on_machines(&limit).await;
    let moving = Paused::at(&cluster, "1024-2047", "m1", "move-copying").await;
    let is_old = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() \
        AND backend_type = 'walsender' AND state_change < now() - interval '500 ms'";
    eventually(&cluster.machine(1).await, is_old, "1").await;
    moving.finish("move-copying").await;
    assert_eq!(value(&cluster.machine(0).await, "SELECT turn FROM keyway.move").await, "1");
}

#[tokio::test]
async fn old_rows_and_unusual_keys_stop_no_move() {
    let cluster = Cluster::new().await;
    cluster.both("CREATE TYPE tier AS ENUM ('free'); CREATE DOMAIN plan AS tier").await;
    cluster.sharded("seats", "k", "k bigint, plan plan, n int, PRIMARY KEY (k, plan)").await;
    cluster.both("INSERT INTO seats SELECT g, 'free', -g FROM generate_series(1, 40) g").await;
    cluster.both("ALTER TABLE seats ADD CHECK (n > 0) NOT VALID").await;
    let moving = Paused::at(&cluster, "1024-2047", "m1", "move-copied").await;
    cluster.both("UPDATE seats SET n = 1 WHERE k > 20").await;
    moving.finish("move-copied").await;
    assert_same(&cluster, &["SELECT * FROM seats ORDER BY 1"]).await;
    let [a] = cluster.keys().await;
    assert_eq!(sqlstate(&cluster.proxy().await, &format!("UPDATE seats SET n = -1 WHERE k = {a}")).await, "23514");
}

#[tokio::test]
async fn the_source_keeps_its_rows_until_the_targets_replica_has_them() {
    use nix::sys::signal::{Signal, kill};
    let cluster = with_items(Cluster::builder().machines(Machines::private(2).await)).await;
    let replica = Replica::of(&cluster.machines, 0).await;
    let (receiving, receiver) = (replica.login().connect().await, "SELECT pid FROM pg_stat_wal_receiver");
    eventually(&cluster.machine(0).await, "SELECT flush_lsn IS NOT NULL FROM pg_stat_replication", "t").await;
    let receiver = nix::unistd::Pid::from_raw(value(&receiving, receiver).await.parse().unwrap());
    kill(receiver, Signal::SIGSTOP).unwrap();
    let moving = Paused::at(&cluster, "2048-4095", "m1", "move-cleaning").await;
    let (home, source) = (cluster.machine(0).await, cluster.machine(1).await);
    let ((), left) = tokio::join!(moving.finish("move-cleaning"), async {
        eventually(
            &home,
            "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT keyway.replicas_behind%'",
            "1",
        )
        .await;
        let left = value(&source, "SELECT count(*) FROM items").await;
        kill(receiver, Signal::SIGCONT).unwrap();
        left
    });
    assert!(left != "0" && value(&source, "SELECT count(*) FROM items").await == "0");
}

#[tokio::test]
async fn status_fails_while_nothing_carries_a_move_on() {
    let mut cluster = with_items(Cluster::builder()).await;
    cluster.server.kill().await;
    let abandoned =
        "SELECT keyway.queue_moves('[{\"source_id\": 1, \"target_id\": 2, \"shards\": [0]}]', 'gone', NULL, NULL);
                     UPDATE keyway.move SET lease_until = now() - interval '1 minute'";
    run(&cluster.machine(0).await, abandoned).await;
    let status = cluster.command(&["status"]).await;
    assert!(!status.status.success() && status.stdout.contains("Move 1 is stuck"), "{}", status.output());
}

#[tokio::test]
async fn an_import_keeps_all_that_the_source_had() {
    let cluster = Cluster::builder().own_oracle().start().await;
    let server = cluster.oracle().await;
    run(&server, "CREATE DATABASE western TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'").await;
    run(&server, "CREATE DATABASE sorted TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'sv'").await;
    let source = cluster.oracle_login().database("western").connect().await;
    let schema = "ALTER DATABASE western SET TimeZone = 'America/Lima';
        CREATE TABLE names (k bigint, name text) PARTITION BY RANGE (k);
        CREATE TABLE all_names PARTITION OF names DEFAULT;
        INSERT INTO names SELECT g, 'Zoë' FROM generate_series(1, 20) g;
        ALTER TABLE names ADD CHECK (k > 10) NOT VALID;
        CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''fired''; END';
        CREATE TRIGGER fail BEFORE INSERT ON names FOR EACH ROW EXECUTE FUNCTION fail();
        ALTER TABLE all_names DISABLE TRIGGER fail;
        CREATE VIEW between_them AS SELECT 0 AS n;
        CREATE MATERIALIZED VIEW reader AS TABLE between_them;
        CREATE MATERIALIZED VIEW base AS SELECT 7 AS n;
        CREATE OR REPLACE VIEW between_them AS TABLE base";
    run(&source, schema).await;
    run(&cluster.proxy().await, "SELECT keyway.shard_table('names', 'k')").await;
    let import = async |database: &str| {
        let (from, to) = (cluster.oracle_login().database(database).url(), cluster.proxy_login().url());
        cluster.command(&["import", "--from", &from, "--to", &to, "--cutover"]).await
    };
    let refused = import("sorted").await;
    assert!(!refused.status.success() && refused.stderr.contains("collation sv of ICU"), "{}", refused.output());
    let done = import("western").await;
    assert!(done.status.success(), "{}", done.output());

    let client = cluster.proxy().await;
    run(&client, "INSERT INTO names VALUES (21, 'Zoë')").await;
    assert_eq!(sqlstate(&client, "INSERT INTO names VALUES (1)").await, "23514");
    let all = "SELECT count(*), current_setting('TimeZone'), (TABLE reader) FROM names WHERE name = 'Zoë'";
    assert_eq!(value(&client, all).await, "21|America/Lima|7");
}
