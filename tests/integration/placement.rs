//! Where rows live: the hash, the rules and the guard.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::fixtures::*;
use crate::support::*;

/// Checks the proxy's shard and machine for each value against one of Postgres's hash functions.
async fn assert_hashes_agree(column_type: &str, function: &str, edges: &[&str], values: impl Strategy<Value = String>) {
    let cluster = Cluster::new().await;
    cluster.sharded("keyed", "key", &format!("key {column_type}")).await;
    let (proxy, oracle) = (cluster.proxy().await, cluster.oracle().await);
    let mut runner = TestRunner::deterministic();
    let random = (0..300).map(|_| values.new_tree(&mut runner).unwrap().current());
    for key in edges.iter().map(|edge| edge.to_string()).chain(random) {
        let literal = format!("'{}'", key.replace('\'', "''"));
        let shard = value(&oracle, &format!("SELECT {function}({literal}, 4096) & 4095")).await;
        let machine = shard.parse::<usize>().unwrap() / 1024 + 1;
        let route = rows(&proxy, &format!("EXPLAIN (ROUTE) SELECT * FROM keyed WHERE key = {literal}")).await;
        assert_eq!(route[0], format!("direct|1|shard {shard} on m{machine}"), "{literal}");
    }
}

#[tokio::test]
async fn integers_hash_as_in_postgres() {
    let edges = ["0", "-1", "2147483647", "2147483648", "-2147483649", "9223372036854775807", "-9223372036854775808"];
    let of_every_width = (any::<i64>(), 0..64_u32).prop_map(|(value, shift)| (value >> shift).to_string());
    assert_hashes_agree("bigint", "hashint8extended", &edges, of_every_width).await;
}

#[tokio::test]
async fn text_hashes_as_in_postgres() {
    let edges = ["", " ", "Zoë", "it's", "back\\slash", "twelve bytes", "thirteen byte"];
    assert_hashes_agree("text", "hashtextextended", &edges, "[ -~]{0,40}|[^\\x00]{0,20}").await;
}

#[tokio::test]
async fn uuids_hash_as_in_postgres() {
    let edges = ["00000000-0000-0000-0000-000000000001", "FFFFFFFF-FFFF-FFFF-FFFF-FFFFFFFFFFFF"];
    let uuids = any::<u128>().prop_map(|bits| uuid::Uuid::from_u128(bits).to_string());
    assert_hashes_agree("uuid", "uuid_hash_extended", &edges, uuids).await;
}

#[tokio::test]
async fn the_catalog_shows_the_map() {
    let (cluster, _) = items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    assert_eq!(
        rows(&client, "SELECT machine, min(shard), max(shard), count(*) FROM keyway.shards GROUP BY 1 ORDER BY 1")
            .await,
        ["m1|0|1023|1024", "m2|1024|2047|1024", "m3|2048|3071|1024", "m4|3072|4095|1024"]
    );
    assert_eq!(value(&client, "SELECT count(*) FROM keyway.machines").await, "4");
    assert!(value(&client, "SELECT * FROM keyway.tables").await.contains("items"));
    assert_eq!(value(&client, "SELECT keyway.shard_of('items', 42), keyway.shard_of('items', -7)").await, "2095|18");
    assert_placed(&cluster, "items", "id").await;
}

#[tokio::test]
async fn explain_route_describes_and_does_not_run() {
    let (cluster, [a, b, ..]) = items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    for (sql, expected) in [
        ("SELECT * FROM items WHERE id = 42".into(), ("direct", 1)),
        (format!("SELECT * FROM items WHERE id IN ({a}, {b})"), ("merge", 2)),
        (ALL_ITEMS.into(), ("merge", 4)),
        (format!("DELETE FROM items WHERE id = {b}"), ("direct", 1)),
    ] {
        let route = client.query(&format!("EXPLAIN (ROUTE) {sql}"), &[]).await.unwrap();
        assert_eq!((route[0].get::<_, &str>("strategy"), route[0].get::<_, i32>("machines")), expected, "{sql}");
        assert!(!route[0].get::<_, &str>("detail").is_empty());
    }
    cluster.same(Script::queries([ALL_ITEMS])).await;
}

