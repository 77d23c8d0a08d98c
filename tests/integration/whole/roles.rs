//! Logins and default settings, which pooled connections would outlive.

use super::*;

async fn with_own_role() -> Cluster {
    let builder = Cluster::builder().machines(Machines::private(2).await).own_oracle();
    with_items(builder.user("clerk", "")).await
}

#[tokio::test]
async fn every_connection_has_homes_settings() {
    let cluster = with_own_role().await;
    let database = &cluster.database;
    let zones = "SELECT DISTINCT current_setting('TimeZone') FROM items";
    let client = cluster.proxy().await;
    run(&cluster.machine(1).await, &format!("ALTER DATABASE {database} SET TimeZone = 'Asia/Tokyo'")).await;
    run(&cluster.machine(0).await, &format!("ALTER DATABASE {database} SET TimeZone = 'America/Lima'")).await;
    wait_until("the proxy knows", async || value(&cluster.proxy().await, zones).await == "America/Lima").await;
    run(&client, "ALTER ROLE postgres SET TimeZone = 'Europe/Oslo'").await;
    run(&client, "ALTER ROLE postgres SET default_tablespace = 'gone'").await;
    assert_eq!(value(&cluster.proxy().await, zones).await, "Europe/Oslo");
}

#[tokio::test]
async fn an_open_session_keeps_the_defaults_that_it_logged_in_with() {
    let cluster = with_own_role().await;
    cluster.both("CREATE EXTENSION pg_trgm").await;
    cluster.both("ALTER ROLE postgres SET lock_timeout = '9s'").await;
    let shown = "SELECT DISTINCT current_setting('TimeZone'), current_setting('work_mem'), \
        current_setting('lock_timeout'), current_setting('search_path'), 'abcd' % 'abcde' FROM items";
    let (proxy, oracle) = (cluster.proxy().await, cluster.oracle().await);
    for change in [
        "SET TimeZone = 'Asia/Tokyo'",
        "SET work_mem = '9MB'",
        "RESET lock_timeout",
        "SET search_path = a, public",
        "SET pg_trgm.similarity_threshold = 0.9",
    ] {
        cluster.both(&format!("ALTER ROLE postgres {change}")).await;
        assert_same(&cluster, &[shown]).await;
        for sql in ["SHOW work_mem", shown, "SET work_mem = '5MB'", "RESET ALL", shown, "DISCARD ALL", shown] {
            assert_eq!(rows(&proxy, sql).await, rows(&oracle, sql).await, "{sql} after {change}");
        }
    }
}

