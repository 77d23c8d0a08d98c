//! A statement with every name resolved.
//!
//! Each table in FROM has an id that is unique in the statement, but for the copies that
//! `plan::repeats` makes, and a column is an id and a position. A part of the tree therefore means
//! the same wherever it is moved. Only what placement depends on has a form of its own; all else is
//! a template around its operands.

mod expr;
mod write;

use std::sync::Arc;

pub use expr::{Call, Expr, Keyed, Kind, Template};
pub use write::{Action, Assignment, Conflict, Insert, MergeClause, When, Write};

use crate::placement::schema::{Placement, Relation, Trait};
use crate::placement::{KeyKind, Scheme};
use crate::wire::oid;

pub type RelId = usize;

#[derive(Clone, Debug)]
pub struct Tree {
    pub query: Query,
    pub rels: Rels,
    /// Why the tree can't be printed back faithfully, if it can't.
    pub unprintable: Option<String>,
    /// A system column that it uses, and which means something else on each machine.
    pub local_column: Option<String>,
    /// The literals whose values shaped the tree, such as the 1 of `GROUP BY 1`.
    pub structural_literals: Vec<(usize, Box<str>)>,
    /// It has a function's query in place of a call, so Postgres wouldn't check the right to make that.
    pub has_inlined: bool,
}

/// The names and columns behind each `RelId`.
#[derive(Clone, Debug, Default)]
pub struct Rels(pub Vec<Rel>);

#[derive(Clone, Debug)]
pub struct Rel {
    pub alias: String,
    pub columns: Vec<RelColumn>,
}

#[derive(Clone, Debug, Default)]
pub struct RelColumn {
    pub name: String,
    pub type_oid: Option<u32>,
    pub key_kind: Option<KeyKind>,
    /// It is text that sorts as its bytes do.
    pub bytewise: bool,
}

/// The columns of one rel that place its rows.
#[derive(Clone, Debug)]
pub struct ShardKey {
    pub columns: Vec<ColumnRef>,
    pub scheme: Arc<Scheme>,
}

impl ShardKey {
    pub fn new(rel: RelId, columns: &[usize], scheme: &Arc<Scheme>) -> Self {
        Self { columns: columns.iter().map(|&index| ColumnRef { rel, index }).collect(), scheme: Arc::clone(scheme) }
    }

