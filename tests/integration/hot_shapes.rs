//! Statements that the proxy prepares for its clients, and rows whose machine it guesses. No client may be able to tell.

use crate::support::*;

const PREPARED: &str = "keyway_auto_prepared_statements_total";
const BLOCKED: &str = "SELECT count(*) FROM pg_locks WHERE NOT granted \
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

async fn with_orders() -> Cluster {
    let cluster = Cluster::builder().setting("threads = 1").start().await;
    cluster.sharded("orders", "k", "id bigserial PRIMARY KEY, k bigint NOT NULL, n bigint, small int2").await;
    cluster
        .both("INSERT INTO orders SELECT g, g, g FROM generate_series(1, 40) g; SELECT setval('orders_id_seq', 99)")
        .await;
    cluster
}

#[tokio::test]
async fn a_shape_is_prepared_once_it_is_hot_with_only_the_literals_that_vary() {
    let cluster = with_orders().await;
    let (client, mut key) = (cluster.proxy().await, 0);
    wait_until("the shape is prepared", async || {
        for _ in 0..40 {
            key = key % 40 + 1;
            let read = format!("SELECT n FROM orders WHERE k = {key} AND n > 0");
            assert_eq!(value(&client, &read).await, key.to_string());
        }
        cluster.server.metric(PREPARED).await > 40.0
    })
    .await;
    let kept =
        "SELECT DISTINCT query FROM pg_stat_activity WHERE datname = current_database() AND query ~ '^SELECT n FROM'";
    assert_eq!(value(&cluster.machine(1).await, kept).await, "SELECT n FROM orders WHERE k =  $1  AND n > 0");
}

#[tokio::test]
async fn replies_are_those_of_the_clients_own_protocol() {
    let cluster = with_orders().await;
    cluster.both("CREATE FUNCTION asked() RETURNS text LANGUAGE sql AS 'SELECT current_query()'").await;
    cluster.server.pauses.switch_off("prepare-probation");
    for sql in [
        "SELECT n, 5 FROM orders WHERE k = 3",
        "SELECT n FROM orders WHERE k = 3000000000 OR k = -2147483648",
        "UPDATE orders SET n = n + 1 WHERE k = 3",
        "UPDATE orders SET n = n + 1 WHERE n > 38",
        "UPDATE orders SET small = 70000 WHERE k = 99",
        "INSERT INTO orders (k, n) VALUES (1, 0), (2, 0), (3, 0), (4, 0)",
        "SELECT missing FROM orders WHERE k = 12345 AND lacking = 1",
        "SELECT n FROM orders WHERE k = 3 AND n = $1",
        "SELECT asked() FROM orders WHERE k = 5",
    ] {
        cluster.same(Script::queries([sql, "BEGIN", sql, sql, "ROLLBACK"]).statement(sql, &[]).sync()).await;
    }
    assert!(cluster.server.metric(PREPARED).await > 10.0);
}

#[tokio::test]
async fn a_statement_that_waits_for_ddl_gets_the_new_columns() {
    let cluster = with_orders().await;
    cluster.server.pauses.switch_off("prepare-probation");
    let (reader, changer, [key, ..]) = (cluster.proxy().await, cluster.proxy().await, cluster.keys::<4>().await);
    let (read, home) = (format!("SELECT * FROM orders WHERE k = {key}"), cluster.machine(0).await);
    let fan_out = format!("SELECT * FROM orders WHERE n = {key}");
    let rounds = [("", &read), ("BEGIN", &read), ("BEGIN; SELECT 1", &read), ("", &fan_out)];
    for (round, (start, read)) in rounds.into_iter().enumerate() {
        let before = value(&reader, read).await;
        run(&reader, start).await;
        run(&changer, &format!("BEGIN; ALTER TABLE orders ADD c{round} int DEFAULT 7")).await;
        let (after, ()) = tokio::join!(value(&reader, read), async {
            eventually(&home, BLOCKED, "1").await;
            run(&changer, "COMMIT").await;
        });
        assert_eq!(after, format!("{before}|7"));
        run(&reader, "COMMIT").await;
    }
}

