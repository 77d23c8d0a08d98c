//! The call that a statement makes exactly once, so that it can be run first and its result put in its place.

use std::ops::Range;

use super::Obstacle;
use super::variables::{clause, opening, starts_clause};
use crate::placement::schema::Function;
use crate::sql::from::ENDS_FROM;
use crate::sql::names::Names;
use crate::sql::text::Text;

/// After these, a query may not reach its select list.
const SKIPS: &[&str] = &["from", "where", "having", "limit", "offset", "fetch", "union", "intersect", "except"];

pub struct Site<'a> {
    pub function: &'a Function,
    pub tokens: Range<usize>,
    /// Each with its name, if it is passed by that.
    pub arguments: Vec<(Option<String>, Range<usize>)>,
    pub is_in_from: bool,
    /// The outermost subquery around it, which must not depend on the rest.
    pub subquery: Option<Range<usize>>,
    /// It is made only if the statement finds a row.
    pub needs_row: bool,
}

/// The outermost calls of functions that use sharded tables, each as its tokens, and the functions that it may mean.
pub fn sharded_calls<'a>(text: &Text<'_>, names: Names<'a>) -> Vec<(Range<usize>, Vec<&'a Function>)> {
    let mut calls: Vec<(Range<usize>, _)> = Vec::new();
    for at in (0..text.len()).filter(|&at| !text.follows(at, &[".", "into", "as"])) {
        let is_outermost = calls.last().is_none_or(|(own, _)| own.end <= at);
        let Some((name, open)) = text.qualified_name(at).filter(|(_, end)| is_outermost && text.is(*end, "(")) else {
            continue;
        };
        let count = arguments(text, open).len();
        let fits =
            |own: &&Function| own.source.is_none() || (own.routine.arity.0..=own.routine.arity.1).contains(&count);
        let functions: Vec<&Function> = names.functions(&name).into_iter().filter(fits).collect();
        if functions.iter().any(|own| own.source.is_some() && names.effects_of_function(own).touches_sharded()) {
            calls.push((at..text.step(open), functions));
        }
    }
    calls
}

/// The first of those.
pub fn first_site<'a>(text: &Text<'_>, names: Names<'a>) -> Result<Site<'a>, Obstacle> {
    let (tokens, functions) = sharded_calls(text, names).into_iter().next().ok_or("a call that is out of sight")?;
    let [function] = functions[..] else { return Err("overloads with as many arguments".to_owned()) };
    let (at, open) = (tokens.start, opening(text, tokens.end - 1).unwrap_or(tokens.start));
    let is_in_from = text.follows(at, &["from"]) && clause(text, at) == Some(at - 1);
    let site =
        Site { function, tokens, arguments: arguments(text, open), is_in_from, subquery: None, needs_row: false };
    let writes = names.effects_of_function(function).tables.iter().any(|own| own.is_written);
    let site = made_once(text, site, writes).ok_or("a call for each row, or under a condition")?;
    check_company(text, &site, names).map(|()| site)
}

/// Refuses what else in the statement would run before the call, repeat it, or change what it is passed.
fn check_company(text: &Text<'_>, site: &Site<'_>, names: Names<'_>) -> Result<(), Obstacle> {
    if site.tokens.clone().any(|at| text.is(at, "collate")) {
        return Err("a COLLATE among its arguments".to_owned());
    }
    for at in (0..text.len()).filter(|&at| !site.is_in_from && !text.follows(at, &[".", "into", "as"])) {
        let Some((name, open)) = text.qualified_name(at).filter(|(_, end)| text.is(*end, "(")) else { continue };
        let (is_earlier, is_later) = (text.step(open) <= site.tokens.start, at >= site.tokens.end);
        for other in names.functions(&name) {
            if is_earlier && other.volatile {
                return Err(format!("a call of \"{}\" that must come first", other.name));
            }
            if (is_earlier || is_later) && other.returns_set && site.function.volatile {
                return Err("a call for each row, or under a condition".to_owned());
            }
        }
    }
    Ok(())
}

fn arguments(text: &Text<'_>, open: usize) -> Vec<(Option<String>, Range<usize>)> {
    let (mut start, close) = (open + 1, text.step(open) - 1);
    let ends = text.level(start).filter(|&at| text.is(at, ",")).chain((close > start).then_some(close));
    ends.map(|end| {
        let label = text.name(start).filter(|_| text.is_any(start + 1, &["=>", ":="]));
        let value = std::mem::replace(&mut start, end + 1) + if label.is_some() { 2 } else { 0 };
        (label, value..end)
    })
    .collect()
}

/// Goes outwards from the call, through whatever is sure to evaluate it.
fn made_once<'a>(text: &Text<'_>, mut site: Site<'a>, writes: bool) -> Option<Site<'a>> {
    let mut at = site.tokens.start;
    loop {
        let (open, keyword) = (opening(text, at), clause(text, at));
        let start = open.map_or(0, |open| open + 1);
        let has = |from: usize, words: &[&str]| {
            text.level(from).any(|own| text.is_any(own, words) && !text.follows(own, &[".", "distinct"]))
        };
        let item = text
            .level(start)
            .take_while(|&own| own < at)
            .filter(|&own| text.is(own, ","))
            .last()
            .max(keyword)
            .unwrap_or(start);
        // Postgres repeats a call for BETWEEN and `.*`, and drops one whose value can't matter.
        let is_within = |&own: &usize| own < at || writes && !text.is(own, ",") && !starts_clause(text, own);
        let is_conditional = text.level(item).take_while(is_within).any(|own| {
            text.is_any(own, &["case", "and", "or", "in", "between"])
                || text.is(own, "*") && text.follows(own, &["."])
                || writes && text.is(own, "null") && !text.follows(own, &["is", "not", "from"])
        });
        let is_reached = match keyword.map(|own| text.at(own).to_ascii_lowercase()).as_deref() {
            None => open.is_some_and(|open| !text.follows(open, &["coalesce"]) || item == start),
            Some("select") => !has(at, SKIPS) && !has(start, &["with"]),
            Some("values" | "call") => text.is_any(start, &["values", "call", "insert"]),
            Some("from") => {
                let alias = text.level(site.tokens.end).take_while(|&own| !text.is_any(own, ENDS_FROM));
                let is_alone = !alias.into_iter().any(|own| text.is_any(own, &[",", "join"]));
                at == site.tokens.start
                    && site.is_in_from
                    && text.is(start, "select")
                    && !(writes && (!is_alone || has(at, SKIPS)))
            }
            Some("set") => {
                site.needs_row = true;
                open.is_none() && text.is(0, "update") && site.subquery.is_some()
            }
            _ => false,
        };
        (is_reached && !is_conditional).then_some(())?;
        let Some(open) = open else { return Some(site) };
        if keyword.is_some() {
            site.subquery = Some(start..text.step(open) - 1);
        }
        (!text.follows(open, &["exists", "filter", "over", "in"])).then_some(())?;
        at = open;
    }
}
