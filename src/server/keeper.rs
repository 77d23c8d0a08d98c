//! Keeping a database other than the first open for as long as it has clients.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::served::Served;
use crate::catalog::databases::{self, Entry, State};
use crate::config::Config;
use crate::error::Result;
use crate::exec::Database;

const POLL: Duration = Duration::from_secs(1);
/// While a DROP or a copy waits for the last client to leave.
const HELD_POLL: Duration = Duration::from_millis(20);
/// For sessions that have been told to end.
const ENDING_LIMIT: Duration = Duration::from_secs(3);

/// An open database, as the worker threads know it.
#[derive(Clone)]
pub struct Open {
    pub database: Database,
    /// Ends its sessions.
    pub closing: CancellationToken,
}

/// A database for a client, and that client's share in its count.
pub type Admission = (Open, Arc<()>);
/// One that is dropped with no answer must be made again.
pub type Request = oneshot::Sender<Result<Admission>>;

/// What the keepers of all databases have in common.
pub struct Shared {
    pub first: Database,
    /// Every worker thread takes part in the barriers of each, whether or not it has clients there.
    pub open: watch::Sender<Vec<Open>>,
    /// Signalled to have those that have no clients closed at once.
    pub crowding: watch::Sender<()>,
    pub draining: CancellationToken,
    /// The workers have ended.
    pub stopped: CancellationToken,
}

struct Keeper<'a> {
    shared: &'a Shared,
    entry: &'a Entry,
    served: &'a Served,
    clients: Arc<()>,
    used_at: Cell<Instant>,
}

impl Shared {
    pub async fn find(&self, name: &str) -> Result<Option<Entry>> {
        let found = databases::find(&*self.first.catalog.home().await?, name).await?;
        Ok(found.filter(|entry| entry.state == State::Ready))
    }

    pub fn config_of(&self, name: &str) -> Config {
        databases::config_of(&self.first.config.borrow(), &self.first.catalog.snapshot().home_first(), name)
    }

    /// Nothing once it has been dropped, even if there is a new one of its name.
    async fn find_again(&self, entry: &Entry) -> Result<Option<Entry>> {
        Ok(self.find(&entry.name).await?.filter(|now| now.id == entry.id))
    }
}

/// Opens the database, answers requests for it, and closes it.
pub async fn keep(shared: &Shared, entry: &Entry, mut requests: mpsc::UnboundedReceiver<Request>) {
    let mut configs = shared.first.config.clone();
    configs.mark_unchanged();
    let opening = Served::open(Arc::new(shared.config_of(&entry.name)), Some(&shared.first));
    let Some(opened) = shared.stopped.run_until_cancelled(opening).await else { return };
    let served = match (opened, shared.find_again(entry).await) {
        (Ok(served), Ok(Some(_))) => served,
        (Err(error), Ok(Some(Entry { is_held: false, .. }))) | (_, Err(error)) => {
            requests.close();
            while let Some(request) = requests.recv().await {
                let _ = request.send(Err(error.clone()));
            }
            return;
        }
        _ => return,
    };
    debug!("opened");
    let open = Open { database: served.database.clone(), closing: CancellationToken::new() };
    shared.open.send_modify(|all| all.push(open.clone()));
    let stop_moving = shared.draining.child_token();
    let mover = served.adopt_moves(stop_moving.clone()).inspect_err(|error| warn!("{error}"));
    let keeper = Keeper { shared, entry, served: &served, clients: Arc::new(()), used_at: Cell::new(Instant::now()) };
    tokio::select! {
        biased;
        () = keeper.admit(&mut requests, &open) => {}
        () = keeper.await_end() => {}
        () = keeper.follow_config(configs) => {}
        () = shared.stopped.cancelled() => {}
    }
    drop(requests);
    open.closing.cancel();
    shared.open.send_modify(|all| all.retain(|own| !own.closing.is_cancelled()));
    stop_moving.cancel();
    let start = Instant::now();
    while keeper.has_clients() && start.elapsed() < ENDING_LIMIT {
        sleep(HELD_POLL).await;
    }
    let _ = spawn_blocking(|| mover.map(|thread| thread.join())).await;
    served.close().await;
    debug!("closed");
}

impl Keeper<'_> {
    fn has_clients(&self) -> bool {
        Arc::strong_count(&self.clients) > 1
    }

    async fn admit(&self, requests: &mut mpsc::UnboundedReceiver<Request>, open: &Open) {
        while let Some(request) = requests.recv().await {
            self.used_at.set(Instant::now());
            let _ = request.send(Ok((open.clone(), Arc::clone(&self.clients))));
        }
    }

    /// Returns when the database has been dropped, or has no clients and is to be closed.
    async fn await_end(&self) {
        let (mut news, mut crowding) = (self.shared.first.catalog.notifications(), self.shared.crowding.subscribe());
        let mut is_crowded = false;
        loop {
            let is_held = match self.shared.find_again(self.entry).await {
                Ok(None) => return,
                found => found.ok().flatten().is_some_and(|now| now.is_held),
            };
            // A move that has lost its command is this proxy's to finish.
            let is_moving = !self.served.database.catalog.snapshot().moves.running.is_empty();
            if self.has_clients() || is_moving {
                self.used_at.set(Instant::now());
            }
            let is_idle = self.used_at.get().elapsed() >= self.served.config().pool.database_idle_timeout;
            if !self.has_clients() && (is_held || is_crowded || is_idle) {
                return;
            }
            is_crowded = tokio::select! {
                _ = timeout(if is_held { HELD_POLL } else { POLL }, news.changed()) => false,
                _ = crowding.changed() => true,
            };
        }
    }

    async fn follow_config(&self, mut configs: watch::Receiver<Arc<Config>>) {
        while configs.changed().await.is_ok() {
            // Its users must change with the first's, so it keeps trying.
            while let Err(error) = self.served.reload(Arc::new(self.shared.config_of(&self.entry.name))).await {
                warn!("cannot take on the new configuration yet: {error}");
                sleep(5 * POLL).await;
            }
        }
    }
}
