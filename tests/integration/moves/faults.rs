//! A fault at each step of a move. Every step has a database of its own, so that they share the waiting.

use std::sync::Arc;

use futures::future::join_all;
use nix::sys::signal::Signal;

use super::*;

const UNFINISHED: &str = "SELECT count(*) FROM keyway.moves WHERE finished_at IS NULL";
const ALL: &str = "SELECT * FROM accounts ORDER BY id";
const RAISE: &str = "UPDATE accounts SET balance = balance + id";

/// Moves of some of the shards from `m2` to `m3` and back, as many at once as a server has slots for.
struct Stages {
    machines: Arc<Machines>,
    clusters: Vec<Cluster>,
}

impl Stages {
    async fn new() -> Self {
        let machines = Machines::private(3).await;
        let mut clusters = Vec::new();
        for _ in 0..STEPS.len() / 2 {
            clusters.push(with_accounts(Cluster::builder().machines(machines.clone())).await);
        }
        Self { machines, clusters }
    }

    /// Has `fault` strike while each cluster's move is at another step, and finds all of them finished.
    async fn strike(&mut self, fault: impl AsyncFn(&Machines, &mut [Cluster], &mut [Paused])) {
        for (steps, to) in STEPS.chunks(self.clusters.len()).zip(["m3", "m2"]) {
            let mut movers = Vec::new();
            for (cluster, step) in self.clusters.iter().zip(steps) {
                cluster.both(RAISE).await;
                // Nobody else may carry a move past its step before the fault.
                cluster.server.pauses.arm("move-recorded");
                movers.push(Paused::start(cluster, "1400-2400", to, step));
            }
            join_all(movers.iter().zip(steps).map(|(mover, step)| mover.reached(step))).await;
            fault(&self.machines, &mut self.clusters, &mut movers).await;
            let check = async |((cluster, mover), step): ((&Cluster, &mut Paused), &&str)| {
                cluster.server.pauses.release("move-recorded");
                mover.release(step);
                eventually(&cluster.machine(0).await, UNFINISHED, "0").await;
                // Only now does a mover that was paused find that its move is over.
                cluster.both(RAISE).await;
                mover.process.signal(Signal::SIGCONT);
                mover.process.wait().await;
                let owners = "SELECT DISTINCT machine FROM keyway.shards WHERE shard BETWEEN 1400 AND 2400";
                assert_eq!(value(&cluster.proxy().await, owners).await, to, "at {step}");
                assert_same(cluster, &[ALL]).await;
                assert_clean(cluster).await;
            };
            join_all(self.clusters.iter().zip(&mut movers).zip(steps).map(check)).await;
        }
    }
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_move_ends_whatever_is_killed_or_paused_at_any_step() {
    let mut stages = Stages::new().await;
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        stages.strike(async |_, _, movers| movers.iter_mut().for_each(|mover| mover.process.signal(signal))).await;
    }
    stages
        .strike(async |_, clusters, _| _ = join_all(clusters.iter_mut().map(|cluster| cluster.server.restart())).await)
        .await;
    // Each of the last two is the source in one direction and the target in the other.
    for machine in 0..3 {
        let crash = async |machines: &Machines, _: &mut [Cluster], _: &mut [Paused]| {
            machines.crash(machine).await;
            machines.start(machine).await;
        };
        stages.strike(crash).await;
    }
}

#[tokio::test]
async fn a_silent_proxy_is_fenced_and_never_reaches_the_old_owner() {
    let cluster = with_accounts(Cluster::builder()).await;
    let [moving, other] = keys_in(&cluster.oracle().await, 1024, 1535).await;
    let [.., far]: [i64; 4] = cluster.keys().await;
    let (mut paused, (cut_off, relays)) = (cluster.another_proxy(&[]).await, cluster.relayed_proxy().await);
    let read = format!("SELECT balance FROM accounts WHERE id = {moving}");
    let write = format!("UPDATE accounts SET balance = -1 WHERE id = {moving}");
    let (writer, reader, partitioned) =
        (paused.login().connect().await, paused.login().connect().await, cut_off.login().connect().await);
    for client in [&reader, &partitioned] {
        run(client, &read).await;
    }
    let mover = Paused::at(&cluster, HALF_OF_M2, "m3", "move-following").await;
    run(&writer, &format!("BEGIN; UPDATE accounts SET balance = -1 WHERE id = {other}")).await;
    paused.process.signal(Signal::SIGSTOP);
    relays[0].refuse();
    mover.go("move-following", "move-flipped").await;
    cluster.both(&format!("UPDATE accounts SET balance = 9 WHERE id = {moving}")).await;

    // It reaches the source, whose guards and rows are still there, but can't learn of the flip.
    for sql in [&read, &write, &format!("SELECT balance FROM accounts WHERE id IN ({moving}, {far})")] {
        assert!(partitioned.simple_query(sql).await.is_err(), "{sql}");
    }
    paused.process.signal(Signal::SIGCONT);
    assert!(writer.simple_query("COMMIT").await.is_err());
    relays[0].heal();
    for client in [&reader, &partitioned] {
        wait_until("the proxy has recovered", async || {
            client.query_one(&read, &[]).await.inspect(|row| assert_eq!(row.get::<_, i64>(0), 9)).is_ok()
        })
        .await;
    }
    mover.finish("move-flipped").await;
    assert_same(&cluster, &[ALL]).await;
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn a_commit_that_is_half_done_moves_whole() {
    let mut cluster = with_accounts(Cluster::builder()).await;
    let ([at_home], [moving]) = (cluster.keys().await, keys_in(&cluster.oracle().await, 1024, 1535).await);
    let mover = Paused::at(&cluster, HALF_OF_M2, "m3", "move-following").await;
    let transfer = format!("UPDATE accounts SET balance = 1 WHERE id IN ({at_home}, {moving})");
    run(&cluster.oracle().await, &transfer).await;
    cluster.server.pauses.switch_off("recovery");
    cluster.server.pauses.arm("commit-decided");
    let client = cluster.proxy().await;
    let committing = tokio::spawn(async move { client.simple_query(&transfer).await });
    cluster.server.pauses.reached("commit-decided").await;
    cluster.server.restart().await;
    assert!(committing.await.unwrap().is_err());

    mover.arm("move-holding");
    mover.release("move-following");
    let home = cluster.machine(0).await;
    eventually(&home, "SELECT fence_epoch > 0 FROM keyway.cluster", "t").await;
    assert!(!mover.is_reached("move-holding"));
    cluster.server.pauses.switch_on("recovery");
    mover.finish("move-holding").await;
    assert_same(&cluster, &[ALL]).await;
}

#[tokio::test]
async fn a_write_that_no_proxy_knows_of_leaves_no_stray_row() {
    let cluster = with_accounts(Cluster::builder()).await;
    let [moving] = keys_in(&cluster.oracle().await, 1024, 1535).await;
    cluster.sharded("notes", "id", "id bigint PRIMARY KEY").await;
    let (mover, abandoned) = (Paused::at(&cluster, HALF_OF_M2, "m3", "move-following").await, cluster.machine(1).await);
    run(&abandoned, &format!("BEGIN; INSERT INTO notes VALUES ({moving})")).await;
    mover.go("move-following", "move-cleaning").await;
    mover.arm("move-cleaned");
    mover.release("move-cleaning");
    let waits = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'SELECT FROM keyway.writers%'";
    eventually(&cluster.machine(1).await, waits, "1").await;
    run(&abandoned, "COMMIT").await;
    mover.finish("move-cleaned").await;
    assert_clean(&cluster).await;
}
