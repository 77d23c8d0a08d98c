//! Keyway, a Postgres proxy that shards by key.

mod backend;
pub mod cli;
mod config;
mod dev;
mod error;
mod merge;
mod placement;
mod standins;
mod wire;
