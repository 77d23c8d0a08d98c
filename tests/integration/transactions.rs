//! Transactions and savepoints that grow to more machines as they go.

use crate::fixtures::*;
use crate::support::*;

#[tokio::test]
async fn a_transaction_sees_its_own_work_and_ends_everywhere() {
    let (cluster, keys) = empty_items(Cluster::builder()).await;
    let (client, other) = (cluster.proxy().await, cluster.proxy().await);
    for (ending, kept) in [("ROLLBACK", "0"), ("COMMIT", "4")] {
        run(&client, "BEGIN").await;
        for id in keys {
            run(&client, &insert(id)).await;
        }
        assert_eq!(value(&client, "SELECT count(*) FROM items").await, "4");
        assert_eq!(value(&other, "SELECT count(*) FROM items").await, "0");
        run(&client, ending).await;
        assert_eq!(value(&other, "SELECT count(*) FROM items").await, kept);
    }
    assert_placed(&cluster, "items", "id").await;
    wait_until_quiet(&cluster).await;
}

#[tokio::test]
async fn an_error_on_one_machine_fails_the_transaction_on_all() {
    let (cluster, keys) = empty_items(Cluster::builder()).await;
    let [a, b, c, _] = keys.map(insert);
    let script =
        Script::queries(["BEGIN", &a, &b, &b, &c, ALL_ITEMS, "SELECT 1", "SAVEPOINT s", "SET work_mem = '9MB'"]);
    let transcript = cluster.same(script.statement(&c, &[]).sync().query("COMMIT")).await;
    assert_eq!(lines(&transcript, "Error"), ["23505", "25P02", "25P02", "25P02", "25P02", "25P02", "25P02"]);
    assert_eq!(lines(&transcript, "Complete").last(), Some(&"ROLLBACK"));
    assert_empty(&cluster, "items").await;
}

#[tokio::test]
async fn savepoints_span_machines_that_join_later() {
    let (cluster, keys) = empty_items(Cluster::builder()).await;
    let [a, b, c, d] = keys.map(insert);
    let cases: [(&[&str], usize); 6] = [
        (&[&a, "SAVEPOINT s", &b, &c, "ROLLBACK TO s", &d], 2),
        (&["SAVEPOINT s", &b, "SAVEPOINT t", &c, &c, &d, "ROLLBACK TO t", &d, "RELEASE s"], 2),
        (&["SAVEPOINT s", &a, "SAVEPOINT s", &b, "RELEASE s", &c, "ROLLBACK TO s", &d, "ROLLBACK TO s", &b], 1),
        (&[&b, "SAVEPOINT \"S;\"", "SAVEPOINT S", &c, "ROLLBACK TO SAVEPOINT \"S;\"", &d], 2),
        (&[&a, "SAVEPOINT s", &b, "RELEASE s", "ROLLBACK TO s"], 0),
        (&[&a, "SAVEPOINT s", "SELEC", "RELEASE s", "ROLLBACK TO s", &d], 2),
    ];
    for (steps, kept) in cases {
        let script = Script::queries([&["BEGIN"], steps, &["COMMIT", ALL_ITEMS, "DELETE FROM items"]].concat());
        assert_eq!(lines(&cluster.same(script).await, "Row").len(), kept, "{steps:?}");
    }
    let outside = cluster.same(Script::queries(["SAVEPOINT s", "RELEASE s", "ROLLBACK TO s"])).await;
    assert_eq!(lines(&outside, "Error"), ["25P01"; 3]);
}

#[tokio::test]
async fn transaction_modes_reach_machines_that_join_later() {
    let (cluster, [a, b, c, _]) = items(Cluster::builder()).await;
    let delete = |id| format!("DELETE FROM items WHERE id = {id}");
    let level = |id| format!("SELECT current_setting('transaction_isolation') FROM items WHERE id = {id}");
    let script = Script::queries(["BEGIN READ ONLY", &level(a), &delete(b), "ROLLBACK"]);
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["25006"]);
    let script = Script::queries(["BEGIN", "SET TRANSACTION READ ONLY", &delete(c), "ROLLBACK AND CHAIN", "ROLLBACK"]);
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["25006"]);
    let script = Script::queries(["START TRANSACTION ISOLATION LEVEL REPEATABLE READ", &level(b), "COMMIT AND CHAIN"]);
    let transcript = cluster.same(script.query(&level(c)).query("END").query(&level(c))).await;
    assert_eq!(lines(&transcript, "Row"), ["repeatable read", "repeatable read", "read committed"]);
}

