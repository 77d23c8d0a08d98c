//! Queries: WITH, set operations, select lists, grouping and ordering.

use sqlparser::ast;

use super::expr::expands_fields;
use super::scope::{self, Scope};
use super::{Binder, Bound, WithItem, bare, hidden, ident, object_name, unsupported};
use crate::error::Result;
use crate::placement::{Key, KeyKind};
use crate::sql::constant::Origin;
use crate::sql::tree::{Body, Cte, Expr, Kind, Lock, Query, RelColumn, Select, Sort, Table, Template};
use crate::sql::walk::Node;

/// The clauses after a query's body. Those after parentheses belong to the query inside them.
#[derive(Clone, Default)]
struct Tail<'q> {
    order_by: &'q [ast::OrderByExpr],
    limit: Option<&'q ast::Expr>,
    offset: Option<&'q ast::Expr>,
    fetch: Option<&'q ast::Fetch>,
    locks: Vec<&'q ast::LockClause>,
}

/// A select list or RETURNING.
#[derive(Default)]
pub(super) struct Items {
    pub exprs: Vec<Expr>,
    pub columns: Vec<RelColumn>,
    pub open: bool,
}

/// Gives the first columns the names in an alias's list.
pub(super) fn rename(columns: &mut Vec<RelColumn>, alias: Option<&ast::TableAlias>) {
    for (index, name) in alias.iter().flat_map(|alias| &alias.columns).enumerate() {
        columns.resize_with(columns.len().max(index + 1), RelColumn::default);
        columns[index].name = ident(&name.name);
    }
}

fn set_operation(left: Bound, op: ast::SetOperator, all: bool, right: Bound) -> Bound {
    let operator = match op {
        ast::SetOperator::Union => ["UNION", "UNION ALL"],
        ast::SetOperator::Intersect => ["INTERSECT", "INTERSECT ALL"],
        ast::SetOperator::Except | ast::SetOperator::Minus => ["EXCEPT", "EXCEPT ALL"],
    }[usize::from(all)];
    let mut columns = left.columns;
    for (index, column) in columns.iter_mut().enumerate() {
        let other = right.columns.get(index).cloned().unwrap_or_default();
        column.type_oid = column.type_oid.filter(|_| column.type_oid == other.type_oid);
        column.key_kind = column.key_kind.filter(|_| column.key_kind == other.key_kind);
        column.bytewise &= other.bytewise;
    }
    let query = Query::new(Body::Set { operator, left: Box::new(left.query), right: Box::new(right.query) });
    Bound { query, columns, open: left.open }
}

