//! The cluster's durable state, kept in schema `keyway` on the machines, and this proxy's view of it.
//!
//! Most of the work is done by the SQL in `sql/`, which the proxy calls inside its clients' own
//! transactions. This side installs that SQL, and reads what it keeps into immutable snapshots.

mod adopt;
mod awaited;
mod channels;
mod control;
pub mod databases;
mod health;
mod install;
mod members;
pub mod migrations;
mod moving;
mod peers;
pub mod preflight;
mod presence;
mod questions;
mod refresh;
pub mod rights;
mod roles;
pub mod routines;
mod rules;
pub mod sequences;
mod signpost;
mod snapshot;
mod traffic;
mod verifiers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::sync::{Notify, watch};
use tracing::warn;

pub use self::roles::Role;
use crate::config::{Config, HOME};
use crate::error::{Error, Result, code};
use crate::placement::MachineId;
pub use adopt::adopt;
pub use awaited::{AwaitedTables, await_tables};
pub use channels::Inbox;
pub use control::{CONTROL_POOL_SIZE, Lease, Link, OWN_PATH};
pub use members::{Identity, Machine, Members, Standing, read_marks, share_home_marks};
pub use peers::{fence, spread_schema};
pub use routines::VERSION as ROUTINES_VERSION;
pub use signpost::post_signs;
pub use snapshot::Snapshot;
pub use traffic::{Footprint, Traffic};
pub use verifiers::{UNLOGGED, present_verifier};

/// How long one use of a control connection may take, unless its user says otherwise.
pub const CONTROL_LIMIT: Duration = Duration::from_secs(10);

/// How long a start may wait for other proxies' starts and for locks.
pub const INSTALL_LIMIT: Duration = Duration::from_secs(120);

pub struct Catalog {
    pub cluster: String,
    /// This process, among the proxies of the cluster.
    pub proxy: String,
    /// No proxy that has started lately has the same.
    pub number: i32,
    /// Only the control role can read it.
    pub secret: Vec<u8>,
    pub awaited: AwaitedTables,
    members: Members,
    admins: Mutex<Vec<String>>,
    current: ArcSwap<Snapshot>,
    version: AtomicU64,
    /// No session may begin anything.
    is_held: AtomicBool,
    /// The version in which this proxy last learnt that it had been evicted.
    evicted_at: AtomicU64,
    /// Signalled after each swap.
    swapped: watch::Sender<()>,
    /// Signalled by each notification from home.
    notified: watch::Sender<()>,
    /// The barriers that each running worker thread has passed, and a signal that there is more to report.
    passed: Mutex<Vec<Option<Vec<i64>>>>,
    news: Notify,
    /// Held from reading home to swapping, so that an older snapshot can't replace a newer one.
    refreshing: tokio::sync::Mutex<()>,
    /// Machines that were down at the start, and have yet to get this release's catalog and this proxy's admins.
    unsynced: Mutex<Vec<Machine>>,
    channels: Arc<channels::Channels>,
}

impl Catalog {
    /// Installs the catalog on a new cluster or opens an existing one, and applies the settings'
    /// admins and table rules.
    pub async fn open(config: &Config) -> Result<Arc<Self>> {
        let admins = admins_of(config);
        let (dialer, home) = signpost::find_home(config, INSTALL_LIMIT).await?;
        if config.is_first && !members::is_installed(&home).await? {
            // One proxy sets it up. The lock ends with this connection, even in a crash.
            home.batch_execute("SELECT pg_advisory_lock(1801812343, 2)").await?;
            if !members::is_installed(&home).await? {
                install::new_cluster(config).await?;
            }
        }
        let members = Members::read(config, &dialer, &home).await?;
        let machines = members.list(&home).await?;

        check_machines(&machines).await?;
        let mut unsynced = Vec::new();
        let outcomes = join_all(machines.iter().map(|machine| sync(machine, &admins))).await;
        for (position, (machine, outcome)) in machines.iter().zip(outcomes).enumerate() {
            match outcome {
                Err(error) if position != HOME && is_outage(&error) => {
                    warn!(machine = machine.dialer.name, "starting without a machine: {}", error.message());
                    unsynced.push(machine.clone());
                }
                outcome => outcome?,
            }
        }
        rules::apply(&config.tables, &machines).await?;

        let proxy = format!("{:016x}", rand::random::<u64>());
        let snapshot = refresh::load(&members, &proxy, &home, None, true).await?;
        Ok(Arc::new(Self {
            cluster: members.cluster.clone(),
            proxy,
            number: home.query_one("SELECT nextval('keyway.proxy_number')::integer", &[]).await?.try_get(0)?,
            secret: home.query_one("SELECT key FROM keyway.secret", &[]).await?.try_get(0)?,
            awaited: AwaitedTables::default(),
            swapped: watch::Sender::new(()),
            notified: watch::Sender::new(()),
            passed: Mutex::new(vec![Some(Vec::new()); config.threads]),
            news: Notify::new(),
            members,
            admins: Mutex::new(admins),
            version: AtomicU64::new(snapshot.version),
            evicted_at: AtomicU64::new(0),
            is_held: AtomicBool::new(snapshot.moves.hold_all()),
            current: ArcSwap::from_pointee(snapshot),
            refreshing: tokio::sync::Mutex::new(()),
            unsynced: Mutex::new(unsynced),
            channels: Arc::default(),
        }))
    }

