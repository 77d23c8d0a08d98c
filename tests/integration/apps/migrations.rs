//! DDL that stores rows, blocks that mix DDL with them, and code that notifies.

use super::*;

const SALES: &str = "
    rule: SELECT keyway.shard_table('sale', 'shop'), keyway.reference_table('kind')
    CREATE TABLE sale (shop int, day int, cents int); CREATE TABLE kind (id int); CREATE TABLE gadget (id int)
    INSERT INTO sale SELECT g % 10, g % 3, g FROM generate_series(1, 60) g; INSERT INTO gadget VALUES (1), (2)";

#[tokio::test]
async fn materialized_views_and_new_tables_get_all_machines_rows() {
    let cluster = Cluster::builder().user("clerk", "").start().await;
    let script = "
        CREATE MATERIALIZED VIEW by_day (d, total) AS SELECT day, sum(cents) FROM sale GROUP BY 1
        TABLE by_day
        UPDATE sale SET day = 7 WHERE cents > 50
        55000: REFRESH MATERIALIZED VIEW CONCURRENTLY by_day
        CREATE UNIQUE INDEX ON by_day (d); REFRESH MATERIALIZED VIEW CONCURRENTLY by_day
        BEGIN; DELETE FROM sale WHERE day = 0; REFRESH MATERIALIZED VIEW by_day; TABLE by_day; ROLLBACK
        SELECT d, total, count(*) FROM by_day JOIN sale ON day = d GROUP BY 1, 2
        SELECT replace(pg_get_viewdef('by_day'), 'sale.', '')
        CREATE FUNCTION renew() RETURNS void LANGUAGE plpgsql AS $$ BEGIN REFRESH MATERIALIZED VIEW by_day; END $$
        refused: SELECT renew()
        refused: DO $$ BEGIN EXECUTE 'REFRESH MATERIALIZED VIEW by' || '_day'; END $$
        ALTER MATERIALIZED VIEW by_day OWNER TO clerk
        refused: REFRESH MATERIALIZED VIEW by_day
        GRANT SELECT ON sale TO clerk; SET ROLE clerk; REFRESH MATERIALIZED VIEW by_day; RESET ROLE
        CREATE TEMP TABLE staged AS SELECT * FROM sale WHERE cents > 9
        CREATE TEMP TABLE IF NOT EXISTS staged AS SELECT * FROM sale
        SELECT day, count(*) INTO TEMP counted FROM sale GROUP BY 1
        WITH few AS (SELECT * FROM sale ORDER BY cents LIMIT 9) SELECT shop INTO kept FROM few
        SELECT (SELECT sum(cents) FROM staged), (SELECT sum(count) FROM counted), (SELECT sum(shop) FROM kept), (SELECT sum(total) FROM by_day)";
    agree(&cluster, &format!("{SALES}{script}")).await;
    let proxy = cluster.proxy().await;
    assert_eq!(
        proxy.execute("CREATE TEMP TABLE bound AS SELECT * FROM sale WHERE cents > $1", &[&55i32]).await.unwrap(),
        5
    );
    assert_verified(&cluster).await;
}

#[tokio::test]
async fn code_that_builds_sql_or_mixes_ddl_with_rows_runs_unless_it_uses_sharded_rows() {
    let cluster = Cluster::new().await;
    let script = "
        DO $$ BEGIN IF NOT EXISTS (SELECT FROM pg_attribute WHERE attname = 'hue') THEN ALTER TABLE gadget ADD hue text; UPDATE gadget SET hue = 'red'; END IF; END $$
        DO $$ BEGIN CREATE TABLE seed (id serial, n int); INSERT INTO seed (n) VALUES (1), (2); INSERT INTO gadget VALUES (3); END $$
        DO $$ DECLARE t text; BEGIN FOREACH t IN ARRAY '{sale,gadget}'::text[] LOOP EXECUTE format('ALTER TABLE %I ADD n int', t); EXECUTE format('CREATE INDEX ON %I (n)', t); END LOOP; END $$
        DO $$ BEGIN EXECUTE 'INSERT INTO ' || 'kind VALUES (1)'; END $$
        DO $$ BEGIN EXECUTE 'CREATE VIEW v AS SELECT 1 AS n'; END $$; DO $$ BEGIN EXECUTE 'CREATE OR REPLACE VIEW v AS SELECT 2 AS n'; END $$
        refused: DO $$ BEGIN ALTER TABLE sale ADD m int; UPDATE sale SET m = 1; END $$
        refused: DO $$ BEGIN IF (SELECT count(*) FROM gadget) > 0 THEN ALTER TABLE gadget ADD m int; END IF; END $$
        refused: DO $$ BEGIN EXECUTE 'DELETE FROM sa' || 'le'; END $$
        CREATE FUNCTION rows_in(t text) RETURNS bigint LANGUAGE plpgsql AS $$ DECLARE n bigint; BEGIN EXECUTE format('SELECT count(*) FROM %I', t) INTO n; RETURN n; END $$
        SELECT rows_in('gadget'), rows_in('kind'), rows_in('seed')
        refused: SELECT rows_in('sale')
        refused: SELECT rows_in(reverse('elas')) FROM sale WHERE shop = 1
        TABLE gadget
        SELECT count(*), count(n) FROM sale";
    agree(&cluster, &format!("{SALES}{script}")).await;
    assert_verified(&cluster).await;
}

