//! What migration tools and ORMs do to a schema.

use tokio_postgres::Client;

use crate::fixtures::*;
use crate::support::*;

const ORDERS: &str = "id bigserial PRIMARY KEY, tenant int8 NOT NULL";

async fn assert_refused(client: &Client, sql: &str, hint: &str) {
    let error = failure(client, sql).await;
    assert!(error.code().code() == "0A000" && error.hint().unwrap().contains(hint), "{sql}: {error:?}");
}

#[tokio::test]
async fn a_foreign_key_to_an_id_is_kept_within_one_key() {
    let cluster = Cluster::new().await;
    cluster.sharded("orders", "tenant", ORDERS).await;
    cluster.sharded("lines", "tenant", "tenant int8, order_id int8, amount int").await;
    let (client, [a, b, ..]) = (cluster.proxy().await, cluster.keys::<4>().await);
    let sharing = "SELECT k FROM generate_series(100, 999) k WHERE keyway.shard_of('orders', k) < 1024 LIMIT 1";
    let beside_a = value(&client, sharing).await;
    cluster.both(&format!("INSERT INTO orders VALUES (1, {a}), (2, {b}), (3, {beside_a})")).await;
    let add = "ALTER TABLE lines ADD FOREIGN KEY (order_id) REFERENCES orders ON DELETE CASCADE INITIALLY DEFERRED";
    let too_late = format!(
        "{add}; INSERT INTO lines VALUES ({a}, 2); SET CONSTRAINTS ALL IMMEDIATE; SELECT keyway.colocate_references('lines')"
    );
    assert_refused(&client, &too_late, "drop the foreign key").await;
    assert_eq!(sqlstate(&client, "SELECT keyway.colocate_references('unknown')").await, "42809");
    run(&client, "SELECT keyway.colocate_references('lines')").await;
    assert_eq!(sqlstate(&client, &format!("INSERT INTO lines VALUES ({a}, 3); {add}")).await, "23503");
    cluster.both(add).await;
    cluster.both("ALTER TABLE lines RENAME TO parts; ALTER TABLE orders RENAME id TO number").await;
    cluster.both("INSERT INTO parts SELECT tenant, number, n FROM orders, generate_series(1, 3) n").await;

    // Whether or not the other key is on the same machine.
    for stray in [
        format!("INSERT INTO parts VALUES ({a}, 2)"),
        format!("INSERT INTO parts VALUES ({a}, 3)"),
        format!("UPDATE parts SET tenant = {beside_a} WHERE order_id = 1"),
        format!("UPDATE parts SET tenant = {b} WHERE order_id = 1"),
        format!("INSERT INTO parts VALUES ({a}, 9); INSERT INTO orders VALUES (9, {beside_a})"),
    ] {
        assert_eq!(sqlstate(&client, &stray).await, "23503", "{stray}");
    }
    assert_refused(&client, &format!("UPDATE orders SET tenant = {beside_a} WHERE tenant = {a}"), "new row").await;
    run(&client, &format!("BEGIN; SELECT keyway.colocate_references('parts', false); INSERT INTO parts VALUES ({a}, 2); SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK")).await;

    let keyed = format!("SELECT amount FROM parts p JOIN orders ON order_id = number WHERE p.tenant = {b} ORDER BY 1");
    assert!(rows(&client, &format!("EXPLAIN (ROUTE) {keyed}")).await[0].starts_with("direct"));
    let transcript = cluster
        .same(Script::queries([
            &keyed,
            &format!("INSERT INTO parts VALUES ({a}, 8, 0); INSERT INTO orders VALUES (8, {a}), (7, {b})"),
            &format!("UPDATE orders SET tenant = {a} WHERE number = 8"),
            "SELECT amount FROM parts JOIN orders ON number = order_id WHERE number = 2 ORDER BY 1 FOR UPDATE",
            "SELECT number, sum(amount) FROM orders LEFT JOIN parts ON order_id = number GROUP BY 1 ORDER BY 1",
            "SELECT order_id, (SELECT tenant FROM orders WHERE number = order_id) FROM parts GROUP BY 1 ORDER BY 1",
            "DELETE FROM orders o WHERE EXISTS (SELECT FROM parts WHERE order_id = o.number AND amount > 2)",
            "SELECT * FROM parts",
        ]))
        .await;
    assert_eq!(lines(&transcript, "Error"), [""; 0]);
    assert!(cluster.command(&["verify"]).await.output().contains("no problems"));
}

#[tokio::test]
async fn a_new_columns_foreign_key_is_checked_against_all_rows() {
    let (cluster, [a, ..]) = items(Cluster::builder()).await;
    cluster.reference("units", "name text PRIMARY KEY").await;
    let client = cluster.proxy().await;
    for column in
        ["parent int8 DEFAULT # REFERENCES items", "COLUMN parent int8 CONSTRAINT up REFERENCES items (id) DEFAULT #"]
    {
        let sql = format!("ALTER TABLE items ADD size numeric(4, 1), ADD {}", column.replace('#', &a.to_string()));
        run(&client, &format!("BEGIN; {sql}; ROLLBACK")).await;
        assert_eq!(sqlstate(&client, &format!("ALTER TABLE items ADD {}", column.replace('#', "-7"))).await, "23503");
    }
    let violating = "ALTER TABLE items ADD unit text DEFAULT 'kg' REFERENCES units";
    let script = Script::queries([violating, "INSERT INTO units VALUES ('kg')", violating]);
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["23503"]);
}

