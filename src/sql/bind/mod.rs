//! Resolves the names in sqlparser's tree by Postgres's rules of scope, giving a `Tree`.
//!
//! The binder doesn't validate. Whatever it can't resolve is either marked, so that the statement
//! is only ever sent as written, or refused; Postgres is then asked for its own error first.

mod call;
mod expr;
mod from;
mod inline;
mod query;
mod scope;
mod write;

use std::ops::Range;

use sqlparser::ast;

use self::scope::{Scope, Visible, find};
pub use super::hide::Abridged;
use super::names::Names;
use super::text::Text;
use super::tree::{Expr, Kind, Query, RelColumn, RelId, Rels, Template, Tree};
use super::{hide, parse, quote};
use crate::error::{Error, Result, code};

const SYSTEM_COLUMNS: &[&str] = &["ctid", "xmin", "xmax", "cmin", "cmax", "tableoid"];
/// Views over views multiply.
const MAX_RELS: usize = 20_000;

pub fn bind(text: &Text<'_>, names: Names<'_>, max_depth: usize, abridged: Abridged<'_>) -> Result<Tree> {
    bind_with(text, names, max_depth, &Variables::default(), abridged)
}

/// The same, with each call that would need a key bound as its function's query, where it can be.
pub fn bind_inlined(text: &Text<'_>, names: Names<'_>, max_depth: usize) -> Result<Tree> {
    let may_write = ["insert", "update", "delete", "merge"].into_iter().any(|verb| text.mentions(verb));
    bind_in(
        text,
        names,
        Shared { max_depth, inlines: true, may_write, ..Shared::default() },
        Scope::default(),
        Some(&[]),
    )
}

/// The names that a statement in a function can see besides its tables', which hide them.
#[derive(Default)]
pub struct Variables {
    pub bare: Vec<(String, Expr)>,
    pub records: Vec<(String, Vec<(String, Expr)>)>,
}

impl Variables {
    pub fn extend(&mut self, other: Self) {
        self.bare.extend(other.bare);
        for (name, fields) in other.records {
            match self.records.iter_mut().find(|(own, _)| *own == name) {
                Some((_, own)) => own.extend(fields),
                None => self.records.push((name, fields)),
            }
        }
    }
}

pub fn bind_with(
    text: &Text<'_>,
    names: Names<'_>,
    max_depth: usize,
    variables: &Variables,
    abridged: Abridged<'_>,
) -> Result<Tree> {
    let record = |(name, columns)| Visible { name, schema: None, rel: None, columns, open: false };
    let tables = variables.records.iter().cloned().map(record).collect();
    let scope = Scope { tables, columns: variables.bare.clone(), ..Scope::default() };
    bind_in(text, names, Shared { max_depth, ..Shared::default() }, scope, abridged)
}

fn bind_in(
    text: &Text<'_>,
    names: Names<'_>,
    mut shared: Shared,
    scope: Scope,
    abridged: Abridged<'_>,
) -> Result<Tree> {
    let query = Binder::new(text, names, &mut shared, 0).within(scope, |binder| binder.whole(abridged))?.query;
    let Shared { rels, unprintable, local_column, structural_literals, has_inlined, .. } = shared;
    Ok(Tree { query, rels, unprintable, local_column, structural_literals, has_inlined })
}

/// What a statement shares with the views that it reads.
#[derive(Default)]
struct Shared {
    rels: Rels,
    unprintable: Option<String>,
    local_column: Option<String>,
    /// The rels of tables, as opposed to views and subqueries.
    stored: Vec<RelId>,
    structural_literals: Vec<(usize, Box<str>)>,
    /// Rels with a column under another name than the client would see.
    renamed: Vec<RelId>,
    /// The first column of the subquery that was bound last.
    subquery_name: Option<String>,
    max_depth: usize,
    inlines: bool,
    has_inlined: bool,
    /// A volatile function would then see the statement's own changes.
    may_write: bool,
}

/// A query and what its result looks like from outside.
struct Bound {
    query: Query,
    columns: Vec<RelColumn>,
    /// It has more columns than are known.
    open: bool,
}

/// A CTE in scope.
struct WithItem {
    name: String,
    /// Absent until it is defined.
    definition: Option<(RelId, Vec<RelColumn>, bool)>,
    /// Set when its one use reads it as a subquery, so that conditions reach into it.
    inline: Option<Query>,
    used: bool,
}

struct Binder<'a> {
    text: &'a Text<'a>,
    names: Names<'a>,
    shared: &'a mut Shared,
    scopes: Vec<Scope>,
    with: Vec<WithItem>,
    view_depth: usize,
    literals_before: Vec<u32>,
}

fn unsupported(what: &str) -> Error {
    Error::refusal(
        format!("{what} is not supported with sharded or reference tables"),
        "Write the statement another way.",
    )
}

fn ident(ident: &ast::Ident) -> String {
    if ident.quote_style.is_some() { ident.value.clone() } else { quote::unquote_name(&ident.value) }
}

