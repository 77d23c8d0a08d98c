//! Code that Keyway can't read, or that does more than use rows.

use super::*;

#[tokio::test]
async fn a_plain_tables_trigger_reaches_every_copy_of_a_reference_table() {
    let cluster = Cluster::builder().start().await;
    let client = cluster.proxy().await;
    let schema = "SELECT keyway.reference_table('tally'); CREATE TABLE tally (n int); INSERT INTO tally VALUES (0);
        CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (id int REFERENCES parent ON DELETE CASCADE);
        CREATE VIEW shown AS TABLE child; INSERT INTO parent VALUES (1);
        CREATE FUNCTION bump() RETURNS void LANGUAGE sql AS 'UPDATE tally SET n = n + 1';
        CREATE FUNCTION add_child() RETURNS void LANGUAGE sql AS 'INSERT INTO child VALUES (1)'";
    run(&client, schema).await;
    let mut count = 0;
    for body in ["UPDATE tally SET n = n + 1", "PERFORM bump()", "EXECUTE 'UPDATE ta' || 'lly SET n = n + 1'"] {
        let code = format!(
            "CREATE OR REPLACE FUNCTION counting() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NULL; END $$;
            CREATE OR REPLACE TRIGGER counting AFTER INSERT OR UPDATE OR DELETE ON child EXECUTE FUNCTION counting()"
        );
        run(&client, &code).await;
        for sql in [
            "INSERT INTO child VALUES (1)",
            "UPDATE shown SET id = 1",
            "SELECT add_child()",
            "DO 'BEGIN DELETE FROM child; END'",
            "COPY child FROM PROGRAM 'echo 1'",
            "DELETE FROM parent; INSERT INTO parent VALUES (1)",
        ] {
            run(&client, sql).await;
            count += 1;
            let copies = cluster.on_machines("TABLE tally").await;
            assert!(copies.iter().all(|copy| *copy == count.to_string()), "{sql} with {body}: {copies:?}");
        }
    }
}

/// Keyway reads no function that belongs to an extension.
async fn add_unread(cluster: &Cluster, signature: &str, body: &str) {
    let create = format!("CREATE FUNCTION {signature} RETURNS bigint LANGUAGE plpgsql AS $$ BEGIN {body} END $$");
    cluster.both("CREATE EXTENSION IF NOT EXISTS tablefunc").await;
    cluster.both(&create).await;
    cluster.both(&format!("ALTER EXTENSION tablefunc ADD FUNCTION {signature}")).await;
}

#[tokio::test]
async fn an_extensions_function_may_use_any_table_but_a_sharded_one() {
    let cluster = with_items(Cluster::builder()).await;
    cluster.both("CREATE TABLE plain AS SELECT 1 AS n").await;
    add_unread(&cluster, "size_of(t text)", "EXECUTE 'SELECT count(*)::text FROM ' || t INTO t; RETURN t;").await;
    add_unread(
        &cluster,
        "hiding()",
        "RAISE '%', (SELECT count(*) FROM public.items); EXCEPTION WHEN OTHERS THEN RETURN SQLERRM;",
    )
    .await;
    add_unread(&cluster, "emptying()", "DELETE FROM items; RETURN 0;").await;
    add_unread(&cluster, "truncating()", "TRUNCATE items; RETURN 0;").await;
    cluster.both("CREATE VIEW sizes AS SELECT size_of('items')").await;
    assert_same(&cluster, &["SELECT size_of('plain')", "CREATE TEMP TABLE own AS SELECT size_of('plain')"]).await;

    let client = cluster.proxy().await;
    for sql in [
        "SELECT size_of('ite' || 'ms')",
        "SELECT size_of('items') FROM items WHERE k = 1",
        "SELECT (TABLE sizes) FROM items WHERE k = 1",
        "CREATE MATERIALIZED VIEW kept AS SELECT hiding()",
        "CREATE TEMP TABLE kept AS SELECT hiding()",
        "SELECT hiding()",
        "SELECT hiding() FROM items WHERE k = 1",
        "SELECT size_of('ite' || 'ms') FROM items WHERE k = 1",
        "SELECT emptying()",
        "DO $$ BEGIN PERFORM emptying(); END $$",
        "SELECT * FROM connectby('items', 'k', 'n', '0', 0) AS t (k bigint, n bigint, depth int)",
        "SELECT depth FROM items, connectby('ite' || 'ms', 'k', 'n', '0', 0) AS t (a bigint, b bigint, depth int) WHERE k = 1",
    ] {
        assert_refused(&client, sql, "items").await;
    }
    add_unread(&cluster, "sized(a int, b int)", "RETURN (SELECT count(*) FROM public.items);").await;
    let uses = "CREATE OPERATOR ### (LEFTARG = int, RIGHTARG = int, FUNCTION = sized);
        CREATE DOMAIN small AS int CHECK (VALUE <= hiding()); CREATE TABLE checked (n int CHECK (n <= hiding()))";
    run(&client, uses).await;
    for sql in ["SELECT 1 ### 2", "SELECT 1::small", "INSERT INTO checked VALUES (1)"] {
        assert_refused(&client, sql, "items").await;
    }
    assert_refused(&client, "ALTER TABLE items ADD z bigint DEFAULT hiding()", "may use sharded tables").await;
    assert_refused(&client, "SELECT truncating()", "emptied a table").await;
    add_unread(&cluster, "plain_size()", "RETURN (SELECT count(*) FROM plain);").await;
    assert_refused(&client, "SELECT plain_size() FROM items", "plain").await;
    assert_eq!(value(&client, "SELECT count(*) FROM items").await, "40");
}

