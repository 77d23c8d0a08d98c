//! What becomes of every table once one is sharded by a column, going by foreign keys, names and joins.

use std::collections::HashSet;

use itertools::{Itertools, chain};
use serde_json::json;

use super::source::{Database, Reference};
use super::ties::{Place, Ties, names_of_key};
use crate::error::Result;
use crate::placement::KeyKind;
use crate::placement::schema::Schema;
use crate::sql::quote;

/// Past this size a table is copied to every machine only for a foreign key, and with a warning.
pub const LARGE_COPY: i64 = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// By this column.
    Sharded(usize),
    Reference,
    Plain,
}

pub struct Design<'a> {
    database: &'a Database,
    /// By table.
    pub roles: Vec<Role>,
}

pub fn colocation(table: &str) -> String {
    let name = quote::literal(table);
    format!(
        "SELECT keyway.colocate_references({name}); -- only if a row always has the key of the rows that it points to"
    )
}

impl<'a> Design<'a> {
    /// `with_others` shards the tables that can have the same key too.
    pub fn new(database: &'a Database, ties: &Ties, key: usize, with_others: bool) -> Self {
        let mut design = Self { database, roles: vec![Role::Plain; database.tables.len()] };
        let mut found = vec![(database.focus, key)];
        while !found.is_empty() {
            found.drain(..).for_each(|(table, key)| design.roles[table] = Role::Sharded(key));
            found.extend(design.next_colocated(ties).filter(|_| with_others));
        }
        // A copy keeps a foreign key or a join on one machine, and makes every write go to all.
        let is_sharded = |table: usize| matches!(design.roles[table], Role::Sharded(_));
        let parents = design.links().filter(|link| is_sharded(link.0)).map(|link| link.2);
        let joined = ties.joins.iter().filter(|(own, _)| is_sharded(own.0)).map(|(_, other)| other.0);
        let joined =
            joined.filter(|table| !ties.written.contains(table) && database.tables[*table].bytes <= LARGE_COPY);
        let copies: Vec<usize> =
            chain(parents, joined).unique().filter_map(|table| design.copies_for(table)).flatten().collect();
        copies.into_iter().for_each(|table| design.roles[table] = Role::Reference);
        design
    }

    pub fn shards_others(&self) -> bool {
        self.roles.iter().filter(|role| matches!(role, Role::Sharded(_))).count() > 1
    }

    /// A reference table may point only to reference tables. So these are the table and all that it leads to, if all
    /// can be copied.
    fn copies_for(&self, table: usize) -> Option<Vec<usize>> {
        let (mut copies, mut done) = (vec![table], 0);
        while let Some(&at) = copies.get(done) {
            let own = &self.database.tables[at];
            if self.roles[at] != Role::Plain || !own.is_table || !own.is_copyable {
                return None;
            }
            let parents = own.references.iter().filter_map(|link| self.database.position(link.target));
            (copies, done) = (chain(copies, parents).unique().collect(), done + 1);
        }
        Some(copies)
    }