#[tokio::test]
async fn triggers_notify_from_several_machines_in_order() {
    let cluster = Cluster::new().await;
    let schema = "
        CREATE FUNCTION wake() RETURNS trigger LANGUAGE plpgsql AS $$ DECLARE notify int; BEGIN /* NOTIFY x; */ PERFORM pg_notify('news', 'day ' || NEW.day); IF NEW.cents = 0 THEN NOTIFY news, 'it''s free'; END IF; RETURN NULL; END $$
        CREATE FUNCTION says(notify text) RETURNS text LANGUAGE plpgsql AS $$ DECLARE pg_notify text := 'x'; BEGIN pg_notify := CASE WHEN false THEN '' ELSE notify END; RETURN pg_notify; END $$
        CREATE FUNCTION quotes() RETURNS text LANGUAGE plpgsql AS $$ BEGIN /* a /* b */ it's */ RETURN 'pg_notify('; END $$
        SELECT says(shop::text), quotes() FROM sale
        CREATE TRIGGER wake AFTER INSERT ON sale FOR EACH ROW EXECUTE FUNCTION wake()
        CREATE FUNCTION announce() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN NOTIFY news, 'reload'; END $$
        CREATE EVENT TRIGGER announce ON ddl_command_end EXECUTE FUNCTION announce()";
    agree(&cluster, &format!("{SALES}{schema}")).await;
    let each: String = (1..9).map(|shop| format!("INSERT INTO sale VALUES ({shop}, {}, 1);", 20 + shop)).collect();
    let script = Script::queries([
        "LISTEN news",
        "INSERT INTO sale SELECT g, 9, 0 FROM generate_series(1, 20) g",
        "CREATE TABLE later ()",
        &format!("BEGIN; {each} SET CONSTRAINTS ALL IMMEDIATE; {each} NOTIFY news, 'last'; COMMIT"),
        "BEGIN; INSERT INTO sale VALUES (1, 1); SAVEPOINT a; INSERT INTO sale VALUES (2, 2), (3, 2); ROLLBACK TO a; SET TRANSACTION READ ONLY; COMMIT",
        "INSERT INTO sale VALUES (4, 4)",
    ]);
    let heard = async |login: Login, count: usize| {
        let mut client = login.raw().await;
        let mut transcript = client.play(&script).await;
        while transcript.iter().filter(|line| line.starts_with("A ")).count() < count {
            transcript.extend(client.play(&Script::new().until(b'A')).await);
        }
        assert!(!transcript.iter().any(|line| line.starts_with("Error")), "{transcript:?}");
        transcript.iter().filter_map(|line| Some(line.split_once("news")?.1.to_owned())).collect::<Vec<_>>()
    };
    let (mut wanted, mut got) = (heard(cluster.oracle_login(), 14).await, heard(cluster.proxy_login(), 14).await);
    // Separate commits have no order.
    let in_one = |all: &[String]| {
        Vec::from_iter(all.iter().filter(|own| own.contains("day 2") || own.contains("last")).cloned())
    };
    assert_eq!(in_one(&got), in_one(&wanted));
    wanted.sort();
    got.sort();
    assert_eq!(got, wanted);
    assert_eq!(cluster.on_machines("SELECT count(*) FROM keyway.notification").await, ["0"; 4]);
    assert_verified(&cluster).await;
}

#[tokio::test]
async fn a_block_gives_every_machine_the_same_defaults_and_roles() {
    let cluster = Cluster::new().await;
    let script = "
        INSERT INTO kind VALUES (1), (2)
        DO $$ BEGIN ALTER TABLE kind ADD u uuid DEFAULT gen_random_uuid(); END $$
        DO $$ BEGIN EXECUTE 'ALTER TABLE kind ADD at timestamptz DEFAULT now()'; END $$
        DO $$ BEGIN IF true THEN ALTER TABLE sale ADD at timestamptz DEFAULT now(), ADD n text DEFAULT 'it''s'; END IF; END $$
        SELECT count(DISTINCT at), min(n), (SELECT column_default FROM information_schema.columns WHERE (table_name, column_name) = ('sale', 'at')) FROM sale
        refused: DO $$ BEGIN EXECUTE 'ALTER TABLE sale ADD later timestamptz DEFAULT now()'; END $$
        DO $$ BEGIN CREATE TABLE fresh (id int); INSERT INTO fresh VALUES (1); END $$; TABLE fresh
        refused: DO $$ BEGIN IF EXISTS (SELECT FROM gadget) THEN CREATE ROLE only_at_home; END IF; END $$
        refused: DO $$ BEGIN EXECUTE format('CREATE ROLE %I', 'with_' || (SELECT count(*) FROM gadget)); END $$
        CREATE MATERIALIZED VIEW exact AS SELECT count(*), '0.12345678901234567'::float8 AS x FROM sale
        SET extra_float_digits = -10; REFRESH MATERIALIZED VIEW exact; RESET extra_float_digits; TABLE exact
        SELECT DISTINCT '10:00 tomorrow'::timestamp - current_date FROM sale
        SET keyway.key = 'shop=1'
        refused: REFRESH MATERIALIZED VIEW exact
        refused: TRUNCATE sale
        RESET keyway.key
        CREATE FUNCTION sold() RETURNS bigint LANGUAGE sql STABLE AS 'SELECT count(*) FROM sale'; CREATE VIEW total AS SELECT sold()
        refused: TABLE total
        CREATE FUNCTION times(x int) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT sum(x) FROM sale'
        SELECT times(2)
        refused: SELECT times(cents) FROM sale WHERE shop = 1
        SET app.shop = 4
        SELECT DISTINCT shop FROM sale WHERE shop = current_setting('app.shop')::int + extract(day FROM interval '1 day')::int
        SELECT DISTINCT shop FROM sale WHERE shop = current_setting('app.shop')::int + extract(day FROM interval '2 day')::int
        SELECT DISTINCT shop FROM sale WHERE shop = current_setting('app.shop')::int + extract(day FROM interval '3 day')::int
        refused: UPDATE sale SET n = own.place FROM (SELECT ctid::text AS place, cents FROM sale) own WHERE own.cents = sale.cents
        DELETE FROM sale; INSERT INTO sale SELECT g % 4, 1, g FROM generate_series(1, 48) g
        DELETE FROM sale a USING sale b WHERE a.shop = b.shop AND a.ctid < b.ctid
        SELECT shop, cents FROM sale";
    agree(&cluster, &format!("{SALES}{script}")).await;
    assert_verified(&cluster).await;
}

#[tokio::test]
async fn a_block_with_ddl_may_fill_plain_tables_and_notify() {
    let cluster = Cluster::new().await;
    let script = "
        CREATE TABLE version (id serial, note text)
        DO $$ BEGIN CREATE TABLE one (n int); INSERT INTO version (note) VALUES ('one'), ('more'); END $$
        INSERT INTO version (note) VALUES ('later')
        TABLE version
        refused: DO $$ BEGIN CREATE TABLE two (n int); COMMIT; END $$
        refused: BEGIN; CREATE TABLE two (n int); SET TRANSACTION READ ONLY
        ROLLBACK";
    agree(&cluster, script).await;
    assert_eq!(sqlstate(&cluster.machine(1).await, "SELECT nextval('version_id_seq')").await, "2200H");
    let block = "DO $$ BEGIN CREATE TABLE two (n int); NOTIFY news, 'a'; INSERT INTO two VALUES (1); PERFORM pg_notify('news', 'b'); END $$";
    let client = cluster.proxy().await;
    run(&client, block).await;
    run(&client, "DO $$ BEGIN DROP TABLE two; NOTIFY news; END $$").await;
    assert_verified(&cluster).await;
}
