//! What a worker thread does besides its sessions: it takes on new settings, ends stalled clients, reports
//! what it has, and drains.

use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::Worker;
use crate::exec::clients::{Question, Survey};
use crate::exec::database::{PoolReport, WorkerReport};
use crate::exec::presence::{Order, Presence};

/// Over all threads. The idle ones are left out first.
const REPORTED_CLIENTS: usize = 1000;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const DRAIN_POLL: Duration = Duration::from_millis(10);
/// For the rollbacks of sessions that were ended.
const ENDING_LIMIT: Duration = Duration::from_secs(2);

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
        let (mut configs, mut looked_at) = (self.database.config.clone(), Instant::now());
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
                self.database.reports.lock()[index] = self.report(sessions, now);
                looked_at = now;
            }
        }
    }

    /// Ends the sessions that depended on a former home while they are idle, so that their clients may notice in time. Never returns.
    pub async fn follow_home(&self) {
        let catalog = &self.database.catalog;
        loop {
            let home = catalog.snapshot().map.home;
            catalog.await_snapshot(|snapshot| snapshot.map.home != home).await;
            let snapshot = catalog.snapshot();
            self.sessions().iter().filter(|own| !own.follow_home(&snapshot)).for_each(|own| own.give(Order::Leave));
        }
    }

    /// Never returns.
    pub async fn answer_surveys(&self) {
        let mut surveys = self.database.clients.surveys();
        loop {
            let Ok(Survey { question, reply }) = surveys.recv().await else { continue };
            let (snapshot, mut backends, mut sessions) =
                (self.database.catalog.snapshot(), HashMap::new(), self.sessions());
            snapshot.machines.iter().for_each(|machine| machine.dialer.holders.list_into(&mut backends));
            if let Question::Cancel(pids) | Question::Terminate(pids) = &question {
                sessions.retain(|own| pids.contains(&own.pid.get()));
            }
            match question {
                Question::List => {}
                Question::Cancel(_) => sessions.iter().for_each(|own| own.signal.raise()),
                Question::Terminate(_) => sessions.iter().for_each(|own| own.give(Order::Terminate)),
            }
            let database = &snapshot.home().dialer.address.database;
            let describe =
                |own: &Rc<Presence>| own.describe(database, backends.remove(&own.pid.get()).unwrap_or_default());
            let _ = reply.send(sessions.iter().map(describe).collect());
        }
    }

    fn report(&self, mut sessions: Vec<Rc<Presence>>, now: Instant) -> WorkerReport {
        let (snapshot, listed) = (self.database.catalog.snapshot(), REPORTED_CLIENTS.div_ceil(self.config().threads));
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
