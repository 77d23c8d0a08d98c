//! The types that a plan for several machines counts on. DDL may change them while its steps wait for their locks.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::json;

use crate::placement::schema::Schema;
use crate::sql::quote;
use crate::sql::tree::{Kind, Query};
use crate::sql::walk::Node;

#[derive(Debug)]
pub struct ColumnTypes {
    /// A query that locks their tables, merely by being parsed.
    naming: String,
    /// In the form of `keyway.check_column_types`.
    pub known: String,
}

impl ColumnTypes {
    /// Fails if they have changed since that version of the schema. Its work is done when it is planned, which Postgres does again
    /// after DDL on the tables. The unused CTE locks those, and needs no rights on them.
    pub fn check(&self, version: i64) -> String {
        format!(
            "WITH named AS ({}) SELECT keyway.keeps_column_types({version}, {})",
            self.naming,
            quote::literal(&self.known)
        )
    }

    /// Of the columns that it uses in the tables that it names. Postgres changes none that a view uses.
    pub(super) fn of(query: &Query, schema: &Schema) -> Self {
        let (node, mut names, mut known) = (Node::Query(query), BTreeSet::new(), BTreeSet::new());
        let (mut columns, mut whole) = (BTreeSet::new(), BTreeSet::from_iter(query.writes().map(|own| own.target.rel)));
        for expr in node.exprs() {
            match expr.kind {
                Kind::Column(column) => _ = columns.insert((column.rel, column.index)),
                Kind::WholeRow(rel) => _ = whole.insert(rel),
                _ => {}
            }
        }
        for table in node.tables().into_iter().filter(|own| own.named().is_some_and(|own| own.written.is_some())) {
            let Some(relation) = table.relation().filter(|own| own.schema != "pg_temp") else { continue };
            let name = quote::qualified(&[&relation.schema, &relation.name]);
            for (index, column) in relation.columns.iter().enumerate() {
                if whole.contains(&table.rel) || columns.contains(&(table.rel, index)) {
                    let type_name = schema.type_of(column.type_oid).map(|own| &own.name);
                    known.insert(json!([name, column.name, type_name, column.collation]).to_string());
                }
            }
            names.insert(name);
        }
        let from = names.iter().enumerate().map(|(at, name)| format!("{name} t{at}")).join(", ");
        let naming = if from.is_empty() { "SELECT".to_owned() } else { format!("SELECT FROM {from}") };
        Self { naming, known: format!("[{}]", known.iter().join(",")) }
    }
}
