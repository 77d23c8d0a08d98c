//! Adding, draining and removing machines, and rebalancing.

mod add;
mod home;
mod rebalance;
mod restarts;
mod sequences;

use crate::support::{Cluster, Login};

/// A database that doesn't exist yet, on home's server.
fn spare(cluster: &Cluster, name: &str) -> Login {
    cluster.machines.login(0).database(&format!("{}_{name}", cluster.database))
}

async fn assert_fails(cluster: &Cluster, arguments: &[&str], reason: &str) {
    let finished = cluster.command(arguments).await;
    let output = finished.output();
    assert!(!finished.status.success() && output.contains(reason), "{arguments:?} should say {reason:?}:\n{output}");
}

async fn add(cluster: &Cluster, name: &str) -> Login {
    let login = spare(cluster, name);
    cluster.succeed(&["machine", "add", name, &login.url()]).await;
    login
}
