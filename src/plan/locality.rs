//! Whether the machines can each run a query on their own rows.
//!
//! A query is *spread* when the machines' results, put together, are its result. Columns are *tied*
//! when their non-null values in a row, taken as a key, belong to the machine that produced it. Every
//! scan of a sharded table starts a free *group*. An equality of two whole tied keys can hold only within
//! a machine, so it attaches one group to another. A query is spread when one free group is left, and
//! nothing in it (LIMIT, grouping, windows) looks across keys. With none left, any machine that asks
//! gets the whole answer: so it is with reference tables, and with a subquery tied to its outer row.

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;

use itertools::Itertools;

use super::checks::fires_once;
use super::keys::{key_changes, key_positions, target_key};
use crate::placement::Scheme;
use crate::sql::tree::{
    Action, Body, ColumnRef, Expr, From, Insert, JoinKind, Kind, Query, RelId, Rels, ShardKey, Source, Table, Write,
};
use crate::sql::walk::Node;

type Group = usize;

#[derive(Clone)]
struct Tie {
    group: Group,
    /// The same for the columns that make up one key, of which this is column `part`.
    key: usize,
    part: usize,
    scheme: Arc<Scheme>,
    /// NULLs may come from every machine.
    nullable: bool,
    /// The table has NULLs of its own, all on one machine.
    has_null_keys: bool,
}

impl Tie {
    fn is_like(&self, other: &Self) -> bool {
        self.part == other.part && self.scheme == other.scheme
    }
}

/// The sets of pairs that match one whole key with another, each as positions in the order of its columns.
fn whole_keys<'p>(pairs: &'p [Option<(&Tie, &Tie)>]) -> impl Iterator<Item = (&'p Tie, &'p Tie, Vec<usize>)> {
    pairs.iter().flatten().filter(|(first, _)| first.part == 0).filter_map(|&(first, second)| {
        let position = |part| {
            let is_part =
                |(a, b): (&Tie, &Tie)| (a.key, b.key, a.part) == (first.key, second.key, part) && a.is_like(b);
            pairs.iter().position(|pair| pair.is_some_and(is_part))
        };
        Some((first, second, (0..first.scheme.kinds.len()).map(position).collect::<Option<_>>()?))
    })
}

/// The first whole key among columns.
fn whole_key<'t>(ties: impl IntoIterator<Item = Option<&'t Tie>>) -> Option<(Vec<usize>, Arc<Scheme>)> {
    let pairs: Vec<_> = ties.into_iter().map(|tie| tie.zip(tie)).collect();
    whole_keys(&pairs).next().map(|(tie, _, positions)| (positions, Arc::clone(&tie.scheme)))
}

fn not_null(tie: Option<&Tie>) -> Option<&Tie> {
    tie.filter(|tie| !tie.nullable)
}

/// Whether the values that an INSERT gives its key are, in that order, a tied key of the same scheme.
fn inserts_tied_key<'t>(insert: &Insert, key: &ShardKey, tie_at: impl Fn(usize) -> Option<&'t Tie>) -> bool {
    let found = whole_key(key_positions(insert, key).map(|at| not_null(tie_at(at?))));
    found.is_some_and(|(positions, own)| own == key.scheme && positions.into_iter().eq(0..own.kinds.len()))
}

#[derive(Clone, Default)]
struct Outcome {
    free: Option<Group>,
    outputs: Vec<Option<Tie>>,
}

pub struct Locality<'a> {
    rels: &'a Rels,
    ties: HashMap<ColumnRef, Tie>,
    /// What each group is attached to; itself when nothing.
    attached: Vec<Group>,
    ctes: HashMap<RelId, Outcome>,
    /// How many numbers have been given to keys.
    keys: usize,
}

