//! Reads that see each commit across machines whole or not at all.

use tokio_postgres::Client;

use crate::fixtures::*;
use crate::support::*;

const ON: &str = "SET keyway.consistent_reads = on";
const TOTAL: &str = "SELECT sum(n) FROM accounts";
const GATE_LOCKS: &str = "SELECT count(*) FROM pg_locks WHERE relation = 'keyway.gate'::regclass \
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// One account on each machine, each with nothing in it.
async fn accounts(builder: Builder) -> (Cluster, Vec<i64>) {
    let cluster = builder.start().await;
    cluster.sharded("accounts", "id", "id int8 PRIMARY KEY, n int DEFAULT 0").await;
    let keys = match cluster.machines.count {
        2 => cluster.keys::<2>().await.to_vec(),
        _ => cluster.keys::<4>().await.to_vec(),
    };
    cluster.both(&format!("INSERT INTO accounts VALUES {}", list(&keys, |key| format!("({key})")))).await;
    cluster.both("GRANT ALL ON accounts TO PUBLIC").await;
    (cluster, keys)
}

fn add(key: i64, amount: i32) -> String {
    format!("UPDATE accounts SET n = n + {amount} WHERE id = {key}")
}

/// A transfer between the second and third machines that has ended on one of them, and that recovery leaves alone.
struct HalfDone(Client);

impl HalfDone {
    async fn transfer(cluster: &Cluster, keys: &[i64]) -> Self {
        let late = cluster.machine(2).await;
        run(&late, &format!("BEGIN; {}; LOCK keyway.gate IN ROW EXCLUSIVE MODE", add(keys[2], 1))).await;
        run(&cluster.machine(1).await, &add(keys[1], -1)).await;
        Self(late)
    }

    async fn wait_for_reader(&self) {
        eventually(&self.0, &format!("{GATE_LOCKS} AND NOT granted"), "1").await;
    }

    async fn finish(self) {
        run(&self.0, "COMMIT").await;
    }
}

/// Plays a script while a transfer is half done. The transfer ends once the script waits for it.
async fn during_transfer(cluster: &Cluster, keys: &[i64], client: &mut Raw, script: Script) -> Vec<String> {
    let transfer = HalfDone::transfer(cluster, keys).await;
    let mut play = std::pin::pin!(client.play(&script));
    tokio::select! {
        transcript = &mut play => panic!("it didn't wait for the commit: {transcript:?}"),
        () = transfer.wait_for_reader() => transfer.finish().await,
    }
    let transcript = play.await;
    assert!(lines(&transcript, "Error").is_empty(), "{transcript:?}");
    transcript
}

#[tokio::test]
async fn every_way_of_asking_waits_for_a_commit_that_is_half_done() {
    let (cluster, keys) = accounts(Cluster::builder().user("auditor", "consistent_reads = true")).await;
    let (write, rr) = (add(keys[3], 0), "BEGIN ISOLATION LEVEL REPEATABLE READ");
    let finish = "SELECT sum(n) * count(DISTINCT id) FROM accounts";
    let cases: &[&[&str]] = &[
        &[ON, TOTAL],
        &[ON, finish],
        &[ON, "SELECT sum(n) FROM accounts WHERE random() < 2"],
        &["SELECT 0 WHERE set_config('keyway.consistent_reads', 'on', false) = 'off'", TOTAL],
        &["BEGIN", "SET LOCAL keyway.consistent_reads = on", TOTAL, &write, "COMMIT"],
        &[ON, "BEGIN", &write, finish, "COMMIT"],
        &[ON, "BEGIN", "SET work_mem = '9MB'", "SAVEPOINT s", TOTAL, "ROLLBACK TO s", "COMMIT"],
        &[ON, rr, &write, TOTAL, "COMMIT"],
        &["BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", TOTAL],
        &[
            "BEGIN",
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
            "SET LOCAL search_path = public",
            TOTAL,
        ],
        &["BEGIN READ ONLY", "SET transaction_isolation = 'repeatable read'", "RESET ALL", "SAVEPOINT s", TOTAL],
        &[rr, "SET transaction_read_only = on", "LOCK accounts IN ACCESS SHARE MODE", TOTAL],
        &["SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY", TOTAL],
    ];
    for steps in cases {
        let mut client = cluster.proxy_login().raw().await;
        let transcript = during_transfer(&cluster, &keys, &mut client, Script::queries(*steps)).await;
        assert_eq!(lines(&transcript, "Row"), ["0"], "{steps:?}");
    }

    let fetched = Script::queries(["BEGIN"]).parse("", TOTAL, &[]).bind("p", "", &[]).flush().execute("p", 1).sync();
    let scripts = [Script::new().statement(TOTAL, &[]).sync(), fetched.execute("p", 1).sync().query("COMMIT")];
    let mut auditor = cluster.proxy_login().user("auditor").raw().await;
    for script in scripts {
        assert_eq!(lines(&during_transfer(&cluster, &keys, &mut auditor, script).await, "Row"), ["0"]);
    }
    let mut client = cluster.proxy_login().raw_with(&[("options", "-c keyway.consistent_reads=on")]).await;
    for copy in ["COPY accounts TO STDOUT", "COPY (SELECT n FROM accounts) TO STDOUT"] {
        let transcript = during_transfer(&cluster, &keys, &mut client, Script::queries([copy])).await;
        assert_eq!(lines(&transcript, "Complete"), ["COPY 4"]);
    }
    assert_eq!(cluster.on_machines(GATE_LOCKS).await, ["0"; 4]);
}

