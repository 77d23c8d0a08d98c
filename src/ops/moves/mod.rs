//! Moving logical shards between live machines.
//!
//! A move is a row on home, and any process may drive it: the command that asked for it, or a proxy
//! once that command's lease has ended. `drive` has the steps in order.
//!
//! Until the switch the source alone owns the shards, and nothing on the target is worth keeping. So an
//! attempt that is cut short is never patched up: the next one deletes the target's copy and starts
//! over, and the replication slot can be a temporary one, which no crash leaves behind.

pub mod balance;
mod barrier;
mod check;
mod copy;
mod cutover;
mod drive;
mod follow;
pub mod hold;
mod home;
mod pausing;
mod remove;
mod tables;
mod turn;
mod work;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures::stream::{self, FuturesUnordered, StreamExt};
use serde_json::json;
use tokio::time::sleep;
use tokio_postgres::types::Type;
use tracing::debug;

use crate::catalog::{Lease, Machine, Members};
use crate::config::{Config, HOME};
use crate::error::{Error, Result, code};
use crate::placement::ShardSet;

const CONTROL_LIMIT: Duration = Duration::from_secs(10);
/// Well within the three seconds of a lease.
const RENEW_EVERY: Duration = Duration::from_millis(250);
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct Mover {
    config: ArcSwap<Config>,
    /// This process, among those that drive moves.
    name: String,
    members: Members,
    home: ArcSwap<Machine>,
}

impl Mover {
    pub async fn open(config: Arc<Config>) -> Result<Arc<Self>> {
        let (members, mut machines) = Members::open(&config).await?;
        let (name, home) = (format!("{:016x}", rand::random::<u64>()), machines.swap_remove(0));
        Ok(Arc::new(Self { config: ArcSwap::new(config), name, members, home: ArcSwap::from_pointee(home) }))
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.load_full()
    }

    pub fn set_config(&self, config: Arc<Config>) {
        self.config.store(config);
    }

    pub async fn home(&self) -> Result<Lease> {
        self.home.load_full().control(CONTROL_LIMIT).await
    }

    /// Home first.
    pub async fn machines(&self) -> Result<Vec<Machine>> {
        let list = async || self.members.list(&*self.home().await?).await;
        let machines = match list().await {
            Err(error) => {
                self.home.store(Arc::new(self.members.next_home(&self.home.load_full()).await?.ok_or(error)?));
                list().await?
            }
            listed => listed?,
        };
        self.home.store(Arc::new(machines[HOME].clone()));
        Ok(machines)
    }

    /// Checks, and queues one move for each source and target: all of them, or none. Shards that are
    /// where they are wanted are left out.
    pub async fn record(&self, wanted: &[(ShardSet, &str)]) -> Result<Vec<i64>> {
        self.queue(wanted, None).await
    }

