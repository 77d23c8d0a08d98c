//! Plans any statement as steps, by taking the sharded tables out of it.
//!
//! To *localize* a query is to rewrite it so that one machine can run it: whatever the machines can
//! do on their own rows becomes a step, and the query reads that step's rows instead. `split` does so
//! for a SELECT whose joins are co-located. Until they are, `gather` turns its smallest table into a
//! step, and the rows of that one narrow the next.

mod choose;
mod disjunctions;
mod estimate;
mod gather;
mod halves;
mod insert;
mod lock;
mod partial;
mod parts;
mod pieces;
mod routing;
mod split;
mod subqueries;
mod write;

use std::ops::RangeInclusive;

use gather::Wanted;
use halves::Halves;

use super::locality::{can_evaluate_rows, is_spread, runs_as_written};
use super::ownership::restricted;
use super::routine::{for_interpreter, unplaced};
use super::steps::{Cut, KeyUpdate, Pipeline, Place, Step, StepSql};
use super::system_columns::names_gathered_table;
use super::{Access, Tables, keys, splice};
use crate::error::{Error, Result};
use crate::placement::KeyKind;
use crate::placement::schema::Trait;
use crate::sql::constant::Constant;
use crate::sql::names::Use;
use crate::sql::print;
use crate::sql::text::Text;
use crate::sql::tree::{Body, Call, Cte, Expr, From, Kind, Query, RelColumn, RelId, Rels, Source, Table, Tree, Write};
use crate::sql::walk::{Node, NodeMut};
pub use insert::default_sql;

/// Whether a plan may count on reading constants as keys. It can't read `7.5` as an integer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Trust {
    #[default]
    Constants,
    Nothing,
    /// Nor may it count on a write's finding all its rows by itself, so it chooses them first.
    NotEvenWrites,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Terms {
    pub trust: Trust,
    pub machines: usize,
    /// The machines must leave out the rows that they hold for a move and don't own.
    pub owned_only: bool,
    /// Set once the statement's rows have turned out not to fit in the proxy.
    pub cut: Option<Cut>,
}

#[derive(Default)]
struct Planner {
    rels: Rels,
    terms: Terms,
    steps: Vec<Step>,
    notes: Vec<Notes>,
    trusted: Vec<(KeyKind, Constant)>,
    checks_privileges: bool,
    /// Several steps read tables, so those that write or lock must have their rows chosen first.
    chooses: bool,
    /// The columns among `identity` that may be null.
    nullable: Vec<Expr>,
    /// Why one of the steps can't run.
    obstacle: Option<Error>,
    /// Those that the queries met so far allow.
    cuts: Vec<Cut>,
    pieces: Option<RangeInclusive<usize>>,
}

/// What planning remembers of a step.
#[derive(Default)]
struct Notes {
    rows: f64,
    reads: Vec<Use>,
    changes: Vec<Use>,
    /// Through triggers or foreign keys, it may change any table but a reference table, and even those.
    changes_others: bool,
    changes_references: bool,
    /// It carries on the change that an earlier step began.
    continues: bool,
    is_on_demand: bool,
}

impl Notes {
    fn of(query: &Query, rows: f64) -> Self {
        let node = Node::Query(query);
        let reads = node.tables().into_iter().filter_map(Table::relation).map(|table| Use::of(table, false));
        let mut notes = Self { rows, reads: reads.collect(), ..Self::default() };
        if let Some(write) = query.write() {
            for table in Node::Table(&write.target).tables().into_iter().filter_map(Table::relation) {
                notes.changes.push(Use::of(table, true));
                notes.changes_others |= !table.triggers.is_empty() || table.has(Trait::Cascades) && !write.only_adds();
                notes.changes_references |=
                    table.has(Trait::ReachesReference) || table.key().is_none() && !table.fires.is_empty();
            }
            notes.reads.drain(..if write.only_adds() { notes.changes.len() } else { 0 });
        }
        for Call { facts, .. } in node.exprs().into_iter().filter_map(Expr::call) {
            match facts.volatile {
                // In Postgres too, such a function sees what its statement has changed.
                true => notes.changes.extend(facts.tables.iter().filter(|own| own.is_written).cloned()),
                false => notes.reads.extend_from_slice(&facts.tables),
            }
        }
        notes
    }
}

