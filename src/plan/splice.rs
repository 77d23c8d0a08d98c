//! Skips foreign rows in a statement that can't be printed from its tree, by adding to the client's own text.

use std::collections::BTreeMap;

use super::ownership::shown_key_of;
use crate::sql::print::{OWNED_SHARDS, Piece, Sql};
use crate::sql::quote;
use crate::sql::text::Text;
use crate::sql::tree::{Action, Query, Rels, Table, Written};
use crate::sql::walk::Node;

/// Gives `None` for a MERGE, and where a table's key has no name of its own.
pub(super) fn restricted(text: &Text<'_>, rels: &Rels, query: &Query) -> Option<Sql> {
    let mut scans: BTreeMap<usize, (&Table, Written)> = BTreeMap::new();
    for table in Node::Query(query).tables() {
        let written = table.named().and_then(|named| named.written).filter(|_| Node::Table(table).has_sharded());
        scans.extend(written.map(|written| (written.name, (table, written))));
    }
    // What to put before each token, and after the last.
    let mut added = vec![String::new(); text.len() + 1];
    for (table, Written { name, alias }) in scans.into_values() {
        let (key, (_, after_name)) = (shown_key_of(rels, table)?, text.qualified_name(name)?);
        let qualifier = text.at(alias.unwrap_or(after_name - 1));
        let column = |part: usize| format!("{qualifier}.{}", quote::name(&rels.column(key.columns[part]).name));
        let mut end = alias.map_or(after_name, |alias| alias + 1);
        let condition = key.scheme.test(OWNED_SHARDS, column);
        match query.write().filter(|write| write.target.rel == table.rel).map(|write| &write.action) {
            Some(Action::Insert(_)) => {}
            Some(Action::Merge(_)) => return None,
            Some(_) => {
                let last = text.find(end, "returning").unwrap_or(text.len());
                let filter = text.find(end, "where");
                filter.into_iter().for_each(|filter| added[filter + 1].insert(0, '('));
                added[last] += &format!("{} {condition} ", if filter.is_some() { ") AND" } else { "WHERE" });
            }
            None if text.is(end, "(") || text.follows(name, &["table"]) => return None,
            None => {
                if let Some(method) = text.after(end, "tablesample") {
                    end = text.step(text.qualified_name(method)?.1);
                    end = text.after(end, "repeatable").map_or(end, |seed| text.step(seed));
                }
                added[name - usize::from(text.follows(name, &["only"]))].push('(');
                added[end].insert_str(0, &format!("JOIN (SELECT) AS \"owned#{name}\" ON {condition}) "));
            }
        }
    }
    let mut sql = Sql::default();
    for (at, before) in added.iter().enumerate() {
        sql.push(before);
        match text.at(at).strip_prefix('$').and_then(|number| number.parse::<usize>().ok()) {
            Some(number) => sql.0.push(Piece::Parameter(number.wrapping_sub(1))),
            None => sql.push(text.at(at)),
        }
        sql.push(" ");
    }
    Some(sql)
}
