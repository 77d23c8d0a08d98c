//! What applications see during a move.

use futures::TryStreamExt;

use super::*;
use crate::differential::{self, shop::Shop};

const STATE: &str = "SELECT state FROM keyway.moves ORDER BY id DESC LIMIT 1";

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn every_case_is_answered_as_postgres_does_at_every_step() {
    let cluster = Cluster::new().await;
    let logins = Shop::FULL.load(&cluster).await;
    let (proxy, oracle) = (cluster.proxy().await, cluster.oracle().await);
    let copied = async |client: &Client| {
        let data: Vec<_> =
            client.copy_out("COPY orders TO STDOUT (FORMAT csv)").await.unwrap().try_collect().await.unwrap();
        let mut lines: Vec<String> = String::from_utf8(data.concat()).unwrap().lines().map(str::to_owned).collect();
        lines.sort();
        lines
    };
    // All the cases at every step take minutes, so by default the steps share them out.
    let every = if std::env::var_os("KEYWAY_EVERY_CASE").is_some() { 1 } else { STEPS.len() };
    let check = async |index: usize| {
        differential::assert_same(&logins, &differential::share(index % every, every)).await;
        assert_eq!(copied(&proxy).await, copied(&oracle).await, "at {}", STEPS[index]);
    };
    // These shards have user 42, and their target is home.
    let mover = Paused::at(&cluster, "2048-2559", "m1", STEPS[0]).await;
    let switching = STEPS.iter().position(|step| *step == "move-switching").unwrap();
    STEPS[switching + 1..].iter().for_each(|step| cluster.server.pauses.arm(step));
    for index in 0..switching {
        check(index).await;
        mover.go(STEPS[index], STEPS[index + 1]).await;
    }
    // Statements wait for the switch, so the proxy takes the stalled move over.
    check(switching).await;
    for (index, step) in STEPS.into_iter().enumerate().skip(switching + 1) {
        cluster.server.pauses.reached(step).await;
        check(index).await;
        cluster.server.pauses.release(step);
    }
    mover.finish("move-switching").await;
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn a_hold_stops_only_the_moving_shards_and_then_sends_them_on() {
    let cluster = with_accounts(Cluster::builder()).await;
    let oracle = cluster.oracle().await;
    let ([moving], [staying], [on_target]) =
        (keys_in(&oracle, 1024, 1535).await, keys_in(&oracle, 1536, 2047).await, keys_in(&oracle, 2048, 3071).await);
    let (free, held, open) = (cluster.proxy().await, cluster.proxy().await, cluster.proxy().await);
    let add = open
        .prepare("INSERT INTO accounts VALUES ($1, 1) ON CONFLICT (id) DO UPDATE SET balance = accounts.balance + 1")
        .await
        .unwrap();
    cluster.server.pauses.arm("move-switching");
    let mover = Paused::at(&cluster, HALF_OF_M2, "m3", "move-switching").await;

    run(&free, &format!("UPDATE accounts SET balance = 5 WHERE id = {staying}")).await;
    run(&open, "BEGIN").await;
    open.execute(&add, &[&on_target]).await.unwrap();
    let adding = async { open.execute(&add, &[&moving]).await };
    let waiting = async { tokio::join!(value(&held, "SELECT count(*) FROM accounts"), adding) };
    let release = async {
        wait_until("both are held", async || cluster.server.metric("keyway_held_statements_total").await >= 2.0).await;
        cluster.server.pauses.release("move-switching");
        mover.release("move-switching");
    };
    let ((count, added), ()) = tokio::join!(waiting, release);
    assert_eq!((count.as_str(), added.unwrap()), ("500", 1));
    run(&open, "COMMIT").await;
    assert_eq!(
        value(&cluster.machine(2).await, &format!("SELECT balance FROM accounts WHERE id = {moving}")).await,
        "1"
    );
    eventually(&free, STATE, "done").await;
}

#[tokio::test]
async fn a_long_transaction_delays_the_move_and_not_the_traffic() {
    let cluster = with_accounts(Cluster::builder()).await;
    let oracle = cluster.oracle().await;
    let ([moving, other], [on_target]) = (keys_in(&oracle, 1024, 1535).await, keys_in(&oracle, 2048, 3071).await);
    let [long, old, current, proxy] =
        futures::future::join_all([(); 4].map(|()| cluster.proxy())).await.try_into().unwrap();
    run(&old, "SET keyway.consistent_reads = off").await;
    // None of these has used the moving shards, so the move doesn't wait for them.
    run(&old, &format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM accounts WHERE id = {on_target}")).await;
    run(&current, &format!("BEGIN; SELECT FROM accounts WHERE id = {on_target}")).await;

    let mover = Paused::at(&cluster, HALF_OF_M2, "m3", "move-following").await;
    run(
        &long,
        &format!("BEGIN; SET LOCAL synchronous_commit = off; UPDATE accounts SET balance = 7 WHERE id = {moving}"),
    )
    .await;
    mover.go("move-following", "move-draining").await;
    mover.arm("move-holding");
    mover.release("move-draining");
    for _ in 0..200 {
        run(&proxy, &format!("UPDATE accounts SET balance = balance + 1 WHERE id = {other}")).await;
    }
    assert!(!mover.is_reached("move-holding") && value(&proxy, STATE).await == "draining");
    assert_eq!(sqlstate(&long, "SAVEPOINT s; CREATE TABLE t ()").await, "55006");
    run(&long, "ROLLBACK TO s; COMMIT").await;
    mover.finish("move-holding").await;

    assert_eq!(value(&current, "SELECT count(*), sum(balance) FROM accounts").await, "500|207");
    assert_eq!(value(&old, &format!("SELECT balance FROM accounts WHERE id = {on_target}")).await, "0");
    assert_eq!(sqlstate(&old, &format!("SELECT FROM accounts WHERE id = {moving}")).await, "40001");
}

#[tokio::test]
async fn an_old_snapshot_never_shows_the_sources_deleted_copy() {
    let cluster = with_accounts(Cluster::builder()).await;
    let [staying] = keys_in(&cluster.oracle().await, 1536, 2047).await;
    let mover = Paused::at(&cluster, HALF_OF_M2, "m3", "move-cleaning").await;
    let old = cluster.proxy().await;
    run(&old, &format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM accounts WHERE id = {staying}")).await;
    mover.finish("move-cleaning").await;
    eventually(&cluster.proxy().await, STATE, "done").await;
    assert_eq!(value(&old, "SELECT count(*) FROM accounts").await, "500");
    assert_eq!(rows(&old, "SELECT id FROM accounts").await.len(), 500);
}

#[tokio::test]
async fn ddl_and_moves_wait_for_each_other() {
    let cluster = with_accounts(Cluster::builder()).await;
    let (first, proxy) = (cluster.proxy().await, cluster.proxy().await);
    run(&first, "BEGIN; CREATE TABLE notes ()").await;
    let mover = Paused::start(&cluster, HALF_OF_M2, "m3", "move-copied");
    eventually(&proxy, STATE, "queued").await;
    run(&first, "COMMIT").await;
    mover.reached("move-copied").await;

    let truncate = run(&first, "TRUNCATE accounts");
    let finish = async {
        assert_eq!(value(&proxy, "SELECT count(*) FROM accounts").await, "500");
        mover.finish("move-copied").await;
    };
    tokio::join!(truncate, finish);
    assert_eq!(cluster.on_machines("SELECT count(*) FROM accounts").await, ["0"; 4]);
}

/// The move must not get to its hold while `client`'s transaction is open.
async fn assert_delays(cluster: &Cluster, mover: Paused, client: &Client) {
    mover.arm("move-holding");
    mover.release("move-following");
    eventually(&cluster.machine(0).await, STATE, "draining").await;
    await_reports(cluster).await;
    assert!(!mover.is_reached("move-holding"));
    run(client, "COMMIT").await;
    mover.finish("move-holding").await;
}

#[tokio::test]
async fn a_trigger_that_changes_the_key_delays_the_move() {
    let cluster = with_accounts(Cluster::builder()).await;
    let oracle = cluster.oracle().await;
    let ([moving], [staying]) = (keys_in(&oracle, 1024, 1535).await, keys_in(&oracle, 1536, 2047).await);
    cluster.sharded("notes", "id", "id bigint").await;
    let rekey = format!(
        "CREATE FUNCTION rekey() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.id := {moving}; RETURN NEW; END $$;
         CREATE TRIGGER rekey BEFORE INSERT ON notes FOR EACH ROW EXECUTE FUNCTION rekey()"
    );
    cluster.both(&rekey).await;
    let (mover, client) = (Paused::at(&cluster, HALF_OF_M2, "m3", "move-following").await, cluster.proxy().await);
    run(&client, &format!("BEGIN; INSERT INTO notes VALUES ({staying})")).await;
    assert_delays(&cluster, mover, &client).await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM notes").await, ["0", "0", "1", "0"]);
}

#[tokio::test]
async fn a_reference_write_that_began_before_the_move_delays_it() {
    let cluster = Cluster::new().await;
    cluster.reference("kinds", "id int PRIMARY KEY").await;
    cluster.sharded("things", "id", "id int PRIMARY KEY, kind int REFERENCES kinds ON UPDATE CASCADE").await;
    cluster.both("INSERT INTO kinds VALUES (1); INSERT INTO things SELECT generate_series(1, 200), 1").await;
    let (blocker, client) = (cluster.machine(0).await, cluster.proxy().await);
    // Unlike a row's lock, this one gives no transaction an id, for which other tests' slots would wait.
    run(&blocker, "BEGIN; LOCK kinds IN SHARE MODE").await;
    let start = async {
        eventually(&blocker, "SELECT count(*) FROM pg_locks WHERE relation = 'kinds'::regclass AND NOT granted", "1")
            .await;
        let mover = Paused::at(&cluster, HALF_OF_M2, "m3", "move-recorded").await;
        mover.arm("move-published");
        mover.release("move-recorded");
        await_reports(&cluster).await;
        assert!(!mover.is_reached("move-published"));
        run(&blocker, "COMMIT").await;
        mover
    };
    let ((), mover) = tokio::join!(run(&client, "UPDATE kinds SET id = 2"), start);
    mover.finish("move-published").await;
    assert_eq!(value(&client, "SELECT count(*) FROM things WHERE kind = 2").await, "200");
}

/// By its third report a proxy has passed any barrier that nothing delays.
async fn await_reports(cluster: &Cluster) {
    let home = cluster.machine(0).await;
    for _ in 0..3 {
        let seen = value(&home, "SELECT seen_at FROM keyway.proxy").await;
        eventually(&home, &format!("SELECT seen_at > '{seen}' FROM keyway.proxy"), "t").await;
    }
}