#[tokio::test]
async fn a_commit_holds_every_writers_gate_and_a_read_without_it_is_torn() {
    let (cluster, keys) = accounts(Cluster::builder()).await;
    let (writer, reader, pauses) = (cluster.proxy().await, cluster.proxy().await, &cluster.server.pauses);
    run(&writer, &format!("BEGIN; {}; {TOTAL}; {}; {}", add(keys[1], -2), add(keys[2], 1), add(keys[3], 1))).await;
    pauses.arm("commit-prepared");
    let look = async {
        pauses.reached("commit-prepared").await;
        assert_eq!(cluster.on_machines(GATE_LOCKS).await, ["0", "1", "1", "1"]);
        pauses.release("commit-prepared");
    };
    tokio::join!(run(&writer, "COMMIT"), look);

    let _transfer = HalfDone::transfer(&cluster, &keys).await;
    assert_eq!(value(&reader, TOTAL).await, "-1");
    pauses.switch_off("gate");
    assert_eq!(value(&reader, &format!("{ON}; {TOTAL}")).await, "-1");
}

#[tokio::test]
async fn a_snapshot_covers_machines_that_are_read_later_and_read_committed_moves_on() {
    let (cluster, keys) = accounts(Cluster::builder()).await;
    let (reader, writer) = (cluster.proxy().await, cluster.proxy().await);
    let (one, change) = (format!("SELECT n FROM accounts WHERE id = {}", keys[2]), add(keys[2], 1));
    run(&reader, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT 1").await;
    run(&writer, &change).await;
    assert_eq!([value(&reader, &one).await, value(&reader, TOTAL).await], ["0", "0"]);

    run(&reader, &format!("COMMIT; {ON}; BEGIN; SET LOCAL work_mem = '9MB'; SET lock_timeout = '7s'")).await;
    assert_eq!(value(&reader, TOTAL).await, "1");
    run(&writer, &change).await;
    assert_eq!([value(&reader, &one).await, value(&reader, TOTAL).await], ["2", "2"]);
    run(&reader, &change).await;
    assert_eq!(value(&reader, TOTAL).await, "3");
    let settings = "SELECT current_setting('work_mem'), current_setting('lock_timeout'), \
        current_setting('idle_in_transaction_session_timeout'), current_setting('transaction_isolation')";
    assert_eq!(value(&reader, settings).await, "9MB|7s|0|read committed");
    run(&reader, &format!("COMMIT; BEGIN; SET lock_timeout = '8s'; {TOTAL}; COMMIT")).await;
    assert_eq!([value(&reader, "SHOW lock_timeout").await, value(&writer, TOTAL).await], ["8s", "3"]);
}

#[tokio::test]
async fn what_cant_be_consistent_fails_clearly() {
    let (cluster, keys) = accounts(Cluster::builder().config("[pool]\nwait_timeout = \"2s\"")).await;
    let client = cluster.proxy().await;
    assert_eq!(value(&client, "SHOW keyway.consistent_reads").await, "off");
    assert_eq!(sqlstate(&client, "SET keyway.consistent_reads = maybe").await, "22023");
    run(&client, &format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1; {ON}")).await;
    assert_eq!(sqlstate(&client, TOTAL).await, "0A000");
    run(&client, "ROLLBACK; CREATE FUNCTION unknown(int) RETURNS int LANGUAGE sql AS 'SELECT $1'").await;
    run(&client, ON).await;
    let volatile = "SELECT sum(unknown(n)) FROM accounts";
    assert_eq!(value(&client, volatile).await, "0");
    assert_eq!(sqlstate(&client, &format!("BEGIN; {volatile}")).await, "0A000");

    run(&client, "ROLLBACK; BEGIN ISOLATION LEVEL REPEATABLE READ; SAVEPOINT s").await;
    let transfer = HalfDone::transfer(&cluster, &keys).await;
    assert_eq!(sqlstate(&client, TOTAL).await, "55P03");
    let mut cancelled = cluster.proxy_login().raw().await;
    cancelled.play(&Script::queries([ON]).send_query(TOTAL)).await;
    transfer.wait_for_reader().await;
    cancelled.cancel().await;
    assert_eq!(lines(&cancelled.play(&Script::new().until_ready()).await, "Error"), ["57014"]);
    transfer.finish().await;
    assert_eq!(value(&client, &format!("ROLLBACK TO s; {TOTAL}")).await, "0");
}

#[tokio::test]
async fn a_stopped_reader_does_not_keep_commits_waiting() {
    let (cluster, keys) = accounts(Cluster::builder()).await;
    let (reader, writer, pauses) = (cluster.proxy().await, cluster.proxy().await, &cluster.server.pauses);
    run(&reader, ON).await;
    pauses.arm("gate-entered");
    let transfer = async {
        pauses.reached("gate-entered").await;
        run(&writer, &format!("SET lock_timeout = 500; {}; {}", add(keys[0], 1), add(keys[3], -1))).await;
        pauses.release("gate-entered");
    };
    assert_eq!(tokio::join!(sqlstate(&reader, TOTAL), transfer).0, "08006");
}

#[tokio::test]
async fn a_machine_that_is_down_fails_only_the_snapshots_that_need_it() {
    let (cluster, keys) = accounts(Cluster::builder().machines(Machines::private(2).await)).await;
    let client = cluster.proxy().await;
    let read = |key| format!("SELECT n FROM accounts WHERE id = {key}");
    let start = format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {}", read(keys[0]));
    cluster.machines.crash(1).await;
    assert_eq!(value(&client, &start).await, "0");
    cluster.machines.start(1).await;
    assert_eq!(sqlstate(&client, &read(keys[1])).await, "08001");
}
