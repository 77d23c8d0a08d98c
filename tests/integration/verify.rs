//! `keyway verify`. Differences are planted straight on the machines.

use std::cell::Cell;
use std::collections::BTreeSet;

use futures::future::join_all;

use crate::support::*;

/// One of each kind of object, including all that Keyway makes differ between machines.
const SCHEMA: &str = "
    SELECT keyway.shard_table('orders', 'id');
    SELECT keyway.shard_table('tags', 'name');
    SELECT keyway.shard_table('\"Odd One\"', 'key');
    SELECT keyway.reference_table('rates');
    SELECT keyway.reference_table('zones');
    CREATE EXTENSION citext;
    CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE TYPE pair AS (a int, b text);
    CREATE DOMAIN positive AS int CHECK (VALUE > 0);
    CREATE FUNCTION same() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE FUNCTION twice(n int) RETURNS int LANGUAGE sql AS 'SELECT 2 * n';
    CREATE FUNCTION humble() RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
        ASSERT current_setting('application_name') <> 'keyway control'; RETURN true; END $$;
    CREATE TABLE zones (id serial PRIMARY KEY, name citext UNIQUE DEFERRABLE);
    CREATE TABLE rates (id serial PRIMARY KEY, zone int REFERENCES zones, rate float8 DEFAULT random(),
                        seen timestamptz DEFAULT clock_timestamp(), token uuid DEFAULT gen_random_uuid());
    CREATE TRIGGER same BEFORE UPDATE ON rates FOR EACH ROW EXECUTE FUNCTION same();
    CREATE TABLE orders (id bigint PRIMARY KEY, serial bigserial, zone int REFERENCES zones, mood mood,
                         total positive DEFAULT 1, note text, CONSTRAINT short CHECK (length(note) < 9));
    CREATE INDEX by_zone ON orders (zone) WHERE humble();
    CREATE TRIGGER same BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION same();
    CREATE POLICY cheap ON orders USING (total < 9);
    CREATE TABLE tags (name text, day int) PARTITION BY RANGE (day);
    CREATE TABLE early_tags PARTITION OF tags FOR VALUES FROM (0) TO (9);
    CREATE TABLE \"Odd One\" (key uuid);
    CREATE TABLE notes (id int GENERATED ALWAYS AS IDENTITY, body text);
    CREATE VIEW big AS SELECT id FROM orders WHERE total > 5;
    CREATE MATERIALIZED VIEW bodies AS SELECT body FROM notes;
    INSERT INTO zones (name) VALUES ('north'), ('south');
    INSERT INTO rates (zone) VALUES (1), (2);
    INSERT INTO orders (id) SELECT generate_series(1, 50);
    INSERT INTO tags SELECT 'Zoë' || n, 1 FROM generate_series(1, 50) n;
    INSERT INTO \"Odd One\" SELECT gen_random_uuid() FROM generate_series(1, 50);
    INSERT INTO notes (body) VALUES ('at home')";

async fn furnished(builder: Builder) -> Cluster {
    let cluster = builder.start().await;
    let client = cluster.proxy().await;
    for sql in SCHEMA.split(";\n") {
        run(&client, sql).await;
    }
    cluster
}

/// Each as `machine check object`.
async fn problems(cluster: &Cluster) -> BTreeSet<String> {
    let finished = cluster.command(&["verify", "--json"]).await;
    let report = finished.json();
    let problems = report["problems"].as_array().unwrap();
    assert_eq!([finished.status.success(), report["ok"] == true], [problems.is_empty(); 2], "{report:#}");
    let line = |problem: &serde_json::Value| {
        ["machine", "check", "object"].map(|key| problem[key].as_str().unwrap().to_owned())
    };
    problems.iter().map(|problem| line(problem).join(" ").trim_end().to_owned()).collect()
}

async fn assert_sound(cluster: &Cluster) {
    let finished = cluster.command(&["verify"]).await;
    assert!(finished.status.success() && finished.stdout.contains("no problems"), "{}", finished.output());
}

