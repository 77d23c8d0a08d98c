//! Taking locks on a cluster that is serving traffic.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tracing::info;

use crate::catalog::{INSTALL_LIMIT, Link, Machine};
use crate::config::HOME;
use crate::error::{Error, Result, code};

/// Traffic queues behind a waiting lock, so each try is short. The longest is below Postgres's
/// `deadlock_timeout`, so that in a deadlock it is the try that ends.
const FIRST_TRY: Duration = Duration::from_millis(50);
const LONGEST_TRY: Duration = Duration::from_millis(400);

/// For a transaction whose locks hold up traffic, in case this process is paused or cut off.
pub const SHORT_LEASH: &str = "SET LOCAL idle_in_transaction_session_timeout = '20s'";

/// Begins home's transaction. Its timeout frees the cluster if this process is paused or cut off.
pub async fn keep_ddl_out(home: &Link) -> Result<()> {
    let lock = "SELECT keyway.require_no_move();
                BEGIN; SELECT keyway.lock_rules(); SELECT keyway.require_no_move();
                SET LOCAL idle_in_transaction_session_timeout = '30min'; SET LOCAL statement_timeout = 0";
    home.batch_execute(lock).await?;
    home.close_at(None);
    Ok(())
}

/// A connection to each member. Home's lock is released while its holder is still prepared
/// elsewhere, so this waits for it there.
pub async fn connect_when_settled(machines: &[Machine]) -> Result<Vec<Link>> {
    let connect = async |(position, machine): (usize, &Machine)| {
        let link = machine.connect(INSTALL_LIMIT).await?;
        if position != HOME {
            link.batch_execute("SELECT keyway.lock_rules()").await?;
        }
        link.close_at(None);
        Ok(link)
    };
    try_join_all(machines.iter().enumerate().map(connect)).await
}

/// Runs `statement` in the open transaction of `client`, in short tries with pauses between. What
/// is in the way may itself be waiting to run DDL; then this fails as a deadlock.
pub async fn in_short_tries(home: &Client, client: &Client, statement: &str, what: &str) -> Result<()> {
    let deadline = Instant::now() + INSTALL_LIMIT;
    let (mut limit, mut told) = (FIRST_TRY, false);
    client.batch_execute(SHORT_LEASH).await?;
    loop {
        let attempt = format!("SAVEPOINT try; SET LOCAL statement_timeout = {}", limit.as_millis());
        client.batch_execute(&attempt).await?;
        let outcome = match client.batch_execute(statement).await {
            Ok(()) => client.batch_execute("SET LOCAL statement_timeout = 0").await,
            failure => failure,
        };
        match outcome {
            Err(error)
                if matches!(error.code(), Some(&SqlState::QUERY_CANCELED | &SqlState::T_R_DEADLOCK_DETECTED)) =>
            {
                client.batch_execute("ROLLBACK TO try; RELEASE try").await?;
            }
            Err(error) => return Err(error.into()),
            Ok(()) => return Ok(client.batch_execute("RELEASE try").await?),
        }
        if limit == LONGEST_TRY && !std::mem::replace(&mut told, true) {
            info!("waiting for a transaction that uses {what}");
        }
        sleep(limit * 2).await;
        let hint = "End the transaction, or wait for it, and run this command again.";
        if is_ddl_waiting(home).await? {
            return Err(
                Error::new(code::DEADLOCK, format!("DDL is waiting while a transaction uses {what}")).hint(hint)
            );
        }
        if Instant::now() > deadline {
            return Err(Error::new(code::WRONG_STATE, format!("a long transaction is using {what}")).hint(hint));
        }
        limit = LONGEST_TRY.min(limit * 2);
    }
}

async fn is_ddl_waiting(home: &Client) -> Result<bool> {
    let query = "SELECT EXISTS (SELECT FROM pg_locks WHERE relation = 'keyway.schema_lock'::regclass AND NOT granted
                                AND pg_backend_pid() = ANY (pg_blocking_pids(pid)))";
    Ok(home.query_one(query, &[]).await?.try_get(0)?)
}
