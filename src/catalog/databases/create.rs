//! `CREATE DATABASE`. The database exists once home's list says `ready`; until then, whatever there is of it may be dropped.

use futures::future::join_all;
use itertools::Itertools;
use sha2::{Digest, Sha256};
use tracing::info;

use super::hold::{check_whole, finds_rows, hold, release};
use super::{MAINTENANCE, Turn, is_first};
use crate::catalog::{Link, install};
use crate::config::{Config, HOME};
use crate::error::{Error, Result, code, field};
use crate::pause;
use crate::placement::{SHARDS, ShardMap};
use crate::sql::command::CreateDatabase;
use crate::sql::quote;

/// What the template's catalog knew of its own proxies, home and replication slots.
const FORGET_TEMPLATE: &str =
    "SET LOCAL synchronous_commit = on; DELETE FROM keyway.proxy; DELETE FROM keyway.activity;
    DELETE FROM keyway.waiting; DELETE FROM keyway.backend; DELETE FROM keyway.known_home; DELETE FROM keyway.signpost;
    DELETE FROM keyway.slot; DELETE FROM keyway.cut";

/// With the rights of `role`, in a session of database `current`.
pub async fn create(turn: &Turn, role: &str, current: &str, request: &CreateDatabase) -> Result<()> {
    turn.require_every_machine()?;
    let CreateDatabase { name, template, .. } = request;
    let is_copy = check_template(turn, role, current, template).await?;
    if is_first(&turn.config, name)
        || turn.settled(name).await?.is_some()
        || finds_rows(turn, "SELECT FROM pg_database WHERE datname = $1", name).await?
    {
        return Err(Error::new(code::DUPLICATE_DATABASE, format!("database \"{name}\" already exists")));
    }
    let outcome = build(turn, role, request, is_copy).await;
    let _ = turn.settle().await;
    outcome
}

/// Postgres checks these rights again, but by then the template's idle connections have been closed. Gives whether
/// the template has a catalog.
async fn check_template(turn: &Turn, role: &str, current: &str, template: &str) -> Result<bool> {
    let entry = turn.settled(template).await?;
    let rights = "SELECT rolsuper OR rolcreatedb, (SELECT datistemplate OR pg_has_role(r.oid, datdba, 'USAGE')
                                                   FROM pg_database WHERE datname = $2) FROM pg_roles r WHERE rolname = $1";
    let rights = turn.home().query_one(rights, &[&role, &template]).await?;
    let denied = |what: &str| Err(Error::new(code::NO_PRIVILEGE, format!("permission denied to {what}")));
    match (rights.try_get(0)?, rights.try_get(1)?) {
        (false, _) => denied("create database"),
        (_, Some(false)) => denied(&format!("copy database \"{template}\"")),
        (_, None) if !is_first(&turn.config, template) => {
            Err(Error::new(code::UNKNOWN_DATABASE, format!("template database \"{template}\" does not exist")))
        }
        _ if entry.is_none() && !["template0", "template1"].contains(&template) => Err(Error::refusal(
            format!("database \"{template}\" was not created through Keyway, which can't copy it"),
            "Use a template that was made with CREATE DATABASE through a proxy, or use pg_dump.",
        )),
        _ if template == current => Err(Error::refusal(
            "a session can't copy the database that it is connected to",
            "Connect to database postgres, and run it there.",
        )),
        _ => match entry {
            Some(entry) => check_whole(turn, &entry, false).await.map(|()| true),
            None => Ok(false),
        },
    }
}

async fn build(turn: &Turn, role: &str, request: &CreateDatabase, is_copy: bool) -> Result<()> {
    let CreateDatabase { name, template, options, allows_connections } = request;
    if is_copy {
        hold(turn, template).await?;
    }
    let (id, database): (u32, _) = (rand::random_range(1 << 30..1 << 31), quote::name(name));
    turn.record("INSERT INTO keyway.database (name, id, state) VALUES ($1, $2, 'creating')", &[name, &id]).await?;
    let (assume, create) =
        (format!("SET ROLE {}", quote::name(role)), format!("CREATE DATABASE {database} {options} OID {id}"));
    let run = async |link: &Link| {
        link.execute(
            "SELECT keyway.join_role(oid, 'to create its database') FROM pg_roles WHERE rolname = $1",
            &[&role],
        )
        .await?;
        link.batch_execute(&assume).await?;
        link.execute(&create, &[]).await.and(link.batch_execute("RESET ROLE").await)?;
        let owner = "SELECT keyway.join_role(datdba, 'to manage its database') FROM pg_database WHERE datname = $1";
        link.execute(owner, &[name]).await.map(drop)
    };
    run(turn.home()).await?;
    pause::at("database-created-on-home").await;
    join_all(turn.links().skip(1).map(run)).await.into_iter().collect::<Result<(), _>>()?;
    let cluster = format!("{:016x}", rand::random::<u64>());
    if is_copy {
        release(turn, template).await?;
        separate(turn, request, &cluster).await?;
    } else {
        furnish(turn, name, &cluster).await?;
    }
    if let Some(value) = allows_connections {
        turn.everywhere(&format!("ALTER DATABASE {database} ALLOW_CONNECTIONS {value}")).await?;
    }
    pause::at("database-furnished").await;
    turn.record("UPDATE keyway.database SET state = 'ready' WHERE name = $1", &[name]).await?;
    info!(database = name, "created a database");
    Ok(())
}

