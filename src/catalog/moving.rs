//! The moves under way, as a proxy must know them.

use std::sync::Arc;

use serde::Deserialize;

use super::members::{Machine, Standing};
use crate::error::{Error, Result};
use crate::placement::{MachineId, MachineSet, SHARDS, ShardMap};

/// JSON for `Moves::new`, as seen by the proxy named in `$1`.
pub(super) const MOVES: &str = "json_build_object(
    'table_hold', (SELECT max(barrier) FROM keyway.held_table), 'reshard_epoch', reshard_epoch,
    'is_held', hold_until IS NOT NULL, 'members_epoch', members_epoch, 'first_epoch', (SELECT first_epoch FROM keyway.proxy WHERE name = $1),
    'moves', ARRAY(SELECT json_build_object('id', id, 'source', source_id, 'target', target_id, 'shards', shards,
                                            'phase', state, 'first_epoch', first_epoch, 'barrier', barrier)
                   FROM keyway.running_move ORDER BY id))::text";

#[derive(Deserialize)]
pub(super) struct Stored {
    table_hold: Option<i64>,
    reshard_epoch: i64,
    is_held: bool,
    members_epoch: i64,
    /// Absent if the proxy has been evicted.
    pub first_epoch: Option<i64>,
    moves: Vec<StoredMove>,
}

#[derive(Deserialize)]
struct StoredMove {
    id: i64,
    source: i32,
    target: i32,
    shards: Vec<usize>,
    phase: Phase,
    first_epoch: i64,
    barrier: i64,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// The mover waits for statements that don't know of the move.
    Preparing,
    /// It waits for the transactions that had used the shards by then, and holds no others.
    Draining,
    /// It waits for all that have used them, and no other may start to.
    #[serde(alias = "switching")]
    Holding,
    /// The map has flipped.
    Cleaning,
    /// It waits for no proxy.
    #[serde(other)]
    Working,
}

#[derive(Clone, Debug)]
pub struct Move {
    pub id: i64,
    pub source: MachineId,
    pub target: MachineId,
    /// It has no shards.
    pub is_of_home: bool,
    pub phase: Phase,
    pub first_epoch: i64,
    pub barrier: i64,
}

#[derive(Clone, Debug)]
pub struct Moves {
    pub running: Vec<Move>,
    /// Gives each shard that is yet to flip its move's position in `running`, and the others the
    /// position after the last. Routing by it tells which moves a statement touches.
    pub by_shard: ShardMap,
    /// A replication slot is being made.
    is_held: bool,
    /// The machines that may hold foreign rows.
    pub foreign: MachineSet,
    /// The machines that are being removed. Their barrier is `members_epoch`.
    pub leaving: MachineSet,
    /// Those that take no new statements. They have the same barrier.
    pub paused: MachineSet,
    pub members_epoch: i64,
    /// The barrier that waits for all older transactions, while tables are held for other rules.
    pub table_hold: Option<i64>,
    /// A statement that was routed under an older epoch has been passed over by a barrier.
    pub first_epoch: i64,
    /// The epoch at which this proxy last saw each shard change its owner.
    pub flipped_at: Arc<[i64]>,
    /// The epoch at which tables were last resharded.
    pub reshard_epoch: i64,
    /// The latest of all those.
    pub last_flip: i64,
}

impl Moves {
    pub(super) fn new(stored: Stored, machines: &[Machine], flipped_at: Arc<[i64]>) -> Result<Self> {
        let position = |id: i32| {
            let found = machines.iter().position(|machine| machine.id == id);
            found.ok_or_else(|| Error::internal("a move names no machine"))
        };
        let (mut owners, mut running, mut foreign) = (vec![stored.moves.len(); SHARDS], Vec::new(), MachineSet::EMPTY);
        for StoredMove { id, source, target, shards, phase, first_epoch, barrier } in stored.moves {
            let (source, target, is_of_home) = (position(source)?, position(target)?, shards.is_empty());
            for shard in shards.into_iter().filter(|&shard| shard < SHARDS && phase != Phase::Cleaning) {
                owners[shard] = running.len();
            }
            foreign = foreign.union(MachineSet::only(if phase == Phase::Cleaning { source } else { target }));
            running.push(Move { id, source, target, is_of_home, phase, first_epoch, barrier });
        }
        Ok(Self {
            by_shard: ShardMap::new(owners, running.len() + 1)?,
            running,
            foreign,
            is_held: stored.is_held,
            leaving: (0..machines.len()).filter(|&at| machines[at].standing == Standing::Leaving).collect(),
            paused: (0..machines.len()).filter(|&at| machines[at].is_paused).collect(),
            members_epoch: stored.members_epoch,
            table_hold: stored.table_hold,
            first_epoch: stored.first_epoch.unwrap_or(i64::MAX),
            last_flip: flipped_at.iter().copied().fold(stored.reshard_epoch, i64::max),
            reshard_epoch: stored.reshard_epoch,
            flipped_at,
        })
    }

    pub fn hold_all(&self) -> bool {
        self.is_held || self.running.iter().any(|own| own.is_of_home && own.phase == Phase::Holding)
    }

    /// Whether anyone may be waiting to hear from this proxy.
    pub fn are_watched(&self) -> bool {
        self.is_held
            || !self.running.is_empty()
            || !self.leaving.union(self.paused).is_empty()
            || self.table_hold.is_some()
    }
}
