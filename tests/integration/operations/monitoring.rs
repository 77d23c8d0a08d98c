//! Postgres's own views and functions, which cover the cluster.

use tokio_postgres::Client;

use crate::support::*;

const PID: &str = "SELECT pg_backend_pid()";

async fn stocked() -> (Cluster, Proxy, [i64; 3]) {
    let cluster = Cluster::builder().user("clerk", "").start().await;
    cluster.sharded("items", "id", "id int8 PRIMARY KEY, v text").await;
    cluster.both("INSERT INTO items SELECT g, repeat('x', 100) FROM generate_series(0, 3999) g").await;
    let (other, keys) = (cluster.another_proxy(&[]).await, cluster.keys().await);
    (cluster, other, keys)
}

async fn hold(client: &Client, keys: &[i64]) {
    run(client, "BEGIN").await;
    for key in keys {
        run(client, &format!("UPDATE items SET v = 'held' WHERE id = {key}")).await;
    }
}

#[tokio::test]
async fn a_blocker_is_found_and_ended_through_another_proxy() {
    let (cluster, other, [_, b, c]) = stocked().await;
    let (holder, waiter, operator) = (cluster.proxy().await, cluster.proxy().await, other.login().connect().await);
    let (held_by, waiting) = (value(&holder, PID).await, value(&waiter, PID).await);
    hold(&holder, &[b, c]).await;
    assert_eq!(value(&holder, &format!("{PID} FROM items WHERE id = {c}")).await, held_by);
    let update = format!("UPDATE items SET v = v || '!' WHERE id = {c} RETURNING length(v)");
    let watch = async {
        eventually(&operator, &format!("SELECT pg_blocking_pids({waiting})"), &format!("{{{held_by}}}")).await;
        let listed = format!(
            "SELECT string_agg(concat_ws(',', state, wait_event_type, left(query, 6)), ' ' ORDER BY pid = {waiting})
             FROM pg_stat_activity WHERE pid IN ({held_by}, {waiting})"
        );
        assert_eq!(value(&operator, &listed).await, "idle in transaction,Client,SELECT active,Lock,UPDATE");
        let locks = "SELECT count(*), count(DISTINCT pid) FROM pg_locks
                     WHERE relation = 'items'::regclass AND mode = 'RowExclusiveLock'";
        assert_eq!(value(&operator, locks).await, "2|2");
        assert_eq!(value(&operator, &format!("SELECT pg_terminate_backend({held_by}, 5000)")).await, "t");
        run(&operator, &format!("SELECT FROM items WHERE id = {b} FOR UPDATE NOWAIT")).await;
    };
    assert_eq!(tokio::join!(value(&waiter, &update), watch).0, "101");
    assert!(holder.simple_query("COMMIT").await.is_err());
    assert_eq!(value(&operator, &format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {held_by}")).await, "0");
}

#[tokio::test]
async fn a_statement_is_cancelled_on_every_machine() {
    let (cluster, other, _) = stocked().await;
    let (sleeper, operator) = (cluster.proxy().await, other.login().connect().await);
    let pid = value(&sleeper, PID).await;
    let cancel = async {
        eventually(&operator, &format!("SELECT wait_event FROM pg_stat_activity WHERE pid = {pid}"), "PgSleep").await;
        assert_eq!(value(&operator, &format!("SELECT pg_cancel_backend({pid})")).await, "t");
    };
    assert_eq!(tokio::join!(sqlstate(&sleeper, "SELECT pg_sleep(60) FROM items"), cancel).0, "57014");
    assert_eq!(value(&sleeper, "SELECT count(*) FROM items").await, "4000");
}

#[tokio::test]
async fn a_role_sees_and_stops_only_what_postgres_would_let_it() {
    let (cluster, _other, [_, b, _]) = stocked().await;
    let (holder, clerk) = (cluster.proxy().await, cluster.proxy().await);
    let pid = value(&holder, PID).await;
    hold(&holder, &[b]).await;
    run(&clerk, "SET ROLE clerk").await;
    let seen = format!("SELECT query, state IS NULL FROM pg_stat_activity WHERE pid = {pid}");
    assert_eq!(value(&clerk, &seen).await, "<insufficient privilege>|t");
    assert_eq!(sqlstate(&clerk, &format!("SELECT pg_terminate_backend({pid})")).await, "42501");
    // A client can note any pid as the stand-in does, and the proxy goes by its own facts.
    let call = format!("SELECT keyway.pg_' || 'terminate_backend(''{{\"{pid}\": {{}}}}'', {pid})");
    let _ =
        clerk.simple_query(&format!("BEGIN; DO $$ BEGIN EXECUTE '{call}'; END $$; SELECT pg_cancel_backend(0)")).await;
    run(&holder, "COMMIT").await;
    assert_eq!(value(&holder, "SELECT count(*) FROM items WHERE v = 'held'").await, "1");
}

#[tokio::test]
async fn sizes_and_counters_add_up() {
    let (cluster, _other, _) = stocked().await;
    cluster.reference("kinds", "id int PRIMARY KEY").await;
    cluster.both("INSERT INTO kinds VALUES (1); ANALYZE").await;
    let client = cluster.proxy().await;
    for size in ["pg_relation_size('items')", "pg_indexes_size('items')", "pg_total_relation_size('items_pkey')"] {
        let each = cluster.on_machines(&format!("SELECT {size}")).await;
        let sum: i64 = each.iter().map(|own| own.parse::<i64>().unwrap()).sum();
        assert_eq!(value(&client, &format!("SELECT {size}")).await, sum.to_string(), "{size}");
    }
    let estimates = "SELECT relname, reltuples, pg_relation_size(oid) > 400000 FROM pg_class
                     WHERE relname IN ('items', 'kinds') ORDER BY 1";
    cluster.same(Script::new().query(estimates).query("SELECT pg_relation_size('kinds')")).await;
    let counted = "SELECT string_agg(relname || ' ' || n_live_tup, ', ' ORDER BY relname) FROM pg_stat_user_tables
                   WHERE last_analyze IS NOT NULL AND n_live_tup BETWEEN 1 AND 2 OR n_live_tup >= 4000";
    assert!(value(&client, counted).await.starts_with("items "));
    let refused = "SELECT pg_relation_size('items') FROM items";
    assert_eq!(sqlstate(&client, refused).await, "0A000");
}

#[tokio::test]
async fn a_session_lists_its_own_prepared_statements_and_cursors() {
    let (cluster, _other, _) = stocked().await;
    let script = Script::new()
        .query("PREPARE one (int8) AS SELECT v FROM items WHERE id = $1")
        .query("BEGIN")
        .query("DECLARE walk NO SCROLL CURSOR FOR SELECT id FROM items ORDER BY id")
        .query("SELECT name, parameter_types, from_sql, statement LIKE '%FROM items%' FROM pg_prepared_statements")
        .query("SELECT name, is_holdable, is_binary, statement LIKE '%FROM items%' FROM pg_cursors")
        .query("SELECT name FROM Pg_Cursors")
        .query("COMMIT; DEALLOCATE one")
        .query("SELECT (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_cursors)");
    cluster.same(script).await;
}

#[tokio::test]
async fn status_and_the_dashboard_show_the_other_machines_while_home_is_down() {
    let machines = Machines::private(2).await;
    let cluster = Cluster::builder().machines(machines.clone()).config(super::QUICK_REPORTS).start().await;
    cluster.sharded("items", "id", "id int8").await;
    let client = cluster.proxy().await;
    let changes = "SELECT * FROM pg_logical_slot_peek_changes('slot', NULL, NULL)";
    assert_eq!(sqlstate(&client, changes).await, "0A000");
    assert_eq!(sqlstate(&client, "SELECT 1 / count(*) FROM items WHERE id = 1").await, "22012");
    let page = async || cluster.server.get("/", Some((SUPERUSER, PASSWORD))).await;
    let shows_both = |page: String| page.contains("<td>direct</td>") && page.contains("<td>postgres</td><td>m1</td>");
    wait_until("latency and pools are shown", async || shows_both(page().await)).await;

    machines.crash(0).await;
    assert!(page().await.contains("<td>m2</td><td>up</td>"));
    let status = cluster.command(&["status", "--json"]).await;
    let listed = &status.json()["machines"];
    assert!(!status.status.success() && listed[0]["state"] == "down" && listed[1]["state"] == "up", "{listed}");
}

#[tokio::test]
async fn rights_follow_changes_to_roles_and_grants() {
    let builder = Cluster::builder().machines(Machines::private(2).await).setting("database_logins = true");
    let cluster = builder.start().await;
    let (admin, login) = (cluster.proxy().await, async |user| cluster.proxy_login().user(user).connect().await);
    let create = async |role| run(&admin, &format!("CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")).await;
    create("chief SUPERUSER").await;
    create("temp").await;
    let (chief, first) = (login("chief").await, login("temp").await);
    let (admins, firsts) = (value(&admin, PID).await, value(&first, PID).await);
    let query_of = |pid: &str| format!("SELECT usename, query FROM pg_stat_activity WHERE pid = {pid}");
    assert_eq!(value(&chief, &query_of(&admins)).await, format!("postgres|{PID}"));
    run(
        &admin,
        "ALTER ROLE chief NOSUPERUSER; GRANT pg_signal_backend, pg_monitor TO chief; ALTER ROLE temp RENAME TO was",
    )
    .await;
    create("temp").await;
    assert_eq!(value(&chief, &query_of(&admins)).await, "postgres|CREATE ROLE temp LOGIN PASSWORD ?");
    assert_eq!(sqlstate(&chief, &format!("SELECT pg_terminate_backend({admins})")).await, "42501");
    assert_eq!(value(&login("temp").await, &query_of(&firsts)).await, "was|<insufficient privilege>");

    run(
        &admin,
        &format!("GRANT SELECT ON pg_locks TO {CONTROL}; GRANT EXECUTE ON FUNCTION pg_terminate_backend TO {CONTROL}"),
    )
    .await;
    run(&admin, "REVOKE SELECT ON pg_locks FROM PUBLIC; REVOKE EXECUTE ON FUNCTION pg_terminate_backend FROM PUBLIC")
        .await;
    assert_eq!(sqlstate(&chief, "SELECT * FROM pg_locks").await, "42501");
    assert_eq!(sqlstate(&chief, &format!("SELECT pg_terminate_backend({firsts})")).await, "42501");
    assert_eq!(value(&chief, &format!("SELECT pg_cancel_backend({firsts})")).await, "t");
}

#[tokio::test]
async fn statement_counters_add_up_over_the_machines() {
    let machines = Machines::private(2).await;
    for index in 0..2 {
        machines.configure(index, &[("shared_preload_libraries", "pg_stat_statements")]).await;
        machines.restart(index).await;
    }
    let cluster = Cluster::builder().machines(machines).start().await;
    cluster.sharded("tallies", "id", "id bigint").await;
    let client = cluster.proxy().await;
    run(&client, "CREATE EXTENSION pg_stat_statements; INSERT INTO tallies SELECT generate_series(1, 20)").await;
    for id in 1..=20_i64 {
        client.query("SELECT id AS tally FROM tallies WHERE id = $1", &[&id]).await.unwrap();
    }
    let counted =
        "SELECT sum(calls), sum(rows), count(*) FROM pg_stat_statements WHERE query LIKE 'SELECT id AS tally %'";
    assert_eq!(value(&client, counted).await, "20|20|1");
    run(&client, "SELECT pg_stat_statements_reset()").await;
    assert!(value(&client, counted).await.ends_with("|0"));
}
