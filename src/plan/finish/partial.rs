//! Aggregates computed on the machines and put together by the finishing query.

use super::halves::{Halves, Pushed, take_rows};
use crate::plan::aggregate::{Decomposable, aggregate, decomposable, sum_and_count};
use crate::sql::tree::{Expr, Kind, Query, Select};
use crate::sql::walk::{Node, NodeMut};

const JSON: u32 = 114;

/// The expressions of GROUP BY, inside grouping sets too.
fn group_keys(select: &Select) -> Vec<Expr> {
    fn members(select: &Select, key: &Expr) -> Vec<Expr> {
        match key.kind {
            Kind::Sets(_) => key.args.iter().flat_map(|member| members(select, member)).collect(),
            _ => vec![select.resolve(key).clone()],
        }
    }
    select.group_by.iter().flat_map(|key| members(select, key)).collect()
}

/// Grouping by a primary key lets a query show the table's other columns. A step's rows have no
/// primary key, so those columns join GROUP BY, where they make no more groups.
pub(super) fn group_by_dependent_columns(query: &mut Query) {
    let Some(select) = query.select().filter(|select| !select.group_by.is_empty()) else { return };
    let keys: Vec<&Expr> = select.group_by.iter().map(|key| select.resolve(key)).collect();
    let mut determined = Vec::new();
    for table in query.tables() {
        let primary_key = table.relation().map_or(&[][..], |relation| &relation.primary_key);
        let is_key = |&index: &usize| keys.contains(&&Expr::column(table.rel, index));
        determined.extend((!primary_key.is_empty() && primary_key.iter().all(is_key)).then_some(table.rel));
    }
    let aggregates: Vec<&Expr> = query.own_exprs().into_iter().filter(|expr| expr.is_aggregate()).collect();
    // A column of a grouping set is NULL in the other sets, whatever the primary key says.
    let (grouped, mut dependent): (_, Vec<Expr>) = (group_keys(select), Vec::new());
    for shown in query.shown() {
        Node::Expr(shown).walk(&mut |node| {
            let Node::Expr(expr) = node else { return true };
            if grouped.contains(expr) {
                return false;
            }
            if expr.rel().is_some_and(|rel| determined.contains(&rel)) && !dependent.contains(expr) {
                dependent.push(expr.clone());
            }
            !aggregates.iter().any(|aggregate| std::ptr::eq(*aggregate, expr))
        });
    }
    let is_json = |expr: &Expr| {
        let Kind::Column(column) = expr.kind else { return false };
        let table = query.tables().find(|table| table.rel == column.rel);
        table.and_then(|table| table.relation()?.columns.get(column.index)).is_some_and(|own| own.type_oid == JSON)
    };
    // json has no equality, but it is kept as its text, which has.
    let (mut json, mut dependent): (Vec<Expr>, Vec<Expr>) = dependent.into_iter().partition(is_json);
    let as_text = |column: &Expr| Expr::template("CAST(? AS pg_catalog.text)", [column.clone()]);
    json.retain(|column| !keys.contains(&&as_text(column)));
    for shown in query.shown_mut() {
        let restored = |column: &Expr| Expr::template("CAST(? AS pg_catalog.json)", [as_text(column)]);
        NodeMut::Expr(shown).replace(&mut |expr| json.contains(expr).then(|| restored(expr)));
    }
    dependent.extend(json.iter().map(as_text));
    query.select_mut().into_iter().for_each(|select| select.group_by.append(&mut dependent));
}

struct Rewriter<'a> {
    list: &'a mut Pushed,
    keys: Vec<Expr>,
    /// What the machines group by: the keys, and the operands of DISTINCT aggregates.
    grouped: Vec<usize>,
    /// Each group is whole on its machine, so any aggregate can be computed there.
    whole: bool,
}

