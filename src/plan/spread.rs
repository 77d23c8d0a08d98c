//! The second stage of planning: a statement's exact text, for several machines.

use super::finish::{Terms, Trust, pipeline};
use super::merge::{Merge, merge};
use super::repeats::unite_repeats;
use super::route::{Route, keep_settings_at_home};
use super::routine::resolve;
use super::steps::Pipeline;
use crate::error::Result;
use crate::placement::schema::{Function, Schema, TypeForm};
use crate::sql::names::Names;
use crate::sql::text::Text;

/// The merge is used if the types of its columns allow, which only Postgres can tell.
pub struct Spread {
    pub merge: Option<Merge>,
    pub pipeline: Result<Pipeline>,
    pub gives_rows: bool,
}

pub fn spread(text: &Text<'_>, names: Names<'_>, route: &Route, terms: Terms, max_depth: usize) -> Result<Spread> {
    let mut tree = resolve(text, names, max_depth)?;
    unite_repeats(&mut tree)?;
    let needs_home = keep_settings_at_home(&mut tree.query) || route.needs_home;
    let merge = merge(&tree, terms.owned_only).filter(|_| terms.trust == Trust::Constants && !needs_home);
    Ok(Spread { merge, gives_rows: tree.query.width() > 0, pipeline: pipeline(text, tree, terms) })
}

/// Whether it calls a function that may treat a domain's value unlike its base type's. Casting to the domain for the others
/// would only cost, and would fail on a value that breaks a NOT VALID check.
pub fn tells_domains(text: &Text<'_>, schema: &Schema) -> bool {
    let is_polymorphic = |oid: &u32| schema.type_of(*oid).is_none_or(|own| own.form == TypeForm::Pseudo);
    let mut called = (0..text.len()).filter(|&at| text.is(at + 1, "(")).filter_map(|at| text.name(at));
    called.any(|name| {
        let all: Vec<&Function> = schema.functions_named(&name).collect();
        let may_tell = |own: &&Function| all.len() > 1 || own.takes.iter().flatten().any(is_polymorphic);
        matches!(&*name, "pg_typeof" | "array_agg") || all.iter().filter(|own| own.schema != "pg_catalog").any(may_tell)
    })
}
