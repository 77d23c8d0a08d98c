//! Rewrites of subqueries that Postgres would make for tables, or wouldn't need, given their indexes.

use std::collections::HashMap;

use super::{Planner, numbered};
use crate::plan::aggregate::{Decomposable, decomposable};
use crate::sql::tree::{Expr, From, Join, JoinKind, Kind, Query, RelId, Rels, Select, Source, Table};
use crate::sql::walk::{Node, NodeMut};
use crate::wire::oid;

/// Its parts, if it has only a select list, FROM and WHERE, and is the same each time.
fn bare(query: &Query) -> Option<&Select> {
    let Select { items, from, filter, .. } = query.select()?.clone();
    let is_bare = *query == Select { items, from, filter, ..Select::default() }.into_query();
    query.select().filter(|_| {
        is_bare && !query.expands_rows() && query.partitions().is_empty() && !Node::Query(query).is_volatile()
    })
}

fn has_subquery(expr: &Expr) -> bool {
    Node::Expr(expr).any_expr(|part| part.subquery().is_some())
}

/// Whether an expression means the same in the query around its own. A constant would be an ordinal there, a row
/// or an array would be taken apart, an AND would merge with another, and a COLLATE would outrank others.
fn can_move_out(item: &Expr) -> bool {
    let collates = |part: &Expr| matches!(&part.kind, Kind::Template(text) if text.iter().any(|own| own.to_ascii_uppercase().contains("COLLATE")));
    let node = Node::Expr(item);
    let is_constructor = |part: &Expr| part.is_anonymous_row() || part.kind == Kind::Array;
    !node.is_closed()
        && !matches!(item.kind, Kind::And | Kind::Or)
        && !has_subquery(item)
        && !node.any_expr(|part| collates(part) || is_constructor(part))
}

/// Whether it is safe, but for overflow, on the rows that no outer row asks about.
fn cannot_fail(expr: &Expr) -> bool {
    const SAFE: [&str; 11] = ["", "+", "-", "*", "<", "<=", ">", ">=", "<>", "IS NULL", "IS NOT NULL"];
    let is_safe = match &expr.kind {
        Kind::Column(_) | Kind::And | Kind::Or | Kind::Equals | Kind::In => true,
        Kind::Template(text) => text.iter().all(|own| SAFE.contains(&own.trim_matches([' ', '(', ')']))),
        _ => false,
    };
    Node::Expr(expr).is_closed() || is_safe && expr.args.iter().all(cannot_fail)
}

/// Empties the select list of each EXISTS that shows this table's columns, so that they aren't gathered.
pub(super) fn trim_exists(planner: &mut Planner, query: &mut Query, rel: RelId) {
    NodeMut::Query(query).each(|node| {
        if let NodeMut::Expr(Expr { kind: Kind::Exists(inner), .. }) = node
            && inner.items().iter().any(|item| item.rel() == Some(rel))
            && inner.items().iter().all(|item| item.rel().is_some() || item.constant().is_some())
            && inner.order_by.is_empty()
            && let Some(select) = inner.select_mut()
            && select.group_by.is_empty()
            && select.distinct_on.is_none()
        {
            select.items = vec![Expr::sql("true")];
            planner.checks_privileges = true;
        }
    });
}

/// Joins a query that aggregates with its only table, a plain subquery, so that the machines can aggregate.
pub(super) fn flatten(planner: &mut Planner, query: &mut Query) -> Option<()> {
    let [From::Table(Table { rel, source: Source::Derived { query: inner, .. } })] = query.from() else {
        return None;
    };
    let (rel, exprs) = (*rel, query.own_exprs());
    let stays_apart = |expr: &&Expr| expr.subquery().is_some() || matches!(expr.kind, Kind::WholeRow(_));
    let applies = query.is_aggregated()
        && !query.select()?.has_grouping_sets()
        && !exprs.iter().any(stays_apart)
        && !inner.is_aggregated()
        && Node::Query(inner).is_closed()
        && inner.items().iter().all(can_move_out);
    let Select { items, from, filter, .. } = bare(inner).filter(|_| applies)?.clone();
    planner.checks_privileges |= !Expr::columns(rel, 0..items.len()).iter().all(|column| exprs.contains(&column));
    NodeMut::Query(query).replace(&mut |expr| match expr.kind {
        Kind::Column(own) if own.rel == rel && items[own.index].is_column() => Some(items[own.index].clone()),
        Kind::Column(own) if own.rel == rel => Some(Expr::template("(?)", [items[own.index].clone()])),
        _ => None,
    });
    let select = query.select_mut()?;
    select.from = from;
    select.filter.splice(..0, filter);
    Some(())
}

