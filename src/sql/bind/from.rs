//! FROM: tables, views, subqueries, functions and joins.

use sqlparser::ast;

use super::query::rename;
use super::scope::{self, Columns, Scope, Visible};
use super::{Binder, Bound, bare, ident, object_name, unsupported};
use crate::error::Result;
use crate::placement::schema::{Placement, TypeForm};
use crate::sql::names::Effect;
use crate::sql::parse::position;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::sql::tree::{Expr, From, Join, JoinKind, Kind, Named, RelColumn, Source, Table, Template, Written};
use crate::sql::walk::Node;

impl Binder<'_> {
    /// Binds a FROM list, adding what it makes visible to `scope`.
    pub(super) fn tables(&mut self, list: &[ast::TableWithJoins], scope: &mut Scope) -> Result<Vec<From>> {
        let mut bound = Vec::new();
        for item in list {
            let (from, visible) = self.joins(item, scope)?;
            scope.extend(visible);
            bound.push(from);
        }
        Ok(bound)
    }

    /// `before` is what LATERAL can see.
    fn joins(&mut self, item: &ast::TableWithJoins, before: &Scope) -> Result<(From, Scope)> {
        use ast::JoinOperator as Operator;
        let (mut left, mut scope) = self.factor(&item.relation, before)?;
        for join in &item.joins {
            let (kind, constraint) = match &join.join_operator {
                Operator::Join(on) | Operator::Inner(on) | Operator::CrossJoin(on) => (JoinKind::Inner, on),
                Operator::Left(on) | Operator::LeftOuter(on) => (JoinKind::Left, on),
                Operator::Right(on) | Operator::RightOuter(on) => (JoinKind::Right, on),
                Operator::FullOuter(on) => (JoinKind::Full, on),
                _ => return Err(unsupported("a join other than INNER, LEFT, RIGHT, FULL or CROSS")),
            };
            let (right, right_scope) = self.factor(&join.relation, &before.with(&scope))?;
            let on = self.join_condition(kind, constraint, &mut scope, right_scope)?;
            left = From::Join(Box::new(Join { kind, left, right, on }));
        }
        Ok((left, scope))
    }

    /// Also makes `left` the scope of the whole join.
    fn join_condition(
        &mut self,
        kind: JoinKind,
        constraint: &ast::JoinConstraint,
        left: &mut Scope,
        mut right: Scope,
    ) -> Result<Vec<Expr>> {
        let names: Vec<String> = match constraint {
            ast::JoinConstraint::On(condition) => {
                left.extend(right);
                return self.within(left.clone(), |binder| binder.conjuncts(Some(condition)));
            }
            ast::JoinConstraint::Using(names) | ast::JoinConstraint::UsingAlias(names, _) => {
                names.iter().flat_map(object_name).collect()
            }
            ast::JoinConstraint::Natural if left.open.is_empty() && right.open.is_empty() => {
                let common = left.columns.iter().filter(|(name, _)| scope::find(&right.columns, name).is_some());
                common.map(|(name, _)| name.clone()).collect()
            }
            ast::JoinConstraint::Natural => return Err(unsupported("a NATURAL join with unknown columns")),
            ast::JoinConstraint::None => Vec::new(),
        };
        let (mut on, mut merged) = (Vec::new(), Columns::new());
        for name in names {
            let sides = [self.take_column(left, &name), self.take_column(&mut right, &name)];
            on.push(Expr::new(Kind::Equals, sides.to_vec()));
            merged.push((name, self.merged_column(kind, sides)));
        }
        left.extend(right);
        if let ast::JoinConstraint::UsingAlias(_, alias) = constraint {
            left.tables.push(Visible { name: ident(alias), columns: merged.clone(), ..Visible::default() });
        }
        left.columns.splice(..0, merged);
        Ok(on)
    }

    fn take_column(&mut self, side: &mut Scope, name: &str) -> Expr {
        if let Some(index) = side.columns.iter().position(|(own, _)| own == name) {
            return side.columns.remove(index).1;
        }
        let outer = std::mem::replace(&mut self.scopes, vec![side.clone()]);
        let column = self.column(&[name.to_owned()]);
        self.scopes = outer;
        column
    }

    /// The one column that USING shows for two.
    fn merged_column(&self, kind: JoinKind, mut sides: [Expr; 2]) -> Expr {
        if kind == JoinKind::Right {
            sides.reverse();
        }
        let [first, second] = sides.each_ref().map(|side| self.describe(String::new(), side));
        match sides {
            _ if kind == JoinKind::Full => Expr::template("COALESCE(?, ?)", sides),
            [shown, _] if first.type_oid.is_some() && first.type_oid == second.type_oid => shown,
            _ if first.key_kind.is_some() && first.key_kind == second.key_kind => Expr::new(Kind::Common, sides.into()),
            _ => Expr::template("CASE WHEN true THEN ? ELSE ? END", sides),
        }
    }

    pub(super) fn factor(&mut self, factor: &ast::TableFactor, before: &Scope) -> Result<(From, Scope)> {
        use ast::TableFactor as Factor;
        let (table, scope) = match factor {
            Factor::Table { name, alias, args: Some(ast::TableFunctionArgs { args, .. }), with_ordinality, .. }
            | Factor::Function { name, args, with_ordinality, alias, .. } => {
                self.function(name, args, *with_ordinality, alias.as_ref(), before)?
            }
            Factor::Table { name, alias, .. } => match self.cte(&object_name(name), alias.as_ref())? {
                Some(cte) => cte,
                None => self.stored(factor)?,
            },
            Factor::Derived { lateral, subquery, alias, .. } => {
                let visible = if *lateral { before.clone() } else { Scope::default() };
                let Bound { query, columns, open } = self.within(visible, |binder| binder.query(subquery))?;
                let source = Source::Derived { query: Box::new(query), lateral: *lateral };
                self.table(source, "subquery", alias.as_ref(), columns, open)?
            }
            Factor::NestedJoin { table_with_joins, alias } => {
                let (from, mut scope) = self.joins(table_with_joins, before)?;
                if let Some(alias) = alias {
                    scope.columns.iter_mut().zip(&alias.columns).for_each(|(column, new)| column.0 = ident(&new.name));
                    let (columns, open) = (scope.columns.clone(), !scope.open.is_empty());
                    scope.tables = vec![Visible { name: ident(&alias.name), schema: None, rel: None, columns, open }];
                }
                return Ok((from, scope));
            }
            _ => return Err(unsupported("a FROM item other than a table, function, subquery or join")),
        };
        Ok((From::Table(table), scope))
    }

    fn table(
        &mut self,
        source: Source,
        default_name: &str,
        alias: Option<&ast::TableAlias>,
        columns: Vec<RelColumn>,
        open: bool,
    ) -> Result<(Table, Scope)> {
        let name = alias.map_or_else(|| default_name.to_owned(), |alias| ident(&alias.name));
        let mut shown = columns.clone();
        rename(&mut shown, alias);
        if shown.len() > columns.len() && !matches!(source, Source::Function { .. }) {
            return Err(unsupported("an alias for columns that Keyway doesn't know"));
        }
        // A stored table is printed with its own column names.
        let rel = self.add_rel(&name, if matches!(source, Source::Named(_)) { columns } else { shown.clone() })?;
        Ok((Table { rel, source }, Scope::of_table(name, rel, shown.into_iter().map(|column| column.name), open)))
    }

    fn cte(&mut self, name: &[String], alias: Option<&ast::TableAlias>) -> Result<Option<(Table, Scope)>> {
        let [name] = name else { return Ok(None) };
        let Some(item) = self.with.iter_mut().rfind(|item| item.name == *name) else { return Ok(None) };
        let (rel, columns, open) =
            item.definition.clone().ok_or_else(|| unsupported("a CTE used before it is defined"))?;
        item.used = true;
        let source = match &item.inline {
            Some(query) => Source::Derived { query: Box::new(query.clone()), lateral: false },
            None => Source::Cte(rel),
        };
        self.table(source, name, alias, columns, open).map(Some)
    }

    /// A table or view, even where a CTE has its name.
    pub(super) fn stored(&mut self, factor: &ast::TableFactor) -> Result<(Table, Scope)> {
        let ast::TableFactor::Table { name, alias, sample, inheritance, .. } = factor else {
            return Err(unsupported("a write to anything but a table or view"));
        };
        let sample = match sample {
            Some(ast::TableSampleKind::AfterTableAlias(sample)) => {
                self.optional(sample.quantity.as_ref().map(|q| &q.value))?
            }
            Some(_) => return Err(unsupported("TABLESAMPLE before a table's alias")),
            None => None,
        };
        self.relation(name, alias.as_ref(), matches!(inheritance, Some(ast::TableInheritance::Only { .. })), sample)
    }

    pub(super) fn relation(
        &mut self,
        name: &ast::ObjectName,
        alias: Option<&ast::TableAlias>,
        only: bool,
        sample: Option<Expr>,
    ) -> Result<(Table, Scope)> {
        let mut parts = object_name(name);
        let relation = self.names.relation(&parts).cloned();
        let (mut columns, mut view) = (Vec::new(), None);
        if let Some(relation) = &relation {
            parts = vec![relation.schema.clone(), relation.name.clone()];
            let is_bytewise = |name: &String| self.names.schema.collation(name).is_some_and(|own| own.bytewise);
            columns.extend(relation.columns.iter().map(|column| RelColumn {
                name: column.name.clone(),
                type_oid: Some(column.type_oid),
                key_kind: column.key_kind,
                bytewise: column.collation.as_ref().is_some_and(is_bytewise),
            }));
            if let Placement::View { definition } = &relation.placement {
                // A view of plain tables alone is itself plain, whatever its SQL.
                let effects = self.names.effects_of_code(definition);
                view = (effects.touches_sharded() || effects.has(Effect::Reference))
                    .then(|| self.view(definition))
                    .transpose()?;
            }
        }
        let sql = format!("{}{}", if only { "ONLY " } else { "" }, quote::qualified(&parts));
        let first = name.0.first().and_then(ast::ObjectNamePart::as_ident).filter(|_| self.view_depth == 0);
        let written =
            first.and_then(position).map(|name| Written { name, alias: alias.and_then(|alias| position(&alias.name)) });
        let (name, open) = (parts.pop().unwrap_or_default(), relation.is_none());
        let is_stored = relation.as_ref().is_some_and(|own| !matches!(own.placement, Placement::View { .. }));
        let source = Source::Named(Box::new(Named { sql, relation, view, sample, written }));
        let (table, mut scope) = self.table(source, &name, alias, columns, open)?;
        self.shared.stored.extend(is_stored.then_some(table.rel));
        scope.tables[0].schema = parts.pop().filter(|_| alias.is_none());
        Ok((table, scope))
    }

    fn function(
        &mut self,
        name: &ast::ObjectName,
        args: &[ast::FunctionArg],
        ordinality: bool,
        alias: Option<&ast::TableAlias>,
        before: &Scope,
    ) -> Result<(Table, Scope)> {
        let call = self.within(before.clone(), |binder| binder.plain_call(name, args))?;
        let parts = object_name(name);
        let function_name = parts.last().cloned().unwrap_or_default();
        let table_name = alias.map_or_else(|| function_name.clone(), |alias| ident(&alias.name));
        let overloads = self.names.functions(&parts);
        let agreed = overloads.first().filter(|first| overloads.iter().all(|other| other.columns == first.columns));
        let listed = alias.map_or(&[][..], |alias| &alias.columns);
        let defined = listed.iter().any(|column| column.data_type.is_some());
        let mut columns = match agreed.and_then(|function| function.columns.as_deref()) {
            _ if defined => Some(Vec::new()),
            _ if function_name == "unnest" && args.len() > 1 => Some(vec![RelColumn::named("unnest"); args.len()]),
            _ if function_name == "unnest" => {
                Some(self.fields_of_elements(args, &call).unwrap_or_else(|| vec![RelColumn::named(&table_name)]))
            }
            Some([]) => Some(vec![RelColumn::named(&table_name)]),
            Some(names) => Some(names.iter().map(RelColumn::named).collect()),
            None => None,
        };
        if let Some(named) = columns.as_ref().filter(|_| !ordinality && !defined)
            && let Some(Bound { query, columns, .. }) = self.inlined(&call, true)
        {
            let lateral = !Node::Query(&query).is_closed();
            let columns =
                columns.into_iter().zip(named).map(|(own, named)| RelColumn { name: named.name.clone(), ..own });
            return self.table(
                Source::Derived { query: Box::new(query), lateral },
                &function_name,
                alias,
                columns.collect(),
                false,
            );
        }
        let open = columns.is_none();
        if let Some(columns) = &mut columns {
            columns.extend(ordinality.then(|| RelColumn::named("ordinality")));
        }
        let source = Source::Function { call, ordinality, columns: String::new() };
        let (mut table, scope) = self.table(source, &function_name, alias, columns.unwrap_or_default(), open)?;
        // The rel's alias and column names may not be the client's, so the known ones are listed.
        let mut list = Template::default();
        for (index, column) in self.shared.rels.0[table.rel].columns.iter().enumerate() {
            list.text(if index == 0 { " (" } else { ", " }).text(&quote::name(&column.name));
            if let Some(data_type) = listed.get(index).and_then(|column| column.data_type.as_ref()) {
                list.text(" ").verbatim(self.text, self.type_tokens(data_type)?);
            }
        }
        if let Source::Function { columns, .. } = &mut table.source
            && !scope.columns.is_empty()
        {
            *columns = list.text(")").parts.concat();
        }
        Ok((table, scope))
    }

    /// Over an array of composites, `unnest` gives their fields. That is known of a column, and of a cast.
    fn fields_of_elements(&self, args: &[ast::FunctionArg], call: &Expr) -> Option<Vec<RelColumn>> {
        let cast = match args {
            [ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(own))]
                if let ast::Expr::Cast { data_type, .. } = bare(own) =>
            {
                self.text.qualified_name(self.type_tokens(data_type).ok()?.start).map(|(name, _)| name)
            }
            _ => None,
        };
        let schema = self.names.schema;
        let composites = || schema.user_types().filter(|own| own.form == TypeForm::Composite);
        let named = |name: Vec<String>| {
            composites()
                .find(|own| Text::new(&own.name, true).qualified_name(0).is_some_and(|(parts, _)| parts == name))
        };
        let element = match cast.as_deref() {
            Some([name]) => self.names.path.iter().find_map(|schema| named(vec![schema.clone(), name.clone()])),
            Some(name) => named(name.to_vec()),
            None => self
                .describe(String::new(), call.args.first()?)
                .type_oid
                .and_then(|oid| composites().find(|own| own.array == oid)),
        }?;
        Some(match schema.relations().find(|own| own.oid == element.relation) {
            Some(table) => table.columns.iter().map(|own| RelColumn::named(&own.name)).collect(),
            None => element.fields.iter().map(RelColumn::named).collect(),
        })
    }
}
