//! A statement or a command acts on the whole database, or is refused.

mod code;
mod operations;
mod roles;
mod statements;
mod times;
mod values;

use tokio_postgres::Client;

use crate::support::*;

async fn assert_refused(client: &Client, sql: &str, cause: &str) {
    let error = failure(client, sql).await;
    assert!(error.code().code() == "0A000" && error.message().contains(cause), "{sql}\ngave {error:?}");
}

/// Each must give the oracle's rows, in one session on each side.
async fn assert_same(cluster: &Cluster, statements: &[&str]) {
    let (proxy, oracle) = (cluster.proxy().await, cluster.oracle().await);
    for sql in statements {
        assert_eq!(rows(&proxy, sql).await, rows(&oracle, sql).await, "{sql}");
    }
}

/// Keys 1 to 40 in `items`.
async fn with_items(builder: Builder) -> Cluster {
    let cluster = builder.start().await;
    cluster.sharded("items", "k", "k bigint, n int").await;
    cluster.both("INSERT INTO items SELECT g, g FROM generate_series(1, 40) g").await;
    cluster
}
