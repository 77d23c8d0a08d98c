//! Caps, large statements, and input that is not the protocol.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::fixtures::*;
use crate::support::*;

#[tokio::test]
async fn ten_thousand_rows_and_ten_thousand_keys() {
    let (cluster, _) = empty_items(Cluster::builder()).await;
    let insert = format!("INSERT INTO items VALUES {}", list(1..=10_000, |id| format!("({id}, 'n{id}')")));
    let evens = list(1..=10_000, |n| (2 * n).to_string());
    let select = format!("SELECT count(*), sum(id) FROM items WHERE id IN ({evens})");
    let transcript =
        cluster.same(Script::queries([insert, select, format!("DELETE FROM items WHERE id IN ({evens})")])).await;
    assert_eq!(lines(&transcript, "Complete"), ["INSERT 0 10000", "SELECT 1", "DELETE 5000"]);
    assert_placed(&cluster, "items", "id").await;
}

#[tokio::test]
async fn an_oversized_message_is_refused_from_its_header() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().config("[limits]\nmax_message_size = \"1MiB\"")).await;
    let mut client = cluster.proxy_login().raw().await;
    let large = format!("SELECT length('{}')", "x".repeat(1_000_000));
    assert_eq!(lines(&client.query(&large).await, "Row"), ["1000000"]);
    let transcript = client.play(&Script::new().bytes(b"Q").bytes(&(2_u32 << 20).to_be_bytes()).until(b'E')).await;
    assert!(matches!(lines(&transcript, "Error")[..], ["54000" | "08P01"]), "{transcript:?}");
    assert!(format!("{:?}", client.last_error).contains("max_message_size"), "{:?}", client.last_error);

    let client = cluster.proxy().await;
    let code = sqlstate(&client, &format!("SELECT repeat('x', 2000000) FROM items WHERE id = {b}")).await;
    assert!(["54000", "08P01"].contains(&code.as_str()), "{code}");
    cluster.same(Script::queries([ALL_ITEMS])).await;
}

#[tokio::test]
async fn deep_nesting_is_refused_and_shallow_nesting_is_not() {
    let (cluster, _) = items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    for (open, close) in [("(", ")"), ("(SELECT ", ")"), ("CASE WHEN true THEN ", " END"), ("abs(", ")")] {
        let nested = |depth| format!("SELECT {}id{} FROM items WHERE id = 7", open.repeat(depth), close.repeat(depth));
        assert_eq!(value(&client, &nested(100)).await, "7");
        for depth in [501, 100_000] {
            assert_eq!(sqlstate(&client, &nested(depth)).await, "54001", "{open} {depth} times");
        }
    }
}

/// These make deep trees with no parentheses.
#[tokio::test]
async fn long_chains_are_answered_or_refused() {
    let (cluster, _) = items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    let ors = (2..=5000).map(|id| format!(" OR id = {id}")).collect::<String>();
    assert_eq!(value(&client, &format!("SELECT count(*) FROM items WHERE id = 1{ors}")).await, "100");
    for link in [" + 1", "::int8", " UNION SELECT 1"] {
        let sql = format!("SELECT id FROM items WHERE id = 1{}", link.repeat(100_000));
        assert_eq!(sqlstate(&client, &sql).await, "54001", "{link}");
    }
    assert_eq!(value(&client, "SELECT count(*) FROM items").await, "100");
}

#[tokio::test]
async fn clients_past_the_cap_are_turned_away_until_one_leaves() {
    let cluster = Cluster::builder().config("[limits]\nmax_clients = 3").start().await;
    let login = cluster.proxy_login();
    let mut clients = Vec::new();
    while clients.len() < 3 {
        clients.push(login.connect().await);
    }
    assert_eq!(lines(&Raw::open(login.port).await.log_in(&login, &[]).await, "Error"), ["53300"]);
    assert_eq!(value(&clients[0], "SELECT 1").await, "1");
    clients.pop();
    wait_until("a place is free", async || login.try_connect().await.is_ok()).await;
}

#[tokio::test]
async fn waiting_for_a_connection_times_out() {
    let builder = Cluster::builder().setting("threads = 1").config("[pool]\nsize = 1\nwait_timeout = \"2s\"");
    let (cluster, [_, b, c, _]) = items(builder).await;
    let (holder, waiter) = (cluster.proxy().await, cluster.proxy().await);
    let select = |id| format!("SELECT id FROM items WHERE id = {id}");
    run(&holder, &format!("BEGIN; {}", select(b))).await;
    let error = failure(&waiter, &select(b)).await;
    assert!(error.code().code() == "53300" && error.hint().is_some(), "{error:?}");
    assert_eq!(value(&waiter, &select(c)).await, c.to_string());
    run(&holder, "COMMIT").await;
    assert_eq!(value(&waiter, &select(b)).await, b.to_string());
}

