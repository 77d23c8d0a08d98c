//! The passwords of roles that log in by the database's word. Home's verifier counts.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::{CONTROL_LIMIT, Catalog, Machine};
use crate::backend::{self, Dialer, scram::Verifier};
use crate::error::Result;
use crate::sql::quote;

/// A login waits no longer for a machine.
const COPY_LIMIT: Duration = Duration::from_secs(2);
const STORED: &str = "SELECT rolpassword FROM pg_authid WHERE rolname = $1";
const IS_READABLE: &str = "SELECT has_table_privilege('pg_authid', 'SELECT')";
/// Keeps a connection's statements out of the server's log and statistics, as far as its role may.
pub const UNLOGGED: &str = "SELECT set_config(name, value, false) FROM (VALUES ('log_statement', 'none'), ('log_min_error_statement', 'panic'),
    ('log_min_duration_statement', '-1'), ('log_min_duration_sample', '-1'), ('log_transaction_sample_rate', '0'),
    ('pg_stat_statements.track_utility', 'off')) own (name, value) WHERE has_parameter_privilege(name, 'SET')";
/// Since a statement may be rolled back, a role's latest few are kept.
const RECORD: &str = "WITH stale AS (
        DELETE FROM keyway.verifier WHERE role_id NOT IN (SELECT oid FROM pg_roles) AND set_at < now() - interval '1 day'
           OR role_id = $1 AND verifier <> $2 AND verifier NOT IN (
            SELECT verifier FROM keyway.verifier WHERE role_id = $1 ORDER BY set_at DESC LIMIT 15))
    INSERT INTO keyway.verifier (role_id, verifier) VALUES ($1, $2) ON CONFLICT (role_id, verifier) DO UPDATE SET set_at = excluded.set_at";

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

/// As far as the control role can know it.
pub async fn present_verifier(home: &Client, dialer: &Arc<Dialer>, role: &str) -> Result<Option<String>> {
    let sql = format!("SELECT keyway.passwords((SELECT oid FROM pg_roles WHERE rolname::text = $1)), ({IS_READABLE})");
    let row = home.query_typed_one(&sql, &[(&role, Type::TEXT)]).await?;
    let mut stored: Vec<String> = row.try_get(0)?;
    // Home's challenge shows which of those that were set through a proxy it has now.
    if !row.try_get::<_, bool>(1)?
        && !stored.is_empty()
        && let Some(salt) = backend::salt_of(dialer, role).await?
    {
        stored.retain(|own| Verifier::read(own).is_some_and(|own| own.has_salt(&salt)));
    }
    Ok(stored.into_iter().next().filter(|own| !own.is_empty()))
}

impl Catalog {
    /// The role's OID and stored password, unless that has expired.
    pub async fn verifier(&self, role: &str) -> Result<Option<(u32, String)>> {
        let home = self.home().await?;
        let valid = "SELECT oid FROM pg_roles WHERE rolname::text = $1 AND coalesce(rolvaliduntil > now(), true)";
        let Some(row) = home.query_typed_opt(valid, &[(&role, Type::TEXT)]).await? else { return Ok(None) };
        let oid = row.try_get(0)?;
        Ok(present_verifier(&home, &self.snapshot().home().dialer, role).await?.map(|verifier| (oid, verifier)))
    }

    /// If not, Keyway knows only the passwords that are set through it.
    pub async fn can_read_verifiers(&self) -> Result<bool> {
        Ok(self.home().await?.query_one_scalar(IS_READABLE, &[]).await?)
    }

    pub async fn record_verifier(&self, role: u32, verifier: &str) -> Result<()> {
        Ok(self.home().await?.execute(RECORD, &[&role, &verifier]).await.map(drop)?)
    }

    /// Gives whether every machine now has home's.
    pub async fn share_verifier(&self, role: &str) -> Result<bool> {
        if !self.can_read_verifiers().await? {
            return Ok(true);
        }
        let snapshot = self.snapshot();
        let mut home = snapshot.home().connect(CONTROL_LIMIT).await?;
        // The lock keeps an old password from being put back over a new one.
        let locking = home.transaction().await?;
        locking.batch_execute("SET LOCAL lock_timeout = '1s'").await?;
        let may_lock: bool =
            locking.client().query_one_scalar("SELECT has_table_privilege('pg_authid', 'UPDATE')", &[]).await?;
        let lock = if may_lock { "FOR UPDATE" } else { "" };
        let row = match locking.query_typed_opt(&format!("{STORED} {lock}"), &[(&role, Type::TEXT)]).await {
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
