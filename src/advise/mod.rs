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

pub use candidate::Candidate;
pub use report::Report;
pub use workload::read_file as read_workload;

use self::source::{Database, Sample};
use crate::backend::Target;
use crate::error::Result;

pub struct Question {
    pub target: Target,
    /// The largest, if absent.
    pub table: Option<String>,
    /// `pg_stat_statements`, if absent.
    pub workload: Option<PathBuf>,
    /// Worked out from the workload and the schema, if empty.
    pub candidates: Vec<Candidate>,
    /// The column that tells which rows are recent.
    pub time_column: Option<String>,
    pub machines: usize,
    pub sample_rows: u32,
}

pub async fn answer(question: Question) -> Result<Report> {
    let from_file = question.workload.as_deref().map(workload::read_file).transpose()?;
    let client = question.target.connect().await?;
    client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL DateStyle = ISO").await?;
    let database = Database::read(&client).await?;
    let focus = database.choose(&client, question.table.as_deref()).await?;
    let statements = match from_file {
        Some(statements) => statements,
        None => workload::read_statistics(&client).await?,
    };
    let (uses, skipped) = demand::analyze(&database, focus, statements)?;
    let table = &database.tables[focus];
    let time_column =
        question.time_column.as_deref().map(|name| table.column(name)).transpose()?.or(table.time_column());
    let columns = candidate::columns(&question.candidates, &database, focus, &uses)?;
    let sample = Sample::take(&client, table, columns.iter().copied().chain(time_column), question.sample_rows).await?;
    let candidates = match question.candidates {
        given if given.is_empty() => candidate::propose(table, &columns, &uses, &sample, question.machines),
        given => given,
    };
    let spans = demand::locate_spans(&client, table, &uses, &sample).await?;
    let study = score::Study {
        database: &database,
        focus,
        uses: &uses,
        spans,
        sample,
        time_column,
        machines: question.machines,
    };
    let scores = candidates.iter().map(|candidate| study.score(candidate)).collect::<Result<_>>()?;
    Ok(Report::new(&study, scores, skipped))
}
