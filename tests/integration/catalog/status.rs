//! `keyway status` and the HTTP endpoints.

use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::{Cluster, Machines, keyway};

/// Whether it succeeded, and what it printed.
async fn status(cluster: &Cluster, options: &[&str]) -> (bool, String) {
    let mut command = Command::from(keyway());
    let output = command.arg("status").arg("--config").arg(cluster.config_path()).args(options).output().await.unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

#[tokio::test]
async fn status_and_health_follow_the_machines() {
    let machines = Machines::private(2).await;
    let cluster = Cluster::builder().machines(machines.clone()).start().await;
    cluster.sharded("orders", "buyer", "buyer int").await;
    let (healthy, text) = status(&cluster, &[]).await;
    assert!(healthy && text.contains("m1 (home)") && text.contains("public.orders"), "{text}");

    machines.crash(1).await;
    let (healthy, text) = status(&cluster, &["--json"]).await;
    let report: Value = serde_json::from_str(&text).unwrap();
    assert!(!healthy);
    assert_eq!([&report["machines"][0]["state"], &report["machines"][1]["state"]], ["up", "down"]);
    assert_eq!(report["machines"][1]["shards"], 2048);
    let orders = json!({"schema": "public", "name": "orders", "kind": "sharded", "key": "buyer", "present": true});
    assert_eq!(report["tables"], json!([orders]));
    assert!(cluster.server.get("/metrics", None).await.contains("keyway_machine_up{machine=\"m2\"} 0"));
    let ready = cluster.server.get("/readyz", None).await;
    assert!(ready.starts_with("HTTP/1.1 200") && ready.ends_with("m1 up\nm2 down\n"), "{ready}");

    machines.crash(0).await;
    assert!(cluster.server.get("/readyz", None).await.starts_with("HTTP/1.1 503"));
    assert!(cluster.server.get("/healthz", None).await.starts_with("HTTP/1.1 200"));
}
