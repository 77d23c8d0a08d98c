//! Roles and the database's own properties, which `pg_dump` leaves out.

use std::sync::Arc;

use postgres_protocol::password::scram_sha_256;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use super::{text, texts};
use crate::backend::Dialer;
use crate::catalog::preflight::unfit;
use crate::catalog::rights::KNOWN_SUPERUSER;
use crate::catalog::{CONTROL_LIMIT, Link, UNLOGGED, present_verifier};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::sql::quote;
use crate::sql::redact::redact;

/// A role that the server already has may serve its other databases, so it is never changed. It
/// must agree with home's in what decides a statement's outcome.
pub async fn check_existing(name: &str, home: &Client, server: &Client) -> Result<()> {
    let query = "SELECT quote_ident(rolname), concat_ws(' ',
                     CASE WHEN rolsuper THEN 'SUPERUSER' ELSE 'NOSUPERUSER' END,
                     CASE WHEN rolinherit THEN 'INHERIT' ELSE 'NOINHERIT' END,
                     CASE WHEN rolbypassrls OR rolsuper THEN 'BYPASSRLS' ELSE 'NOBYPASSRLS' END) FROM pg_roles
                 WHERE rolname <> current_user AND oid >= 16384";
    let read = async |client: &Client| -> Result<Vec<(String, String)>> {
        client.query(query, &[]).await?.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
    };
    let theirs = read(server).await?;
    for (role, wanted) in read(home).await? {
        if theirs.iter().any(|(other, attributes)| *other == role && *attributes != wanted) {
            let problem = format!("has a role {role} with other rights than home's");
            return Err(unfit(name, &problem, &format!("Run ALTER ROLE {role} {wanted} on it.")));
        }
    }
    Ok(())
}

/// What `keyway.role_statements` must know of a server. From Postgres 16, a role may give the attributes that it has.
const THEIR_ROLES: &str = "SELECT jsonb_build_object(
    'roles', ARRAY(SELECT rolname FROM pg_roles),
    'members', ARRAY(SELECT jsonb_build_object(pg_get_userbyid(roleid), pg_get_userbyid(member)) FROM pg_auth_members m
                     WHERE member <> r.oid AND NOT EXISTS (SELECT FROM pg_roles WHERE rolname = current_user AND rolsuper)),
    'barred', ARRAY(SELECT name FROM (VALUES ('super', false), ('replication', rolreplication), ('bypass', rolbypassrls)) own (name, has)
                    WHERE NOT rolsuper AND NOT (has AND current_setting('server_version_num')::int >= 160000)))::text
    FROM pg_roles r WHERE rolname = current_user";

/// Has the connection act as a superuser that the control role is a member of, if there is one.
pub async fn assume_superuser(client: &Client) -> Result<()> {
    Ok(client.batch_execute(&format!("SELECT set_config('role', rolname, false) FROM ({KNOWN_SUPERUSER}) own")).await?)
}

/// In one transaction.
pub async fn copy(
    config: &Config,
    home: &Client,
    home_dialer: &Arc<Dialer>,
    newcomer: &Client,
    database: &str,
) -> Result<()> {
    let settings = text(newcomer, "SELECT jsonb_object_agg(name, reset_val)::text FROM pg_settings").await?;
    assume_superuser(newcomer).await?;
    // Because of the password hashes.
    newcomer.batch_execute(UNLOGGED).await?;
    let (theirs, present) =
        (text(newcomer, THEIR_ROLES).await?, texts(newcomer, "SELECT rolname::text FROM pg_roles").await?);
    let rows = home.query("SELECT * FROM keyway.role_statements($1::text::jsonb)", &[&theirs]).await?;
    let mut statements =
        rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect::<Result<Vec<(String, bool)>>>()?;
    let hidden =
        "SELECT rolname::text FROM pg_roles WHERE rolcanlogin AND NOT has_table_privilege('pg_authid', 'SELECT')";
    for role in texts(home, hidden).await?.iter().filter(|role| !present.contains(role)) {
        let configured = config
            .users
            .iter()
            .find(|user| user.on_machines.user == *role)
            .and_then(|user| user.on_machines.password.as_ref());
        let known = present_verifier(home, home_dialer, role).await?;
        if let Some(verifier) = known.or_else(|| configured.map(|password| scram_sha_256(password.expose().as_bytes())))
        {
            // The role may be one that is skipped.
            statements
                .push((format!("ALTER ROLE {} PASSWORD {}", quote::name(role), quote::literal(&verifier)), false));
        }
    }
    let of_database = "SELECT keyway.database_statements($1, $2::text::jsonb)";
    let of_database: Vec<String> = home.query_scalar(of_database, &[&database, &settings]).await?;
    newcomer.batch_execute("BEGIN").await?;
    for (sql, is_required) in statements.into_iter().chain(of_database.into_iter().map(|sql| (sql, true))) {
        match newcomer.batch_execute(&format!("SAVEPOINT copying; {sql}; RELEASE copying")).await {
            Err(_) if !is_required => newcomer.batch_execute("ROLLBACK TO copying; RELEASE copying").await?,
            Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                let hint = format!(
                    "Run this on its server as a role that may, and try again: {}",
                    redact(sql.as_bytes(), true)
                );
                return Err(Error::from(error).hint(hint));
            }
            outcome => outcome?,
        }
    }
    Ok(newcomer.batch_execute("COMMIT; RESET ROLE").await?)
}

/// Once it is a member, a user that the newcomer turns away would fail in every fan-out.
pub async fn check_logins(config: &Config, home: &Arc<Dialer>, newcomer: &Arc<Dialer>) -> Result<()> {
    for login in config.users.iter().map(|user| &user.on_machines) {
        if let Err(error) = Link::open(newcomer, login, CONTROL_LIMIT).await
            && Link::open(home, login, CONTROL_LIMIT).await.is_ok()
        {
            let problem = format!("does not let role \"{}\" log in, as home does", login.user);
            let hint = "Check its pg_hba.conf, and the role's password if it had the role before.";
            let cause = error.message().split_once("control role: ").map_or(error.message(), |(_, cause)| cause);
            return Err(unfit(&newcomer.name, &problem, hint).detail(cause));
        }
    }
    Ok(())
}
