//! Locks mean what they do on one server.

use super::*;

#[tokio::test]
async fn a_reference_row_has_one_lock() {
    let stage = Stage::new(Cluster::builder()).await;
    stage.cluster.reference("goods", "id int PRIMARY KEY, stock int").await;
    let (holder, other) = (stage.near().await, stage.far().await);
    run(&holder, "INSERT INTO goods VALUES (0, 1), (1, 1)").await;
    let joined = |machine: usize, lock: &str| {
        let key = stage.keys[machine];
        format!("SELECT stock FROM accounts a JOIN goods g ON g.id = n WHERE a.id = {key} AND stock > 0 {lock}")
    };
    let scene = async || {
        for lock in ["FOR UPDATE OF g", "FOR UPDATE", "FOR SHARE OF g"] {
            run(&holder, &format!("UPDATE goods SET stock = 1; COMMIT; BEGIN; {}", joined(2, lock))).await;
            assert_eq!(sqlstate(&other, &joined(1, "FOR UPDATE OF g NOWAIT")).await, "55P03");
            assert_eq!(rows(&other, "SELECT id FROM goods FOR UPDATE SKIP LOCKED").await, ["1"]);
            // The next in line finds the row as the holder left it.
            let sell_out = run(&holder, "UPDATE goods SET stock = 0 WHERE id = 0; COMMIT");
            assert_eq!(stage.blocked(rows(&other, &joined(3, "FOR UPDATE OF g")), sell_out).await, [""; 0]);
        }
    };
    stage.still_and_moving(scene).await;
}

#[tokio::test]
async fn a_limit_locks_only_the_rows_that_it_returns() {
    let stage = Stage::new(Cluster::builder()).await;
    let (first, second, third) = (stage.near().await, stage.far().await, stage.far().await);
    let claim = |rest: &str| format!("BEGIN; SELECT name FROM accounts WHERE n = 0 ORDER BY name {rest}");
    let free = "SELECT name FROM accounts ORDER BY name FOR UPDATE SKIP LOCKED";
    let scene = async || {
        assert_eq!(rows(&first, &claim("LIMIT 1 FOR UPDATE SKIP LOCKED")).await, ["0"]);
        assert_eq!(rows(&second, &claim("LIMIT 2 FOR UPDATE SKIP LOCKED")).await, ["1", "2"]);
        assert_eq!(rows(&third, free).await, ["3"]);
        run(&second, "ROLLBACK").await;

        // A row that no longer matches once it is free makes room for the next.
        let done = format!("{}; COMMIT", add(stage.keys[0], 1));
        assert_eq!(stage.blocked(rows(&second, &claim("LIMIT 1 FOR UPDATE")), run(&first, &done)).await, ["1"]);
        let take = "UPDATE accounts SET n = 1 WHERE id = \
            (SELECT id FROM accounts WHERE n = 0 ORDER BY name LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING name";
        assert_eq!(rows(&first, &format!("BEGIN; {take}")).await, ["2"]);
        assert_eq!(rows(&third, take).await, ["3"]);
        assert_eq!(rows(&third, take).await, [""; 0]);
        tokio::join!(run(&first, "COMMIT"), run(&second, "COMMIT"));
    };
    stage.still_and_moving(scene).await;
}

#[tokio::test]
async fn a_queue_is_searched_past_any_number_of_locked_rows() {
    let stage = Stage::new(Cluster::builder()).await;
    let (holder, worker) = (stage.near().await, stage.far().await);
    run(&holder, "DELETE FROM accounts; INSERT INTO accounts SELECT k, 0, k FROM generate_series(1, 500) k").await;
    run(&holder, "BEGIN; SELECT FROM accounts WHERE id <= 400 AND id <> 77 FOR UPDATE").await;
    let claim = "BEGIN; SELECT id FROM accounts ORDER BY id OFFSET 1 LIMIT 2 FOR UPDATE SKIP LOCKED";
    assert_eq!(rows(&worker, claim).await, ["401", "402"]);
    let free = "SELECT count(*) FROM (SELECT FROM accounts FOR UPDATE SKIP LOCKED) free";
    assert_eq!(value(&stage.far().await, free).await, "98");
}

