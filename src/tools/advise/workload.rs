//! The statements that an application runs, and how often: from a file of SQL, a log, or `pg_stat_statements`.

use std::collections::HashMap;
use std::path::PathBuf;

use itertools::Itertools;
use tokio_postgres::Client;

use super::log;
use crate::error::{Error, Result, code};
use crate::sql::command::is_query;
use crate::sql::lex::{Kind, Lexer};
use crate::sql::shape::{self, Shape};
use crate::tools::input::{fault, read_text};

const MAX_SHAPES: usize = 20_000;
/// The heaviest shapes, which are all that is planned.
const KEPT_SHAPES: usize = 1000;
const MAX_EXAMPLES: usize = 200;
/// The statements that a file may hold besides queries and writes, and that are passed over.
const UTILITIES: &str = "abort alter analyze begin call close comment commit copy create deallocate declare discard do drop \
    end execute explain fetch grant listen lock notify prepare release reset revoke rollback savepoint set show start \
    truncate unlisten vacuum";

const FORMATS: &str = "In a file of SQL, end each statement with a semicolon. A log must be in English, and needs \
    log_statement = all or log_min_duration_statement = 0. JSON must be whole, or have one record to a line.";

/// The statements of one shape.
#[derive(Debug, PartialEq)]
pub struct Statement {
    /// At least one.
    pub examples: Vec<String>,
    pub weight: f64,
}

#[derive(Default)]
struct Tally {
    /// With how many have been seen.
    statements: Vec<(Statement, u64)>,
    by_shape: HashMap<Vec<u8>, usize>,
    shape: Shape,
}

impl Tally {
    /// Leaves out all but queries and writes.
    fn add(&mut self, sql: &str, weight: f64) {
        for sql in shape::statements(sql.as_bytes(), true).into_iter().map(|range| &sql[range]) {
            self.shape.scan(0, sql.as_bytes(), true);
            if !is_query(sql.as_bytes())
                || (self.by_shape.len() >= MAX_SHAPES && !self.by_shape.contains_key(&self.shape.key))
            {
                continue;
            }
            let place = *self.by_shape.entry(self.shape.key.clone()).or_insert_with(|| {
                self.statements.push((Statement { examples: Vec::new(), weight: 0.0 }, 0));
                self.statements.len() - 1
            });
            let (statement, seen) = &mut self.statements[place];
            (statement.weight, *seen) = (statement.weight + weight, *seen + 1);
            // An even sample of the whole log, and the same at every run.
            let chance = std::hash::BuildHasher::hash_one(&foldhash::quality::FixedState::default(), *seen) % *seen;
            match statement.examples.len() < MAX_EXAMPLES {
                true => statement.examples.push(sql.to_owned()),
                false => statement.examples.get_mut(chance as usize).into_iter().for_each(|own| sql.clone_into(own)),
            }
        }
    }

    fn finish(self) -> Vec<Statement> {
        let all = self.statements.into_iter().map(|(own, _)| own).filter(|own| own.weight > 0.0);
        all.sorted_by(|a, b| b.weight.total_cmp(&a.weight)).take(KEPT_SHAPES).collect()
    }
}

pub async fn read_statistics(client: &Client) -> Result<Vec<Statement>> {
    let hint = "Give a file of SQL or a Postgres log with --workload.";
    let schema =
        "SELECT extnamespace::regnamespace::text FROM pg_catalog.pg_extension WHERE extname = 'pg_stat_statements'";
    let missing =
        || Error::new(code::WRONG_STATE, "the database doesn't have the extension pg_stat_statements").hint(hint);
    let schema: String = client.query_opt(schema, &[]).await?.ok_or_else(missing)?.try_get(0)?;
    let query = format!(
        "SELECT query, calls::float8 FROM {schema}.pg_stat_statements
         WHERE dbid = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database()) AND query IS NOT NULL"
    );
    let mut tally = Tally::default();
    for row in client.query(&query, &[]).await.map_err(|cause| Error::from(cause).hint(hint))? {
        tally.add(row.try_get(0)?, row.try_get(1)?);
    }
    Ok(tally.finish())
}

/// Of the files together. One may have no statements, as a log that has just been rotated.
pub fn read_files(paths: &[PathBuf]) -> Result<Vec<Statement>> {
    let mut tally = Tally::default();
    for path in paths {
        parse(&read_text(path)?, &mut tally).map_err(|cause| fault(path, cause).hint(FORMATS))?;
    }
    match (tally.finish(), paths.first()) {
        (none, Some(path)) if none.is_empty() => Err(fault(path, "it has no queries or writes").hint(FORMATS)),
        (statements, _) => Ok(statements),
    }
}