#[tokio::test]
async fn many_clients_fan_out_over_one_connection_each() {
    let (cluster, _) = items(Cluster::builder().one_connection()).await;
    let work = async |_| {
        let client = cluster.proxy().await;
        for _ in 0..10 {
            assert_eq!(value(&client, "SELECT count(*) FROM items").await, "100");
        }
    };
    futures::future::join_all((0..12).map(work)).await;
}

#[tokio::test]
async fn a_silent_connection_is_closed() {
    let cluster = Cluster::builder().config("[limits]\nlogin_timeout = \"200ms\"").start().await;
    let transcript = Raw::open(cluster.proxy_login().port).await.play(&Script::new().until_ready()).await;
    assert_eq!(transcript.last().unwrap(), "Closed");
}

#[tokio::test]
async fn prepared_statements_are_bounded() {
    let cluster = Cluster::builder().config("[limits]\nmax_session_size = \"1MiB\"").start().await;
    let mut client = cluster.proxy_login().raw().await;
    let sql = format!("SELECT '{}'", "x".repeat(100_000));
    let many = (0..20).fold(Script::new(), |script, n| script.parse(&format!("s{n}"), &sql, &[]));
    assert_eq!(lines(&client.play(&many.sync()).await, "Error"), ["54000"]);
    let again = Script::queries(["DEALLOCATE ALL"]).parse("s", &sql, &[]).sync();
    assert!(lines(&client.play(&again).await, "Error").is_empty());
}

#[tokio::test]
async fn malformed_messages_get_an_error() {
    let (cluster, _) = items(Cluster::builder().one_connection()).await;
    let prepared = || Script::new().parse("", "SELECT * FROM items WHERE id = $1", &[]);
    for (script, error) in [
        (Script::new().frame(b'?', b""), "08P01"),
        (Script::new().frame(b'Q', b"SELECT 1"), "08P01"),
        (Script::new().frame(b'Q', b"SELECT 1\0; DELETE FROM items\0"), "08P01"),
        (Script::new().frame(b'Q', b"SELECT * FROM items WHERE note = '\xff'\0"), "22021"),
        (Script::new().frame(b'P', b"\0SELECT $1\0\0\x05"), "08P01"),
        (Script::new().frame(b'D', b"X\0"), "08P01"),
        (Script::new().frame(b'C', b""), "08P01"),
        (prepared().frame(b'B', b"\0\0\0\0\0\x01\x7f\xff\xff\xff1"), "08P01"),
        (prepared().frame(b'B', b"\0\0\0\0\0\x01\xff\xff\xff\xfe\0\0"), "08P01"),
        (prepared().bind_as("", "", &[Format::Text; 2], &[Some(b"1")], &[]).execute("", 0), "08P01"),
        (prepared().bind("", "", &[&1]).frame(b'E', b"\0\0"), "08P01"),
    ] {
        let script = script.send_sync().until(b'E');
        for login in [cluster.oracle_login(), cluster.proxy_login()] {
            assert_eq!(lines(&login.raw().await.play(&script).await, "Error"), [error], "port {}", login.port);
        }
    }
    cluster.same(Script::new().copy_data("stray").copy_done().copy_fail("stray").query(ALL_ITEMS)).await;
}

#[tokio::test]
async fn garbage_harms_nobody_else() {
    let (cluster, _) = items(Cluster::builder().one_connection()).await;
    let login = cluster.proxy_login();
    let mut random = StdRng::seed_from_u64(1);
    let mut noise = |length| -> Vec<u8> {
        (0..random.random_range(0..length)).map(|_| if random.random() { 0 } else { random.random() }).collect()
    };
    let mut cases = Vec::new();
    for opening in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"\0\0\0\0", b"\xff\xff\xff\xff", b"\0\0\0\x08\0\x03\0\0"] {
        cases.push((false, Script::new().bytes(opening)));
        cases.push((false, Script::new().bytes(&noise(64))));
        cases.push((true, Script::new().bytes(b"Q").bytes(opening)));
    }
    for &tag in b"BCDEFHPQSdp".iter().cycle().take(33) {
        let prepared = Script::new().parse("", "SELECT * FROM items WHERE id = $1", &[]);
        cases.push((true, prepared.frame(tag, &noise(24)).execute("", 0).send_sync()));
    }
    for (logged_in, script) in cases {
        let mut client = if logged_in { login.raw().await } else { Raw::open(login.port).await };
        client.play(&script).await;
        client.hang_up().await;
        while client.play(&Script::new().until_ready()).await.last().unwrap() != "Closed" {}
    }
    cluster.same(Script::queries([ALL_ITEMS])).await;
    assert!(!cluster.server.process.output().contains("panicked"));
}
