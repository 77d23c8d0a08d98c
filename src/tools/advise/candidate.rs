//! A way to shard the table, and which ways are worth comparing.

use std::fmt;
use std::str::FromStr;

use super::demand::Use;
use super::design::Design;
use super::source::{Database, Sample, SourceTable};
use super::ties::Ties;
use crate::error::{Error, Result, code};

const MAX_COLUMNS: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    /// As SQL has them.
    pub columns: Vec<String>,
    pub by_range: bool,
}

/// Reads `member`, `day:range` or `branch,member:hash`.
impl FromStr for Candidate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (list, by_range) = match text.rsplit_once(':').filter(|(_, method)| !method.contains('"')) {
            Some((list, method)) if ["hash", "range"].contains(&method.trim()) => (list, method.trim() == "range"),
            Some(_) => return Err("the method is hash or range, as in day:range"),
            None => (text, false),
        };
        let columns: Vec<String> = list.split(',').map(|column| column.trim().to_owned()).collect();
        if columns.iter().any(String::is_empty) {
            Err("expected columns, as in branch,member")
        } else {
            Ok(Self { columns, by_range })
        }
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, close) = if self.columns.len() > 1 { ("(", ")") } else { ("", "") };
        write!(f, "{open}{}{close} by {}", self.columns.join(", "), if self.by_range { "range" } else { "hash" })
    }
}

impl Candidate {
    pub fn positions(&self, table: &SourceTable) -> Result<Vec<usize>> {
        self.columns.iter().map(|column| table.column(column)).collect()
    }
}

/// The part of the workload that compares a column with something.
fn filtering(uses: &[Use], column: usize) -> f64 {
    let filters = |own: &&Use| own.equated.contains(&column) || own.spans.iter().any(|span| span.column == column);
    uses.iter().filter(filters).map(|own| own.share).sum()
}

/// Those of the given candidates. With none given, those that the workload filters by, most used first,
/// those of the primary key and the foreign keys, and those that other tables share.
pub fn columns(given: &[Candidate], database: &Database, ties: &Ties, uses: &[Use]) -> Result<Vec<usize>> {
    let table = database.table();
    if !given.is_empty() {
        return Ok(given.iter().map(|candidate| candidate.positions(table)).collect::<Result<Vec<_>>>()?.concat());
    }
    let is_key = |column: &usize| {
        table.primary_key.contains(column)
            || Design::new(database, ties, *column, true).shards_others()
            || table.references.iter().flat_map(|reference| &reference.pairs).any(|(own, _)| own == column)
    };
    let usable = (0..table.columns.len()).filter(|&column| table.columns[column].is_scalar);
    let mut columns: Vec<usize> = usable.filter(|column| is_key(column) || filtering(uses, *column) > 0.0).collect();
    columns.sort_by(|&a, &b| filtering(uses, b).total_cmp(&filtering(uses, a)));
    columns.truncate(MAX_COLUMNS);
    if columns.is_empty() {
        let message = format!("no column of table {} suggests itself as a key", table.written);
        return Err(Error::new(code::WRONG_STATE, message).hint("Name some with --key, or another table with --table."));
    }
    Ok(columns)
}

/// Each column by hash, and by range if it is asked for in ranges. A column with very few values is also
/// tried with the most used one behind it.
pub fn propose(
    table: &SourceTable,
    columns: &[usize],
    uses: &[Use],
    sample: &Sample,
    machines: usize,
) -> Vec<Candidate> {
    let of = |columns: &[usize], by_range| Candidate {
        columns: columns.iter().map(|&at| table.columns[at].written.clone()).collect(),
        by_range,
    };
    let is_coarse = |column: &usize| sample.columns[column].sorted.len() < 10 * machines;
    let mut candidates = Vec::new();
    for column in columns {
        candidates.push(of(&[*column], false));
        if uses.iter().flat_map(|own| &own.spans).any(|span| span.column == *column) {
            candidates.push(of(&[*column], true));
        }
        if let Some(fine) = columns.iter().find(|own| !is_coarse(own)).filter(|_| is_coarse(column)) {
            candidates.push(of(&[*column, *fine], true));
        }
    }
    candidates
}