pub fn pipeline(text: &Text<'_>, tree: Tree, terms: Terms) -> Result<Pipeline> {
    let tables = Tables::of(&tree.query);
    if !tables.reads || !tree.query.has_writes() && tables.locks.is_empty() {
        return plan(text, tree, terms, false);
    }
    let plain = plan(text, tree.clone(), terms, false)?;
    let reading: Vec<&Step> = plain.steps.iter().filter(|step| step.tables.reads).collect();
    let is_late = |step: &&Step| step.needs_latest() && step.chosen.is_none();
    // Without chosen rows, a change of key may have to delete and insert even those whose key stays.
    let moves_rows = reading.iter().any(|step| matches!(step.key_update, Some(KeyUpdate::Departures(_))));
    if moves_rows || (reading.len() > 1 || terms.trust == Trust::NotEvenWrites) && reading.iter().any(is_late) {
        plan(text, tree, terms, true)
    } else {
        Ok(plain)
    }
}

fn plan(text: &Text<'_>, tree: Tree, terms: Terms, chooses: bool) -> Result<Pipeline> {
    let Tree { mut query, rels, unprintable, local_column, has_inlined, .. } = tree;
    // But for foreign rows, the machines would get the client's own text.
    let is_one_step = terms.owned_only && runs_as_written(&rels, &query);
    let spliced = (is_one_step && unprintable.is_some()).then(|| splice::restricted(text, &rels, &query)).flatten();
    let (unprintable, local_column) =
        (unprintable.filter(|_| spliced.is_none()), local_column.filter(|_| !is_one_step));
    if let Some(why) =
        unprintable.or(local_column.map(|name| format!("{name}, which means something else on each machine")))
    {
        return Err(Error::refusal(
            format!("this statement needs several machines, and can't be rewritten for them because of {why}"),
            match is_one_step {
                true => "Name the columns, or try again when no shards are moving.",
                false => "Name the columns, or restrict each sharded table to one key.",
            },
        ));
    }
    let mut planner = Planner { rels, terms, chooses, checks_privileges: has_inlined, ..Planner::default() };
    planner.lock_all_unsharded(&mut query)?;
    if let Some(sql) = spliced {
        let step = planner.add_step_as(&query, StepSql::Whole(sql));
        planner.steps[step].probe = None;
    } else if is_one_step {
        planner.add_step(query);
    } else if query.write().is_some() {
        planner.write(query)?;
    } else {
        disjunctions::factor(&mut query);
        planner.localize(&mut query)?;
        let is_result = |step: usize| planner.steps[step].chosen.is_none() && planner.notes[step].changes.is_empty();
        let is_done = whole_input(&query).is_some_and(|step| step + 1 == planner.steps.len() && is_result(step));
        if !is_done || planner.pieces.is_some() {
            planner.add_step(query);
        }
    }
    planner.obstacle.take().map_or(Ok(()), Err)?;
    let order = planner.order()?;
    let Planner { steps, trusted, checks_privileges, pieces, .. } = planner;
    Ok(Pipeline { steps, order, trusted, checks_privileges, pieces })
}

fn cannot(cause: &str) -> Error {
    Error::refusal(format!("Keyway can't run {cause} across machines"), "Restrict each sharded table to one key.")
}

fn keyed_call(query: &Query) -> Option<&Call> {
    Node::Query(query).exprs().into_iter().find(|expr| expr.is_keyed_call())?.call()
}

fn as_key(expr: Expr, kind: KeyKind) -> Expr {
    Expr::template(&format!("CAST(? AS {})", kind.type_name()), [expr])
}

fn write_of(query: &mut Query) -> Result<&mut Write> {
    if let Body::Write(write) = &mut query.body { Ok(write) } else { Err(Error::internal("a write was expected")) }
}

