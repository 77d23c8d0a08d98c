//! One thread's share of a database: the pools and caches of its sessions. None of it is locked, as no other thread sees it.

mod cache;
pub mod record;
pub mod routes;
mod sightings;
mod upkeep;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use metrics::{Counter, counter};

use self::cache::Cache;
use self::record::Recorder;
use self::sightings::Sightings;
use super::context::ContextKey;
use super::statement::needs::Needs;
use super::statement::prepared::Prepared;
use super::statement::{Routed, TextKey};
use super::{Context, Database, Description, Presence};
use crate::activity::Strategy;
use crate::backend::Pools;
use crate::catalog::Traffic;
use crate::config::{Config, User};
use crate::plan::{Route, Terms};
use crate::sql::shape::Shape;

type Account = (Arc<User>, Rc<Pools>);

pub struct Worker {
    pub database: Database,
    pub traffic: Traffic,
    config: RefCell<Arc<Config>>,
    pub config_generation: Cell<u32>,
    /// The settings that every statement reads.
    pub slow_statement: Cell<Duration>,
    pub tracks_activity: Cell<bool>,
    pub pipelines_reads: Cell<bool>,
    pub auto_prepares: Cell<bool>,
    pub sightings: Sightings,
    pub users: RefCell<HashMap<String, Account>>,
    pub sessions: RefCell<Vec<Weak<Presence>>>,
    pub recorder: Recorder,
    pub shape: RefCell<Shape>,
    pub routes: Cache<Box<[u8]>, (Route, Needs)>,
    /// The routes of unnamed statements with parameters, by context and text, which saves lexing them.
    pub texts: Cache<(u64, Box<[u8]>), Routed>,
    pub descriptions: Cache<TextKey, Description>,
    pub prepared: Cache<(TextKey, Terms), Prepared>,
    pub contexts: Cache<ContextKey, Context>,
    pub contexts_version: Cell<u64>,
    pub counters: Counters,
}

pub struct Counters {
    /// By strategy.
    pub statements: [Counter; 3],
    pub plan_misses: Counter,
    pub gathered_rows: Counter,
    pub pipelined: Counter,
    pub auto_prepared: Counter,
}

impl Worker {
    pub fn new(database: Database) -> Self {
        let config = Arc::clone(&database.config.borrow());
        let eighth = config.limits.plan_cache_size / config.threads / 8;
        let worker = Self {
            traffic: Traffic::default(),
            config: RefCell::new(Arc::clone(&config)),
            config_generation: Cell::default(),
            slow_statement: Cell::default(),
            tracks_activity: Cell::default(),
            pipelines_reads: Cell::default(),
            auto_prepares: Cell::default(),
            sightings: Sightings::default(),
            users: RefCell::default(),
            sessions: RefCell::default(),
            recorder: Recorder::default(),
            shape: RefCell::default(),
            routes: Cache::new(7 * eighth / 2),
            texts: Cache::new(eighth / 2),
            descriptions: Cache::new(eighth),
            prepared: Cache::new(2 * eighth),
            contexts: Cache::new(eighth),
            contexts_version: Cell::new(0),
            counters: Counters {
                statements: Strategy::ALL.map(|own| counter!("keyway_statements_total", "strategy" => own.name())),
                plan_misses: counter!("keyway_plan_cache_misses_total"),
                gathered_rows: counter!("keyway_gathered_rows_total"),
                pipelined: counter!("keyway_pipelined_reads_total"),
                auto_prepared: counter!("keyway_auto_prepared_statements_total"),
            },
            database,
        };
        worker.reload(config);
        worker
    }

    pub fn config(&self) -> Arc<Config> {
        Arc::clone(&self.config.borrow())
    }

    /// A user's pools stay unless their terms have changed. Old ones close when their last session moves on.
    pub fn reload(&self, config: Arc<Config>) {
        let before = self.users.take();
        let account = |user: &User| {
            let kept = before.get(&user.name).map(|(_, pools)| pools).filter(|pools| pools.suit(&config, user));
            let pools = kept.cloned().unwrap_or_else(|| Rc::new(Pools::new(&config, user)));
            (user.name.clone(), (Arc::new(user.clone()), pools))
        };
        let of_roles: Vec<User> =
            before.values().filter_map(|(user, _)| config.user_of_role(&user.on_machines)).collect();
        self.users.replace(config.users.iter().chain(&of_roles).map(account).collect());
        self.slow_statement.set(config.log.slow_statement);
        self.tracks_activity.set(config.activity.track);
        self.pipelines_reads.set(config.pipeline_reads);
        self.auto_prepares.set(config.auto_prepare);
        self.config_generation.set(self.config_generation.get().wrapping_add(1));
        // A cached route has passed only the limit that was in force.
        if self.config.replace(Arc::clone(&config)).limits.max_nesting_depth > config.limits.max_nesting_depth {
            self.routes.clear();
            self.texts.clear();
        }
    }

    /// For a user who has just logged in, perhaps under a reload that this thread has yet to see.
    pub fn pools(&self, user: &User) -> Rc<Pools> {
        let latest = Arc::clone(&self.database.config.borrow());
        if !Arc::ptr_eq(&latest, &self.config()) {
            self.reload(Arc::clone(&latest));
        }
        let kept = self.users.borrow().get(&user.name).map(|(_, pools)| Rc::clone(pools));
        let pools =
            kept.filter(|pools| pools.suit(&latest, user)).unwrap_or_else(|| Rc::new(Pools::new(&latest, user)));
        if let Some(own) = latest.user_of_role(&user.on_machines).filter(|own| own == user) {
            self.users.borrow_mut().insert(user.name.clone(), (Arc::new(own), Rc::clone(&pools)));
        }
        pools
    }

    pub fn cached_bytes(&self) -> u64 {
        self.routes.bytes()
            + self.texts.bytes()
            + self.descriptions.bytes()
            + self.prepared.bytes()
            + self.contexts.bytes()
    }
}
