//! The cluster's change stream, as a plain Postgres and `pg_recvlogical` read it.

mod bank;
mod order;
mod slots;

use tokio_postgres::Client;

use crate::support::*;

const SCHEMA: &str = "CREATE TYPE mood AS ENUM ('calm', 'cross'); CREATE TABLE kinds (id int PRIMARY KEY, name text);
    CREATE TABLE accounts (id bigint PRIMARY KEY, balance bigint NOT NULL, mood mood, kind int REFERENCES kinds ON DELETE SET NULL,
                           version int DEFAULT 0);
    CREATE TABLE notes (id bigint PRIMARY KEY, body text)";
const REPLICATION: [(&str, &str); 1] = [("replication", "database")];

async fn bank(machines: usize) -> Cluster {
    let cluster = Cluster::builder().machines(Machines::private(machines).await).own_oracle().start().await;
    let client = cluster.proxy().await;
    run(&client, "SELECT keyway.shard_table('accounts', 'id'), keyway.reference_table('kinds')").await;
    cluster.both(SCHEMA).await;
    let rows = "INSERT INTO kinds VALUES (1, 'a'), (2, 'b'); INSERT INTO accounts SELECT n, 100, 'calm', n % 2 + 1 FROM generate_series(1, 100) n;
                CREATE PUBLICATION books FOR TABLE kinds, accounts, notes";
    run(&client, rows).await;
    cluster
}

async fn subscribe(cluster: &Cluster, login: &Login, publication: &str) -> Client {
    let subscriber = cluster.oracle().await;
    run(&subscriber, "ALTER SYSTEM SET wal_retrieve_retry_interval = '200ms'").await;
    run(&subscriber, "SELECT pg_reload_conf()").await;
    run(&subscriber, &format!("CREATE SUBSCRIPTION sink CONNECTION '{}' PUBLICATION {publication}", login.url())).await;
    eventually(&subscriber, "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel", "t").await;
    subscriber
}

#[tokio::test]
async fn filters_truncates_and_large_transactions_arrive_as_on_one_postgres() {
    let cluster = bank(2).await;
    let client = cluster.proxy().await;
    run(&client, "CREATE PUBLICATION part FOR TABLE accounts (id, balance) WHERE (id > 50), notes").await;
    let subscriber = subscribe(&cluster, &cluster.proxy_login(), "part").await;
    let summary = "SELECT concat_ws(' ', count(*), sum(balance), count(mood)) FROM accounts";
    assert_eq!(value(&subscriber, summary).await, "50 5000 0");
    run(&client, "BEGIN; UPDATE accounts SET balance = 1; TRUNCATE accounts; INSERT INTO accounts SELECT n, 2 FROM generate_series(41, 60) n; COMMIT").await;
    eventually(&subscriber, summary, "10 20 0").await;
    assert_eq!(
        value(&client, "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = 'sink'")
            .await,
        "t"
    );
    // Each row takes the primary key that it had on another machine.
    run(&client, "SELECT keyway.shard_table('pets', 'owner')").await;
    for side in [&client, &subscriber] {
        run(side, "CREATE TABLE pets (id serial PRIMARY KEY, owner bigint)").await;
    }
    run(&client, "INSERT INTO pets (owner) SELECT generate_series(1, 40); ALTER PUBLICATION part ADD TABLE pets").await;
    run(&subscriber, "ALTER SUBSCRIPTION sink REFRESH PUBLICATION").await;
    eventually(&subscriber, "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel", "t").await;
    run(
        &client,
        "BEGIN; INSERT INTO pets (owner) SELECT generate_series(1, 10); UPDATE pets SET owner = owner + 1; COMMIT",
    )
    .await;
    eventually(&subscriber, "SELECT count(*), sum(owner) FROM pets", "50|925").await;
    // A client's own marker counts for nothing.
    let large = "SELECT pg_logical_emit_message(true, 'keyway', 'move x'); INSERT INTO notes SELECT n, repeat(md5(n::text), 30) FROM generate_series(1, 6000) n";
    run(&client, large).await;
    eventually(&subscriber, "SELECT count(*) FROM notes WHERE body = repeat(md5(id::text), 30)", "6000").await;
    run(&subscriber, "DROP SUBSCRIPTION sink").await;
}

