//! Where a DO block can run. Its SQL statements are routed one by one, and a variable is never taken
//! for a key, so it stays within one machine only if its own literals say so.

use std::ops::Range;

use super::route::route;
use crate::placement::schema::Placement;
use crate::placement::{MachineSet, ShardMap};
use crate::sql::constant::Values;
use crate::sql::names::Names;
use crate::sql::text::Text;
use crate::wire::request::Arguments;

const STARTS: &[&str] = &["select", "perform", "insert", "update", "delete", "with", "merge"];

/// The machines that the code's statements need; `None` if some use of a table can't be followed.
pub fn machines_of_code(code: &str, names: Names<'_>, map: &ShardMap, max_depth: usize) -> Option<MachineSet> {
    let (text, mut machines, mut at) = (Text::new(code, true), MachineSet::EMPTY, 0);
    while at < text.len() {
        if !text.is_any(at, STARTS) {
            // `#variable_conflict` could make a column's name mean a variable.
            let is_type = text.is(at + 1, "%") || (text.is(at + 1, ".") && text.is(at + 3, "%"));
            let mut tables = text.name(at).into_iter().flat_map(|name| names.schema.relations_named(&name));
            if text.is(at, "#") || (!is_type && tables.any(|table| table.placement != Placement::Plain)) {
                return None;
            }
            at += 1;
            continue;
        }
        let end = text
            .level(at)
            .take_while(|&token| !text.is_any(token, &[";", "loop"]))
            .last()
            .map(|last| text.step(last))?;
        let sql = as_sql(&text, at..end);
        let statement = Text::new(&sql, true);
        let route =
            route(&statement, names, max_depth).ok().filter(|route| !route.has_effects() || route.needs_home)?;
        let literals: Vec<_> = statement.tokens.iter().copied().filter(|token| token.is_literal()).collect();
        let arguments = &Arguments::default();
        let values = Values { sql: sql.as_bytes(), literals: &literals, standard_strings: true, arguments, types: &[] };
        (machines, at) = (machines.union(route.machines(&values, map)), end);
    }
    Some(machines)
}

/// Without PL/pgSQL's PERFORM and INTO.
fn as_sql(text: &Text<'_>, tokens: Range<usize>) -> String {
    let own_level = text.level(tokens.start).take_while(|&at| at < tokens.end);
    let into = own_level.filter(|&at| text.is(at, "into") && !text.follows(at, &["insert", "merge"])).last();
    let targets_end = into.map_or(tokens.end, |into| {
        let mut end = text.skip(into + 1, &["strict"]) + 1;
        while text.is_any(end, &[",", "."]) {
            end += 2;
        }
        end
    });
    let verb = if text.is(tokens.start, "perform") { "SELECT" } else { text.at(tokens.start) };
    format!(
        "{verb} {} {}",
        text.slice(tokens.start + 1..into.unwrap_or(tokens.end)),
        text.slice(targets_end..tokens.end)
    )
}
