//! Spreading a giant key over several shards.

use super::*;

const COLUMNS: &str = "tenant int, id bigserial, n int, PRIMARY KEY (tenant, id)";
const CONTENTS: &str = "SELECT tenant, count(*), sum(n) FROM orders GROUP BY 1 ORDER BY 1";

#[tokio::test]
async fn a_salted_key_spreads_its_writes_and_its_reads_ask_just_those_machines() {
    let mut cluster = Cluster::builder().config("[[tables]]\nname = \"orders\"\nkey = \"tenant\"").start().await;
    cluster.both(&format!("CREATE TABLE orders ({COLUMNS}); INSERT INTO orders (tenant, n) VALUES (7, 1)")).await;
    run(&cluster.proxy().await, "SELECT keyway.salt_key('orders', '42', 2, 'id')").await;
    // The config file's rule is still the same rule.
    cluster.server.restart().await;
    let proxy = cluster.proxy().await;
    for n in 0..30 {
        cluster.both(&format!("INSERT INTO orders (tenant, n) VALUES (42, {n})")).await;
    }
    let mut spread = counts(&cluster, "orders WHERE tenant = 42").await;
    spread.retain(|&count| count > 0);
    assert!(spread.len() == 2 && spread.iter().all(|&count| count > 5), "{spread:?}");
    assert_reach(&cluster, "orders", &[("tenant = 42", 2), ("tenant = 42 AND id = -1", 1), ("tenant = 7", 1)]).await;
    assert_eq!(machines(&proxy, "INSERT INTO orders (tenant) VALUES (7)").await, 1);
    assert_same(&cluster, &[CONTENTS]).await;
    run(&proxy, "CREATE UNIQUE INDEX ON orders (tenant, n)").await;
    for _ in 0..6 {
        assert_eq!(sqlstate(&proxy, "INSERT INTO orders (tenant, n) VALUES (42, 1)").await, "23505");
    }
    assert_eq!(sqlstate(&proxy, "SELECT keyway.salt_key('orders', '042', 3, 'id')").await, "22023");
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn a_key_that_has_rows_is_salted_in_place_and_then_moved_apart() {
    let cluster = Cluster::new().await;
    cluster.sharded("orders", "tenant", COLUMNS).await;
    cluster.both("INSERT INTO orders (tenant, n) SELECT CASE WHEN n > 50 THEN 42 ELSE -n END, n FROM generate_series(1, 350) n").await;
    let proxy = cluster.proxy().await;
    assert_eq!(sqlstate(&proxy, "SELECT keyway.salt_key('orders', '42', 3, 'id')").await, "0A000");
    assert_eq!(sqlstate(&proxy, "SELECT keyway.salt_key('orders', '42', 3, 'n', in_place => true)").await, "42P16");
    let shards = rows(&proxy, "SELECT unnest(keyway.salt_key('orders', '42', 3, 'id', in_place => true))").await;
    assert_reach(&cluster, "orders", &[("tenant = 42", 1)]).await;
    for (shard, machine) in shards[1..].iter().zip(["m1", "m4"]) {
        cluster.succeed(&["move", "--shards", shard, "--to", machine]).await;
    }
    assert!(matches!(counts(&cluster, "orders WHERE tenant = 42").await[..], [60..140, 0, 60..140, 60..140]));
    assert_reach(&cluster, "orders", &[("tenant = 42", 3), ("tenant = -1", 1)]).await;
    assert_eq!(rows(&proxy, "SELECT machine FROM keyway.salts ORDER BY 1").await, ["m1", "m3", "m4"]);
    assert_same(&cluster, &[CONTENTS]).await;
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn a_time_is_salted_as_utc_whatever_the_sessions_zone() {
    let (cluster, days) = (Cluster::new().await, ["2025-01-01", "2025-01-02", "2025-01-03"]);
    cluster.sharded("events", "at", "at timestamptz, id int NOT NULL").await;
    let proxy = cluster.proxy().await;
    run(&proxy, "SET TimeZone = 'America/New_York'").await;
    for day in days {
        cluster.both(&format!("INSERT INTO events SELECT '{day} 00:00+00', generate_series(1, 5)")).await;
        run(&proxy, &format!("SELECT keyway.salt_key('events', '{day}', 4, 'id', in_place => true)")).await;
        assert_reach(&cluster, "events", &[(&format!("at = '{day} 00:00+00'"), 1)]).await;
        run(&proxy, &format!("SELECT keyway.shard_of('events', '{day}')")).await;
    }
}
