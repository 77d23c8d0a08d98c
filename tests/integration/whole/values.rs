//! Unique values and ids.

use super::*;

const WAITERS: &str =
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";

const PROBES_SINCE: &str = "SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() \
    AND query LIKE 'SELECT * FROM keyway.probe_again%' AND query_start > ";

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
    cluster.succeed(&["verify"]).await;
    run(&client, "SELECT keyway.trust_unique('notes', 'id', false)").await;
    let verified = cluster.command(&["verify"]).await;
    assert!(
        verified.stdout.contains("notes_pkey has 1 duplicate across machines, such as (7)"),
        "{}",
        verified.output()
    );
    assert_eq!(sqlstate(&client, "CREATE UNIQUE INDEX ON notes (id)").await, "23505");
    let cut = "ALTER TABLE notes ADD code text UNIQUE DEFAULT left(gen_random_uuid()::text, 0)";
    assert_eq!(sqlstate(&client, cut).await, "23505");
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
async fn a_crash_repeats_no_id_of_an_unlogged_table_and_empties_no_part_of_one() {
    let cluster = Cluster::builder().machines(Machines::private(2).await).start().await;
    let ([_, b], client) = (cluster.keys().await, cluster.proxy().await);
    run(&client, "SELECT keyway.shard_table('jobs', 'k'), keyway.reference_table('kinds')").await;
    run(&client, "CREATE UNLOGGED TABLE jobs (id bigserial, k bigint); CREATE UNLOGGED TABLE kinds (n int)").await;
    let add = format!("INSERT INTO jobs (k) VALUES ({b}) RETURNING id");
    let before = value(&client, &add).await;
    let kept = "SELECT count(*) FROM jobs";
    run(&client, "INSERT INTO kinds VALUES (1)").await;
    cluster.machines.crash(1).await;
    cluster.machines.start(1).await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM kinds").await, ["1", "1"]);
    assert_eq!(cluster.on_machines(kept).await, ["0", "1"]);
    assert_ne!(value(&cluster.machine(1).await, &add).await, before);
}

#[tokio::test]
async fn a_supplied_id_waits_for_a_row_that_has_drawn_it_or_came_in_bulk() {
    let (cluster, [_, b, c, _]) = with_notes().await;
    let (first, second, machine) = (cluster.proxy().await, cluster.proxy().await, cluster.machine(1).await);
    let draw = format!("INSERT INTO notes (k) VALUES ({b}) RETURNING id");
    let [undone, kept] = [7000, 9000]
        .map(|id| format!("INSERT INTO notes SELECT {id} + g, {b} FROM generate_series(0, 999) g RETURNING id"));
    for (insert, ending) in [(&draw, "ROLLBACK"), (&draw, "COMMIT"), (&undone, "ROLLBACK"), (&kept, "COMMIT")] {
        let (id, now) =
            (rows(&first, &format!("BEGIN; {insert}")).await.remove(0), value(&machine, "SELECT now()").await);
        let supply = format!("BEGIN; INSERT INTO notes VALUES ({id}, {c})");
        let (outcome, ()) = tokio::join!(second.batch_execute(&supply), async {
            eventually(&machine, &format!("{PROBES_SINCE} '{now}'"), "t").await;
            run(&first, ending).await;
        });
        let state = outcome.err().and_then(|error| error.code().map(|code| code.code().to_owned()));
        assert_eq!(state.as_deref(), (ending == "COMMIT").then_some("23505"), "{insert}");
        run(&second, "ROLLBACK").await;
    }
    let overlapping = format!("INSERT INTO notes SELECT g, {c} FROM generate_series(9999, 11000) g");
    assert_eq!(sqlstate(&second, &overlapping).await, "23505");

    // A snapshot hides a newer row, but a row of one's own that is deleted is no duplicate.
    run(&second, "BEGIN ISOLATION LEVEL REPEATABLE READ; DELETE FROM notes WHERE id = 9500").await;
    run(&second, &format!("INSERT INTO notes VALUES (9500, {c})")).await;
    let id = value(&first, &draw).await;
    assert_eq!(sqlstate(&second, &format!("INSERT INTO notes VALUES ({id}, {c})")).await, "23505");
}

