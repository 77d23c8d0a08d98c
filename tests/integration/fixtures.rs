//! A table and some checks that many tests share.

use tokio_postgres::Client;

use crate::support::*;

pub const ALL_ITEMS: &str = "SELECT * FROM items ORDER BY id";

/// A cluster with the empty sharded table `items`, and a key for each machine.
pub async fn empty_items(builder: Builder) -> (Cluster, [i64; 4]) {
    let cluster = builder.start().await;
    cluster.sharded("items", "id", "id bigint PRIMARY KEY, note text").await;
    let keys = cluster.keys().await;
    (cluster, keys)
}

/// The same, with the rows `(1, 'n1')` to `(100, 'n100')`, which include the keys.
pub async fn items(builder: Builder) -> (Cluster, [i64; 4]) {
    let (cluster, keys) = empty_items(builder).await;
    cluster.both(&format!("INSERT INTO items VALUES {}", list(1..=100, |id| format!("({id}, 'n{id}')")))).await;
    (cluster, keys)
}

pub fn list<T>(items: impl IntoIterator<Item = T>, write: impl Fn(T) -> String) -> String {
    items.into_iter().map(write).collect::<Vec<_>>().join(", ")
}

pub fn insert(id: i64) -> String {
    format!("INSERT INTO items VALUES ({id}, 'new')")
}

/// What follows `kind` in the transcript's lines of that kind.
pub fn lines<'a>(transcript: &'a [String], kind: &str) -> Vec<&'a str> {
    transcript.iter().filter_map(|line| line.strip_prefix(kind)?.strip_prefix(' ')).collect()
}

/// Asks the machines themselves whether each of a table's rows is where its integer key belongs.
pub async fn assert_placed(cluster: &Cluster, table: &str, key: &str) {
    let owners = format!("SELECT array_agg(DISTINCT (hashint8extended({key}, 4096) & 4095) / 1024) FROM {table}");
    assert_eq!(cluster.on_machines(&owners).await, ["{0}", "{1}", "{2}", "{3}"]);
}

pub async fn assert_empty(cluster: &Cluster, table: &str) {
    assert_eq!(cluster.on_machines(&format!("SELECT count(*) FROM {table}")).await, ["0"; 4]);
}

/// Waits until no machine runs a statement on `items`, or has a transaction that touched it, prepared or not.
pub async fn wait_until_quiet(cluster: &Cluster) {
    for index in 0..cluster.machines.count {
        eventually(&cluster.machine(index).await, &locks_on_items("true"), "0").await;
    }
}

/// Counts locks, leaving out the asker's and autovacuum's.
fn locks_on_items(condition: &str) -> String {
    format!(
        "SELECT count(*) FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid) \
         WHERE relation = 'items'::regclass AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
         AND pid IS DISTINCT FROM pg_backend_pid() AND backend_type IS DISTINCT FROM 'autovacuum worker' AND {condition}"
    )
}

/// Holds up every statement on `items` on one machine.
pub struct Roadblock(Client);

impl Roadblock {
    pub async fn on(cluster: &Cluster, machine: usize) -> Self {
        let client = cluster.machine(machine).await;
        run(&client, "BEGIN; LOCK items").await;
        Self(client)
    }

    pub async fn wait_for_queue(&self, length: usize) {
        eventually(&self.0, &locks_on_items("NOT granted"), &length.to_string()).await;
    }

    pub async fn lift(self) {
        run(&self.0, "ROLLBACK").await;
    }
}
