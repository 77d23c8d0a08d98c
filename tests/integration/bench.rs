//! `keyway bench`, against a cluster and against plain Postgres.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::*;

const SMALL: [&str; 7] = ["bench", "--users", "300", "--clients", "4", "--duration", "1s"];

fn count(figures: &Value, name: &str) -> u64 {
    figures[name].as_u64().unwrap_or_else(|| panic!("no {name} in {figures}"))
}

fn completed(report: &Value, operation: &str) -> u64 {
    let found = report["operations"].as_array().unwrap().iter().find(|figures| figures["name"] == operation);
    found.map_or(0, |figures| count(figures, "completed"))
}

#[tokio::test]
async fn its_counts_are_the_rows_that_it_leaves() {
    let (cluster, folder) = (Cluster::new().await, Scratch::create());
    let page = folder.path().join("report.html");
    for (login, machines) in [(cluster.proxy_login(), 4), (cluster.oracle_login(), 0)] {
        let more = ["--json", "--mix", "view,history,order,checkout,transfer,report", "--html", page.to_str().unwrap()];
        let finished = cluster.command(&[&SMALL[..], &more, &["--url", &login.url()]].concat()).await;
        assert!(finished.status.success(), "{}", finished.output());
        let (report, client) = (finished.json(), login.connect().await);
        let [orders, checkouts, transfers] = ["order", "checkout", "transfer"].map(|name| completed(&report, name));
        assert!(transfers > 0 && count(&report["total"], "errors") == 0, "{report}");
        assert_eq!(count(&report["check"], "acknowledged"), orders + checkouts + transfers);
        let stored = "SELECT (SELECT count(*) FROM keyway_bench.orders) || ' ' || count(*) FROM keyway_bench.payments";
        assert_eq!(value(&client, stored).await, format!("{} {}", orders + checkouts, checkouts + 2 * transfers));

        let requests: Vec<u64> =
            report["machines"].as_array().unwrap().iter().map(|own| count(own, "requests")).collect();
        let all = count(&report["total"], "completed") + transfers + 3 * completed(&report, "report");
        assert_eq!((requests.len(), requests.iter().sum()), (machines, if machines > 0 { all } else { 0 }));
        let html = std::fs::read_to_string(&page).unwrap();
        assert!(html.matches("<polyline").count() >= 4 && html.contains("none is missing") && !html.contains(PASSWORD));

        assert!(cluster.command(&["bench", "--drop", "--url", &login.url()]).await.status.success());
        assert_eq!(value(&client, "SELECT count(*) FROM pg_namespace WHERE nspname = 'keyway_bench'").await, "0");
    }
    assert_eq!(value(&cluster.proxy().await, "SELECT count(*) FROM keyway.tables").await, "0");
}

#[tokio::test]
async fn a_lost_or_doubled_write_fails_the_run() {
    let cluster = Cluster::new().await;
    let (url, client) = (cluster.oracle_login().url(), cluster.oracle().await);
    let mut bench = cluster.spawn(&[&SMALL[..5], &["--duration", "1h", "--url", &url]].concat(), &[]);
    wait_until("the load runs", async || bench.output().contains("running")).await;
    eventually(&client, "SELECT count(*) > 5 FROM keyway_bench.payments", "t").await;
    run(&client, "DELETE FROM keyway_bench.payments WHERE ctid = (SELECT min(ctid) FROM keyway_bench.payments)").await;
    run(&client, "INSERT INTO keyway_bench.orders SELECT * FROM keyway_bench.orders LIMIT 2").await;
    assert!(!bench.stop(Signal::SIGINT).await.success());
    let output = bench.output();
    assert!(
        output.contains("1 are missing, 2 have rows that they shouldn't") && output.contains("1 balances"),
        "{output}"
    );
}

#[tokio::test]
async fn at_a_fixed_rate_latency_counts_the_wait_for_a_client() {
    let cluster = Cluster::new().await;
    let (url, client) = (cluster.oracle_login().url(), cluster.oracle().await);
    assert!(cluster.command(&[&SMALL[..], &["--url", &url]].concat()).await.status.success());
    let slow =
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.1); RETURN NEW; END';
                CREATE TRIGGER slow BEFORE INSERT ON keyway_bench.orders FOR EACH ROW EXECUTE FUNCTION slow()";
    run(&client, slow).await;
    let paced = ["--clients", "1", "--duration", "1s", "--rate", "100", "--mix", "order", "--json", "--url", &url];
    let report = cluster.command(&[&SMALL[..3], &paced].concat()).await.json();
    // The nth order is due at 10 (n - 1) ms, and can't end before 100 n ms.
    let done = completed(&report, "order");
    assert!(report["total"]["max_ms"].as_f64().unwrap() >= 90.0 * done as f64, "{report}");
    assert!(done > 0 && count(&report, "backlog") > done && count(&report, "backlog") + done <= 100, "{report}");
}

#[tokio::test]
async fn a_bad_url_is_named_without_its_password() {
    for url in ["postgres://app:hunter2@127.0.0.1:99999/shop", "mysql://app:hunter2@127.0.0.1/shop", "app:hunter2"] {
        let mut command = keyway();
        command.args(["bench", "--url", url]);
        let finished = Finished::run(command).await;
        assert!(!finished.status.success() && finished.stderr.contains("URL"), "{}", finished.output());
        assert!(!finished.output().contains("hunter2"), "{}", finished.output());
    }
}
