//! Commits whose proxy stopped halfway. Each test plays that proxy, straight on the machines.

use tokio_postgres::Client;

use crate::support::{COUNT_PREPARED, Cluster, Machines, eventually, rows, run, value};

const TOKEN: &str = "keyway.commit_token(pg_current_xact_id()::xid)";

async fn with_table(cluster: Cluster) -> Cluster {
    for index in 0..cluster.machines.count {
        run(&cluster.machine(index).await, "CREATE TABLE marks (n int)").await;
    }
    cluster
}

/// Writes `mark` on the decider and the others, and prepares the others. Returns the decider's
/// connection, whose transaction is still open.
async fn prepare(cluster: &Cluster, mark: u64, decider: usize, others: &[usize]) -> Client {
    let client = cluster.machine(decider).await;
    let name = format!(
        "SELECT concat_ws(':', 'keyway', cluster, machine_id, pg_backend_pid(),
                          keyway.admit(cluster, machine_name, 'test', 1), '{mark:016x}') FROM keyway.identity"
    );
    let id = value(&client, &name).await;
    run(&client, &format!("BEGIN; INSERT INTO marks VALUES ({mark}); SELECT keyway.decide({TOKEN}, '{id}')")).await;
    for &index in others {
        let sql = format!("BEGIN; INSERT INTO marks VALUES ({mark}); PREPARE TRANSACTION '{id}:{}'", index + 1);
        run(&cluster.machine(index).await, &sql).await;
    }
    client
}

async fn marks_once_settled(cluster: &Cluster, index: usize) -> Vec<String> {
    let machine = cluster.machine(index).await;
    eventually(&machine, COUNT_PREPARED, "0").await;
    rows(&machine, "SELECT n FROM marks ORDER BY n").await
}

#[tokio::test]
async fn the_deciders_fate_is_everyones() {
    let mut cluster = with_table(Cluster::new().await).await;
    cluster.server.kill().await;
    run(&prepare(&cluster, 1, 1, &[0, 2, 3]).await, "COMMIT").await;
    run(&prepare(&cluster, 2, 1, &[0, 2, 3]).await, "ROLLBACK").await;
    drop(prepare(&cluster, 3, 0, &[1, 2, 3]).await);
    let _rivals = tokio::join!(cluster.another_proxy(&[]), cluster.another_proxy(&[]));
    for index in 0..4 {
        assert_eq!(marks_once_settled(&cluster, index).await, ["1"]);
    }
}

#[tokio::test]
async fn an_overdue_decider_is_ended_before_anything_rolls_back() {
    let cluster = with_table(Cluster::new().await).await;
    let decider = prepare(&cluster, 1, 0, &[1]).await;
    assert!(marks_once_settled(&cluster, 1).await.is_empty());
    assert!(decider.batch_execute("COMMIT").await.is_err());
    assert!(marks_once_settled(&cluster, 0).await.is_empty());
}

#[tokio::test]
async fn the_prepared_transactions_of_others_are_left_alone() {
    let cluster = with_table(Cluster::new().await).await;
    let machine = cluster.machine(1).await;
    let names = [format!("{}-app", cluster.database), format!("keyway:{}:1:1:1:{:016x}:2", "0".repeat(16), 1)];
    for name in &names {
        run(&machine, &format!("BEGIN; INSERT INTO marks VALUES (0); PREPARE TRANSACTION '{name}'")).await;
    }
    // Once this younger one is settled, recovery has seen the others.
    run(&prepare(&cluster, 1, 0, &[1]).await, "COMMIT").await;
    eventually(&machine, "SELECT n FROM marks", "1").await;
    assert_eq!(value(&machine, COUNT_PREPARED).await, "2");
}

#[tokio::test]
async fn a_machine_that_is_down_delays_only_the_commits_that_need_it() {
    let machines = Machines::private(3).await;
    let mut cluster = with_table(Cluster::builder().machines(machines.clone()).start().await).await;
    cluster.server.kill().await;
    run(&prepare(&cluster, 1, 2, &[1]).await, "COMMIT").await;
    run(&prepare(&cluster, 2, 0, &[1, 2]).await, "COMMIT").await;
    let home = cluster.machine(0).await;
    run(&home, "UPDATE keyway.decision SET decided_at = now() - interval '1 day'").await;
    machines.crash(2).await;
    cluster.server.restart().await;

    let second = cluster.machine(1).await;
    eventually(&second, "SELECT n FROM marks", "2").await;
    // Collection starts by emptying this table, so the second time shows that a round has ended.
    for _ in 0..2 {
        run(&home, "INSERT INTO keyway.change (relation) VALUES (0)").await;
        eventually(&home, "SELECT count(*) FROM keyway.change", "0").await;
    }
    assert_eq!(value(&home, "SELECT count(*) FROM keyway.decision").await, "1");
    assert_eq!(value(&second, COUNT_PREPARED).await, "1");

    machines.start(2).await;
    assert_eq!([marks_once_settled(&cluster, 1).await, marks_once_settled(&cluster, 2).await], [["1", "2"]; 2]);
    eventually(&home, "SELECT count(*) FROM keyway.decision", "0").await;
}

#[tokio::test]
async fn a_decision_is_durable_whatever_the_session_asked_for() {
    let cluster = with_table(Cluster::new().await).await;
    let machine = cluster.machine(0).await;
    for (asked, used) in [("off", "on"), ("local", "on"), ("remote_apply", "remote_apply")] {
        run(&machine, &format!("SET synchronous_commit = {asked}")).await;
        run(&machine, &format!("BEGIN; SELECT keyway.decide({TOKEN}, 'keyway:c:1:' || pg_backend_pid())")).await;
        assert_eq!(value(&machine, "SHOW synchronous_commit").await, used);
        run(&machine, "ROLLBACK").await;
    }
}