impl Binder<'_> {
    pub(super) fn query(&mut self, query: &ast::Query) -> Result<Bound> {
        self.query_with_tail(query, Tail::default())
    }

    fn query_with_tail<'q>(&mut self, query: &'q ast::Query, mut tail: Tail<'q>) -> Result<Bound> {
        if let Some(ast::OrderBy { kind: ast::OrderByKind::Expressions(keys), .. }) = &query.order_by {
            tail.order_by = keys;
        }
        if let Some(ast::LimitClause::LimitOffset { limit, offset, .. }) = &query.limit_clause {
            tail.limit = tail.limit.or(limit.as_ref());
            tail.offset = tail.offset.or(offset.as_ref().map(|offset| &offset.value));
        }
        tail.fetch = tail.fetch.or(query.fetch.as_ref());
        tail.locks.extend(&query.locks);
        let outer = self.with.len();
        let ctes = query.with.as_ref().map(|with| self.with_clause(with)).transpose()?.unwrap_or_default();
        let mut bound = self.body(&query.body, &tail)?;
        let needed =
            |(cte, item): &(Cte, WithItem)| cte.query.write().is_some() || (item.used && item.inline.is_none());
        let kept = ctes.into_iter().zip(self.with.drain(outer..)).filter(needed).map(|(cte, _)| cte);
        bound.query.with.splice(..0, kept);
        Ok(bound)
    }

    fn with_clause(&mut self, with: &ast::With) -> Result<Vec<Cte>> {
        let item =
            |cte: &ast::Cte| WithItem { name: ident(&cte.alias.name), definition: None, inline: None, used: false };
        let first = self.with.len();
        if with.recursive {
            self.with.extend(with.cte_tables.iter().map(item));
        }
        let mut ctes = Vec::new();
        for (cte, at) in with.cte_tables.iter().zip(first..) {
            if with.recursive
                && let ast::SetExpr::SetOperation { left, .. } = &*cte.query.body
            {
                // The part before UNION can't refer to the CTE, and names its columns.
                let start = self.body(left, &Tail::default())?;
                let columns = start.columns.into_iter().map(|column| RelColumn::named(column.name));
                self.define(at, &cte.alias, columns.collect(), start.open)?;
            }
            let Bound { query, columns, open } = self.query(&cte.query)?;
            if !with.recursive {
                self.with.push(item(cte));
            }
            let recursive = self.with[at].used;
            let rel = match self.with[at].definition {
                Some((rel, ..)) => rel,
                None => self.define(at, &cte.alias, columns, open)?,
            };
            let materialized = cte.materialized == Some(ast::CteAsMaterialized::Materialized);
            if !recursive && !materialized && self.may_inline(&self.with[at].name, &query) {
                self.with[at].inline = Some(query.clone());
            }
            ctes.push(Cte { rel, query, recursive, materialized });
        }
        Ok(ctes)
    }

    fn define(&mut self, at: usize, alias: &ast::TableAlias, mut columns: Vec<RelColumn>, open: bool) -> Result<usize> {
        rename(&mut columns, Some(alias));
        let rel = self.add_rel("with query", columns.clone())?;
        self.with[at].definition = Some((rel, columns, open));
        Ok(rel)
    }

    /// A locking clause reaches into subqueries but not into CTEs.
    fn may_inline(&self, name: &str, query: &Query) -> bool {
        let text = self.text;
        let names_it = |&at: &usize| !text.is(at + 1, ".") && text.name(at).is_some_and(|found| found == name);
        let locks =
            (0..text.len()).any(|at| text.is(at, "for") && text.is_any(at + 1, &["update", "no", "share", "key"]));
        query.write().is_none()
            && !locks
            && !Node::Query(query).is_volatile()
            && (0..text.len()).filter(names_it).count() <= 2
    }

    fn body(&mut self, body: &ast::SetExpr, tail: &Tail<'_>) -> Result<Bound> {
        use ast::SetExpr;
        let mut bound = match body {
            SetExpr::Query(inner) => return self.query_with_tail(inner, tail.clone()),
            SetExpr::Select(select) => self.select(select, tail)?,
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                let (left, right) = (self.body(left, &Tail::default())?, self.body(right, &Tail::default())?);
                let mut bound = set_operation(left, *op, *set_quantifier == ast::SetQuantifier::All, right);
                let items = Items { columns: bound.columns.clone(), ..Items::default() };
                bound.query.order_by = self.sorts(tail.order_by, &items)?;
                bound
            }
            SetExpr::Values(values) => self.values(values, tail.order_by)?,
            SetExpr::Insert(write) | SetExpr::Update(write) | SetExpr::Delete(write) | SetExpr::Merge(write) => {
                self.statement(write)?
            }
            SetExpr::Table(_) => return Err(unsupported("TABLE as a query's body")),
        };
        bound.query.offset = self.optional(tail.offset)?;
        bound.query.limit = match tail.fetch {
            Some(fetch) => Some(self.optional(fetch.quantity.as_ref())?.unwrap_or_else(|| Expr::sql("1"))),
            None => self.optional(tail.limit)?,
        };
        bound.query.with_ties = tail.fetch.is_some_and(|fetch| fetch.with_ties);
        Ok(bound)
    }

    pub(super) fn rows(&mut self, values: &ast::Values) -> Result<Query> {
        let rows = values.rows.iter().map(|row| self.row(&row.content)).collect::<Result<Vec<_>>>()?;
        if rows.iter().any(|row| row.len() != rows[0].len()) {
            return Err(unsupported("VALUES with rows of different lengths"));
        }
        Ok(Query::new(Body::Values(rows)))
    }

    fn row(&mut self, values: &[ast::Expr]) -> Result<Vec<Expr>> {
        let mut row = Vec::new();
        for value in values {
            match value {
                ast::Expr::QualifiedWildcard(name, _) if let Some(all) = self.all_columns(name) => row.extend(all),
                _ => row.push(self.expr(value)?),
            }
        }
        Ok(row)
    }

    fn values(&mut self, values: &ast::Values, order_by: &[ast::OrderByExpr]) -> Result<Bound> {
        let mut query = self.rows(values)?;
        let column = |number: usize| RelColumn::named(format!("column{number}"));
        let columns: Vec<RelColumn> = (1..=query.width()).map(column).collect();
        if !order_by.is_empty() {
            let rel = self.add_rel("values", columns.clone())?;
            let exprs = Expr::columns(rel, 0..columns.len());
            let scope = Scope::of_table(String::new(), rel, columns.iter().map(|column| column.name.clone()), false);
            let items = Items { exprs: exprs.clone(), columns: columns.clone(), open: false };
            query = Query::select_from(exprs, Table::derived(rel, query), vec![]);
            query.order_by = self.within(scope, |binder| binder.sorts(order_by, &items))?;
        }
        Ok(Bound { query, columns, open: false })
    }

    fn select(&mut self, select: &ast::Select, tail: &Tail<'_>) -> Result<Bound> {
        if select.into.is_some() {
            return Err(unsupported("SELECT INTO"));
        }
        let mut scope = Scope { windows: select.named_window.clone(), ..Scope::default() };
        let from = self.tables(&select.from, &mut scope)?;
        self.within(scope, |binder| {
            let items = binder.items(&select.projection)?;
            let group_by = match &select.group_by {
                ast::GroupByExpr::Expressions(keys, _) => binder.groups(keys, &items)?,
                ast::GroupByExpr::All(_) => Vec::new(),
            };
            let distinct_on = match &select.distinct {
                None | Some(ast::Distinct::All) => None,
                Some(ast::Distinct::Distinct) => Some(Vec::new()),
                Some(ast::Distinct::On(keys)) => {
                    Some(keys.iter().map(|key| binder.output_or_expr(key, &items)).collect::<Result<_>>()?)
                }
            };
            let filter = binder.conjuncts(select.selection.as_ref())?;
            let having = binder.optional(select.having.as_ref())?;
            let order_by = binder.sorts(tail.order_by, &items)?;
            let locks = tail.locks.iter().map(|lock| binder.lock(lock)).collect::<Result<_>>()?;
            let select = Select { distinct_on, items: items.exprs, from, filter, group_by, having };
            let query = Query { order_by, locks, ..select.into_query() };
            Ok(Bound { query, columns: items.columns, open: items.open })
        })
    }

    pub(super) fn items(&mut self, list: &[ast::SelectItem]) -> Result<Items> {
        use ast::{SelectItem, SelectItemQualifiedWildcardKind as Qualifier};
        let mut items = Items::default();
        for item in list {
            let (columns, open) = match item {
                SelectItem::UnnamedExpr(expr) => {
                    let bound = self.expr(expr)?;
                    (vec![(self.output_name(expr), bound)], expands_fields(expr))
                }
                SelectItem::ExprWithAlias { expr, alias } => (vec![(ident(alias), self.expr(expr)?)], false),
                SelectItem::Wildcard(_) => {
                    self.scopes.last().map_or((vec![], true), |scope| (scope.columns.clone(), !scope.open.is_empty()))
                }
                SelectItem::QualifiedWildcard(Qualifier::ObjectName(name), _) => self
                    .visible_table(&object_name(name))
                    .map_or((vec![], true), |table| (table.columns.clone(), table.open)),
                SelectItem::QualifiedWildcard(Qualifier::Expr(expr), _) => {
                    (vec![(String::new(), self.expr(expr)?)], true)
                }
                SelectItem::ExprWithAliases { .. } => {
                    return Err(unsupported("a select-list item with several aliases"));
                }
            };
            if open {
                items.open = true;
                self.unprintable("* over columns that Keyway doesn't know");
            }
            for (name, expr) in columns {
                // From an open `*` on, positions are unknown, so nothing there may count as a key.
                let expr = if items.open { Expr::template("?", [expr]) } else { expr };
                items.columns.push(self.describe(name, &expr));
                items.exprs.push(expr);
            }
        }
        Ok(items)
    }

    pub(super) fn describe(&self, name: String, expr: &Expr) -> RelColumn {
        let rels = &self.shared.rels;
        let type_oid = if let Kind::Column(column) = expr.kind { rels.column(column).type_oid } else { None };
        let key_kind = rels.key_column(expr).map(|(_, kind)| kind);
        RelColumn { name, type_oid, key_kind, bytewise: rels.is_sortable(expr) }
    }

    fn groups(&mut self, keys: &[ast::Expr], items: &Items) -> Result<Vec<Expr>> {
        let mut bound = Vec::new();
        for key in keys {
            let is_in_from =
                |name| self.scopes.last().and_then(|own| scope::find(&own.columns, &ident(name))).is_some();
            let is_set = |name| matches!(&object_name(name)[..], [name] if name == "rollup" || name == "cube");
            match bare(key) {
                ast::Expr::Tuple(list) if !list.is_empty() => bound.extend(self.groups(list, items)?),
                ast::Expr::Tuple(_) => bound.push(self.sets("GROUPING SETS", &[Vec::new()], items)?),
                ast::Expr::GroupingSets(sets) => bound.push(self.sets("GROUPING SETS", sets, items)?),
                ast::Expr::Rollup(sets) => bound.push(self.sets("ROLLUP", sets, items)?),
                ast::Expr::Cube(sets) => bound.push(self.sets("CUBE", sets, items)?),
                // Unlike ORDER BY, GROUP BY prefers a column of FROM to an output of the same name.
                ast::Expr::Identifier(name) if is_in_from(name) => bound.push(self.expr(key)?),
                ast::Expr::Function(call) if is_set(&call.name) => {
                    return Err(unsupported("ROLLUP or CUBE inside GROUPING SETS"));
                }
                _ => bound.push(self.output_or_expr(key, items)?),
            }
        }
        Ok(bound)
    }

    fn sets(&mut self, keyword: &str, sets: &[Vec<ast::Expr>], items: &Items) -> Result<Expr> {
        let mut template = Template::default();
        template.text(keyword).text(" (");
        for (index, set) in sets.iter().enumerate() {
            template.text(if index == 0 { "(" } else { ", (" }).list(self.groups(set, items)?).text(")");
        }
        template.text(")");
        Ok(Expr::new(Kind::Sets(template.parts), template.args))
    }

    fn output_or_expr(&mut self, key: &ast::Expr, items: &Items) -> Result<Expr> {
        let output = |index: usize| Ok(Expr::leaf(Kind::Output(index)));
        if let ast::Expr::Identifier(name) = bare(key)
            && let Some(index) = items.columns.iter().position(|column| column.name == ident(name))
        {
            return output(index);
        }
        let expr = self.expr(key)?;
        if let Some(constant) = expr.constant().filter(|own| own.cast.is_none() && !own.negated)
            && let Origin::Literal { text, position } = &constant.origin
            && let Some(Key::Integer(number @ 0..=0xffff)) = KeyKind::Integer.read_text(text.as_bytes()).known()
        {
            self.shared.structural_literals.extend(position.map(|position| (position, text.clone())));
            return match (number as usize).checked_sub(1) {
                Some(index) if index < items.columns.len() || items.open => output(index),
                _ => Err(unsupported("a position outside the select list")),
            };
        }
        // Matching by a literal's value would not hold for the other statements of this shape.
        let has_literal = Node::Expr(&expr).any_expr(|part| matches!(part.kind, Kind::Constant(_)));
        items.exprs.iter().position(|item| !has_literal && *item == expr).map_or(Ok(expr), output)
    }

    fn sorts(&mut self, keys: &[ast::OrderByExpr], items: &Items) -> Result<Vec<Sort>> {
        keys.iter().map(|key| self.output_or_expr(&key.expr, items).map(|expr| self.sort(expr, &key.options))).collect()
    }

    pub(super) fn sort(&self, expr: Expr, options: &ast::OrderByOptions) -> Sort {
        let using = match &options.sort {
            Some(ast::OrderBySort::Using(operator)) => {
                Some(hidden(operator).map_or_else(|| operator.to_string(), |tokens| self.text.slice(tokens).to_owned()))
            }
            _ => None,
        };
        Sort { expr, descending: options.sort == Some(ast::OrderBySort::Desc), nulls_first: options.nulls_first, using }
    }

    fn lock(&self, lock: &ast::LockClause) -> Result<Lock> {
        let (text, odd) = (self.text, || unsupported("FOR without UPDATE, NO KEY UPDATE, SHARE or KEY SHARE"));
        let tokens = lock.of.as_ref().and_then(hidden).ok_or_else(odd)?;
        let strength_end = tokens.clone().find(|&at| text.is_any(at, &["update", "share"])).ok_or_else(odd)? + 1;
        let (mut of, mut at) = (Vec::new(), strength_end);
        while at < tokens.end && text.is_any(at, &["of", ","]) {
            let (name, end) = text.qualified_name(at + 1).ok_or_else(odd)?;
            let rel = self.visible_table(&name).and_then(|table| table.rel);
            of.push(rel.ok_or_else(|| unsupported("FOR UPDATE OF or FOR SHARE OF anything but a table in FROM"))?);
            at = end;
        }
        let wait = if at < tokens.end { format!(" {}", text.slice(at..tokens.end)) } else { String::new() };
        Ok(Lock { strength: text.slice(tokens.start..strength_end).to_owned(), of, wait })
    }
}
