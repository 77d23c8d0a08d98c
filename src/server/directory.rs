//! From the name in a login to an open database. Each but the first has a keeper, on a thread that ends when it closes.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;
use tracing::info_span;

use super::keeper::{Admission, Request, Shared, keep};
use super::threads::spawn_with_runtime;
use crate::catalog::databases::{self, Entry, MAINTENANCE};
use crate::error::{Error, Result, code};

const POLL: Duration = Duration::from_millis(25);
/// For databases that have no clients to make room.
const ROOM_LIMIT: Duration = Duration::from_secs(1);

pub struct Directory {
    pub shared: Arc<Shared>,
    keepers: Mutex<Keepers>,
}

#[derive(Default)]
struct Keepers {
    by_name: HashMap<String, mpsc::UnboundedSender<Request>>,
    threads: Vec<JoinHandle<()>>,
}

impl Directory {
    pub fn new(shared: Shared) -> Self {
        Self { shared: Arc::new(shared), keepers: Mutex::default() }
    }

    /// As in Postgres, it waits while the database is being dropped or copied.
    pub async fn enter(&self, name: &str) -> Result<Admission> {
        let mut full_since = None;
        loop {
            let (request, answer) = oneshot::channel();
            let keeper = self.keepers.lock().by_name.get(name).cloned();
            let unsent = match keeper {
                Some(keeper) => keeper.send(request).err().map(|unsent| unsent.0),
                None => Some(request),
            };
            if let Some(request) = unsent {
                let entry = self.find(name).await?;
                if !entry.is_held && !self.open(entry, request)? {
                    if full_since.get_or_insert_with(Instant::now).elapsed() > ROOM_LIMIT {
                        return Err(Error::new(code::TOO_MANY_CONNECTIONS, "too many databases are in use")
                            .hint("Raise limits.max_open_databases."));
                    }
                    self.shared.crowding.send_replace(());
                }
            }
            match answer.await {
                Ok(outcome) => return outcome,
                Err(_) => sleep(POLL).await,
            }
        }
    }

    async fn find(&self, name: &str) -> Result<Entry> {
        let mut found = self.shared.find(name).await?;
        if found.is_none() && name == MAINTENANCE {
            let first = Arc::clone(&self.shared.first.config.borrow());
            databases::set_up_maintenance(&first).await?;
            found = self.shared.find(name).await?;
        }
        found.ok_or_else(|| databases::unknown(name))
    }

    /// Passes the request to the database's keeper, which it starts if need be. Gives false if there is no room.
    fn open(&self, entry: Entry, request: Request) -> Result<bool> {
        let Keepers { by_name, threads } = &mut *self.keepers.lock();
        by_name.retain(|_, keeper| !keeper.is_closed());
        threads.retain(|thread| !thread.is_finished());
        let name = entry.name.clone();
        if !by_name.contains_key(&name) {
            if by_name.len() >= self.shared.first.config.borrow().limits.max_open_databases {
                return Ok(false);
            }
            let ((keeper, requests), shared) = (mpsc::unbounded_channel(), Arc::clone(&self.shared));
            let _span = info_span!("database", name).entered();
            threads.push(spawn_with_runtime("keeper", async move || keep(&shared, &entry, requests).await)?);
            by_name.insert(name.clone(), keeper);
        }
        let _ = by_name[&name].send(request);
        Ok(true)
    }

    /// Blocks until all are closed.
    pub fn close_all(&self) {
        self.shared.stopped.cancel();
        let threads = std::mem::take(&mut self.keepers.lock().threads);
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}
