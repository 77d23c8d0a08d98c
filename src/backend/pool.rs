//! One user's connections to the machines, on one thread.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt;
use std::marker::PhantomData;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bb8::{ManageConnection, Pool, PooledConnection, QueueStrategy};
use futures::FutureExt;
use tokio::task::spawn_local;

use super::conn::fatal_state;
use super::crowding::{full_machines, making_room};
use super::login::Admission;
use super::permits::{Permit, Permits, set_aside};
use super::{Conn, Dialer, Settings, Timeouts, login};
use crate::cold::cold;
use crate::config::{self, Config, Credentials, Host, User};
use crate::error::{Error, Result, code};
use crate::placement::{MachineId, MachineSet};
use crate::sql::quote;

/// How long a machine that couldn't be reached is passed over, for work that any machine can do.
const AVOID_FOR: Duration = Duration::from_secs(2);
/// The longest that a connection is kept from bb8, and so from its idle timeout.
const SPARE_FOR: Duration = Duration::from_secs(5);
/// For bb8 to make a slot, which another client may take first.
const SLOT_LIMIT: Duration = Duration::from_millis(20);

thread_local! {
    static WAITS: metrics::Histogram = metrics::histogram!("keyway_pool_wait_seconds");
}

/// bb8 hands out slots, and whoever finds one empty dials. That way a failure reaches the client
/// that waits for it, at once and with its cause, where bb8 would retry until its timeout.
pub struct Slots<T>(PhantomData<fn() -> T>);

impl<T: Send + 'static> Slots<T> {
    pub fn pool(size: u32, idle_timeout: Option<Duration>, wait_timeout: Duration) -> Pool<Self> {
        Pool::builder()
            .max_size(size)
            .test_on_check_out(false)
            .queue_strategy(QueueStrategy::Lifo)
            .max_lifetime(None)
            .idle_timeout(idle_timeout)
            .connection_timeout(wait_timeout)
            .build_unchecked(Self(PhantomData))
    }
}

impl<T: Send + 'static> ManageConnection for Slots<T> {
    type Connection = Option<T>;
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

type Slot = PooledConnection<'static, Slots<Box<Conn>>>;

/// What a client asks of a connection.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub settings: &'a Arc<Settings>,
    /// Set if it is only to run a SET for now, to the custom settings which that defines. It may then know any others too.
    pub coming: Option<&'a [String]>,
}

impl Wanted<'_> {
    /// Zero if the slot will do. A new connection costs less in the end than one that other sessions then lack.
    fn cost(self, slot: &Slot) -> u8 {
        let (Some(conn), own) = (slot.as_ref(), &self.settings.custom) else { return 0 };
        let knows_all = own.iter().chain(self.coming.unwrap_or_default()).all(|name| conn.custom.contains(name));
        match (knows_all, self.coming.is_some() || conn.custom.is_subset(own)) {
            (true, true) => 0,
            (false, true) => 1,
            (_, false) => MUST_REPLACE,
        }
    }
}

const MUST_REPLACE: u8 = 2;

/// Dropping it closes the connection; only `release` lets another client have it.
pub struct Lease {
    pub conn: Box<Conn>,
    slot: Option<(Slot, Rc<Queue>)>,
}

impl Lease {
    pub fn release(mut self) {
        let is_spent = self.conn.retired || self.conn.expires_at.is_some_and(|at| at <= Instant::now());
        if let Some((mut slot, queue)) = self.slot.filter(|_| self.conn.is_clean() && !is_spent) {
            self.conn.rest();
            *slot = Some(self.conn);
            if queue.waiting.get() == 0 {
                queue.spare.borrow_mut().push(slot);
            }
        }
    }

    /// Takes the connection out of the pool, which may open another in its place.
    pub fn detach(&mut self) {
        self.slot = None;
    }
}

/// The connections to one host.
struct Queue {
    slots: Pool<Slots<Box<Conn>>>,
    /// Released while nobody waited, and not yet given back to bb8, whose locks and timers cost a keyed query 2%.
    spare: RefCell<Vec<Slot>>,
    waiting: Cell<u32>,
    /// For this machine alone. Only the primary's are used.
    permits: Permits,
}

impl Queue {
    fn take_spare(&self) -> Option<Slot> {
        self.spare.borrow_mut().pop()
    }

