//! The aggregates whose result can be put together from each machine's own.

use crate::sql::names::Facts;
use crate::sql::tree::{Call, Expr, Kind, Query};
use crate::sql::walk::Node;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Decomposable {
    Count,
    Sum,
    Avg,
    Extreme {
        greatest: bool,
    },
    /// Applying it again to the partial results gives the whole.
    Bitwise,
}

pub fn decomposable(expr: &Expr) -> Option<Decomposable> {
    let call = expr.call().filter(|call| expr.is_aggregate() && !call.ordered)?;
    Some(match call.name.as_str() {
        // Extensions add their own types to these two, with the same meaning.
        "min" => Decomposable::Extreme { greatest: false },
        "max" => Decomposable::Extreme { greatest: true },
        _ if !call.facts.builtin || call.distinct => return None,
        "bool_and" | "every" => Decomposable::Extreme { greatest: false },
        "bool_or" => Decomposable::Extreme { greatest: true },
        "count" => Decomposable::Count,
        "sum" => Decomposable::Sum,
        // Its argument is evaluated twice, for the sum and for the count.
        "avg" if !Node::Expr(expr).is_volatile() => Decomposable::Avg,
        "bit_and" | "bit_or" | "bit_xor" => Decomposable::Bitwise,
        _ => return None,
    })
}

/// A call of a built-in aggregate.
pub fn aggregate(name: &str, argument: Expr, filter: Option<Expr>) -> Expr {
    let template = match filter {
        Some(_) => vec![format!("{name}("), ") FILTER (WHERE ".to_owned(), ")".to_owned()],
        None => vec![format!("{name}("), ")".to_owned()],
    };
    let call = Call {
        name: name.to_owned(),
        facts: Facts { aggregate: true, builtin: true, ..Facts::default() },
        template,
        arguments: 1,
        filter: filter.as_ref().map(|_| 1),
        ..Call::default()
    };
    Expr::new(Kind::Call(Box::new(call)), [argument].into_iter().chain(filter).collect())
}

/// The sum and the count behind an average.
pub fn sum_and_count(average: &Expr) -> Option<[Expr; 2]> {
    let (argument, filter) = (average.args.first()?, average.call()?.filter.map(|at| average.args[at].clone()));
    // Times 1, a `real` becomes the `double precision` that `avg` adds in; other types keep their value.
    // The branch only lends its type: Postgres drops it, so no row pays for a multiplication.
    let widened = Expr::template("CASE WHEN false THEN (?) * 1 ELSE ? END", [argument.clone(), argument.clone()]);
    Some([aggregate("sum", widened, filter.clone()), aggregate("count", argument.clone(), filter)])
}

/// How many rows a machine must give for the query's LIMIT and OFFSET; `None` for all.
/// What is wrong with either value is left for the last stage to report.
pub fn rows_needed(query: &Query) -> Option<Expr> {
    let is_fixed = |expr: &Expr| {
        let node = Node::Expr(expr);
        !node.is_volatile() && !node.any_expr(|part| part.subquery().is_some())
    };
    let limit = query.limit.clone().filter(is_fixed)?;
    let Some(offset) = query.offset.clone() else { return Some(limit) };
    let sum = "LEAST(CAST(CAST(? AS int8) AS numeric) + GREATEST(CAST(? AS int8), 0), 9223372036854775807)";
    is_fixed(&offset).then(|| Expr::template(sum, [limit, offset]))
}
