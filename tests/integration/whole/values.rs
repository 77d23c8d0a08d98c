//! Unique values, ids and times.

use super::*;
use crate::moves::succeed;

const WAITERS: &str =
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";

async fn with_notes() -> (Cluster, [i64; 4]) {
    let cluster = Cluster::new().await;
    cluster
        .sharded("notes", "k", "id bigserial PRIMARY KEY, k bigint, token uuid UNIQUE DEFAULT gen_random_uuid()")
        .await;
    let keys = cluster.keys().await;
    (cluster, keys)
}

#[tokio::test]
async fn a_supplied_value_is_unique_however_it_is_written() {
    let (cluster, [a, b, c, _]) = with_notes().await;
    let token = "'00000000-0000-0000-0000-000000000009'";
    cluster.both("CREATE VIEW shown AS TABLE notes").await;
    cluster.both("CREATE FUNCTION add(i bigint, key bigint) RETURNS void LANGUAGE sql AS 'INSERT INTO notes VALUES (i, key)'").await;
    cluster.both(&format!("INSERT INTO notes VALUES (700, {b}, {token}), (800, {c}, DEFAULT)")).await;
    let (client, oracle) = (cluster.proxy().await, cluster.oracle().await);
    for sql in [
        format!("INSERT INTO notes VALUES (700, {c})"),
        format!("INSERT INTO notes (k, token) VALUES ({a}, {token})"),
        format!("INSERT INTO notes VALUES (900, {a}), (900, {c})"),
        format!("INSERT INTO notes SELECT id, {a} FROM notes"),
        format!("INSERT INTO shown VALUES (700, {a})"),
        format!("UPDATE notes SET id = 700 WHERE k = {c}"),
        format!("UPDATE notes SET token = {token} WHERE id = 800"),
        format!(
            "MERGE INTO notes n USING (SELECT {a} AS k) s ON n.k = s.k WHEN NOT MATCHED THEN INSERT VALUES (700, s.k)"
        ),
        format!("SELECT add(700, {a})"),
        format!("DO 'BEGIN INSERT INTO notes VALUES (700, {a}); END'"),
    ] {
        let (ours, theirs) = (failure(&client, &sql).await, failure(&oracle, &sql).await);
        assert_eq!((ours.code(), ours.constraint()), (theirs.code(), theirs.constraint()), "{sql}: {ours:?}");
    }
    let copy = Script::new().copy("COPY notes (id, k) FROM STDIN", [format!("5\t{a}\n700\t{a}\n")]);
    let transcript = cluster.proxy_login().raw().await.play(&copy).await.join("\n");
    assert!(transcript.contains("23505"), "{transcript}");
    let moved = format!("UPDATE notes SET id = 700, k = {a} WHERE id = 700");
    assert_same(&cluster, &[&moved, "UPDATE notes SET id = id + 1", "SELECT id, k FROM notes ORDER BY 1"]).await;
}

#[tokio::test]
async fn of_two_who_supply_one_value_the_second_waits_for_the_first() {
    let (cluster, [_, b, c, _]) = with_notes().await;
    let other = cluster.another_proxy(&[]).await;
    let (first, second, home) = (cluster.proxy().await, other.login().connect().await, cluster.machine(0).await);
    for (id, ending) in [(700, "COMMIT"), (800, "ROLLBACK")] {
        run(&first, &format!("BEGIN; INSERT INTO notes VALUES ({id}, {b})")).await;
        let insert = format!("INSERT INTO notes VALUES ({id}, {c})");
        let (outcome, ()) = tokio::join!(second.batch_execute(&insert), async {
            eventually(&home, WAITERS, "1").await;
            run(&first, ending).await;
        });
        let state = outcome.err().and_then(|error| error.code().map(|code| code.code().to_owned()));
        assert_eq!(state.as_deref(), (ending == "COMMIT").then_some("23505"));
    }
    // A snapshot that is older than the other row can't find it.
    run(&second, "BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE notes").await;
    run(&first, &format!("INSERT INTO notes VALUES (900, {b})")).await;
    assert_eq!(sqlstate(&second, &format!("INSERT INTO notes VALUES (900, {c})")).await, "40001");
    assert_eq!(value(&first, "SELECT count(*), count(DISTINCT id) FROM notes").await, "3|3");
}

