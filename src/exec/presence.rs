//! A session as its thread sees it from outside: to list it, to notice that it is stuck, and to end it.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::activity::Shape;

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
}

pub struct Presence {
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
    address: SocketAddr,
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
    pub async fn new(address: SocketAddr) -> Rc<Self> {
        let (task, now) = (std::future::poll_fn(|cx| cx.waker().clone().into()).await, Instant::now());
        Rc::new(Self {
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

    pub fn order(&self) -> Order {
        self.order.get()
    }

    pub fn give(&self, order: Order) {
        self.order.set(self.order.get().max(order));
        self.task.wake_by_ref();
    }

    pub fn end_if_stalled(&self, now: Instant, limit: Duration) {
        let stalls = [self.unread_since.get(), self.unsent_since.get()];
        if self.order() != Order::End && stalls.into_iter().flatten().any(|since| now - since > limit) {
            let user = &self.names.borrow()[0];
            tracing::warn!(client = %self.address, ?user, "ending a session that has been stalled for {limit:?}");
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
            address: self.address.to_string(),
            state: self.doing.get(),
            connected_seconds: (now - self.connected_at).as_secs_f64(),
            statement_seconds: (now - self.since.get()).as_secs_f64(),
            statement,
        }
    }

    /// Gives the time.
    pub fn start_statement(&self) -> Instant {
        self.since.set(Instant::now());
        self.since.get()
    }
}
