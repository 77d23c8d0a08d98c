//! What a session keeps to itself, and what it must not leave to the next one.

use crate::fixtures::*;
use crate::support::*;

/// What a new client finds on each machine.
async fn seen_by_the_next_client(cluster: &Cluster, keys: [i64; 4], expression: &str) -> Vec<String> {
    let queries = keys.map(|key| format!("SELECT {expression} FROM items WHERE id = {key}"));
    let transcript = cluster.proxy_login().raw().await.play(&Script::queries(queries)).await;
    lines(&transcript, "Row").into_iter().map(str::to_owned).collect()
}

const HAS_SECRET: &str = "current_setting('app.tenant', true) IS NOT DISTINCT FROM 'secret'";

#[tokio::test]
async fn a_commit_that_fails_leaves_no_setting_and_reports_as_postgres_does() {
    let (cluster, keys @ [a, b, ..]) = items(Cluster::builder().one_connection()).await;
    cluster.sharded("late", "id", "id bigint UNIQUE DEFERRABLE INITIALLY DEFERRED").await;
    let twice = |key| format!("INSERT INTO late VALUES ({key}), ({key})");
    let once = format!("INSERT INTO late VALUES ({b})");
    let script = Script::queries(["BEGIN", "SET app.tenant = 'secret'", &twice(a), &once, "COMMIT"]);
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["23505"]);
    assert_eq!(seen_by_the_next_client(&cluster, keys, HAS_SECRET).await, ["f"; 4]);

    let transcript = cluster.same(Script::new().statement(&twice(b), &[]).sync().query(&twice(b))).await;
    assert_eq!(lines(&transcript, "Complete"), ["INSERT 0 2"]);
}

#[tokio::test]
async fn settings_made_by_code_reach_no_other_client() {
    let (cluster, keys) = items(Cluster::builder().one_connection()).await;
    cluster
        .both("CREATE FUNCTION f() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', 'secret', false) $$")
        .await;
    for sql in [
        "SELECT f(), set_config('app.other', 'x', true)",
        "DO $$ BEGIN SET app.tenant = 'secret'; CREATE TABLE made (n int); END $$",
    ] {
        run(&cluster.proxy().await, sql).await;
        assert_eq!(seen_by_the_next_client(&cluster, keys, HAS_SECRET).await, ["f"; 4], "{sql}");
    }
}

#[tokio::test]
async fn settings_made_by_a_trigger_reach_no_other_client() {
    let (cluster, keys) = items(Cluster::builder().one_connection()).await;
    let body = "BEGIN SET app.tenant = 'secret'; RETURN new; END";
    cluster.both(&format!("CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")).await;
    cluster.both("CREATE TRIGGER mark BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION mark()").await;
    for script in [Script::queries([insert(101)]), Script::new().copy("COPY items FROM STDIN", ["102\tnew\n"])] {
        assert_eq!(lines(&cluster.same(script).await, "Complete").len(), 1);
        assert_eq!(seen_by_the_next_client(&cluster, keys, HAS_SECRET).await, ["f"; 4]);
    }
}

#[tokio::test]
async fn a_temporary_table_made_by_a_function_reaches_no_other_client() {
    let (cluster, keys @ [_, b, ..]) = items(Cluster::builder().one_connection()).await;
    let body = "BEGIN CREATE TEMP TABLE mine AS SELECT 7 AS n; RETURN 1; END";
    cluster.both(&format!("CREATE FUNCTION make() RETURNS int LANGUAGE plpgsql AS $$ {body} $$")).await;
    let owner = cluster.proxy().await;
    run(&owner, "SELECT make()").await;
    run(&cluster.proxy().await, &format!("SELECT make() FROM items WHERE id = {b}")).await;
    assert_eq!(seen_by_the_next_client(&cluster, keys, "pg_my_temp_schema()").await, ["0"; 4]);
    assert_eq!(value(&owner, "SELECT n FROM mine").await, "7");
}

