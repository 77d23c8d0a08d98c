//! LISTEN and NOTIFY.

use crate::fixtures::*;
use crate::support::*;

/// A transcript with each notification as `Heard channel payload`.
fn without_pids(transcript: Vec<String>) -> Vec<String> {
    let tidy = |line: String| match line.strip_prefix("A ") {
        Some(body) => {
            let parts: Vec<&str> = body.rsplitn(3, "\\x00").collect();
            let named = body.strip_suffix(&format!("\\x00{}\\x00", parts[1])).unwrap();
            let channel = ["news", "Other"].into_iter().find(|channel| named.ends_with(channel)).unwrap();
            format!("Heard {channel} {}", parts[1])
        }
        None => line,
    };
    transcript.into_iter().map(tidy).collect()
}

async fn hear(listener: &mut Raw) -> Vec<String> {
    without_pids(listener.play(&Script::new().until(b'A')).await)
}

#[tokio::test]
async fn listening_is_transactional_as_in_postgres() {
    let (cluster, _) = items(Cluster::builder().one_connection()).await;
    let queries = "LISTEN news; NOTIFY news, 'own'
        LISTEN NEWS
        SELECT pg_notify('news', 'called'), pg_notify('Other', 'unheard')
        BEGIN; LISTEN \"Other\"; UNLISTEN news; NOTIFY news, 'undone'; ROLLBACK
        BEGIN; SAVEPOINT a; LISTEN \"Other\"; RELEASE a; SAVEPOINT b; UNLISTEN *; ROLLBACK TO b
        NOTIFY \"Other\", 'late'; SELECT pg_listening_channels()
        UPDATE items SET note = 'x'; COMMIT
        SELECT * FROM pg_catalog.pg_listening_channels() ORDER BY pg_listening_channels COLLATE \"C\"
        UNLISTEN news; SELECT 1 / 0
        NOTIFY news, 'still'
        UNLISTEN news; UNLISTEN nosuch; NOTIFY news, 'unheard'
        LISTEN \"\"
        LISTEN a b
        DISCARD ALL
        NOTIFY \"Other\", 'unheard'";
    let script = Script::queries(queries.lines()).statement("LISTEN news", &[]).statement("NOTIFY news", &[]).sync();
    let expected = without_pids(cluster.oracle_login().raw().await.play(&script).await);
    assert_eq!(without_pids(cluster.proxy_login().raw().await.play(&script).await), expected);
    assert_eq!(lines(&expected, "Heard"), ["news own", "news called", "Other late", "news still", "news "]);
}

#[tokio::test]
async fn an_idle_listener_hears_every_machine_and_proxy_and_holds_no_connection() {
    let (cluster, keys @ [_, b, c, _]) = empty_items(Cluster::builder().one_connection()).await;
    let body = "BEGIN NOTIFY news, 'row'; RETURN new; END";
    cluster.both(&format!("CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")).await;
    cluster.both("CREATE TRIGGER tell AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION tell()").await;
    let other = cluster.another_proxy(&[]).await;
    let (mut near, mut far) = (cluster.proxy_login().raw().await, other.login().raw().await);
    near.query("LISTEN news").await;
    far.query("LISTEN news").await;
    let client = cluster.proxy().await;
    run(&client, &format!("{}; {}; DELETE FROM items", insert(b), insert(c))).await;
    assert_eq!([hear(&mut near).await, hear(&mut far).await], [["Heard news row"]; 2]);
    for key in keys {
        run(&client, &insert(key)).await;
        assert_eq!([hear(&mut near).await, hear(&mut far).await], [["Heard news row"]; 2]);
    }
    // The one machine that notified decides, so home may write too.
    run(&client, "CREATE TABLE log (n int); DELETE FROM items").await;
    run(&client, &format!("BEGIN; INSERT INTO log VALUES (1); {}; COMMIT", insert(c))).await;
    assert_eq!([hear(&mut near).await, hear(&mut far).await], [["Heard news row"]; 2]);
    assert_eq!(sqlstate(&client, "DO $$ BEGIN LISTEN news; END $$").await, "0A000");

    far.query("BEGIN").await;
    run(&client, "NOTIFY news, 'later'").await;
    assert_eq!(hear(&mut near).await, ["Heard news later"]);
    assert!(lines(&without_pids(far.query("SELECT 1").await), "Heard").is_empty());
    assert_eq!(without_pids(far.query("END").await), ["Complete COMMIT", "Heard news later", "Ready I"]);
}

#[tokio::test]
async fn a_listener_that_would_miss_something_is_ended() {
    let cluster = Cluster::builder().config("[limits]\nmax_listener_queue = \"16KiB\"").start().await;
    let (mut slow, mut cut) = (cluster.proxy_login().raw().await, cluster.proxy_login().raw().await);
    slow.play(&Script::queries(["LISTEN news", "BEGIN"])).await;
    cut.query("LISTEN \"Other\"").await;
    let client = cluster.proxy().await;
    run(&client, "SELECT pg_notify('news', repeat('x', 1000) || n) FROM generate_series(1, 20) n").await;
    assert_eq!(hear(&mut slow).await, ["Error 54000"]);

    let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
        WHERE datname = current_database() AND application_name = 'keyway control'";
    run(&cluster.machine(2).await, end).await;
    assert_eq!(hear(&mut cut).await, ["Error 08006"]);
    let mut again = cluster.proxy_login().raw().await;
    again.query("LISTEN news").await;
    run(&cluster.machine(2).await, "NOTIFY news, 'back'").await;
    assert_eq!(hear(&mut again).await, ["Heard news back"]);
}

#[tokio::test]
async fn a_notification_has_the_pid_of_the_client_that_sent_it() {
    let (cluster, [_, key, ..]) = empty_items(Cluster::builder().one_connection()).await;
    let trigger = "CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NOTIFY news; RETURN NULL; END';
                   CREATE TRIGGER tell AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION tell()";
    let senders = [cluster.proxy().await, cluster.proxy().await];
    run(&senders[0], trigger).await;
    let mut listener = cluster.proxy_login().raw().await;
    listener.play(&Script::queries(["LISTEN news"])).await;
    let write = format!("DELETE FROM items WHERE id = {key}; {}", insert(key));
    for sql in ["NOTIFY news", "SELECT pg_notify('news', '')", &write] {
        for sender in &senders {
            run(sender, sql).await;
        }
        for sender in &senders {
            let pid: i32 = value(sender, "SELECT pg_backend_pid()").await.parse().unwrap();
            let heard = listener.play(&Script::new().until(b'A')).await;
            assert_eq!(heard, [format!("A {}news\\x00\\x00", pid.to_be_bytes().escape_ascii())], "{sql}");
        }
    }
}