fn parse(text: &str, tally: &mut Tally) -> Result<(), String> {
    let text = text.replace('\u{a0}', " ");
    let is_log = log::read(&text, |sql, count| tally.add(sql, count));
    if is_log || text.trim_start().starts_with(['{', '[']) { Ok(()) } else { parse_sql(&text, tally) }
}

/// A weight stands in a comment before its statement, inside it, or after it on its last line.
fn parse_sql(text: &str, tally: &mut Tally) -> Result<(), String> {
    let fault = |offset: usize, cause: &str| format!("line {}: {cause}", text[..offset].matches('\n').count() + 1);
    let statements = shape::statements(text.as_bytes(), true);
    let (mut start, mut unweighed, mut is_weighed) = (0, None, false);
    for (place, range) in statements.iter().enumerate() {
        let next = statements.get(place + 1).map_or(text.len(), |next| next.start);
        let semicolon = Lexer::new(&text.as_bytes()[range.end..next], true).next().map_or(0, |token| token.range().end);
        let after = range.end + semicolon;
        let end = text[after..next].find('\n').map_or(if next == text.len() { next } else { after }, |at| after + at);
        let (mut weights, mut gap) = (Vec::new(), start);
        for token in Lexer::new(&text.as_bytes()[start..end], true).map(Some).chain([None]) {
            if let Some(open) = token.filter(|token| token.kind == Kind::Unterminated) {
                return Err(fault(start + open.range().start, "a quote or comment is never closed"));
            }
            let comments = &text[gap..token.map_or(end, |token| start + token.range().start)];
            for line in comments.split_inclusive('\n') {
                weights.extend(weight_in(line).map_err(|cause| fault(gap, &cause))?);
                gap += line.len();
            }
            gap = token.map_or(end, |token| start + token.range().end);
        }
        if weights.len() > 1 {
            return Err(fault(range.start, "a statement has several weights; is a semicolon missing?"));
        }
        let sql = &text[range.clone()];
        let first_word = sql.split(|letter: char| !letter.is_ascii_alphabetic()).next().unwrap_or_default();
        if !is_query(sql.as_bytes()) && !UTILITIES.split(' ').any(|word| word.eq_ignore_ascii_case(first_word)) {
            return Err(fault(range.start, "expected a statement, or a comment that starts with --"));
        }
        is_weighed |= !weights.is_empty();
        unweighed = unweighed.or((weights.is_empty() && is_query(sql.as_bytes())).then_some(range.start));
        tally.add(sql, weights.pop().unwrap_or(1.0));
        start = end;
    }
    match unweighed.filter(|_| is_weighed) {
        Some(offset) => Err(fault(offset, "this statement has no weight, and others have")),
        None => Ok(()),
    }
}

