//! DDL that makes or uses temporary objects, which only home has.

use crate::error::{Error, Result};
use crate::exec::context::Context;
use crate::placement::schema::{Placement, Relation};
use crate::sql::command::{object_kind, subject_table};
use crate::sql::names::Names;
use crate::sql::text::Text;

/// Those that any name in the text may stand for.
fn relations<'a>(text: &Text<'_>, names: Names<'a>) -> impl Iterator<Item = &'a Relation> {
    let starts = (0..text.len()).filter(|&at| !text.follows(at, &["."]));
    starts.filter_map(move |at| names.relation(&text.qualified_name(at)?.0)).map(AsRef::as_ref)
}

fn is_in_pg_temp(relation: &Relation) -> bool {
    relation.schema == "pg_temp"
}

/// Whether the statement is about temporary tables.
pub fn is_temporary(text: &Text<'_>, context: &Context) -> Result<bool> {
    let (temporary, lasting): (Vec<_>, Vec<_>) = relations(text, context.names()).partition(|own| is_in_pg_temp(own));
    let creates_lasting = text.is(0, "create") && !(1..4).any(|at| text.is_any(at, &["index", "trigger"]));
    if !temporary.is_empty() && (creates_lasting || !lasting.is_empty()) {
        return Err(Error::refusal("this statement mixes temporary and lasting objects", "Use a statement for each."));
    }
    Ok(!temporary.is_empty())
}

/// Whether a CREATE that uses a temporary object would make or replace something that the other machines must have
/// too. Anything else is temporary itself, or is dropped with what it uses.
fn outlasts_session(text: &Text<'_>, names: Names<'_>) -> bool {
    let (kind, replaces) = (object_kind(text), text.after(1, "or replace").is_some());
    let Some((name, end)) = text.qualified_name(text.skip(kind + 1, &["if not exists"])) else { return false };
    let schema = name.iter().rev().nth(1).or(names.path.first());
    let is_lasting = !schema.is_some_and(|schema| schema.starts_with("pg_temp"));
    match text.at(kind).to_ascii_lowercase().as_str() {
        "schema" => true,
        "table" | "domain" => is_lasting,
        "type" => is_lasting && text.after(end, "as (").is_some(),
        "view" => is_lasting && replaces && !relations(text, names).any(is_in_pg_temp),
        "trigger" | "rule" => {
            replaces
                && subject_table(text).and_then(|name| names.relation(&name)).is_some_and(|own| !is_in_pg_temp(own))
        }
        "function" | "procedure" | "aggregate" => {
            // %TYPE copies a column's type, and leaves no tie to its table.
            let copies_type = (0..text.len()).any(|at| text.after(at, "% type").is_some());
            let is_temporary_type = |at| {
                text.qualified_name(at)
                    .is_some_and(|(name, end)| name.len() == 2 && name[0] == "pg_temp" && !text.is(end, "("))
            };
            let result = text.skip(text.step(end), &["returns setof", "returns"]);
            is_lasting && (replaces || copies_type) && !(end..=result).any(is_temporary_type)
        }
        _ => false,
    }
}

/// A CREATE that makes or uses a temporary object runs on home alone, so it must need no other machine.
pub fn check_temporary(text: &Text<'_>, context: &Context) -> Result<()> {
    let names = context.names();
    if outlasts_session(text, names) {
        return Err(Error::refusal(
            "a lasting object can't be defined by a temporary one, which only the home machine has",
            "Make both temporary, or both lasting. To keep a temporary table's rows, use INSERT ... SELECT.",
        ));
    }
    let table = subject_table(text).and_then(|name| names.relation(&name));
    if let Some(table) = table.filter(|own| matches!(own.placement, Placement::Sharded { .. } | Placement::Reference)) {
        return Err(Error::refusal(
            format!("table \"{}\" is on several machines, and so can't use a temporary object", table.name),
            "Create the function or type in a lasting schema.",
        ));
    }
    if text.find(1, "as").is_some()
        && !text.is(text.skip(object_kind(text), &["temp", "temporary"]), "table")
        && names.effects(text).touches_sharded()
    {
        return Err(Error::refusal(
            "a temporary view or function can't be defined by a query on sharded tables",
            "Use a lasting view, or a temporary table.",
        ));
    }
    Ok(())
}
