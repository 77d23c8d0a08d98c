//! A running proxy: its listeners, its worker threads and its background tasks.
//!
//! Each worker is a runtime of its own, with its own pools and plan cache. A client stays on one, so a
//! statement is never handed between threads.

mod directory;
mod janitor;
mod keeper;
mod listeners;
mod served;
mod threads;
mod workers;

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::directory::Directory;
use self::keeper::Shared;
use self::listeners::{BACKLOG, Listeners, listen};
use self::served::Served;
use self::threads::{spawn, spawn_with_runtime};
use self::workers::work;
use crate::admin::{http, metrics};
use crate::backend::Dialer;
use crate::config::{Config, DEFAULT_HTTP_LISTEN, HttpListen};
use crate::error::{Error, Result};
use crate::exec::PLANNING_STACK;
use crate::session::{Entrance, Logins};

pub struct Server {
    first: Served,
    directory: Arc<Directory>,
    entrance: Arc<Entrance>,
    /// Sessions end as they become idle.
    draining: CancellationToken,
    /// The rest are ended.
    ending: CancellationToken,
    tasks: JoinSet<()>,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    /// Reads the certificates and keys that the settings name, as a start would.
    pub fn check(config: Config) -> Result<()> {
        config.machines.iter().try_for_each(|own| Dialer::of_machine(&own.name, &own.address, &config).map(drop))?;
        Logins::new(&Arc::new(config)).map(drop)
    }

    pub async fn start(config: Config) -> Result<Self> {
        metrics::install();
        let config = Arc::new(config);
        let logins = Logins::new(&config)?;
        let first = Served::open(Arc::clone(&config), None).await?;
        let entrance = Arc::new(Entrance::new(logins, Arc::clone(&first.database.catalog)));
        let listeners = Listeners::open(&config)?;
        let http_listener = match config.http_listen {
            HttpListen::At(address) => Some(listen(address, &config)?),
            // A second proxy on one computer shouldn't fail over a port that nobody asked for.
            HttpListen::Default => listen(DEFAULT_HTTP_LISTEN, &config)
                .inspect_err(|error| warn!("{error}; set http_listen to serve HTTP"))
                .ok(),
            HttpListen::Off => None,
        };
        let (draining, ending, stopped): (CancellationToken, CancellationToken, _) = Default::default();
        let (database, (open, crowding)) = (first.database.clone(), Default::default());
        let shared = Shared { first: database.clone(), open, crowding, draining: draining.clone(), stopped };
        let directory = Arc::new(Directory::new(shared));

        let (mut doors, mut threads) = (Vec::new(), Vec::new());
        for index in 0..config.threads {
            let (door, arrivals) = mpsc::channel(BACKLOG as usize);
            let (directory, entrance, ending) = (Arc::clone(&directory), Arc::clone(&entrance), ending.clone());
            let thread = thread::Builder::new().name(format!("worker-{}", index + 1)).stack_size(PLANNING_STACK);
            threads.push(spawn(thread, move || work(index, directory, entrance, arrivals, ending))?);
            doors.push((door, Arc::new(())));
        }
        threads.push(first.adopt_moves(draining.clone())?);
        let shared = Arc::clone(&directory.shared);
        let look_after = async move || _ = shared.draining.run_until_cancelled(janitor::run(&shared)).await;
        threads.push(spawn_with_runtime("janitor", look_after)?);
        let (mut tasks, machines) = (JoinSet::new(), database.catalog.snapshot().machines.len());
        tasks.spawn(metrics::upkeep());
        if let Some(listener) = http_listener {
            tasks.spawn(http::serve(listener, database, draining.clone()));
        }
        tasks.spawn(listeners.accept(doors, draining.clone()));
        info!(address = %config.listen, machines, "listening");
        Ok(Self { first, directory, entrance, draining, ending, tasks, threads })
    }

    /// After an error the proxy goes on as before.
    pub async fn reload(&self, config: Result<Config>) {
        let reloading = async {
            let (mut config, running) = (config?, self.first.config());
            let kept = config.keep_fixed_parts(&running);
            let config = Arc::new(config);
            let logins = Logins::new(&config)?;
            self.first.reload(config).await?;
            self.entrance.replace(logins);
            Ok::<_, Error>(kept)
        };
        let outcome = reloading.await;
        ::metrics::gauge!("keyway_config_reload_failed").set(u8::from(outcome.is_err()));
        match outcome {
            Ok(kept) if kept.is_empty() => info!("reloaded the configuration"),
            Ok(kept) => warn!("reloaded the configuration, but a change to {} needs a restart", kept.join(", ")),
            Err(error) => warn!("keeping the configuration as it was: {error}"),
        }
    }

    /// Takes no more clients, and lets transactions finish until `limits.drain_timeout` passes or `hurry` is
    /// ready. Recovery, in this proxy's next run or another's, settles a commit that is then cut short.
    pub async fn stop(mut self, hurry: impl Future<Output = ()>) {
        self.draining.cancel();
        let limit = self.first.config().limits.drain_timeout;
        let mut ended = spawn_blocking(move || self.threads.into_iter().for_each(|thread| drop(thread.join())));
        tokio::select! {
            _ = &mut ended => {}
            _ = tokio::time::timeout(limit, hurry) => {
                self.ending.cancel();
                let _ = ended.await;
            }
        }
        self.tasks.shutdown().await;
        let _ = tokio::join!(self.first.close(), spawn_blocking(move || self.directory.close_all()));
    }
}
