//! The lookup table from logical shard to machine.

use super::{SHARDS, ShardSet};
use crate::error::{Error, Result};

pub const MAX_MACHINES: usize = 128;

/// A machine's position in the snapshot's list, which it keeps for as long as the proxy runs.
pub type MachineId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shard(u16);

impl Shard {
    /// That of every key with a null. Stored rows depend on it.
    pub const OF_NULLS: Self = Self(0);

    pub(super) fn from_hash(hash: u64) -> Self {
        Self((hash % SHARDS as u64) as u16)
    }

    pub fn new(number: usize) -> Option<Self> {
        (number < SHARDS).then_some(Self(number as u16))
    }

    pub fn number(self) -> usize {
        usize::from(self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardMap {
    owners: Box<[u8]>,
    machines: MachineSet,
    owning: MachineSet,
    /// The machine that has the catalog and the plain tables.
    pub home: MachineId,
}

impl ShardMap {
    /// Equal, contiguous runs of shards: the map of a new cluster.
    pub fn even(machines: usize) -> Result<Self> {
        Self::new((0..SHARDS).map(|shard| shard * machines / SHARDS), machines)
    }

    pub fn new(owners: impl IntoIterator<Item = MachineId>, machines: usize) -> Result<Self> {
        let known = |owner: &MachineId| *owner < machines;
        let owners: Box<[u8]> = owners.into_iter().take_while(known).map(|owner| owner as u8).collect();
        if owners.len() != SHARDS || machines > MAX_MACHINES {
            return Err(Error::internal("the shard map doesn't give every shard a known machine"));
        }
        let owning = owners.iter().map(|&owner| MachineId::from(owner)).collect();
        Ok(Self { owners, machines: (0..machines).collect(), owning, home: 0 })
    }

    /// Leaves out machines that own nothing, and take no more statements.
    pub fn without(self, gone: MachineSet) -> Self {
        Self { machines: self.machines.minus(gone), ..self }
    }

    pub fn shards_of(&self, machine: MachineId) -> ShardSet {
        self.owners().enumerate().filter(|(_, owner)| *owner == machine).map(|(shard, _)| shard).collect()
    }

    pub fn owner(&self, shard: Shard) -> MachineId {
        MachineId::from(self.owners[shard.number()])
    }

    /// Each shard's owner, in shard order.
    pub fn owners(&self) -> impl Iterator<Item = MachineId> + '_ {
        self.owners.iter().map(|&owner| MachineId::from(owner))
    }

    /// Those that have shards, and so may have a sharded table's rows.
    pub fn owning(&self) -> MachineSet {
        self.owning
    }

    pub fn machines(&self) -> MachineSet {
        self.machines
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MachineSet(u128);

impl MachineSet {
    pub const EMPTY: Self = Self(0);

    pub fn only(machine: MachineId) -> Self {
        Self(1 << machine)
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn minus(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn contains(self, machine: MachineId) -> bool {
        self.0 >> machine & 1 == 1
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The position of a member among the members.
    pub fn rank(self, machine: MachineId) -> usize {
        (self.0 & ((1 << machine) - 1)).count_ones() as usize
    }

    /// Where no machine has the rows, any can say so.
    pub fn or(self, fallback: MachineId) -> Self {
        if self.is_empty() { Self::only(fallback) } else { self }
    }

    pub fn first(self) -> Option<MachineId> {
        self.iter().next()
    }

    /// In machine order.
    pub fn iter(mut self) -> impl Iterator<Item = MachineId> {
        std::iter::from_fn(move || {
            let next = (self.0 != 0).then(|| self.0.trailing_zeros() as MachineId);
            self.0 &= self.0.wrapping_sub(1);
            next
        })
    }
}

impl FromIterator<MachineId> for MachineSet {
    fn from_iter<I: IntoIterator<Item = MachineId>>(machines: I) -> Self {
        machines.into_iter().map(Self::only).fold(Self::EMPTY, Self::union)
    }
}
