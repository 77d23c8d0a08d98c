//! Following a machine's primary, and giving up on a host that has fallen silent.
//!
//! A proxy watches every host. Any other command looks when it is about to connect. Either way, before a
//! new primary is used, all connections to the old one are cut, and it is deposed if it still answers.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout, timeout_at};
use tracing::{info, warn};

use super::Dialer;
use super::conn::fatal_state;
use super::probe::Probe;
use super::roles::{Lineage, Seen};
use crate::error::{Error, Result, code};

const LONE_HOST_EVERY: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_millis(250);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// Once a primary has answered, how long the other hosts have to show a better claim.
const RIVALS_LIMIT: Duration = Duration::from_millis(500);

#[derive(Deserialize, Serialize)]
pub struct HostStatus {
    pub host: String,
    /// `primary`, `replica`, `deposed`, `down` or `unknown`.
    pub role: String,
    /// A replica has all that was committed longer ago than this.
    pub lag_seconds: Option<f64>,
}

/// A server that is full, or dislikes the control role's password, is still what it was.
fn says_nothing(seen: &Seen) -> bool {
    matches!(seen, Seen::Closed(error) if !error.code().starts_with("08") && !error.code().starts_with("57P"))
}

impl Dialer {
    pub fn can_fail_over(&self) -> bool {
        self.address.hosts.len() > 1
    }

    /// Keeps what is known of the hosts current, for ever.
    pub async fn watch(self: &Arc<Self>) {
        if self.can_fail_over() {
            self.survey().await;
        }
        self.is_watched.store(true, Ordering::Relaxed);
        let pause = if self.can_fail_over() { LOOK_EVERY } else { LONE_HOST_EVERY };
        let watch_host = async |host: usize| {
            let mut probe = Probe::new(self, host);
            loop {
                let doubted = self.doubts.notified();
                self.note(host, probe.look().await);
                self.elect().await;
                sleep(SHORTEST_PAUSE).await;
                let _ = timeout(pause - SHORTEST_PAUSE, doubted).await;
            }
        };
        join_all((0..self.address.hosts.len()).map(watch_host)).await;
    }

    /// Has the hosts looked at now.
    pub(super) fn doubt(&self) {
        self.doubts.notify_waiters();
    }

    fn note(&self, host: usize, seen: Seen) {
        let (mut roles, name) = (self.roles.lock(), self.address.hosts[host].to_string());
        let (was_silent, was_primary) = (roles.seen[host] == Seen::Silent, roles.primary() == Some(host));
        if says_nothing(&seen) && was_primary {
            return;
        }
        let is_silent = seen == Seen::Silent;
        let must_leave = is_silent || (was_primary && matches!(seen, Seen::Replica { .. } | Seen::Deposed));
        let is_outdated = roles.note(host, seen);
        drop(roles);
        self.cut(|own| is_outdated || (must_leave && own == host));
        match (was_silent, is_silent) {
            (false, true) => warn!(machine = self.name, host = name, "a host has stopped answering"),
            (true, false) => info!(machine = self.name, host = name, "a host is no longer silent"),
            _ => {}
        }
    }

    async fn elect(self: &Arc<Self>) {
        let _turn = self.electing.lock().await;
        let ((winner, lineage), rivals, incumbent) = {
            let mut roles = self.roles.lock();
            let candidate = roles.candidate();
            if roles.primary() != candidate.map(|(host, _)| host) && roles.vacate() {
                self.cut(|_| true);
            }
            let Some((winner, lineage)) = candidate else { return };
            ((winner, lineage), roles.rivals(lineage), roles.incumbent())
        };
        let is_new = incumbent != Some(winner);
        self.cut(|host| (is_new && host != winner) || rivals.contains(&host));
        for rival in rivals {
            let host = self.address.hosts[rival].to_string();
            // If it is still there, the next look brings it up again.
            self.roles.lock().note(rival, Seen::Nothing);
            match timeout(RIVALS_LIMIT * 2, Probe::new(self, rival).depose(lineage)).await {
                Ok(Ok(())) => warn!(machine = self.name, host, "shut every proxy out of a former primary"),
                Ok(Err(error)) => {
                    warn!(machine = self.name, host, "cannot depose a former primary: {}", error.message())
                }
                Err(_) => {}
            }
        }
        self.roles.lock().crown((winner, lineage));
        if is_new && incumbent.is_some() {
            warn!(machine = self.name, host = %self.address.hosts[winner], "following a new primary");
            metrics::counter!("keyway_failovers_total", "machine" => self.name.clone()).increment(1);
        }
    }

    /// One look at every host.
    pub async fn survey(self: &Arc<Self>) {
        let look = async |host| (host, Probe::new(self, host).look().await);
        let mut looks: FuturesUnordered<_> = (0..self.address.hosts.len()).map(look).collect();
        let mut deadline = tokio::time::Instant::now() + 2 * self.timeout;
        while let Ok(Some((host, seen))) = timeout_at(deadline, looks.next()).await {
            if matches!(seen, Seen::Primary(..)) {
                deadline = deadline.min(tokio::time::Instant::now() + RIVALS_LIMIT);
            }
            self.note(host, seen);
        }
        self.elect().await;
    }

