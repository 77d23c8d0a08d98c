//! Schema changes reach every machine, or none.

use crate::fixtures::*;
use crate::support::*;

const COLUMNS: &str = "SELECT string_agg(attname, ',' ORDER BY attnum) FROM pg_attribute \
                       WHERE attrelid = 'items'::regclass AND attnum > 0 AND NOT attisdropped";

#[tokio::test]
async fn ddl_reaches_every_machine() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let script = Script::queries([
        "ALTER TABLE items ADD COLUMN size int NOT NULL DEFAULT 3, DROP COLUMN note",
        "CREATE INDEX by_size ON items (size)",
        "ALTER TABLE items RENAME id TO key",
        "COMMENT ON TABLE items IS 'it''s; fine'",
        "VACUUM ANALYZE items",
        "INSERT INTO items (key) VALUES (101), (102), (103)",
        &format!("SELECT * FROM items WHERE key = {b}"),
        "SELECT count(*), sum(size) FROM items",
    ]);
    assert_eq!(lines(&cluster.same(script).await, "Row"), [&format!("{b}|3"), "103|309"]);
    assert_eq!(cluster.on_machines(COLUMNS).await, ["key,size"; 4]);
    assert_eq!(cluster.on_machines("SELECT to_regclass('by_size')").await, ["by_size"; 4]);
    cluster.same(Script::queries(["TRUNCATE items"])).await;
    assert_empty(&cluster, "items").await;
    cluster.same(Script::queries(["DROP TABLE items", ALL_ITEMS])).await;
    assert_eq!(cluster.on_machines("SELECT to_regclass('items')").await, ["NULL"; 4]);
}

#[tokio::test]
async fn ddl_that_fails_on_one_machine_or_rolls_back_changes_none() {
    let (cluster, keys) = items(Cluster::builder()).await;
    let failing = keys.map(|id| format!("ALTER TABLE items ADD COLUMN size int, ADD CHECK (id <> {id})"));
    assert_eq!(lines(&cluster.same(Script::queries(failing)).await, "Error"), ["23514"; 4]);
    let add = "ALTER TABLE items ADD COLUMN size int DEFAULT 1";
    let script = Script::queries(["BEGIN", add, "SELECT sum(size) FROM items", "ROLLBACK", ALL_ITEMS]);
    assert_eq!(lines(&cluster.same(script).await, "Row")[0], "100");
    assert_eq!(cluster.on_machines(COLUMNS).await, ["id,note"; 4]);
}

#[tokio::test]
async fn a_migration_creates_and_fills_a_table_in_one_transaction() {
    let cluster = Cluster::new().await;
    run(&cluster.proxy().await, "SELECT keyway.shard_table('items', 'id')").await;
    let fill = format!("INSERT INTO items VALUES {}", list(1..=50, |id| format!("({id})")));
    for ending in ["ROLLBACK", "COMMIT"] {
        cluster
            .same(Script::queries(["BEGIN", "CREATE TABLE items (id int)", &fill, ALL_ITEMS, ending, ALL_ITEMS]))
            .await;
    }
    assert_placed(&cluster, "items", "id").await;
}

#[tokio::test]
async fn a_new_column_of_a_reference_table_agrees_everywhere() {
    let cluster = Cluster::new().await;
    cluster.reference("units", "name text PRIMARY KEY").await;
    cluster.both("INSERT INTO units VALUES ('kg'), ('m')").await;
    for column in ["seen timestamptz DEFAULT now()", "luck float8 DEFAULT random()", "number serial"] {
        cluster.both(&format!("ALTER TABLE units ADD COLUMN {column}")).await;
        let copies = cluster.on_machines("SELECT array_agg(units ORDER BY name) FROM units").await;
        assert!(copies.iter().all(|copy| *copy == copies[0]), "{column}: {copies:#?}");
    }
}

