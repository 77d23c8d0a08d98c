//! What the sessions of one thread share. None of it is locked: no other thread sees it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use bytes::Bytes;
use metrics::{Counter, counter};
use quick_cache::{Equivalent, Weighter, unsync};

use super::context::Context;
use super::prepare::Prepared;
use super::statement::{Description, Needs};
use crate::backend::{Pools, Settings};
use crate::catalog::{Catalog, Traffic};
use crate::config::{Config, User};
use crate::plan::{Route, Trust};
use crate::sql::shape::Shape;
use crate::txn::deadlock::Deadlocks;
use crate::wire::request::Types;

/// What all threads share.
#[derive(Clone)]
pub struct Cluster {
    pub config: Arc<Config>,
    pub catalog: Arc<Catalog>,
    pub deadlocks: Arc<Deadlocks>,
    /// Bytes of rows held for all statements.
    pub gathered: Arc<AtomicUsize>,
}

pub struct Worker {
    pub cluster: Cluster,
    pub traffic: Traffic,
    pools: HashMap<String, Rc<Pools>>,
    pub(super) shape: RefCell<Shape>,
    pub(super) routes: Cache<Box<[u8]>, (Route, Needs)>,
    pub(super) descriptions: Cache<TextKey, Description>,
    /// The flag is `Job::owned_only`.
    pub(super) prepared: Cache<(TextKey, Trust, bool), Prepared>,
    /// By user, settings and snapshot version.
    pub(super) contexts: Cache<(String, Arc<Settings>, u64), Context>,
    pub(super) contexts_version: Cell<u64>,
    pub(super) counters: Counters,
}

pub(super) struct Counters {
    pub direct: Counter,
    pub merge: Counter,
    pub finish: Counter,
    pub gathered_rows: Counter,
}

/// One exact statement in one context.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct TextKey {
    pub context: u64,
    pub sql: Bytes,
    pub types: Types,
}

impl Worker {
    pub fn new(cluster: Cluster) -> Self {
        let config = &cluster.config;
        let pools = config.users.iter().map(|user| (user.name.clone(), Rc::new(Pools::new(config, user)))).collect();
        let eighth = config.limits.plan_cache_size / config.threads / 8;
        let statements = |strategy: &'static str| counter!("keyway_statements_total", "strategy" => strategy);
        Self {
            traffic: Traffic::default(),
            pools,
            shape: RefCell::default(),
            routes: Cache::new(4 * eighth),
            descriptions: Cache::new(eighth),
            prepared: Cache::new(2 * eighth),
            contexts: Cache::new(eighth),
            contexts_version: Cell::new(0),
            counters: Counters {
                direct: statements("direct"),
                merge: statements("merge"),
                finish: statements("finish"),
                gathered_rows: counter!("keyway_gathered_rows_total"),
            },
            cluster,
        }
    }

    pub(super) fn pools(&self, user: &User) -> Rc<Pools> {
        self.pools.get(&user.name).cloned().unwrap_or_else(|| Rc::new(Pools::new(&self.cluster.config, user)))
    }
}

/// A cache bounded in bytes. Whoever inserts says what the entry weighs.
pub(super) struct Cache<K, V>(RefCell<unsync::Cache<K, Weighed<V>, ByWeight>>);

type Weighed<V> = (Rc<V>, u64);

struct ByWeight;

impl<K, V> Weighter<K, Weighed<V>> for ByWeight {
    fn weight(&self, _: &K, (_, weight): &Weighed<V>) -> u64 {
        *weight
    }
}

impl<K: Eq + Hash, V> Cache<K, V> {
    const OVERHEAD: usize = 512;

    fn new(bytes: usize) -> Self {
        Self(RefCell::new(unsync::Cache::with_weighter(bytes as u64, ByWeight)))
    }

    pub fn get(&self, key: &(impl Hash + Equivalent<K> + ?Sized)) -> Option<Rc<V>> {
        self.0.borrow().get(key).map(|(value, _)| Rc::clone(value))
    }

    pub fn insert(&self, key: K, value: V, bytes: usize) -> Rc<V> {
        let value = Rc::new(value);
        self.0.borrow_mut().insert(key, (Rc::clone(&value), (bytes + Self::OVERHEAD) as u64));
        value
    }

    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }
}