#[tokio::test]
async fn a_supplied_id_waits_for_a_row_that_a_lock_keeps_from_the_index() {
    let (cluster, [_, b, c, _]) = with_notes().await;
    let (first, second) = (cluster.proxy().await, cluster.proxy().await);
    let (machine, holder) = (cluster.machine(1).await, cluster.machine(1).await);
    let body = "BEGIN PERFORM pg_advisory_xact_lock_shared(7) WHERE NEW.id > 0; RETURN NEW; END";
    run(&machine, &format!("CREATE FUNCTION held() RETURNS trigger LANGUAGE plpgsql AS '{body}'")).await;
    run(&machine, "CREATE TRIGGER held BEFORE INSERT ON notes FOR EACH ROW EXECUTE FUNCTION held()").await;
    let draw = format!("INSERT INTO notes (k) VALUES ({b}); COMMIT");
    for earlier in [String::new(), format!("INSERT INTO notes VALUES (-5, {b})")] {
        run(&first, &format!("BEGIN; {earlier}")).await;
        let now = value(&machine, "SELECT now()").await;
        run(&holder, "SELECT pg_advisory_lock(7)").await;
        tokio::join!(run(&first, &draw), async {
            eventually(&machine, "SELECT count(*) FROM pg_locks WHERE objid = 7 AND NOT granted", "1").await;
            let id = value(&machine, "SELECT last_value FROM notes_id_seq").await;
            run(&second, &format!("INSERT INTO notes VALUES ({id} + 4000, {c})")).await;
            let supply = format!("INSERT INTO notes VALUES ({id}, {c})");
            let (state, ()) = tokio::join!(sqlstate(&second, &supply), async {
                eventually(&machine, &format!("{PROBES_SINCE} '{now}'"), "t").await;
                run(&holder, "SELECT pg_advisory_unlock(7)").await;
            });
            assert_eq!(state, "23505", "after {earlier}");
        });
    }
}

#[tokio::test]
async fn a_supplied_id_waits_for_no_statement_that_cant_draw() {
    let (cluster, [a, b, c, _]) = with_notes().await;
    let (first, second, home) = (cluster.proxy().await, cluster.proxy().await, cluster.machine(0).await);
    run(&first, &format!("INSERT INTO notes (k) VALUES ({a})")).await;
    run(&first, &format!("BEGIN; SELECT FROM notes WHERE k = {a} FOR UPDATE")).await;
    let id = value(&first, "SELECT nextval('notes_id_seq')").await;
    run(&second, &format!("BEGIN; INSERT INTO notes (k) VALUES ({a}), ({b})")).await;
    let waiting = format!("DELETE FROM notes WHERE k = {a}");
    tokio::join!(run(&second, &waiting), async {
        eventually(&home, WAITERS, "1").await;
        run(&first, &format!("INSERT INTO notes VALUES ({id}, {c}); COMMIT")).await;
    });
    assert_eq!(value(&second, &format!("COMMIT; SELECT k FROM notes WHERE id = {id}")).await, c.to_string());
}

#[tokio::test]
async fn a_supplied_uuid_waits_for_the_row_that_has_drawn_it_even_after_a_reindex() {
    let (cluster, [_, b, c, _]) = with_notes().await;
    let (first, second, machine) = (cluster.proxy().await, cluster.proxy().await, cluster.machine(1).await);
    run(&machine, "REINDEX TABLE CONCURRENTLY notes").await;
    for earlier in [String::new(), format!("INSERT INTO notes VALUES (-5, {b});")] {
        let draw = format!("BEGIN; {earlier} INSERT INTO notes (k) VALUES ({b}) RETURNING token");
        let (token, now) = (value(&first, &draw).await, value(&machine, "SELECT now()").await);
        let supply = format!("INSERT INTO notes (k, token) VALUES ({c}, '{token}')");
        let (state, ()) = tokio::join!(sqlstate(&second, &supply), async {
            eventually(&machine, &format!("{PROBES_SINCE} '{now}'"), "t").await;
            run(&first, "COMMIT").await;
        });
        assert_eq!(state, "23505", "after {earlier}");
    }
}

#[tokio::test]
async fn currval_gives_no_value_from_before_a_draw_that_failed() {
    let (cluster, [a, b, ..]) = with_notes().await;
    let (client, insert) = (cluster.proxy().await, |key| format!("INSERT INTO notes (k) VALUES ({key}) RETURNING id"));
    cluster.both("ALTER TABLE notes ADD CHECK (k > 0); CREATE SEQUENCE other").await;
    run(&client, &format!("SELECT nextval('other'); {}", insert(a))).await;
    let before = value(&client, "SELECT lastval()").await;
    assert_eq!(sqlstate(&client, &insert(-1)).await, "23514");
    assert_eq!(value(&client, &format!("SELECT currval('notes_id_seq') > {before}")).await, "t");
    assert_eq!(sqlstate(&client, &format!("BEGIN; {}", insert(-1))).await, "23514");
    run(&client, "ROLLBACK").await;
    for sql in ["SELECT currval('notes_id_seq')", "SELECT lastval()"] {
        assert_refused(&client, sql, "has failed").await;
    }
    assert_eq!(value(&client, "SELECT currval('other')").await, "1");
    let id = value(&client, &insert(b)).await;
    assert_eq!(value(&client, "SELECT currval('notes_id_seq'), lastval()").await, format!("{id}|{id}"));
}