pub(super) fn aggregates(query: &Query, groups_are_local: bool, list: &mut Pushed) -> Option<Halves> {
    let mut finish = query.clone();
    group_by_dependent_columns(&mut finish);
    let select = finish.select()?;
    let whole = groups_are_local && !select.has_grouping_sets();
    let varies = |key: &Expr| {
        let node = Node::Expr(key);
        !node.is_closed() || node.any_call(|facts| facts.volatile || facts.returns_set)
    };
    let keys: Vec<Expr> = group_keys(select).into_iter().filter(varies).collect();
    // Grouped by a constant, no rows make no group; the machines, with no GROUP BY, would give one.
    if keys.is_empty() && !select.group_by.is_empty() {
        return None;
    }
    let grouped = keys.iter().map(|key| list.position(key)).collect();
    let mut pushed = take_rows(&mut finish)?;
    let mut rewriter = Rewriter { list, keys, grouped, whole };
    let mut possible = Some(());
    NodeMut::Query(&mut finish).children(&mut |child| {
        if let NodeMut::Expr(expr) = child {
            possible = possible.and_then(|()| rewriter.rewrite(expr));
        }
    });
    possible?;
    if whole {
        let select = finish.select_mut()?;
        select.group_by.clear();
        select.filter.extend(select.having.take());
    }
    if rewriter.list.items.is_empty() {
        rewriter.list.position(&aggregate("count", Expr::sql("*"), None));
    }
    pushed.select_mut()?.group_by = rewriter.grouped.into_iter().map(|index| Expr::leaf(Kind::Output(index))).collect();
    Some(Halves { pushed, finish })
}

impl Rewriter<'_> {
    fn rewrite(&mut self, expr: &mut Expr) -> Option<()> {
        let is_grouping = expr.call().is_some_and(|call| call.name == "grouping");
        // Two calls that look the same are evaluated twice if they are volatile.
        if expr.is_aggregate() && Node::Expr(expr).is_volatile() && self.list.items.contains(expr) {
            return None;
        }
        if self.keys.contains(expr) || (self.whole && (expr.is_aggregate() || is_grouping)) {
            *expr = self.list.column(expr);
        } else if expr.is_aggregate() {
            *expr = self.combined(expr)?;
        } else {
            expr.args.iter_mut().try_for_each(|arg| self.rewrite(arg))?;
            if let Some(inner) = expr.subquery_mut() {
                let is_key = |part: &Expr| part.is_column() && self.keys.contains(part);
                NodeMut::Query(inner).replace(&mut |part| is_key(part).then(|| self.list.column(part)));
            }
        }
        Some(())
    }

    /// What gives the aggregate's value from the machines' rows.
    fn combined(&mut self, expr: &Expr) -> Option<Expr> {
        let call = expr.call()?;
        let Some(kind) = decomposable(expr) else { return call.distinct.then(|| self.over_distinct_operands(expr))? };
        if kind == Decomposable::Avg {
            let sums = sum_and_count(expr)?.map(|part| aggregate("sum", self.list.column(&part), None));
            return Some(Expr::template("(? / ?)", sums));
        }
        let column = self.list.position(expr);
        let again = |name: &str| aggregate(name, Expr::column(self.list.rel, column), None);
        // Adding sums widens their type.
        let sum = Expr::new(Kind::CastLike { step: self.list.step, column }, vec![again("sum")]);
        Some(match kind {
            Decomposable::Count => Expr::template("COALESCE(?, 0)", [sum]),
            Decomposable::Sum => sum,
            _ => again(call.template.first()?.split('(').next()?),
        })
    }

    /// The machines group by the operands as well, and so send each combination once.
    fn over_distinct_operands(&mut self, expr: &Expr) -> Option<Expr> {
        let (mut again, filter) = (expr.clone(), expr.call()?.filter.map(|at| &expr.args[at]));
        let fields = again
            .args
            .iter_mut()
            .flat_map(|arg| if arg.is_anonymous_row() { &mut arg.args[..] } else { std::slice::from_mut(arg) });
        for operand in fields.filter(|operand| !Node::Expr(operand).is_closed()) {
            // It may fail for the rows that FILTER leaves out.
            if let Some(filter) = filter.filter(|&own| own != operand && !operand.is_column()) {
                *operand = Expr::template("CASE WHEN ? THEN ? END", [filter.clone(), operand.clone()]);
            }
            self.grouped.push(self.list.position(operand));
            *operand = self.list.column(operand);
        }
        (!Node::Expr(expr).is_volatile() && again != *expr).then_some(again)
    }
}
