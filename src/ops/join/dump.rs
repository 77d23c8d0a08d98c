//! The user's schema, carried by `pg_dump`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use itertools::Itertools;
use tokio::process::Command;
use tokio_postgres::Client;

use super::{roles, texts};
use crate::backend::Dialer;
use crate::catalog::OWN_PATH;
use crate::config::{Credentials, SslMode};
use crate::error::{Error, Result, code};
use crate::sql::text::Text;
use crate::sql::{quote, shape};

/// Where systems keep their root certificates. Before version 16, libpq doesn't look for them.
const SYSTEM_ROOTS: &[&str] =
    &["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

pub async fn find(home: &Client, finder: fn(u32) -> Option<PathBuf>) -> Result<PathBuf> {
    let row = home.query_one("SELECT current_setting('server_version_num')::int / 10000", &[]).await?;
    program(row.try_get::<_, i32>(0)?.unsigned_abs(), finder)
}

pub fn program(major: u32, finder: fn(u32) -> Option<PathBuf>) -> Result<PathBuf> {
    finder(major).ok_or_else(|| {
        Error::new(code::WRONG_STATE, format!("copying the schema needs pg_dump {major}, which was not found"))
            .hint("Install Postgres's client programs, and if need be set KEYWAY_PG_BIN to their folder.")
    })
}

/// A database's schema as SQL, with owners and grants.
pub async fn schema(
    pg_dump: &Path,
    home: &Arc<Dialer>,
    control: &Credentials,
    has_publications: bool,
) -> Result<String> {
    let primary = home.primary().await?;
    let (host, password, home) = (&home.address.hosts[primary], home.password(control, primary).await?, &home.address);
    let mut command = Command::new(pg_dump);
    command
        .args(["--schema-only", "--exclude-schema=keyway", "--no-subscriptions"])
        .args((!has_publications).then_some("--no-publications"));
    command.args(["--encoding=UTF8", "--no-password", "--lock-wait-timeout=30s"]);
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
        command.env_remove(name);
    }
    command.env("PGHOST", &host.name).env("PGPORT", host.port.to_string()).env("PGDATABASE", &home.database);
    command.env("PGUSER", &control.user).envs(password.iter().map(|secret| ("PGPASSWORD", secret.expose())));
    command.env("PGOPTIONS", "-c standard_conforming_strings=on").env("PGCONNECT_TIMEOUT", "10");
    if home.ssl_mode == SslMode::VerifyFull {
        let system = env::var_os("SSL_CERT_FILE").map(PathBuf::from);
        let system = system.or_else(|| SYSTEM_ROOTS.iter().map(PathBuf::from).find(|path| path.exists()));
        command.envs(system.map(|roots| ("PGSSLROOTCERT", roots)));
    }
    command.envs(home.ssl_files().map(|(name, file)| (format!("PG{}", name.to_ascii_uppercase()), file)));
    // From version 16, libpq can be kept from sending the password in clear.
    command.envs((home.ssl_mode != SslMode::VerifyFull).then_some(("PGREQUIREAUTH", "!password")));
    let failed = |cause: &str| Error::new(code::WRONG_STATE, format!("cannot read the schema: {cause}"));
    let output = command.env("PGSSLMODE", home.ssl_mode.name()).stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.map_err(|cause| failed(&format!("cannot run {}: {cause}", pg_dump.display())))?;
    if !output.status.success() {
        return Err(failed(String::from_utf8_lossy(&output.stderr).trim()));
    }
    String::from_utf8(output.stdout).map(|script| for_server(&script)).map_err(|_| failed("it is not UTF-8"))
}

/// Drops the header, which has a command for psql and timeouts that not every server knows. The
/// command's counterpart at the end is known by its random key, since a function's body may hold any line.
fn for_server(script: &str) -> String {
    let (header, body) = script.split_at(script.find("\nSET client_encoding").unwrap_or(0));
    let key = header.lines().find_map(|line| line.strip_prefix("\\restrict "));
    key.map_or_else(|| body.to_owned(), |key| body.replace(&format!("\n\\unrestrict {key}\n"), "\n"))
}

/// Gives the role that a connection acts as, and whether that is a superuser.
pub const RESTORER: &str = "SELECT rolname::text, rolsuper FROM pg_catalog.pg_roles WHERE rolname = current_user";