#[tokio::test]
async fn only_what_is_in_pg_temp_stays_on_home() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let call = format!("SELECT f() FROM items WHERE id = {b}");
    let define = |path: &str, result: u8| {
        format!("CREATE OR REPLACE FUNCTION f() RETURNS int LANGUAGE sql SET search_path = {path} AS 'SELECT {result}'")
    };
    let lasting = [define("public, pg_temp", 1), call.clone(), define("pg_temp", 2), call];
    assert_eq!(lines(&cluster.same(Script::queries(lasting)).await, "Row"), ["1", "2"]);

    let function = "CREATE FUNCTION pg_temp.g() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.n = 7; RETURN new; END'";
    let trigger =
        |table| format!("CREATE TRIGGER g BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION pg_temp.g()");
    let table = "CREATE TABLE \"pg_temp\".mine (n int)";
    let temporary = [table, function, &trigger("mine"), "INSERT INTO mine VALUES (1) RETURNING n"];
    assert_eq!(lines(&cluster.same(Script::queries(temporary)).await, "Row"), ["7"]);

    let client = cluster.proxy().await;
    run(&client, "CREATE TABLE plain (n int)").await;
    run(&client, table).await;
    run(&client, &format!("{function}; CREATE FUNCTION pg_temp.h(int8) RETURNS bool IMMUTABLE RETURN true")).await;
    for sql in [
        &trigger("items"),
        "CREATE POLICY p ON items USING (pg_temp.h(id))",
        "CREATE INDEX ON ONLY public.items (pg_temp.h(id))",
        "CREATE TABLE kept AS SELECT * FROM pg_temp.mine",
        "CREATE UNLOGGED TABLE IF NOT EXISTS public.kept (LIKE pg_temp.mine)",
        "CREATE TABLE kept (b bool DEFAULT pg_temp.h(1))",
        "CREATE TYPE kept AS (n int, row pg_temp.mine)",
        "CREATE OR REPLACE FUNCTION f() RETURNS int RETURN pg_temp.h(1)::int",
        "CREATE FUNCTION kept(n pg_temp.mine.n%TYPE) RETURNS int RETURN n",
        "CREATE OR REPLACE VIEW kept AS SELECT pg_temp.h(1)",
        "CREATE SCHEMA kept CREATE TABLE t (LIKE pg_temp.mine)",
        "CREATE DOMAIN kept AS int8 CHECK (pg_temp.h(VALUE))",
        &trigger("plain").replace("CREATE", "CREATE OR REPLACE"),
    ] {
        assert_eq!(sqlstate(&client, sql).await, "0A000", "{sql}");
    }
    let passing = [
        table,
        "CREATE TEMP TABLE twin (LIKE pg_temp.mine)",
        "CREATE TABLE IF NOT EXISTS pg_temp.filled AS SELECT 3 AS n UNION SELECT n FROM pg_temp.twin",
        "CREATE OR REPLACE VIEW seen AS SELECT * FROM pg_temp.filled",
        "CREATE OR REPLACE FUNCTION twice(own pg_temp.filled) RETURNS int RETURN 2 * own.n",
        "SELECT n FROM seen UNION ALL SELECT twice(filled) FROM filled",
        "SET search_path = pg_temp, public",
        "CREATE TABLE third AS SELECT * FROM pg_temp.filled",
    ];
    assert_eq!(lines(&cluster.same(Script::queries(passing)).await, "Row"), ["3", "6"]);
}

#[tokio::test]
async fn copy_goes_on_through_a_flood_of_notices() {
    let (cluster, _) = empty_items(Cluster::builder()).await;
    let body = "BEGIN RAISE NOTICE '%', repeat('x', 2000); RETURN new; END";
    cluster.both(&format!("CREATE FUNCTION chat() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")).await;
    cluster.both("CREATE TRIGGER chat BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION chat()").await;
    let (client, note) = (cluster.proxy().await, "y".repeat(4000));
    let mut sink = std::pin::pin!(client.copy_in("COPY items FROM STDIN").await.unwrap());
    let copied = async {
        for id in 0..10_000 {
            futures::SinkExt::feed(&mut sink, bytes::Bytes::from(format!("{id}\t{note}\n"))).await?;
        }
        sink.as_mut().finish().await
    };
    assert_eq!(tokio::time::timeout(PATIENCE, copied).await.expect("the COPY hangs").unwrap(), 10_000);
}

