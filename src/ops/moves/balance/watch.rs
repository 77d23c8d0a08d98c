//! Starting a rebalance when a machine fills up.

use std::time::Duration;

use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::{Goal, Measure, Mover, plan, unfinished};
use crate::config::HOME;
use crate::error::Result;

const POLL: Duration = Duration::from_secs(3);

/// Measuring reads the tables, and a machine may stay full whatever moves, so tries grow rarer.
const FIRST_REST: Duration = Duration::from_secs(30);
const LONGEST_REST: Duration = Duration::from_secs(1800);

const SIZE_LIMIT: Duration = Duration::from_secs(30);
const PLANNING_LIMIT: Duration = Duration::from_secs(1800);

/// Never returns.
pub async fn watch(mover: &Mover) {
    let mut rest = FIRST_REST;
    loop {
        sleep(POLL).await;
        let Some(start_at) = mover.config().rebalance.start_at else { continue };
        match full_machine(mover, start_at).await {
            Ok(Some(name)) => {
                if let Err(error) = start(mover, &name).await {
                    warn!(machine = name, "a machine is filling up, and a rebalance cannot start: {error}");
                }
                sleep(rest).await;
                rest = LONGEST_REST.min(rest * 2);
            }
            Ok(None) => rest = FIRST_REST,
            Err(error) => debug!("cannot tell how full the machines are: {}", error.message()),
        }
    }
}

async fn full_machine(mover: &Mover, start_at: f64) -> Result<Option<String>> {
    let query = "SELECT id, capacity FROM keyway.machine
                 WHERE capacity IS NOT NULL AND NOT EXISTS (SELECT FROM keyway.moves WHERE finished_at IS NULL)";
    let capacities = mover.home().await?.query(query, &[]).await?;
    if capacities.is_empty() {
        return Ok(None);
    }
    let machines = mover.machines().await?;
    for row in capacities {
        let (id, capacity): (i32, i64) = (row.try_get(0)?, row.try_get(1)?);
        let Some(machine) = machines.iter().find(|machine| machine.id == id) else { continue };
        let size =
            machine.control(SIZE_LIMIT).await?.query_one("SELECT pg_database_size(current_database())", &[]).await?;
        if size.try_get::<_, i64>(0)? as f64 > capacity as f64 * start_at {
            return Ok(Some(machine.dialer.name.clone()));
        }
    }
    Ok(None)
}

/// The lock lets one proxy plan at a time. It ends with its connection if that proxy dies.
async fn start(mover: &Mover, name: &str) -> Result<()> {
    let turn = mover.machines().await?[HOME].control(PLANNING_LIMIT).await?;
    if !turn.query_one("SELECT pg_try_advisory_lock(1801812343, 101)", &[]).await?.try_get::<_, bool>(0)? {
        return Ok(());
    }
    let planning = async {
        if unfinished(mover).await?.is_empty() {
            let plan =
                plan(mover, Goal::Even { by: Measure::Size, threshold: mover.config().rebalance.threshold }).await?;
            match plan.record(mover).await?.len() {
                0 => warn!(
                    machine = name,
                    "a machine is filling up, and the data is even; add a machine, or change weights"
                ),
                moves => info!(machine = name, moves, "a machine is filling up; started a rebalance"),
            }
        }
        Ok(())
    };
    let outcome = planning.await;
    turn.batch_execute("SELECT pg_advisory_unlock(1801812343, 101)").await?;
    outcome
}
