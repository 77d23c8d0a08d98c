//! Holding whole tables in every proxy, so that their rules can change.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Mover;
use super::barrier::Fences;
use crate::error::{Error, Result, code};

/// Enough to evict a silent proxy, and less than the ten seconds after which a hold runs out.
const PATIENCE: Duration = Duration::from_secs(6);

pub struct Hold {
    pub barrier: i64,
    /// Qualified and quoted.
    pub tables: Vec<String>,
}

impl Hold {
    /// Returns once no statement on the tables is under way, or can start. A name with no schema is in `public`.
    pub async fn take(mover: &Mover, names: &[String]) -> Result<Self> {
        let hold = "SELECT keyway.hold_tables(array_agg(coalesce(keyway.find_table(name, '{public}'), name::regclass)))
                    FROM unnest($1::text[]) name";
        let barrier = mover.home().await?.query_one_scalar(hold, &[&names]).await?;
        let outcome = Self::pass(mover, barrier).await;
        if outcome.is_err() {
            let _ = Self::release(mover).await;
        }
        outcome
    }

    async fn pass(mover: &Mover, barrier: i64) -> Result<Self> {
        let (machines, fences) = (mover.machines().await?, Fences::default());
        let machines: Vec<_> = machines.iter().collect();
        let evicting = async {
            loop {
                let evict = "SELECT keyway.evict_silent_proxies(min(since)) FROM keyway.held_table HAVING count(*) > 0";
                mover.home().await?.batch_execute(evict).await?;
                sleep(Duration::from_millis(250)).await;
            }
        };
        let passing = async {
            tokio::select! { passed = fences.wait(mover, barrier, &machines) => passed, failed = evicting => failed }
        };
        timeout(PATIENCE, passing).await.map_err(|_| {
            Error::new(code::LOCK_NOT_AVAILABLE, format!("a transaction has stayed open for {PATIENCE:?}"))
                .hint("The view keyway.clients shows it.")
        })??;
        let list = "SELECT format('%I.%I', schema_name, table_name) FROM keyway.held_table h
                    JOIN keyway.user_relation t ON t.relation = h.relation WHERE barrier = $1 ORDER BY 1";
        Ok(Self { barrier, tables: mover.home().await?.query_scalar(list, &[&barrier]).await? })
    }

    /// After a failure. The proxies would do so too, a little later.
    pub async fn release(mover: &Mover) -> Result<()> {
        Ok(mover.home().await?.batch_execute("SELECT keyway.release_tables('0')").await?)
    }
}
