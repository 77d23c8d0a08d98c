//! `keyway reshard`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;

use super::{Scope, say};
use crate::backend::Target;
use crate::ops::import::reshard::{self, Request};
use crate::ops::moves::Mover;
use crate::sql::quote;

#[derive(Args)]
pub struct Options {
    /// Each table, with the key whose hash is to shard it, as in orders=user_id or loans=branch,member
    #[arg(required_unless_present = "abort", value_name = "TABLE[=KEY]")]
    tables: Vec<String>,
    /// Statements that give those tables any other rules, such as SELECT keyway.range_table(...)
    #[arg(long, value_name = "SQL")]
    rules: Option<String>,
    /// Remove what a run that was killed has left behind
    #[arg(long, conflicts_with_all = ["tables", "rules"])]
    abort: bool,
    /// A proxy, as an admin whose role is a superuser [default: the config file's proxy, as its first admin]
    #[arg(long, value_name = "URL")]
    proxy: Option<String>,
    #[command(flatten)]
    scope: Scope,
}

pub async fn run(Options { tables, rules, abort, proxy, scope }: Options) -> Result<()> {
    let config = Arc::new(scope.one().await?);
    let proxy = proxy.map_or_else(|| Target::of_config(&config), |url| url.parse())?;
    let call = |(table, key)| format!("keyway.shard_table({}, {})", quote::literal(table), quote::literal(key));
    // In one statement, since a foreign key may hold only once all have changed.
    let calls: Vec<String> = tables.iter().filter_map(|given| given.split_once('=')).map(call).collect();
    ensure!(
        abort || !calls.is_empty() || rules.is_some(),
        "no rule was given\nhint: Write TABLE=KEY, or pass --rules."
    );
    let rules = format!("SELECT {}; {}", calls.join(", "), rules.unwrap_or_default());
    let tables =
        tables.iter().map(|given| given.split_once('=').map_or(&**given, |(table, _)| table).to_owned()).collect();
    let (request, mover) = (Request { proxy, tables, rules, say: |line| drop(say(line)) }, Mover::open(config).await?);
    Ok(if abort { reshard::abort(&mover, &request).await } else { reshard::run(&mover, &request).await }?)
}
