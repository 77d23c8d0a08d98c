//! What an operator does to a cluster: moves, imports and resharding, adding a machine, and checking it all.

pub mod import;
pub mod join;
pub mod machines;
pub mod moves;
mod queries;
pub mod verify;
