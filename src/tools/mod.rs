//! The command line, and the programs behind it that are not the proxy.

mod advise;
mod bench;
pub mod cli;
mod dev;
mod input;
