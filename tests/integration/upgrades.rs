//! Opening a cluster that another release has made or used.

use nix::sys::signal::Signal;

use crate::moves::{assert_clean, assert_same};
use crate::support::*;

const FORMAT: &str = "SELECT format FROM keyway.identity";

/// Starts this build's proxy, and kills it just before it commits these machines' upgrades. It upgrades all at once.
async fn kill_upgrade(cluster: &Cluster, machines: &[&str]) {
    let points: Vec<String> = machines.iter().map(|own| format!("upgrade-committing-{own}")).collect();
    let (pauses, ports) = (Pauses::create(), Ports::claim());
    points.iter().for_each(|point| pauses.arm(point));
    let listen = [format!("--listen=127.0.0.1:{}", ports.first), format!("--http-listen=127.0.0.1:{}", ports.http())];
    let mut proxy = cluster.spawn(&["serve", &listen[0], &listen[1]], &[pauses.env()]);
    for point in &points {
        pauses.reached(point).await;
    }
    proxy.stop(Signal::SIGKILL).await;
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_cluster_of_the_last_release_opens_whole() {
    let mut cluster = Cluster::builder().program(released()).start().await;
    let rules = "SELECT keyway.shard_table('users', 'id'), keyway.global_index('users', 'email'),
        keyway.shard_table('loans', 'branch, member'), keyway.range_table('events', 'day', '{2025-01-01,2025-07-01}'),
        keyway.shard_table('posts', 'author'), keyway.salt_key('posts', '1', 8, 'number'),
        keyway.shard_table('orders', 'owner'), keyway.id_column('orders', 'id'),
        keyway.shard_table('lines', 'owner'), keyway.colocate_references('lines'),
        keyway.reference_table('countries')";
    run(&cluster.proxy().await, rules).await;
    let schema = "CREATE TABLE countries (code int PRIMARY KEY);
        CREATE TABLE users (id bigint PRIMARY KEY, email text UNIQUE, country int REFERENCES countries, coins int);
        CREATE TABLE loans (branch text, member int);
        CREATE TABLE events (day date, number serial);
        CREATE TABLE posts (author int, number int NOT NULL);
        CREATE TABLE orders (owner bigint, id bigint PRIMARY KEY);
        CREATE TABLE lines (owner bigint, order_id bigint REFERENCES orders);
        CREATE TABLE notes (id serial);
        CREATE FUNCTION coins_of(who bigint) RETURNS int STABLE LANGUAGE sql AS 'SELECT coins FROM users WHERE id = who'";
    cluster.both(schema).await;
    run(&cluster.proxy().await, "SELECT keyway.route_function('coins_of', 'who')").await;
    let fill = |first: i32| {
        let series = format!("FROM generate_series({first}, {first} + 99) n");
        format!(
            "INSERT INTO countries SELECT n {series}; INSERT INTO users SELECT n, 'u' || n, n, 0 {series};
             INSERT INTO loans SELECT 'b' || n % 3, n {series}; INSERT INTO posts SELECT n % 2, n {series};
             INSERT INTO events SELECT date '2024-10-01' + 4 * n {series}; INSERT INTO notes DEFAULT VALUES"
        )
    };
    cluster.both(&fill(1)).await;
    let place_orders = "INSERT INTO orders SELECT n, keyway.next_id(n) FROM generate_series(1, 20) n";
    run(&cluster.proxy().await, &format!("{place_orders}; INSERT INTO lines TABLE orders")).await;
    cluster.succeed(&["move", "--shards", "1024-1535", "--to", "m4"]).await;

    let [home, _, third, _] = cluster.keys().await;
    let transfer =
        format!("UPDATE users SET coins = 5 WHERE id = {home}; UPDATE users SET coins = -5 WHERE id = {third}");
    run(&cluster.oracle().await, &transfer).await;
    let (client, catalog) = (cluster.proxy().await, "TABLE keyway.tables ORDER BY 2; TABLE keyway.shards ORDER BY 1");
    let before = rows(&client, catalog).await;
    cluster.server.pauses.switch_off("recovery");
    cluster.server.pauses.arm("commit-decided");
    tokio::spawn(async move { client.batch_execute(&transfer).await });
    cluster.server.pauses.reached("commit-decided").await;
    cluster.server.kill().await;
    cluster.server.pauses.release("commit-decided");
    cluster.server.pauses.switch_on("recovery");
    assert_eq!(cluster.on_machines(COUNT_PREPARED).await, ["0", "0", "1", "0"]);

    let earlier = std::mem::replace(&mut cluster.server.program, current());
    let has_all = "SELECT (format > 1) = (to_regclass('keyway.last_commit') IS NOT NULL) FROM keyway.identity";
    for (index, machines) in [(0, &["m1", "m3"][..]), (2, &["m3"])] {
        kill_upgrade(&cluster, machines).await;
        assert_eq!(cluster.on_machines(FORMAT).await[index], "1");
        assert_eq!(cluster.on_machines(has_all).await, ["t"; 4]);
    }
    cluster.server.restart().await;
    assert_eq!(cluster.on_machines(FORMAT).await, vec![value(&Cluster::new().await.machine(0).await, FORMAT).await; 4]);
    cluster.wait_until_nothing_is_prepared().await;
    eventually(&cluster.machine(2).await, "SELECT count(*) FROM pg_trigger WHERE tgname = 'keyway_shard_guard'", "0")
        .await;
    let client = cluster.proxy().await;
    assert_eq!(rows(&client, catalog).await, before);

    cluster.both(&fill(101)).await;
    run(&client, place_orders).await;
    cluster.succeed(&["move", "--shards", "2048-2500", "--to", "m2"]).await;
    let queries = [
        "TABLE users ORDER BY id",
        "SELECT id FROM users WHERE email = 'u7'",
        &format!("SELECT coins_of({third})"),
        "SELECT * FROM loans WHERE branch = 'b1' AND member = 7",
        "SELECT count(DISTINCT number), min(day) FROM events WHERE day > '2025-02-01'",
        "SELECT count(*), sum(number) FROM posts WHERE author = 1",
        "SELECT count(*) FROM countries",
        "TABLE notes ORDER BY id",
    ];
    assert_same(&cluster, &queries).await;
    let joined = "SELECT count(DISTINCT id), count(order_id) FROM orders LEFT JOIN lines ON order_id = id";
    assert_eq!(value(&client, joined).await, "40|20");
    assert_eq!(sqlstate(&client, "INSERT INTO users VALUES (999, 'u7')").await, "23505");
    assert_clean(&cluster).await;

    cluster.server.program = earlier;
    let refused = cluster.command(&["serve"]).await;
    assert!(!refused.status.success() && refused.output().contains("Upgrade Keyway"), "{}", refused.output());
}

#[tokio::test]
async fn routines_of_another_shape_are_replaced_all_at_once() {
    let mut cluster = Cluster::new().await;
    cluster.server.kill().await;
    let older = "DROP FUNCTION keyway.stake; CREATE FUNCTION keyway.stake(boolean) RETURNS int RETURN 1;
        DROP VIEW keyway.shards CASCADE; CREATE VIEW keyway.shards AS SELECT 1 AS other;
        CREATE VIEW keyway.shard_load AS SELECT keyway.stake(true) FROM keyway.shards;
        UPDATE keyway.identity SET routines = 'older', routines_version = 0";
    let result =
        "SELECT prorettype::regtype, routines_version > 0 FROM pg_proc, keyway.identity WHERE proname = 'stake'";
    for index in 0..4 {
        run(&cluster.machine(index).await, older).await;
    }
    kill_upgrade(&cluster, &["m3"]).await;
    assert_eq!(cluster.on_machines(result).await[2], "integer|f");
    cluster.server.restart().await;
    assert_eq!(cluster.on_machines(result).await, ["text|t"; 4]);
    assert_eq!(value(&cluster.proxy().await, "SELECT count(machine) FROM keyway.shards").await, "4096");
}

#[tokio::test]
async fn a_proxy_serves_a_later_releases_catalog_and_leaves_it_alone() {
    let mut cluster = Cluster::new().await;
    let later = "ALTER FUNCTION keyway.stake COST 7;
        UPDATE keyway.identity SET routines = 'later', routines_version = routines_version + 1, format = format + 1";
    for index in 0..4 {
        run(&cluster.machine(index).await, later).await;
    }
    cluster.server.restart().await;
    cluster.sharded("t", "k", "k int").await;
    cluster.both("INSERT INTO t SELECT generate_series(1, 50)").await;
    assert_same(&cluster, &["SELECT sum(k) FROM t"]).await;
    let kept = "SELECT procost, routines = 'later' FROM pg_proc, keyway.identity WHERE proname = 'stake'";
    assert_eq!(cluster.on_machines(kept).await, ["7|t"; 4]);
}
