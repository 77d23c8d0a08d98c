//! UPDATE, DELETE and MERGE across machines.

use std::sync::Arc;

use super::insert::default_of;
use super::{Planner, Wanted, as_key, cannot, write_of};
use crate::error::{Error, Result};
use crate::placement::schema::{Generated, Trait};
use crate::plan::checks::fires_once;
use crate::plan::keys::{key_changes, key_positions, target_key};
use crate::plan::locality::{can_evaluate_rows, is_spread};
use crate::plan::ownership::is_owned_key;
use crate::plan::steps::{KeyUpdate, Purpose, Routing};
use crate::plan::{Keys, Place};
use crate::sql::quote;
use crate::sql::tree::{Action, Body, Expr, From, Insert, Kind, Query, Select, ShardKey, Source, When, Write};
use crate::sql::walk::{Node, NodeMut};
use crate::wire::oid;

pub(super) fn returning_as_select(write: &Write) -> Option<Query> {
    let from = [From::Table(write.target.clone())].into_iter().chain(write.from.iter().cloned()).collect();
    let mut select = Select { items: write.returning.clone(), from, ..Select::default() };
    for item in &mut select.items {
        NodeMut::Expr(item).replace(&mut |own| matches!(own.kind, Kind::Version { .. }).then(|| own.args[0].clone()));
    }
    (!write.returning.is_empty()).then(|| select.into_query())
}

impl Planner {
    /// Gives the step whose rows and count are the write's.
    pub(super) fn write(&mut self, mut query: Query) -> Result<usize> {
        self.hoist_ctes(&mut query)?;
        let write = write_of(&mut query)?;
        let Some(key) = &target_key(&write.target) else {
            self.reduce(&mut query, |_, _| Ok(false))?;
            return self.add_write(query);
        };
        fires_once(write)?;
        Ok(match write.action.clone() {
            _ if !self.chooses && is_spread(&self.rels, &query) => self.add_step(query),
            Action::Insert(_) => self.insert(query, key)?,
            Action::Merge(_) => self.merge(query, key)?,
            Action::Update(set) if !key_changes(key, &set, None).is_empty() => self.update_key(query, key)?,
            Action::Update(_) | Action::Delete => {
                self.reduce(&mut query, |planner, query| Ok(is_spread(&planner.rels, query)))?;
                self.add_write(query)?
            }
        })
    }

    /// For a write that one step could do.
    fn add_write(&mut self, mut query: Query) -> Result<usize> {
        let mut chosen = None;
        match write_of(&mut query)?.action {
            _ if !self.chooses => {}
            Action::Update(_) | Action::Delete => chosen = self.choose(&mut query)?,
            Action::Insert(_) | Action::Merge(_) => {
                self.gather_rest(&mut query, None)?;
                self.choose_unmatched(&mut query)?;
            }
        }
        let step = self.add_step(query);
        self.steps[step].chosen = chosen;
        Ok(step)
    }

    /// Gathers all that a write reads besides its target.
    pub(super) fn gather_all(&mut self, query: &mut Query) -> Result<()> {
        self.localize_inner_queries(query)?;
        while self.gather_smallest(query, if self.chooses { Wanted::All(None) } else { Wanted::Obstacles })? {}
        let target = query.write().map(|write| write.target.rel);
        let is_target = |node: Node<'_>| matches!(node, Node::Table(table) if Some(table.rel) == target);
        let mut others = Node::Query(query).below().into_iter().filter(|node| !is_target(*node));
        let elsewhere = others.any(|node| node.has_sharded() || node.needs_home());
        if elsewhere { Err(cannot("a write that calls a function which needs the home machine")) } else { Ok(()) }
    }

