//! INSERT, UPDATE, DELETE and MERGE.

use sqlparser::ast;

use super::scope::{Scope, Visible};
use super::{Binder, Bound, bare, hidden, object_name, unsupported};
use crate::error::Result;
use crate::sql::columns::items;
use crate::sql::quote;
use crate::sql::tree::{
    Action, Assignment, Body, Conflict, Expr, From, Insert, Kind, MergeClause, Query, RelColumn, RelId, Select, Source,
    Table, When, Write,
};

/// One row of VALUES may call functions that give several, as a select list may.
fn expand_row(insert: &mut Insert) {
    let expands = insert.source.expands_rows();
    if let Body::Values(rows) = &mut insert.source.body
        && let [row] = &mut rows[..]
        && expands
    {
        let given =
            std::mem::take(row).into_iter().zip(&insert.columns).filter(|(value, _)| value.kind != Kind::Default);
        let (items, columns) = given.map(|(value, &column)| (value, column)).unzip();
        (insert.source.body, insert.columns) = (Select { items, ..Select::default() }.into_query().body, columns);
    }
}

/// A write goes through its view in any order.
fn drop_order(table: &mut Table) {
    if let Source::Named(named) = &mut table.source
        && let Some(view) = named.view.as_mut().filter(|own| !own.is_limited())
    {
        view.order_by.clear();
        if let Some([From::Table(base)]) = view.select_mut().map(|select| &mut select.from[..]) {
            drop_order(base);
        }
    }
}

