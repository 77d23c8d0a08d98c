//! What a database must be like to become a machine.

use itertools::Itertools;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tracing::warn;

use self::Test::{Allows, Either, Holds};
use crate::error::{Error, Result, code};
use crate::sql::quote;

/// How to learn whether a server has something.
#[derive(Clone, Copy)]
enum Test {
    Holds(&'static str),
    /// A statement that Postgres must not refuse for lack of a right. A service may give one without the role's flag.
    Allows(&'static str),
    /// The first, or else the second, which leaves an error in the server's log.
    Either(&'static str, &'static str),
}

/// A test, what it means if that fails, and the fix, with `{role}` and `{database}` to be filled in.
type Check = (Test, &'static str, &'static str);

const SERVER: &[Check] = &[
    (
        Holds("current_setting('server_version_num')::int >= 150000"),
        "runs a version of Postgres older than 15",
        "Upgrade it to Postgres 15 or later.",
    ),
    (
        Holds("current_setting('max_prepared_transactions')::int > 0"),
        "has max_prepared_transactions = 0, so it cannot commit with other machines",
        "Set max_prepared_transactions to the value of max_connections, and restart Postgres. It is in postgresql.conf, \
         or in the parameter group on RDS, the flags on Cloud SQL, and the server parameters on Azure.",
    ),
];

const RIGHTS: &[Check] = &[
    (
        Either("(SELECT rolcreaterole FROM pg_roles WHERE rolname = current_user)", "BEGIN; CREATE ROLE keyway_trial"),
        "does not let the control role create roles",
        "Run ALTER ROLE {role} CREATEROLE.",
    ),
    (
        Either(
            "(SELECT rolcreatedb FROM pg_roles WHERE rolname = current_user)",
            "CREATE DATABASE keyway_trial TEMPLATE \"keyway: none\"",
        ),
        "does not let the control role create databases",
        "Run ALTER ROLE {role} CREATEDB.",
    ),
    (
        Either(
            "(SELECT rolreplication FROM pg_roles WHERE rolname = current_user)",
            "SELECT pg_drop_replication_slot('keyway_none')",
        ),
        "does not let the control role use replication",
        "Run ALTER ROLE {role} REPLICATION, also on Cloud SQL and Azure. On RDS, run GRANT rds_replication TO {role}.",
    ),
    (
        Holds("pg_has_role('pg_read_all_stats', 'USAGE') AND pg_has_role('pg_read_all_settings', 'USAGE')"),
        "does not let the control role see other roles' sessions",
        "Run GRANT pg_monitor TO {role}.",
    ),
    (
        Holds("pg_has_role('pg_signal_backend', 'USAGE')"),
        "does not let the control role end other roles' sessions",
        "Run GRANT pg_signal_backend TO {role}.",
    ),
    (
        Allows("BEGIN; SET LOCAL session_replication_role = replica"),
        "does not let the control role set session_replication_role",
        "Run GRANT SET ON PARAMETER session_replication_role TO {role}. On a service, grant {role} its admins' role instead: \
         rds_superuser on RDS, cloudsqlsuperuser on Cloud SQL, or azure_pg_admin on Azure.",
    ),
];

const OWNERSHIP: Check = (
    Holds("(SELECT pg_has_role(datdba, 'USAGE') FROM pg_database WHERE datname = current_database())"),
    "has a database that the control role doesn't own",
    "Run ALTER DATABASE {database} OWNER TO {role}, or grant {role} the role that owns it.",
);

const DATABASE: &[Check] = &[
    (
        Holds("current_setting('server_encoding') = 'UTF8'"),
        "has a database whose encoding is not UTF8",
        "Create the database with ENCODING 'UTF8'.",
    ),
    (
        Holds(
            "ARRAY[hashint8extended(42, 4096) & 4095, hashint4extended(-7, 4096) & 4095,
               hashint8extended(9007199254740993, 4096) & 4095, hashtextextended('acme', 4096) & 4095,
               hashtextextended('Zoë', 4096) & 4095,
               uuid_hash_extended('00000000-0000-0000-0000-000000000001', 4096) & 4095]
            = '{2095, 18, 2339, 1267, 2882, 2130}'",
        ),
        "hashes keys differently from Keyway",
        "Use a stock build of Postgres on a little-endian processor.",
    ),
];

const LOGICAL: Check = (
    Holds("current_setting('wal_level') = 'logical'"),
    "does not have wal_level = logical, so shards could not move off it",
    "Set wal_level = logical, also on Azure, and restart Postgres. On RDS, set rds.logical_replication = 1 instead, \
     and on Cloud SQL the flag cloudsql.logical_decoding = on.",
);

/// A move's earlier attempts may still have theirs.
const SLOTS: &[Check] = &[
    (
        Holds(
            "current_setting('max_replication_slots')::int > (SELECT count(*) FROM pg_replication_slots WHERE NOT (temporary AND slot_name LIKE 'keyway%'))",
        ),
        "has no free replication slot, which a move needs",
        "Drop one that is unused, or raise max_replication_slots and restart Postgres.",
    ),
    (
        Holds(
            "current_setting('max_wal_senders')::int > (SELECT count(*) FROM pg_stat_replication WHERE application_name NOT LIKE 'keyway%')",
        ),
        "has no free WAL sender, which a move needs",
        "Raise max_wal_senders, and restart Postgres.",
    ),
];

pub fn unfit(name: &str, problem: &str, hint: &str) -> Error {
    Error::new(code::WRONG_STATE, format!("machine \"{name}\" {problem}")).hint(hint)
}

async fn holds(client: &Client, condition: &str) -> Result<bool> {
    Ok(!client.query_typed(&format!("SELECT WHERE {condition}"), &[]).await?.is_empty())
}

async fn allows(client: &Client, statement: &str) -> Result<bool> {
    let outcome = client.batch_execute(statement).await;
    if statement.starts_with("BEGIN") {
        client.batch_execute("ROLLBACK").await?;
    }
    Ok(outcome.err().is_none_or(|error| error.code() != Some(&SqlState::INSUFFICIENT_PRIVILEGE)))
}

/// All that is wrong with some machines, so that it can be told at once.
#[derive(Default)]
pub struct Faults {
    /// A machine's name, a problem and its fix.
    list: Vec<(String, &'static str, String)>,
    /// False while the problems only keep shards from moving.
    is_fatal: bool,
}

impl Faults {
    async fn find(&mut self, name: &str, client: &Client, checks: &[&[Check]]) -> Result<bool> {
        let known = self.list.len();
        for (test, problem, fix) in checks.concat() {
            let passes = match test {
                Holds(condition) => holds(client, condition).await?,
                Allows(statement) => allows(client, statement).await?,
                Either(condition, statement) => holds(client, condition).await? || allows(client, statement).await?,
            };
            if !passes {
                let own = client.query_one("SELECT current_user::text, current_database()::text", &[]).await?;
                let [role, database] = [own.try_get(0)?, own.try_get(1)?].map(quote::name);
                let fix = fix.split("{role}").map(|part| part.replace("{database}", &database)).join(&role);
                self.list.push((name.to_owned(), problem, fix));
            }
        }
        Ok(self.list.len() > known)
    }

