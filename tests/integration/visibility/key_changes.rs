//! Rows that an UPDATE of their key takes to another machine.

use super::*;

impl Stage {
    /// Takes the account named 1 from the second machine to the third.
    async fn change_key(&self) -> String {
        let free =
            "SELECT max(k) FROM generate_series(1::int8, 100) k WHERE (hashint8extended(k, 4096) & 4095) / 1024 = 2";
        format!("UPDATE accounts SET id = {} WHERE name = 1", value(&self.cluster.oracle().await, free).await)
    }
}

#[tokio::test]
async fn the_row_is_seen_once() {
    let stage = Stage::new(Cluster::builder()).await;
    let (reader, change) = (stage.far().await, stage.change_key().await);
    let scene = async || {
        let names = rows(&reader, "SELECT name FROM accounts ORDER BY name");
        assert_eq!(stage.half_commit(&change).await.holds_up(names).await, ["0", "1", "2", "3"]);
    };
    stage.still_and_moving(scene).await;
}

#[tokio::test]
async fn a_statement_that_waited_for_the_row_follows_it() {
    let stage = Stage::new(Cluster::builder()).await;
    let (mover, waiter, change) = (stage.near().await, stage.far().await, stage.change_key().await);
    let statements = [
        "UPDATE accounts SET n = 7 WHERE name = 1 RETURNING name",
        "BEGIN; UPDATE accounts SET n = 7 WHERE name = 0; UPDATE accounts SET n = 7 WHERE name = 1 RETURNING name; END",
        "UPDATE accounts SET id = id + 1000 WHERE name = 1 RETURNING name",
        "UPDATE accounts SET n = (SELECT count(*) FROM accounts) WHERE name = 1 RETURNING name",
        "WITH u AS (UPDATE accounts SET id = id WHERE name IN (SELECT name FROM accounts) RETURNING name) SELECT count(*) - 3 FROM u",
        "DELETE FROM accounts WHERE name = 1 RETURNING name",
        "SELECT name FROM accounts WHERE name = 1 FOR UPDATE",
        "SELECT name FROM accounts WHERE name > 0 ORDER BY name LIMIT 1 FOR UPDATE",
    ];
    let scene = async || {
        for sql in statements {
            stage.reset().await;
            run(&mover, &format!("BEGIN; {change}")).await;
            assert_eq!(stage.blocked(rows(&waiter, sql), run(&mover, "COMMIT")).await, ["1"], "{sql}");
        }
    };
    stage.still_and_moving(scene).await;
}

#[tokio::test]
async fn where_it_cant_follow_it_fails_or_finds_what_postgres_would() {
    let stage = Stage::new(Cluster::builder()).await;
    let (mover, waiter, change) = (stage.near().await, stage.far().await, stage.change_key().await);
    let by_name = "UPDATE accounts SET n = 7 WHERE name = 1 RETURNING name";
    let start = async || {
        stage.reset().await;
        run(&mover, &format!("BEGIN; {change}")).await;
    };
    start().await;
    let repeatable = format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1; {by_name}");
    assert_eq!(stage.blocked(sqlstate(&waiter, &repeatable), run(&mover, "COMMIT")).await, "40001");
    run(&waiter, "ROLLBACK").await;

    start().await;
    let by_old_key = add(stage.keys[1], 1) + " RETURNING name";
    assert_eq!(stage.blocked(rows(&waiter, &by_old_key), run(&mover, "COMMIT")).await, [""; 0]);

    // Without the check, the row is missed.
    start().await;
    stage.far.pauses.switch_off("key-changes");
    stage.far.pauses.switch_off("giving-way");
    let agreed = stage.far.metric("keyway_consistent_reads_total").await;
    let commit = async {
        wait_until("it has its snapshots", async || stage.far.metric("keyway_consistent_reads_total").await > agreed)
            .await;
        run(&mover, "COMMIT").await;
    };
    assert_eq!(tokio::join!(rows(&waiter, by_name), commit).0, [""; 0]);
}

#[tokio::test]
async fn other_rows_that_keep_changing_their_keys_starve_no_statement() {
    let stage = Stage::new(Cluster::builder()).await;
    stage.cluster.reference("brake", "id int PRIMARY KEY").await;
    let (mover, writer, brake) = (stage.near().await, stage.far().await, stage.cluster.machine(3).await);
    run(&mover, "CREATE FUNCTION slow() RETURNS int LANGUAGE plpgsql AS 'BEGIN PERFORM FROM brake; RETURN 1; END'")
        .await;
    stage.far.pauses.switch_off("giving-way");
    let (there, back) =
        (stage.change_key().await, format!("UPDATE accounts SET id = {} WHERE name = 1", stage.keys[1]));
    let (is_done, restarts) = (std::cell::Cell::new(false), "keyway_statements_restarted_total");
    run(&brake, "BEGIN; LOCK brake").await;
    let write = async {
        let row = writer.query_one("UPDATE accounts SET n = n + slow() WHERE name = $1 RETURNING n", &[&3]).await;
        is_done.set(true);
        row.unwrap().get::<_, i32>(0)
    };
    // The other row changes its key during each try.
    let interfere = async {
        let is_stopped = async || is_done.get() || stage.cluster.on_machines(WAITING).await[3] != "0";
        while !is_done.get() {
            wait_until("the write is stopped", is_stopped).await;
            run(&mover, &there).await;
            run(&mover, &back).await;
            run(&brake, "COMMIT; BEGIN; LOCK brake").await;
        }
    };
    assert_eq!(tokio::join!(write, interfere).0, 1);
    // It also starts over if its snapshots were taken during one of those commits.
    let retaken = async |cause| stage.far.metric(&format!("keyway_snapshots_retaken_total{{cause=\"{cause}\"}}")).await;
    assert!(stage.far.metric(restarts).await <= 2.0 + retaken("commit").await + retaken("delay").await);
}