#[tokio::test]
async fn an_open_session_never_reads_a_newer_default() {
    let cluster = with_own_role().await;
    let (admin, login) = (cluster.proxy().await, cluster.proxy_login().user("clerk"));
    let schema =
        "CREATE FUNCTION tenant() RETURNS text LANGUAGE sql STABLE AS $$ SELECT current_setting('app.tenant', true) $$;
        CREATE TABLE guarded AS SELECT 1 AS n; ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON guarded USING (n::text = current_setting('app.tenant', true));
        GRANT SELECT ON items, guarded TO clerk;
        CREATE DOMAIN own AS text CHECK (VALUE = current_setting('app.tenant', true));
        CREATE TABLE typed (a own); CREATE TABLE ruled (a text); CREATE TABLE log (a text);
        CREATE RULE logs AS ON INSERT TO ruled DO INSERT INTO log VALUES (current_setting('app.tenant', true));
        CREATE MATERIALIZED VIEW kept AS SELECT current_setting('app.tenant', true);
        ALTER TABLE log OWNER TO clerk";
    run(&admin, schema).await;
    let (old, setter) = (login.connect().await, login.connect().await);
    run(&setter, "BEGIN; SET LOCAL app.tenant = 2; COMMIT").await;
    run(&admin, "ALTER ROLE clerk SET app.other = 1").await;
    assert_eq!(value(&old, "SELECT count(*) FROM guarded").await, "0");
    for change in ["app.tenant = 3", "app.tenant = 1", "log_statement = ddl"] {
        run(&admin, &format!("ALTER ROLE clerk SET {change}")).await;
        for sql in [
            "SHOW app.tenant",
            "SELECT tenant()",
            "TABLE guarded",
            "DO 'BEGIN PERFORM tenant(); END'",
            "SELECT 'x'::own",
            "INSERT INTO typed VALUES ('x')",
            "INSERT INTO ruled VALUES ('x')",
            "REFRESH MATERIALIZED VIEW kept",
            "COPY typed FROM STDIN",
            "ALTER TABLE log ADD b text DEFAULT tenant()",
            "ALTER TABLE typed VALIDATE CONSTRAINT old",
            "CREATE TEMP TABLE own AS SELECT tenant()",
        ] {
            assert_refused(&old, sql, "\"app.tenant\" has had a new default").await;
        }
        assert_eq!(value(&old, "SELECT count(*) FROM items").await, "40");
        assert_eq!(value(&setter, "SELECT tenant() = '', count(*) FROM guarded").await, "t|0");
    }
    for sql in ["SHOW log_statement", "SHOW ALL", "SELECT setting FROM pg_settings"] {
        assert_refused(&old, sql, "log_statement").await;
    }
    run(&old, "ALTER TABLE log ADD b int DEFAULT 1").await;
    assert_eq!(value(&login.connect().await, "SELECT count(*) FROM guarded").await, "1");
    run(&old, "BEGIN; SET LOCAL app.tenant = 1").await;
    assert_eq!(value(&old, "SELECT count(*) FROM guarded").await, "1");
    run(&old, "COMMIT").await;
    assert_eq!(value(&old, "SELECT tenant() = '', count(*) FROM guarded").await, "t|0");
}

#[tokio::test]
async fn a_role_that_may_no_longer_log_in_is_turned_away() {
    let cluster = with_own_role().await;
    let (admin, login) = (cluster.proxy().await, cluster.proxy_login().user("clerk"));
    let (session, database) = (login.connect().await, &cluster.database);
    for (change, undo, state) in [
        ("ALTER ROLE clerk NOLOGIN".to_owned(), "ALTER ROLE clerk LOGIN".to_owned(), "28000"),
        ("ALTER ROLE clerk PASSWORD 'other'".into(), format!("ALTER ROLE clerk PASSWORD '{PASSWORD}'"), "28P01"),
        ("ALTER ROLE clerk VALID UNTIL '2001-01-01'".into(), "ALTER ROLE clerk VALID UNTIL 'infinity'".into(), "28P01"),
        (
            format!("REVOKE CONNECT ON DATABASE {database} FROM PUBLIC"),
            format!("GRANT CONNECT ON DATABASE {database} TO PUBLIC"),
            "42501",
        ),
    ] {
        run(&admin, &change).await;
        let error = login.try_connect().await.err().unwrap_or_else(|| panic!("it logged in after {change}"));
        assert_eq!(error.code().map(|code| code.code()), Some(state), "{change}: {error:?}");
        run(&session, "SELECT 1").await;
        run(&admin, &undo).await;
        login.connect().await;
    }
    assert_eq!(cluster.server.process.output().matches("refused a login").count(), 4);
}

#[tokio::test]
async fn no_password_is_sent_in_clear() {
    let cluster = with_own_role().await;
    cluster.machines.write(0, "pg_hba.conf", "host all all 127.0.0.1/32 password\n");
    cluster.machines.restart(0).await;
    let status = cluster.command(&["status"]).await;
    assert!(!status.status.success() && status.stderr.contains("password in clear"), "{}", status.output());
    let error = failure(&cluster.proxy().await, "TABLE items").await;
    assert!(error.message().contains("password in clear"), "{error:?}");
}

#[tokio::test]
async fn a_new_session_has_a_new_default_that_only_a_superuser_may_set() {
    let cluster = with_own_role().await;
    let (login, shown) =
        (cluster.proxy_login().user("clerk"), "SELECT DISTINCT current_setting('log_statement') FROM items");
    run(&cluster.proxy().await, "GRANT SELECT ON items TO clerk").await;
    assert_eq!(value(&login.connect().await, shown).await, "none");
    run(&cluster.proxy().await, "ALTER ROLE clerk SET log_statement = ddl").await;
    assert_eq!(value(&login.connect().await, shown).await, "ddl");
}

