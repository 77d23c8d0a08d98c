//! The simple and extended protocols, message for message against Postgres.

use tokio_postgres::types::{FromSql, Type};

use crate::fixtures::*;
use crate::support::Format::{Binary, Text};
use crate::support::*;

const BY_ID: &str = "SELECT * FROM items WHERE id = $1";
const INSERT: &str = "INSERT INTO items VALUES ($1, 'new')";
const INT4: u32 = 23;

#[tokio::test]
async fn flush_brings_replies_and_errors_without_a_sync() {
    let (cluster, [_, b, c, _]) = items(Cluster::builder()).await;
    let script = Script::new().parse("s", BY_ID, &[]).describe_statement("s").flush().until(b'T');
    let script = script.call("s", &[&b]).flush().until(b'C').call("s", &[&c]).flush().until(b'C').sync();
    let script = script.parse("", "SELECT * FROM missing", &[]).describe_statement("").flush().until(b'E').sync();
    let script = script.parse("", "SELEC", &[]).flush().until(b'E').call("s", &[&b]).flush().sync();
    let script = script.parse("", BY_ID, &[]).flush().until(b'1').bind("", "", &[&c]).flush().until(b'2').sync();
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["42P01", "42601"]);
}

#[tokio::test]
async fn pipelined_batches_are_answered_in_order() {
    let (cluster, [a, ..]) = items(Cluster::builder().one_connection()).await;
    let mut script = Script::new().parse("s", BY_ID, &[]);
    for id in 1..=100 {
        script = script.call("s", &[&id]).send_sync().call("s", &[&id]).send_sync();
        script = script.statement(INSERT, &[&a]).send_sync().send_query("SELECT count(*) FROM items");
    }
    let transcript = cluster.same((0..400).fold(script, |script, _| script.until_ready())).await;
    assert_eq!(lines(&transcript, "Error"), ["23505"; 100]);
}

#[tokio::test]
async fn a_batch_is_one_transaction() {
    let (cluster, [a, b, c, d]) = empty_items(Cluster::builder()).await;
    let batch = |script: Script, ids: [i64; 4]| ids.iter().fold(script, |script, id| script.call("s", &[id])).sync();
    let script = Script::new().parse("s", INSERT, &[]).query(&insert(c));
    let transcript = cluster.same(batch(script, [a, b, c, d]).query(ALL_ITEMS)).await;
    assert_eq!(lines(&transcript, "Row"), [format!("{c}|new")]);

    let script = Script::new().query("DELETE FROM items").parse("s", INSERT, &[]);
    assert_eq!(lines(&cluster.same(batch(script, [a, b, c, d]).query(ALL_ITEMS)).await, "Row").len(), 4);
    assert_placed(&cluster, "items", "id").await;
}

#[tokio::test]
async fn a_flushed_batch_still_rolls_back_whole() {
    let (cluster, [a, b, ..]) = empty_items(Cluster::builder()).await;
    let script = Script::new().statement(INSERT, &[&a]).flush().until(b'C').statement(INSERT, &[&b]);
    let script = script.statement(ALL_ITEMS, &[]).statement("SELECT 1 / $1", &[&0]).statement(INSERT, &[&99]).sync();
    assert_eq!(lines(&cluster.same(script).await, "Row").len(), 2);
    assert_empty(&cluster, "items").await;
}

#[tokio::test]
async fn statements_of_one_query_commit_or_fail_together() {
    let (cluster, [a, b, c, d]) = empty_items(Cluster::builder()).await;
    let [a, b, c, d] = [a, b, c, d].map(insert);
    let failing = [format!("{a}; {b}; {a}; {c}"), format!("{a}; {b}; SELEC"), format!("{b}; {c}; SELECT 1 / 0")];
    assert_eq!(lines(&cluster.same(Script::queries(failing)).await, "Error"), ["23505", "42601", "22012"]);
    assert_empty(&cluster, "items").await;
    cluster.same(Script::queries([format!("{a};; {b}; SELECT ';' /* ; */; {ALL_ITEMS}; {c}; {d}; -- ;")])).await;
    assert_placed(&cluster, "items", "id").await;
}

