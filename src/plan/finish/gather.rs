//! Turns one table or subquery into a step, with as few rows and columns as the query allows.

use std::ptr;

use super::choose::Choice;
use super::estimate::{gathering_cost, query_rows};
use super::parts::{Inner, Known, Leaf, Parts, is_strict};
use super::{Planner, cannot, whole_input};
use crate::error::{Error, Result};
use crate::plan::locality::{is_spread, needs_one_evaluation};
use crate::plan::steps::Cut;
use crate::sql::tree::{Body, Expr, Kind, Query, RelColumn, RelId, Source, Table};
use crate::sql::walk::{Node, NodeMut};

/// Which tables and subqueries to gather.
#[derive(Clone, Copy)]
pub(super) enum Wanted<'a> {
    /// Those that keep the machines from running the query.
    Obstacles,
    /// All that read stored rows, narrowed to what these chosen rows need.
    All(Option<&'a Choice>),
    /// This table, which is to be gathered again only to learn its size.
    Counted(RelId),
}

impl Wanted<'_> {
    fn includes(self, node: Node<'_>) -> bool {
        if let Self::Counted(rel) = self {
            return matches!(node, Node::Table(table) if table.rel == rel);
        }
        node.has_sharded() || needs_one_evaluation(node) || matches!(self, Self::All(_)) && node.has_stored()
    }
}

fn find_query(within: &mut Query, address: *const Query) -> Option<&mut Query> {
    fn search<'q>(node: NodeMut<'q>, address: *const Query, found: &mut Option<&'q mut Query>) {
        match node {
            NodeMut::Query(query) if ptr::eq(query, address) => *found = Some(query),
            node => node.children(&mut |child| search(child, address, found)),
        }
    }
    let mut found = None;
    search(NodeMut::Query(within), address, &mut found);
    found
}

fn set_query(within: &mut Query, places: &[*const Query], query: &Query) {
    for &address in places {
        find_query(within, address).into_iter().for_each(|place| place.clone_from(query));
    }
}

fn set_source(query: &mut Query, rel: RelId, source: &Source) {
    NodeMut::Query(query).replace_sources(|table| (table.rel == rel).then(|| source.clone()));
}

impl Planner {
    /// Localizes the closed queries inside this one that the machines can't run as part of it.
    pub(super) fn localize_inner_queries(&mut self, query: &mut Query) -> Result<()> {
        let mut changed: Vec<Vec<*const Query>> = Vec::new();
        while let Some((rel, mut inner)) = self.next_unspread_table(query)? {
            self.localize(&mut inner)?;
            set_source(query, rel, &Table::derived(rel, inner).source);
            let copies = Node::Query(query).tables().into_iter().filter(|table| table.rel == rel);
            changed.push(copies.filter_map(Table::query).map(ptr::from_ref).collect());
        }
        let is_set = matches!(query.body, Body::Set { .. });
        let parts = Parts::of(query);
        let mut obstacles = Vec::new();
        for inner in &parts.inner {
            let may_be_tied = matches!(inner.within, Some(Expr { kind: Kind::InQuery(_), .. }));
            if Node::Query(inner.query).has_sharded() && (is_set || !may_be_tied || !is_spread(&self.rels, inner.query))
            {
                let places = parts.places_of(inner);
                // The first copy stands for them all.
                if ptr::eq(places[0], inner.query) {
                    let rows = self.narrowed(inner, Some(&parts).filter(|_| places.len() == 1));
                    obstacles.push((places, rows));
                }
            }
        }
        for (places, mut inner) in obstacles {
            self.localize(&mut inner)?;
            set_query(query, &places, &inner);
            changed.push(places);
        }
        // If more is to be pushed down, the machines should get these results, not their makings.
        if Node::Query(query).has_sharded() {
            for places in changed {
                if let Some(mut inner) = places.first().and_then(|&first| find_query(query, first)).map(Query::take) {
                    self.materialize(&mut inner);
                    set_query(query, &places, &inner);
                }
            }
            // A subquery in FROM that only reads a step becomes that step, so that its values are at hand.
            NodeMut::Query(query).replace_sources(|table| {
                let Source::Derived { query, .. } = &table.source else { return None };
                Some(Source::input(whole_input(query)?, query.width()))
            });
        }
        Ok(())
    }

