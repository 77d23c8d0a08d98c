//! Settings follow their client to every machine, and never reach another client.

use crate::fixtures::*;
use crate::support::*;

/// A query that evaluates `what` on each machine.
fn everywhere(what: &str, keys: [i64; 4]) -> String {
    keys.map(|id| format!("SELECT {what} FROM public.items WHERE id = {id}")).join("; ")
}

#[tokio::test]
async fn settings_follow_their_client_and_do_not_leak() {
    let (cluster, keys) = items(Cluster::builder().one_connection().role("settings_guest")).await;
    cluster.both("GRANT SELECT ON items TO settings_guest").await;
    let tenant = "coalesce(current_setting('app.tenant', true), '')";
    let set_tenant = "SELECT set_config('app.tenant', $1, false)";
    let keyed_set_tenant = format!("{set_tenant} FROM items WHERE id = {}", keys[2]);
    for (change, what, changed) in [
        (Script::queries(["SET ROLE settings_guest"]), "current_user", "settings_guest"),
        (Script::queries(["SET ROLE settings_guest", "RESET ALL"]), "current_user", "settings_guest"),
        (Script::queries(["SET SESSION AUTHORIZATION settings_guest"]), "session_user", "settings_guest"),
        (Script::queries(["SET search_path = \"a b\", public"]), "current_setting('search_path')", "\"a b\", public"),
        (Script::queries(["SET TIME ZONE 'Asia/Tokyo'"]), "to_timestamp(0)", "1970-01-01 09:00:00+09"),
        (Script::new().statement("SET work_mem TO '9MB'", &[]).sync(), "current_setting('work_mem')", "9MB"),
        (Script::new().statement(set_tenant, &[&"o'brien\\"]).sync(), tenant, "o'brien\\"),
        (Script::new().statement(&keyed_set_tenant, &[&"acme"]).sync(), tenant, "acme"),
    ] {
        let (mut setter, other) = (cluster.proxy_login().raw().await, cluster.proxy().await);
        let query = everywhere(what, keys);
        let unchanged = rows(&cluster.oracle().await, &query).await;
        assert!(lines(&setter.play(&change).await, "Error").is_empty(), "{:?}", setter.last_error);
        for _ in 0..2 {
            assert_eq!(rows(&other, &query).await, unchanged, "{what} leaked");
            assert_eq!(lines(&setter.query(&query).await, "Row"), [changed; 4], "{what} was lost");
        }
        drop(setter);
        assert_eq!(rows(&other, &query).await, unchanged, "{what} outlived its client");
    }
}

#[tokio::test]
async fn settings_are_transactional() {
    let (cluster, keys) = items(Cluster::builder().one_connection()).await;
    let look = everywhere("current_setting('work_mem'), current_setting('DateStyle')", keys);
    let (set, set_local) = ("SET work_mem = '9MB'; SET DateStyle = German", "SET LOCAL work_mem = '7MB'");
    let cases: [&[&str]; 11] = [
        &["BEGIN", set, &look, "ROLLBACK"],
        &["BEGIN", &look, set, &look, "COMMIT"],
        &["BEGIN", set_local, &look, "COMMIT"],
        &["BEGIN", set, set_local, &look, "COMMIT"],
        &["BEGIN", "SELECT set_config('work_mem', '7MB', true)", &look, "COMMIT"],
        &["BEGIN", set_local, "SAVEPOINT s", set, &look, "ROLLBACK TO s", &look, "COMMIT"],
        &["BEGIN", set, "SELECT 1 / 0", "COMMIT"],
        &["SET work_mem = '9MB'; SELECT 1 / 0"],
        &[set_local, "SET work_mem = 'much'", "SET no_such_setting = 1"],
        &[set, &look, "RESET work_mem", &look, "SET DateStyle TO DEFAULT"],
        &[set, &look, "DISCARD ALL"],
    ];
    for steps in cases {
        let transcript = cluster.same(Script::queries([steps, &[&look, "SHOW work_mem"]].concat())).await;
        assert!(lines(&transcript, "Row").len() >= 5, "{steps:?}");
    }
}

