//! The advice, as data, as text and as a page.

use itertools::Itertools;
use maud::html;
use serde::Serialize;

use super::demand::Skipped;
use super::score::{Score, Study};
use crate::admin::grid;
use crate::admin::html::{bar, cells, document, head};
use crate::ops::import::Findings;

/// The heaviest, in the text and on the page.
const SHOWN_STATEMENTS: usize = 12;
const HEADS: [&str; 7] =
    ["CANDIDATE", "MACHINES/QUERY", "VALUES", "NO KEY", "BUSIEST: ROWS", "REQUESTS", "RECENT ROWS"];
const UNAVAILABLE: &str = "* Shown for comparison: a key's columns are integers, text, uuids, dates or timestamps.";

#[derive(Serialize)]
pub struct Report {
    table: String,
    rows: u64,
    sampled_rows: usize,
    machines: usize,
    /// The column by which rows count as recent.
    time_column: Option<String>,
    statements: Vec<Statement>,
    /// Those that could not be read.
    skipped: Vec<Skipped>,
    /// The best first.
    candidates: Vec<Score>,
    recommended: Option<String>,
    /// What its rules did on a scratch copy of the schema, or else why they weren't tried.
    pub trial: Option<Findings>,
    pub not_tried: Option<String>,
}

#[derive(Serialize)]
struct Statement {
    text: String,
    share: f64,
}

impl Report {
    pub fn new(study: &Study<'_>, mut candidates: Vec<Score>, skipped: Vec<Skipped>) -> Self {
        candidates.sort_by(|a, b| a.cost().total_cmp(&b.cost()));
        // The rest only costs time. Too few values can't be mended.
        let is_coarse = |own: &&Score| own.warnings.iter().any(|warning| warning.kind == "few_values");
        let best = candidates.iter().filter(|own| own.available).min_by_key(is_coarse);
        let table = study.database.table();
        Self {
            table: table.written.clone(),
            rows: study.sample.table_rows as u64,
            sampled_rows: study.sample.rows,
            machines: study.machines,
            time_column: study.time_column.map(|column| table.columns[column].written.clone()),
            statements: study.uses.iter().map(|own| Statement { text: own.text.clone(), share: own.share }).collect(),
            skipped,
            recommended: best.map(|own| own.name.clone()),
            candidates,
            trial: None,
            not_tried: None,
        }
    }

    fn summary(&self) -> String {
        let Self { table, rows, sampled_rows, machines, .. } = self;
        let recent = self.time_column.as_ref().map(|column| format!(" Recent rows are the last 5% by {column}."));
        format!(
            "Table {table} on {machines} machines, by {sampled_rows} of its {rows} rows and {} kinds of statement. \
             The busiest machine is given against the mean.{}",
            self.statements.len(),
            recent.unwrap_or_default()
        )
    }

    fn label(place: usize, own: &Score) -> String {
        format!("{}. {}{}", place + 1, own.name, if own.available { "" } else { " *" })
    }

    fn rows(&self) -> impl Iterator<Item = [String; 7]> {
        self.candidates.iter().enumerate().map(|(place, own)| {
            [
                Self::label(place, own),
                format!("{:.2}", own.machines_per_query),
                own.distinct_values.to_string(),
                own.rows_without_key.to_string(),
                format!("{:.2}x", own.row_skew),
                format!("{:.2}x", own.request_skew),
                own.recent_share.map(|share| format!("{:.0}%", 100.0 * share)).unwrap_or_default(),
            ]
        })
    }

    /// Each statement's share, its machines under each candidate, and its text.
    fn statement_rows(&self) -> impl Iterator<Item = (String, Vec<String>, &str)> {
        self.statements.iter().enumerate().take(SHOWN_STATEMENTS).map(|(place, own)| {
            let machines =
                self.candidates.iter().map(|candidate| format!("{:.1}", candidate.machines_by_statement[place]));
            (format!("{:.1}%", 100.0 * own.share), machines.collect(), own.text.as_str())
        })
    }

    fn warnings(&self) -> impl Iterator<Item = [String; 2]> {
        let each = self.candidates.iter().enumerate();
        each.flat_map(|(place, own)| {
            own.warnings.iter().map(move |warning| [Self::label(place, own), warning.message.clone()])
        })
    }

    fn best(&self) -> Option<&Score> {
        self.candidates.iter().find(|own| Some(&own.name) == self.recommended.as_ref())
    }