#[tokio::test]
async fn waiters_for_an_advisory_lock_do_not_keep_its_holder_from_unlocking() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().one_connection()).await;
    let (holder, home) = (cluster.proxy().await, cluster.machine(0).await);
    run(&holder, "SELECT pg_advisory_lock(5)").await;
    let mut waiter = cluster.proxy_login().raw().await;
    waiter
        .play(&Script::new().query("BEGIN").query("SELECT pg_backend_pid()").send_query("SELECT pg_advisory_lock(5)"))
        .await;
    let waiting =
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'advisory' AND datname = current_database()";
    eventually(&home, waiting, "1").await;
    run(&holder, &format!("BEGIN; DELETE FROM items WHERE id = {b}; COMMIT")).await;
    assert_eq!(value(&holder, "SELECT pg_advisory_unlock(5)").await, "t");
    assert_eq!(lines(&waiter.play(&Script::new().until_ready()).await, "Complete"), ["SELECT 1"]);
}

#[tokio::test]
async fn a_wait_for_a_connection_that_is_cancelled_keeps_temporary_tables() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().one_connection()).await;
    let (mut owner, mut other) = (cluster.proxy_login().raw().await, cluster.proxy_login().raw().await);
    let all = "SELECT id FROM items WHERE note = ''";
    owner.play(&Script::queries(["CREATE TEMP TABLE mine AS SELECT 7", all])).await;
    let roadblock = Roadblock::on(&cluster, 1).await;
    other.play(&Script::new().send_query(&format!("SELECT * FROM items WHERE id = {b}"))).await;
    roadblock.wait_for_queue(1).await;
    // The first reply is sent only once the second query waits.
    owner.play(&Script::new().send_query(&format!("BEGIN; {all}")).until(b'C')).await;
    owner.cancel().await;
    assert_eq!(lines(&owner.play(&Script::new().until_ready()).await, "Error"), ["57014"]);
    assert_eq!(lines(&owner.play(&Script::queries(["ROLLBACK", "TABLE mine"])).await, "Row"), ["7"]);
    roadblock.lift().await;
}

#[tokio::test]
async fn a_failing_deallocate_rolls_its_query_back() {
    let (cluster, [_, b, ..]) = empty_items(Cluster::builder()).await;
    let script =
        Script::new().query(&format!("{}; DEALLOCATE nosuch", insert(b))).statement("DEALLOCATE nosuch", &[]).sync();
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["26000"; 2]);
    assert_empty(&cluster, "items").await;
}

#[tokio::test]
async fn portals_live_as_long_as_in_postgres() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let keyed = format!("SELECT id FROM items WHERE id = {b}");
    let script =
        Script::new().query("BEGIN").parse("s", "SHOW work_mem", &[]).bind("p", "s", &[]).execute("p", 1).sync();
    let script = script.query(&keyed).execute("p", 1).sync();
    let script = script.parse("", &keyed, &[]).bind("", "", &[]).execute("", 1).sync().query("TRUNCATE items");
    assert!(lines(&cluster.same(script.query("COMMIT")).await, "Error").is_empty());
}

#[tokio::test]
async fn a_chained_transaction_inherits_every_mode() {
    let (cluster, [_, b, ..]) = empty_items(Cluster::builder()).await;
    let show = "SHOW transaction_isolation; SHOW transaction_read_only; SHOW transaction_deferrable";
    let set = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY";
    let script = Script::queries(["BEGIN", set, "COMMIT AND CHAIN", show, "ROLLBACK AND CHAIN", &insert(b), "END"]);
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["25006"]);
    cluster
        .same(Script::queries(["BEGIN READ ONLY, DEFERRABLE", "BEGIN NOT DEFERRABLE", "BEGIN READ WRITE", show]))
        .await;
}

