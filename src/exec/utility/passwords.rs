//! A role's new password, where the control role can't read what the machines store.

use postgres_protocol::password::scram_sha_256;

use crate::backend::scram::Verifier;
use crate::error::Result;
use crate::exec::StatementRun;
use crate::sql::quote;
use crate::sql::text::Text;

pub struct NewPassword {
    /// The statement, with a verifier in the password's place, so that every machine stores the same.
    pub sql: String,
    /// Empty if the role is to have none that SCRAM can use.
    verifier: String,
    /// As SQL.
    role: String,
}

impl NewPassword {
    pub async fn of(run: &StatementRun<'_>, text: &Text<'_>) -> Result<Option<Self>> {
        let is_of_role = text.is_any(0, &["create", "alter"]) && text.is_any(1, &["role", "user", "group"]);
        if !is_of_role || text.after(2, "mapping for").is_some() || run.worker.config().database_user.is_none() {
            return Ok(None);
        }
        let given = (4..text.len())
            .find(|&at| text.follows(at, &["password"]) && (text.is(at, "null") || text.string(at).is_some()));
        let Some(at) = given else { return Ok(None) };
        if run.worker.database.first_catalog.can_read_verifiers().await? {
            return Ok(None);
        }
        let (password, mut sql) = (text.string(at).unwrap_or_default(), text.sql.to_owned());
        // Postgres takes an empty one for none, and one that looks like an MD5 hash for that.
        let is_hash = password.len() == 35
            && password.strip_prefix("md5").is_some_and(|own| own.bytes().all(|own| own.is_ascii_hexdigit()));
        let verifier = match Verifier::read(&password) {
            Some(_) => password,
            None if password.is_empty() || is_hash => String::new(),
            None => scram_sha_256(password.as_bytes()),
        };
        if !verifier.is_empty() {
            sql.replace_range(text.span(at..at + 1), &format!(" {} ", quote::literal(&verifier)));
        }
        let role = match text.is_any(2, &["current_user", "current_role", "session_user"]) {
            true => text.at(2).to_owned(),
            false => quote::literal(&text.name(2).unwrap_or_default()),
        };
        Ok(Some(Self { sql, verifier, role }))
    }

    /// Once the machines have taken the statement, which shows that the client may run it.
    pub async fn record(&self, run: &mut StatementRun<'_>) -> Result<()> {
        let find = format!("SELECT oid FROM pg_catalog.pg_roles WHERE rolname OPERATOR(pg_catalog.=) {}", self.role);
        match run.ask(run.home(), &find, &[]).await?.text(0, 0).and_then(|oid| oid.parse().ok()) {
            Some(role) => run.worker.database.first_catalog.record_verifier(role, &self.verifier).await,
            None => Ok(()),
        }
    }
}
