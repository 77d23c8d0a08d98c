//! One user's connections to the machines, on one thread.

use std::cell::RefCell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bb8::{ManageConnection, Pool, PooledConnection, QueueStrategy};
use futures::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Conn, Dialer, Settings, Timeouts, login};
use crate::config::{Config, Credentials, User};
use crate::error::{Error, Result, code};
use crate::placement::MachineId;

/// How long a machine that couldn't be reached is passed over, for work that any machine can do.
const AVOID_FOR: Duration = Duration::from_secs(2);

/// bb8 hands out slots, and whoever finds one empty dials. That way a failure reaches the client
/// that waits for it, at once and with its cause, where bb8 would retry until its timeout.
pub struct Slots;

impl ManageConnection for Slots {
    type Connection = Option<Box<Conn>>;
    type Error = Infallible;

    async fn connect(&self) -> Result<Self::Connection, Infallible> {
        Ok(None)
    }

    async fn is_valid(&self, _: &mut Self::Connection) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, _: &mut Self::Connection) -> bool {
        false
    }
}

/// What a connection registers with its machine.
pub struct Admission<'a> {
    pub cluster: &'a str,
    pub proxy: &'a str,
    pub epoch: i64,
}

/// Dropping it closes the connection; only `release` lets another client have it.
pub struct Lease {
    pub conn: Box<Conn>,
    slot: Option<PooledConnection<'static, Slots>>,
}

impl Lease {
    pub fn release(mut self) {
        if let Some(slot) = self.slot.as_mut().filter(|_| self.conn.is_clean() && !self.conn.retired) {
            self.conn.rest();
            **slot = Some(self.conn);
        }
    }

    /// Takes the connection out of the pool, which may open another in its place.
    pub fn detach(&mut self) {
        self.slot = None;
    }
}

struct MachinePool {
    slots: Pool<Slots>,
    unreachable_at: Option<Instant>,
}

pub struct Pools {
    role: Credentials,
    size: u32,
    config: Arc<Config>,
    machines: RefCell<Vec<MachinePool>>,
    permits: Arc<Semaphore>,
}

impl Pools {
    pub fn new(config: &Arc<Config>, user: &User) -> Self {
        let size = user.pool_size.div_ceil(config.threads as u32);
        let permits = Arc::new(Semaphore::new(size as usize));
        Self { role: user.on_machines.clone(), size, config: Arc::clone(config), machines: RefCell::default(), permits }
    }

    /// Needed, before the first, by whoever may hold several connections. With no more holders than
    /// a pool has connections, they can't wait for each other in a ring.
    pub async fn permit(&self) -> Result<OwnedSemaphorePermit> {
        let permit = tokio::time::timeout(self.config.pool.wait_timeout, Arc::clone(&self.permits).acquire_owned());
        permit.await.ok().and_then(Result::ok).ok_or_else(|| self.exhausted("for a transaction"))
    }

    fn exhausted(&self, what: &str) -> Error {
        metrics::counter!("keyway_pool_timeouts_total").increment(1);
        Error::new(
            code::TOO_MANY_CONNECTIONS,
            format!("no connection {what} came free in {:?}", self.config.pool.wait_timeout),
        )
        .hint("Look for long transactions, or raise pool.size.")
    }

    fn slots(&self, machine: MachineId) -> Pool<Slots> {
        let mut machines = self.machines.borrow_mut();
        while machines.len() <= machine {
            let slots = Pool::builder()
                .max_size(self.size)
                .test_on_check_out(false)
                .queue_strategy(QueueStrategy::Lifo)
                .max_lifetime(None)
                .idle_timeout(self.config.pool.idle_timeout)
                .connection_timeout(self.config.pool.wait_timeout)
                .build_unchecked(Slots);
            machines.push(MachinePool { slots, unreachable_at: None });
        }
        machines[machine].slots.clone()
    }

    pub fn seems_down(&self, machine: MachineId) -> bool {
        let failed_at = self.machines.borrow().get(machine).and_then(|pool| pool.unreachable_at);
        failed_at.is_some_and(|at| at.elapsed() < AVOID_FOR)
    }

    /// A connection that has these settings and no others.
    pub async fn lease(
        &self,
        machine: MachineId,
        dialer: &Arc<Dialer>,
        admission: &Admission<'_>,
        settings: &Arc<Settings>,
    ) -> Result<Lease> {
        let slot = self.slots(machine).get_owned().await;
        let mut slot = slot.map_err(|_| self.exhausted(&format!("to machine \"{}\"", dialer.name)))?;
        let idle = slot.take().and_then(|mut conn| conn.is_alive().then_some(conn));
        let conn = match idle {
            Some(conn) => conn,
            None => Box::pin(self.dial(machine, dialer, admission)).await?,
        };
        let mut lease = Lease { conn, slot: Some(slot) };
        if lease.conn.settings.as_ref() != Some(settings)
            && let Err(error) = Box::pin(lease.conn.adopt(settings)).await
        {
            lease.release();
            return Err(error);
        }
        Ok(lease)
    }

    /// Takes back a connection that was detached, if the pool has an empty place for it just now.
    pub fn take_back(&self, machine: MachineId, mut lease: Lease) {
        const LOOKS: usize = 8;
        let slots = self.slots(machine);
        let mut idle = Vec::new();
        while lease.slot.is_none()
            && idle.len() < LOOKS
            && let Some(Ok(slot)) = slots.get_owned().now_or_never()
        {
            if slot.is_none() { lease.slot = Some(slot) } else { idle.push(slot) }
        }
        // The most recently used goes back last, to be the next one out.
        idle.into_iter().rev().for_each(drop);
        lease.release();
    }

    async fn dial(&self, machine: MachineId, dialer: &Arc<Dialer>, admission: &Admission<'_>) -> Result<Box<Conn>> {
        let conn = login::connect(dialer, &self.role, admission, self.config.limits.max_message_size).await;
        self.machines.borrow_mut()[machine].unreachable_at = conn.is_err().then(Instant::now);
        conn.map(Box::new)
    }
}

impl Conn {
    /// A round trip of its own: were it to fail in a pipeline, the client's statement would run
    /// with someone else's role.
    pub async fn adopt(&mut self, settings: &Arc<Settings>) -> Result<()> {
        self.settings = None;
        let reply = self.run(&settings.replacing_sql()).await?;
        for (column, name) in Timeouts::NAMES.into_iter().enumerate() {
            self.default_timeouts.set(name, reply.text(0, column).unwrap_or_default());
        }
        self.settings = Some(Arc::clone(settings));
        Ok(())
    }
}