/// Of this node alone, and not those below it.
pub fn depends_on_row_order(node: Node<'_>) -> bool {
    match node {
        Node::Query(query) => {
            query.is_limited()
                || query.select().and_then(|select| select.distinct_on.as_ref()).is_some_and(|on| !on.is_empty())
        }
        Node::Expr(expr) => expr.call().is_some_and(|call| call.partition.is_some()),
        Node::Table(_) => false,
    }
}

/// Whether machines might each evaluate it differently, or one of them not at all.
pub fn needs_one_evaluation(node: Node<'_>) -> bool {
    node.needs_home()
        || node.has_keyed_call()
        || node.is_volatile()
        || node.has_locks()
        || node.any(depends_on_row_order)
}

pub fn is_spread(rels: &Rels, query: &Query) -> bool {
    let mut locality = Locality::new(rels);
    match query.write() {
        Some(write) => locality.with(query).and_then(|()| locality.write(query, write)).is_some(),
        None => locality.query(query).is_some_and(|outcome| outcome.free.is_some()),
    }
}

/// Whether each machine can be given the whole statement.
pub fn runs_as_written(rels: &Rels, query: &Query) -> bool {
    is_spread(rels, query) && query.writes().all(|write| fires_once(write).is_ok())
}

/// Whether the rows that pass its FROM and WHERE are spread, and each machine can evaluate the rest for its own.
pub fn can_evaluate_rows(rels: &Rels, query: &Query) -> bool {
    Locality::of_rows(rels, query).is_some_and(|mut locality| locality.can_evaluate(query))
}

/// The columns of a spread query that hold the key of all the sharded rows behind each of its rows.
pub fn shown_key(rels: &Rels, query: &Query) -> Option<(Vec<usize>, Arc<Scheme>)> {
    whole_key(Locality::new(rels).query(query)?.outputs.iter().map(|tie| not_null(tie.as_ref())))
}

impl<'a> Locality<'a> {
    fn new(rels: &'a Rels) -> Self {
        Self { rels, ties: HashMap::new(), attached: Vec::new(), ctes: HashMap::new(), keys: 0 }
    }

    /// Succeeds when the rows that pass the FROM and WHERE of a SELECT, UPDATE or DELETE are spread.
    pub fn of_rows(rels: &'a Rels, query: &Query) -> Option<Self> {
        let mut locality = Self::new(rels);
        locality.with(query)?;
        locality.core(query)?.map(|_| locality)
    }

