//! Settings that follow the client from machine to machine.
//!
//! A change runs on the transaction's machines and is logged for those that join later, so Postgres
//! itself decides what ROLLBACK and SET LOCAL undo. What is left after COMMIT is read back.

mod encoding;
pub mod timeouts;

use std::sync::Arc;

use super::encoding::charsets::known_charset;
use crate::backend::{Reported, Settings};
use crate::catalog::Snapshot;
use crate::error::{Error, Result, code};
use crate::exec::Executor;
use crate::placement::{HOME, MachineId, MachineSet};
use crate::sql::command::{Modes, Set};
use crate::sql::quote;
use crate::txn::State;
use crate::wire::response::{self, Tag};

pub const FAN_OUT: &str = "keyway.fan_out";
pub const CONSISTENT_READS: &str = "keyway.consistent_reads";
pub const REPLICA_READS: &str = "keyway.replica_reads";
const SWITCHES: [&str; 3] = [FAN_OUT, CONSISTENT_READS, REPLICA_READS];

/// To a machine our settings are any text, so they are read here as Postgres reads a Boolean. One that
/// was never set is empty.
pub fn switch(name: &str, value: &str) -> Result<Option<bool>> {
    match value.to_ascii_lowercase().as_str() {
        "" => Ok(None),
        word if matches!(word, "on" | "1") || "true".starts_with(word) || "yes".starts_with(word) => Ok(Some(true)),
        word if matches!(word, "off" | "of" | "0") || "false".starts_with(word) || "no".starts_with(word) => {
            Ok(Some(false))
        }
        _ => Err(Error::new(code::INVALID_PARAMETER, format!("parameter \"{name}\" requires a Boolean value"))
            .hint("Use on or off.")),
    }
}

/// Most changes made for each transaction, such as a tenant's id, mean nothing to a plan.
fn affects_plans(name: &str) -> bool {
    name.starts_with("keyway.") || !(name.contains('.') || name.ends_with("_timeout") || name == "application_name")
}

impl Executor {
    /// Checks the settings that the client logged in with, and reports the server's.
    pub async fn start(&mut self) -> Result<()> {
        self.check_role().await?;
        let context = match self.adopt_login_encoding().await {
            Ok(()) => self.context().await,
            Err(error) => Err(error),
        };
        self.txn.release();
        // The context has swapped them for the copy that sessions share.
        self.login_settings = Arc::clone(&self.txn.settings);
        self.tell(self.with_own_encoding(&context?.reported)?);
        Ok(())
    }

    /// The pool's connections would serve a role that may no longer log in.
    async fn check_role(&mut self) -> Result<()> {
        let snapshot = self.worker.cluster.catalog.snapshot();
        self.follow_role(&snapshot);
        match snapshot.roles.get(&self.user.on_machines.user) {
            Some(role) => self.txn.pools.check_login(&snapshot.machines[HOME].dialer, role.login).await,
            None => Ok(()),
        }
    }

    /// The pool follows a change to the role's defaults. An open session keeps those that it logged in with.
    pub fn follow_role(&mut self, snapshot: &Snapshot) {
        let Some(role) = snapshot.roles.get(&self.user.on_machines.user) else { return };
        self.txn.pools.set_defaults(&role.settings);
        let before = self.role_defaults.replace(Arc::clone(role));
        for (name, value) in before.iter().filter(|own| *own != role).flat_map(|own| role.changes_since(own)) {
            for settings in [&mut self.login_settings, &mut self.txn.settings] {
                Arc::make_mut(settings).values.entry(name.to_owned()).or_insert_with(|| value.to_owned());
            }
        }
    }

    fn tell(&mut self, reported: Arc<Reported>) {
        let charset = reported.get(encoding::NAME).and_then(|name| known_charset(name));
        self.client.link.set_charset(charset, &self.worker.cluster.catalog);
        for (name, value) in reported.iter().filter(|(name, value)| self.parameter_status.get(*name) != Some(value)) {
            self.owed_status.push((name.clone(), value.clone()));
        }
        let application = reported.get("application_name").map_or("", String::as_str);
        self.client.link.presence.names.replace([self.user.name.as_str().into(), application.into()]);
        self.parameter_status = reported;
    }

    /// Postgres reports changed settings just before ReadyForQuery.
    pub fn report_settings(&mut self) {
        if self.owed_status.is_empty() {
            return;
        }
        let last_of_each: Reported = std::mem::take(&mut self.owed_status).into_iter().collect();
        for (name, value) in last_of_each {
            response::parameter_status(&mut self.client.link.output, &name, &value);
        }
    }

