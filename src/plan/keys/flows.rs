//! Finds the keys that a statement needs.
//!
//! A column is *bounded* by a set of values when only the rows with one of them can affect the
//! result. Conditions bound columns directly, and bounds flow along equalities and into subqueries.
//! Each flow has a direction: `a LEFT JOIN b ON a.k = b.k` lets a bound on `a.k` reach `b.k`, but not
//! the reverse.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::bounds::direct_bounds;
use super::computed::Givens;
use super::{Keys, Lookup, SingleRow, base_table, key_changes, key_positions, listed_rows, target_key};
use crate::placement::schema::{Relation, Trait};
use crate::placement::{KeyKind, Scheme};
use crate::sql::tree::{
    Action, Assignment, Body, ColumnRef, Expr, From, JoinKind, Kind, Query, RelId, Rels, ShardKey, Table, Write,
};
use crate::sql::walk::Node;

/// The keys of every sharded row that the query may read or write.
pub fn demand(rels: &Rels, query: &Query) -> Keys {
    Flows::of(rels, query).keys()
}

/// The same, given more than the query says.
pub fn demand_given(rels: &Rels, query: &Query, givens: &Givens) -> Keys {
    Flows::given(rels, query, givens).keys()
}

/// The values that key columns of this name have in the rows that the query uses, and in those that it stores.
/// The keys of its calls count among the first.
pub fn values_of(rels: &Rels, query: &Query, givens: &Givens, name: &str) -> [Keys; 2] {
    let flows = Flows::given(rels, query, givens);
    let scanned = flows.scans.iter().filter_map(|(key, table)| Some(flows.bound(key.columns[table.key_part(name)?])));
    let called = flows.others.iter().map(|part| flows.values(part));
    let stored =
        flows.written.iter().filter_map(|own| Some(flows.values(&own.parts[own.table.as_ref()?.key_part(name)?])));
    [Keys::union(scanned.chain(called)), Keys::union(stored)]
}

/// A way to narrow those by a global index. Its answer may be a moment old, so all the tables must be placed alike:
/// then whatever rows one machine does find have their partners there.
pub fn lookup(rels: &Rels, query: &Query) -> Option<Lookup> {
    let mut flows = Flows::of(rels, query);
    let (key, index, (kind, value)) = flows.scans.iter().find_map(|(key, table)| {
        table.global_indexes.iter().find_map(|index| {
            let bound = flows.bound(ColumnRef { index: index.column, ..*key.columns.first()? });
            Some((key.clone(), index.id, bound.always_single().map(|(kind, value)| (kind, value.clone()))?))
        })
    })?;
    for (part, (column, kind)) in key.parts().enumerate() {
        flows.bounds.entry(column).or_default().push(Keys::Found(kind, part));
    }
    let (keys, is_alike) = (flows.keys(), flows.scans.iter().all(|(other, _)| other.scheme == key.scheme));
    let shows_a_miss = key.columns.first().is_some_and(|column| needs_row_of(query, column.rel));
    (keys != Keys::All && is_alike).then_some(Lookup { index, kind, value, keys, shows_a_miss })
}

/// Set if all that the query gives or writes comes from one sharded row, whose primary key it names.
pub fn single_row(rels: &Rels, query: &Query) -> Option<SingleRow> {
    let flows = Flows::of(rels, query);
    let ([(key, table)], [], []) = (&flows.scans[..], &flows.written[..], &flows.others[..]) else { return None };
    let (&[index], first) = (&table.primary_key[..], *key.columns.first()?) else { return None };
    // Only these are known to be unique across machines.
    let is_exact = table.probed.iter().any(|own| own.columns == [table.columns[index].name.as_str()]);
    let bound = flows.bound(ColumnRef { index, ..first });
    let (kind, value) = bound.always_single().filter(|_| is_exact && !table.has(Trait::Inherited))?;
    needs_row_of(query, first.rel).then(|| SingleRow { family: table.family, kind, value: value.clone() })
}

