//! DDL reconciles and reloads only what it concerns, with the same result as a pass over everything.

use itertools::Itertools;
use serde_json::{Value, json};
use tokio_postgres::Client;

use crate::support::*;

/// The rows that this backend has changed, but for `reconcile`'s own note.
const WORK: &str = "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_xact_all_tables \
                    WHERE schemaname IN ('pg_catalog', 'keyway') AND relname <> 'schema_change'";

/// Gives samples as a proxy does, but however few the partitions are.
async fn describe(machine: &Client, known: &Value) -> Value {
    let relations = known["relations"].as_array().into_iter().flatten();
    let alike =
        relations.filter(|own| !own["partition"].is_null()).into_group_map_by(|own| own["partition"].to_string());
    let sample = |set: &Vec<&Value>| {
        let (lowest, highest) = set.iter().filter_map(|own| own["oid"].as_u64()).minmax().into_option().unwrap();
        format!("{{{},{lowest},{highest}}}", set[0]["partition"]["parent"])
    };
    let sql = format!("SELECT keyway.describe($1, '{{{}}}')", alike.values().map(sample).join(","));
    serde_json::from_str(machine.query_one(&sql, &[&known["mark"].as_str()]).await.unwrap().get(0)).unwrap()
}

/// Takes in what is new, as a proxy does, and compares the result with a whole description. Gives whether that was needed.
async fn catch_up(home: &Client, known: &mut Value, sql: &str) -> bool {
    let (news, whole) = (describe(home, known).await, describe(home, &json!({})).await);
    if let Some(scope) = news["scope"].as_array() {
        for (part, owner) in [("relations", "oid"), ("types", "relation")] {
            let items = |from: &Value| from[part].as_array().cloned().unwrap_or_default();
            let kept = items(known).into_iter().filter(|item| !scope.contains(&item[owner]));
            let (mut patched, mut wanted): (Vec<_>, _) = (kept.chain(items(&news)).collect(), items(&whole));
            // Postgres changes its estimates by itself.
            patched.iter_mut().chain(&mut wanted).for_each(|item| item["rows"] = Value::Null);
            assert_eq!(patched.iter().find(|item| !wanted.contains(item)), None, "stale after {sql}");
            assert_eq!(patched.len(), wanted.len(), "after {sql}");
        }
        for part in ["functions", "operators", "collations", "acts_only_by_name"] {
            let patched = if news[part].is_null() { &known[part] } else { &news[part] };
            assert_eq!(*patched, whole[part], "after {sql}");
        }
    }
    *known = whole;
    news["scope"].is_null()
}

#[tokio::test]
async fn a_pass_over_everything_finds_nothing_that_ddl_has_missed() {
    let cluster = Cluster::new().await;
    let (client, home, other) = (cluster.proxy().await, cluster.machine(0).await, cluster.machine(1).await);
    let mut known = describe(&home, &json!({})).await;
    let mut is_open = false;
    for line in include_str!("scope.sql").lines().skip(1) {
        let sql = line.trim_start_matches('+');
        run(&client, sql).await;
        is_open = (is_open || sql.starts_with("BEGIN")) && !sql.ends_with("COMMIT");
        if is_open {
            continue;
        }
        assert_eq!(catch_up(&home, &mut known, sql).await, line.starts_with('+'), "{sql}");
        let mut orders = "NULL".to_owned();
        for machine in [&home, &other] {
            let check = format!("BEGIN; {WORK}; SELECT keyway.reconcile({orders}); {WORK}; ROLLBACK");
            let answers = rows(machine, &check).await;
            assert_eq!(answers[0], answers[2], "work was left after {sql}");
            orders = format!("'{}'", answers[1]);
        }
    }
}

#[tokio::test]
async fn proxies_follow_changes_that_overlap_or_are_uncommitted() {
    let cluster = Cluster::new().await;
    let second = cluster.another_proxy(&[]).await;
    let (one, two, home) = (cluster.proxy().await, second.login().connect().await, cluster.machine(0).await);
    run(&one, "CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'").await;
    cluster.sharded("a", "k", "k int8").await;
    run(&one, "INSERT INTO a SELECT generate_series(1, 40)").await;

    // Neither transaction sees the other's part, and the view gains the trigger.
    let mut known = describe(&home, &json!({})).await;
    run(&one, "BEGIN; CREATE TRIGGER pass BEFORE INSERT ON a FOR EACH ROW EXECUTE FUNCTION pass()").await;
    for (client, sql) in [(&two, "CREATE VIEW v AS TABLE a"), (&one, "COMMIT")] {
        run(client, sql).await;
        assert!(!catch_up(&home, &mut known, sql).await);
    }

    // A name passes from a sharded table to a plain one, and the first's row type has another OID on each machine.
    let swap = "ALTER TABLE a RENAME TO b; CREATE TABLE a (k int8); INSERT INTO a SELECT generate_series(1, 7)";
    let counts = "SELECT (SELECT count(*) FROM a), (SELECT count(*) FROM b), (SELECT count(*) FROM v)";
    assert_eq!(value(&one, &format!("BEGIN; {swap}; {counts}")).await, "7|40|40");
    assert_eq!(value(&one, "ROLLBACK; SELECT count(*) FROM a").await, "40");
    run(&one, swap).await;
    let row_type: u32 = value(&home, "SELECT 'b'::regtype::oid").await.parse().unwrap();
    for client in [&one, &two] {
        assert_eq!(value(client, counts).await, "7|40|40");
        for key in cluster.keys::<4>().await {
            let statement = client.prepare(&format!("SELECT b FROM b WHERE k = {key}")).await.unwrap();
            assert_eq!(statement.columns()[0].type_().oid(), row_type);
        }
    }

    run(&two, "DROP TABLE a").await;
    assert!(catch_up(&home, &mut known, "a missed commit").await);
}

#[tokio::test]
async fn a_parent_keeps_one_partitions_trigger_while_many_others_come_and_go() {
    let cluster = Cluster::new().await;
    let client = cluster.proxy().await;
    let create = |day| format!("CREATE TABLE day{day} PARTITION OF days FOR VALUES IN ({day});");
    let schema = "CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n := count(*) FROM days; RETURN NEW; END';
        SELECT keyway.shard_table('days', 'k'); CREATE TABLE days (k int8, d int, n int) PARTITION BY LIST (d)";
    run(&client, &format!("{schema}; {}", (0..20).map(create).collect::<String>())).await;
    run(&client, "CREATE TRIGGER tally BEFORE INSERT ON day9 FOR EACH ROW EXECUTE FUNCTION tally()").await;
    let insert = "INSERT INTO days VALUES (1, 9)";
    for change in [create(20), "DROP TABLE day0".to_owned(), format!("BEGIN; {}", create(21))] {
        run(&client, &change).await;
        let error = client.batch_execute(insert).await.unwrap_err();
        assert_eq!(error.code().map(|own| own.code()), Some("0A000"), "after {change}");
    }
    run(&client, "ROLLBACK; DROP TRIGGER tally ON day9").await;
    run(&client, insert).await;
}
