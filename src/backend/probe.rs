//! Asking one host what it is, as the control role.

use std::io::ErrorKind::{HostUnreachable, NetworkUnreachable};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::conn::fatal_state;
use super::roles::{Lineage, Mark, Seen};
use super::{Conn, Dialer, Reply, Stream, login};
use crate::error::{Error, Result, code};

/// After this a new connection gets its chance, so a slow answer alone condemns no host.
const ANSWER_LIMIT: Duration = Duration::from_secs(3);
/// The epoch that a former primary is told to require. A removed machine requires one more.
const DEPOSED: i64 = i64::MAX - 1;

/// Its own commits must not wait for a replica that is gone.
const SETTINGS: &[(&str, &str)] = &[
    ("application_name", "keyway probe"),
    ("search_path", "pg_catalog, pg_temp"),
    ("synchronous_commit", "local"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("statement_timeout", "10s"),
    ("idle_session_timeout", "0"),
];

/// A commit with `synchronous_commit = off` may lie beyond what is flushed, and so beyond what a replica
/// will be sent. Committing a message behind it has it flushed.
const ROLE: &str = "SELECT pg_is_in_recovery(), system_identifier,
    CASE WHEN pg_is_in_recovery() THEN (SELECT received_tli FROM pg_stat_wal_receiver WHERE status = 'streaming')
         ELSE ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8 END,
    CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
         WHEN pg_current_wal_insert_lsn() = pg_current_wal_flush_lsn() THEN pg_current_wal_flush_lsn()
         ELSE pg_logical_emit_message(true, 'keyway', '') END - '0/0',
    to_regclass('keyway.epoch') IS NOT NULL FROM pg_control_system()";

pub(super) struct Probe {
    dialer: Arc<Dialer>,
    host: usize,
    kept: Option<Conn>,
}

impl Probe {
    pub fn new(dialer: &Arc<Dialer>, host: usize) -> Self {
        Self { dialer: Arc::clone(dialer), host, kept: None }
    }

    async fn log_in(&self, stream: Stream) -> Result<Conn> {
        let control = self.dialer.control.as_ref().ok_or_else(|| Error::internal("a probe needs the control role"))?;
        login::open(&self.dialer, self.host, stream, control, SETTINGS, 1 << 20).await
    }

    pub async fn look(&mut self) -> Seen {
        let mut is_late = false;
        if let Some(conn) = self.kept.take() {
            match self.ask_and_keep(conn).await {
                Some(Ok(seen)) => return seen,
                outcome => is_late = outcome.is_none(),
            }
        }
        let connect = async {
            match self.dialer.negotiate(self.host).await {
                Ok(stream) => Some(self.log_in(stream).await),
                // There is no route to it, and nothing has closed its connections.
                Err(cause) if is_late || matches!(cause.kind(), HostUnreachable | NetworkUnreachable) => None,
                Err(cause) => Some(Err(self.dialer.unreachable(cause))),
            }
        };
        let answer = match timeout(self.dialer.timeout, connect).await.ok().flatten() {
            Some(Ok(conn)) => self.ask_and_keep(conn).await,
            Some(Err(error)) => Some(Err(error)),
            None => return Seen::Silent,
        };
        // A server that lets a client in is not silent. Its disk may be slow.
        let answer = answer.unwrap_or_else(|| Err(Error::new(code::CANCELED, "it is slow to answer")));
        answer.unwrap_or_else(|error| match fatal_state(&error) {
            Some(state) => Seen::Closed(Error::new(state, error.message())),
            None => Seen::Closed(error),
        })
    }

    /// `None` if the answer is late.
    async fn ask_and_keep(&mut self, mut conn: Conn) -> Option<Result<Seen>> {
        let answer = timeout(ANSWER_LIMIT, self.ask(&mut conn)).await.ok()?;
        self.kept = answer.is_ok().then_some(conn);
        Some(answer)
    }

    async fn ask(&self, conn: &mut Conn) -> Result<Seen> {
        if self.dialer.address.hosts.len() == 1 {
            return conn.run("").await.map(|_| Seen::Alive);
        }
        let number = |reply: &Reply, column| reply.text(0, column).and_then(|text| text.parse().ok()).unwrap_or(0);
        let (at, reply) = (Instant::now(), conn.run(ROLE).await?);
        let (lineage, position) =
            (Lineage { system: number(&reply, 1), timeline: number(&reply, 2) }, number(&reply, 3));
        if reply.text(0, 0) == Some("t") {
            return Ok(Seen::Replica { lineage, replayed: position as u64 });
        }
        let has_catalog = reply.text(0, 4) == Some("t");
        Ok(match if has_catalog { number(&conn.run("SELECT required FROM keyway.epoch").await?, 0) } else { 0 } {
            DEPOSED => Seen::Deposed,
            required => Seen::Primary(lineage, Mark { at, position: position as u64, required }),
        })
    }

    /// Shuts every proxy out of a former primary, even one that can't see the new. Admission share-locks
    /// the epoch's row, so a connection is either refused or ended here.
    pub async fn depose(self, successor: Lineage) -> Result<()> {
        let deposing = async {
            let stream = self.dialer.negotiate(self.host).await.map_err(|cause| self.dialer.unreachable(cause))?;
            let mut conn = self.log_in(stream).await?;
            // What was seen of it may be old. A primary can't change its timeline while this connection lasts.
            if !matches!(self.ask(&mut conn).await?, Seen::Primary(own, _) if own.precedes(successor)) {
                return Err(Error::new(code::WRONG_STATE, "it has changed meanwhile"));
            }
            conn.run(&format!("UPDATE keyway.epoch SET required = {DEPOSED}")).await?;
            let end = "SELECT keyway.signal(pid, true) FROM pg_stat_activity
                       WHERE datname = current_database() AND application_name <> 'keyway probe'
                         AND (application_name LIKE 'keyway%' OR (pid, backend_start) IN (SELECT pid, started FROM keyway.backend))";
            while !conn.run(end).await?.rows.is_empty() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            Ok(())
        };
        self.dialer.in_time(deposing).await
    }
}