/// Reads `weight: 45`, `weight=45%` or `weight 4.5` at the start of a comment.
fn weight_in(comment: &str) -> Result<Option<f64>, String> {
    let comment =
        comment.trim_start_matches(|letter: char| letter.is_whitespace() || "-/*".contains(letter)).to_lowercase();
    let Some(rest) = comment.strip_prefix("weight") else { return Ok(None) };
    let is_marked = rest.trim_start().starts_with([':', '=']);
    let word = rest.trim_start().trim_start_matches([':', '=']).split_whitespace().next().unwrap_or_default();
    match word.trim_end_matches(['%', '*', '/', ',', ';']).parse::<f64>() {
        Ok(weight) if (0.0..=1e15).contains(&weight) => Ok(Some(weight)),
        _ if is_marked || word.starts_with(|letter: char| letter.is_ascii_digit()) => {
            Err(format!("expected a weight such as 45 or 4.5, not \"{word}\""))
        }
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Vec<Statement>, String> {
        let mut tally = Tally::default();
        super::parse(&text.replace("\r\n", "\n").replace('\r', "\n"), &mut tally).map(|()| tally.finish())
    }

    fn read(text: &str) -> Vec<(String, f64)> {
        let one_line = |sql: &str| sql.split_whitespace().collect::<Vec<_>>().join(" ");
        parse(text).unwrap().into_iter().map(|own| (one_line(&own.examples[0]), own.weight)).collect()
    }

    fn expected(weights: [f64; 2]) -> Vec<(String, f64)> {
        ["SELECT a FROM t WHERE k = 1", "UPDATE t SET a = ';'"].map(String::from).into_iter().zip(weights).collect()
    }

    #[test]
    fn a_weight_belongs_to_the_statement_that_it_stands_by() {
        for text in [
            "-- weight: 3\nSELECT a FROM t WHERE k = 1;\n-- Weight = 1.5%\nUPDATE t SET a = ';';",
            "-- weights are per second\r\n\r\n/* weight 3 */ SELECT a\r\n  FROM t WHERE k = 1;\rBEGIN;\r--weight:1.5\rUPDATE t SET a = ';'",
            "SELECT a FROM t WHERE k = 1; -- weight: 3, by key\nUPDATE t SET a = ';'; -- weight: 1.5",
            "SELECT a FROM t WHERE k = 1; -- weight: 2\nUPDATE t SET a = ';' -- weight: 1.5\n;\nSELECT a FROM t WHERE k = 9 -- weight: 1\n",
        ] {
            assert_eq!(read(text), expected([3.0, 1.5]), "{text}");
        }
    }

    #[test]
    fn what_is_ambiguous_is_named_with_its_line() {
        for (text, complaint) in [
            ("-- weight: 4,5\nSELECT 1;", "line 1: expected a weight"),
            ("SELECT 1;\n\n-- weight: many\nSELECT 2;", "line 3: expected a weight"),
            ("-- weight: 1\nSELECT 1\n-- weight: 2\nSELECT 2;", "line 2: a statement has several weights"),
            ("-- weight: 1\nSELECT 1;\nSELECT 2;", "line 3: this statement has no weight"),
            ("SELECT 1;\n\u{2013} by member\nSELECT 2;", "line 2: expected a statement"),
            ("SELECT 1;\nSELECT 'a;\nSELECT 2;", "line 2: a quote"),
        ] {
            assert!(parse(text).unwrap_err().starts_with(complaint), "{text}: {:?}", parse(text));
        }
    }

    #[test]
    fn each_kind_of_log_gives_the_same() {
        let messages = [
            "statement: SELECT a -- all\nFROM t WHERE k = 1",
            "duration: 0.1 ms  parse s1: SELECT a FROM t WHERE k = 2",
            "duration: 0.2 ms  execute s1: SELECT a FROM t WHERE k = 2",
            "execute fetch from s1/p: SELECT a FROM t WHERE k = 2",
            "checkpoint starting: time",
            "statement: BEGIN; UPDATE t SET a = ';'",
        ];
        let stderr = messages
            .map(|own| format!("2026-01-02 03:04:05 UTC [7] app@shop LOG:  {}\r\n", own.replace('\n', "\r\n\t")));
        let csv = messages.map(|own| format!("2026-01-02 03:04:05 UTC,,,,,,,,,,,LOG,00000,\"{own}\",,\n"));
        let json = messages.map(|own| format!("{}\n", serde_json::json!({"error_severity": "LOG", "message": own})));
        let [stderr, csv, json] = [stderr, csv, json].map(|records| records.concat());
        let array =
            serde_json::to_string_pretty(&messages.map(|own| serde_json::json!({"record": {"message": own}}))).unwrap();
        let docker: String = stderr.lines().map(|line| format!("{}\n", serde_json::json!({"log": line}))).collect();
        let verbose = stderr.replace("LOG:  ", "LOG:  00000: ").replace("2026-01-02 03:04:05 UTC ", "");
        let mixed = format!("{}\n{csv}{stderr}{json}{}", &json[9..30], &json[..20]);
        let cut = [&stderr[5..], &csv[5..], &array[..array.len() - 1]];
        let whole = [&stderr, &csv, &json, &array, &docker, &verbose, &csv.replace(',', ";")];
        for (log, times) in whole.map(|own| &**own).into_iter().chain(cut).map(|own| (own, 1.0)).chain([(&*mixed, 3.0)])
        {
            let mut found = read(log);
            found[0].0 = found[0].0.replace("-- all ", "");
            assert_eq!(found, expected([2.0 * times, times]), "{log:?}");
        }
        let statistics = r#"[{"query": "SELECT a FROM t WHERE k = 1", "calls": 7}, {"query": "UPDATE t SET a = ';'", "calls": "2"}]"#;
        assert_eq!(read(statistics), expected([7.0, 2.0]));
    }
}
