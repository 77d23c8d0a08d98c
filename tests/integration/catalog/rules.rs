//! How rules bind to tables, and stay bound through DDL.

use super::{as_owner, assert_refused, run_each};
use crate::support::{Cluster, rows, run, sqlstate, value};

const RULES: &str = "SELECT schema, name, key, present FROM keyway.tables WHERE kind <> 'plain' ORDER BY 1, 2";

#[tokio::test]
async fn a_rule_follows_renames_and_outlives_its_table() {
    let cluster = Cluster::new().await;
    let client = cluster.proxy().await;
    cluster.sharded("orders", "customer", "customer int").await;
    let renames = [
        "INSERT INTO orders VALUES (42)",
        "ALTER TABLE orders RENAME TO \"Sales\"",
        "ALTER TABLE \"Sales\" RENAME customer TO \"buyerId\"",
        "CREATE SCHEMA shop",
        "ALTER TABLE \"Sales\" SET SCHEMA shop",
        "ALTER SCHEMA shop RENAME TO store",
    ];
    run_each(&client, &renames).await;
    assert_eq!(rows(&client, RULES).await, ["store|Sales|buyerId|t"]);
    assert_eq!(cluster.on_machines("SELECT key FROM keyway.tables").await, ["buyerId"; 4]);

    run(&client, "DROP TABLE store.\"Sales\"").await;
    assert_eq!(rows(&client, RULES).await, ["store|Sales|buyerId|f"]);
    run(&client, "CREATE TABLE store.\"Sales\" (other int)").await;
    assert_eq!(sqlstate(&client, "INSERT INTO store.\"Sales\" VALUES (1)").await, "42703");
    run(&client, "SELECT keyway.plain_table('store.\"Sales\"')").await;
    run(&client, "INSERT INTO store.\"Sales\" VALUES (1)").await;
    assert!(rows(&client, RULES).await.is_empty());

    // A rule waits for its key's column, unless it is the one to come later.
    run_each(&client, &["SELECT keyway.shard_table('carts', 'owner')", "CREATE TABLE carts (id int)"]).await;
    assert_eq!(sqlstate(&client, "SELECT keyway.shard_table('carts', 'onwer')").await, "42703");
    run(&client, "ALTER TABLE carts ADD owner int").await;
    run(&client, "INSERT INTO carts SELECT g, g FROM generate_series(1, 50) g").await;
    assert_eq!(cluster.on_machines("SELECT count(*) > 0 FROM carts").await, ["t"; 4]);
}

#[tokio::test]
async fn a_name_is_resolved_by_the_callers_search_path() {
    let cluster = Cluster::new().await;
    let client = cluster.proxy().await;
    let statements = [
        "CREATE SCHEMA shop",
        "CREATE TABLE public.old (id int)",
        "SET search_path = shop, public",
        "SELECT keyway.shard_table('OLD', 'ID')",
        "SELECT keyway.shard_table('fresh', 'id')",
    ];
    run_each(&client, &statements).await;
    assert_eq!(rows(&client, RULES).await, ["public|old|id|t", "shop|fresh|id|f"]);
}

#[tokio::test]
async fn only_the_same_rule_may_be_declared_for_a_table_with_rows() {
    let (cluster, owner) = as_owner().await;
    let [.., last] = cluster.keys::<4>().await;
    run_each(&owner, &["SELECT keyway.shard_table('t', 'a')", "CREATE TABLE t (a int8, b int8)"]).await;
    run(&owner, &format!("INSERT INTO t VALUES ({last}, 0)")).await;
    run(&owner, "SELECT keyway.shard_table('t', 'a')").await;
    for change in ["shard_table('t', 'b')", "reference_table('t')", "plain_table('t')"] {
        assert_refused(&owner, &format!("SELECT keyway.{change}")).await;
    }
    assert_eq!(cluster.on_machines("SELECT key FROM keyway.tables").await, ["a"; 4]);
    run_each(&owner, &["DELETE FROM t", "SELECT keyway.shard_table('t', 'b')"]).await;
    assert_eq!(cluster.on_machines("SELECT key FROM keyway.tables").await, ["b"; 4]);
}

