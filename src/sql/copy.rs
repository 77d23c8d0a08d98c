//! The COPY statement.

use std::ops::Range;

use super::columns::items;
use super::lex::Kind;
use super::text::Text;
use crate::error::{Error, Result};
use crate::wire::copy::{Dialect, Format};

#[derive(Clone, Debug)]
pub struct Copy {
    pub subject: Subject,
    pub columns: Vec<String>,
    /// FROM rather than TO.
    pub inward: bool,
    /// The rows pass through the connection, not a file or program on the server.
    pub with_client: bool,
    /// The statement from its FROM or TO on.
    pub tail: String,
    options: Vec<(String, Vec<String>)>,
}

#[derive(Clone, Debug)]
pub enum Subject {
    Table(Vec<String>),
    /// Its bytes in the statement.
    Query(Range<usize>),
}

impl Copy {
    /// Gives `None` for what Postgres would reject.
    pub fn read(text: &Text<'_>) -> Option<Self> {
        let mut options = Vec::new();
        let start = text.skip(1, &["binary"]);
        if start > 1 {
            options.push(("format".to_owned(), vec!["binary".to_owned()]));
        }
        let (subject, columns, direction) = if text.is(start, "(") {
            let end = text.step(start);
            (Subject::Query(text.span(start + 1..end - 1)), Vec::new(), end)
        } else {
            let (name, end) = text.qualified_name(start)?;
            let columns = if text.is(end, "(") { text.name_list(end) } else { Vec::new() };
            (Subject::Table(name), columns, text.skip_parentheses(end))
        };
        text.after_any(direction, &["from", "to"])?;
        let at = text.skip(text.skip(direction + 1, &["program"]) + 1, &["with"]);
        if text.is(at, "(") {
            listed_options(text, at, &mut options)?;
        } else {
            old_options(text, at, &mut options)?;
        }
        let (mut tail, stream) = (text.slice(direction..text.len()).to_owned(), text.at(direction + 1));
        if start > 1 {
            tail = tail.replacen(stream, &format!("{stream} BINARY"), 1);
        }
        let (inward, with_client) = (text.is(direction, "from"), text.is_any(direction + 1, &["stdin", "stdout"]));
        Some(Self { subject, columns, inward, with_client, tail, options })
    }

    fn option(&self, name: &str) -> Option<&[String]> {
        self.options.iter().find(|(own, _)| own == name).map(|(_, values)| values.as_slice())
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.option(name).map(|values| values.first().map_or("true", String::as_str))
    }

    /// Whether an option such as `force_quote` covers the column.
    pub fn forces(&self, option: &str, column: &str) -> bool {
        self.option(option).is_some_and(|columns| columns.iter().any(|listed| listed == column || listed == "*"))
    }

    /// How rows are written. Postgres checks the options themselves.
    pub fn dialect(&self) -> Result<Dialect> {
        let is_utf8 =
            |name: &str| matches!(name.to_ascii_lowercase().replace(['-', '_'], "").as_str(), "utf8" | "unicode");
        if !self.value("encoding").is_none_or(is_utf8) {
            return Err(Error::refusal("COPY of a sharded table supports only UTF8", "Convert the file to UTF-8."));
        }
        if self.option("default").is_some() || self.option("reject_limit").is_some() {
            let cause = "COPY of a sharded table doesn't support the DEFAULT and REJECT_LIMIT options";
            return Err(Error::refusal(cause, "Leave the option out."));
        }
        let mut dialect = Dialect::new(match self.value("format") {
            Some("csv") => Format::Csv,
            Some("binary") => Format::Binary,
            _ => Format::Text,
        });
        let byte = |name: &str| self.value(name).and_then(|value| value.bytes().next());
        dialect.delimiter = byte("delimiter").unwrap_or(dialect.delimiter);
        dialect.quote = byte("quote").unwrap_or(dialect.quote);
        dialect.escape = byte("escape").unwrap_or(dialect.quote);
        dialect.null = self.value("null").map_or(dialect.null, Vec::from);
        dialect.header =
            self.value("header").is_some_and(|value| !["false", "off", "0"].contains(&&*value.to_ascii_lowercase()));
        Ok(dialect)
    }
}

fn word_or_string(text: &Text<'_>, at: usize) -> Option<String> {
    match text.kind(at)? {
        Kind::String => text.string(at).or_else(|| single_escape(text.at(at))),
        Kind::Word | Kind::QuotedName => text.name(at),
        Kind::OtherString => None,
        _ => Some(text.at(at).to_owned()),
    }
}

/// A delimiter or quote is often written as one numeric escape, such as `E'\x1f'`.
fn single_escape(token: &str) -> Option<String> {
    let escape = token.trim_start_matches(['e', 'E']).strip_prefix("'\\")?.strip_suffix('\'')?;
    let (digits, radix) = escape.strip_prefix(['x', 'u', 'U']).map_or((escape, 8), |digits| (digits, 16));
    Some(char::from_u32(u32::from_str_radix(digits, radix).ok()?)?.to_string())
}

fn listed_options(text: &Text<'_>, open: usize, options: &mut Vec<(String, Vec<String>)>) -> Option<()> {
    for at in items(text, open) {
        let values = match text.at(at + 1) {
            "," | ")" => Vec::new(),
            "(" => {
                let words = text.level(at + 2).filter(|&at| !text.is(at, ","));
                words.map(|at| word_or_string(text, at)).collect::<Option<_>>()?
            }
            _ => vec![word_or_string(text, at + 1)?],
        };
        options.push((text.name(at)?, values));
    }
    Some(())
}

fn old_options(text: &Text<'_>, mut at: usize, options: &mut Vec<(String, Vec<String>)>) -> Option<()> {
    while at < text.len() && !text.is(at, "where") {
        let word = text.name(at)?;
        at += 1;
        match word.as_str() {
            "using" | "with" => {}
            "binary" | "csv" => options.push(("format".to_owned(), vec![word])),
            "header" | "freeze" => options.push((word, Vec::new())),
            "force" => {
                let end = text.after_any(at, &["quote", "not null", "null"])?;
                let name = (at..end).fold(word, |name, at| format!("{name}_{}", text.at(at).to_ascii_lowercase()));
                let mut columns = vec![word_or_string(text, end)?];
                at = end + 1;
                while text.is(at, ",") {
                    columns.push(text.name(at + 1)?);
                    at += 2;
                }
                options.push((name, columns));
            }
            _ => {
                at = text.skip(at, &["as"]) + 1;
                options.push((word.replace("delimiters", "delimiter"), vec![word_or_string(text, at - 1)?]));
            }
        }
    }
    Some(())
}
