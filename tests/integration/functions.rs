//! Functions and triggers that use sharded tables: they run on their key's machine, or are refused.

use tokio_postgres::Client;

use crate::fixtures::*;
use crate::support::*;

/// Forty accounts, each with an entry that has the same id.
async fn bank(statements: &[&str]) -> (Cluster, Client) {
    let cluster = Cluster::new().await;
    cluster.sharded("accounts", "owner", "owner bigint PRIMARY KEY, balance int, seen text").await;
    let entries =
        "id serial PRIMARY KEY, owner bigint REFERENCES accounts ON DELETE CASCADE, amount int, UNIQUE (owner, id)";
    cluster.sharded("entries", "owner", entries).await;
    cluster.sharded("audit", "owner", "owner bigint, balance int, seen text").await;
    cluster.both("INSERT INTO accounts SELECT n, 100 * n FROM generate_series(1, 40) n").await;
    cluster.both("INSERT INTO entries SELECT owner + 9000, owner, 1 FROM accounts").await;
    for sql in statements {
        cluster.both(sql).await;
    }
    let proxy = cluster.proxy().await;
    (cluster, proxy)
}

async fn assert_answered(cluster: &Cluster, statements: &[&str]) {
    for sql in statements {
        assert_eq!(lines(&cluster.same(Script::queries([*sql])).await, "Error"), [""; 0], "{sql}");
    }
}

async fn assert_refused(proxy: &Client, statements: &[&str]) {
    for sql in statements {
        let error = failure(proxy, sql).await;
        assert_eq!(error.code().code(), "0A000", "{sql}: {error}");
        assert!(error.hint().is_some_and(|hint| hint.contains("keyway.route_function")), "{sql}: {error}");
    }
}

const ALL_ROWS: [&str; 3] =
    ["TABLE accounts ORDER BY 1", "SELECT owner, amount FROM entries ORDER BY 1, 2", "TABLE audit ORDER BY 1, 2, 3"];

const DYNAMIC: &str = "CREATE FUNCTION lookup(what text, who bigint) RETURNS int LANGUAGE plpgsql STABLE AS $$
    DECLARE found int; BEGIN EXECUTE format('SELECT %I FROM accounts WHERE owner = $1', what) INTO found USING who;
    RETURN found; END $$";

#[tokio::test]
async fn a_declared_function_runs_on_its_keys_machine() {
    let stray = "CREATE FUNCTION stray(who bigint, other bigint) RETURNS void LANGUAGE sql AS \
                 'INSERT INTO audit VALUES (who), (other)'";
    let (cluster, proxy) = bank(&[DYNAMIC, stray, "CREATE TABLE rates (rate int)"]).await;
    let [a, b, c, _] = cluster.keys().await;
    assert_refused(&proxy, &["SELECT lookup('balance', 7)"]).await;
    for (rule, code) in [
        ("'lookup', 'nobody'", "42703"),
        ("'lookup', '$3'", "42703"),
        ("'lookup', 'NEW'", "42703"),
        ("'a.b.c', 'who'", "42602"),
        ("'pg_catalog.abs', '$1'", "42809"),
    ] {
        assert_eq!(sqlstate(&proxy, &format!("SELECT keyway.route_function({rule})")).await, code, "{rule}");
    }
    run(&proxy, "SELECT keyway.route_function('lookup', 'who'), keyway.route_function('stray', '$1')").await;
    run(&proxy, "SELECT keyway.route_function('later', 'id')").await;
    assert_eq!(
        rows(&proxy, "SELECT * FROM keyway.functions ORDER BY name").await,
        ["public|later|id|f", "public|lookup|who|t", "public|stray|$1|t"]
    );
    assert_eq!(cluster.on_machines("SELECT count(*) FROM keyway.function_rule").await, ["3"; 4]);

    for key in 1..=8 {
        let calls = [
            format!("SELECT lookup('balance', {key})"),
            format!("SELECT * FROM lookup(who => '{key}', what => 'balance')"),
            format!("SELECT lookup('balance', owner) FROM entries WHERE owner = {key}"),
            format!("DO $$ DECLARE n int := lookup('balance', {key}); BEGIN ASSERT n = {key}00; END $$"),
        ];
        assert_answered(&cluster, &calls.each_ref().map(String::as_str)).await;
        let bound = proxy.query_one("SELECT * FROM lookup('balance', $1)", &[&i64::from(key)]).await.unwrap();
        assert_eq!(bound.get::<_, i32>(0), 100 * key);
    }
    let mut each = rows(&proxy, "SELECT lookup('balance', owner) - 100 * owner FROM entries").await;
    each.dedup();
    assert_eq!(each, ["0"]);
    assert_refused(
        &proxy,
        &[
            "SELECT lookup('balance', 3 + 4)",
            &format!("SELECT lookup('balance', {a}), lookup('balance', {b})"),
            "SELECT lookup('balance', amount) FROM entries",
            "SELECT lookup('balance', n) FROM generate_series(1, 9) n",
            "SELECT lookup('balance', rate) FROM rates",
            "SELECT lookup('balance', max(owner)) FROM entries",
            &format!("INSERT INTO audit VALUES ({a}, lookup('balance', {b})), ({b}, 0)"),
            &format!(
                "UPDATE entries SET amount = {c} WHERE owner = 1 AND amount = 1 RETURNING lookup('balance', amount)"
            ),
        ],
    )
    .await;
    assert_empty(&cluster, "audit").await;
    assert_answered(&cluster, &[&format!("SELECT stray({b}, {c})"), "SELECT owner FROM audit ORDER BY 1"]).await;

    run(&proxy, "SELECT keyway.route_function('lookup', 'what')").await;
    run(&proxy, "SELECT keyway.route_function('lookup', NULL)").await;
    assert_refused(&proxy, &["SELECT lookup('balance', 7)"]).await;
}