#[tokio::test]
async fn a_key_must_be_of_a_type_that_hashes_as_it_compares() {
    let (_cluster, owner) = as_owner().await;
    run_each(&owner, &["SELECT keyway.shard_table('t', 'k')", "CREATE DOMAIN slug AS varchar(20)"]).await;
    for column in ["k numeric", "k char(4)", "k int[]", "n int, k int GENERATED ALWAYS AS (n + 1) STORED"] {
        assert_refused(&owner, &format!("CREATE TABLE t ({column})")).await;
    }
    assert_eq!(sqlstate(&owner, "SELECT keyway.shard_table('u', 'a, a')").await, "42602");
    run(&owner, "CREATE TABLE t (k slug)").await;
    assert_eq!(value(&owner, "SELECT keyway.shard_of('t', 'acme')").await, "1267");
    run(&owner, "CREATE VIEW v AS SELECT 1 AS k").await;
    assert_eq!(sqlstate(&owner, "SELECT keyway.shard_table('v', 'k')").await, "42809");
}

#[tokio::test]
async fn a_key_may_be_retyped_while_its_rows_stay_put() {
    let (cluster, owner) = as_owner().await;
    run_each(&owner, &["SELECT keyway.shard_table('t', 'k')", "CREATE TABLE t (k int)"]).await;
    for key in 1..=20 {
        run(&owner, &format!("INSERT INTO t VALUES ({key})")).await;
    }
    run(&owner, "ALTER TABLE t ALTER COLUMN k TYPE bigint").await;
    assert_refused(&owner, "ALTER TABLE t ALTER COLUMN k TYPE text").await;
    assert_refused(&owner, "ALTER TABLE t ALTER COLUMN k TYPE bigint USING k + 1").await;
    let [first] = cluster.keys().await;
    assert_eq!(sqlstate(&cluster.machine(1).await, &format!("INSERT INTO t VALUES ({first})")).await, "0A000");
}

#[tokio::test]
async fn guards_come_back_when_disabled_or_dropped() {
    let (cluster, owner) = as_owner().await;
    let [first] = cluster.keys().await;
    run_each(&owner, &["SELECT keyway.shard_table('t', 'k')", "CREATE TABLE t (k int)"]).await;
    for ddl in ["ALTER TABLE t DISABLE TRIGGER USER", "DROP TRIGGER \"Keyway_shard_guard\" ON t"] {
        run(&owner, ddl).await;
        assert_eq!(sqlstate(&cluster.machine(1).await, &format!("INSERT INTO t VALUES ({first})")).await, "0A000");
    }
}

#[tokio::test]
async fn partitions_take_their_roots_rule_and_keep_it_when_detached() {
    let (cluster, owner) = as_owner().await;
    let [_, second] = cluster.keys().await;
    let statements = [
        "SELECT keyway.shard_table('events', 'k')",
        "CREATE TABLE events (k int8, day int) PARTITION BY RANGE (day)",
        "CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10)",
        &format!("INSERT INTO events VALUES ({second}, 1)"),
        "CREATE TABLE late (k int8, day int)",
        &format!("INSERT INTO late VALUES ({second}, 11)"),
    ];
    run_each(&owner, &statements).await;
    assert_refused(&owner, "ALTER TABLE events ATTACH PARTITION late FOR VALUES FROM (10) TO (20)").await;
    assert_refused(&owner, "SELECT keyway.shard_table('early', 'day')").await;

    run(&owner, "ALTER TABLE events DETACH PARTITION early").await;
    assert_eq!(rows(&owner, RULES).await, ["public|early|k|t", "public|events|k|t"]);
    assert_eq!(sqlstate(&cluster.machine(0).await, &format!("INSERT INTO early VALUES ({second}, 1)")).await, "0A000");
    run(&owner, "ALTER TABLE events ATTACH PARTITION early FOR VALUES FROM (0) TO (10)").await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM events").await, ["0", "1", "0", "0"]);
}

#[tokio::test]
async fn reconciling_a_settled_schema_writes_only_its_note_and_locks_no_table() {
    let cluster = Cluster::new().await;
    cluster.sharded("s", "k", "k serial PRIMARY KEY").await;
    cluster.reference("r", "id serial PRIMARY KEY").await;
    cluster.both("CREATE TABLE p (id serial PRIMARY KEY)").await;
    let traces = "SELECT (SELECT string_agg(relname, ' ') FROM pg_stat_xact_all_tables WHERE n_tup_ins + n_tup_upd + n_tup_del > 0),
                  count(*) FROM pg_locks JOIN pg_class c ON c.oid = relation
                  WHERE pid = pg_backend_pid() AND relnamespace = 'public'::regnamespace";
    let (home, other) = (cluster.machine(0).await, cluster.machine(1).await);
    let orders = value(&home, "BEGIN; SELECT keyway.reconcile(NULL)").await;
    run(&other, &format!("BEGIN; SELECT keyway.reconcile('{orders}')")).await;
    assert_eq!([value(&home, traces).await, value(&other, traces).await], ["schema_change|0"; 2]);
}
