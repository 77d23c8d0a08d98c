//! The mover's side of the barrier.
//!
//! A live proxy says when it has finished the work that a barrier waits for. A silent one is evicted and fenced
//! (see `catalog::peers`). So while all proxies answer, no machine is asked.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_postgres::types::Type;

use super::Mover;
use crate::catalog::{Machine, fence};
use crate::error::Result;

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
        fence(machine, roll.fence_epoch, &roll.live).await?;
        self.0.lock().insert(machine.id, roll.fence_epoch);
        Ok(())
    }
}
