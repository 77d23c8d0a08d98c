//! Making and dropping slots.

use nix::sys::signal::Signal;

use super::*;

#[tokio::test]
async fn a_slots_snapshot_can_be_imported_through_any_proxy_until_its_rows_move() {
    let cluster = bank(2).await;
    let (client, other) = (cluster.proxy().await, cluster.another_proxy(&[]).await);
    let (mut session, reader) = (cluster.proxy_login().raw_with(&REPLICATION).await, other.login().connect().await);
    session.play(&Script::new().send_query("CREATE_REPLICATION_SLOT own LOGICAL pgoutput").until(b'T')).await;
    let row = session.frame().await.unwrap().1;
    let name = String::from_utf8_lossy(&row).split('\0').find(|field| field.contains(':')).unwrap()[1..].to_owned();
    let (import, total) = (format!("SET TRANSACTION SNAPSHOT '{name}'"), "SELECT sum(balance) FROM accounts");
    assert_eq!(sqlstate(&reader, &import).await, "25001");
    run(&client, "UPDATE accounts SET balance = 0").await;
    run(&reader, &format!("BEGIN; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; {import}")).await;
    assert_eq!(value(&reader, total).await, "10000");
    run(&reader, "COMMIT").await;
    cluster.succeed(&["move", "--shards", "0-999", "--to", "m2"]).await;
    run(&reader, &format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {import}")).await;
    assert_eq!(sqlstate(&reader, total).await, "40001");
}

#[tokio::test]
async fn only_a_role_with_the_replication_attribute_may_use_a_slot() {
    let machines = Machines::private(2).await;
    let cluster = Cluster::builder().machines(machines).setting("database_logins = true").start().await;
    let (client, create) = (cluster.proxy().await, Script::queries(["CREATE_REPLICATION_SLOT own LOGICAL pgoutput"]));
    run(&client, "CREATE ROLE rds_replication; CREATE ROLE feeder LOGIN PASSWORD 'secret' IN ROLE rds_replication")
        .await;
    let mut session = cluster.proxy_login().user("feeder").password("secret").raw_with(&REPLICATION).await;
    assert!(session.play(&create).await.join("\n").contains("42501"));
    run(&client, "ALTER ROLE feeder REPLICATION; CREATE PUBLICATION empty").await;
    assert!(session.play(&create).await.join("\n").contains("CREATE_REPLICATION_SLOT"));
    assert_eq!(value(&client, "SELECT slot_name FROM pg_replication_slots").await, "own");
    let feeder = cluster.proxy_login().user("feeder").password("secret").connect().await;
    let drop = "SELECT pg_drop_replication_slot('own')";
    run(&client, "ALTER ROLE feeder NOREPLICATION").await;
    assert_eq!(sqlstate(&feeder, drop).await, "42501");
    run(&client, "ALTER ROLE feeder REPLICATION").await;
    session
        .play(
            &Script::new().send_query("START_REPLICATION SLOT own LOGICAL 0/0 (publication_names 'empty')").until(b'W'),
        )
        .await;
    assert_eq!(sqlstate(&feeder, drop).await, "55006");
    session.hang_up().await;
    feeder.execute("SELECT pg_drop_replication_slot($1)", &[&"own"]).await.unwrap();
    assert_eq!(cluster.on_machines("SELECT count(*) FROM pg_replication_slots").await, ["0"; 2]);
    assert_eq!(sqlstate(&feeder, drop).await, "42704");
}

#[tokio::test]
async fn a_transaction_that_a_new_slot_waits_for_can_go_on_to_change_the_schema() {
    let cluster = bank(2).await;
    let (client, home) = (cluster.proxy().await, cluster.machine(0).await);
    // It waits for an id, for a lock that shows a writer, and for a lock that keeps its own out.
    for (first, is_waiting) in [
        ("INSERT INTO notes VALUES (1)", "locktype = 'transactionid' AND NOT granted"),
        ("DELETE FROM notes", "relation = 'notes'::regclass AND mode = 'ShareUpdateExclusiveLock'"),
        ("LOCK notes IN SHARE MODE", "relation = 'notes'::regclass AND NOT granted"),
    ] {
        run(&client, &format!("BEGIN; {first}")).await;
        let (mut session, ()) = tokio::join!(with_slot(cluster.proxy_login(), "own"), async {
            eventually(&home, &format!("SELECT count(*) > 0 FROM pg_locks WHERE {is_waiting}"), "t").await;
            run(&client, "TRUNCATE notes; COMMIT").await;
        });
        run(&client, "UPDATE accounts SET balance = 0 WHERE id = 1").await;
        assert_eq!(kinds(&read(&mut session, ["own", "books"], 0, 1).await), "BUC");
        session.query("DROP_REPLICATION_SLOT own WAIT").await;
    }
}

#[tokio::test]
async fn a_slot_that_is_dropped_while_it_is_made_leaves_nothing() {
    let cluster = bank(2).await;
    let (client, machine) = (cluster.proxy().await, cluster.machine(1).await);
    let mut kept = with_slot(cluster.proxy_login(), "kept").await;
    let mut session = cluster.proxy_login().raw_with(&REPLICATION).await;
    run(&machine, "BEGIN; SELECT pg_current_xact_id()").await;
    let (answer, ()) = tokio::join!(session.query("CREATE_REPLICATION_SLOT own LOGICAL pgoutput"), async {
        eventually(&machine, "SELECT count(*) FROM pg_locks WHERE NOT granted", "1").await;
        eventually(&cluster.machine(0).await, "SELECT count(*) FROM pg_replication_slots WHERE NOT active", "2").await;
        run(&client, "SELECT pg_drop_replication_slot('own')").await;
        run(&machine, "COMMIT").await;
    });
    assert!(answer.join(" ").contains("42704"), "{answer:?}");
    let count = "SELECT count(*) FROM pg_replication_slots";
    assert_eq!(cluster.on_machines(count).await, ["1"; 2]);
    // As if it had been dropped while this machine joined.
    run(&machine, "SELECT pg_create_logical_replication_slot(slot_name || '0', 'pgoutput') FROM pg_replication_slots")
        .await;
    let _sweeper = cluster.another_proxy(&[]).await;
    eventually(&machine, count, "1").await;
    run(&client, "UPDATE accounts SET balance = 0 WHERE id = 1").await;
    assert_eq!(kinds(&read(&mut kept, ["kept", "books"], 0, 1).await), "BUC");
}

#[tokio::test]
async fn a_machine_that_joins_while_a_slot_is_made_gets_its_part() {
    let (cluster, pauses, spare) = (bank(2).await, Pauses::create(), Machines::private(1).await);
    let held = cluster.another_proxy(&[pauses.env()]).await;
    run(&spare.login(0).connect().await, "CREATE DATABASE shop").await;
    pauses.arm("slot-made");
    tokio::join!(with_slot(held.login(), "own"), async {
        pauses.reached("slot-made").await;
        cluster.succeed(&["machine", "add", "m3", &spare.login(0).database("shop").url()]).await;
        cluster.succeed(&["machine", "home", "m3"]).await;
        pauses.release("slot-made");
    });
    run(&cluster.proxy().await, "INSERT INTO notes VALUES (1)").await;
    let mut session = held.login().raw_with(&REPLICATION).await;
    assert_eq!(kinds(&read(&mut session, ["own", "books"], 0, 1).await), "BIC");
}

#[tokio::test]
async fn a_machine_that_leaves_while_a_slot_is_made_keeps_no_part() {
    let (cluster, pauses, spare) = (bank(2).await, Pauses::create(), Machines::private(1).await);
    let leaver = spare.login(0).connect().await;
    run(&leaver, "CREATE DATABASE shop").await;
    cluster.succeed(&["machine", "add", "m3", &spare.login(0).database("shop").url()]).await;
    let held = cluster.another_proxy(&[pauses.env()]).await;
    pauses.arm("slot-making");
    let (mut session, ()) = tokio::join!(with_slot(held.login(), "own"), async {
        pauses.reached("slot-making").await;
        cluster.succeed(&["machine", "remove", "m3"]).await;
        pauses.release("slot-making");
    });
    assert_eq!(value(&leaver, "SELECT count(*) FROM pg_replication_slots").await, "0");
    run(&cluster.proxy().await, "INSERT INTO notes VALUES (1)").await;
    assert_eq!(kinds(&read(&mut session, ["own", "books"], 0, 1).await), "BIC");
}

const IS_KEPT_WAITING: &str =
    "SELECT count(*) > 0 FROM pg_locks WHERE relation = 'keyway.schema_lock'::regclass AND NOT granted";

#[tokio::test]
async fn a_new_slot_begins_after_ddl_that_has_committed_only_on_home() {
    let (cluster, pauses) = (bank(2).await, Pauses::create());
    let held = cluster.another_proxy(&[pauses.env()]).await;
    let client = held.login().connect().await;
    run(&client, "SELECT keyway.shard_table('items', 'id')").await;
    let ddl = "BEGIN; CREATE TABLE items (id int PRIMARY KEY); ALTER PUBLICATION books ADD TABLE items;
               INSERT INTO items SELECT generate_series(1, 20); COMMIT";
    pauses.arm("slot-made");
    let (mut session, ()) = tokio::join!(with_slot(held.login(), "own"), async {
        pauses.reached("slot-made").await;
        pauses.arm("commit-decided");
        tokio::join!(run(&client, ddl), async {
            pauses.reached("commit-decided").await;
            pauses.release("slot-made");
            eventually(&cluster.machine(1).await, IS_KEPT_WAITING, "t").await;
            pauses.release("commit-decided");
        });
    });
    run(&client, "DELETE FROM items WHERE id = 1").await;
    assert_eq!(kinds(&read(&mut session, ["own", "books"], 0, 1).await), "BDC");
}

#[tokio::test]
async fn a_change_of_home_waits_for_a_slot_that_holds_the_tables() {
    let (mut cluster, pauses) = (bank(2).await, Pauses::create());
    // It would finish the change without pausing.
    cluster.server.process.stop(Signal::SIGTERM).await;
    let held = cluster.another_proxy(&[pauses.env()]).await;
    for point in ["slot-made", "move-switching", "slot-holding"] {
        pauses.arm(point);
    }
    let (_, _mover) = tokio::join!(with_slot(held.login(), "own"), async {
        pauses.reached("slot-made").await;
        let mover = cluster.spawn(&["machine", "home", "m2"], &[pauses.env()]);
        pauses.reached("move-switching").await;
        pauses.release("slot-made");
        pauses.reached("slot-holding").await;
        pauses.release("move-switching");
        eventually(&cluster.machine(0).await, IS_KEPT_WAITING, "t").await;
        pauses.release("slot-holding");
        mover
    });
    eventually(&cluster.machine(1).await, "SELECT name FROM keyway.slot", "own").await;
    cluster.server.restart().await;
    run(&cluster.proxy().await, "INSERT INTO notes VALUES (1)").await;
    let mut session = cluster.proxy_login().raw_with(&REPLICATION).await;
    assert_eq!(kinds(&read(&mut session, ["own", "books"], 0, 1).await), "BIC");
}

#[tokio::test]
async fn a_consumer_goes_on_from_what_the_last_one_confirmed_as_it_left() {
    let (cluster, pauses) = (bank(2).await, Pauses::create());
    let (client, held) = (cluster.proxy().await, cluster.another_proxy(&[pauses.env()]).await);
    let (mut last, mut next) =
        (with_slot(cluster.proxy_login(), "own").await, held.login().raw_with(&REPLICATION).await);
    run(&client, "INSERT INTO notes VALUES (1)").await;
    let end = read(&mut last, ["own", "books"], 0, 1).await[2].0;
    run(&client, "DELETE FROM notes").await;
    let feedback = [&b"r"[..], &end.to_be_bytes().repeat(3), &[0; 9]].concat();
    pauses.arm("stream-opening");
    let (messages, ()) = tokio::join!(read(&mut next, ["own", "books"], 0, 1), async {
        pauses.reached("stream-opening").await;
        last.play(&start_stream(["own", "books"], end).copy_data(feedback).copy_done().until_ready()).await;
        pauses.release("stream-opening");
    });
    assert_eq!(kinds(&messages), "BDC");
}

#[tokio::test]
async fn a_proxy_that_dies_while_it_makes_a_slot_holds_nothing_for_long() {
    let (cluster, pauses) = (bank(2).await, Pauses::create());
    let (client, mut doomed) = (cluster.proxy().await, cluster.another_proxy(&[pauses.env()]).await);
    let (mut session, create) =
        (doomed.login().raw_with(&REPLICATION).await, "CREATE_REPLICATION_SLOT own LOGICAL pgoutput");
    pauses.arm("slot-holding");
    session.play(&Script::new().send_query(create)).await;
    pauses.reached("slot-holding").await;
    doomed.restart().await;
    run(&client, "UPDATE accounts SET balance = 0").await;
    let mut session = cluster.proxy_login().raw_with(&REPLICATION).await;
    let start = "START_REPLICATION SLOT own LOGICAL 0/0 (publication_names 'books')";
    assert!(session.play(&Script::queries([start])).await.join(" ").contains("55000"));
    assert!(!session.play(&Script::queries(["DROP_REPLICATION_SLOT own", create])).await.join(" ").contains("Error"));
}
