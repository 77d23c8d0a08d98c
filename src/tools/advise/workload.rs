//! The statements that an application runs, and how often: from a file of SQL, a log, or `pg_stat_statements`.

use std::collections::HashMap;
use std::path::Path;

use itertools::Itertools;
use tokio_postgres::Client;

use crate::error::{Error, Result, code};
use crate::sql::command::is_query;
use crate::sql::lex::{Kind, Lexer};
use crate::sql::shape::{self, Shape};

const MAX_FILE: u64 = 1 << 30;
const MAX_SHAPES: usize = 20_000;
/// The heaviest shapes, which are all that is planned.
const KEPT_SHAPES: usize = 1000;
const MAX_EXAMPLES: usize = 200;
/// The statements that a file may hold besides queries and writes, and that are passed over.
const UTILITIES: &str = "abort alter analyze begin call close comment commit copy create deallocate declare discard do drop \
    end execute explain fetch grant listen lock notify prepare release reset revoke rollback savepoint set show start \
    truncate unlisten vacuum";
/// In a csvlog record.
const MESSAGE_FIELD: usize = 13;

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

    /// For a line of Postgres's log, from where its level has ended.
    fn add_message(&mut self, message: &str) {
        let timed = message.strip_prefix("duration: ").and_then(|rest| rest.split_once(" ms  "));
        let message = timed.map_or(message, |(_, rest)| rest);
        let executed = message.strip_prefix("execute ").filter(|rest| !rest.starts_with("fetch from "));
        let sql = message.strip_prefix("statement: ").or(executed.and_then(|rest| Some(rest.split_once(": ")?.1)));
        sql.into_iter().for_each(|sql| self.add(sql, 1.0));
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

pub fn read_file(path: &Path) -> Result<Vec<Statement>> {
    let fault = |cause: String| Error::new(code::INVALID_PARAMETER, format!("{}: {cause}", path.display()));
    if std::fs::metadata(path).is_ok_and(|file| file.len() > MAX_FILE) {
        return Err(fault("it is larger than 1 GiB".into()).hint("Give a part of it, such as a busy hour."));
    }
    let bytes = std::fs::read(path).map_err(|cause| fault(cause.to_string()))?;
    let statements = parse(&encoding_rs::UTF_8.decode(&bytes).0).map_err(fault)?;
    if statements.is_empty() {
        return Err(fault("it has no queries or writes".into()).hint(
            "End each statement with a semicolon. A log needs log_statement = all, or log_min_duration_statement = 0.",
        ));
    }
    Ok(statements)
}

fn parse(text: &str) -> Result<Vec<Statement>, String> {
    let (text, mut tally) = (text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " "), Tally::default());
    let first = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    let is_logged = |line: &str| {
        line.split_once("LOG:  ")
            .is_some_and(|(prefix, _)| !prefix.contains(['\'', '$']) && !prefix.trim_start().starts_with("--"))
    };
    if first.starts_with('{') {
        let records = text.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        records.for_each(|record| tally.add_message(record["message"].as_str().unwrap_or_default()));
    } else if text.lines().take(1000).any(is_logged) {
        // A line that goes on from the last starts with a tab.
        for entry in text.replace("\n\t", "\r").lines() {
            entry.split_once("LOG:  ").into_iter().for_each(|(_, message)| tally.add_message(message));
        }
    } else if first.starts_with(|letter: char| letter.is_ascii_digit()) && text.contains(",LOG,") {
        let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(text.as_bytes());
        reader.records().flatten().for_each(|record| tally.add_message(record.get(MESSAGE_FIELD).unwrap_or_default()));
    } else {
        parse_sql(&text, &mut tally)?;
    }
    Ok(tally.finish())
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
        for log in [stderr, csv, json] {
            let mut found = read(&log.concat());
            found[0].0 = found[0].0.replace("-- all ", "");
            assert_eq!(found, expected([2.0, 1.0]), "{log:?}");
        }
    }
}
