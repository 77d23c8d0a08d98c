//! `keyway advise`: comparing ways to shard one table of an existing database.
//!
//! `source` reads the schema and a sample, and `workload` the statements. For each [`Candidate`], `design`
//! decides what becomes of the other tables, `demand` asks the planner which keys each statement needs,
//! and `layout` places the sample and says which machines those keys reach.

mod candidate;
mod demand;
mod design;
mod layout;
mod report;
mod score;
mod source;
mod workload;

use std::path::PathBuf;

use anyhow::Context;
use clap::builder::RangedU64ValueParser;
use clap::value_parser;
pub use workload::read_file as read_workload;

use self::candidate::Candidate;
use self::report::Report;
use self::source::{Database, Sample};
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
    /// A file of SQL with weights, or a Postgres log [default: pg_stat_statements]
    #[arg(long, value_name = "FILE")]
    workload: Option<PathBuf>,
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
    let Some(path) = options.html else { return Ok(()) };
    std::fs::write(&path, report.page()).with_context(|| format!("cannot write {}", path.display()))
}

async fn advise(options: &Options) -> Result<Report> {
    // The URL is read here, since clap would show a bad one, password and all.
    let target: Target = options.url.parse()?;
    let from_file = options.workload.as_deref().map(workload::read_file).transpose()?;
    let client = target.connect().await?;
    client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL DateStyle = ISO").await?;
    let database = Database::read(&client, options.table.as_deref()).await?;
    let statements = match from_file {
        Some(statements) => statements,
        None => workload::read_statistics(&client).await?,
    };
    let (uses, skipped) = demand::analyze(&database, statements)?;
    let (table, machines) = (database.table(), options.machines);
    let time_column =
        options.time_column.as_deref().map(|name| table.column(name)).transpose()?.or(table.time_column());
    let columns = candidate::columns(&options.keys, table, &uses)?;
    let sampled = columns.iter().copied().chain(time_column).collect();
    let sample = Sample::take(&client, table, sampled, options.sample).await?;
    let candidates = match &options.keys[..] {
        [] => candidate::propose(table, &columns, &uses, &sample, machines),
        given => given.to_vec(),
    };
    let spans = demand::locate_spans(&client, table, &uses, &sample).await?;
    let study = score::Study { database: &database, uses: &uses, spans, sample, time_column, machines };
    let scores = candidates.iter().map(|candidate| study.score(candidate)).collect::<Result<_>>()?;
    Ok(Report::new(&study, scores, skipped))
}