#[tokio::test]
async fn serializable_stays_on_one_machine() {
    let (cluster, [a, b, ..]) = empty_items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    run(&client, &format!("BEGIN ISOLATION LEVEL SERIALIZABLE; {}", insert(b))).await;
    assert_eq!(sqlstate(&client, &insert(a)).await, "0A000");
    assert_eq!(sqlstate(&client, "SELECT 1").await, "25P02");
    run(&client, "COMMIT").await;
    assert_empty(&cluster, "items").await;
}

/// Each machine takes its turn at failing, so the decider is among them whichever it is.
#[tokio::test]
async fn a_deferred_constraint_that_fails_on_one_machine_undoes_the_rest() {
    let cluster = Cluster::new().await;
    cluster.sharded("items", "id", "id bigint UNIQUE DEFERRABLE INITIALLY DEFERRED, note text").await;
    let keys: [_; 4] = cluster.keys().await;
    for twice in keys {
        let ids = [&keys[..], &[twice]].concat();
        let each = ids.iter().map(|id| insert(*id));
        let explicit = Script::queries(["BEGIN".into()].into_iter().chain(each).chain(["COMMIT".into()]));
        let one_statement = format!("INSERT INTO items VALUES {}", list(&ids, |id| format!("({id})")));
        let batch = ids.iter().fold(Script::new(), |script, id| script.statement(&insert(*id), &[])).sync();
        for script in [explicit, Script::queries([one_statement]), batch] {
            assert!(cluster.same(script).await.ends_with(&["Error 23505".into(), "Ready I".into()]));
        }
    }
    assert_empty(&cluster, "items").await;
    wait_until_quiet(&cluster).await;
}

#[tokio::test]
async fn a_client_that_vanishes_in_a_transaction_leaves_nothing() {
    let (cluster, keys) = empty_items(Cluster::builder().one_connection()).await;
    let mut client = cluster.proxy_login().raw().await;
    let transcript = client.query(&format!("BEGIN; {}", keys.map(insert).join("; "))).await;
    assert_eq!(lines(&transcript, "Ready"), ["T"]);
    drop(client);
    wait_until_quiet(&cluster).await;
    assert_eq!(value(&cluster.proxy().await, "SELECT count(*) FROM items").await, "0");
}

#[tokio::test]
async fn a_query_with_a_syntax_error_commits_nothing_of_an_open_transaction() {
    let (cluster, [a, b, ..]) = empty_items(Cluster::builder()).await;
    for (rest, errors) in [("SELEC 1", 1), ("SELECT 1 +", 1), ("SELECT 1", 0)] {
        let last = format!("{}; COMMIT; {rest}", insert(a));
        let queries = ["BEGIN", &insert(b), &last, "ROLLBACK", ALL_ITEMS];
        assert_eq!(lines(&cluster.same(Script::queries(queries)).await, "Error"), vec!["42601"; errors]);
        for undo in ["ROLLBACK; BEGIN", "ROLLBACK TO s"] {
            let last = format!("{undo}; DELETE FROM items; {last}");
            cluster.same(Script::queries(["BEGIN", "SAVEPOINT s", "SELECT 1 / 0", &last, "ROLLBACK", ALL_ITEMS])).await;
        }
    }
}

#[tokio::test]
async fn a_writer_may_join_after_a_mode_was_set() {
    let (cluster, [a, b, ..]) = empty_items(Cluster::builder()).await;
    for last in ["", "SET TRANSACTION READ ONLY"] {
        let queries = ["BEGIN", &insert(b), "SET transaction_read_only = off", &insert(a), last, "COMMIT"];
        let script = Script::queries(queries).query(ALL_ITEMS).query("DELETE FROM items");
        assert_eq!(lines(&cluster.same(script).await, "Error"), [""; 0]);
    }
}

#[tokio::test]
async fn what_a_read_only_transaction_may_do_on_home_lets_it_commit() {
    let (cluster, [_, b, ..]) = empty_items(Cluster::builder()).await;
    for (first, last) in [
        ("", "DECLARE c CURSOR WITH HOLD FOR SELECT 1"),
        ("CREATE TEMP TABLE mine (n int)", "INSERT INTO mine VALUES (1)"),
    ] {
        let queries = [first, "BEGIN", &insert(b), "SET TRANSACTION READ ONLY", last, "COMMIT", "DELETE FROM items"];
        assert_eq!(lines(&cluster.same(Script::queries(queries)).await, "Error"), [""; 0], "{last}");
    }
}