#[tokio::test]
async fn a_machine_rejects_rows_that_it_does_not_own() {
    let (cluster, [a, b, ..]) = empty_items(Cluster::builder()).await;
    cluster.both("CREATE TABLE plain (n int)").await;
    let machine = cluster.machine(1).await;
    run(&machine, &insert(b)).await;
    for sql in [&insert(a), &format!("UPDATE items SET id = {a}"), "INSERT INTO plain VALUES (1)"] {
        failure(&machine, sql).await;
    }
    let copy = Script::new().copy("COPY items FROM STDIN", [format!("{a}\tcopied\n")]);
    assert_eq!(lines(&cluster.machine_login(1).raw().await.play(&copy).await, "Error").len(), 1);
    assert_eq!(rows(&machine, "SELECT id FROM items").await, [b.to_string()]);
}

#[tokio::test]
async fn a_trigger_cannot_misplace_a_row() {
    let (cluster, [a, b, ..]) = empty_items(Cluster::builder()).await;
    let body = format!("BEGIN NEW.id := {a}; RETURN NEW; END");
    cluster.both(&format!("CREATE FUNCTION rekey() RETURNS trigger LANGUAGE plpgsql AS '{body}'")).await;
    // Triggers fire in order of name, so this one comes after any other of its kind.
    cluster.both("CREATE TRIGGER zzz BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION rekey()").await;
    failure(&cluster.proxy().await, &insert(b)).await;
    assert_empty(&cluster, "items").await;
}

#[tokio::test]
async fn a_plain_table_lives_on_home() {
    let cluster = Cluster::new().await;
    let create = "CREATE TABLE plain (id serial PRIMARY KEY, n int UNIQUE)";
    let fill = "INSERT INTO plain (n) SELECT generate_series(1, 50)";
    cluster
        .same(Script::queries([create, fill, "SELECT n, rank() OVER (ORDER BY n DESC) FROM plain ORDER BY n"]))
        .await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM plain").await, ["50", "0", "0", "0"]);
}

#[tokio::test]
async fn a_rule_binds_to_an_empty_table_and_belongs_to_the_name() {
    let cluster = Cluster::new().await;
    let client = cluster.proxy().await;
    let fill = |table| format!("INSERT INTO {table} VALUES {}", list(1..=50, |id| format!("({id})")));
    let rule = "SELECT keyway.shard_table('things', 'id')";
    run(&client, "CREATE TABLE things (id int)").await;
    run(&client, &fill("things")).await;
    assert!(failure(&client, rule).await.hint().is_some());
    assert_eq!(value(&client, "SELECT count(*) FROM things").await, "50");

    for sql in ["TRUNCATE things", rule, "DROP TABLE things", "CREATE TABLE things (id int)", &fill("things")] {
        run(&client, sql).await;
    }
    assert_placed(&cluster, "things", "id").await;
    run(&client, "ALTER TABLE things RENAME TO renamed").await;
    run(&client, &fill("renamed")).await;
    assert_eq!(value(&client, "SELECT count(*) FROM renamed").await, "100");
    assert_placed(&cluster, "renamed", "id").await;
}

#[tokio::test]
async fn rules_may_come_from_the_config_file() {
    let rules = "[[tables]]\nname = 'shop.\"Orders\"'\nkey = \"id\"\n[[tables]]\nname = \"units\"\nreference = true";
    let mut cluster = Cluster::builder().config(rules).start().await;
    for sql in
        ["CREATE SCHEMA shop", "CREATE TABLE shop.\"Orders\" (id int)", "CREATE TABLE units (id int PRIMARY KEY)"]
    {
        cluster.both(sql).await;
    }
    cluster.both(&format!("INSERT INTO shop.\"Orders\" VALUES {}", list(1..=50, |id| format!("({id})")))).await;
    // Declaring the same rules again, over tables that now have rows, changes nothing.
    cluster.server.restart().await;
    cluster.both("INSERT INTO units VALUES (1)").await;
    assert_placed(&cluster, "shop.\"Orders\"", "id").await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM units").await, ["1"; 4]);
}
