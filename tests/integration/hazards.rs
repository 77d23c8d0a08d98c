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
        "SELECT plus()",
        "SELECT grow()",
        "SELECT id +* 2 FROM items",
        "INSERT INTO counted DEFAULT VALUES",
        "INSERT INTO purges VALUES ('n1')",
        &update(b),
    ];
    assert_refused(&cluster, &refused).await;
    let answered = [&update(a), "SELECT rated_sum(id) FROM items", "SELECT doubled(2), 1::bigint +* 2"];
    assert!(lines(&cluster.same(Script::queries(answered)).await, "Error").is_empty());
}

#[tokio::test]
async fn a_conflict_that_may_lie_on_another_machine_is_refused() {
    let cluster = Cluster::new().await;
    cluster.sharded("posts", "owner", "id bigserial PRIMARY KEY, owner int, slug text, UNIQUE (owner, slug)").await;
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
    let by_partition = "SELECT tableoid::regclass, count(*) FROM events GROUP BY 1";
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
