//! INSERT into a sharded table, with each row sent to its own machine.

use std::sync::Arc;

use super::{Planner, Trust, as_key, cannot, moved_columns, write_of};
use crate::error::{Error, Result};
use crate::placement::schema::{Generated, Relation};
use crate::plan::keys::{key_changes, listed_rows};
use crate::plan::steps::{InsertRow, InsertRows, Purpose, Routing, StepSql};
use crate::plan::{Keys, Place};
use crate::sql::constant::Origin;
use crate::sql::names::Facts;
use crate::sql::print::Printer;
use crate::sql::quote;
use crate::sql::tree::{Action, Body, Call, ColumnRef, Expr, Insert, Kind, Query, ShardKey, Sort};

/// SQL for what a column gets when it is given no value.
pub fn default_sql(table: &Relation, column: usize) -> String {
    let column = &table.columns[column];
    match (&column.default, column.generated) {
        (Some(default), _) => default.clone(),
        (None, Some(_)) => {
            let name = quote::qualified(&[&table.schema, &table.name]);
            format!("keyway.next_identity({}, {})", quote::literal(&name), quote::literal(&column.name))
        }
        (None, None) => "NULL".to_owned(),
    }
}

pub(super) fn default_of(table: &Relation, column: usize) -> Expr {
    let sql = default_sql(table, column);
    if sql == "NULL" {
        return Expr::of(Origin::Null);
    }
    let facts = Facts { volatile: true, ..Facts::default() };
    let call = Call { facts, template: vec![format!("({sql})")], ..Call::default() };
    Expr::leaf(Kind::Call(Box::new(call)))
}

/// A sorted source gets its serial values in that order, and SQLAlchemy matches rows to objects by it. So they
/// are drawn before the rows part. Adds those columns to the INSERT, and gives their values.
fn number_in_order(insert: &mut Insert, table: &Relation) -> Vec<Expr> {
    let mut values = Vec::new();
    for (index, column) in table.columns.iter().enumerate().filter(|_| !insert.source.order_by.is_empty()) {
        let is_identity = column.generated.is_some_and(|kind| kind != Generated::Expression);
        let is_serial = column.default.as_ref().is_some_and(|default| default.contains("nextval("));
        if (is_identity || is_serial) && !insert.columns.contains(&index) {
            insert.columns.push(index);
            values.push(default_of(table, index));
            if is_identity {
                insert.overriding = " OVERRIDING SYSTEM VALUE";
            }
        }
    }
    values
}

fn insert_of(query: &mut Query) -> Result<&mut Insert> {
    match &mut write_of(query)?.action {
        Action::Insert(insert) => Ok(insert),
        _ => Err(Error::internal("an INSERT was expected")),
    }
}

impl Planner {
    pub(super) fn insert(&mut self, mut query: Query, key: &ShardKey) -> Result<usize> {
        let target = write_of(&mut query)?.target.clone();
        let insert = insert_of(&mut query)?;
        if insert.conflict.as_ref().is_some_and(|own| !key_changes(key, &own.set, Some(own.excluded)).is_empty()) {
            return Err(Error::refusal("ON CONFLICT can't move a row to another machine", "Use a separate UPDATE."));
        }
        let (is_listed, mut positions, mut added) = (listed_rows(insert).is_some(), Vec::new(), Vec::new());
        for &ColumnRef { index, .. } in &key.columns {
            let position = insert.columns.iter().position(|&column| column == index).unwrap_or(insert.columns.len());
            let is_given = position < insert.columns.len();
            let is_default = |row: &Vec<Expr>| row.get(position).is_none_or(|value| value.kind == Kind::Default);
            let defaults = !is_given || listed_rows(insert).is_some_and(|rows| rows.iter().any(is_default));
            let table =
                target.relation().filter(|_| !insert.overriding.contains("USER") && (target.is_sharded() || !defaults));
            let table =
                table.ok_or_else(|| cannot("an INSERT with OVERRIDING USER VALUE, or into a view without its key,"))?;
            // The key's default is evaluated first, and then given as a value.
            let default = default_of(table, index);
            if defaults && table.columns[index].generated.is_some() {
                insert.overriding = " OVERRIDING SYSTEM VALUE";
            }
            insert.columns.extend((!is_given).then_some(index));
            match &mut insert.source.body {
                Body::Values(rows) if is_listed => {
                    for row in rows.iter_mut().filter(|row| is_default(row)) {
                        row.splice(position..row.len().min(position + 1), [default.clone()]);
                    }
                }
                _ => added.extend((!is_given).then_some(default)),
            }
            positions.push(position);
        }
        if is_listed {
            return self.insert_rows(query, key, &positions);
        }
        if let Some(table) = target.relation().filter(|_| target.is_sharded()) {
            added.extend(number_in_order(insert, table));
        }
        let (width, given) = (insert.source.width(), insert.source.items().to_vec());
        let table = self.subquery_table(insert.source.take());
        let mut values = moved_columns(&given, table.rel, width);
        values.extend(added);
        for (&position, &kind) in positions.iter().zip(&key.scheme.kinds) {
            values[position] = as_key(values[position].clone(), kind);
        }
        let step = self.step_for(Query::select_from(values.clone(), table, vec![]))?;
        let (source, routing) = self.rows_to_store(step, &values, key, positions);
        insert.source = source;
        self.routed_write(query, routing)
    }

