//! A proxy's side of the barrier: telling home that it is alive, and which barriers it has passed.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_postgres::types::Type;
use tracing::debug;

use super::control::Link;
use super::moving::Phase;
use super::{CONTROL_LIMIT, Catalog};
use crate::error::Result;

/// Well within the three seconds after which a mover evicts a silent proxy.
const WATCHED_BEAT: Duration = Duration::from_millis(500);
const IDLE_BEAT: Duration = Duration::from_secs(60);
const HOLD_BEAT: Duration = Duration::from_millis(100);
/// How long the connection is kept after news. A migration has news for each statement, and a login costs more than its DDL.
const LINGER: Duration = Duration::from_secs(2);
const REPORT_LIMIT: Duration = Duration::from_secs(2);

impl Catalog {
    /// Called by each worker thread with all the current barriers that its sessions have passed.
    pub(super) fn pass(&self, worker: usize, barriers: Vec<i64>) {
        if let Some(own) = self.passed.lock().get_mut(worker) {
            *own = Some(barriers);
        }
        self.news.notify_one();
    }

    /// A thread that has drained delays no barrier while the others finish.
    pub fn excuse(&self, worker: usize) {
        self.passed.lock().get_mut(worker).map(Option::take);
        self.news.notify_one();
    }

    pub(super) async fn report_for_ever(&self) {
        let mut link = None;
        loop {
            let snapshot = self.snapshot();
            let is_holding = snapshot.moves.table_hold.is_some()
                || snapshot.moves.hold_all()
                || snapshot.moves.running.iter().any(|running| running.phase == Phase::Holding);
            let pause = match snapshot.moves.are_watched() {
                true if is_holding => HOLD_BEAT,
                true => WATCHED_BEAT,
                false if link.is_some() => LINGER,
                false => IDLE_BEAT,
            };
            let has_news = timeout(pause, self.news.notified()).await.is_ok();
            link = link.filter(|_| self.snapshot().home().id == snapshot.home().id);
            while let Err(error) = self.report(&mut link, is_holding && !has_news).await {
                debug!("cannot report to home: {}", error.message());
                sleep(HOLD_BEAT).await;
            }
            if !has_news && !self.snapshot().moves.are_watched() {
                link = None;
            }
        }
    }

    /// A report that a crash of home loses is only repeated, so it needn't wait for the disk.
    async fn report(&self, kept: &mut Option<Link>, may_be_overdue: bool) -> Result<()> {
        let link = match kept.take() {
            Some(link) => link,
            None => {
                let link = self.snapshot().home().connect(CONTROL_LIMIT).await?;
                link.batch_execute("SET synchronous_commit = off").await?;
                link
            }
        };
        link.close_at(Some(tokio::time::Instant::now() + REPORT_LIMIT));
        let by_all: Vec<i64> = {
            let passed = self.passed.lock();
            let first = passed.iter().flatten().next().into_iter().flatten().copied();
            first.filter(|barrier| passed.iter().flatten().all(|own| own.contains(barrier))).collect()
        };
        let report = "UPDATE keyway.proxy SET seen_at = clock_timestamp(), passed = $2 WHERE name = $1";
        let rows = link
            .query_typed(&format!("{report} RETURNING name"), &[(&self.proxy, Type::TEXT), (&by_all, Type::INT8_ARRAY)])
            .await?;
        // This may no longer be home. The snapshot that says so is news again.
        if rows.is_empty() {
            return Ok(());
        }
        if may_be_overdue {
            link.batch_execute("SELECT keyway.release_overdue_holds()").await?;
        }
        link.close_at(None);
        *kept = Some(link);
        Ok(())
    }

    /// Spares the next move its wait for a proxy that has stopped.
    pub async fn resign(&self) -> Result<()> {
        let home = self.snapshot().home().control(REPORT_LIMIT).await?;
        let resign =
            "WITH gone AS (DELETE FROM keyway.activity WHERE proxy = $1) SELECT keyway.evict_proxies(ARRAY[$1])";
        home.query_typed(resign, &[(&self.proxy, Type::TEXT)]).await?;
        Ok(())
    }
}
