//! Plans in which every machine runs one statement and the proxy combines the rows.

use super::aggregate::{Decomposable, aggregate, decomposable, rows_needed, sum_and_count};
use super::keys::{self, Keys};
use super::locality::Locality;
use super::ownership::restricted;
use crate::sql::constant::Constant;
use crate::sql::print::{self, Sql};
use crate::sql::tree::{Expr, Kind, Query, Select, Sort, Tree};
use crate::sql::walk::Node;

/// Whether the proxy can carry it out depends on the types of its columns, which Postgres gives.
#[derive(Clone, Debug)]
pub struct Merge {
    pub sql: Sql,
    pub keys: Keys,
    /// For each column, the client's column whose format it comes in. The proxy reads only the
    /// others, which come in binary, so that no setting changes how they compare.
    pub shown_as: Vec<Option<usize>>,
    pub grouping: Option<Grouping>,
    /// Over the machines' columns, or over the grouping's outputs.
    pub order: Vec<Order>,
    /// Rows that are equal in `order` are one.
    pub distinct: bool,
    pub limit: Option<Constant>,
    pub offset: Option<Constant>,
}

#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub column: usize,
    pub descending: bool,
    pub nulls_first: bool,
}

#[derive(Clone, Debug)]
pub struct Grouping {
    pub keys: Vec<usize>,
    /// The client's columns, then those to sort by.
    pub outputs: Vec<Part>,
}

#[derive(Clone, Copy, Debug)]
pub enum Part {
    Key(usize),
    Count(usize),
    Sum(usize),
    Avg { sum: usize, count: usize },
    Extreme { shown: usize, compared: usize, greatest: bool },
}

impl Merge {
    /// What is left for the proxy to do, in words.
    pub fn work(&self) -> String {
        let tasks = [
            (self.grouping.is_some(), "combines groups"),
            (!self.order.is_empty(), if self.grouping.is_some() { "sorts" } else { "merges in order" }),
            (self.distinct, "drops duplicates"),
            (self.limit.is_some() || self.offset.is_some(), "applies the limit"),
        ];
        let tasks: Vec<&str> = tasks.into_iter().filter_map(|(needed, task)| needed.then_some(task)).collect();
        if tasks.is_empty() { "passes the rows on".to_owned() } else { tasks.join(", ") }
    }
}

/// The query that the machines are given, with its select list as it is built up.
struct Pushed {
    query: Query,
    items: Vec<Expr>,
    shown_as: Vec<Option<usize>>,
}

impl Pushed {
    fn add(&mut self, expr: &Expr, shown_as: Option<usize>) -> usize {
        let same =
            (0..self.items.len()).find(|&at| self.items[at] == *expr && self.shown_as[at].or(shown_as).is_none());
        same.unwrap_or_else(|| {
            self.items.push(expr.clone());
            self.shown_as.push(shown_as);
            self.items.len() - 1
        })
    }
}

fn order(sort: &Sort, column: usize) -> Order {
    Order { column, descending: sort.descending, nulls_first: sort.nulls_first.unwrap_or(sort.descending) }
}

fn count(expr: Option<&Expr>) -> Option<Option<Constant>> {
    expr.map_or(Some(None), |expr| expr.constant_count().map(Some))
}