    /// The source for an INSERT of a step's rows, which have their key in `columns`.
    pub(super) fn rows_to_store(
        &mut self,
        step: usize,
        values: &[Expr],
        key: &ShardKey,
        columns: Vec<usize>,
    ) -> (Query, Routing) {
        let (input, scheme) = (self.input(step, values.len()), Arc::clone(&key.scheme));
        let routing = Routing { step, rel: input.rel, columns, scheme, prunes: true, purpose: Purpose::Storing };
        (Query::select_from(moved_columns(values, input.rel, values.len()), input, vec![]), routing)
    }

    fn insert_rows(&mut self, mut query: Query, key: &ShardKey, positions: &[usize]) -> Result<usize> {
        let (trusts, mut computed_by) = (self.terms.trust == Trust::Constants, Vec::new());
        for (&position, &kind) in positions.iter().zip(&key.scheme.kinds) {
            let mut computed = Vec::new();
            if let Body::Values(rows) = &mut insert_of(&mut query)?.source.body {
                for value in rows.iter_mut().map(|row| &mut row[position]) {
                    match value.constant().filter(|_| trusts) {
                        Some(constant) => self.trusted.push((kind, constant)),
                        None => {
                            let expr = std::mem::replace(value, Expr::leaf(Kind::Default));
                            computed.push(vec![as_key(expr, kind), Expr::sql(computed.len().to_string())]);
                        }
                    }
                }
            }
            computed_by.push((!computed.is_empty()).then(|| self.compute_keys(computed)).transpose()?);
        }
        self.gather_all(&mut query)?;
        let write = write_of(&mut query)?;
        let Action::Insert(insert) = &write.action else { return Err(Error::internal("an INSERT was expected")) };
        let returns_key = insert.conflict.is_some() && !write.returning.is_empty();
        let mut with_key = write.clone();
        let returned = key.parts().map(|(column, kind)| as_key(Expr::leaf(Kind::Column(column)), kind));
        with_key.returning.extend(returned.filter(|_| returns_key));
        let mut out = Printer::new(&self.rels);
        let head = out.insert_head(write, insert).text("VALUES ").take();
        let (tail, scheme) = (out.insert_tail(&with_key, insert).take(), Arc::clone(&key.scheme));
        let row = |values: &Vec<Expr>| {
            let (key, mut pieces) = (Vec::from_iter(positions.iter().map(|&at| values[at].constant())), Vec::new());
            for (at, value) in values.iter().enumerate() {
                out.text(if at == 0 { "(" } else { ", " });
                match positions.iter().position(|&own| own == at).filter(|&part| key[part].is_none()) {
                    Some(part) => pieces.push((out.take(), Some(part))),
                    None => _ = out.expr(value),
                }
            }
            pieces.push((out.text(")").take(), None));
            InsertRow { key, pieces }
        };
        let rows = InsertRows::Printed(listed_rows(insert).unwrap_or_default().iter().map(row).collect());
        let step = self.add_step_as(&query, StepSql::Rows { head, rows, tail, scheme, computed_by, returns_key });
        self.steps[step].place = Place::Owners(Keys::All);
        Ok(step)
    }

    /// `rows` are pairs of a key and its number.
    fn compute_keys(&mut self, rows: Vec<Vec<Expr>>) -> Result<usize> {
        let table = self.subquery_table(Query::new(Body::Values(rows)));
        let [key, number] = [0, 1].map(|index| Expr::column(table.rel, index));
        self.step_for(Query { order_by: vec![Sort::ascending(number)], ..Query::select_from(vec![key], table, vec![]) })
    }
}