#[tokio::test]
async fn a_custom_setting_exists_just_for_the_sessions_that_have_set_it() {
    let cluster = with_items(Cluster::builder().one_connection()).await;
    let functions = "CREATE FUNCTION clause() RETURNS int LANGUAGE sql SET app.x = 'on' AS 'SELECT 1';
        CREATE FUNCTION body() RETURNS void LANGUAGE plpgsql AS $$ BEGIN SET LOCAL app.x = 'on'; END $$";
    cluster.both(functions).await;
    let seen =
        "SELECT DISTINCT current_setting('app.x', true) IS NULL, current_setting('app.y', true) IS NULL FROM items";
    for setting in [
        "SET app.x = 1",
        "BEGIN; SET LOCAL app.x = 1; ROLLBACK",
        "BEGIN; SET LOCAL app.x = 1; SET LOCAL app.y = 1; SELECT FROM items; COMMIT",
        "SELECT set_config('app.x', '1', true)",
        "SELECT current_setting('app.x', true) IS NULL, set_config('app.x', '1', true)",
        "SELECT clause()",
        "SELECT body()",
    ] {
        assert_same(&cluster, &[setting, seen, "DISCARD ALL", seen]).await;
        assert_same(&cluster, &["BEGIN", "SET LOCAL app.y = 1", seen, "COMMIT", seen]).await;
        assert_same(&cluster, &["BEGIN", "SET LOCAL work_mem = '5MB'", "CREATE TEMP TABLE own ()", seen]).await;
        assert_same(&cluster, &[seen]).await;
    }
    assert_eq!(sqlstate(&cluster.proxy().await, "SHOW app.x").await, "42704");
}

#[tokio::test]
async fn a_custom_setting_exists_only_if_its_statement_got_as_far_as_setting_it() {
    let cluster = with_items(Cluster::builder().one_connection()).await;
    let functions = "CREATE FUNCTION clause() RETURNS int LANGUAGE sql SET app.x = 'on' AS 'SELECT 1';
        CREATE FUNCTION failing(early bool) RETURNS void LANGUAGE plpgsql
        AS $$ BEGIN ASSERT NOT early; SET LOCAL app.x = 'on'; ASSERT early; END $$";
    cluster.both(functions).await;
    let seen = "SELECT DISTINCT current_setting('app.x', true) IS NULL FROM items";
    for setting in [
        "SET app.x = 1",
        "SET app.x = 1, 2",
        "SELECT failing(false)",
        "SELECT failing(true)",
        "SELECT clause() WHERE false",
        "SELECT set_config('work_mem', 'much', true), set_config('app.x', '1', true)",
        "SELECT set_config('app.x', '1', true), set_config('work_mem', 'much', true)",
    ] {
        cluster.same(Script::new().query(setting).query(seen)).await;
        let nested = Script::new().query("BEGIN; SELECT count(*) FROM items; SAVEPOINT s").query(setting);
        cluster.same(nested.query("ROLLBACK TO s").query(seen).query("COMMIT").query(seen)).await;
    }
}

#[tokio::test]
async fn sessions_with_and_without_custom_settings_each_keep_their_connections() {
    let cluster = with_items(Cluster::builder().setting("threads = 1")).await;
    let (pid, mut backends) = (&format!("SELECT {BACKEND} FROM items WHERE k = 1"), std::collections::BTreeSet::new());
    for _ in 0..10 {
        for start in ["SET LOCAL app.a = 1; SET LOCAL app.b = 1", "SELECT set_config('app.c', '1', true)", ""] {
            let client = cluster.proxy().await;
            run(&client, &format!("BEGIN; {start}")).await;
            backends.insert(value(&client, pid).await);
            run(&client, "COMMIT").await;
        }
    }
    assert!(backends.len() <= 4, "{backends:?}");
}
