//! Which keys a statement needs.
//!
//! A column is *bounded* by a set of values when only the rows with one of them can affect the
//! result. Conditions bound columns directly, and bounds flow along equalities and into subqueries.
//! Each flow has a direction: `a LEFT JOIN b ON a.k = b.k` lets a bound on `a.k` reach `b.k`, but not
//! the reverse.

use std::collections::{HashMap, HashSet};

use crate::placement::{KeyKind, KeyValue, MachineSet, Shard, ShardMap};
use crate::sql::constant::{Constant, Origin, Values};
use crate::sql::tree::{
    Action, Assignment, Body, ColumnRef, Expr, From, Insert, JoinKind, Kind, Query, RelId, Rels, Table, Write,
};
use crate::sql::walk::Node;

/// A set of keys, in terms of a statement's literals and parameters.
#[derive(Clone, Debug, PartialEq)]
pub enum Keys {
    All,
    Value(KeyKind, Constant),
    /// The elements of an array.
    Elements(KeyKind, Constant),
    Union(Vec<Keys>),
    Intersection(Vec<Keys>),
}

impl Keys {
    pub const NONE: Self = Self::Union(Vec::new());

    fn union(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts: Vec<Self> = parts.into_iter().collect();
        parts.dedup_by(|a, b| a.is_same(b));
        match parts.len() {
            _ if parts.contains(&Self::All) => Self::All,
            1 => parts.remove(0),
            _ => Self::Union(parts),
        }
    }

    fn intersection(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts: Vec<Self> = parts.into_iter().filter(|part| *part != Self::All).collect();
        if parts.len() > 1 { Self::Intersection(parts) } else { parts.pop().unwrap_or(Self::All) }
    }

    /// Whether they agree in every statement of this shape, and not only in this one.
    fn is_same(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Value(_, a), Self::Value(_, b)) if self == other && a.position() == b.position())
    }

    /// The machines that may hold them.
    pub fn machines(&self, values: &Values<'_>, map: &ShardMap) -> MachineSet {
        let owner = |value: KeyValue<'_>| match value {
            KeyValue::Key(key) => MachineSet::only(map.owner(key.shard())),
            KeyValue::Null => MachineSet::EMPTY,
            KeyValue::Unknown => map.machines(),
        };
        let each = |part: &Self| part.machines(values, map);
        match self {
            Self::Value(kind, constant) => owner(constant.key(*kind, values)),
            Self::All => map.machines(),
            Self::Elements(kind, constant) => {
                let mut machines = MachineSet::EMPTY;
                let read = constant.elements(*kind, values, |element| machines = machines.union(owner(element)));
                read.map_or(map.machines(), |()| machines)
            }
            Self::Union(parts) => parts.iter().map(each).fold(MachineSet::EMPTY, MachineSet::union),
            Self::Intersection(parts) => parts.iter().map(each).fold(map.machines(), MachineSet::intersection),
        }
    }

    /// The constant that they all equal, if there is one.
    pub fn single(&self) -> Option<(KeyKind, &Constant)> {
        match self {
            Self::Value(kind, constant) => Some((*kind, constant)),
            Self::Intersection(parts) => parts.iter().find_map(Self::single),
            Self::Union(parts) => {
                parts.first()?.single().filter(|first| parts.iter().all(|part| part.single() == Some(*first)))
            }
            Self::All | Self::Elements(..) => None,
        }
    }

    /// Whether they can only be this parameter's value.
    pub(super) fn is_only(&self, kind: KeyKind, parameter: usize) -> bool {
        match self {
            Self::Value(own, constant) => *own == kind && *constant == Constant::new(Origin::Parameter(parameter)),
            Self::Union(parts) => parts.iter().all(|part| part.is_only(kind, parameter)),
            Self::Intersection(parts) => parts.iter().any(|part| part.is_only(kind, parameter)),
            Self::All | Self::Elements(..) => false,
        }
    }

    pub fn shard(&self, values: &Values<'_>) -> Option<Shard> {
        let (kind, constant) = self.single()?;
        if let KeyValue::Key(key) = constant.key(kind, values) { Some(key.shard()) } else { None }
    }
}

/// The keys of every sharded row that the query may read or write.
pub fn demand(rels: &Rels, query: &Query) -> Keys {
    let mut flows =
        Flows { rels, bounds: HashMap::new(), sources: HashMap::new(), needed: Vec::new(), written: Vec::new() };
    flows.query(query);
    let mut parts = std::mem::take(&mut flows.written);
    parts.extend(flows.needed.iter().map(|&column| flows.bound(column)));
    Keys::union(parts)
}

/// The key column of a write's target; for a view, the column that shows the key.
pub fn target_key(table: &Table) -> Option<(ColumnRef, KeyKind)> {
    let Some(view) = table.query() else { return table.key() };
    let select = view.select()?;
    let [From::Table(base)] = &select.from[..] else { return None };
    let (key, kind) = target_key(base)?;
    let index = select.items.iter().position(|item| item.kind == Kind::Column(key))?;
    Some((ColumnRef { rel: table.rel, index }, kind))
}