fn numbered(width: usize) -> Vec<RelColumn> {
    (1..=width).map(|number| RelColumn::named(format!("c{number}"))).collect()
}

/// The columns of the rel that some items have moved to. A bare literal takes its type from where the query stands,
/// so it stays.
fn moved_columns(items: &[Expr], rel: RelId, width: usize) -> Vec<Expr> {
    let constant = |index: usize| items.get(index).filter(|item| matches!(item.kind, Kind::Constant(_)));
    (0..width).map(|index| constant(index).cloned().unwrap_or(Expr::column(rel, index))).collect()
}

/// The table of a query that only picks columns from one step.
fn only_reads_input(query: &Query) -> Option<&Table> {
    let [From::Table(table @ Table { source: Source::Input { .. }, .. })] = query.from() else { return None };
    let picks = query.items().iter().all(|item| matches!(item.kind, Kind::Column(_) | Kind::Constant(_)));
    (picks && *query == Query::select_from(query.items().to_vec(), table.clone(), vec![])).then_some(table)
}

/// The step whose rows the query gives unchanged.
fn whole_input(query: &Query) -> Option<usize> {
    let Table { rel, source: Source::Input { step, columns } } = only_reads_input(query)? else { return None };
    (!columns.is_empty() && query.items() == Expr::columns(*rel, columns.iter().copied())).then_some(*step)
}

impl Planner {
    fn add_step(&mut self, mut query: Query) -> usize {
        if let Some(select) = query.select_mut().filter(|select| select.items.is_empty()) {
            select.items.push(Expr::sql("true"));
        }
        // Only a query that stands alone and names its tables has steps that lock their copies.
        let is_in_view = query.locked_copies().iter().any(|table| !table.is_reference());
        if is_in_view || Node::Query(&query).below().into_iter().any(Node::locks_copies) {
            self.obstacle = Some(Error::refusal(
                "through this view or subquery, FOR UPDATE can't lock a reference row against foreign keys",
                "Use FOR NO KEY UPDATE, or lock the row in a statement of its own.",
            ));
        }
        if names_gathered_table(&query, &self.rels) {
            self.obstacle = Some(cannot("a query that uses tableoid after its table's rows are gathered"));
        }
        let mut sent = self.without_foreign_rows(&query).unwrap_or_else(|| query.clone());
        subqueries::decorrelate(&mut self.rels, &mut sent);
        let sql = print::query(&self.rels, &sent);
        self.add_step_as(&query, StepSql::Whole(sql))
    }

    /// Gives `None` where the query can meet none, as when it goes to the owner of its one key.
    fn without_foreign_rows(&mut self, query: &Query) -> Option<Query> {
        let is_trusted = |(kind, constant): (KeyKind, &Constant)| self.trusted.contains(&(kind, constant.clone()));
        if !self.terms.owned_only || keys::demand(&self.rels, query).single().is_some_and(is_trusted) {
            return None;
        }
        let restricted = restricted(&mut self.rels, query).map_err(|error| self.obstacle = Some(error)).ok()?;
        self.checks_privileges |= restricted.opens_view;
        Some(restricted.query)
    }

    fn add_step_as(&mut self, query: &Query, sql: StepSql) -> usize {
        let (node, access) = (Node::Query(query), Access::of(query));
        self.check_keyed_calls(query);
        let place = match () {
            () if node.has_sharded() || node.has_keyed_call() => Place::Owners(keys::demand(&self.rels, query)),
            () if node.needs_home() || access > Access::Reads => Place::Home,
            () => Place::Anywhere,
        };
        let probe = query.write().map_or_else(|| Some(query.clone()), write::returning_as_select);
        let probe = probe.map(|probe| print::query(&self.rels, &probe));
        let (tables, routings) = (Tables::of(query), routing::of(&self.rels, query));
        let (chosen, key_update, skips, cut) = Default::default();
        let step = Step { sql, place, access, tables, routings, chosen, key_update, skips, probe, cut };
        self.notes.push(Notes::of(query, estimate::query_rows(self, query)));
        self.steps.push(step);
        self.steps.len() - 1
    }