#[tokio::test]
async fn transaction_commands_inside_one_query() {
    let (cluster, keys) = empty_items(Cluster::builder()).await;
    let [a, b, c, d] = keys.map(insert);
    for query in [
        format!("BEGIN; {a}; {b}; COMMIT; {c}; SELECT 1 / 0"),
        format!("{a}; BEGIN; {b}"),
        format!("{a}; {b}; COMMIT; {c}; {d}; ROLLBACK; {d}"),
        format!("BEGIN; {a}; SELECT 1 / 0; ROLLBACK"),
        format!("{a}; SAVEPOINT s; {b}"),
        format!("BEGIN; {b}; SAVEPOINT s; {c}; ROLLBACK TO s; {d}; COMMIT"),
        format!("{b}; VACUUM items"),
    ] {
        cluster.same(Script::queries([&query, "ROLLBACK", ALL_ITEMS, "DELETE FROM items"])).await;
    }
}

#[tokio::test]
async fn empty_statements() {
    let cluster = Cluster::new().await;
    let script = Script::queries(["", " ; ;", "-- nothing", "/* a /* nested */ one */"]).sync();
    let script = script.statement("", &[]).describe_statement("").sync().statement("SELECT 1; SELECT 2", &[]).sync();
    assert_eq!(cluster.same(script).await.iter().filter(|line| *line == "Empty").count(), 5);
}

#[tokio::test]
async fn a_portal_on_a_fan_out_suspends_and_resumes() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let script = Script::new().parse("all", ALL_ITEMS, &[]).bind("", "all", &[]).execute("", 30).flush().until(b's');
    let script = script.execute("", 70).execute("", 1).execute("", 1).sync();
    // Inside a transaction, portals outlive Sync and take turns with other statements.
    let script = script.query("BEGIN").bind("p", "all", &[]).bind("q", "all", &[]).execute("p", 7).sync();
    let script =
        script.execute("q", 3).statement(BY_ID, &[&b]).execute("p", 50).sync().query("SELECT count(*) FROM items");
    let script = script.execute("p", 0).close_portal("p").sync().query("COMMIT").execute("q", 1).sync();
    let transcript = cluster.same(script).await;
    assert_eq!(transcript.iter().filter(|line| *line == "Suspended").count(), 5);
    assert_eq!(lines(&transcript, "Error"), ["34000"]);
}

#[tokio::test]
async fn a_keyed_portal_suspends_and_resumes() {
    let cluster = Cluster::new().await;
    cluster.sharded("events", "owner", "owner int, n int").await;
    let [_, b, c, _] = cluster.keys().await;
    cluster.both(&format!("INSERT INTO events VALUES {}", list(1..=5, |n| format!("({b}, {n}), ({c}, -{n})")))).await;
    let script = Script::new().query("BEGIN").parse("s", "SELECT n FROM events WHERE owner = $1 ORDER BY n", &[]);
    let script = script.bind("b", "s", &[&b]).bind("c", "s", &[&c]).execute("c", 2).execute("b", 2).sync();
    let script = script.describe_portal("b").execute("b", 9).execute("c", 1).sync().query("ROLLBACK");
    assert_eq!(lines(&cluster.same(script).await, "Row"), ["-5", "-4", "1", "2", "3", "4", "5", "-3"]);
}

#[tokio::test]
async fn forty_thousand_parameters() {
    let (cluster, _) = empty_items(Cluster::builder()).await;
    let numbers: Vec<i64> = (1..=40_000).collect();
    let values: Vec<&dyn ToString> = numbers.iter().map(|number| number as _).collect();
    let insert = format!("INSERT INTO items VALUES {}", list(1..=20_000, |n| format!("(${}, ${})", 2 * n - 1, 2 * n)));
    let select = format!("SELECT count(*), max(note) FROM items WHERE id IN ({})", list(&numbers, |n| format!("${n}")));
    let script = Script::new().statement(&insert, &values).sync().parse("s", &select, &[20; 40_000]);
    let transcript = cluster.same(script.describe_statement("s").call("s", &values).sync()).await;
    assert_eq!(lines(&transcript, "Row"), ["20000|9998"]);
}

