//! Signs, other than foreign keys, that two tables' columns hold the same thing.

use std::collections::{BTreeSet, HashMap};

use super::source::{Database, SourceTable};
use crate::sql::tree::{Body, Expr, Kind, Table};
use crate::sql::walk::Node;

/// A table and one of its columns, by position.
pub type Place = (usize, usize);

/// What statements do with the tables.
#[derive(Default)]
pub struct Ties {
    /// The columns that they compare for equality, each pair both ways round.
    pub joins: BTreeSet<(Place, Place)>,
    pub written: BTreeSet<usize>,
}

impl Ties {
    pub fn of(statement: Node<'_>, database: &Database) -> Self {
        let position = |table: &Table| database.position(table.relation()?.family);
        let scans: HashMap<_, _> =
            statement.tables().into_iter().filter_map(|own| Some((own.rel, position(own)?))).collect();
        let place = |expr: &Expr| match expr.kind {
            Kind::Column(column) => Some((*scans.get(&column.rel)?, column.index)),
            _ => None,
        };
        let pair = |expr: &Expr| match (&expr.kind, &expr.args[..]) {
            (Kind::Equals, [left, right]) => place(left).zip(place(right)),
            (Kind::InQuery(query), [left]) => match &query.body {
                Body::Select(select) => place(left).zip(place(select.items.first()?)),
                _ => None,
            },
            _ => None,
        };
        Self {
            joins: statement.exprs().into_iter().filter_map(pair).flat_map(|(a, b)| [(a, b), (b, a)]).collect(),
            written: statement.queries().into_iter().filter_map(|query| position(&query.write()?.target)).collect(),
        }
    }

    pub fn of_all<'a>(each: impl Iterator<Item = &'a Self> + Clone) -> Self {
        Self {
            joins: each.clone().flat_map(|own| &own.joins).copied().collect(),
            written: each.flat_map(|own| &own.written).copied().collect(),
        }
    }
}

/// What other tables would call a column's values, in small letters with no underscores. Every table's `id` is another
/// thing, so that of `companies` is `companyid` or `company`. Tables share a name such as `created_at` for no such reason.
pub fn names_of_key(table: &SourceTable, column: usize) -> Vec<String> {
    let plain = |name: &str| name.to_lowercase().replace('_', "");
    let (name, rows) = (plain(&table.columns[column].name), plain(&table.name));
    let is_generic = ["id", "uuid"].contains(&&*name) || table.primary_key == [column] && !name.ends_with("id");
    if table.columns[column].is_time {
        return Vec::new();
    } else if !is_generic {
        return vec![name];
    }
    let endings = [("", ""), ("s", ""), ("es", ""), ("ies", "y")];
    let singulars =
        endings.into_iter().filter_map(|(plural, singular)| Some(rows.strip_suffix(plural)?.to_owned() + singular));
    singulars.flat_map(|one| [format!("{one}{name}"), one]).collect()
}