    /// A step can make such calls for the keys of its own rows, or for the one key that it all runs for.
    fn check_keyed_calls(&mut self, query: &Query) {
        let Some(call) = keyed_call(query) else { return };
        let is_placed = is_spread(&self.rels, query)
            || query.write().is_none_or(Write::filters_rows) && can_evaluate_rows(&self.rels, query)
            || query.write().is_none() && !Node::Query(query).needs_home() && self.trust_single_key(query);
        if !is_placed {
            self.obstacle = Some(for_interpreter(unplaced(call)));
        }
    }

    /// Whether it needs just one key, which the plan may count on, and from now on does.
    fn trust_single_key(&mut self, query: &Query) -> bool {
        let keys = keys::demand(&self.rels, query);
        let single = keys.single().filter(|_| self.terms.trust == Trust::Constants);
        single.map(|(kind, constant)| self.trusted.push((kind, constant.clone()))).is_some()
    }

    /// Makes a step of the pushed half, and gives the other.
    fn push_down(&mut self, Halves { pushed, finish }: Halves) -> Query {
        self.add_step(pushed);
        finish
    }

    /// A new table over all of a step's columns.
    fn input(&mut self, step: usize, width: usize) -> Table {
        let rel = self.rels.add(&format!("step{}", step + 1), numbered(width));
        Table { rel, source: Source::input(step, width) }
    }

    /// Makes a step of a closed query that is spread or local, and has it read that step instead.
    fn materialize(&mut self, query: &mut Query) {
        if only_reads_input(query).is_some() {
            return;
        }
        let (width, items) = (query.width(), query.items().to_vec());
        let step = self.add_step(query.take());
        let input = self.input(step, width);
        *query = Query::select_from(moved_columns(&items, input.rel, width), input, vec![]);
    }

    /// The step that gives a closed query's rows.
    fn step_for(&mut self, mut query: Query) -> Result<usize> {
        if !self.runs_whole(&query) {
            self.localize(&mut query)?;
        }
        Ok(whole_input(&query).unwrap_or_else(|| self.add_step(query)))
    }

    /// Whether it can be a step as it stands.
    fn runs_whole(&mut self, query: &Query) -> bool {
        let node = Node::Query(query);
        node.is_closed()
            && !node.needs_home()
            && !query.has_writes()
            && !query.items().iter().any(Expr::is_anonymous_row)
            && (is_spread(&self.rels, query) && !self.chooses_locks(query) || self.trust_single_key(query))
    }

    fn localize(&mut self, query: &mut Query) -> Result<()> {
        if !Node::Query(query).has_sharded() && !query.has_writes() && query.locks.is_empty() {
            return Ok(());
        }
        if self.runs_whole(query) {
            self.materialize(query);
            return Ok(());
        }
        self.hoist_ctes(query)?;
        while subqueries::flatten(self, query).is_some() {}
        let cuts = pieces::cuts(&self.rels, query);
        if let Some((_, columns)) = cuts.iter().find(|(cut, _)| Some(*cut) == self.terms.cut)
            && self.pieces.is_none()
            && pieces::in_pieces(self, query, columns.clone())?
        {
            return Ok(());
        }
        self.cuts.extend(cuts.iter().map(|(cut, _)| cut));
        let by_groups = cuts.into_iter().map(|(cut, _)| cut).find(|cut| matches!(cut, Cut::Groups(_)));
        split::narrow_set_operands(&self.rels, query);
        let has_its_rows = self.lock_on_home(query)?;
        self.reduce(query, |planner, query| match planner.chooses_locks(query) {
            true => planner.lock_chosen(query),
            false => {
                let step = planner.steps.len();
                let Some(halves) = split::split(&mut planner.rels, step, query) else { return Ok(false) };
                *query = planner.push_down(halves);
                planner.steps[step].cut = by_groups;
                Ok(true)
            }
        })?;
        self.gather_thinned(query)?;
        self.lock_unsharded(query, has_its_rows)
    }

