//! FOR UPDATE and FOR SHARE across machines: only the rows that are returned, and a reference row on home.

use super::choose::Choice;
use super::routing::required_conditions;
use super::split::{self, Halves, Pushed};
use super::{Planner, cannot, numbered};
use crate::error::{Error, Result};
use crate::plan::locality::Locality;
use crate::plan::steps::{Chosen, Recount, RowLimit, Written};
use crate::sql::print::CANDIDATES;
use crate::sql::tree::{ColumnRef, Expr, From, Kind, Lock, Query, RelId, Sort, Source, Table};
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
        let of: Vec<RelId> = rels.iter().copied().filter(|rel| lock.of.is_empty() || lock.of.contains(rel)).collect();
        (!of.is_empty()).then(|| Lock { of, ..lock.clone() })
    };
    query.locks.iter().filter_map(narrowed).collect()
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
        let shows_sharded = query.shown().into_iter().any(|expr| Node::Expr(expr).has_sharded());
        if shows_sharded || Locality::of_rows(&self.rels, query).is_none() {
            return Ok(false);
        }
        let tables: Vec<Table> =
            query.locked_tables().into_iter().filter(|table| Node::Table(table).has_sharded()).cloned().collect();
        let identity = tables.iter().map(|table| self.identity(table)).collect::<Result<Vec<_>>>()?.concat();
        let (first, order_by) = (self.steps.len(), own_order(query));
        let limit = match (&query.limit, query.offset.as_ref().map(Expr::constant)) {
            (None, _) => None,
            (Some(limit), offset) => match (limit.constant_count(), &offset, query.with_ties) {
                (Some(limit), None | Some(Some(_)), false) => Some(RowLimit { limit, offset: offset.flatten(), first }),
                _ => {
                    return Err(Error::refusal(
                        "across machines, FOR UPDATE and FOR SHARE can't have WITH TIES, or a computed LIMIT or OFFSET",
                        "Give each as a literal or parameter.",
                    ));
                }
            },
        };

        let mut candidates =
            Query { order_by: Vec::new(), limit: None, offset: None, locks: Vec::new(), ..query.clone() };
        if limit.is_some() {
            (candidates.order_by, candidates.limit) = (order_by.clone(), Some(Expr::sql(CANDIDATES)));
        }
        if let Some(select) = candidates.select_mut() {
            select.items.clone_from(&identity);
            select.filter.retain(|conjunct| !Node::Expr(conjunct).is_volatile() && !Node::Expr(conjunct).has_locks());
        }
        let choice = Choice { step: self.step_for(candidates)?, identity };
        // A row that has changed meanwhile was locked for a moment, so SKIP LOCKED may pass over it.
        let recount = (!skips_locked(query)).then(|| Recount {
            step: self.recount(&choice, tables),
            earlier: None,
            written: Written::Stay,
        });
        let (mut restricted, condition) = (query.clone(), self.is_chosen(&choice));
        restricted.select_mut().into_iter().for_each(|select| select.filter.push(condition.clone()));
        let identified = |list: &mut Pushed| {
            list.items.clone_from(&choice.identity);
            let Halves { pushed, finish } = split::columns(&restricted, list)?;
            let order_by = order_by.iter().filter(|sort| !Node::Expr(&sort.expr).is_volatile()).cloned().collect();
            Some(Halves { pushed: Query { order_by, ..pushed }, finish })
        };
        *query = self.cut(&restricted, &[&identified], |_| {}).ok_or_else(|| cannot("this FOR UPDATE or FOR SHARE"))?;
        if let Some(step) = self.steps.last_mut() {
            step.chosen = Some(Chosen { step: choice.step, recount, limit });
        }
        self.checks_privileges = true;
        Ok(true)
    }

    /// Each machine's copy of a reference row has a lock of its own, so only home's counts. The machines do the
    /// join, and home then locks the reference rows that it gave, and tests their conditions again.
    pub(super) fn lock_on_home(&mut self, query: &mut Query) -> Result<()> {
        let (references, others): (Vec<&Table>, Vec<&Table>) =
            query.locked_tables().into_iter().partition(|table| table.scans_reference());
        let joined: Vec<&Table> = query.from().iter().flat_map(From::tables).collect();
        if references.is_empty() || !joined.iter().any(|table| Node::Table(table).has_sharded()) {
            return Ok(());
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
            keys.extend(relation.primary_key.iter().map(|&index| Expr::column(table.rel, index)));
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

        let mut conditions: Vec<&Expr> = query.filter().iter().collect();
        query.from().iter().for_each(|from| required_conditions(from, &mut conditions));
        conditions.retain(|condition| {
            let node = Node::Expr(condition);
            node.free_rels().iter().any(|rel| rels.contains(rel)) && !node.has_sharded() && !node.is_volatile()
        });
        let mut list = Pushed { step: 0, rel: self.rels.add("joined", Vec::new()), items: Vec::new() };
        if let Some(select) = finish.select_mut() {
            (select.from, select.filter) = (Vec::new(), conditions.into_iter().cloned().collect());
        }
        NodeMut::Query(&mut finish).replace(&mut |expr| {
            let (Kind::Column(ColumnRef { rel, .. }) | Kind::WholeRow(rel)) = expr.kind else { return None };
            (!rels.contains(&rel) && joined.iter().any(|table| table.rel == rel)).then(|| list.column(expr))
        });
        let same_row: Vec<Expr> =
            keys.iter().map(|key| Expr::new(Kind::Equals, vec![key.clone(), list.column(key)])).collect();
        let (rel, width) = (list.rel, list.items.len());
        rows.select_mut().into_iter().for_each(|select| select.items.clone_from(&list.items));
        self.rels.0[rel].columns = numbered(width);
        let input = Table { rel, source: Source::Input { step: self.step_for(rows)?, columns: (0..width).collect() } };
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
        Ok(())
    }
}
