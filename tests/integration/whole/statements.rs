//! Statements that would mean something else on several machines.

use super::*;

#[tokio::test]
async fn what_names_one_machines_rows_or_objects_is_refused() {
    let cluster = with_items(Cluster::builder()).await;
    cluster.both("CREATE EXTENSION tsm_system_rows; CREATE TYPE stage AS ENUM ('a')").await;
    cluster.both("CREATE TABLE plain (n int PRIMARY KEY); CREATE VIEW shown AS TABLE plain").await;
    cluster.sharded("trail", "k", "k bigint, source regclass").await;
    cluster.both("INSERT INTO trail SELECT k, 'items' FROM items").await;
    let client = cluster.proxy().await;
    for (sql, cause) in [
        ("DELETE FROM items WHERE ctid = '(0,1)'", "ctid"),
        ("UPDATE items i SET n = 0 WHERE '(0,1)'::tid = i.ctid", "ctid"),
        ("SELECT * FROM items WHERE ctid = ANY (ARRAY['(0,1)'::tid])", "ctid"),
        ("SELECT count(*) FROM items TABLESAMPLE system_rows(10)", "TABLESAMPLE"),
        ("UPDATE pg_enum SET enumlabel = 'b'", "pg_enum"),
        ("DO 'BEGIN DELETE FROM pg_catalog.pg_description WHERE false; END'", "pg_description"),
        ("SELECT relname FROM trail JOIN pg_class c ON c.oid = source", "OIDs"),
        ("SELECT FROM shown WHERE n IN (SELECT k FROM items) FOR UPDATE", "through view"),
        ("SELECT DISTINCT source::oid FROM trail", "OIDs"),
    ] {
        assert_refused(&client, sql, cause).await;
    }
    run(&client, "DELETE FROM items WHERE k = 1 AND ctid = '(9,9)'").await;
    assert_same(
        &cluster,
        &["SELECT DISTINCT source::text FROM trail", "SELECT count(*) FROM items TABLESAMPLE system (100)"],
    )
    .await;
}

#[tokio::test]
async fn a_key_that_changes_out_of_sight_is_refused_with_its_cause() {
    let cluster = Cluster::new().await;
    cluster.reference("orgs", "slug text PRIMARY KEY").await;
    cluster.sharded("files", "org", "org text REFERENCES orgs ON UPDATE CASCADE").await;
    cluster.sharded("members", "k", "k bigint PRIMARY KEY").await;
    cluster.sharded("loans", "k", "k bigint REFERENCES members").await;
    let ([a, b], client) = (cluster.keys().await, cluster.proxy().await);
    let setup = format!(
        "INSERT INTO orgs SELECT generate_series(1, 9); INSERT INTO files TABLE orgs;
         INSERT INTO members VALUES ({a}), ({b}); INSERT INTO loans VALUES ({a});
         CREATE FUNCTION same() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
         CREATE TRIGGER same BEFORE UPDATE ON loans FOR EACH ROW EXECUTE FUNCTION same()"
    );
    run(&client, &setup).await;
    assert_refused(&client, "UPDATE orgs SET slug = slug || 'x'", "does not belong").await;
    assert_refused(&client, &format!("UPDATE loans SET k = {b}"), "can't move to another machine").await;
    run(&client, "SET session_replication_role = replica").await;
    assert_refused(&client, &format!("UPDATE loans SET k = {b}"), "can't move to another machine").await;
}

#[tokio::test]
async fn what_postgres_does_for_a_whole_statement_or_query_is_not_done_in_parts() {
    let cluster = Cluster::new().await;
    cluster.sharded("members", "k", "k bigint PRIMARY KEY").await;
    cluster.sharded("loans", "k", "k bigint REFERENCES members").await;
    let client = cluster.proxy().await;
    run(&client, "INSERT INTO members SELECT generate_series(1, 9); INSERT INTO loans TABLE members").await;
    assert_refused(&client, "WITH gone AS (DELETE FROM members) DELETE FROM loans", "foreign key is checked").await;
    assert_refused(&client, r"SET standard_conforming_strings = off; SELECT 'a\b'", "backslash").await;
}