    /// With the spare ones given back, the latest last, so that bb8 counts them as idle and can time them out.
    fn all_slots(&self) -> &Pool<Slots<Box<Conn>>> {
        self.spare.borrow_mut().clear();
        &self.slots
    }

    fn close_idle(&self, hosts: &[Host]) {
        let slots = self.all_slots();
        let idle = (0..slots.state().idle_connections).map_while(|_| slots.get_owned().now_or_never()?.ok());
        for mut slot in Vec::from_iter(idle) {
            slot.take_if(|conn| conn.dialer.address.hosts.iter().any(|own| hosts.contains(own)));
        }
    }
}

async fn look_after(queue: Weak<Queue>) {
    let mut full = full_machines();
    while queue.upgrade().inspect(|queue| _ = queue.all_slots()).is_some() {
        if let Ok(Ok(hosts)) = tokio::time::timeout(SPARE_FOR, full.recv()).await {
            queue.upgrade().inspect(|queue| queue.close_idle(&hosts));
        }
    }
}

#[derive(Default)]
struct MachinePool {
    /// The primary's, whichever host that is, and then each host's as a replica.
    queues: Vec<Rc<Queue>>,
    unreachable_at: Option<Instant>,
}

pub struct PoolStatus {
    pub machine: MachineId,
    pub replica: Option<usize>,
    pub size: u32,
    pub busy: u32,
    pub waiting: u32,
}

/// All that a user's pools on one thread depend on. A reload that leaves it equal keeps them.
#[derive(PartialEq)]
struct Terms {
    role: Credentials,
    size: u32,
    set_aside: u32,
    max_waiting: u32,
    pool: config::Pool,
    max_frame: usize,
}

pub struct Pools {
    terms: Terms,
    machines: RefCell<Vec<MachinePool>>,
    /// For all machines.
    permits: Permits,
    /// The settings that a new session of the role has on home, and how often they have changed.
    defaults: RefCell<Arc<BTreeMap<String, String>>>,
    generation: Cell<u32>,
    /// The state of the role in which home last let it log in.
    checked_login: Cell<Option<i64>>,
}

/// A place in a queue, given up when it is dropped.
struct Waiter<'a>(&'a Cell<u32>);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

impl Terms {
    fn new(config: &Config, user: &User) -> Self {
        let [size, max_waiting] =
            [user.pool_size, config.pool.max_waiting].map(|all| all.div_ceil(config.threads as u32));
        let (role, pool) = (user.on_machines.clone(), config.pool.clone());
        let set_aside = set_aside(size, pool.single_machine_share);
        Self { role, size, set_aside, max_waiting, pool, max_frame: config.limits.max_message_size }
    }
}

impl Pools {
    pub fn new(config: &Config, user: &User) -> Self {
        let terms = Terms::new(config, user);
        let (machines, defaults, generation, checked_login) = Default::default();
        Self {
            permits: Permits::new(terms.size - terms.set_aside),
            terms,
            machines,
            defaults,
            generation,
            checked_login,
        }
    }

    /// A connection that logged in with others is replaced when it is next wanted.
    pub fn set_defaults(&self, defaults: &Arc<BTreeMap<String, String>>) {
        if self.defaults.replace(Arc::clone(defaults)) != *defaults {
            self.generation.set(self.generation.get().wrapping_add(1));
        }
    }

    pub fn has_default(&self, name: &str) -> bool {
        self.defaults.borrow().contains_key(name)
    }

    /// Has home judge the role's login again, if it has changed. Clients still get in while home is down or full.
    pub async fn check_login(&self, home: &Arc<Dialer>, state: i64) -> Result<()> {
        if self.checked_login.get() == Some(state) {
            return Ok(());
        }
        match login::connect_unadmitted(home, &self.terms.role, &[], self.terms.max_frame).await {
            Ok(_) => self.checked_login.set(Some(state)),
            Err(error) => {
                if let Some(state) =
                    fatal_state(&error).filter(|own| own.starts_with("28") || *own == code::NO_PRIVILEGE)
                {
                    return Err(Error::new(state, error.message()));
                }
            }
        }
        Ok(())
    }

    pub fn suit(&self, config: &Config, user: &User) -> bool {
        self.terms == Terms::new(config, user)
    }

