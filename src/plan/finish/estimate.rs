//! How many rows a part of a query may give. The guesses only decide which part is gathered first.

use super::Notes;
use super::parts::{Condition, Leaf, Parts};
use crate::plan::keys::{self, Keys};
use crate::sql::tree::{Kind, Query, Rels, Source, Table};

const UNANALYZED_ROWS: f64 = 1000.0;
const ROWS_PER_KEY: f64 = 5.0;

pub(super) struct Estimator<'a> {
    pub rels: &'a Rels,
    pub machines: usize,
    pub notes: &'a [Notes],
}

impl Estimator<'_> {
    pub fn query(&self, query: &Query) -> f64 {
        let parts = Parts::of(query);
        let operands = parts.inner.iter().filter(|inner| inner.within.is_none()).map(|inner| self.query(inner.query));
        let rows = parts.leaves.iter().map(|leaf| self.leaf(leaf, &parts)).chain(operands).fold(1.0, f64::max);
        match query.select() {
            _ if query.limit.is_some() => rows.min(100.0),
            Some(select) if query.is_aggregated() && select.group_by.is_empty() => 1.0,
            _ if query.is_aggregated() => rows / 10.0,
            _ => rows,
        }
    }

    fn table(&self, table: &Table) -> f64 {
        let copies = if table.is_sharded() { self.machines as f64 } else { 1.0 };
        match (&table.source, table.query(), table.relation()) {
            (Source::Input { step, .. }, ..) => self.notes[*step].rows,
            (_, Some(query), _) => self.query(query),
            (.., Some(relation)) if relation.rows > 0.0 => relation.rows * copies,
            _ => UNANALYZED_ROWS * copies,
        }
    }

    pub fn leaf(&self, leaf: &Leaf<'_>, parts: &Parts<'_>) -> f64 {
        let mut rows = self.table(leaf.table);
        for Condition { expr, .. } in leaf.own_conditions() {
            let alone = || Query::select_from(vec![], leaf.table.clone(), vec![expr.clone()]);
            rows = match &expr.kind {
                Kind::InQuery(list) => rows.min(self.query(list) * ROWS_PER_KEY),
                _ if leaf.table.is_sharded() && keys::demand(self.rels, &alone()) != Keys::All => {
                    rows.min(ROWS_PER_KEY)
                }
                Kind::Equals | Kind::In | Kind::EqualsAny => rows / 20.0,
                _ => rows / 3.0,
            };
        }
        let matched = leaf.matches(parts).into_iter().filter(|(_, other, _)| !other.table.is_reference());
        matched.map(|(_, other, _)| self.table(other.table) * ROWS_PER_KEY).fold(rows, f64::min)
    }
}