pub fn merge(tree: &Tree, owned_only: bool) -> Option<Merge> {
    let (query, select) = (&tree.query, tree.query.select()?);
    let mut locality = Locality::of_rows(&tree.rels, query)?;
    // Columns are repeated for the proxy to read, which must not evaluate anything volatile twice.
    let compared = query.order_by.iter().map(|sort| &sort.expr).filter(|key| matches!(key.kind, Kind::Output(_)));
    let repeats_all = query.is_aggregated() || select.distinct_on.is_some() || query.is_limited();
    let is_volatile = |expr: &Expr| Node::Expr(select.resolve(expr)).is_volatile();
    let possible = tree.unprintable.is_none()
        && tree.local_column.is_none()
        && locality.can_evaluate(query)
        && locality.windows_are_local(query)
        && !query.with_ties
        // Each machine would lock as many rows as the limit allows.
        && (query.limit.is_none() || query.locks.is_empty())
        && !query.expands_rows()
        && query.order_by.iter().all(|sort| sort.using.is_none())
        && !compared.chain(select.items.iter().filter(|_| repeats_all)).any(is_volatile);
    let (limit, offset) = (count(query.limit.as_ref())?, count(query.offset.as_ref())?);
    let mut pushed = Pushed { query: possible.then(|| query.clone())?, items: Vec::new(), shown_as: Vec::new() };
    let (grouping, order, distinct) = if locality.groups_are_local(query) {
        let distinct = !locality.distinct_is_local(query);
        (None, sorted(query, select, distinct, &mut pushed)?, distinct)
    } else {
        let (grouping, order) = grouped(query, select, &mut pushed)?;
        (Some(grouping), order, false)
    };
    pushed.query.select_mut()?.items = pushed.items;
    let sql = if owned_only {
        let mut rels = tree.rels.clone();
        let restricted = restricted(&mut rels, &pushed.query).ok().filter(|restricted| !restricted.opens_view)?;
        print::query(&rels, &restricted.query)
    } else {
        print::query(&tree.rels, &pushed.query)
    };
    let keys = keys::demand(&tree.rels, query);
    Some(Merge { sql, keys, shown_as: pushed.shown_as, grouping, order, distinct, limit, offset })
}

fn sorted(query: &Query, select: &Select, distinct: bool, pushed: &mut Pushed) -> Option<Vec<Order>> {
    for (index, item) in select.items.iter().enumerate() {
        pushed.add(item, Some(index));
    }
    let mut sorts = query.order_by.clone();
    if distinct {
        // Sorted by every column, duplicates meet in the merge, and nothing need be held.
        select.distinct_on.as_ref().filter(|keys| keys.is_empty())?;
        sorts.extend((0..select.items.len()).map(|index| Sort::ascending(Expr::leaf(Kind::Output(index)))));
    }
    let order = sorts.iter().map(|sort| order(sort, pushed.add(select.resolve(&sort.expr), None))).collect();
    (pushed.query.order_by, pushed.query.limit, pushed.query.offset) = (sorts, rows_needed(query), None);
    Some(order)
}

fn grouped(query: &Query, select: &Select, pushed: &mut Pushed) -> Option<(Grouping, Vec<Order>)> {
    let plain = select.having.is_none() && select.distinct_on.is_none() && !select.has_grouping_sets();
    let group_by: Vec<&Expr> = select.group_by.iter().map(|key| select.resolve(key)).collect();
    (plain && query.partitions().is_empty()).then_some(())?;
    let keys: Vec<usize> = group_by.iter().map(|key| pushed.add(key, None)).collect();
    let shown = select.items.iter().enumerate().map(|(index, item)| (item, Some(index)));
    let mut outputs = Vec::new();
    for (expr, shown_as) in shown.chain(query.order_by.iter().map(|sort| (select.resolve(&sort.expr), None))) {
        outputs.push(match decomposable(expr) {
            _ if group_by.contains(&expr) => Part::Key(pushed.add(expr, shown_as)),
            Some(Decomposable::Count) => Part::Count(pushed.add(expr, None)),
            Some(Decomposable::Sum) => Part::Sum(pushed.add(expr, None)),
            Some(Decomposable::Avg) => {
                let [sum, count] = sum_and_count(expr)?.map(|part| pushed.add(&part, None));
                Part::Avg { sum, count }
            }
            Some(Decomposable::Extreme { greatest }) => {
                Part::Extreme { shown: pushed.add(expr, shown_as), compared: pushed.add(expr, None), greatest }
            }
            Some(Decomposable::Bitwise) | None => return None,
        });
    }
    if pushed.items.is_empty() {
        pushed.add(&aggregate("count", Expr::sql("*"), None), None);
    }
    (pushed.query.order_by, pushed.query.limit, pushed.query.offset) = (Vec::new(), None, None);
    pushed.query.select_mut()?.group_by = keys.iter().map(|&key| Expr::leaf(Kind::Output(key))).collect();
    let order = query.order_by.iter().zip(select.items.len()..).map(|(sort, output)| order(sort, output)).collect();
    Some((Grouping { keys, outputs }, order))
}