    /// A subquery or view in FROM that isn't spread, with the conditions that can go inside it.
    fn next_unspread_table(&mut self, query: &Query) -> Result<Option<(RelId, Query)>> {
        let parts = Parts::of(query);
        let unspread = |inner: &&Query| Node::Query(inner).has_sharded() && !is_spread(&self.rels, inner);
        let found = parts.leaves.iter().find_map(|leaf| Some((leaf, leaf.table.query().filter(unspread)?)));
        let Some((leaf, inner)) = found else { return Ok(None) };
        if leaf.locked {
            return Err(cannot("FOR UPDATE or FOR SHARE on a subquery that combines rows"));
        }
        if let Some(view) = leaf.table.relation() {
            if leaf.table.hides_row_security() {
                return Err(Error::refusal(
                    format!(
                        "view \"{}\" combines rows across machines from a table with row-level security",
                        view.name
                    ),
                    "Set security_invoker on the view, or restrict it to one key.",
                ));
            }
            self.checks_privileges = true;
        }
        let mut inner = inner.clone();
        leaf.own_conditions().for_each(|condition| push_inside(&mut inner, leaf.table.rel, condition.expr));
        Ok(Some((leaf.table.rel, inner)))
    }

    /// An inner query cut down to what its place needs of it.
    fn narrowed(&mut self, inner: &Inner<'_>, parts: Option<&Parts<'_>>) -> Query {
        let mut rows = inner.query.clone();
        let Some(within @ Expr { kind: Kind::Exists(_) | Kind::InQuery(_), .. }) = inner.within else { return rows };
        let is_bare = !rows.is_aggregated() && !rows.expands_rows() && rows.order_by.is_empty() && !rows.is_limited();
        let may_change =
            is_bare && rows.locks.is_empty() && rows.select().is_some_and(|select| select.distinct_on.is_none());
        let known =
            within.args.first().zip(parts).filter(|_| inner.is_conjunct).and_then(|(subject, parts)| {
                parts.leaf_of(subject).and_then(|(leaf, column)| leaf.known(parts, column))
            });
        let Some(select) = rows.select_mut().filter(|_| may_change) else { return rows };
        if matches!(within.kind, Kind::Exists(_)) {
            select.items = vec![Expr::sql("true")];
            rows.limit = Some(Expr::sql("1"));
        } else if select.items.iter().all(Expr::is_column) {
            if let (Some(known), [item]) = (known, &select.items[..]) {
                select.filter.push(self.among_values_of(item, known));
            }
            select.distinct_on = select.items.iter().all(|item| self.rels.has_firm_equality(item)).then(Vec::new);
        }
        rows
    }

    /// `subject IN (SELECT column FROM table WHERE ...)`.
    fn among_values_of(&mut self, subject: &Expr, Known { table, column, mut filter, matches }: Known<'_>) -> Expr {
        let columns = self.rels.0[column.rel].columns.clone();
        let rel = self.rels.add("known", columns);
        filter.extend(matches.into_iter().map(|(own, known)| self.among_values_of(own, known)));
        let table = Table { rel, source: table.source.clone() };
        let mut values = Query::select_from(vec![Expr::column(column.rel, column.index)], table, filter);
        NodeMut::Query(&mut values).replace(&mut |expr| match expr.kind {
            Kind::Column(own) if own.rel == column.rel => Some(Expr::column(rel, own.index)),
            Kind::WholeRow(own) if own == column.rel => Some(Expr::leaf(Kind::WholeRow(rel))),
            _ => None,
        });
        Expr::new(Kind::InQuery(Box::new(values)), vec![subject.clone()])
    }