#[tokio::test]
async fn an_extensions_trigger_that_could_read_its_own_table_must_be_declared() {
    let cluster = with_items(Cluster::builder()).await;
    let schema = "CREATE EXTENSION refint; CREATE EXTENSION tablefunc;
        CREATE FUNCTION counting() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN EXECUTE 'SELECT count(*) FROM ' || TG_TABLE_NAME INTO NEW.n; RETURN NEW; END $$;
        ALTER EXTENSION refint ADD FUNCTION counting";
    cluster.both(schema).await;
    assert_same(&cluster, &["SELECT count(*) FROM items, normal_rand(n, 0, 1) WHERE k = 3"]).await;
    let client = cluster.proxy().await;
    for (call, name) in [("BEFORE", "counting()"), ("AFTER", "check_primary_key('k', 'items', 'k')")] {
        let create =
            format!("CREATE OR REPLACE TRIGGER own {call} INSERT ON items FOR EACH ROW EXECUTE FUNCTION {name}");
        run(&client, &create).await;
        assert_refused(&client, "INSERT INTO items VALUES (1, 1)", "may use table items").await;
        assert_refused(&client, "COPY items FROM STDIN", "may use table items").await;
    }
    run(&client, "SELECT keyway.route_function('check_primary_key', 'NEW')").await;
    assert_eq!(value(&client, "INSERT INTO items VALUES (1, 7) RETURNING n").await, "7");
}

#[tokio::test]
async fn an_extensions_ddl_reaches_every_machine() {
    let cluster = Cluster::new().await;
    run(&cluster.proxy().await, "SELECT keyway.shard_table('readings', 'meter')").await;
    cluster.both("CREATE TABLE readings (meter bigint, week int) PARTITION BY LIST (week)").await;
    let partition = "EXECUTE format('CREATE TABLE week_%1$s PARTITION OF readings FOR VALUES IN (%1$s)', w); RETURN w;";
    add_unread(&cluster, "open_week(w int)", partition).await;
    add_unread(&cluster, "uneven()", "EXECUTE format('CREATE TABLE %I ()', random()); RETURN 0;").await;
    add_unread(&cluster, "scratch()", "CREATE TEMP TABLE scratch AS SELECT 7 AS n; RETURN 0;").await;
    let fill = "INSERT INTO readings SELECT g, 1 + g % 2 FROM generate_series(1, 40) g";
    let statements =
        ["SELECT open_week(1)", "DO $$ BEGIN PERFORM open_week(2); END $$", fill, "SELECT count(*) FROM week_2"];
    assert_same(&cluster, &statements).await;
    assert_same(&cluster, &["SELECT scratch()", "TABLE scratch"]).await;
    assert_refused(&cluster.proxy().await, "SELECT uneven()", "can't do the same on every machine").await;
    cluster.succeed(&["verify"]).await;
}