    /// Each foreign key, between its table and its target.
    fn links(&self) -> impl Iterator<Item = (usize, &'a Reference, usize)> + use<'a> {
        let database = self.database;
        database.tables.iter().enumerate().flat_map(move |(child, table)| {
            table.references.iter().filter_map(move |link| Some((child, link, database.position(link.target)?)))
        })
    }

    /// The plain tables that have a column which seems to hold the key, each with the one that has the most signs of it:
    /// a foreign key pairs it with a key, it is named like one, or the workload joins it with one.
    fn next_colocated(&self, ties: &Ties) -> impl Iterator<Item = Place> {
        let tables = &self.database.tables;
        let is_key = |(table, column): Place| self.roles[table] == Role::Sharded(column);
        let keys = self.roles.iter().zip(tables).filter_map(|(role, table)| match role {
            Role::Sharded(key) => Some((table, *key)),
            _ => None,
        });
        let kind = keys.clone().next().and_then(|(table, key)| table.columns[key].kind);
        let names: HashSet<String> = keys.flat_map(|(table, key)| names_of_key(table, key)).collect();
        let pairs = self
            .links()
            .flat_map(|(child, link, parent)| link.pairs.iter().map(move |pair| ((child, pair.0), (parent, pair.1))));
        let tied = |(own, other): (Place, Place)| is_key(other).then_some(own);
        let paired: HashSet<Place> = pairs.flat_map(|(a, b)| [(a, b), (b, a)]).filter_map(tied).collect();
        let joined: HashSet<Place> = ties.joins.iter().copied().filter_map(tied).collect();
        let plain = tables.iter().enumerate().filter(|(at, table)| table.is_table && self.roles[*at] == Role::Plain);
        plain.filter_map(move |(at, table)| {
            let signs = |column: usize| {
                let is_named = names_of_key(table, column).iter().any(|name| names.contains(name));
                3 * u8::from(paired.contains(&(at, column)))
                    + 2 * u8::from(is_named)
                    + 2 * u8::from(joined.contains(&(at, column)))
            };
            let alike = table.columns.iter().positions(|own| own.kind == kind && own.is_scalar);
            let (signs, column) = alike.map(|column| (signs(column), column)).rev().max_by_key(|own| own.0)?;
            (signs > 0).then_some((at, column))
        })
    }

    /// The foreign keys between sharded tables that leave out the target's key, as an ORM's do.
    fn is_keyless(&self, (child, link, parent): (usize, &Reference, usize)) -> bool {
        matches!((self.roles[child], self.roles[parent]), (Role::Sharded(_), Role::Sharded(key)) if link.pairs.iter().all(|pair| pair.1 != key))
    }

    /// `later` are the columns after the first of a compound key, and `starts` those of its ranges, if it has any.
    pub fn rules(&self, later: &[String], starts: Option<&[String]>) -> Vec<String> {
        let starts = starts.map(|starts| starts.iter().map(|own| quote::literal(own)).join(", "));
        let mut rules = Vec::new();
        for (at, table) in self.database.tables.iter().enumerate() {
            let name = quote::literal(&table.written);
            match self.roles[at] {
                Role::Sharded(key) => {
                    let key = quote::literal(&chain([&table.columns[key].written], later).join(", "));
                    rules.push(match &starts {
                        Some(starts) => format!("SELECT keyway.range_table({name}, {key}, ARRAY[{starts}]::text[]);"),
                        None => format!("SELECT keyway.shard_table({name}, {key});"),
                    });
                }
                Role::Reference => rules.push(format!("SELECT keyway.reference_table({name});")),
                Role::Plain => {}
            }
            if self.links().any(|link| link.0 == at && self.is_keyless(link)) {
                rules.push(colocation(&table.written));
            }
        }
        rules
    }

    /// For the planner. A type that Keyway can't hash passes for text, so that its equalities are followed too.
    pub fn schema(&self) -> Result<Schema> {
        let relations = self.database.tables.iter().zip(&self.roles).flat_map(|(table, role)| {
            let placement = match (role, &table.view) {
                (_, Some(definition)) => json!({"view": {"definition": definition}}),
                (&Role::Sharded(key), _) => {
                    json!({"sharded": {"key": [key], "scheme": {"kinds": [table.columns[key].kind.unwrap_or(KeyKind::Text)]}}})
                }
                (Role::Reference, _) => json!("reference"),
                (Role::Plain, _) => json!("plain"),
            };
            let columns = table.columns.iter().map(|column| {
                json!({"name": column.name, "type_oid": column.type_oid, "key_kind": column.kind.unwrap_or(KeyKind::Text)})
            });
            let columns: Vec<_> = columns.collect();
            let names = chain([[&table.schema, &table.name]], table.children.iter().map(|own| own.each_ref()));
            names.map(move |[schema, name]| {
                json!({"schema": schema, "name": name, "family": table.oid, "placement": placement, "columns": columns})
            })
        });
        let objects = serde_json::from_value(json!({"relations": relations.collect::<Vec<_>>()}))?;
        Ok(Schema::new(objects, self.database.definitions.clone()))
    }
}
