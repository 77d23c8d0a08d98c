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
async fn a_reference_rows_lock_and_a_foreign_keys_check_wait_for_each_other() {
    let stage = Stage::new(Cluster::builder()).await;
    stage.cluster.reference("goods", "id int PRIMARY KEY, stock int").await;
    stage.cluster.sharded("lines", "k", "k int8, good int REFERENCES goods").await;
    let (holder, other, key) = (stage.near().await, stage.far().await, stage.keys[2]);
    let hold = "CREATE FUNCTION hold() RETURNS int LANGUAGE sql AS 'SELECT stock FROM goods WHERE id = 0 FOR UPDATE'";
    run(&holder, &format!("INSERT INTO goods VALUES (0, 1), (1, 1); CREATE VIEW shelf AS TABLE goods; {hold}")).await;
    let (point_to, count) =
        (|good: i32| format!("INSERT INTO lines VALUES ({key}, {good})"), "SELECT count(*) FROM lines");
    let locks = [
        "SELECT stock FROM goods WHERE id = 0 FOR UPDATE".to_owned(),
        "SELECT stock FROM goods ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED".to_owned(),
        format!("SELECT stock FROM accounts a JOIN goods g ON g.id = n WHERE a.id = {} FOR UPDATE OF g", stage.keys[0]),
        "UPDATE goods SET stock = 1 WHERE id IN (SELECT id FROM goods WHERE id = 0 FOR UPDATE) RETURNING stock"
            .to_owned(),
    ];
    let scene = async || {
        for lock in &locks {
            assert_eq!(value(&holder, &format!("DELETE FROM lines; COMMIT; BEGIN; {lock}")).await, "1");
            run(&other, &point_to(1)).await;
            stage.blocked(run(&other, &point_to(0)), run(&holder, "COMMIT")).await;

            run(&holder, &format!("BEGIN; {}", point_to(0))).await;
            if lock.ends_with("SKIP LOCKED") {
                let skipping = "BEGIN; SELECT id FROM goods ORDER BY id";
                for limit in ["", "LIMIT 1"] {
                    assert_eq!(rows(&other, &format!("{skipping} {limit} FOR UPDATE SKIP LOCKED")).await, ["1"]);
                    run(&holder, "SELECT FROM goods WHERE id = 0 FOR NO KEY UPDATE NOWAIT").await;
                    run(&holder, &format!("ROLLBACK; BEGIN; {}", point_to(0))).await;
                    run(&other, "COMMIT").await;
                }
                run(&holder, "ROLLBACK").await;
                continue;
            }
            let counted = async { rows(&other, &format!("BEGIN; {lock}; {count}; COMMIT")).await };
            assert_eq!(stage.blocked(counted, run(&holder, "COMMIT")).await, ["1", "3"], "{lock}");
        }
    };
    stage.still_and_moving(scene).await;

    run(&holder, &format!("BEGIN; SELECT FROM shelf FOR NO KEY UPDATE; SELECT hold(); {}", point_to(0))).await;
    assert_eq!(sqlstate(&holder, count).await, "0A000");
    assert_eq!(sqlstate(&other, "SELECT FROM shelf FOR UPDATE").await, "0A000");
}

