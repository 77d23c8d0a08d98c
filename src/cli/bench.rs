//! `keyway bench`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, value_parser};

use super::{Common, stop_signal};
use crate::backend::Target;
use crate::bench::{self, Mix, Report, Settings, Skew};
use crate::config::Interval;

#[derive(Args)]
pub struct Options {
    /// A proxy or a Postgres server, as postgres://user:password@host:port/database; repeat it to spread
    /// the clients [default: the config file's proxy, as its first admin]
    #[arg(long, value_name = "URL")]
    url: Vec<String>,
    /// How long to run
    #[arg(long, value_name = "TIME", default_value = "30s")]
    duration: Interval,
    /// Connections
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    clients: u16,
    /// Start this many operations a second, and count latency from when each was due [default: a closed loop]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000_000))]
    rate: Option<u32>,
    /// The shop's users; those that are missing are added first
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(2..))]
    users: u32,
    /// How requests fall on users: uniform, zipf[:EXPONENT], or hot[:PERCENT] for one with 15% of them
    #[arg(long, default_value = "uniform")]
    skew: Skew,
    /// The weight of each operation
    #[arg(long, default_value = "view=50,history=20,order=15,checkout=10,transfer=4,report=1")]
    mix: Mix,
    /// Fixes each client's requests
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// How long an operation may take before its client gives up and connects again
    #[arg(long, value_name = "TIME", default_value = "10s")]
    timeout: Interval,
    /// Also write a page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Run nothing, and drop the shop: schema keyway_bench and its rules
    #[arg(long)]
    drop: bool,
    #[command(flatten)]
    common: Common,
}

/// Gives whether every write was as its client was told.
pub async fn run(options: Options) -> Result<bool> {
    // The URLs are read here, since clap would show a bad one, password and all.
    let mut targets = options.url.iter().map(|url| url.parse()).collect::<Result<Vec<Target>, _>>()?;
    if targets.is_empty() {
        targets.push(Target::of_config(&options.common.config.load()?)?);
    }
    if options.drop {
        return Ok(bench::drop_shop(&targets[0]).await.map(|()| true)?);
    }
    let write_page = |text: &str| {
        let Some(path) = &options.html else { return Ok(()) };
        std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    // Better to fail now than after a long run.
    write_page("")?;
    let Options { users, clients, rate, skew, mix, seed, .. } = options;
    let [duration, timeout]: [Duration; 2] = [options.duration.0, options.timeout.0];
    let settings = Settings { targets, users, clients, duration, rate, skew, mix, seed, timeout };
    let report = bench::run(settings, stop_signal()?).await?;
    crate::admin::print(&report, options.common.json, Report::render)?;
    write_page(&bench::page(&report))?;
    Ok(report.check.has_passed())
}