#[tokio::test]
async fn a_function_that_plainly_keeps_to_an_argument_needs_no_rule() {
    let (cluster, proxy) = bank(&[
        "CREATE FUNCTION balance_of(bigint) RETURNS int LANGUAGE sql STABLE RETURN (SELECT balance FROM accounts WHERE owner = $1)",
        "CREATE FUNCTION history(owner int) RETURNS TABLE (amount int) LANGUAGE sql STABLE SET search_path = public AS \
         'SELECT amount FROM entries e JOIN accounts a USING (owner) WHERE a.owner = history.owner ORDER BY 1'",
        "CREATE FUNCTION pay(OUT rest int, sum int, who bigint) LANGUAGE plpgsql AS $$
         DECLARE me ALIAS FOR $3; same bigint := who; entry record;
         BEGIN
             IF balance_of(me) < sum THEN RAISE EXCEPTION 'only %', balance_of(who) USING ERRCODE = '22003'; END IF;
             FOR entry IN SELECT * FROM entries WHERE owner = same LOOP sum := sum + entry.amount; END LOOP;
             INSERT INTO entries (owner, amount) VALUES (same, -sum);
             UPDATE accounts SET balance = balance - sum WHERE owner = who RETURNING balance INTO rest;
         EXCEPTION WHEN unique_violation THEN NULL;
         END $$",
        "CREATE VIEW balances AS SELECT owner, balance_of(owner) FROM entries",
    ])
    .await;
    for key in 1..=6 {
        let calls = [
            format!("SELECT pay(5, {key})"),
            format!("SELECT * FROM history({key})"),
            format!("SELECT DISTINCT * FROM balances WHERE owner = {key}"),
        ];
        assert_answered(&cluster, &calls.each_ref().map(String::as_str)).await;
    }
    assert_answered(&cluster, &ALL_ROWS).await;

    for body in [
        "RETURN (SELECT count(*) FROM accounts WHERE owner <> who)",
        "RETURN count(*) FROM accounts WHERE owner = who OR balance > 0",
        "RETURN balance_of(who) + balance_of(other)",
        "who := who + 1; RETURN balance_of(who)",
        "$1 = 3; RETURN balance_of(who)",
        "SELECT 3 INTO who; RETURN balance_of(who)",
        "f.who := 3; RETURN balance_of(who)",
        "GET DIAGNOSTICS who = ROW_COUNT; RETURN balance_of($1)",
        "FOR who IN 1 .. 3 LOOP RETURN balance_of(who); END LOOP",
        "DECLARE who int := 3; BEGIN RETURN balance_of(who); END",
        "DECLARE me ALIAS FOR who; BEGIN me := 3; RETURN balance_of(who); END",
        "IF false THEN other := who; END IF; RETURN balance_of(who) + balance_of(other)",
        "RAISE NOTICE '%', (SELECT count(*) FROM accounts); RETURN balance_of(who)",
        "CASE WHEN EXISTS (TABLE audit) THEN NULL; ELSE RETURN balance_of(who); END CASE",
        "RETURN f(who + 1, 0) + balance_of(who)",
    ] {
        let create = |handler: &str| {
            let code = format!("BEGIN {body}; {handler} END");
            format!(
                "CREATE OR REPLACE FUNCTION f(who bigint, other bigint) RETURNS int LANGUAGE plpgsql AS $$ {code} $$"
            )
        };
        // Code that has a handler can't be run a statement at a time.
        run(&proxy, &create("EXCEPTION WHEN unique_violation THEN RETURN 0;")).await;
        let call = format!("SELECT f(1, 2) -- {body}");
        assert_refused(&proxy, &[&call]).await;
        cluster.both(&create("")).await;
        match proxy.simple_query(&call).await {
            Ok(_) => assert_answered(&cluster, &[&call]).await,
            Err(_) => assert_refused(&proxy, &[&call]).await,
        }
    }
    // In SQL, a column hides an argument of its name.
    run(&proxy, "CREATE FUNCTION g(owner int) RETURNS void LANGUAGE sql AS 'DELETE FROM audit WHERE owner = owner'")
        .await;
    assert_refused(&proxy, &["SELECT g(1)"]).await;
}

