//! Settings that follow the client from machine to machine.
//!
//! A change runs on the transaction's machines and is logged for those that join later, so Postgres
//! itself decides what ROLLBACK and SET LOCAL undo. What is left after COMMIT is read back.

pub mod defaults;
mod encoding;
pub mod timeouts;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::encoding::adopt_login_encoding;
use super::encoding::charsets::known_charset;
use super::encoding::set_charset;
use crate::backend::{Reported, Settings, Timeouts};
use crate::error::{Error, Result, code};
use crate::exec::{
    ChangedSetting, ClientIo, StatementRun, check_own_setting, gather_notifications, has_standard_strings,
    set_constraints,
};
use crate::placement::{MachineId, MachineSet};
use crate::sql::command::{Modes, Set};
use crate::sql::quote;
use crate::txn::{NAMING, State, Transaction, custom};
use crate::wire::response::{self, Tag};

/// Most changes made for each transaction, such as a tenant's id, mean nothing to a plan.
fn affects_plans(name: &str) -> bool {
    name.starts_with("keyway.") || !(name.contains('.') || name.ends_with("_timeout") || name == "application_name")
}

#[derive(Default)]
pub struct SessionSettings {
    /// The reported settings as the client knows them, and the changes that it has yet to be sent.
    reported: Arc<Reported>,
    owed: Vec<(String, String)>,
    pub changes: SettingChanges,
}

/// The current transaction's.
#[derive(Default)]
pub struct SettingChanges {
    /// Any, even for the transaction alone.
    pub any: bool,
    /// What the client had been told before that.
    reported_before: Option<Arc<Reported>>,
    /// Those that may outlast it, each with the machine that alone knows, if code has made it there.
    pub lasting: BTreeMap<String, Option<MachineId>>,
    /// In order, each within so many savepoints.
    timeouts: Vec<(usize, Timeouts)>,
    encoding: Option<String>,
}

impl SessionSettings {
    pub fn standard_strings(&self) -> bool {
        has_standard_strings(&self.reported)
    }

    /// Checks the settings that the client logged in with, and reports the server's.
    pub async fn start(&mut self, run: &mut StatementRun<'_>) -> Result<()> {
        check_role(run).await?;
        let context = match adopt_login_encoding(run).await {
            Ok(()) => run.context().await,
            Err(error) => Err(error),
        };
        run.txn.release();
        // The context has swapped them for the copy that sessions share.
        run.env.login_settings = Arc::clone(&run.txn.settings);
        self.tell(run, self.with_own_encoding(run.txn, &context?.reported)?);
        Ok(())
    }

    fn tell(&mut self, run: &mut StatementRun<'_>, reported: Arc<Reported>) {
        let charset = reported.get(encoding::NAME).and_then(|name| known_charset(name));
        set_charset(&mut run.client.link, charset, &run.worker.database.catalog);
        for (name, value) in reported.iter().filter(|(name, value)| self.reported.get(*name) != Some(value)) {
            self.owed.push((name.clone(), value.clone()));
        }
        let application = reported.get("application_name").map_or("", String::as_str);
        run.client.link.presence.names.replace([run.env.user.name.as_str().into(), application.into()]);
        self.reported = reported;
    }

    /// Postgres reports changed settings just before ReadyForQuery.
    pub fn report(&mut self, client: &mut ClientIo) {
        if self.owed.is_empty() {
            return;
        }
        let last_of_each: Reported = std::mem::take(&mut self.owed).into_iter().collect();
        for (name, value) in last_of_each {
            response::parameter_status(&mut client.link.output, &name, &value);
        }
    }

    pub fn report_as_on_machines(&mut self, run: &mut StatementRun<'_>) -> Result<()> {
        let reported = run.txn.conns(run.txn.machines()).next().map(|(_, conn)| Arc::clone(&conn.reported));
        reported.map_or(Ok(()), |reported| {
            self.with_own_encoding(run.txn, &reported).map(|reported| self.tell(run, reported))
        })
    }

    /// After a rollback.
    pub fn report_as_before(&mut self, run: &mut StatementRun<'_>) {
        self.changes.encoding = None;
        if let Some(before) = self.changes.reported_before.take() {
            self.tell(run, before);
        }
    }

    pub fn note_setting(&mut self, run: &mut StatementRun<'_>, name: &str, local: bool) -> Result<()> {
        run.env.define(run.txn, name);
        run.env.computed = None;
        self.changes.any = true;
        self.changes.reported_before.get_or_insert_with(|| Arc::clone(&self.reported));
        if affects_plans(name) {
            run.env.change_context();
        }
        // The seed can be set but not read.
        if !local && name != "seed" {
            self.changes.lasting.insert(name.to_owned(), None);
        }
        run.check_session_size(0)
    }