    /// Rows that stay on their machine are updated in place, so that a concurrent writer still finds them.
    /// The others are deleted, which returns them as they should become, and inserted.
    fn update_key(&mut self, mut query: Query, key: &ShardKey) -> Result<usize> {
        self.reduce(&mut query, |planner, query| Ok(can_evaluate_rows(&planner.rels, query)))?;
        let mut chosen = self.chooses.then(|| self.choose(&mut query)).transpose()?.flatten();
        let in_place = query.clone();
        let write = write_of(&mut query)?;
        let (target, returning, fired_apart) =
            (write.target.clone(), std::mem::take(&mut write.returning), write.fired_apart);
        let (Action::Update(set), Some(table)) = (write.action.clone(), target.relation()) else {
            return Err(cannot("an UPDATE of the key through a target that isn't a table"));
        };
        let foreign = |expr: &Expr| Node::Expr(expr).free_rels().into_iter().any(|rel| rel != target.rel);
        let obstacles = [
            (!target.is_sharded(), "it is updated through a view"),
            (table.has(Trait::Referenced), "a foreign key points at its table"),
            (table.has(Trait::MayHaveOrphans), "its table has a foreign key that is NOT VALID"),
            (table.has(Trait::RowTriggers), "its table has triggers"),
            (table.has(Trait::RowSecurity), "its table has row-level security"),
            (table.has(Trait::Inherited), "its table has child tables"),
            (set.iter().any(|assignment| assignment.target.is_some()), "SET assigns a row or part of a column"),
            (returning.iter().any(foreign), "RETURNING shows another table"),
            (in_place.write().is_some_and(Write::returns_versions), "RETURNING names its old or new version"),
        ];
        if let Some((_, why)) = obstacles.into_iter().find(|(applies, _)| *applies) {
            let step = self.add_step(in_place);
            (self.steps[step].key_update, self.steps[step].chosen) = (Some(KeyUpdate::InPlace(why)), chosen);
            return Ok(step);
        }
        let stored = |&index: &usize| table.columns[index].generated != Some(Generated::Expression);
        let columns: Vec<usize> = (0..table.columns.len()).filter(stored).collect();
        let new_value = |&index: &usize| {
            let value = match set.iter().find(|assignment| assignment.columns == [index]) {
                Some(assignment) if assignment.value.kind == Kind::Default => default_of(table, index),
                Some(assignment) => assignment.value.clone(),
                None => Expr::column(target.rel, index),
            };
            key.parts().filter(|(own, _)| own.index == index).fold(value, |value, (_, kind)| as_key(value, kind))
        };
        let values: Vec<Expr> = columns.iter().map(new_value).collect();
        let positions: Vec<usize> =
            key.columns.iter().filter_map(|own| columns.iter().position(|&index| index == own.index)).collect();
        let new_key: Vec<Expr> = positions.iter().map(|&at| values[at].clone()).collect();
        // The update in place runs second, so it must not call anything twice or read what was deleted.
        let node = Node::Query(&in_place);
        let reads_target = node.any_table(|other| {
            other.rel != target.rel && other.relation().is_some_and(|own| own.family == table.family)
        });
        let some_stay =
            !reads_target && !write.filter.iter().chain(&new_key).any(|expr| Node::Expr(expr).is_volatile());
        let leaves = Expr::template("NOT (?)", [is_owned_key(&key.scheme, &new_key)]);
        write.filter.extend(some_stay.then_some(leaves));
        (write.action, write.returning) = (Action::Delete, values.clone());
        let deleted = self.add_step(query);
        let stayed = some_stay.then(|| self.add_step(in_place));
        self.steps[deleted].key_update = Some(KeyUpdate::Departures(quote::qualified(&[&table.schema, &table.name])));
        self.steps[deleted].chosen.clone_from(&chosen);
        if let Some(step) = stayed {
            // Only the two together can tell whether rows are missing.
            self.steps[deleted].chosen.iter_mut().for_each(|chosen| chosen.recount = None);
            chosen.iter_mut().flat_map(|chosen| &mut chosen.recount).for_each(|own| own.earlier = Some(deleted));
            (self.steps[step].key_update, self.steps[step].chosen) = (Some(KeyUpdate::Stayers), chosen);
            self.notes[step].continues = true;
        }

        let (source, routing) = self.rows_to_store(deleted, &values, key, positions);
        let insert = Insert { columns, overriding: " OVERRIDING SYSTEM VALUE", source, conflict: None };
        let action = Action::Insert(Box::new(insert));
        let write = Write { target, action, from: vec![], filter: vec![], returning, fired_apart };
        let step = self.routed_write(Query::new(Body::Write(Box::new(write))), routing)?;
        (self.checks_privileges, self.notes[step].continues) = (true, true);
        self.steps[step].key_update = Some(KeyUpdate::Arrivals { stayed });
        Ok(step)
    }