/// Whether each row that the query gives or writes comes from a row of this table.
fn needs_row_of(query: &Query, rel: RelId) -> bool {
    fn is_in(from: &From, rel: RelId) -> bool {
        match from {
            From::Table(table) => table.rel == rel || table.query().is_some_and(|inner| needs_row_of(inner, rel)),
            From::Join(join) => {
                matches!(join.kind, JoinKind::Inner | JoinKind::Left) && is_in(&join.left, rel)
                    || matches!(join.kind, JoinKind::Inner | JoinKind::Right) && is_in(&join.right, rel)
            }
        }
    }
    let is_in_from = query.from().iter().any(|from| is_in(from, rel));
    query.with.iter().all(|cte| cte.query.write().is_none())
        && match query.write() {
            Some(write) => write.filters_rows() && (is_in_from || write.target.rel == rel),
            None => is_in_from && !query.is_aggregated(),
        }
}

/// Where the values of one column of a key come from.
enum Part {
    Column(ColumnRef),
    Given(Keys),
}

/// The key of a new row.
struct Written {
    scheme: Arc<Scheme>,
    table: Option<Arc<Relation>>,
    parts: Vec<Part>,
}

struct Flows<'a> {
    rels: &'a Rels,
    bounds: HashMap<ColumnRef, Vec<Keys>>,
    /// For each column, those whose bounds flow to it.
    sources: HashMap<ColumnRef, Vec<ColumnRef>>,
    scans: Vec<(ShardKey, Arc<Relation>)>,
    written: Vec<Written>,
    stored: HashMap<ColumnRef, Keys>,
    /// Those of calls, and all keys for whatever can't be followed.
    others: Vec<Part>,
}

fn given(value: &Expr, kind: KeyKind) -> Part {
    Part::Given(value.constant().map_or(Keys::All, |constant| Keys::Value(kind, constant)))
}

impl<'a> Flows<'a> {
    fn of(rels: &'a Rels, query: &Query) -> Self {
        Self::given(rels, query, &Givens::default())
    }

    fn given(rels: &'a Rels, query: &Query, givens: &Givens) -> Self {
        let (bounds, sources, scans, written, others) = Default::default();
        let mut flows = Self { rels, bounds, sources, scans, written, stored: givens.stored.clone(), others };
        givens.seen.iter().for_each(|(column, keys)| flows.bounds.entry(*column).or_default().push(keys.clone()));
        flows.visit(Node::Query(query));
        flows
    }

    fn values(&self, part: &Part) -> Keys {
        match part {
            Part::Column(column) => self.bound(*column),
            Part::Given(keys) => keys.clone(),
        }
    }

    fn store(&mut self, target: &Table, key: &ShardKey, parts: impl IntoIterator<Item = Part>) {
        let part = |(part, column)| self.stored.get(column).map_or(part, |keys| Part::Given(keys.clone()));
        let parts = parts.into_iter().zip(&key.columns).map(part).collect();
        self.written.push(Written {
            scheme: Arc::clone(&key.scheme),
            table: base_table(target).relation().cloned(),
            parts,
        });
    }

    fn keys(&self) -> Keys {
        let written = self
            .written
            .iter()
            .map(|own| Keys::placed(&own.scheme, own.parts.iter().map(|part| self.values(part)).collect()));
        let others = self.others.iter().map(|part| self.values(part).unordered());
        let scanned = self.scans.iter().map(|(key, table)| {
            let by_key = Keys::placed(&key.scheme, key.columns.iter().map(|&column| self.bound(column)).collect());
            let id = table.id_column.zip(key.columns.first()).map(|(index, &column)| ColumnRef { index, ..column });
            let by_id = id.map(|id| Keys::placed(&Arc::new(Scheme::of_ids()), vec![self.bound(id)]));
            Keys::intersection([by_key].into_iter().chain(by_id))
        });
        Keys::union(written.chain(others).chain(scanned))
    }

    /// For a value that may be a column of the rows at hand.
    fn part(&self, value: &Expr, kind: KeyKind) -> Part {
        match self.rels.key_column(value) {
            Some((column, own)) if own == kind => Part::Column(column),
            _ => given(value, kind),
        }
    }

    fn bound(&self, column: ColumnRef) -> Keys {
        let (mut seen, mut pending, mut found) = (HashSet::from([column]), vec![column], Vec::new());
        while let Some(column) = pending.pop() {
            found.extend(self.bounds.get(&column).into_iter().flatten().cloned());
            pending.extend(self.sources.get(&column).into_iter().flatten().filter(|source| seen.insert(**source)));
        }
        Keys::intersection(found)
    }

