//! FOR UPDATE and FOR SHARE across machines: only the rows that are returned, and a reference row on home.

use super::choose::Choice;
use super::halves::{Halves, Pushed};
use super::routing::required_conditions;
use super::{Planner, cannot, numbered, split};
use crate::error::{Error, Result};
use crate::plan::locality::Locality;
use crate::plan::steps::{Chosen, Recount, RowLimit, SkippedCopies, Written};
use crate::plan::{Keys, Place};
use crate::sql::print::CANDIDATES;
use crate::sql::tree::{Expr, From, Kind, Lock, Query, RelId, Sort, Source, Table};
use crate::sql::walk::{Node, NodeMut};

/// ORDER BY in a form that doesn't depend on the select list.
fn own_order(query: &Query) -> Vec<Sort> {
    let resolved = |sort: &Sort| Some(Sort { expr: query.select()?.resolve(&sort.expr).clone(), ..sort.clone() });
    query.order_by.iter().filter_map(resolved).filter(|sort| sort.expr.constant().is_none()).collect()
}

fn skips_locked(query: &Query) -> bool {
    query.locks.iter().any(|lock| lock.wait.to_ascii_lowercase().contains("skip"))
}

/// The query's locks on just these tables.
fn locks_on(query: &Query, rels: &[RelId]) -> Vec<Lock> {
    let narrowed = |lock: &Lock| {
        let of: Vec<RelId> = rels.iter().copied().filter(|rel| lock.covers(*rel)).collect();
        (!of.is_empty()).then(|| Lock { of, ..lock.clone() })
    };
    query.locks.iter().filter_map(narrowed).collect()
}

/// Whether its rows depend on other stored rows than those of the tables that it locks.
fn reads_others(query: &Query) -> bool {
    let node = Node::Query(query);
    let stored = node.tables().into_iter().filter(|table| table.named().is_some() && table.query().is_none());
    stored.count() > query.locked_tables().len() || node.any_call(|facts| !facts.volatile && !facts.tables.is_empty())
}

/// One value for all that a row of the join takes from the tables that aren't locked.
fn joined_values(query: &Query) -> Result<Option<Expr>> {
    let (locked, mut joined) = (query.locked_tables(), query.tables().collect::<Vec<_>>());
    joined.retain(|table| !locked.contains(table) && Node::Table(table).has_stored());
    if joined.iter().any(|table| Node::Table(table).is_volatile()) {
        return Err(Error::refusal(
            "across machines, FOR UPDATE and FOR SHARE can't join a subquery that calls a volatile function",
            "Call the function in the outer query, or pass its value as a parameter.",
        ));
    }
    let mut values = vec![Expr::sql("true")];
    for expr in Node::Query(query).exprs() {
        if joined.iter().any(|table| expr.rel() == Some(table.rel)) && !values.contains(expr) {
            values.push(expr.clone());
        }
    }
    Ok((values.len() > 1).then(|| Expr::template("pg_catalog.md5(CAST(? AS text))", [Expr::new(Kind::Row, values)])))
}

fn row_limit(query: &Query, limit: &Expr, first: usize) -> Result<RowLimit> {
    match (limit.constant_count(), query.offset.as_ref().map(Expr::constant), query.with_ties) {
        (Some(limit), skip @ (None | Some(Some(_))), false) => Ok(RowLimit { limit, offset: skip.flatten(), first }),
        _ => Err(Error::refusal(
            "across machines, FOR UPDATE and FOR SHARE can't have WITH TIES, or a computed LIMIT or OFFSET",
            "Give each as a literal or parameter.",
        )),
    }
}

/// The columns by which a reference row's copies are found.
fn key_of_copies(table: &Table) -> Vec<Expr> {
    let Some(relation) = table.relation() else { return Vec::new() };
    let referenced = || (0..relation.columns.len()).filter(|&at| relation.columns[at].is_referenced).collect();
    let columns = if relation.primary_key.is_empty() { referenced() } else { relation.primary_key.clone() };
    Expr::columns(table.rel, columns)
}

impl Planner {
    /// Whether the query must find the rows that it locks in a step of their own.
    pub(super) fn chooses_locks(&self, query: &Query) -> bool {
        (self.chooses || query.limit.is_some())
            && query.locked_tables().into_iter().any(|table| Node::Table(table).has_sharded())
    }

