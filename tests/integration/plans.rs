//! Plans and refusals as text, for the statements of tests/cases/plans. `cargo insta review` shows what changed.

use std::fmt::Write;

use insta::assert_snapshot;
use tokio_postgres::Client;

use crate::differential::case::lines;
use crate::differential::shop::Shop;
use crate::support::*;

/// The order of joins depends on the tables' sizes, which the shop's seed fixes.
async fn shop() -> (Cluster, Client) {
    let cluster = Cluster::new().await;
    let [proxy, _] = Shop::FULL.load(&cluster).await;
    (cluster, proxy.connect().await)
}

async fn routes(statements: &'static str) -> String {
    let ((_cluster, proxy), mut text) = (shop().await, String::new());
    for sql in lines(statements) {
        let route = rows(&proxy, &format!("EXPLAIN (ROUTE) {sql}")).await;
        writeln!(text, "{sql}\n    {}\n", route.join("\n    ")).unwrap();
    }
    text
}

#[tokio::test]
async fn keyed() {
    assert_snapshot!(routes(include_str!("../cases/plans/keyed.sql")).await);
}

#[tokio::test]
async fn merge() {
    assert_snapshot!(routes(include_str!("../cases/plans/merge.sql")).await);
}

#[tokio::test]
async fn finish() {
    assert_snapshot!(routes(include_str!("../cases/plans/finish.sql")).await);
}

#[tokio::test]
async fn write() {
    assert_snapshot!(routes(include_str!("../cases/plans/write.sql")).await);
}

#[tokio::test]
async fn refused() {
    let ((_cluster, proxy), mut text) = (shop().await, String::new());
    for sql in [
        "CREATE FUNCTION order_count() RETURNS bigint LANGUAGE plpgsql AS \
         'BEGIN RETURN count(*) FROM orders; EXCEPTION WHEN check_violation THEN NULL; END'",
        "CREATE FUNCTION ignore() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'",
        "CREATE TRIGGER once AFTER UPDATE ON logins WHEN (true) EXECUTE FUNCTION ignore()",
        "ALTER TABLE orders ADD FOREIGN KEY (user_id) REFERENCES users",
    ] {
        run(&proxy, sql).await;
    }
    for sql in lines(include_str!("../cases/plans/refused.sql")) {
        let error = failure(&proxy, sql).await;
        run(&proxy, "ROLLBACK").await;
        let hint = error.hint().unwrap_or_else(|| panic!("{sql}\ngave no hint: {error:?}"));
        writeln!(text, "{sql}\n    {}: {}\n    hint: {hint}\n", error.code().code(), error.message()).unwrap();
    }
    assert_snapshot!(text);
}
