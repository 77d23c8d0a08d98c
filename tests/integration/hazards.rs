//! Schemas in which the plain plan for an ordinary statement would be wrong.

use crate::fixtures::*;
use crate::support::*;

async fn assert_refused(cluster: &Cluster, statements: &[&str]) {
    let (proxy, oracle) = (cluster.proxy().await, cluster.oracle().await);
    for sql in statements {
        run(&oracle, &format!("BEGIN; {sql}; ROLLBACK")).await;
        assert_eq!(sqlstate(&proxy, sql).await, "0A000", "{sql}");
    }
}

async fn assert_answered(cluster: &Cluster, statements: &[&str]) {
    for sql in statements {
        let transcript = cluster.same(Script::queries(["BEGIN", sql, "ROLLBACK"])).await;
        assert_eq!(lines(&transcript, "Error"), [""; 0], "{sql}");
    }
}

#[tokio::test]
async fn a_row_that_keeps_its_key_is_found_by_a_waiting_update() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let (first, second, watcher) = (cluster.proxy().await, cluster.proxy().await, cluster.machine(1).await);
    run(&first, &format!("BEGIN; UPDATE items SET id = id + 0 WHERE note = 'n{b}'")).await;
    let update = format!("UPDATE items SET note = 'second' WHERE id = {b} RETURNING note");
    let (updated, ()) = tokio::join!(rows(&second, &update), async {
        let waiting =
            "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()";
        eventually(&watcher, waiting, "1").await;
        run(&first, "COMMIT").await;
    });
    assert_eq!(updated, ["second"]);
}

#[tokio::test]
async fn a_key_may_be_assigned_where_no_row_could_move() {
    let (cluster, [a, b, ..]) = items(Cluster::builder()).await;
    cluster.both("CREATE TABLE parts (extra int) INHERITS (items)").await;
    cluster.both("INSERT INTO parts VALUES (500, 'part', 7)").await;
    let save = format!("UPDATE items SET id = {b}, note = 'saved' WHERE note = 'n{b}'");
    cluster.same(Script::queries([&save, "UPDATE items SET id = id * 1", ALL_ITEMS, "TABLE parts"])).await;
    assert_refused(
        &cluster,
        &[
            "UPDATE items SET id = id + 1000",
            &format!("DELETE FROM items WHERE id = {a}; UPDATE items SET id = {a} WHERE id = {b}"),
        ],
    )
    .await;
}

#[tokio::test]
async fn code_that_runs_unseen_may_not_miss_other_machines() {
    let (cluster, [a, b, ..]) = items(Cluster::builder()).await;
    for sql in [
        "CREATE TABLE rates (rate int)",
        "CREATE FUNCTION total() RETURNS bigint LANGUAGE sql STABLE AS 'SELECT count(*) FROM items'",
        "CREATE FUNCTION rank_of(items) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT total()'",
        "CREATE FUNCTION plus(n bigint DEFAULT total()) RETURNS bigint LANGUAGE sql AS 'SELECT n + 1'",
        "CREATE FUNCTION rated(bigint, bigint) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT $1 + $2 * count(*) FROM rates'",
        "CREATE OPERATOR +* (LEFTARG = bigint, RIGHTARG = bigint, FUNCTION = rated)",
        "CREATE AGGREGATE rated_sum (bigint) (SFUNC = rated, STYPE = bigint, INITCOND = 0)",
        "CREATE TABLE counted (n bigint DEFAULT total())",
        "CREATE TABLE purges (note text)",
        "CREATE RULE purge AS ON INSERT TO purges DO ALSO DELETE FROM items WHERE note = NEW.note",
        "CREATE FUNCTION note_rate() RETURNS trigger LANGUAGE plpgsql AS \
         'BEGIN NEW.note := (SELECT max(rate) FROM rates); RETURN NEW; END'",
        "CREATE TRIGGER note_rate BEFORE UPDATE ON items FOR EACH ROW EXECUTE FUNCTION note_rate()",
        "CREATE FUNCTION grow() RETURNS void LANGUAGE plpgsql AS 'BEGIN CREATE TABLE more (n int); END'",
        "CREATE FUNCTION doubled(items int) RETURNS int LANGUAGE sql AS 'SELECT 2 * items'",
    ] {
        cluster.both(sql).await;
    }
    cluster.both("INSERT INTO rates VALUES (3)").await;
    let update = |id: i64| format!("UPDATE items SET note = '' WHERE id = {id} RETURNING note");
    let refused = [
        "SELECT i.rank_of FROM items i",
        "SELECT grow()",
        "SELECT id +* 2 FROM items",
        "INSERT INTO counted DEFAULT VALUES",
        "INSERT INTO purges VALUES ('n1')",
        &update(b),
    ];
    assert_refused(&cluster, &refused).await;
    let answered =
        [&update(a), "SELECT rated_sum(id) FROM items", "SELECT doubled(2), 1::bigint +* 2", "SELECT plus()"];
    assert!(lines(&cluster.same(Script::queries(answered)).await, "Error").is_empty());
}