/// The roles that the script gives objects to.
pub fn owners(script: &str) -> Vec<String> {
    let owner = |range: std::ops::Range<usize>| {
        let text = Text::new(&script[range], true);
        text.find(0, "owner to").filter(|_| text.is(0, "alter")).and_then(|at| text.name(at + 2))
    };
    shape::statements(script.as_bytes(), true).into_iter().filter_map(owner).unique().collect()
}

/// The script's statements, for a role that may not have logged in as a superuser. Any other can give an object only to a
/// role that may create in its schema, so all may until the script's own grants begin.
pub fn statements(script: &str, role: &str, is_superuser: bool) -> Vec<String> {
    let (mut own, mut schemas, mut is_open) = (Vec::new(), vec!["public".to_owned()], false);
    for range in shape::statements(script.as_bytes(), true) {
        let (sql, text) = (&script[range.clone()], Text::new(&script[range], true));
        let gives = text.is(0, "alter") && !text.is(1, "schema") && text.find(0, "owner to").is_some();
        let grants =
            text.after_any(0, &["grant", "revoke", "alter default privileges", "set session authorization"]).is_some();
        if !is_superuser && !is_open && gives {
            own.push(format!("GRANT CREATE ON SCHEMA {} TO PUBLIC", schemas.join(", ")));
            is_open = true;
        } else if is_open && grants {
            own.push(format!("REVOKE CREATE ON SCHEMA {} FROM PUBLIC", schemas.join(", ")));
            is_open = false;
        }
        schemas.extend(text.after(0, "create schema").map(|at| text.at(at).to_owned()));
        if let Some(at) = text.after(0, "set session authorization") {
            own.push(format!("SET ROLE {}", text.at(at)));
        } else if text.after(0, "reset session authorization").is_some() {
            own.push(format!("SET ROLE {}", quote::name(role)));
        } else if is_superuser || text.after(0, "comment on extension").is_none() {
            own.push(sql.to_owned());
        }
    }
    own.extend(is_open.then(|| format!("REVOKE CREATE ON SCHEMA {} FROM PUBLIC", schemas.join(", "))));
    own
}

/// Runs the script in the newcomer's transaction.
pub async fn restore(script: &str, home: &Client, newcomer: &Client) -> Result<()> {
    // The script takes it for granted that this schema exists.
    let has_public = home.query_opt("SELECT FROM pg_namespace WHERE nspname = 'public'", &[]).await?.is_some();
    let join =
        "SELECT keyway.join_role(oid, 'to give it its objects') FROM pg_roles WHERE rolname = ANY ($1::text[]::name[])";
    newcomer.execute(join, &[&owners(script)]).await?;
    roles::assume_superuser(newcomer).await?;
    let restorer = newcomer.query_one(RESTORER, &[]).await?;
    newcomer.batch_execute("CREATE SCHEMA IF NOT EXISTS public").await?;
    newcomer.batch_execute(&statements(script, restorer.try_get(0)?, restorer.try_get(1)?).join("\n;\n")).await?;
    if !has_public {
        newcomer.batch_execute("DROP SCHEMA public").await?;
    }
    newcomer
        .batch_execute(&format!("RESET ROLE; {OWN_PATH}; RESET check_function_bodies; SET row_security = on"))
        .await?;

    // A dump lists a child's inherited columns first, wherever they stand on home.
    let columns = "SELECT format('%s (%s)', relation::regclass, string_agg(quote_ident(attname), ', ' ORDER BY attnum))
                   FROM keyway.user_relation JOIN pg_attribute ON attrelid = relation AND attnum > 0 AND NOT attisdropped
                   WHERE relation IN (SELECT inhrelid FROM pg_inherits) GROUP BY relation";
    let restored: std::collections::HashSet<String> = texts(newcomer, columns).await?.into_iter().collect();
    match texts(home, columns).await?.into_iter().find(|table| !restored.contains(table)) {
        Some(table) => Err(Error::refusal(
            format!("the columns of table {table} would be in another order"),
            "Its parent gained a column after it was created. Create it anew, or end the inheritance with NO INHERIT.",
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn keeps_only_what_a_server_reads() {
        let body = "\nSET client_encoding = 'UTF8';\nCOMMENT ON TABLE t IS '\n\\restrict a\n\\unrestrict a\n';\n";
        let script = format!("--\n\n\\restrict Xy9\n\nSET transaction_timeout = 0;{body}\n\\unrestrict Xy9\n");
        assert_eq!(super::for_server(&script), format!("{body}\n"));
    }
}
