//! Cuts a SELECT over spread rows in two: what the machines do, and what finishes it.

use super::halves::{Halves, Pushed, Way, take_rows};
use super::{moved_columns, numbered, partial};
use crate::plan::aggregate::{decomposable, rows_needed};
use crate::plan::locality::{Locality, can_evaluate_rows};
use crate::sql::tree::{Body, Expr, From, JoinKind, Kind, Query, RelId, Rels, Select, Sort, Source, Table};
use crate::sql::walk::{Node, NodeMut};

/// Gives `None` if the query's rows aren't spread. The pushed half is to become `step`.
pub(super) fn split(rels: &mut Rels, step: usize, query: &Query) -> Option<Halves> {
    let Some(locality) = Locality::of_rows(rels, query).filter(|_| query.select().is_some()) else {
        return split_padded(rels, step, query);
    };
    let (groups_are_local, windows_are_local) = (locality.groups_are_local(query), locality.windows_are_local(query));
    let distinct_is_local = locality.distinct_is_local(query);
    let ways: [Way<'_>; 3] = [
        &|pushed| (groups_are_local && windows_are_local).then(|| first_rows(query, distinct_is_local, pushed))?,
        &|pushed| query.is_aggregated().then(|| partial::aggregates(query, groups_are_local, pushed))?,
        &|pushed| columns(query, pushed),
    ];
    cut(rels, step, query, &ways, |_| {})
}

/// The same for a closed query that runs in pieces. The pushed half is planned in its turn, so it needn't be spread.
pub(super) fn split_pieces(rels: &mut Rels, step: usize, query: &Query, groups_are_whole: bool) -> Option<Halves> {
    let ways: [Way<'_>; 3] = [
        &|pushed| (groups_are_whole && query.partitions().is_empty()).then(|| first_rows(query, false, pushed))?,
        &|pushed| query.is_aggregated().then(|| partial::aggregates(query, groups_are_whole, pushed))?,
        &|pushed| columns(query, pushed),
    ];
    cut(rels, step, query, &ways, |pushed| _ = pushed.take())
}

/// `reference LEFT JOIN sharded`, grouped by the left side. Every machine pads the rows that it has
/// no match for, which changes nothing when each aggregate skips the NULLs of that padding.
fn split_padded(rels: &mut Rels, step: usize, query: &Query) -> Option<Halves> {
    let (Some(select), [From::Join(join)]) = (query.select(), query.from()) else { return None };
    let kept = join.left.rels();
    let is_of_kept = |expr: &Expr| {
        let node = Node::Expr(select.resolve(expr));
        node.free_rels().iter().all(|rel| kept.contains(rel)) && !node.is_volatile() && !node.has_sharded()
    };
    let skips_padding = |call: &Expr| {
        let is_count = call.call().is_some_and(|call| call.name == "count" && call.facts.builtin);
        let of_padded =
            matches!(call.args.first(), Some(Expr { kind: Kind::Column(column), .. }) if !kept.contains(&column.rel));
        of_padded && call.call().is_some_and(|call| call.arguments == 1) && (is_count || decomposable(call).is_some())
    };
    let applies = join.kind == JoinKind::Left
        && query.is_aggregated()
        && !select.has_grouping_sets()
        && !join.left.tables().any(|table| Node::Table(table).has_sharded())
        && select.filter.iter().chain(&select.group_by).all(is_of_kept)
        && query.own_exprs().into_iter().filter(|expr| expr.is_aggregate()).all(skips_padding);
    let as_inner = |pushed: &mut Query| {
        if let Some([From::Join(join)]) = pushed.select_mut().map(|select| &mut select.from[..]) {
            join.kind = JoinKind::Inner;
        }
    };
    applies.then(|| cut(rels, step, query, &[&|pushed| partial::aggregates(query, false, pushed)], as_inner))?
}