    fn flow(&mut self, from: ColumnRef, to: ColumnRef) {
        let kind = self.rels.column(from).key_kind;
        if kind.is_some() && kind == self.rels.column(to).key_kind {
            self.sources.entry(to).or_default().push(from);
        }
    }

    fn column(&self, expr: &Expr) -> Option<ColumnRef> {
        self.rels.key_column(expr).map(|(column, _)| column)
    }

    fn visit(&mut self, node: Node<'_>) {
        match node {
            Node::Query(query @ Query { body: Body::Write(write), .. }) => self.write(query, write),
            Node::Query(query) => self.core(query),
            Node::Expr(call) if call.is_keyed_call() => {
                let parts: Vec<Part> =
                    call.keys_of_call().into_iter().map(|(key, kind)| self.part(key, kind)).collect();
                self.others.extend(if parts.is_empty() { vec![Part::Given(Keys::All)] } else { parts });
            }
            _ => {}
        }
        node.children(&mut |child| self.visit(child));
    }

    /// FROM and WHERE, and the target that they filter.
    fn core(&mut self, query: &Query) {
        let target = query.write().map(|write| &write.target);
        target.into_iter().for_each(|table| self.table(table));
        // A bound is never true of NULL, so an outer join that would pad its column is an inner one.
        let bounds = query.filter().iter().flat_map(|conjunct| direct_bounds(self.rels, conjunct, &[]));
        let unpadded: Vec<RelId> = bounds.filter(|(_, keys)| *keys != Keys::All).map(|(own, _)| own.rel).collect();
        query.from().iter().for_each(|from| self.from(from, &unpadded));
        let rels: Vec<RelId> = query.tables().chain(target).map(|table| table.rel).collect();
        let stored = query.from().iter().flat_map(From::unpadded).chain(target).filter(|table| table.is_sharded());
        self.conditions(query.filter(), &rels, &stored.map(|table| table.rel).collect::<Vec<_>>());
    }

    fn from(&mut self, from: &From, unpadded: &[RelId]) {
        let join = match from {
            From::Table(table) => return self.table(table),
            From::Join(join) => join,
        };
        self.from(&join.left, unpadded);
        self.from(&join.right, unpadded);
        let is_needed = |side: &From| side.tables().any(|table| unpadded.contains(&table.rel));
        let filtered = match join.kind {
            JoinKind::Left if !is_needed(&join.right) => join.right.rels(),
            JoinKind::Right if !is_needed(&join.left) => join.left.rels(),
            JoinKind::Full => Vec::new(),
            _ => from.rels(),
        };
        self.conditions(&join.on, &filtered, &[]);
    }

    fn table(&mut self, table: &Table) {
        self.scans.extend(table.key().zip(table.relation().cloned()));
        let Some(query) = table.query() else { return };
        for index in 0..query.width().min(self.rels.0[table.rel].columns.len()) {
            let outer = ColumnRef { rel: table.rel, index };
            self.push_down(outer, query, index);
            self.pull_up(query, index, outer);
        }
    }

    /// A bound on what a query gives bounds whatever equals that.
    fn pull_up(&mut self, query: &Query, index: usize, to: ColumnRef) {
        if let Some(inner) = query.items().get(index).and_then(|item| self.column(item)) {
            self.flow(inner, to);
        }
    }

    /// A bound on a query's column reaches inside where filtering before gives what filtering after does.
    fn push_down(&mut self, from: ColumnRef, query: &Query, index: usize) {
        match &query.body {
            _ if query.is_limited() => {}
            Body::Set { left, right, .. } => {
                [left, right].into_iter().for_each(|side| self.push_down(from, side, index))
            }
            Body::Select(select) => {
                let Some(inner) = select.items.get(index).and_then(|item| self.column(item)) else { return };
                let among = |keys: &[Expr]| keys.iter().any(|key| self.column(select.resolve(key)) == Some(inner));
                let commutes = (!query.is_aggregated() || among(&select.group_by))
                    && query.partitions().into_iter().all(among)
                    && select.distinct_on.as_deref().is_none_or(|keys| keys.is_empty() || among(keys));
                if commutes && query.tables().any(|table| table.rel == inner.rel) {
                    self.flow(from, inner);
                }
            }
            Body::Values(_) | Body::Write(_) => {}
        }
    }

