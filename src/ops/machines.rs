//! Adding a machine to every database, giving it a new address, and removing it.
//!
//! The first database gets a machine first and loses it last, so its list always has all that any other has. Either
//! command goes on from where it was cut short.

use std::sync::Arc;

use tracing::{info, warn};

use super::join::{self, Outcome, Request};
use super::moves::Mover;
use crate::backend::{Dialer, HomeMarks};
use crate::catalog::databases::{self, Turn};
use crate::catalog::{CONTROL_LIMIT, Identity, Link, Members, post_signs, preflight, read_marks};
use crate::config::{self, Address, Config, HOME};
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

/// For a machine whose server has moved, or has other replicas. It must be the same database.
pub async fn set_address(first: &Config, name: &str, address: &Address) -> Result<()> {
    let first = set_address_in(first, name, address).await?;
    for other in databases::others(&first).await? {
        let address = Address { database: other.database.clone(), ..address.clone() };
        if other.machines.iter().any(|machine| machine.name == name) {
            set_address_in(&other, name, &address).await.map_err(|error| in_database(&other, error))?;
        }
    }
    Ok(())
}

/// Gives the settings with the new address.
async fn set_address_in(config: &Config, name: &str, address: &Address) -> Result<Config> {
    let dialer = Dialer::of_machine(name, address, config)?;
    let link = Link::open(&dialer, &config.control, CONTROL_LIMIT).await?;
    let unfit = |problem: &str| {
        preflight::unfit(name, problem, "Check the URL. To replace a machine, add another and drain this one.")
    };
    let identity = Identity::read(name, &link)
        .await?
        .ok_or_else(|| unfit("is not the database at that URL, which has no catalog"))?;
    let mut moved = config.clone();
    let listed = moved.machines.extract_if(.., |machine| machine.name == name).next();
    moved.machines.insert(
        if identity.is_home { HOME } else { moved.machines.len() },
        config::Machine { name: name.to_owned(), address: address.clone() },
    );
    let found = match identity.is_home {
        true => None,
        false => Some(Members::inspect(&moved).await?.1[HOME].connect(CONTROL_LIMIT).await?),
    };
    let home = found.as_ref().unwrap_or(&link);
    let cluster: String = home.query_one_scalar("SELECT cluster FROM keyway.identity", &[]).await?;
    if identity.cluster != cluster || identity.machine_name != name {
        return Err(identity.mismatch(name));
    }
    let stored: String =
        home.query_one_scalar("SELECT address FROM keyway.machine WHERE id = $1", &[&identity.machine_id]).await?;
    let former: Vec<Address> = listed
        .map(|own| own.address)
        .into_iter()
        .chain(stored.parse())
        .filter(|own| !own.is_same_place(address))
        .collect();
    // A copy would lack what the original goes on being given.
    let run = "SELECT concat_ws(' ', system_identifier, pg_postmaster_start_time(), current_database()) FROM pg_control_system() WHERE NOT pg_is_in_recovery()";
    let wanted: Option<String> = link.query_opt_scalar(run, &[]).await?;
    let wanted = wanted.ok_or_else(|| unfit("would be a replica, which takes no writes"))?;
    for old in &former {
        if let Ok(there) = Link::open(&Dialer::of_machine(name, old, config)?, &config.control, CONTROL_LIMIT).await
            && Identity::read(name, &there).await?.is_some_and(|own| own.cluster == cluster && own.machine_name == name)
            && there.query_opt_scalar::<String, _>(run, &[]).await?.is_some_and(|own| own != wanted)
        {
            let problem = format!("is still running at {}, and the new URL leads to a copy of it", old.host_list());
            return Err(preflight::unfit(
                name,
                &problem,
                "Stop the old server first, once the new one has all of its changes.",
            ));
        }
    }
    if identity.is_home {
        let HomeMarks { marks, progress } = read_marks(&link, &dialer).await?;
        for other in &Members::inspect(&moved).await?.1[1..] {
            let (name, link) = (&other.dialer.name, Link::open(&other.dialer, &config.control, CONTROL_LIMIT).await?);
            if let Some(stranger) = Identity::read(name, &link).await?.filter(|own| own.cluster != cluster) {
                return Err(stranger.mismatch(name));
            }
            link.execute("SELECT keyway.expect_home($1, $2)", &[&marks, &progress]).await?;
        }
    }
    let former: Vec<String> = former.iter().map(Address::to_string).collect();
    home.execute("SELECT keyway.set_address($1, $2, $3)", &[&identity.machine_id, &address.to_string(), &former])
        .await?;
    if identity.is_home {
        let (_, machines) = Members::inspect(&moved).await?;
        post_signs(&machines[HOME], &machines).await?;
    }
    Ok(moved)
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
