//! Plans a SELECT whose gathered rows don't fit in the proxy, to run for one piece of a table at a time.
//!
//! A test of a hash deals its rows out among the pieces. What `split` does for machines then serves for pieces: each
//! gives its first rows or its partial aggregates, and a finishing query puts them together.

use super::{Planner, split};
use crate::error::Result;
use crate::plan::locality::depends_on_row_order;
use crate::plan::steps::{Cut, PIECE};
use crate::sql::tree::{Expr, From, Query, Rels, Select, Table};
use crate::sql::walk::Node;

/// The ways to cut a query, each with the columns to hash. Their equal values print alike.
pub(super) fn cuts(rels: &Rels, query: &Query) -> Vec<(Cut, Vec<Expr>)> {
    let node = Node::Query(query);
    // Each piece must find the same rows in the tables that aren't cut.
    let varies = |table: &Table| {
        Node::Table(table).any(depends_on_row_order) || table.named().is_some_and(|named| named.relation.is_none())
    };
    let is_repeatable = !node.is_volatile()
        && !query.tables().any(varies)
        && !query
            .own_exprs()
            .into_iter()
            .filter_map(Expr::subquery)
            .any(|own| Node::Query(own).any(depends_on_row_order));
    let may_cut = is_repeatable && query.with.is_empty() && node.is_closed() && !node.has_locks();
    let Some(select) = query.select().filter(|_| may_cut) else { return Vec::new() };
    let mut cuts = Vec::new();
    for table in select.from.iter().flat_map(From::unpadded) {
        let rel = table.rel;
        let key =
            table.relation().map_or(&[][..], |own| own.key().map_or(&own.primary_key[..], |(columns, _)| columns));
        let groups = select.group_by.iter().map(|key| select.resolve(key)).filter(|key| key.rel() == Some(rel));
        cuts.push((Cut::Table(rel), Expr::columns(rel, key.iter().copied())));
        cuts.push((Cut::Groups(rel), groups.cloned().collect()));
    }
    cuts.iter_mut().for_each(|(_, columns)| columns.retain(|column| rels.key_column(column).is_some()));
    cuts.retain(|(_, columns)| !columns.is_empty());
    cuts
}

fn is_grouped_by(select: &Select, columns: &[Expr]) -> bool {
    let is_key = |column| select.group_by.iter().any(|key| select.resolve(key) == column);
    !select.has_grouping_sets() && columns.iter().all(is_key)
}

/// Gives false if the query has no half that a piece can run.
pub(super) fn in_pieces(planner: &mut Planner, query: &mut Query, columns: Vec<Expr>) -> Result<bool> {
    // These run once, for all the pieces.
    planner.localize_inner_queries(query)?;
    let groups_are_whole =
        !query.is_aggregated() || query.select().is_some_and(|select| is_grouped_by(select, &columns));
    let list = vec!["?"; columns.len()].join(", ");
    // Postgres expects a third of the rows to pass `<`, and next to none to pass `=`.
    let test = format!("(pg_catalog.hashtext(pg_catalog.concat({list}) COLLATE pg_catalog.\"C\") {PIECE}) < 1");
    let mut piece = query.clone();
    piece.add_filter([Expr::template(&test, columns)]);
    let first = planner.steps.len();
    let Some(halves) = split::split_pieces(&mut planner.rels, first, &piece, groups_are_whole) else {
        return Ok(false);
    };
    // Set first, so that the pushed half isn't cut again.
    planner.pieces = Some(first..=first);
    let last = planner.step_for(halves.pushed)?;
    // Only now is it known which step the finishing half reads.
    let halves = split::split_pieces(&mut planner.rels, last, &piece, groups_are_whole);
    planner.pieces = Some(first..=last);
    Ok(halves.map(|halves| *query = halves.finish).is_some())
}