    /// Queues the move that takes a finished one's shards back.
    pub async fn revert(&self, id: i64) -> Result<Vec<i64>> {
        let query = "SELECT state, source, shards, (SELECT min(number) FROM keyway.shard
                                                    WHERE number = ANY (shards) AND machine_id <> target_id)
                     FROM keyway.move WHERE id = $1";
        let row = self.home().await?.query_opt(query, &[&id]).await?.ok_or_else(|| {
            Error::new(code::INVALID_PARAMETER, format!("there is no move {id}")).hint("keyway move list shows them.")
        })?;
        let state: &str = row.try_get(0)?;
        if state != "done" {
            return Err(Error::new(code::WRONG_STATE, format!("move {id} is {state}, so there is nothing to revert"))
                .hint("Only a move that is done can be reverted; keyway move cancel stops one before that."));
        }
        if let Some(shard) = row.try_get::<_, Option<i32>>(3)? {
            return Err(Error::new(code::WRONG_STATE, format!("shard {shard} has moved again since move {id}"))
                .hint("Revert the later move first, or use keyway move --shards."));
        }
        match shard_set(row.try_get(2)?) {
            shards if shards.is_empty() => self.record_home(row.try_get(1)?).await,
            shards => self.queue(&[(shards, row.try_get(1)?)], Some(id)).await,
        }
    }

    async fn queue(&self, wanted: &[(ShardSet, &str)], reverts: Option<i64>) -> Result<Vec<i64>> {
        let machines = self.machines().await?;
        let owners = "SELECT ARRAY(SELECT machine_id FROM keyway.shard ORDER BY number)";
        let owners: Vec<i32> = self.home().await?.query_one_scalar(owners, &[]).await?;
        let mut pairs: BTreeMap<(i32, i32), Vec<usize>> = BTreeMap::new();
        for (shards, target) in wanted {
            let target = named(&machines, target)?.id;
            for (shard, &source) in owners.iter().enumerate().filter(|&(shard, _)| shards.contains(shard)) {
                if source != target {
                    pairs.entry((source, target)).or_default().push(shard);
                }
            }
        }
        let mut moves = Vec::new();
        for ((source, target), mut shards) in pairs {
            check::warn_of_consumers([with_id(&machines, source)?, with_id(&machines, target)?]).await?;
            check::pair(with_id(&machines, source)?, with_id(&machines, target)?, false).await?;
            shards.sort_unstable();
            moves.push(json!({"source_id": source, "target_id": target, "shards": shards}));
        }
        self.submit(&moves, reverts).await
    }

    async fn submit(&self, moves: &[serde_json::Value], reverts: Option<i64>) -> Result<Vec<i64>> {
        let (moves, rate) = (json!(moves).to_string(), self.config().moves.rate.map(|rate| rate as i64));
        let queue = "SELECT ARRAY(SELECT keyway.queue_moves($1::text::jsonb, $2, $3, $4))";
        Ok(self.home().await?.query_one_scalar(queue, &[&moves, &self.name, &rate, &reverts]).await?)
    }

    /// Drives these moves, or with `None` any that have lost their mover. Never returns.
    pub async fn supervise(&self, wanted: Option<&[i64]>) {
        let turns = stream::unfold(Duration::ZERO, async |pause| {
            sleep(pause).await;
            let taken = self.take(wanted).await.unwrap_or_else(|error| {
                debug!("cannot look for moves: {}", error.message());
                Vec::new()
            });
            let pause = if taken.is_empty() && wanted.is_none() { LOOK_EVERY } else { RENEW_EVERY };
            Some((taken, pause))
        });
        let (mut turns, mut drivers, mut driven) = (std::pin::pin!(turns), FuturesUnordered::new(), HashSet::new());
        loop {
            tokio::select! {
                Some(id) = drivers.next() => drop(driven.remove(&id)),
                Some(taken) = turns.next() => {
                    for id in taken.into_iter().filter(|&id| driven.insert(id)) {
                        drivers.push(async move {
                            drive::to_its_end(self, id).await;
                            id
                        });
                    }
                }
            }
        }
    }

    async fn take(&self, wanted: Option<&[i64]>) -> Result<Vec<i64>> {
        let per_machine = i32::try_from(self.config().moves.per_machine).unwrap_or(i32::MAX);
        let take = async || -> Result<Vec<i64>> {
            let values =
                [(&self.name as _, Type::TEXT), (&wanted as _, Type::INT8_ARRAY), (&per_machine as _, Type::INT4)];
            let take = "SELECT ARRAY(SELECT keyway.take_moves($1, $2, $3)) WHERE keyway.at_home()";
            Ok(self.home().await?.query_typed_one(take, &values).await?.try_get(0)?)
        };
        match take().await {
            Err(_) => self.machines().await.and(take().await),
            taken => taken,
        }
    }
}

fn shard_set(numbers: Vec<i32>) -> ShardSet {
    numbers.into_iter().map(|shard| shard as usize).collect()
}

fn named<'a>(machines: &'a [Machine], name: &str) -> Result<&'a Machine> {
    machines.iter().find(|machine| machine.dialer.name == name).ok_or_else(|| {
        let names: Vec<&str> = machines.iter().map(|machine| machine.dialer.name.as_str()).collect();
        Error::new(code::INVALID_PARAMETER, format!("there is no machine \"{name}\""))
            .hint(format!("The machines are {}.", names.join(", ")))
    })
}

fn with_id(machines: &[Machine], id: i32) -> Result<&Machine> {
    machines.iter().find(|machine| machine.id == id).ok_or_else(|| Error::internal(format!("there is no machine {id}")))
}
