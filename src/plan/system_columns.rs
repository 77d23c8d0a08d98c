//! `ctid` and `tableoid` mean something else on each machine. Some of their uses can be put in terms that don't.

use std::collections::HashMap;

use super::ownership::shard_of;
use crate::sql::tree::{Action, Body, Expr, Kind, Query, RelColumn, RelId, Rels, Table, Tree, Write};
use crate::sql::walk::{Node, NodeMut};

/// A shard and a `ctid` as text, whose fixed widths keep a shard's rows in their order.
const ROW_NAME: &str = "pg_catalog.concat(pg_catalog.lpad(CAST(? AS pg_catalog.text), 5, '0'), ' (', \
    pg_catalog.lpad(pg_catalog.split_part(pg_catalog.ltrim(CAST(? AS pg_catalog.text), '('), ',', 1), 10, '0'), ',', \
    pg_catalog.lpad(pg_catalog.split_part(CAST(? AS pg_catalog.text), ',', 2), 6, '0'))";

/// Lets the tree be planned for several machines, if all its uses of these columns can be.
pub(super) fn make_portable(tree: &mut Tree) {
    let (Tree { query, rels, local_column, .. }, mut shards) = (tree, HashMap::new());
    if local_column.is_none() {
        return;
    }
    for table in Node::Query(query).tables() {
        shards.extend(table.key().map(|key| (table.rel, shard_of(&key))));
    }
    let mut is_portable = true;
    Node::Query(query).walk(&mut |node| {
        let Node::Expr(expr) = node else { return true };
        is_portable &= !is_stored(expr, "tableoid", rels, query)
            && (!is_stored(expr, "ctid", rels, query)
                || query.has_writes() && shards.contains_key(&expr.rel().unwrap_or(0)));
        !matches!(&expr.kind, Kind::Template(parts) if names_table(parts) && expr.args[0].is_column())
    });
    if is_portable && !query.writes().any(|write| gives_out_ctid(write, query, rels)) {
        *local_column = None;
        name_rows(query, rels, &shards);
    }
}

/// Whether it stores or returns one, which would then show its shard.
fn gives_out_ctid(write: &Write, query: &Query, rels: &Rels) -> bool {
    fn carries(expr: &Expr, query: &Query, rels: &Rels) -> bool {
        Node::Expr(expr).any_expr(|own| {
            let Kind::Column(column) = own.kind else { return false };
            let table = Node::Query(query).tables().into_iter().find(|table| table.rel == column.rel);
            let item = table.and_then(|table| table.query()?.items().get(column.index));
            is_named(own, "ctid", rels) || item.is_some_and(|item| carries(item, query, rels))
        })
    }
    let stored: Vec<&Expr> = match &write.action {
        Action::Update(assignments) => assignments.iter().map(|own| &own.value).collect(),
        Action::Delete => Vec::new(),
        Action::Insert(_) | Action::Merge(_) => Node::Query(query).exprs(),
    };
    stored.into_iter().chain(&write.returning).any(|own| carries(own, query, rels))
}

/// Such a value travels as the table's name.
fn names_table(parts: &[String]) -> bool {
    matches!(parts, [cast, to] if cast == "CAST(" && [" AS regclass)", " AS pg_catalog . regclass)"].contains(&to.as_str()))
}

fn is_named(expr: &Expr, name: &str, rels: &Rels) -> bool {
    matches!(expr.kind, Kind::Column(column) if rels.column(column).name == name)
}

fn is_stored(expr: &Expr, name: &str, rels: &Rels, query: &Query) -> bool {
    is_named(expr, name, rels)
        && Node::Query(query).any_table(|own| Some(own.rel) == expr.rel() && own.named().is_some())
}

/// Whether a step would make a table's name of an OID that has come from another machine.
pub(super) fn names_gathered_table(query: &Query, rels: &Rels) -> bool {
    Node::Query(query).any_expr(|expr| match (&expr.kind, &expr.args[..]) {
        (Kind::Template(parts), [oid]) if names_table(parts) => {
            is_named(oid, "tableoid", rels) && !is_stored(oid, "tableoid", rels, query)
        }
        _ => false,
    })
}

/// Puts each row's shard before its `ctid`. Where a write looks rows up by that, it is taken apart again for a TID scan.
fn name_rows(query: &mut Query, rels: &mut Rels, shards: &HashMap<RelId, Expr>) {
    let shard_of_row =
        |expr: &Expr, rels: &Rels| shards.get(&expr.rel()?).filter(|_| is_named(expr, "ctid", rels)).cloned();
    let name = |node: NodeMut<'_>, rels: &Rels| {
        node.replace(&mut |own| Some(Expr::template(ROW_NAME, [shard_of_row(own, rels)?, own.clone(), own.clone()])))
    };
    let parts = |name: &Expr| {
        ["1) AS pg_catalog.int8", "2) AS pg_catalog.tid"].map(|rest| {
            Expr::template(
                &format!("CAST(pg_catalog.split_part(CAST(? AS pg_catalog.text), ' ', {rest})"),
                [name.clone()],
            )
        })
    };
    let mut lookups = Vec::new();
    if let Body::Write(write) = &mut query.body {
        let is_own = |expr: &Expr| expr.rel() == Some(write.target.rel) && is_named(expr, "ctid", rels);
        let is_lookup = |own: &mut Expr| {
            own.args.first().is_some_and(is_own)
                && (list_of(own).is_some()
                    || own.equated().iter().any(|(_, other)| other.is_column() && !is_own(other)))
        };
        lookups.extend(write.filter.extract_if(.., is_lookup));
    }
    name(NodeMut::Query(query), rels);
    for lookup in lookups {
        let Some(shard) = shard_of_row(&lookup.args[0], rels) else { continue };
        let own = [shard, lookup.args[0].clone()];
        let Some(mut list) = list_of(&lookup).cloned() else {
            let mut other = lookup.args[1].clone();
            name(NodeMut::Expr(&mut other), rels);
            query.add_filter(own.into_iter().zip(parts(&other)).map(|(own, other)| Expr::equals(own, other)));
            continue;
        };
        name(NodeMut::Query(&mut list), rels);
        let rel = rels.add("rows", vec![RelColumn::named("name")]);
        let list = Query::select_from(parts(&Expr::column(rel, 0)).into(), Table::derived(rel, list), vec![]);
        query.add_filter([Expr::new(Kind::InQuery(Box::new(list)), vec![Expr::new(Kind::Row, own.into())])]);
    }
}

/// The query of `IN (...)` or of `= ANY (ARRAY(...))`.
fn list_of(condition: &Expr) -> Option<&Query> {
    match (&condition.kind, &condition.args[..]) {
        (Kind::InQuery(list), _) => Some(list),
        (Kind::EqualsAny, [_, Expr { kind: Kind::Template(parts), args }]) if parts[0] == "ARRAY" => args[0].subquery(),
        _ => None,
    }
}