    /// Finds candidates without locking, and then locks those. Under a LIMIT that is done a few at a time, in order,
    /// until there are enough. Gives false, and changes nothing, if more must be gathered first.
    pub(super) fn lock_chosen(&mut self, query: &mut Query) -> Result<bool> {
        let is_sharded = Node::Query(query).has_sharded();
        let shows_sharded = query.shown().into_iter().any(|expr| Node::Expr(expr).has_sharded());
        if shows_sharded || is_sharded && Locality::of_rows(&self.rels, query).is_none() {
            return Ok(false);
        }
        let tables: Vec<Table> = query.locked_tables().into_iter().cloned().collect();
        let mut identity = tables.iter().map(|table| self.identity(table)).collect::<Result<Vec<_>>>()?.concat();
        // The locking step reads under a later snapshot, so it may take only the rows whose partners haven't changed.
        let partners = joined_values(query)?;
        identity.extend(partners.clone());
        let (first, order_by) = (self.steps.len(), own_order(query));
        let limit = query.limit.as_ref().map(|limit| row_limit(query, limit, first)).transpose()?;

        let mut candidates =
            Query { order_by: Vec::new(), limit: None, offset: None, locks: Vec::new(), ..query.clone() };
        if limit.is_some() {
            (candidates.order_by, candidates.limit) = (order_by.clone(), Some(Expr::sql(CANDIDATES)));
        }
        if let Some(select) = candidates.select_mut() {
            select.items.clone_from(&identity);
            select.filter.retain(|conjunct| !Node::Expr(conjunct).is_volatile() && !Node::Expr(conjunct).has_locks());
        }
        let present = Query { order_by: Vec::new(), limit: None, ..candidates.clone() };
        let step = if is_sharded { self.step_for(candidates)? } else { self.add_step_where_written(candidates) };
        let choice = Choice { step, identity };
        // A row that has changed meanwhile was locked for a moment, so SKIP LOCKED may pass over it, but not over
        // one whose partner has.
        let recount = (!skips_locked(query) || partners.is_some()).then(|| match reads_others(query) {
            true => self.recount_matches(&choice, present),
            false => self.recount(&choice, tables),
        });
        let recount = recount.map(|step| Recount { step, earlier: None, written: Written::Stay });
        let mut restricted = query.clone();
        restricted.add_filter([self.is_chosen(&choice)]);
        let copied = restricted.locked_copies();
        let mut first_columns = choice.identity.clone();
        first_columns.extend(copied.iter().flat_map(|table| key_of_copies(table)));
        let identified = |list: &mut Pushed| {
            list.items.clone_from(&first_columns);
            let Halves { pushed, finish } = split::columns(&restricted, list)?;
            let order_by = order_by.iter().filter(|sort| !Node::Expr(&sort.expr).is_volatile()).cloned().collect();
            Some(Halves { pushed: Query { order_by, ..pushed }, finish })
        };
        let halves =
            split::cut(&mut self.rels, self.steps.len(), &restricted, &[&identified], |_| {}).ok_or_else(|| {
                cannot("FOR UPDATE or FOR SHARE on a query whose columns can't be computed apart from its locks")
            })?;
        *query = self.push_down(halves);
        let locked = Choice { step: self.steps.len() - 1, identity: first_columns };
        self.steps[locked.step].chosen = Some(Chosen { step: choice.step, recount, limit });
        copied.into_iter().for_each(|table| self.lock_copies(&restricted, table, &locked));
        self.checks_privileges = true;
        Ok(true)
    }

    /// A foreign key's check locks its own machine's copy of a row, and FOR UPDATE must conflict with that.
    fn lock_copies(&mut self, query: &Query, table: &Table, locked: &Choice) {
        let key = key_of_copies(table);
        let places: Vec<usize> = key.iter().filter_map(|own| locked.identity.iter().position(|at| at == own)).collect();
        let filter = vec![self.among(locked, key.clone(), places.clone())];
        let (locks, skips) = (locks_on(query, &[table.rel]), skips_locked(query));
        let items = if skips { key } else { Vec::new() };
        let step = self.add_step(Query { locks, ..Query::select_from(items, table.clone(), filter) });
        self.steps[step].skips = skips.then_some(SkippedCopies { locked: locked.step, key: places });
        (self.steps[step].place, self.steps[step].tables.reads) = (Place::Owners(Keys::All), false);
    }

    /// For a query that has no sharded table, and so would read later than the statement's other steps, or lock on home alone.
    pub(super) fn lock_unsharded(&mut self, query: &mut Query, has_its_rows: bool) -> Result<()> {
        let reads_late = self.chooses && !query.locked_tables().is_empty() && (!has_its_rows || reads_others(query));
        let node = Node::Query(query);
        if (reads_late || !query.locked_copies().is_empty()) && node.is_closed() && !node.has_sharded() {
            self.lock_chosen(query)?;
        }
        Ok(())
    }

