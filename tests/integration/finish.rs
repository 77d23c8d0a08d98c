//! What must hold of plans in several steps, besides their rows.

use crate::fixtures::*;
use crate::support::*;

/// Needs every row on one machine.
const NUMBERED: &str = "SELECT id, note, row_number() OVER (ORDER BY id DESC) FROM items ORDER BY id";
const JOINED: &str = "SELECT i.id, i.note, t.id FROM items i JOIN tags t ON t.item = i.id ORDER BY t.id";

/// `items`, and 60 `tags` that point to them from other machines.
async fn tagged_items(builder: Builder) -> (Cluster, [i64; 4]) {
    let (cluster, keys) = items(builder).await;
    cluster.sharded("tags", "id", "id bigint PRIMARY KEY, item bigint").await;
    cluster.both("INSERT INTO tags SELECT n, n * 7 % 100 + 1 FROM generate_series(1, 60) n").await;
    (cluster, keys)
}

/// Plays the statements on both sides as the role `clerk`.
async fn as_clerk(cluster: &Cluster, statements: &[&str]) -> Vec<String> {
    cluster.same(Script::queries(["SET ROLE clerk"].iter().chain(statements))).await
}

#[tokio::test]
async fn steps_see_their_own_transaction_and_no_other() {
    let (cluster, _) = tagged_items(Cluster::builder()).await;
    for sql in [NUMBERED, JOINED] {
        assert!(rows(&cluster.proxy().await, &format!("EXPLAIN (ROUTE) {sql}")).await[0].starts_with("finish|4|"));
    }
    cluster.both("CREATE TABLE picks (item bigint)").await;
    let other = cluster.proxy().await;
    run(&other, "BEGIN; INSERT INTO items SELECT generate_series(500, 520), 'uncommitted'").await;
    let script = Script::queries([
        "BEGIN",
        "INSERT INTO items SELECT generate_series(101, 120), 'mine'",
        "INSERT INTO picks VALUES (101), (102), (3)",
        "UPDATE tags SET item = item + 20",
        "SAVEPOINT before",
        "DELETE FROM items WHERE id % 3 = 0",
        NUMBERED,
        JOINED,
        "ROLLBACK TO before",
        JOINED,
        "SELECT id, note FROM picks JOIN items ON id = item ORDER BY id",
        "COMMIT",
        NUMBERED,
    ]);
    assert!(lines(&cluster.same(script).await, "Error").is_empty());
}