    pub fn report_as_on_machines(&mut self) -> Result<()> {
        let reported = self.txn.conns(self.txn.machines()).next().map(|(_, conn)| Arc::clone(&conn.reported));
        reported.map_or(Ok(()), |reported| self.with_own_encoding(&reported).map(|reported| self.tell(reported)))
    }

    /// After a rollback.
    pub fn report_as_before(&mut self) {
        self.client.new_encoding = None;
        if let Some(before) = self.changes.parameter_status.take() {
            self.tell(before);
        }
    }

    fn note_setting(&mut self, name: &str, local: bool) -> Result<()> {
        self.changes.any_setting = true;
        self.changes.parameter_status.get_or_insert_with(|| Arc::clone(&self.parameter_status));
        if affects_plans(name) {
            (self.changes.context, self.context) = (true, None);
        }
        // The seed can be set but not read.
        if !local && name != "seed" {
            self.changes.settings.insert(name.to_owned(), None);
        }
        self.check_session_size(0)
    }

    pub fn check_session_size(&self, statements: usize) -> Result<()> {
        let limit = self.worker.config().limits.max_session_size;
        if statements + self.txn.settings.size() + self.txn.log_size() > limit {
            return Err(Error::new(
                code::LIMIT_EXCEEDED,
                "this session holds too many prepared statements, portals or settings",
            )
            .hint("Close statements that are no longer needed, or raise limits.max_session_size."));
        }
        Ok(())
    }

    /// Runs a statement on every machine of the transaction, those yet to join too.
    async fn everywhere_in_transaction(&mut self, sql: &str) -> Result<Tag> {
        let snapshot = self.worker.cluster.catalog.snapshot();
        self.join_somewhere(&snapshot).await?;
        let reply = self.lead_then_follow(self.txn.machines(), sql).await?;
        self.txn.record(sql.to_owned());
        Ok(reply.tag)
    }

    /// Runs a statement that sets these modes, or with none, any.
    pub async fn set_modes(&mut self, modes: Modes, sql: &str) -> Result<Tag> {
        if modes.is_empty() || modes.read_only == Some(true) {
            self.client.unless_interrupted(self.txn.keep_writable()).await?;
        }
        let tag = self.lead_then_follow(self.txn.machines(), sql).await?.tag;
        if modes.is_empty() {
            self.read_modes().await?;
        }
        self.txn.add_modes(modes);
        self.check_session_size(0).map(|()| tag)
    }

    async fn read_modes(&mut self) -> Result<()> {
        let modes = self.client.unless_interrupted(self.txn.current_modes()).await?;
        self.txn.add_modes(modes);
        Ok(())
    }

    pub async fn set(&mut self, set: Set, sql: &str) -> Result<Tag> {
        if let Set::Transaction(modes) = set {
            self.join_somewhere(&self.worker.cluster.catalog.snapshot()).await?;
            return self.set_modes(modes, sql).await;
        }
        // Alone, SET LOCAL only warns. Anything else gets a transaction, in case it must be refused.
        if matches!(set, Set::Settings { local: false, .. } | Set::ResetAll) {
            self.open_transaction();
        }
        let tag = self.everywhere_in_transaction(sql).await?;
        let (names, local, resets): (Vec<String>, bool, bool) = match set {
            Set::Settings { names, local, resets } => (names, local, resets),
            Set::ResetAll => {
                let names = self
                    .txn
                    .settings
                    .values
                    .keys()
                    .chain(self.login_settings.values.keys())
                    .chain(self.changes.settings.keys());
                let is_reset = |name: &&String| !matches!(name.as_str(), "role" | "session_authorization");
                (names.filter(is_reset).cloned().chain(["search_path".to_owned()]).collect(), false, true)
            }
            Set::Constraints | Set::Transaction(_) => return self.check_session_size(0).map(|()| tag),
        };
        // The machine knows nothing of the settings that the client logged in with.
        let restored = |name: &str| resets && names.iter().any(|own| own == name);
        if self.login_settings.values.keys().any(|name| restored(name)) {
            self.take_due_snapshot().await?;
            self.everywhere_in_transaction(&self.login_settings.sql(restored, local)).await?;
        }
        for name in SWITCHES.into_iter().filter(|name| !resets && names.iter().any(|own| own == name)) {
            // Unlike a query, SHOW takes no snapshot.
            let machine = self.txn.machines().first().unwrap_or(HOME);
            let reply = self.ask(machine, &format!("SHOW {name}"), &[]).await?;
            switch(name, reply.text(0, 0).unwrap_or_default())?;
        }
        if names.iter().any(|name| name == encoding::NAME || (resets && name == encoding::KEPT_AS)) {
            let machine = self.txn.machines().first().unwrap_or(HOME);
            self.take_over_encoding(machine, resets, local).await?;
        }
        // From here the session's defaults no longer tell what this transaction's modes are.
        if names.iter().any(|name| name.starts_with("default_transaction_")) {
            self.read_modes().await?;
        }
        names.iter().try_for_each(|name| self.note_setting(name, local))?;
        self.report_as_on_machines().map(|()| tag)
    }