#[tokio::test]
async fn a_call_is_taken_for_the_overload_that_postgres_chooses() {
    let cluster = with_items(Cluster::builder()).await;
    cluster
        .both(
            "CREATE FUNCTION max(a int, b int) RETURNS int IMMUTABLE RETURN greatest(a, b);
             CREATE TYPE tint AS ENUM ('red');
             CREATE FUNCTION min(tint, tint) RETURNS tint IMMUTABLE RETURN $1;
             CREATE DOMAIN label AS text;
             CREATE FUNCTION tick(int, label) RETURNS int IMMUTABLE RETURN coalesce($1, 0) + 1;
             CREATE AGGREGATE bit_or(label) (sfunc = tick, stype = int);
             CREATE FUNCTION mode() RETURNS int RETURN 1;
             CREATE AGGREGATE sum(tint) (sfunc = min, stype = tint)",
        )
        .await;
    let sums = "SELECT sum(n), sum(n * 2), max(n), min(k) FROM items";
    assert_same(&cluster, &["SELECT max(n, 20) FROM items ORDER BY 1", sums, "SELECT sum('red'::tint) FROM items"])
        .await;
    assert_same(&cluster, &["SELECT bit_or(n::text), mode() WITHIN GROUP (ORDER BY k) FROM items"]).await;
    let route = rows(&cluster.proxy().await, &format!("EXPLAIN (ROUTE) {sums}")).await;
    assert!(route[0].starts_with("merge"), "{route:?}");
}

#[tokio::test]
async fn unusual_statements_give_postgress_answer() {
    let cluster = with_items(Cluster::builder()).await;
    cluster
        .sharded("docs", "k", "k bigint, \"size 3\"\"\" jsonb, id int GENERATED ALWAYS AS IDENTITY (INCREMENT 3)")
        .await;
    cluster.sharded("codes", "code", "code varchar(3)").await;
    cluster.both("CREATE TYPE tier AS ENUM ('free'); CREATE DOMAIN plan AS tier").await;
    cluster.reference("plans", "id plan PRIMARY KEY, seats int").await;
    let statements = [
        "MERGE INTO docs d USING (SELECT 41 - k AS k FROM items) s ON d.k = s.k WHEN NOT MATCHED THEN INSERT VALUES (s.k, to_jsonb(s))",
        "SELECT \"size 3\"\"\" FROM docs ORDER BY 1",
        "SELECT identity_increment FROM information_schema.columns WHERE table_name = 'docs' ORDER BY 1",
        "SELECT * FROM information_schema.columns WHERE table_name = 'codes'",
        "INSERT INTO codes VALUES ('abc  '), ('abd  '), ('äbe  '), ('a     '), ('b ')",
        "SELECT length(code) FROM codes WHERE code IN ('abc', 'äbe', 'a  ', 'b ') ORDER BY 1",
        "INSERT INTO plans VALUES ('free', -1)",
        "UPDATE plans SET seats = seats - 1",
        "ALTER TABLE plans ADD CHECK (seats > 0) NOT VALID",
        "ALTER TABLE plans ADD token uuid DEFAULT gen_random_uuid()",
        "SET transform_null_equals = on",
        "SELECT count(*) FROM items i LEFT JOIN docs d ON d.k = i.k AND i.n > 9 WHERE d.k = NULL",
    ];
    assert_same(&cluster, &statements).await;
    assert_eq!(sqlstate(&cluster.proxy().await, "INSERT INTO plans VALUES ('free', -1)").await, "23514");
    cluster.succeed(&["verify"]).await;
}

#[tokio::test]
async fn a_portal_that_ends_in_its_first_execute_is_closed() {
    let cluster = with_items(Cluster::builder()).await;
    let script = Script::queries(["BEGIN"]).parse("", "SELECT n FROM items WHERE k = 1", &[]);
    let script = script.bind("rows", "", &[]).execute("rows", 50).close_portal("rows").sync();
    cluster.same(script.query("ALTER TABLE items ADD note text").query("COMMIT")).await;
}

/// Before Postgres 18, both sides reject some of these.
#[tokio::test]
async fn newer_syntax_gives_postgress_answer() {
    let cluster = Cluster::new().await;
    cluster.sharded("counts", "k", "k bigint PRIMARY KEY, n int, doc jsonb DEFAULT '[1, 2]'").await;
    cluster.both("INSERT INTO counts SELECT g, g FROM generate_series(1, 20) g").await;
    let statements = [
        "INSERT INTO counts VALUES (1), (2), (25), (27) ON CONFLICT (k) DO UPDATE SET n = 0 RETURNING k, old.n, new.n",
        "UPDATE counts SET n = 2 WHERE k = 3 RETURNING WITH (OLD AS was) was.n",
        "WITH w AS (UPDATE counts old SET n = -n RETURNING WITH (OLD AS o) o.n - old.n AS d) SELECT sum(d) FROM w",
        "SELECT k FROM counts ORDER BY 0x1 DESC LIMIT 5",
        "SELECT json_object('n': n), doc IS JSON FROM counts WHERE k = 3",
        "SELECT x.m FROM counts, JSON_TABLE(doc, '$[*]' COLUMNS (m int PATH '$')) x WHERE k = 3 ORDER BY 1",
    ];
    cluster.same(Script::queries(statements)).await;

    let client = cluster.proxy().await;
    let members = "SELECT keyway.shard_table('members', 'k'), keyway.global_index('members', 'login');
        CREATE TABLE members (k bigint, email text, login text GENERATED ALWAYS AS (email) STORED UNIQUE)";
    run(&client, members).await;
    assert_refused(&client, "ALTER TABLE members ALTER login SET EXPRESSION AS (lower(email))", "SET EXPRESSION").await;
}