impl Binder<'_> {
    pub(super) fn statement(&mut self, statement: &ast::Statement) -> Result<Bound> {
        match statement {
            ast::Statement::Query(query) => self.query(query),
            ast::Statement::Insert(insert) => self.insert(insert),
            ast::Statement::Update(update) => {
                let (target, mut scope) = self.stored(&update.table.relation)?;
                let from = match &update.from {
                    Some(ast::UpdateTableFromKind::AfterSet(list)) => self.tables(list, &mut scope)?,
                    _ => Vec::new(),
                };
                let set = self.within(scope.clone(), |binder| binder.assignments(target.rel, &update.assignments))?;
                let (filter, returning) = (update.selection.as_ref(), update.returning.as_deref());
                self.write(target, Action::Update(set), from, scope, filter, returning)
            }
            ast::Statement::Delete(delete) => {
                let (ast::FromTable::WithFromKeyword(list) | ast::FromTable::WithoutKeyword(list)) = &delete.from;
                let (target, mut scope) =
                    self.stored(&list.first().ok_or_else(|| unsupported("DELETE without a table"))?.relation)?;
                let from = self.tables(delete.using.as_deref().unwrap_or_default(), &mut scope)?;
                self.write(target, Action::Delete, from, scope, delete.selection.as_ref(), delete.returning.as_deref())
            }
            ast::Statement::Merge(merge) => self.merge(merge),
            _ => Err(unsupported("a statement other than a query, INSERT, UPDATE, DELETE or MERGE")),
        }
    }

    fn write(
        &mut self,
        mut target: Table,
        action: Action,
        from: Vec<From>,
        scope: Scope,
        filter: Option<&ast::Expr>,
        returning: Option<&[ast::SelectItem]>,
    ) -> Result<Bound> {
        drop_order(&mut target);
        self.within(scope, |binder| {
            let (filter, versions) = (binder.conjuncts(filter)?, binder.row_versions(target.rel));
            binder.scopes.last_mut().into_iter().for_each(|scope| scope.tables.extend(versions.clone()));
            let items = binder.items(returning.unwrap_or_default())?;
            let write =
                Write { target, action, from, filter, returning: items.exprs, fired_apart: binder.names.fired_apart };
            Ok(Bound { query: Query::new(Body::Write(Box::new(write))), columns: items.columns, open: items.open })
        })
    }

    /// What RETURNING can call the target's old and new row.
    fn row_versions(&mut self, target: RelId) -> Vec<Visible> {
        let text = self.text;
        let lists: Vec<usize> = (0..text.len()).filter_map(|at| text.after(at, "returning with (")).collect();
        if !lists.is_empty() && (0..text.len()).filter(|&at| text.is(at, "returning")).count() > 1 {
            self.unprintable("RETURNING WITH beside another RETURNING");
        }
        let version = |word: &str| {
            let alias = lists.iter().find_map(|&list| text.name(text.find(list, &format!("{word} as"))? + 2));
            let name = alias.unwrap_or_else(|| word.to_owned());
            let column = |(at, own): (usize, &RelColumn)| {
                (own.name.clone(), Expr::new(Kind::Version { is_old: word == "old" }, vec![Expr::column(target, at)]))
            };
            let columns = self.shared.rels.0[target].columns.iter().enumerate().map(column).collect();
            let is_free = self.visible_table(std::slice::from_ref(&name)).is_none();
            is_free.then_some(Visible { name, schema: None, rel: None, columns, open: false })
        };
        ["old", "new"].into_iter().filter_map(version).collect()
    }

    fn target_column(&self, target: RelId, name: &[String]) -> Result<usize> {
        let mut columns = self.shared.rels.0[target].columns.iter();
        columns
            .position(|column| name == [column.name.as_str()])
            .ok_or_else(|| unsupported("a write to a field of a column, or to a column that Keyway doesn't know"))
    }

    fn target_columns(&self, target: RelId, names: &[ast::ObjectName]) -> Result<Vec<usize>> {
        names.iter().map(|name| self.target_column(target, &object_name(name))).collect()
    }

    /// With no list of columns, the source fills the table's first ones.
    fn insert_into(&self, target: RelId, names: &[ast::ObjectName], source: Query, open: bool) -> Result<Insert> {
        let available = self.shared.rels.0[target].columns.len();
        let columns: Vec<usize> = match names {
            [] => (0..if open { available } else { source.width().min(available) }).collect(),
            names => self.target_columns(target, names)?,
        };
        if !open && columns.len() != source.width() {
            return Err(unsupported("an INSERT with more or fewer values than columns"));
        }
        Ok(Insert { columns, overriding: "", source, conflict: None })
    }

    fn insert(&mut self, insert: &ast::Insert) -> Result<Bound> {
        let ast::TableObject::TableName(name) = &insert.table else {
            return Err(unsupported("a write to anything but a table or view"));
        };
        let alias = insert.table_alias.as_ref().map(|alias| ast::TableAlias {
            explicit: true,
            name: alias.alias.clone(),
            columns: Vec::new(),
            at: None,
        });
        let (target, scope) = self.relation(name, alias.as_ref(), false, None)?;
        let (source, open) = match &insert.source {
            Some(source) => self.query(source).map(|bound| (bound.query, bound.open))?,
            None => (Query::new(Body::Values(vec![Vec::new()])), false),
        };
        let mut bound = self.insert_into(target.rel, &insert.columns, source, open)?;
        expand_row(&mut bound);
        if let (Some(table), Body::Values(rows)) = (target.relation(), &mut bound.source.body) {
            for (value, &column) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(&bound.columns)) {
                if let Kind::Constant(constant) = &mut value.kind {
                    constant.max_length = table.columns.get(column).and_then(|own| own.max_length);
                }
            }
        }
        bound.overriding = match insert.overriding {
            Some(ast::InsertOverriding::System) => " OVERRIDING SYSTEM VALUE",
            Some(ast::InsertOverriding::User) => " OVERRIDING USER VALUE",
            None => "",
        };
        if let Some(ast::OnInsert::OnConflict(conflict)) = &insert.on {
            bound.conflict = Some(self.conflict(conflict, target.rel, &scope)?);
        }
        self.write(target, Action::Insert(Box::new(bound)), Vec::new(), scope, None, insert.returning.as_deref())
    }

    fn conflict(&mut self, conflict: &ast::OnConflict, target: RelId, scope: &Scope) -> Result<Conflict> {
        let columns = self.shared.rels.0[target].columns.clone();
        let names: Vec<String> = columns.iter().map(|column| column.name.clone()).collect();
        let excluded = self.add_rel("excluded", columns)?;
        // Postgres fixes this name, and it is only ever seen inside its own clause.
        self.shared.rels.0[excluded].alias = "excluded".to_owned();
        let mut bound =
            Conflict { target: None, columns: None, constraint: None, excluded, set: Vec::new(), filter: Vec::new() };
        if let Some(ast::ConflictTarget::OnConstraint(name)) = &conflict.conflict_target {
            let text = self.text;
            let tokens = hidden(name).ok_or_else(|| unsupported("an ON CONFLICT target without DO"))?;
            let bare = items(text, tokens.start).filter(|&at| !text.is(at + 1, "("));
            let listed = bare.filter_map(|at| self.target_column(target, &[text.name(at)?]).ok());
            bound.columns = text.is(tokens.start, "(").then(|| listed.collect());
            bound.constraint = text.after(tokens.start, "on constraint").and_then(|at| text.name(at));
            bound.target = Some(Expr::verbatim(text, tokens));
        }
        if let ast::OnConflictAction::DoUpdate(update) = &conflict.action {
            self.within(scope.with(&Scope::of_table("excluded".to_owned(), excluded, names, false)), |binder| {
                bound.set = binder.assignments(target, &update.assignments)?;
                bound.filter = binder.conjuncts(update.selection.as_ref())?;
                Ok(())
            })?;
        }
        Ok(bound)
    }

    fn assignments(&mut self, target: RelId, list: &[ast::Assignment]) -> Result<Vec<Assignment>> {
        let mut set = Vec::new();
        for ast::Assignment { target: left, value } in list {
            match (left, bare(value)) {
                (ast::AssignmentTarget::ColumnName(name), _) => set.push(self.assignment(target, name, value)?),
                (ast::AssignmentTarget::Tuple(names), ast::Expr::Tuple(values)) if names.len() == values.len() => {
                    for (name, value) in names.iter().zip(values) {
                        set.push(self.assignment(target, name, value)?);
                    }
                }
                (ast::AssignmentTarget::Tuple(names), _) => {
                    let (columns, value) = (self.target_columns(target, names)?, self.expr(value)?);
                    if value.is_anonymous_row() && value.args.len() == columns.len() {
                        let single = |(column, value)| Assignment { columns: vec![column], target: None, value };
                        set.extend(columns.into_iter().zip(value.args).map(single));
                        continue;
                    }
                    let list: Vec<String> = names.iter().flat_map(object_name).map(|name| quote::name(&name)).collect();
                    set.push(Assignment { columns, target: Some(Expr::sql(format!("({})", list.join(", ")))), value });
                }
            }
        }
        Ok(set)
    }

    fn assignment(&mut self, target: RelId, name: &ast::ObjectName, value: &ast::Expr) -> Result<Assignment> {
        let text = self.text;
        let (column, left) = match hidden(name) {
            Some(tokens) => {
                if tokens.clone().skip(1).any(|at| text.name(at).is_some() && !text.follows(at, &["."])) {
                    self.unprintable("a subscript with a name in it, on the left of SET");
                }
                (text.name(tokens.start).into_iter().collect(), Some(Expr::verbatim(text, tokens)))
            }
            None => (object_name(name), None),
        };
        Ok(Assignment { columns: vec![self.target_column(target, &column)?], target: left, value: self.expr(value)? })
    }

    fn merge(&mut self, merge: &ast::Merge) -> Result<Bound> {
        let (target, target_scope) = self.stored(&merge.table)?;
        let (source, source_scope) = self.factor(&merge.source, &Scope::default())?;
        let both = source_scope.with(&target_scope);
        let mut clauses = Vec::new();
        for clause in &merge.clauses {
            let (when, scope) = match clause.clause_kind {
                ast::MergeClauseKind::Matched => (When::Matched, &both),
                ast::MergeClauseKind::NotMatchedBySource => (When::NotMatchedBySource, &target_scope),
                _ => (When::NotMatched, &source_scope),
            };
            clauses.push(self.within(scope.clone(), |binder| {
                let condition = binder.conjuncts(clause.predicate.as_ref())?;
                Ok(MergeClause { when, condition, action: binder.merge_action(target.rel, &clause.action)? })
            })?);
        }
        let returning = match &merge.output {
            Some(ast::OutputClause::Returning { select_items, .. }) => Some(&select_items[..]),
            _ => None,
        };
        self.write(target, Action::Merge(clauses), vec![source], both, Some(&merge.on), returning)
    }

    fn merge_action(&mut self, target: RelId, action: &ast::MergeAction) -> Result<Option<Action>> {
        Ok(Some(match action {
            ast::MergeAction::Insert(ast::MergeInsertExpr {
                columns, kind: ast::MergeInsertKind::Values(row), ..
            }) => {
                let source = self.rows(row)?;
                Action::Insert(Box::new(self.insert_into(target, columns, source, false)?))
            }
            ast::MergeAction::Update(ast::MergeUpdateExpr { kind: ast::MergeUpdateKind::Set(set), .. }) => {
                Action::Update(self.assignments(target, set)?)
            }
            ast::MergeAction::Delete { .. } => Action::Delete,
            ast::MergeAction::DoNothing { .. } => return Ok(None),
            _ => {
                return Err(unsupported(
                    "a MERGE action other than INSERT with VALUES, UPDATE SET, DELETE or DO NOTHING",
                ));
            }
        }))
    }
}
