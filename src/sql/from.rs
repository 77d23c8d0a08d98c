//! Finding the tables in a statement's FROM clauses by its tokens, and putting a subquery in the place of one.

use std::ops::Range;

use super::quote;
use super::session::Replacement;
use super::text::Text;

pub const ENDS_FROM: &[&str] = &[
    "where",
    "group",
    "having",
    "window",
    "order",
    "limit",
    "offset",
    "fetch",
    "for",
    "union",
    "intersect",
    "except",
    "returning",
    "when",
];
const CONTINUES_FROM: &[&str] = &["join", "left", "right", "full", "inner", "cross", "natural", "on", "using"];

/// Where the items of each FROM or USING start.
pub fn table_places(text: &Text<'_>) -> Vec<usize> {
    #[derive(Clone, Copy, PartialEq)]
    enum Clause {
        Other,
        Select,
        From,
    }
    let (mut places, mut outer, mut clause) = (Vec::new(), Vec::new(), Clause::Other);
    for at in 0..text.len() {
        let is_place = clause == Clause::From
            && text.follows(at, &["from", "using", "join", ",", "("])
            && !text.follows(at - 1, &["distinct"]);
        match () {
            () if text.is_any(at, &["(", "["]) => {
                outer.push(clause);
                clause = if is_place { Clause::From } else { Clause::Other };
            }
            () if text.is_any(at, &[")", "]"]) => clause = outer.pop().unwrap_or(Clause::Other),
            () if text.follows(at, &[".", "as"]) => {}
            () if text.is_any(at, &["select", "set"]) => clause = Clause::Select,
            () if text.is(at, "using") && clause == Clause::Other && !text.is(at + 1, "(") => clause = Clause::From,
            () if text.is(at, "from") && clause == Clause::Select && !text.follows(at, &["distinct"]) => {
                clause = Clause::From;
            }
            () if clause == Clause::From && (text.is_any(at, ENDS_FROM) || text.is_any(at, &["values", "with"])) => {
                clause = Clause::Other;
            }
            () if is_place => places.push(at),
            () => {}
        }
    }
    places
}

pub fn defines_cte(text: &Text<'_>, name: &str) -> bool {
    (0..text.len()).filter(|&at| text.follows(at, &["with", "recursive", ","])).any(|at| {
        let has_body = text.after_any(text.skip_parentheses(at + 1), &["as (", "as not", "as materialized"]).is_some();
        has_body && text.name(at).is_some_and(|own| own == name)
    })
}

/// Whether the table that ends here is followed by one.
pub fn has_alias(text: &Text<'_>, end: usize) -> bool {
    text.name(end).is_some() && !text.is_any(end, ENDS_FROM) && !text.is_any(end, CONTINUES_FROM)
}

/// For the table of this schema and name that these tokens name.
pub fn as_subquery(text: &Text<'_>, tokens: Range<usize>, [schema, name]: [&str; 2], query: &str) -> Vec<Replacement> {
    let (end, alias) = (tokens.end, quote::name(name));
    // A subquery's name has no schema.
    let is_part = |at: usize, part: &str| text.is(at + 1, ".") && text.name(at).is_some_and(|own| own == part);
    let qualifiers = (0..text.len()).filter(|&at| is_part(at, schema) && is_part(at + 2, name));
    let subquery = (tokens, format!("({query}) {}", if has_alias(text, end) { "" } else { &alias }));
    qualifiers.map(|at| (at..at + 3, alias.clone())).chain([subquery]).collect()
}
