//! Subqueries that a SELECT repeats.
//!
//! Postgres matches the keys of GROUP BY, DISTINCT and ORDER BY with the select list by comparing
//! expressions, so two that were written alike must still be alike once rewritten. A repeat therefore
//! takes the rels of the key that it repeats, and the planner treats such copies as one.

use std::collections::{BTreeSet, HashMap};

use crate::error::{Error, Result};
use crate::sql::tree::{Body, ColumnRef, Expr, Kind, Query, RelId, Rels, Select, Source, Table, Tree};
use crate::sql::walk::{Node, NodeMut};

/// An expression apart from the numbers that its own tables happen to have.
#[derive(PartialEq)]
struct Form<'a> {
    /// Of those tables, and of their columns, which a whole row shows.
    names: Vec<&'a str>,
    expr: Expr,
}

/// This compares the values of literals, so the tree then holds for one text, and not for its shape.
pub fn unite_repeats(tree: &mut Tree) -> Result<()> {
    // The client's own text is sent for such a tree, and each table in it must keep its place.
    if tree.unprintable.is_some() {
        return Ok(());
    }
    if Node::Query(&tree.query).queries().into_iter().any(may_repeat_a_set_member) {
        return Err(Error::refusal(
            "across machines, a subquery in ROLLUP, CUBE or GROUPING SETS can't be repeated outside them",
            "Group by its position in the select list, or compute it in a subquery in FROM.",
        ));
    }
    NodeMut::Query(&mut tree.query).each_query(|query| {
        refer_to_outputs(&tree.rels, query);
        share_subqueries(&tree.rels, query);
    });
    Ok(())
}

/// The subqueries among some expressions of a SELECT, and their operands.
fn subqueries<'q>(select: &'q Select, exprs: impl IntoIterator<Item = &'q Expr>) -> Vec<&'q Expr> {
    let (mut pending, mut found) = (Vec::from_iter(exprs), Vec::new());
    while let Some(expr) = pending.pop().map(|key| select.resolve(key)) {
        pending.extend(&expr.args);
        found.extend(expr.subquery().map(|_| expr));
    }
    found
}

/// A repeat is NULL in the sets that lack it, and anything else is not. Postgres tells the two apart by details that
/// the tree doesn't keep, such as the names of outputs, so any subquery over the same tables counts.
fn may_repeat_a_set_member(query: &Query) -> bool {
    fn tables(expr: &Expr) -> BTreeSet<&str> {
        Node::Expr(expr).tables().into_iter().filter_map(Table::named).map(|named| named.sql.as_str()).collect()
    }
    let Some(select) = query.select().filter(|select| select.has_grouping_sets()) else { return false };
    let members = subqueries(select, select.group_by.iter().filter(|key| matches!(key.kind, Kind::Sets(_))));
    let is_member = |expr: &Expr| members.iter().any(|member| std::ptr::eq(*member, expr));
    let of_members: BTreeSet<_> = members.iter().map(|member| tables(member)).collect();
    subqueries(select, query.shown()).into_iter().any(|expr| of_members.contains(&tables(expr)) && !is_member(expr))
}

/// A key that is in the select list is evaluated once, even if it is volatile.
fn refer_to_outputs(rels: &Rels, query: &mut Query) {
    let Body::Select(select) = &mut query.body else { return };
    let sorts = query.order_by.iter_mut().map(|sort| &mut sort.expr);
    let keys = select.group_by.iter_mut().chain(select.distinct_on.iter_mut().flatten()).chain(sorts);
    let mut outputs: Option<Vec<Form<'_>>> = None;
    for key in keys.filter(|key| Node::Expr(key).any_table(|_| true)) {
        let outputs = outputs.get_or_insert_with(|| select.items.iter().map(|item| form_of(rels, item)).collect());
        let form = form_of(rels, key);
        if let Some(index) = outputs.iter().position(|output| *output == form) {
            *key = Expr::leaf(Kind::Output(index));
        }
    }
}

fn share_subqueries(rels: &Rels, query: &mut Query) {
    let Some(select) = query.select() else { return };
    let sorts = query.order_by.iter().map(|sort| &sort.expr);
    let keys = select.group_by.iter().chain(select.distinct_on.iter().flatten()).chain(sorts);
    let distinct_calls = query.own_exprs().into_iter().filter(|expr| expr.call().is_some_and(|call| call.distinct));
    let originals = subqueries(select, keys.chain(distinct_calls)).into_iter().filter(|expr| can_be_shared(expr));
    let originals: Vec<(Form<'_>, Expr)> = originals.map(|expr| (form_of(rels, expr), expr.clone())).collect();
    if originals.is_empty() {
        return;
    }
    // Not WHERE or ON, where a subquery may be narrowed to what a condition needs of it.
    query.shown_mut().into_iter().for_each(|expr| share(rels, expr, &originals));
    query.select_mut().into_iter().flat_map(|select| &mut select.group_by).for_each(|key| share(rels, key, &originals));
}

fn can_be_shared(expr: &Expr) -> bool {
    expr.subquery().is_some() && !Node::Expr(expr).is_volatile()
}

fn share(rels: &Rels, expr: &mut Expr, originals: &[(Form<'_>, Expr)]) {
    if can_be_shared(expr) {
        let form = form_of(rels, expr);
        if let Some((_, original)) = originals.iter().find(|(own, _)| *own == form) {
            expr.clone_from(original);
        }
    }
    expr.args.iter_mut().for_each(|arg| share(rels, arg, originals));
}

fn form_of<'a>(rels: &'a Rels, expr: &Expr) -> Form<'a> {
    // Counting down from the top keeps them apart from the rels of the queries around.
    let (mut numbers, mut names) = (HashMap::new(), Vec::new());
    let mut define = |rel: RelId| {
        numbers.insert(rel, RelId::MAX - names.len());
        names.push(rels.written_alias(rel));
        names.extend(rels.0[rel].columns.iter().map(|column| column.name.as_str()));
    };
    Node::Expr(expr).each(|node| match node {
        Node::Query(query) => query.with.iter().for_each(|cte| define(cte.rel)),
        Node::Table(table) => define(table.rel),
        Node::Expr(_) => {}
    });
    let renumber = |rel: &mut RelId| *rel = numbers.get(rel).copied().unwrap_or(*rel);
    let mut expr = expr.clone();
    NodeMut::Expr(&mut expr).each(|node| match node {
        NodeMut::Query(query) => {
            query.with.iter_mut().for_each(|cte| renumber(&mut cte.rel));
            query.locks.iter_mut().flat_map(|lock| &mut lock.of).for_each(renumber);
        }
        NodeMut::Table(table) => {
            renumber(&mut table.rel);
            if let Source::Cte(cte) = &mut table.source {
                renumber(cte);
            }
        }
        NodeMut::Expr(Expr { kind: Kind::Column(ColumnRef { rel, .. }) | Kind::WholeRow(rel), .. }) => renumber(rel),
        NodeMut::Expr(_) => {}
    });
    Form { names, expr }
}