#[tokio::test]
async fn a_conflict_on_a_trusted_column_is_refused() {
    let cluster = Cluster::new().await;
    cluster.sharded("posts", "owner", "id bigserial PRIMARY KEY, owner int, slug text, UNIQUE (owner, slug)").await;
    run(&cluster.proxy().await, "SELECT keyway.trust_unique('posts', 'id')").await;
    let given = "INSERT INTO posts VALUES (1, 43, 'b') ON CONFLICT";
    assert_refused(
        &cluster,
        &[&format!("{given} DO NOTHING"), &format!("{given} ON CONSTRAINT posts_pkey DO NOTHING")],
    )
    .await;
    let generated =
        "INSERT INTO posts (owner, slug) VALUES (1, 'a'), (2, 'a'), (1, 'a') ON CONFLICT DO NOTHING RETURNING owner";
    let named = format!("{given} ON CONSTRAINT posts_owner_slug_key DO NOTHING");
    assert_eq!(
        lines(&cluster.same(Script::queries([&named, "DELETE FROM posts", generated])).await, "Row"),
        ["1", "2"]
    );
}

#[tokio::test]
async fn a_change_stays_hidden_from_its_statement_under_any_name() {
    let cluster = Cluster::new().await;
    cluster.both("CREATE TABLE events (owner int, day int, PRIMARY KEY (owner, day)) PARTITION BY RANGE (day)").await;
    cluster.both("CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10)").await;
    run(&cluster.proxy().await, "SELECT keyway.shard_table('events', 'owner')").await;
    cluster
        .sharded("notes", "owner", "owner int, day int, FOREIGN KEY (owner, day) REFERENCES events ON DELETE CASCADE")
        .await;
    cluster.both("INSERT INTO events SELECT n, n % 10 FROM generate_series(1, 30) n").await;
    cluster.both("INSERT INTO notes TABLE events").await;
    let joined = |table: &str| {
        format!("WITH gone AS (DELETE FROM early RETURNING *) SELECT count(*) FROM gone JOIN {table} USING (owner)")
    };
    let by_partition = "SELECT tableoid, count(*) FROM events GROUP BY 1";
    assert_refused(&cluster, &[&joined("events"), &joined("notes"), by_partition]).await;
}

#[tokio::test]
async fn a_key_is_not_matched_under_another_notion_of_equality() {
    let cluster = Cluster::new().await;
    cluster.both("CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false)").await;
    cluster.sharded("codes", "code", "code text PRIMARY KEY").await;
    cluster.both("CREATE TABLE typed (code text COLLATE loose)").await;
    cluster.both("INSERT INTO codes SELECT 'A' || n FROM generate_series(1, 20) n").await;
    cluster.both("INSERT INTO typed SELECT lower(code) FROM codes").await;
    let join = "SELECT count(*) FROM codes c JOIN typed t ON c.code = t.code";
    assert_eq!(lines(&cluster.same(Script::queries([join])).await, "Row"), ["20"]);
    assert_refused(&cluster, &["MERGE INTO codes c USING typed t ON c.code = t.code WHEN MATCHED THEN DELETE"]).await;
}

