//! Keyway, a Postgres proxy that shards by key.

mod activity;
mod admin;
mod advise;
mod backend;
mod bench;
mod catalog;
pub mod cli;
mod cold;
mod config;
mod dev;
mod error;
mod exec;
mod import;
mod merge;
mod moves;
mod net;
mod pause;
mod placement;
mod plan;
mod replication;
mod server;
mod session;
mod sql;
mod txn;
mod wire;
