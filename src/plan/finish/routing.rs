//! Finds the inputs of a step that are matched against its shard key.

use crate::plan::locality::Locality;
use crate::plan::steps::{Purpose, Routing};
use crate::sql::tree::{Action, Expr, From, JoinKind, Kind, Query, Rels, Source, Table};

pub(super) fn of(rels: &Rels, query: &Query) -> Vec<Routing> {
    let filters_rows = query.write().is_none_or(|write| matches!(write.action, Action::Update(_) | Action::Delete));
    let Some(locality) = Locality::of_rows(rels, query).filter(|_| filters_rows) else { return Vec::new() };
    let mut conjuncts: Vec<&Expr> = query.filter().iter().collect();
    query.from().iter().for_each(|from| required_conditions(from, &mut conjuncts));
    let tables: Vec<&Table> = query.from().iter().flat_map(From::tables).collect();
    let mut routings: Vec<Routing> = Vec::new();
    let mut consider = |key: &Expr, value: &Expr, tables: &[&Table]| {
        let (Some(kind), Kind::Column(value)) = (locality.tied_kind(key), &value.kind) else { return };
        if let Some(Table { rel, source: Source::Input { step, columns } }) =
            tables.iter().find(|table| table.rel == value.rel)
            && let Some(column) = columns.iter().position(|&index| index == value.index)
            && routings.iter().all(|routing| routing.rel != *rel)
        {
            routings.push(Routing { step: *step, rel: *rel, column, kind, prunes: true, purpose: Purpose::Saving });
        }
    };
    for conjunct in conjuncts {
        match (&conjunct.kind, &conjunct.args[..]) {
            (Kind::Equals, [left, right]) => {
                consider(left, right, &tables);
                consider(right, left, &tables);
            }
            (Kind::InQuery(list), [subject]) => {
                if let Some(select) = list.select()
                    && let ([item], [From::Table(table)]) = (&select.items[..], &select.from[..])
                    && **list == Query::select_from(select.items.clone(), table.clone(), select.filter.clone())
                {
                    consider(subject, item, &[table]);
                }
            }
            _ => {}
        }
    }
    routings
}

/// The join conditions that every row of the result has met.
fn required_conditions<'q>(from: &'q From, conjuncts: &mut Vec<&'q Expr>) {
    let From::Join(join) = from else { return };
    if join.kind == JoinKind::Inner {
        conjuncts.extend(&join.on);
    }
    for (side, kept_by) in [(&join.left, JoinKind::Left), (&join.right, JoinKind::Right)] {
        if join.kind == JoinKind::Inner || join.kind == kept_by {
            required_conditions(side, conjuncts);
        }
    }
}
