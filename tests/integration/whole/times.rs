//! Defaults and views have the transaction's one time.

use super::*;

#[tokio::test]
async fn an_inserts_defaults_have_the_transactions_time() {
    let cluster = Cluster::new().await;
    let columns =
        "k bigint DEFAULT 5, at timestamptz DEFAULT now(), due timestamp DEFAULT CURRENT_TIMESTAMP(6) + '1 day',
                   token text DEFAULT md5(random()::text || now()), doc json DEFAULT to_json(now())";
    cluster.sharded("events", "k", columns).await;
    let [a, b, c, d] = cluster.keys().await;
    let statements = [
        "BEGIN",
        &format!("INSERT INTO events (k) VALUES ({a})"),
        &format!("INSERT INTO events VALUES ({b}) RETURNING k"),
        &format!("INSERT INTO events AS e (at, k) VALUES (DEFAULT, {c}), (DEFAULT, {d})"),
        "INSERT INTO events DEFAULT VALUES",
        "INSERT INTO events (k) SELECT DISTINCT k + 1 FROM events WHERE k > 0 UNION ALL SELECT generate_series(1, 40)",
        "INSERT INTO events (k) SELECT DISTINCT k % 3 AS now FROM events ORDER BY now",
        "WITH new AS (INSERT INTO events (k) SELECT k FROM events RETURNING 1) SELECT count(*) FROM new",
        "INSERT INTO events SELECT * FROM (SELECT generate_series(1, 40)) g",
        "INSERT INTO events (k) (SELECT k FROM events) UNION (VALUES (1000)) RETURNING 1",
        "MERGE INTO events USING (SELECT generate_series(2000, 2040) AS n) s ON k = n WHEN NOT MATCHED THEN INSERT VALUES (n)",
        "INSERT INTO events (k, token) SELECT DISTINCT ON (g) '7', NULL FROM generate_series(1, 3) g WHERE g IS DISTINCT FROM 2",
        "UPDATE events SET at = DEFAULT, (due, token) = (DEFAULT, DEFAULT) WHERE k > 7",
        "SELECT count(DISTINCT doc::text) FROM events",
        "SELECT count(*), bool_and(at = now() AND due = now() + '1 day') FROM events",
    ];
    assert_same(&cluster, &statements).await;
}

