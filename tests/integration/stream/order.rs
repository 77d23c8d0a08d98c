//! The order of transactions on different machines, and the positions that slots give them.

use super::*;

/// A pet's id must be free before another owner's pet takes it, and a toy gone before its pet.
async fn pets() -> (Cluster, Client, [i64; 2]) {
    let cluster = bank(2).await;
    let (client, keys) = (cluster.proxy().await, cluster.keys().await);
    cluster.sharded("pets", "owner", "id int PRIMARY KEY, owner bigint").await;
    cluster.sharded("toys", "owner", "pet int REFERENCES pets, owner bigint PRIMARY KEY").await;
    run(&client, "CREATE PUBLICATION animals FOR TABLE pets, toys").await;
    (cluster, client, keys)
}

#[tokio::test]
async fn a_consumer_of_other_publications_that_is_ahead_changes_nothing() {
    let (cluster, client, keys) = pets().await;
    let (mut own, mut ahead) =
        (with_slot(cluster.proxy_login(), "own").await, with_slot(cluster.proxy_login(), "ahead").await);
    for owner in keys.repeat(3) {
        run(&client, &format!("INSERT INTO pets VALUES (1, {owner})")).await;
        run(&client, &format!("UPDATE accounts SET balance = 0 WHERE id = {}", keys[0])).await;
        run(&client, &format!("DELETE FROM pets WHERE owner = {owner}")).await;
    }
    assert_eq!(kinds(&read(&mut ahead, ["ahead", "books"], 0, 6).await), "BUC".repeat(6));
    assert_eq!(kinds(&read(&mut own, ["own", "animals"], 0, 12).await), "BICBDC".repeat(6));
}

#[tokio::test]
async fn a_slot_can_change_its_publications_and_still_agree_with_a_later_one() {
    let (cluster, client, keys) = pets().await;
    let write = async |round: i32| {
        for (id, key) in (2 * round..).zip(keys) {
            run(&client, &format!("UPDATE accounts SET balance = {round} WHERE id = {key}")).await;
            run(&client, &format!("INSERT INTO pets VALUES ({id}, {key})")).await;
        }
    };
    let mut own = with_slot(cluster.proxy_login(), "own").await;
    write(1).await;
    let before = read(&mut own, ["own", "books"], 0, 2).await;
    write(2).await;
    let mut later = with_slot(cluster.proxy_login(), "later").await;
    write(3).await;
    let agreed = read(&mut later, ["later", "books,animals"], 0, 4).await;
    let after = read(&mut own, ["own", "books,animals"], before[2].0, 11).await;
    assert_eq!(kinds(&after), format!("BIC{}", "BUCBIC".repeat(5)));
    assert!(after[0].0 > before[2].0 && after.ends_with(&agreed));
    assert_eq!(read(&mut own, ["own", "books,animals"], after[5].0, 9).await, after[6..]);
}

#[tokio::test]
async fn a_write_follows_the_delete_that_made_way_for_it_whatever_the_clocks_say() {
    let (cluster, client, [a, b]) = pets().await;
    run(&client, &format!("INSERT INTO pets VALUES (1, {b}); INSERT INTO toys VALUES (1, {b})")).await;
    run(&client, &format!("INSERT INTO pets VALUES (2, {b})")).await;
    let (mut session, machine) = (with_slot(cluster.proxy_login(), "own").await, cluster.machine(1).await);
    run(&machine, "SET session_replication_role = replica").await;
    // An origin's time replaces that of the commit.
    run(
        &machine,
        "SELECT pg_replication_origin_create('fast clock'); SELECT pg_replication_origin_session_setup('fast clock')",
    )
    .await;
    let in_an_hour = async |sql: &str| {
        run(&machine, &format!("SELECT pg_replication_origin_xact_setup('0/1', now() + '1 hour'); {sql}")).await
    };
    in_an_hour("DELETE FROM pets WHERE id = 2").await;
    run(&client, &format!("INSERT INTO pets VALUES (2, {a})")).await;
    assert_eq!(kinds(&read(&mut session, ["own", "animals"], 0, 2).await), "BDCBIC");
    run(&client, "UPDATE toys SET pet = 2").await;
    in_an_hour("UPDATE toys SET pet = NULL").await;
    run(&client, &format!("DELETE FROM pets WHERE owner = {a}")).await;
    assert_eq!(kinds(&read(&mut session, ["own", "animals"], 0, 5).await), "BDCBICBUCBUCBDC");
}

#[tokio::test]
async fn a_transactions_changes_come_in_the_order_of_its_statements() {
    let (cluster, client, [a, b]) = pets().await;
    let mut session = with_slot(cluster.proxy_login(), "own").await;
    for (one, other) in [(a, b), (b, a)] {
        let (touch, pet) = (
            |id| format!("UPDATE accounts SET balance = 0 WHERE id = {id}"),
            format!("INSERT INTO pets VALUES (1, {one})"),
        );
        let (toy, clear) = (format!("INSERT INTO toys VALUES (1, {other})"), "DELETE FROM toys; DELETE FROM pets");
        let undone = format!("SAVEPOINT own; {}; ROLLBACK TO own", touch(other));
        run(
            &client,
            &format!(
                "BEGIN; {}; {pet}; {toy}; {}; {undone}; {clear}; {}; COMMIT",
                touch(other),
                touch(one),
                touch(other)
            ),
        )
        .await;
        // The first statement writes nothing.
        run(
            &client,
            &format!(
                "BEGIN; UPDATE accounts SET balance = 1 WHERE balance < 0; {pet}; {}; RESET ALL; {clear}; COMMIT",
                touch(other)
            ),
        )
        .await;
    }
    assert_eq!(kinds(&read(&mut session, ["own", "books,animals"], 0, 4).await), "BUIIUDDUCBIUDC".repeat(2));
}