    /// The positions of expressions that make up a tied key.
    pub fn key_among<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>) -> Option<(Vec<usize>, Arc<Scheme>)> {
        whole_key(exprs.into_iter().map(|expr| self.tie(expr)))
    }

    fn tie(&self, expr: &Expr) -> Option<&Tie> {
        self.ties.get(&self.rels.key_column(expr)?.0)
    }

    /// A new number for a key, but the same for all that `known` has under one name.
    fn number_key(&mut self, known: &mut HashMap<(usize, usize), usize>, name: (usize, usize)) -> usize {
        self.keys += 1;
        *known.entry(name).or_insert(self.keys)
    }

    fn new_group(&mut self) -> Group {
        self.attached.push(self.attached.len());
        self.attached.len() - 1
    }

    fn root(&self, mut group: Group) -> Group {
        while self.attached[group] != group {
            group = self.attached[group];
        }
        group
    }

    fn keeps_keys_apart(&self, query: &Query, keys: &[Expr]) -> bool {
        let resolve = |key| query.select().map_or(key, |select| select.resolve(key));
        whole_key(keys.iter().map(|key| not_null(self.tie(resolve(key))))).is_some()
    }

    /// Whether all the rows of each group are on one machine.
    pub fn groups_are_local(&self, query: &Query) -> bool {
        !query.is_aggregated() || query.select().is_some_and(|select| self.keeps_keys_apart(query, &select.group_by))
    }

    pub fn windows_are_local(&self, query: &Query) -> bool {
        query.partitions().into_iter().all(|keys| self.keeps_keys_apart(query, keys))
    }

    pub fn distinct_is_local(&self, query: &Query) -> bool {
        query.select().is_none_or(|select| match select.distinct_on.as_deref() {
            None => true,
            Some([]) => self.keeps_keys_apart(query, &select.items),
            Some(keys) => self.keeps_keys_apart(query, keys),
        })
    }

    /// Whether the machines can evaluate the rest of the query's expressions too.
    pub fn can_evaluate(&mut self, query: &Query) -> bool {
        let in_joins = query.from().iter().flat_map(From::nodes);
        let in_joins: Vec<*const Expr> = in_joins.filter_map(Node::expr).map(ptr::from_ref).collect();
        let is_checked = |expr: *const Expr| query.filter().as_ptr_range().contains(&expr) || in_joins.contains(&expr);
        let mut own = Node::Query(query).below().into_iter().filter_map(Node::expr);
        own.all(|expr| is_checked(expr) || self.expr(expr, false).is_some())
    }

    /// The first test of any query.
    fn with(&mut self, query: &Query) -> Option<()> {
        if query.locks_reference() {
            return None;
        }
        for cte in &query.with {
            let node = Node::Query(&cte.query);
            if cte.query.write().is_some() || (cte.recursive && (node.has_sharded() || needs_one_evaluation(node))) {
                return None;
            }
            let outcome = if cte.recursive { Outcome::default() } else { self.subquery(&cte.query)? };
            self.ctes.insert(cte.rel, outcome);
        }
        Some(())
    }

    fn subquery(&mut self, query: &Query) -> Option<Outcome> {
        let node = Node::Query(query);
        let is_whole = |rel: &RelId| self.ctes.get(rel).is_some_and(|cte| cte.free.is_none());
        if !node.has_sharded() && node.free_rels().iter().all(is_whole) {
            return (!needs_one_evaluation(node)).then(Outcome::default);
        }
        self.query(query)
    }

    fn query(&mut self, query: &Query) -> Option<Outcome> {
        self.with(query)?;
        let outcome = match &query.body {
            Body::Select(select) => {
                let free = self.core(query)?;
                let local =
                    self.groups_are_local(query) && self.windows_are_local(query) && self.distinct_is_local(query);
                (free.is_none() || local).then_some(())?;
                let blurred = |tie: Tie| Tie { nullable: tie.nullable || select.has_grouping_sets(), ..tie };
                // An outer query's column says nothing of where this query's rows are.
                let is_own = |tie: &Tie| free.is_none_or(|free| self.root(tie.group) == free);
                let outputs = select.items.iter().map(|item| self.tie(item).cloned().filter(is_own).map(blurred));
                Outcome { free, outputs: outputs.collect() }
            }
            Body::Set { operator, left, right } => self.set(operator, left, right)?,
            Body::Values(_) => Outcome::default(),
            Body::Write(_) => return None,
        };
        // A subquery's order is kept in practice, and aggregates over one rely on it.
        let looks_across = query.is_limited() || !query.order_by.is_empty();
        (self.can_evaluate(query) && !(outcome.free.is_some() && looks_across)).then_some(outcome)
    }

    fn set(&mut self, operator: &str, left: &Query, right: &Query) -> Option<Outcome> {
        let (left, right) = (self.subquery(left)?, self.subquery(right)?);
        if left.free.is_none() && right.free.is_none() {
            return Some(Outcome::default());
        }
        left.free.and(right.free)?;
        let (group, mut keys) = (self.new_group(), HashMap::new());
        let both = |(a, b): (&Option<Tie>, &Option<Tie>)| {
            let (a, b) = a.as_ref().zip(b.as_ref()).filter(|(a, b)| a.is_like(b))?;
            let key = self.number_key(&mut keys, (a.key, b.key));
            Some(Tie {
                group,
                key,
                nullable: a.nullable || b.nullable,
                has_null_keys: a.has_null_keys || b.has_null_keys,
                ..a.clone()
            })
        };
        let outputs: Vec<Option<Tie>> = left.outputs.iter().zip(&right.outputs).map(both).collect();
        let duplicates_are_local = whole_key(outputs.iter().map(|tie| not_null(tie.as_ref()))).is_some();
        (operator == "UNION ALL" || duplicates_are_local).then_some(Outcome { free: Some(group), outputs })
    }

    /// FROM and WHERE, and the target that they filter. Fails if more than one group stays free.
    fn core(&mut self, query: &Query) -> Option<Option<Group>> {
        let mut free = query.write().map_or(Some(Vec::new()), |write| self.table(&write.target))?;
        for from in query.from() {
            free.extend(self.from(from)?);
        }
        self.conditions(query.filter(), &mut free)?;
        (free.len() <= 1).then(|| free.pop())
    }

    fn table(&mut self, table: &Table) -> Option<Vec<Group>> {
        let node = Node::Table(table);
        let outcome = match (&table.source, table.key(), table.query()) {
            (_, Some(ShardKey { columns, scheme }), _) => {
                let (group, key) = (self.new_group(), self.number_key(&mut HashMap::new(), (0, 0)));
                let has_null_keys = table.relation().is_some_and(|own| own.has_null_keys());
                for (part, column) in columns.into_iter().enumerate() {
                    self.ties.insert(
                        column,
                        Tie { group, key, part, scheme: Arc::clone(&scheme), nullable: false, has_null_keys },
                    );
                }
                return Some(vec![group]);
            }
            (Source::Cte(cte), ..) => {
                // Each use of a CTE is a scan of its own.
                let (mut outcome, mut keys) = (self.ctes.get(cte)?.clone(), HashMap::new());
                outcome.outputs.iter_mut().flatten().for_each(|tie| tie.key = self.number_key(&mut keys, (tie.key, 0)));
                if outcome.free.is_some() {
                    let group = self.new_group();
                    outcome.free = Some(group);
                    outcome.outputs.iter_mut().flatten().for_each(|tie| tie.group = group);
                }
                outcome
            }
            (.., Some(query)) if node.has_sharded() || !node.is_volatile() => self.subquery(query)?,
            (Source::Function { call, .. }, ..) if call.is_keyed_call() || !node.is_volatile() => {
                self.expr(call, false).map(|()| Outcome::default())?
            }
            _ if table.is_sharded() || needs_one_evaluation(node) => return None,
            _ => Outcome::default(),
        };
        for (index, tie) in outcome.outputs.into_iter().enumerate() {
            self.ties.extend(tie.map(|tie| (ColumnRef { rel: table.rel, index }, tie)));
        }
        Some(outcome.free.into_iter().collect())
    }

    /// Gives the free groups. Those of an inner join may still be attached by a later condition.
    fn from(&mut self, from: &From) -> Option<Vec<Group>> {
        let join = match from {
            From::Table(table) => return self.table(table),
            From::Join(join) => join,
        };
        let (mut kept, mut padded) = (self.from(&join.left)?, self.from(&join.right)?);
        let padded_side = match join.kind {
            JoinKind::Inner => {
                kept.append(&mut padded);
                return self.conditions(&join.on, &mut kept).map(|()| kept);
            }
            JoinKind::Left => &join.right,
            JoinKind::Right => {
                std::mem::swap(&mut kept, &mut padded);
                &join.left
            }
            JoinKind::Full if kept.len() == padded.len() && kept.len() <= 1 => from,
            JoinKind::Full => return None,
        };
        // A machine pads a row that finds no match there, so all its matches must be there.
        let padded_groups = padded.clone();
        self.conditions(&join.on, &mut padded)?;
        let sides_meet = kept.iter().zip(padded_groups).all(|(&kept, padded)| self.root(padded) == kept);
        (padded.is_empty() && (join.kind != JoinKind::Full || sides_meet)).then_some(())?;
        let rels = padded_side.rels();
        self.ties.iter_mut().filter(|(column, _)| rels.contains(&column.rel)).for_each(|(_, tie)| tie.nullable = true);
        Some(kept)
    }

    /// Attaches those of `free` that the conjuncts tie to another group.
    fn conditions(&mut self, conjuncts: &[Expr], free: &mut Vec<Group>) -> Option<()> {
        let pairs: Vec<_> =
            conjuncts.iter().flat_map(Expr::equated).map(|(a, b)| self.tie(a).zip(self.tie(b))).collect();
        let met: Vec<[Group; 2]> = whole_keys(&pairs).map(|(a, b, _)| [a.group, b.group]).collect();
        for groups in met {
            let roots = groups.map(|group| self.root(group));
            if roots[0] != roots[1]
                && let Some(at) = free.iter().rposition(|group| roots.contains(group))
            {
                let group = free.remove(at);
                self.attached[group] = roots[usize::from(roots[0] == group)];
            }
        }
        conjuncts.iter().try_for_each(|conjunct| self.expr(conjunct, true))
    }

    /// Succeeds when a machine can evaluate it for its own rows. In a conjunct, NULL is as good as false.
    fn expr(&mut self, expr: &Expr, is_conjunct: bool) -> Option<()> {
        if expr.call().is_some_and(|call| call.facts.home) {
            return None;
        }
        if expr.is_keyed_call() {
            let group = |(key, kind)| {
                self.tie(key).filter(|tie| tie.scheme.hashed() == Some(kind)).map(|tie| self.root(tie.group))
            };
            expr.keys_of_call().into_iter().map(group).all_equal_value().ok()??;
        }
        expr.args.iter().try_for_each(|arg| self.expr(arg, false))?;
        let Some(query) = expr.subquery() else { return Some(()) };
        let outcome = self.subquery(query)?;
        if outcome.free.is_none() {
            return Some(());
        }
        let (Kind::InQuery(_), [subject]) = (&expr.kind, &expr.args[..]) else { return None };
        let subjects = if subject.kind == Kind::Row { &subject.args[..] } else { &expr.args[..] };
        let pairs = subjects.iter().zip(&outcome.outputs).map(|(subject, output)| {
            self.tie(subject)
                .zip(output.as_ref())
                .filter(|&(a, b)| is_conjunct || [a, b].iter().all(|own| !own.nullable && !own.has_null_keys))
        });
        whole_keys(&pairs.collect::<Vec<_>>()).next().map(drop)
    }

    fn write(&mut self, query: &Query, write: &Write) -> Option<()> {
        let key = target_key(&write.target);
        match &write.action {
            Action::Insert(insert) => {
                let (key, source) = (key?, self.query(&insert.source).filter(|source| source.free.is_some())?);
                inserts_tied_key(insert, &key, |at| source.outputs.get(at)?.as_ref()).then_some(())?;
                self.table(&write.target)?;
            }
            Action::Merge(clauses) => {
                let key = key?;
                let (mut target, source) = (self.table(&write.target)?, self.from(write.from.first()?)?);
                self.conditions(&write.filter, &mut target)?;
                (target.is_empty() && source.len() == 1).then_some(())?;
                for action in clauses.iter().filter_map(|clause| clause.action.as_ref()) {
                    let Action::Insert(insert) = action else { continue };
                    let Body::Values(rows) = &insert.source.body else { return None };
                    inserts_tied_key(insert, &key, |at| self.tie(rows.first()?.get(at)?)).then_some(())?;
                    self.query(&insert.source)?;
                }
            }
            Action::Update(set) if key.iter().any(|key| !key_changes(key, set, None).is_empty()) => return None,
            Action::Update(_) | Action::Delete => {
                Node::Table(&write.target).has_sharded().then_some(())?;
                self.core(query)??;
            }
        }
        self.can_evaluate(query).then_some(())
    }
}
