//! The second stage of planning: a statement's exact text, for several machines.

use super::column_types::ColumnTypes;
use super::finish::{Terms, Trust, pipeline};
use super::locality::runs_as_written;
use super::merge::{Merge, merge};
use super::repeats::unite_repeats;
use super::route::keep_settings_at_home;
use super::routine::resolve_inlined;
use super::sample::{Sample, resolve_whole};
use super::steps::{InsertRows, Pipeline, Step, StepSql};
use super::system_columns::make_portable;
use crate::error::Result;
use crate::placement::schema::{Function, Schema, TypeForm};
use crate::sql::names::Names;
use crate::sql::text::Text;
use crate::sql::tree::Tree;
use crate::sql::walk::Node;

/// The merge is used if the types of its columns allow, which only Postgres can tell.
pub struct Spread {
    pub merge: Option<Merge>,
    pub pipeline: Result<Pipeline>,
    pub gives_rows: bool,
    pub column_types: ColumnTypes,
}

pub fn spread(text: &Text<'_>, names: Names<'_>, needs_home: bool, terms: Terms, max_depth: usize) -> Result<Spread> {
    if let Some(spread) = from_sample(text, names, terms, max_depth) {
        return Ok(spread);
    }
    let tree = resolve_whole(text, names, max_depth)?;
    let has_calls = Node::Query(&tree.query).has_keyed_call();
    let spread = from_tree(text, tree, names, needs_home, terms)?;
    // A function that keeps to one key may be called for keys on several machines.
    let inlined = || from_tree(text, resolve_inlined(text, names, max_depth).ok()?, names, needs_home, terms).ok();
    let inlined = (has_calls && spread.merge.is_none() && spread.pipeline.is_err()).then(inlined).flatten();
    Ok(inlined.filter(|own| own.pipeline.is_ok()).unwrap_or(spread))
}

fn from_tree(text: &Text<'_>, mut tree: Tree, names: Names<'_>, needs_home: bool, terms: Terms) -> Result<Spread> {
    if !runs_as_written(&tree.rels, &tree.query) {
        make_portable(&mut tree);
    }
    unite_repeats(&mut tree)?;
    let needs_home = keep_settings_at_home(&mut tree.query) || needs_home;
    let may_merge = terms.trust == Trust::Constants && !needs_home && !tree.has_inlined;
    let (merge, column_types) =
        (merge(&tree, terms.owned_only).filter(|_| may_merge), ColumnTypes::of(&tree.query, names.schema));
    Ok(Spread { merge, gives_rows: tree.query.width() > 0, column_types, pipeline: pipeline(text, tree, terms) })
}

fn from_sample(text: &Text<'_>, names: Names<'_>, terms: Terms, max_depth: usize) -> Option<Spread> {
    let sample = (terms.trust == Trust::Constants).then(|| Sample::of(text, names, max_depth))??;
    let (tree, all) = sample.into_rows(text)?;
    let column_types = ColumnTypes::of(&tree.query, names.schema);
    let (gives_rows, mut pipeline) = (tree.query.width() > 0, pipeline(text, tree, terms).ok()?);
    let [Step { sql: StepSql::Rows { rows, .. }, .. }] = &mut pipeline.steps[..] else { return None };
    *rows = InsertRows::Written(Box::new(all));
    Some(Spread { merge: None, pipeline: Ok(pipeline), gives_rows, column_types })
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