#[tokio::test]
async fn no_sequence_draws_what_was_supplied_and_verify_names_what_was_trusted() {
    let (cluster, [a, b, ..]) = with_notes().await;
    let client = cluster.proxy().await;
    run(&client, &format!("INSERT INTO notes SELECT g, {a} FROM generate_series(1, 50) g")).await;
    run(&client, "INSERT INTO notes (k) SELECT generate_series(1, 50)").await;
    assert_eq!(value(&client, "SELECT count(DISTINCT id) FROM notes").await, "100");

    run(&client, "SELECT keyway.trust_unique('notes', 'id')").await;
    run(&client, &format!("INSERT INTO notes VALUES (7, {b})")).await;
    succeed(&cluster, &["verify"]).await;
    run(&client, "SELECT keyway.trust_unique('notes', 'id', false)").await;
    let verified = cluster.command(&["verify"]).await;
    assert!(
        verified.stdout.contains("notes_pkey has 1 duplicate across machines, such as (7)"),
        "{}",
        verified.output()
    );
    assert_eq!(sqlstate(&client, "CREATE UNIQUE INDEX ON notes (id)").await, "23505");
    assert_refused(
        &client,
        "ALTER TABLE notes ADD code text UNIQUE DEFAULT left(gen_random_uuid()::text, 30)",
        "shard key",
    )
    .await;
}

#[tokio::test]
async fn a_far_value_holds_up_no_other_insert() {
    let (cluster, [a, b, ..]) = with_notes().await;
    let (open, client) = (cluster.proxy().await, cluster.proxy().await);
    run(&open, &format!("BEGIN; INSERT INTO notes (k) VALUES ({b})")).await;
    run(&client, &format!("BEGIN; INSERT INTO notes VALUES (900000000, {a})")).await;
    assert_eq!(value(&open, &format!("INSERT INTO notes (k) VALUES ({b}) RETURNING id")).await, "900000002");
}

#[tokio::test]
async fn a_duplicate_that_postgres_might_let_pass_is_refused() {
    let (cluster, [a, b, ..]) = with_notes().await;
    cluster.sharded("ranks", "k", "id serial UNIQUE DEFERRABLE INITIALLY DEFERRED, k bigint").await;
    let client = cluster.proxy().await;
    run(&client, &format!("INSERT INTO notes VALUES (7, {a}); INSERT INTO ranks VALUES (1, {a}), (2, {b})")).await;
    run(&client, "UPDATE ranks SET id = 3 - id").await;
    assert_refused(&client, &format!("UPDATE ranks SET id = 1 WHERE k = {a}"), "can't be deferred").await;
    let caught =
        format!("DO 'BEGIN INSERT INTO notes VALUES (7, {b}); EXCEPTION WHEN unique_violation THEN NULL; END'");
    assert_refused(&client, &caught, "exception handler").await;

    let trigger = "CREATE FUNCTION renumber() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN jsonb_populate_record(NEW, '{\"id\": 7}'); END $$;
        CREATE TRIGGER renumber BEFORE INSERT ON notes FOR EACH ROW EXECUTE FUNCTION renumber()";
    run(&client, trigger).await;
    assert_eq!(sqlstate(&client, &format!("INSERT INTO notes (k) VALUES ({b})")).await, "23505");
}

#[tokio::test]
async fn a_partitioned_tables_supplied_values_are_checked_too() {
    let cluster = Cluster::new().await;
    let ([a, b], client) = (cluster.keys().await, cluster.proxy().await);
    run(&client, "SELECT keyway.shard_table('logs', 'k')").await;
    run(&client, "CREATE TABLE logs (id bigserial, day int, k bigint, PRIMARY KEY (id, day)) PARTITION BY LIST (day)")
        .await;
    run(&client, "CREATE TABLE other_logs PARTITION OF logs DEFAULT").await;
    run(&client, &format!("INSERT INTO logs VALUES (7, 1, {a}), (7, 2, {b})")).await;
    for table in ["logs", "other_logs"] {
        assert_eq!(sqlstate(&client, &format!("INSERT INTO {table} VALUES (7, 1, {b})")).await, "23505");
    }
}

