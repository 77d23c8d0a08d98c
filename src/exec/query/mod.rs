//! Queries: SELECT, INSERT, UPDATE, DELETE and MERGE.

pub mod launch;
pub mod prepare;
pub mod read_batch;
pub mod render;
mod spread;
mod stand_ins;
pub mod steps;