    async fn of_server(&mut self, name: &str, client: &Client) -> Result<()> {
        let rights = if holds(client, "current_setting('is_superuser')::bool").await? { &[] } else { RIGHTS };
        self.is_fatal |= self.find(name, client, &[SERVER, rights]).await?;
        Ok(())
    }

    /// Checked at every start, since a server can be upgraded or reconfigured.
    pub async fn of_machine(&mut self, name: &str, client: &Client) -> Result<()> {
        self.of_server(name, client).await?;
        self.is_fatal |= self.find(name, client, &[DATABASE, &[OWNERSHIP]]).await?;
        self.find(name, client, &[&[LOGICAL]]).await.map(drop)
    }

    pub fn verdict(self) -> Result<()> {
        let machines = self.list.iter().chunk_by(|(name, ..)| name);
        let message = machines
            .into_iter()
            .map(|(name, own)| format!("machine \"{name}\" {}", own.map(|(_, problem, _)| problem).join("; it ")))
            .join("\n");
        let hint = self.list.iter().map(|(.., fix)| fix).unique().join("\n");
        if self.is_fatal {
            return Err(Error::new(code::WRONG_STATE, message).hint(hint));
        } else if !self.list.is_empty() {
            warn!("{}. {hint}", message.replace('\n', "; "));
        }
        Ok(())
    }
}

pub async fn check_settings(name: &str, client: &Client) -> Result<()> {
    let mut faults = Faults::default();
    faults.of_machine(name, client).await.and_then(|()| faults.verdict())
}

/// What a server needs in order to join a running cluster. `client` may be in any of its databases.
pub async fn check_server(name: &str, client: &Client) -> Result<()> {
    let mut faults = Faults::default();
    faults.of_server(name, client).await?;
    faults.is_fatal |= faults.find(name, client, &[&[LOGICAL], SLOTS]).await?;
    faults.verdict()
}

/// What the source of a move needs.
pub async fn check_replication(name: &str, client: &Client) -> Result<()> {
    let mut faults = Faults::default();
    faults.is_fatal = faults.find(name, client, &[&[LOGICAL], SLOTS]).await?;
    faults.verdict()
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
