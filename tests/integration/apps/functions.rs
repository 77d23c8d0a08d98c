use super::*;

#[tokio::test]
async fn a_function_that_is_one_query_reads_every_key() {
    let cluster = Cluster::builder().user("clerk", "").start().await;
    let script = "
        rule: SELECT keyway.shard_table('loan', 'member')
        CREATE TABLE loan (member int, copy int, state text); CREATE TABLE wanted (copy int)
        INSERT INTO loan SELECT g % 12, g + 100, (ARRAY['open', 'done'])[g % 2 + 1] FROM generate_series(1, 30) g; INSERT INTO wanted VALUES (103), (5), (NULL)
        CREATE FUNCTION on_loan(c int) RETURNS boolean LANGUAGE sql STABLE AS 'SELECT EXISTS (SELECT FROM loan WHERE copy = c)'
        CREATE FUNCTION holder(int) RETURNS bigint LANGUAGE sql STRICT RETURN (SELECT coalesce(max(member), -1) FROM loan WHERE copy = $1)
        CREATE FUNCTION loans_in(state text) RETURNS SETOF loan STABLE LANGUAGE sql AS 'SELECT * FROM loan WHERE state = loans_in.state ORDER BY copy;'
        CREATE FUNCTION totals(least_copy int) RETURNS TABLE (s text, n int) LANGUAGE sql BEGIN ATOMIC SELECT state, count(*) FROM loan WHERE copy >= least_copy GROUP BY 1; END
        CREATE FUNCTION held(who int) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT count(*) FROM loan WHERE member = who'
        CREATE FUNCTION last_free() RETURNS int LANGUAGE sql STABLE AS 'SELECT copy FROM wanted WHERE NOT on_loan(copy) ORDER BY 1'
        SELECT on_loan(103), on_loan(c => 7), holder(104), holder(NULL), holder(1), last_free()
        SELECT copy, on_loan(copy), holder(copy) FROM wanted
        SELECT copy FROM loans_in('open') ORDER BY 1
        SELECT l.member, s, n, pg_typeof(n) FROM totals(110) JOIN loans_in('done') l ON l.state = s
        SELECT * FROM holder(1) h, on_loan(103)
        SELECT held(1), held(2), held(3), held(4), held(1 + 4)
        SELECT held(copy - 100) FROM wanted
        direct: SELECT held(3)
        UPDATE wanted SET copy = 0 WHERE on_loan(copy) RETURNING *
        refused: UPDATE wanted SET copy = holder(copy)
        CREATE FUNCTION guarded() RETURNS bigint LANGUAGE sql SECURITY DEFINER AS 'SELECT count(*) FROM loan'
        refused: SELECT guarded()
        GRANT SELECT ON loan TO clerk; REVOKE ALL ON FUNCTION on_loan FROM PUBLIC";
    agree(&cluster, script).await;
    let clerk = cluster.proxy_login().user("clerk").connect().await;
    assert_eq!(sqlstate(&clerk, "SELECT on_loan(103)").await, "42501");
    assert_eq!(clerk.query_one("SELECT holder($1)", &[&104]).await.unwrap().get::<_, i64>(0), 4);
}

