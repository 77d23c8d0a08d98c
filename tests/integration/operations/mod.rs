//! Running a cluster: watching it, limiting it, reloading it, and losing parts of it.

mod activity;
mod failover;
mod hot_spots;
mod monitoring;
mod replicas;
mod restore;
mod tools;
mod upkeep;

use crate::support::*;

/// The views follow at once.
const QUICK_REPORTS: &str = "[activity]\ninterval = \"100ms\"";

fn note(id: i64) -> String {
    format!("SELECT note FROM items WHERE id = {id}")
}

/// Runs `keyway bench`, which must succeed, and gives its report.
async fn bench(cluster: &Cluster, urls: &[String], options: &str) -> serde_json::Value {
    let mut arguments = vec!["bench", "--json"];
    arguments.extend(urls.iter().flat_map(|url| ["--url", url]).chain(options.split(' ')));
    cluster.succeed(&arguments).await.json()
}
