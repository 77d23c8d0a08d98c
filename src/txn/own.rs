//! Connections that stay with one session: home's while it holds the session's state, and in session mode all.

use std::sync::Arc;

use futures::future::join_all;
use tokio::time::timeout;

use super::{CLEAN_UP_LIMIT, Member, State, Transaction};
use crate::backend::{Lease, Settings};
use crate::config::PoolMode;
use crate::error::Result;
use crate::placement::MachineId;

/// The settings by which the proxy resolves names, on which all machines must agree with it.
pub const NAMING: [&str; 2] = ["search_path", "role"];

/// In order of cost. Whatever is in a temporary schema depends on it.
const HOLDS_STATE: &str = "SELECT (pg_catalog.pg_my_temp_schema() <> 0 AND EXISTS (SELECT FROM pg_catalog.pg_depend \
        WHERE refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass AND refobjid = pg_catalog.pg_my_temp_schema())) \
    OR EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE is_holdable) \
    OR EXISTS (SELECT FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid())";

/// Whether home's connection holds state of this session, and so stays with it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Pin {
    None,
    Needed,
    /// That state may have ended since it was last looked for.
    InDoubt,
    /// It has loaded a library, which can't be undone.
    ForGood,
}

pub(super) struct KeptConnection {
    pub machine: MachineId,
    pub lease: Lease,
    /// In session mode, the settings that it was last given.
    given: Option<Arc<Settings>>,
}

impl KeptConnection {
    /// In session mode only what has changed is set, so that what a function has set lasts.
    pub async fn update_settings(&mut self, settings: &Arc<Settings>) -> Result<()> {
        let conn = &mut self.lease.conn;
        if conn.settings.as_ref() == Some(settings) {
            return Ok(());
        }
        if let Some(given) = &self.given {
            conn.settings = None;
            let differs = |name: &str| given.values.get(name) != settings.values.get(name) || NAMING.contains(&name);
            // It fails if the role that the connection has now may not set one of them.
            if conn.run(&settings.sql(differs, false)).await.is_ok() {
                conn.learn_custom(settings).await;
                self.given = Some(Arc::clone(settings));
                return Ok(());
            }
        }
        conn.adopt(settings).await
    }
}

impl Transaction {
    pub fn is_in_session_mode(&self) -> bool {
        self.pool_mode == PoolMode::Session
    }

    pub(super) fn owns(&self, machine: MachineId) -> bool {
        (self.is_pinned() && machine == self.home) || self.is_in_session_mode()
    }

    pub(super) fn keep(&mut self, Member { machine, mut lease, .. }: Member) {
        if !self.is_in_session_mode() {
            lease.detach();
        }
        self.own.push(KeptConnection { machine, lease, given: self.joined_with.clone() });
    }

    /// Has the members' connections take on all the session's settings afresh, even in session mode.
    pub fn forget_own_settings(&mut self) {
        self.joined_with = None;
    }

    /// Keeps home's connection for the session, until `unpin_if_unused` finds nothing in it.
    pub fn pin(&mut self) {
        self.pin = self.pin.max(Pin::InDoubt);
        self.detach_pinned();
    }

    pub fn pin_for_good(&mut self) {
        self.pin = Pin::ForGood;
        self.detach_pinned();
    }

    pub fn is_pinned(&self) -> bool {
        self.pin != Pin::None
    }

    /// It leaves the pool at once: sessions that wait for a lock must not hold what its owner needs
    /// in order to free it.
    pub(super) fn detach_pinned(&mut self) {
        if !self.is_pinned() || self.is_in_session_mode() {
            return;
        }
        for member in self.members.iter_mut().filter(|member| member.machine == self.home) {
            member.lease.detach();
            member.permit = None;
        }
        if self.members.iter().all(|member| member.machine == self.home) {
            self.permit = None;
        }
    }

    pub fn doubt_pin(&mut self) {
        if self.pin == Pin::Needed {
            self.pin = Pin::InDoubt;
        }
    }

    pub fn may_unpin(&self) -> bool {
        self.pin == Pin::InDoubt && self.current.state == State::Idle
    }

    /// Between transactions. Gives whether the session no longer has state on home.
    pub async fn unpin_if_unused(&mut self) -> bool {
        self.release();
        self.pin = Pin::Needed;
        if let Some(at) = self.own.iter().position(|own| own.machine == self.home) {
            let reply = timeout(CLEAN_UP_LIMIT, self.own[at].lease.conn.run(HOLDS_STATE)).await;
            if !matches!(reply, Ok(Ok(reply)) if reply.text(0, 0) == Some("f")) {
                return false;
            }
            if !self.is_in_session_mode() {
                self.pools.take_back(self.home, self.own.remove(at).lease);
            }
        }
        (self.pin, self.has_session_locks) = (Pin::None, false);
        true
    }

    /// Whether a connection that holds the session's state is gone.
    pub fn lost_session_state(&self) -> bool {
        self.own.iter().any(|own| !own.lease.conn.is_clean())
    }

    /// Before a statement, which might use only other machines, and count on a lock that is gone.
    pub fn notice_lost_connections(&mut self) -> bool {
        let pinned = self.members.iter_mut().filter(|member| self.pin != Pin::None && member.machine == self.home);
        let leases = self.own.iter_mut().map(|own| &mut own.lease).chain(pinned.map(|member| &mut member.lease));
        let mut idle = leases.map(|lease| &mut lease.conn).filter(|conn| !conn.is_busy());
        idle.any(|conn| (!conn.is_alive()).then(|| conn.abandon()).is_some())
    }

    /// Closes the session's own connections, having first freed what they hold.
    pub async fn unpin(&mut self) {
        self.release();
        let mut own = std::mem::take(&mut self.own);
        let _ = timeout(CLEAN_UP_LIMIT, join_all(own.iter_mut().map(|own| own.lease.conn.run("DISCARD ALL")))).await;
        (self.pin, self.has_session_locks) = (Pin::None, false);
    }
}
