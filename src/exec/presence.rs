//! A session as its thread sees it from outside: to list it, to notice that it is stuck, and to end it.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;

use super::CancelSignal;
use super::clients::Client;
use crate::activity::Shape;
use crate::catalog::Snapshot;
use crate::placement::MachineId;
use crate::txn::State;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Doing {
    #[serde(rename = "active")]
    Working,
    #[serde(rename = "idle in transaction")]
    InTransaction,
    /// It has been told ReadyForQuery, and has no transaction.
    #[serde(rename = "idle")]
    Idle,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    None,
    /// As soon as it is idle.
    Leave,
    /// At once, as if the client had gone.
    End,
    /// The same, by `pg_terminate_backend`.
    Terminate,
}

/// As much of a statement as Postgres shows by default.
const SHOWN_BYTES: usize = 1023;

pub struct Presence {
    pub pid: Cell<i32>,
    pub signal: Arc<CancelSignal>,
    has_failed: Cell<bool>,
    /// The start of its transaction, once that has a statement, and the end of its latest request.
    transaction_since: Cell<Option<Instant>>,
    ready_since: Cell<Instant>,
    statement: RefCell<Vec<u8>>,
    pub doing: Cell<Doing>,
    /// The start of its latest statement.
    pub since: Cell<Instant>,
    pub shape: Cell<Option<Arc<Shape>>>,
    /// Since when the client has owed the rest of a request, and has taken none of its replies.
    pub unread_since: Cell<Option<Instant>>,
    pub unsent_since: Cell<Option<Instant>>,
    order: Cell<Order>,
    /// Its user, and the name that its application gave.
    pub names: RefCell<[Box<str>; 2]>,
    pub role: RefCell<Box<str>>,
    /// The home that the session has known, and whether it has state there.
    pub home: Cell<MachineId>,
    pub is_pinned: Cell<bool>,
    /// On home.
    pub role_oid: Cell<Option<u32>>,
    /// Absent on a Unix socket.
    address: Option<SocketAddr>,
    connected_at: Instant,
    task: Waker,
}

/// A row of `keyway.clients`.
#[derive(Serialize)]
pub struct ClientReport {
    user: String,
    application: String,
    address: String,
    state: Doing,
    connected_seconds: f64,
    statement_seconds: f64,
    statement: Option<String>,
}

impl Presence {
    /// For the task that calls it.
    pub async fn new(address: Option<SocketAddr>) -> Rc<Self> {
        let (task, now) = (std::future::poll_fn(|cx| cx.waker().clone().into()).await, Instant::now());
        Rc::new(Self {
            pid: Cell::new(0),
            signal: Arc::default(),
            has_failed: Cell::new(false),
            transaction_since: Cell::new(None),
            ready_since: Cell::new(now),
            statement: RefCell::default(),
            role: RefCell::default(),
            role_oid: Cell::default(),
            home: Cell::default(),
            is_pinned: Cell::default(),
            doing: Cell::new(Doing::Working),
            since: Cell::new(now),
            shape: Cell::new(None),
            unread_since: Cell::new(None),
            unsent_since: Cell::new(None),
            order: Cell::new(Order::None),
            names: RefCell::default(),
            address,
            connected_at: now,
            task,
        })
    }

    /// False if home has moved, and the session can't go on: it had state there, or its driver may have kept the OIDs of types.
    pub fn follow_home(&self, snapshot: &Snapshot) -> bool {
        let (former, home) = (self.home.get(), snapshot.map.home);
        if former != home && (self.is_pinned.get() || !snapshot.has_same_type_oids(former)) {
            return false;
        }
        if self.home.replace(home) != home {
            self.role_oid.set(snapshot.roles.get(&**self.role.borrow()).and_then(|own| own.oid));
        }
        true
    }

    pub fn order(&self) -> Order {
        self.order.get()
    }

    pub fn give(&self, order: Order) {
        self.order.set(self.order.get().max(order));
        self.task.wake_by_ref();
    }

    pub fn end_if_stalled(&self, now: Instant, limit: Duration) {
        let stalls = [self.unread_since.get(), self.unsent_since.get()];
        if self.order() < Order::End && stalls.into_iter().flatten().any(|since| now - since > limit) {
            let user = &self.names.borrow()[0];
            tracing::warn!(client = self.address(), ?user, "ending a session that has been stalled for {limit:?}");
            metrics::counter!("keyway_stalled_clients_total").increment(1);
            self.give(Order::End);
        }
    }

    pub fn report(&self, now: Instant) -> ClientReport {
        let (shape, [user, application]) = (self.shape.take(), self.names.borrow().clone().map(String::from));
        let statement = shape.as_ref().map(|shape| shape.text[..shape.text.floor_char_boundary(200)].to_owned());
        self.shape.set(shape);
        ClientReport {
            user,
            application,
            address: self.address(),
            state: self.doing.get(),
            connected_seconds: (now - self.connected_at).as_secs_f64(),
            statement_seconds: (now - self.since.get()).as_secs_f64(),
            statement,
        }
    }

    pub fn address(&self) -> String {
        self.address.map_or_else(|| "[local]".to_owned(), |own| own.to_string())
    }

    pub fn describe(&self, database: &str, backends: Vec<(i32, i64)>) -> Client {
        let (state, changed_at) = match self.doing.get() {
            Doing::Working => ("active", self.since.get()),
            Doing::InTransaction if self.has_failed.get() => ("idle in transaction (aborted)", self.ready_since.get()),
            Doing::InTransaction => ("idle in transaction", self.ready_since.get()),
            Doing::Idle => ("idle", self.ready_since.get()),
        };
        Client {
            pid: self.pid.get(),
            datname: database.to_owned(),
            usename: self.role.borrow().to_string(),
            application_name: self.names.borrow()[1].to_string(),
            client_addr: self.address.map(|own| own.ip().to_canonical().to_string()),
            role_oid: self.role_oid.get(),
            client_port: self.address.map_or(-1, |own| own.port().into()),
            backend_start: timestamp(self.connected_at),
            xact_start: self.transaction_since.get().map(timestamp),
            query_start: timestamp(self.since.get()),
            state_change: timestamp(changed_at),
            state: state.to_owned(),
            query: self.statement.borrow().utf8_chunks().map(|own| own.valid()).collect(),
            backends,
        }
    }

    pub fn start_statement(&self, sql: &[u8]) {
        self.since.set(Instant::now());
        self.transaction_since.set(self.transaction_since.get().or(Some(self.since.get())));
        let mut shown = self.statement.borrow_mut();
        shown.clear();
        shown.extend_from_slice(&sql[..sql.len().min(SHOWN_BYTES)]);
    }

    /// As it is told ReadyForQuery.
    pub fn rest(&self, state: State) {
        let is_idle = matches!(state, State::Idle | State::Implicit);
        self.doing.set(if is_idle { Doing::Idle } else { Doing::InTransaction });
        self.has_failed.set(state == State::Failed);
        self.transaction_since.set(self.transaction_since.get().filter(|_| !is_idle));
        self.ready_since.set(Instant::now());
    }
}

/// By this computer's clock, as Postgres reads it.
pub fn timestamp(moment: Instant) -> String {
    static ORIGIN: LazyLock<(Instant, SystemTime)> = LazyLock::new(|| (Instant::now(), SystemTime::now()));
    // One origin for all, so that a moment reads the same each time.
    let (instant, time) = *ORIGIN;
    humantime::format_rfc3339_micros(
        time + moment.saturating_duration_since(instant) - instant.saturating_duration_since(moment),
    )
    .to_string()
}
