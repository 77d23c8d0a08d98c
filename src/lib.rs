//! Keyway, a Postgres proxy that shards by key.

mod activity;
mod admin;
mod backend;
mod catalog;
mod cold;
mod config;
mod error;
mod exec;
mod merge;
mod net;
mod ops;
mod pause;
mod placement;
mod plan;
mod replication;
mod server;
mod session;
mod sql;
mod tools;
mod txn;
mod wire;

pub use tools::cli;
