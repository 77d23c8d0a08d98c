//! One worker thread, with its share of each open database.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::mpsc::Receiver;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::directory::Directory;
use super::keeper::Open;
use crate::catalog::databases;
use crate::error::Result;
use crate::exec::Worker;
use crate::net;
use crate::session::{self, Arrived, Entrance, Visit};

/// Turns of ready tasks between two looks at the sockets. A query takes several, and each look is a system call.
const EVENT_INTERVAL: u32 = 256;
/// How long a proxy that stops waits for the clients that are logging in.
const LAST_LOGINS: Duration = Duration::from_secs(1);
const LOGIN_POLL: Duration = Duration::from_millis(5);

/// A new client, with a share in its worker's count.
pub type Arrival = (Arrived, Arc<()>);

struct Workers {
    index: usize,
    directory: Arc<Directory>,
    all: RefCell<Vec<Rc<Worker>>>,
}

pub fn work(
    index: usize,
    directory: Arc<Directory>,
    entrance: Arc<Entrance>,
    mut arrivals: Receiver<Arrival>,
    ending: CancellationToken,
) {
    let mut builder = Builder::new_current_thread();
    let runtime = match builder.enable_all().event_interval(EVENT_INTERVAL).build_local(LocalOptions::default()) {
        Ok(runtime) => runtime,
        Err(cause) => return tracing::error!("cannot start a worker: {cause}"),
    };
    let catalogs = runtime.block_on(async {
        let workers = Rc::new(Workers { index, directory, all: RefCell::default() });
        let first = Open { database: workers.directory.shared.first.clone(), closing: CancellationToken::new() };
        let first = workers.share_of(&first);
        if first.config().io_uring
            && let Err(cause) = net::start_batching()
            && index == 0
        {
            info!("io_uring is not available, so each write is a system call of its own: {cause}");
        }
        if first.config().busy_poll {
            net::start_busy_polling();
        }
        spawn_local(Rc::clone(&workers).follow_directory());
        while let Some((arrived, counted)) = arrivals.recv().await {
            let (workers, first) = (Rc::clone(&workers), Rc::clone(&first));
            let enter = async move |name: &str| workers.enter(&first, name).await;
            spawn_local(session::serve(arrived, Arc::clone(&entrance), enter, counted));
        }
        let began = Instant::now();
        while {
            sleep(LOGIN_POLL).await;
            entrance.has_logins_under_way() && began.elapsed() < LAST_LOGINS
        } {}
        let all = workers.all.borrow().clone();
        join_all(all.iter().map(|worker| worker.drain(ending.cancelled()))).await;
        workers.all.take().iter().map(|worker| Arc::clone(&worker.database.catalog)).collect::<Vec<_>>()
    });
    drop(runtime);
    catalogs.iter().for_each(|catalog| catalog.excuse(index));
}

impl Workers {
    async fn enter(self: &Rc<Self>, first: &Rc<Worker>, name: &str) -> Result<Visit> {
        if databases::is_first(&first.database.config.borrow(), name) {
            return Ok(Visit { worker: Rc::clone(first), counted: None });
        }
        loop {
            let (open, counted) = self.directory.enter(name).await?;
            if !open.closing.is_cancelled() {
                return Ok(Visit { worker: self.share_of(&open), counted: Some(counted) });
            }
        }
    }

    async fn follow_directory(self: Rc<Self>) {
        let mut open = self.directory.shared.open.subscribe();
        loop {
            let now = open.borrow_and_update().clone();
            now.into_iter().for_each(|open| drop(self.share_of(&open)));
            if open.changed().await.is_err() {
                return;
            }
        }
    }

    /// It is made when first wanted, and dropped with its pools when the database closes.
    fn share_of(self: &Rc<Self>, open: &Open) -> Rc<Worker> {
        let is_wanted = |worker: &&Rc<Worker>| Arc::ptr_eq(&worker.database.catalog, &open.database.catalog);
        if let Some(worker) = self.all.borrow().iter().find(is_wanted) {
            return Rc::clone(worker);
        }
        let worker = Rc::new(Worker::new(open.database.clone()));
        self.all.borrow_mut().push(Rc::clone(&worker));
        let (workers, own, closing) = (Rc::clone(self), Rc::clone(&worker), open.closing.clone());
        spawn_local(async move {
            tokio::select! {
                () = own.traffic.pass_barriers(&own.database.catalog, workers.index) => {}
                () = own.keep_up(workers.index) => {}
                () = own.answer_surveys() => {}
                () = own.follow_home() => {}
                () = closing.cancelled() => {}
            }
            own.drain(async {}).await;
            workers.all.borrow_mut().retain(|other| !Rc::ptr_eq(other, &own));
        });
        worker
    }
}