    /// Those of the recommended key.
    pub fn rules_mut(&mut self) -> Option<&mut Vec<String>> {
        self.candidates.iter_mut().find(|own| Some(&own.name) == self.recommended.as_ref()).map(|own| &mut own.rules)
    }

    fn findings(&self) -> Option<String> {
        let tried = self
            .trial
            .as_ref()
            .map(|own| format!("The rules were tried on a scratch copy of the schema. {}", own.render()));
        tried.or(self.not_tried.as_ref().map(|cause| format!("The rules were not tried: {cause}")))
    }

    pub fn rules_file(&self) -> Option<String> {
        let best = self.best()?;
        let heading = format!(
            "For table {}: {}. Give this file to keyway import or keyway reshard, with --rules-file.",
            self.table, best.name
        );
        Some(super::rules::file(&heading, &best.rules, &self.findings()?))
    }

    fn verdict(&self) -> String {
        match self.best() {
            Some(best) => format!("Recommended: {}. Declare these rules before the tables are filled:", best.name),
            None => "None of these is a key that Keyway can shard by. Name others with --key.".to_owned(),
        }
    }

    fn footnote(&self) -> Option<&'static str> {
        self.candidates.iter().any(|own| !own.available).then_some(UNAVAILABLE)
    }

    pub fn render(&self) -> String {
        let columns = |cells: Vec<String>| cells.iter().map(|cell| format!("{cell:<5}")).collect::<String>();
        let numbers = columns((1..=self.candidates.len()).map(|number| format!("{number}.")).collect());
        let statements = self.statement_rows().map(|(share, machines, text)| {
            let cut = text.floor_char_boundary(90);
            [share, columns(machines), format!("{}{}", &text[..cut], if cut < text.len() { "..." } else { "" })]
        });
        let indented = |lines: &[String]| lines.iter().map(|line| format!("    {line}")).join("\n");
        let skipped = self.skipped.iter().take(SHOWN_STATEMENTS).map(|own| [own.statement.clone(), own.cause.clone()]);
        let sections = [
            Some(self.summary()),
            grid(HEADS, self.rows()),
            self.footnote().map(str::to_owned),
            grid(["SHARE", &numbers, "MACHINES FOR EACH STATEMENT"], statements),
            grid(["NOT READ", "CAUSE"], skipped),
            grid(["CANDIDATE", "WARNING"], self.warnings()),
            Some(self.verdict()),
            self.best().map(|best| indented(&best.rules)),
            self.findings(),
        ];
        sections.into_iter().flatten().join("\n\n")
    }

    pub fn page(&self) -> String {
        let machines = self.machines as f64;
        let body = html! {
            p { (self.summary()) }
            section {
                h2 { "Candidates" }
                table.tight {
                    (head(&[HEADS[0], HEADS[1], "", HEADS[2], HEADS[3], HEADS[4], "", HEADS[5], "", HEADS[6], ""]))
                    @for (row, own) in self.rows().zip(&self.candidates) {
                        tr {
                            (cells(&row[..2])) (bar(own.machines_per_query, machines))
                            (cells(&row[2..5])) (bar(own.row_skew, machines))
                            (cells(&row[5..6])) (bar(own.request_skew, machines))
                            (cells(&row[6..])) (bar(own.recent_share.unwrap_or(0.0), 1.0))
                        }
                    }
                }
                p.legend { "Shorter bars are better. " (self.footnote().unwrap_or_default()) }
            }
            section {
                h2 { (self.verdict()) }
                @if let Some(best) = self.best() {
                    pre { (best.rules.join("\n")) }
                    pre { (self.findings().unwrap_or_default()) }
                }
            }
            section {
                h2 { "Machines for each statement" }
                table {
                    tr { th { "STATEMENT" } th { "SHARE" } @for number in 1..=self.candidates.len() { th { (number) "." } } }
                    @for (share, machines, text) in self.statement_rows() { tr { td { (text) } td { (share) } (cells(&machines)) } }
                }
                @for own in &self.skipped { p.bad { "Not read: " (own.statement) ": " (own.cause) } }
            }
            @if self.warnings().next().is_some() {
                section { h2 { "Warnings" } table { @for row in self.warnings() { tr { (cells(&row)) } } } }
            }
        };
        document("keyway advise", None, &body)
    }
}