#[tokio::test]
async fn a_locking_step_reads_its_other_tables_as_the_rest_of_its_statement_did() {
    let stage = Stage::new(Cluster::builder()).await;
    stage.cluster.sharded("cards", "account", "account int8 PRIMARY KEY").await;
    let (writer, reader, [_, second, third, _]) = (stage.near().await, stage.far().await, stage.keys);
    run(&writer, &format!("INSERT INTO cards VALUES ({second}); CREATE TABLE notes (account int8 PRIMARY KEY)")).await;
    let overtaken = async |sql: &str, change: &str| {
        stage.far.pauses.arm("step-locking");
        let change = async {
            stage.far.pauses.reached("step-locking").await;
            run(&writer, change).await;
            stage.far.pauses.release("step-locking");
        };
        tokio::join!(rows(&reader, sql), change).0
    };
    let join = format!("FROM cards JOIN accounts a ON a.id = account, (SELECT n FROM accounts WHERE id = {third}) b");
    let scene = async || {
        for rest in ["", "LIMIT 1", "WHERE a.n + b.n = 0"] {
            let sql = format!("SELECT a.n + b.n {join} {rest} FOR UPDATE OF cards");
            assert_eq!(overtaken(&sql, &stage.transfer()).await, ["0"], "{sql}");
        }
        let skipping = format!("SELECT a.n + b.n {join} LIMIT 1 FOR UPDATE OF cards SKIP LOCKED");
        assert_eq!(overtaken(&skipping, &stage.transfer()).await, ["0"]);
        let volatile = "SELECT x.r FROM cards, LATERAL (SELECT random() r FROM accounts WHERE id = account) x \
            LIMIT 1 FOR UPDATE OF cards SKIP LOCKED";
        assert_eq!(sqlstate(&reader, volatile).await, "0A000");
        let orphans = "SELECT FROM notes WHERE account NOT IN (SELECT id FROM accounts) FOR UPDATE";
        let add = "INSERT INTO accounts VALUES (-5); INSERT INTO notes VALUES (-5)";
        assert_eq!(overtaken(orphans, add).await, [""; 0]);
        run(&writer, "DELETE FROM notes").await;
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
        "VACUUM FULL accounts",
        "CLUSTER accounts USING accounts_pkey",
        "REINDEX TABLE accounts",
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

/// Each of the two holds the table on one machine, and wants it on the other's, where the statement is queueing.
#[tokio::test]
async fn maintenance_and_rule_changes_let_open_transactions_pass() {
    let stage = Stage::new(Cluster::builder()).await;
    stage.cluster.sharded("users", "k", "k int8 PRIMARY KEY, email text").await;
    let (first, second, admin) = (stage.near().await, stage.far().await, stage.far().await);
    let touch = |machine: usize| format!("DELETE FROM users WHERE k = {}", stage.keys[machine]);
    for sql in ["VACUUM FULL users", "CLUSTER users USING users_pkey", "SELECT keyway.reference_table('users')"] {
        run(&first, &format!("BEGIN; {}", touch(2))).await;
        run(&second, &format!("BEGIN; {}", touch(3))).await;
        let (one, other) = (format!("{}; COMMIT", touch(3)), format!("{}; COMMIT", touch(2)));
        stage.blocked(run(&admin, sql), async { _ = tokio::join!(run(&first, &one), run(&second, &other)) }).await;
    }
    assert_eq!(value(&admin, "SELECT kind FROM keyway.tables WHERE name = 'users'").await, "reference");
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

#[tokio::test]
async fn a_write_in_steps_that_waited_tests_its_row_again_and_loses_no_update() {
    let stage = Stage::new(Cluster::builder()).await;
    stage.cluster.sharded("tallies", "k", "k int8, name int, n int").await;
    let (holder, waiter, key) = (stage.near().await, stage.far().await, stage.keys[2]);
    let trigger = "CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
        CREATE TRIGGER pass BEFORE UPDATE ON tallies FOR EACH ROW EXECUTE FUNCTION pass()";
    run(&holder, &format!("INSERT INTO tallies VALUES ({key}, 1, 0); {trigger}")).await;
    let bump = "UPDATE tallies SET n = n + 1 WHERE name IN (SELECT name FROM accounts)";
    // The table has no primary key, so each update gives the row another identity.
    for setting in ["on", "off"] {
        run(&holder, &format!("BEGIN; {bump}")).await;
        let sql = format!("SET keyway.consistent_reads = {setting}; {bump}");
        let keep_bumping = async {
            for _ in 0..4 {
                run(&holder, &format!("COMMIT; BEGIN; UPDATE tallies SET n = n + 1 WHERE k = {key}")).await;
            }
            run(&holder, "COMMIT").await;
        };
        stage.blocked(run(&waiter, &sql), keep_bumping).await;
    }
    assert_eq!(value(&holder, "SELECT n FROM tallies").await, "12");

    let claim =
        "UPDATE accounts SET n = 1 WHERE n < random() * 0 + 1 AND id = (SELECT min(id) FROM accounts) RETURNING n";
    run(&holder, &format!("BEGIN; {claim}")).await;
    assert_eq!(stage.blocked(rows(&waiter, claim), run(&holder, "COMMIT")).await, [""; 0]);
}

#[tokio::test]
async fn a_limit_takes_the_next_row_when_a_reference_row_no_longer_fits() {
    let stage = Stage::new(Cluster::builder()).await;
    stage.cluster.reference("goods", "id int PRIMARY KEY, stock int").await;
    let (holder, waiter) = (stage.near().await, stage.far().await);
    run(&holder, "INSERT INTO goods VALUES (1, 1), (2, 1); COMMIT; BEGIN; UPDATE goods SET stock = 0 WHERE id = 1")
        .await;
    let first =
        "SELECT name FROM accounts JOIN goods g ON g.id = name WHERE stock > 0 ORDER BY name LIMIT 1 FOR UPDATE";
    assert_eq!(stage.blocked(rows(&waiter, first), run(&holder, "COMMIT")).await, ["2"]);
}

#[tokio::test]
async fn writes_in_steps_give_what_postgres_gives() {
    let cluster = Cluster::new().await;
    cluster.sharded("t", "id", "id int PRIMARY KEY, v int").await;
    cluster.sharded("parts", "id", "id int, w int").await;
    cluster.reference("r", "id int PRIMARY KEY, name text").await;
    let fill = "INSERT INTO t SELECT n, n FROM generate_series(1, 12) n; INSERT INTO parts SELECT n % 9, n FROM generate_series(1, 30) n;
        INSERT INTO r SELECT n, 'r' || n FROM generate_series(1, 40) n;
        CREATE TABLE p AS SELECT n FROM generate_series(1, 40) n; CREATE VIEW pv AS TABLE p";
    cluster.both(fill).await;
    let among = "v IN (SELECT w FROM parts)";
    let writes = [
        format!("UPDATE t SET v = 1 + (SELECT sum(w) FROM parts WHERE parts.id = t.id) WHERE {among} RETURNING *"),
        format!("DELETE FROM t WHERE NOT EXISTS (SELECT FROM parts WHERE parts.id = t.id) AND {among} RETURNING *"),
        format!(
            "UPDATE t SET id = 20 + (SELECT max(w) FROM parts WHERE parts.id = t.id) WHERE id < 9 AND {among} RETURNING *"
        ),
        "UPDATE t SET id = id + 20 WHERE id < 4 RETURNING id, (SELECT name FROM r WHERE r.id = t.id)".into(),
        format!("UPDATE t SET id = id WHERE {among} AND id + random() * 0 < 5 RETURNING *"),
        "UPDATE pv SET n = 0 WHERE n IN (SELECT w FROM parts) RETURNING *".into(),
    ];
    let (proxy, oracle) = (cluster.proxy().await, cluster.oracle().await);
    for sql in writes {
        let sorted = async |client: &Client| {
            let mut found = rows(client, &format!("BEGIN; {sql}; ROLLBACK")).await;
            found.sort();
            found
        };
        assert_eq!(sorted(&proxy).await, sorted(&oracle).await, "{sql}");
    }
    run(&proxy, "ALTER TABLE t ENABLE ROW LEVEL SECURITY").await;
    assert_eq!(sqlstate(&proxy, "UPDATE t SET v = (SELECT max(w) FROM parts)").await, "0A000");
}