#[tokio::test]
async fn a_routine_keeps_to_the_keys_that_it_is_given() {
    let cluster = Cluster::new().await;
    let [a, b] = cluster.keys().await;
    let script = format!(
        "rule: SELECT keyway.shard_table('purses', 'branch')
        CREATE TABLE purses (branch bigint, holder int, balance int)
        INSERT INTO purses VALUES ({a}, 1, 100), ({b}, 2, 100), ({b}, 3, 100)
        CREATE PROCEDURE pay(here bigint, giver int, there bigint, taker int) LANGUAGE plpgsql AS 'BEGIN UPDATE purses SET balance = balance - 5 WHERE branch = here AND holder = giver; UPDATE purses SET balance = balance + 5 WHERE branch = there AND holder = taker; END'
        CREATE FUNCTION either(bigint, bigint) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT sum(balance) FROM purses WHERE branch IN ($1, $2)); END'
        CALL pay({b}, 2, {b}, 3)
        CALL pay({a}, 1, {b}, 3)
        direct: SELECT either({b}, {b})
        SELECT either({a}, {b})
        SELECT either(branch, branch) FROM purses
        CREATE FUNCTION least_of(bigint, int) RETURNS int LANGUAGE plpgsql AS 'DECLARE place ALIAS FOR $1; answer ALIAS FOR $2; BEGIN /* by search_path */ SELECT min(balance) INTO answer FROM purses WHERE branch = place; RETURN answer; END'
        direct: SELECT least_of({b}, 0)
        CREATE FUNCTION next_to(bigint) RETURNS int LANGUAGE plpgsql AS 'DECLARE place ALIAS FOR $1; BEGIN place := place + 1; RETURN (SELECT min(balance) FROM purses WHERE branch = $1); END'
        refused: SELECT next_to({b})
        CREATE FUNCTION named(own bigint) RETURNS int LANGUAGE plpgsql AS 'DECLARE place ALIAS FOR own; BEGIN place := 3; RETURN (SELECT min(balance) FROM purses WHERE branch = own); END'
        refused: SELECT named({b})
        TABLE purses"
    );
    agree(&cluster, &script).await;
}

const QUEUE: &str = "
    rule: SELECT keyway.shard_table('job', 'id')
    CREATE TABLE job (id int PRIMARY KEY, state text DEFAULT 'todo', cost numeric(6, 2), code varchar(3)); CREATE TABLE turn (id int, job int)
    INSERT INTO job SELECT g, 'todo', g * 1.5 FROM generate_series(1, 12) g; INSERT INTO turn VALUES (1, NULL)
    CREATE FUNCTION take(least_id int DEFAULT 3) RETURNS job LANGUAGE plpgsql AS $$ DECLARE picked job; BEGIN WITH c AS (SELECT id FROM job WHERE state = 'todo' AND id >= least_id ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) UPDATE job SET state = 'doing' FROM c WHERE job.id = c.id RETURNING job.* INTO picked; RETURN picked; END $$
    CREATE FUNCTION add(ids int[]) RETURNS int[] STRICT LANGUAGE plpgsql AS $$ DECLARE made int[]; BEGIN WITH new AS (INSERT INTO job (id) SELECT unnest(ids) RETURNING id) SELECT array_agg(id ORDER BY id) FROM new INTO made; RETURN made; END $$
    ";

