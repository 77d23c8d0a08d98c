//! `keyway advise`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use clap::{Args, value_parser};

use crate::advise::{self, Candidate, Question, Report};
use crate::config::MAX_MACHINES;

#[derive(Args)]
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

pub async fn run(
    Options { url, table, workload, keys, time_column, machines, sample, json, html }: Options,
) -> Result<()> {
    // The URL is read here, since clap would show a bad one, password and all.
    let question = Question {
        target: url.parse()?,
        table,
        workload,
        candidates: keys,
        time_column,
        machines,
        sample_rows: sample,
    };
    let report = advise::answer(question).await?;
    crate::admin::print(&report, json, Report::render)?;
    html.map_or(Ok(()), |path| {
        std::fs::write(&path, report.page()).with_context(|| format!("cannot write {}", path.display()))
    })
}