#[tokio::test]
async fn startup_settings_apply_and_are_what_reset_returns_to() {
    let (cluster, keys) = items(Cluster::builder().one_connection()).await;
    let names = ["search_path", "extra_float_digits", "work_mem", "lock_timeout", "application_name"];
    let look = everywhere(&list(names, |name| format!("current_setting('{name}')")), keys);
    let startup = [
        ("search_path", "shop,public"),
        ("extra_float_digits", "-2"),
        ("options", r"-c work_mem=9MB --lock-timeout=7\ s"),
        ("application_name", "it's me"),
    ];
    let change = "SET search_path = public; SET extra_float_digits = 3; SET work_mem = '1MB'; SET application_name = x";
    for reset in ["RESET ALL", "DISCARD ALL", "RESET search_path; SET work_mem TO DEFAULT; RESET application_name"] {
        let transcript = cluster.same_with(&startup, Script::queries([&look, change, &look, reset, &look])).await;
        assert_eq!(lines(&transcript, "Row")[0], "shop,public|-2|9MB|7s|it's me");
        cluster.same(Script::queries([&look])).await;
    }
}

#[tokio::test]
async fn login_reports_the_parameters_that_postgres_does() {
    let cluster = Cluster::new().await;
    let startup = [("application_name", "shop"), ("datestyle", "iso, dmy"), ("TimeZone", "asia/tokyo")];
    let (proxy, oracle) = (cluster.proxy_login(), cluster.oracle_login());
    assert_eq!(proxy.raw_with(&startup).await.parameters, oracle.raw_with(&startup).await.parameters);
    assert_eq!(proxy.raw().await.parameters, oracle.raw().await.parameters);
    for (bad, error) in [(("work_mem", "much"), "22023"), (("no_such_setting", "1"), "42704")] {
        for login in [&oracle, &proxy] {
            assert_eq!(lines(&Raw::open(login.port).await.log_in(login, &[bad]).await, "Error"), [error]);
        }
    }
}

#[tokio::test]
async fn the_search_path_decides_which_table_is_meant() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().one_connection()).await;
    cluster.both("CREATE SCHEMA other").await;
    cluster.both("CREATE TABLE other.items (id bigint, note text)").await;
    cluster.both(&format!("INSERT INTO other.items VALUES ({b}, 'plain')")).await;
    let select = format!("SELECT note FROM items WHERE id = {b}");
    let script = Script::queries([&select, "SET search_path = other, public", &select, "RESET search_path", &select]);
    assert_eq!(lines(&cluster.same(script).await, "Row"), [&format!("n{b}"), "plain", &format!("n{b}")]);
}

#[tokio::test]
async fn set_config_keeps_its_last_value_whichever_machines_had_the_rows() {
    let (cluster, [_, b, c, d]) = items(Cluster::builder()).await;
    let shown = format!("SELECT current_setting('app.tenant') FROM items WHERE id = {d}");
    for rows in [format!("note = 'n{c}'"), format!("id IN ({b}, {c}) ORDER BY id"), "note = 'none'".to_owned()] {
        for local in [true, false] {
            let set = format!("SELECT set_config('app.tenant', note, {local}) FROM items WHERE {rows}");
            let queries = ["SET app.tenant = 'old'", "BEGIN", &set, &shown, "COMMIT", &shown];
            assert_eq!(lines(&cluster.same(Script::queries(queries)).await, "Error"), [""; 0], "{set}");
        }
    }
}

#[tokio::test]
async fn clients_that_parse_differently_share_no_prepared_statement() {
    let cluster = Cluster::builder().one_connection().start().await;
    let sql = "SELECT '2020-01-01 12:00 IST'::timestamptz, 1 = NULL, ('{NULL}'::text[])[1]";
    for setting in
        ["", "SET timezone_abbreviations = 'India'", "SET transform_null_equals = on", "SET array_nulls = off"]
    {
        let script = Script::queries([setting]).parse("s", sql, &[]).call("s", &[]).sync();
        assert_eq!(lines(&cluster.same(script).await, "Row").len(), 1, "{setting}");
    }
}