#[tokio::test]
async fn ids_rise_for_a_role_that_has_no_right_on_their_sequence() {
    let cluster = Cluster::builder().user("writer", "").start().await;
    cluster.sharded("notes", "k", "id bigint GENERATED ALWAYS AS IDENTITY, k bigint").await;
    cluster.both("GRANT SELECT, INSERT ON notes TO writer").await;
    let (client, mut ids) = (cluster.proxy_login().user("writer").connect().await, Vec::new());
    for key in (1..30).map(|own| own / 3) {
        let id = value(&client, &format!("INSERT INTO notes (k) VALUES ({key}) RETURNING id")).await;
        ids.push(id.parse::<i64>().unwrap());
    }
    assert!(ids.is_sorted(), "{ids:?}");
}

#[tokio::test]
async fn a_sequence_that_is_set_back_or_has_a_cache_gives_no_id_that_is_taken() {
    let (cluster, [a, b, ..]) = with_notes().await;
    let (client, other) = (cluster.proxy().await, cluster.proxy().await);
    let (draw, duplicates) =
        ("INSERT INTO notes (k) SELECT generate_series(1, 50)", "SELECT count(*) - count(DISTINCT id) FROM notes");
    run(&client, &format!("INSERT INTO notes SELECT g, {b} FROM generate_series(1, 200) g")).await;
    for back in ["ALTER SEQUENCE notes_id_seq RESTART", "SELECT setval('notes_id_seq', 1)"] {
        run(&client, back).await;
        run(&cluster.machine(0).await, &format!("INSERT INTO notes (k) VALUES ({a})")).await;
        run(&client, draw).await;
        assert_eq!(value(&client, duplicates).await, "0", "{back}");
    }
    run(&client, "ALTER SEQUENCE notes_id_seq CACHE 50").await;
    let add = format!("INSERT INTO notes (k) VALUES ({a}) RETURNING id");
    let id: i64 = value(&client, &format!("BEGIN; {add}")).await.parse().unwrap();
    run(&other, &format!("INSERT INTO notes VALUES ({}, {b})", id + 4)).await;
    run(&client, &format!("{add}; COMMIT")).await;
    assert_eq!(value(&client, duplicates).await, "0");

    let late = "CREATE FUNCTION echo() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO notes VALUES (1, OLD.k); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER echo AFTER DELETE ON notes INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION echo()";
    run(&client, late).await;
    assert_refused(&client, &format!("DELETE FROM notes WHERE k = {a}"), "too late").await;
}

#[tokio::test]
async fn a_free_sequence_counts_by_one_until_another_machine_draws_from_it() {
    let cluster = with_items(Cluster::builder()).await;
    cluster.both("CREATE SEQUENCE receipts; CREATE TABLE plain (n bigint DEFAULT nextval('receipts'), k bigint)").await;
    let counted = [
        "SELECT nextval('receipts'), nextval('receipts')",
        "INSERT INTO plain (k) SELECT k FROM items ORDER BY k RETURNING n",
        "SELECT nextval('receipts')",
    ];
    assert_same(&cluster, &counted).await;

    let (client, far) = (cluster.proxy().await, cluster.another_proxy(&[]).await);
    let function = "CREATE FUNCTION draw() RETURNS bigint LANGUAGE sql AS $$ SELECT nextval('s') $$";
    run(&client, &format!("CREATE SEQUENCE s; {function}")).await;
    for (before, value_of_n) in [
        ("SELECT nextval('s'); COMMIT", "nextval('s')"),
        ("BEGIN; SELECT count(*) FROM items", "draw()"),
        ("BEGIN; SELECT nextval('s')", "nextval('s')"),
        ("SELECT", "nextval(lower('S'))"),
    ] {
        run(&client, "DROP SEQUENCE s; CREATE SEQUENCE s").await;
        run(&client, "SELECT nextval('s')").await;
        run(&client, before).await;
        run(&client, &format!("UPDATE items SET n = {value_of_n} WHERE k <= 20; COMMIT")).await;
        run(&far.login().connect().await, &format!("UPDATE items SET n = {value_of_n} WHERE k > 20")).await;
        assert_eq!(value(&client, "SELECT count(DISTINCT n), min(n) > 1 FROM items").await, "40|t", "{before}");
    }
    cluster.succeed(&["verify"]).await;
}