#[tokio::test]
async fn volatile_functions_run_as_often_as_in_postgres() {
    let (cluster, _) = tagged_items(Cluster::builder()).await;
    let body = "BEGIN RAISE NOTICE ''tick''; RETURN 1; END";
    cluster.both(&format!("CREATE FUNCTION tick() RETURNS int VOLATILE LANGUAGE plpgsql AS '{body}'")).await;
    let mut clients = [cluster.oracle_login().raw().await, cluster.proxy_login().raw().await];
    let mut faults = Vec::new();
    for sql in [
        "SELECT tick() FROM items",
        "SELECT tick() FROM items ORDER BY id LIMIT 3",
        "SELECT id FROM items ORDER BY tick(), id",
        "SELECT sum(tick()), avg(tick()) FROM items",
        "SELECT tick(), count(*) FROM items",
        "SELECT tick() FROM items GROUP BY id % 3",
        "SELECT count(*) FROM items GROUP BY id % 3 HAVING tick() = 1",
        "SELECT count(DISTINCT id % 3) FROM items WHERE tick() = 1",
        "SELECT tick(), row_number() OVER (ORDER BY id) FROM items",
        "SELECT id FROM items WHERE id > (SELECT tick())",
        "SELECT id FROM items WHERE id > (SELECT max(item) - tick() FROM tags)",
        "SELECT tick() FROM items i JOIN tags t ON t.item = i.id",
        "WITH once AS (SELECT tick() AS n) SELECT id FROM items, once WHERE id > n",
        "WITH each AS (SELECT id, tick() FROM items) SELECT count(*) FROM each a JOIN each b USING (id)",
        "INSERT INTO items VALUES (200 + tick(), 'a'), (300 + tick(), tick())",
        "INSERT INTO items SELECT id + 1000 * tick(), tick() FROM tags",
        "UPDATE items SET note = (SELECT tick())",
        "UPDATE tags SET id = id + 1000 * tick()",
    ] {
        let mut calls = Vec::new();
        for client in &mut clients {
            let transcript = client.query(sql).await;
            assert!(lines(&transcript, "Error").is_empty(), "{sql}\n{:?}", client.last_error);
            calls.push(lines(&transcript, "Notice").len());
        }
        if calls[0] != calls[1] {
            faults.push(format!("{sql}: {} calls in Postgres, {} through the proxy", calls[0], calls[1]));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[tokio::test]
async fn nextval_is_drawn_once_for_each_row() {
    let (cluster, _) = tagged_items(Cluster::builder()).await;
    // One that cycles is never skipped ahead, so the machines' positions count the draws.
    cluster.both("CREATE SEQUENCE numbers CYCLE").await;
    let script = Script::queries([
        "SELECT count(DISTINCT n) FROM (SELECT nextval('numbers') AS n FROM items) drawn",
        "SELECT count(*), count(DISTINCT n) FROM items, (SELECT nextval('numbers') AS n) drawn",
        "INSERT INTO items SELECT 1000 + nextval('numbers') FROM tags",
    ]);
    assert_eq!(lines(&cluster.same(script).await, "Row"), ["100", "100|1"]);

    let drawn =
        "SELECT coalesce((last_value - 1) / increment_by + 1, 0) FROM pg_sequences WHERE sequencename = 'numbers'";
    let through_proxy: i64 = cluster.on_machines(drawn).await.iter().map(|count| count.parse::<i64>().unwrap()).sum();
    assert_eq!(through_proxy.to_string(), value(&cluster.oracle().await, drawn).await);
    assert_placed(&cluster, "items", "id").await;
}

#[tokio::test]
async fn row_level_security_holds_in_every_step() {
    let (cluster, _) = tagged_items(Cluster::builder().role("clerk")).await;
    for sql in [
        "GRANT ALL ON items, tags TO clerk",
        "ALTER TABLE items ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY below ON items USING (id <= current_setting('app.last')::int)",
    ] {
        cluster.both(sql).await;
    }
    let statements = [
        "SET app.last = 40",
        "SELECT count(DISTINCT note) FROM items",
        NUMBERED,
        JOINED,
        "SELECT id FROM tags WHERE item NOT IN (SELECT id FROM items) ORDER BY id",
        "UPDATE items SET note = 'tagged' WHERE id IN (SELECT item FROM tags)",
        "INSERT INTO items SELECT id + 100 FROM tags",
        "RESET ROLE",
        ALL_ITEMS,
    ];
    let transcript = as_clerk(&cluster, &statements).await;
    assert_eq!((lines(&transcript, "Row")[0], lines(&transcript, "Error")), ("40", vec!["42501"]));
}

#[tokio::test]
async fn column_privileges_hold() {
    let (cluster, _) = tagged_items(Cluster::builder().role("clerk")).await;
    cluster.both("GRANT SELECT (id) ON items TO clerk; GRANT SELECT, INSERT, DELETE ON tags TO clerk").await;
    let allowed = [
        "SELECT id, row_number() OVER (ORDER BY id DESC) FROM items ORDER BY id",
        "SELECT count(*) FROM items i JOIN tags t ON t.item = i.id",
    ];
    assert!(lines(&as_clerk(&cluster, &allowed).await, "Error").is_empty());
    let denied = [
        NUMBERED,
        JOINED,
        "SELECT i.id FROM items i JOIN tags t ON t.item = i.id WHERE i.note = 'n8'",
        // No rows reach the step that reads the column.
        "SELECT i.note FROM items i JOIN tags t ON t.item = i.id WHERE t.id = -1",
        // The clerk may delete and insert, which is how a row moves, but not update.
        "UPDATE tags SET id = id + 1000",
    ];
    assert_eq!(lines(&as_clerk(&cluster, &denied).await, "Error"), ["42501"; 5]);
}

#[tokio::test]
async fn a_view_needs_its_own_privilege() {
    let (cluster, _) = tagged_items(Cluster::builder().role("clerk")).await;
    for sql in [
        "GRANT SELECT ON items TO clerk",
        "CREATE VIEW total AS SELECT count(*) FROM items",
        "CREATE VIEW evens AS SELECT * FROM items WHERE id % 2 = 0",
        "CREATE VIEW invoked WITH (security_invoker) AS SELECT count(*) FROM tags",
        "GRANT SELECT ON invoked TO clerk",
    ] {
        cluster.both(sql).await;
    }
    let denied = ["TABLE total", "SELECT count(DISTINCT note) FROM evens", "TABLE invoked"];
    assert_eq!(lines(&as_clerk(&cluster, &denied).await, "Error"), ["42501"; 3]);
}

#[tokio::test]
async fn a_view_lends_its_owners_privileges() {
    let (cluster, _) = tagged_items(Cluster::builder().role("clerk")).await;
    for sql in [
        "CREATE VIEW evens AS SELECT id FROM items WHERE id % 2 = 0",
        "CREATE VIEW total AS SELECT count(*) FROM items",
        "GRANT SELECT ON evens, total, tags TO clerk",
    ] {
        cluster.both(sql).await;
    }
    let statements = [
        "SELECT id, rank() OVER (ORDER BY id DESC) FROM evens ORDER BY id",
        "SELECT count(*) FROM evens e JOIN tags t ON t.item = e.id",
        NUMBERED,
    ];
    assert_eq!(lines(&as_clerk(&cluster, &statements).await, "Error"), ["42501"]);

    // A view that combines rows across machines is taken apart, and its tables are read as the client.
    let proxy = cluster.proxy().await;
    let error = failure(&proxy, "SET ROLE clerk; TABLE total").await;
    assert_eq!(error.code().code(), "0A000");
    assert!(error.message().contains("needs more privileges"), "{error:?}");
}

#[tokio::test]
async fn updating_the_key_moves_all_rows_or_none() {
    let (cluster, _) = items(Cluster::builder()).await;
    cluster.both("ALTER TABLE items ADD CHECK (id <> 2050)").await;
    let script = Script::queries([
        "UPDATE items SET id = id + 1000, note = note || id",
        ALL_ITEMS,
        "UPDATE items SET id = id + 1000",
        "UPDATE items SET id = 1002 WHERE id = 1001",
        "UPDATE items SET id = NULL WHERE id = 1001",
        "BEGIN",
        "UPDATE items SET id = 7 WHERE id = 1001 RETURNING *",
        "ROLLBACK",
        ALL_ITEMS,
    ]);
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["23514", "23505", "23502"]);
    assert_placed(&cluster, "items", "id").await;
}

#[tokio::test]
async fn a_move_that_is_cut_off_leaves_the_row_where_it_was() {
    let (mut cluster, [_, from, to, _]) = empty_items(Cluster::builder()).await;
    cluster.both(&insert(from)).await;
    // The row's insertion waits for this one, after its deletion has run.
    let rival = cluster.machine(2).await;
    run(&rival, &format!("BEGIN; {}", insert(to))).await;
    let mut mover = cluster.proxy_login().raw().await;
    mover.play(&Script::new().send_query(&format!("UPDATE items SET id = {to} WHERE id = {from}"))).await;
    let waiting =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    eventually(&cluster.machine(2).await, waiting, "1").await;

    cluster.server.restart().await;
    run(&rival, "ROLLBACK").await;
    wait_until_quiet(&cluster).await;
    assert_eq!(rows(&cluster.proxy().await, ALL_ITEMS).await, [format!("{from}|new")]);
}

#[tokio::test]
async fn a_row_with_foreign_keys_or_triggers_does_not_move() {
    let (cluster, _) = tagged_items(Cluster::builder()).await;
    cluster.sharded("parts", "item", "item bigint REFERENCES items ON DELETE CASCADE").await;
    cluster.both("CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'").await;
    cluster.both("CREATE TRIGGER pass BEFORE UPDATE ON tags FOR EACH ROW EXECUTE FUNCTION pass()").await;
    let proxy = cluster.proxy().await;
    for (table, cause) in [("items", "foreign key"), ("tags", "triggers")] {
        let error = failure(&proxy, &format!("UPDATE {table} SET id = id + 1000")).await;
        assert_eq!(error.code().code(), "0A000");
        assert!(error.message().contains(cause), "{error:?}");
    }
    cluster.same(Script::queries(["UPDATE items SET id = id, note = 'stays'", JOINED])).await;
}

#[tokio::test]
async fn gathering_is_capped_for_one_statement_and_for_all() {
    for (limits, setting) in [
        ("max_gather_size = \"64KiB\"", "limits.max_gather_size"),
        ("max_total_gather_size = \"64KiB\"", "limits.max_total_gather_size"),
    ] {
        let (cluster, _) = empty_items(Cluster::builder().config(&format!("[limits]\n{limits}"))).await;
        let proxy = cluster.proxy().await;
        run(&proxy, &format!("INSERT INTO items VALUES {}", list(1..=100, |id| format!("({id}, repeat('x', 2000))"))))
            .await;
        let error = failure(&proxy, NUMBERED).await;
        assert_eq!(error.code().code(), "54000");
        assert!(error.message().starts_with("step 1 ") && error.hint().unwrap().contains(setting), "{error:?}");

        // Each statement gives its share back, and rows that only stream through take none.
        for _ in 0..10 {
            assert_eq!(rows(&proxy, &NUMBERED.replace("FROM items", "FROM items WHERE id <= 10")).await.len(), 10);
        }
        assert_eq!(rows(&proxy, ALL_ITEMS).await.len(), 100);
    }
}

#[tokio::test]
async fn a_join_past_the_cap_runs_in_pieces() {
    let (cluster, _) = tagged_items(Cluster::builder().config("[limits]\nmax_gather_size = \"16KiB\"")).await;
    let tags = list(61..=600, |id| format!("({id}, {})", id % 120));
    cluster.both(&format!("INSERT INTO tags VALUES {tags}, (0, NULL)")).await;
    cluster.both("UPDATE items SET note = repeat(id::text, 500); ANALYZE items, tags").await;
    let reads = [
        "SELECT count(*), avg(length(note) + t.id), count(DISTINCT t.id % 3) FROM items i JOIN tags t ON t.item = i.id",
        "SELECT i.id, md5(note), count(t.id) FROM items i LEFT JOIN tags t ON t.item = i.id AND t.id < 90 \
         GROUP BY i.id HAVING count(t.id) < 2 ORDER BY 3, 1 LIMIT 9 OFFSET 30",
        "SELECT t.id, length(note) FROM items i JOIN tags t ON t.item = i.id \
         WHERE t.id < (SELECT max(item) FROM tags) ORDER BY t.id DESC LIMIT 5",
        "SELECT count(*), sum(length(note) + t.id) FROM items i JOIN tags t ON t.item = i.id AND t.id % 2 = 2",
        "SELECT count(*), sum(length(note) + t.id) FROM tags t LEFT JOIN items i ON t.item = i.id WHERE t.id < 61",
        "SELECT item, count(DISTINCT id) FROM tags GROUP BY item ORDER BY 2, 1 NULLS FIRST LIMIT 5",
        "WITH w AS (SELECT id, count(*) AS n FROM tags WHERE id < 100 GROUP BY id ORDER BY id LIMIT 130) \
         SELECT count(*) FROM w x JOIN w y ON x.id = y.id + 1 WHERE x.n >= 0 AND y.n >= 0",
    ];
    // Inside a transaction the steps read under a kept snapshot.
    let in_transaction = ["BEGIN", "DELETE FROM tags WHERE id % 5 = 0"].into_iter().chain(reads).chain(["COMMIT"]);
    assert!(lines(&cluster.same(Script::queries(reads.into_iter().chain(in_transaction))).await, "Error").is_empty());

    // The pieces' results must fit together.
    let proxy = cluster.proxy().await;
    assert_eq!(sqlstate(&proxy, JOINED).await, "54000");
    assert_eq!(rows(&proxy, reads[0]).await.len(), 1);
}

#[tokio::test]
async fn columns_that_are_not_gathered_still_need_their_privileges() {
    let (cluster, _) = tagged_items(Cluster::builder().role("clerk")).await;
    cluster.both("GRANT SELECT ON tags TO clerk; GRANT SELECT (id) ON items TO clerk").await;
    let statements = [
        "SELECT id FROM tags t WHERE EXISTS (SELECT * FROM items i WHERE i.id = t.id + 1)",
        "SELECT count(*) FROM (SELECT note FROM items i JOIN tags t ON t.item = i.id) s",
    ];
    assert_eq!(lines(&as_clerk(&cluster, &statements).await, "Error"), ["42501", "42501"]);
}

#[tokio::test]
async fn fan_outs_can_be_turned_off() {
    let (cluster, [_, key, other, _]) = tagged_items(Cluster::builder().user("keyed_app", "fan_out = false")).await;
    cluster.both("GRANT ALL ON items, tags TO keyed_app").await;
    let (by_config, by_setting) = (cluster.proxy_login().user("keyed_app").connect().await, cluster.proxy().await);
    run(&by_config, "SET keyway.fan_out = on").await;
    run(&by_setting, "SET keyway.fan_out = off").await;
    for client in [&by_config, &by_setting] {
        for sql in ["TABLE items", "SELECT count(*) FROM items", NUMBERED, JOINED, "DELETE FROM items"] {
            assert_eq!(sqlstate(client, sql).await, "0A000", "{sql}");
        }
        let keyed = [key, other].map(|key| format!("SELECT note FROM items WHERE id = {key}"));
        assert_eq!(rows(client, &keyed.join(";")).await, [format!("n{key}"), format!("n{other}")]);
    }
    run(&by_setting, "RESET keyway.fan_out").await;
    assert_eq!(value(&by_setting, "SELECT count(*) FROM items").await, "100");
}

#[tokio::test]
async fn explain_shows_each_machines_plan() {
    let (cluster, _) = items(Cluster::builder()).await;
    let proxy = cluster.proxy().await;
    let counts = cluster.on_machines("SELECT count(*) FROM items").await;
    for (sql, steps) in [("TABLE items", 4), ("SELECT sum(id) FROM items", 4), (NUMBERED, 5)] {
        for options in ["COSTS off", "ANALYZE, COSTS off, TIMING off"] {
            let plan = rows(&proxy, &format!("EXPLAIN ({options}) {sql}")).await.join("\n");
            let sections: Vec<&str> = plan.split("Step ").skip(1).collect();
            assert!(sections.len() >= steps, "{plan}");
            for (index, (section, count)) in sections.iter().zip(&counts).enumerate() {
                assert!(
                    section.starts_with(&format!("1 on m{}\n", index + 1)) && section.contains("on items"),
                    "{plan}"
                );
                assert_eq!(section.contains(&format!("actual rows={count}")), options.contains("ANALYZE"), "{plan}");
            }
        }
    }
    run(&proxy, "EXPLAIN DELETE FROM items; EXPLAIN UPDATE items SET id = id + 1000").await;
    run(&cluster.oracle().await, "UPDATE items SET note = note || '!'").await;
    run(&proxy, "EXPLAIN ANALYZE UPDATE items SET note = note || '!'").await;
    cluster.same(Script::queries([ALL_ITEMS])).await;
}

#[tokio::test]
async fn create_table_as_puts_rows_where_the_rule_says() {
    let (cluster, _) = tagged_items(Cluster::builder()).await;
    run(&cluster.proxy().await, "SELECT keyway.shard_table('spread', 'item'), keyway.reference_table('copied')").await;
    for table in ["spread", "copied", "plain"] {
        let query = "SELECT t.item, i.note, t.id FROM items i JOIN tags t ON t.item = i.id";
        let script = [format!("CREATE TABLE {table} AS {query}"), format!("SELECT * FROM {table} ORDER BY id")];
        assert_eq!(lines(&cluster.same(Script::queries(script)).await, "Complete"), ["SELECT 60"; 2]);
    }
    assert_placed(&cluster, "spread", "item").await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM copied").await, ["60"; 4]);
    assert_eq!(cluster.on_machines("SELECT count(*) FROM plain").await, ["60", "0", "0", "0"]);

    let failing = ["CREATE TABLE broken AS SELECT 1 / (id - 50) AS n FROM items", "TABLE broken"];
    assert_eq!(lines(&cluster.same(Script::queries(failing)).await, "Error"), ["22012", "42P01"]);
}

#[tokio::test]
async fn a_temporary_table_stays_with_its_session() {
    let (cluster, _) = items(Cluster::builder().one_connection()).await;
    let script = Script::queries([
        "CREATE TEMP TABLE picks (item bigint)",
        "INSERT INTO picks SELECT id FROM items WHERE id % 10 = 0",
        "SELECT id, note FROM picks JOIN items ON id = item ORDER BY id",
        "BEGIN",
        "DELETE FROM items WHERE id IN (TABLE picks)",
        "INSERT INTO picks VALUES (1)",
        "COMMIT",
        NUMBERED,
    ]);
    assert!(lines(&cluster.same(script).await, "Error").is_empty());

    let (owner, other) = (cluster.proxy().await, cluster.proxy().await);
    run(&owner, "CREATE TEMP TABLE picks AS SELECT 7 AS item").await;
    assert_eq!(sqlstate(&other, "TABLE picks").await, "42P01");
    run(&owner, "CREATE TEMP TABLE items (id int)").await;
    assert_eq!(value(&other, "SELECT count(*) FROM items").await, "90");
    assert_eq!(value(&owner, "SELECT item, (SELECT count(*) FROM items) FROM picks").await, "7|0");
}

#[tokio::test]
async fn an_advisory_lock_stays_with_its_session() {
    let (cluster, _) = items(Cluster::builder().one_connection()).await;
    let (owner, other) = (cluster.proxy().await, cluster.proxy().await);
    run(&owner, "SELECT pg_advisory_lock(1), pg_advisory_lock(2)").await;
    run(&owner, NUMBERED).await;
    assert_eq!(value(&other, "SELECT pg_try_advisory_xact_lock(1), pg_advisory_unlock(1)").await, "f|f");
    assert_eq!(value(&owner, "SELECT pg_advisory_unlock(1)").await, "t");
    assert_eq!(value(&other, "SELECT pg_try_advisory_lock(1), pg_try_advisory_lock(2)").await, "t|f");
    drop(owner);
    eventually(&other, "SELECT pg_try_advisory_lock(2)", "t").await;
}

#[tokio::test]
async fn portals_give_their_rows_in_parts() {
    let (cluster, _) = tagged_items(Cluster::builder()).await;
    let script = Script::queries(["BEGIN"])
        .parse("numbered", NUMBERED, &[])
        .parse("joined", JOINED, &[])
        .bind("a", "numbered", &[])
        .bind("b", "joined", &[])
        .execute("a", 7)
        .execute("b", 25)
        .sync()
        .query("DELETE FROM items WHERE id % 2 = 0")
        .execute("b", 25)
        .execute("a", 93)
        .execute("a", 1)
        .execute("b", 0)
        .sync()
        .query("COMMIT")
        .execute("a", 1)
        .sync();
    let transcript = cluster.same(script).await;
    assert_eq!((lines(&transcript, "Row").len(), lines(&transcript, "Error")), (160, vec!["34000"]));
}

#[tokio::test]
async fn a_missing_setting_gives_the_error_that_postgres_gives() {
    let (cluster, _) = items(Cluster::builder()).await;
    let reads = [ALL_ITEMS, NUMBERED];
    let script = reads.map(|sql| sql.replace("FROM items", "FROM items WHERE id < current_setting('app.unset')::int"));
    assert_eq!(lines(&cluster.same(Script::queries(script)).await, "Error"), ["42704"; 2]);
}