#[tokio::test]
async fn portal_names_count_towards_the_size_of_a_session() {
    let cluster = Cluster::builder().config("[limits]\nmax_session_size = \"1MiB\"").start().await;
    let script = Script::new().query("BEGIN").parse("s", "SELECT 1", &[]);
    let script = (0..20).fold(script, |script, n| script.bind(&format!("{n}{}", "p".repeat(100_000)), "s", &[]));
    assert_eq!(lines(&cluster.proxy_login().raw().await.play(&script.sync()).await, "Error"), ["54000"]);
}

#[tokio::test]
async fn statements_survive_code_that_deallocates() {
    let cluster = Cluster::builder().one_connection().start().await;
    cluster.both("CREATE FUNCTION wipe() RETURNS void LANGUAGE plpgsql AS $$ BEGIN DEALLOCATE ALL; END $$").await;
    let (mut client, other) = (cluster.proxy_login().raw().await, cluster.proxy().await);
    let call = Script::new().call("s", &[]).sync();
    client.play(&Script::new().parse("s", "SELECT 1", &[]).call("s", &[]).sync()).await;
    run(&other, "DO $$ BEGIN DEALLOCATE ALL; END $$").await;
    assert_eq!(lines(&client.play(&call).await, "Row"), ["1"]);
    // A function's doing shows only when a statement is found missing.
    run(&other, "SELECT wipe()").await;
    client.play(&call).await;
    assert_eq!(lines(&client.play(&call).await, "Row"), ["1"]);
}

#[tokio::test]
async fn a_literal_now_is_not_shared_between_clients() {
    let cluster = Cluster::builder().one_connection().start().await;
    let script = Script::new().parse("s", "SELECT 'Now'::timestamptz", &[]).call("s", &[]).sync();
    let first = cluster.proxy_login().raw().await.play(&script).await;
    let second = cluster.proxy_login().raw().await.play(&script).await;
    assert_ne!(lines(&first, "Row"), lines(&second, "Row"));
}

#[tokio::test]
async fn a_portal_with_effects_has_them_all_whatever_its_row_limit() {
    let (cluster, _) = items(Cluster::builder()).await;
    cluster.reference("codes", "id int PRIMARY KEY").await;
    cluster
        .both("CREATE FUNCTION add(n int) RETURNS int LANGUAGE sql AS 'INSERT INTO codes VALUES (n) RETURNING id'")
        .await;
    for sql in [
        "SELECT add(n) FROM generate_series(1, 5) n",
        "INSERT INTO codes SELECT generate_series(6, 10) RETURNING id",
        "SELECT id, set_config('app.x', 'y', true) FROM items ORDER BY id LIMIT 5 OFFSET 2",
    ] {
        let script = Script::new().query("BEGIN").parse("", sql, &[]).bind("p", "", &[]).describe_portal("p");
        let script = script.execute("p", 2).sync().execute("p", 2).execute("p", 2).sync().query("COMMIT");
        assert_eq!(lines(&cluster.same(script).await, "Row").len(), 5);
    }
    assert_eq!(cluster.on_machines("SELECT count(*) FROM codes").await, ["10"; 4]);
}

#[tokio::test]
async fn a_write_whose_reply_is_too_large_has_an_unknown_outcome() {
    let (cluster, [_, b, ..]) = empty_items(Cluster::builder().config("[limits]\nmax_message_size = \"1MiB\"")).await;
    let sql = format!("{} RETURNING repeat(note, 1000000)", insert(b));
    assert_eq!(sqlstate(&cluster.proxy().await, &sql).await, "08007");
}

#[tokio::test]
async fn fan_out_takes_only_a_boolean_and_stops_copy_to() {
    let (cluster, _) = items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    for sql in ["SET keyway.fan_out = maybe", "SELECT set_config('keyway.fan_out', 'maybe', false)"] {
        assert_eq!(sqlstate(&client, sql).await, "22023");
        assert_eq!(value(&client, "SELECT count(*) FROM items").await, "100");
    }
    run(&client, "SET keyway.fan_out = no").await;
    assert_eq!(sqlstate(&client, "COPY items TO STDOUT").await, "0A000");
}