    /// Needed, before it takes connections to these machines, by whoever may hold several.
    ///
    /// One that `may_hold_locks` queues for both kinds, since those who have one kind may be waiting for these
    /// locks. One that starts on a single machine leaves the permits for all machines to the others.
    pub async fn permit(&self, machines: MachineSet, may_hold_locks: bool) -> Result<Permit> {
        let only = machines.first().filter(|_| machines.len() == 1 && self.terms.set_aside > 0);
        let queue = only.map(|machine| self.queue(machine, None));
        let one = queue.as_ref().map(|queue| &queue.permits);
        let all = (may_hold_locks || one.is_none()).then_some(&self.permits);
        let at_once = one.and_then(Permits::at_once).map(Permit::OneMachine);
        if let Some(permit) = at_once.or_else(|| all?.at_once().map(Permit::AllMachines)) {
            return Ok(permit);
        }
        let first = async {
            tokio::select! {
                biased;
                Some(permit) = async { one?.next().await } => Some(Permit::OneMachine(permit)),
                Some(permit) = async { all?.next().await } => Some(Permit::AllMachines(permit)),
                else => None,
            }
        };
        let in_time = async { tokio::time::timeout(self.terms.pool.wait_timeout, first).await.ok()? };
        let outcome = self.wait(&one.unwrap_or(&self.permits).waiting, 0, "for a transaction", in_time).await;
        outcome.map_err(|error| {
            error
                .hint("Look for long transactions, or change pool.size, pool.single_machine_share or pool.max_waiting.")
        })
    }

    /// How many more transactions can start on a machine with permits for it alone. Below zero if some wait.
    pub fn room_on(&self, machine: MachineId) -> i64 {
        let machines = self.machines.borrow();
        let queue = machines.get(machine).and_then(|pool| pool.queues.first());
        queue.map_or(self.terms.set_aside.into(), |queue| queue.permits.room())
    }

    /// `unopened` of those in the queue only wait for bb8 to make their slot.
    async fn wait<T>(
        &self,
        queue: &Cell<u32>,
        unopened: u32,
        what: impl fmt::Display,
        turn: impl Future<Output = Option<T>>,
    ) -> Result<T> {
        if queue.get() >= self.terms.max_waiting.saturating_add(unopened) {
            metrics::counter!("keyway_pool_refusals_total").increment(1);
            return Err(Error::new(
                code::TOO_MANY_CONNECTIONS,
                format!("too many statements are waiting for a connection {what}"),
            )
            .hint("Try again later, or raise pool.size or pool.max_waiting."));
        }
        let (must_wait, start) = (queue.replace(queue.get() + 1) >= unopened, Instant::now());
        let _waiter = Waiter(queue);
        let outcome = turn.await;
        if must_wait {
            WAITS.with(|waits| waits.record(start.elapsed()));
        }
        outcome.ok_or_else(|| {
            metrics::counter!("keyway_pool_timeouts_total").increment(1);
            let message = format!("no connection {what} came free in {:?}", self.terms.pool.wait_timeout);
            Error::new(code::TOO_MANY_CONNECTIONS, message).hint("Look for long transactions, or raise pool.size.")
        })
    }

    fn queue(&self, machine: MachineId, replica: Option<usize>) -> Rc<Queue> {
        let place = replica.map_or(0, |host| host + 1);
        let known = self.machines.borrow().get(machine).and_then(|pool| pool.queues.get(place).cloned());
        known.unwrap_or_else(|| self.add_queue(machine, place))
    }

    #[cold]
    fn add_queue(&self, machine: MachineId, place: usize) -> Rc<Queue> {
        let mut machines = self.machines.borrow_mut();
        if machines.len() <= machine {
            machines.resize_with(machine + 1, MachinePool::default);
        }
        let queues = &mut machines[machine].queues;
        while queues.len() <= place {
            let slots = Slots::pool(self.terms.size, self.terms.pool.idle_timeout.into(), self.terms.pool.wait_timeout);
            let permits = Permits::new(self.terms.set_aside);
            let queue = Rc::new(Queue { slots, spare: RefCell::default(), waiting: Cell::new(0), permits });
            spawn_local(look_after(Rc::downgrade(&queue)));
            queues.push(queue);
        }
        Rc::clone(&queues[place])
    }

