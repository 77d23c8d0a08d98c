//! Which connections stay with a session and for how long, and what several proxies share.

use nix::sys::signal::Signal;

use crate::fixtures::*;
use crate::support::*;

const PID: &str = "SELECT pid FROM pg_stat_get_activity(pg_backend_pid())";

#[tokio::test]
async fn a_connection_is_pinned_only_while_it_holds_something() {
    let (cluster, _) = items(Cluster::builder().one_connection()).await;
    let body = "SELECT pg_advisory_unlock_all()";
    cluster.both(&format!("CREATE FUNCTION free() RETURNS void LANGUAGE sql AS '{body}'")).await;
    let (owner, other) = (cluster.proxy().await, cluster.proxy().await);
    for (takes, keeps, frees) in [
        ("CREATE TEMP TABLE a (); CREATE TEMP TABLE b ()", "DROP TABLE a", "DROP TABLE b"),
        ("CREATE TEMP TABLE a ()", "BEGIN; DROP TABLE a; ROLLBACK", "DISCARD TEMP"),
        ("SELECT pg_advisory_lock(1), pg_advisory_lock(1)", "SELECT pg_advisory_unlock(1)", "SELECT free()"),
        ("DECLARE c CURSOR WITH HOLD FOR SELECT 1", "FETCH c", "CLOSE c"),
        ("BEGIN; CREATE TEMP TABLE a () ON COMMIT DROP", "TABLE a", "COMMIT"),
    ] {
        run(&owner, takes).await;
        let pinned = value(&owner, PID).await;
        run(&owner, keeps).await;
        assert_ne!(value(&other, PID).await, pinned, "{keeps}");
        assert_eq!(value(&owner, PID).await, pinned, "{keeps}");
        run(&owner, frees).await;
        assert_eq!(value(&owner, PID).await, value(&other, PID).await, "{frees}");
    }
    // With room in the pool, the same connection goes back.
    let pooled = value(&other, PID).await;
    run(&owner, "SELECT pg_advisory_lock(2)").await;
    run(&owner, "SELECT pg_advisory_unlock(2)").await;
    assert_eq!(value(&other, PID).await, pooled);
}

#[tokio::test]
async fn what_code_leaves_in_a_connection_reaches_no_other_client() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().one_connection()).await;
    let function = |name: &str, returns: &str, code: &str| {
        format!("CREATE FUNCTION {name}() RETURNS {returns} LANGUAGE plpgsql AS $$ BEGIN {code}; END $$;")
    };
    cluster.both(&function("ready", "void", "PREPARE left_over AS SELECT 1")).await;
    cluster.both(&function("guard", "trigger", "PERFORM pg_advisory_lock(9); RETURN new")).await;
    cluster.both("CREATE TABLE log (n int); CREATE TRIGGER guard AFTER INSERT ON log EXECUTE FUNCTION guard()").await;
    let (first, second) = (cluster.proxy().await, cluster.proxy().await);
    for client in [&first, &second] {
        run(client, &format!("SELECT ready() FROM items WHERE id = {b}")).await;
    }
    run(&first, "INSERT INTO log VALUES (1)").await;
    assert_eq!(value(&second, "SELECT pg_try_advisory_lock(9)").await, "f");
    assert_eq!(value(&first, "SELECT pg_advisory_unlock(9)").await, "t");
}

#[tokio::test]
async fn advisory_locks_have_one_space_for_all_machines_and_proxies() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let proxy = cluster.another_proxy(&[]).await;
    let (holder, rival) = (cluster.proxy().await, proxy.login().connect().await);
    let attempts = [
        format!("SELECT pg_try_advisory_xact_lock({b})"),
        format!("SELECT pg_try_advisory_lock(id) FROM items WHERE id = {b}"),
    ];
    for (lock, unlock) in [
        (format!("SELECT pg_advisory_lock({b})"), format!("SELECT pg_advisory_unlock({b})")),
        (format!("BEGIN; UPDATE items SET note = '' WHERE id = {b}; SELECT pg_advisory_xact_lock({b})"), "END".into()),
        (format!("BEGIN; SELECT pg_advisory_xact_lock(id) FROM items WHERE id = {b}"), "END".into()),
    ] {
        run(&holder, &lock).await;
        for attempt in &attempts {
            assert_eq!(value(&rival, attempt).await, "f", "{lock}; {attempt}");
        }
        run(&holder, &unlock).await;
        assert_eq!(value(&rival, &attempts[0]).await, "t");
    }
    run(&holder, &format!("SELECT pg_advisory_lock({b})")).await;
    drop(holder);
    eventually(&rival, &attempts[0], "t").await;
}

