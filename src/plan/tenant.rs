//! Statements whose keys the session has named once, in a setting.
//!
//! A query or a policy may compare a key with any setting. `keyway.key = 'org=42'` does so for tables that have no policy:
//! the comparison is added to the statement's text, which is then planned like any other.

use super::checks::arbiters_elsewhere;
use super::keys::computed::{Computation, Computations, Givens, is_of_settings};
use super::keys::{self, Keys, OpenKeys};
use super::policies::Policies;
use super::route::as_query;
use super::sample::resolve_whole;
use super::splice;
use crate::error::{Error, Result, code};
use crate::placement::Scheme;
use crate::placement::schema::{Relation, Trait};
use crate::sql::names::{Effect, Effects, Names};
use crate::sql::text::Text;
use crate::sql::tree::{Query, Rels, Table, Tree};
use crate::sql::walk::Node;

/// The part of `keyway.key` after its column.
pub const KEY_VALUE: &str = "pg_catalog.regexp_replace(pg_catalog.current_setting('keyway.key'), '^[^=]*=', '')";

/// How a statement keeps to `keyway.key`.
pub struct Confinement {
    /// The SQL to put before some of its tokens.
    additions: Vec<(usize, String)>,
    /// These two are for a statement that has had its additions. They must be the session's key and no other.
    pub used: OpenKeys,
    pub stored: OpenKeys,
}

/// Puts computations in the query, and gives those of its defaults.
fn compute(rels: &Rels, query: &mut Query, names: Names<'_>, computations: &mut Computations) -> Givens {
    let mut givens = Givens::default();
    computations.replace_in(rels, query, names);
    for write in query.writes() {
        let (Some(insert), Some(table), Some(key)) = (write.insert(), write.target.relation(), write.target.key())
        else {
            continue;
        };
        for (column, kind) in key.parts().filter(|(own, _)| !insert.columns.contains(&own.index)) {
            let Some(value) = table.columns[column.index].default.clone().filter(|sql| is_of_settings(sql, names))
            else {
                continue;
            };
            givens.stored.insert(
                column,
                Keys::Value(kind, computations.add(Computation { value, condition: "true".to_owned() })),
            );
        }
    }
    givens
}

/// The statement's keys, if the settings have a say in them. Adds to the `literals` that this holds for.
pub(super) fn narrowed(
    rels: &Rels,
    query: &Query,
    effects: &Effects,
    names: Names<'_>,
    max_depth: usize,
    literals: &mut Vec<(usize, Box<str>)>,
) -> Option<OpenKeys> {
    let may_change = effects.has(Effect::Settings) || effects.conduct.unread.is_some();
    if may_change
        || !effects.has(Effect::ReadsSession) && !Node::Query(query).any_table(|own| own.has(Trait::RowSecurity))
    {
        return None;
    }
    let (mut query, mut computations) = (query.clone(), Computations::default());
    let defaults = compute(rels, &mut query, names, &mut computations);
    let mut givens = Policies { names, max_depth, computations: &mut computations }.givens(&query);
    for (column, keys) in defaults.stored {
        let known = givens.stored.remove(&column);
        givens.stored.insert(column, Keys::intersection(known.into_iter().chain([keys])));
    }
    Some(computations.open(&keys::demand_given(rels, &query, &givens), literals))
        .filter(|own| !own.computations.is_empty())
}

pub fn cannot_confine(what: &str) -> Error {
    Error::refusal(
        format!("keyway.key can't keep {what} to its key"),
        "Use a plain query on the tables, or reset keyway.key.",
    )
}

/// For a statement that uses sharded tables, under a `keyway.key` that names this column.
pub fn confine(
    text: &Text<'_>,
    column: &str,
    effects: &Effects,
    names: Names<'_>,
    max_depth: usize,
    literals: &mut Vec<(usize, Box<str>)>,
) -> Result<Option<Confinement>> {
    let has_it = |table: &Relation| table.key_part(column).is_some();
    if !effects.tables.iter().flat_map(|own| names.schema.relations_named(&own.name)).any(|own| has_it(own)) {
        return match names.schema.relations().any(|own| has_it(own)) {
            true => Ok(None),
            false => Err(Error::new(
                code::INVALID_PARAMETER,
                format!("keyway.key names column \"{column}\", which is no table's shard key"),
            )
            .hint("Set it to the key's column and value, as in 'org=42'.")),
        };
    }
    if effects.has(Effect::Settings) && text.sql.contains("keyway.key") {
        return Err(cannot_confine("a statement that changes it"));
    }
    let query_text = as_query(text);
    let text = &Text::new(query_text.as_deref().unwrap_or(text.sql), text.standard_strings);
    let Tree { mut query, rels, .. } = resolve_whole(text, names, max_depth)?;
    // A view has it if it shows the key of such a table. Whatever is left out fails the test of `used`.
    let condition = |table: &Table, scheme: &Scheme, name: &dyn Fn(usize) -> String| {
        let part = Node::Table(table).tables().into_iter().find_map(|own| own.relation()?.key_part(column))?;
        Some(format!("{} = CAST({KEY_VALUE} AS {})", name(part), scheme.kinds.get(part)?.type_name()))
    };
    let is_guarded = |write: &_| !arbiters_elsewhere(write).is_empty();
    let additions = splice::additions(text, &rels, &query, false, &condition, &is_guarded)
        .ok_or_else(|| cannot_confine("MERGE or TABLE"))?;
    let mut computations = Computations::default();
    let givens = compute(&rels, &mut query, names, &mut computations);
    let [used, stored] = keys::values_of(&rels, &query, &givens, column).map(|keys| computations.open(&keys, literals));
    Ok(Some(Confinement {
        additions: additions.into_iter().enumerate().filter(|(_, sql)| !sql.is_empty()).collect(),
        used,
        stored,
    }))
}

impl Confinement {
    /// For any statement of the shape that it was made for.
    pub fn applied_to(&self, text: &Text<'_>) -> String {
        let mut sql = text.sql.to_owned();
        for (at, added) in self.additions.iter().rev() {
            let place = if *at < text.len() { text.span(*at..at + 1).start } else { text.span(at - 1..*at).end };
            sql.insert_str(place, &format!(" {added} "));
        }
        sql
    }
}
