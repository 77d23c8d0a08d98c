//! The tables and subqueries of a query that could become steps, and the conditions on each.

use std::ptr;

use super::disjunctions::implied_for;
use crate::placement::KeyKind;
use crate::plan::locality::needs_one_evaluation;
use crate::sql::tree::{Action, Body, ColumnRef, Expr, From, JoinKind, Kind, Query, RelId, Rels, Source, Table};
use crate::sql::walk::Node;

/// How many reference tables in a row may pass a filter on, as from a region to its countries to their customers.
const MAX_CHAIN: usize = 3;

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

/// Values that any machine can be given or can find: a column's, in the rows that pass the filter and have the matches.
pub(super) struct Known<'q> {
    pub table: &'q Table,
    pub column: ColumnRef,
    pub filter: Vec<Expr>,
    pub matches: Vec<(&'q Expr, Known<'q>)>,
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

    /// Those, and what the ORs over several tables imply for it.
    pub fn filter(&self) -> Vec<Expr> {
        let unpadded = self.conditions.iter().filter(|condition| !condition.padded);
        let implied = unpadded.filter_map(|condition| implied_for(condition.expr, self.table.rel));
        let implied = implied.filter(|own| !needs_one_evaluation(Node::Expr(own)));
        self.own_conditions().map(|condition| condition.expr.clone()).chain(implied).collect()
    }

    /// Its columns that must equal a column of another table.
    pub fn joins<'p>(&self, parts: &'p Parts<'q>) -> impl Iterator<Item = (&'q Expr, &'p Leaf<'q>, ColumnRef)> {
        (self.conditions.iter().flat_map(|condition| condition.expr.equated()))
            .filter(|(own, _)| matches!(own.kind, Kind::Column(column) if column.rel == self.table.rel))
            .filter_map(|(own, other)| parts.leaf_of(other).map(|(leaf, column)| (own, leaf, column)))
    }

    /// Its columns that must equal one whose values are at hand, directly or by way of a third.
    pub fn matches(&self, parts: &Parts<'q>, rels: &Rels) -> Vec<(&'q Expr, Known<'q>)> {
        let others = self.joins(parts).filter(|(_, other, _)| other.table.rel != self.table.rel);
        let found = others.filter_map(|(own, other, column)| {
            // Equality is sure to be transitive only within a kind of key, and two texts' collations may conflict.
            let kind = rels.column(column).key_kind.filter(|kind| *kind != KeyKind::Text);
            let is_alike = |expr| kind.is_some() && rels.key_column(expr).map(|(_, kind)| kind) == kind;
            let further = || {
                (self.conditions.iter().flat_map(|condition| condition.expr.equated()))
                    .filter(|(near, far)| near.kind == Kind::Column(column) && is_alike(own) && is_alike(far))
                    .filter_map(|(_, far)| parts.leaf_of(far))
                    .filter(|(far, _)| far.table.rel != self.table.rel && far.table.named().is_none())
                    .find_map(|(far, column)| far.known(parts, column))
            };
            Some((own, other.known(parts, column).or_else(further)?))
        });
        found.collect()
    }

    /// A column's values, if they are gathered, or are those of a reference table that something thins.
    pub fn known(&self, parts: &Parts<'q>, column: ColumnRef) -> Option<Known<'q>> {
        match self.table.source {
            Source::Input { .. } => Some(Known { table: self.table, column, filter: Vec::new(), matches: Vec::new() }),
            _ => self.thinned_reference(parts, column, &[]),
        }
    }

    /// `path` has the reference tables that it is to thin in turn.
    fn thinned_reference(&self, parts: &Parts<'q>, column: ColumnRef, path: &[RelId]) -> Option<Known<'q>> {
        let table = self.table;
        let is_fixed = table.is_reference() && !Node::Table(table).is_volatile();
        (is_fixed && !path.contains(&table.rel) && path.len() < MAX_CHAIN).then_some(())?;
        let (filter, path) = (self.filter(), [path, &[table.rel]].concat());
        let further = |(own, other, column): (_, &Self, _)| Some((own, other.thinned_reference(parts, column, &path)?));
        let matches: Vec<_> = self.joins(parts).filter_map(further).collect();
        (!filter.is_empty() || !matches.is_empty()).then_some(Known { table, column, filter, matches })
    }
}
