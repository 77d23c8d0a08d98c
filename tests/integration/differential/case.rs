//! A case is one line: a statement, then perhaps `-- args:` and its parameters as a JSON array.

use bytes::BufMut;
use serde_json::Value;

use crate::support::{Format, Script};

const INT2: u32 = 21;
const INT4: u32 = 23;
const INT8: u32 = 20;
const INT8_ARRAY: u32 = 1016;

pub fn lines(file: &str) -> impl Iterator<Item = &str> {
    file.lines().filter(|line| !line.is_empty() && !line.starts_with("--"))
}

pub struct Case<'a> {
    pub sql: &'a str,
    arguments: Vec<Value>,
}

impl<'a> Case<'a> {
    pub fn parse(line: &'a str) -> Self {
        let (sql, arguments) = line.split_once(" -- args: ").unwrap_or((line, "[]"));
        Self { sql, arguments: serde_json::from_str(arguments).unwrap_or_else(|cause| panic!("{line}\n{cause}")) }
    }

    pub fn writes(&self) -> bool {
        let is_verb = |word| ["INSERT", "UPDATE", "DELETE", "MERGE", "TRUNCATE"].contains(&word);
        self.sql.split([' ', '(']).any(is_verb)
    }

    /// Whether the outermost query has ORDER BY, or the statement inserts a list of rows.
    pub fn is_ordered(&self) -> bool {
        let outer = outside_brackets_and_strings(self.sql).to_uppercase();
        outer.contains("ORDER BY") || outer.starts_with("INSERT") && outer.contains("VALUES")
    }

    /// In text it uses the simple protocol if it can, and leaves parameters untyped. In binary it sends integers in
    /// binary, at various widths.
    pub fn script(&self, prefix: &str, format: Format) -> Script {
        let sql = format!("{prefix}{}", self.sql);
        if matches!(format, Format::Text) && self.arguments.is_empty() {
            return Script::new().query(&sql);
        }
        let (mut types, mut formats, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for argument in &self.arguments {
            let binary = binary(argument).filter(|_| matches!(format, Format::Binary));
            types.push(binary.as_ref().map_or(0, |(oid, _)| *oid));
            formats.push(if binary.is_some() { Format::Binary } else { Format::Text });
            values.push(binary.map(|(_, bytes)| bytes).or_else(|| text(argument).map(String::into_bytes)));
        }
        let values: Vec<_> = values.iter().map(Option::as_deref).collect();
        let bound = Script::new().parse("", &sql, &types).bind_as("", "", &formats, &values, &[format]);
        bound.describe_portal("").execute("", 0).sync()
    }
}

fn text(argument: &Value) -> Option<String> {
    match argument {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Array(items) => {
            Some(format!("{{{}}}", items.iter().map(Value::to_string).collect::<Vec<_>>().join(",")))
        }
        other => Some(other.to_string()),
    }
}

fn binary(argument: &Value) -> Option<(u32, Vec<u8>)> {
    if let Some(items) = argument.as_array().filter(|items| !items.is_empty()) {
        let mut bytes = [1, 0, INT8, items.len() as u32, 1].map(u32::to_be_bytes).concat();
        for item in items {
            bytes.put_u32(8);
            bytes.put_i64(item.as_i64()?);
        }
        return Some((INT8_ARRAY, bytes));
    }
    let number = argument.as_i64()?;
    Some(match (i16::try_from(number), number % 3) {
        (Ok(small), 1) => (INT2, small.to_be_bytes().into()),
        (Ok(small), 2) => (INT4, i32::from(small).to_be_bytes().into()),
        _ => (INT8, number.to_be_bytes().into()),
    })
}

fn outside_brackets_and_strings(mut sql: &str) -> String {
    let (mut outer, mut depth) = (String::new(), 0);
    while let Some(first) = sql.chars().next() {
        let quote = ["$q$", "$a$", "'"].into_iter().find(|quote| sql.starts_with(quote));
        sql = &sql[quote.map_or(first.len_utf8(), str::len)..];
        match (quote, first) {
            (Some(quote), _) => {
                let escapes = outer.ends_with('E');
                let mut ends = sql.match_indices(quote).map(|(at, _)| at);
                sql =
                    ends.find(|&at| !(escapes && sql[..at].ends_with('\\'))).map_or("", |at| &sql[at + quote.len()..]);
            }
            (_, '(') => depth += 1,
            (_, ')') => depth -= 1,
            _ if depth == 0 => outer.push(first),
            _ => {}
        }
    }
    outer
}

#[test]
fn only_the_outermost_order_counts() {
    let is_ordered = |sql| Case::parse(sql).is_ordered();
    assert!(is_ordered(r"SELECT $q$it's ($q$, E'a\'(', 'b\', '''(' FROM t order by 1"));
    assert!(!is_ordered("SELECT 'ORDER BY', rank() OVER (ORDER BY a) FROM (SELECT ')' a ORDER BY 1) s"));
}
