//! What schema `keyway` enforces on the machines, and how a proxy sets it up and finds it again.

mod access;
mod constraints;
mod reference;
mod rules;
mod scope;
mod sequences;
mod startup;
mod status;

use tokio_postgres::Client;

use crate::support::{Cluster, failure, run};

/// A cluster, with a session of an admin who is no superuser. There is also a user `visitor`.
async fn as_owner() -> (Cluster, Client) {
    let cluster = Cluster::builder().user("steward", "admin = true").user("visitor", "").start().await;
    run(&cluster.proxy().await, "GRANT ALL ON SCHEMA public TO steward").await;
    let owner = cluster.proxy_login().user("steward").connect().await;
    (cluster, owner)
}

/// Runs each statement as a transaction of its own.
async fn run_each(client: &Client, statements: &[&str]) {
    for statement in statements {
        run(client, statement).await;
    }
}

async fn assert_refused(client: &Client, sql: &str) {
    let error = failure(client, sql).await;
    assert_eq!(error.code().code(), "0A000", "{sql}\ngave {error}");
    assert!(error.hint().is_some(), "{sql}\ngave no hint");
}
