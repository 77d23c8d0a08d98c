//! Asking a server simple things over a `Conn`.

use std::time::Duration;

use tokio::time::sleep;

use crate::backend::{Conn, Reply};
use crate::error::{Error, Result, code};

/// The first column of each row.
pub async fn texts(conn: &mut Conn, query: &str) -> Result<Vec<String>> {
    let reply = conn.run(query).await?;
    Ok((0..reply.rows.len()).filter_map(|row| reply.text(row, 0)).map(str::to_owned).collect())
}

pub async fn text(conn: &mut Conn, query: &str) -> Result<String> {
    Ok(texts(conn, query).await?.pop().unwrap_or_default())
}

pub async fn json<T: serde::de::DeserializeOwned>(conn: &mut Conn, query: &str) -> Result<T> {
    serde_json::from_str(&text(conn, query).await?)
        .map_err(|cause| Error::internal(format!("cannot read a reply: {cause}")))
}

/// For a statement behind whose lock the application would queue. It sets a short `lock_timeout`, and is tried until it
/// gets the lock.
pub async fn run_gently(conn: &mut Conn, sql: &str) -> Result<Reply> {
    let mut pause = Duration::from_millis(20);
    loop {
        match conn.run(sql).await {
            Err(error) if error.code() == code::LOCK_NOT_AVAILABLE => sleep(pause).await,
            outcome => return outcome,
        }
        pause = (pause * 2).min(Duration::from_secs(2));
    }
}
