//! One snapshot for a statement, or for a transaction at REPEATABLE READ.

use super::*;
use crate::fixtures::lines;

const GATE_LOCKS: &str = "SELECT count(*) FROM pg_locks WHERE relation = 'keyway.gate'::regclass \
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
const REPEATABLE: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ";

/// A function that stops a statement on one machine, for as long as the test holds a lock there.
struct Brake(Client);

impl Brake {
    async fn create(stage: &Stage) {
        let body = "BEGIN PERFORM FROM brake_lock; RETURN true; END";
        let create = format!("CREATE FUNCTION brake() RETURNS bool LANGUAGE plpgsql AS '{body}'");
        let stage_one = "SELECT keyway.reference_table('brake_lock'); CREATE TABLE brake_lock (id int PRIMARY KEY)";
        run(&stage.near().await, &format!("{stage_one}; {create}")).await;
    }

    async fn on(stage: &Stage, machine: usize) -> Self {
        let client = stage.cluster.machine(machine).await;
        run(&client, "BEGIN; LOCK brake_lock").await;
        Self(client)
    }

    /// Runs `meanwhile` through the near proxy while `work` is stopped.
    async fn during<T>(self, stage: &Stage, work: impl Future<Output = T>, meanwhile: &str) -> T {
        let interfere = async {
            eventually(
                &self.0,
                "SELECT count(*) > 0 FROM pg_locks WHERE relation = 'brake_lock'::regclass AND NOT granted",
                "t",
            )
            .await;
            run(&stage.near().await, meanwhile).await;
            run(&self.0, "ROLLBACK").await;
        };
        tokio::join!(work, interfere).0
    }
}

async fn during_transfer(stage: &Stage, client: &mut Raw, script: &Script) -> Vec<String> {
    let transcript = stage.half_commit(&stage.transfer()).await.holds_up(client.play(script)).await;
    assert!(lines(&transcript, "Error").is_empty(), "{transcript:?}");
    transcript
}

