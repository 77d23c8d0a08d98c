//! What becomes of every table once one is sharded by a column, going by the foreign keys.

use itertools::{Itertools, chain};
use serde_json::json;

use super::source::{Database, Reference};
use crate::error::Result;
use crate::placement::KeyKind;
use crate::placement::schema::Schema;
use crate::sql::quote;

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

impl<'a> Design<'a> {
    /// `with_others` shards the tables that can have the same key too.
    pub fn new(database: &'a Database, key: usize, with_others: bool) -> Self {
        let mut design = Self { database, roles: vec![Role::Plain; database.tables.len()] };
        design.roles[database.focus] = Role::Sharded(key);
        while let Some((table, key)) = design.next_colocated().filter(|_| with_others) {
            design.roles[table] = Role::Sharded(key);
        }
        // A row's parent must be on its machine.
        let orphans = |design: &Self| {
            let mut links = design.links();
            links.find(|&(child, _, parent)| design.roles[child] != Role::Plain && design.roles[parent] == Role::Plain)
        };
        while let Some((_, _, parent)) = orphans(&design) {
            design.roles[parent] = Role::Reference;
        }
        design
    }

    /// Each foreign key, between its table and its target.
    fn links(&self) -> impl Iterator<Item = (usize, &'a Reference, usize)> + use<'a> {
        let database = self.database;
        database.tables.iter().enumerate().flat_map(move |(child, table)| {
            table.references.iter().filter_map(move |link| Some((child, link, database.position(link.target)?)))
        })
    }

    /// A table whose foreign key pairs one of its columns with a key; failing that, a child that has a
    /// column named like its parent's key.
    fn next_colocated(&self) -> Option<(usize, usize)> {
        let tables = &self.database.tables;
        let paired = self.links().find_map(|(child, link, parent)| match (self.roles[child], self.roles[parent]) {
            (Role::Sharded(key), Role::Plain) => {
                link.pairs.iter().find(|pair| pair.0 == key).map(|pair| (parent, pair.1))
            }
            (Role::Plain, Role::Sharded(key)) => {
                link.pairs.iter().find(|pair| pair.1 == key).map(|pair| (child, pair.0))
            }
            _ => None,
        });
        paired.or_else(|| {
            self.links().find_map(|(child, _, parent)| {
                let (Role::Plain, Role::Sharded(key)) = (self.roles[child], self.roles[parent]) else { return None };
                let key = Some(&tables[parent].columns[key]).filter(|key| !key.is_drawn)?;
                let alike =
                    tables[child].columns.iter().position(|own| own.name == key.name && own.kind == key.kind)?;
                Some((child, alike))
            })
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
                rules.push(format!(
                    "SELECT keyway.colocate_references({name}); -- only if a row always has the key of the rows that it points to"
                ));
            }
        }
        rules
    }

    /// The constraints that no machine could check alone, each with what to do.
    pub fn refused(&self) -> Vec<String> {
        let (tables, mut refused) = (&self.database.tables, Vec::new());
        for (table, role) in tables.iter().zip(&self.roles) {
            let Role::Sharded(key) = *role else { continue };
            let holds = |column: &usize| *column == key || table.columns[*column].is_drawn;
            let (name, column) = (&table.written, &table.columns[key].written);
            for unique in table.uniques.iter().filter(|unique| !unique.columns.iter().any(holds)) {
                refused.push(format!("{} on {name}: add {column} to it, or declare a global index", unique.name));
            }
        }
        for (child, link, parent) in self.links() {
            let Role::Sharded(key) = self.roles[parent] else { continue };
            let (target, column) = (&tables[parent].written, &tables[parent].columns[key].written);
            let advice = match self.roles[child] {
                Role::Sharded(own) if link.pairs.contains(&(own, key)) || self.is_keyless((child, link, parent)) => {
                    continue;
                }
                Role::Sharded(_) => format!("its rows may point to {target} on another machine; drop it"),
                _ => format!("give the table the {column} of {target} and shard it by that, or drop it"),
            };
            refused.push(format!("{} on {}: {advice}", link.name, tables[child].written));
        }
        refused
    }

    /// For the planner. A type that Keyway can't hash passes for text, so that its equalities are followed too.
    pub fn schema(&self) -> Result<Schema> {
        let relations = self.database.tables.iter().zip(&self.roles).map(|(table, role)| {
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
            json!({"schema": table.schema, "name": table.name, "family": table.oid, "placement": placement, "columns": columns})
        });
        let objects = serde_json::from_value(json!({"relations": relations.collect::<Vec<_>>()}))?;
        Ok(Schema::new(objects, self.database.definitions.clone()))
    }
}
