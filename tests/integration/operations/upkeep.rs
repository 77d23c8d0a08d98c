//! Reloading, draining, overload, and clients that stall.

use nix::sys::signal::Signal;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::*;
use crate::fixtures::*;

#[tokio::test]
async fn a_reload_changes_users_and_limits_and_keeps_clients_pools_and_counters() {
    let (mut cluster, [a, ..]) =
        items(Cluster::builder().setting("threads = 1").user("leaver", "").role("joiner")).await;
    let original = std::fs::read_to_string(cluster.config_path()).unwrap();
    let (client, leaver) = (cluster.proxy().await, cluster.proxy_login().user("leaver").connect().await);
    let backend = format!("SELECT {BACKEND} FROM items WHERE id = {a}");
    let (pid, counted) =
        (value(&client, &backend).await, cluster.server.metric("keyway_statements_total{strategy=\"direct\"}").await);

    let changed = original.replace("\"leaver\"", "\"joiner\"\nadmin = true").replace("threads = 1", "threads = 3");
    let changed = changed.replacen("admin = true", "admin = true\nfan_out = false", 1)
        + "[[tables]]\nname = \"later\"\nkey = \"k\"\n";
    let said = cluster.reload(&changed).await;
    assert!(said.contains("a change to threads needs a restart"), "{said}");
    wait_until("the session follows", async || client.simple_query(ALL_ITEMS).await.is_err()).await;
    assert_eq!(value(&client, &backend).await, pid);
    assert!(cluster.server.metric("keyway_statements_total{strategy=\"direct\"}").await > counted);
    assert_eq!(value(&leaver, "SELECT session_user").await, "leaver");
    assert!(cluster.proxy_login().user("leaver").try_connect().await.is_err());
    let joiner = cluster.proxy_login().user("joiner").connect().await;
    run(&joiner, "SELECT keyway.reference_table('kinds')").await;
    assert_eq!(rows(&joiner, "SELECT name FROM keyway.tables ORDER BY 1").await, ["items", "kinds", "later"]);

    for bad in [
        original.clone() + "[pool]\nsize = 0",
        original + "[tls]\ncertificate = \"keyway.toml\"\nkey = \"keyway.toml\"",
    ] {
        assert!(cluster.reload(&bad).await.contains("keeping the configuration as it was"));
        assert_eq!(cluster.server.metric("keyway_config_reload_failed").await, 1.0);
        assert!(cluster.proxy_login().user("joiner").try_connect().await.is_ok());
    }
}

#[tokio::test]
async fn sigterm_ends_idle_sessions_and_lets_transactions_finish() {
    let (mut cluster, [a, b, ..]) = empty_items(Cluster::builder()).await;
    let (busy, mut idle) = (cluster.proxy().await, cluster.proxy_login().raw().await);
    run(&busy, &format!("BEGIN; {}", insert(a))).await;
    cluster.server.process.signal(Signal::SIGTERM);
    assert_eq!(idle.play(&Script::new().until_ready()).await.last().unwrap(), "Closed");
    assert_eq!(idle.last_error[&'C'], "57P01");
    assert!(cluster.server.get("/readyz", None).await.ends_with("draining\n"));
    assert!(cluster.proxy_login().try_connect().await.is_err());
    // A move needn't wait for the thread that has drained.
    cluster.succeed(&["move", "--shards", "4095", "--to", "m3"]).await;
    run(&busy, &insert(b)).await;
    run(&busy, "COMMIT").await;
    assert!(cluster.server.process.wait().await.success());
    assert_eq!(cluster.on_machines("SELECT count(*) FROM items").await, ["1", "1", "0", "0"]);
}

#[tokio::test]
async fn draining_has_a_limit() {
    let (mut cluster, [a, b, ..]) = empty_items(Cluster::builder().config("[limits]\ndrain_timeout = \"200ms\"")).await;
    let (mut open, running) = (cluster.proxy_login().raw().await, cluster.proxy().await);
    open.query(&format!("BEGIN; {}", insert(a))).await;
    let (roadblock, blocked) = (Roadblock::on(&cluster, 1).await, insert(b));
    let (error, ()) = tokio::join!(failure(&running, &blocked), async {
        roadblock.wait_for_queue(1).await;
        assert!(cluster.server.process.stop(Signal::SIGTERM).await.success());
    });
    open.play(&Script::new().until_ready()).await;
    assert_eq!([error.code().code(), &open.last_error[&'C']], ["57P01", "57P01"]);
    roadblock.lift().await;
    wait_until_quiet(&cluster).await;
    assert_empty(&cluster, "items").await;
}