    pub fn parts(&self) -> impl Iterator<Item = (ColumnRef, KeyKind)> {
        self.columns.iter().copied().zip(self.scheme.kinds.iter().copied())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ColumnRef {
    pub rel: RelId,
    pub index: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub with: Vec<Cte>,
    pub body: Body,
    pub order_by: Vec<Sort>,
    pub limit: Option<Expr>,
    pub offset: Option<Expr>,
    pub with_ties: bool,
    pub locks: Vec<Lock>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cte {
    /// Gives its name and its columns' names.
    pub rel: RelId,
    pub query: Query,
    pub recursive: bool,
    /// No outer condition may be tested inside it.
    pub materialized: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    Select(Box<Select>),
    /// `UNION ALL` and the like.
    Set {
        operator: &'static str,
        left: Box<Query>,
        right: Box<Query>,
    },
    Values(Vec<Vec<Expr>>),
    Write(Box<Write>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Select {
    /// Empty for plain DISTINCT.
    pub distinct_on: Option<Vec<Expr>>,
    pub items: Vec<Expr>,
    pub from: Vec<From>,
    /// The conjuncts of WHERE.
    pub filter: Vec<Expr>,
    pub group_by: Vec<Expr>,
    pub having: Option<Expr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sort {
    pub expr: Expr,
    pub descending: bool,
    pub nulls_first: Option<bool>,
    pub using: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lock {
    pub strength: String,
    pub of: Vec<RelId>,
    pub wait: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum From {
    Table(Table),
    Join(Box<Join>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Join {
    pub kind: JoinKind,
    pub left: From,
    pub right: From,
    pub on: Vec<Expr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JoinKind {
    Inner,
    Left,
    Right,
    Full,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub rel: RelId,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Named(Box<Named>),
    Derived {
        query: Box<Query>,
        lateral: bool,
    },
    /// `columns` is the parenthesized list as the client gave it, or empty.
    Function {
        call: Expr,
        ordinality: bool,
        columns: String,
    },
    Cte(RelId),
    /// The rows of an earlier step, which fill these of the rel's columns.
    Input {
        step: usize,
        columns: Vec<usize>,
    },
}

#[derive(Clone, Debug)]
pub struct Named {
    /// As SQL, with ONLY if it had one.
    pub sql: String,
    /// Absent for system catalogs, and for names that Postgres will reject.
    pub relation: Option<Arc<Relation>>,
    pub view: Option<Query>,
    pub sample: Option<Expr>,
    /// Absent inside a view.
    pub written: Option<Written>,
}

/// Positions among the statement's tokens.
#[derive(Clone, Copy, Debug)]
pub struct Written {
    pub name: usize,
    pub alias: Option<usize>,
}

impl PartialEq for Named {
    fn eq(&self, other: &Self) -> bool {
        self.sql == other.sql && self.sample == other.sample
    }
}

/// As much of an alias as leaves room for a suffix.
fn stem(alias: &str) -> &str {
    let name = alias.split_once('#').map_or(alias, |(name, _)| name);
    &name[..name.floor_char_boundary(40)]
}

impl Rels {
    /// Adds a rel under an alias that no other has.
    pub fn add(&mut self, alias: &str, columns: Vec<RelColumn>) -> RelId {
        let id = self.0.len();
        // Past a hundred rels, searching for a clash costs more than a suffix does.
        let taken = id > 100 || self.0.iter().any(|rel| rel.alias == alias);
        let alias = if taken { format!("{}#{id}", stem(alias)) } else { alias.to_owned() };
        self.0.push(Rel { alias, columns });
        id
    }

    /// The start of the alias that a rel asked for, which others may have asked for too.
    pub fn written_alias(&self, rel: RelId) -> &str {
        stem(&self.0[rel].alias)
    }

    pub fn column(&self, column: ColumnRef) -> &RelColumn {
        &self.0[column.rel].columns[column.index]
    }

    /// The position of a column, which is added if the rel doesn't list it.
    pub fn find_or_add_column(&mut self, rel: RelId, name: &str) -> usize {
        let columns = &mut self.0[rel].columns;
        columns.iter().position(|column| column.name == name).unwrap_or_else(|| {
            columns.push(RelColumn::named(name));
            columns.len() - 1
        })
    }

    /// The column that an expression is, with its kind, when it could be a shard key.
    pub fn key_column(&self, expr: &Expr) -> Option<(ColumnRef, KeyKind)> {
        match &expr.kind {
            Kind::Column(column) => Some((*column, self.column(*column).key_kind?)),
            Kind::Common => self.key_column(&expr.args[0]),
            // Within a kind, a cast keeps the value or fails.
            Kind::Cast(cast, _) if !cast.array => self.key_column(&expr.args[0]).filter(|(_, kind)| *kind == cast.kind),
            _ => None,
        }
    }

    /// Whether it is a column whose equal values stay equal, whatever type or collation they are compared in.
    /// Those of `citext` don't, once they meet `text`.
    pub fn has_firm_equality(&self, expr: &Expr) -> bool {
        const COLLATED: [u32; 5] = [oid::TEXT, oid::VARCHAR, oid::BPCHAR, oid::TEXT_ARRAY, oid::VARCHAR_ARRAY];
        let is_firm = |own: u32| own < oid::FIRST_USER && !COLLATED.contains(&own);
        self.key_column(expr).is_some()
            || matches!(expr.kind, Kind::Column(column) if self.column(column).type_oid.is_some_and(is_firm))
    }

    /// Whether an expression is such a column, and compares as its sortable bytes do.
    pub fn is_sortable(&self, expr: &Expr) -> bool {
        match (&expr.kind, self.key_column(expr)) {
            (Kind::Column(_), Some((column, KeyKind::Text))) => self.column(column).bytewise,
            (_, Some((_, KeyKind::Text))) => expr.args.iter().all(|arg| self.is_sortable(arg)),
            (_, column) => column.is_some(),
        }
    }
}

impl Query {
    pub fn new(body: Body) -> Self {
        Self { with: vec![], body, order_by: vec![], limit: None, offset: None, with_ties: false, locks: vec![] }
    }

    pub fn select_from(items: Vec<Expr>, table: Table, filter: Vec<Expr>) -> Self {
        Select { items, from: vec![From::Table(table)], filter, ..Select::default() }.into_query()
    }

    pub fn select(&self) -> Option<&Select> {
        if let Body::Select(select) = &self.body { Some(select) } else { None }
    }

    pub fn select_mut(&mut self) -> Option<&mut Select> {
        if let Body::Select(select) = &mut self.body { Some(select) } else { None }
    }

    pub fn write(&self) -> Option<&Write> {
        if let Body::Write(write) = &self.body { Some(write) } else { None }
    }

    /// Writes stand only at the top of a statement and in its WITH.
    pub fn writes(&self) -> impl Iterator<Item = &Write> {
        self.with.iter().map(|cte| &cte.query).chain([self]).filter_map(Self::write)
    }

    pub fn has_writes(&self) -> bool {
        self.writes().next().is_some()
    }

    /// The select list; empty unless it is a SELECT.
    pub fn items(&self) -> &[Expr] {
        self.select().map_or(&[], |select| &select.items)
    }

    /// FROM, or a write's USING or source.
    pub fn from(&self) -> &[From] {
        match &self.body {
            Body::Select(select) => &select.from,
            Body::Write(write) => &write.from,
            _ => &[],
        }
    }

    pub fn filter(&self) -> &[Expr] {
        match &self.body {
            Body::Select(select) => &select.filter,
            Body::Write(write) => &write.filter,
            _ => &[],
        }
    }

    pub fn add_filter(&mut self, conjuncts: impl IntoIterator<Item = Expr>) {
        match &mut self.body {
            Body::Select(select) => select.filter.extend(conjuncts),
            Body::Write(write) => write.filter.extend(conjuncts),
            _ => {}
        }
    }

    pub fn width(&self) -> usize {
        match &self.body {
            Body::Select(select) => select.items.len(),
            Body::Set { left, .. } => left.width(),
            Body::Values(rows) => rows.first().map_or(0, Vec::len),
            Body::Write(write) => write.returning.len(),
        }
    }

    pub fn is_limited(&self) -> bool {
        self.limit.is_some() || self.offset.is_some()
    }

    /// Moves the query out, leaving an empty one.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(Body::Values(Vec::new())))
    }
}

impl Sort {
    pub fn ascending(expr: Expr) -> Self {
        Self { expr, descending: false, nulls_first: None, using: None }
    }

    /// The SQL that follows its expression.
    pub fn suffix(&self) -> String {
        let direction = match &self.using {
            Some(operator) => format!(" USING {operator}"),
            None => if self.descending { " DESC" } else { "" }.to_owned(),
        };
        direction + self.nulls_first.map_or("", |first| if first { " NULLS FIRST" } else { " NULLS LAST" })
    }
}

impl Lock {
    pub fn covers(&self, rel: RelId) -> bool {
        self.of.is_empty() || self.of.contains(&rel)
    }
}

impl Source {
    /// All the columns of a step.
    pub fn input(step: usize, width: usize) -> Self {
        Self::Input { step, columns: (0..width).collect() }
    }
}

impl RelColumn {
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

impl Select {
    pub fn into_query(self) -> Query {
        Query::new(Body::Select(Box::new(self)))
    }

    /// The select-list item that an ordinal stands for; any other expression itself.
    pub fn resolve<'a>(&'a self, expr: &'a Expr) -> &'a Expr {
        if let Kind::Output(index) = expr.kind { self.items.get(index).unwrap_or(expr) } else { expr }
    }

    pub fn has_grouping_sets(&self) -> bool {
        self.group_by.iter().any(|key| matches!(key.kind, Kind::Sets(_)))
    }
}

impl Table {
    pub fn derived(rel: RelId, query: Query) -> Self {
        Self { rel, source: Source::Derived { query: Box::new(query), lateral: false } }
    }

    pub fn named(&self) -> Option<&Named> {
        if let Source::Named(named) = &self.source { Some(named) } else { None }
    }

    pub fn relation(&self) -> Option<&Arc<Relation>> {
        self.named()?.relation.as_ref()
    }

    pub fn has(&self, wanted: Trait) -> bool {
        self.relation().is_some_and(|relation| relation.has(wanted))
    }

    /// The query behind a subquery or a view.
    pub fn query(&self) -> Option<&Query> {
        match &self.source {
            Source::Derived { query, .. } => Some(query),
            Source::Named(named) => named.view.as_ref(),
            _ => None,
        }
    }

    pub fn key(&self) -> Option<ShardKey> {
        self.relation()?.key().map(|(columns, scheme)| ShardKey::new(self.rel, columns, scheme))
    }

    pub fn is_sharded(&self) -> bool {
        self.relation().is_some_and(|relation| matches!(relation.placement, Placement::Sharded { .. }))
    }

    pub fn is_reference(&self) -> bool {
        self.relation().is_some_and(|relation| relation.placement == Placement::Reference)
    }

    /// Whether its rows are on home alone.
    pub fn is_plain(&self) -> bool {
        self.named().is_some_and(|named| named.view.is_none()) && !self.is_sharded() && !self.is_reference()
    }
}
