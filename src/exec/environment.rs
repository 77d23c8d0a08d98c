//! What a session's statements run under, and what its transaction has changed of that.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;

use super::quota::Turn;
use super::sequences::Sequences;
use super::{CONSISTENT_READS, Context, Database, Worker};
use crate::backend::Settings;
use crate::catalog::{Footprint, Role, Snapshot};
use crate::config::User;
use crate::placement::MachineSet;
use crate::plan::{Computation, Computed};
use crate::sql::command::ConstraintMode;
use crate::txn::Transaction;

pub struct Environment {
    pub user: Arc<User>,
    /// What RESET returns to.
    pub login_settings: Arc<Settings>,
    /// Those that `login_settings` are on top of.
    role_defaults: Option<Arc<Role>>,
    /// The settings for which new connections have another default than the session, and can't be given the session's.
    pub newer_defaults: BTreeSet<String>,
    /// When `user` was read.
    config_generation: u32,
    pub context: Option<Rc<Context>>,
    pub changes: Changes,
    /// Dropped whenever a setting may have changed.
    pub computed: Option<Box<ComputedKeys>>,
    pub footprint: Rc<RefCell<Footprint>>,
    pub sequences: Sequences,
    /// Those that it listens to.
    pub channels: BTreeSet<String>,
    pub turn: Option<Box<Turn>>,
    portals_opened: u64,
}

/// What the session's settings have made of the keys that depend on them.
pub struct ComputedKeys {
    /// The catalog's version and the lasting settings that these hold for.
    pub version: u64,
    pub settings: Arc<Settings>,
    pub results: Vec<(Computation, Option<Computed>)>,
}

/// What the current transaction has changed besides rows.
#[derive(Default)]
pub struct Changes {
    pub schema: bool,
    /// A context from before the latest change to the schema.
    pub earlier: Option<Rc<Context>>,
    /// Something that names are resolved by.
    pub context: bool,
    /// It has opened a portal or a held cursor on a machine.
    pub portals: bool,
    /// The families of the tables that its queries have named.
    pub tables: Vec<u32>,
    /// Those of the tables whose new rows its code's locks would have kept out on one server.
    pub unguarded: Vec<u32>,
    /// The sequences that it has interleaved, within so many savepoints, with the values that it may draw.
    pub reserves: BTreeMap<String, (usize, RangeInclusive<i64>)>,
    /// The machines on which it may have supplied unique values, and on which it may have stored values as it drew them.
    pub supplied_on: MachineSet,
    pub stored_draws_on: MachineSet,
    /// Its SET CONSTRAINTS in order, each within so many savepoints.
    pub constraint_modes: Vec<(usize, ConstraintMode)>,
    /// The machine on which its code has run one, where its writes must stay.
    pub constraints_set_on: Option<MachineSet>,
    /// The machines that have noted changes for a deferred foreign key that spans machines.
    pub deferred_on: MachineSet,
    /// It may have called `setval`, which nothing undoes, and has yet to align the sequence.
    pub sets_sequence: bool,
}

impl Environment {
    pub fn new(worker: &Worker, user: Arc<User>, mut settings: Settings) -> (Self, Transaction) {
        let default = if user.consistent_reads { "on" } else { "off" };
        settings.values.entry(CONSISTENT_READS.to_owned()).or_insert_with(|| default.to_owned());
        let (Database { catalog, deadlocks, gates, .. }, login_settings) =
            (worker.database.clone(), Arc::new(settings));
        let txn = Transaction::new(
            catalog,
            worker.pools(&user),
            deadlocks,
            gates,
            Arc::clone(&login_settings),
            user.pool_mode,
        );
        let environment = Self {
            user,
            login_settings,
            role_defaults: None,
            newer_defaults: BTreeSet::new(),
            // A reload may have come during the login.
            config_generation: worker.config_generation.get().wrapping_sub(1),
            context: None,
            changes: Changes::default(),
            computed: None,
            footprint: worker.traffic.add_session(),
            sequences: Sequences::default(),
            channels: BTreeSet::new(),
            turn: None,
            portals_opened: 0,
        };
        (environment, txn)
    }

    /// Between transactions. A session keeps what it had if its user is gone, or has become another role.
    pub fn follow_config(&mut self, worker: &Worker, txn: &mut Transaction) {
        if std::mem::replace(&mut self.config_generation, worker.config_generation.get()) != self.config_generation
            && let Some((user, pools)) = worker.users.borrow().get(&self.user.name)
            && (&user.on_machines.user, user.pool_mode) == (&self.user.on_machines.user, self.user.pool_mode)
            && user.on_machines.keys == self.user.on_machines.keys
        {
            self.context.take_if(|_| *user != self.user);
            (self.user, txn.pools) = (Arc::clone(user), Rc::clone(pools));
            self.follow_role(txn, &worker.database.catalog.snapshot());
        }
    }

    /// The pool follows a change to the role's defaults. An open session keeps those that it logged in with.
    pub fn follow_role(&mut self, txn: &mut Transaction, snapshot: &Snapshot) {
        let Some(role) = snapshot.roles.get(&self.user.on_machines.user) else { return };
        txn.pools.set_defaults(&role.settings);
        let Some(before) = self.role_defaults.replace(Arc::clone(role)).filter(|own| own != role) else { return };
        for (name, value) in role.changes_since(&before) {
            if !self.newer_defaults.contains(name) {
                self.keep_default(txn, name, value);
            }
        }
        for name in role.lasting_changes_since(&before) {
            if !self.login_settings.values.contains_key(name) {
                self.newer_defaults.insert(name.clone());
            }
            if name.starts_with("keyway.") || txn.settings.custom.contains(name) {
                self.define(txn, name);
            }
        }
    }

    /// A custom setting that the session has set is empty by default, and a SET can make it so.
    pub fn define(&mut self, txn: &mut Transaction, name: &str) {
        let is_privileged = self.role_defaults.as_ref().is_some_and(|role| role.privileged.contains_key(name));
        if name.contains('.') && !is_privileged && self.newer_defaults.remove(name) {
            self.keep_default(txn, name, "");
        }
    }

    fn keep_default(&mut self, txn: &mut Transaction, name: &str, value: &str) {
        for settings in [&mut self.login_settings, &mut txn.settings] {
            Arc::make_mut(settings).values.entry(name.to_owned()).or_insert_with(|| value.to_owned());
        }
    }

    /// For a change that only this transaction can see.
    pub fn change_context(&mut self) {
        (self.changes.context, self.context) = (true, None);
    }

    /// After a rollback of all that lay within so many savepoints or more.
    pub fn undo(&mut self, depth: usize) {
        self.context.take_if(|context| context.private);
        self.computed = None;
        self.changes.constraint_modes.retain(|(own, _)| *own < depth);
        let undone = self.changes.reserves.values_mut().filter(|(own, _)| *own >= depth);
        undone.for_each(|(_, values)| *values = i64::MIN..=i64::MAX);
    }

    /// After a RELEASE that leaves so many savepoints.
    pub fn release(&mut self, depth: usize) {
        self.changes.reserves.values_mut().for_each(|(own, _)| *own = depth.min(*own));
        self.changes.constraint_modes.iter_mut().for_each(|(own, _)| *own = depth.min(*own));
    }

    pub fn end_transaction(&mut self) {
        let changes = std::mem::take(&mut self.changes);
        self.context.take_if(|context| changes.context || changes.schema || context.private);
    }

    /// A new name for a portal or a cursor on the machines.
    pub fn new_name(&mut self, kind: &str) -> String {
        self.portals_opened += 1;
        format!("kw_{kind}_{}", self.portals_opened)
    }
}