#[tokio::test]
async fn code_that_uses_many_keys_runs_a_statement_at_a_time() {
    let script = "
        SELECT id, state FROM take()
        SELECT take(least_id => 1), take(99) IS NULL, add(NULL)
        SELECT unnest(add('{20,21,22}')) AS id
        23505: SELECT add('{30,31,20}')
        UPDATE turn SET job = (SELECT coalesce((SELECT unnest(add(ARRAY[40]))), 0)) WHERE id = 1 RETURNING *
        INSERT INTO turn VALUES (2, (add('{41}'))[1])
        CREATE FUNCTION sweep(top int, OUT seen int, OUT total numeric) LANGUAGE plpgsql AS $$ DECLARE r record; price job.cost%TYPE; n bigint; BEGIN seen := 0; total := 0; FOR r IN SELECT id, cost FROM job WHERE id <= top ORDER BY id LOOP CONTINUE WHEN r.id = 2; EXIT WHEN r.id = 9; price := r.cost / 7; total := total + price; UPDATE job SET cost = price WHERE id = r.id + 1; GET DIAGNOSTICS n = ROW_COUNT; seen := seen + n; END LOOP; IF NOT FOUND THEN RAISE 'none up to %', top USING ERRCODE = 'check_violation'; ELSIF seen > 5 THEN total := -total; END IF; END $$
        SELECT * FROM sweep(4)
        SELECT s.total FROM sweep(12) s
        23514: SELECT * FROM sweep(0)
        CREATE FUNCTION listed(wanted text) RETURNS SETOF job LANGUAGE plpgsql AS $$ DECLARE own job%ROWTYPE; BEGIN RETURN QUERY SELECT * FROM job WHERE state = wanted; FOR i IN 1..2 LOOP SELECT * INTO own FROM job WHERE id = i + 10; IF own.cost > 17 THEN RETURN NEXT own; END IF; END LOOP; END $$
        SELECT id, cost FROM listed('doing') WHERE id > 1 ORDER BY id
        CREATE FUNCTION finish(text) RETURNS TABLE (done bigint) LANGUAGE sql AS 'UPDATE job SET cost = 0 WHERE state = $1; DELETE FROM job WHERE state = $1 RETURNING id'
        SELECT * FROM finish('doing')
        SELECT * FROM finish('doing') f
        CREATE FUNCTION only_one(wanted text) RETURNS int LANGUAGE plpgsql AS $$ DECLARE own int; short varchar(3); BEGIN IF wanted = 'long' THEN short := wanted; END IF; SELECT id INTO STRICT own FROM job WHERE state = wanted; END $$
        P0003: SELECT only_one('todo')
        P0002: SELECT only_one('none')
        22001: SELECT only_one('long')
        UPDATE job SET state = 'last' WHERE id = 12
        2F005: SELECT only_one('last')
        DO $$ DECLARE n int := 0; BEGIN WHILE (SELECT count(*) FROM job WHERE code IS NULL) > 9 LOOP n := n + 1; UPDATE job SET code = n WHERE id = (SELECT max(id) FROM job WHERE code IS NULL); END LOOP; PERFORM add(ARRAY[50 + n]); END $$
        P0001: DO $$ BEGIN DELETE FROM job; RAISE 'undone'; END $$
        BEGIN; SELECT add('{60,61}'); ROLLBACK
        TABLE job";
    let cluster = Cluster::new().await;
    agree(&cluster, &format!("{QUEUE}{script}")).await;
    let script =
        Script::new().statement("SELECT id, cost FROM take($1)", &[&"5"]).sync().query("SELECT * FROM sweep(0)");
    cluster.same(script).await;
    let row = cluster.proxy().await.query_one("SELECT add($1), $2::text", &[&vec![70, 71], &"kept"]).await.unwrap();
    assert_eq!((row.get::<_, Vec<i32>>(0), row.get::<_, &str>(1)), (vec![70, 71], "kept"));
}

#[tokio::test]
async fn such_code_is_refused_where_running_it_apart_would_show() {
    let script = "
        refused: SELECT take(id) FROM turn
        refused: SELECT CASE WHEN random() > 2 THEN add('{20}') END
        refused: SELECT add('{20}') WHERE false
        refused: SELECT (SELECT add(ARRAY[id + 20])) FROM turn
        refused: UPDATE turn SET job = (SELECT (add('{20}'))[1] + id)
        refused: UPDATE turn SET job = (SELECT (add('{20}'))[1]) WHERE id = 7
        refused: SELECT add('{20}'), (SELECT count(*) FROM job)
        CREATE FUNCTION both_ends() RETURNS int STABLE LANGUAGE plpgsql AS $$ DECLARE n int := (SELECT min(id) FROM job); BEGIN RETURN n + (SELECT max(id) FROM job); END $$
        refused: SELECT both_ends()
        BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT both_ends(); COMMIT
        CREATE FUNCTION unclear(state text) RETURNS bigint LANGUAGE plpgsql AS $$ BEGIN RETURN (SELECT count(*) FROM job WHERE state = 'todo'); END $$
        refused: SELECT unclear('x')
        refused: DO $$ BEGIN DELETE FROM job; EXCEPTION WHEN OTHERS THEN NULL; END $$
        CREATE FUNCTION endless() RETURNS int LANGUAGE plpgsql AS $$ BEGIN PERFORM FROM job; RETURN endless(); END $$
        refused: SELECT endless()
        REVOKE ALL ON FUNCTION take FROM PUBLIC; GRANT ALL ON job TO clerk; SET ROLE clerk
        42501: SELECT take()
        TABLE job";
    agree(&Cluster::builder().user("clerk", "").start().await, &format!("{QUEUE}{script}")).await;
}

