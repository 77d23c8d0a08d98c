//! SQL cursors, over one machine and over several.

use crate::fixtures::*;
use crate::support::*;

const GROUPED: &str = "SELECT id % 7 AS n, count(DISTINCT note) FROM items GROUP BY 1 ORDER BY 1";

/// Each in a savepoint, so that an error spoils only the cursor.
fn moving(declare: &str, motions: &str) -> Script {
    let script = Script::queries(["BEGIN", declare]);
    let guarded = |script: Script, motion| script.query("SAVEPOINT s").query(motion).query("ROLLBACK TO s");
    motions.split(';').fold(script, guarded).query("COMMIT")
}

#[tokio::test]
async fn cursors_move_as_in_postgres() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    cluster.both("INSERT INTO items SELECT n, 'more' FROM generate_series(101, 2500) n").await;
    let forward = "MOVE 0 c; FETCH 0 c; FETCH c; MOVE 0 c; FETCH NEXT FROM c; FETCH 2 IN c; MOVE FORWARD 1 c; \
        FETCH RELATIVE 2 c; FETCH ABSOLUTE 60 c; MOVE 1200 c; FETCH FORWARD ALL c; FETCH c; MOVE ALL c; MOVE 0 c; \
        FETCH SIDEWAYS c; FETCH PRIOR c; FETCH c; CLOSE c; FETCH c; CLOSE c";
    let scrolling = "FETCH LAST c; FETCH PRIOR c; FETCH BACKWARD 2 c; FETCH -1 c; FETCH 0 c; FETCH FIRST c; \
        FETCH PRIOR c; FETCH 0 c; FETCH PRIOR c; FETCH ABSOLUTE -2 c; FETCH ABSOLUTE 9999 c; FETCH BACKWARD c; \
        FETCH RELATIVE -2 c; MOVE BACKWARD ALL c; MOVE ALL c; FETCH BACKWARD ALL c; FETCH RELATIVE 9999 c; \
        FETCH RELATIVE -1 c; MOVE ABSOLUTE 0 c; FETCH BACKWARD -2 c; FETCH ABSOLUTE -9999 c; FETCH c";
    let keyed = format!("SELECT id, n FROM items, generate_series(1, 9) n WHERE id = {b} ORDER BY n");
    for query in [ALL_ITEMS, GROUPED, &keyed, "SELECT 1 FROM items", "SELECT id FROM items WHERE note = ''"] {
        cluster.same(moving(&format!("DECLARE c NO SCROLL CURSOR FOR {query}"), forward)).await;
        cluster.same(moving(&format!("DECLARE c SCROLL CURSOR WITH HOLD FOR {query}"), scrolling)).await;
    }
    let client = cluster.proxy().await;
    run(&client, &format!("BEGIN; DECLARE c CURSOR FOR {ALL_ITEMS}; FETCH 2 c")).await;
    assert_eq!(sqlstate(&client, "FETCH PRIOR c").await, "0A000");
}

#[tokio::test]
async fn cursors_live_as_long_as_in_postgres() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().one_connection()).await;
    for query in [ALL_ITEMS, &format!("SELECT * FROM items WHERE id = {b}"), "VALUES (1), (2)"] {
        let queries = format!(
            "DECLARE c CURSOR FOR {query}
            DECLARE held CURSOR WITH HOLD FOR {query}
            DECLARE held CURSOR WITH HOLD FOR {query}
            DECLARE locks CURSOR WITH HOLD FOR SELECT * FROM items FOR UPDATE
            DECLARE writes CURSOR WITH HOLD FOR DELETE FROM items
            BEGIN; DECLARE undone CURSOR WITH HOLD FOR {query}; FETCH held; ROLLBACK
            FETCH undone
            FETCH held
            BEGIN; DECLARE c CURSOR FOR {query}; DELETE FROM items; FETCH 2 c; ROLLBACK
            BEGIN; SAVEPOINT a; DECLARE kept CURSOR WITH HOLD FOR {query}; DECLARE c CURSOR FOR {query}; RELEASE a
            SAVEPOINT b; DECLARE d CURSOR FOR {query}; FETCH c; ROLLBACK TO b; FETCH c; FETCH d
            ROLLBACK TO b; DECLARE d CURSOR FOR {query}; FETCH d; COMMIT
            FETCH c
            FETCH 3 kept
            CLOSE ALL
            FETCH kept
            DECLARE held CURSOR WITH HOLD FOR {query}
            DISCARD ALL
            FETCH held"
        );
        cluster.same(Script::queries(queries.lines())).await;
    }
    // A held cursor keeps no connection, and doesn't see what changes later.
    let (reader, writer) = (cluster.proxy().await, cluster.proxy().await);
    run(&reader, &format!("DECLARE held CURSOR WITH HOLD FOR {ALL_ITEMS}")).await;
    run(&writer, "DELETE FROM items").await;
    assert_eq!(rows(&reader, "FETCH ALL held").await.len(), 100);
}

