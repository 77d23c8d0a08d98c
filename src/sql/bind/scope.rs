//! Which tables and columns a name can see.

use sqlparser::ast;

use crate::sql::tree::{Expr, RelId};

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

#[derive(Clone, Default)]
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
