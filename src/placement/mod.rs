//! Where a row lives: `key -> logical shard -> machine`, and what is known of each table.

pub mod hash;
mod key;
mod map;
mod samples;
pub mod schema;
mod scheme;
mod set;
mod span;
mod time;

pub use key::{Key, KeyKind, KeyValue};
pub use map::{MAX_MACHINES, MachineId, MachineSet, Shard, ShardMap};
pub use scheme::Scheme;
pub use set::{SHARDS, ShardSet};
pub use span::{Comparison, Span, Spans};