#[tokio::test]
async fn drivers_describe_bind_and_choose_formats() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    for options in ["CURSOR", "BINARY CURSOR", "CURSOR WITH HOLD"] {
        for condition in ["id >= $1", "id = $1"] {
            let declare =
                format!("DECLARE c {options} FOR SELECT *, id / 3.0 FROM items WHERE {condition} ORDER BY id");
            let script = Script::new().query("BEGIN").statement(&declare, &[&b]).sync().describe_portal("c").sync();
            let script = script.parse("f", "FETCH 2 c", &[]).describe_statement("f").call("f", &[]);
            let script = script.bind_as("", "f", &[], &[], &[Format::Binary]).describe_portal("").execute("", 0);
            let script = script.statement("MOVE c", &[]).parse("", "FETCH 5 c", &[]).bind("p", "", &[]);
            let script = script.execute("p", 3).execute("p", 3).sync().query("FETCH c");
            let script = script.close_portal("c").sync().describe_portal("c").sync();
            assert_eq!(lines(&cluster.same(script).await, "Error"), ["34000"]);
        }
    }
}

#[tokio::test]
async fn only_a_cursor_that_is_held_must_fit_in_the_proxy() {
    let (cluster, _) = items(Cluster::builder().config("[limits]\nmax_gather_size = \"256KiB\"")).await;
    let (client, query) = (cluster.proxy().await, "SELECT id, repeat(note, 2000) FROM items ORDER BY id");
    assert_eq!(sqlstate(&client, &format!("DECLARE c CURSOR WITH HOLD FOR {query}")).await, "54000");
    run(&client, &format!("BEGIN; DECLARE c CURSOR FOR {query}")).await;
    for _ in 0..20 {
        assert_eq!(rows(&client, "FETCH 5 c").await.len(), 5);
    }
}

#[tokio::test]
async fn sql_moves_a_drivers_portal() {
    let (cluster, _) = items(Cluster::builder()).await;
    for query in [ALL_ITEMS, "SELECT generate_series(1, 100)"] {
        let script = Script::new().query("BEGIN").parse("s", query, &[]).bind("p", "s", &[]).sync();
        let step = |script: Script, rows| script.query(&format!("MOVE FORWARD {rows} p")).execute("p", 1).sync();
        let transcript = cluster.same([3, 40, 90, 1].into_iter().fold(script, step).query("COMMIT")).await;
        assert_eq!(lines(&transcript, "Row").len(), 2);
    }
}

#[tokio::test]
async fn a_held_cursor_that_fails_at_commit_fails_the_transaction() {
    let (cluster, [_, b, ..]) = empty_items(Cluster::builder()).await;
    for other in [insert(b), format!("SELECT * FROM items WHERE id = {b}")] {
        for last in [5, 2] {
            let declare =
                format!("DECLARE c CURSOR WITH HOLD FOR SELECT 1 / (n - 3) FROM generate_series(1, {last}) n");
            let queries =
                ["BEGIN", &other, &declare, "COMMIT", "FETCH ALL c", ALL_ITEMS, "CLOSE ALL; DELETE FROM items"];
            let transcript = cluster.same(Script::queries(queries)).await;
            assert_eq!(lines(&transcript, "Error").contains(&"22012"), last == 5);
        }
    }
}

#[tokio::test]
async fn a_portal_ends_with_the_savepoint_that_it_was_made_in() {
    let (cluster, _) = items(Cluster::builder()).await;
    let (write, groups) = (insert(500), "SELECT id % 3, count(*) FROM items GROUP BY 1 ORDER BY 1");
    for (sql, rows) in [(&*write, 0), (groups, 1)] {
        for (then, errors) in [("ROLLBACK TO s", 1), ("RELEASE s; SAVEPOINT t; ROLLBACK TO t", 0)] {
            let script = Script::queries(["BEGIN", "SAVEPOINT s"]).parse("", sql, &[]).bind("p", "", &[]).sync();
            let script = script.query(then).execute("p", rows).sync().query("ROLLBACK");
            assert_eq!(lines(&cluster.same(script).await, "Error"), vec!["34000"; errors], "{sql}; {then}");
        }
    }
}

#[tokio::test]
async fn a_consistent_read_leaves_a_new_held_cursor_open() {
    let (cluster, _) = items(Cluster::builder()).await;
    let declare = "DECLARE c CURSOR WITH HOLD FOR VALUES (1), (2)";
    let queries = ["SET keyway.consistent_reads = on", "BEGIN", declare, ALL_ITEMS, "FETCH c", "COMMIT", "FETCH c"];
    assert_eq!(lines(&cluster.same(Script::queries(queries)).await, "Error"), [""; 0]);
}
