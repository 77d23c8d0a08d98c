//! `keyway bench`: the traffic of an online shop, aimed at a cluster or at plain Postgres.
//!
//! `shop` has the tables and the operations, and `load` runs them from many clients. Each client keeps a
//! ledger of what it was told about its writes, which `audit` compares with the rows at the end.

mod audit;
mod load;
mod page;
mod report;
mod shop;
mod workload;

use std::time::Duration;

use clap::value_parser;
pub use page::page;
pub use report::Report;
pub use shop::remove as drop_shop;
pub use workload::{Mix, Skew};

use crate::backend::Target;
use crate::config::parse_interval;
use crate::error::{Error, Result, code};

#[derive(clap::Args)]
pub struct Settings {
    /// Clients are dealt out among these, and one that loses its connection tries the next.
    #[arg(skip)]
    pub targets: Vec<Target>,
    /// How long to run
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_interval)]
    pub duration: Duration,
    /// Connections
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    pub clients: u16,
    /// Start this many operations a second, and count latency from when each was due [default: a closed loop]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000_000))]
    pub rate: Option<u32>,
    /// The shop's users; those that are missing are added first
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(2..))]
    pub users: u32,
    /// How requests fall on users: uniform, zipf[:EXPONENT], or hot[:PERCENT] for one with 15% of them
    #[arg(long, default_value = "uniform")]
    pub skew: Skew,
    /// The weight of each operation
    #[arg(long, default_value = "view=50,history=20,order=15,checkout=10,transfer=4,report=1")]
    pub mix: Mix,
    /// Fixes each client's requests
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,
    /// How long an operation may take before its client gives up and connects again
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_interval)]
    pub timeout: Duration,
}

/// `stop` ends the load early. The writes are checked all the same.
pub async fn run(settings: Settings, stop: impl Future<Output = ()>) -> Result<Report> {
    let (settings, mut stop) = (std::sync::Arc::new(settings), std::pin::pin!(stop));
    let is_sharded = tokio::select! {
        is_sharded = shop::set_up(&settings.targets[0], settings.users) => is_sharded?,
        () = &mut stop => return Err(Error::new(code::CANCELED, "stopped before the load began")),
    };
    let run = load::run(&settings, is_sharded, stop).await?;
    let audit = audit::check(&settings.targets, run.id, &run.ledgers).await;
    Ok(Report::new(&settings, &run, audit))
}
