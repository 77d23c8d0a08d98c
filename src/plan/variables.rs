//! Which of a function's variables hold nothing but its key, or the row that a trigger fired for.
//!
//! Each is bound as a parameter, so that the planner can follow it as it does a client's. The order of
//! the code is ignored: a variable counts only if every assignment to it does.

use std::collections::BTreeSet;

use super::body::Body;
use crate::placement::KeyKind;
use crate::placement::schema::{Argument, Function, Holds, Relation};
use crate::sql::bind::{Variables, bind_with};
use crate::sql::constant::Origin;
use crate::sql::names::Names;
use crate::sql::quote;
use crate::sql::session::{Replacement, replace};
use crate::sql::text::Text;
use crate::sql::tree::{Expr, Kind};
use crate::sql::walk::Node;

/// The number of a parameter that no statement of a function has.
const MARKER: usize = 60_000;

/// What code is given to keep to.
#[derive(Clone, Copy)]
pub(super) enum Subject<'a> {
    Argument(&'a Function, &'a Argument),
    /// NEW and OLD. Both keys are the machine's own, or its guard fails the write.
    Row(&'a Relation),
}

pub(super) fn parameter(index: usize) -> Expr {
    Expr::of(Origin::Parameter(index))
}

impl Subject<'_> {
    /// The parameter that stands for the key. A row's columns are numbered by their positions.
    pub fn key(self) -> Option<(usize, KeyKind)> {
        match self {
            Self::Argument(_, argument) => Some((argument.number?.checked_sub(1)?, argument.key_kind?)),
            Self::Row(table) => table.hashed_key(),
        }
    }

    pub fn is_key(self, expr: &Expr) -> bool {
        let Some((index, kind)) = self.key() else { return false };
        match &expr.kind {
            Kind::Cast(cast, _) => cast.kind == kind && !cast.array && self.is_key(&expr.args[0]),
            Kind::Call(call) => call.template[0] == "coalesce(" && expr.args.iter().all(|arg| self.is_key(arg)),
            Kind::Template(parts) if parts[0].starts_with("CASE") => {
                let gives = |before: &str| ["THEN", "ELSE"].iter().any(|word| before.contains(word));
                parts.iter().zip(&expr.args).all(|(before, arg)| !gives(before) || self.is_key(arg))
            }
            _ => *expr == parameter(index),
        }
    }
}

/// Starts from the hope that every variable counts, and drops those that an assignment spoils.
struct Hope<'a> {
    subject: Subject<'a>,
    keys: BTreeSet<&'a str>,
    rows: BTreeSet<&'a str>,
    spoiled_fields: BTreeSet<&'a str>,
}

/// Gives `None` if the code changes the argument itself.
pub(super) fn variables(subject: Subject<'_>, body: &Body, names: Names<'_>, max_depth: usize) -> Option<Variables> {
    let assigned =
        body.assignments.iter().filter_map(|own| if let [name] = &own.target[..] { Some(&**name) } else { None });
    let mut hope = Hope { subject, keys: assigned.collect(), rows: BTreeSet::new(), spoiled_fields: BTreeSet::new() };
    match subject {
        Subject::Argument(function, argument) => {
            hope.keys.retain(|name| function.routine.arguments.iter().all(|other| other.name != *name));
            // Its `$n` is bound as its value at the call.
            let number = format!("${}", argument.number?);
            body.assignments.iter().all(|own| !own.target.contains(&number)).then_some(())?;
            hope.keys.insert(&argument.name);
        }
        Subject::Row(_) => hope.rows = hope.keys.iter().copied().chain(["new", "old"]).collect(),
    }
    let (_, kind) = subject.key()?;
    hope.keys.retain(|name| body.types.iter().all(|(own, written)| own != name || keeps_key(written, kind, names)));
    loop {
        let (variables, before) = (hope.variables()?, (hope.keys.len(), hope.rows.len(), hope.spoiled_fields.len()));
        let is_key = |value: Option<&str>| {
            let sql = value.map(|value| format!("SELECT {value}"));
            let tree = sql.and_then(|sql| bind_with(&Text::new(&sql, true), names, max_depth, &variables, None).ok());
            tree.is_some_and(|tree| matches!(tree.query.items(), [item] if subject.is_key(item)))
        };
        body.assignments.iter().for_each(|own| hope.assign(&own.target, own.value.as_deref(), is_key));
        if before == (hope.keys.len(), hope.rows.len(), hope.spoiled_fields.len()) {
            return Some(variables);
        }
    }
}

