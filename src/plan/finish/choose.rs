//! Choosing rows under the statement's snapshot, for a step that writes or locks them under a later one.
//!
//! Postgres gives a write a snapshot only when it runs. By then rows may have come that the statement's subqueries
//! know nothing of. So a step before it names the rows that match, and the write keeps to those. It still tests
//! its conditions on each one's latest version, as Postgres does after a wait.

use std::sync::Arc;

use super::{Planner, as_key, cannot, numbered, write_of};
use crate::error::{Error, Result};
use crate::placement::schema::{Generated, Placement, Relation, Trait};
use crate::plan::Place;
use crate::plan::steps::{Chosen, Recount, Written};
use crate::sql::tree::{Action, Expr, From, Kind, Lock, Query, Select, Source, Table, When, Write};
use crate::sql::walk::{Node, NodeMut};

/// The step that names some rows, and the columns by which it does.
#[derive(Clone)]
pub(super) struct Choice {
    pub step: usize,
    pub identity: Vec<Expr>,
}

fn is_assigned(write: &Write, column: &Expr) -> bool {
    let (Action::Update(set), Kind::Column(column)) = (&write.action, &column.kind) else { return false };
    let is_generated = |table: &Arc<Relation>| {
        table.columns.get(column.index).is_some_and(|own| own.generated == Some(Generated::Expression))
    };
    set.iter().any(|own| own.columns.contains(&column.index)) || write.target.relation().is_some_and(is_generated)
}

impl Planner {
    /// Columns that tell a table's rows apart on all machines. Only a primary key still does after an update.
    pub(super) fn identity(&mut self, table: &Table) -> Result<Vec<Expr>> {
        if let Some(query) = table.query() {
            let hidden = || cannot("a write or a row lock through a view or subquery that hides the primary key");
            let (Some(select), [From::Table(base)]) = (query.select(), query.from()) else { return Err(hidden()) };
            let mut columns = Vec::new();
            for own in self.identity(base)? {
                columns.push(Expr::column(
                    table.rel,
                    select.items.iter().position(|item| *item == own).ok_or_else(hidden)?,
                ));
                self.nullable.extend(columns.last().filter(|_| self.nullable.contains(&own)).cloned());
            }
            return Ok(columns);
        }
        let relation = table.relation().ok_or_else(|| cannot("a write or a row lock on a system catalog"))?;
        if matches!(relation.placement, Placement::View { .. }) {
            return Err(Error::refusal(
                format!("beside sharded tables, rows can't be written or locked through view \"{}\"", relation.name),
                "Name the view's table instead.",
            ));
        }
        let key = relation.key().map_or(&[][..], |(key, _)| key);
        let nullable = key.iter().copied().filter(|&at| relation.has_null_keys() && relation.columns[at].is_nullable);
        self.nullable.extend(Expr::columns(table.rel, nullable));
        let mut columns = key.to_vec();
        columns.extend(relation.primary_key.iter().filter(|own| !key.contains(own)));
        let physical = match () {
            () if relation.primary_key.is_empty() => &["tableoid", "ctid"][..],
            () if relation.has(Trait::Inherited) => &["tableoid"],
            () => &[],
        };
        columns.extend(physical.iter().map(|name| self.rels.find_or_add_column(table.rel, name)));
        Ok(Expr::columns(table.rel, columns))
    }

    /// Two values in forms that are also equal if both are null, where the first may be. Arrays are.
    fn comparable(&self, subject: Expr, other: Expr) -> (Expr, Expr) {
        match self.rels.key_column(&subject).filter(|_| self.nullable.contains(&subject)) {
            Some((_, kind)) => [subject, other].map(|own| Expr::new(Kind::Array, vec![as_key(own, kind)])).into(),
            None => (subject, other),
        }
    }

    /// The condition that `subjects` are these columns of one of the chosen rows.
    pub(super) fn among(&mut self, choice: &Choice, subjects: Vec<Expr>, columns: Vec<usize>) -> Expr {
        let input = self.input(choice.step, choice.identity.len());
        let pairs = subjects.into_iter().zip(Expr::columns(input.rel, columns));
        let (subjects, items): (Vec<_>, _) = pairs.map(|(subject, item)| self.comparable(subject, item)).unzip();
        let subject = if subjects.len() == 1 { subjects } else { vec![Expr::new(Kind::Row, subjects)] };
        Expr::new(Kind::InQuery(Box::new(Query::select_from(items, input, vec![]))), subject)
    }

    pub(super) fn is_chosen(&mut self, choice: &Choice) -> Expr {
        self.among(choice, choice.identity.clone(), (0..choice.identity.len()).collect())
    }

    /// A step, run only on demand, that counts the chosen rows which these tables still have.
    pub(super) fn recount(&mut self, choice: &Choice, tables: Vec<Table>) -> usize {
        self.on_demand(choice, tables, "pg_catalog.count(*)", Vec::new())
    }

    /// The same for those that the query which chose them would still give.
    pub(super) fn recount_matches(&mut self, choice: &Choice, mut query: Query) -> usize {
        let row = Expr::new(Kind::Row, [vec![Expr::sql("true")], choice.identity.clone()].concat());
        if let Some(select) = query.select_mut() {
            select.items = vec![Expr::template("pg_catalog.count(DISTINCT CAST(? AS text))", [row])];
            select.filter.push(self.is_chosen(choice));
        }
        self.add_on_demand(query)
    }

    fn on_demand(&mut self, choice: &Choice, tables: Vec<Table>, item: &str, locks: Vec<Lock>) -> usize {
        let (from, filter) = (tables.into_iter().map(From::Table).collect(), vec![self.is_chosen(choice)]);
        let select = Select { items: vec![Expr::sql(item)], from, filter, ..Select::default() };
        self.add_on_demand(Query { locks, ..select.into_query() })
    }

