//! Giving tables that have rows other rules.

use nix::sys::signal::Signal;

use super::*;

const ALL: &str = "SELECT tenant, n, total FROM totals ORDER BY 1, 2";

/// Plain tables, of 200 orders with a line each.
async fn with_orders() -> Cluster {
    let cluster = Cluster::new().await;
    cluster
        .both(
            "CREATE TABLE orders (id serial PRIMARY KEY, tenant int NOT NULL, n int, twice int GENERATED ALWAYS AS (2 * n) STORED);
             CREATE TABLE lines (order_id int REFERENCES orders, tenant int, total int);
             CREATE VIEW totals AS SELECT o.tenant, n, total FROM orders o LEFT JOIN lines ON order_id = id;
             INSERT INTO orders (tenant, n) SELECT n % 20, n FROM generate_series(1, 200) n;
             INSERT INTO lines SELECT id, tenant, twice FROM orders",
        )
        .await;
    cluster
}

fn spawn(cluster: &Cluster, arguments: &[&str], pauses: &Pauses) -> Process {
    let Login { port, user, password, database } = cluster.proxy_login();
    let url = format!("postgres://{user}:{password}@127.0.0.1:{port}/{database}");
    cluster.spawn(&[&["reshard", "--proxy", &url], arguments].concat(), &[pauses.env()])
}

/// Gives whether it succeeded, and what it said.
async fn reshard(cluster: &Cluster, arguments: &[&str]) -> (bool, String) {
    let pauses = Pauses::create();
    let mut process = spawn(cluster, arguments, &pauses);
    (process.wait().await.success(), process.output())
}

#[tokio::test]
async fn plain_tables_are_sharded_and_then_get_other_keys() {
    let cluster = with_orders().await;
    let by_tenant = "SELECT keyway.shard_table('orders', 'tenant'), keyway.shard_table('lines', 'tenant'), keyway.colocate_references('lines')";
    let by_range =
        "SELECT keyway.range_table('orders', 'id', '{100}'), keyway.range_table('lines', 'order_id', '{100}')";
    let (succeeded, said) = reshard(&cluster, &["orders=tenant", "lines=tenant"]).await;
    assert!(!succeeded && said.contains("colocate_references"), "{said}");
    cluster.both("INSERT INTO lines VALUES (1, 2, -1)").await;
    let (succeeded, said) = reshard(&cluster, &["orders", "--rules", by_tenant]).await;
    assert!(!succeeded && said.contains("lines_order_id_fkey"), "{said}");
    cluster.both("DELETE FROM lines WHERE total = -1").await;
    assert_eq!(counts(&cluster, "orders").await, [200, 0, 0, 0]);

    for (arguments, condition, used) in [
        (&["orders", "--rules", by_tenant][..], "tenant = 7", 4),
        (&["orders=id", "lines=order_id"], "id = 7", 4),
        (&["orders", "--rules", by_range], "id < 50", 2),
    ] {
        let (succeeded, said) = reshard(&cluster, arguments).await;
        assert!(succeeded && said.contains("Placed public.lines: 200 rows."), "{said}");
        assert_eq!(counts(&cluster, "lines").await.iter().filter(|&&count| count > 0).count(), used);
        assert_reach(&cluster, "orders", &[(condition, 1)]).await;
        cluster.both("INSERT INTO orders (tenant, n) SELECT 3, -n FROM generate_series(1, 8) n").await;
        assert_same(&cluster, &[ALL, "SELECT count(DISTINCT id) FROM orders"]).await;
    }
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn statements_wait_and_are_routed_afresh_and_a_kill_changes_nothing() {
    let cluster = with_orders().await;
    cluster.both("CREATE TABLE other (n int)").await;
    let second = cluster.another_proxy(&[]).await;
    let (older, waiting, free) = (cluster.proxy().await, second.login().connect().await, cluster.proxy().await);
    let (arguments, mut held) = (["orders=id", "lines=order_id"], 0.0);
    for is_killed in [true, false] {
        let pauses = Pauses::create();
        pauses.arm("reshard-committing");
        run(&older, "BEGIN; INSERT INTO other VALUES (1)").await;
        let mut process = spawn(&cluster, &arguments, &pauses);
        // A transaction that began before the hold may still use the tables, and is waited for.
        eventually(&cluster.machine(0).await, "SELECT count(*) FROM keyway.held_table", "2").await;
        run(&older, "UPDATE lines SET total = total + 1; COMMIT").await;
        run(&cluster.oracle().await, "UPDATE lines SET total = total + 1").await;
        pauses.reached("reshard-committing").await;
        let end = async {
            wait_until("it is held", async || second.metric("keyway_held_statements_total").await > held).await;
            run(&free, "INSERT INTO other VALUES (2)").await;
            if is_killed {
                process.signal(Signal::SIGKILL)
            } else {
                pauses.release("reshard-committing")
            }
            assert_eq!(process.wait().await.success(), !is_killed, "{}", process.output());
            // Spares the test the wait for the hold to run out.
            run(&cluster.machine(0).await, "UPDATE keyway.held_table SET since = since - interval '10 s'").await;
        };
        assert_eq!(tokio::join!(value(&waiting, "SELECT count(*) FROM totals"), end).0, "200");
        held = second.metric("keyway_held_statements_total").await;
        assert_eq!(counts(&cluster, "orders").await[0] == 200, is_killed);
    }
    assert_same(&cluster, &[ALL]).await;
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn a_proxy_that_is_stopped_throughout_does_not_answer_by_the_old_rule() {
    let cluster = with_orders().await;
    let mut second = cluster.another_proxy(&[]).await;
    let client = second.login().connect().await;
    run(&client, ALL).await;
    second.process.signal(Signal::SIGSTOP);
    let change = async {
        let (succeeded, said) = reshard(&cluster, &["orders=id", "lines=order_id"]).await;
        second.process.signal(Signal::SIGCONT);
        assert!(succeeded, "{said}");
    };
    let (answer, ()) = tokio::join!(client.query_one("SELECT count(*) FROM orders", &[]), change);
    assert!(answer.ok().is_none_or(|row| row.get::<_, i64>(0) == 200));
    eventually(&client, "SELECT count(*) FROM orders", "200").await;
}
