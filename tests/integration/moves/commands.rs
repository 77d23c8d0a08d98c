//! `keyway move` and its subcommands, as an operator meets them.

use super::*;

const ALL: &str = "SELECT * FROM accounts ORDER BY id";

async fn refusal(cluster: &Cluster, arguments: &[&str]) -> String {
    let finished = cluster.command(arguments).await;
    assert!(!finished.status.success(), "{arguments:?}: {}", finished.output());
    finished.stderr
}

#[tokio::test]
async fn moves_are_made_listed_and_reverted() {
    let cluster = with_accounts(Cluster::builder()).await;
    let proxy = cluster.proxy().await;
    let said = cluster.succeed(&["move", "--shards", "1000-1100,4095", "--to", "m3"]).await.stdout;
    assert!(said.contains("move 2, 77 shards from m2 to m3: done"), "{said}");
    let moves = "SELECT id, state, source, target, shard_list FROM keyway.moves ORDER BY id";
    assert_eq!(rows(&proxy, moves).await, ["1|done|m1|m3|1000-1023", "2|done|m2|m3|1024-1100", "3|done|m4|m3|4095"]);

    let said = cluster.succeed(&["move", "--shards", "1000", "--to", "m3"]).await.stdout;
    assert!(said.starts_with("Nothing to move"), "{said}");
    let moved = cluster.succeed(&["move", "--table", "accounts", "--key", "42", "--to", "m1", "--json"]).await.json();
    assert_eq!(
        (&moved[0]["id"], &moved[0]["shard_list"], &moved[0]["rows_copied"]),
        (&4.into(), &"2095".into(), &1.into())
    );

    cluster.both("UPDATE accounts SET balance = id; DELETE FROM accounts WHERE id % 7 = 0").await;
    cluster.succeed(&["move", "revert", "2"]).await;
    assert_eq!(value(&proxy, "SELECT machine FROM keyway.shards WHERE shard = 1024").await, "m2");
    assert!(refusal(&cluster, &["move", "revert", "2"]).await.contains("has moved again"));
    assert!(refusal(&cluster, &["move", "cancel", "2"]).await.contains("keyway move revert 2"));
    assert_eq!(cluster.succeed(&["move", "list", "--json"]).await.json()[4]["reverts"], 2);
    assert_eq!(cluster.succeed(&["move", "list"]).await.stdout.lines().count(), 6);
    assert_same(&cluster, &[ALL]).await;
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn a_failed_check_changes_nothing_and_says_what_to_do() {
    let cluster = with_accounts(Cluster::builder()).await;
    for (arguments, wanted) in [
        (&["move", "--shards", "4096", "--to", "m1"][..], "from 0 to 4095"),
        (&["move", "--shards", "1", "--to", "m9"], "The machines are m1, m2, m3, m4."),
        (&["move", "--shards", "1"], "--to"),
        (&["move", "--table", "nope", "--key", "1", "--to", "m2"], "does not exist"),
        (&["move", "--shards", "1", "--to", "m2", "--rate", "fast"], "10MiB/s"),
        (&["move", "cancel", "9"], "there is no move 9"),
        (&["move", "revert", "9"], "there is no move 9"),
    ] {
        let said = refusal(&cluster, arguments).await;
        assert!(said.contains(wanted), "{said}");
    }
    let target = cluster.machine(1).await;
    for (harm, repair, wanted) in [
        ("ADD extra int", "DROP extra", "machine \"m2\" has table public.accounts with column \"extra\" integer"),
        ("ADD CONSTRAINT c CHECK (balance >= 0)", "DROP CONSTRAINT c", "CHECK"),
    ] {
        run(&target, &format!("ALTER TABLE accounts {harm}")).await;
        let said = refusal(&cluster, &["move", "--shards", "1", "--to", "m2"]).await;
        assert!(said.contains(wanted) && said.contains("hint:"), "{said}");
        run(&target, &format!("ALTER TABLE accounts {repair}")).await;
    }
    assert_eq!(cluster.succeed(&["move", "list"]).await.stdout.trim(), "No moves.");
    assert_clean(&cluster).await;
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_cancelled_or_failed_move_is_rolled_back() {
    let cluster = with_accounts(Cluster::builder().config("[moves]\nmax_wal = \"64MiB\"")).await;
    cluster.sharded("log", "id", "id int, line text").await;
    for (id, step) in (1..).zip(["move-published", "move-copying", "move-draining", "move-drained"]) {
        let mut mover = Paused::at(&cluster, HALF_OF_M2, "m4", step).await;
        assert!(refusal(&cluster, &["move", "--shards", "1500", "--to", "m1"]).await.contains("already part of move"));
        cluster.succeed(&["move", "cancel", &id.to_string()]).await;
        assert!(!mover.process.wait().await.success() && mover.process.output().contains("was cancelled"));
        assert_clean(&cluster).await;
    }

    let mut mover = Paused::at(&cluster, HALF_OF_M2, "m4", "move-copying").await;
    run(
        &cluster.machine(1).await,
        "SELECT pg_logical_emit_message(false, 'x', repeat('x', 70 << 20)), pg_switch_wal()",
    )
    .await;
    assert!(!mover.process.wait().await.success() && mover.process.output().contains("moves.max_wal"));
    let states = "SELECT string_agg(state, ' ' ORDER BY id) FROM keyway.moves";
    assert_eq!(value(&cluster.proxy().await, states).await, "cancelled cancelled cancelled cancelled failed");
    assert_same(&cluster, &[ALL]).await;
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn a_machine_takes_part_in_one_move_at_a_time() {
    let cluster = with_accounts(Cluster::builder()).await;
    let first = Paused::at(&cluster, "0", "m2", "move-copied").await;
    let mut second = cluster.spawn(&["move", "--shards", "2048", "--to", "m2"], &[]);
    let (proxy, states) = (cluster.proxy().await, "SELECT string_agg(state, ' ' ORDER BY id) FROM keyway.moves");
    eventually(&proxy, states, "copying queued").await;
    cluster.succeed(&["move", "--shards", "2049", "--to", "m4"]).await;
    assert_eq!(value(&proxy, states).await, "copying queued done");
    first.finish("move-copied").await;
    assert!(second.wait().await.success());
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn a_slow_copy_shows_its_rows_rate_and_time_left() {
    let cluster = with_accounts(Cluster::builder()).await;
    run(&cluster.proxy().await, "ANALYZE").await;
    let mut mover = cluster.spawn(&["move", "--shards", "0-1023", "--to", "m2", "--rate", "40B/s"], &[]);
    let shows = |line: &str| line.contains(" rows, ") && line.contains(" rows/s, ") && line.ends_with(" left");
    wait_until("progress is shown", async || mover.output().lines().any(shows)).await;
    cluster.succeed(&["move", "cancel", "1"]).await;
    assert!(!mover.wait().await.success());
}
