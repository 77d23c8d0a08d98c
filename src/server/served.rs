//! One open database, and the background tasks that it needs.

use std::sync::Arc;
use std::thread::JoinHandle;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::threads::spawn_with_runtime;
use crate::admin::publish;
use crate::catalog::Catalog;
use crate::config::Config;
use crate::error::Result;
use crate::exec::Database;
use crate::ops::moves::{Mover, balance};
use crate::replication::publisher::survey;
use crate::txn::recovery;

pub struct Served {
    pub database: Database,
    config: watch::Sender<Arc<Config>>,
    mover: Arc<Mover>,
    tasks: JoinSet<()>,
}

impl Served {
    /// Any database but the first shares that one's limits.
    pub async fn open(config: Arc<Config>, first: Option<&Database>) -> Result<Self> {
        let catalog = tokio::select! {
            opened = Catalog::open(&config) => opened?,
            never = recovery::while_starting(&config) => match never {},
        };
        let mover = Mover::open(Arc::clone(&config)).await?;
        let mut tasks = JoinSet::new();
        tasks.spawn(Arc::clone(&catalog).watch().await?);
        let config = watch::Sender::new(config);
        let database = Database::new(config.subscribe(), Arc::clone(&catalog), first);
        tasks.spawn(recovery::run(Arc::clone(&catalog), first.is_none()));
        tasks.spawn(Arc::clone(&database.deadlocks).run(Arc::clone(&catalog)));
        tasks.spawn(survey::report(Arc::clone(&catalog)));
        tasks.spawn(Arc::clone(&database.gates).run(catalog));
        tasks.spawn(publish::run(database.clone()));
        if first.is_none() {
            tasks.spawn(Arc::clone(&database.clients).answer_proxies());
        }
        Ok(Self { database, config, mover, tasks })
    }

    pub fn config(&self) -> Arc<Config> {
        Arc::clone(&self.config.borrow())
    }

    /// On a thread of its own, so that a copy delays neither clients nor this proxy's part in barriers.
    pub fn adopt_moves(&self, stop: CancellationToken) -> Result<JoinHandle<()>> {
        let mover = Arc::clone(&self.mover);
        spawn_with_runtime("mover", async move || {
            tokio::select! {
                () = mover.supervise(None) => {}
                () = balance::watch(&mover) => {}
                () = stop.cancelled() => {}
            }
        })
    }

    pub async fn reload(&self, config: Arc<Config>) -> Result<()> {
        self.database.catalog.reload(&config, &self.config()).await?;
        self.mover.set_config(Arc::clone(&config));
        self.config.send_replace(config);
        Ok(())
    }

    /// After its last session, which needed the catalog to be kept current, and the barriers its reports.
    pub async fn close(mut self) {
        self.tasks.shutdown().await;
        let _ = self.database.catalog.resign().await;
    }
}
