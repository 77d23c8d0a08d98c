//! What all threads share for one database. Its pools and caches are divided between them, in `Worker`s.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;

use super::clients::Clients;
use super::presence::ClientReport;
use super::quota::Quotas;
use super::rising::Furthest;
use crate::activity::Totals;
use crate::catalog::Catalog;
use crate::config::Config;
use crate::txn::deadlock::Deadlocks;
use crate::txn::gate::Gates;

#[derive(Clone)]
pub struct Database {
    pub config: watch::Receiver<Arc<Config>>,
    /// That of the first database, whose home lists the others.
    pub first_config: watch::Receiver<Arc<Config>>,
    pub first_catalog: Arc<Catalog>,
    pub catalog: Arc<Catalog>,
    pub deadlocks: Arc<Deadlocks>,
    pub gates: Arc<Gates>,
    pub clients: Arc<Clients>,
    /// Bytes of rows held for all statements.
    pub gathered: Arc<AtomicUsize>,
    pub quotas: Arc<Quotas>,
    pub furthest: Arc<Furthest>,
    pub totals: Arc<Mutex<Totals>>,
    /// By thread.
    pub reports: Arc<Mutex<Vec<WorkerReport>>>,
}

impl Database {
    /// Limits that hold for the whole proxy are shared with the `first`.
    pub fn new(config: watch::Receiver<Arc<Config>>, catalog: Arc<Catalog>, first: Option<&Self>) -> Self {
        let reports = Arc::new(Mutex::new((0..config.borrow().threads).map(|_| WorkerReport::default()).collect()));
        let (gates, furthest, totals) = Default::default();
        let (gathered, quotas) =
            first.map(|own| (Arc::clone(&own.gathered), Arc::clone(&own.quotas))).unwrap_or_default();
        let first_config = first.map_or(&config, |first| &first.config).clone();
        Self {
            clients: first.map_or_else(|| Arc::new(Clients::new(Arc::clone(&catalog))), |own| Arc::clone(&own.clients)),
            config,
            first_config,
            first_catalog: Arc::clone(first.map_or(&catalog, |first| &first.catalog)),
            catalog,
            deadlocks: Deadlocks::new(),
            gates,
            gathered,
            quotas,
            furthest,
            totals,
            reports,
        }
    }
}

/// One thread's part of what a proxy publishes.
#[derive(Default, Serialize)]
pub struct WorkerReport {
    pub clients: Vec<ClientReport>,
    pub pools: Vec<PoolReport>,
    pub sessions: usize,
    pub plan_cache_bytes: u64,
}

#[derive(Serialize)]
pub struct PoolReport {
    pub user: String,
    pub machine: String,
    pub replica: Option<String>,
    pub size: u32,
    pub busy: u32,
    pub waiting: u32,
}
