//! What a worker thread does besides its sessions: it takes on new settings, ends stalled clients, reports
//! what it has, and drains.

use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::Worker;
use crate::exec::Executor;
use crate::exec::presence::{ClientReport, Doing, Order, Presence};
use crate::txn::State;

/// Over all threads. The idle ones are left out first.
const REPORTED_CLIENTS: usize = 1000;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const DRAIN_POLL: Duration = Duration::from_millis(10);
/// For the rollbacks of sessions that were ended.
const ENDING_LIMIT: Duration = Duration::from_secs(2);

/// One thread's part of what a proxy publishes.
#[derive(Default, Serialize)]
pub struct WorkerReport {
    pub clients: Vec<ClientReport>,
    pub pools: Vec<PoolReport>,
    pub sessions: usize,
    pub plan_cache_bytes: u64,
}

#[derive(Serialize)]
pub struct PoolReport {
    user: String,
    pub machine: String,
    replica: Option<String>,
    size: u32,
    pub busy: u32,
    pub waiting: u32,
}

impl Worker {
    pub fn add_session(&self, presence: &Rc<Presence>) {
        let mut all = self.sessions.borrow_mut();
        if all.len() == all.capacity() {
            all.retain(|own| own.strong_count() > 0);
            let sessions = all.len();
            all.reserve(sessions);
        }
        all.push(Rc::downgrade(presence));
    }

    fn sessions(&self) -> Vec<Rc<Presence>> {
        self.sessions.borrow().iter().filter_map(Weak::upgrade).collect()
    }

    /// Never returns.
    pub async fn keep_up(&self, index: usize) {
        let (mut configs, mut looked_at) = (self.cluster.config.clone(), Instant::now());
        loop {
            let config = self.config();
            let every = config.activity.interval.min(config.limits.stall_timeout) / 2;
            if timeout(every.min(LONGEST_PAUSE), configs.changed()).await.is_ok() {
                self.reload(Arc::clone(&configs.borrow_and_update()));
            }
            self.flush_events();
            let now = Instant::now();
            if now - looked_at >= every {
                let sessions = self.sessions();
                sessions.iter().for_each(|own| own.end_if_stalled(now, config.limits.stall_timeout));
                self.cluster.reports.lock()[index] = self.report(sessions, now);
                looked_at = now;
            }
        }
    }

    fn report(&self, mut sessions: Vec<Rc<Presence>>, now: Instant) -> WorkerReport {
        let (snapshot, listed) = (self.cluster.catalog.snapshot(), REPORTED_CLIENTS.div_ceil(self.config().threads));
        if sessions.len() > listed {
            sessions.select_nth_unstable_by_key(listed, |own| (own.doing.get(), own.since.get()));
        }
        let mut pools = Vec::new();
        for (user, (_, own)) in &*self.users.borrow() {
            pools.extend(own.status().into_iter().map(|pool| {
                let dialer = &snapshot.machines[pool.machine].dialer;
                let replica = pool.replica.map(|host| dialer.address.hosts[host].to_string());
                let (size, busy, waiting) = (pool.size, pool.busy, pool.waiting);
                PoolReport { user: user.clone(), machine: dialer.name.clone(), replica, size, busy, waiting }
            }));
        }
        let clients = sessions.iter().take(listed).map(|own| own.report(now)).collect();
        WorkerReport { clients, pools, sessions: sessions.len(), plan_cache_bytes: self.cached_bytes() }
    }

    /// Ends each session when it is next idle, and the rest once `must_end` is ready.
    pub async fn drain(&self, must_end: impl Future<Output = ()>) {
        let give = async |order: Order| {
            // The pause also lets the last replies go out.
            while {
                let sessions = self.sessions();
                sessions.iter().filter(|own| own.order() < order).for_each(|own| own.give(order));
                let remain = !sessions.is_empty() || crate::net::has_unsent();
                drop(sessions);
                sleep(DRAIN_POLL).await;
                remain
            } {}
        };
        tokio::select! {
            () = give(Order::Leave) => {}
            () = must_end => drop(timeout(ENDING_LIMIT, give(Order::End)).await),
        }
    }
}

impl Executor {
    /// Just before ReadyForQuery.
    pub fn become_ready(&mut self) {
        self.rest();
        let is_idle = matches!(self.txn.state(), State::Idle | State::Implicit);
        self.client.link.presence.doing.set(if is_idle { Doing::Idle } else { Doing::InTransaction });
        if is_idle {
            self.turn = None;
        }
    }

    /// At a client's message. A session keeps what it had if its user is gone, or has become another role.
    pub fn resume_work(&mut self) {
        let was_idle = self.client.link.presence.doing.replace(Doing::Working) == Doing::Idle;
        if was_idle && self.config_generation != self.worker.config_generation.get() {
            self.config_generation = self.worker.config_generation.get();
            let worker = Rc::clone(&self.worker);
            if let Some((user, pools)) = worker.users.borrow().get(&self.user.name)
                && (&user.on_machines.user, user.pool_mode) == (&self.user.on_machines.user, self.user.pool_mode)
            {
                self.context.take_if(|_| *user != self.user);
                (self.user, self.txn.pools) = (Arc::clone(user), Rc::clone(pools));
                self.follow_role(&self.worker.cluster.catalog.snapshot());
            }
        }
    }
}
