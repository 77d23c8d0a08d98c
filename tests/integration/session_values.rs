//! A transaction on several machines behaves as one on a single Postgres.

use std::collections::HashSet;

use crate::fixtures::*;
use crate::support::*;

const CLOCKS: &str = "now(), pg_catalog.now(), transaction_timestamp(), CURRENT_TIMESTAMP, current_timestamp(3), \
    current_date, current_time, current_time(1), localtime, localtime(2), localtimestamp, LOCALTIMESTAMP(0)";

fn assert_one_value(rows: Vec<String>, count: usize) {
    assert_eq!((rows.len(), rows.iter().collect::<HashSet<_>>().len()), (count, 1), "{rows:?}");
}

#[tokio::test]
async fn a_transaction_has_one_time() {
    let (cluster, keys) = items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    let on = |id: i64| format!("SELECT {CLOCKS} FROM items WHERE id = {id}");
    let all = format!("SELECT {CLOCKS} FROM items WHERE id IN ({})", list(keys, |id| id.to_string()));
    let [a, b, c, d] = keys.map(on);
    run(&client, "SET DateStyle = German; SET TIME ZONE 'Asia/Kolkata'").await;
    let savepoint = format!("BEGIN; {c}; SAVEPOINT s; {a}; ROLLBACK TO s; {a}; {b}; {d}; SELECT {CLOCKS}; {all}; END");
    assert_one_value(rows(&client, &savepoint).await, 10);
    assert_one_value(rows(&client, &all).await, 4);
    assert_one_value(rows(&client, &format!("BEGIN; {b}; DECLARE c CURSOR FOR {c}; FETCH c; END")).await, 2);
    assert_one_value(
        rows(&client, &format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {d}; {a}; END")).await,
        2,
    );
    let restarted = format!("BEGIN; SET LOCAL keyway.consistent_reads = on; {b}; SELECT FROM items LIMIT 0; {b}; END");
    assert_one_value(rows(&client, &restarted).await, 2);

    let stamped = list(101..121, |id| format!("({id}, now())"));
    assert_one_value(rows(&client, &format!("INSERT INTO items VALUES {stamped} RETURNING note")).await, 20);
    run(&client, "UPDATE items SET note = current_timestamp").await;
    assert_eq!(value(&client, "SELECT count(DISTINCT note), bool_and(note <> now()::text) FROM items").await, "1|t");

    let prepared = client.prepare("SELECT now()::text FROM items WHERE id = $1").await.unwrap();
    let mut times = Vec::new();
    for _ in 0..2 {
        run(&client, "BEGIN").await;
        let mut seen: Vec<String> = Vec::new();
        for id in keys {
            seen.push(client.query_one(&prepared, &[&id]).await.unwrap().get(0));
        }
        run(&client, "COMMIT").await;
        times.push(seen[0].clone());
        assert_one_value(seen, 4);
    }
    assert_ne!(times[0], times[1]);

    // Names and types stay.
    let none = format!("SELECT {CLOCKS}, id AS current_date FROM items WHERE note = ''");
    let grouped = "SELECT current_date - current_date, count(*) FROM items WHERE id < 50 GROUP BY 1 ORDER BY now()";
    cluster.same(Script::queries([&none, grouped]).statement(&none, &[]).sync()).await;
}

#[tokio::test]
async fn modes_and_local_settings_hold_on_every_machine() {
    let (cluster, keys) = empty_items(Cluster::builder()).await;
    let [a, b, c, d] = keys.map(insert);
    const READ_ONLY: &str = "SET TRANSACTION READ ONLY";
    let shown = "SELECT DISTINCT current_setting('transaction_isolation'), current_setting('transaction_read_only'), \
        current_setting('work_mem') FROM items";
    let cases: [(&[&str], usize); 9] = [
        (&[READ_ONLY, "SAVEPOINT s", &b, "ROLLBACK TO s", &c, "ROLLBACK TO s"], 0),
        (&[&a, &b, READ_ONLY, shown], 2),
        (&[&b, &c, "SET transaction_read_only = on", "SAVEPOINT s", &d, "ROLLBACK TO s"], 2),
        (&[&b, &c, "SAVEPOINT s", "SAVEPOINT s", READ_ONLY, shown], 2),
        (&[&a, "SAVEPOINT s", READ_ONLY, "RELEASE s", &b], 2),
        (&[&a, "SAVEPOINT s", READ_ONLY, "ROLLBACK TO s", &b], 2),
        (&[&a, &b, READ_ONLY, &c], 0),
        (&["SET transaction_isolation = 'repeatable read'", &c, "SET LOCAL work_mem = '7MB'", &a, shown], 2),
        (&["SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", &c, "SELECT 1"], 1),
    ];
    for (steps, kept) in cases {
        let script = Script::queries([&["BEGIN"], steps, &["COMMIT", "DELETE FROM items"]].concat());
        assert_eq!(lines(&cluster.same(script).await, "Complete").last().unwrap(), &format!("DELETE {kept}"));
    }
    let client = cluster.proxy().await;
    for serializable in
        ["BEGIN; SET transaction_isolation = serializable", "SET default_transaction_isolation = serializable"]
    {
        run(&client, serializable).await;
        assert_eq!(sqlstate(&client, ALL_ITEMS).await, "0A000");
        run(&client, "ROLLBACK").await;
    }
}

#[tokio::test]
async fn a_notification_is_sent_once_and_only_on_commit() {
    let cluster = Cluster::new().await;
    cluster.sharded("items", "id", "id bigint UNIQUE DEFERRABLE INITIALLY DEFERRED, note text").await;
    let [a, b, c, d] = cluster.keys().await.map(insert);
    let (client, mut listener) = (cluster.proxy().await, cluster.machine_login(0).raw().await);
    listener.query("LISTEN news").await;
    run(&client, &format!("BEGIN; {b}; NOTIFY news, 'rolled back'; {c}; ROLLBACK")).await;
    assert_eq!(sqlstate(&client, &format!("NOTIFY news, 'failed'; {b}; {c}; {c}")).await, "23505");
    run(&client, &format!("BEGIN; {b}; NOTIFY news, 'home only notified'; {c}; COMMIT")).await;
    run(&client, &format!("BEGIN; {d}; SELECT pg_notify('news', 'home wrote'); {a}; COMMIT")).await;
    let heard = listener.query("SELECT 1").await.into_iter().chain(listener.query("SELECT 1").await);
    let heard: Vec<String> = heard.filter(|line| line.contains("news")).collect();
    assert!(
        matches!(&heard[..], [first, second] if first.contains("only notified") && second.contains("wrote")),
        "{heard:?}"
    );
}