    /// A write of which each machine gets its own rows of an input.
    pub(super) fn routed_write(&mut self, mut query: Query, routing: Routing) -> Result<usize> {
        self.gather_all(&mut query)?;
        let step = self.add_write(query)?;
        self.steps[step].place = Place::Owners(Keys::All);
        self.steps[step].routings = vec![routing];
        Ok(step)
    }

    /// Makes a subquery of a MERGE's source, if that is a join.
    fn enclose_join(&mut self, query: &mut Query) -> Result<()> {
        let Some(join) = write_of(query)?.from.pop_if(|own| matches!(own, From::Join(_))) else { return Ok(()) };
        let (rels, mut items) = (join.rels(), Vec::new());
        for expr in Node::Query(query).exprs() {
            if expr.rel().is_some_and(|rel| rels.contains(&rel)) && !items.contains(expr) {
                items.push(expr.clone());
            }
        }
        let table =
            self.subquery_table(Select { items: items.clone(), from: vec![join], ..Select::default() }.into_query());
        for (at, item) in items.iter().enumerate() {
            if let Kind::Column(column) = item.kind {
                self.rels.0[table.rel].columns[at].type_oid = self.rels.column(column).type_oid;
            }
        }
        NodeMut::Query(query)
            .replace(&mut |expr| Some(Expr::column(table.rel, items.iter().position(|own| own == expr)?)));
        write_of(query)?.from.push(From::Table(table));
        Ok(())
    }

    fn merge(&mut self, mut query: Query, key: &ShardKey) -> Result<usize> {
        self.enclose_join(&mut query)?;
        let write = write_of(&mut query)?;
        let (Action::Merge(clauses), [From::Table(source)]) = (&write.action, &mut write.from[..]) else {
            return Err(Error::internal("a MERGE was expected"));
        };
        let of_source = |expr: &Expr| {
            let node = Node::Expr(expr);
            node.free_rels().into_iter().all(|rel| rel == source.rel) && !node.is_volatile() && !node.has_sharded()
        };
        // Cast to the key's type, a `char` would miss keys that it equals, and a `numeric` that matches none may fail.
        let inserts = clauses.iter().any(|clause| matches!(clause.action, Some(Action::Insert(_))));
        let is_unfit = |expr: &Expr| match expr.kind {
            Kind::Column(own) => match self.rels.column(own).type_oid {
                Some(oid::NUMERIC | oid::FLOAT4 | oid::FLOAT8) => !inserts,
                other => other == Some(oid::BPCHAR),
            },
            _ => false,
        };
        let joined_to = |&column| {
            let pairs = write.filter.iter().flat_map(Expr::equated).filter(|(own, _)| own.kind == Kind::Column(column));
            pairs.map(|(_, other)| other).find(|other| of_source(other) && !is_unfit(other)).cloned()
        };
        let joined: Option<Vec<Expr>> = key.columns.iter().map(joined_to).collect();
        for action in clauses.iter().filter_map(|clause| clause.action.as_ref()) {
            if let Action::Insert(insert) = action
                && let Body::Values(rows) = &insert.source.body
                && !joined.as_ref().is_some_and(|joined| {
                    key_positions(insert, key).map(|at| rows[0].get(at?)).eq(joined.iter().map(Some))
                })
            {
                return Err(Error::refusal(
                    "a MERGE that inserts into a sharded table must match on the shard key, and insert that same value",
                    "Add the key to ON, or use INSERT ... ON CONFLICT.",
                ));
            }
        }
        let Some(joined) = joined else {
            self.gather_all(&mut query)?;
            return self.add_write(query);
        };
        let (rel, prunes) = (source.rel, clauses.iter().all(|clause| clause.when != When::NotMatchedBySource));
        let (width, scheme) = (self.rels.0[rel].columns.len(), Arc::clone(&key.scheme));
        let added = joined.into_iter().zip(&scheme.kinds).map(|(value, &kind)| as_key(value, kind));
        let items: Vec<Expr> = (0..width).map(|index| Expr::column(rel, index)).chain(added).collect();
        let columns: Vec<usize> = (width..items.len()).collect();
        let step = self.step_for(Query::select_from(items, source.clone(), vec![]))?;
        // The keys only route the rows. As columns they would show in the source's whole row.
        source.source = Source::input(step, width);
        self.routed_write(query, Routing { step, rel, columns, scheme, prunes, purpose: Purpose::Matching })
    }
}
