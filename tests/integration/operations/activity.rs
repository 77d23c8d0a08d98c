//! The views, the metrics, the log and the dashboard.

use super::*;
use crate::fixtures::*;

#[tokio::test]
async fn the_views_sum_the_proxies_and_hold_no_literals() {
    let (cluster, [a, b, ..]) = items(Cluster::builder().config(QUICK_REPORTS).user("plain", "")).await;
    let second = cluster.another_proxy(&[]).await;
    let (first, other, admin) = (cluster.proxy().await, second.login().connect().await, cluster.proxy().await);
    for (client, calls) in [(&first, 3), (&other, 4)] {
        for length in 1..=calls {
            run(client, &note(a)).await;
            run(
                client,
                &format!(
                    "SELECT count(*) FROM items WHERE note IN ('secret', {})",
                    list(0..length, |n| format!("'{n}'"))
                ),
            )
            .await;
        }
    }
    failure(&first, &format!("SELECT id / 0 FROM items WHERE id = {b}")).await;
    let usage = |text: &str| {
        format!("SELECT strategy, calls, errors, machines FROM keyway.statements WHERE statement = '{text}'")
    };
    eventually(&admin, &usage("SELECT note FROM items WHERE id = ?"), "direct|7|0|1").await;
    eventually(&admin, &usage("SELECT count(*) FROM items WHERE note IN (?, ...)"), "merge|7|0|4").await;
    eventually(&admin, &usage("SELECT id / ? FROM items WHERE id = ?"), "direct|1|1|1").await;
    assert_eq!(value(&admin, "SELECT count(*) FROM keyway.activity WHERE report::text LIKE '%secret%'").await, "0");
    assert_eq!(
        value(&admin, "SELECT key, table_name, machine FROM keyway.hot_keys LIMIT 1").await,
        format!("{a}|items|m1")
    );

    run(&other, &format!("SET application_name = 'till'; BEGIN; {}", note(b))).await;
    let till = "SELECT user_name, state, statement FROM keyway.clients WHERE application = 'till'";
    eventually(&admin, till, "postgres|idle in transaction|SELECT note FROM items WHERE id = ?").await;
    eventually(&admin, "SELECT sum(busy) FROM keyway.pools WHERE machine = 'm2'", "1").await;
    eventually(&admin, "SELECT count(*), sum(clients) FROM keyway.proxies", "2|3").await;
    let status = cluster.succeed(&["status"]).await.stdout;
    assert!(
        status.contains(&format!("127.0.0.1:{}", second.login().port)) && status.contains("REQUESTS/S"),
        "{status}"
    );

    let plain = cluster.proxy_login().user("plain").connect().await;
    for view in
        ["proxies", "clients", "pools", "hosts", "statements", "shard_load", "machine_load", "hot_keys", "activity"]
    {
        assert_eq!(sqlstate(&plain, &format!("TABLE keyway.{view}")).await, "42501", "{view}");
    }
}

#[tokio::test]
async fn metrics_count_by_strategy_machine_and_sqlstate_with_bounded_labels() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().config(QUICK_REPORTS)).await;
    let (client, proxy) = (cluster.proxy().await, &cluster.server);
    for sql in [&note(b), &note(b), "SELECT count(DISTINCT note) FROM items"] {
        run(&client, sql).await;
    }
    failure(&client, "SELECT ctid FROM items ORDER BY 1").await;
    for (series, expected) in [
        ("keyway_statement_seconds_count{strategy=\"direct\",machine=\"m2\"}", 2.0),
        ("keyway_machine_statements_total{strategy=\"finish\",machine=\"m3\"}", 1.0),
        ("keyway_errors_total{class=\"0A\",sqlstate=\"0A000\"}", 1.0),
        ("keyway_machine_shards{machine=\"m4\"}", 1024.0),
    ] {
        wait_until(series, async || proxy.metric(series).await == expected).await;
    }
    let misses = proxy.metric("keyway_plan_cache_misses_total").await;
    run(&client, &note(b + 1)).await;
    assert!(misses > 0.0 && proxy.metric("keyway_plan_cache_misses_total").await == misses);

    for state in 0..250 {
        failure(&client, &format!("DO $$ BEGIN RAISE SQLSTATE 'Z{state:03}1'; END $$")).await;
    }
    let text = proxy.get("/metrics", None).await;
    let series: Vec<&str> = text
        .split_once("\r\n\r\n")
        .unwrap()
        .1
        .lines()
        .filter(|line| !line.starts_with('#') && !line.is_empty())
        .collect();
    assert!(series.iter().all(|line| line.starts_with("keyway_")), "{text}");
    assert_eq!(series.iter().filter(|line| line.starts_with("keyway_errors_total")).count(), 201);
}

#[tokio::test]
async fn slow_statements_are_logged_without_values_unless_asked() {
    for literals in [false, true] {
        let log = format!("[log]\nformat = \"json\"\nslow_statement = \"50ms\"\nliterals = {literals}");
        let (cluster, [a, ..]) = items(Cluster::builder().config(&log)).await;
        let client = cluster.proxy().await;
        run(&client, &format!("SELECT pg_sleep(0.06), 'ann@\nexample' FROM items WHERE id = {a}")).await;
        run(&client, "DO $$ BEGIN PERFORM pg_sleep(0.06), 'hunter2'; END $$").await;
        let output = cluster.server.process.output();
        let lines: Vec<serde_json::Value> = output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let slow =
            lines.iter().find(|line| line["statement"].as_str().is_some_and(|sql| sql.starts_with("SELECT pg_sleep")));
        let slow = slow.unwrap_or_else(|| panic!("{output}"));
        assert!(slow["ms"].as_f64().unwrap() >= 60.0 && slow["strategy"] == "direct" && slow["user"] == "postgres");
        assert_eq!(output.contains("ann@"), literals);
        assert!(lines.iter().any(|line| line["statement"] == "DO ?") && !output.contains("hunter2"), "{output}");
    }
}

#[tokio::test]
async fn the_dashboard_needs_an_admin_and_keeps_keys_as_text() {
    let trusted = "[[users]]\nname = \"open\"\ntrust = true\nadmin = true";
    let cluster = Cluster::builder().config(QUICK_REPORTS).user("plain", "").config(trusted).start().await;
    cluster.sharded("tags", "name", "name text").await;
    run(&cluster.proxy().await, "INSERT INTO tags VALUES ('<script>x</script>')").await;
    let proxy = &cluster.server;
    for login in [None, Some(("postgres", "wrong")), Some(("plain", PASSWORD)), Some(("open", ""))] {
        let page = proxy.get("/", login).await;
        assert!(page.contains(" 401 ") && !page.contains("script"), "{login:?}: {page}");
    }
    for path in ["/healthz", "/readyz", "/metrics"] {
        assert!(proxy.get(path, None).await.contains(" 200 OK"), "{path}");
    }
    let admin = Some((SUPERUSER, PASSWORD));
    wait_until("the key is shown", async || proxy.get("/", admin).await.contains("&lt;script&gt;x")).await;
    for by in ["owner", "size", "load"] {
        let page = proxy.get(&format!("/?by={by}"), admin).await;
        assert_eq!(page.matches("<rect ").count(), 4096, "{page:.600}");
        assert!(!page.contains("<script") && !page.contains("http://") && !page.contains("src="));
        // Only the one row's shard has a size or a load.
        assert_eq!(page.matches("fill=\"hsl(212 65% 96%)\"").count(), if by == "owner" { 0 } else { 4095 });
    }
}
