//! Roles and the database's own properties, which `pg_dump` leaves out.

use std::sync::Arc;

use tokio_postgres::Client;

use super::{text, texts};
use crate::backend::Dialer;
use crate::catalog::preflight::unfit;
use crate::catalog::{CONTROL_LIMIT, Link};
use crate::config::Config;
use crate::error::Result;

/// A role that the server already has may serve its other databases, so it is never changed. It
/// must agree with home's in what decides a statement's outcome.
pub async fn check_existing(name: &str, home: &Client, server: &Client) -> Result<()> {
    let query = "SELECT quote_ident(rolname), concat_ws(' ',
                     CASE WHEN rolsuper THEN 'SUPERUSER' ELSE 'NOSUPERUSER' END,
                     CASE WHEN rolinherit THEN 'INHERIT' ELSE 'NOINHERIT' END,
                     CASE WHEN rolbypassrls OR rolsuper THEN 'BYPASSRLS' ELSE 'NOBYPASSRLS' END) FROM pg_roles";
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

pub async fn copy(home: &Client, newcomer: &Client, database: &str) -> Result<()> {
    let present = texts(newcomer, "SELECT rolname::text FROM pg_roles").await?;
    let settings = text(newcomer, "SELECT jsonb_object_agg(name, reset_val)::text FROM pg_settings").await?;
    let mut statements: Vec<String> = home.query_scalar("SELECT keyway.role_statements($1)", &[&present]).await?;
    let of_database = "SELECT keyway.database_statements($1, $2::text::jsonb)";
    statements.append(&mut home.query_scalar(of_database, &[&database, &settings]).await?);
    // One transaction, kept out of the server's log because of the password hashes.
    newcomer.batch_execute(crate::catalog::UNLOGGED).await?;
    Ok(newcomer.batch_execute(&statements.join(";\n")).await?)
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
