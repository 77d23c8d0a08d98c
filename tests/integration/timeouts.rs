//! Timeouts, which count for the whole statement or session and not for one machine's part.

use crate::fixtures::*;
use crate::support::*;

const IDLE: [&str; 2] = ["idle_in_transaction_session_timeout", "idle_session_timeout"];

#[tokio::test]
async fn statement_timeout_covers_every_step_and_the_wait_for_a_connection() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().one_connection()).await;
    let (client, holder) = (cluster.proxy().await, cluster.proxy().await);
    let keyed = format!("SELECT note FROM items WHERE id = {b}");
    run(&client, "SET statement_timeout = '2s'").await;
    let inner = format!("SELECT id, pg_sleep(CASE id WHEN {b} THEN 1.2 ELSE 0 END)::text AS slept FROM items OFFSET 0");
    let steps = format!("SELECT pg_sleep(1.2 + 0 * count(DISTINCT id || slept)) FROM ({inner}) s");
    assert!(failure(&client, &steps).await.message().ends_with("statement timeout"));

    run(&holder, &format!("BEGIN; {keyed}")).await;
    assert!(failure(&client, &keyed).await.message().ends_with("statement timeout"));
    let mut starter = cluster.proxy_login().raw_with(&[("statement_timeout", "2000")]).await;
    assert_eq!(lines(&starter.query(&keyed).await, "Error"), ["57014"]);
    run(&holder, "END").await;

    let sleep = "SELECT pg_sleep(1.6)";
    let queries = ["BEGIN", "SAVEPOINT s", "SET statement_timeout = 1500", sleep, "ROLLBACK TO s", sleep, "END"];
    let script = Script::queries(queries).query("BEGIN; SELECT set_config('statement_timeout', '1500', true)");
    assert_eq!(lines(&cluster.same(script.query(sleep).query("END").query(sleep)).await, "Error"), ["57014"; 2]);
}

#[tokio::test]
async fn idle_timeouts_end_only_a_client_that_is_idle() {
    let (cluster, [a, b, ..]) = empty_items(Cluster::builder()).await;
    let limited = IDLE.map(|name| (name, "700"));
    let set = IDLE.map(|name| format!("SET {name} = '700ms';")).concat();
    for (parameters, first) in [(&limited[..], ""), (&[], &*set)] {
        let mut client = cluster.proxy_login().raw_with(parameters).await;
        let sleep = format!("SELECT pg_sleep(1) FROM items WHERE id = {b}");
        let (a, b) = (insert(a), insert(b));
        let queries = [first, "CREATE TEMP TABLE mine ()", &b, &sleep, "BEGIN", &a, &sleep, "TABLE mine"];
        let queries = queries.into_iter().chain(["DELETE FROM items", "COMMIT"]);
        assert_eq!(lines(&client.play(&Script::queries(queries)).await, "Error"), [""; 0]);
        assert_eq!(client.play(&Script::new().until_ready()).await, ["Error 57P05", "Closed"]);
    }
    let script = Script::queries(["BEGIN", &format!("SET LOCAL {} = 300; {}", IDLE[0], insert(b))]).until_ready();
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["25P03"]);
    wait_until_quiet(&cluster).await;
    assert_empty(&cluster, "items").await;
}

/// Before Postgres 17 there is no such setting, and both sides say so.
#[tokio::test]
async fn transaction_timeout_counts_from_the_first_machine() {
    let (cluster, [a, b, ..]) = items(Cluster::builder()).await;
    let sleep = |key| format!("SELECT pg_sleep(0.8) FROM items WHERE id = {key}");
    let script = Script::queries(["SET transaction_timeout = 1500", "BEGIN", &sleep(a)]);
    let transcript = cluster.same(script.query(&format!("DO $$ BEGIN PERFORM {}; END $$", &sleep(b)[7..]))).await;
    assert!(matches!(lines(&transcript, "Error")[..], ["25P04" | "42704"]), "{transcript:?}");
}

#[tokio::test]
async fn idle_timeouts_are_set_and_shown_as_in_postgres() {
    let cluster = Cluster::builder().one_connection().start().await;
    let (database, name) = (&cluster.database, IDLE[1]);
    for login in (0..4).map(|index| cluster.machine_login(index)).chain([cluster.oracle_login()]) {
        run(&login.connect().await, &format!("ALTER DATABASE {database} SET {name} = '1h'")).await;
    }
    let proxy = cluster.another_proxy(&[]).await;
    let changes = format!(
        "SET {name} = 120000 -- two minutes
        SET {name} = 'soon'
        BEGIN; SET LOCAL {name} = 0; SET TRANSACTION ISOLATION LEVEL SERIALIZABLE
        END
        BEGIN; SET {name} = '5min'; ROLLBACK
        RESET {name}
        SELECT set_config('{name}', '7min', false)
        RESET ALL
        SET {name} = '8min'; SET {name} TO DEFAULT
        SET LOCAL {name} = '9min'
        SET {name} = '3min'
        DISCARD ALL"
    );
    let show = format!("SHOW {name}");
    let script = changes.lines().fold(Script::queries([&show]), |script, sql| script.query(sql).query(&show));
    let script = script.statement(&show, &[]).sync();
    for parameters in [&[][..], &[(name, "2h")]] {
        let expected = cluster.oracle_login().raw_with(parameters).await.play(&script).await;
        assert_eq!(proxy.login().raw_with(parameters).await.play(&script).await, expected);
    }
}