#[tokio::test]
async fn statement_level_triggers_fire_once() {
    let cluster = Cluster::builder().user("clerk", "").start().await;
    let script = "
        rule: SELECT keyway.shard_table('stock', 'shop'), keyway.shard_table('tally', 'kind')
        CREATE TABLE stock (shop int PRIMARY KEY, n int, note text); CREATE TABLE tally (kind int PRIMARY KEY, total bigint); CREATE TABLE log (id serial, entry text)
        CREATE FUNCTION logged() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO log (entry) VALUES (concat_ws(' ', TG_NAME, TG_WHEN, TG_OP, TG_TABLE_NAME, TG_ARGV[1], TG_NARGS, (SELECT count(*) FROM stock))); RETURN NULL; END $$
        CREATE FUNCTION summed() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN IF TG_OP = 'UPDATE' THEN INSERT INTO log (entry) SELECT sum(fresh.n) - (SELECT sum(o.n) FROM stale o) FROM fresh; ELSE INSERT INTO tally SELECT n % 3, sum(n) FROM fresh GROUP BY 1 ON CONFLICT (kind) DO UPDATE SET total = tally.total + excluded.total; END IF; RETURN NEW; END $$
        CREATE TRIGGER early BEFORE INSERT OR DELETE OR UPDATE OF n ON stock EXECUTE FUNCTION logged('a', 'b ''c')
        CREATE TRIGGER late AFTER INSERT OR UPDATE OR DELETE ON stock EXECUTE FUNCTION logged()
        CREATE TRIGGER added AFTER INSERT ON stock REFERENCING NEW TABLE fresh EXECUTE FUNCTION summed()
        CREATE TRIGGER changed AFTER UPDATE ON stock REFERENCING OLD TABLE stale NEW TABLE fresh EXECUTE FUNCTION summed()
        INSERT INTO stock SELECT g, g, 'x\"y,' FROM generate_series(1, 12) g RETURNING shop
        INSERT INTO stock VALUES (13, 1)
        UPDATE stock SET n = n * 2 WHERE shop > 4
        UPDATE stock SET note = NULL WHERE n < 0
        UPDATE stock SET shop = shop + 100, n = n + 1 WHERE shop < 7
        INSERT INTO stock VALUES (7, 5), (8, 5), (40, 5), (41, 5) ON CONFLICT (shop) DO UPDATE SET n = 0
        WITH gone AS (DELETE FROM stock WHERE n = 0 RETURNING shop) SELECT count(*) FROM gone
        23505: INSERT INTO stock VALUES (50, 1), (9, 1)
        ALTER TABLE stock DISABLE TRIGGER early; DELETE FROM stock WHERE n = 5
        SELECT pg_get_triggerdef(oid), tgenabled FROM pg_trigger WHERE tgrelid = 'stock'::regclass
        refused: MERGE INTO stock USING (VALUES (9), (10), (11)) s (k) ON shop = k WHEN MATCHED THEN DELETE
        SELECT entry FROM log ORDER BY id
        TABLE tally";
    agree(&cluster, script).await;
    let copy = Script::new().copy("COPY stock (shop, n) FROM STDIN", ["60\t1\n61\t2\n62\t3\n"]);
    cluster.same(copy.query("SELECT entry FROM log ORDER BY id").query("SELECT * FROM tally ORDER BY 1")).await;
    let proxy = cluster.proxy().await;
    assert!(value(&proxy, "EXPLAIN (ROUTE) DELETE FROM stock").await.starts_with("code|4|"));
    assert_eq!(sqlstate(&proxy, "DO $$ BEGIN EXECUTE 'SELECT keyway.hold_' || 'triggers()'; END $$").await, "42501");
    assert_verified(&cluster).await;
}

