//! How many rows a part of a query may give. The guesses only decide which part is gathered first.

use super::Planner;
use super::parts::{Leaf, Parts};
use crate::plan::keys::{self, Keys};
use crate::plan::steps::Cut;
use crate::sql::tree::{Expr, Kind, Query, Source, Table};
use crate::sql::walk::Node;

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

fn selectivity(condition: &Expr) -> f64 {
    match condition.kind {
        Kind::And => condition.args.iter().map(selectivity).product(),
        Kind::Or => condition.args.iter().map(selectivity).sum::<f64>().min(1.0),
        Kind::Equals | Kind::In | Kind::EqualsAny => 1.0 / 20.0,
        _ => 1.0 / 3.0,
    }
}

fn is_key(table: &Table, expr: &Expr) -> bool {
    table.key().is_some_and(|key| expr.kind == Kind::Column(key.columns[0]))
}

fn leaf_rows(planner: &Planner, leaf: &Leaf<'_>, parts: &Parts<'_>) -> f64 {
    let mut rows = table_rows(planner, leaf.table);
    for expr in leaf.filter() {
        let keys = || keys::demand(&planner.rels, &Query::select_from(vec![], leaf.table.clone(), vec![expr.clone()]));
        rows = match &expr.kind {
            // A stored table's value, such as a supplier's id, may be in any number of rows.
            Kind::InQuery(list) if !Node::Query(list).has_stored() || is_key(leaf.table, &expr.args[0]) => {
                rows.min(query_rows(planner, list) * ROWS_PER_KEY)
            }
            _ if leaf.table.is_sharded() && keys() != Keys::All => rows.min(ROWS_PER_KEY),
            _ => rows * selectivity(&expr),
        };
    }
    let matched = leaf.matches(parts, &planner.rels).into_iter().filter(|(_, known)| !known.table.is_reference());
    matched.map(|(own, known)| table_rows(planner, known.table) * rows_per_value(leaf.table, own)).fold(rows, f64::min)
}

fn rows_per_value(table: &Table, column: &Expr) -> f64 {
    let key = table.relation().map(|own| Expr::columns(table.rel, own.primary_key.iter().copied()));
    if key.is_some_and(|key| key == [column.clone()]) { 1.0 } else { ROWS_PER_KEY }
}

/// Its rows, and a charge for each table that the machines could have joined it to: the rows must go back to meet it.
pub(super) fn gathering_cost(planner: &Planner, leaf: &Leaf<'_>, parts: &Parts<'_>) -> f64 {
    // A piece goes first, since it is what keeps the other tables' rows few.
    if planner.terms.cut == Some(Cut::Table(leaf.table.rel)) {
        return 0.0;
    }
    let rows = leaf_rows(planner, leaf, parts);
    let charges = leaf.joins(parts).filter_map(|(own, other, column)| {
        let column = Expr::leaf(Kind::Column(column));
        let met = || leaf_rows(planner, other, parts).min(rows * rows_per_value(other.table, &column));
        (is_key(leaf.table, own) && is_key(other.table, &column)).then(met)
    });
    // At half, so that of two such tables the smaller still goes first.
    rows + charges.sum::<f64>() / 2.0
}
