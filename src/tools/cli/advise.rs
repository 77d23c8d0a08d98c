//! `keyway advise`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use crate::tools::advise::{self, Question, Report};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    question: Question,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with bars
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub async fn run(Options { question, json, html }: Options) -> Result<()> {
    let report = advise::answer(question).await?;
    crate::admin::print(&report, json, Report::render)?;
    html.map_or(Ok(()), |path| {
        std::fs::write(&path, report.page()).with_context(|| format!("cannot write {}", path.display()))
    })
}
