//! A session that has seen a part of a commit sees the rest.

use super::*;
use crate::fixtures::lines;

#[tokio::test]
async fn a_lock_or_a_read_brings_the_whole_commit_with_it() {
    let stage = Stage::new(Cluster::builder()).await;
    let [_, first, second, _] = stage.keys;
    run(&stage.near().await, "CREATE TABLE turn ()").await;
    let (row_lock, bump) = (read(first) + " FOR UPDATE", add(second, 1));
    // What the writer does before it adds to the second account, and how the reader comes to know of that.
    let ways = [
        (add(first, 1), read(first)),
        (add(first, 1), format!("BEGIN; {}", read(first))),
        (add(first, 1), format!("{}; COMMIT; BEGIN ISOLATION LEVEL REPEATABLE READ", read(first))),
        (row_lock.clone(), format!("BEGIN; {row_lock}")),
        ("LOCK turn".into(), "BEGIN; TABLE turn".into()),
        ("SELECT pg_advisory_xact_lock(7)".into(), "BEGIN; SELECT pg_advisory_xact_lock(7)".into()),
        ("SELECT pg_advisory_lock(7)".into(), "SELECT 1".into()),
    ];
    let scene = async || {
        for ((written, learned), count) in ways.iter().zip(1..) {
            let (commit, reader) = (stage.half_commit(&format!("{written}; {bump}")).await, stage.far().await);
            run(&reader, learned).await;
            assert_eq!(commit.holds_up(value(&reader, &read(second))).await, count.to_string(), "{learned}");
            run(&reader, "ROLLBACK").await;
        }
    };
    stage.still_and_moving(scene).await;
}

#[tokio::test]
async fn every_kind_of_statement_waits_for_what_the_session_has_seen() {
    let stage = Stage::new(Cluster::builder()).await;
    let [_, first, second, _] = stage.keys;
    let (query, bound) = (read(second), "SELECT n FROM accounts WHERE id = $1");
    let scripts = [
        Script::new().statement(bound, &[&second]).sync(),
        Script::new().statement("SELECT 0 WHERE false", &[]).statement(bound, &[&second]).sync(),
        Script::queries(["BEGIN"]).parse("", &query, &[]).bind("p", "", &[]).execute("p", 1).sync().query("END"),
        Script::queries([format!("BEGIN; DECLARE c CURSOR FOR {query}; FETCH c; END")]),
        Script::queries([format!("PREPARE p AS {bound}; EXECUTE p({second})")]),
        Script::queries([format!("SELECT n FROM accounts WHERE id IN ({second}, {})", stage.keys[3]) + " AND n > 0"]),
        Script::queries([format!("DELETE FROM accounts WHERE id = {second} AND n < 0; {query}")]),
        Script::queries(["SET default_transaction_isolation = serializable", &query]),
    ];
    for (script, count) in scripts.iter().zip(1..) {
        let (commit, mut reader) = (stage.half_commit(&stage.transfer()).await, stage.far.login().raw().await);
        assert_eq!(lines(&reader.query(&read(first)).await, "Row"), [(-count).to_string()]);
        let transcript = commit.holds_up(reader.play(script)).await;
        assert_eq!(lines(&transcript, "Row"), [count.to_string()], "{transcript:?}");
    }
}

#[tokio::test]
async fn a_notification_comes_once_its_commit_shows_everywhere() {
    let stage = Stage::new(Cluster::builder()).await;
    let scene = async || {
        let mut listener = stage.far.login().raw().await;
        listener.query("LISTEN jobs").await;
        let commit = stage.half_commit(&format!("{}; NOTIFY jobs", add(stage.keys[2], 1))).await;
        let script = Script::new().until(b'A').query(&read(stage.keys[2]));
        assert_eq!(lines(&commit.holds_up(listener.play(&script)).await, "Row"), ["1"]);
    };
    stage.still_and_moving(scene).await;
}