/// On one server the batch would queue at the first row, and hold nothing that the other transaction needs.
#[tokio::test]
async fn a_statement_that_waits_on_one_machine_does_not_deadlock_through_another() {
    let stage = Stage::new(Cluster::builder()).await;
    let (ordered, batch, [_, second, third, _]) = (stage.near().await, stage.far().await, stage.keys);
    let upsert =
        format!("INSERT INTO accounts VALUES ({second}), ({third}) ON CONFLICT (id) DO UPDATE SET n = accounts.n + 1");
    let statements = [
        upsert.clone(),
        format!("BEGIN; {}; {upsert}; COMMIT", add(stage.keys[0], 0)),
        format!("UPDATE accounts SET n = n + 1 WHERE id IN ({second}, {third})"),
        format!("BEGIN; SELECT FROM accounts ORDER BY name FOR UPDATE; {upsert}; COMMIT"),
    ];
    let rest = format!("{}; COMMIT", add(third, 1));
    let scene = async || {
        for sql in &statements {
            run(&ordered, &format!("BEGIN; {}", add(second, 1))).await;
            stage.blocked(run(&batch, sql), run(&ordered, &rest)).await;
        }
        assert_eq!([value(&batch, &read(second)).await, value(&batch, &read(third)).await], ["8", "8"]);
    };
    stage.still_and_moving(scene).await;
}

#[tokio::test]
async fn ddl_waits_for_a_transaction_that_goes_on_to_other_machines() {
    let stage = Stage::new(Cluster::builder()).await;
    let (app, migration) = (stage.near().await, stage.far().await);
    let statements = [
        "ALTER TABLE accounts ADD note text",
        "BEGIN; CREATE TABLE other (); CREATE INDEX ON accounts (n); COMMIT",
        "BEGIN; LOCK accounts; COMMIT",
        "TRUNCATE accounts",
    ];
    let rest = format!("{}; {TOTAL}; COMMIT", add(stage.keys[0], 1));
    for sql in statements {
        run(&app, &format!("BEGIN; {}", add(stage.keys[3], 1))).await;
        let go_on = async {
            eventually(&stage.cluster.machine(3).await, WAITING, "1").await;
            run(&app, &rest).await;
        };
        tokio::join!(run(&migration, sql), go_on);
    }
    assert_eq!(value(&app, "SELECT count(note) FROM accounts").await, "0");

    run(&app, &format!("BEGIN; {}", read(stage.keys[3]))).await;
    assert_eq!(sqlstate(&migration, "SET lock_timeout = 200; ALTER TABLE accounts DROP note").await, "55P03");
}

#[tokio::test]
async fn ddl_gets_its_turn_among_busy_transactions_and_fails_none() {
    let stage = Stage::new(Cluster::builder()).await;
    let (is_open, commits) = (std::cell::Cell::new(true), std::cell::Cell::new(0));
    let work = async |number: usize| {
        let client = stage.proxies()[number % 2].login().connect().await;
        while is_open.get() {
            // They lock their rows in one order, but come to the machines in different ones.
            run(&client, &format!("BEGIN; {}", read(stage.keys[3 - number]))).await;
            run(&client, &stage.transfer()).await;
            assert_eq!(value(&client, &format!("{TOTAL}; COMMIT")).await, "0");
            commits.set(commits.get() + 1);
        }
    };
    let migrate = async {
        let client = stage.far().await;
        for column in 0..5 {
            let before = commits.get();
            wait_until("the work goes on", async || commits.get() > before + 4).await;
            run(&client, &format!("ALTER TABLE accounts ADD c{column} int")).await;
        }
        is_open.set(false);
    };
    tokio::join!(futures::future::join_all((0..4).map(work)), migrate);
    assert_eq!(value(&stage.far().await, &read(stage.keys[2])).await, commits.get().to_string());
}
