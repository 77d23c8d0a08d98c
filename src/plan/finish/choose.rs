//! Choosing rows under the statement's snapshot, for a step that writes or locks them under a later one.
//!
//! Postgres gives a write a snapshot only when it runs. By then rows may have come that the statement's subqueries
//! know nothing of. So a step before it names the rows that match, and the write keeps to those. It still tests
//! its conditions on each one's latest version, as Postgres does after a wait.

use super::write::write_of;
use super::{Planner, cannot};
use crate::error::Result;
use crate::placement::schema::Trait;
use crate::plan::Place;
use crate::plan::steps::{Chosen, Recount};
use crate::sql::tree::{Action, Body, ColumnRef, Expr, From, Kind, Query, RelColumn, Select, Table, When};
use crate::sql::walk::Node;

/// The step that names some rows, and the columns by which it does.
#[derive(Clone)]
pub(super) struct Choice {
    pub step: usize,
    pub identity: Vec<Expr>,
}

impl Planner {
    /// Columns that tell a table's rows apart on all machines. Only a primary key still does after an update.
    pub(super) fn identity(&mut self, table: &Table) -> Result<Vec<Expr>> {
        if let Some(query) = table.query() {
            let hidden = || cannot("a write or a row lock through a view or subquery that hides the primary key");
            let (Some(select), [From::Table(base)]) = (query.select(), query.from()) else { return Err(hidden()) };
            let shown = |own: Expr| Some(Expr::column(table.rel, select.items.iter().position(|item| *item == own)?));
            return self.identity(base)?.into_iter().map(shown).collect::<Option<_>>().ok_or_else(hidden);
        }
        let relation = table.relation().ok_or_else(|| cannot("a write or a row lock on a system catalog"))?;
        let mut columns: Vec<usize> = relation.key().map(|(key, _)| key.to_vec()).unwrap_or_default();
        columns
            .extend(relation.primary_key.iter().filter(|own| relation.key().is_none_or(|(key, _)| !key.contains(own))));
        let physical = match () {
            () if relation.primary_key.is_empty() => &["tableoid", "ctid"][..],
            () if relation.has(Trait::Inherited) => &["tableoid"],
            () => &[],
        };
        let known = &mut self.rels.0[table.rel].columns;
        for name in physical {
            columns.push(known.iter().position(|column| column.name == *name).unwrap_or_else(|| {
                known.push(RelColumn { name: (*name).to_owned(), ..RelColumn::default() });
                known.len() - 1
            }));
        }
        Ok(columns.into_iter().map(|index| Expr::column(table.rel, index)).collect())
    }

    /// The condition that `subjects` are these columns of one of the chosen rows.
    pub(super) fn among(&mut self, choice: &Choice, subjects: Vec<Expr>, columns: impl Iterator<Item = usize>) -> Expr {
        let input = self.input(choice.step, choice.identity.len());
        let items = columns.map(|index| Expr::column(input.rel, index)).collect();
        let subject = if subjects.len() == 1 { subjects } else { vec![Expr::new(Kind::Row, subjects)] };
        Expr::new(Kind::InQuery(Box::new(Query::select_from(items, input, vec![]))), subject)
    }

    pub(super) fn is_chosen(&mut self, choice: &Choice) -> Expr {
        self.among(choice, choice.identity.clone(), 0..choice.identity.len())
    }

    /// A step, run only on demand, that counts the chosen rows which these tables still have.
    pub(super) fn recount(&mut self, choice: &Choice, tables: Vec<Table>) -> usize {
        let (from, filter) = (tables.into_iter().map(From::Table).collect(), vec![self.is_chosen(choice)]);
        let select = Select { items: vec![Expr::sql("pg_catalog.count(*)")], from, filter, ..Select::default() };
        let step = self.add_step_where_written(Query::new(Body::Select(Box::new(select))));
        self.notes[step].is_on_demand = true;
        step
    }

