//! Other ways to shard than by the hash of one column, and finding a row without its key.

mod compound;
mod ids;
mod indexes;
mod parity;
mod ranges;
mod reshard;
mod salts;

use tokio_postgres::Client;

use crate::moves::{assert_clean, assert_same};
use crate::support::*;

/// How many machines the statement goes to.
async fn machines(client: &Client, sql: &str) -> usize {
    rows(client, &format!("EXPLAIN (ROUTE) {sql}")).await[0].split('|').nth(1).unwrap().parse().unwrap()
}

/// Each condition must select what it does in Postgres, from this many machines.
async fn assert_reach(cluster: &Cluster, table: &str, cases: &[(&str, usize)]) {
    let proxy = cluster.proxy().await;
    for (condition, expected) in cases {
        let sql = format!("SELECT count(*) FROM {table} WHERE {condition}");
        assert_eq!(machines(&proxy, &sql).await, *expected, "{sql}");
        assert_same(cluster, &[&sql]).await;
    }
}

async fn counts(cluster: &Cluster, rows: &str) -> Vec<usize> {
    cluster
        .on_machines(&format!("SELECT count(*) FROM {rows}"))
        .await
        .iter()
        .map(|count| count.parse().unwrap())
        .collect()
}
