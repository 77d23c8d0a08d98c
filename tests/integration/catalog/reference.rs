//! Every copy of a reference table holds exactly home's rows.

use super::{as_owner, assert_refused, run_each};
use crate::support::{Cluster, run, sqlstate};

async fn assert_copies_agree(cluster: &Cluster, table: &str, count: usize) {
    let digest = format!("SELECT count(*), md5(string_agg(t::text, ' ' ORDER BY t::text)) FROM {table} t");
    let copies = cluster.on_machines(&digest).await;
    assert!(copies.iter().all(|copy| *copy == copies[0]), "{table}: {copies:?}");
    assert!(copies[0].starts_with(&format!("{count}|")), "{table}: {copies:?}");
}

#[tokio::test]
async fn rows_arrive_whole_whatever_the_sessions_settings() {
    let (cluster, owner) = as_owner().await;
    let statements = [
        "SELECT keyway.reference_table('r')",
        "CREATE TABLE r (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, gone int, note text, doc json, list int[],
                         at timestamptz DEFAULT clock_timestamp(), span interval DEFAULT '-1 day -3 seconds',
                         x float8 DEFAULT random(), twice float8 GENERATED ALWAYS AS (x * 2) STORED)",
        "ALTER TABLE r DROP gone",
        "SET DateStyle = 'SQL, DMY'",
        "SET IntervalStyle = sql_standard",
        "SET extra_float_digits = -10",
        "SET TimeZone = 'Asia/Kolkata'",
        r#"INSERT INTO r (note, doc, list) VALUES ('Zoë "(,\', '{"a":  1}', '{1,NULL}'), ('', NULL, '{}'), (NULL, 'null', NULL)"#,
        "UPDATE r SET x = random() WHERE id < 3",
        "INSERT INTO r (id) OVERRIDING SYSTEM VALUE VALUES (3) ON CONFLICT (id) DO UPDATE SET x = excluded.x",
        "DELETE FROM r WHERE id = 2",
    ];
    run_each(&owner, &statements).await;
    assert_copies_agree(&cluster, "r", 2).await;
}

#[tokio::test]
async fn a_table_with_no_primary_key_keeps_its_duplicates() {
    let cluster = Cluster::new().await;
    cluster.reference("r", "n numeric, doc json").await;
    let statements = [
        "INSERT INTO r VALUES (1, '{}'), (1, '{}'), (1.0, '{}'), (2, '{}'), (NULL, NULL)",
        "UPDATE r SET n = n + 1",
        "DELETE FROM r WHERE n IS NULL OR scale(n) = 1",
    ];
    run_each(&cluster.proxy().await, &statements).await;
    assert_copies_agree(&cluster, "r", 3).await;
}

#[tokio::test]
async fn a_write_larger_than_one_batch_arrives() {
    let cluster = Cluster::new().await;
    cluster.reference("r", "id int PRIMARY KEY, filler text").await;
    run(&cluster.proxy().await, "INSERT INTO r SELECT n, repeat('x', 3000) FROM generate_series(1, 1000) n").await;
    assert_copies_agree(&cluster, "r", 1000).await;
}

#[tokio::test]
async fn triggers_run_once_and_their_changes_arrive_in_order() {
    let (cluster, owner) = as_owner().await;
    let statements = [
        "SELECT keyway.reference_table('r')",
        "CREATE TABLE r (id int PRIMARY KEY, seen int DEFAULT 0)",
        "CREATE TABLE audit (id int)",
        // It changes rows of the same statement whose own triggers have yet to run.
        "CREATE FUNCTION count_up() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             UPDATE r SET seen = seen + 1; INSERT INTO audit VALUES (NEW.id); RETURN NULL; END $$",
        "CREATE TRIGGER count_up AFTER INSERT ON r FOR EACH ROW EXECUTE FUNCTION count_up()",
        "INSERT INTO r VALUES (1), (2), (3)",
    ];
    run_each(&owner, &statements).await;
    assert_eq!(cluster.on_machines("SELECT sum(seen) FROM r").await, ["9"; 4]);
    assert_eq!(cluster.on_machines("SELECT count(*) FROM audit").await, ["3", "0", "0", "0"]);
}

#[tokio::test]
async fn foreign_keys_check_and_cascade_on_every_machine() {
    let (cluster, owner) = as_owner().await;
    let [.., last] = cluster.keys::<4>().await;
    let statements = [
        "SELECT keyway.reference_table('countries')",
        "SELECT keyway.reference_table('cities')",
        "SELECT keyway.shard_table('users', 'id')",
        "CREATE TABLE countries (code text PRIMARY KEY)",
        "CREATE TABLE cities (country text REFERENCES countries ON UPDATE CASCADE ON DELETE CASCADE)",
        "CREATE TABLE offices (country text REFERENCES countries ON UPDATE CASCADE ON DELETE SET NULL)",
        "CREATE TABLE users (id int8, country text REFERENCES countries ON UPDATE CASCADE)",
        "INSERT INTO countries VALUES ('zr'), ('su')",
        "INSERT INTO cities VALUES ('zr'), ('su')",
        "INSERT INTO offices VALUES ('su')",
        &format!("INSERT INTO users VALUES ({last}, 'zr')"),
        "UPDATE countries SET code = 'cd' WHERE code = 'zr'",
        "DELETE FROM countries WHERE code = 'su'",
    ];
    run_each(&owner, &statements).await;
    assert_eq!(sqlstate(&owner, "DELETE FROM countries").await, "23503");
    assert_eq!(cluster.on_machines("SELECT country FROM cities").await, ["cd"; 4]);
    assert_eq!(cluster.on_machines("SELECT min(country) FROM users").await, ["NULL", "NULL", "NULL", "cd"]);
}

#[tokio::test]
async fn a_partitioned_table_is_copied_with_rows_that_change_partition() {
    let (cluster, owner) = as_owner().await;
    let statements = [
        "SELECT keyway.reference_table('r')",
        "CREATE TABLE r (id int PRIMARY KEY) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF r FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE high PARTITION OF r DEFAULT",
        "INSERT INTO r VALUES (1), (9), (20)",
        "UPDATE r SET id = id + 2",
    ];
    run_each(&owner, &statements).await;
    assert_copies_agree(&cluster, "r", 3).await;
    assert_copies_agree(&cluster, "high", 2).await;
}

#[tokio::test]
async fn a_write_that_would_not_be_shipped_is_rejected() {
    let cluster = Cluster::new().await;
    cluster.reference("r", "id int").await;
    assert_refused(&cluster.machine(0).await, "INSERT INTO r VALUES (1)").await;
    let copy = cluster.machine(1).await;
    run(&copy, "SET keyway.shipping = on; SET keyway.applying = on; SET session_replication_role = replica").await;
    assert_refused(&copy, "INSERT INTO r VALUES (1)").await;
}

#[tokio::test]
async fn a_change_fails_everywhere_if_a_copy_lacks_the_row() {
    let cluster = Cluster::new().await;
    let client = cluster.proxy().await;
    cluster.reference("r", "id int PRIMARY KEY, n int").await;
    run(&client, "INSERT INTO r VALUES (1, 0)").await;
    run(&cluster.machine(3).await, "TRUNCATE r").await;
    assert_eq!(sqlstate(&client, "UPDATE r SET n = 1").await, "40001");
    assert_eq!(cluster.on_machines("SELECT max(n) FROM r").await, ["0", "0", "0", "NULL"]);
}
