//! Whether a database can join this cluster. Nothing is changed until its server has passed.

use std::sync::Arc;

use tokio_postgres::Client;
use tracing::{info, warn};

use super::{roles, text, texts};
use crate::backend::Dialer;
use crate::catalog::preflight::{self, unfit};
use crate::catalog::{INSTALL_LIMIT, Identity, Link, Machine, Standing};
use crate::config::{Address, Config};
use crate::error::{Error, Result, code};
use crate::sql::quote;

const ANOTHER_DATABASE: &str = "Name a database that is empty or doesn't exist yet.";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Found {
    Nothing,
    /// The schema and the reference rows of a removed machine, or of an attempt that was cut short.
    Leftovers,
}

pub fn name_in_use(name: &str) -> Error {
    Error::new(code::WRONG_STATE, format!("the cluster already has a machine \"{name}\"")).hint("Choose another name.")
}

/// Adding a machine that is there already succeeds, since the last run may have been killed as it ended.
pub async fn check_is_member(config: &Config, dialer: &Arc<Dialer>, cluster: &str, member: &Machine) -> Result<()> {
    if member.standing != Standing::Member {
        return Err(name_in_use(&dialer.name).hint("It is being removed. Finish that with keyway machine remove."));
    }
    let link = Link::open(dialer, &config.control, INSTALL_LIMIT).await.map_err(|_| name_in_use(&dialer.name))?;
    let identity = Identity::read(&dialer.name, &link).await?;
    let named = identity.is_some_and(|found| found.cluster == cluster && found.machine_name == dialer.name);
    if named && machine_id(&link).await? == member.id { Ok(()) } else { Err(name_in_use(&dialer.name)) }
}

/// Checks the newcomer, creates its database if need be, and connects to that.
pub async fn open(config: &Config, dialer: &Arc<Dialer>, cluster: &str, home: &Client) -> Result<(Link, Found)> {
    let name = &dialer.name;
    let link = match Link::open(dialer, &config.control, INSTALL_LIMIT).await {
        Err(error) if error.code() == code::UNKNOWN_DATABASE => {
            create_database(config, dialer, home).await?;
            Link::open(dialer, &config.control, INSTALL_LIMIT).await?
        }
        Err(error) if error.code().starts_with("28") => {
            return Err(error.hint("Give the server the role and password of [control] in the configuration."));
        }
        opened => opened?,
    };
    check_server(name, &link, home).await?;
    preflight::check_settings(name, &link).await?;
    preflight::check_locale(name, &link, &preflight::locale(home).await?).await?;
    // Waits for the session of an attempt that was killed, and keeps out another cluster's.
    link.batch_execute("SET lock_timeout = '10s'; SELECT pg_advisory_lock(1801812343, 100)").await?;
    let found = check_unused(name, &link, cluster, home).await?;

    let library = "SELECT coalesce(pg_database_collation_actual_version(oid), '') FROM pg_database
                   WHERE datname = current_database()";
    let (theirs, ours) = (text(&link, library).await?, text(home, library).await?);
    if theirs != ours {
        warn!(
            "machine {name} has version {theirs} of the collation and home has {ours}; some text may sort differently"
        );
    }
    link.batch_execute("SET statement_timeout = 0; SET idle_in_transaction_session_timeout = '30min'").await?;
    link.close_at(None);
    Ok((link, found))
}

async fn check_server(name: &str, server: &Client, home: &Client) -> Result<()> {
    // Home's schema must load, and the statements that it takes must run, on every machine.
    let major = "SELECT current_setting('server_version_num')::int / 10000";
    let [theirs, ours]: [i32; 2] =
        [server.query_one_scalar(major, &[]).await?, home.query_one_scalar(major, &[]).await?];
    if theirs < ours {
        let problem = format!("runs Postgres {theirs}, and home runs Postgres {ours}");
        return Err(unfit(name, &problem, &format!("Use a server with Postgres {ours} or later.")));
    }
    preflight::check_server(name, server).await?;

    let used = "SELECT extname::text FROM pg_extension";
    if let Some(extension) = lacking(home, used, server, "SELECT name::text FROM pg_available_extensions").await? {
        let problem = format!("lacks extension \"{extension}\", which home uses");
        return Err(unfit(name, &problem, "Install the extension's package on that server."));
    }
    let used = "SELECT spcname::text FROM pg_tablespace WHERE oid IN (SELECT reltablespace FROM pg_class)";
    if let Some(tablespace) = lacking(home, used, server, "SELECT spcname::text FROM pg_tablespace").await? {
        let problem = format!("lacks tablespace \"{tablespace}\", which home uses");
        return Err(unfit(name, &problem, "Run CREATE TABLESPACE on that server."));
    }
    roles::check_existing(name, home, server).await
}