#[tokio::test]
async fn a_commit_whose_proxy_has_died_is_waited_for_or_named() {
    let mut stage = Stage::new(Cluster::builder().config("[pool]\nwait_timeout = \"2s\"")).await;
    let ([_, first, second, fourth], reader) = (stage.keys, stage.far().await);
    let told = stage.half_commit(&stage.transfer()).await.told;
    stage.cluster.server.kill().await;
    assert_eq!(told.await.unwrap(), Told::Unknown);
    assert_eq!([value(&reader, &read(first)).await, value(&reader, &read(fourth)).await], ["-1", "0"]);
    let error = failure(&reader, &read(second)).await;
    assert!(error.code().code() == "55P03" && error.message().contains("in doubt on machine \"m3\""), "{error}");
    // A session that knows nothing of the commit isn't held up by it.
    assert_eq!(value(&stage.far().await, &read(second)).await, "0");

    stage.far.pauses.switch_on("recovery");
    let answers = async || match reader.query_one(&read(second), &[]).await {
        Ok(row) => row.get::<_, i32>(0) == 1 || panic!("it read the row as it was before"),
        Err(_) => false,
    };
    wait_until("recovery has finished the commit", answers).await;
}

#[tokio::test]
async fn without_waiting_the_rest_of_a_commit_is_missed() {
    let stage = Stage::new(Cluster::builder()).await;
    let both = format!("{}; {}", read(stage.keys[1]), read(stage.keys[2]));
    let commit = stage.half_commit(&stage.transfer()).await;
    assert_eq!(rows(&stage.far().await, &format!("SET keyway.consistent_reads = off; {both}")).await, ["-1", "0"]);
    stage.far.pauses.switch_off("waiting");
    assert_eq!(rows(&stage.far().await, &both).await, ["-1", "0"]);
    commit.finish().await;
}

#[tokio::test]
async fn a_transaction_that_has_lost_its_lock_does_not_commit() {
    let stage = Stage::new(Cluster::builder()).await;
    let (home, locked) =
        (stage.cluster.machine(0).await, format!("SELECT pg_advisory_xact_lock(7); {}", stage.transfer()));
    let end_holder = "SELECT pg_terminate_backend(pid, 60000) FROM pg_locks WHERE locktype = 'advisory' AND objid = 7 \
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    for expected in [Told::Failed, Told::Committed] {
        let commit = stage.stop_at("commit-begun", &locked).await;
        assert_eq!(value(&home, end_holder).await, "t");
        assert_eq!(commit.resume().await, expected);
        stage.cluster.server.pauses.switch_off("lock-holders");
    }
    assert_eq!(value(&stage.far().await, &read(stage.keys[2])).await, "1");
}

#[tokio::test]
async fn an_error_at_commit_shows_a_commit_too() {
    let stage = Stage::new(Cluster::builder()).await;
    stage.cluster.sharded("names", "id", "id int8 PRIMARY KEY DEFERRABLE INITIALLY DEFERRED").await;
    let (loser, insert) = (stage.far().await, format!("INSERT INTO names VALUES ({})", stage.keys[1]));
    let winner = stage.stop_at("commit-begun", &format!("{insert}; {}", add(stage.keys[2], 1))).await;
    run(&loser, &format!("BEGIN; {insert}")).await;
    let commit = winner.go_on_to("commit-decided").await;
    assert_eq!(sqlstate(&loser, "COMMIT").await, "23505");
    assert_eq!(commit.holds_up(value(&loser, &read(stage.keys[2]))).await, "1");
}

#[tokio::test]
async fn a_machines_promise_to_prepare_nothing_is_kept() {
    let stage = Stage::new(Cluster::builder()).await;
    stage.far.pauses.switch_off("short-promises");
    let (reader, third) = (stage.far().await, stage.cluster.machine(2).await);
    let both = format!("{}; {}", read(stage.keys[1]), read(stage.keys[2]));
    let has_promised = "SELECT last_value > keyway.microseconds(clock_timestamp()) FROM keyway.quiet_until";
    eventually(&third, has_promised, "t").await;
    let commit = stage.half_commit(&stage.transfer()).await;
    assert_eq!(value(&third, has_promised).await, "f");
    assert_eq!(commit.holds_up(rows(&reader, &both)).await, ["-1", "1"]);
}

#[tokio::test]
async fn what_takes_no_snapshot_leaves_the_level_open() {
    let stage = Stage::new(Cluster::builder()).await;
    let (client, writer) = (stage.far().await, stage.near().await);
    for (start, count) in ["NOTIFY x", "LOCK accounts IN ACCESS SHARE MODE"].iter().zip(0..) {
        run(&client, &read(stage.keys[1])).await;
        run(&client, &format!("BEGIN; {start}; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")).await;
        run(&writer, &add(stage.keys[2], 1)).await;
        assert_eq!(value(&client, &format!("{TOTAL}; COMMIT")).await, count.to_string());
    }
}
