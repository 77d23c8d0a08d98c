//! Cancel requests, and clients that vanish.

use futures::future::join_all;

use crate::fixtures::*;
use crate::support::*;

#[tokio::test]
async fn a_cancel_reaches_every_machine_involved() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let keyed = format!("SELECT * FROM items WHERE id = {b}");
    let mut client = cluster.proxy_login().raw().await;
    // Planning may read the table's definition, so it is done before the table is locked.
    for (sql, machines) in [(&keyed[..], 1..2), ("SELECT id FROM items WHERE note = ''", 0..4)] {
        client.query(sql).await;
        let roadblocks = join_all(machines.map(|machine| Roadblock::on(&cluster, machine))).await;
        client.play(&Script::new().send_query(sql)).await;
        join_all(roadblocks.iter().map(|roadblock| roadblock.wait_for_queue(1))).await;
        client.cancel().await;
        assert!(client.play(&Script::new().until_ready()).await.ends_with(&["Error 57014".into(), "Ready I".into()]));
        for roadblock in roadblocks {
            roadblock.wait_for_queue(0).await;
            roadblock.lift().await;
        }
        assert_eq!(lines(&client.query(ALL_ITEMS).await, "Row").len(), 100);
    }
}

#[tokio::test]
async fn a_cancel_comes_after_the_replies_that_postgres_sends_first() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let sleepers = format!(
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = '{}'",
        cluster.database
    );
    let sides = [(cluster.oracle_login(), cluster.oracle().await), (cluster.proxy_login(), cluster.machine(1).await)];
    for filter in [format!("id = {b}"), format!("id + 0 = {b}")] {
        let sql =
            format!("SELECT pg_sleep(CASE WHEN n > 1 THEN 600 END) FROM items, generate_series(1, 2) n WHERE {filter}");
        let extended = || Script::new().parse("", &sql, &[]).bind("", "", &[]).describe_portal("").execute("", 0);
        for first in ["", "BEGIN"] {
            for script in [Script::new().send_query(&sql), extended().send_sync()] {
                let mut transcripts = Vec::new();
                for (login, watcher) in &sides {
                    let mut client = login.raw().await;
                    client.query(first).await;
                    client.play(&script).await;
                    eventually(watcher, &sleepers, "1").await;
                    client.cancel().await;
                    transcripts.push(client.play(&Script::new().until_ready()).await);
                }
                // A fan-out ends with the first machine to stop, which may not be the one that has the row.
                for transcript in transcripts.iter_mut().filter(|_| filter.contains('+')) {
                    transcript.retain(|line| !line.starts_with("Row"));
                }
                assert_eq!(transcripts[0], transcripts[1], "{first}; {sql}");
                assert_eq!(lines(&transcripts[1], "Error"), ["57014"]);
            }
        }
    }
}

#[tokio::test]
async fn a_late_or_forged_cancel_hits_nobody() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().one_connection()).await;
    let keyed = format!("SELECT id FROM items WHERE id = {b}");
    let (mut earlier, mut current) = (cluster.proxy_login().raw().await, cluster.proxy_login().raw().await);
    earlier.query(&keyed).await;
    let roadblock = Roadblock::on(&cluster, 1).await;
    current.play(&Script::new().send_query(&keyed)).await;
    roadblock.wait_for_queue(1).await;

    earlier.cancel().await;
    let mut forged = current.cancel_key.clone();
    forged[7] ^= 1;
    current.cancel_with(&forged).await;
    roadblock.lift().await;
    assert_eq!(lines(&current.play(&Script::new().until_ready()).await, "Row"), [b.to_string()]);
    assert_eq!(lines(&earlier.query(&keyed).await, "Row"), [b.to_string()]);
}

#[tokio::test]
async fn a_client_that_vanishes_while_waiting_has_its_work_cancelled() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().one_connection()).await;
    for sql in [format!("DELETE FROM items WHERE id = {b}"), "DELETE FROM items".into()] {
        let mut client = cluster.proxy_login().raw().await;
        let roadblock = Roadblock::on(&cluster, 1).await;
        client.play(&Script::new().send_query(&sql)).await;
        roadblock.wait_for_queue(1).await;
        drop(client);
        roadblock.wait_for_queue(0).await;
        roadblock.lift().await;
        cluster.same(Script::queries([ALL_ITEMS])).await;
    }
}

#[tokio::test]
async fn a_client_that_vanishes_in_mid_result_leaves_clean_connections() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().one_connection()).await;
    // Far more than the buffers on the way can hold.
    let long = "SELECT repeat(note, 100), generate_series(1, 100000000) FROM items";
    for sql in [format!("{long} WHERE id = {b}"), "SELECT id, repeat(note, 1000000) FROM items".into()] {
        let mut client = cluster.proxy_login().raw().await;
        assert_eq!(lines(&client.play(&Script::new().send_query(&sql).until(b'D')).await, "Row").len(), 1);
        drop(client);
        wait_until_quiet(&cluster).await;
        cluster.same(Script::queries([ALL_ITEMS])).await;
    }
}

#[tokio::test]
async fn a_client_that_vanishes_in_mid_copy_leaves_nothing() {
    let (cluster, _) = empty_items(Cluster::builder().one_connection()).await;
    let data: String = (1..=50_000).map(|id| format!("{id}\tsome text\n")).collect();
    let mut client = cluster.proxy_login().raw().await;
    client.play(&Script::new().copy_start("COPY items FROM STDIN").copy_data(data)).await;
    client.hang_up().await;
    assert!(lines(&client.play(&Script::new().until_ready()).await, "Complete").is_empty());
    wait_until_quiet(&cluster).await;
    assert_empty(&cluster, "items").await;
    cluster.same(Script::queries([&insert(1), ALL_ITEMS])).await;
}

#[tokio::test]
async fn a_cancel_stops_a_commit_that_waits_in_a_deferred_check_and_not_the_next_statement() {
    let cluster = Cluster::new().await;
    cluster.sharded("items", "id", "id bigint UNIQUE DEFERRABLE INITIALLY DEFERRED, note text").await;
    let ([a, b], holder, watcher) = (cluster.keys().await, cluster.proxy().await, cluster.machine(1).await);
    run(&holder, &format!("BEGIN; {}", insert(b))).await;
    let waiting =
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()";
    for other in [String::new(), insert(a)] {
        let mut client = cluster.proxy_login().raw().await;
        client.play(&Script::queries(["BEGIN", &other, &insert(b)]).send_query("COMMIT").send_query(ALL_ITEMS)).await;
        eventually(&watcher, waiting, "1").await;
        client.cancel().await;
        let transcript = client.play(&Script::new().until_ready().until_ready()).await;
        assert_eq!((lines(&transcript, "Error"), lines(&transcript, "Row").len()), (vec!["57014"], 0));
    }
}
