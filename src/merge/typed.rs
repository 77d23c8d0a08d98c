//! Whether the proxy can carry out a planned merge, given the types of its columns.

use super::{Combine, Comparable, SortKey};
use crate::placement::schema::Schema;
use crate::plan::{Column, Merge, Order, Part};
use crate::wire::oid;

pub struct TypedMerge {
    pub plan: Merge,
    pub order: Vec<SortKey>,
    pub groups: Option<(Vec<SortKey>, Vec<Combine>)>,
}

/// Gives `None` unless the proxy compares and adds every such column exactly as Postgres does.
pub fn type_merge(plan: Merge, columns: &[Column], schema: &Schema) -> Option<TypedMerge> {
    let comparable = |column: usize, in_order: bool| {
        let kind = Comparable::of(columns[column].type_oid)?;
        let collation = columns[column].collation.as_ref().and_then(|name| schema.collation(name));
        let agrees = collation.is_some_and(|collation| collation.bytewise || (collation.deterministic && !in_order));
        (agrees || !kind.is_collatable()).then_some(kind)
    };
    let key = |order: &Order, kind| SortKey {
        column: order.column,
        kind,
        descending: order.descending,
        nulls_first: order.nulls_first,
    };
    let Some(grouping) = &plan.grouping else {
        let order =
            plan.order.iter().map(|order| Some(key(order, comparable(order.column, true)?))).collect::<Option<_>>()?;
        return Some(TypedMerge { plan, order, groups: None });
    };
    let exact = |column: usize| Some(columns[column].type_oid).filter(|oid| matches!(*oid, oid::INT8 | oid::NUMERIC));
    let combine = |part: &Part| {
        Some(match *part {
            Part::Key(column) => Combine::First { column },
            Part::Count(column) => Combine::Count { column },
            Part::Sum(column) => Combine::Sum { column, type_oid: exact(column)? },
            Part::Avg { sum, count } => Combine::Avg { sum, sum_type_oid: exact(sum)?, count },
            Part::Extreme { shown, compared, greatest } => {
                Combine::Extreme { shown, compared, kind: comparable(compared, true)?, greatest }
            }
        })
    };
    let output_kind = |order: &Order| match grouping.outputs[order.column] {
        Part::Key(column) | Part::Count(column) | Part::Sum(column) | Part::Extreme { compared: column, .. } => {
            comparable(column, true)
        }
        Part::Avg { .. } => Comparable::of(oid::NUMERIC),
    };
    let order = plan.order.iter().map(|order| Some(key(order, output_kind(order)?))).collect::<Option<_>>()?;
    let group_key = |&column: &usize| {
        Some(SortKey { column, kind: comparable(column, false)?, descending: false, nulls_first: false })
    };
    let keys = grouping.keys.iter().map(group_key).collect::<Option<_>>()?;
    let outputs = grouping.outputs.iter().map(combine).collect::<Option<_>>()?;
    Some(TypedMerge { plan, order, groups: Some((keys, outputs)) })
}