#[tokio::test]
async fn a_call_that_is_run_ahead_means_what_it_did_in_its_statement() {
    let script = "
        rule: SELECT keyway.shard_table('t', 'k'), keyway.shard_table('c', 'k')
        CREATE TABLE t (k int PRIMARY KEY, v int DEFAULT 0, at timestamptz); CREATE TABLE c (k int PRIMARY KEY, n int DEFAULT 0)
        INSERT INTO t SELECT generate_series(1, 8); INSERT INTO c SELECT generate_series(1, 8)
        CREATE FUNCTION bump() RETURNS int LANGUAGE plpgsql AS $$ BEGIN UPDATE c SET n = n + 1; RETURN (SELECT max(n) FROM c); END $$
        CREATE FUNCTION top() RETURNS c LANGUAGE sql AS 'UPDATE c SET n = n + 1; SELECT * FROM c ORDER BY k'
        CREATE FUNCTION peek(a int) RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN (SELECT max(n) FROM c); END $$
        CREATE FUNCTION ids() RETURNS TABLE (id int) LANGUAGE plpgsql AS $$ BEGIN RETURN QUERY SELECT k FROM t ORDER BY k; END $$
        CREATE FUNCTION one(t t) RETURNS void LANGUAGE sql AS 'UPDATE c SET n = 0; UPDATE t SET v = 7 WHERE t.k = 1'
        CREATE FUNCTION c(k int) RETURNS bigint LANGUAGE sql AS 'UPDATE t SET v = 0; SELECT count(*) FROM c WHERE c.k = $1'
        CREATE FUNCTION early(a text) RETURNS bool LANGUAGE plpgsql AS $$ BEGIN UPDATE t SET v = 0; RETURN a < 'B'; END $$
        SELECT bump() > 0, bump() IS NOT NULL
        refused: SELECT one(ROW(1, 1, NULL))
        refused: SELECT c(1)
        refused: SELECT bump(), generate_series(1, 3)
        refused: SELECT (top()).*
        refused: SELECT bump() BETWEEN 1 AND 1
        refused: SELECT bump() > 0 OR true
        refused: SELECT bump() + NULL
        refused: SELECT pg_advisory_xact_lock(1), bump()
        refused: SELECT peek(bump())
        refused: SELECT early('a' COLLATE \"POSIX\")
        SELECT json_agg(id), json_agg(x.id) FROM ids() x
        refused: SELECT json_agg(x) FROM ids() x
        refused: SELECT * FROM ids() WITH ORDINALITY
        CREATE TABLE said (words text); CREATE DOMAIN sure AS int NOT NULL
        DO $$ DECLARE r record; a int := 5; ok bool := a IS NOT NULL; BEGIN SELECT k, v INTO r FROM t ORDER BY k; INSERT INTO said SELECT to_json(q) FROM (SELECT r.k::text, r.v, (ok), CAST(a AS text)) q; UPDATE t SET at = '2020-01-01'::timestamp with time zone, v = abs(a); END $$
        23502: DO $$ DECLARE x sure; BEGIN UPDATE t SET v = 1; END $$
        refused: DO $$ BEGIN UPDATE t SET v = 1; UPDATE t SET at = statement_timestamp(); END $$
        CREATE FUNCTION noted() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO said VALUES (TG_OP); IF TG_OP = 'INSERT' THEN RETURN NULL; END IF; END $$
        CREATE TRIGGER noted AFTER INSERT OR DELETE ON c EXECUTE FUNCTION noted()
        INSERT INTO c VALUES (21); INSERT INTO c VALUES (22); INSERT INTO c VALUES (23); INSERT INTO c VALUES (24), (25), (26)
        2F005: DELETE FROM c
        CREATE FUNCTION paired() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO said SELECT (SELECT array_agg(k) FROM o) || (SELECT array_agg(k) FROM n); RETURN NULL; END $$
        CREATE TRIGGER paired AFTER UPDATE ON t REFERENCING OLD TABLE o NEW TABLE n EXECUTE FUNCTION paired()
        refused: UPDATE t SET k = k + 100
        DO $$ BEGIN CREATE FUNCTION tell(k int) RETURNS void LANGUAGE sql BEGIN ATOMIC SELECT 1; SELECT pg_notify('ch', k::text); END; END $$
        SELECT prosqlbody IS NULL, pg_get_function_sqlbody(oid) FROM pg_proc WHERE proname = 'tell'
        TABLE said
        TABLE t
        TABLE c";
    agree(&Cluster::new().await, script).await;
}