#[tokio::test]
async fn every_way_of_asking_waits_for_a_commit_that_is_half_done() {
    let stage = Stage::new(Cluster::builder()).await;
    run(&stage.near().await, "CREATE FUNCTION unknown(int) RETURNS int LANGUAGE sql AS 'SELECT $1'").await;
    let (write, in_steps) =
        (add(stage.keys[3], 0), "SELECT sum(n) FROM accounts WHERE id >= (SELECT min(id) FROM accounts)");
    let cases: &[&[&str]] = &[
        &[TOTAL],
        &[in_steps],
        &["SELECT sum(n) * count(DISTINCT id) FROM accounts"],
        &["BEGIN", "SELECT sum(unknown(n)) FROM accounts WHERE random() < 2", "COMMIT"],
        &["BEGIN", &write, in_steps, "COMMIT"],
        &["BEGIN", "SET work_mem = '9MB'", "SAVEPOINT s", TOTAL, "ROLLBACK TO s", "COMMIT"],
        &["WITH u AS (UPDATE accounts SET n = n RETURNING n) SELECT sum(n) FROM u"],
        &[REPEATABLE, &write, TOTAL, "COMMIT"],
        &["BEGIN", "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "SET LOCAL search_path = public", TOTAL],
        &["BEGIN READ ONLY", "SET transaction_isolation = 'repeatable read'", "RESET ALL", "SAVEPOINT s", TOTAL],
        &[REPEATABLE, "SET transaction_read_only = on", "LOCK accounts IN ACCESS SHARE MODE", TOTAL],
        &["SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ", TOTAL],
        &["SET keyway.consistent_reads = off", "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", TOTAL],
        &["SET keyway.consistent_reads = off", "BEGIN", "SET LOCAL keyway.consistent_reads = on", TOTAL],
    ];
    let fetched = Script::queries(["BEGIN"]).parse("", TOTAL, &[]).bind("p", "", &[]).flush().execute("p", 1).sync();
    let mut scripts: Vec<Script> = cases.iter().map(|steps| Script::queries(*steps)).collect();
    scripts.extend([Script::new().statement(TOTAL, &[]).sync(), fetched.execute("p", 1).sync().query("COMMIT")]);
    let scene = async || {
        for (number, script) in scripts.iter().enumerate() {
            let mut client = stage.far.login().raw().await;
            assert_eq!(lines(&during_transfer(&stage, &mut client, script).await, "Row"), ["0"], "script {number}");
            client.query("ROLLBACK").await;
        }
        for copy in ["COPY accounts TO STDOUT", "COPY (SELECT n FROM accounts) TO STDOUT"] {
            let transcript =
                during_transfer(&stage, &mut stage.far.login().raw().await, &Script::queries([copy])).await;
            assert_eq!(lines(&transcript, "Complete"), ["COPY 4"]);
        }
    };
    stage.still_and_moving(scene).await;
}

#[tokio::test]
async fn a_commit_holds_every_writers_gate_and_a_read_without_it_is_torn() {
    let stage = Stage::new(Cluster::builder().user("hasty", "consistent_reads = false")).await;
    let sql = format!("{}; {TOTAL}; {}", stage.transfer(), add(stage.keys[3], 0));
    let commit = stage.stop_at("commit-prepared", &sql).await;
    assert_eq!(stage.cluster.on_machines(GATE_LOCKS).await, ["0", "1", "1", "1"]);
    commit.finish().await;

    let commit = stage.half_commit(&stage.transfer()).await;
    assert_eq!(value(&stage.far.login().user("hasty").connect().await, TOTAL).await, "-1");
    let opted_out = &[("options", "-c keyway.consistent_reads=off")];
    assert_eq!(lines(&stage.far.login().raw_with(opted_out).await.query(TOTAL).await, "Row"), ["-1"]);
    stage.far.pauses.switch_off("gate");
    assert_eq!(value(&stage.far().await, TOTAL).await, "-1");
    commit.finish().await;
}

#[tokio::test]
async fn all_the_steps_of_a_statement_read_at_one_moment() {
    let stage = Stage::new(Cluster::builder()).await;
    Brake::create(&stage).await;
    stage.cluster.sharded("cards", "id", "id int8 PRIMARY KEY, account int8").await;
    let (client, [home, _, third, _]) = (stage.far().await, stage.keys);
    let owned = "account IN (SELECT id FROM accounts WHERE brake())";
    let statements = [
        (format!("SELECT count(*) FROM cards WHERE NOT {owned}"), "0"),
        (format!("BEGIN; {}; SELECT count(*) FROM cards WHERE NOT {owned}; COMMIT", add(home, 0)), "0"),
        (format!("DELETE FROM cards WHERE NOT {owned}; SELECT count(*) FROM cards"), "1"),
        (format!("UPDATE cards SET account = NULL WHERE NOT {owned}; SELECT count(account) FROM cards"), "1"),
    ];
    let scene = async || {
        for (sql, expected) in &statements {
            run(&client, "DELETE FROM cards; DELETE FROM accounts WHERE id = 999").await;
            let open = format!("INSERT INTO accounts VALUES (999); INSERT INTO cards VALUES ({third}, 999)");
            assert_eq!(Brake::on(&stage, 1).await.during(&stage, value(&client, sql), &open).await, *expected, "{sql}");
        }
    };
    stage.still_and_moving(scene).await;
}

#[tokio::test]
async fn a_slow_statement_keeps_its_snapshot_and_holds_up_no_commit() {
    let stage = Stage::new(Cluster::builder()).await;
    Brake::create(&stage).await;
    let (client, before) = (stage.far().await, "SELECT sum(abs(n)) FROM accounts WHERE brake()");
    let write = "WITH u AS (UPDATE accounts SET n = n WHERE CASE WHEN brake() THEN n = 1 END AND name = 3 RETURNING 1) SELECT count(*) FROM u";
    for sql in [before.to_owned(), format!("BEGIN; {before}; COMMIT"), write.to_owned()] {
        stage.reset().await;
        let meanwhile = format!("{}; {}", stage.transfer(), add(stage.keys[3], 1));
        let given = Brake::on(&stage, 3).await.during(&stage, value(&client, &sql), &meanwhile).await;
        // On a busy computer the write may start over, and then rightly has a later snapshot.
        let has_restarted = stage.far.metric("keyway_statements_restarted_total").await > 0.0;
        assert!(given == "0" || has_restarted && given == "1", "{sql} gave {given}");
    }
}

#[tokio::test]
async fn repeatable_read_covers_machines_that_it_uses_later_and_refuses_a_stale_write() {
    let stage = Stage::new(Cluster::builder()).await;
    let (reader, writer, [home, _, third, fourth]) = (stage.far().await, stage.near().await, stage.keys);
    let scene = async || {
        run(&reader, &format!("{REPEATABLE}; {}", add(home, 5))).await;
        run(&writer, &add(third, 1)).await;
        assert_eq!([value(&reader, &read(third)).await, value(&reader, TOTAL).await], ["0", "5"]);
        run(&reader, &format!("{}; SAVEPOINT s", add(fourth, 1))).await;
        assert_eq!(sqlstate(&reader, &add(third, 1)).await, "40001");
        run(&reader, "ROLLBACK TO s; COMMIT").await;
        assert_eq!(value(&writer, TOTAL).await, "7");
    };
    stage.still_and_moving(scene).await;
}

#[tokio::test]
async fn read_committed_moves_on_and_keeps_its_settings() {
    let stage = Stage::new(Cluster::builder()).await;
    let (reader, writer, change) = (stage.far().await, stage.near().await, add(stage.keys[2], 1));
    run(&reader, "BEGIN; SET LOCAL work_mem = '9MB'; SET lock_timeout = '7s'").await;
    assert_eq!(value(&reader, TOTAL).await, "0");
    run(&writer, &change).await;
    assert_eq!([value(&reader, &read(stage.keys[2])).await, value(&reader, TOTAL).await], ["1", "1"]);
    run(&reader, &change).await;
    assert_eq!(value(&reader, TOTAL).await, "2");
    let settings = "SELECT current_setting('work_mem'), current_setting('lock_timeout'), \
        current_setting('idle_in_transaction_session_timeout'), current_setting('transaction_isolation')";
    assert_eq!(value(&reader, settings).await, "9MB|7s|0|read committed");
    run(&reader, &format!("COMMIT; BEGIN; SET lock_timeout = '8s'; {TOTAL}; COMMIT")).await;
    assert_eq!([value(&reader, "SHOW lock_timeout").await, value(&writer, TOTAL).await], ["8s", "2"]);
}

#[tokio::test]
async fn a_wait_for_a_commit_ends_clearly() {
    let stage = Stage::new(Cluster::builder().config("[pool]\nwait_timeout = \"2s\"")).await;
    let client = stage.far().await;
    assert_eq!(value(&client, "SHOW keyway.consistent_reads").await, "on");
    assert_eq!(sqlstate(&client, "SET keyway.consistent_reads = maybe").await, "22023");
    let (off, on) = ("SET keyway.consistent_reads = off", "SET keyway.consistent_reads = on");
    run(&client, &format!("{off}; COMMIT; {REPEATABLE}; SELECT 1; {on}")).await;
    assert_eq!(sqlstate(&client, TOTAL).await, "0A000");

    run(&client, &format!("ROLLBACK; {on}; COMMIT; {REPEATABLE}; SAVEPOINT s")).await;
    let commit = stage.half_commit(&stage.transfer()).await;
    assert_eq!(sqlstate(&client, TOTAL).await, "55P03");
    assert_eq!(sqlstate(&stage.far().await, &format!("SET statement_timeout = 100; {TOTAL}")).await, "57014");
    let mut cancelled = stage.far.login().raw().await;
    let holds = stage.far.metric(GATE_HOLDS).await;
    cancelled.play(&Script::new().send_query(TOTAL)).await;
    wait_until("it waits", async || stage.far.metric(GATE_HOLDS).await > holds + 2.0).await;
    cancelled.cancel().await;
    assert_eq!(lines(&cancelled.play(&Script::new().until_ready()).await, "Error"), ["57014"]);
    // The commit stands between none of these.
    let others = format!("{TOTAL} WHERE id IN ({}, {})", stage.keys[0], stage.keys[3]);
    assert_eq!(value(&stage.far().await, &others).await, "0");
    commit.finish().await;
    assert_eq!(value(&client, &format!("ROLLBACK TO s; {TOTAL}")).await, "0");
}

#[tokio::test]
async fn a_stopped_reader_neither_keeps_commits_waiting_nor_reads_a_part_of_one() {
    let stage = Stage::new(Cluster::builder()).await;
    let (reader, pauses) = (stage.far().await, &stage.far.pauses);
    pauses.arm("gate-entered");
    let transfer = async {
        pauses.reached("gate-entered").await;
        let commit = stage.half_commit(&format!("SET lock_timeout = 500; {}", stage.transfer())).await;
        pauses.release("gate-entered");
        let retaken = "keyway_snapshots_retaken_total{cause=\"commit\"}";
        wait_until("the reader notices", async || stage.far.metric(retaken).await > 0.0).await;
        commit.finish().await;
    };
    assert_eq!(tokio::join!(value(&reader, TOTAL), transfer).0, "0");
}

#[tokio::test]
async fn a_machine_that_is_down_fails_only_the_statements_that_need_it() {
    let stage = Stage::new(Cluster::builder().machines(Machines::private(4).await)).await;
    let (client, [home, second, third, fourth]) = (stage.far().await, stage.keys);
    assert_eq!(value(&client, TOTAL).await, "0");
    stage.cluster.machines.crash(3).await;
    run(&client, &stage.transfer()).await;
    assert_eq!(value(&client, &format!("{TOTAL} WHERE id IN ({home}, {third})")).await, "1");
    assert_eq!(sqlstate(&client, TOTAL).await, "08001");
    assert_eq!(value(&client, &format!("{REPEATABLE}; {}; {}", add(second, 1), read(third))).await, "1");
    stage.cluster.machines.start(3).await;
    assert_eq!(sqlstate(&client, &read(fourth)).await, "08001");
}