#[tokio::test]
async fn in_session_mode_a_client_keeps_its_connections_and_nobody_inherits_them() {
    let builder = Cluster::builder().setting("threads = 1").config("[pool]\nwait_timeout = \"2s\"");
    let (cluster, [_, b, c, _]) = items(builder.user("keeper", "pool_mode = \"session\"\npool_size = 1")).await;
    let setter = |name: &str, sql: &str| {
        format!("CREATE FUNCTION {name}() RETURNS void LANGUAGE plpgsql AS $$ BEGIN {sql}; END $$")
    };
    cluster.both(&setter("mark", "SET app.mark = 'mine'")).await;
    cluster.both(&setter("hide", "SET search_path = nowhere")).await;
    cluster.both("GRANT ALL ON items TO keeper").await;
    let login = cluster.proxy_login().user("keeper");
    let on = |key, list: &str| format!("SELECT {list} FROM items WHERE id = {key}");
    let (client, mark) = (login.connect().await, "current_setting('app.mark', true) IS NOT DISTINCT FROM 'mine'");
    let pids = [value(&client, PID).await, value(&client, &on(b, BACKEND)).await];
    run(&client, &on(b, "mark()")).await;
    run(&client, "SET work_mem = '5MB'").await;
    run(&client, "UPDATE items SET note = 'all'").await;
    assert_eq!(sqlstate(&client, &on(b, "id / 0")).await, "22012");
    assert_eq!(value(&client, &on(b, &format!("{mark} AND current_setting('work_mem') = '5MB'"))).await, "t");
    assert_eq!([value(&client, PID).await, value(&client, &on(b, BACKEND)).await], pids);
    run(&client, "SELECT hide()").await;
    assert_eq!(sqlstate(&client, &on(c, "id")).await, "42P01");

    let next = login.connect().await;
    assert_eq!(sqlstate(&next, &on(b, "id")).await, "53300");
    drop(client);
    assert_eq!(value(&next, &on(b, mark)).await, "f");
    assert_ne!(value(&next, PID).await, pids[0]);
}

#[tokio::test]
async fn every_live_proxy_has_a_new_schema_when_its_commit_returns() {
    let cluster = Cluster::new().await;
    let (second, mut third) = (cluster.another_proxy(&[]).await, cluster.another_proxy(&[]).await);
    let (writer, reader) = (cluster.proxy().await, second.login().connect().await);
    let silences = || cluster.server.process.output().matches("did not say that they have the new schema").count();
    for round in 0..6 {
        if round == 2 {
            third.process.signal(Signal::SIGSTOP);
        }
        let (table, mood) = (format!("t{round}"), format!("mood{round}"));
        let create = format!("CREATE TYPE {mood} AS ENUM ('glad'); CREATE TABLE {table} (id int, m {mood}[])");
        run(&writer, &format!("{create}; SELECT keyway.shard_table('{table}', 'id')")).await;
        run(&reader, &format!("INSERT INTO {table} SELECT n, '{{glad}}' FROM generate_series(1, 40) n")).await;
        assert_placed(&cluster, &table, "id").await;
        assert_eq!(silences(), usize::from(round >= 2), "{round}");
    }
    third.kill().await;
}

#[tokio::test]
async fn a_proxy_that_misses_ddl_is_cut_off_from_the_machines() {
    let cluster = Cluster::new().await;
    cluster.sharded("t", "k", "k int").await;
    cluster.both("INSERT INTO t SELECT generate_series(1, 40); CREATE VIEW v AS SELECT 1::int8 AS n").await;
    let (second, relays) = cluster.relayed_proxy().await;
    let (reader, [.., key]) = (second.login().connect().await, cluster.keys::<4>().await);
    let keyed = format!("SELECT n FROM t, v WHERE k = {key}");
    assert_eq!(value(&reader, &keyed).await, "1");
    relays[0].refuse();
    relays[0].cut();
    cluster.both("CREATE OR REPLACE VIEW v AS SELECT count(*) AS n FROM t").await;
    // By its old schema, one machine would count its own rows.
    assert!(reader.simple_query(&keyed).await.is_err());
    relays[0].heal();
    wait_until("it has the new schema", async || reader.simple_query(&keyed).await.is_ok()).await;
    assert_eq!(value(&reader, &keyed).await, "40");
}

#[tokio::test]
async fn a_connection_is_replaced_at_its_age() {
    let cluster =
        Cluster::builder().setting("threads = 1").config("[pool]\nsize = 1\nmax_age = \"200ms\"").start().await;
    let (client, backend) = (cluster.proxy().await, PID);
    run(&client, "SET work_mem = '5MB'").await;
    let first = value(&client, backend).await;
    wait_until("the connection is replaced", async || value(&client, backend).await != first).await;
    assert_eq!(value(&client, "SHOW work_mem").await, "5MB");
}

#[tokio::test]
async fn idle_connections_give_way_to_another_users() {
    let cluster = Cluster::builder().user("pool_ann", "").user("pool_bob", "").start().await;
    let (home, database) = (cluster.machine(0).await, &cluster.database);
    let login = async |user| cluster.proxy_login().user(user).connect().await;
    let anns = [login("pool_ann").await, login("pool_ann").await, login("pool_ann").await];
    for step in ["BEGIN; SELECT FROM pg_class LIMIT 1", "COMMIT"] {
        for client in &anns {
            run(client, step).await;
        }
    }
    // Superusers count towards the limit, and aren't bound by it.
    let others =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'";
    run(&home, &format!("ALTER DATABASE {database} CONNECTION LIMIT {}", value(&home, others).await)).await;
    run(&login("pool_bob").await, "SELECT FROM pg_class LIMIT 1").await;
    eventually(&home, &format!("{others} AND usename = 'pool_ann'"), "0").await;
}
