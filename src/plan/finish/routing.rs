//! Finds the inputs of a step that are matched against its shard key.

use crate::plan::locality::Locality;
use crate::plan::steps::{Purpose, Routing};
use crate::sql::tree::{Expr, From, JoinKind, Kind, Query, RelId, Rels, Source, Table, Write};

pub(super) fn of(rels: &Rels, query: &Query) -> Vec<Routing> {
    let filters_rows = query.write().is_none_or(Write::filters_rows);
    let Some(locality) = Locality::of_rows(rels, query).filter(|_| filters_rows) else { return Vec::new() };
    let tables: Vec<&Table> = query.tables().collect();
    let mut matches: Vec<Match<'_>> = Vec::new();
    for conjunct in required_conditions(query) {
        matches.extend(conjunct.equated().into_iter().filter_map(|(own, value)| Match::of(own, value, &tables)));
        if let (Kind::InQuery(list), [subject]) = (&conjunct.kind, &conjunct.args[..])
            && let [From::Table(table)] = list.from()
            && **list == Query::select_from(list.items().to_vec(), table.clone(), list.filter().to_vec())
        {
            let subjects = if subject.kind == Kind::Row { &subject.args[..] } else { &conjunct.args[..] };
            matches.extend(subjects.iter().zip(list.items()).filter_map(|(own, item)| Match::of(own, item, &[table])));
        }
    }
    matches.sort_by_key(|own| own.rel);
    let routing = |of_input: &[Match<'_>]| {
        let (positions, scheme) = locality.key_among(of_input.iter().map(|own| own.own))?;
        let (Match { step, rel, .. }, columns) =
            (of_input[0], positions.iter().map(|&at| of_input[at].column).collect());
        Some(Routing { step, rel, columns, scheme, prunes: true, purpose: Purpose::Saving })
    };
    matches.chunk_by(|a, b| a.rel == b.rel).filter_map(routing).collect()
}

/// An expression that must equal a column of an input.
#[derive(Clone, Copy)]
struct Match<'q> {
    own: &'q Expr,
    step: usize,
    rel: RelId,
    column: usize,
}

impl<'q> Match<'q> {
    fn of(own: &'q Expr, value: &Expr, tables: &[&Table]) -> Option<Self> {
        let Kind::Column(value) = value.kind else { return None };
        let Source::Input { step, columns } = &tables.iter().find(|table| table.rel == value.rel)?.source else {
            return None;
        };
        Some(Self { own, step: *step, rel: value.rel, column: columns.iter().position(|&index| index == value.index)? })
    }
}

/// The conditions, of WHERE and of joins, that every row of the result has met.
pub(super) fn required_conditions(query: &Query) -> Vec<&Expr> {
    fn of_joins(from: &From) -> Vec<&Expr> {
        let From::Join(join) = from else { return Vec::new() };
        match join.kind {
            JoinKind::Inner => join.on.iter().chain(of_joins(&join.left)).chain(of_joins(&join.right)).collect(),
            JoinKind::Left => of_joins(&join.left),
            JoinKind::Right => of_joins(&join.right),
            JoinKind::Full => Vec::new(),
        }
    }
    query.filter().iter().chain(query.from().iter().flat_map(of_joins)).collect()
}
