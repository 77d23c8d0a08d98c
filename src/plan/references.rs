//! Joins along a foreign key that doesn't spell out the shard key, such as an ORM's `lines.order_id = orders.id`.
//!
//! The machines keep such rows under one key, so the join implies that the keys are equal. Once the
//! tree says so, the rest of the planner finds the join co-located.

use std::collections::HashMap;
use std::sync::Arc;

use crate::placement::schema::Relation;
use crate::sql::tree::{Body, ColumnRef, Expr, From, Kind, Query, RelId};
use crate::sql::walk::{Node, NodeMut};

/// Sharded tables, with their keys.
type Tables = HashMap<RelId, (Vec<ColumnRef>, Arc<Relation>)>;

fn tables_of(query: &Query) -> Tables {
    let tables = query.tables().chain(query.write().map(|write| &write.target));
    tables.filter_map(|table| Some((table.rel, (table.key()?.columns, Arc::clone(table.relation()?))))).collect()
}

pub(super) fn tie_joins(query: &mut Query) {
    // A subquery can't name just any column of a query that is grouped.
    let ungrouped = Node::Query(query).queries().into_iter().filter(|query| !query.is_aggregated());
    let ungrouped: Tables = ungrouped.flat_map(tables_of).collect();
    NodeMut::Query(query).each_query(|query| {
        let own = tables_of(query);
        let (from, filter) = match &mut query.body {
            Body::Select(select) => (&mut select.from, &mut select.filter),
            Body::Write(write) if write.filters_rows() => (&mut write.from, &mut write.filter),
            _ => return,
        };
        let mut pending: Vec<&mut From> = from.iter_mut().collect();
        while let Some(from) = pending.pop() {
            if let From::Join(join) = from {
                tie(&mut join.on, [&own, &ungrouped]);
                pending.extend([&mut join.left, &mut join.right]);
            }
        }
        tie(filter, [&own, &ungrouped]);
    });
}

fn tie(conjuncts: &mut Vec<Expr>, scopes: [&Tables; 2]) {
    let identify = |expr: &Expr| {
        let Kind::Column(column) = expr.kind else { return None };
        let (key, relation) = scopes.iter().find_map(|tables| tables.get(&column.rel))?;
        let own = relation.columns.get(column.index).filter(|own| own.key_kind.is_some())?;
        Some((own.identifies.as_ref()?, key, relation.has_null_keys().then_some((relation.family, column.index))))
    };
    for at in 0..conjuncts.len() {
        let pair = conjuncts[at].equated().first().and_then(|(left, right)| identify(left).zip(identify(right)));
        // A row that meets itself may have a null key. One that points to another has none.
        let pair = pair.filter(|(left, right)| left.0 == right.0 && (left.2.is_none() || left.2 != right.2));
        let Some(((_, left, _), (_, right, _))) = pair else { continue };
        for (left, right) in left.iter().zip(right).filter(|(left, right)| left != right) {
            let [left, right] = [left, right].map(|&column| Expr::leaf(Kind::Column(column)));
            if !conjuncts.iter().any(|conjunct| conjunct.equated().contains(&(&left, &right))) {
                conjuncts.push(Expr::equals(left, right));
            }
        }
    }
}
