//! A function that is one query is bound as that query, like a view with arguments.

use itertools::Itertools;

use super::scope::{Scope, Visible};
use super::{Binder, Bound};
use crate::placement::schema::{Argument, Function};
use crate::sql::constant::Origin;
use crate::sql::lex::Kind as Lexed;
use crate::sql::names::{Names, own_path};
use crate::sql::session::replace;
use crate::sql::text::Text;
use crate::sql::tree::{Expr, Kind, Select};
use crate::sql::walk::{Node, NodeMut};

/// A function may call itself.
const MAX_DEPTH: usize = 8;

/// The one query in a body, with a cast around each `$n`.
fn query_of(body: &str, types: &[String]) -> Option<String> {
    let text = Text::new(body, true);
    let start = text.skip(0, &["begin atomic"]);
    let end = text.find(start, ";").unwrap_or(text.len());
    (end == text.len() || start > 0 && end + 2 == text.len()).then_some(())?;
    let text = Text::new(text.slice(start..end), true);
    let cast = |at: usize| {
        let own = types.get(text.at(at)[1..].parse::<usize>().ok()?.checked_sub(1)?)?;
        Some((at..at + 1, format!("CAST({} AS {own})", text.at(at))))
    };
    let casts = (0..text.len()).filter(|&at| text.kind(at) == Some(Lexed::Parameter)).map(cast);
    let verb = text.is(0, "return").then(|| Some((0..1, "SELECT".to_owned())));
    Some(replace(&text, casts.chain(verb).collect::<Option<_>>()?))
}

/// With the caller's columns in their place, such an aggregate would belong to the caller's query.
fn aggregates_arguments(expr: &Expr) -> bool {
    let is_parameter =
        |own: &Expr| matches!(&own.kind, Kind::Constant(own) if matches!(own.origin, Origin::Parameter(_)));
    expr.call().is_some_and(|own| own.facts.aggregate)
        && Node::Expr(expr).is_closed()
        && Node::Expr(expr).any_expr(is_parameter)
}

impl Binder<'_> {
    /// The rows of a call, if it needs a key and its function can be written out. `gives_set` says which kind may be.
    pub(super) fn inlined(&mut self, call: &Expr, gives_set: bool) -> Option<Bound> {
        let keyed = call.call()?.keyed.as_ref().filter(|_| self.shared.inlines && self.view_depth < MAX_DEPTH)?;
        let fits = |own: &&Function| {
            own.source.is_none() || (own.routine.arity.0..=own.routine.arity.1).contains(&call.args.len())
        };
        let function = self.names.functions(&keyed.name).into_iter().filter(fits).exactly_one().ok()?;
        let (routine, query) = (&function.routine, function.routine.query.as_ref()?);
        let place = |(at, own): (usize, &Argument)| {
            let by_name = keyed.labels.iter().position(|label| label.as_ref() == Some(&own.name));
            call.args.get(by_name.or_else(|| (keyed.labels.get(at) == Some(&None)).then_some(at))?)
        };
        let arguments: Vec<&Expr> = routine.arguments.iter().enumerate().map(place).collect::<Option<_>>()?;
        // Each is evaluated wherever the query uses it.
        let is_plain = |part: &Expr| {
            part.subquery().is_none()
                && part.call().is_none_or(|own| {
                    !(own.facts.volatile || own.facts.aggregate || own.facts.returns_set) && own.partition.is_none()
                })
        };
        let is_scalar = !function.returns_set && query.results.len() == 1 && !query.gives_rows;
        let may_stand_in = (gives_set && function.returns_set || is_scalar)
            && !(function.volatile && self.shared.may_write)
            && arguments.iter().all(|own| !Node::Expr(own).any_expr(|part| !is_plain(part)));
        may_stand_in.then_some(())?;

        let path = own_path(function);
        let names = Names { path: path.as_deref().unwrap_or(self.names.path), ..self.names };
        let casts =
            query.arguments.iter().zip(1..).map(|(own, number)| format!("CAST(${number} AS {own})")).collect_vec();
        let typed = self
            .stored_query(
                &format!("SELECT {}", casts.iter().map(String::as_str).chain(["NULL"]).join(", ")),
                names,
                Scope::default(),
            )
            .ok()?;
        let columns =
            routine.arguments.iter().map(|own| own.name.clone()).zip(typed.query.items().to_vec()).collect_vec();
        let tables = vec![Visible { name: function.name.clone(), columns: columns.clone(), ..Visible::default() }];
        let results = query.results.iter().zip(1..).map(|(own, number)| format!("CAST(result.c{number} AS {own})"));
        let strict =
            casts.iter().filter(|_| query.is_strict).map(|own| format!(" AND pg_catalog.num_nulls({own}) = 0"));
        let sql = format!(
            "SELECT {} FROM ({}\n) result (c{}) WHERE true{}{}",
            results.format(", "),
            query_of(&query.body, &query.arguments)?,
            (1..=query.results.len()).format(", c"),
            strict.format(""),
            if is_scalar { " LIMIT 1" } else { "" },
        );
        let mut bound = self.stored_query(&sql, names, Scope { tables, columns, ..Scope::default() }).ok()?;
        let (node, inner) = (Node::Query(&bound.query), bound.query.tables().next()?.query()?);
        // A query of one column may give the whole row.
        let is_whole_row = query.gives_rows && inner.items().iter().any(|own| !own.is_column() && inner.width() == 1);
        let acts = node.is_volatile() || node.has_locks() || node.queries().iter().any(|own| own.write().is_some());
        let has_columns = arguments.iter().any(|own| !Node::Expr(own).is_closed());
        (!(has_columns && node.any_expr(aggregates_arguments))).then_some(())?;
        (!acts && !is_whole_row && inner.width() == query.results.len()).then_some(())?;
        NodeMut::Query(&mut bound.query).replace(&mut |expr| match &expr.kind {
            Kind::Constant(own) if let Origin::Parameter(at) = own.origin => arguments.get(at).map(|&own| own.clone()),
            _ => None,
        });
        self.shared.has_inlined = true;
        if is_scalar && gives_set {
            // It gives one row, even where its query gives none.
            let items = vec![Expr::leaf(Kind::Subquery(Box::new(bound.query)))];
            bound.query = Select { items, ..Default::default() }.into_query();
        }
        Some(bound)
    }
}