#[tokio::test]
async fn a_domains_value_keeps_its_type_between_steps() {
    let cluster = with_items(Cluster::builder()).await;
    let code = "CREATE DOMAIN cents AS int NOT NULL CHECK (VALUE > 0); CREATE DOMAIN tag AS text COLLATE \"C\";
        CREATE FUNCTION unit(cents) RETURNS text IMMUTABLE RETURN 'cents'; CREATE FUNCTION unit(int) RETURNS text IMMUTABLE RETURN 'none'";
    cluster.both(code).await;
    cluster.sharded("prices", "k", "k bigint, amount cents, label tag").await;
    cluster.both("INSERT INTO prices SELECT k, 41 - k, 'x' FROM items WHERE k < 30").await;
    let statements = [
        "SELECT pg_typeof(amount)::text, unit(amount), pg_typeof(label)::text FROM (SELECT * FROM prices ORDER BY k LIMIT 2) p",
        "SELECT i.k, unit(amount), amount FROM items i LEFT JOIN (SELECT * FROM prices ORDER BY k LIMIT 5) p ON amount = i.k ORDER BY 1",
        "SELECT unit(amount), count(*) FROM (SELECT amount FROM items i LEFT JOIN prices USING (k) ORDER BY n LIMIT 35) p GROUP BY 1",
    ];
    assert_same(&cluster, &statements).await;
    cluster
        .both(
            "ALTER DOMAIN cents ADD CHECK (VALUE > 99) NOT VALID; CREATE FUNCTION twice(int) RETURNS int RETURN $1 * 2",
        )
        .await;
    assert_same(&cluster, &["SELECT twice(amount) FROM (SELECT * FROM prices ORDER BY k LIMIT 2) p"]).await;
}

#[tokio::test]
async fn a_finished_portal_runs_again_if_it_is_of_a_kind_that_gives_rows() {
    let cluster = with_items(Cluster::builder()).await;
    cluster.both("CREATE PROCEDURE gives(INOUT n int) LANGUAGE sql AS 'SELECT 1'").await;
    cluster.both("CREATE PROCEDURE silent() LANGUAGE sql AS 'SELECT 1'").await;
    for sql in ["CALL gives(1)", "CALL silent()", "EXECUTE reads", "EXECUTE writes", "CREATE TEMP TABLE t AS SELECT 1"]
    {
        let script = Script::queries([
            "PREPARE reads AS UPDATE items SET n = 1 WHERE k = 1 RETURNING n",
            "PREPARE writes AS UPDATE items SET n = 1 WHERE k = 1",
            "BEGIN",
        ]);
        let script = script.parse("", sql, &[]).bind("p", "", &[]).execute("p", 0).execute("p", 0).sync();
        cluster.same(script.query("ROLLBACK")).await;
    }
}

#[tokio::test]
async fn a_read_that_waits_for_a_column_to_change_its_type_keeps_no_old_type() {
    let cluster = with_items(Cluster::builder()).await;
    let (admin, home) = (cluster.proxy().await, cluster.machine(0).await);
    let waiting = "SELECT count(*) > 0 FROM pg_locks WHERE NOT granted AND relation = 'items'::regclass";
    for (query, change, answer) in [
        ("SELECT count(*) FROM items WHERE n = $1", "ALTER n TYPE float4", "0A000"),
        ("SELECT count(DISTINCT n) FROM items WHERE n = $1", "ALTER n TYPE float8", "0A000"),
        ("SELECT count(*) FROM items WHERE n = $1", "ADD extra int", "Row 1"),
        ("SELECT count(*) FROM items WHERE n = $1", "ALTER extra TYPE text", "Row 1"),
    ] {
        let (mut reader, script) = (cluster.proxy_login().raw().await, Script::new().statement(query, &[&7]).sync());
        reader.play(&script).await;
        run(&admin, &format!("BEGIN; ALTER TABLE items {change}")).await;
        let commit = async {
            eventually(&home, waiting, "t").await;
            run(&admin, "COMMIT").await;
        };
        let (replies, ()) = tokio::join!(reader.play(&script), commit);
        assert!(replies.iter().any(|reply| reply.contains(answer)), "{change}: {replies:?}");
    }
}