    /// Leaves a write nothing to read but its target.
    pub(super) fn gather_rest(&mut self, query: &mut Query, choice: Option<&Choice>) -> Result<()> {
        while self.gather_smallest(query, Wanted::All(choice))? {}
        Ok(())
    }

    /// Postgres has no statistics on gathered rows, and expects a filter or a join to leave next to none. Between two
    /// such guesses it would choose a nested loop. As steps of their own, they reach it with their true sizes.
    pub(super) fn gather_thinned(&mut self, query: &mut Query) -> Result<()> {
        let is_input = |table: &Table| matches!(table.source, Source::Input { .. });
        let joins_input = |own: &Query| {
            own.items().iter().all(Expr::is_column)
                && own.tables().all(|table| is_input(table) || table.is_reference())
                && (own.tables().any(is_input) && !own.filter().is_empty())
        };
        let is_thinned = |leaf: &&Leaf<'_>| {
            query.tables().any(|table| ptr::eq(table, leaf.table))
                && (is_input(leaf.table) && leaf.own_conditions().next().is_some()
                    || leaf.table.named().is_none() && leaf.table.query().is_some_and(joins_input))
        };
        let thinned: Vec<RelId> =
            Parts::of(query).leaves.iter().filter(is_thinned).map(|leaf| leaf.table.rel).collect();
        if thinned.len() < 2 || Node::Query(query).has_locks() || self.terms.cut == Some(Cut::Copies) {
            return Ok(());
        }
        thinned.into_iter().try_for_each(|rel| self.gather_smallest(query, Wanted::Counted(rel)).map(drop))
    }

    /// Gives false when nothing is left to gather.
    pub(super) fn gather_smallest(&mut self, query: &mut Query, wanted: Wanted<'_>) -> Result<bool> {
        let parts = Parts::of(query);
        let leaves = parts.leaves.iter().filter(|leaf| wanted.includes(Node::Table(leaf.table)));
        let penalty = |leaf: &Leaf<'_>| if leaf.locked { f64::MAX / 2.0 } else { 0.0 };
        let leaves = leaves.map(|leaf| (gathering_cost(self, leaf, &parts) + penalty(leaf), leaf));
        let inner = parts.inner.iter().filter(|inner| wanted.includes(Node::Query(inner.query)));
        let inner = inner.map(|inner| (query_rows(self, inner.query), inner));
        match (leaves.min_by(|a, b| a.0.total_cmp(&b.0)), inner.min_by(|a, b| a.0.total_cmp(&b.0))) {
            (leaf, Some((rows, inner))) if leaf.is_none_or(|(other, _)| rows <= other) => {
                let places = parts.places_of(inner);
                let mut rows = self.narrowed(inner, Some(&parts).filter(|_| places.len() == 1));
                self.localize(&mut rows)?;
                self.materialize(&mut rows);
                set_query(query, &places, &rows);
            }
            (Some((_, leaf)), _) => {
                if leaf.locked && Node::Table(leaf.table).has_stored() {
                    return Err(cannot("FOR UPDATE or FOR SHARE on a join that isn't co-located"));
                }
                let mut filter = leaf.filter();
                let matches =
                    leaf.matches(&parts, &self.rels).into_iter().filter(|_| !matches!(wanted, Wanted::Counted(_)));
                filter.extend(matches.map(|(own, known)| self.among_values_of(own, known)));
                if let Wanted::All(Some(choice)) = wanted {
                    for (own, other) in leaf.conditions.iter().flat_map(|condition| condition.expr.equated()) {
                        let is_join = own.is_column() && other.is_column() && own.rel() == Some(leaf.table.rel);
                        if is_join && let Some(at) = choice.identity.iter().position(|column| column == other) {
                            filter.push(self.among(choice, vec![own.clone()], vec![at]));
                        }
                    }
                }
                let copies = parts.leaves.iter().filter(|copy| copy.table.rel == leaf.table.rel);
                let applied = copies.flat_map(Leaf::own_conditions).filter(|condition| !condition.padded);
                let applied: Vec<*const Expr> = applied.map(|condition| ptr::from_ref(condition.expr)).collect();
                // One that can't be cut is thinned by the pieces of a table that it is joined to.
                let joined = [leaf].into_iter().chain(leaf.joins(&parts).map(|(_, other, _)| other));
                let cut = joined.map(|own| Cut::Table(own.table.rel)).find(|cut| self.cuts.contains(cut));
                let cut = if matches!(wanted, Wanted::Counted(_)) { Some(Cut::Copies) } else { cut };
                let table = leaf.table.clone();
                NodeMut::Query(query)
                    .replace(&mut |expr| applied.contains(&ptr::from_ref(expr)).then(|| Expr::sql("true")));
                self.gather_table(query, table, filter, cut)?;
            }
            (None, _) => return Ok(false),
        }
        Ok(true)
    }

    fn gather_table(&mut self, query: &mut Query, table: Table, filter: Vec<Expr>, cut: Option<Cut>) -> Result<()> {
        let rel = table.rel;
        super::subqueries::trim_exists(self, query, rel);
        NodeMut::Query(query).each_query(super::partial::group_by_dependent_columns);
        let (mut columns, mut whole_row) = (std::collections::BTreeSet::new(), false);
        for expr in Node::Query(query).exprs() {
            match expr.kind {
                Kind::Column(column) if column.rel == rel => drop(columns.insert(column.index)),
                Kind::WholeRow(own) => whole_row |= own == rel,
                _ => {}
            }
        }
        let width = self.rels.0[rel].columns.len();
        if whole_row && table.named().is_none() {
            columns.extend(0..width);
        }
        let mut items = Expr::columns(rel, columns.iter().copied());
        if whole_row && table.named().is_some() {
            // A stored table's row has a type of its own, so it travels as one value.
            self.rels.0[rel].columns.push(RelColumn::named("whole row"));
            NodeMut::Query(query)
                .replace(&mut |expr| (expr.kind == Kind::WholeRow(rel)).then(|| Expr::column(rel, width)));
            columns.insert(width);
            items.push(Expr::leaf(Kind::WholeRow(rel)));
        }
        let only_asked_whether = |expr: &Expr| {
            let Kind::Exists(inner) = &expr.kind else { return false };
            let is_plain = !inner.is_aggregated() && inner.offset.is_none() && !Node::Query(inner).is_volatile();
            is_plain && inner.tables().any(|own| own.rel == rel)
        };
        let comparable = items.iter().all(|item| self.rels.key_column(item).is_some());
        let mut rows = Query::select_from(items, table, filter);
        if let Some(select) =
            rows.select_mut().filter(|_| comparable && Node::Query(query).any_expr(only_asked_whether))
        {
            select.distinct_on = Some(Vec::new());
        }
        let step = self.add_step(rows);
        self.steps[step].cut = cut;
        set_source(query, rel, &Source::Input { step, columns: columns.into_iter().collect() });
        Ok(())
    }
}

/// Copies a condition on a subquery's columns into it, where filtering first changes nothing.
fn push_inside(query: &mut Query, rel: RelId, condition: &Expr) {
    let Some(select) = query.select() else { return };
    if query.is_limited()
        || !query.partitions().is_empty()
        || select.distinct_on.is_some()
        || select.has_grouping_sets()
    {
        return;
    }
    let is_aggregated = query.is_aggregated();
    let passes = |item: &&Expr| {
        item.is_column() && (!is_aggregated || select.group_by.iter().any(|key| select.resolve(key) == *item))
    };
    let mut inside = condition.clone();
    NodeMut::Expr(&mut inside).replace(&mut |expr| match expr.kind {
        Kind::Column(column) if column.rel == rel => select.items.get(column.index).filter(passes).cloned(),
        _ => None,
    });
    let node = Node::Expr(&inside);
    // Grouping merges values that are equal but print differently, which only equality can't tell apart.
    if !node.free_rels().contains(&rel)
        && !node.any_expr(|part| part.subquery().is_some())
        && (!is_aggregated || is_strict(condition))
    {
        query.add_filter([inside]);
    }
}