#[tokio::test]
async fn a_primary_key_groups_columns_that_have_no_equality() {
    let (cluster, _) = items(Cluster::builder()).await;
    cluster.sharded("posts", "id", "id int PRIMARY KEY, item bigint, meta json").await;
    cluster.both("INSERT INTO posts SELECT n, n * 7, json_build_object('n', n) FROM generate_series(1, 30) n").await;
    let grouped = [
        "SELECT p.*, count(i.id) FROM posts p LEFT JOIN items i ON i.id = p.item GROUP BY p.id ORDER BY p.id",
        "SELECT p.meta ->> 'n', string_agg(i.note, '' ORDER BY i.id) FROM posts p JOIN items i ON i.id < p.item \
         GROUP BY p.id ORDER BY (p.meta ->> 'n')::int DESC LIMIT 3",
    ];
    assert!(lines(&cluster.same(Script::queries(grouped)).await, "Error").is_empty());
}

#[tokio::test]
async fn code_is_found_however_a_write_comes_to_it() {
    let (cluster, [a, b, ..]) = items(Cluster::builder()).await;
    let names = "keyway.shard_table('checked', 'id'), keyway.shard_table('typed', 'id'), keyway.shard_table('stamped', 'id'), \
                 keyway.shard_table('watched', 'id'), keyway.shard_table('emptied', 'id')";
    run(&cluster.proxy().await, &format!("SELECT {names}")).await;
    let trigger = |name: &str, code: &str| {
        format!("CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {code}; RETURN NULL; END $$")
    };
    let schema = format!(
        "{}; {};
        CREATE TABLE banned (id int); INSERT INTO banned VALUES (7);
        CREATE FUNCTION is_banned(int) RETURNS bool LANGUAGE sql STABLE AS 'SELECT $1 IN (TABLE banned)';
        CREATE FUNCTION total() RETURNS bigint LANGUAGE sql IMMUTABLE AS 'SELECT count(*) FROM items';
        CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (id int REFERENCES parent ON DELETE CASCADE);
        CREATE TRIGGER purge AFTER DELETE ON child FOR EACH ROW EXECUTE FUNCTION purge();
        CREATE VIEW children AS TABLE child;
        CREATE TABLE log (day int) PARTITION BY LIST (day); CREATE TABLE today PARTITION OF log DEFAULT;
        CREATE TRIGGER purge AFTER INSERT ON today FOR EACH ROW EXECUTE FUNCTION purge();
        CREATE TABLE built (n int);
        CREATE TRIGGER purge AFTER INSERT ON built FOR EACH ROW EXECUTE FUNCTION purge_by_text();
        CREATE TABLE ruled (n int); CREATE RULE purge AS ON INSERT TO ruled DO ALSO DELETE FROM items;
        CREATE VIEW rules AS TABLE ruled;
        CREATE TABLE counted (n int, seen bigint DEFAULT total()); CREATE VIEW counts AS SELECT n FROM counted;
        CREATE TABLE computed (n int, seen bigint GENERATED ALWAYS AS (n + total()) STORED);
        CREATE TABLE bounded (n int CHECK (n < total()));
        CREATE DOMAIN allowed AS int CHECK (NOT is_banned(VALUE));
        CREATE TABLE checked (id bigint, n int CHECK (NOT is_banned(n)));
        CREATE TABLE typed (id bigint, n allowed[]);
        CREATE TABLE stamped (id bigint, n bool DEFAULT is_banned(7)); CREATE VIEW stamps AS SELECT id FROM stamped;
        CREATE TABLE watched (id bigint, n int);
        CREATE TRIGGER skip BEFORE UPDATE ON watched FOR EACH ROW WHEN (is_banned(NEW.n))
            EXECUTE FUNCTION suppress_redundant_updates_trigger();
        CREATE TABLE emptied (id bigint);
        CREATE TRIGGER purge AFTER TRUNCATE ON emptied EXECUTE FUNCTION purge();
        CREATE FUNCTION note(banned) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT count(*) FROM items';
        CREATE FUNCTION in_full() RETURNS void LANGUAGE sql AS 'DELETE FROM {}.public.items'",
        trigger("purge", "DELETE FROM items"),
        trigger("purge_by_text", "EXECUTE 'DELETE FROM ' || 'items'"),
        cluster.database,
    );
    cluster.both(&schema).await;
    let off_home = [
        format!("INSERT INTO checked VALUES ({b}, 1)"),
        format!("INSERT INTO typed VALUES ({b}, '{{1}}')"),
        format!("INSERT INTO stamps VALUES ({b})"),
        format!("UPDATE watched SET n = 1 WHERE id = {b}"),
        format!("SELECT 1::allowed FROM items WHERE id = {b}"),
    ];
    assert_refused(&cluster, &off_home.each_ref().map(String::as_str)).await;
    let anywhere = [
        "DELETE FROM parent",
        "DELETE FROM children",
        "DELETE FROM ONLY (child)",
        "INSERT INTO log VALUES (1)",
        "INSERT INTO built VALUES (1)",
        "INSERT INTO rules VALUES (1)",
        "INSERT INTO counts VALUES (1)",
        "INSERT INTO computed VALUES (1)",
        "INSERT INTO bounded VALUES (50)",
        "TRUNCATE emptied",
        "SELECT b.note FROM banned b",
    ];
    assert_refused(&cluster, &anywhere).await;
    assert_answered(&cluster, &["SELECT in_full(); SELECT count(*) FROM items"]).await;
    for table in ["log", "today", "bounded", "checked"] {
        assert_eq!(sqlstate(&cluster.proxy().await, &format!("COPY {table} FROM STDIN")).await, "0A000", "{table}");
    }
    // Other kinds of write don't come to it, and on home a plain table is whole.
    assert_answered(&cluster, &["INSERT INTO parent VALUES (1); INSERT INTO children VALUES (1); DELETE FROM checked"])
        .await;
    let banned = cluster.same(Script::queries([format!("INSERT INTO checked VALUES ({a}, 7)")])).await;
    assert_eq!(lines(&banned, "Error"), ["23514"]);
}