async fn with_slot(login: Login, name: &str) -> Raw {
    let mut session = login.raw_with(&REPLICATION).await;
    let answer = session.query(&format!("CREATE_REPLICATION_SLOT {name} LOGICAL pgoutput NOEXPORT_SNAPSHOT")).await;
    assert!(!answer.join(" ").contains("Error"), "{answer:?}");
    session
}

fn show(position: u64) -> String {
    format!("{:X}/{:X}", position >> 32, position as u32)
}

fn start_stream([slot, publications]: [&str; 2], start: u64) -> Script {
    let start = format!(
        "START_REPLICATION SLOT {slot} LOGICAL {} (proto_version '1', publication_names '{publications}')",
        show(start)
    );
    Script::new().send_query(&start).until(b'W')
}

/// The first byte of each message, after its position. It confirms nothing.
async fn read(session: &mut Raw, names: [&str; 2], start: u64, commits: usize) -> Vec<(u64, u8)> {
    session.play(&start_stream(names, start)).await;
    let (mut seen, began) = (Vec::new(), std::time::Instant::now());
    while seen.iter().filter(|(_, kind)| *kind == b'C').count() < commits {
        let (tag, body) = session.frame().await.unwrap();
        assert!(tag == b'd' && began.elapsed() < PATIENCE, "{body:?} came after {}", kinds(&seen));
        seen.extend(
            (body[0] == b'w' && !b"RY".contains(&body[25]))
                .then(|| (u64::from_be_bytes(body[1..9].try_into().unwrap()), body[25])),
        );
    }
    session.play(&Script::new().copy_done().until_ready()).await;
    assert!(seen.is_sorted_by(|a, b| a.0 < b.0));
    seen
}

fn kinds(messages: &[(u64, u8)]) -> String {
    messages.iter().map(|own| char::from(own.1)).collect()
}

#[tokio::test]
async fn each_transaction_keeps_its_position_through_any_proxy_and_a_lost_slot_is_an_error() {
    let cluster = bank(2).await;
    let (client, other, [a, b]) = (cluster.proxy().await, cluster.another_proxy(&[]).await, cluster.keys().await);
    let mut session = cluster.proxy_login().raw_with(&REPLICATION).await;
    for (sql, state) in [
        ("CREATE_REPLICATION_SLOT own LOGICAL test_decoding", "0A000"),
        ("CREATE_REPLICATION_SLOT own PHYSICAL", "0A000"),
        ("CREATE_REPLICATION_SLOT own LOGICAL pgoutput (SNAPSHOT 'use')", "25001"),
        ("START_REPLICATION SLOT own LOGICAL 0/0 (publication_names 'books')", "42704"),
        ("START_REPLICATION SLOT own LOGICAL", "42601"),
        ("SELECT pg_create_logical_replication_slot('own', 'pgoutput')", "0A000"),
    ] {
        let transcript = session.play(&Script::queries([sql])).await.join("\n");
        assert!(transcript.contains(state), "{sql}: {transcript}");
    }
    // As after a failover that has lost the end of a machine's log.
    let lost = r#"INSERT INTO keyway.cut SELECT at, at, '', at, '{"1": 999999999999, "2": 999999999999}', '[]' FROM int8shl(1, 60) at"#;
    run(&cluster.machine(0).await, lost).await;
    let recvlogical = async |arguments: &[&str]| {
        let mut tool = cluster.proxy_login().tool("pg_recvlogical").await;
        tool.args(["--dbname", &cluster.database, "--slot", "own", "--no-loop"]).args(arguments).output().await.unwrap()
    };
    assert!(recvlogical(&["--create-slot", "--plugin", "pgoutput"]).await.status.success());
    let touch = |ids: &str| format!("UPDATE accounts SET balance = 0 WHERE id IN ({ids})");
    for sql in [
        touch(&format!("{a}")),
        touch(&format!("{a}, {b}")),
        "INSERT INTO kinds VALUES (3, 'c')".into(),
        touch(&format!("{b}")),
    ] {
        run(&client, &sql).await;
    }
    // The usual query for lag tells of the worst machine.
    let fill = "SELECT pg_logical_emit_message(true, 'filler', repeat('x', 3000000)); SELECT pg_switch_wal()";
    run(&cluster.machine(1).await, fill).await;
    let lag = "SELECT pg_current_wal_lsn() - confirmed_flush_lsn BETWEEN 3e6 AND 1e8, pg_current_wal_lsn() - restart_lsn > 3e6 FROM pg_replication_slots";
    assert_eq!(value(&client, lag).await, "t|t");
    let metric = async |name: &str, machine: &str| {
        cluster.server.metric(&format!("keyway_slot_{name}_bytes{{slot=\"own\",machine=\"{machine}\"}}")).await
    };
    wait_until("the metrics have the lag", async || metric("lag", "m2").await > 3e6).await;
    assert!(metric("wal", "m2").await > 3e6 && (1.0..1e6).contains(&metric("lag", "m1").await));
    let first = read(&mut session, ["own", "books"], 0, 4).await;
    assert_eq!(kinds(&first), "BUCBUUCBICBUC");
    // A position inside a transaction, or just after one, gets all of the next.
    for start in [first[6].0, first[6].0 + 26, first[8].0] {
        assert_eq!(read(&mut other.login().raw_with(&REPLICATION).await, ["own", "books"], start, 2).await, first[7..]);
    }
    let beyond = session.query("START_REPLICATION SLOT own LOGICAL FFFFFFFF/0 (publication_names 'books')").await;
    assert!(beyond.join(" ").contains("55000"), "{beyond:?}");

    let until = [
        "--start",
        "--file",
        "-",
        "--endpos",
        &show(first[12].0),
        "-o",
        "proto_version=1",
        "-o",
        "publication_names=books",
    ];
    let output = recvlogical(&until).await;
    assert!(output.status.success() && output.stdout.len() > 200, "{output:?}");
    run(&cluster.machine(1).await, "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots; SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots").await;
    assert!(String::from_utf8_lossy(&recvlogical(&until).await.stderr).contains("no longer has the changes"));
    assert!(recvlogical(&["--drop-slot"]).await.status.success());
}

