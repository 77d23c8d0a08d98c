//! The statements in Postgres's logs.
//!
//! Each record's format is told from the record itself, and what is no record is passed over. So a log may start or end
//! anywhere, and be several logs in one.

use serde_json::{Deserializer, Value};

/// Where tools that collect logs put a message, or a whole line.
const MESSAGE_KEYS: &[&str] = &["message", "textPayload", "log", "MESSAGE"];

struct Reader<F> {
    each: F,
    /// The last message of a `stderr` log, which the next line may continue.
    open: Option<String>,
    has_records: bool,
}

/// Passes on each statement with how often it ran. Gives whether the text has any record of a log.
pub fn read(mut text: &str, each: impl FnMut(&str, f64)) -> bool {
    let mut reader = Reader { each, open: None, has_records: false };
    while let Some(line) = text.split_inclusive('\n').next() {
        let is_continued = reader.open.is_some() && line.starts_with('\t');
        let record = if is_continued { None } else { reader.json(text).or_else(|| reader.csv(line, text)) };
        if record.is_none() {
            reader.line(line.trim_end_matches('\n'));
        }
        text = &text[record.unwrap_or(line.len())..];
    }
    reader.line("");
    reader.has_records
}

impl<F: FnMut(&str, f64)> Reader<F> {
    /// Gives the length of the record that the text starts with, if it is of this format.
    fn json(&mut self, text: &str) -> Option<usize> {
        if !text.trim_start_matches([' ', '\t']).starts_with(['{', '[']) {
            return None;
        }
        let mut values = Deserializer::from_str(text).into_iter::<Value>();
        let value = values.next()?.ok()?;
        self.value(&value);
        // Its newline would pass for an empty line, which ends a message that the next record continues.
        let end = values.byte_offset() + usize::from(text[values.byte_offset()..].starts_with('\n'));
        // A line's prefix, such as [123], is no record.
        (value.is_object() || value[0].is_object()).then_some(end)
    }

    fn value(&mut self, value: &Value) {
        let message = MESSAGE_KEYS.iter().find_map(|key| value[key].as_str());
        let calls = value["calls"].as_f64().or_else(|| value["calls"].as_str()?.parse().ok());
        match (value, message, value["query"].as_str().zip(calls)) {
            (_, Some(message), _) if statement_in(message).is_some() => self.message(message),
            (_, Some(lines), _) => lines.lines().for_each(|line| self.line(line)),
            // A row of pg_stat_statements.
            (_, _, Some((sql, calls))) => (self.each)(sql, calls),
            (Value::Array(items), ..) => items.iter().for_each(|item| self.value(item)),
            (Value::Object(fields), ..) => fields.values().for_each(|field| self.value(field)),
            _ => {}
        }
    }

    fn csv(&mut self, line: &str, text: &str) -> Option<usize> {
        let (before, after) = line.split_once("LOG")?;
        let delimiter = *before.trim_end_matches('"').as_bytes().last().filter(|own| b",;\t".contains(own))?;
        if after.trim_start_matches('"').as_bytes().first() != Some(&delimiter) {
            return None;
        }
        // From the level on, as the line may have lost its start.
        let start = before.trim_end_matches('"').len();
        let mut builder = csv::ReaderBuilder::new();
        let mut reader = builder.has_headers(false).delimiter(delimiter).from_reader(&text.as_bytes()[start..]);
        let record = reader.records().next()?.ok()?;
        self.message(record.get(2)?);
        Some(start + reader.position().byte() as usize)
    }

    fn line(&mut self, line: &str) {
        // A message's further lines start with a tab, which syslog writes as #011 and an editor as spaces.
        let more = line.strip_prefix(['\t', ' ']).or_else(|| Some(line.split_once("] #011")?.1));
        let is_prefix = |prefix: &str| !prefix.contains(['\'', '$']) && !prefix.trim_start().starts_with("--");
        let message = line.split_once("LOG:  ").filter(|(prefix, _)| !line.starts_with('\t') && is_prefix(prefix));
        if let (Some(open), Some(more), None) = (&mut self.open, more, message) {
            open.extend(["\n", more]);
        } else if let Some(ended) = std::mem::replace(&mut self.open, message.map(|(_, own)| own.to_owned())) {
            self.message(&ended);
        }
    }

    fn message(&mut self, message: &str) {
        self.has_records = true;
        statement_in(message).into_iter().for_each(|sql| (self.each)(sql, 1.0));
    }
}

fn statement_in(message: &str) -> Option<&str> {
    // With log_error_verbosity = verbose, a SQLSTATE comes first.
    let message = message.strip_prefix("00000: ").unwrap_or(message);
    let timed = message.strip_prefix("duration: ").and_then(|rest| rest.split_once(" ms  "));
    let message = timed.map_or(message, |(_, rest)| rest);
    let executed = message.strip_prefix("execute ").filter(|rest| !rest.starts_with("fetch from "));
    message.strip_prefix("statement: ").or(executed.and_then(|rest| Some(rest.split_once(": ")?.1)))
}
