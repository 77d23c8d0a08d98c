//! The mover's side of the barrier.
//!
//! A live proxy says when it has finished the work that a barrier waits for. A silent one is evicted
//! on home and then *fenced* on the machines: they end its connections, and admit new ones only under
//! an epoch that tells the proxy of its eviction. So while all proxies answer, no machine is asked.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_postgres::types::Type;

use super::Mover;
use crate::catalog::Machine;
use crate::error::Result;

const FENCE_LIMIT: Duration = Duration::from_secs(5);

/// Who was waited for at one moment.
pub struct Roll {
    pub all_passed: bool,
    fence_epoch: i64,
    live: Vec<String>,
}

impl Roll {
    pub async fn call(mover: &Mover, barrier: i64) -> Result<Self> {
        let query = "SELECT NOT EXISTS (SELECT FROM keyway.proxy WHERE $1 <> ALL (passed)), fence_epoch,
                            ARRAY(SELECT name FROM keyway.proxy) FROM keyway.cluster";
        let row = mover.home().await?.query_typed_one(query, &[(&barrier, Type::INT8)]).await?;
        Ok(Self { all_passed: row.try_get(0)?, fence_epoch: row.try_get(1)?, live: row.try_get(2)? })
    }
}

/// The latest eviction that each machine is known to have carried out.
#[derive(Default)]
pub struct Fences(Mutex<HashMap<i32, i64>>);

impl Fences {
    /// Returns once every proxy has passed the barrier, or can no longer reach these machines.
    pub async fn wait(&self, mover: &Mover, barrier: i64, machines: &[&Machine]) -> Result<()> {
        let start = Instant::now();
        loop {
            let roll = Roll::call(mover, barrier).await?;
            if roll.all_passed {
                return try_join_all(machines.iter().map(|machine| self.raise(machine, &roll))).await.map(drop);
            }
            sleep((start.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(100))).await;
        }
    }

    pub async fn raise(&self, machine: &Machine, roll: &Roll) -> Result<()> {
        if self.0.lock().get(&machine.id).copied().unwrap_or(0) >= roll.fence_epoch {
            return Ok(());
        }
        let client = machine.control(FENCE_LIMIT).await?;
        // Admission share-locks this row, so a connection is either refused, or listed by the next query.
        let require =
            "WITH raised AS (UPDATE keyway.epoch SET required = $1 WHERE required < $1) SELECT keyway.commit_durably()";
        client.query(require, &[&roll.fence_epoch]).await?;
        while client.query_one("SELECT keyway.end_evicted($1) > 0", &[&roll.live]).await?.try_get(0)? {
            sleep(Duration::from_millis(2)).await;
        }
        self.0.lock().insert(machine.id, roll.fence_epoch);
        Ok(())
    }
}
