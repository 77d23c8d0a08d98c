//! Unique constraints that a global index keeps.

use super::*;
use crate::moves::Paused;

const ALL: &str = "SELECT * FROM users ORDER BY id";

/// Users 1 to 40, each with an address such as `7@x`.
async fn with_users(builder: Builder) -> Cluster {
    let cluster = builder.start().await;
    run(&cluster.proxy().await, "SELECT keyway.shard_table('users', 'id'), keyway.global_index('users', 'email')")
        .await;
    cluster.both("CREATE TABLE users (id int PRIMARY KEY, email text UNIQUE, name text)").await;
    cluster.both("INSERT INTO users SELECT n, n || '@x' FROM generate_series(1, 40) n").await;
    cluster
}

/// The entries are those of the rows, and no more.
async fn assert_entries(cluster: &Cluster) {
    let mut entries = Vec::new();
    for machine in 0..cluster.machines.count {
        entries.extend(
            rows(&cluster.machine(machine).await, "SELECT substr(entry, 3), key[1] FROM keyway.index_entry").await,
        );
    }
    let mut expected = rows(&cluster.oracle().await, "SELECT email, id FROM users WHERE email IS NOT NULL").await;
    entries.sort();
    expected.sort();
    assert_eq!(entries, expected);
    assert_eq!(counts(cluster, "keyway.index_change").await.iter().sum::<usize>(), 0);
}

#[tokio::test]
async fn every_kind_of_write_keeps_the_index_and_duplicates_fail_as_in_postgres() {
    let cluster = with_users(Cluster::builder()).await;
    cluster.sharded("teams", "id", "id int PRIMARY KEY").await;
    let mut script = Script::queries((50..58).map(|id| format!("INSERT INTO users VALUES ({id}, '1@x')")));
    for sql in [
        "INSERT INTO users VALUES (60, 'twice'), (61, 'twice'), (62, 'twice')",
        "INSERT INTO users VALUES (60, NULL), (61, NULL), (62, 'it''s \"{odd}\", too')",
        "UPDATE users SET email = '2@x' WHERE id = 3",
        "UPDATE users SET email = 'new' WHERE email = '3@x'",
        "UPDATE users SET id = id + 100 WHERE id BETWEEN 4 AND 9",
        "BEGIN; DELETE FROM users WHERE id = 10; SAVEPOINT s; INSERT INTO users VALUES (70, '11@x')",
        "ROLLBACK TO s; INSERT INTO users VALUES (71, '10@x'); SELECT id FROM users WHERE email = '10@x'; COMMIT",
        "BEGIN; INSERT INTO users VALUES (72, 'gone'); ROLLBACK; INSERT INTO users VALUES (73, 'gone')",
        "INSERT INTO users VALUES (12, 'upsert') ON CONFLICT (id) DO UPDATE SET email = excluded.email",
        "DO $$ BEGIN UPDATE users SET email = 'done' WHERE id = 13; END $$",
        "INSERT INTO users SELECT n, 'bulk' || n FROM generate_series(1000, 6000) n",
        "INSERT INTO users SELECT n, 'bulk' || n - 4000 FROM generate_series(10000, 16000) n",
        "UPDATE users SET id = id + 10000 WHERE id BETWEEN 2000 AND 2100",
        "DELETE FROM users WHERE id > 1010",
        "INSERT INTO teams SELECT id FROM users; ALTER TABLE users ADD FOREIGN KEY (id) REFERENCES teams ON DELETE CASCADE",
        "DELETE FROM teams WHERE id BETWEEN 14 AND 18; ALTER TABLE users DROP CONSTRAINT users_id_fkey",
        "ALTER TABLE users ALTER email TYPE varchar USING upper(email)",
    ] {
        script = script.query(sql);
    }
    let script = script.copy("COPY users (id, email) FROM STDIN", ["80\tcopied\n81\t20@X\n"]);
    cluster.same(script.copy("COPY users (id, email) FROM STDIN", ["80\tcopied\n"]).query(ALL)).await;
    assert_entries(&cluster).await;
    let duplicate =
        failure(&cluster.proxy().await, "INSERT INTO users SELECT 90 + n, 'copied' FROM generate_series(1, 1) n").await;
    assert_eq!(
        (duplicate.constraint(), duplicate.detail()),
        (Some("users_email_key"), Some("Key (email)=(copied) already exists."))
    );
    assert_eq!(sqlstate(&cluster.machine(0).await, "DELETE FROM users").await, "0A000");
    assert_clean(&cluster).await;
    cluster.both("TRUNCATE users; INSERT INTO users VALUES (1, 'copied')").await;
    assert_entries(&cluster).await;
}