#[tokio::test]
async fn a_reference_tables_actions_and_reset_all_keep_the_order_of_statements() {
    let (cluster, client, [a, b]) = pets().await;
    run(&client, &format!("UPDATE accounts SET kind = CASE id WHEN {b} THEN 1 END")).await;
    let mut session = with_slot(cluster.proxy_login(), "own").await;
    let pet = |id, owner| format!("INSERT INTO pets VALUES ({id}, {owner})");
    run(&client, &format!("BEGIN; {}; {}; DELETE FROM kinds WHERE id = 1; COMMIT", pet(1, b), pet(2, a))).await;
    for (first, second, id) in [(a, b, 3), (b, a, 4)] {
        let touch = format!("UPDATE accounts SET balance = 0 WHERE id = {first}");
        run(&client, &format!("BEGIN; {touch}; {}; RESET ALL; COMMIT", pet(id, second))).await;
    }
    assert_eq!(kinds(&read(&mut session, ["own", "books,animals"], 0, 3).await), "BIIDUCBUICBUIC");
}

#[tokio::test]
async fn a_subscribers_deferrable_constraint_takes_values_that_one_statement_exchanges() {
    let cluster = bank(2).await;
    let (client, [a, b]) = (cluster.proxy().await, cluster.keys().await);
    run(&client, "ALTER TABLE accounts ADD place int UNIQUE").await;
    run(&cluster.oracle().await, "ALTER TABLE accounts ADD place int UNIQUE DEFERRABLE").await;
    run(&client, &format!("UPDATE accounts SET place = CASE id WHEN {a} THEN 1 WHEN {b} THEN 2 END")).await;
    let subscriber = subscribe(&cluster, &cluster.proxy_login(), "books").await;
    run(&client, "UPDATE accounts SET place = 3 - place WHERE place > 0").await;
    eventually(&subscriber, "SELECT id FROM accounts WHERE place = 1", &b.to_string()).await;
    run(&subscriber, "DROP SUBSCRIPTION sink").await;
}

#[tokio::test]
async fn commits_that_end_in_opposite_orders_arrive_as_one_and_each_whole() {
    let ((cluster, second, [a, b]), pauses) = (pets().await, Pauses::create());
    run(&second, &format!("INSERT INTO pets VALUES (1, {a}), (2, {b})")).await;
    run(&second, "ALTER TABLE toys DROP CONSTRAINT toys_pet_fkey").await;
    let (held, mut session) =
        (cluster.another_proxy(&[pauses.env()]).await, with_slot(cluster.proxy_login(), "own").await);
    let (first, mut position) = (held.login().connect().await, 0);
    let hand_over = |from, to, id| format!("UPDATE pets SET owner = {to} WHERE owner = {from} AND id = {id}");
    for (one, other, expected) in [
        (hand_over(b, a, 2), hand_over(a, b, 1), "BDIDIC"),
        ("TRUNCATE accounts".into(), "TRUNCATE toys".into(), "BTTC"),
    ] {
        run(&first, &format!("BEGIN; {one}")).await;
        run(&second, &format!("BEGIN; {other}")).await;
        pauses.arm("commit-decided");
        tokio::join!(run(&first, "COMMIT"), async {
            pauses.reached("commit-decided").await;
            run(&second, "COMMIT").await;
            pauses.release("commit-decided");
        });
        let messages = read(&mut session, ["own", "books,animals"], position, 1).await;
        assert_eq!(kinds(&messages), expected);
        position = messages[messages.len() - 1].0;
    }
}

#[tokio::test]
async fn a_keys_changes_keep_their_order_through_a_split_and_a_salt() {
    let cluster = bank(2).await;
    let client = cluster.proxy().await;
    run(&client, "SELECT keyway.range_table('days', 'id', '{100}'), keyway.shard_table('posts', 'author')").await;
    cluster.both("CREATE TABLE days (id int PRIMARY KEY, n int); CREATE TABLE posts (author int, id int, n int, PRIMARY KEY (author, id))").await;
    run(
        &client,
        "INSERT INTO days SELECT generate_series(1, 300), 0; INSERT INTO posts SELECT 1, generate_series(1, 40), 0",
    )
    .await;
    run(&client, "CREATE PUBLICATION growing FOR TABLE days, posts").await;
    let (subscriber, mut session) =
        (subscribe(&cluster, &cluster.proxy_login(), "growing").await, with_slot(cluster.proxy_login(), "own").await);
    // A subscriber that gets an old value last ends up with it.
    let count = async || run(&client, "UPDATE days SET n = n + 1; UPDATE posts SET n = n + 1").await;
    count().await;
    let shard = value(&client, "SELECT keyway.split_range('days', '200')").await;
    run(&client, "SELECT keyway.salt_key('posts', '1', 4, 'id', in_place => true)").await;
    for (shards, target) in [(&*shard, "m1"), ("0-4095", "m2"), ("0-2999", "m1")] {
        count().await;
        cluster.succeed(&["move", "--shards", shards, "--to", target]).await;
    }
    count().await;
    let sums = "SELECT (SELECT sum(n) FROM days), (SELECT sum(n) FROM posts)";
    eventually(&subscriber, sums, "1500|200").await;
    assert_eq!(kinds(&read(&mut session, ["own", "growing"], 0, 5).await), format!("B{}C", "U".repeat(340)).repeat(5));
    run(&subscriber, "DROP SUBSCRIPTION sink").await;
}