/// Writes past a table's guard, and leaves the guard as it was.
fn unguarded(table: &str, guard: &str, sql: &str) -> String {
    format!("ALTER TABLE {table} DISABLE TRIGGER {guard}; {sql}; ALTER TABLE {table} ENABLE ALWAYS TRIGGER {guard}")
}

fn as_replica(sql: &str) -> String {
    format!("SET session_replication_role = replica; SET keyway.copying = on; {sql}; RESET session_replication_role")
}

#[tokio::test]
async fn each_kind_of_difference_is_named_and_nothing_else() {
    let mut cluster = furnished(Cluster::builder()).await;
    cluster.server.kill().await;
    assert_sound(&cluster).await;

    let [at_home] = cluster.keys().await;
    let stray = as_replica(&format!("INSERT INTO orders (id) VALUES ({at_home})"));
    let null_key = as_replica("INSERT INTO tags VALUES (NULL, 1)");
    let other_value = unguarded("rates", "keyway_copy_guard", "UPDATE rates SET rate = rate + 1e-15 WHERE id = 1");
    let extra_row = unguarded("zones", "keyway_copy_guard", "INSERT INTO zones VALUES (9, 'west')");
    let off_home = unguarded("notes", "keyway_home_guard", "INSERT INTO notes OVERRIDING SYSTEM VALUE VALUES (9)");
    let plants = [
        (2, &*stray, "placement public.orders"),
        (2, &null_key, "placement public.early_tags"),
        (3, &off_home, "placement public.notes"),
        (2, &other_value, "reference public.rates"),
        (4, &extra_row, "reference public.zones"),
        (2, "SELECT keyway.own_shards(set_bit(keyway.owned_shards(), 7, 1))", "map"),
        (3, "DROP TRIGGER \"Keyway_shard_guard\" ON orders", "guard public.orders"),
        (1, "ALTER TABLE zones DISABLE TRIGGER keyway_capture_update", "guard public.zones"),
        (3, "ALTER TABLE rates ENABLE TRIGGER same", "guard public.rates"),
        (2, "INSERT INTO keyway.rule VALUES ('public', 'later', 'reference', '{}')", "rule public.later"),
        (4, "DELETE FROM keyway.rule WHERE table_name = 'tags'", "rule public.tags"),
        (2, "DROP TABLE \"Odd One\"", "schema public.\"Odd One\""),
        (2, "ALTER TABLE orders ALTER serial DROP NOT NULL", "schema public.orders.serial"),
        (3, "ALTER TABLE orders ALTER total SET DEFAULT 2", "schema public.orders.total"),
        (4, "ALTER TABLE rates ALTER token TYPE text", "schema public.rates.token"),
        (2, "ALTER TABLE orders DROP CONSTRAINT short", "schema short on public.orders"),
        (3, "DROP INDEX by_zone", "schema public.by_zone"),
        (4, "CREATE INDEX extra ON orders (mood)", "schema public.extra"),
        (2, "CREATE OR REPLACE VIEW big AS SELECT id FROM orders WHERE total > 6", "schema public.big"),
        (3, "ALTER FUNCTION twice STRICT", "schema public.twice(integer)"),
        (4, "ALTER TABLE orders DISABLE TRIGGER same", "schema same on public.orders"),
        (2, "ALTER POLICY cheap ON orders USING (true)", "schema cheap on public.orders"),
        (3, "ALTER TABLE orders ENABLE ROW LEVEL SECURITY", "schema public.orders"),
        (3, "ALTER TYPE mood ADD VALUE 'mad'", "schema public.mood"),
        (4, "ALTER TYPE pair ADD ATTRIBUTE c int", "schema public.pair"),
        (4, "ALTER DOMAIN positive DROP CONSTRAINT positive_check", "schema public.positive"),
        (4, "CREATE EXTENSION pgcrypto", "schema pgcrypto"),
        (4, "GRANT SELECT ON notes TO PUBLIC", "schema public.notes"),
        (2, "ALTER SEQUENCE orders_serial_seq MAXVALUE 9999", "schema public.orders_serial_seq"),
        (3, "CREATE SCHEMA spare", "schema spare"),
    ];
    let machines = join_all((0..4).map(|index| cluster.machine(index))).await;
    let mut expected = BTreeSet::new();
    for (number, sql, problem) in plants {
        run(&machines[number - 1], sql).await;
        expected.insert(format!("m{number} {problem}"));
    }
    assert_eq!(problems(&cluster).await, expected);
    let text = cluster.command(&["verify"]).await.stdout;
    for line in [
        &format!("m2: table public.orders has 1 misplaced row, such as key \"{at_home}\""),
        "m4: reference table public.zones differs from home's copy: it has 3 rows, and home 2",
        "m3: index public.by_zone is missing",
    ] {
        assert!(text.contains(line), "{text}");
    }

    // A move excuses its own shards, and no others.
    let moving = format!(
        "DROP VIEW IF EXISTS keyway.foreign_shards CASCADE; CREATE VIEW keyway.foreign_shards (machine_id, shard) AS
         VALUES (2, 7), (2, keyway.shard_of('public.orders', {at_home}))"
    );
    run(&machines[0], &moving).await;
    assert!(expected.remove("m2 map") && expected.remove("m2 placement public.orders"));
    run(&machines[2], &stray).await;
    expected.insert("m3 placement public.orders".into());
    assert_eq!(problems(&cluster).await, expected);
    assert!(cluster.command(&["verify"]).await.stdout.contains("A move is running"));
}