    pub fn seems_down(&self, machine: MachineId) -> bool {
        let failed_at = self.machines.borrow().get(machine).and_then(|pool| pool.unreachable_at);
        failed_at.is_some_and(|at| at.elapsed() < AVOID_FOR)
    }

    /// Of those that have been used. Those that wait for a permit for all machines count for home.
    pub fn status(&self) -> Vec<PoolStatus> {
        let mut all = Vec::new();
        for (machine, pool) in self.machines.borrow().iter().enumerate() {
            for (place, queue) in pool.queues.iter().enumerate() {
                let state = queue.all_slots().state();
                let starting =
                    queue.permits.waiting.get() + if all.is_empty() { self.permits.waiting.get() } else { 0 };
                let (busy, waiting) = (state.connections - state.idle_connections, queue.waiting.get() + starting);
                all.push(PoolStatus { machine, replica: place.checked_sub(1), size: self.terms.size, busy, waiting });
            }
        }
        all
    }

    /// What `lease` would give, if that takes no wait and no round trip.
    pub fn lease_at_once(&self, machine: MachineId, settings: &Arc<Settings>) -> Option<Lease> {
        let machines = self.machines.borrow();
        let queue = machines.get(machine)?.queues.first()?;
        let suits = |slot: &mut Slot| slot.as_ref().is_some_and(|conn| conn.settings.as_ref() == Some(settings));
        let mut slot = queue.spare.borrow_mut().pop_if(suits)?;
        let mut conn = slot.take()?;
        (conn.generation == self.generation.get() && conn.is_alive())
            .then(|| Lease { conn, slot: Some((slot, Rc::clone(queue))) })
    }

    /// A connection to the primary that has these settings and no others.
    pub async fn lease(
        &self,
        machine: MachineId,
        dialer: &Arc<Dialer>,
        admission: &Admission<'_>,
        wanted: Wanted<'_>,
    ) -> Result<Lease> {
        self.lease_from(&self.queue(machine, None), dialer, wanted, async |defaults| {
            let Terms { role, pool, max_frame, .. } = &self.terms;
            let once = async || login::connect(dialer, role, admission, defaults, *max_frame).await;
            let connect = async || making_room(dialer, &once).await;
            let conn = dialer.through_failover(pool.failover_wait, connect).await;
            self.machines.borrow_mut()[machine].unreachable_at = conn.is_err().then(Instant::now);
            conn
        })
        .await
    }

    /// The same for one read, from a replica that has all that was committed before `since`, if there is one.
    pub async fn lease_replica(
        &self,
        machine: MachineId,
        dialer: &Arc<Dialer>,
        (since, epoch): (Instant, i64),
        settings: &Arc<Settings>,
    ) -> Option<Lease> {
        let host = dialer.replica(since, epoch)?;
        let queue = self.queue(machine, Some(host));
        // A wait would outlast what is known of its lag.
        let state = queue.all_slots().state();
        if state.idle_connections == 0 && state.connections + queue.waiting.get() >= self.terms.size {
            return None;
        }
        let connect = async |defaults: &[(&str, &str)]| {
            login::connect_to_replica(dialer, host, &self.terms.role, defaults, self.terms.max_frame).await
        };
        let wanted = Wanted { settings, coming: None };
        let mut lease =
            self.lease_from(&queue, dialer, wanted, connect).await.inspect_err(|_| dialer.distrust(host)).ok()?;
        metrics::counter!("keyway_replica_reads_total", "machine" => dialer.name.clone()).increment(1);
        lease.conn.replica_epoch = Some(epoch);
        Some(lease)
    }

    async fn next_slot(&self, queue: &Queue, dialer: &Dialer) -> Result<Slot> {
        let mut getting = pin!(queue.slots.get_owned().map(Result::ok));
        let at_once = match queue.take_spare() {
            Some(slot) => Poll::Ready(Some(slot)),
            None => futures::poll!(&mut getting),
        };
        match at_once {
            Poll::Ready(slot) => slot.ok_or_else(|| Error::internal("a pool failed at once")),
            Poll::Pending => {
                let unopened = self.terms.size.saturating_sub(queue.slots.state().connections);
                let what = fmt::from_fn(|f| write!(f, "to machine \"{}\"", dialer.name));
                cold(|| self.wait(&queue.waiting, unopened, what, getting)).await
            }
        }
    }