    /// Gathers parts of the query until none of it is sharded, or `done` has dealt with the rest.
    fn reduce(&mut self, query: &mut Query, mut done: impl FnMut(&mut Self, &mut Query) -> Result<bool>) -> Result<()> {
        self.localize_inner_queries(query)?;
        while Node::Query(query).has_sharded() && !done(self, query)? {
            if !self.gather_smallest(query, Wanted::Obstacles)? {
                return Err(keyed_call(query).map_or_else(
                    || cannot("a query whose sharded tables can't be read apart from the rest of it"),
                    unplaced,
                ));
            }
        }
        Ok(())
    }

    /// Makes a step of each CTE that stands alone, so that it is evaluated once for all its uses.
    fn hoist_ctes(&mut self, query: &mut Query) -> Result<()> {
        // A recursive one may be endless, and stopped only by what reads it.
        let stops_early = |node: Node<'_>| match node {
            Node::Query(query) => query.limit.is_some(),
            Node::Expr(expr) => matches!(expr.kind, Kind::Exists(_)),
            Node::Table(_) => false,
        };
        let reads_to_the_end = query.has_writes() || !Node::Query(query).any(stops_early);
        let mut at = 0;
        while let Some(cte) = query.with.get(at) {
            let stands_alone = Node::Query(&cte.query).free_rels().into_iter().all(|rel| rel == cte.rel);
            if !stands_alone || (cte.recursive && !reads_to_the_end) {
                at += 1;
                continue;
            }
            let cte = query.with.remove(at);
            let (rel, width) = (cte.rel, cte.query.width());
            let step = match cte {
                Cte { recursive: true, .. } => self.recursion(cte)?,
                Cte { query, .. } if query.write().is_some() => self.write(query)?,
                Cte { query, .. } => self.step_for(query)?,
            };
            NodeMut::Query(query)
                .replace_sources(|table| (table.source == Source::Cte(rel)).then(|| Source::input(step, width)));
        }
        Ok(())
    }

    fn recursion(&mut self, mut cte: Cte) -> Result<usize> {
        self.localize(&mut cte.query)?;
        let rel = self.rels.add("rows", numbered(cte.query.width()));
        let items = Expr::columns(rel, 0..cte.query.width());
        let all = Query::select_from(items, Table { rel, source: Source::Cte(cte.rel) }, vec![]);
        Ok(self.add_step(Query { with: vec![cte], ..all }))
    }

    /// A table that reads the query, with a new rel for its columns.
    fn subquery_table(&mut self, query: Query) -> Table {
        let mut columns = numbered(query.width());
        for (column, item) in columns.iter_mut().zip(query.items()) {
            column.key_kind = self.rels.key_column(item).map(|(_, kind)| kind);
        }
        Table::derived(self.rels.add("rows", columns), query)
    }

    fn order(&self) -> Result<Vec<usize>> {
        let mut follows_write: Vec<bool> = Vec::new();
        for (step, notes) in self.steps.iter().zip(&self.notes) {
            let reads_late = step.inputs().any(|(input, _)| follows_write[input]);
            follows_write.push(reads_late || !notes.changes.is_empty());
        }
        let mut order: Vec<usize> = (0..self.steps.len()).filter(|&step| !self.notes[step].is_on_demand).collect();
        order.sort_by_key(|&step| follows_write[step] || step + 1 == self.steps.len());
        let mut earlier: Vec<&Notes> = Vec::new();
        for notes in order.iter().map(|&step| &self.notes[step]) {
            let is_changed = |table: &&Use| {
                let changes = |step: &&Notes| step.changes.iter().any(|own| own.family == table.family);
                let spreads = |step: &&Notes| step.changes_others && (step.changes_references || !table.is_reference);
                earlier.iter().any(|step| spreads(step) || changes(step))
            };
            if let Some(table) = notes.reads.iter().filter(|_| !notes.continues).find(is_changed) {
                return Err(Error::refusal(
                    format!(
                        "this statement could see its own changes to \"{}\", which Postgres hides from it",
                        table.name
                    ),
                    "Split it into several statements in one transaction.",
                ));
            }
            earlier.push(notes);
        }
        Ok(order)
    }
}
