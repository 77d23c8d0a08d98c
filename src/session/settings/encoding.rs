//! `client_encoding`. The machines always speak UTF-8 to us, so an encoding that needs converting is
//! kept on them under another name, where COMMIT and SET LOCAL treat it like any setting.

use std::sync::Arc;

use super::{SessionSettings, everywhere_in_transaction};
use crate::backend::{Reported, Settings};
use crate::error::{Error, Result, code};
use crate::exec::StatementRun;
use crate::placement::MachineId;
use crate::session::encoding::charsets::{known_charset, load_charset};
use crate::sql::quote;
use crate::txn::{State, Transaction};
use crate::wire::request::Value;

pub const NAME: &str = "client_encoding";
pub const KEPT_AS: &str = "keyway.client_encoding";

/// With SQL_ASCII, Postgres converts nothing.
fn is_native(name: &str) -> bool {
    let letters = || name.bytes().filter(u8::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase());
    ["utf8", "unicode", "sqlascii"].iter().any(|native| native.bytes().eq(letters()))
}

fn converted(settings: &Settings) -> Option<&String> {
    settings.values.get(KEPT_AS).filter(|name| known_charset(name).is_some())
}

impl SessionSettings {
    /// After `machine` has checked and carried out a change of the encoding, and before it is sent any text.
    pub async fn take_over_encoding(
        &mut self,
        run: &mut StatementRun<'_>,
        machine: MachineId,
        resets: bool,
        local: bool,
    ) -> Result<()> {
        let reported = run.txn.conn(machine)?.reported.get(NAME).cloned().unwrap_or_default();
        let name = converted(&run.env.login_settings).filter(|_| resets).cloned().unwrap_or(reported);
        let old = self.reported.get(NAME).cloned().unwrap_or_default();
        // Outside a transaction, SET LOCAL has done nothing.
        if (is_native(&name) && is_native(&old) && self.changes.encoding.is_none()) || run.txn.state() == State::Idle {
            return Ok(());
        }
        // A machine wouldn't report what ROLLBACK TO leaves of it.
        if name != old && run.txn.has_savepoints() {
            return Err(Error::refusal(
                format!("the client encoding can't change from {old} to {name} after a savepoint"),
                "Set it before the first savepoint.",
            ));
        }
        let scope = if local { "LOCAL" } else { "SESSION" };
        if !is_native(&name) {
            run.client.unless_interrupted(load_charset(&name, &run.worker.database.catalog)).await?;
            everywhere_in_transaction(run, &format!("SET {scope} {NAME} = 'UTF8'")).await?;
        }
        everywhere_in_transaction(run, &format!("SET {scope} {KEPT_AS} = {}", quote::literal(&name))).await?;
        self.changes.encoding = Some(name);
        self.note_setting(run, KEPT_AS, local)
    }

    /// What a machine has reported, as the client should see it.
    pub fn with_own_encoding(&self, txn: &Transaction, reported: &Arc<Reported>) -> Result<Arc<Reported>> {
        if let Some(other) = reported.get(NAME).filter(|name| !is_native(name)) {
            return Err(Error::refusal(
                format!("code on a machine has changed the client encoding to {other}"),
                "Send SET client_encoding as a statement of its own.",
            ));
        }
        let mut reported = Arc::clone(reported);
        let own = self.changes.encoding.as_ref().or(converted(&txn.settings));
        if let Some(own) = own.filter(|name| !is_native(name)) {
            Arc::make_mut(&mut reported).insert(NAME.to_owned(), own.clone());
        }
        Ok(reported)
    }
}

pub async fn adopt_login_encoding(run: &mut StatementRun<'_>) -> Result<()> {
    let Some(given) = run.env.login_settings.values.get(NAME).filter(|name| !is_native(name)).cloned() else {
        return Ok(());
    };
    let mut settings = Settings::clone(&run.env.login_settings);
    settings.values.remove(NAME);
    run.txn.settings = Arc::new(settings.clone());
    let machine = run.join_somewhere(&run.snapshot()).await?;
    let sql = "SELECT pg_catalog.pg_encoding_to_char(pg_catalog.pg_char_to_encoding($1))";
    let reply = run.ask(machine, sql, &[Value::text(&given)]).await?;
    run.txn.release();
    let name = reply.text(0, 0).filter(|name| !name.is_empty()).ok_or_else(|| {
        Error::new(code::INVALID_PARAMETER, format!("invalid value for parameter \"{NAME}\": \"{given}\""))
    })?;
    load_charset(name, &run.worker.database.catalog).await?;
    settings.values.insert(KEPT_AS.to_owned(), name.to_owned());
    run.env.login_settings = Arc::new(settings);
    run.txn.settings = Arc::clone(&run.env.login_settings);
    Ok(())
}
