//! Finding a busy key, making room for it, and limiting it.

use std::time::{Duration, Instant};

use futures::future::join_all;

use super::*;
use crate::fixtures::*;

fn shares(report: &serde_json::Value) -> Vec<f64> {
    report["machines"].as_array().unwrap().iter().map(|own| own["share"].as_f64().unwrap()).collect()
}

/// Runs the load until its report has enough requests for the shares to be sure.
async fn load(cluster: &Cluster, urls: &[String], skew: &str) -> Vec<f64> {
    for seconds in [3, 10, 40] {
        let report =
            bench(cluster, urls, &format!("--users 3000 --clients 8 --mix view --skew {skew} --duration {seconds}s"))
                .await;
        if report["total"]["completed"].as_u64().unwrap() > 6000 {
            return shares(&report);
        }
    }
    panic!("too few requests got through");
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_big_customer_tops_the_list_and_isolating_it_evens_out_the_rest() {
    let cluster = Cluster::builder().config(QUICK_REPORTS).start().await;
    let (second, admin) = (cluster.another_proxy(&[]).await, cluster.proxy().await);
    let urls = [cluster.proxy_login().url(), second.login().url()];
    let shard = value(&admin, "SELECT hashint8extended(1, 4096) & 4095").await;
    let owner = shard.parse::<usize>().unwrap() / 1024;
    let before = load(&cluster, &urls, "hot").await;
    assert!(before[owner] > 0.33, "{before:?}");
    let top = "SELECT key, table_name, shard, share BETWEEN 0.12 AND 0.18 FROM keyway.hot_keys LIMIT 1";
    eventually(&admin, top, &format!("1|users|{shard}|t")).await;
    assert_eq!(value(&admin, "SELECT count(*) FROM keyway.hot_keys").await, "20");
    assert_eq!(value(&admin, &format!("SELECT hot FROM keyway.shard_load WHERE shard = {shard}")).await, "t");

    let alone = (owner + 1) % 4;
    let name = format!("m{}", alone + 1);
    cluster.succeed(&["isolate", "keyway_bench.users", "1", "--to", &name, "--rate", "unlimited"]).await;
    let held = format!("SELECT string_agg(shard::text, ',') FROM keyway.shards WHERE machine = '{name}'");
    assert_eq!(value(&admin, &held).await, shard);
    for (machine, share) in load(&cluster, &urls, "hot").await.into_iter().enumerate() {
        let due = if machine == alone { 0.15 } else { 0.85 / 3.0 };
        assert!((share - due).abs() < 0.04, "m{}: {share}", machine + 1);
    }
    // It stays alone through a rebalance, until that is undone.
    cluster.succeed(&["rebalance", "--rate", "unlimited"]).await;
    assert_eq!(value(&admin, &held).await, shard);
    assert!(cluster.succeed(&["status"]).await.stdout.contains("isolated"));
    cluster.succeed(&["machine", "set", &name, "--active"]).await;
    assert_ne!(cluster.succeed(&["rebalance", "--dry-run", "--json"]).await.json()["moves"], serde_json::json!([]));
    cluster.succeed(&["verify"]).await;
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn rebalancing_by_load_relieves_a_hot_machine() {
    let cluster = Cluster::builder().config(QUICK_REPORTS).start().await;
    let early = cluster.command(&["rebalance", "--by", "load"]).await;
    assert!(!early.status.success() && early.stderr.contains("too few keyed requests"), "{}", early.output());
    let (admin, urls) = (cluster.proxy().await, [cluster.proxy_login().url()]);
    let before = load(&cluster, &urls, "hot:25%").await;
    let hot = before.iter().position(|share| *share > 0.4).unwrap_or_else(|| panic!("{before:?}"));
    eventually(&admin, "SELECT string_agg(machine, ',') FROM keyway.machine_load WHERE hot", &format!("m{}", hot + 1))
        .await;
    assert!(cluster.succeed(&["status"]).await.stdout.contains(" HOT"));
    cluster.succeed(&["rebalance", "--by", "load", "--rate", "unlimited"]).await;
    let after = load(&cluster, &urls, "hot:25%").await;
    assert!(after.iter().all(|share| (0.2..0.31).contains(share)), "{after:?}");
    assert_eq!(value(&admin, "SELECT count(*) FROM keyway.machine_load WHERE hot").await, "0");
}

#[tokio::test]
async fn one_key_waits_for_its_own_places_and_takes_none_from_the_others() {
    let limits = "max_key_concurrency = 2\nmax_concurrency = 3";
    let (cluster, [a, b, c, _]) =
        items(Cluster::builder().user("limited", limits).config("[pool]\nwait_timeout = \"3s\"")).await;
    cluster.both("GRANT ALL ON items TO limited").await;
    let login = cluster.proxy_login().user("limited");
    let clients = join_all((0..5).map(|_| login.connect())).await;
    for holder in &clients[..2] {
        run(holder, &format!("BEGIN; {}", note(a))).await;
    }
    let late = format!("SELECT set_config('app.tenant', '{a}', true); {}", note(a));
    assert!(failure(&clients[2], &late).await.message().contains("max_key_concurrency"));
    // A transaction that has begun is never held up, so it can always give its place back.
    let others = async {
        run(&clients[3], &format!("BEGIN; {}; {}", note(b), note(a))).await;
        assert!(failure(&clients[4], &note(c)).await.message().contains("max_concurrency"));
    };
    let (busy, ()) = tokio::join!(async { failure(&clients[2], &note(a)).await }, others);
    assert!(busy.code().code() == "53400" && busy.message().contains("max_key_concurrency"), "{busy:?}");
    let (waited, ()) = tokio::join!(async { value(&clients[2], &note(a)).await }, run(&clients[0], "COMMIT"));
    assert_eq!(waited, format!("n{a}"));
}

#[tokio::test]
async fn a_rate_delays_one_key_or_one_user_and_nobody_else() {
    let (cluster, [a, ..]) =
        items(Cluster::builder().user("by_key", "max_key_rate = 20").user("by_user", "max_rate = 20")).await;
    cluster.both("GRANT ALL ON items TO by_key, by_user").await;
    let delayed = async |limit: &str| {
        cluster
            .server
            .metric(&format!("keyway_throttled_statements_total{{limit=\"{limit}\",outcome=\"delayed\"}}"))
            .await
    };
    let time = async |user: &str, keys: Vec<i64>| {
        let (client, start) = (cluster.proxy_login().user(user).connect().await, Instant::now());
        for key in keys {
            run(&client, &note(key)).await;
        }
        start.elapsed()
    };
    time("by_key", (1..=100).collect()).await;
    time(SUPERUSER, vec![a; 100]).await;
    assert_eq!([delayed("max_key_rate").await, delayed("max_rate").await], [0.0, 0.0]);
    // A second's worth goes at once, and the rest at the rate.
    assert!(time("by_key", vec![a; 40]).await >= Duration::from_secs(1));
    assert!(time("by_user", (1..=40).collect()).await >= Duration::from_secs(1));
}
