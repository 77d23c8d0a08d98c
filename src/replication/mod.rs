//! What moves, imports and resharding share: copying rows, following the changes to them, and comparing the result.

mod checksum;
mod copy;
pub mod pgoutput;
pub mod stream;

pub use checksum::Checksum;
pub use copy::{CHUNK, CopyIn};