/// The assignment that may give a row another key. `same` are the rels whose key column is no change.
pub fn key_change<'a>(set: &'a [Assignment], key: ColumnRef, same: &[RelId]) -> Option<&'a Assignment> {
    let keeps = |value: &Expr| same.iter().any(|&rel| value.kind == Kind::Column(ColumnRef { rel, ..key }));
    set.iter().find(|assignment| assignment.columns.contains(&key.index) && !keeps(&assignment.value))
}

/// The rows of an INSERT whose source is a bare VALUES list.
pub fn listed_rows(insert: &Insert) -> Option<&[Vec<Expr>]> {
    let source = &insert.source;
    let Body::Values(rows) = &source.body else { return None };
    (source.with.is_empty() && !source.is_limited()).then_some(rows)
}

/// Where an INSERT's source gives the key. `OVERRIDING USER VALUE` may discard what it gives.
pub fn key_position(insert: &Insert, key: ColumnRef) -> Option<usize> {
    insert.columns.iter().position(|&column| column == key.index).filter(|_| !insert.overriding.contains("USER"))
}

struct Flows<'a> {
    rels: &'a Rels,
    bounds: HashMap<ColumnRef, Vec<Keys>>,
    /// For each column, those whose bounds flow to it.
    sources: HashMap<ColumnRef, Vec<ColumnRef>>,
    /// The columns whose bounds the statement's machine must hold.
    needed: Vec<ColumnRef>,
    /// The keys of new rows, and of calls.
    written: Vec<Keys>,
}

fn rels_of(from: &From) -> Vec<RelId> {
    from.tables().into_iter().map(|table| table.rel).collect()
}