#[tokio::test]
async fn ddl_in_a_function_or_trigger_reaches_every_machine_or_is_refused() {
    let cluster = with_items(Cluster::builder()).await;
    cluster
        .both(
            "CREATE TABLE signups (name text);
             CREATE FUNCTION widen() RETURNS void LANGUAGE plpgsql AS 'BEGIN ALTER TABLE signups ADD temp int; END';
             CREATE FUNCTION jot() RETURNS int LANGUAGE plpgsql AS
                 'BEGIN CREATE TEMP TABLE jotted (n int); CREATE INDEX ON jotted (n); DROP TABLE jotted; RETURN 1; END';
             CREATE FUNCTION obey() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN EXECUTE NEW.name; RETURN NEW; END';
             CREATE TRIGGER obey AFTER INSERT ON signups FOR EACH ROW EXECUTE FUNCTION obey()",
        )
        .await;
    assert_same(&cluster, &["SELECT jot()", "INSERT INTO signups VALUES ('SELECT 1')"]).await;
    let client = cluster.proxy().await;
    assert_refused(&client, "SELECT widen()", "widen").await;
    assert_same(&cluster, &["INSERT INTO signups VALUES ('CREATE TABLE acme ()')", "TABLE acme", "TABLE signups"])
        .await;
    assert_refused(&client, "INSERT INTO signups VALUES ('DELETE FROM items')", "items").await;
    let later = "CREATE CONSTRAINT TRIGGER later AFTER UPDATE ON signups INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION obey()";
    run(&client, later).await;
    assert_refused(&client, "UPDATE signups SET name = 'DELETE FROM items'", "obey").await;
    cluster.succeed(&["verify"]).await;
}

#[tokio::test]
async fn a_cast_may_not_read_sharded_rows() {
    let cluster = with_items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    let define =
        |body: &str| format!("CREATE OR REPLACE FUNCTION to_tally(int) RETURNS tally LANGUAGE sql AS '{body}'");
    let (harmless, counting) = (define("SELECT 1::bigint"), define("SELECT count(*) FROM items"));
    let cast = "CREATE CAST (int AS tally) WITH FUNCTION to_tally(int)";
    run(&client, &format!("CREATE TYPE tally AS (n bigint); {counting}")).await;
    assert_refused(&client, cast, "to_tally").await;
    run(&client, &format!("{harmless}; {cast}; SELECT 1::tally; {counting}")).await;
    assert_refused(&client, "SELECT 1::tally", "tally").await;

    let show = "CREATE FUNCTION show(t tally) RETURNS bigint RETURN (t).n";
    run(&client, &format!("{harmless}; DROP CAST (int AS tally); {cast} AS IMPLICIT; {show}; {counting}")).await;
    assert_refused(&client, "SELECT show(1)", "to_tally").await;
    assert_refused(&client, "SELECT show(n) FROM items WHERE k = 1", "to_tally").await;
    assert_eq!(value(&client, "SELECT 1").await, "1");
}

#[tokio::test]
async fn a_domain_may_not_either_wherever_it_is_used() {
    let cluster = with_items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    let schema = "CREATE FUNCTION is_item(int) RETURNS bool LANGUAGE sql AS 'SELECT $1 IN (SELECT n FROM items)';
        CREATE DOMAIN item AS int CHECK (is_item(VALUE)); CREATE TYPE pair AS (own item, n int);
        CREATE FUNCTION takes(item) RETURNS int LANGUAGE sql AS 'SELECT 1';
        CREATE FUNCTION declares() RETURNS int LANGUAGE plpgsql AS 'DECLARE own item := 3; BEGIN RETURN 1; END'";
    run(&client, schema).await;
    for sql in ["SELECT takes(3)", "SELECT declares()", "SELECT (3, 0)::pair"] {
        assert_eq!(sqlstate(&client, sql).await, "0A000", "{sql}");
    }
}