/// By the first way that works. `for_checking` changes a copy of the pushed half into one whose rows must be spread.
pub(super) fn cut(
    rels: &mut Rels,
    step: usize,
    query: &Query,
    ways: &[Way<'_>],
    for_checking: impl Fn(&mut Query),
) -> Option<Halves> {
    let rel = rels.add(&format!("step{}", step + 1), Vec::new());
    let chosen = ways.iter().find_map(|way| {
        let mut list = Pushed { step, rel, items: Vec::new() };
        let mut halves = way(&mut list)?;
        // No parameter can have the type of a row made on the spot; its fields can go instead.
        (!list.items.iter().any(Expr::is_anonymous_row)).then_some(())?;
        halves.pushed.select_mut()?.items = list.items;
        let mut checked = halves.pushed.clone();
        for_checking(&mut checked);
        are_sound(rels, query, &checked, &halves.finish, rel).then_some(halves)
    });
    let Halves { pushed, mut finish } = chosen?;
    let width = pushed.width();
    rels.0[rel].columns = numbered(width);
    let input = Table { rel, source: Source::input(step, width) };
    finish.select_mut().into_iter().for_each(|select| select.from = vec![From::Table(input.clone())]);
    Some(Halves { pushed, finish })
}

fn are_sound(rels: &Rels, whole: &Query, pushed: &Query, finish: &Query, rel: RelId) -> bool {
    let outer = Node::Query(whole).free_rels();
    Node::Query(pushed).is_closed()
        && (!Node::Query(pushed).has_sharded() || can_evaluate_rows(rels, pushed))
        && !Node::Query(finish).has_sharded()
        && Node::Query(finish).free_rels().iter().all(|free| *free == rel || outer.contains(free))
}

/// The machines give whole result rows, each no more than the LIMIT can use.
fn first_rows(query: &Query, distinct_is_local: bool, list: &mut Pushed) -> Option<Halves> {
    let select = query.select()?;
    let is_sort_key = |index| query.order_by.iter().any(|sort| sort.expr.kind == Kind::Output(index));
    let extra_calls = |(index, item)| Node::Expr(item).is_volatile() && !is_sort_key(index);
    if query.expands_rows() || (query.is_limited() && select.items.iter().enumerate().any(extra_calls)) {
        return None;
    }
    list.items.clone_from(&select.items);
    let (rel, width) = (list.rel, select.items.len());
    let mut moved = |key: &Expr| match if let Kind::Output(index) = key.kind { index } else { list.position(key) } {
        index if index < width => Expr::leaf(Kind::Output(index)),
        index => Expr::column(rel, index),
    };
    let order_by = query.order_by.iter().map(|sort| Sort { expr: moved(&sort.expr), ..sort.clone() }).collect();
    let distinct_on =
        select.distinct_on.as_ref().filter(|_| !distinct_is_local).map(|keys| keys.iter().map(moved).collect());
    let last = Select { distinct_on, items: moved_columns(&select.items, rel, width), ..Select::default() };
    let finish = Query { body: Body::Select(Box::new(last)), order_by, locks: Vec::new(), ..query.clone() };
    let mut pushed = Query { with: Vec::new(), limit: rows_needed(query), offset: None, ..query.clone() };
    // Rows are locked in their order, on which clients count to avoid deadlocks.
    if pushed.limit.is_none() && select.distinct_on.is_none() && query.locks.is_empty() {
        pushed.order_by.clear();
    }
    Some(Halves { pushed, finish })
}

/// The machines give the columns of the rows that pass WHERE.
pub(super) fn columns(query: &Query, list: &mut Pushed) -> Option<Halves> {
    let mut finish = query.clone();
    partial::group_by_dependent_columns(&mut finish);
    let tables: Vec<&Table> = query.tables().collect();
    let pushed = take_rows(&mut finish)?;
    // The whole row of a subquery has no type that could travel, so it is left, and the split fails.
    NodeMut::Query(&mut finish).replace(&mut |expr| {
        let is_own = match expr.kind {
            Kind::Column(column) => tables.iter().any(|table| table.rel == column.rel),
            Kind::WholeRow(rel) => tables.iter().any(|table| table.rel == rel && table.named().is_some()),
            _ => false,
        };
        is_own.then(|| list.column(expr))
    });
    Some(Halves { pushed, finish })
}

/// Has the operands of a set operation drop the rows that it would drop anyway.
pub(super) fn narrow_set_operands(rels: &Rels, query: &mut Query) {
    let (limit, order_by) = (rows_needed(query).filter(|_| !query.with_ties), query.order_by.clone());
    let Body::Set { operator, left, right } = &mut query.body else { return };
    for side in [left, right] {
        // DISTINCT and ORDER BY would make a bare literal text, and compare in the operand's own type.
        let is_plain = !side.is_limited() && side.order_by.is_empty() && side.locks.is_empty();
        let picks_columns = !side.items().is_empty() && side.items().iter().all(Expr::is_column);
        let select = side.select_mut().filter(|select| is_plain && picks_columns && select.distinct_on.is_none());
        let Some(select) = select else { continue };
        if !operator.ends_with("ALL") {
            select.distinct_on = select.items.iter().all(|item| rels.has_firm_equality(item)).then(Vec::new);
        } else if *operator == "UNION ALL" && order_by.is_empty() {
            side.limit.clone_from(&limit);
        }
    }
}
