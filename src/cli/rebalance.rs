//! `keyway rebalance`.

use anyhow::{Result, bail};
use clap::Args;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    common: super::Common,
}

pub async fn run(options: Options) -> Result<()> {
    options.common.config.load()?;
    bail!("not implemented")
}