    /// The host that takes writes.
    pub async fn primary(self: &Arc<Self>) -> Result<usize> {
        if !self.can_fail_over() {
            return if self.is_silent(0) { Err(self.unreachable("it has stopped answering")) } else { Ok(0) };
        }
        if !self.is_watched.load(Ordering::Relaxed) {
            let mut surveyed_at = self.surveyed_at.lock().await;
            if surveyed_at.is_none_or(|at| at.elapsed() > LOOK_EVERY) {
                Box::pin(self.survey()).await;
                *surveyed_at = Some(Instant::now());
            }
        }
        let roles = self.roles.lock();
        roles.primary().ok_or_else(|| {
            let describe = |(host, seen): (&crate::config::Host, &Seen)| match seen {
                Seen::Closed(error) => format!("{host}: {}", Self::cause_of(error)),
                Seen::Primary(own, _) if roles.newest().is_some_and(|newest| newest.system != own.system) => {
                    format!("{host}: not the system that keyway.machine records")
                }
                Seen::Primary(lineage, _) if roles.is_outdated(*lineage) => format!("{host}: a former primary"),
                Seen::Primary(..) => format!("{host}: claims to be the primary"),
                Seen::Deposed => format!("{host}: a former primary"),
                Seen::Replica { .. } => format!("{host}: a replica"),
                Seen::Nothing | Seen::Alive | Seen::Silent => format!("{host}: no answer"),
            };
            let hosts: Vec<String> = self.address.hosts.iter().zip(&roles.seen).map(describe).collect();
            let error = self.unreachable(format!("it has no single primary ({})", hosts.join("; ")));
            match roles.seen.iter().find(|seen| says_nothing(seen)) {
                Some(Seen::Closed(refusal)) => Error::new(refusal.code(), error.message()),
                _ => error.hint("Start its primary, or promote one replica."),
            }
        })
    }

    pub(super) fn is_primary(&self, host: usize) -> bool {
        !self.can_fail_over() || self.roles.lock().primary() == Some(host)
    }

    pub(super) fn is_silent(&self, host: usize) -> bool {
        self.roles.lock().seen[host] == Seen::Silent
    }

    pub fn is_down(&self) -> bool {
        if self.can_fail_over() { self.roles.lock().primary().is_none() } else { self.is_silent(0) }
    }

    /// Repeats an attempt to connect while the machine is between primaries. Once it has had none for
    /// `patience`, failures come at once.
    pub(super) async fn through_failover<T>(
        &self,
        patience: Duration,
        attempt: impl AsyncFn() -> Result<T>,
    ) -> Result<T> {
        const RETRY_EVERY: Duration = Duration::from_millis(50);
        // A demoted primary refuses the write that admits a connection.
        const PASSING: [&str; 4] =
            [code::CANNOT_CONNECT, code::CONNECTION_FAILURE, code::READ_ONLY, code::NOT_SUPPORTED];
        let start = Instant::now();
        loop {
            match attempt().await {
                Err(error)
                    if self.can_fail_over()
                        && PASSING.contains(&error.code())
                        && fatal_state(&error).is_none_or(|state| state.starts_with("57P")) =>
                {
                    self.doubt();
                    if start.elapsed().max(self.roles.lock().vacancy()) > patience {
                        return Err(error);
                    }
                    sleep(RETRY_EVERY).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// See `Roles::replica`.
    pub(super) fn replica(&self, since: Instant, epoch: i64) -> Option<usize> {
        self.can_fail_over().then(|| self.roles.lock().replica(since, epoch))?
    }

    /// Keeps reads off a replica until it next answers.
    pub(super) fn distrust(&self, replica: usize) {
        let mut roles = self.roles.lock();
        if matches!(roles.seen[replica], Seen::Replica { .. }) {
            roles.note(replica, Seen::Nothing);
        }
    }

    /// That of the current primary, where there are several hosts.
    pub fn lineage(&self) -> Option<Lineage> {
        let roles = self.roles.lock();
        roles.primary().and(roles.newest())
    }

    /// That of the latest primary, whether or not it is up.
    pub fn newest(&self) -> Option<Lineage> {
        self.roles.lock().newest()
    }

    /// Takes on what the catalog has recorded.
    pub fn learn(&self, lineage: Lineage) {
        if self.can_fail_over() && self.roles.lock().learn(lineage) {
            self.cut(|_| true);
        }
    }

    pub fn hosts(&self) -> Vec<HostStatus> {
        let roles = self.roles.lock();
        let status = |(host, seen): (usize, &Seen)| {
            let role = match seen {
                Seen::Alive => "primary",
                _ if roles.primary() == Some(host) => "primary",
                Seen::Primary(lineage, _) if roles.is_outdated(*lineage) => "deposed",
                Seen::Replica { .. } => "replica",
                Seen::Deposed => "deposed",
                Seen::Closed(_) | Seen::Silent => "down",
                Seen::Nothing | Seen::Primary(..) => "unknown",
            };
            let lag_seconds = roles.progress(host).map(|mark| mark.at.elapsed().as_secs_f64());
            HostStatus { host: self.address.hosts[host].to_string(), role: role.to_owned(), lag_seconds }
        };
        roles.seen.iter().enumerate().map(status).collect()
    }
}