    /// A reference table's copies have other `ctid`s than home's.
    fn add_step_where_written(&mut self, query: Query) -> usize {
        let step = self.add_step(query);
        if matches!(self.steps[step].place, Place::Anywhere) {
            self.steps[step].place = Place::Home;
        }
        step
    }

    /// Restricts an UPDATE or DELETE, whose rows one step could find, to those that match under the statement's
    /// snapshot. All else that it reads is gathered under that snapshot too.
    pub(super) fn choose(&mut self, query: &mut Query) -> Result<Chosen> {
        let with = query.with.clone();
        let write = write_of(query)?;
        let (target, identity) = (write.target.clone(), self.identity(&write.target)?);
        // Nothing may be evaluated twice that could then differ, or that locks.
        let is_repeatable = |node: Node<'_>| !node.is_volatile() && !node.has_locks();
        let mut joins = true;
        write.from.iter().for_each(|from| Node::of_from(from, &mut |node| joins &= is_repeatable(node)));
        let is_own = |node: Node<'_>| node.free_rels().iter().all(|&rel| rel == target.rel);
        let mut filter = Vec::new();
        for conjunct in std::mem::take(&mut write.filter) {
            let node = Node::Expr(&conjunct);
            let (is_alike, is_own) = (is_repeatable(node), is_own(node));
            let decides_once = !is_alike && is_own && !node.has_locks();
            filter.extend((decides_once || is_alike && (joins || is_own)).then(|| conjunct.clone()));
            write.filter.extend((!decides_once).then_some(conjunct));
        }
        let from =
            [From::Table(target.clone())].into_iter().chain(write.from.iter().filter(|_| joins).cloned()).collect();
        let is_assigned = |own: &Expr| match (&write.action, &own.kind) {
            (Action::Update(set), Kind::Column(column)) => set.iter().any(|own| own.columns.contains(&column.index)),
            _ => true,
        };
        let tables = Node::Table(&target).tables();
        let has = |wanted| tables.iter().filter_map(|table| table.relation()).any(|table| table.has(wanted));
        let written_rows_leave = identity.iter().any(is_assigned)
            || target.relation().is_none_or(|table| table.primary_key.is_empty())
            || has(Trait::RowSecurity);
        let may_err = has(Trait::RowTriggers) || has(Trait::Cascades) || has(Trait::Rules);

        let select = Select { items: identity.clone(), from, filter, ..Select::default() };
        let step = self.add_step_where_written(Query { with, ..Query::new(Body::Select(Box::new(select))) });
        let choice = Choice { step, identity };
        self.gather_rest(query, Some(&choice))?;
        let condition = self.is_chosen(&choice);
        write_of(query)?.filter.push(condition);
        let recount = Recount { step: self.recount(&choice, vec![target]), earlier: None, written_rows_leave, may_err };
        self.checks_privileges = true;
        Ok(Chosen { step, recount: Some(recount), limit: None })
    }

    /// Keeps a MERGE from taking a row that has come since its source was read for one that the source lacks.
    pub(super) fn choose_unmatched(&mut self, query: &mut Query) -> Result<()> {
        let write = write_of(query)?;
        let Action::Merge(clauses) = &mut write.action else { return Ok(()) };
        if clauses.iter().any(|clause| clause.when == When::NotMatchedBySource) {
            let identity = self.identity(&write.target)?;
            let step = self.add_step_where_written(Query::select_from(identity.clone(), write.target.clone(), vec![]));
            let choice = Choice { step, identity };
            for clause in clauses.iter_mut().filter(|clause| clause.when == When::NotMatchedBySource) {
                clause.condition.push(self.is_chosen(&choice));
            }
        }
        Ok(())
    }
}

impl Choice {
    pub fn position(&self, column: ColumnRef) -> Option<usize> {
        self.identity.iter().position(|own| own.kind == Kind::Column(column))
    }
}
