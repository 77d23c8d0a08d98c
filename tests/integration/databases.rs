//! Several databases behind one proxy.

use futures::future::join_all;
use nix::sys::signal::Signal;
use tokio_postgres::Client;

use crate::support::*;

const ITEMS: &str = "SELECT keyway.shard_table('items', 'k'); CREATE TABLE items (k int8 PRIMARY KEY, n serial);
    INSERT INTO items SELECT generate_series(1, 40)";

/// Databases are the whole server's, so each test has servers of its own.
async fn start(builder: Builder) -> Cluster {
    builder.machines(Machines::private(2).await).start().await
}

async fn enter(proxy: &Proxy, database: &str) -> Client {
    proxy.login().database(database).connect().await
}

async fn refusal_at_login(login: Login) -> String {
    login.try_connect().await.unwrap_err().code().unwrap().code().to_owned()
}

async fn on_machines(cluster: &Cluster, database: &str, query: &str) -> Vec<String> {
    let ask = async |index| value(&cluster.machines.login(index).database(database).connect().await, query).await;
    join_all((0..cluster.machines.count).map(ask)).await
}

async fn await_none(cluster: &Cluster, rows: &str) {
    for index in 0..cluster.machines.count {
        eventually(&cluster.machine(index).await, &format!("SELECT count(*) FROM {rows}"), "0").await;
    }
}

async fn with_items(cluster: &Cluster, database: &str) {
    run(&cluster.proxy().await, &format!("CREATE DATABASE {database}")).await;
    run(&enter(&cluster.server, database).await, ITEMS).await;
}

#[tokio::test]
async fn databases_are_created_copied_and_dropped_through_any_proxy() {
    let cluster = start(Cluster::builder()).await;
    let (other, admin) = (cluster.another_proxy(&[]).await, enter(&cluster.server, "postgres").await);
    assert_eq!(value(&admin, "SELECT current_database()").await, "postgres");
    run(&admin, "CREATE DATABASE \"My shop\" ENCODING 'UTF8' TEMPLATE = template0").await;
    let shop = enter(&other, "My shop").await;
    run(&shop, ITEMS).await;
    let counts = on_machines(&cluster, "My shop", "SELECT count(*) FROM items").await;
    assert!(counts.iter().all(|count| count != "0"), "{counts:?}");
    assert_eq!(value(&cluster.proxy().await, "SELECT count(*) FROM keyway.tables").await, "0");
    let listed = cluster.proxy_login().tool("psql").await.env_remove("PGDATABASE").arg("-Xl").output().await.unwrap();
    assert!(String::from_utf8_lossy(&listed.stdout).contains("My shop"), "{listed:?}");

    // A client of another proxy is in the way, and goes on undisturbed.
    let copy = "CREATE DATABASE copy TEMPLATE \"My shop\"";
    assert_eq!(sqlstate(&admin, copy).await, "55006");
    run(&shop, "DELETE FROM items WHERE k > 30").await;
    drop(shop);
    run(&admin, copy).await;
    let (shop, copied) = (enter(&cluster.server, "My shop").await, enter(&other, "copy").await);
    run(&copied, "INSERT INTO items SELECT generate_series(31, 50)").await;
    assert_eq!(value(&copied, "SELECT count(*), count(DISTINCT n) FROM items").await, "50|50");
    assert_eq!(value(&shop, "SELECT count(*) FROM items").await, "30");
    let identity = "SELECT cluster, key FROM keyway.identity, keyway.secret";
    assert_ne!(on_machines(&cluster, "copy", identity).await[1], on_machines(&cluster, "My shop", identity).await[1]);

    drop(shop);
    run(&admin, "DROP DATABASE \"My shop\"").await;
    run(&copied, "BEGIN; DELETE FROM items").await;
    run(&admin, "DROP DATABASE copy WITH (FORCE)").await;
    assert!(copied.batch_execute("COMMIT").await.is_err());
    await_none(&cluster, "pg_database WHERE datname IN ('My shop', 'copy')").await;
    assert_eq!(refusal_at_login(other.login().database("copy")).await, "3D000");
    run(&admin, "CREATE DATABASE copy").await;
    assert_eq!(sqlstate(&enter(&other, "copy").await, "TABLE items").await, "42P01");
}

