//! The tables and subqueries of a query that could become steps, and the conditions on each.

use std::ptr;

use crate::plan::locality::needs_one_evaluation;
use crate::sql::tree::{Action, Body, ColumnRef, Expr, From, JoinKind, Kind, Query, Source, Table};
use crate::sql::walk::Node;

/// A condition that discards a table's rows.
#[derive(Clone, Copy)]
pub(super) struct Condition<'q> {
    pub expr: &'q Expr,
    /// It is applied above an outer join that may pad the table with NULLs.
    pub padded: bool,
}

/// A table in FROM, at any depth of correlated subqueries.
pub(super) struct Leaf<'q> {
    pub table: &'q Table,
    pub conditions: Vec<Condition<'q>>,
    pub locked: bool,
}

/// A closed query inside an expression, or an operand of a set operation.
pub(super) struct Inner<'q> {
    pub query: &'q Query,
    pub within: Option<&'q Expr>,
    pub is_conjunct: bool,
}

#[derive(Default)]
pub(super) struct Parts<'q> {
    pub leaves: Vec<Leaf<'q>>,
    pub inner: Vec<Inner<'q>>,
}

impl<'q> Parts<'q> {
    pub fn of(query: &'q Query) -> Self {
        let mut parts = Self::default();
        parts.query(query);
        parts
    }

    fn query(&mut self, query: &'q Query) {
        let conditions: Vec<Condition<'q>> = match &query.body {
            // MERGE's ON doesn't discard the source's rows.
            Body::Write(write) if matches!(write.action, Action::Merge(_)) => Vec::new(),
            _ => query.filter().iter().map(|expr| Condition { expr, padded: false }).collect(),
        };
        query.from().iter().for_each(|from| self.from(query, from, conditions.clone()));
        Node::Query(query).children(&mut |child| match child {
            Node::Expr(expr) => self.expr(expr, query.filter().iter().any(|conjunct| ptr::eq(conjunct, expr))),
            Node::Query(rows) if query.write().is_some() && matches!(rows.body, Body::Values(_)) => self.query(rows),
            Node::Query(inner) => self.inner(Inner { query: inner, within: None, is_conjunct: false }),
            Node::Table(_) => {}
        });
    }

    fn inner(&mut self, inner: Inner<'q>) {
        if Node::Query(inner.query).is_closed() { self.inner.push(inner) } else { self.query(inner.query) }
    }

    fn expr(&mut self, expr: &'q Expr, is_conjunct: bool) {
        expr.args.iter().for_each(|arg| self.expr(arg, false));
        if let Some(query) = expr.subquery() {
            self.inner(Inner { query, within: Some(expr), is_conjunct });
        }
    }

    fn from(&mut self, query: &'q Query, from: &'q From, conditions: Vec<Condition<'q>>) {
        let join = match from {
            From::Join(join) => join,
            From::Table(table) => {
                let locked = query.locks.iter().any(|lock| lock.covers(table.rel));
                return match &table.source {
                    _ if Node::Table(table).is_closed() => self.leaves.push(Leaf { table, conditions, locked }),
                    Source::Derived { query, .. } => self.query(query),
                    Source::Function { call, .. } => self.expr(call, false),
                    _ => {}
                };
            }
        };
        for (side, kept_by) in [(&join.left, JoinKind::Left), (&join.right, JoinKind::Right)] {
            let padded = join.kind != JoinKind::Inner && join.kind != kept_by;
            let above =
                conditions.iter().map(|condition| Condition { padded: condition.padded || padded, ..*condition });
            let own = join.on.iter().filter(|_| join.kind != kept_by && join.kind != JoinKind::Full);
            self.from(query, side, above.chain(own.map(|expr| Condition { expr, padded: false })).collect());
        }
    }

    /// Where an inner query stands: in several places if `unite_repeats` made copies of it.
    pub fn places_of(&self, inner: &Inner<'q>) -> Vec<*const Query> {
        // Queries without a table can be equal without being copies.
        if !Node::Query(inner.query).any_table(|_| true) {
            return vec![inner.query];
        }
        self.inner.iter().filter(|other| other.query == inner.query).map(|other| ptr::from_ref(other.query)).collect()
    }

    pub fn leaf_of(&self, expr: &Expr) -> Option<(&Leaf<'q>, ColumnRef)> {
        let Kind::Column(column) = expr.kind else { return None };
        self.leaves.iter().find(|leaf| leaf.table.rel == column.rel).map(|leaf| (leaf, column))
    }
}

/// Whether it is never true for a row of NULLs.
pub(super) fn is_strict(condition: &Expr) -> bool {
    match condition.kind {
        Kind::Equals => condition.args.iter().any(Expr::is_column),
        Kind::In | Kind::EqualsAny | Kind::InQuery(_) => condition.args[0].is_column(),
        _ => false,
    }
}

impl<'q> Leaf<'q> {
    /// The conditions that can be applied to the table alone, on any machine.
    pub fn own_conditions(&self) -> impl Iterator<Item = Condition<'q>> {
        self.conditions.iter().copied().filter(|condition| {
            let node = Node::Expr(condition.expr);
            (!condition.padded || is_strict(condition.expr))
                && node.free_rels().into_iter().eq([self.table.rel])
                && !node.has_sharded()
                && !needs_one_evaluation(node)
        })
    }

    /// Its columns that must equal a column of a table whose values are at hand.
    pub fn matches<'p>(&self, parts: &'p Parts<'q>) -> Vec<(&'q Expr, &'p Leaf<'q>, ColumnRef)> {
        let pairs = self.conditions.iter().flat_map(|condition| condition.expr.equated());
        let at_hand = |other: &Leaf<'_>| {
            let is_fixed = other.table.is_reference() && !Node::Table(other.table).is_volatile();
            matches!(other.table.source, Source::Input { .. }) || is_fixed && other.own_conditions().next().is_some()
        };
        pairs
            .filter(|(own, _)| matches!(own.kind, Kind::Column(column) if column.rel == self.table.rel))
            .filter_map(|(own, other)| parts.leaf_of(other).map(|(leaf, column)| (own, leaf, column)))
            .filter(|(_, other, _)| at_hand(other))
            .collect()
    }
}
