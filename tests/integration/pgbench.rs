//! pgbench, unchanged, with its four tables sharded.

use crate::fixtures::*;
use crate::support::*;

const TABLES: [(&str, &str, &str); 4] = [
    ("pgbench_accounts", "aid", "abalance"),
    ("pgbench_tellers", "tid", "tbalance"),
    ("pgbench_branches", "bid", "bbalance"),
    ("pgbench_history", "aid", "delta"),
];

#[tokio::test]
async fn it_runs_without_io_uring_and_with_busy_polling() {
    for setting in ["io_uring = false", "busy_poll = true"] {
        let rule = "[[tables]]\nname = \"pgbench_accounts\"\nkey = \"aid\"";
        let cluster = Cluster::builder().setting(setting).config(rule).start().await;
        cluster.proxy_login().pgbench("-i -q -I dtgp").await;
        assert!(cluster.proxy_login().pgbench("-n -N -c 4 -t 25").await.contains("processed: 100/100"), "{setting}");
    }
}

#[tokio::test]
async fn initializes_and_runs_in_every_mode() {
    let rule = |(table, key, _)| format!("[[tables]]\nname = \"{table}\"\nkey = \"{key}\"\n");
    let cluster = Cluster::builder().config(&TABLES.map(rule).concat()).start().await;
    let (login, client) = (cluster.proxy_login(), cluster.proxy().await);
    // The second run drops the tables, and the rules must outlive them.
    for _ in 0..2 {
        login.pgbench("--initialize --quiet").await;
        assert_eq!(value(&client, "SELECT count(*) FROM pgbench_accounts").await, "100000");
    }
    for mode in ["simple", "extended", "prepared"] {
        // The first run vacuums and empties the history, as pgbench does by default.
        let vacuum = if mode == "simple" { "" } else { " --no-vacuum" };
        for script in [format!("tpcb-like{vacuum}"), "select-only --no-vacuum".into()] {
            let report = login.pgbench(&format!("-c 4 -j 2 -t 50 -M {mode} -b {script}")).await;
            assert!(report.contains("actually processed: 200/200"), "{report}");
        }
    }
    assert_eq!(value(&client, "SELECT count(*) FROM pgbench_history").await, "600");
    let mut sums = Vec::new();
    for (table, _, amount) in TABLES {
        sums.push(value(&client, &format!("SELECT sum({amount}) FROM {table}")).await);
    }
    assert!(sums.iter().all(|sum| *sum == sums[0]), "{sums:?}");
    assert_placed(&cluster, "pgbench_accounts", "aid").await;
    assert_placed(&cluster, "pgbench_history", "aid").await;
}
