//! `keyway import`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::{Scope, say, stop_signal};
use crate::ops::import::{self, Ending, Request};
use crate::tools::advise::read_workload;
use crate::tools::input::read_rules;

/// Of each shape of query.
const REPLAYED_EXAMPLES: usize = 20;

#[derive(Args)]
pub struct Options {
    /// The database to bring in, as its owner with the right to replicate: postgres://user:password@host:port/database
    #[arg(long, value_name = "URL")]
    from: String,
    /// A proxy, as the control role or a superuser [default: the config file's proxy, as the control role]
    #[arg(long, value_name = "URL")]
    to: Option<String>,
    /// Declare the rules in this file first, in whatever order it has them; keyway advise writes one
    #[arg(long, value_name = "FILE")]
    rules_file: Option<PathBuf>,
    /// List all that would be refused or costly, and change nothing; exit with 1 if anything is refused
    #[arg(long, conflicts_with = "abort")]
    dry_run: bool,
    /// Also run the reads in these files of SQL, or Postgres logs, on both sides
    #[arg(long, value_name = "FILE", num_args = 1..)]
    replay: Vec<PathBuf>,
    /// Once both sides agree, make the source read-only, end its sessions, and finish
    #[arg(long)]
    cutover: bool,
    /// After the cutover, keep the source up to date with the cluster, so that you can go back to it
    #[arg(long, requires = "cutover")]
    follow_back: bool,
    /// Once the application has stopped, bring a source that follows the cluster up to date, and make it writable
    #[arg(long, conflicts_with_all = ["cutover", "abort", "dry_run", "replay", "rules_file"])]
    go_back: bool,
    /// Give up, and remove what the import added to the source
    #[arg(long, conflicts_with_all = ["cutover", "replay"])]
    abort: bool,
    #[command(flatten)]
    scope: Scope,
}

pub async fn run(
    Options { from, to, rules_file, dry_run, replay, cutover, follow_back, go_back, abort, scope }: Options,
) -> Result<()> {
    // The URLs are read here, since clap would show a bad one, password and all.
    let cluster = match to {
        Some(url) => url.parse()?,
        None => scope.proxy().await?,
    };
    let rules = rules_file.as_deref().map(read_rules).transpose()?.unwrap_or_default();
    anyhow::ensure!(
        !rules.has_ddl,
        "an import's rules can't change constraints, indexes or defaults\nhint: Run those statements on the source first."
    );
    let (statements, examples) = (read_workload(&replay)?, if dry_run { 1 } else { REPLAYED_EXAMPLES });
    let reads = statements.into_iter().flat_map(|own| own.examples.into_iter().take(examples)).collect();
    let ending = match (cutover, abort) {
        _ if dry_run => Ending::DryRun,
        _ if go_back => Ending::GoBack,
        (true, _) => Ending::CutOver,
        (_, true) => Ending::Abort,
        _ => Ending::Never,
    };
    let find_pg_dump = crate::tools::dev::find_pg_dump;
    let request = Request {
        source: from.parse()?,
        cluster,
        ending,
        follows_back: follow_back,
        rules,
        reads,
        find_pg_dump,
        say: |line| drop(say(line)),
    };
    let stop = stop_signal()?;
    tokio::select! {
        outcome = import::run(&request) => Ok(outcome?),
        () = stop => {
            anyhow::ensure!(!dry_run && !go_back, "interrupted");
            let advice = "The source keeps its log until you run this again, or with --abort.";
            anyhow::ensure!(ending == Ending::Never, "stopped before the end, perhaps with the source read-only\nhint: {advice}");
            say(&format!("Stopped. {advice}"))
        }
    }
}
