//! Short ways to run SQL by the simple protocol and look at the answer.

use tokio_postgres::error::DbError;
use tokio_postgres::{Client, SimpleQueryMessage};

use super::{PATIENCE, wait_until};

async fn attempt(client: &Client, sql: &str) -> Result<Vec<String>, tokio_postgres::Error> {
    let answer = tokio::time::timeout(PATIENCE, client.simple_query(sql)).await;
    let messages = answer.unwrap_or_else(|_| panic!("no answer to {sql:.300}"))?;
    let line = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => {
            Some((0..row.len()).map(|column| row.get(column).unwrap_or("NULL")).collect::<Vec<_>>().join("|"))
        }
        _ => None,
    };
    Ok(messages.iter().filter_map(line).collect())
}

/// Each row as text, such as `1|NULL|x`.
pub async fn rows(client: &Client, sql: &str) -> Vec<String> {
    attempt(client, sql).await.unwrap_or_else(|cause| panic!("{sql:.300}\nfailed: {cause:?}"))
}

pub async fn run(client: &Client, sql: &str) {
    rows(client, sql).await;
}

/// The only row.
pub async fn value(client: &Client, sql: &str) -> String {
    let mut rows = rows(client, sql).await;
    assert_eq!(rows.len(), 1, "{sql:.300}\ngave {rows:?}");
    rows.remove(0)
}

/// The error of a statement that must fail.
pub async fn failure(client: &Client, sql: &str) -> DbError {
    match attempt(client, sql).await {
        Ok(rows) => panic!("{sql:.300}\nshould have failed, but gave {rows:?}"),
        Err(error) => error.as_db_error().unwrap_or_else(|| panic!("{sql:.300}\ngot no SQLSTATE: {error:?}")).clone(),
    }
}

pub async fn sqlstate(client: &Client, sql: &str) -> String {
    failure(client, sql).await.code().code().to_owned()
}

/// Repeats a query until it succeeds with this one row.
pub async fn eventually(client: &Client, sql: &str, expected: &str) {
    let gives = async || attempt(client, sql).await.is_ok_and(|rows| rows == [expected]);
    wait_until(&format!("{sql} gives {expected}"), gives).await;
}

/// Has the sequences that this DDL creates interleaved at once, as they would be after a draw off home.
pub fn interleaving(names: &str, ddl: &str) -> String {
    format!("SET LOCAL keyway.interleaving = '{{{names}}}'; {ddl}")
}

/// The pid of the machine's backend, where `pg_backend_pid()` alone gives the client's.
pub const BACKEND: &str = "(SELECT pid FROM pg_stat_get_activity(pg_backend_pid()))";