#[tokio::test]
async fn nor_may_a_policys_function_that_has_been_replaced() {
    let cluster = with_items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    let define =
        |body: &str| format!("CREATE OR REPLACE FUNCTION allows() RETURNS bool STABLE LANGUAGE sql AS '{body}'");
    run(&client, &format!("{}; CREATE POLICY own ON items USING (allows()); TABLE items", define("SELECT true"))).await;
    run(&client, &define("SELECT count(*) > 20 FROM items")).await;
    assert_refused(&client, "SELECT * FROM items WHERE k = 1", "allows").await;
}

#[tokio::test]
async fn a_cursors_code_runs_as_its_rows_are_fetched() {
    let cluster = with_items(Cluster::builder()).await;
    let body = "BEGIN PERFORM set_config('app.n', n::text, true); RETURN 6 / (3 - n); END";
    cluster.both(&format!("CREATE FUNCTION step(n int) RETURNS int LANGUAGE plpgsql AS $$ {body} $$")).await;
    let (declare, seen) = (
        "DECLARE c CURSOR FOR SELECT step(g) FROM generate_series(1, 3) g",
        "SELECT DISTINCT current_setting('app.n') FROM items",
    );
    cluster.same(Script::queries(["BEGIN", declare, "FETCH c", seen, "FETCH c", seen, "FETCH c", "ROLLBACK"])).await;
    let update = "UPDATE pg_settings SET setting = 'Asia/Tokyo' WHERE name = 'TimeZone'";
    assert_same(&cluster, &[update, "SELECT DISTINCT current_setting('TimeZone') FROM items"]).await;
    assert_refused(&cluster.proxy().await, "ALTER TABLE items ADD m int DEFAULT step(1)", "changes a setting").await;
}

#[tokio::test]
async fn a_functions_setting_holds_on_every_machine_for_as_long_as_in_postgres() {
    let cluster = with_items(Cluster::builder().one_connection()).await;
    for (name, body) in [
        ("briefly", "SET LOCAL app.who = 'ann'"),
        ("lastingly", "PERFORM set_config('app.who', 'bob', false); SET TimeZone = 'Asia/Tokyo'"),
        ("undone", "BEGIN SET app.who = 'eve'; RAISE 'no'; EXCEPTION WHEN OTHERS THEN NULL; END"),
        ("unnamed", "PERFORM set_config('app.' || 'who', 'eve', false)"),
    ] {
        cluster
            .both(&format!("CREATE FUNCTION {name}() RETURNS void LANGUAGE plpgsql AS $$ BEGIN {body}; END $$"))
            .await;
    }
    let seen = "SELECT current_setting('app.who', true), to_timestamp(0), count(*) FROM items GROUP BY 1, 2";
    let calls = ["BEGIN", "SELECT briefly()", seen, "COMMIT", seen, "BEGIN", "SELECT lastingly()", "ROLLBACK", seen];
    assert_same(&cluster, &calls).await;
    assert_same(
        &cluster,
        &["SELECT lastingly()", seen, "SELECT undone()", seen, "DO 'BEGIN RESET app.who; END'", seen],
    )
    .await;
    assert_same(&cluster, &[seen]).await;
    let client = cluster.proxy().await;
    assert_refused(&client, "SELECT unnamed()", "name Keyway can't read").await;
    let trigger = "CREATE TABLE marks (name text);
        CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN EXECUTE format('SET %s = 1', NEW.name); RETURN NEW; END $$;
        CREATE TRIGGER mark BEFORE INSERT ON marks FOR EACH ROW EXECUTE FUNCTION mark()";
    run(&client, trigger).await;
    assert_refused(&client, "INSERT INTO marks VALUES ('app.who')", "name Keyway can't read").await;
}

#[tokio::test]
async fn a_librarys_state_stays_with_its_session() {
    let cluster = with_items(Cluster::builder().one_connection()).await;
    cluster.both("CREATE EXTENSION pg_trgm").await;
    let similar = "SELECT count(*) FROM items WHERE ('word' || n) % 'words'";
    assert_same(&cluster, &[similar, "SELECT set_limit(0.9)", similar, "SELECT show_limit()"]).await;
    assert_same(&cluster, &[similar, "SELECT show_limit()"]).await;
}

