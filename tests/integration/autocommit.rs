//! A keyed query that is its own transaction takes a short way. Whatever is almost one must answer as Postgres does too.

use crate::fixtures::*;
use crate::support::*;

const BY_ID: &str = "SELECT * FROM items WHERE id = $1";

/// The short way needs a session that has run something, and a warm connection, so each script is played thrice.
fn thrice(step: impl Fn(Script) -> Script) -> Script {
    (0..3).fold(Script::new(), |script, _| step(script))
}

#[tokio::test]
async fn every_usual_and_nearly_usual_run_of_messages_is_answered_alike() {
    let (cluster, [a, b, c, d]) = items(Cluster::builder()).await;
    let script = thrice(|script| {
        let script = script.close_statement("s").parse("s", BY_ID, &[]).sync();
        let script = script.statement(BY_ID, &[&a]).sync().call("", &[&b]).sync().call("s", &[&c]).sync();
        // The held Parse isn't the one that is bound, and fails or is used later.
        let script = script.parse("", "SELEC", &[]).call("s", &[&d]).sync().call("", &[&d]).sync();
        let script = script.parse("", "SELECT note FROM items WHERE id = $1", &[]).call("s", &[&d]).sync();
        let script = script.call("", &[&d]).sync().execute("", 0).sync();
        // A Query ends the unnamed statement.
        let script = script.query(&format!("SELECT * FROM items WHERE id = {b}; -- ;")).call("", &[&b]).sync();
        let script = script.bind("p", "s", &[&b]).execute("", 0).sync().bind("", "s", &[&b]).execute("", 1).sync();
        script.call("s", &[]).sync().call("s", &[&"x"]).sync().call("missing", &[&b]).sync()
    });
    let transcript = cluster.same(script).await;
    let errors = ["42601", "26000", "34000", "26000", "34000", "08P01", "22P02", "26000"];
    assert_eq!(lines(&transcript, "Error"), errors.repeat(3));
}

#[tokio::test]
async fn results_of_any_length_keep_their_notices_errors_and_order() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let noisy = "CREATE FUNCTION noisy(n int) RETURNS int LANGUAGE plpgsql STABLE AS \
        $$ BEGIN IF n = 2 THEN RAISE NOTICE 'two'; END IF; RETURN n; END $$";
    cluster.both(noisy).await;
    let script = thrice(|mut script| {
        for value in ["n", "noisy(n)", "1 / (3 - n)", "repeat('x', 1300)"] {
            let sql = format!("SELECT {value} FROM items, generate_series(1, $2::int) n WHERE id = $1");
            for rows in [0, 1, 3, 4, 400] {
                script = script.statement(&sql, &[&b, &rows]).sync();
            }
        }
        script
    });
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["22012"; 9]);
}

#[tokio::test]
async fn a_text_that_is_known_by_heart_follows_the_search_path_and_the_schema() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    cluster.both(&format!("CREATE SCHEMA other; CREATE TABLE other.items AS SELECT {b} AS id, 'plain' AS note")).await;
    let ask = |script: Script| (0..3).fold(script, |script, _| script.statement(BY_ID, &[&b]).sync());
    let script = ask(ask(Script::new()).query("SET search_path = other"));
    let script = ask(ask(script.query("RESET search_path")).query("ALTER TABLE items RENAME TO old"));
    let transcript = cluster.same(ask(script.query("ALTER TABLE other.items SET SCHEMA public"))).await;
    let [sharded, plain] = [format!("{b}|n{b}"), format!("{b}|plain")];
    assert_eq!(lines(&transcript, "Row"), [[&sharded; 3], [&plain; 3]].concat().repeat(2));
    assert_eq!(lines(&transcript, "Error"), ["42P01"; 3]);
}