#[tokio::test]
async fn a_busy_slot_is_only_in_use_and_lets_an_idle_machine_forget_its_log() {
    let cluster = bank(2).await;
    let (client, idle, [a, _]) = (cluster.proxy().await, cluster.machine(1).await, cluster.keys().await);
    let subscriber = subscribe(&cluster, &cluster.proxy_login(), "books").await;
    let load = async {
        loop {
            run(&client, &format!("UPDATE accounts SET balance = balance + 1 WHERE id = {a}")).await;
        }
    };
    let checks = async {
        for _ in 0..3 {
            let written = value(&idle, "SELECT pg_logical_emit_message(true, 'filler', 'x')").await;
            let is_forgotten = format!("SELECT bool_and(confirmed_flush_lsn >= '{written}') FROM pg_replication_slots");
            eventually(&idle, &is_forgotten, "t").await;
        }
        let mut second = cluster.proxy_login().raw_with(&REPLICATION).await;
        second.query("START_REPLICATION SLOT sink LOGICAL 0/0 (publication_names 'books')").await.join(" ")
    };
    let answer = tokio::select! { () = load => unreachable!(), answer = checks => answer };
    assert!(answer.contains("55006"), "{answer}");
    run(&subscriber, "DROP SUBSCRIPTION sink").await;
}

#[tokio::test]
async fn a_consumer_gets_keepalives_while_a_machine_is_slow_to_decode() {
    let cluster = bank(2).await;
    let (mut session, machine) = (with_slot(cluster.proxy_login(), "own").await, cluster.machine(1).await);
    run(&cluster.proxy().await, "UPDATE accounts SET balance = 0").await;
    read(&mut session, ["own", "books"], 0, 1).await;
    run(&machine, "BEGIN; LOCK pg_publication_rel").await;
    session.play(&start_stream(["own", "books"], 0)).await;
    for _ in 0..2 {
        assert_eq!(session.frame().await.unwrap().1[0], b'k');
    }
    run(&machine, "COMMIT").await;
    while session.frame().await.unwrap().1[0] != b'w' {}
}

#[tokio::test]
async fn a_slot_on_a_machine_can_tell_a_moves_rows_and_the_move_warns_of_it() {
    let cluster = bank(2).await;
    let target = cluster.machine(1).await;
    run(&target, "SELECT pg_create_logical_replication_slot('direct', 'test_decoding')").await;
    let moved = cluster.command(&["move", "--shards", "0-999", "--to", "m2"]).await;
    assert!(moved.status.success() && moved.output().contains("will get the moved rows"), "{}", moved.output());
    run(&cluster.proxy().await, "UPDATE accounts SET balance = 0").await;
    let kinds = "SELECT bool_or(data LIKE 'table public.accounts: INSERT%'), bool_or(data ~ 'prefix: keyway, .*content:move ')
                 FROM pg_logical_slot_peek_changes('direct', NULL, NULL) GROUP BY xid::text HAVING bool_or(data LIKE 'table public.accounts%')";
    assert_eq!(rows(&target, &format!("SELECT DISTINCT * FROM ({kinds}) own (a, b) ORDER BY 1")).await, ["f|f", "t|t"]);
}