/// Gathered rows have no index, so a subquery that aggregates those which match an outer row would scan them all for
/// each. This groups them once, and joins the groups to the outer rows.
pub(super) fn decorrelate(rels: &mut Rels, query: &mut Query) {
    // A lock would reach the groups, even from a query further out.
    if Node::Query(query).has_locks() {
        return;
    }
    // Copies of a subquery must stay alike, as `plan::repeats` explains.
    let mut groups = HashMap::new();
    NodeMut::Query(query).each_query(|query| {
        let is_aggregated = query.is_aggregated();
        let Some(Select { items, from, filter, .. }) = query.select_mut() else { return };
        for expr in filter.iter_mut().chain(items.iter_mut().filter(|_| !is_aggregated)) {
            NodeMut::Expr(expr).walk(&mut |node| {
                if let NodeMut::Expr(Expr { kind: Kind::Subquery(inner), .. }) = node {
                    join_groups(rels, &mut groups, from, inner);
                }
                matches!(node, NodeMut::Expr(_))
            });
        }
    });
}

/// Whether grouping by one column puts together exactly the values that equal some value of the other.
fn compare_alike(rels: &Rels, a: &Expr, b: &Expr) -> bool {
    const GROUPABLE: [u32; 7] =
        [oid::BOOL, oid::BYTEA, oid::FLOAT4, oid::FLOAT8, oid::NUMERIC, oid::TIME, oid::INTERVAL];
    let (Kind::Column(own), Kind::Column(other)) = (&a.kind, &b.kind) else { return false };
    let (own, other) = (rels.column(*own), rels.column(*other));
    own.key_kind == other.key_kind
        && (own.key_kind.is_some()
            || own.type_oid == other.type_oid && own.type_oid.is_some_and(|own| GROUPABLE.contains(&own)))
}

fn join_groups(
    rels: &mut Rels,
    groups: &mut HashMap<RelId, RelId>,
    from: &mut [From],
    inner: &mut Query,
) -> Option<()> {
    let is_gathered = |table: &&Table| {
        let node = Node::Table(table);
        !node.has_stored() && node.any_table(|own| matches!(own.source, Source::Input { .. }))
    };
    let gathered: Vec<RelId> = inner.tables().filter(is_gathered).map(|table| table.rel).collect();
    let (first, outer) = (*gathered.first()?, Node::Query(inner).free_rels());
    let side = from.iter_mut().find(|side| outer.iter().all(|rel| side.rels().contains(rel)))?;
    let mut rows = bare(inner).filter(|_| !Node::Query(inner).has_sharded())?.clone();
    let [mut item] =
        std::mem::take(&mut rows.items).try_into().ok().filter(|[item]: &[Expr; 1]| !has_subquery(item))?;
    let mut outer_keys = Vec::new();
    rows.filter.retain(|conjunct| {
        let is_outer = |expr: &Expr| expr.rel().is_some_and(|rel| outer.contains(&rel));
        let is_key =
            |(own, other): &(&Expr, &Expr)| !is_outer(own) && is_outer(other) && compare_alike(rels, own, other);
        let Some((own, other)) = conjunct.equated().into_iter().find(is_key) else { return true };
        rows.items.push(own.clone());
        outer_keys.push(other.clone());
        false
    });
    // A stored table may have an index that serves better.
    rows.items.iter().find(|key| key.rel().is_some_and(|rel| gathered.contains(&rel)))?;
    rows.group_by = (0..outer_keys.len()).map(|index| Expr::leaf(Kind::Output(index))).collect();
    let rel = *groups.entry(first).or_insert_with(|| rels.add("groups", Vec::new()));
    NodeMut::Expr(&mut item).replace(&mut |expr| {
        let kind = decomposable(expr).filter(|_| expr.args.iter().all(cannot_fail))?;
        let column = Expr::column(rel, rows.items.len());
        rows.items.push(expr.clone());
        Some(if kind == Decomposable::Count { Expr::template("COALESCE(?, 0)", [column]) } else { column })
    });
    // It stays a subquery, which keeps its type and the rank of its collation.
    let (value, rows) = (Select { items: vec![item], ..Select::default() }.into_query(), rows.into_query());
    let is_sound = Node::Query(&rows).is_closed()
        && Node::Query(&value).free_rels().into_iter().eq([rel])
        && !value.is_aggregated()
        && rows.filter().iter().all(cannot_fail)
        && !side.rels().contains(&rel);
    is_sound.then_some(())?;
    rels.0[rel].columns = numbered(rows.width());
    let on = outer_keys.into_iter().enumerate().map(|(at, key)| Expr::equals(Expr::column(rel, at), key)).collect();
    let right = From::Table(Table::derived(rel, rows));
    *side = From::Join(Box::new(Join { kind: JoinKind::Left, left: side.clone(), right, on }));
    *inner = value;
    Some(())
}
