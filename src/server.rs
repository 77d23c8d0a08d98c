//! A running proxy: its listeners, its worker threads and its background tasks.
//!
//! Each worker is a runtime of its own, with its own pools and plan cache. A client stays on one, so a
//! statement is never handed between threads.

mod directory;
mod janitor;
mod keeper;
mod served;
mod threads;
mod workers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::mpsc::{self, Sender};
use tokio::task::{AbortHandle, JoinSet, spawn_blocking};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::directory::Directory;
use self::keeper::Shared;
use self::served::Served;
use self::threads::{spawn, spawn_with_runtime};
use self::workers::{Arrival, work};
use crate::admin::{http, metrics};
use crate::config::{Config, DEFAULT_HTTP_LISTEN, HttpListen};
use crate::error::{Error, Result, code};
use crate::exec::PLANNING_STACK;
use crate::session::{Entrance, Logins};

const BACKLOG: u32 = 4096;

pub struct Server {
    first: Served,
    directory: Arc<Directory>,
    entrance: Arc<Entrance>,
    /// Sessions end as they become idle.
    draining: CancellationToken,
    /// The rest are ended.
    ending: CancellationToken,
    tasks: JoinSet<()>,
    accepting: AbortHandle,
    threads: Vec<JoinHandle<()>>,
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listener = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.and_then(|socket| {
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    });
    listener.map_err(|cause| Error::new(code::CONFIG_FILE, format!("cannot listen on {address}: {cause}")))
}

impl Server {
    pub async fn start(config: Config) -> Result<Self> {
        metrics::install();
        let config = Arc::new(config);
        let entrance = Arc::new(Entrance::new(Logins::new(&config)?));
        let first = Served::open(Arc::clone(&config), None).await?;
        let listener = listen(config.listen)?;
        let http_listener = match config.http_listen {
            HttpListen::At(address) => Some(listen(address)?),
            // A second proxy on one computer shouldn't fail over a port that nobody asked for.
            HttpListen::Default => {
                listen(DEFAULT_HTTP_LISTEN).inspect_err(|error| warn!("{error}; set http_listen to serve HTTP")).ok()
            }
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
        let accepting = tasks.spawn(accept(listener, doors));
        info!(address = %config.listen, machines, "listening");
        Ok(Self { first, directory, entrance, draining, ending, tasks, accepting, threads })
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
        self.accepting.abort();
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

/// Gives each client to the worker that has the fewest.
async fn accept(listener: TcpListener, doors: Vec<(Sender<Arrival>, Arc<()>)>) {
    loop {
        match listener.accept().await.and_then(|(tcp, _)| tcp.into_std()) {
            Ok(tcp) => {
                if let Some((door, count)) = doors.iter().min_by_key(|(_, count)| Arc::strong_count(count)) {
                    let _ = door.send((tcp, Arc::clone(count))).await;
                }
            }
            Err(cause) => {
                // Most likely out of file descriptors, which trying again at once won't change.
                warn!("cannot accept a connection: {cause}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
