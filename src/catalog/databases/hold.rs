//! Having nobody in a database on any machine, so that it can be dropped, or copied as of one moment.

use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use tokio::time::sleep;

use super::turn::Server;
use super::{Entry, Turn, config_of};
use crate::catalog::{Identity, Link, install};
use crate::error::{Error, Result, code};
use crate::sql::quote;

/// As in Postgres.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);

/// A proxy that has a client in a database always has a connection to it.
pub(super) const SESSIONS: &str =
    "SELECT FROM pg_stat_activity WHERE datname = $1 AND backend_type IN ('client backend', 'walsender')";
const PREPARED: &str = "SELECT FROM pg_prepared_xacts WHERE database = $1";

pub(super) fn in_use(name: &str, detail: &str) -> Error {
    Error::new(code::OBJECT_IN_USE, format!("database \"{name}\" is being accessed by other users")).detail(detail)
}

pub(super) async fn finds_rows(turn: &Turn, query: &str, name: &str) -> Result<bool> {
    let finds = async |link: &Link| link.query(query, &[&name]).await.map(|rows| !rows.is_empty());
    Ok(try_join_all(turn.links().map(finds)).await?.contains(&true))
}

/// Gives false if some machine still has rows in the end.
pub(super) async fn await_no_rows(turn: &Turn, query: &str, name: &str) -> Result<bool> {
    let start = Instant::now();
    while finds_rows(turn, query, name).await? {
        if start.elapsed() > PATIENCE {
            return Ok(false);
        }
        sleep(POLL).await;
    }
    Ok(true)
}

/// A machine that is still being added may lack the database, or have someone else's of that name.
pub(super) async fn check_whole(turn: &Turn, Entry { name, id, .. }: &Entry, may_be_missing: bool) -> Result<()> {
    for Server { machine, link, .. } in &turn.servers {
        let own = &machine.dialer.name;
        let is_fit =
            match link.query_opt_scalar::<u32, _>("SELECT oid FROM pg_database WHERE datname = $1", &[name]).await? {
                None => may_be_missing,
                Some(oid) if oid == *id => true,
                Some(_) => {
                    let inside = install::connect(&config_of(&turn.config, [machine], name)).await?;
                    Identity::read(own, &inside[0]).await?.is_some_and(|identity| identity.machine_name == *own)
                }
            };
        if !is_fit {
            return Err(Error::new(code::WRONG_STATE, format!("database \"{name}\" has yet to get machine \"{own}\""))
                .hint("Run keyway machine add for it again, or remove it."));
        }
    }
    Ok(())
}

/// It stays empty until `release`. Clients that are in it are not disturbed, and make this fail.
pub(super) async fn hold(turn: &Turn, name: &str) -> Result<()> {
    turn.record("UPDATE keyway.database SET is_held = true WHERE name = $1", &[&name]).await?;
    if !await_no_rows(turn, &format!("{SESSIONS} UNION ALL {PREPARED}"), name).await? {
        return Err(match finds_rows(turn, PREPARED, name).await? {
            true => in_use(name, "There are prepared transactions using the database."),
            false => in_use(name, "There are other sessions using the database."),
        });
    }
    let database = quote::name(name);
    if finds_rows(turn, "SELECT FROM pg_database WHERE datname = $1 AND datallowconn", name).await? {
        turn.record("UPDATE keyway.database SET is_barred = true WHERE name = $1", &[&name]).await?;
        turn.everywhere(&format!("ALTER DATABASE {database} ALLOW_CONNECTIONS false")).await?;
    }
    // A rename makes Postgres's own check, which also sees a login that is under way, and can be rolled back.
    let rename = format!("BEGIN; ALTER DATABASE {database} RENAME TO keyway_{:016x}", rand::random::<u64>());
    let check = async |link: &Link| link.batch_execute(&rename).await.and(link.batch_execute("ROLLBACK").await);
    Ok(join_all(turn.links().map(check)).await.into_iter().collect::<Result<(), _>>()?)
}

pub(super) async fn release(turn: &Turn, name: &str) -> Result<()> {
    let is_barred = super::find(turn.home(), name).await?.is_some_and(|entry| entry.is_barred);
    let mut outcome = Ok(());
    if is_barred {
        let allow = format!("ALTER DATABASE {} ALLOW_CONNECTIONS true", quote::name(name));
        let allowed: Result<(), _> =
            join_all(turn.links().map(|link| link.batch_execute(&allow))).await.into_iter().collect();
        outcome = allowed.map_err(Error::from).and(turn.require_every_machine());
    }
    let release = "UPDATE keyway.database SET is_held = false, is_barred = $2 WHERE name = $1";
    turn.record(release, &[&name, &outcome.is_err()]).await.and(outcome)
}