#[tokio::test]
async fn the_defaults_of_a_copy_have_it_too() {
    let cluster = Cluster::new().await;
    let columns = "k bigint DEFAULT 5, n int, at timestamptz DEFAULT now(), due date DEFAULT CURRENT_DATE + 1";
    cluster.sharded("events", "k", columns).await;
    cluster.both(&format!("CREATE TABLE plain ({columns})")).await;
    let ([_, away], lines) = (cluster.keys().await, (1..40).map(|k| format!("{k}\n")).collect::<String>());
    let binary = [&b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0"[..], b"\0\x01\0\0\0\x08\0\0\0\0\0\0\0\x09\xff\xff"].concat();
    for table in ["events", "plain"] {
        let script = Script::queries(["SET DateStyle = SQL; BEGIN", &format!("SELECT FROM events WHERE k = {away}")])
            .copy(&format!("COPY {table} (k) FROM STDIN"), [&lines])
            .copy(&format!("COPY {table} (k) FROM STDIN (FORMAT csv, HEADER match)"), [format!("k\n{lines}")])
            .copy(&format!("COPY {table} (n) FROM STDIN"), [&lines])
            .copy(&format!("COPY {table} (k) FROM STDIN (FORMAT binary)"), [&binary])
            .query(&format!("SELECT count(*), bool_and(at = now() AND due = CURRENT_DATE + 1) FROM {table}"));
        assert!(cluster.same(script).await.contains(&"Row 118|t".to_owned()));
    }
}

#[tokio::test]
async fn a_view_has_it_for_whoever_may_read_its_tables() {
    let cluster = with_items(Cluster::builder().user("clerk", "")).await;
    let views = "CREATE VIEW stamped AS SELECT k, now() AS at FROM items; CREATE VIEW nested AS TABLE stamped";
    cluster.both(views).await;
    let statements = [
        "SELECT count(DISTINCT at) FROM stamped",
        "SELECT count(*), bool_and(at >= now()) FROM (SELECT DISTINCT statement_timestamp() AS at FROM items) s",
        "SELECT bool_and(at = now()), max(public.nested.k) FROM public.nested",
        "SELECT count(DISTINCT at) FROM (TABLE nested UNION ALL SELECT s.* FROM items JOIN stamped s USING (k)) u",
        "UPDATE items SET n = 0 FROM stamped s WHERE s.k = items.k AND at = now() RETURNING 1",
        "BEGIN; SELECT FROM items WHERE k = 1; DECLARE c CURSOR FOR SELECT at = now() FROM stamped WHERE k = 3; FETCH c",
        "SELECT count(DISTINCT to_jsonb(s) -> 'at') FROM stamped s",
        "SELECT count(*) FROM (SELECT public.stamped.* FROM public.stamped) s",
        "DELETE FROM items USING nested WHERE at <> now() RETURNING 1",
    ];
    assert_same(&cluster, &statements).await;

    let (admin, clerk) = (cluster.proxy().await, cluster.proxy_login().user("clerk").connect().await);
    assert_refused(&admin, "SELECT pg_typeof(s) FROM stamped s", "reads the clock").await;
    assert_eq!(sqlstate(&clerk, "TABLE stamped").await, "42501");
    run(&admin, "GRANT SELECT ON stamped TO clerk").await;
    assert_eq!(value(&clerk, "SELECT k FROM stamped WHERE k = 3").await, "3");
    assert_refused(&clerk, "TABLE stamped", "reads the clock").await;
    run(&admin, "GRANT SELECT ON items TO clerk").await;
    assert_eq!(value(&clerk, statements[0]).await, "1");
    assert_eq!(sqlstate(&clerk, "TABLE nested").await, "42501");
}

#[tokio::test]
async fn a_string_that_is_a_time_has_it_and_any_other_stays_as_it_is() {
    let cluster = with_items(Cluster::builder()).await;
    cluster.both("CREATE TYPE due AS ENUM ('now', 'later')").await;
    cluster.sharded("events", "k", "k bigint, at timestamptz, label text, due due, span tstzrange, hour time").await;
    let [a, b] = cluster.keys().await;
    let statements = [
        "BEGIN",
        &format!("INSERT INTO events VALUES ({a}, 'now', 'now', 'now', '[now,)', 'now')"),
        &format!(
            "INSERT INTO events VALUES ({a}, ' NOW', 'buy now', 'now', '[now,)', 'now'), ({b}, 'now', 'now', 'now', '[now,)', 'now')"
        ),
        "INSERT INTO events SELECT k, timestamptz 'now', 'today', 'later', tstzrange('now'::text::timestamptz, NULL), 'now' FROM items",
        "SELECT label, due, count(*), bool_and(at = now() AND lower(span) = now() AND hour = localtime) FROM events GROUP BY 1, 2 ORDER BY 1",
        "SELECT CASE WHEN at >= 'today' AND at < 'tomorrow 00:00' THEN 'today' END, count(*) FROM events WHERE at = ANY ('{now}') GROUP BY 1",
    ];
    assert_same(&cluster, &statements).await;
    let script = Script::queries(["BEGIN"])
        .statement("INSERT INTO events (k, at, label) SELECT k, $1, $2 FROM items", &[&"now", &"now"])
        .sync()
        .query("SELECT count(*) FROM events WHERE at = now() AND label = 'now'");
    assert!(cluster.same(script).await.contains(&"Row 40".to_owned()));
    let copy = Script::new().copy("COPY events (k, label, at) FROM STDIN", ["1\tnow\t2020-01-01\n2\tx\tnow\n"]);
    let replies = cluster.proxy_login().raw().await.play(&copy).await;
    assert!(replies.iter().any(|reply| reply.contains("0A000")), "{replies:?}");
}

#[tokio::test]
async fn ddl_and_policies_have_it() {
    let cluster = with_items(Cluster::builder().user("clerk", "")).await;
    let statements = [
        "BEGIN",
        "ALTER TABLE items ADD at timestamptz DEFAULT now() NOT NULL, ADD fixed timestamptz DEFAULT 'now', ADD word text DEFAULT 'now'",
        "ALTER TABLE items ALTER n TYPE timestamp USING LOCALTIMESTAMP",
        "SELECT count(*), min(word), bool_and(at = now() AND fixed = now() AND n = LOCALTIMESTAMP) FROM items",
        "SELECT column_default FROM information_schema.columns WHERE table_name = 'items' AND column_name = 'at'",
        "ALTER TABLE items ENABLE ROW LEVEL SECURITY; GRANT ALL ON items TO clerk",
        "CREATE POLICY fresh ON items USING (word <> 'now()' AND (word = 'now' OR at = now())) WITH CHECK (at = CURRENT_TIMESTAMP)",
        "COMMIT",
        "SELECT qual, with_check, pg_get_expr(polqual, polrelid) FROM pg_policies, pg_policy",
    ];
    assert_same(&cluster, &statements).await;
    let clerk = cluster.proxy_login().user("clerk").connect().await;
    run(&clerk, "BEGIN; UPDATE items SET at = now(), word = 'new'").await;
    assert_eq!(value(&clerk, "SELECT count(*) FROM items").await, "40");
    run(&clerk, "COMMIT").await;
    assert_eq!(value(&clerk, "SELECT count(*) FROM items").await, "0");
    assert!(cluster.command(&["verify"]).await.output().contains("no problems"));
}

#[tokio::test]
async fn checks_rules_and_triggers_conditions_have_it() {
    let cluster = with_items(Cluster::builder()).await;
    run(&cluster.proxy().await, "SELECT keyway.shard_table('events', 'k'), keyway.reference_table('kinds')").await;
    let [_, away] = cluster.keys().await;
    let statements = [
        "CREATE DOMAIN fresh AS timestamptz CONSTRAINT is_fresh CHECK (VALUE >= now())",
        "CREATE TABLE events (k bigint, at timestamptz CHECK (at = now()), own fresh, n int) PARTITION BY RANGE (k)",
        "CREATE TABLE all_events PARTITION OF events DEFAULT",
        "CREATE TABLE kinds (id int PRIMARY KEY, at timestamptz(3) CHECK (at = CURRENT_TIMESTAMP(3)))",
        "CREATE TABLE plain (at timestamptz); CREATE TABLE log (at timestamptz)",
        "CREATE RULE logged AS ON INSERT TO plain DO ALSO INSERT INTO log VALUES (now())",
        "DO $$ BEGIN ALTER TABLE plain ADD CONSTRAINT timely CHECK (at = transaction_timestamp()); \
         COMMENT ON CONSTRAINT timely ON plain IS 'kept'; END $$",
        "CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n := 1; RETURN NEW; END'",
        "CREATE TRIGGER marked BEFORE INSERT ON events FOR EACH ROW WHEN (NEW.at = now()) EXECUTE FUNCTION mark()",
        "INSERT INTO kinds VALUES (1, now())",
        &format!("BEGIN; SELECT FROM items WHERE k = {away}"),
        "INSERT INTO events SELECT k, now(), now() FROM items",
        "INSERT INTO plain VALUES (now())",
        "SELECT sum(n), (SELECT at = now() FROM log) FROM events",
        "ALTER TABLE events ADD CONSTRAINT later CHECK (own >= CURRENT_TIMESTAMP)",
        "COMMIT",
        "SELECT conname, convalidated, pg_get_constraintdef(oid), pg_get_expr(conbin, conrelid), obj_description(oid) \
         FROM pg_constraint WHERE contype = 'c' AND connamespace = 'public'::regnamespace ORDER BY 1",
        "SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgname = 'marked' ORDER BY 1",
        "SELECT definition FROM pg_rules WHERE tablename = 'plain'",
        "SELECT check_clause FROM information_schema.check_constraints WHERE constraint_name = 'timely'",
    ];
    assert_same(&cluster, &statements).await;
    assert!(cluster.command(&["verify"]).await.output().contains("no problems"));
}
