//! The passwords of roles that log in by the database's word. Home's verifier counts.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::{CONTROL_LIMIT, Catalog, Machine};
use crate::error::Result;
use crate::sql::quote;

/// A login waits no longer for a machine.
const COPY_LIMIT: Duration = Duration::from_secs(2);
const STORED: &str = "SELECT rolpassword FROM pg_authid WHERE rolname = $1";
/// Keeps a connection's statements out of the server's log and statistics.
pub const UNLOGGED: &str =
    "SET log_statement = none; SET log_min_error_statement = panic; SET log_min_duration_statement = -1;
    SET log_min_duration_sample = -1; SET log_transaction_sample_rate = 0; SET pg_stat_statements.track_utility = off";

/// `CREATE ROLE` salts a password differently on each machine, and a client's key opens only the verifier that it was made for.
async fn copy_verifier(machine: &Machine, role: &str, verifier: &str) -> Result<()> {
    let client = machine.control(COPY_LIMIT).await?;
    let stored = client.query_typed_opt(STORED, &[(&role, Type::TEXT)]).await?;
    if stored.is_some_and(|row| row.try_get::<_, &str>(0).ok() != Some(verifier)) {
        let link = machine.connect(COPY_LIMIT).await?;
        link.batch_execute(UNLOGGED).await?;
        link.batch_execute(&format!("ALTER ROLE {} PASSWORD {}", quote::name(role), quote::literal(verifier))).await?;
    }
    Ok(())
}

impl Catalog {
    /// The role's OID and stored password, unless that has expired.
    pub async fn verifier(&self, role: &str) -> Result<Option<(u32, String)>> {
        let sql = "SELECT oid, rolpassword FROM pg_authid
                   WHERE rolname::text = $1 AND rolpassword IS NOT NULL AND coalesce(rolvaliduntil > now(), true)";
        let row = self.home().await?.query_typed_opt(sql, &[(&role, Type::TEXT)]).await?;
        row.map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).transpose()
    }

    /// Gives whether every machine now has home's.
    pub async fn share_verifier(&self, role: &str) -> Result<bool> {
        let snapshot = self.snapshot();
        let mut home = snapshot.home().connect(CONTROL_LIMIT).await?;
        // The lock keeps an old password from being put back over a new one.
        let locking = home.transaction().await?;
        locking.batch_execute("SET LOCAL lock_timeout = '1s'").await?;
        let row = match locking.query_typed_opt(&format!("{STORED} FOR UPDATE"), &[(&role, Type::TEXT)]).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => None,
            row => row?,
        };
        let Some(Some(verifier)) = row.map(|row| row.try_get::<_, Option<String>>(0)).transpose()? else {
            return Ok(false);
        };
        let others = snapshot.present().filter(|machine| machine.id != snapshot.home().id);
        let copies = join_all(others.map(|machine| timeout(COPY_LIMIT, copy_verifier(machine, role, &verifier)))).await;
        Ok(copies.into_iter().all(|own| matches!(own, Ok(Ok(())))))
    }

    /// Has the snapshots keep this role's defaults, like those of the configured users.
    pub async fn follow_role(&self, role: &str) -> Result<()> {
        if self.snapshot().roles.contains_key(role) {
            return Ok(());
        }
        self.members.roles.lock().insert(role.to_owned());
        self.refresh_with_roles().await
    }
}
