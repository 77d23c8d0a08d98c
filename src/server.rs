//! A running proxy: its listeners, its worker threads and its background tasks.
//!
//! Each worker is a runtime of its own, with its own pools and plan cache. A client stays on one, so a
//! statement is never handed between threads.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet, spawn_blocking, spawn_local};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::admin::{http, metrics, publish};
use crate::catalog::Catalog;
use crate::config::{Config, DEFAULT_HTTP_LISTEN, HttpListen};
use crate::error::{Error, Result, code};
use crate::exec::{Database, PLANNING_STACK, Worker};
use crate::net;
use crate::ops::moves::{Mover, balance};
use crate::session::{self, Entrance, Logins};
use crate::txn::recovery;

const BACKLOG: u32 = 4096;
/// Turns of ready tasks between two looks at the sockets. A query takes several, and each look is a system call.
const EVENT_INTERVAL: u32 = 256;

/// A new client, with a share in its worker's count.
type Arrival = (std::net::TcpStream, Arc<()>);

pub struct Server {
    catalog: Arc<Catalog>,
    entrance: Arc<Entrance>,
    mover: Arc<Mover>,
    config: watch::Sender<Arc<Config>>,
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

fn spawn(thread: thread::Builder, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread.spawn(work).map_err(|cause| Error::internal(format!("cannot start a thread: {cause}")))
}

impl Server {
    pub async fn start(config: Config) -> Result<Self> {
        metrics::install();
        let config = Arc::new(config);
        let entrance = Arc::new(Entrance::new(Logins::new(&config)?));
        let catalog = tokio::select! {
            opened = Catalog::open(&config) => opened?,
            never = recovery::while_starting(&config) => match never {},
        };
        let listener = listen(config.listen)?;
        let http_listener = match config.http_listen {
            HttpListen::At(address) => Some(listen(address)?),
            // A second proxy on one computer shouldn't fail over a port that nobody asked for.
            HttpListen::Default => {
                listen(DEFAULT_HTTP_LISTEN).inspect_err(|error| warn!("{error}; set http_listen to serve HTTP")).ok()
            }
            HttpListen::Off => None,
        };
        let watching = Arc::clone(&catalog).watch().await?;
        let configs = watch::Sender::new(Arc::clone(&config));
        let (draining, ending) = (CancellationToken::new(), CancellationToken::new());
        let database = Database::new(configs.subscribe(), Arc::clone(&catalog));

        let (mut doors, mut threads) = (Vec::new(), Vec::new());
        for index in 0..config.threads {
            let (door, arrivals) = mpsc::channel(BACKLOG as usize);
            let (database, entrance, ending) = (database.clone(), Arc::clone(&entrance), ending.clone());
            let thread = thread::Builder::new().name(format!("worker-{}", index + 1)).stack_size(PLANNING_STACK);
            threads.push(spawn(thread, move || work(index, database, entrance, arrivals, ending))?);
            doors.push((door, Arc::new(())));
        }
        let mut tasks = JoinSet::new();
        tasks.spawn(watching);
        tasks.spawn(recovery::run(Arc::clone(&catalog)));
        tasks.spawn(Arc::clone(&database.deadlocks).run(Arc::clone(&catalog)));
        tasks.spawn(Arc::clone(&database.gates).run(Arc::clone(&catalog)));
        tasks.spawn(publish::run(database.clone()));
        tasks.spawn(metrics::upkeep());
        let mover = Mover::open(Arc::clone(&config)).await?;
        let (adopter, stop) = (Arc::clone(&mover), draining.clone());
        threads.push(spawn(thread::Builder::new().name("mover".to_owned()), move || adopt_moves(&adopter, &stop))?);
        if let Some(listener) = http_listener {
            tasks.spawn(http::serve(listener, database, draining.clone()));
        }
        let accepting = tasks.spawn(accept(listener, doors));
        info!(address = %config.listen, machines = catalog.snapshot().machines.len(), "listening");
        Ok(Self { catalog, entrance, mover, config: configs, draining, ending, tasks, accepting, threads })
    }

    /// After an error the proxy goes on as before.
    pub async fn reload(&self, config: Result<Config>) {
        let reloading = async {
            let (mut config, running) = (config?, Arc::clone(&self.config.borrow()));
            let kept = config.keep_fixed_parts(&running);
            let config = Arc::new(config);
            let logins = Logins::new(&config)?;
            self.catalog.reload(&config, &running).await?;
            self.mover.set_config(Arc::clone(&config));
            self.config.send_replace(config);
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
        let limit = self.config.borrow().limits.drain_timeout;
        let mut ended = spawn_blocking(move || self.threads.into_iter().for_each(|thread| drop(thread.join())));
        tokio::select! {
            _ = &mut ended => {}
            _ = tokio::time::timeout(limit, hurry) => {
                self.ending.cancel();
                let _ = ended.await;
            }
        }
        // Until now the sessions needed the catalog to be kept current, and the barriers their reports.
        self.tasks.shutdown().await;
        let _ = self.catalog.resign().await;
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

fn work(
    index: usize,
    database: Database,
    entrance: Arc<Entrance>,
    mut arrivals: Receiver<Arrival>,
    ending: CancellationToken,
) {
    let mut builder = Builder::new_current_thread();
    let runtime = match builder.enable_all().event_interval(EVENT_INTERVAL).build_local(LocalOptions::default()) {
        Ok(runtime) => runtime,
        Err(cause) => return tracing::error!("cannot start a worker: {cause}"),
    };
    let catalog = Arc::clone(&database.catalog);
    runtime.block_on(async {
        let worker = Rc::new(Worker::new(database));
        if worker.config().io_uring
            && let Err(cause) = net::start_batching()
            && index == 0
        {
            info!("io_uring is not available, so each write is a system call of its own: {cause}");
        }
        if worker.config().busy_poll {
            net::start_busy_polling();
        }
        let (watcher, keeper) = (Rc::clone(&worker), Rc::clone(&worker));
        spawn_local(async move { watcher.traffic.pass_barriers(&watcher.database.catalog, index).await });
        spawn_local(async move { keeper.keep_up(index).await });
        while let Some((tcp, counted)) = arrivals.recv().await {
            let Ok(tcp) = TcpStream::from_std(tcp) else { continue };
            spawn_local(session::serve(tcp, Arc::clone(&entrance), Rc::clone(&worker), counted));
        }
        worker.drain(ending.cancelled()).await;
    });
    drop(runtime);
    catalog.excuse(index);
}

/// On a thread of its own, so that a copy delays neither clients nor this proxy's part in barriers.
fn adopt_moves(mover: &Arc<Mover>, stop: &CancellationToken) {
    let runtime = match Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(cause) => return tracing::error!("cannot start the mover: {cause}"),
    };
    runtime.block_on(async {
        tokio::select! {
            () = mover.supervise(None) => {}
            () = balance::watch(mover) => {}
            () = stop.cancelled() => {}
        }
    });
}