/// Gives a database a new catalog. Its machines are like the first's, and only the active ones get shards.
async fn furnish(turn: &Turn, name: &str, cluster: &str) -> Result<()> {
    let (config, mut links) = turn.enter(name).await?;
    let active = "SELECT name FROM keyway.machine WHERE state = 'active'";
    let active: Vec<String> = turn.home().query_scalar(active, &[]).await?;
    let takers: Vec<usize> = config.machines.iter().positions(|machine| active.contains(&machine.name)).collect();
    let owners = (0..SHARDS).map(|shard| takers.get(shard * takers.len() / SHARDS).copied().unwrap_or(HOME));
    let map = ShardMap::new(owners, links.len())?;
    install::found(&config, &mut links, Some(cluster), map).await.map_err(|error| match error.code() {
        code::WRONG_STATE => error.with(field::CODE, code::NOT_SUPPORTED),
        _ => error,
    })?;
    let machines: String = turn.home().query_one_scalar("SELECT json_agg(m)::text FROM keyway.machine m", &[]).await?;
    let alike = "UPDATE keyway.machine own SET (state, weight, capacity) = (m.state, m.weight, m.capacity)
                 FROM json_populate_recordset(NULL::keyway.machine, $1::text::json) m WHERE m.name = own.name";
    links[HOME].execute(alike, &[&machines]).await?;
    Ok(())
}

/// Gives a copy an identity of its own. The template's would lead its proxies and its recovery to the template.
async fn separate(turn: &Turn, CreateDatabase { name, template, .. }: &CreateDatabase, cluster: &str) -> Result<()> {
    let (config, mut links) = turn.enter(name).await?;
    let machines: Vec<&str> = config.machines.iter().map(|machine| machine.name.as_str()).collect();
    let is_at_rest = "SELECT NOT EXISTS (SELECT FROM keyway.move WHERE finished_at IS NULL)
                         AND count(*) = cardinality($1::text[]) AND bool_and(name = ANY ($1) AND state <> 'leaving') FROM keyway.machine";
    if !links[HOME].query_one_scalar::<bool, _>(is_at_rest, &[&machines]).await? {
        return Err(Error::refusal(
            format!("database \"{template}\" can't be copied while a move or a change of machines is unfinished"),
            "See keyway status --database, and run the command that was cut short again.",
        ));
    }
    let secret = rand::random::<[u8; 64]>();
    for link in &mut links {
        let transaction = link.transaction().await?;
        transaction.batch_execute(FORGET_TEMPLATE).await?;
        transaction.execute("UPDATE keyway.identity SET cluster = $1", &[&cluster]).await?;
        transaction.execute("UPDATE keyway.secret SET key = $1", &[&&secret[..]]).await?;
        for own in &config.machines {
            let moved = "UPDATE keyway.machine SET address = $2, former_addresses = '{}' WHERE name = $1";
            transaction.execute(moved, &[&own.name, &own.address.to_string()]).await?;
        }
        transaction.commit().await?;
    }
    Ok(())
}

/// Gives the database that every server already has a catalog, and lists it.
pub async fn set_up_maintenance(first: &Config) -> Result<()> {
    let turn = Turn::take(first).await?;
    if turn.settled(MAINTENANCE).await?.is_some() {
        return Ok(());
    }
    turn.require_every_machine()?;
    // By this name, the next attempt knows what this one left from another cluster's catalog.
    let cluster = hex::encode(&Sha256::digest(&turn.members.cluster)[..8]);
    furnish(&turn, MAINTENANCE, &cluster).await.map_err(|error| match error.code() {
        code::CONFIG_FILE => Error::refusal(
            "database \"postgres\" on these servers belongs to another cluster",
            "Connect to another database. If that cluster is gone, drop and create postgres on each server.",
        ),
        _ => error,
    })?;
    turn.record("INSERT INTO keyway.database (name, id, state) VALUES ($1, 0, 'ready')", &[&MAINTENANCE]).await
}
