//! What follows from an OR, whichever of its branches holds.

use crate::sql::tree::{Expr, From, Kind, Query, RelId};
use crate::sql::walk::{Node, NodeMut};

/// The conjuncts of each branch; nothing unless it is an OR.
fn branches(condition: &Expr) -> Vec<Vec<Expr>> {
    let branches = condition.args.iter().filter(|_| condition.kind == Kind::Or);
    branches.map(|branch| branch.clone().into_conjuncts()).collect()
}

fn of_branches(branches: Vec<Vec<Expr>>) -> Option<Expr> {
    let all = |mut own: Vec<Expr>| if own.len() > 1 { Some(Expr::new(Kind::And, own)) } else { own.pop() };
    let branches: Vec<Expr> = branches.into_iter().map(all).collect::<Option<_>>()?;
    (!branches.is_empty()).then(|| Expr::new(Kind::Or, branches))
}

/// Whether testing it once more, or once less, changes nothing.
fn is_repeatable(conjunct: &Expr) -> bool {
    let node = Node::Expr(conjunct);
    !node.is_volatile() && !node.any_expr(|part| part.subquery().is_some())
}

/// Turns `(a AND b) OR (a AND c)` into `a AND (b OR c)`, since `a` may be what joins two tables.
pub(super) fn factor(query: &mut Query) {
    fn in_joins(from: &mut From) {
        if let From::Join(join) = from {
            join.on = join.on.drain(..).flat_map(factored).collect();
            [&mut join.left, &mut join.right].into_iter().for_each(in_joins);
        }
    }
    NodeMut::Query(query).each_query(|query| {
        if let Some(select) = query.select_mut() {
            select.filter = select.filter.drain(..).flat_map(factored).collect();
            select.from.iter_mut().for_each(in_joins);
        }
    });
}

fn factored(condition: Expr) -> Vec<Expr> {
    let mut branches = branches(&condition);
    let is_common = |own: &&Expr| is_repeatable(own) && branches.iter().all(|branch| branch.contains(own));
    let mut common: Vec<Expr> = branches.first().into_iter().flatten().filter(is_common).cloned().collect();
    branches.iter_mut().for_each(|branch| branch.retain(|own| !common.contains(own)));
    match of_branches(branches) {
        Some(rest) if !common.is_empty() => common.push(rest),
        // A branch that has nothing else makes the others needless, but Postgres still checks the right to read them.
        _ => common.push(condition),
    }
    common
}

/// A condition on one table alone, if each branch has one.
pub(super) fn implied_for(condition: &Expr, rel: RelId) -> Option<Expr> {
    let mut branches = branches(condition);
    let is_own = |own: &Expr| is_repeatable(own) && Node::Expr(own).free_rels().into_iter().eq([rel]);
    branches.iter_mut().for_each(|branch| branch.retain(is_own));
    of_branches(branches).filter(|implied| Node::Expr(implied).free_rels() != Node::Expr(condition).free_rels())
}