#[tokio::test]
async fn a_name_can_be_prepared_again_once_it_is_released() {
    let (cluster, [_, b, c, _]) = items(Cluster::builder().one_connection()).await;
    for release in ["DISCARD ALL", "DEALLOCATE s", "DEALLOCATE PREPARE \"s\"", "DEALLOCATE ALL"] {
        let script =
            Script::new().parse("s", BY_ID, &[]).call("s", &[&b]).sync().query(release).call("s", &[&b]).sync();
        let script = script.parse("s", "SELECT note FROM items WHERE id = $1", &[]).call("s", &[&b]).call("s", &[&c]);
        assert_eq!(lines(&cluster.same(script.sync()).await, "Error"), ["26000"], "{release}");
    }
    let script = Script::new().parse("s", BY_ID, &[]).close_statement("s").parse("s", "SELECT 1", &[]).call("s", &[]);
    assert_eq!(lines(&cluster.same(script.sync().query("DEALLOCATE missing")).await, "Error"), ["26000"]);
}

#[tokio::test]
async fn statement_and_portal_names() {
    let (cluster, [a, b, ..]) = items(Cluster::builder()).await;
    let prepared = || Script::new().parse("s", BY_ID, &[]).sync();
    let unnamed = || Script::new().parse("", BY_ID, &[]).sync();
    for (script, errors) in [
        (prepared().parse("s", "SELECT 1", &[]).sync().call("s", &[&b]), vec!["42P05"]),
        (prepared().describe_statement("x").sync().describe_portal("x"), vec!["26000", "34000"]),
        (prepared().close_statement("x").close_portal("x"), vec![]),
        (prepared().bind("p", "s", &[&a]).bind("p", "s", &[&b]), vec!["42P03"]),
        (prepared().bind("p", "s", &[&a]).sync().execute("p", 0), vec!["34000"]),
        (prepared().bind("", "s", &[&a]).bind("", "s", &[&b]).execute("", 0), vec![]),
        (prepared().call("s", &[]).sync().call("s", &[&a, &b]), vec!["08P01", "08P01"]),
        (prepared().call("s", &[&"x"]), vec!["22P02"]),
        (Script::new().parse("s", "SELECT missing", &[]).sync().call("s", &[]), vec!["42703", "26000"]),
        (unnamed().call("", &[&a]).sync().call("", &[&b]), vec![]),
        (unnamed().query("SELECT 1").call("", &[&b]), vec!["26000"]),
    ] {
        assert_eq!(lines(&cluster.same(script.sync()).await, "Error"), errors);
    }
}

#[tokio::test]
async fn clients_that_share_a_connection_keep_their_own_statements() {
    let (cluster, keys) = items(Cluster::builder().one_connection()).await;
    let mut clients = Vec::new();
    for column in ["id", "note"] {
        let mut client = cluster.proxy_login().raw().await;
        let sql = format!("SELECT {column} FROM items WHERE id = $1");
        client.play(&Script::new().parse("s", &sql, &[]).parse("", &sql, &[]).sync()).await;
        clients.push(client);
    }
    for (name, id) in ["s", ""].into_iter().flat_map(|name| keys.map(|id| (name, id))) {
        let script = Script::new().call(name, &[&id]).sync();
        assert_eq!(lines(&clients[0].play(&script).await, "Row"), [format!("{id}")]);
        assert_eq!(lines(&clients[1].play(&script).await, "Row"), [format!("n{id}")]);
    }
    clients[0].query("DISCARD ALL").await;
    assert_eq!(lines(&clients[1].play(&Script::new().call("s", &[&1]).sync()).await, "Row"), ["n1"]);
}

#[tokio::test]
async fn preparing_again_sees_an_added_column() {
    let (cluster, keys) = items(Cluster::builder().one_connection()).await;
    let use_everywhere = |script: Script, name| {
        let script = script.parse(name, BY_ID, &[]).describe_statement(name).sync();
        keys.iter().fold(script, |script, id| script.call(name, &[id]).sync()).query(ALL_ITEMS)
    };
    let script = use_everywhere(Script::new(), "old").query("ALTER TABLE items ADD COLUMN extra int DEFAULT 7");
    let transcript = cluster.same(use_everywhere(script, "new")).await;
    assert_eq!(lines(&transcript, "Row").iter().filter(|row| row.ends_with("|7")).count(), 104);
    assert!(lines(&cluster.same(use_everywhere(Script::new(), "old")).await, "Error").is_empty());
}

