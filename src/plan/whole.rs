//! Statements that would mean something else on several machines than on one.

use crate::error::{Error, Result};
use crate::sql::lex::Kind;
use crate::sql::names::{Effects, Names};
use crate::sql::text::Text;

/// The refusal for a statement on sharded tables, if it can't keep to one machine.
pub(super) fn unsplittable(text: &Text<'_>) -> Option<Error> {
    let is_value = |at: usize| matches!(text.kind(at), Some(Kind::String | Kind::Parameter));
    let is_given = |at: usize| {
        let filler = ["(", "[", "any", "array", "cast", "tid", "values", "select", "unnest"];
        let after = text.after_any(text.skip(at + 1, &[":: text"]), &["=", "in", "is not distinct from"]);
        let before =
            (0..at).rev().find(|&own| !text.is(own, ".") && !text.is(own + 1, ".")).filter(|&own| text.is(own, "="));
        after.and_then(|after| (after..text.len()).find(|&own| !text.is_any(own, &filler))).is_some_and(is_value)
            || before.is_some_and(|equals| equals > 0 && (is_value(equals - 1) || text.is(equals - 1, "tid")))
    };
    (0..text.len()).find_map(|at| match text.name(at)?.as_str() {
        "ctid" if is_given(at) => Some(Error::refusal(
            "a ctid names a row on each machine",
            "Add a condition on the shard key, or find the row by its primary key.",
        )),
        "tablesample"
            if text.is(at, "tablesample")
                && !text.is_any(text.skip(at + 1, &["pg_catalog ."]), &["system", "bernoulli"]) =>
        {
            Some(Error::refusal(
                "this TABLESAMPLE would take its whole sample on each machine",
                "Use SYSTEM or BERNOULLI, with a LIMIT if need be.",
            ))
        }
        _ => None,
    })
}

/// Each machine has OIDs of its own, so one in a sharded row means nothing to home's catalogs or to the client.
pub(super) fn check_object_ids(text: &Text<'_>, effects: &Effects, names: Names<'_>) -> Result<()> {
    let is_object_id = |oid| names.schema.type_of(oid).is_some_and(|own| own.name.starts_with("pg_catalog.reg"));
    let tables = effects.tables.iter().flat_map(|table| names.schema.relations_named(&table.name));
    let mut columns = tables.filter(|table| table.key().is_some()).flat_map(|table| &table.columns);
    let is_read_as_number = |column: &str| {
        let is_cast = |at| text.after_any(at + 1, &[":: oid", ":: int", ":: integer", ":: bigint", "as oid"]).is_some();
        let is_catalog = |at| text.at(at).starts_with("pg_") && !text.is_any(at + 1, &["(", "."]);
        (0..text.len()).any(|at| is_catalog(at) || text.name(at).is_some_and(|own| own == column) && is_cast(at))
    };
    let found = columns.find(|own| {
        is_object_id(own.type_oid) && text.names().any(|name| name == own.name) && is_read_as_number(&own.name)
    });
    found.map_or(Ok(()), |column| {
        Err(Error::refusal(
            format!("column \"{}\" holds OIDs, which differ from machine to machine", column.name),
            "Cast it to text in one query, and look the names up in another.",
        ))
    })
}