    fn add_on_demand(&mut self, query: Query) -> usize {
        let step = self.add_step_where_written(query);
        self.notes[step].is_on_demand = true;
        step
    }

    /// A reference table's copies have other `ctid`s than home's.
    pub(super) fn add_step_where_written(&mut self, query: Query) -> usize {
        let step = self.add_step(query);
        if matches!(self.steps[step].place, Place::Anywhere) {
            self.steps[step].place = Place::Home;
        }
        step
    }

    /// Restricts an UPDATE or DELETE, whose rows one step could find, to those that match under the statement's
    /// snapshot. All else that it reads is gathered under that snapshot too.
    pub(super) fn choose(&mut self, query: &mut Query) -> Result<Option<Chosen>> {
        let (with, target) = (query.with.clone(), write_of(query)?.target.clone());
        // A view of plain tables is home's affair, and has nothing to tell its rows apart by.
        if target.query().is_none()
            && target.relation().is_some_and(|own| matches!(own.placement, Placement::View { .. }))
        {
            return self.gather_rest(query, None).map(|()| None);
        }
        let has = |wanted| Node::Table(&target).any_table(|table| table.has(wanted));
        if has(Trait::RowSecurity) && !Node::Query(query).any_expr(|expr| expr.rel() == Some(target.rel)) {
            return Err(Error::refusal(
                "across machines, this write would have to read its table, whose policies for SELECT would then apply",
                "Name one of the table's columns in WHERE, or run its subqueries first.",
            ));
        }
        let (write, identity) = (write_of(query)?, self.identity(&target)?);
        // Nothing may be evaluated twice that could then differ, or that locks.
        let is_repeatable = |node: Node<'_>| !node.is_volatile() && !node.has_locks();
        let joins = write.from.iter().flat_map(From::nodes).all(is_repeatable);
        let is_own = |node: Node<'_>| node.free_rels().iter().all(|&rel| rel == target.rel);
        let can_choose = |own: &&Expr| is_repeatable(Node::Expr(own)) && (joins || is_own(Node::Expr(own)));
        let filter = write.filter.iter().filter(can_choose).cloned().collect();
        let from =
            [From::Table(target.clone())].into_iter().chain(write.from.iter().filter(|_| joins).cloned()).collect();

        // No later version of the row can change these. Evaluated here, they have their tables' indexes.
        let is_settled = |expr: &Expr| {
            let node = Node::Expr(expr);
            (is_repeatable(node) && node.free_rels().iter().eq([&target.rel]))
                && node.has_stored()
                && !node.any_expr(|part| part.rel() == Some(target.rel) && !identity.contains(part))
        };
        write.filter.retain(|conjunct| !is_settled(conjunct));
        let (mut items, carrier) = (identity.clone(), self.rels.add("chosen", Vec::new()));
        if let Action::Update(set) = &mut write.action {
            for assignment in set.iter_mut().filter(|own| own.columns.len() == 1) {
                NodeMut::Expr(&mut assignment.value).replace(&mut |expr| {
                    (matches!(expr.kind, Kind::Subquery(_)) && is_settled(expr)).then(|| {
                        items.push(expr.clone());
                        Expr::column(carrier, items.len() - 1)
                    })
                });
            }
        }
        let (width, select) = (items.len(), Select { items, from, filter, ..Select::default() });
        let step = self.add_step_where_written(Query { with, ..select.into_query() });
        let choice = Choice { step, identity };

        let has_code = has(Trait::RowTriggers) || has(Trait::Cascades) || has(Trait::Rules);
        let may_change = |own: &Expr| has_code || is_assigned(write, own);
        let written = match (&write.action, target.relation().filter(|_| target.query().is_none())) {
            _ if has_code || has(Trait::RowSecurity) => None,
            (Action::Delete, _) => Some(Written::Leave),
            (_, Some(table)) if table.primary_key.is_empty() => Some(Written::Leave),
            (_, Some(_)) if !choice.identity.iter().any(may_change) => Some(Written::Stay),
            _ => None,
        };
        // RETURNING sees the new row, so other tables can't be narrowed to the old one's values.
        let lasting =
            |own: &Expr| if may_change(own) && !write.returning.is_empty() { Expr::sql("NULL") } else { own.clone() };
        let narrowing = Choice { step, identity: choice.identity.iter().map(lasting).collect() };
        self.gather_rest(query, Some(&narrowing))?;
        let write = write_of(query)?;
        if width > choice.identity.len() {
            self.rels.0[carrier].columns = numbered(width);
            write.from.push(From::Table(Table { rel: carrier, source: Source::input(step, width) }));
            let same = |(index, own): (usize, &Expr)| {
                let (own, chosen) = self.comparable(own.clone(), Expr::column(carrier, index));
                Expr::equals(own, chosen)
            };
            write.filter.extend(choice.identity.iter().enumerate().map(same));
        } else {
            write.filter.push(self.is_chosen(&choice));
        }
        let lock = Lock { strength: "FOR NO KEY UPDATE".to_owned(), of: vec![target.rel], wait: String::new() };
        let written = written.unwrap_or_else(|| Written::Unknown {
            lock: self.on_demand(&choice, vec![target.clone()], "true", vec![lock]),
        });
        let recount = Recount { step: self.recount(&choice, vec![target]), earlier: None, written };
        self.checks_privileges = true;
        Ok(Some(Chosen { step, recount: Some(recount), limit: None }))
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