#[tokio::test]
async fn no_change_to_a_sequence_has_two_machines_give_one_value() {
    let (cluster, [a, b, ..]) = with_notes().await;
    let client = cluster.proxy().await;
    let draw = async |key: i64| -> i64 {
        value(&client, &format!("INSERT INTO notes (k) VALUES ({key}) RETURNING id")).await.parse().unwrap()
    };
    assert_eq!(sqlstate(&client, "SELECT setval('notes_id_seq', 102), 1 / (random() * 0)::int").await, "22012");
    assert_eq!(draw(a).await % 4, 1);
    run(&client, "ALTER SEQUENCE notes_id_seq INCREMENT BY 4").await;
    let (first, second) = (draw(a).await, draw(b).await);
    assert_eq!(value(&client, "SELECT increment_by FROM pg_sequences").await, "4", "{first}, {second}");
    assert_refused(&client, "ALTER SEQUENCE notes_id_seq MAXVALUE 9999 CYCLE", "cycles").await;
    assert_same(
        &cluster,
        &["CREATE SEQUENCE turns MAXVALUE 2 CYCLE", "SELECT nextval('turns') FROM generate_series(1, 3)"],
    )
    .await;
}

#[tokio::test]
async fn no_rollback_takes_back_the_first_draws_on_other_machines() {
    let cluster = with_items(Cluster::builder()).await;
    let client = cluster.proxy().await;
    for (options, start, undo) in [
        ("", "SELECT nextval('s')", "ROLLBACK"),
        ("", "SELECT nextval('s'); SAVEPOINT a", "ROLLBACK TO a"),
        ("INCREMENT -1", "CREATE TABLE other ()", "ROLLBACK"),
        ("", "SELECT nextval('s')", "SELECT 1 / 0"),
        ("", "ALTER SEQUENCE s OWNED BY NONE", "ROLLBACK"),
        ("", "SELECT nextval('s'); SAVEPOINT a", "ROLLBACK TO a; SELECT nextval('s')"),
    ] {
        run(&client, &format!("DROP SEQUENCE IF EXISTS s; CREATE SEQUENCE s {options}")).await;
        run(&client, &format!("BEGIN; {start}")).await;
        let undone = rows(&client, "SELECT nextval('s') FROM items").await;
        assert_eq!(client.batch_execute(undo).await.is_ok(), undo.starts_with("ROLLBACK"));
        let later = rows(&cluster.proxy().await, "SELECT nextval('s') FROM generate_series(1, 100)").await;
        assert!(later.iter().all(|value| !undone.contains(value)), "{start}: {undone:?}, then {later:?}");
        run(&client, "COMMIT").await;
    }
}

#[tokio::test]
async fn a_session_that_waits_for_a_first_draw_gets_no_value_of_its() {
    let cluster = with_items(Cluster::builder()).await;
    let (client, waiter, home) = (cluster.proxy().await, cluster.proxy().await, cluster.machine(0).await);
    run(&client, "CREATE SEQUENCE s").await;
    run(&client, "BEGIN; SELECT nextval('s')").await;
    let undone = rows(&client, "SELECT nextval('s') FROM items").await;
    let (later, ()) = tokio::join!(rows(&waiter, "SELECT nextval('s') FROM generate_series(1, 100)"), async {
        eventually(&home, "SELECT count(*) FROM pg_locks WHERE relation = 's'::regclass AND NOT granted", "1").await;
        run(&client, "ROLLBACK").await;
    });
    assert!(later.iter().all(|value| !undone.contains(value)), "{undone:?}, then {later:?}");
}