    /// `filtered` are the rels whose rows the conditions can discard.
    fn conditions(&mut self, conjuncts: &[Expr], filtered: &[RelId], unpadded: &[RelId]) {
        for conjunct in conjuncts {
            for (column, keys) in direct_bounds(self.rels, conjunct, unpadded) {
                if filtered.contains(&column.rel) {
                    self.bounds.entry(column).or_default().push(keys);
                }
            }
            let columns: Vec<Option<ColumnRef>> = conjunct.args.iter().map(|arg| self.column(arg)).collect();
            match (&conjunct.kind, &columns[..]) {
                (Kind::Equals, &[Some(left), Some(right)]) => {
                    for (from, to) in [(left, right), (right, left)] {
                        if filtered.contains(&to.rel) {
                            self.flow(from, to);
                        }
                    }
                }
                (Kind::InQuery(query), &[Some(subject)]) => {
                    self.push_down(subject, query, 0);
                    if filtered.contains(&subject.rel) {
                        self.pull_up(query, 0, subject);
                    }
                }
                _ => {}
            }
        }
    }

    /// `kept` gives the values of the key's columns that aren't assigned.
    fn assign(
        &mut self,
        target: &Table,
        key: &ShardKey,
        set: &[Assignment],
        excluded: Option<RelId>,
        kept: fn(ColumnRef) -> Part,
    ) {
        let changes: HashMap<ColumnRef, &Expr> = key_changes(key, set, excluded).into_iter().collect();
        if !changes.is_empty() {
            let part = |(column, kind)| changes.get(&column).map_or(kept(column), |value| given(value, kind));
            self.store(target, key, key.parts().map(part));
        }
    }

    fn write(&mut self, query: &Query, write: &Write) {
        let key = target_key(&write.target);
        // RETURNING shows a column's new value, which the conditions don't bound.
        let is_key = |column| key.as_ref().is_some_and(|key| key.scheme.hashed().is_some() && key.columns == [column]);
        let is_of_new_value = |call: &Expr| {
            let mut columns = call.keys_of_call().into_iter().filter_map(|(operand, _)| self.column(operand));
            columns.any(|column| column.rel == write.target.rel && !is_key(column))
        };
        if write.returning.iter().any(|item| Node::Expr(item).any_expr(is_of_new_value)) {
            self.others.push(Part::Given(Keys::All));
        }
        match (&write.action, &key) {
            (Action::Insert(insert), Some(key)) => {
                let positions: Vec<Option<usize>> = key_positions(insert, key).collect();
                let of_row = |row: &[Expr], part: &dyn Fn(&Expr, KeyKind) -> Part| {
                    let parts = positions.iter().zip(&key.scheme.kinds).map(|(at, &kind)| {
                        at.and_then(|at| row.get(at)).map_or(Part::Given(Keys::All), |value| part(value, kind))
                    });
                    parts.collect::<Vec<_>>()
                };
                let rows = match listed_rows(insert) {
                    Some(rows) => rows.iter().map(|row| of_row(row, &given)).collect(),
                    None => vec![of_row(insert.source.items(), &|value, kind| self.part(value, kind))],
                };
                rows.into_iter().for_each(|parts| self.store(&write.target, key, parts));
                // An upsert that sets the key must leave the row on its machine.
                if let Some(conflict) = &insert.conflict {
                    self.assign(&write.target, key, &conflict.set, Some(conflict.excluded), |_| Part::Given(Keys::All));
                }
                // A view's own scan of its table is bounded by the keys inserted, not by any condition.
                if write.target.query().is_some() {
                    self.table(&write.target);
                    key.columns.iter().for_each(|&column| self.bounds.entry(column).or_default().push(Keys::NONE));
                }
            }
            (Action::Insert(_), None) => self.table(&write.target),
            (Action::Merge(_), _) => {
                self.table(&write.target);
                write.from.iter().for_each(|from| self.from(from, &[]));
            }
            (Action::Update(set), Some(key)) => {
                self.core(query);
                self.assign(&write.target, key, set, None, Part::Column);
            }
            (Action::Update(_) | Action::Delete, _) => self.core(query),
        }
    }
}