#[tokio::test]
async fn a_step_doesnt_see_its_statements_writes_through_a_function() {
    let (cluster, _) = items(Cluster::builder()).await;
    cluster.sharded("parts", "id", "id bigint, n int").await;
    let schema = "INSERT INTO parts SELECT id, 1 FROM items; CREATE TABLE log (n int);
        CREATE FUNCTION parts_of(who bigint) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT count(*) FROM parts WHERE id = who';
        CREATE FUNCTION logged() RETURNS bigint LANGUAGE sql STABLE AS 'SELECT count(*) FROM log';
        CREATE FUNCTION bump(who bigint) RETURNS int LANGUAGE sql AS 'UPDATE parts SET n = n + 100 WHERE id = who; SELECT 1'";
    cluster.both(schema).await;
    let refused = [
        "WITH gone AS (DELETE FROM parts) UPDATE items SET note = parts_of(id)",
        "WITH added AS (INSERT INTO log VALUES (1)) SELECT logged(), count(*) FROM items",
    ];
    assert_refused(&cluster, &refused).await;
    let answered = [
        "SELECT sum(bump(id)) FROM items UNION ALL SELECT sum(n) FROM parts ORDER BY 1",
        "WITH gone AS (DELETE FROM parts RETURNING id) SELECT logged(), count(*) FROM gone",
    ];
    assert_answered(&cluster, &answered).await;
}