#[tokio::test]
async fn rights_and_errors_are_those_of_postgres() {
    let cluster = start(Cluster::builder().own_oracle().user("clerk", "")).await;
    let statements = [
        "CREATE DATABASE theirs WITH CONNECTION LIMIT = -1 ALLOW_CONNECTIONS false",
        "CREATE DATABASE theirs",
        "CREATE DATABASE other TEMPLATE missing",
        "CREATE DATABASE other OWNER nobody",
        "CREATE DATABASE other COLOUR 'red'",
        "DROP DATABASE missing",
        "DROP DATABASE IF EXISTS missing",
        "DROP DATABASE template1",
        &format!("DROP DATABASE {}", cluster.database),
        "SELECT 1; DROP DATABASE theirs",
        "SET default_transaction_read_only = on",
        "DROP DATABASE theirs",
        "RESET ALL; SET ROLE clerk",
        "CREATE DATABASE mine",
        "DROP DATABASE theirs",
        "RESET ROLE; ALTER ROLE clerk CREATEDB; SET ROLE clerk",
        "CREATE DATABASE mine TEMPLATE theirs",
        "RESET ROLE; ALTER DATABASE theirs IS_TEMPLATE true; SET ROLE clerk",
        "CREATE DATABASE mine TEMPLATE theirs",
        "SELECT datname, datdba::regrole, datallowconn FROM pg_database WHERE datname IN ('mine', 'theirs', 'other') ORDER BY 1",
        "RESET ROLE; ALTER DATABASE mine OWNER TO postgres; REVOKE CONNECT ON DATABASE mine FROM PUBLIC",
    ];
    cluster.same(Script::queries(statements).statement("DROP DATABASE IF EXISTS missing", &[]).sync()).await;
    assert_eq!(refusal_at_login(cluster.proxy_login().database("mine").user("clerk")).await, "42501");
    assert_eq!(refusal_at_login(cluster.proxy_login().database("theirs")).await, "55000");

    let (client, first) = (enter(&cluster.server, "mine").await, &cluster.database);
    for refused in [
        &format!("DROP DATABASE {first}"),
        &format!("CREATE DATABASE other TEMPLATE {first}"),
        "CREATE DATABASE other TEMPLATE mine",
        "CREATE DATABASE other TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'",
        "ALTER DATABASE theirs RENAME TO other",
    ] {
        assert_eq!(sqlstate(&client, refused).await, "0A000", "{refused}");
    }
    assert_eq!(cluster.on_machines("SELECT count(*) FROM pg_database WHERE datname = 'other'").await, ["0", "0"]);
}

#[tokio::test]
async fn another_proxy_cleans_up_after_one_that_was_killed() {
    let cluster = start(Cluster::builder()).await;
    with_items(&cluster, "shop").await;
    let kill_at = async |point: &str, sql: &str| {
        let mut victim = cluster.another_proxy(&[]).await;
        victim.pauses.arm(point);
        let client = victim.login().connect().await;
        let kill = async {
            victim.pauses.reached(point).await;
            victim.kill().await
        };
        assert!(tokio::join!(client.batch_execute(sql), kill).0.is_err());
    };
    for (point, sql) in [
        ("database-created-on-home", "CREATE DATABASE copy TEMPLATE shop"),
        ("database-furnished", "CREATE DATABASE copy TEMPLATE shop"),
        ("database-drop-deciding", "DROP DATABASE shop"),
    ] {
        kill_at(point, sql).await;
        assert_eq!(refusal_at_login(cluster.proxy_login().database("copy")).await, "3D000");
        assert_eq!(value(&enter(&cluster.server, "shop").await, "SELECT count(*) FROM items").await, "40");
        await_none(&cluster, "pg_database WHERE datname = 'copy'").await;
    }
    kill_at("database-drop-decided", "DROP DATABASE shop").await;
    assert_eq!(refusal_at_login(cluster.proxy_login().database("shop")).await, "3D000");
    await_none(&cluster, "pg_database WHERE datname = 'shop'").await;
}

