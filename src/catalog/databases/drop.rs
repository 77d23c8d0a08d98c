//! `DROP DATABASE`. Every check comes first. The database is gone once home's list says `dropping`.

use futures::future::join_all;
use tokio_postgres::error::SqlState;

use super::hold::{SESSIONS, await_no_rows, check_whole, finds_rows, hold, in_use};
use super::turn::Server;
use super::{Entry, MAINTENANCE, State, Turn, config_of, is_first};
use crate::catalog::install;
use crate::catalog::rights;
use crate::error::{Error, Result, code};
use crate::pause;
use crate::sql::command::DropDatabase;
use crate::sql::quote;

const OUR_PREPARED: &str = "SELECT gid FROM pg_prepared_xacts
    WHERE database = $1 AND starts_with(gid, 'keyway:')";

/// As `role`, in a session of database `current`. Gives false if there is no such database.
pub async fn drop(turn: &Turn, role: &str, current: &str, request: &DropDatabase) -> Result<bool> {
    let name = &request.name;
    let entry = turn.settled(name).await?;
    let facts = "SELECT pg_has_role($2, datdba, 'USAGE'), datistemplate FROM pg_database WHERE datname = $1";
    let facts = turn.home().query_opt(facts, &[name, &role]).await?;
    if facts.is_none() && entry.is_none() && !is_first(&turn.config, name) {
        return Ok(false);
    }
    if let Some(facts) = facts {
        if !facts.try_get::<_, bool>(0)? {
            return Err(Error::new(code::NO_PRIVILEGE, format!("must be owner of database {name}")));
        }
        if facts.try_get(1)? {
            return Err(Error::new(code::WRONG_OBJECT_TYPE, "cannot drop a template database"));
        }
    }
    if name == current || is_first(&turn.config, name) && current == turn.config.database {
        return Err(Error::new(code::OBJECT_IN_USE, "cannot drop the currently open database"));
    }
    let Some(entry) = entry.filter(|_| name != MAINTENANCE) else {
        return Err(Error::refusal(
            format!("database \"{name}\" was not created through Keyway, which can't drop it"),
            "Drop it on each machine, once no proxy uses it.",
        ));
    };
    turn.require_every_machine()?;
    check_whole(turn, &entry, request.forces).await?;
    let outcome = condemn(turn, role, request).await;
    // What a machine keeps from being done now is done when it is back.
    let _ = turn.settle().await;
    outcome.map(|()| true)
}

async fn condemn(turn: &Turn, role: &str, DropDatabase { name, forces, .. }: &DropDatabase) -> Result<()> {
    let subscriptions = "SELECT FROM pg_subscription JOIN pg_database d ON d.oid = subdbid WHERE datname = $1";
    if finds_rows(turn, subscriptions, name).await? {
        let message = format!("database \"{name}\" is being used by logical replication subscription");
        return Err(Error::new(code::OBJECT_IN_USE, message));
    }
    if *forces {
        check_force(turn, role, name).await?
    } else {
        hold(turn, name).await?
    }
    pause::at("database-drop-deciding").await;
    turn.record("UPDATE keyway.database SET state = 'dropping' WHERE name = $1", &[name]).await?;
    pause::at("database-drop-decided").await;
    // The proxies end their clients' sessions. Whatever is left is ended by the machines.
    let _ = await_no_rows(turn, SESSIONS, name).await;
    Ok(())
}

/// What stops Postgres in spite of FORCE.
async fn check_force(turn: &Turn, role: &str, name: &str) -> Result<()> {
    let prepared = "SELECT FROM pg_prepared_xacts WHERE database = $1 AND NOT starts_with(gid, 'keyway:')";
    if finds_rows(turn, prepared, name).await? {
        return Err(in_use(name, "There are prepared transactions using the database."));
    }
    if finds_rows(turn, "SELECT FROM pg_replication_slots WHERE database = $1 AND active AND NOT temporary", name)
        .await?
    {
        let message = format!("database \"{name}\" is used by an active logical replication slot");
        return Err(Error::new(code::OBJECT_IN_USE, message));
    }
    let protected = format!(
        "SELECT FROM pg_stat_activity JOIN pg_roles other ON other.oid = usesysid JOIN pg_roles own ON own.rolname = {}
         WHERE datname = $1 AND NOT (usename = session_user AND starts_with(application_name, 'keyway ')) AND NOT own.rolsuper
           AND (other.rolsuper OR NOT pg_has_role(own.oid, other.oid, 'USAGE') AND NOT pg_has_role(own.oid, 'pg_signal_backend', 'USAGE'))",
        quote::literal(role)
    );
    if finds_rows(turn, &protected, name).await? {
        // They may be only what is left in a pool.
        hold(turn, name).await.map_err(|error| match error.code() {
            code::OBJECT_IN_USE => Error::new(code::NO_PRIVILEGE, "permission denied to terminate process"),
            _ => error,
        })?;
    }
    Ok(())
}

/// Takes a database that is being dropped, or was never finished, off the machines and then off the list.
pub(super) async fn remove(turn: &Turn, entry: &Entry) -> Result<()> {
    let outcomes = join_all(turn.servers.iter().map(|server| remove_from(turn, server, entry))).await;
    outcomes.into_iter().collect::<Result<()>>()?;
    turn.require_every_machine()?;
    turn.record("DELETE FROM keyway.database WHERE name = $1", &[&entry.name]).await
}

async fn remove_from(turn: &Turn, Server { machine, link, .. }: &Server, entry: &Entry) -> Result<()> {
    let (name, database) = (&entry.name, quote::name(&entry.name));
    let found = link.query_opt("SELECT oid, datistemplate FROM pg_database WHERE datname = $1", &[name]).await?;
    let Some(found) = found else { return Ok(()) };
    // Someone else took the name before Keyway could.
    if entry.state == State::Creating && found.try_get::<_, u32>(0)? != entry.id {
        return Ok(());
    }
    if found.try_get(1)? {
        link.batch_execute(&format!("ALTER DATABASE {database} IS_TEMPLATE false")).await?;
    }
    let rollbacks: Vec<String> = link.query_scalar(OUR_PREPARED, &[name]).await?;
    if !rollbacks.is_empty() {
        link.batch_execute(&format!("ALTER DATABASE {database} ALLOW_CONNECTIONS true")).await?;
        for inside in install::connect(&config_of(&turn.config, [machine], name)).await? {
            for rollback in &rollbacks {
                match rights::finish_prepared(&inside, rollback, false).await {
                    Err(error) if error.code() == Some(&SqlState::UNDEFINED_OBJECT) => {}
                    outcome => outcome?,
                }
            }
        }
    }
    Ok(rights::run_as(link, rights::KNOWN_SUPERUSER, &format!("DROP DATABASE {database} WITH (FORCE)")).await?)
}