#[tokio::test]
async fn a_foreign_key_that_is_really_violated_says_so() {
    let (cluster, _) = items(Cluster::builder()).await;
    cluster.sharded("parts", "item", "item bigint").await;
    cluster.both("INSERT INTO parts VALUES (1), (101)").await;
    let add = "ALTER TABLE parts ADD FOREIGN KEY (item) REFERENCES items, ADD n int";
    let script = Script::queries([
        "BEGIN",
        "SAVEPOINT s",
        add,
        "ROLLBACK TO s",
        "DELETE FROM parts WHERE item = 101",
        add,
        "END",
    ]);
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["23503"]);
}

#[tokio::test]
async fn a_session_that_has_lost_its_lock_writes_nothing_more_on_any_machine() {
    let (cluster, [_, b, ..]) = empty_items(Cluster::builder()).await;
    let (home, other) = (cluster.machine(0).await, cluster.proxy().await);
    let holders = "FROM pg_locks WHERE locktype = 'advisory' AND objid = 50505 \
                   AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    for (before, after) in
        [(String::new(), insert(b)), (format!("BEGIN; SELECT 1; {}", insert(b)), "COMMIT".to_owned())]
    {
        let mut leader = cluster.proxy_login().raw().await;
        leader.play(&Script::queries(["SELECT pg_advisory_lock(50505)", &before])).await;
        run(&home, &format!("SELECT pg_terminate_backend(pid, 60000) {holders}")).await;
        assert_eq!(value(&other, "SELECT pg_try_advisory_xact_lock(50505)").await, "t");
        let transcript = leader.query(&after).await;
        assert!(
            lines(&transcript, "Error").contains(&"08006") && transcript.last().unwrap() == "Closed",
            "{transcript:?}"
        );
        assert_empty(&cluster, "items").await;
    }
}

#[tokio::test]
async fn what_a_default_check_or_policy_leaves_in_a_connection_reaches_no_other_client() {
    let (cluster, _) = items(Cluster::builder().one_connection().role("tenant")).await;
    let schema = "CREATE FUNCTION mark() RETURNS bool LANGUAGE sql AS $$ SELECT set_config('app.mark', 'left', false) > '' $$;
        CREATE FUNCTION grab() RETURNS bool LANGUAGE sql AS 'SELECT pg_try_advisory_lock(60606)';
        CREATE TABLE filled (n bool DEFAULT mark()); CREATE TABLE checked (n int CHECK (mark()));
        CREATE TABLE locking (n int CHECK (grab()));
        ALTER TABLE items ENABLE ROW LEVEL SECURITY; CREATE POLICY marks ON items USING (mark()); GRANT ALL ON items TO tenant";
    cluster.both(schema).await;
    let marks = "SELECT count(*) FROM items WHERE current_setting('app.mark', true) = 'left'";
    let other = cluster.proxy().await;
    for sql in ["INSERT INTO filled DEFAULT VALUES", "INSERT INTO checked VALUES (1)"] {
        run(&cluster.proxy().await, sql).await;
        assert_eq!(value(&other, marks).await, "0", "{sql}");
    }
    let tenant = cluster.proxy().await;
    for client in [&tenant, &other] {
        run(client, "SET ROLE tenant").await;
    }
    run(&tenant, "TABLE items").await;
    assert_eq!(value(&other, "SELECT current_setting('app.mark', true) IS DISTINCT FROM 'left'").await, "t");
    let copy = Script::new().copy("COPY locking FROM STDIN", ["1\n"]);
    for script in [Script::queries(["INSERT INTO locking VALUES (1)"]), copy] {
        assert_eq!(lines(&cluster.proxy_login().raw().await.play(&script).await, "Error"), [""; 0]);
        eventually(&cluster.machine(0).await, "SELECT pg_try_advisory_xact_lock(60606)", "t").await;
    }
}
