//! What a database must be like to become a machine.

use tokio_postgres::Client;

use crate::error::{Error, Result, code};

/// A condition in SQL, what it means if that is false, and the fix.
type Check = (&'static str, &'static str, &'static str);

const SERVER: &[Check] = &[
    (
        "current_setting('server_version_num')::int >= 150000",
        "runs a version of Postgres older than 15",
        "Upgrade it to Postgres 15 or later.",
    ),
    (
        "current_setting('is_superuser')::bool",
        "does not make the control role a superuser",
        "Name a superuser as the control role in the configuration.",
    ),
    (
        "current_setting('max_prepared_transactions')::int > 0",
        "has max_prepared_transactions = 0, so it cannot commit with other machines",
        "Set max_prepared_transactions to the value of max_connections in postgresql.conf, and restart Postgres.",
    ),
];

const DATABASE: &[Check] = &[
    (
        "current_setting('server_encoding') = 'UTF8'",
        "has a database whose encoding is not UTF8",
        "Create the database with ENCODING 'UTF8'.",
    ),
    (
        "ARRAY[hashint8extended(42, 4096) & 4095, hashint4extended(-7, 4096) & 4095,
               hashint8extended(9007199254740993, 4096) & 4095, hashtextextended('acme', 4096) & 4095,
               hashtextextended('Zoë', 4096) & 4095,
               uuid_hash_extended('00000000-0000-0000-0000-000000000001', 4096) & 4095]
            = '{2095, 18, 2339, 1267, 2882, 2130}'",
        "hashes keys differently from Keyway",
        "Use a stock build of Postgres on a little-endian processor.",
    ),
];

const REPLICATION: &[Check] = &[
    (
        "current_setting('wal_level') = 'logical'",
        "does not have wal_level = logical, so shards could not move off it",
        "Set wal_level = logical in postgresql.conf, and restart Postgres.",
    ),
    (
        "current_setting('max_replication_slots')::int > (SELECT count(*) FROM pg_replication_slots)",
        "has no free replication slot, which a move needs",
        "Raise max_replication_slots in postgresql.conf, and restart Postgres.",
    ),
    (
        "current_setting('max_wal_senders')::int > (SELECT count(*) FROM pg_stat_replication)",
        "has no free WAL sender, which a move needs",
        "Raise max_wal_senders in postgresql.conf, and restart Postgres.",
    ),
];

pub fn unfit(name: &str, problem: &str, hint: &str) -> Error {
    Error::new(code::WRONG_STATE, format!("machine \"{name}\" {problem}")).hint(hint)
}

async fn check(name: &str, client: &Client, checks: &[Check]) -> Result<()> {
    for (condition, problem, hint) in checks {
        if client.query_typed(&format!("SELECT WHERE {condition}"), &[]).await?.is_empty() {
            return Err(unfit(name, problem, hint));
        }
    }
    Ok(())
}

/// Checked at every start, since a server can be upgraded or reconfigured.
pub async fn check_settings(name: &str, client: &Client) -> Result<()> {
    check(name, client, SERVER).await?;
    check(name, client, DATABASE).await
}

/// What a server needs in order to join a running cluster. `client` may be in any of its databases.
pub async fn check_server(name: &str, client: &Client) -> Result<()> {
    check(name, client, SERVER).await?;
    check(name, client, REPLICATION).await
}

/// The database's locale. The column for ICU's has changed its name between versions.
pub async fn locale(client: &Client) -> Result<String> {
    let query = "SELECT concat_ws(' ', 'provider', datlocprovider, 'collate', datcollate, 'ctype', datctype,
                                  j ->> 'daticulocale', j ->> 'datlocale', j ->> 'daticurules')
                 FROM pg_database d, to_jsonb(d) j WHERE datname = current_database()";
    let locale: String = client.query_one(query, &[]).await?.try_get(0)?;
    // Systems spell the same encoding in several ways.
    Ok(locale.to_lowercase().replace("utf-8", "utf8"))
}

pub async fn check_locale(name: &str, client: &Client, at_home: &str) -> Result<()> {
    let here = locale(client).await?;
    if here == at_home {
        return Ok(());
    }
    let hint = "Create the database with the same locale on every machine.";
    Err(unfit(name, "has a different collation from home", hint).detail(format!("It has {here}; home has {at_home}.")))
}

/// Every connection takes the same lock and keeps it, so a second one to the same database fails.
pub async fn check_distinct(name: &str, client: &Client, token: i64) -> Result<()> {
    if client.query_one("SELECT pg_try_advisory_lock($1)", &[&token]).await?.try_get(0)? {
        return Ok(());
    }
    Err(unfit(name, "is the same database as another machine", "Give each machine a database of its own."))
}

/// Tables start out plain, and a plain table's rows off home would never be seen.
pub async fn check_no_rows(name: &str, client: &Client) -> Result<()> {
    let tables = "SELECT c.oid::regclass::text FROM pg_class c
                  WHERE c.oid >= 16384 AND relkind = 'r' AND relpersistence <> 't' AND pg_relation_size(c.oid) > 0
                    AND relnamespace IS DISTINCT FROM to_regnamespace('keyway') AND NOT EXISTS (
                        SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')";
    for row in client.query(tables, &[]).await? {
        let table: &str = row.try_get(0)?;
        if client.query_opt(&format!("SELECT FROM ONLY {table} LIMIT 1"), &[]).await?.is_some() {
            let hint = "Only the first machine of a new cluster may hold rows. List this one first, or empty it.";
            return Err(unfit(name, &format!("already has rows in table {table}"), hint));
        }
    }
    Ok(())
}

/// The names of the user's tables.
pub async fn tables(client: &Client) -> Result<Vec<String>> {
    let query = "SELECT ARRAY(SELECT oid::regclass::text FROM pg_class
                              WHERE oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence <> 't'
                                AND relnamespace IS DISTINCT FROM to_regnamespace('keyway'))";
    Ok(client.query_one(query, &[]).await?.try_get(0)?)
}