fn trigger_function(name: &str, body: &str) -> String {
    format!("CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ {body}; RETURN NEW; END $$")
}

#[tokio::test]
async fn ordinary_triggers_need_no_rule() {
    let (cluster, _) = bank(&[
        &trigger_function("touch", "BEGIN NEW.seen := TG_OP"),
        "CREATE TRIGGER touch BEFORE UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION touch()",
        &trigger_function(
            "audit",
            "DECLARE r accounts%ROWTYPE; BEGIN
             IF TG_OP = 'DELETE' THEN r := OLD; ELSE r = NEW; INSERT INTO audit VALUES (NEW.*); END IF;
             INSERT INTO audit SELECT r.*;
             INSERT INTO audit (owner, seen) VALUES (CASE WHEN TG_OP = 'DELETE' THEN OLD.owner ELSE NEW.owner END, TG_OP)",
        ),
        "CREATE TRIGGER audit AFTER UPDATE OR DELETE ON accounts FOR EACH ROW EXECUTE FUNCTION audit()",
        &trigger_function(
            "tally",
            "DECLARE who bigint; BEGIN who := coalesce(NEW.owner, OLD.owner);
             UPDATE accounts SET balance = (SELECT sum(amount) FROM entries WHERE owner = who) WHERE owner = who;
             PERFORM FROM entries WHERE id = NEW.id",
        ),
        "CREATE TRIGGER tally AFTER INSERT OR DELETE ON entries FOR EACH ROW EXECUTE FUNCTION tally()",
    ])
    .await;
    let writes = [
        "UPDATE accounts SET balance = 0",
        "INSERT INTO entries (owner, amount) VALUES (1, 5), (2, 6), (3, 7), (4, 8)",
        "DELETE FROM accounts WHERE owner % 3 = 0",
    ];
    assert_answered(&cluster, &[writes, ALL_ROWS].concat()).await;
}