#[tokio::test]
async fn each_database_has_a_stream_of_its_own() {
    let cluster = bank(2).await;
    run(&cluster.proxy().await, "CREATE DATABASE annex").await;
    let login = || cluster.proxy_login().database("annex");
    let client = login().connect().await;
    run(&client, "SELECT keyway.shard_table('items', 'id'); CREATE TABLE items (id int PRIMARY KEY); CREATE PUBLICATION books FOR TABLE items").await;
    let (mut first, mut second) = (with_slot(cluster.proxy_login(), "own").await, with_slot(login(), "own").await);
    assert!(second.query("IDENTIFY_SYSTEM").await.join(" ").contains("annex"));
    assert_eq!(value(&client, "SELECT slot_name, database FROM pg_replication_slots").await, "own|annex");
    run(&client, "INSERT INTO items SELECT generate_series(1, 5)").await;
    run(&cluster.proxy().await, "UPDATE accounts SET balance = 0 WHERE id = 1").await;
    assert_eq!(kinds(&read(&mut second, ["own", "books"], 0, 1).await), "BIIIIIC");
    assert_eq!(kinds(&read(&mut first, ["own", "books"], 0, 1).await), "BUC");
}

#[tokio::test]
async fn another_machines_change_has_homes_table_and_type_oids() {
    let cluster = bank(2).await;
    let (client, [_, b]) = (cluster.proxy().await, cluster.keys().await);
    run(&cluster.machine(1).await, "SELECT lo_unlink(lo_create(0)) FROM generate_series(1, 1000)").await;
    let schema = "SELECT keyway.shard_table('hats', 'id'); CREATE TYPE shade AS ENUM ('red');
                  CREATE TABLE hats (id bigint PRIMARY KEY, shade shade); ALTER PUBLICATION books ADD TABLE hats";
    run(&client, schema).await;
    let homes = async |name: &str| {
        let oids = cluster.on_machines(&format!("SELECT {name}::oid")).await;
        assert_ne!(oids[0], oids[1]);
        oids[0].parse::<u32>().unwrap().to_be_bytes()
    };
    let (table, shade) = (homes("'hats'::regclass").await, homes("'shade'::regtype").await);
    let mut session = with_slot(cluster.proxy_login(), "own").await;
    run(&client, &format!("INSERT INTO hats VALUES ({b}, 'red')")).await;
    session.play(&start_stream(["own", "books"], 0)).await;
    let (mut messages, began) = (Vec::new(), std::time::Instant::now());
    while messages.len() < 4 {
        let body = session.frame().await.unwrap().1;
        assert!(began.elapsed() < PATIENCE, "{messages:?}");
        messages.extend((body[0] == b'w').then(|| body.slice(25..)));
    }
    for (message, (kind, oid)) in messages[1..].iter().zip([(b'Y', shade), (b'R', table), (b'I', table)]) {
        assert_eq!((message[0], &message[1..5]), (kind, &oid[..]));
    }
    // The last column's type, and its modifier.
    assert!(messages[2].ends_with(&[shade, [0xff; 4]].concat()), "{messages:?}");
}

#[tokio::test]
async fn keyways_own_tables_do_not_show_though_the_machines_publish_them() {
    let cluster = bank(2).await;
    let (client, [a, b]) = (cluster.proxy().await, cluster.keys().await);
    cluster.on_machines("CREATE PUBLICATION everything FOR ALL TABLES; SELECT 1").await;
    let mut session = with_slot(cluster.proxy_login(), "own").await;
    run(&client, &format!("UPDATE accounts SET balance = 0 WHERE id IN ({a}, {b})")).await;
    cluster.succeed(&["move", "--shards", "0-999", "--to", "m2"]).await;
    run(&client, "INSERT INTO notes VALUES (1)").await;
    assert_eq!(kinds(&read(&mut session, ["own", "everything"], 0, 2).await), "BUUCBIC");
}
