//! A partitioned table's description has what its partitions bring to it, such as their triggers. Partitions that bring the same
//! are *alike*, and any one of them can stand for the rest. So a new partition needn't have thousands of siblings read again.

use serde::Deserialize;

/// Fewer are quickly read.
const MIN_PARTITIONS_PER_SAMPLE: usize = 8;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
pub struct Partition {
    parent: u32,
    /// A hash of what it brings to its parent.
    likeness: i64,
}

/// The argument for `keyway.reach_of_writes`, as an array's text: for each set of alike partitions, their parent's OID,
/// and their own lowest and highest. One of the two is usually left when old partitions are dropped.
pub fn samples(partitions: impl Iterator<Item = (u32, Partition)>) -> String {
    let mut sets = foldhash::HashMap::<Partition, (u32, u32, usize)>::default();
    for (oid, partition) in partitions {
        let (lowest, highest, count) = sets.entry(partition).or_insert((oid, oid, 0));
        (*lowest, *highest, *count) = (oid.min(*lowest), oid.max(*highest), *count + 1);
    }
    let mut parents = foldhash::HashMap::<u32, (usize, usize)>::default();
    for (partition, (.., count)) in &sets {
        let (samples, partitions) = parents.entry(partition.parent).or_default();
        (*samples, *partitions) = (*samples + 1, *partitions + count);
    }
    parents.retain(|_, (samples, partitions)| *partitions >= *samples * MIN_PARTITIONS_PER_SAMPLE);
    let rows = sets.iter().filter(|(partition, _)| parents.contains_key(&partition.parent));
    let rows = rows.map(|(partition, (lowest, highest, _))| format!("{{{},{lowest},{highest}}}", partition.parent));
    format!("{{{}}}", rows.collect::<Vec<_>>().join(","))
}