    pub async fn set(&mut self, run: &mut StatementRun<'_>, set: Set, sql: &str) -> Result<Tag> {
        if let Set::Transaction(modes) = set {
            if modes.read_only == Some(true) && run.env.changes.schema {
                return Err(Error::refusal(
                    "a transaction that has changed the schema can't become read-only",
                    "Commit first.",
                ));
            }
            run.join_somewhere(&run.snapshot()).await?;
            return set_modes(run, modes, sql).await;
        }
        // Alone, SET LOCAL only warns. Anything else gets a transaction, in case it must be refused.
        if matches!(set, Set::Settings { local: false, .. } | Set::ResetAll) {
            run.open_transaction();
        }
        // Queued notifications wait in a deferred trigger, which this would fire.
        let fires_all =
            matches!(&set, Set::Constraints(modes) if modes.iter().any(|own| own.name.is_none() && !own.defers));
        if fires_all {
            gather_notifications(run, run.only_home(), &run.snapshot()).await?;
        }
        // That logs the number which each member has kept in a setting.
        if matches!(set, Set::ResetAll) {
            run.txn.number_statement(run.txn.machines());
        }
        let tag = everywhere_in_transaction(run, sql).await?;
        if fires_all && run.txn.state() != State::Idle {
            everywhere_in_transaction(run, "SET CONSTRAINTS keyway.send DEFERRED").await?;
        }
        let (names, local, resets): (Vec<String>, bool, bool) = match set {
            Set::Settings { names, local, resets } => (names, local, resets),
            Set::ResetAll => {
                let names = run
                    .txn
                    .settings
                    .values
                    .keys()
                    .chain(run.env.login_settings.values.keys())
                    .chain(self.changes.lasting.keys());
                let is_reset = |name: &&String| !matches!(name.as_str(), "role" | "session_authorization");
                (names.filter(is_reset).cloned().chain(["search_path".to_owned()]).collect(), false, true)
            }
            Set::Constraints(modes) if run.txn.state() != State::Idle => {
                set_constraints(run, modes).await?;
                return run.check_session_size(0).map(|()| tag);
            }
            Set::Constraints(_) | Set::Transaction(_) => return Ok(tag),
        };
        custom::note(run.txn, &names);
        // The machine knows nothing of the settings that the client logged in with.
        let restored = |name: &str| resets && names.iter().any(|own| own == name);
        if run.env.login_settings.values.keys().any(|name| restored(name)) {
            run.take_due_snapshot().await?;
            everywhere_in_transaction(run, &run.env.login_settings.sql(restored, local)).await?;
        }
        for name in names.iter().filter(|name| !resets && name.starts_with("keyway.")) {
            // Unlike a query, SHOW takes no snapshot.
            let machine = run.txn.machines().first().unwrap_or(run.home());
            let reply = run.ask(machine, &format!("SHOW {}", quote::name(name)), &[]).await?;
            check_own_setting(name, reply.text(0, 0).unwrap_or_default())?;
        }
        if names.iter().any(|name| name == encoding::NAME || (resets && name == encoding::KEPT_AS)) {
            let machine = run.txn.machines().first().unwrap_or(run.home());
            self.take_over_encoding(run, machine, resets, local).await?;
        }
        // From here the session's defaults no longer tell what this transaction's modes are.
        if names.iter().any(|name| name.starts_with("default_transaction_")) {
            read_modes(run).await?;
        }
        names.iter().try_for_each(|name| self.note_setting(run, name, local))?;
        self.report_as_on_machines(run).map(|()| tag)
    }

    /// Carries a `set_config` that ran on one machine to the rest of the transaction.
    async fn spread_setting(
        &mut self,
        run: &mut StatementRun<'_>,
        name: &str,
        local: bool,
        ran_on: MachineId,
    ) -> Result<()> {
        let settings = read_settings(run.txn, std::iter::once(name), ran_on).await?;
        settings.values.iter().try_for_each(|(name, value)| check_own_setting(name, value))?;
        custom::note(run.txn, settings.values.keys());
        let sql = settings.sql(|_| true, local);
        run.follow(run.txn.machines().minus(MachineSet::only(ran_on)), &sql, &[]).await?;
        run.txn.record(sql);
        self.note_setting(run, name, local)?;
        if name == encoding::NAME {
            self.take_over_encoding(run, ran_on, false, local).await?;
        }
        self.report_as_on_machines(run)
    }