    /// Carries a `set_config` that ran on one machine to the rest of the transaction.
    pub async fn spread_setting(&mut self, name: &str, local: bool, ran_on: MachineId) -> Result<()> {
        let settings = self.read_settings(std::iter::once(name), ran_on).await?;
        for (name, value) in settings.values.iter().filter(|(name, _)| SWITCHES.contains(&name.as_str())) {
            switch(name, value)?;
        }
        let sql = settings.sql(|_| true, local);
        self.follow(self.txn.machines().minus(MachineSet::only(ran_on)), &sql, &[]).await?;
        self.txn.record(sql);
        self.note_setting(name, local)?;
        if name == encoding::NAME {
            self.take_over_encoding(ran_on, false, local).await?;
        }
        self.report_as_on_machines()
    }

    /// The same for one that code has made. Only the end of the transaction will show whether it lasts.
    pub async fn adopt_setting(&mut self, name: &str, may_last: bool, ran_on: MachineId) -> Result<()> {
        self.txn.note_custom([name]);
        self.spread_setting(name, true, ran_on).await?;
        if may_last && name != "seed" {
            self.changes.settings.insert(name.to_owned(), Some(ran_on));
        }
        self.follow_timeout(name, !may_last).await
    }

    async fn read_settings(
        &mut self,
        names: impl Iterator<Item = &str> + Clone,
        machine: MachineId,
    ) -> Result<Settings> {
        let calls = names.clone().map(|name| format!("(pg_catalog.current_setting({}, true))", quote::literal(name)));
        let reply = self.txn.conn(machine)?.run(&format!("VALUES {}", calls.collect::<Vec<_>>().join(", "))).await?;
        let values =
            names.enumerate().filter_map(|(row, name)| Some((name.to_owned(), reply.text(row, 0)?.to_owned())));
        Ok(Settings { values: values.collect(), ..Settings::default() })
    }

    /// After COMMIT, while the machines are still at hand. An error here means that the session's
    /// settings are no longer known.
    pub async fn keep_settings(&mut self) -> Result<()> {
        let names = std::mem::take(&mut self.changes.settings);
        let machines = self.txn.machines();
        let alive: MachineSet =
            self.txn.conns(machines).filter(|(_, conn)| conn.is_clean()).map(|(at, _)| at).collect();
        if !names.is_empty() {
            let lost = || Error::new(code::CONNECTION_FAILURE, "the session's settings were lost with a machine");
            let first = alive.first().ok_or_else(lost)?;
            let mut settings = Settings::clone(&self.txn.settings);
            for machine in names.values().map(|own| own.unwrap_or(first)).collect::<MachineSet>().iter() {
                let own =
                    names.iter().filter(|(_, own)| own.unwrap_or(first) == machine).map(|(name, _)| name.as_str());
                settings.values.extend(
                    self.read_settings(own, Some(machine).filter(|&at| alive.contains(at)).ok_or_else(lost)?)
                        .await?
                        .values,
                );
            }
            self.txn.settings = Arc::new(settings);
        }
        self.client.new_encoding = None;
        if self.changes.parameter_status.take().is_some() {
            self.report_as_on_machines()?;
        }
        Ok(())
    }

    /// Drops what only the ended transaction knew.
    pub fn forget_transaction(&mut self) {
        self.report_as_before();
        let changes = std::mem::take(&mut self.changes);
        if changes.context || changes.schema || self.context.as_ref().is_some_and(|context| context.private) {
            self.context = None;
        }
        self.cursors.retain(|_, cursor| cursor.held);
        self.sequences.reserves.clear();
    }

    pub async fn discard_all(&mut self) -> Result<()> {
        if self.txn.state() != State::Idle {
            return Err(Error::new(code::ACTIVE_TRANSACTION, "DISCARD ALL cannot run inside a transaction block"));
        }
        self.txn.unpin().await;
        self.cursors.clear();
        self.sequences = Default::default();
        let custom = self.txn.settings.custom.clone();
        self.login_settings = Arc::new(Settings { custom, values: self.login_settings.values.clone() });
        (self.txn.settings, self.context) = (Arc::clone(&self.login_settings), None);
        self.start().await
    }
}