async fn lacking(home: &Client, used: &str, server: &Client, offered: &str) -> Result<Option<String>> {
    let offered = texts(server, offered).await?;
    Ok(texts(home, used).await?.into_iter().find(|name| !offered.contains(name)))
}

async fn create_database(config: &Config, dialer: &Dialer, home: &Client) -> Result<()> {
    let enter = async |database: &str| {
        let address = Address { database: database.into(), ..dialer.address.clone() };
        Link::open(&Dialer::of_machine(&dialer.name, &address, config)?, &config.control, INSTALL_LIMIT).await
    };
    let server = match enter("postgres").await {
        Err(error) if error.code() == code::UNKNOWN_DATABASE => enter("template1").await?,
        opened => opened?,
    };
    check_server(&dialer.name, &server, home).await?;
    // The columns for other providers than libc differ between versions.
    let locale = "SELECT concat_ws(' ', format('LC_COLLATE %L LC_CTYPE %L', datcollate, datctype),
                      CASE datlocprovider WHEN 'c' THEN 'LOCALE_PROVIDER libc'
                          WHEN 'i' THEN format('LOCALE_PROVIDER icu ICU_LOCALE %L', coalesce(j ->> 'daticulocale', j ->> 'datlocale'))
                          ELSE format('LOCALE_PROVIDER builtin BUILTIN_LOCALE %L', j ->> 'datlocale') END,
                      'ICU_RULES ' || quote_literal(j ->> 'daticurules'))
                  FROM pg_database d, to_jsonb(d) j WHERE datname = current_database()";
    let (database, locale) = (quote::qualified(&[&dialer.address.database]), text(home, locale).await?);
    let create = format!("CREATE DATABASE {database} TEMPLATE template0 ENCODING 'UTF8' {locale}");
    server.batch_execute(&create).await.map_err(|cause| {
        let problem = format!("cannot create its database: {}", Error::from(cause).message());
        unfit(&dialer.name, &problem, &format!("Make sure that the server has home's locale: {locale}."))
    })?;
    info!("created database {database} on machine {}", dialer.name);
    Ok(())
}

async fn machine_id(client: &Client) -> Result<i32> {
    Ok(client.query_one("SELECT machine_id FROM keyway.identity", &[]).await?.try_get(0)?)
}

async fn check_unused(name: &str, client: &Client, cluster: &str, home: &Client) -> Result<Found> {
    let Some(identity) = Identity::read(name, client).await? else {
        return check_empty(name, client).await.map(|()| Found::Nothing);
    };
    let former = &identity.machine_name;
    if identity.cluster != cluster {
        let problem = format!("would be a database that is machine \"{former}\" of another cluster");
        return Err(unfit(name, &problem, ANOTHER_DATABASE));
    }
    let id = machine_id(client).await?;
    if home.query_opt("SELECT FROM keyway.machine WHERE id = $1", &[&id]).await?.is_some() {
        let problem = format!("would be a database that is already machine \"{former}\" of this cluster");
        return Err(unfit(name, &problem, ANOTHER_DATABASE));
    }
    // A removed machine has no rows of its own, so any that are here are somebody's data.
    let tables = "SELECT relation::regclass::text FROM keyway.user_relation
                  WHERE relkind = 'r' AND relation NOT IN (SELECT relation::oid FROM keyway.binding WHERE kind = 'reference')";
    for table in texts(client, tables).await? {
        if client.query_opt(&format!("SELECT FROM ONLY {table} LIMIT 1"), &[]).await?.is_some() {
            let problem = format!("would be a database that was machine \"{former}\", and has rows in table {table}");
            return Err(unfit(name, &problem, "If nobody needs them, drop the database and run this command again."));
        }
    }
    Ok(Found::Leftovers)
}

/// Extensions and their objects may be there.
async fn check_empty(name: &str, client: &Client) -> Result<()> {
    let objects = "SELECT pg_describe_object(class, object, 0) FROM (
                       SELECT classid, objid FROM pg_depend JOIN pg_namespace n ON n.oid = refobjid
                       WHERE refclassid = n.tableoid AND nspname !~ '^pg_(toast_)?temp_'
                         AND classid NOT IN ('pg_extension'::regclass, 'pg_default_acl'::regclass)
                       UNION ALL SELECT tableoid, oid FROM pg_namespace WHERE nspname !~ '^(pg_|public$)'
                       UNION ALL SELECT tableoid, oid FROM pg_event_trigger
                       UNION ALL SELECT tableoid, oid FROM pg_publication) o (class, object)
                   WHERE object >= 16384 AND NOT EXISTS (
                       SELECT FROM pg_depend WHERE (classid, objid) = (class, object) AND deptype IN ('e', 'i'))
                   LIMIT 1";
    match texts(client, objects).await?.first() {
        Some(object) => {
            Err(unfit(name, &format!("has a database that is not empty: it holds {object}"), ANOTHER_DATABASE))
        }
        None => Ok(()),
    }
}
