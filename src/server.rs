//! A running proxy: its listeners, its worker threads and its background tasks.
//!
//! Each worker is a runtime of its own, with its own pools and plan cache. A client stays on one, so a
//! statement is never handed between threads.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::admin::http;
use crate::catalog::Catalog;
use crate::config::Config;
use crate::error::{Error, Result, code};
use crate::exec::{Cluster, Worker};
use crate::moves::{Mover, balance};
use crate::net;
use crate::session::{self, Gate};
use crate::txn::deadlock::Deadlocks;
use crate::txn::recovery;

/// Planning recurses as deep as a statement nests. Only the pages that it touches take memory.
const WORKER_STACK: usize = 512 << 20;
const BACKLOG: u32 = 4096;

/// A new client, with a share in its worker's count.
type Arrival = (std::net::TcpStream, Arc<()>);

pub struct Server {
    catalog: Arc<Catalog>,
    tasks: JoinSet<()>,
    workers: Vec<JoinHandle<()>>,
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
        let config = Arc::new(config);
        let (gate, catalog) = (Arc::new(Gate::new(&config)?), Catalog::open(&config).await?);
        let (listener, http_listener) = (listen(config.listen)?, config.http_listen.map(listen).transpose()?);
        http::install_metrics();
        let watching = Arc::clone(&catalog).watch().await?;
        let cluster =
            Cluster { config: Arc::clone(&config), catalog, deadlocks: Deadlocks::new(), gathered: Arc::default() };

        let (mut doors, mut workers) = (Vec::new(), Vec::new());
        for number in 1..=config.threads {
            let (door, arrivals) = mpsc::channel(BACKLOG as usize);
            let (cluster, gate) = (cluster.clone(), Arc::clone(&gate));
            let thread = std::thread::Builder::new().name(format!("worker-{number}")).stack_size(WORKER_STACK);
            let worker = thread.spawn(move || work(number - 1, cluster, gate, arrivals));
            workers.push(worker.map_err(|cause| Error::internal(format!("cannot start a thread: {cause}")))?);
            doors.push((door, Arc::new(())));
        }
        let mut tasks = JoinSet::new();
        let catalog = || Arc::clone(&cluster.catalog);
        tasks.spawn(watching);
        tasks.spawn(recovery::run(catalog()));
        tasks.spawn(Arc::clone(&cluster.deadlocks).run(catalog()));
        tasks.spawn(accept(listener, doors));
        let (mover, (running, stopped)) = (Mover::open(Arc::clone(&config)).await?, oneshot::channel::<()>());
        let thread = std::thread::Builder::new().name("mover".to_owned()).spawn(move || adopt_moves(&mover, stopped));
        workers.push(thread.map_err(|cause| Error::internal(format!("cannot start a thread: {cause}")))?);
        tasks.spawn(async move {
            let _running = running;
            std::future::pending().await
        });
        if let Some(listener) = http_listener {
            tasks.spawn(http::serve(listener, catalog()));
        }
        info!(address = %config.listen, machines = cluster.catalog.snapshot().machines.len(), "listening");
        Ok(Self { catalog: catalog(), tasks, workers })
    }

    /// Drops every client. Recovery, in this proxy's next run or another's, settles a commit cut short.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        let _ =
            tokio::task::spawn_blocking(move || self.workers.into_iter().for_each(|worker| drop(worker.join()))).await;
        let _ = self.catalog.resign().await;
    }
}

/// Gives each client to the worker that has the fewest.
async fn accept(listener: TcpListener, doors: Vec<(mpsc::Sender<Arrival>, Arc<()>)>) {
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

fn work(index: usize, cluster: Cluster, gate: Arc<Gate>, mut arrivals: mpsc::Receiver<Arrival>) {
    let runtime = match Builder::new_current_thread().enable_all().build_local(LocalOptions::default()) {
        Ok(runtime) => runtime,
        Err(cause) => return tracing::error!("cannot start a worker: {cause}"),
    };
    runtime.block_on(async {
        if cluster.config.io_uring
            && let Err(cause) = net::start_batching()
            && index == 0
        {
            info!("io_uring is not available, so each write is a system call of its own: {cause}");
        }
        let worker = Rc::new(Worker::new(cluster));
        let watcher = Rc::clone(&worker);
        tokio::task::spawn_local(async move { watcher.traffic.pass_barriers(&watcher.cluster.catalog, index).await });
        while let Some((tcp, counted)) = arrivals.recv().await {
            let Ok(tcp) = TcpStream::from_std(tcp) else { continue };
            let (gate, worker) = (Arc::clone(&gate), Rc::clone(&worker));
            tokio::task::spawn_local(async move {
                session::serve(tcp, gate, worker).await;
                drop(counted);
            });
        }
    });
}

/// On a thread of its own, so that a copy delays neither clients nor this proxy's part in barriers.
fn adopt_moves(mover: &Arc<Mover>, stopped: oneshot::Receiver<()>) {
    let runtime = match Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(cause) => return tracing::error!("cannot start the mover: {cause}"),
    };
    runtime.block_on(async {
        let rebalancing = async {
            balance::watch(Arc::clone(mover)).await;
            std::future::pending().await
        };
        tokio::select! {
            () = mover.supervise(None) => {}
            () = rebalancing => {}
            _ = stopped => {}
        }
    });
}
