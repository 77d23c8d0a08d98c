//! A SELECT in two parts: what the machines do, and what finishes it.

use std::mem::take;

use crate::sql::tree::{Expr, Query, RelId, Select};

/// `finish` reads `pushed`'s columns as those of one rel. `split::cut` gives it its FROM.
pub(super) struct Halves {
    pub pushed: Query,
    pub finish: Query,
}

pub(super) type Way<'a> = &'a dyn Fn(&mut Pushed) -> Option<Halves>;

/// The select list of the pushed half, as it is built up.
pub(super) struct Pushed {
    pub step: usize,
    pub rel: RelId,
    pub items: Vec<Expr>,
}

impl Pushed {
    pub fn position(&mut self, expr: &Expr) -> usize {
        self.items.iter().position(|item| item == expr).unwrap_or_else(|| {
            self.items.push(expr.clone());
            self.items.len() - 1
        })
    }

    /// The column in which the finishing half finds the expression.
    pub fn column(&mut self, expr: &Expr) -> Expr {
        Expr::column(self.rel, self.position(expr))
    }
}

/// Moves FROM, WHERE and the locks to a query of their own.
pub(super) fn take_rows(query: &mut Query) -> Option<Query> {
    let select = query.select_mut()?;
    let rows = Select { from: take(&mut select.from), filter: take(&mut select.filter), ..Select::default() };
    Some(Query { locks: take(&mut query.locks), ..rows.into_query() })
}