#[tokio::test]
async fn an_insert_on_several_machines_can_use_the_last_id() {
    let (cluster, keys) = empty_items(Cluster::builder()).await;
    cluster.both("CREATE TABLE batches (id serial)").await;
    let fill = |call: &str| format!("INSERT INTO items VALUES {}", list(keys, |id| format!("({id}, {call})")));
    let script = Script::queries([
        "INSERT INTO batches DEFAULT VALUES",
        &fill("currval('batches_id_seq')"),
        ALL_ITEMS,
        "DELETE FROM items; INSERT INTO batches DEFAULT VALUES",
        &fill("lastval()"),
        ALL_ITEMS,
    ]);
    assert_eq!(lines(&cluster.same(script).await, "Row").len(), 8);
}

#[tokio::test]
async fn tokio_postgres_runs_a_migration_and_uses_its_types() {
    let cluster = Cluster::new().await;
    run(&cluster.proxy().await, "SELECT keyway.shard_table('orders', 'tenant')").await;
    let mut outputs = Vec::new();
    for mut client in [cluster.oracle().await, cluster.proxy().await] {
        let migration = client.transaction().await.unwrap();
        let schema = format!("CREATE TYPE size AS ENUM ('s', 'm'); CREATE TABLE orders ({ORDERS}, size size)");
        migration.batch_execute(&schema).await.unwrap();
        let insert = migration.prepare("INSERT INTO orders (tenant, size) VALUES ($1, $2::text::size)").await.unwrap();
        let add = async |n: i64| migration.execute(&insert, &[&(n % 9), &["s", "m"][n as usize % 2]]).await.unwrap();
        futures::future::join_all((0..40).map(add)).await;
        migration
            .batch_execute("ALTER TABLE orders ADD total int8; UPDATE orders SET total = tenant * 2")
            .await
            .unwrap();
        migration.commit().await.unwrap();

        let reading = client.transaction().await.unwrap();
        let report = "SELECT sum(total)::int8, size FROM orders WHERE tenant > $1 GROUP BY tenant, 2 ORDER BY 1, 2";
        let portal = reading.bind(report, &[&2_i64]).await.unwrap();
        let mut output = Vec::new();
        for _ in 0..3 {
            let page = reading.query_portal(&portal, 5).await.unwrap();
            output.extend(page.iter().map(|row| (row.get::<_, i64>(0), row.columns()[1].type_().kind().clone())));
        }
        outputs.push(output);
    }
    assert!(outputs[0] == outputs[1] && outputs[0].len() == 12, "{outputs:?}");
    assert_placed(&cluster, "orders", "tenant").await;
}

#[tokio::test]
async fn ddl_does_not_run_functions_over_one_machines_rows() {
    let (cluster, _) = items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    let function =
        |name: &str, body: &str| format!("CREATE FUNCTION {name} RETURNS int8 STABLE LANGUAGE sql AS '{body}'");
    run(&client, "CREATE TABLE notes AS SELECT 1 AS id").await;
    run(&client, &function("total()", "SELECT count(*) FROM items")).await;
    run(&client, &function("noted()", "SELECT count(*) FROM notes")).await;
    run(&client, &function("own(who int8)", "SELECT count(*) FROM items WHERE id = who")).await;
    let policy = "CREATE POLICY mine ON items USING (public.own(id) > 0)";
    for sql in [
        "ALTER TABLE notes ADD total int8 DEFAULT total()",
        "ALTER TABLE items ADD notes int8 DEFAULT noted()",
        "ALTER TABLE items ALTER note TYPE int8 USING total()",
        "ALTER TABLE items ADD CHECK (total() < 50)",
        "CREATE POLICY noted ON items USING (noted() > 0)",
        policy,
    ] {
        assert_refused(&client, sql, "reference tables").await;
    }
    run(&client, "CREATE MATERIALIZED VIEW totals AS SELECT total()").await;
    assert_eq!(value(&client, "TABLE totals").await, value(&client, "SELECT count(*) FROM items").await);
    run(&client, "SELECT keyway.route_function('own', 'who')").await;
    run(&client, &format!("{policy}; ALTER TABLE notes ADD others int8 DEFAULT noted()")).await;
    assert_refused(&client, "DROP SCHEMA IF EXISTS public, keyway CASCADE", "Leave it out").await;
}

#[tokio::test]
async fn each_kind_of_object_can_be_made_and_used() {
    let cluster = Cluster::new().await;
    cluster.reference("units", "id serial PRIMARY KEY, name text").await;
    cluster.sharded("orders", "tenant", &format!("{ORDERS}, note text, unit int REFERENCES units")).await;
    run(&cluster.proxy().await, "SELECT keyway.shard_table('events', 'tenant')").await;
    let role = format!("clerk_of_{}", cluster.database);
    let script = include_str!("migrations/objects.sql").replace("$role", &role);
    let transcript = cluster.same(Script::queries(script.lines().filter(|line| !line.starts_with("--")))).await;
    assert_eq!(lines(&transcript, "Error"), [""; 0]);
    assert_placed(&cluster, "events", "tenant").await;
    assert!(cluster.command(&["verify"]).await.output().contains("no problems"));
}

#[tokio::test]
async fn a_sorted_insert_numbers_its_rows_in_that_order() {
    let (cluster, _) = items(Cluster::builder()).await;
    cluster.sharded("orders", "tenant", &format!("{ORDERS}, place int8, n int GENERATED ALWAYS AS IDENTITY")).await;
    let listed = format!("(VALUES {}) v (id)", list(1..=40, |id| format!("({id})")));
    for source in [&listed, "items"] {
        let insert = format!("INSERT INTO orders (tenant, place) SELECT id % 11, -id FROM {source} ORDER BY id DESC");
        let places = "SELECT array_agg(place ORDER BY id), array_agg(place ORDER BY n) FROM orders";
        let transcript = cluster.same(Script::queries([&insert, places, "TRUNCATE orders"])).await;
        assert_eq!(lines(&transcript, "Error"), [""; 0]);
    }
}