    /// After a statement whose `set_config` or code has changed settings on one machine.
    pub async fn adopt_changes(&mut self, run: &mut StatementRun<'_>) -> Result<()> {
        run.env.computed = None;
        for change in std::mem::take(&mut run.changed_settings) {
            let (ChangedSetting::Local(name, machine)
            | ChangedSetting::Session(name, machine)
            | ChangedSetting::Either(name, machine)) = &change
            else {
                // In session mode they last, so those that give names their meaning are read back at commit, as a SET's are.
                if run.txn.is_in_session_mode() {
                    self.changes.lasting.extend(NAMING.map(|name| (name.to_owned(), None)));
                    self.changes.any = true;
                    run.env.change_context();
                }
                continue;
            };
            self.spread_setting(run, name, !matches!(change, ChangedSetting::Session(..)), *machine).await?;
            if matches!(change, ChangedSetting::Either(..)) && name != "seed" {
                self.changes.lasting.insert(name.clone(), Some(*machine));
            }
            self.follow_timeout(run, name, matches!(change, ChangedSetting::Local(..))).await?;
        }
        Ok(())
    }

    /// After COMMIT, while the machines are still at hand. An error here means that the session's
    /// settings are no longer known.
    pub async fn after_commit(&mut self, run: &mut StatementRun<'_>) -> Result<()> {
        let names = std::mem::take(&mut self.changes.lasting);
        let machines = run.txn.machines();
        let alive: MachineSet = run.txn.conns(machines).filter(|(_, conn)| conn.is_clean()).map(|(at, _)| at).collect();
        if !names.is_empty() {
            let lost = || Error::new(code::CONNECTION_FAILURE, "the session's settings were lost with a machine");
            let first = alive.first().ok_or_else(lost)?;
            let mut settings = Settings::clone(&run.txn.settings);
            for machine in names.values().map(|own| own.unwrap_or(first)).collect::<MachineSet>().iter() {
                let own =
                    names.iter().filter(|(_, own)| own.unwrap_or(first) == machine).map(|(name, _)| name.as_str());
                settings.values.extend(
                    read_settings(run.txn, own, Some(machine).filter(|&at| alive.contains(at)).ok_or_else(lost)?)
                        .await?
                        .values,
                );
            }
            run.txn.settings = Arc::new(settings);
        }
        self.changes.encoding = None;
        if self.changes.reported_before.take().is_some() {
            self.report_as_on_machines(run)?;
        }
        Ok(())
    }
}

/// The pool's connections would serve a role that may no longer log in.
async fn check_role(run: &mut StatementRun<'_>) -> Result<()> {
    let snapshot = run.snapshot();
    run.env.follow_role(run.txn, &snapshot);
    match snapshot.roles.get(&run.env.user.on_machines.user) {
        Some(role) => {
            // A password that can't be seen may have changed with any DDL, or straight on home.
            let period = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / 5;
            let unseen = if role.hides_password { (snapshot.schema_id << 32 ^ period) as i64 } else { 0 };
            run.txn.pools.check_login(&snapshot.home().dialer, role.login ^ unseen).await
        }
        None => Ok(()),
    }
}

/// Runs a statement on every machine of the transaction, those yet to join too.
pub async fn everywhere_in_transaction(run: &mut StatementRun<'_>, sql: &str) -> Result<Tag> {
    let snapshot = run.snapshot();
    run.join_somewhere(&snapshot).await?;
    let reply = run.lead_then_follow(run.txn.machines(), sql).await?;
    run.txn.record(sql.to_owned());
    Ok(reply.tag)
}

/// Runs a statement that sets these modes, or with none, any.
pub async fn set_modes(run: &mut StatementRun<'_>, modes: Modes, sql: &str) -> Result<Tag> {
    if modes.is_empty() || modes.read_only == Some(true) {
        gather_notifications(run, run.only_home(), &run.snapshot()).await?;
        run.client.unless_interrupted(run.txn.keep_writable()).await?;
    }
    let tag = run.lead_then_follow(run.txn.machines(), sql).await?.tag;
    if modes.is_empty() {
        read_modes(run).await?;
    }
    run.txn.add_modes(modes);
    run.check_session_size(0).map(|()| tag)
}

async fn read_modes(run: &mut StatementRun<'_>) -> Result<()> {
    let modes = run.client.unless_interrupted(run.txn.current_modes()).await?;
    run.txn.add_modes(modes);
    Ok(())
}

async fn read_settings(
    txn: &mut Transaction,
    names: impl Iterator<Item = &str> + Clone,
    machine: MachineId,
) -> Result<Settings> {
    let calls = names.clone().map(|name| format!("(pg_catalog.current_setting({}, true))", quote::literal(name)));
    let reply = txn.conn(machine)?.run(&format!("VALUES {}", calls.collect::<Vec<_>>().join(", "))).await?;
    let values = names.enumerate().filter_map(|(row, name)| Some((name.to_owned(), reply.text(row, 0)?.to_owned())));
    Ok(Settings { values: values.collect(), ..Settings::default() })
}
