//! Adding a machine to every database, and removing it from every one.
//!
//! The first database gets a machine first and loses it last, so its list always has all that any other has. Either
//! command goes on from where it was cut short.

use std::sync::Arc;

use tracing::{info, warn};

use super::join::{self, Outcome, Request};
use super::moves::Mover;
use crate::catalog::databases::{self, Turn};
use crate::config::{Address, Config, HOME};
use crate::error::{Error, Result, field};

fn in_database(config: &Config, error: Error) -> Error {
    let message = format!("in database \"{}\": {}", config.database, error.message());
    if config.is_first { error } else { error.with(field::MESSAGE, message) }
}

pub async fn add(config: &Config, request: &Request) -> Result<Outcome> {
    let first = join::without_newcomer(config, request)?;
    let mut turn = Turn::take(&first).await?;
    turn.settle().await?;
    let mut outcome = join::add(&first, request).await?;
    let others = databases::others(&first).await?;
    if others.is_empty() {
        return Ok(outcome);
    }
    turn.reach_machines().await?;
    turn.require_every_machine()?;
    for other in others.iter().filter(|_| turn.covers(&request.name)) {
        info!("adding the machine to database {}", other.database);
        let address = Address { database: other.database.clone(), ..request.address.clone() };
        let request = Request { name: request.name.clone(), address, ..*request };
        let adding = async { join::add(&join::without_newcomer(other, &request)?, &request).await };
        if adding.await.map_err(|error| in_database(other, error))? == Outcome::Added {
            outcome = Outcome::Added;
        }
    }
    Ok(outcome)
}

pub async fn remove(first: &Config, name: &str) -> Result<()> {
    let turn = Turn::take(first).await?;
    // What the leaver keeps from being finished is finished once it has left.
    let _ = turn.settle().await;
    let mut movers = Vec::new();
    for config in databases::others(first).await?.into_iter().chain([first.clone()]) {
        let reading = async {
            let mover = Mover::open(Arc::new(config.clone())).await?;
            let owns = "SELECT shards > 0 FROM keyway.machines WHERE name = $1";
            let owns: Option<bool> = mover.home().await?.query_opt_scalar(owns, &[&name]).await?;
            Ok((owns, mover))
        };
        let (owns_shards, mover) = reading.await.map_err(|error| in_database(&config, error))?;
        if owns_shards.is_some() || config.is_first {
            movers.push((owns_shards == Some(true), mover));
        }
    }
    // One that will refuse does so before any has changed.
    movers.sort_by_key(|(owns_shards, _)| !owns_shards);
    for (_, mover) in movers {
        turn.confirm().await?;
        remove_from(&mover, name).await.map_err(|error| in_database(&mover.config(), error))?;
    }
    Ok(())
}

async fn remove_from(mover: &Mover, name: &str) -> Result<()> {
    let machines = mover.machines().await?;
    mover.remove_machine(name).await?;
    if let Some(removed) = machines.iter().find(|machine| machine.dialer.name == name)
        && let Err(error) = join::reclaim_share(&mover.config(), &machines[HOME], removed).await
    {
        warn!("the machine's share of the sequences will stay unused: {}", error.message());
    }
    Ok(())
}