#[tokio::test]
async fn of_two_that_race_for_a_value_one_gets_it() {
    let cluster = with_users(Cluster::builder()).await;
    let [a, b, ..] = cluster.keys::<4>().await;
    let other = cluster.another_proxy(&[]).await;
    let (first, second, watcher) = (
        cluster.proxy().await,
        other.login().connect().await,
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'",
    );
    for (ending, value, succeeds) in [("ROLLBACK", "free", true), ("COMMIT", "taken", false)] {
        let claim = |id| format!("UPDATE users SET email = '{value}' WHERE id = {id}");
        run(&first, &format!("BEGIN; {}", claim(a))).await;
        let end = async {
            wait_until("the second waits", async || cluster.on_machines(watcher).await.contains(&"1".to_owned())).await;
            run(&first, ending).await;
        };
        let sql = claim(b);
        let (outcome, ()) = tokio::join!(second.batch_execute(&sql), end);
        assert_eq!(
            outcome.map_err(|error| error.code().unwrap().code().to_owned()),
            if succeeds { Ok(()) } else { Err("23505".into()) }
        );
    }
}

#[tokio::test]
async fn a_lookup_asks_the_entrys_machine_and_then_the_rows() {
    let cluster = with_users(Cluster::builder().user("visitor", "")).await;
    cluster.sharded("orders", "user_id", "user_id int").await;
    cluster.both("INSERT INTO orders SELECT n % 40 FROM generate_series(1, 200) n").await;
    let cases = [("email = '7@x'", 1), ("email = 'nobody'", 1), ("email = '7@x' OR name = 'x'", 4)];
    let proxy = cluster.proxy().await;
    for (table, (condition, expected)) in
        ["users", "users JOIN orders ON user_id = id"].iter().flat_map(|table| cases.map(|case| (table, case)))
    {
        let sql = format!("SELECT id FROM {table} WHERE {condition}");
        assert_eq!(machines(&proxy, &sql).await, expected, "{sql}");
        assert_same(&cluster, &[&sql]).await;
    }
    // A count wouldn't show that the row had just left the machine.
    assert_reach(&cluster, "users", &[("email = '7@x'", 4)]).await;
    run(&proxy, "SET keyway.fan_out = off").await;
    assert_eq!(value(&proxy, "SELECT count(*) FROM users WHERE email = '7@x'").await, "1");
    assert_eq!(rows(&proxy, "SELECT id FROM users WHERE email = '7@x' AND id <> 7").await, [""; 0]);
    for id in 1..=40 {
        let row = proxy.query_one("SELECT id FROM users WHERE email = $1", &[&format!("{id}@x")]).await.unwrap();
        assert_eq!(row.get::<_, i32>(0), id);
    }
    assert_eq!(sqlstate(&proxy, "SELECT keyway.find_key('1:7@x')").await, "42501");
    let visitor = cluster.machine_login(0).user("visitor").connect().await;
    assert_eq!(value(&visitor, "SELECT keyway.find_key('1:7@x')").await, "NULL");
}