#[tokio::test]
async fn a_string_gets_the_type_that_its_column_has_once_ddl_has_been_waited_for() {
    let cluster = Cluster::builder().one_connection().start().await;
    cluster.sharded("marks", "k", "k bigint, code text").await;
    cluster.server.pauses.switch_off("prepare-probation");
    let ([key, ..], reader, home) = (cluster.keys::<4>().await, cluster.proxy().await, cluster.machine(0).await);
    cluster.both(&format!("INSERT INTO marks VALUES ({key}, 'it''s')")).await;
    let read = |code: &str| format!("SELECT count(*) FROM marks WHERE k = {key} AND code = '{code}';");
    let untyped = "SELECT count(*) FROM marks WHERE k = $1 AND code = $2";
    let script = Script::queries([read("it''s"), read("its")]).statement(untyped, &[&key, &"it's"]).sync();
    cluster.same(script.statement(untyped, &[&"no number", &""]).sync()).await;
    assert!(cluster.server.metric(PREPARED).await >= 4.0);

    // The proxy learns of this too late for the read. As text, its trailing space would count.
    let padded = read("it''s ");
    for _ in 0..10 {
        assert_eq!(value(&reader, &padded).await, "0");
    }
    let changer = cluster.machine(0).await;
    run(&changer, "BEGIN; ALTER TABLE marks ALTER code TYPE char(9); SELECT keyway.announce()").await;
    let (count, ()) = tokio::join!(value(&reader, &padded), async {
        eventually(&home, BLOCKED, "1").await;
        run(&changer, "COMMIT").await;
    });
    assert_eq!(count, "1");
}

#[tokio::test]
async fn a_shape_that_suffers_by_a_shared_plan_goes_back_to_its_text() {
    let cluster = Cluster::builder().one_connection().start().await;
    cluster.sharded("events", "k", "k bigint, kind int, at int").await;
    let load = "INSERT INTO events SELECT 1, CASE WHEN g > 5000 THEN 0 ELSE g END, g FROM generate_series(1, 300000) g;
        CREATE INDEX ON events (kind); CREATE INDEX ON events (at) WHERE kind = 0; ANALYZE events";
    let client = cluster.proxy().await;
    run(&client, load).await;
    // Only a plan for this very value can use the second index.
    let (read, mut kind) =
        (|kind| format!("SELECT at FROM events WHERE k = 1 AND kind = {kind} ORDER BY at LIMIT 1"), 0);
    run(&client, "SET plan_cache_mode = force_generic_plan").await;
    wait_until("the shape is prepared", async || {
        for _ in 0..40 {
            kind += 1;
            run(&client, &read(kind)).await;
        }
        cluster.server.metric(PREPARED).await > 0.0
    })
    .await;
    let before = cluster.server.metric(PREPARED).await;
    for _ in 0..100 {
        assert_eq!(value(&client, &read(0)).await, "5001");
    }
    assert!(cluster.server.metric(PREPARED).await - before < 50.0);
}

#[tokio::test]
async fn a_row_that_is_named_by_its_primary_key_is_sought_on_one_machine_first() {
    let cluster = with_orders().await;
    let client = cluster.proxy().await;
    let fan_outs = async || cluster.server.metric("keyway_statements_total{strategy=\"merge\"}").await;
    let before = fan_outs().await;
    run(&client, "BEGIN; SELECT FROM orders WHERE k = 7; UPDATE orders SET n = 0 WHERE id = 7; ROLLBACK").await;
    assert_eq!(fan_outs().await, before);
    for _ in 0..3 {
        assert_eq!(value(&client, "SELECT k FROM orders WHERE id = 9 LIMIT 1").await, "9");
    }
    assert_eq!(fan_outs().await, before + 1.0);

    // A read that has found its rows so far tries the machines in turn.
    for id in 10..=30 {
        assert_eq!(value(&client, &format!("SELECT k FROM orders WHERE id = {id} LIMIT 1")).await, id.to_string());
    }
    assert!(fan_outs().await < before + 8.0);

    // Each guess is wrong for most rows, and all are once the rows have other keys.
    let of_each = |form: &'static str| (1..=12).map(move |id| form.replace('#', &id.to_string()));
    let steps = of_each(
        "BEGIN; SELECT FROM orders WHERE k = 1; UPDATE orders SET n = n + 1 WHERE id = # RETURNING k, n; COMMIT",
    )
    .chain(of_each("UPDATE orders SET k = k + 100 WHERE id = #"))
    .chain(of_each("SELECT k, n FROM orders WHERE id = #"))
    .chain(of_each("SELECT count(*) FROM orders WHERE id = # + 0 OR id = 20"))
    .chain(of_each("UPDATE orders SET k = k + 100 WHERE id = #"))
    .chain(of_each("SELECT count(*) FROM orders WHERE id = #"))
    .chain(of_each("DELETE FROM orders WHERE id = #"))
    .chain(of_each("SELECT k FROM orders WHERE id = #"));
    cluster.same(Script::queries(steps)).await;
}