#[tokio::test]
async fn first_draws_that_a_transaction_cant_make_safely_are_refused_once() {
    let cluster = with_items(Cluster::builder()).await;
    let (client, other) = (cluster.proxy().await, cluster.proxy().await);
    run(&client, "CREATE SEQUENCE small MAXVALUE 1000; CREATE SEQUENCE s").await;
    // These draws pass the values that are set aside, and stay short of the sequence's end.
    let [_, away] = cluster.keys().await;
    run(&client, &format!("DELETE FROM items WHERE k = {away}; INSERT INTO items VALUES ({away}, 0)")).await;
    let draws = |count: u32| {
        format!(
            "BEGIN; SELECT nextval('small'); SELECT nextval('small') FROM items, generate_series(1, {count}) WHERE k = {away}"
        )
    };
    assert_refused(&client, &draws(150), "would repeat so many values").await;
    run(&client, &format!("ROLLBACK; {}; COMMIT", draws(10))).await;

    for own in [&client, &other] {
        run(own, "BEGIN; SELECT nextval('s')").await;
    }
    let draw = async |own: &Client| {
        let outcome = own.batch_execute("SELECT nextval('s') FROM items").await;
        run(own, "COMMIT").await;
        outcome.err().and_then(|error| error.code().map(|code| code.code().to_owned()))
    };
    let mut outcomes = <[_; 2]>::from(tokio::join!(draw(&client), draw(&other)));
    outcomes.sort();
    assert_eq!(outcomes, [None, Some("0A000".to_owned())]);
}

#[tokio::test]
async fn a_draw_interleaves_just_the_sequence_that_it_names() {
    let (cluster, [_, b, ..]) = with_notes().await;
    cluster
        .both("CREATE SEQUENCE tick MAXVALUE 99 CYCLE; CREATE SEQUENCE receipts; CREATE SEQUENCE s; CREATE SEQUENCE t")
        .await;
    let client = cluster.proxy().await;
    run(&client, &format!("INSERT INTO notes VALUES (nextval(pg_get_serial_sequence('notes', 'id')), {b})")).await;
    let by_parameter = format!("SELECT nextval($1::text) FROM notes WHERE k = {b}");
    assert_eq!(client.query(&by_parameter, &[&"s"]).await.unwrap().len(), 1);
    run(&client, "ALTER TABLE notes ADD n bigint DEFAULT nextval('t')").await;
    let by_cursor = [
        "SELECT nextval('receipts'), nextval('receipts')",
        "BEGIN; DECLARE c CURSOR FOR SELECT nextval('receipts') FROM generate_series(1, 3); FETCH ALL c",
        "SELECT currval('receipts'), lastval()",
    ];
    assert_same(&cluster, &by_cursor).await;
    run(&client, &format!("SELECT nextval(lower('S')) FROM notes WHERE k = {b}")).await;
}

#[tokio::test]
async fn a_transaction_reuses_an_id_that_it_has_deleted_without_waiting() {
    let (cluster, [a, b, ..]) = with_notes().await;
    let (open, client) = (cluster.proxy().await, cluster.proxy().await);
    let reuse = format!("DELETE FROM notes WHERE k = {b}; INSERT INTO notes VALUES (2, {a}); ROLLBACK");
    run(&client, &format!("INSERT INTO notes VALUES (2, {b})")).await;
    run(&client, &format!("BEGIN; LOCK notes; {reuse}")).await;
    run(&open, &format!("BEGIN; INSERT INTO notes (k) VALUES ({b})")).await;
    run(&client, &format!("BEGIN; {reuse}")).await;
    assert_eq!(sqlstate(&client, &format!("INSERT INTO notes VALUES (2, {a})")).await, "23505");
}

#[tokio::test]
async fn a_lock_on_the_other_row_hides_no_duplicate() {
    let (cluster, [_, b, c, _]) = with_notes().await;
    let (first, second, machine) = (cluster.proxy().await, cluster.proxy().await, cluster.machine(1).await);
    let draw = format!("INSERT INTO notes (k) VALUES ({b}) RETURNING id");
    let lock = format!("BEGIN; SELECT FROM notes WHERE k = {b} FOR UPDATE");
    let id = value(&first, &format!("BEGIN; {draw}")).await;
    let supply = format!("INSERT INTO notes VALUES ({id}, {c})");
    let (state, ()) = tokio::join!(sqlstate(&second, &supply), async {
        let looks = "SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() \
            AND query LIKE 'SELECT * FROM keyway.probe_again%'";
        eventually(&machine, looks, "t").await;
        run(&first, &format!("COMMIT; {lock}")).await;
    });
    assert_eq!(state, "23505");
    for touch in [lock, format!("BEGIN; DELETE FROM notes WHERE k = {b}")] {
        run(&first, "ROLLBACK").await;
        run(&second, "BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE notes").await;
        let id = value(&first, &draw).await;
        run(&first, &touch).await;
        assert_eq!(sqlstate(&second, &format!("INSERT INTO notes VALUES ({id}, {c})")).await, "40001", "{touch}");
        run(&second, "ROLLBACK").await;
    }
}