#[tokio::test]
async fn an_index_is_built_over_the_rows_that_are_there_and_follows_its_constraint() {
    let cluster = Cluster::new().await;
    cluster.sharded("users", "id", "id int PRIMARY KEY, email text").await;
    let [a, b, ..] = cluster.keys::<4>().await;
    cluster.both(&format!("INSERT INTO users SELECT n, CASE WHEN n IN ({a}, {b}) THEN 'same' ELSE n::text END FROM generate_series(1, 40) n")).await;
    let (proxy, create) = (cluster.proxy().await, "CREATE UNIQUE INDEX CONCURRENTLY one_each ON users (email)");
    assert_eq!(sqlstate(&proxy, create).await, "23505");
    run(&proxy, "SELECT keyway.global_index('users', 'email')").await;
    assert_eq!(sqlstate(&proxy, create).await, "23505");
    cluster.both(&format!("DELETE FROM users WHERE id = {a}")).await;
    cluster.both(create).await;
    assert_entries(&cluster).await;
    for enabled in [false, true] {
        run(&proxy, &format!("SELECT keyway.global_index('users', 'email', {enabled})")).await;
        assert_eq!(sqlstate(&proxy, &format!("INSERT INTO users VALUES ({a}, 'same')")).await, "23505");
    }
    run(&proxy, "ALTER TABLE users RENAME TO people; ALTER TABLE people RENAME email TO address").await;
    assert_eq!(value(&proxy, "SELECT * FROM keyway.global_indexes").await, "public|people|address|one_each");
    assert_eq!(sqlstate(&proxy, &format!("INSERT INTO people VALUES ({a}, 'same')")).await, "23505");
    run(&proxy, &format!("DROP INDEX one_each; INSERT INTO people VALUES ({a}, 'same')")).await;
    assert_eq!(counts(&cluster, "keyway.index_entry").await, [0; 4]);
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn entries_move_with_their_shards_and_a_foreign_row_blocks_no_value() {
    let cluster = with_users(Cluster::builder()).await;
    let [_, moving, ..] = cluster.keys::<4>().await;
    let staying = value(&cluster.oracle().await, "SELECT min(k) FROM generate_series(100::int8, 9000) k WHERE hashint8extended(k, 4096) & 4095 BETWEEN 2040 AND 2047").await;
    let mover = Paused::at(&cluster, "1024-2039", "m3", "move-following").await;
    cluster
        .both("INSERT INTO users SELECT n, n || '@x' FROM generate_series(41, 80) n; DELETE FROM users WHERE id > 70")
        .await;
    mover.go("move-following", "move-cleaning").await;
    // The source still has its copy of this row.
    let hand_over =
        format!("DELETE FROM users WHERE id = {moving}; INSERT INTO users VALUES ({staying}, '{moving}@x')");
    cluster
        .same(Script::queries([
            &hand_over,
            "INSERT INTO users VALUES (99, '50@x')",
            "SELECT id FROM users WHERE email = '50@x'",
        ]))
        .await;
    mover.finish("move-cleaning").await;
    assert_entries(&cluster).await;
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn a_cached_lookup_serves_other_values_and_on_conflict_meets_the_entries() {
    let cluster = with_users(Cluster::builder()).await;
    let list =
        |one: i32, other: i32| format!("SELECT id FROM users WHERE email IN ('{one}@x', '{other}@x') ORDER BY 1");
    cluster.same(Script::queries([list(1, 1), list(1, 2), list(1, 3), list(0, 4)])).await;

    let proxy = cluster.proxy().await;
    run(&proxy, "SELECT keyway.shard_table('names', 'id'), keyway.global_index('names', 'folded'), keyway.global_index('names', 'given')").await;
    run(
        &proxy,
        "CREATE TABLE names (id int, given text, folded text GENERATED ALWAYS AS (lower(given)) STORED UNIQUE)",
    )
    .await;
    run(&proxy, "CREATE VIEW people AS SELECT * FROM users").await;
    for id in 1..6 {
        let added = proxy.execute(&format!("INSERT INTO names VALUES ({id}, 'A') ON CONFLICT DO NOTHING"), &[]).await;
        assert_eq!(added.unwrap(), u64::from(id == 1));
        let taken = format!("INSERT INTO people VALUES (9{id}, '1@x') ON CONFLICT DO NOTHING");
        assert_eq!(proxy.execute(&taken, &[]).await.unwrap(), 0);
    }
}

#[tokio::test]
async fn verify_compares_the_entries_with_the_rows_and_a_new_constraint_mends_them() {
    let cluster = with_users(Cluster::builder()).await;
    let (proxy, machine) = (cluster.proxy().await, cluster.machine(1).await);
    for sql in [
        "SELECT keyway.shard_table('visits', 'token, at, n'), keyway.global_index('visits', 'token')",
        "CREATE TABLE visits (token uuid UNIQUE, at timestamptz, n smallint)",
        "SET TimeZone = 'Asia/Kolkata'",
        "INSERT INTO visits SELECT md5(n::text)::uuid, '2030-01-01', -n FROM generate_series(1, 20) n",
        "INSERT INTO users VALUES (50, NULL), (51, E'Zoë\\t\"{,}')",
    ] {
        run(&proxy, sql).await;
    }
    assert_clean(&cluster).await;
    let one = "entry = (SELECT min(entry) FROM keyway.index_entry WHERE entry LIKE '%@x')";
    for (damage, how) in [
        (format!("DELETE FROM keyway.index_entry WHERE {one}"), "it has 40 values, and the table 41"),
        (format!("UPDATE keyway.index_entry SET key = '{{999}}' WHERE {one}"), "it has other values or keys"),
    ] {
        run(&machine, &damage).await;
        let report = cluster.command(&["verify", "--json"]).await.json();
        let [problem] = &report["problems"].as_array().unwrap()[..] else { panic!("{report}") };
        assert!(problem["check"] == "index" && problem["object"] == "public.users", "{problem}");
        assert!(problem["message"].as_str().unwrap().ends_with(how), "{problem}");
        run(&proxy, "ALTER TABLE users DROP CONSTRAINT users_email_key; ALTER TABLE users ADD UNIQUE (email)").await;
        assert_clean(&cluster).await;
    }
}

#[tokio::test]
async fn an_indexed_column_may_be_generated_and_dropped_but_the_key_may_not_be_dropped() {
    let cluster = with_users(Cluster::builder()).await;
    run(&cluster.proxy().await, "SELECT keyway.global_index('users', 'loud')").await;
    cluster.both("ALTER TABLE users ADD loud text GENERATED ALWAYS AS (upper(email)) STORED UNIQUE").await;
    assert!(cluster.succeed(&["verify"]).await.stdout.contains("generated column loud"));
    cluster.both("ALTER TABLE users DROP loud; ALTER TABLE users DROP COLUMN IF EXISTS email").await;
    assert_eq!(counts(&cluster, "keyway.index_entry").await, [0; 4]);
    assert!(failure(&cluster.proxy().await, "ALTER TABLE users DROP id").await.hint().is_some());
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn entries_that_take_several_rounds_are_all_kept_and_checked() {
    let cluster = with_users(Cluster::builder()).await;
    let rows = "INSERT INTO users SELECT n, n || repeat('x', 1000) FROM generate_series(100, 6000) n";
    let script = Script::new().query(&format!("{rows} UNION ALL SELECT 99, '7@x'")).query(rows);
    cluster.same(script.query("DELETE FROM users WHERE id > 200")).await;
    assert_entries(&cluster).await;
}
