//! `keyway reshard`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;

use super::{Scope, say};
use crate::ops::import::reshard::{self, Request};
use crate::ops::import::{Original, Rules};
use crate::ops::moves::Mover;
use crate::sql::quote;
use crate::tools::dev::{find_pg_dump, with_scratch};
use crate::tools::input::read_rules;

#[derive(Args)]
pub struct Options {
    /// Each table, with the key whose hash is to shard it, as in orders=user_id or loans=branch,member
    #[arg(required_unless_present_any = ["abort", "rules", "rules_file"], value_name = "TABLE[=KEY]")]
    tables: Vec<String>,
    /// Statements that give those tables any other rules, such as SELECT keyway.range_table(...)
    #[arg(long, value_name = "SQL")]
    rules: Option<String>,
    /// A file of such statements, in any order; keyway advise writes one
    #[arg(long, value_name = "FILE", conflicts_with_all = ["tables", "rules"])]
    rules_file: Option<PathBuf>,
    /// List all that would be refused or costly, and change nothing; exit with 1 if anything is refused
    #[arg(long)]
    dry_run: bool,
    /// Remove what a run that was killed has left behind
    #[arg(long, conflicts_with_all = ["tables", "rules", "rules_file", "dry_run"])]
    abort: bool,
    /// A proxy, as the control role or a superuser [default: the config file's proxy, as the control role]
    #[arg(long, value_name = "URL")]
    proxy: Option<String>,
    #[command(flatten)]
    scope: Scope,
}

pub async fn run(Options { tables, rules, rules_file, dry_run, abort, proxy, scope }: Options) -> Result<()> {
    let config = Arc::new(scope.one().await?);
    let proxy = match proxy {
        Some(url) => url.parse()?,
        None => scope.proxy().await?,
    };
    let call = |(table, key)| format!("SELECT keyway.shard_table({}, {});", quote::literal(table), quote::literal(key));
    let calls: String = tables.iter().filter_map(|given| given.split_once('=')).map(call).collect();
    let given = calls + &rules.unwrap_or_default();
    let rules = rules_file.as_deref().map_or_else(|| Rules::parse(&given), read_rules)?;
    let named = tables.iter().map(|given| given.split_once('=').map_or(&**given, |(table, _)| table).to_owned());
    let tables = if tables.is_empty() { rules.tables() } else { named.collect() };
    ensure!(
        abort || !tables.is_empty() && (rules_file.is_some() || !given.is_empty()),
        "no rule was given\nhint: Write TABLE=KEY, or pass --rules or --rules-file."
    );
    let request = Request { proxy, tables, rules, say: |line| drop(say(line)) };
    if dry_run {
        return try_out(&request).await;
    }
    let mover = Mover::open(config).await?;
    Ok(if abort { reshard::abort(&mover, &request).await } else { reshard::run(&mover, &request).await }?)
}

/// On a scratch copy, since trying rules on the tables themselves would hold up their statements.
async fn try_out(Request { proxy, tables, rules, .. }: &Request) -> Result<()> {
    let mut original = Original::read(proxy, find_pg_dump).await?;
    let (major, roles, setup) = (original.major, original.roles.clone(), original.setup());
    if !rules.before.is_empty() {
        with_scratch(major, &roles, async |scratch| original.alter_on(scratch, &rules.before, find_pg_dump).await)
            .await?;
    }
    let mut findings =
        with_scratch(major, &setup, async |scratch| original.try_on(scratch, rules, &[], "public").await).await?;
    findings.obstacles.extend(original.published(tables).await?);
    say(&findings.render())?;
    Ok(findings.verdict()?)
}