    /// Applies the admins and table rules of a changed file. Needs every machine only if they have changed.
    pub async fn reload(&self, config: &Config, running: &Config) -> Result<()> {
        let (admins, machines): (_, Vec<Machine>) = (admins_of(config), self.snapshot().home_first());
        self.members.roles.lock().extend(roles_of(config));
        if config.tables != running.tables {
            rules::apply(&config.tables, &machines).await?;
            spread_schema(self).await?;
        }
        if admins != *self.admins.lock() {
            let mut links = try_join_all(machines.iter().map(|machine| machine.connect(INSTALL_LIMIT))).await?;
            let transactions = try_join_all(links.iter_mut().map(|link| link.transaction())).await?;
            try_join_all(transactions.iter().map(|own| routines::sync_admins(own, &admins))).await?;
            try_join_all(transactions.into_iter().map(|own| own.commit())).await?;
            *self.admins.lock() = admins;
        }
        // A new user's role. The next poll reads it if home is down.
        let _ = self.refresh_with_roles().await;
        Ok(())
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.current.load_full()
    }

    /// The current snapshot's version, for the price of one load.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    /// Whether no barrier has waited for work that began at this version.
    pub fn was_evicted_since(&self, version: u64) -> bool {
        version < self.evicted_at.load(Ordering::Acquire)
    }

    /// What `keyway.commit_token` gives.
    pub fn commit_token(&self, machine: i32, transaction: &str) -> String {
        hex::encode(Sha256::new_with_prefix(&self.secret).chain_update(format!("{machine}:{transaction}")).finalize())
    }

    pub fn is_held(&self) -> bool {
        self.is_held.load(Ordering::Acquire)
    }

    /// Waits until the snapshot is like this.
    pub async fn await_snapshot(&self, is_wanted: impl Fn(&Snapshot) -> bool) {
        let _ = self.changes().wait_for(|()| is_wanted(&self.snapshot())).await;
    }

    pub async fn unpaused(&self, machine: MachineId) -> Arc<Snapshot> {
        self.await_snapshot(|now| !now.moves.paused.contains(machine)).await;
        self.snapshot()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.swapped.subscribe()
    }

    pub fn notifications(&self) -> watch::Receiver<()> {
        self.notified.subscribe()
    }

    pub async fn home(&self) -> Result<Lease> {
        if self.is_held() {
            let _ = tokio::time::timeout(CONTROL_LIMIT, self.await_snapshot(|now| !now.moves.hold_all())).await;
        }
        self.snapshot().home().control(CONTROL_LIMIT).await
    }

    /// A connection as the control role. Leave no transaction open on it.
    pub async fn control(&self, machine: MachineId) -> Result<Lease> {
        let machine = self.snapshot().machines.get(machine).cloned();
        machine.ok_or_else(|| Error::internal("no such machine"))?.control(CONTROL_LIMIT).await
    }
}

fn roles_of(config: &Config) -> std::collections::BTreeSet<String> {
    config.users.iter().map(|user| user.on_machines.user.clone()).collect()
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|cause| Error::internal(format!("cannot read the catalog: {cause}")))
}

fn admins_of(config: &Config) -> Vec<String> {
    config.users.iter().filter(|user| user.admin).map(|user| user.on_machines.user.clone()).collect()
}

/// Of those that can be reached.
async fn check_machines(machines: &[Machine]) -> Result<()> {
    let mut faults = preflight::Faults::default();
    for (machine, link) in machines.iter().zip(join_all(machines.iter().map(|own| own.control(CONTROL_LIMIT))).await) {
        if let Ok(link) = link {
            faults.of_machine(&machine.dialer.name, &link).await?;
        }
    }
    faults.verdict()
}

async fn sync_latecomer(machine: &Machine, admins: &[String]) -> Result<()> {
    preflight::check_settings(&machine.dialer.name, &*machine.control(CONTROL_LIMIT).await?).await?;
    sync(machine, admins).await
}

async fn sync(machine: &Machine, admins: &[String]) -> Result<()> {
    let mut link = machine.connect(INSTALL_LIMIT).await?;
    migrations::upgrade(&machine.dialer.name, &mut link).await?;
    machine.check_home(&link, false).await?;
    let transaction = link.transaction().await?;
    routines::sync_admins(&transaction, admins).await?;
    Ok(transaction.commit().await?)
}

/// Whether the machine is down, starting or full, as opposed to set up wrongly.
pub fn is_outage(error: &Error) -> bool {
    [code::CANNOT_CONNECT, code::CONNECTION_FAILURE, code::TOO_MANY_CONNECTIONS].contains(&error.code())
        || error.code().starts_with("57P")
}