#[tokio::test]
async fn overload_queues_up_to_a_bound_and_then_refuses() {
    let builder =
        Cluster::builder().setting("threads = 1").config("[pool]\nsize = 1\nmax_waiting = 2").config(QUICK_REPORTS);
    let (cluster, [_, b, c, _]) = items(builder).await;
    let clients = futures::future::join_all((0..4).map(|_| cluster.proxy())).await;
    let (roadblock, blocked) = (Roadblock::on(&cluster, 1).await, note(b));
    let queued = futures::future::join_all(clients[..3].iter().map(|client| value(client, &blocked)));
    let (answers, ()) = tokio::join!(queued, async {
        eventually(&clients[3], "SELECT busy, waiting FROM keyway.pools WHERE machine = 'm2'", "1|2").await;
        let refusal = failure(&clients[3], &blocked).await;
        assert!(refusal.code().code() == "53300" && refusal.message().contains("are waiting"), "{refusal:?}");
        assert_eq!(value(&clients[3], &note(c)).await, format!("n{c}"));
        roadblock.lift().await;
    });
    assert_eq!(answers, vec![format!("n{b}"); 3]);
    assert!(cluster.server.metric("keyway_pool_wait_seconds_count").await >= 2.0);
}

#[tokio::test]
async fn a_stalled_client_is_ended_and_an_idle_one_is_not() {
    let (cluster, [a, ..]) = items(Cluster::builder().config("[limits]\nstall_timeout = \"1s\"")).await;
    let (idle, mut silent) =
        (cluster.proxy().await, TcpStream::connect(("127.0.0.1", cluster.server.http_port())).await.unwrap());
    run(&idle, "BEGIN").await;
    let endless = format!("SELECT repeat(note, 1000), generate_series(1, 10000000) FROM items WHERE id = {a}");
    let stalls = [
        Script::new().bytes(b"Q\x01\0\0\0SELECT"),
        Script::new().send_query(&endless),
        Script::new().copy_start("COPY items FROM STDIN").copy_data("1000\tnew\n"),
    ];
    let mut stalled = Vec::new();
    for script in &stalls {
        stalled.push(cluster.proxy_login().raw().await);
        stalled.last_mut().unwrap().play(script).await;
    }
    wait_until("they are ended", async || cluster.server.metric("keyway_stalled_clients_total").await == 3.0).await;
    wait_until("they are gone", async || cluster.server.metric("keyway_clients").await == 1.0).await;
    wait_until_quiet(&cluster).await;
    assert_eq!(value(&idle, "SELECT count(*) FROM items").await, "100");
    assert!(tokio::time::timeout(PATIENCE, silent.read_to_end(&mut Vec::new())).await.is_ok());
}

#[tokio::test]
async fn a_new_proxy_takes_over_the_port() {
    let mut cluster = Cluster::builder().setting("reuse_port = true").start().await;
    let (login, is_over) = (cluster.proxy_login(), std::cell::Cell::new(false));
    let mut next =
        cluster.spawn(&["serve", "--listen", &format!("127.0.0.1:{}", login.port), "--http-listen", "off"], &[]);
    let knock = async {
        while !is_over.get() {
            login.connect().await;
        }
    };
    let replace = async {
        wait_until("it listens", async || next.output().contains("listening")).await;
        assert!(cluster.server.process.stop(Signal::SIGTERM).await.success());
        is_over.set(true);
    };
    tokio::join!(knock, replace);
    assert_eq!(value(&login.connect().await, "SELECT 1").await, "1");
    next.stop(Signal::SIGTERM).await;
}

#[tokio::test]
async fn a_config_is_checked_and_each_metric_explained() {
    let (cluster, _) = items(Cluster::builder()).await;
    run(&cluster.proxy().await, "BEGIN; UPDATE items SET id = id; COMMIT").await;
    let metrics = cluster.server.get("/metrics", None).await;
    let count = |start: &str| metrics.lines().filter(|line| line.starts_with(start)).count();
    assert!(count("# TYPE") > 10 && count("# HELP") == count("# TYPE"), "{metrics}");

    assert!(cluster.command(&["serve", "--check"]).await.stdout.contains("valid"));
    let (path, config) = (cluster.config_path(), std::fs::read_to_string(cluster.config_path()).unwrap());
    for (section, fault) in [
        (format!("[tls]\ncertificate = {path:?}\nkey = {path:?}"), "cannot use certificate"),
        ("[[access]]\nmethod = \"certificate\"".to_owned(), "needs client_ca"),
        ("[[access]]\nfrom = [\"10.0.0.0/33\"]\nmethod = \"reject\"".to_owned(), "a network such as"),
    ] {
        std::fs::write(&path, format!("{config}\n{section}")).unwrap();
        let checked = cluster.command(&["serve", "--check"]).await;
        assert!(!checked.status.success() && checked.stderr.contains(fault), "{}", checked.stderr);
    }
}