    /// The same for those anywhere in a statement.
    pub(super) fn lock_all_unsharded(&mut self, query: &mut Query) -> Result<()> {
        let mut outcome = Ok(());
        NodeMut::Query(query).walk(&mut |node| match node {
            NodeMut::Query(inner) if outcome.is_ok() => {
                outcome = self.lock_unsharded(inner, false);
                true
            }
            NodeMut::Table(table) => table.named().is_none(),
            _ => true,
        });
        outcome
    }

    /// Each machine's copy of a reference row has a lock of its own, so only home's counts. The machines do the
    /// join, and home then locks the reference rows that it gave, and tests their conditions again. Gives whether
    /// the query is such a join.
    pub(super) fn lock_on_home(&mut self, query: &mut Query) -> Result<bool> {
        let (references, others): (Vec<&Table>, Vec<&Table>) =
            query.locked_tables().into_iter().partition(|table| table.scans_reference());
        let joined: Vec<&Table> = query.tables().collect();
        if references.is_empty() || !joined.iter().any(|table| Node::Table(table).has_sharded()) {
            return Ok(false);
        }
        let mut keys = Vec::new();
        for table in &references {
            let relation = table.relation().filter(|own| table.is_reference() && !own.primary_key.is_empty());
            let relation = relation.ok_or_else(|| {
                Error::refusal(
                    "a join can lock a reference table's rows only by its primary key, and not through a view or subquery",
                    "Name the other tables with FOR UPDATE OF, and lock these rows in a statement of their own.",
                )
            })?;
            keys.extend(Expr::columns(table.rel, relation.primary_key.iter().copied()));
        }
        let rels: Vec<RelId> = references.iter().map(|table| table.rel).collect();
        let others: Vec<RelId> = others.iter().map(|table| table.rel).collect();
        let (mut rows, mut finish) = (query.clone(), query.clone());
        (rows.locks, finish.locks) = (locks_on(query, &others), locks_on(query, &rels));
        let finish_must_keep_rows = !rows.locks.is_empty() && query.limit.is_some();
        // Whichever is locked first must apply the limit.
        if rows.locks.is_empty() {
            (rows.order_by, rows.limit, rows.offset, rows.with_ties) = (Vec::new(), None, None, false);
        } else if query.limit.is_some() && skips_locked(query) {
            return Err(Error::refusal(
                "SKIP LOCKED with LIMIT can't lock both a reference table's rows and another's",
                "Name one of the two with FOR UPDATE OF.",
            ));
        } else {
            rows.order_by = own_order(query);
            (finish.limit, finish.offset, finish.with_ties) = (None, None, false);
        }

        let mut conditions = required_conditions(query);
        conditions.retain(|condition| {
            let node = Node::Expr(condition);
            node.free_rels().iter().any(|rel| rels.contains(rel)) && !node.has_sharded() && !node.is_volatile()
        });
        let mut list = Pushed { step: 0, rel: self.rels.add("joined", Vec::new()), items: Vec::new() };
        if let Some(select) = finish.select_mut() {
            (select.from, select.filter) = (Vec::new(), conditions.into_iter().cloned().collect());
        }
        NodeMut::Query(&mut finish).replace(&mut |expr| {
            let rel = expr.rel()?;
            (!rels.contains(&rel) && joined.iter().any(|table| table.rel == rel)).then(|| list.column(expr))
        });
        let same_row: Vec<Expr> = keys.iter().map(|key| Expr::equals(key.clone(), list.column(key))).collect();
        let (rel, width) = (list.rel, list.items.len());
        rows.select_mut().into_iter().for_each(|select| select.items.clone_from(&list.items));
        self.rels.0[rel].columns = numbered(width);
        let input = Table { rel, source: Source::input(self.step_for(rows)?, width) };
        if let Some(select) = finish.select_mut() {
            select.from = [input].into_iter().chain(references.into_iter().cloned()).map(From::Table).collect();
            // The limit has been applied, so another row may have to take the place of one that no longer fits.
            if finish_must_keep_rows {
                let fits = Expr::new(Kind::And, [std::mem::take(&mut select.filter), vec![Expr::sql("true")]].concat());
                let test = "CASE WHEN (?) AND (?) IS NOT TRUE THEN keyway.miss_row() ELSE true END";
                select.filter.push(Expr::template(test, [Expr::new(Kind::And, same_row.clone()), fits]));
            }
            select.filter.extend(same_row);
        }
        self.checks_privileges = true;
        *query = finish;
        Ok(true)
    }
}