#[tokio::test]
async fn ids_rise_through_one_proxy_and_soon_through_another() {
    let (cluster, keys @ [a, b, ..]) = with_notes().await;
    let other = cluster.another_proxy(&[]).await;
    let (clients, far) = ([cluster.proxy().await, cluster.proxy().await], other.login().connect().await);
    let add = async |client: &Client, key: i64, count: usize| {
        let ids =
            rows(client, &format!("INSERT INTO notes (k) SELECT {key} FROM generate_series(1, {count}) RETURNING id"))
                .await;
        [&ids[0], &ids[count - 1]].map(|id| id.parse::<i64>().unwrap())
    };
    let mut last = add(&far, b, 1).await[1];
    for turn in 0..24 {
        let [first, end] = add(&clients[turn % 2], keys[turn * 7 % 4], 1 + turn % 5 * 30).await;
        assert!(first > last, "{first} came after {last}");
        last = end;
    }
    last = add(&clients[0], a, 100_000).await[1];
    wait_until("the other proxy knows", async || add(&far, b, 1).await[0] > last).await;

    run(&far, "TRUNCATE notes RESTART IDENTITY").await;
    assert_eq!(add(&clients[0], b, 1).await[0], 2);
}

#[tokio::test]
async fn a_crash_repeats_no_id_of_an_unlogged_table_and_empties_no_copy() {
    let cluster = Cluster::builder().machines(Machines::private(2).await).start().await;
    let ([_, b], client) = (cluster.keys().await, cluster.proxy().await);
    run(&client, "SELECT keyway.shard_table('jobs', 'k'), keyway.reference_table('kinds')").await;
    run(&client, "CREATE UNLOGGED TABLE jobs (id bigserial, k bigint); CREATE UNLOGGED TABLE kinds (n int)").await;
    let add = format!("INSERT INTO jobs (k) VALUES ({b}) RETURNING id");
    let before = value(&client, &add).await;
    run(&client, "INSERT INTO kinds VALUES (1)").await;
    cluster.machines.crash(1).await;
    cluster.machines.start(1).await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM kinds").await, ["1", "1"]);
    assert_ne!(value(&cluster.machine(1).await, &add).await, before);
}

#[tokio::test]
async fn an_inserts_defaults_have_the_transactions_time() {
    let cluster = Cluster::new().await;
    let columns =
        "k bigint DEFAULT 5, at timestamptz DEFAULT now(), due timestamp DEFAULT CURRENT_TIMESTAMP(6) + '1 day',
                   token text DEFAULT md5(random()::text || now()), doc json DEFAULT to_json(now())";
    cluster.sharded("events", "k", columns).await;
    let [a, b, c, d] = cluster.keys().await;
    let statements = [
        "BEGIN",
        &format!("INSERT INTO events (k) VALUES ({a})"),
        &format!("INSERT INTO events VALUES ({b}) RETURNING k"),
        &format!("INSERT INTO events AS e (at, k) VALUES (DEFAULT, {c}), (DEFAULT, {d})"),
        "INSERT INTO events DEFAULT VALUES",
        "INSERT INTO events (k) SELECT DISTINCT k + 1 FROM events WHERE k > 0 UNION ALL SELECT generate_series(1, 40)",
        "INSERT INTO events (k) SELECT DISTINCT k % 3 AS now FROM events ORDER BY now",
        "WITH new AS (INSERT INTO events (k) SELECT k FROM events RETURNING 1) SELECT count(*) FROM new",
        "SELECT count(*), bool_and(at = now() AND due = now() + '1 day') FROM events",
    ];
    assert_same(&cluster, &statements).await;
}