    /// Looks through the slots that are free, for one whose connection knows the right custom settings.
    async fn best_slot(&self, first: Slot, queue: &Queue, dialer: &Dialer, wanted: Wanted<'_>) -> Slot {
        let (mut best, mut passed) = (first, Vec::new());
        let has_free = || {
            let state = queue.all_slots().state();
            queue.waiting.get() == 0 && (state.idle_connections > 0 || state.connections < self.terms.size)
        };
        while wanted.cost(&best) > 0
            && has_free()
            && let Ok(Ok(mut next)) = tokio::time::timeout(SLOT_LIMIT, self.next_slot(queue, dialer)).await
        {
            if wanted.cost(&next) < wanted.cost(&best) {
                std::mem::swap(&mut best, &mut next);
            }
            passed.push(next);
        }
        if wanted.cost(&best) == MUST_REPLACE {
            *best = None;
        }
        best
    }

    async fn lease_from(
        &self,
        queue: &Rc<Queue>,
        dialer: &Dialer,
        wanted: Wanted<'_>,
        connect: impl AsyncFnOnce(&[(&str, &str)]) -> Result<Conn>,
    ) -> Result<Lease> {
        let (mut slot, settings) = (self.next_slot(queue, dialer).await?, wanted.settings);
        if wanted.cost(&slot) > 0 {
            slot = cold(|| self.best_slot(slot, queue, dialer, wanted)).await;
        }
        let generation = self.generation.get();
        let idle = slot.take().and_then(|mut conn| (conn.generation == generation && conn.is_alive()).then_some(conn));
        let open = async || {
            let defaults = Arc::clone(&self.defaults.borrow());
            let defaults: Vec<_> = defaults.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
            let mut conn = Box::new(connect(&defaults).await?);
            conn.generation = generation;
            // Those that were opened together shouldn't all end together.
            conn.expires_at =
                self.terms.pool.max_age.map(|age| Instant::now() + age.mul_f64(rand::random_range(0.9..1.0)));
            Ok::<_, Error>(conn)
        };
        let conn = match idle {
            Some(conn) => conn,
            None => cold(open).await?,
        };
        let mut lease = Lease { conn, slot: Some((slot, Rc::clone(queue))) };
        if lease.conn.settings.as_ref() != Some(settings)
            && let Err(error) = cold(|| lease.conn.adopt(settings)).await
        {
            lease.release();
            return Err(error);
        }
        Ok(lease)
    }

    /// Takes back a connection that was detached, if the pool has an empty place for it just now.
    pub fn take_back(&self, machine: MachineId, mut lease: Lease) {
        const LOOKS: usize = 8;
        let queue = self.queue(machine, None);
        let mut idle = Vec::new();
        while lease.slot.is_none()
            && idle.len() < LOOKS
            && let Some(Ok(slot)) = queue.all_slots().get_owned().now_or_never()
        {
            if slot.is_none() { lease.slot = Some((slot, Rc::clone(&queue))) } else { idle.push(slot) }
        }
        // The most recently used goes back last, to be the next one out.
        idle.into_iter().rev().for_each(drop);
        lease.release();
    }
}

impl Conn {
    /// A round trip of its own: were it to fail in a pipeline, the client's statement would run
    /// with someone else's role.
    pub async fn adopt(&mut self, settings: &Arc<Settings>) -> Result<()> {
        self.settings = None;
        self.custom.extend(settings.custom.iter().filter(|name| settings.values.contains_key(*name)).cloned());
        let reply = self.run(&settings.replacing_sql()).await?;
        for (column, name) in Timeouts::NAMES.into_iter().enumerate() {
            self.default_timeouts.set(name, reply.text(0, column).unwrap_or_default());
        }
        self.learn_custom(settings).await;
        Ok(())
    }

    /// Once it has the settings' values. One that a machine rejects is no custom setting, and needs no more.
    pub async fn learn_custom(&mut self, settings: &Arc<Settings>) {
        for name in &settings.custom {
            if self.custom.insert(name.clone()) {
                let name = quote::literal(name);
                let sql = format!(
                    "SELECT pg_catalog.set_config({name}, NULL, false) WHERE pg_catalog.current_setting({name}, true) IS NULL"
                );
                let _ = self.run(&sql).await;
            }
        }
        self.settings = (self.custom == settings.custom).then(|| Arc::clone(settings));
    }
}
