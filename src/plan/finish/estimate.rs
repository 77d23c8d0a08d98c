//! How many rows a part of a query may give. The guesses only decide which part is gathered first.

use super::Planner;
use super::parts::{Condition, Leaf, Parts};
use crate::plan::keys::{self, Keys};
use crate::sql::tree::{Kind, Query, Source, Table};

const UNANALYZED_ROWS: f64 = 1000.0;
const ROWS_PER_KEY: f64 = 5.0;

pub(super) fn query_rows(planner: &Planner, query: &Query) -> f64 {
    let parts = Parts::of(query);
    let operands = parts.inner.iter().filter(|own| own.within.is_none()).map(|own| query_rows(planner, own.query));
    let rows = parts.leaves.iter().map(|leaf| leaf_rows(planner, leaf, &parts)).chain(operands).fold(1.0, f64::max);
    match query.select() {
        _ if query.limit.is_some() => rows.min(100.0),
        Some(select) if query.is_aggregated() && select.group_by.is_empty() => 1.0,
        _ if query.is_aggregated() => rows / 10.0,
        _ => rows,
    }
}

fn table_rows(planner: &Planner, table: &Table) -> f64 {
    let copies = if table.is_sharded() { planner.terms.machines as f64 } else { 1.0 };
    match (&table.source, table.query(), table.relation()) {
        (Source::Input { step, .. }, ..) => planner.notes[*step].rows,
        (_, Some(query), _) => query_rows(planner, query),
        (.., Some(relation)) if relation.rows > 0.0 => relation.rows * copies,
        _ => UNANALYZED_ROWS * copies,
    }
}

pub(super) fn leaf_rows(planner: &Planner, leaf: &Leaf<'_>, parts: &Parts<'_>) -> f64 {
    let mut rows = table_rows(planner, leaf.table);
    for Condition { expr, .. } in leaf.own_conditions() {
        let keys = || keys::demand(&planner.rels, &Query::select_from(vec![], leaf.table.clone(), vec![expr.clone()]));
        rows = match &expr.kind {
            Kind::InQuery(list) => rows.min(query_rows(planner, list) * ROWS_PER_KEY),
            _ if leaf.table.is_sharded() && keys() != Keys::All => rows.min(ROWS_PER_KEY),
            Kind::Equals | Kind::In | Kind::EqualsAny => rows / 20.0,
            _ => rows / 3.0,
        };
    }
    let matched = leaf.matches(parts).into_iter().filter(|(_, other, _)| !other.table.is_reference());
    matched.map(|(_, other, _)| table_rows(planner, other.table) * ROWS_PER_KEY).fold(rows, f64::min)
}
