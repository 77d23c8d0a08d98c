//! Writing out the defaults that read the clock, so that they get the transaction's one time like any call of `now()`.

use super::names::Names;
use super::quote;
use super::session::{self, Replacement};
use super::text::Text;
use crate::placement::schema::{Column, Relation, Trait};
use crate::wire::oid;

const COMPARABLE: &[u32] = &[
    oid::TIMESTAMPTZ,
    oid::TIMESTAMP,
    oid::DATE,
    oid::TIME,
    oid::INT4,
    oid::INT8,
    oid::NUMERIC,
    oid::FLOAT8,
    oid::TEXT,
    oid::VARCHAR,
];
const ENDS_ITEMS: &[&str] = &[
    "from",
    "where",
    "group by",
    "having",
    "window",
    "order by",
    "limit",
    "offset",
    "fetch",
    "for",
    "union",
    "intersect",
    "except",
    "on conflict",
    "returning",
    ";",
];

/// The statement with those that its INSERTs leave to their tables, if there are any.
pub fn with_clock_defaults(text: &Text<'_>, names: Names<'_>) -> Option<String> {
    let targets = (0..text.len()).filter_map(|at| text.after(at, "insert into"));
    let replacements: Vec<Replacement> = targets.filter_map(|at| of_insert(text, at, names)).flatten().collect();
    (!replacements.is_empty()).then(|| session::replace(text, replacements))
}

/// One that means the same in the client's statement: any role and any settings read it alike, and DISTINCT sees one value.
fn clock_default<'a>(column: &'a Column, names: Names<'_>) -> Option<&'a str> {
    let sql = column.default.as_deref().filter(|sql| COMPARABLE.contains(&column.type_oid) && !sql.contains('\\'))?;
    (!session::clock_calls(&Text::new(sql, true), names).is_empty() && !names.reach_of_code(sql).may_act).then_some(sql)
}

fn after_token(text: &Text<'_>, at: usize, sql: &str) -> Replacement {
    (at..at + 1, format!("{}{sql}", text.at(at)))
}

fn of_insert(text: &Text<'_>, target: usize, names: Names<'_>) -> Option<Vec<Replacement>> {
    let (name, end) = text.qualified_name(target)?;
    // Naming a column takes a right to it, which its default doesn't.
    let table: &Relation = names.relation(&name).filter(|table| !table.has(Trait::ColumnGrants))?;
    table.columns.iter().find_map(|column| clock_default(column, names))?;
    let list = if text.is(end, "as") { end + 2 } else { end };
    let is_listed = text.is(list, "(") && !text.is_any(list + 1, &["select", "with", "values", "table", "("]);
    let source = if is_listed { text.step(list) } else { list };
    let source = text.skip(source, &["overriding system value", "overriding user value"]);
    let rows = text.is(source, "values").then(|| rows(text, source + 1));
    let given: Vec<String> = match &rows {
        Some(_) if !is_listed && (source..text.len()).any(|at| text.after(at, ". *").is_some()) => return None,
        _ if is_listed => values(text, list).map(|at| text.name(at)).collect::<Option<_>>()?,
        Some(rows) => {
            table.columns.iter().take(values(text, *rows.first()?).count()).map(|own| own.name.clone()).collect()
        }
        None => text.is(source, "default").then(Vec::new)?,
    };
    let missing = table.columns.iter().filter(|column| !given.contains(&column.name));
    let (columns, defaults): (Vec<String>, Vec<&str>) =
        missing.filter_map(|column| Some((quote::name(&column.name), clock_default(column, names)?))).unzip();
    // A name such as `now` could clash with one in ORDER BY.
    let items: String = defaults.iter().map(|sql| format!(", {sql} AS \"column default\"")).collect();
    let (columns, defaults) = (columns.join(", "), defaults.join(", "));
    if text.is(source, "default") {
        return Some(vec![(source..source + 2, format!("({columns}) VALUES ({defaults})"))]);
    }
    let mut replacements = Vec::new();
    for (at, name) in rows.iter().flatten().flat_map(|&row| values(text, row).zip(&given)) {
        let column = table.columns.iter().find(|own| text.is(at, "default") && own.name == *name);
        replacements.extend(column.and_then(|own| clock_default(own, names)).map(|sql| (at..at + 1, sql.to_owned())));
    }
    if columns.is_empty() {
        return Some(replacements);
    }
    match rows {
        Some(rows) if !text.is_any(text.step(*rows.last()?), &["union", "intersect", "except"]) => {
            replacements.extend(rows.iter().map(|&row| (text.step(row) - 1..text.step(row), format!(", {defaults})"))));
        }
        Some(_) => return None,
        None => replacements.extend(item_ends(text, source)?.into_iter().map(|at| after_token(text, at, &items))),
    }
    replacements.push(match is_listed {
        true => (text.step(list) - 1..text.step(list), format!(", {columns})")),
        false => {
            let given: Vec<String> = given.iter().map(|name| quote::name(name)).collect();
            after_token(text, list - 1, &format!(" ({}, {columns})", given.join(", ")))
        }
    });
    Some(replacements)
}

/// The parenthesis that opens each row of a VALUES list.
fn rows(text: &Text<'_>, first: usize) -> Vec<usize> {
    let next = |&row: &usize| text.after(text.step(row), ",");
    std::iter::successors(Some(first), next).take_while(|&row| text.is(row, "(")).collect()
}

/// Where each item starts in the parentheses that open here.
fn values<'t>(text: &'t Text<'_>, open: usize) -> impl Iterator<Item = usize> + 't {
    text.level(open + 1).filter(move |&at| at == open + 1 || text.follows(at, &[","]))
}

/// The last token of each select list of the query. Gives `None` unless every branch is a bare SELECT.
fn item_ends(text: &Text<'_>, query: usize) -> Option<Vec<usize>> {
    let is_keyword = |at: usize| !text.follows(at, &[".", "as"]);
    let tokens: Vec<usize> = text.level(query).collect();
    let selects = tokens.iter().filter(|&&at| text.is(at, "select") && is_keyword(at));
    let operators = tokens.iter().filter(|&&at| text.is_any(at, &["union", "intersect", "except"]) && is_keyword(at));
    let ends_items =
        |&at: &usize| text.after_any(at, ENDS_ITEMS).is_some() && is_keyword(at) && !text.follows(at, &["distinct"]);
    let last = |&select: &usize| Some(text.step(text.level(select + 1).take_while(|at| !ends_items(at)).last()?) - 1);
    selects.map(last).collect::<Option<Vec<_>>>().filter(|ends| ends.len() == operators.count() + 1)
}
