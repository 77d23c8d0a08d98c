//! What a statement or a step reads and locks, which decides when it must take its snapshot.

use crate::sql::quote;
use crate::sql::tree::{Expr, Query, Table};
use crate::sql::walk::Node;

#[derive(Clone, Debug, Default)]
pub struct Tables {
    /// Its result depends on a snapshot. That of an INSERT of given rows doesn't.
    pub reads: bool,
    /// A query that takes the read locks on the tables that it names, merely by being parsed.
    pub naming: Option<String>,
    /// The names of the tables whose existing rows it may lock, and so wait for.
    pub locks: Vec<String>,
}

impl Tables {
    pub(super) fn of(query: &Query) -> Self {
        let is_insert_target =
            |table: &Table| query.writes().any(|write| write.insert().is_some() && write.target.rel == table.rel);
        let (mut read, mut reads_in_code, mut names) = (Vec::new(), false, Vec::new());
        Node::Query(query).walk(&mut |node| match node {
            Node::Table(table) if table.named().is_some() => {
                read.extend((!is_insert_target(table)).then_some(table));
                false
            }
            _ => {
                let call = node.expr().and_then(Expr::call);
                reads_in_code |= call.is_some_and(|call| !call.facts.volatile && !call.facts.tables.is_empty());
                true
            }
        });
        let mut locked: Vec<&Table> = Node::Query(query).queries().into_iter().flat_map(Query::locked_tables).collect();
        locked.extend(query.writes().filter(|write| !write.only_adds()).map(|write| &write.target));
        let mut locks: Vec<String> = (locked.into_iter().flat_map(|table| Node::Table(table).tables()))
            .filter_map(|table| Some(table.relation()?.name.clone()))
            .collect();
        locks.sort_unstable();
        locks.dedup();
        for relation in read.iter().filter_map(|table| table.relation()) {
            names.push(format!("{} t{}", quote::qualified(&[&relation.schema, &relation.name]), names.len()));
        }
        let naming = (!names.is_empty()).then(|| format!("SELECT FROM {}", names.join(", ")));
        Self { reads: reads_in_code || !read.is_empty(), naming, locks }
    }
}
