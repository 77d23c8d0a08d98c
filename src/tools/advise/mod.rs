//! `keyway advise`: comparing ways to shard an existing database.
//!
//! `source` reads the schema and a sample, and `workload` the statements. For each [`Candidate`], `design`
//! decides what becomes of the other tables, `demand` asks the planner which keys each statement needs,
//! and `layout` places the sample and says which machines those keys reach. `rules` then tries the best one out.

mod candidate;
mod demand;
mod design;
mod layout;
mod log;
mod report;
mod rules;
mod score;
mod source;
mod ties;
mod workload;

use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::builder::RangedU64ValueParser;
use clap::value_parser;
pub use workload::read_files as read_workload;

use self::candidate::Candidate;
use self::report::Report;
use self::source::{Database, Sample};
use self::ties::Ties;
use crate::backend::Target;
use crate::config::MAX_MACHINES;
use crate::error::Result;

#[derive(clap::Args)]
pub struct Options {
    /// The existing database, as postgres://user:password@host:port/database; it is only read
    #[arg(long, value_name = "URL")]
    url: String,
    /// The table to shard [default: the largest]
    #[arg(long)]
    table: Option<String>,
    /// Files of SQL with weights, or Postgres logs, gzipped or not [default: pg_stat_statements]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    workload: Vec<PathBuf>,
    /// A key to compare, as in member, day:range or branch,member:range; repeat it [default: those that the workload suggests]
    #[arg(long = "key", value_name = "COLUMNS[:METHOD]")]
    keys: Vec<Candidate>,
    /// The column that tells which rows are recent [default: a serial one, else the first date or timestamp]
    #[arg(long, value_name = "COLUMN")]
    time_column: Option<String>,
    /// The size of the cluster
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = RangedU64ValueParser::<usize>::new().range(2..=MAX_MACHINES as u64))]
    machines: usize,
    /// About how many rows to read
    #[arg(long, value_name = "ROWS", default_value_t = 100_000, value_parser = value_parser!(u32).range(1000..=2_000_000))]
    sample: u32,
    /// Write the recommended rules to this file, for keyway import or keyway reshard
    #[arg(long, value_name = "FILE")]
    rules_file: Option<PathBuf>,
    /// Don't try the rules on a scratch copy of the schema
    #[arg(long)]
    no_trial: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with bars
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let report = advise(&options).await?;
    crate::admin::print(&report, options.json, Report::render)?;
    let write =
        |path: &Path, text| std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()));
    if let Some(path) = &options.rules_file {
        write(path, report.rules_file().context("there are no rules to write")?)?;
    }
    options.html.as_deref().map_or(Ok(()), |path| write(path, report.page()))
}

async fn advise(options: &Options) -> Result<Report> {
    // The URL is read here, since clap would show a bad one, password and all.
    let target: Target = options.url.parse()?;
    let from_file = workload::read_files(&options.workload)?;
    let client = target.connect().await?;
    client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL DateStyle = ISO").await?;
    // First, so that the statistics have none of this run's own queries.
    let statements = if from_file.is_empty() { workload::read_statistics(&client).await? } else { from_file };
    let database = Database::read(&client, options.table.as_deref()).await?;
    let (uses, skipped) = demand::analyze(&database, statements)?;
    let (table, machines) = (database.table(), options.machines);
    let time_column =
        options.time_column.as_deref().map(|name| table.column(name)).transpose()?.or(table.time_column());
    let ties = Ties::of_all(uses.iter().map(|own| &own.ties));
    let columns = candidate::columns(&options.keys, &database, &ties, &uses)?;
    let sampled = columns.iter().copied().chain(time_column).collect();
    let sample = Sample::take(&client, table, sampled, options.sample).await?;
    let candidates = match &options.keys[..] {
        [] => candidate::propose(table, &columns, &uses, &sample, machines),
        given => given.to_vec(),
    };
    let spans = demand::locate_spans(&client, table, &uses, &sample).await?;
    let study = score::Study { database: &database, uses: &uses, ties, spans, sample, time_column, machines };
    let scores = candidates.iter().map(|candidate| study.score(candidate)).collect::<Result<_>>()?;
    let mut report = Report::new(&study, scores, skipped);
    drop(client);
    match report.rules_mut() {
        None => {}
        Some(_) if options.no_trial => report.not_tried = Some("--no-trial was given.".to_owned()),
        // The comparison is of use without it.
        Some(rules) => match rules::try_out(&target, &database, &uses, rules).await {
            Ok(findings) => report.trial = Some(findings),
            Err(cause) => report.not_tried = Some(format!("{cause:#}")),
        },
    }
    Ok(report)
}
