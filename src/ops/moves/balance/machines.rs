//! What the balancer is told about a machine: its weight, its capacity, and whether it is draining.

use super::Mover;
use crate::error::{Error, Result, code};
use crate::ops::moves::{named, shard_set};
use crate::placement::ShardSet;

pub async fn check_drainable(mover: &Mover, name: &str) -> Result<()> {
    check_isolable(mover, name, &ShardSet::default()).await
}

/// Whether the machine could be left with nothing but these shards.
pub async fn check_isolable(mover: &Mover, name: &str, kept: &ShardSet) -> Result<()> {
    let id = named(&mover.machines().await?, name)?.id;
    let query = "SELECT ARRAY(SELECT number FROM keyway.shard WHERE machine_id = $1 AND pinned AND number <> ALL ($2)),
                        EXISTS (SELECT FROM keyway.machine WHERE id <> $1 AND state = 'active')";
    let row = mover.home().await?.query_one(query, &[&id, &kept.numbers()]).await?;
    let pinned = shard_set(row.try_get(0)?);
    if !row.try_get::<_, bool>(1)? {
        return Err(Error::new(code::WRONG_STATE, format!("no machine but \"{name}\" can take shards"))
            .hint("Add one first, or end another's draining with keyway machine set NAME --active."));
    }
    if !pinned.is_empty() {
        return Err(Error::new(code::WRONG_STATE, format!("machine \"{name}\" has pinned shards"))
            .hint(format!("Move them with keyway move, or run keyway rebalance unpin --shards {pinned}.")));
    }
    Ok(())
}

/// The cluster's lock orders this with the queueing of moves, so none to this machine comes later.
pub async fn start_draining(mover: &Mover, name: &str) -> Result<()> {
    let mark = "UPDATE keyway.machine SET state = 'draining' FROM keyway.lock_cluster() WHERE name = $1 AND state <> 'leaving'";
    mover.home().await?.execute(mark, &[&name]).await?;
    Ok(())
}

/// Once the moves are queued, since an isolated machine is refused new ones.
pub async fn finish_isolating(mover: &Mover, name: &str, shards: &ShardSet) -> Result<()> {
    let mark = "WITH pinned AS (UPDATE keyway.shard SET pinned = true WHERE number = ANY ($2))
                UPDATE keyway.machine SET state = 'isolated' FROM keyway.lock_cluster() WHERE name = $1 AND state <> 'leaving'";
    mover.home().await?.execute(mark, &[&name, &shards.numbers()]).await?;
    Ok(())
}

/// Changes what is given, and returns the machine's state.
pub async fn adjust(
    mover: &Mover,
    name: &str,
    weight: Option<f64>,
    capacity: Option<Option<i64>>,
    active: bool,
) -> Result<String> {
    let id = named(&mover.machines().await?, name)?.id;
    let change = "UPDATE keyway.machine
                  SET weight = coalesce($2, weight), capacity = CASE WHEN $3 THEN $4 ELSE capacity END,
                      state = CASE WHEN $5 THEN 'active' ELSE state END
                  WHERE id = $1 AND state <> 'leaving' RETURNING state";
    let home = mover.home().await?;
    match home.query_opt(change, &[&id, &weight, &capacity.is_some(), &capacity.flatten(), &active]).await? {
        Some(row) => Ok(row.try_get(0)?),
        None => Err(Error::new(code::WRONG_STATE, format!("machine \"{name}\" is being removed"))
            .hint(format!("Finish that with keyway machine remove {name}."))),
    }
}