impl Flows<'_> {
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

    fn query(&mut self, query: &Query) {
        Node::Query(query).walk(&mut |node| {
            match node {
                Node::Query(Query { body: Body::Select(select), .. }) => self.core(None, &select.from, &select.filter),
                Node::Query(Query { body: Body::Write(write), .. }) => self.write(write),
                Node::Expr(call) if call.is_keyed_call() => self.call(call),
                _ => {}
            }
            true
        });
    }

    fn call(&mut self, call: &Expr) {
        let Some((key, kind)) = call.key_of_call() else { return self.written.push(Keys::All) };
        match self.rels.key_column(key) {
            Some((column, own)) if own == kind => self.needed.push(column),
            _ => self.written.push(key.constant().map_or(Keys::All, |constant| Keys::Value(kind, constant))),
        }
    }

    fn core(&mut self, target: Option<&Table>, from: &[From], filter: &[Expr]) {
        target.into_iter().for_each(|table| self.table(table));
        // A bound is never true of NULL, so an outer join that would pad its column is an inner one.
        let unpadded: Vec<RelId> = filter
            .iter()
            .flat_map(|conjunct| self.direct_bounds(conjunct))
            .filter(|(_, keys)| *keys != Keys::All)
            .map(|(column, _)| column.rel)
            .collect();
        from.iter().for_each(|from| self.from(from, &unpadded));
        let rels: Vec<RelId> = from.iter().flat_map(rels_of).chain(target.map(|table| table.rel)).collect();
        self.conditions(filter, &rels);
    }

    fn from(&mut self, from: &From, unpadded: &[RelId]) {
        let join = match from {
            From::Table(table) => return self.table(table),
            From::Join(join) => join,
        };
        self.from(&join.left, unpadded);
        self.from(&join.right, unpadded);
        let is_needed = |side: &From| rels_of(side).iter().any(|rel| unpadded.contains(rel));
        let filtered = match join.kind {
            JoinKind::Left if is_needed(&join.right) => rels_of(from),
            JoinKind::Right if is_needed(&join.left) => rels_of(from),
            JoinKind::Inner => rels_of(from),
            JoinKind::Left => rels_of(&join.right),
            JoinKind::Right => rels_of(&join.left),
            JoinKind::Full => Vec::new(),
        };
        self.conditions(&join.on, &filtered);
    }

    fn table(&mut self, table: &Table) {
        match table.key() {
            Some((key, _)) => self.needed.push(key),
            None if table.is_sharded() => self.written.push(Keys::All),
            None => {}
        }
        let Some(query) = table.query() else { return };
        for index in 0..query.width().min(self.rels.0[table.rel].columns.len()) {
            let outer = ColumnRef { rel: table.rel, index };
            self.push_down(outer, query, index);
            self.pull_up(query, index, outer);
        }
    }

    /// A bound on what a query gives bounds whatever equals that.
    fn pull_up(&mut self, query: &Query, index: usize, to: ColumnRef) {
        if let Some(inner) = query.select().and_then(|select| self.column(select.items.get(index)?)) {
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
                if commutes && select.from.iter().flat_map(rels_of).any(|rel| rel == inner.rel) {
                    self.flow(from, inner);
                }
            }
            Body::Values(_) | Body::Write(_) => {}
        }
    }

    /// `filtered` are the rels whose rows the conditions can discard.
    fn conditions(&mut self, conjuncts: &[Expr], filtered: &[RelId]) {
        for conjunct in conjuncts {
            for (column, keys) in self.direct_bounds(conjunct) {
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

    /// The values that columns must have for the condition to be true.
    fn direct_bounds(&self, condition: &Expr) -> Vec<(ColumnRef, Keys)> {
        match (&condition.kind, &condition.args[..]) {
            (Kind::And, parts) => parts.iter().flat_map(|part| self.direct_bounds(part)).collect(),
            (Kind::Or, branches) => either(branches.iter().map(|branch| self.direct_bounds(branch))),
            (Kind::Equals, [left, right]) => [self.equal(left, right), self.equal(right, left)].concat(),
            (Kind::In, [subject, list @ ..]) => either(list.iter().map(|member| self.equal(subject, member))),
            (Kind::EqualsAny, [subject, array]) => {
                let Some((column, kind)) = self.rels.key_column(subject) else { return Vec::new() };
                let listed = match &array.kind {
                    Kind::Cast(cast, _) if cast.kind == kind => &array.args[0],
                    _ => array,
                };
                match array.constant() {
                    Some(constant) => vec![(column, Keys::Elements(kind, constant))],
                    None if listed.kind == Kind::Array => {
                        either(listed.args.iter().map(|member| self.equal(subject, member)))
                    }
                    None => Vec::new(),
                }
            }
            _ => Vec::new(),
        }
    }

    fn equal(&self, subject: &Expr, value: &Expr) -> Vec<(ColumnRef, Keys)> {
        if subject.kind == Kind::Row && value.kind == Kind::Row {
            return subject
                .args
                .iter()
                .zip(&value.args)
                .flat_map(|(subject, value)| self.equal(subject, value))
                .collect();
        }
        let pair = self.rels.key_column(subject).zip(value.constant());
        pair.map(|((column, kind), constant)| (column, Keys::Value(kind, constant))).into_iter().collect()
    }

    fn write(&mut self, write: &Write) {
        let key = target_key(&write.target);
        let value = |expr: &Expr, kind| expr.constant().map_or(Keys::All, |constant| Keys::Value(kind, constant));
        // RETURNING shows a column's new value, which the conditions don't bound.
        let is_of_new_value = |call: &Expr| {
            let column = call.key_of_call().and_then(|(operand, _)| self.column(operand));
            column.is_some_and(|column| column.rel == write.target.rel && Some(column) != key.map(|(key, _)| key))
        };
        if write.returning.iter().any(|item| Node::Expr(item).any_expr(is_of_new_value)) {
            self.written.push(Keys::All);
        }
        match (&write.action, key) {
            (Action::Insert(insert), Some((key, kind))) => {
                match (key_position(insert, key), listed_rows(insert)) {
                    (Some(at), Some(rows)) => self.written.extend(rows.iter().map(|row| value(&row[at], kind))),
                    (Some(at), None) => match insert.source.select().and_then(|select| select.items.get(at)) {
                        Some(item) if self.rels.key_column(item).is_some_and(|(_, own)| own == kind) => {
                            self.needed.extend(self.column(item));
                        }
                        item => self.written.push(item.map_or(Keys::All, |item| value(item, kind))),
                    },
                    (None, _) => self.written.push(Keys::All),
                }
                // An upsert that sets the key must leave the row on its machine.
                if let Some(conflict) = &insert.conflict {
                    let change = key_change(&conflict.set, key, &[key.rel, conflict.excluded]);
                    self.written.extend(change.map(|change| value(&change.value, kind)));
                }
                // A view's own scan of its table is bounded by the keys inserted, not by any condition.
                if write.target.query().is_some() {
                    self.table(&write.target);
                    self.bounds.entry(key).or_default().push(Keys::NONE);
                }
            }
            (Action::Insert(_), None) => self.table(&write.target),
            (Action::Merge(_), _) => {
                self.table(&write.target);
                write.from.iter().for_each(|from| self.from(from, &[]));
            }
            (Action::Update(set), Some((key, kind))) => {
                self.core(Some(&write.target), &write.from, &write.filter);
                self.written.extend(key_change(set, key, &[key.rel]).map(|change| value(&change.value, kind)));
            }
            (Action::Update(_) | Action::Delete, _) => self.core(Some(&write.target), &write.from, &write.filter),
        }
    }
}

/// The bounds that hold when any one of the branches does.
fn either(branches: impl Iterator<Item = Vec<(ColumnRef, Keys)>>) -> Vec<(ColumnRef, Keys)> {
    let branches: Vec<_> = branches.collect();
    let mut columns: Vec<ColumnRef> = branches.first().into_iter().flatten().map(|(column, _)| *column).collect();
    columns.dedup();
    let within = |branch: &Vec<(ColumnRef, Keys)>, column: ColumnRef| {
        Keys::intersection(branch.iter().filter(|(own, _)| *own == column).map(|(_, keys)| keys.clone()))
    };
    columns
        .into_iter()
        .map(|column| (column, Keys::union(branches.iter().map(|branch| within(branch, column)))))
        .collect()
}
