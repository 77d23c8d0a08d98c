//! Keyway, a Postgres proxy that shards by key.

mod admin;
mod backend;
mod catalog;
pub mod cli;
mod config;
mod dev;
mod error;
mod merge;
mod placement;
mod standins;
mod txn;
mod wire;