#[tokio::test]
async fn code_may_call_a_function_that_has_the_name_of_one_of_keyways() {
    let cluster = Cluster::new().await;
    cluster.both("CREATE FUNCTION announce() RETURNS int RETURN 1; CREATE FUNCTION twice() RETURNS int RETURN 2 * announce()").await;
    assert_same(&cluster, &["SELECT twice()"]).await;
}

#[tokio::test]
async fn a_declared_routine_may_not_plainly_use_a_key_of_another_machine() {
    let cluster = with_items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    let create = "CREATE PROCEDURE pay(payer bigint, payee bigint) LANGUAGE plpgsql AS $$ BEGIN
        UPDATE items SET n = n - 1 WHERE k = payer; UPDATE items SET n = n + 1 WHERE k = payee;
        EXCEPTION WHEN check_violation THEN NULL; END $$";
    run(&client, create).await;
    run(&client, "SELECT keyway.route_function('pay', 'payer')").await;
    let [a, b, ..] = cluster.keys::<4>().await;
    assert_refused(&client, &format!("CALL pay({a}, {b})"), "machine of its key").await;
}

#[tokio::test]
async fn set_config_counts_wherever_it_is_called() {
    let cluster = with_items(Cluster::builder().one_connection()).await;
    let objects = "CREATE VIEW setter AS SELECT set_config('app.v', 'view', false) AS s;
        CREATE TABLE marked (mark text DEFAULT set_config('app.v', 'default', false));
        CREATE PROCEDURE takes(text) LANGUAGE sql AS 'SELECT'; CREATE TABLE late (n int);
        CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN SET app.v = 'late'; RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON late INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION late()";
    cluster.both(objects).await;
    let seen = "SELECT DISTINCT current_setting('app.v', true), current_setting('app.v', true) IS NULL FROM items";
    for setting in [
        "SELECT set_config('app.own', '1', true), s FROM setter",
        "INSERT INTO marked DEFAULT VALUES",
        "CALL takes(set_config('app.v', 'call', false))",
        "SELECT set_config('app.v', 'never', false) FROM items WHERE k = -1",
        "CREATE FUNCTION clause() RETURNS int LANGUAGE sql SET app.v = 1 AS 'SELECT 1'",
    ] {
        assert_same(&cluster, &[setting, seen]).await;
        assert_same(&cluster, &[seen]).await;
    }
    let client = cluster.proxy().await;
    assert_refused(&client, "INSERT INTO late VALUES (1)", "too late").await;
    for kind in ["TEMP TABLE", "MATERIALIZED VIEW"] {
        assert_refused(&client, &format!("CREATE {kind} c AS SELECT set_config('app.v', '1', false)"), "a setting")
            .await;
    }
}

#[tokio::test]
async fn ddl_returns_only_once_its_schema_can_be_read() {
    let cluster = with_items(Cluster::builder()).await;
    let (client, locker, home) = (cluster.proxy().await, cluster.proxy().await, cluster.machine(0).await);
    run(&client, "CREATE TABLE locked (n int); CREATE VIEW over_it AS TABLE locked").await;
    run(&locker, "BEGIN; LOCK locked").await;
    let waiting = "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE NOT granted AND datname = current_database() AND query ~ 'announce'";
    tokio::join!(run(&client, "CREATE VIEW every_item AS TABLE items"), async {
        eventually(&home, waiting, "1").await;
        run(&locker, "COMMIT").await;
    });
    assert_eq!(value(&client, "SELECT count(*) FROM every_item").await, "40");
}

#[tokio::test]
async fn a_comment_that_a_block_works_out_is_the_same_everywhere() {
    let cluster = with_items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    let block = |text| format!("DO $$ BEGIN EXECUTE format('COMMENT ON TABLE items IS %L', {text}); END $$");
    run(&client, &block("'fixed'")).await;
    assert_eq!(sqlstate(&client, &block("random()")).await, "0A000");
    assert_eq!(cluster.on_machines("SELECT obj_description('items'::regclass)").await, ["fixed"; 4]);
}
