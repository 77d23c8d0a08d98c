//! Calls whose answer belongs to the session or its transaction, not to a machine: the time, and the
//! last value of a sequence. The catalog has a stand-in for each, under the same name.

use std::ops::Range;

use super::lex::Kind;
use super::names::{CLOCK_FUNCTIONS, CLOCK_WORDS, Names};
use super::text::Text;

/// Tokens, and the SQL to put in their place.
pub type Replacement = (Range<usize>, String);

/// A call of one of these functions of Postgres's own, whose name is here.
fn builtin_call(text: &Text<'_>, at: usize, names: Names<'_>, wanted: &[&str]) -> Option<Replacement> {
    let name = text.is(at + 1, "(").then(|| text.name(at))?.filter(|name| wanted.contains(&name.as_str()))?;
    let start = if text.follows(at, &["."]) { at.checked_sub(2)? } else { at };
    let functions = names.functions(&text.qualified_name(start)?.0);
    let is_builtin = !functions.is_empty() && functions.iter().all(|function| function.schema == "pg_catalog");
    (is_builtin && !text.follows(start, &["into", "as", "with"])).then(|| (start..at + 1, format!("keyway.{name}")))
}

fn clock_word(text: &Text<'_>, at: usize) -> Option<Replacement> {
    let (word, type_name) = CLOCK_WORDS.iter().find(|(word, _)| text.is(at, word))?;
    let follows_value = at > 0 && matches!(text.kind(at - 1)?, Kind::Number | Kind::String | Kind::QuotedName);
    if follows_value || text.follows(at, &[".", "as"]) {
        return None;
    }
    let (call, end) = (format!("keyway.\"{word}\"()"), text.skip_parentheses(at + 1));
    let precision = text.slice(at + 1..end);
    Some((at..end, if precision.is_empty() { call } else { format!("CAST({call} AS {type_name}{precision})") }))
}

pub fn clock_calls(text: &Text<'_>, names: Names<'_>) -> Vec<Replacement> {
    let call = |at| builtin_call(text, at, names, CLOCK_FUNCTIONS).filter(|_| text.is(at + 2, ")"));
    (0..text.len()).filter_map(|at| clock_word(text, at).or_else(|| call(at))).collect()
}

pub fn last_value_calls(text: &Text<'_>, names: Names<'_>) -> Vec<Replacement> {
    (0..text.len()).filter_map(|at| builtin_call(text, at, names, &["currval", "lastval"])).collect()
}

/// The statement keeps its literals and their order, so its route still holds.
pub fn replace(text: &Text<'_>, mut replacements: Vec<Replacement>) -> String {
    replacements.sort_by_key(|(tokens, _)| tokens.start);
    let (mut sql, mut done) = (String::new(), 0);
    for (tokens, new) in replacements {
        let bytes = text.span(tokens);
        if let Some(before) = text.sql.get(done..bytes.start) {
            sql.extend([before, " ", &new]);
            done = bytes.end;
        }
    }
    sql + &text.sql[done..]
}

/// The calls of `pg_listening_channels`, each as its tokens up to the opening parenthesis.
pub fn channel_lists(text: &Text<'_>) -> impl Iterator<Item = std::ops::Range<usize>> {
    let calls = (0..text.len()).filter(|&at| text.after(at, "pg_listening_channels ( )").is_some());
    calls.filter_map(|at| match text.follows(at, &["."]) {
        true => at.checked_sub(2).filter(|&schema| text.is(schema, "pg_catalog")).map(|schema| schema..at + 2),
        false => Some(at..at + 2),
    })
}
