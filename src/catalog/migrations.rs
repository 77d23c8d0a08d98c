//! Bringing a machine's catalog up to this release.
//!
//! Whatever holds data is made by numbered migrations, and a machine's *format* is how many it has had. They run
//! in one transaction with the new routines, so a machine has all of an upgrade or none of it.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_postgres::{Client, Transaction};
use tracing::info;

use super::{INSTALL_LIMIT, routines};
use crate::error::{Error, Result, code};
use crate::pause;

/// A released migration never changes. One that earlier proxies can't work with raises `identity.oldest_format`.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/001_catalog.sql"),
    include_str!("migrations/002_versions.sql"),
    include_str!("migrations/003_visibility.sql"),
    include_str!("migrations/004_wholeness.sql"),
];

pub const FORMAT: i32 = MIGRATIONS.len() as i32;

/// Traffic queues behind a waiting lock, and so does the recovery of a commit that holds one. So each try is short.
const BEGIN: &str = "SET LOCAL lock_timeout = '200ms'; SET LOCAL synchronous_commit = on";
pub const RETRY_AFTER: Duration = Duration::from_millis(400);

/// Makes the tables of a new machine. The caller adds its identity.
pub async fn create(transaction: &Transaction<'_>) -> Result<()> {
    Ok(transaction.batch_execute(&MIGRATIONS.concat()).await?)
}

/// Gives a machine the migrations and routines that it lacks. One that is ahead of this release is left as it is.
pub async fn upgrade(name: &str, client: &mut Client) -> Result<()> {
    let deadline = Instant::now() + INSTALL_LIMIT - 10 * RETRY_AFTER;
    loop {
        match attempt(name, client).await {
            Err(error) if [code::LOCK_NOT_AVAILABLE, code::DEADLOCK].contains(&error.code()) => {
                if Instant::now() > deadline {
                    let message = format!("cannot upgrade machine \"{name}\": a transaction is using its catalog");
                    return Err(Error::new(code::LOCK_NOT_AVAILABLE, message)
                        .hint("End its long transactions, and start any machine that a commit in doubt waits for."));
                }
                sleep(RETRY_AFTER).await;
            }
            outcome => return outcome,
        }
    }
}

async fn attempt(name: &str, client: &mut Client) -> Result<()> {
    let transaction = client.transaction().await?;
    transaction.batch_execute(BEGIN).await?;
    // The row's lock keeps two proxies from upgrading at once.
    let format: i32 = transaction.query_one("SELECT format FROM keyway.identity FOR UPDATE", &[]).await?.try_get(0)?;
    let missing = MIGRATIONS.get(usize::try_from(format).unwrap_or_default()..).unwrap_or_default();
    if !missing.is_empty() {
        transaction.batch_execute(&missing.concat()).await?;
        transaction.execute("UPDATE keyway.identity SET format = $1", &[&FORMAT]).await?;
    }
    routines::sync(&transaction).await?;
    if !missing.is_empty() {
        transaction
            .batch_execute("SELECT keyway.note_probed_indexes(keyway.every_relation()), keyway.try_renewing_guards()")
            .await?;
    }
    pause::at(&format!("upgrade-committing-{name}")).await;
    transaction.commit().await?;
    if !missing.is_empty() {
        info!(machine = name, "upgraded the catalog from format {format} to {FORMAT}");
    }
    Ok(())
}

/// A new machine gets this release's catalog, which must be the one that the others have.
pub async fn require_same_release(home: &Client) -> Result<()> {
    let versions = "SELECT format, coalesce((to_jsonb(i) ->> 'routines_version')::int, 0) FROM keyway.identity i";
    let row = home.query_one(versions, &[]).await?;
    if (row.try_get(0)?, row.try_get(1)?) != (FORMAT, routines::VERSION) {
        return Err(Error::new(code::WRONG_STATE, "the cluster's catalog is of another release than this program")
            .hint("Use the release of the newest proxy, once that proxy has started."));
    }
    Ok(())
}