#[tokio::test]
async fn reference_tables_stay_identical_under_writers_ddl_and_crashes() {
    let mut cluster = furnished(Cluster::builder().machines(Machines::private(3).await)).await;
    let other = cluster.another_proxy(&[]).await;
    let logins = [cluster.proxy_login(), other.login()];
    let (running, written) = (Cell::new(true), Cell::new(0));
    let repeat = async |login: &Login, statements: &[&str]| {
        while running.get() {
            let client = login.try_connect().await;
            for sql in statements.iter().cycle().take_while(|_| running.get()) {
                let Ok(client) = &client else { break };
                match client.batch_execute(sql).await {
                    Ok(()) => written.set(written.get() + 1),
                    Err(_) if client.is_closed() => break,
                    Err(_) => tokio::time::sleep(std::time::Duration::from_millis(20)).await,
                }
            }
        }
    };
    let more_writes = async || {
        let goal = written.get() + 20;
        wait_until("more is written", async || written.get() >= goal).await;
    };
    let writes = [
        "INSERT INTO rates (zone) VALUES (1), (2)",
        "UPDATE rates SET rate = random(), seen = now() WHERE id = 1",
        "DELETE FROM rates WHERE id = (SELECT max(id) FROM rates WHERE id > 2)",
    ];
    let ddl = ["CREATE TABLE brief (id serial PRIMARY KEY)", "SELECT pg_sleep(0.2)", "DROP TABLE brief"];
    let checks = async {
        for _ in 0..3 {
            more_writes().await;
            assert_sound(&cluster).await;
        }
        for (victim, name) in [(2, "m3"), (0, "m1")] {
            cluster.machines.crash(victim).await;
            let found = problems(&cluster).await;
            assert_eq!(Vec::from_iter(found), [format!("{name} machine")]);
            cluster.machines.start(victim).await;
            more_writes().await;
            assert_sound(&cluster).await;
        }
        running.set(false);
    };
    tokio::join!(join_all(logins.iter().map(|login| repeat(login, &writes))), repeat(&logins[1], &ddl), checks);

    // Home has committed a row that the copies have only prepared. Verify waits for the other proxy to finish it.
    let client = cluster.proxy().await;
    cluster.server.pauses.arm("commit-decided");
    let insert = tokio::spawn(async move { client.batch_execute("INSERT INTO zones (name) VALUES ('east')").await });
    cluster.server.pauses.reached("commit-decided").await;
    cluster.server.kill().await;
    assert_eq!(Told::by(&insert.await.unwrap()), Told::Unknown);
    assert_sound(&cluster).await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM zones").await, ["3"; 3]);
    let sums = cluster.on_machines("SELECT md5(string_agg(r::text, '' ORDER BY id)) FROM rates r").await;
    assert!(sums.iter().all(|sum| *sum == sums[0]), "{sums:?}");
}
