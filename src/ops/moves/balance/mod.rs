//! The balancer: measuring the shards, and planning the moves that even them out.

mod machines;
mod measure;
mod plan;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeMap;

use futures::future::try_join_all;
use serde::{Serialize, Serializer};

pub use self::machines::{adjust, check_drainable, check_isolable, finish_isolating, start_draining};
pub use self::measure::shard_bytes;
pub use self::watch::watch;
use super::Mover;
use crate::error::{Error, Result, code};
use crate::placement::ShardSet;

#[derive(Clone, Copy)]
pub enum Goal<'a> {
    /// Empty the draining machines, and bring the others within this part of their due.
    Even { by: Measure, threshold: f64 },
    /// Empty one machine, and move nothing else.
    Drain(&'a str),
    /// Leave a machine with this shard alone, and even out the others: by load, if that is known.
    Isolate { shard: usize, machine: &'a str },
}

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    /// The bytes of the shards' rows
    Size,
    /// The requests for the shards' keys in the last minute or so
    Load,
}

#[derive(Serialize)]
pub struct Plan {
    pub by: Measure,
    /// One for each source and target.
    pub moves: Vec<Transfer>,
    pub machines: Vec<Change>,
}

#[derive(Serialize)]
pub struct Transfer {
    pub source: String,
    pub target: String,
    #[serde(rename = "shard_list", serialize_with = "as_text")]
    pub set: ShardSet,
    pub shards: usize,
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct Change {
    pub name: String,
    pub weight: f64,
    pub draining: bool,
    /// It keeps its pinned shards, and takes no others.
    pub isolated: bool,
    pub before: Holding,
    pub after: Holding,
}

#[derive(Serialize)]
pub struct Holding {
    pub shards: usize,
    pub bytes: u64,
    /// Its part of what is being evened out, or of the shards if there is none of that.
    pub share: f64,
}

fn as_text<S: Serializer>(set: &ShardSet, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(set)
}

/// The moves that have yet to end. A plan made meanwhile would be out of date.
pub async fn unfinished(mover: &Mover) -> Result<Vec<i64>> {
    let query = "SELECT id FROM keyway.moves WHERE finished_at IS NULL ORDER BY id";
    Ok(mover.home().await?.query_scalar(query, &[]).await?)
}

pub async fn plan(mover: &Mover, goal: Goal<'_>) -> Result<Plan> {
    let mut members = mover.machines().await?;
    let leaving = "SELECT id FROM keyway.machine WHERE state = 'leaving'";
    let leaving: Vec<i32> = mover.home().await?.query_scalar(leaving, &[]).await?;
    members.retain(|member| !leaving.contains(&member.id));
    let sizes = try_join_all(members.iter().map(measure::shard_bytes)).await?;
    let changed =
        || Error::new(code::WRONG_STATE, "a machine was just added or removed").hint("Run the command again.");
    let home = mover.home().await?;
    let names: Vec<&str> = members.iter().map(|member| member.dialer.name.as_str()).collect();
    let (mut machines, mut isolated) = (Vec::new(), Vec::new());
    for (member, &own) in members.iter().zip(&names) {
        let query = "SELECT weight, state FROM keyway.machine WHERE id = $1";
        let row = home.query_opt(query, &[&member.id]).await?.ok_or_else(changed)?;
        let state = match goal {
            Goal::Drain(name) if name == own => "draining",
            Goal::Isolate { machine, .. } if machine == own => "isolated",
            _ => row.try_get(1)?,
        };
        machines.push(plan::Machine { weight: row.try_get(0)?, draining: state != "active" });
        isolated.push(state == "isolated");
    }
    let mut shards = Vec::new();
    for row in home.query("SELECT machine_id, pinned FROM keyway.shard ORDER BY number", &[]).await? {
        let (id, pinned): (i32, bool) = (row.try_get(0)?, row.try_get(1)?);
        let owner = members.iter().position(|member| member.id == id).ok_or_else(changed)?;
        let pinned = pinned || matches!(goal, Goal::Drain(name) if name != names[owner]);
        shards.push(plan::Shard { owner, bytes: sizes[owner].get(shards.len()).copied().unwrap_or(0), pinned });
    }
    let (loads, threshold) = match goal {
        Goal::Even { by: Measure::Size, threshold } => (None, threshold),
        Goal::Even { by: Measure::Load, threshold } => {
            let unknown = Error::new(code::WRONG_STATE, "the proxies have seen too few keyed requests to go by")
                .hint("Run this while they serve the usual traffic, with activity.track on.");
            (Some(measure::shard_loads(&home).await?.ok_or(unknown)?), threshold)
        }
        Goal::Drain(_) => (None, mover.config().rebalance.threshold),
        Goal::Isolate { .. } => (measure::shard_loads(&home).await?, mover.config().rebalance.threshold),
    };
    let mut wanted = shards.clone();
    wanted.iter_mut().zip(loads.iter().flatten()).for_each(|(shard, &load)| shard.bytes = load);
    if let Goal::Isolate { shard, machine } = goal {
        wanted[shard].owner = names.iter().position(|name| *name == machine).ok_or_else(changed)?;
        wanted[shard].pinned = true;
    }
    let owners = plan::owners(&machines, &wanted, threshold);
    let mut plan = Plan::new(&names, &machines, &shards, &owners, loads.as_deref());
    for (machine, isolated) in plan.machines.iter_mut().zip(isolated) {
        (machine.isolated, machine.draining) = (isolated, machine.draining && !isolated);
    }
    Ok(plan)
}

impl Plan {
    fn new(
        names: &[&str],
        machines: &[plan::Machine],
        shards: &[plan::Shard],
        owners: &[usize],
        loads: Option<&[u64]>,
    ) -> Self {
        let bytes = |list: &[usize]| list.iter().map(|&shard| shards[shard].bytes).sum::<u64>();
        let amount = |shard: usize| loads.map_or(shards[shard].bytes, |loads| loads[shard]);
        let mut pairs: BTreeMap<(usize, usize), Vec<usize>> = BTreeMap::new();
        for shard in (0..shards.len()).filter(|&shard| shards[shard].owner != owners[shard]) {
            pairs.entry((shards[shard].owner, owners[shard])).or_default().push(shard);
        }
        let moves = pairs.into_iter().map(|((source, target), list)| Transfer {
            source: names[source].into(),
            target: names[target].into(),
            shards: list.len(),
            bytes: bytes(&list),
            set: list.into_iter().collect(),
        });

        let total: u64 = (0..shards.len()).map(amount).sum();
        let holding = |holds: &dyn Fn(usize) -> bool| {
            let list: Vec<usize> = (0..shards.len()).filter(|&shard| holds(shard)).collect();
            let share = match total {
                0 => list.len() as f64 / shards.len() as f64,
                _ => list.iter().copied().map(amount).sum::<u64>() as f64 / total as f64,
            };
            Holding { shards: list.len(), bytes: bytes(&list), share }
        };
        let machines = machines.iter().enumerate().map(|(position, machine)| Change {
            name: names[position].into(),
            weight: machine.weight,
            draining: machine.draining,
            isolated: false,
            before: holding(&|shard| shards[shard].owner == position),
            after: holding(&|shard| owners[shard] == position),
        });
        let by = if loads.is_some() { Measure::Load } else { Measure::Size };
        Self { by, moves: moves.collect(), machines: machines.collect() }
    }

    /// Queues all the moves, or none.
    pub async fn record(&self, mover: &Mover) -> Result<Vec<i64>> {
        if self.moves.is_empty() {
            return Ok(Vec::new());
        }
        let wanted: Vec<_> =
            self.moves.iter().map(|transfer| (transfer.set.clone(), transfer.target.as_str())).collect();
        mover.record(&wanted).await
    }
}
