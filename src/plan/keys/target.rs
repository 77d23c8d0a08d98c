//! The key in a write.

use crate::sql::tree::{Assignment, Body, ColumnRef, Expr, From, Insert, Kind, Query, RelId, ShardKey, Table};

/// The key of a write's target; for a view, the columns that show it.
pub fn target_key(table: &Table) -> Option<ShardKey> {
    let Some(view) = table.query() else { return table.key() };
    let select = view.select()?;
    let [From::Table(base)] = &select.from[..] else { return None };
    let key = target_key(base)?;
    let shown =
        key.columns.iter().map(|&column| select.items.iter().position(|item| item.kind == Kind::Column(column)));
    Some(ShardKey::new(table.rel, &shown.collect::<Option<Vec<_>>>()?, &key.scheme))
}

/// The table that a write's target is, or is a view of.
pub fn base_table(table: &Table) -> &Table {
    match table.query().and_then(Query::select).map(|select| &select.from[..]) {
        Some([From::Table(base)]) => base_table(base),
        _ => table,
    }
}

/// The columns of the key that the assignments may change, each with its new value. `excluded` is another rel whose
/// same column is no change.
pub fn key_changes<'a>(key: &ShardKey, set: &'a [Assignment], excluded: Option<RelId>) -> Vec<(ColumnRef, &'a Expr)> {
    let change = |&column: &ColumnRef| {
        let same = [column.rel].into_iter().chain(excluded);
        let keeps = |value: &Expr| same.clone().any(|rel| value.kind == Kind::Column(ColumnRef { rel, ..column }));
        set.iter().find(|own| own.columns.contains(&column.index) && !keeps(&own.value)).map(|own| (column, &own.value))
    };
    key.columns.iter().filter_map(change).collect()
}

/// The rows of an INSERT whose source is a bare VALUES list.
pub fn listed_rows(insert: &Insert) -> Option<&[Vec<Expr>]> {
    let source = &insert.source;
    let Body::Values(rows) = &source.body else { return None };
    (source.with.is_empty() && !source.is_limited()).then_some(rows)
}

/// Where an INSERT's source gives each column of the key. `OVERRIDING USER VALUE` may discard what it gives.
pub fn key_positions(insert: &Insert, key: &ShardKey) -> impl Iterator<Item = Option<usize>> {
    let position = |own: &ColumnRef| insert.columns.iter().position(|&column| column == own.index);
    key.columns.iter().map(move |own| position(own).filter(|_| !insert.overriding.contains("USER")))
}
