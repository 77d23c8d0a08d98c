//! Forgetting a machine that owns no shards.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use tracing::warn;

use super::barrier::Fences;
use super::{CONTROL_LIMIT, Mover, named};
use crate::catalog::{self, Machine};
use crate::error::{Error, Result, code};
use crate::replication::publisher::slots;
use crate::txn::recovery;

const POLL: Duration = Duration::from_millis(50);
/// Longer than recovery takes.
const SETTLE_LIMIT: Duration = Duration::from_secs(15);

impl Mover {
    /// Safe to run again if it is cut short. The machine may be down.
    pub async fn remove_machine(&self, name: &str) -> Result<()> {
        let machines = self.machines().await?;
        let leaver = named(&machines, name)?;
        let retire = "SELECT keyway.retire_machine($1), clock_timestamp()::text";
        let row = self.home().await?.query_one(retire, &[&leaver.id]).await?;
        let (barrier, since): (i64, &str) = (row.try_get(0)?, row.try_get(1)?);
        loop {
            let roll = self.call_members(barrier, since).await?;
            if roll.all_passed {
                unless_down(name, Fences::default().raise(leaver, &roll).await)?;
                break;
            }
            sleep(POLL).await;
        }
        self.await_settled(leaver, &machines).await?;
        slots::await_consumers(&self.home.load_full(), leaver).await?;
        let refuse_all = async {
            let client = leaver.control(CONTROL_LIMIT).await?;
            Ok(client.batch_execute(&format!("UPDATE keyway.epoch SET required = {}", i64::MAX)).await?)
        };
        unless_down(name, refuse_all.await)?;
        self.home().await?.query("SELECT keyway.forget_machine($1)", &[&leaver.id]).await?;
        unless_down(
            name,
            async { slots::drop_all(&self.members.cluster, &*leaver.control(CONTROL_LIMIT).await?).await }.await,
        )
    }

    /// Recovery can't settle a commit that it has prepared, or decides, once it is forgotten.
    async fn await_settled(&self, leaver: &Machine, machines: &[Machine]) -> Result<()> {
        let start = Instant::now();
        for machine in machines {
            let is_leaver = machine.id == leaver.id;
            loop {
                let prepared = match recovery::in_doubt(&self.members.cluster, machine).await {
                    Err(error) if is_leaver && catalog::is_outage(&error) => break,
                    outcome => outcome?,
                };
                let Some(open) = prepared.iter().find(|open| is_leaver || open.id.decider == leaver.id) else { break };
                if start.elapsed() > SETTLE_LIMIT {
                    return Err(Error::new(code::WRONG_STATE, format!("transaction {} is still in doubt", open.name))
                        .hint("Start the machine and a proxy, which will settle it, and run this again."));
                }
                sleep(POLL).await;
            }
        }
        Ok(())
    }
}

fn unless_down(name: &str, outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if catalog::is_outage(&error) => {
            warn!(machine = name, "removing a machine that is down: {}", error.message());
            Ok(())
        }
        outcome => outcome,
    }
}