fn bare(mut expr: &ast::Expr) -> &ast::Expr {
    while let ast::Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}

fn object_name(name: &ast::ObjectName) -> Vec<String> {
    name.0.iter().filter_map(ast::ObjectNamePart::as_ident).map(ident).collect()
}

/// The tokens that a name stands in for, if it is a marker.
fn hidden(name: &ast::ObjectName) -> Option<Range<usize>> {
    hide::hidden_range(&name.0.first()?.as_ident().filter(|first| first.quote_style.is_none())?.value)
}

impl<'a> Binder<'a> {
    fn new(text: &'a Text<'a>, names: Names<'a>, shared: &'a mut Shared, view_depth: usize) -> Self {
        let literals_before = text.literals_before();
        Self { text, names, shared, scopes: Vec::new(), with: Vec::new(), view_depth, literals_before }
    }

    fn whole(&mut self, abridged: Abridged<'_>) -> Result<Bound> {
        let text = self.text;
        for name in (0..text.len()).filter(|&at| text.at(at).ends_with('"')).filter_map(|at| text.name(at)) {
            if name.contains([hide::MARK, expr::HOLE]) {
                return Err(unsupported("a name with a control character"));
            }
            // sqlparser's printer would take these for escapes.
            if name.contains("\"\"") || name.contains("\\\"") {
                self.unprintable("a name with a double quote after another or after a backslash");
            }
        }
        self.statement(&parse::parse(self.text, self.shared.max_depth, abridged)?)
    }

    fn view(&mut self, definition: &str) -> Result<Query> {
        if self.view_depth > 100 {
            return Err(Error::new(code::TOO_COMPLEX, "views are nested too deeply"));
        }
        let names = Names { path: &[], temporary: &[], ..self.names };
        // A view may be sent by its name, and would then make its calls after all.
        let inlines = std::mem::take(&mut self.shared.inlines);
        let bound = self.stored_query(definition, names, Scope::default());
        self.shared.inlines = inlines;
        Ok(bound?.query)
    }

    /// SQL from the catalog, which sees only this scope.
    fn stored_query(&mut self, sql: &str, names: Names<'_>, scope: Scope) -> Result<Bound> {
        Binder::new(&Text::new(sql, true), names, self.shared, self.view_depth + 1)
            .within(scope, |binder| binder.whole(None))
    }

    fn unprintable(&mut self, why: &str) {
        self.shared.unprintable.get_or_insert_with(|| why.to_owned());
    }

    /// `columns` may repeat a name; the rel's own are unique, so that each can be referred to.
    fn add_rel(&mut self, alias: &str, mut columns: Vec<RelColumn>) -> Result<RelId> {
        if self.shared.rels.0.len() >= MAX_RELS {
            return Err(Error::new(code::TOO_COMPLEX, "the statement reads too many tables and subqueries"));
        }
        let mut seen = std::collections::HashSet::new();
        for (index, column) in columns.iter_mut().enumerate() {
            if !seen.insert(column.name.clone()) {
                column.name = format!("column#{index}");
                self.shared.renamed.push(self.shared.rels.0.len());
            }
        }
        Ok(self.shared.rels.add(alias, columns))
    }

    fn within<T>(&mut self, scope: Scope, bind: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.scopes.push(scope);
        let bound = bind(self);
        self.scopes.pop();
        bound
    }

    fn visible_table(&self, qualifier: &[String]) -> Option<&Visible> {
        let (name, schemas) = qualifier.split_last()?;
        let named = |table: &&Visible| {
            table.name == *name && schemas.last().is_none_or(|schema| table.schema.as_ref() == Some(schema))
        };
        self.scopes.iter().rev().find_map(|scope| scope.tables.iter().find(named))
    }

    /// What `table.*` stands for, if all of it is known.
    fn all_columns(&self, table: &ast::ObjectName) -> Option<Vec<Expr>> {
        let table = self.visible_table(&object_name(table)).filter(|table| !table.open)?;
        Some(table.columns.iter().map(|(_, column)| column.clone()).collect())
    }

    fn column(&mut self, parts: &[String]) -> Expr {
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
            // A stored table surely has it.
            if SYSTEM_COLUMNS.contains(&name) && matches!(candidates[..], [rel] if self.shared.stored.contains(&rel)) {
                break;
            }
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

    fn row_of(&mut self, rel: RelId) -> Expr {
        if self.shared.renamed.contains(&rel) {
            self.unprintable("the whole row of a subquery with two columns of one name");
        }
        Expr::leaf(Kind::WholeRow(rel))
    }

    fn unlisted_column(&mut self, rel: RelId, name: &str) -> Expr {
        if matches!(name, "ctid" | "tableoid") {
            self.shared.local_column = Some(name.to_owned());
        }
        Expr::column(rel, self.shared.rels.find_or_add_column(rel, name))
    }
}