#[tokio::test]
async fn binary_parameters_and_results() {
    let (cluster, keys) = items(Cluster::builder()).await;
    let mut script = Script::new().parse("wide", BY_ID, &[]).parse("narrow", BY_ID, &[INT4]);
    for id in keys {
        script = script.bind_as("", "wide", &[Binary], &[Some(&id.to_be_bytes())], &[Binary]).execute("", 0);
        script = script.bind_as("", "narrow", &[Binary], &[Some(&(id as i32).to_be_bytes())], &[Text, Binary]);
        script = script.describe_portal("").execute("", 0).sync();
    }
    script = script.bind_as("", "wide", &[], &[None], &[]).execute("", 0).sync();
    for sql in ["SELECT note FROM items ORDER BY id DESC LIMIT 5", "SELECT count(*), sum(id), avg(id) FROM items"] {
        script =
            script.parse("", sql, &[]).bind_as("", "", &[], &[], &[Binary]).describe_portal("").execute("", 0).sync();
    }
    script = script.bind_as("", "wide", &[Binary], &[Some(&[0; 9])], &[]).execute("", 0).sync();
    let transcript = cluster.same(script).await;
    assert_eq!((lines(&transcript, "Row").len(), lines(&transcript, "Error")), (14, vec!["22P03"]));
}

#[tokio::test]
async fn an_enum_decodes_with_the_type_that_the_driver_looked_up() {
    #[derive(Debug, PartialEq)]
    struct Label(Vec<u8>);
    impl FromSql<'_> for Label {
        fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
            Ok(Self(raw.to_vec()))
        }
        fn accepts(column: &Type) -> bool {
            column.name() == "mood"
        }
    }

    let cluster = Cluster::new().await;
    let [_, b] = cluster.keys().await;
    run(&cluster.machine(1).await, "CREATE TYPE uses_up_oids AS ENUM ('a'); DROP TYPE uses_up_oids").await;
    cluster.both("CREATE TYPE mood AS ENUM ('calm', 'cross')").await;
    cluster.sharded("people", "id", "id bigint, now mood, past mood[]").await;
    cluster.both(&format!("INSERT INTO people VALUES ({b}, 'cross', '{{calm}}')")).await;
    let row = cluster.proxy().await.query_one("SELECT now, past FROM people WHERE id = $1", &[&b]).await.unwrap();
    assert_eq!(row.get::<_, Label>(0), Label(b"cross".into()));
    assert_eq!(row.get::<_, Vec<Label>>(1), [Label(b"calm".into())]);
    let home_oid = value(&cluster.machine(0).await, "SELECT 'mood'::regtype::oid").await;
    assert_eq!(row.columns()[0].type_().oid().to_string(), home_oid);
}

#[tokio::test]
async fn notices_arrive_once() {
    let (cluster, [_, b, ..]) = empty_items(Cluster::builder()).await;
    let function = "CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql \
                    AS $$ BEGIN RAISE NOTICE 'adding %', NEW.id; RETURN NEW; END $$";
    let trigger = "CREATE TRIGGER announce BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION announce()";
    let script = Script::queries([function, trigger, &insert(b), "DROP TABLE IF EXISTS missing", "COMMIT"]);
    let transcript = cluster.same(script.query("BEGIN").query("BEGIN").statement(INSERT, &[&99]).sync()).await;
    assert_eq!(lines(&transcript, "Notice").len(), 5);
}

#[tokio::test]
async fn an_error_keeps_its_fields() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    for sql in [insert(b), format!("SELECT missing FROM items WHERE id = {b}"), "SELECT id, missing FROM items".into()]
    {
        let mut errors = Vec::new();
        for login in [cluster.oracle_login(), cluster.proxy_login()] {
            let mut client = login.raw().await;
            client.query(&sql).await;
            errors.push("SCMDPstn".chars().map(|tag| client.last_error.get(&tag).cloned()).collect::<Vec<_>>());
        }
        assert_eq!(errors[0], errors[1], "{sql}");
    }
}

#[tokio::test]
async fn a_finished_portal_that_gave_rows_can_be_executed_again() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let (keyed, insert) =
        (format!("UPDATE items SET note = 'x' WHERE id = {b}"), "INSERT INTO items VALUES (-1, 'new')");
    for sql in ["SHOW work_mem", &keyed, &format!("{keyed} RETURNING 1"), &format!("{insert} RETURNING id")] {
        let script = Script::new().parse("", sql, &[]).bind("p", "", &[]).execute("p", 0).execute("p", 0);
        assert_eq!(lines(&cluster.same(script.sync()).await, "Error").len(), usize::from(sql == keyed), "{sql}");
    }
}
