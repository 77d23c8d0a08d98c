//! SQL's PREPARE, EXECUTE and DEALLOCATE.

use crate::fixtures::*;
use crate::support::*;

#[tokio::test]
async fn execute_gives_postgres_s_answers_and_errors() {
    let (cluster, [_, b, c, _]) = items(Cluster::builder().one_connection()).await;
    cluster.both("CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN brief AS varchar(2)").await;
    cluster.sharded("late", "id", "id bigint UNIQUE DEFERRABLE INITIALLY DEFERRED").await;
    let queries = format!(
        "PREPARE one(bigint) AS SELECT * FROM items WHERE id = $1
        EXECUTE one({b})
        EXECUTE ONE ('{c}')
        EXECUTE one(-1)
        EXECUTE one(NULL)
        EXECUTE one(2.6)
        EXECUTE one(length('abc') * 2 + 1)
        EXECUTE one('x')
        EXECUTE one(true)
        EXECUTE one('1'::text)
        EXECUTE one(99999999999999999999)
        EXECUTE one((SELECT max(id) FROM items))
        EXECUTE one(count(*))
        EXECUTE one(id)
        EXECUTE one($1)
        EXECUTE one
        EXECUTE one()
        EXECUTE one(1, 2)
        EXECUTE nosuch(1)
        PREPARE one AS SELECT 1
        PREPARE bad(nosuch) AS SELECT $1
        PREPARE bad AS SELECT nosuch FROM items
        PREPARE bad AS DROP TABLE items
        PREPARE \"Many\" AS SELECT count(*), max(note) FROM items WHERE id = ANY ($1) OR note = $2
        EXECUTE \"Many\"(ARRAY[1, 2, 3], 'n' || 50)
        EXECUTE \"Many\"('{{4,5}}', 007)
        PREPARE typed(mood, brief, float8, numeric, bool) AS SELECT $1::text, $2, $3, $4, $5 FROM items WHERE id = {b}
        EXECUTE typed('glad', 'ab', 1 / 3.0, -1.50, true)
        EXECUTE typed('glad', 'ab', '0.1', -1.50, false)
        EXECUTE typed('glad', 'ab' || 'c', 1, 1, true)
        BEGIN; PREPARE put AS INSERT INTO items VALUES ($1, $2), ($1 + 1, $2); EXECUTE put(200, 'x'); ROLLBACK
        EXECUTE put(300, $$it's$$)
        EXECUTE put(299, 'again')
        PREPARE twice AS INSERT INTO late VALUES ($1), ($1)
        EXECUTE twice({b})
        PREPARE last AS SELECT * FROM items ORDER BY id DESC LIMIT 4
        EXECUTE last(1)
        BEGIN; SELECT 1 / 0
        EXECUTE last
        ROLLBACK
        ALTER TABLE items ADD more int
        EXECUTE last
        DEALLOCATE PREPARE last; PREPARE last AS TABLE late; EXECUTE last
        DEALLOCATE ALL
        EXECUTE one(1)"
    );
    let transcript = cluster.same(Script::queries(queries.lines())).await;
    assert!(lines(&transcript, "Row").contains(&"301|it's"), "{transcript:#?}");
}

#[tokio::test]
async fn both_protocols_share_the_names_and_a_keyed_execute_goes_to_one_machine() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let script = Script::new().parse("parsed", "SELECT note FROM items WHERE id = $1", &[]).sync();
    let script = script.query(&format!("EXECUTE parsed({b})")).query("PREPARE parsed AS SELECT 1");
    let script = script.statement("PREPARE sql(int) AS SELECT id FROM items WHERE id < $1 ORDER BY id", &[]).sync();
    let script = script.describe_statement("sql").call("sql", &[&3]).statement("EXECUTE sql(2 + 2)", &[]).sync();
    let script = script.parse("e", "EXECUTE sql(6)", &[]).describe_statement("e");
    let script = script.bind_as("p", "e", &[], &[], &[Format::Binary]).describe_portal("p").flush();
    let script = script.execute("p", 3).execute("p", 3).sync().close_statement("sql").sync().query("EXECUTE sql(1)");
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["42P05", "26000"]);

    let client = cluster.proxy().await;
    run(&client, "SET keyway.fan_out = off; PREPARE one AS SELECT note FROM items WHERE id = $1").await;
    assert_eq!(value(&client, &format!("EXECUTE one({b} + 0)")).await, format!("n{b}"));
    assert!(rows(&client, &format!("EXPLAIN EXECUTE one({b})")).await[0].contains("items"));
    assert!(rows(&client, &format!("EXPLAIN (ROUTE) EXECUTE one({b})")).await[0].ends_with("on m2"));
    assert_eq!(sqlstate(&client, "CREATE TABLE copied AS EXECUTE one(1)").await, "0A000");
    let script = Script::new().parse("ring", "EXECUTE ring", &[]).call("ring", &[]).sync();
    assert_eq!(lines(&cluster.proxy_login().raw().await.play(&script).await, "Error"), ["0A000"]);
}
