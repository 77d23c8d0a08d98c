//! Finding a program's variables in one of its statements.

use std::ops::Range;

use crate::sql::from::{defines_cte, table_places};
use crate::sql::lex::Kind;
use crate::sql::names::Names;
use crate::sql::text::Text;

const CLAUSES: &[&str] = &[
    "select",
    "from",
    "join",
    "on",
    "using",
    "where",
    "by",
    "having",
    "limit",
    "offset",
    "fetch",
    "values",
    "set",
    "returning",
    "with",
    "into",
    "update",
    "call",
    "conflict",
    "window",
];
/// After these comes the name of something else.
const BEFORE_NAME: &[&str] = &[
    ".",
    "::",
    "as",
    "into",
    "update",
    "table",
    "constraint",
    "collate",
    "over",
    "window",
    "of",
    "with",
    "recursive",
    "at",
];

/// A name that may be a variable's.
pub struct Reference {
    pub tokens: Range<usize>,
    /// A name or `$n`, and what follows it after dots, which may be `*`.
    pub path: Vec<String>,
    pub place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// A whole item of a select list, which takes its name.
    Column,
    /// In a cast or the like, which passes the name on to the item.
    WithinColumn,
    /// A whole item of ORDER BY or the like, where it may mean a column of the result.
    Ordering,
    Other,
}

/// The parenthesis or bracket that encloses a token.
pub(super) fn opening(text: &Text<'_>, at: usize) -> Option<usize> {
    (0..at).rev().find(|&own| text.is_any(own, &["(", "["]) && text.step(own) > at)
}

/// The keyword of the clause that a token is in, if that is within the same parentheses.
pub(super) fn clause(text: &Text<'_>, at: usize) -> Option<usize> {
    let level = text.level(opening(text, at).map_or(0, |open| open + 1));
    level.take_while(|&own| own < at).filter(|&own| starts_clause(text, own)).last()
}

pub(super) fn starts_clause(text: &Text<'_>, at: usize) -> bool {
    text.is_any(at, CLAUSES)
        && !text.follows(at, &[".", "distinct", "as"])
        && text.after_any(at, &["with time zone", "with ordinality"]).is_none()
}

/// Whether the statement has a table, alias or CTE of this name, whose columns `name.column` may mean.
pub fn names_a_table(text: &Text<'_>, name: &str) -> bool {
    let (tables, lists_tables) = (table_places(text), ["from", "join", "update", "into", "using", "with"]);
    (0..text.len())
        .filter(|&at| text.name(at).is_some_and(|own| own == name) && !text.is(at + 1, "."))
        .any(|at| tables.contains(&at) || clause(text, at).is_some_and(|own| text.is_any(own, &lists_tables)))
}

/// Whether these tokens, though only a part of a select list's item, may give it their name.
fn lends_name(text: &Text<'_>, tokens: Range<usize>) -> bool {
    let start = (0..tokens.start).rev().find(|&at| !text.is_any(at, &["(", "cast"])).map_or(0, |at| at + 1);
    let is_item = text.follows(start, &["select", "returning", "distinct", ",", "else"])
        && clause(text, start).is_some_and(|own| text.is_any(own, &["select", "returning"]));
    is_item
        && (text.is_any(tokens.end, &["::", "[", "collate", "end"])
            || start < tokens.start && text.is_any(tokens.end, &[")", "as"]))
}

/// Whether these parentheses list the columns of an INSERT, a SET, a CTE, an alias or a USING.
fn lists_columns(text: &Text<'_>, open: usize) -> bool {
    let after = text.step(open);
    let is_within = |words: &[&str]| clause(text, open).is_some_and(|own| text.is_any(own, words));
    text.is(open, "(")
        && !text.is_any(open + 1, &["select", "with", "values", "("])
        && (text.follows(open, &["conflict", "using", "insert"])
            || is_within(&["into", "with"])
            || is_within(&["set"]) && text.follows(open, &["set", ","]) && text.is(after, "=")
            || is_within(&["from", "join"]) && open > 1 && text.follows(open - 1, &["as", ")", "ordinality"]))
}

/// Each of the names for which `is_variable` holds that stands where a value may.
pub fn references(text: &Text<'_>, names: Names<'_>, is_variable: impl Fn(&str) -> bool) -> Vec<Reference> {
    let tables = table_places(text);
    let reference = |at: usize| {
        let first = text.name(at).or_else(|| (text.kind(at) == Some(Kind::Parameter)).then(|| text.at(at).to_owned()));
        let (mut path, mut end) = (vec![first.filter(|name| is_variable(name))?], at + 1);
        while text.is(end, ".") {
            path.push(text.name(end + 1).unwrap_or_else(|| "*".to_owned()));
            end += 2;
        }
        let keyword = clause(text, at).map_or("", |own| text.at(own)).to_ascii_lowercase();
        let is_first = text.follows(at, &[&keyword, ",", "distinct"]);
        let is_other = text.follows(at, BEFORE_NAME)
            || text.is_any(end, &["(", "=>", ":="])
            || text.kind(end) == Some(Kind::String)
            || is_first && matches!(&*keyword, "set" | "with")
            || tables.contains(&at) && (names.relation(&path).is_some() || defines_cte(text, &path[0]))
            || opening(text, at).is_some_and(|open| lists_columns(text, open));
        let is_whole =
            is_first && (end >= text.len() || text.is_any(end, &[",", ")", "union"]) || starts_clause(text, end));
        let is_distinct_on =
            opening(text, at).is_some_and(|open| open > 1 && text.after(open - 2, "distinct on").is_some());
        let place = match &*keyword {
            "select" | "returning" if is_whole => Place::Column,
            "by" if is_first && path.len() == 1 && (is_whole || text.is_any(end, &["asc", "desc", "nulls", "for"])) => {
                Place::Ordering
            }
            _ if is_distinct_on && path.len() == 1 => Place::Ordering,
            _ if lends_name(text, at..end) => Place::WithinColumn,
            _ => Place::Other,
        };
        (!is_other).then_some(Reference { tokens: at..end, path, place })
    };
    (0..text.len()).filter_map(reference).collect()
}
