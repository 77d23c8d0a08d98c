//! Visiting the parts of a tree, and the questions that are answered by doing so.

use std::collections::BTreeSet;

use super::names::Facts;
use super::tree::{Action, Body, Expr, From, JoinKind, Kind, Query, RelId, Source, Table, Write};
use crate::placement::schema::Trait;

#[derive(Clone, Copy)]
pub enum Node<'a> {
    Query(&'a Query),
    Table(&'a Table),
    Expr(&'a Expr),
}

pub enum NodeMut<'a> {
    Query(&'a mut Query),
    Table(&'a mut Table),
    Expr(&'a mut Expr),
}

/// Defines a node's children once, for shared and for unique references.
macro_rules! children {
    ($node:ident $(, $mut:tt)?) => {
        impl<'a> $node<'a> {
            /// Passes on the nodes directly below this one.
            pub fn children(self, each: &mut dyn FnMut($node<'a>)) {
                match self {
                    Self::Query(query) => Self::of_query(query, each),
                    Self::Table(table) => match &$($mut)? table.source {
                        Source::Named(named) => {
                            let named = &$($mut)? **named;
                            (&$($mut)? named.view).into_iter().for_each(|view| each(Self::Query(view)));
                            Self::of_list(&$($mut)? named.sample, each);
                        }
                        Source::Derived { query, .. } => each(Self::Query(query)),
                        Source::Function { call, .. } => each(Self::Expr(call)),
                        Source::Cte(_) | Source::Input { .. } => {}
                    },
                    Self::Expr(Expr { kind, args }) => {
                        Self::of_list(args, each);
                        if let Kind::Subquery(query) | Kind::Exists(query) | Kind::InQuery(query) = kind {
                            each(Self::Query(query));
                        }
                    }
                }
            }

            fn of_list(list: impl IntoIterator<Item = &'a $($mut)? Expr>, each: &mut dyn FnMut($node<'a>)) {
                list.into_iter().for_each(|expr| each(Self::Expr(expr)));
            }

            fn of_from(from: &'a $($mut)? From, each: &mut dyn FnMut($node<'a>)) {
                match from {
                    From::Table(table) => each(Self::Table(table)),
                    From::Join(join) => {
                        let join = &$($mut)? **join;
                        Self::of_from(&$($mut)? join.left, each);
                        Self::of_from(&$($mut)? join.right, each);
                        Self::of_list(&$($mut)? join.on, each);
                    }
                }
            }

            fn of_action(action: &'a $($mut)? Action, each: &mut dyn FnMut($node<'a>)) {
                let set = match action {
                    Action::Insert(insert) => {
                        let insert = &$($mut)? **insert;
                        each(Self::Query(&$($mut)? insert.source));
                        let Some(conflict) = &$($mut)? insert.conflict else { return };
                        Self::of_list(&$($mut)? conflict.target, each);
                        Self::of_list(&$($mut)? conflict.filter, each);
                        &$($mut)? conflict.set
                    }
                    Action::Update(set) => set,
                    Action::Delete => return,
                    Action::Merge(clauses) => {
                        for clause in clauses {
                            Self::of_list(&$($mut)? clause.condition, each);
                            (&$($mut)? clause.action).into_iter().for_each(|action| Self::of_action(action, each));
                        }
                        return;
                    }
                };
                for assignment in set {
                    Self::of_list(&$($mut)? assignment.target, each);
                    each(Self::Expr(&$($mut)? assignment.value));
                }
            }

            fn of_query(query: &'a $($mut)? Query, each: &mut dyn FnMut($node<'a>)) {
                (&$($mut)? query.with).into_iter().for_each(|cte| each(Self::Query(&$($mut)? cte.query)));
                match &$($mut)? query.body {
                    Body::Select(select) => {
                        let select = &$($mut)? **select;
                        (&$($mut)? select.from).into_iter().for_each(|from| Self::of_from(from, each));
                        Self::of_list(&$($mut)? select.filter, each);
                        Self::of_list(&$($mut)? select.items, each);
                        Self::of_list(&$($mut)? select.group_by, each);
                        Self::of_list(&$($mut)? select.having, each);
                        Self::of_list((&$($mut)? select.distinct_on).into_iter().flatten(), each);
                    }
                    Body::Set { left, right, .. } => [left, right].into_iter().for_each(|side| each(Self::Query(side))),
                    Body::Values(rows) => Self::of_list(rows.into_iter().flatten(), each),
                    Body::Write(write) => {
                        let write = &$($mut)? **write;
                        each(Self::Table(&$($mut)? write.target));
                        (&$($mut)? write.from).into_iter().for_each(|from| Self::of_from(from, each));
                        Self::of_list(&$($mut)? write.filter, each);
                        Self::of_action(&$($mut)? write.action, each);
                        Self::of_list(&$($mut)? write.returning, each);
                    }
                }
                (&$($mut)? query.order_by).into_iter().for_each(|sort| each(Self::Expr(&$($mut)? sort.expr)));
                Self::of_list(&$($mut)? query.limit, each);
                Self::of_list(&$($mut)? query.offset, each);
            }
        }
    };
}

children!(Node);
children!(NodeMut, mut);

impl NodeMut<'_> {
    /// Visits this node and, wherever `visit` answers true, those below.
    pub fn walk(mut self, visit: &mut dyn FnMut(&mut NodeMut<'_>) -> bool) {
        if visit(&mut self) {
            self.children(&mut |child| child.walk(visit));
        }
    }

    /// Visits each node, and then those that it has inside by then.
    pub fn each(self, mut visit: impl FnMut(&mut NodeMut<'_>)) {
        self.walk(&mut |node| {
            visit(node);
            true
        });
    }

    pub fn each_query(self, mut visit: impl FnMut(&mut Query)) {
        self.each(|node| {
            if let NodeMut::Query(query) = node {
                visit(query);
            }
        });
    }

    /// Gives each table the source that `replacement` has for it, if any.
    pub fn replace_sources(self, replacement: impl Fn(&Table) -> Option<Source>) {
        self.walk(&mut |node| {
            let NodeMut::Table(table) = node else { return true };
            replacement(table).map(|new| table.source = new).is_none()
        });
    }

    /// Replaces each outermost expression for which `replacement` has one.
    pub fn replace(self, replacement: &mut dyn FnMut(&Expr) -> Option<Expr>) {
        self.walk(&mut |node| {
            let NodeMut::Expr(expr) = node else { return true };
            replacement(expr).map(|new| **expr = new).is_none()
        });
    }
}

impl<'a> Node<'a> {
    pub fn expr(self) -> Option<&'a Expr> {
        if let Self::Expr(expr) = self { Some(expr) } else { None }
    }

    /// Visits this node and, wherever `visit` answers true, those below.
    pub fn walk(self, visit: &mut dyn FnMut(Node<'a>) -> bool) {
        if visit(self) {
            self.children(&mut |child| child.walk(visit));
        }
    }

    pub fn any(self, mut wanted: impl FnMut(Node<'a>) -> bool) -> bool {
        let mut found = false;
        self.walk(&mut |node| {
            found = found || wanted(node);
            !found
        });
        found
    }

    pub fn any_table(self, mut wanted: impl FnMut(&'a Table) -> bool) -> bool {
        self.any(|node| matches!(node, Node::Table(table) if wanted(table)))
    }

    /// The nodes directly below this one.
    pub fn below(self) -> Vec<Self> {
        let mut found = Vec::new();
        self.children(&mut |child| found.push(child));
        found
    }

    /// Visits this node and all below it, each before those inside it.
    pub fn each(self, mut visit: impl FnMut(Self)) {
        self.walk(&mut |node| {
            visit(node);
            true
        });
    }

    fn collect<T>(self, pick: impl Fn(Node<'a>) -> Option<T>) -> Vec<T> {
        let mut found = Vec::new();
        self.each(|node| found.extend(pick(node)));
        found
    }

    /// At any depth, each before those inside it, as are the next two.
    pub fn tables(self) -> Vec<&'a Table> {
        self.collect(|node| if let Node::Table(table) = node { Some(table) } else { None })
    }

    pub fn exprs(self) -> Vec<&'a Expr> {
        self.collect(Self::expr)
    }

    pub fn queries(self) -> Vec<&'a Query> {
        self.collect(|node| if let Node::Query(query) = node { Some(query) } else { None })
    }

    pub fn any_expr(self, mut wanted: impl FnMut(&'a Expr) -> bool) -> bool {
        self.any(|node| matches!(node, Node::Expr(expr) if wanted(expr)))
    }

    pub fn any_call(self, wanted: impl Fn(&Facts) -> bool) -> bool {
        self.any_expr(|expr| expr.call().is_some_and(|call| wanted(&call.facts)))
    }

    pub fn has_sharded(self) -> bool {
        self.any_table(Table::is_sharded)
    }

    /// Whether it reads a table or view, and not only steps and functions.
    pub fn has_stored(self) -> bool {
        self.any_table(|table| table.named().is_some())
    }

    pub fn has_keyed_call(self) -> bool {
        self.any_expr(Expr::is_keyed_call)
    }

    pub fn is_volatile(self) -> bool {
        self.any_call(|facts| facts.volatile)
            || self.any_table(|table| table.named().is_some_and(|n| n.sample.is_some()))
    }

    pub fn needs_home(self) -> bool {
        self.any_table(Table::is_plain)
            || self.any_call(|facts| facts.home)
            || self.any(|node| matches!(node, Node::Query(query) if query.locks_reference()))
    }

    pub fn has_locks(self) -> bool {
        self.any(|node| matches!(node, Node::Query(query) if !query.locks.is_empty()))
    }

    pub fn locks_copies(self) -> bool {
        self.any(|node| matches!(node, Node::Query(query) if !query.locked_copies().is_empty()))
    }

    /// The tables and CTEs that it uses but doesn't define.
    pub fn free_rels(self) -> BTreeSet<RelId> {
        let (mut used, mut defined) = (BTreeSet::new(), BTreeSet::new());
        self.each(|node| match node {
            Node::Query(query) => {
                defined.extend(query.with.iter().map(|cte| cte.rel));
                defined.extend(query.write().and_then(|write| Some(write.insert()?.conflict.as_ref()?.excluded)));
            }
            Node::Table(table) => {
                defined.insert(table.rel);
                if let Source::Cte(cte) = table.source {
                    used.insert(cte);
                }
            }
            Node::Expr(expr) => used.extend(expr.rel()),
        });
        &used - &defined
    }

    /// Whether it can be evaluated by itself.
    pub fn is_closed(self) -> bool {
        self.free_rels().is_empty()
    }
}

impl Table {
    /// Whether it is a reference table, or a view or subquery with one in its FROM.
    pub fn scans_reference(&self) -> bool {
        self.scans(&Self::is_reference)
    }

    /// Taken apart, a view reads its tables as the user and not as its owner.
    pub fn hides_row_security(&self) -> bool {
        self.relation().is_some_and(|view| !view.has(Trait::SecurityInvoker))
            && self.query().is_some_and(|query| Node::Query(query).any_table(|table| table.has(Trait::RowSecurity)))
    }

    fn scans(&self, wanted: &dyn Fn(&Self) -> bool) -> bool {
        wanted(self) || self.query().is_some_and(|query| query.tables().any(|table| table.scans(wanted)))
    }
}

impl Write {
    pub fn returns_versions(&self) -> bool {
        self.returning.iter().any(|item| Node::Expr(item).any_expr(|own| matches!(own.kind, Kind::Version { .. })))
    }
}

impl From {
    /// Its tables and the conditions of its joins.
    pub fn nodes(&self) -> Vec<Node<'_>> {
        let mut nodes = Vec::new();
        Node::of_from(self, &mut |node| nodes.push(node));
        nodes
    }

    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.nodes().into_iter().filter_map(|node| if let Node::Table(table) = node { Some(table) } else { None })
    }

    /// The tables that no outer join pads, so that a condition in WHERE thins them.
    pub fn unpadded(&self) -> Vec<&Table> {
        match self {
            Self::Table(table) => vec![table],
            Self::Join(join) => [(&join.left, JoinKind::Left), (&join.right, JoinKind::Right)]
                .into_iter()
                .filter(|(_, kept_by)| [JoinKind::Inner, *kept_by].contains(&join.kind))
                .flat_map(|(side, _)| side.unpadded())
                .collect(),
        }
    }

    pub fn rels(&self) -> Vec<RelId> {
        self.tables().map(|table| table.rel).collect()
    }
}

impl Query {
    /// The tables and subqueries in its own FROM.
    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.from().iter().flat_map(From::tables)
    }

    /// The tables and subqueries in its own FROM whose stored rows it locks.
    pub fn locked_tables(&self) -> Vec<&Table> {
        if self.locks.is_empty() {
            return Vec::new();
        }
        let is_locked = |table: &&Table| {
            self.locks.iter().any(|lock| lock.covers(table.rel))
                && (table.named().is_some() || table.query().is_some_and(|own| Node::Query(own).has_stored()))
        };
        self.tables().filter(is_locked).collect()
    }

    /// Whether it locks a reference table's rows, which only home's copy can stand for.
    pub fn locks_reference(&self) -> bool {
        self.locked_tables().into_iter().any(Table::scans_reference)
    }

    /// Those that it locks FOR UPDATE and that are, or scan, reference tables which sharded rows point to.
    pub fn locked_copies(&self) -> Vec<&Table> {
        let is_exclusive = |table: &Table| {
            let mut locks = self.locks.iter().filter(|lock| lock.covers(table.rel));
            locks.any(|lock| lock.strength.eq_ignore_ascii_case("for update"))
        };
        let is_pointed_to = |table: &Table| table.relation().is_some_and(|own| !own.sharded_children.is_empty());
        let mut tables = self.locked_tables();
        tables.retain(|table| is_exclusive(table) && table.scans(&is_pointed_to));
        tables
    }

    /// This query's own expressions at any depth, without those of the queries inside it.
    pub fn own_exprs(&self) -> Vec<&Expr> {
        let mut found = Vec::new();
        Node::Query(self).children(&mut |child| {
            child.walk(&mut |node| {
                let Node::Expr(expr) = node else { return false };
                found.push(expr);
                true
            });
        });
        found
    }

    /// What a SELECT evaluates after grouping: its items, HAVING, DISTINCT ON and ORDER BY.
    pub fn shown(&self) -> Vec<&Expr> {
        let Body::Select(select) = &self.body else { return Vec::new() };
        let sorts = self.order_by.iter().map(|sort| &sort.expr);
        select.items.iter().chain(&select.having).chain(select.distinct_on.iter().flatten()).chain(sorts).collect()
    }

    pub fn shown_mut(&mut self) -> Vec<&mut Expr> {
        let Body::Select(select) = &mut self.body else { return Vec::new() };
        let keys = select.distinct_on.iter_mut().flatten().chain(self.order_by.iter_mut().map(|sort| &mut sort.expr));
        select.items.iter_mut().chain(&mut select.having).chain(keys).collect()
    }

    pub fn is_aggregated(&self) -> bool {
        self.select().is_some_and(|select| {
            !select.group_by.is_empty()
                || select.having.is_some()
                || self.own_exprs().into_iter().any(Expr::is_aggregate)
        })
    }

    /// What each window function partitions by.
    pub fn partitions(&self) -> Vec<&[Expr]> {
        self.own_exprs().into_iter().filter_map(|expr| expr.args.get(expr.call()?.partition.clone()?)).collect()
    }

    /// Whether a function in the select list gives several rows for one.
    pub fn expands_rows(&self) -> bool {
        self.own_exprs().into_iter().any(|expr| expr.call().is_some_and(|call| call.facts.returns_set))
    }
}
