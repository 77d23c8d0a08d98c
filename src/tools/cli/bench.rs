//! `keyway bench`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use super::{Common, stop_signal};
use crate::backend::Target;
use crate::tools::bench::{self, Report, Settings};

#[derive(Args)]
pub struct Options {
    /// A proxy or a Postgres server, as postgres://user:password@host:port/database; repeat it to spread
    /// the clients [default: the config file's proxy, as its first admin]
    #[arg(long, value_name = "URL")]
    url: Vec<String>,
    #[command(flatten)]
    settings: Settings,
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
        targets.push(Target::of_config(&options.common.scope.one().await?)?);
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
    let settings = Settings { targets, ..options.settings };
    let report = bench::run(settings, stop_signal()?).await?;
    crate::admin::print(&report, options.common.json, Report::render)?;
    write_page(&bench::page(&report))?;
    Ok(report.check.has_passed())
}
