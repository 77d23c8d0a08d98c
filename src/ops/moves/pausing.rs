//! Holding machines' statements in every proxy, so that their servers can be restarted.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use tokio::time::sleep;

use super::barrier::{Fences, Roll};
use super::{CONTROL_LIMIT, Mover, named};
use crate::catalog::Machine;
use crate::error::{Error, Result, code};

const POLL: Duration = Duration::from_millis(25);
/// An open transaction may be waiting for one that is held, so the hold is released now and then.
const ATTEMPT: Duration = Duration::from_secs(4);
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(500);
/// A connection that has just been taken has yet to send its statement.
const QUIET_LOOKS: usize = 4;
const IS_BUSY: &str = "SELECT EXISTS (SELECT FROM keyway.backend b JOIN pg_stat_activity a ON (a.pid, backend_start) = (b.pid, started) WHERE state <> 'idle'
    UNION ALL SELECT FROM pg_prepared_xacts WHERE database = current_database() AND starts_with(gid, 'keyway:'))";

impl Mover {
    async fn chosen(&self, name: Option<&str>) -> Result<Vec<Machine>> {
        let machines = self.machines().await?;
        name.map_or_else(|| Ok(machines.clone()), |name| Ok(vec![named(&machines, name)?.clone()]))
    }

    async fn set_paused(&self, machines: &[Machine], is_paused: bool) -> Result<(i64, String)> {
        let ids: Vec<i32> = machines.iter().map(|machine| machine.id).collect();
        let row = self
            .home()
            .await?
            .query_one("SELECT keyway.set_paused($1, $2), clock_timestamp()::text", &[&ids, &is_paused])
            .await?;
        Ok((row.try_get(0)?, row.try_get(1)?))
    }

    pub async fn resume(&self, name: Option<&str>) -> Result<()> {
        self.set_paused(&self.chosen(name).await?, false).await.map(drop)
    }

    /// Returns once no client has work on the machine, or on any if none is named. After `patience` it gives up, and holds nothing.
    pub async fn pause(&self, name: Option<&str>, patience: Duration) -> Result<()> {
        let (machines, start) = (self.chosen(name).await?, Instant::now());
        loop {
            let (barrier, since) = self.set_paused(&machines, true).await?;
            let outcome =
                tokio::time::timeout(ATTEMPT.min(patience), self.await_quiet(&machines, barrier, &since)).await;
            if let Ok(Ok(())) = outcome {
                return Ok(());
            }
            self.set_paused(&machines, false).await?;
            outcome.unwrap_or(Ok(()))?;
            if start.elapsed() >= patience {
                return Err(Error::new(
                    code::LOCK_NOT_AVAILABLE,
                    format!("a transaction has stayed open for {patience:?}, so nothing is paused"),
                )
                .hint("pg_stat_activity shows it. End it, or pass a longer --timeout."));
            }
            sleep(BETWEEN_ATTEMPTS).await;
        }
    }

    async fn await_quiet(&self, machines: &[Machine], barrier: i64, since: &str) -> Result<()> {
        let (fences, mut quiet_looks) = (Fences::default(), 0);
        while quiet_looks < QUIET_LOOKS {
            sleep(POLL).await;
            let roll = self.call_members(barrier, since).await?;
            let is_busy = async |machine: &Machine| {
                fences.raise(machine, &roll).await?;
                Ok::<bool, Error>(machine.control(CONTROL_LIMIT).await?.query_one_scalar(IS_BUSY, &[]).await?)
            };
            let is_quiet = roll.all_passed && !try_join_all(machines.iter().map(is_busy)).await?.contains(&true);
            quiet_looks = if is_quiet { quiet_looks + 1 } else { 0 };
        }
        Ok(())
    }

    /// For a change to the machines that was made at `since`. It evicts the proxies that have been silent from then on.
    pub(super) async fn call_members(&self, barrier: i64, since: &str) -> Result<Roll> {
        // Another change to the machines replaces the barrier with its own.
        let evict = "SELECT greatest(members_epoch, $2), keyway.evict_silent_proxies($1::text::timestamptz)::text FROM keyway.cluster";
        let barrier = self.home().await?.query_one(evict, &[&since, &barrier]).await?.try_get(0)?;
        Roll::call(self, barrier).await
    }
}