#[tokio::test]
async fn an_idle_database_has_no_connections_and_its_commits_are_finished() {
    let settings = "[pool]\ndatabase_idle_timeout = \"100ms\"\n[limits]\nmax_open_databases = 1";
    let mut cluster = start(Cluster::builder().config(settings)).await;
    with_items(&cluster, "shop").await;
    await_none(&cluster, "pg_stat_activity WHERE datname = 'shop'").await;

    let mut victim = cluster.another_proxy(&[]).await;
    let client = enter(&victim, "shop").await;
    victim.pauses.arm("commit-decided");
    let kill = async {
        victim.pauses.reached("commit-decided").await;
        victim.kill().await
    };
    assert!(tokio::join!(client.batch_execute("DELETE FROM items"), kill).0.is_err());
    await_none(&cluster, "pg_prepared_xacts").await;
    assert_eq!(on_machines(&cluster, "shop", "SELECT count(*) FROM items").await, ["0", "0"]);
    await_none(&cluster, "pg_stat_activity WHERE datname = 'shop'").await;

    run(&cluster.proxy().await, "CREATE DATABASE copy TEMPLATE shop").await;
    let client = enter(&cluster.server, "shop").await;
    assert_eq!(refusal_at_login(cluster.proxy_login().database("copy")).await, "53300");
    drop(client);
    let _idle = enter(&cluster.server, "copy").await;
    assert!(cluster.server.process.stop(Signal::SIGTERM).await.success());
    assert_eq!(on_machines(&cluster, "copy", "SELECT count(*) FROM keyway.proxy").await[0], "0");
}

#[tokio::test]
async fn the_commands_cover_every_database() {
    let (cluster, spare) = tokio::join!(start(Cluster::builder()), Machines::private(1));
    let command = async |arguments: &str| {
        let finished = cluster.command(&arguments.split(' ').collect::<Vec<_>>()).await;
        (finished.status.success(), finished.output())
    };
    let succeed = async |arguments: &str| {
        let (has_succeeded, output) = command(arguments).await;
        assert!(has_succeeded, "{arguments}: {output}");
        output
    };
    with_items(&cluster, "shop").await;
    let (admin, client) = (cluster.proxy().await, enter(&cluster.server, "shop").await);

    // A database of that name on the new server is somebody else's.
    let server = spare.login(0).connect().await;
    run(&server, "CREATE DATABASE shop").await;
    run(&spare.login(0).database("shop").connect().await, "CREATE TABLE precious ()").await;
    let add = format!("machine add m3 postgres://127.0.0.1:{}/first", spare.port(0));
    assert!(command(&add).await.1.contains("in database \"shop\""));
    assert_eq!(sqlstate(&admin, "DROP DATABASE shop (FORCE)").await, "55000");
    run(&server, "DROP DATABASE shop").await;
    succeed(&add).await;

    succeed("move --database shop --shards 0-999 --to m3").await;
    let (has_succeeded, output) = command("machine remove m3").await;
    assert!(
        !has_succeeded && output.contains("in database \"shop\": machine \"m3\" still owns 1000 shards"),
        "{output}"
    );
    assert_eq!(value(&admin, "SELECT count(*) FROM keyway.machines").await, "3");
    succeed("machine drain m3").await;
    succeed("machine remove m3").await;
    assert_eq!(value(&client, "SELECT count(*) FROM items").await, "40");
    assert_eq!(value(&client, "SELECT count(*) FROM keyway.machines").await, "2");

    assert!(succeed("status").await.contains("shop"));
    assert!(succeed("rebalance --dry-run").await.contains("In database shop"));
    succeed("restore-point before").await;
    let misplace = "ALTER TABLE items ADD extra int";
    run(&cluster.machines.login(1).database("shop").connect().await, misplace).await;
    let (has_succeeded, output) = command("verify").await;
    assert!(!has_succeeded && output.contains("in database shop"), "{output}");
}