#[tokio::test]
async fn a_trigger_that_may_read_other_keys_is_refused_until_vouched_for() {
    let (cluster, proxy) = bank(&[
        &trigger_function("peek", "BEGIN NULL"),
        "CREATE TRIGGER peek AFTER UPDATE OR DELETE ON entries FOR EACH ROW EXECUTE FUNCTION peek()",
        "CREATE VIEW small AS SELECT * FROM entries WHERE amount < 10",
        "CREATE FUNCTION clear(who bigint) RETURNS void LANGUAGE sql AS 'DELETE FROM entries WHERE owner = who'",
        "CREATE FUNCTION total() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM accounts'",
    ])
    .await;
    let update = "UPDATE entries SET amount = 2 WHERE owner = 7";
    for body in [
        "PERFORM count(*) FROM entries",
        "PERFORM total()",
        "PERFORM FROM accounts WHERE owner = NEW.amount",
        "PERFORM FROM accounts WHERE balance = NEW.id",
        "INSERT INTO audit VALUES (NEW.owner + 1)",
        "NEW.owner := 3; DELETE FROM audit WHERE owner = NEW.owner",
        "SELECT 1, 2, 3 INTO NEW; DELETE FROM audit WHERE owner = NEW.owner",
        "EXECUTE 'INSERT INTO audit VALUES ($1)' USING OLD.owner",
    ] {
        cluster.both(&trigger_function("peek", &format!("BEGIN {body}"))).await;
        assert_refused(&proxy, &[&format!("{update} -- {body}")]).await;
    }
    let indirect = [
        "DELETE FROM small",
        "DELETE FROM accounts WHERE owner = 8",
        "SELECT clear(9)",
        "DO 'BEGIN DELETE FROM entries WHERE owner = 10; END'",
        "INSERT INTO entries VALUES (9011, 11, 0) ON CONFLICT (owner, id) DO UPDATE SET amount = 30",
    ];
    assert_refused(&proxy, &indirect).await;
    assert_answered(&cluster, &["INSERT INTO entries (owner, amount) VALUES (7, 70)", "UPDATE accounts SET seen = ''"])
        .await;
    run(&proxy, "SELECT keyway.route_function('peek', 'NEW')").await;
    assert_answered(&cluster, &[&[update][..], &indirect, &ALL_ROWS].concat()).await;
}

#[tokio::test]
async fn procedures_sorted_calls_and_copy_follow_the_same_rules() {
    let (cluster, proxy) = bank(&[
        "CREATE FUNCTION balance_of(who bigint) RETURNS int LANGUAGE sql STABLE AS \
         'SELECT balance FROM accounts WHERE owner = who'",
        "CREATE PROCEDURE deposit(OUT total int, who bigint, sum int DEFAULT 1) LANGUAGE plpgsql AS $$ BEGIN
         UPDATE accounts SET balance = balance + sum WHERE owner = who RETURNING balance INTO total; COMMIT; END $$",
        "CREATE PROCEDURE reset(who bigint) LANGUAGE sql AS 'UPDATE accounts SET balance = 0'",
        &trigger_function("peek", "BEGIN PERFORM count(*) FROM audit"),
        "CREATE TRIGGER peek AFTER INSERT ON audit FOR EACH ROW EXECUTE FUNCTION peek()",
    ])
    .await;
    for key in 1..=6 {
        let calls =
            [format!("CALL deposit(NULL, {key})"), format!("CALL deposit(sum => 3, total => NULL, who => {key})")];
        assert_answered(&cluster, &calls.each_ref().map(String::as_str)).await;
        let total = proxy.query_one("CALL deposit(NULL, $1, 0)", &[&i64::from(key)]).await.unwrap();
        assert_eq!(total.get::<_, i32>(0), 100 * key + 4);
    }
    let across = [
        "SELECT owner, balance_of(owner) FROM entries ORDER BY 2 DESC LIMIT 7",
        "SELECT sum(balance_of(owner)), count(DISTINCT balance_of(owner)) FROM entries WHERE balance_of(owner) > 300",
        "SELECT b FROM entries e, balance_of(e.owner) b ORDER BY 1",
        "SELECT balance_of(7), count(*) FROM entries HAVING count(*) > 0",
        "UPDATE entries SET amount = balance_of(owner)",
    ];
    assert_answered(&cluster, &[&across[..], &ALL_ROWS].concat()).await;
    assert_refused(&proxy, &["CALL deposit(NULL, 1 + 1)", "COPY audit FROM STDIN"]).await;
    assert_answered(&cluster, &[&["CALL reset(1)"][..], &ALL_ROWS].concat()).await;
}
