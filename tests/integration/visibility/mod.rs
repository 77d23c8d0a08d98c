//! Concurrent sessions get what one Postgres would give them.

mod commits;
mod key_changes;
mod locks;
mod roles;
mod seen;
mod snapshots;

use std::fmt::Debug;

use tokio::task::JoinHandle;
use tokio_postgres::Client;

use crate::fixtures::list;
use crate::moves::{Paused, assert_clean};
use crate::support::*;

const TOTAL: &str = "SELECT sum(n) FROM accounts";
const WAITING: &str = "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid) \
    WHERE NOT granted AND datname = current_database()";
const GATE_HOLDS: &str = "keyway_gate_holds_total";

fn add(key: i64, amount: i32) -> String {
    format!("UPDATE accounts SET n = n + {amount} WHERE id = {key}")
}

fn read(key: i64) -> String {
    format!("SELECT n FROM accounts WHERE id = {key}")
}

/// Two proxies, and an empty account on each machine, whose `name` is the machine's number.
/// Commits are paused in the `near` proxy, and looked at through the `far` one.
struct Stage {
    cluster: Cluster,
    far: Proxy,
    keys: [i64; 4],
}

/// A commit that has stopped at a pause point. Recovery leaves it alone.
struct Stopped<'a> {
    stage: &'a Stage,
    point: &'static str,
    told: JoinHandle<Told>,
}

impl Stage {
    async fn new(builder: Builder) -> Self {
        let cluster = builder.start().await;
        cluster.sharded("accounts", "id", "id int8 PRIMARY KEY, n int DEFAULT 0, name int").await;
        cluster.both("GRANT ALL ON accounts TO PUBLIC").await;
        let stage = Self { far: cluster.another_proxy(&[]).await, keys: cluster.keys().await, cluster };
        stage.proxies().iter().for_each(|proxy| proxy.pauses.switch_off("recovery"));
        stage.reset().await;
        stage
    }

    fn proxies(&self) -> [&Proxy; 2] {
        [&self.cluster.server, &self.far]
    }

    async fn reset(&self) {
        let accounts = list(self.keys.iter().enumerate(), |(name, key)| format!("({key}, 0, {name})"));
        run(&self.near().await, &format!("DELETE FROM accounts; INSERT INTO accounts VALUES {accounts}")).await;
    }

    /// Plays a scene, and plays it again while the third account is being moved to the fourth machine.
    async fn still_and_moving(&self, scene: impl AsyncFn()) {
        scene().await;
        self.reset().await;
        let shard = value(&self.near().await, &format!("SELECT keyway.shard_of('accounts', {})", self.keys[2])).await;
        let moving = Paused::at(&self.cluster, &shard, "m4", "move-following").await;
        scene().await;
        let all = "SELECT * FROM accounts ORDER BY id";
        let before = rows(&self.far().await, all).await;
        moving.finish("move-following").await;
        assert_eq!(rows(&self.far().await, all).await, before);
        assert_clean(&self.cluster).await;
    }

    async fn near(&self) -> Client {
        self.cluster.proxy().await
    }

    async fn far(&self) -> Client {
        self.far.login().connect().await
    }

    /// Moves one unit from the second account to the third.
    fn transfer(&self) -> String {
        format!("{}; {}", add(self.keys[1], -1), add(self.keys[2], 1))
    }

    async fn stop_at(&self, point: &'static str, sql: &str) -> Stopped<'_> {
        let (client, pauses) = (self.near().await, &self.cluster.server.pauses);
        run(&client, &format!("BEGIN; {sql}")).await;
        pauses.arm(point);
        let told = tokio::spawn(async move { Told::by(&client.batch_execute("COMMIT").await) });
        pauses.reached(point).await;
        Stopped { stage: self, point, told }
    }

    /// Leaves it committed on its first machine, and prepared on the others.
    async fn half_commit(&self, sql: &str) -> Stopped<'_> {
        self.stop_at("commit-decided", sql).await
    }

    /// Runs `work`, which must come to wait, then `unblock`, and gives what `work` then gives.
    async fn blocked<T: Debug>(&self, work: impl Future<Output = T>, unblock: impl Future<Output = ()>) -> T {
        let (mut work, holds) = (std::pin::pin!(work), self.far.metric(GATE_HOLDS).await);
        // A statement that finds a commit in doubt asks for the gates again and again.
        let waits = async || {
            self.cluster.on_machines(WAITING).await != ["0"; 4] || self.far.metric(GATE_HOLDS).await > holds + 8.0
        };
        tokio::select! {
            early = &mut work => panic!("it didn't wait, and gave {early:?}"),
            () = wait_until("it waits", waits) => {}
        }
        tokio::join!(work, unblock).0
    }
}

impl Stopped<'_> {
    async fn resume(self) -> Told {
        self.stage.cluster.server.pauses.release(self.point);
        self.told.await.unwrap()
    }

    async fn go_on_to(self, point: &'static str) -> Self {
        let pauses = &self.stage.cluster.server.pauses;
        pauses.arm(point);
        pauses.release(self.point);
        pauses.reached(point).await;
        Self { point, ..self }
    }

    async fn finish(self) {
        assert_eq!(self.resume().await, Told::Committed);
    }

    /// `work` must wait for the commit, which then ends.
    async fn holds_up<T: Debug>(self, work: impl Future<Output = T>) -> T {
        self.stage.blocked(work, self.finish()).await
    }
}