/// Whether a key is still itself once it is in a variable of this type, as `'01'` in an integer is not.
fn keeps_key(written: &str, kind: KeyKind, names: Names<'_>) -> bool {
    let text = Text::new(written, true);
    if let Some((name, _)) = text.qualified_name(0).filter(|(_, end)| text.after(*end, "% type").is_some()) {
        let column = name
            .split_last()
            .and_then(|(column, table)| names.relation(table)?.columns.iter().find(|own| own.name == *column));
        return column.is_none_or(|column| column.key_kind == Some(kind));
    }
    let name = text.qualified_name(0).and_then(|(mut name, _)| name.pop()).unwrap_or_default();
    let domain = names.schema.user_types().find(|own| own.name.ends_with(&format!(".{name}")));
    if let Some(Holds::Base(base)) = domain.and_then(|own| own.holds) {
        return KeyKind::of_type(base) == Some(kind);
    }
    let is_one_of = |types: &[&str]| text.after_any(text.skip(0, &["pg_catalog ."]), types);
    match kind {
        KeyKind::Integer | KeyKind::Uuid => is_one_of(&["real", "float4", "float8", "float", "double"]).is_none(),
        KeyKind::Text => is_one_of(&["text", "varchar", "character varying"]).is_some() && !text.mentions("collate"),
        KeyKind::Date => is_one_of(&["date"]) == Some(text.len()),
        KeyKind::Timestamp => is_one_of(&["timestamp without time zone", "timestamp"]) == Some(text.len()),
        KeyKind::Timestamptz => is_one_of(&["timestamptz", "timestamp with time zone"]) == Some(text.len()),
    }
}

impl<'a> Hope<'a> {
    fn assign(&mut self, target: &'a [String], value: Option<&str>, is_key: impl Fn(Option<&str>) -> bool) {
        match target {
            [name] => {
                let source = value.map(|value| Text::new(value, true)).filter(|value| value.len() == 1);
                if !source.and_then(|value| value.name(0)).is_some_and(|source| self.rows.contains(&*source)) {
                    self.rows.remove(&**name);
                }
                if self.keys.contains(&**name) && !is_key(value) {
                    self.keys.remove(&**name);
                }
            }
            [row, field] if self.rows.contains(&**row) => {
                let is_key_field =
                    |table: &Relation| table.hashed_key().is_some_and(|(key, _)| table.columns[key].name == *field);
                if !(matches!(self.subject, Subject::Row(table) if is_key_field(table)) && is_key(value)) {
                    self.spoiled_fields.insert(field);
                }
            }
            // The first name may be a block's label.
            parts => {
                self.keys.retain(|name| parts.iter().all(|part| part != name));
                self.rows.retain(|name| parts.iter().all(|part| part != name));
            }
        }
    }

    fn variables(&self) -> Option<Variables> {
        let key = parameter(self.subject.key()?.0);
        let bare = self.keys.iter().map(|&name| (name.to_owned(), key.clone())).collect();
        let records = match self.subject {
            Subject::Argument(function, argument) => {
                self.keys.get(&*argument.name)?;
                vec![(function.name.clone(), vec![(argument.name.clone(), key)])]
            }
            Subject::Row(table) => {
                let value = |name: &str, index| match self.spoiled_fields.contains(name) {
                    true => Expr::sql("unknown"),
                    false => parameter(index),
                };
                let fields = table.columns.iter().enumerate().map(|(at, own)| (own.name.clone(), value(&own.name, at)));
                self.rows.iter().map(|&name| (name.to_owned(), fields.clone().collect())).collect()
            }
        };
        Some(Variables { bare, records })
    }
}

/// Of the `replacements` that put values in place of variables, the `bare` ones are for unqualified names. Gives one of those
/// names if a column may have it too.
pub fn names_a_column(
    text: &Text<'_>,
    replacements: &[Replacement],
    bare: &[usize],
    names: Names<'_>,
    max_depth: usize,
) -> Option<String> {
    let is_doubtful = |name: &String| {
        let is_elsewhere =
            |at| text.name(at).as_ref() == Some(name) && !replacements.iter().any(|(own, _)| own.contains(&at));
        names.schema.has_column(name) || (0..text.len()).any(is_elsewhere)
    };
    let has_tables = ["from", "into", "update"].into_iter().any(|word| text.mentions(word));
    let doubtful = bare
        .iter()
        .filter(|_| has_tables)
        .filter_map(|&at| Some((at, text.name(replacements[at].0.start).filter(is_doubtful)?)));
    // Where the binder takes the name for the variable, it reads the statement as it does with a parameter there.
    let uses = |at: usize, name: Option<&String>| {
        let marker = name.map_or_else(|| format!("${MARKER}"), |name| quote::name(name));
        let mut own = replacements.to_vec();
        own[at].1 = marker;
        let bare = name.map(|name| (name.clone(), parameter(MARKER - 1))).into_iter().collect();
        let sql = replace(text, own);
        let tree =
            bind_with(&Text::new(&sql, true), names, max_depth, &Variables { bare, records: Vec::new() }, None).ok()?;
        Some(Node::Query(&tree.query).exprs().into_iter().filter(|expr| **expr == parameter(MARKER - 1)).count())
    };
    doubtful
        .into_iter()
        .find(|(at, name)| uses(*at, Some(name)).is_none_or(|count| Some(count) != uses(*at, None)))
        .map(|(_, name)| name)
}