#[tokio::test]
async fn values_are_compared_in_the_type_that_postgres_chooses() {
    let cluster = Cluster::new().await;
    cluster.both("CREATE EXTENSION citext").await;
    cluster.sharded("words", "id", "id int, exact text, loose citext").await;
    cluster.sharded("codes", "code", "code varchar(4), n int").await;
    let schema = "INSERT INTO words SELECT n, word, word FROM generate_series(1, 60) n, substr('aAbB', n % 4 + 1, 1) word;
        INSERT INTO codes SELECT n || repeat(' ', spaces), 1 FROM generate_series(1, 9) n, generate_series(0, 3) spaces;
        CREATE TABLE others (padded char(4), huge numeric); INSERT INTO others VALUES ('1', 1e30), ('2', 3);
        CREATE FUNCTION as_number(who text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
            DECLARE own int := who; BEGIN RETURN (SELECT count(*) FROM codes WHERE code = own::text); END $$;
        CREATE FUNCTION as_it_is(who text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
            DECLARE own CONSTANT codes.code%TYPE := who; BEGIN RETURN (SELECT count(*) FROM codes WHERE code = own); END $$";
    cluster.both(schema).await;
    let answered = [
        "SELECT count(*) FROM words WHERE exact IN (SELECT loose FROM words)",
        "DELETE FROM words WHERE exact NOT IN (SELECT loose FROM words)",
        "SELECT exact FROM words EXCEPT SELECT loose FROM words",
        "MERGE INTO codes USING others ON code = padded WHEN MATCHED THEN UPDATE SET n = 0",
        "MERGE INTO words USING others ON id = huge WHEN MATCHED THEN DELETE",
        "SELECT as_it_is('3')",
        "SELECT as_number('03')",
    ];
    assert_answered(&cluster, &answered).await;
    let padded = "DELETE FROM codes; CREATE UNIQUE INDEX ON codes (code bpchar_ops); INSERT INTO codes VALUES ('a')";
    let others = (1..4).map(|spaces| format!("INSERT INTO codes VALUES (rpad('a', 1 + {spaces}))"));
    cluster.both(padded).await;
    assert_eq!(lines(&cluster.same(Script::queries(others)).await, "Error"), ["23505"; 3]);
}

#[tokio::test]
async fn odd_syntax_and_guarded_expressions_mean_what_they_do_in_postgres() {
    let (cluster, _) = items(Cluster::builder()).await;
    cluster.reference("divisors", "n bigint").await;
    cluster.both("INSERT INTO divisors VALUES (1), (2)").await;
    let answered = [
        "SELECT (SELECT q.* FROM (SELECT -id AS note) q), id FROM items ORDER BY note LIMIT 3",
        "SELECT (SELECT -id AS note UNION SELECT -id), id FROM items ORDER BY note LIMIT 3",
        "SELECT id % 7, id FROM items ORDER BY - -1, 2",
        "SELECT -n ^ 2 FROM (SELECT id % 4 AS n FROM items) s GROUP BY n ^ 2, n ORDER BY 1",
        "SELECT count(DISTINCT 12 / (id % 5)) FILTER (WHERE id % 5 <> 0) FROM items",
        "WITH safe AS MATERIALIZED (SELECT id % 5 AS n FROM items JOIN divisors ON id % 5 = n) \
         SELECT count(*) FROM safe WHERE 10 / n > 5",
        "SELECT s.count FROM (SELECT count(*) FROM items) s",
        "SELECT items.count FROM items WHERE id = 1",
        "; SELECT count(*) FROM items",
    ];
    assert_answered(&cluster, &answered).await;
    let as_fields = ["SELECT items.count FROM items", "SELECT (items).count FROM items", "SELECT (id).sum FROM items"];
    assert_refused(&cluster, &as_fields).await;
}

#[tokio::test]
async fn sequences_keep_their_promises_inside_triggers_and_defaults() {
    let (cluster, [_, b, c, _]) = items(Cluster::builder()).await;
    cluster.sharded("parents", "id", "id bigint, n bigserial, own bigint DEFAULT currval('parents_n_seq')").await;
    cluster.sharded("children", "id", "id bigint, parent bigint DEFAULT currval('parents_n_seq')").await;
    let schema = "CREATE TABLE restarts (n int);
        CREATE FUNCTION restart() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM setval('parents_n_seq', NEW.n); RETURN NEW; END $$;
        CREATE TRIGGER restart BEFORE INSERT ON restarts FOR EACH ROW EXECUTE FUNCTION restart()";
    cluster.both(schema).await;
    let (fill, check) = (
        "INSERT INTO parents SELECT id FROM items",
        "SELECT count(DISTINCT n), min(n) > 5, bool_and(n = own) FROM parents",
    );
    let transcript = cluster.same(Script::queries(["INSERT INTO restarts VALUES (5)", fill, check])).await;
    assert_eq!(lines(&transcript, "Error"), [""; 0]);
    let client = cluster.proxy().await;
    run(&client, &format!("BEGIN; INSERT INTO parents VALUES ({b})")).await;
    let latest = value(&client, &format!("INSERT INTO parents VALUES ({c}) RETURNING n")).await;
    assert_eq!(value(&client, &format!("INSERT INTO children VALUES ({c}) RETURNING parent")).await, latest);
    assert_eq!(sqlstate(&client, &format!("INSERT INTO children VALUES ({b})")).await, "55000");
}

#[tokio::test]
async fn harmless_code_and_names_that_only_look_like_calls_are_not_refused() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    cluster.reference("rates", "rate int").await;
    cluster.sharded("tags", "name", "name text, email text, total int").await;
    let schema = "INSERT INTO rates VALUES (3); CREATE TABLE banned (email text);
        CREATE FUNCTION rated(bigint) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT $1 * rate FROM rates';
        CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_notify('news', NEW.note); RETURN NEW; END $$;
        CREATE TRIGGER tell AFTER UPDATE ON items FOR EACH ROW EXECUTE FUNCTION tell();
        CREATE FUNCTION is_banned(text) RETURNS bool LANGUAGE sql STABLE AS 'SELECT $1 IN (TABLE banned)';
        CREATE DOMAIN email AS text CHECK (NOT is_banned(VALUE)); CREATE DOMAIN slug AS text;
        CREATE FUNCTION total(banned) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT count(*) FROM items';
        CREATE FUNCTION tagged(who text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
            DECLARE own slug := who; BEGIN RETURN (SELECT count(*) FROM tags WHERE name = own); END $$;
        CREATE FUNCTION few(tags text[], n int) RETURNS bool LANGUAGE sql IMMUTABLE AS 'SELECT (1, cardinality(tags)) < (n, array_length(tags, 1))';
        CREATE TABLE lists (own text[] CHECK (few(own, 2)));
        CREATE FUNCTION shout(text) RETURNS void LANGUAGE sql AS $$ SELECT pg_notify('loud', $1) $$;
        CREATE FUNCTION listed() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM unnest(ARRAY[1, 2]) n, (tags JOIN rates ON true)';
        CREATE VIEW noted AS SELECT * FROM items i WHERE EXISTS (SELECT FROM items WHERE id = i.id) WITH CHECK OPTION;
        CREATE VIEW untagged AS SELECT * FROM items WHERE NOT EXISTS (SELECT FROM tags WHERE name = note) WITH CHECK OPTION";
    cluster.both(schema).await;
    let answered = [
        "WITH changed AS (UPDATE items SET note = '' RETURNING id) SELECT sum(rated(id)) FROM changed",
        "SELECT t.email, t.total, lower(t.email) AS email FROM tags t",
        "SELECT tagged('a')",
        "INSERT INTO lists VALUES ('{a}')",
        "UPDATE noted SET note = 'other' WHERE id = 2",
        "SELECT listed()",
    ];
    assert_answered(&cluster, &answered).await;
    assert_refused(&cluster, &["UPDATE untagged SET note = 'other' WHERE id = 1 AND note = 'n1'"]).await;
    cluster.both("INSERT INTO tags SELECT note FROM items; SELECT shout(name) FROM tags").await;
    let mut listener = cluster.proxy_login().raw().await;
    listener.query("LISTEN news").await;
    run(&cluster.proxy().await, &format!("UPDATE items SET note = 'told' WHERE id = {b}")).await;
    let heard = listener.play(&Script::new().until(b'A')).await;
    assert!(matches!(&heard[..], [only] if only.contains("told")), "{heard:?}");
}

#[tokio::test]
async fn the_sessions_styles_reach_cascades_and_change_no_value_in_a_step() {
    let cluster = Cluster::new().await;
    cluster.reference("zones", "id int PRIMARY KEY, since timestamptz").await;
    let columns = "id int, zone int REFERENCES zones ON UPDATE CASCADE, shown text, days date[], words text[]";
    cluster.sharded("visits", "id", columns).await;
    let schema = "INSERT INTO zones VALUES (1, '2003-02-01 20:00Z');
        INSERT INTO visits SELECT n, 1, '', '{2003-02-01}', '{a,NULL}' FROM generate_series(1, 20) n;
        CREATE FUNCTION show() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.shown := (SELECT since FROM zones); RETURN NEW; END $$;
        CREATE TRIGGER show BEFORE UPDATE ON visits FOR EACH ROW EXECUTE FUNCTION show()";
    cluster.both(schema).await;
    let cascade = "SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'SQL, DMY'; UPDATE zones SET id = 2; SELECT DISTINCT shown FROM visits";
    assert_answered(&cluster, &[cascade]).await;
    let copies = [("DateStyle = 'German, MDY'", "days"), ("array_nulls = off", "words")].map(|(setting, column)| {
        format!("SET LOCAL {setting}; INSERT INTO visits (id, {column}) SELECT id + 100, {column} FROM visits")
    });
    assert_refused(&cluster, &copies.each_ref().map(String::as_str)).await;
}