#[tokio::test]
async fn a_concurrent_index_that_fails_on_one_machine_is_finished_by_a_second_run() {
    let (cluster, [_, _, c, _]) = items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    let create = format!("CREATE INDEX CONCURRENTLY ratio ON items ((1 / (id - {c})))");
    let error = failure(&client, &create).await;
    assert!(error.code().code() == "22012" && format!("{error:?}").contains("m3"), "{error:?}");
    run(&client, &format!("DELETE FROM items WHERE id = {c}")).await;
    run(&client, &create).await;
    let valid = "SELECT indisvalid FROM pg_index WHERE indexrelid = 'ratio'::regclass";
    assert_eq!(cluster.on_machines(valid).await, ["t"; 4]);
    assert_eq!(sqlstate(&client, &create).await, "42P07");
}

#[tokio::test]
async fn constraints_that_no_machine_can_check_are_refused() {
    let (cluster, _) = items(Cluster::builder()).await;
    cluster.reference("parts", "id bigint, item bigint").await;
    let client = cluster.proxy().await;
    for sql in [
        "ALTER TABLE items ADD CONSTRAINT refused EXCLUDE (note WITH =)",
        "ALTER TABLE parts ADD CONSTRAINT refused FOREIGN KEY (item) REFERENCES items",
    ] {
        let error = failure(&client, sql).await;
        assert!(error.code().code() == "0A000" && error.hint().is_some(), "{sql}: {error:?}");
    }
    let traces = "SELECT to_regclass('refused'), count(*) FROM pg_constraint WHERE conname = 'refused'";
    assert_eq!(cluster.on_machines(traces).await, ["NULL|0"; 4]);
    run(&client, "CREATE UNIQUE INDEX ON items (note, id)").await;
}

#[tokio::test]
async fn ddl_never_leaves_rows_in_the_wrong_place() {
    let (cluster, _) = items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    run(&client, "SELECT keyway.shard_table('ruled', 'id')").await;
    run(&client, "CREATE TABLE plain (id bigint); INSERT INTO plain SELECT generate_series(1, 100)").await;
    for (sql, table) in [
        ("ALTER TABLE plain RENAME TO ruled", "ruled"),
        ("CREATE TABLE ruled AS SELECT generate_series(1::int8, 100) AS id", "ruled"),
        ("ALTER TABLE items ALTER id TYPE bigint USING id + 1000", "items"),
    ] {
        match client.batch_execute(sql).await {
            Ok(()) => assert_placed(&cluster, table, "id").await,
            Err(error) => assert!(error.as_db_error().unwrap().hint().is_some(), "{sql}: {error:?}"),
        }
        run(&client, "DROP TABLE IF EXISTS ruled").await;
    }
    assert_placed(&cluster, "items", "id").await;
}

#[tokio::test]
async fn the_upkeep_of_rules_works_under_any_plan() {
    let (cluster, _) = items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    run(&client, "SELECT keyway.reference_table('hues'); CREATE TABLE hues (id int PRIMARY KEY)").await;
    run(&client, "SELECT keyway.shard_table('tags', 'item')").await;
    run(&client, "CREATE TABLE tags (item int8 REFERENCES items, hue int REFERENCES hues)").await;
    // Statistics can lead to any of these, and some compute a column before a join has dropped its row.
    let methods = ["nestloop", "indexscan", "bitmapscan", "hashjoin", "seqscan"];
    for chosen in 0..1 << methods.len() {
        let switch = |(bit, method)| format!("SET LOCAL enable_{method} = {};", chosen >> bit & 1);
        let settings: String = methods.iter().enumerate().map(switch).collect();
        let upkeep = "keyway.bind_rules(s), keyway.check_inheritance(s), keyway.note_probed_indexes(s),
            keyway.check_foreign_keys(s), keyway.check_policies(s), keyway.check_reference_tables(s),
            keyway.check_cascades(s), keyway.note_local_references(s), keyway.note_remote_references(s) FROM keyway.every_relation() s";
        run(&cluster.machine(0).await, &format!("DISCARD PLANS; SET LOCAL jit = off; {settings} SELECT {upkeep}"))
            .await;
    }
    assert_eq!(cluster.on_machines("SELECT count(*) FROM keyway.local_reference").await, ["0"; 4]);
}
