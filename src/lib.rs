//! Keyway, a Postgres proxy that shards by key.

mod backend;
mod config;
mod error;
mod merge;
mod placement;
mod wire;
