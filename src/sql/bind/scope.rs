//! Which tables and columns a name can see.

use sqlparser::ast;

use super::Binder;
use crate::sql::quote;
use crate::sql::tree::{Expr, Kind, RelColumn, RelId, Template};

const SYSTEM_COLUMNS: &[&str] = &["ctid", "xmin", "xmax", "cmin", "cmax", "tableoid"];

pub(super) type Columns = Vec<(String, Expr)>;

/// What one query's FROM makes visible.
#[derive(Clone, Default)]
pub(super) struct Scope {
    /// Reached by a qualifier.
    pub tables: Vec<Visible>,
    /// Reached without one, in `*` order.
    pub columns: Columns,
    /// The tables with columns that we don't know.
    pub open: Vec<RelId>,
    pub rels: Vec<RelId>,
    pub windows: Vec<ast::NamedWindowDefinition>,
}

#[derive(Clone)]
pub(super) struct Visible {
    pub name: String,
    /// Set for a table that has no alias.
    pub schema: Option<String>,
    /// Absent for the alias of a join.
    pub rel: Option<RelId>,
    pub columns: Columns,
    pub open: bool,
}

impl Scope {
    pub fn of_table(name: String, rel: RelId, columns: impl IntoIterator<Item = String>, open: bool) -> Self {
        let columns: Columns =
            columns.into_iter().enumerate().map(|(at, name)| (name, Expr::column(rel, at))).collect();
        let tables = vec![Visible { name, schema: None, rel: Some(rel), columns: columns.clone(), open }];
        Self { tables, columns, open: open.then_some(rel).into_iter().collect(), rels: vec![rel], windows: vec![] }
    }

    pub fn extend(&mut self, other: Self) {
        self.tables.extend(other.tables);
        self.columns.extend(other.columns);
        self.open.extend(other.open);
        self.rels.extend(other.rels);
    }

    pub fn with(&self, other: &Self) -> Self {
        let mut both = self.clone();
        both.extend(other.clone());
        both
    }
}

pub(super) fn find<'a>(columns: &'a Columns, name: &str) -> Option<&'a Expr> {
    columns.iter().find(|(own, _)| own == name).map(|(_, expr)| expr)
}

impl Binder<'_> {
    pub(super) fn visible_table(&self, qualifier: &[String]) -> Option<&Visible> {
        let (name, schemas) = qualifier.split_last()?;
        let named = |table: &&Visible| {
            table.name == *name && schemas.last().is_none_or(|schema| table.schema.as_ref() == Some(schema))
        };
        self.scopes.iter().rev().find_map(|scope| scope.tables.iter().find(named))
    }

    pub(super) fn column(&mut self, parts: &[String]) -> Expr {
        let found = match parts {
            [name] => self.bare_column(name),
            [qualifier @ .., name] => self.qualified_column(qualifier, name),
            [] => None,
        };
        found.unwrap_or_else(|| {
            self.unprintable(&format!("the name \"{}\", which Keyway can't resolve", parts.join(".")));
            let template = Template { parts: vec![quote::qualified(parts)], args: Vec::new() };
            match parts {
                [_, .., name] => self.as_field_call(name.clone(), template),
                _ => template.finish(),
            }
        })
    }

    fn bare_column(&mut self, name: &str) -> Option<Expr> {
        // A table of unknown columns may have this one, and would hide those further out.
        let mut candidates: Vec<RelId> = Vec::new();
        for scope in self.scopes.iter().rev() {
            if let Some(column) = find(&scope.columns, name) {
                return candidates.is_empty().then(|| column.clone());
            }
            candidates.extend(if SYSTEM_COLUMNS.contains(&name) { &scope.rels } else { &scope.open });
        }
        match (self.visible_table(&[name.to_owned()]), &candidates[..]) {
            (Some(table), []) => table.rel.map(|rel| self.row_of(rel)),
            (None, &[rel]) => Some(self.unlisted_column(rel, name)),
            _ => None,
        }
    }

    fn qualified_column(&mut self, qualifier: &[String], name: &str) -> Option<Expr> {
        let table = self.visible_table(qualifier)?;
        if let Some(column) = find(&table.columns, name) {
            return Some(column.clone());
        }
        let rel = table.rel.filter(|_| table.open || SYSTEM_COLUMNS.contains(&name))?;
        Some(self.unlisted_column(rel, name))
    }

    pub(super) fn row_of(&mut self, rel: RelId) -> Expr {
        if self.shared.renamed.contains(&rel) {
            self.unprintable("the whole row of a subquery with two columns of one name");
        }
        Expr::leaf(Kind::WholeRow(rel))
    }

    fn unlisted_column(&mut self, rel: RelId, name: &str) -> Expr {
        if matches!(name, "ctid" | "tableoid") {
            self.shared.local_column = Some(name.to_owned());
        }
        let columns = &mut self.shared.rels.0[rel].columns;
        let index = columns.iter().position(|column| column.name == name).unwrap_or_else(|| {
            columns.push(RelColumn { name: name.to_owned(), ..RelColumn::default() });
            columns.len() - 1
        });
        Expr::column(rel, index)
    }
}
