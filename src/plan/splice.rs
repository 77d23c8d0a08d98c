//! Adding a condition on each sharded table's key to the client's own text.

use std::collections::BTreeMap;

use super::ownership::shown_key_of;
use crate::placement::Scheme;
use crate::sql::columns::statement;
use crate::sql::print::{OWNED_SHARDS, Piece, Sql};
use crate::sql::quote;
use crate::sql::text::Text;
use crate::sql::tree::{Action, Query, Rels, Table, Write, Written};
use crate::sql::walk::Node;

/// From a table, its key's scheme and the SQL for each column of that key. Absent if the table needs none.
pub(super) type Condition<'a> = &'a dyn Fn(&Table, &Scheme, &dyn Fn(usize) -> String) -> Option<String>;

/// What to put before each token, and after the last. An upsert that `is_guarded` fails on a row that doesn't meet the condition.
/// Gives `None` for MERGE and TABLE, and if it `needs_all`, where a table's key has no name of its own.
pub(super) fn additions(
    text: &Text<'_>,
    rels: &Rels,
    query: &Query,
    needs_all: bool,
    condition: Condition<'_>,
    is_guarded: &dyn Fn(&Write) -> bool,
) -> Option<Vec<String>> {
    let mut scans: BTreeMap<usize, (&Table, Written)> = BTreeMap::new();
    for table in Node::Query(query).tables() {
        let written = table.named().and_then(|named| named.written).filter(|_| Node::Table(table).has_sharded());
        scans.extend(written.map(|written| (written.name, (table, written))));
    }
    let mut added = vec![String::new(); text.len() + 1];
    let filter = |added: &mut [String], from: usize, condition: &str| {
        let last =
            text.find(from, "returning").or_else(|| Some(text.step(statement(text, from).last()?))).unwrap_or(from);
        let filter = text.find(from, "where");
        filter.into_iter().for_each(|filter| added[filter + 1].insert(0, '('));
        added[last] += &format!("{} {condition} ", if filter.is_some() { ") AND" } else { "WHERE" });
    };
    for (table, Written { name, alias }) in scans.into_values() {
        let (key, (_, after_name)) = match shown_key_of(rels, table) {
            None if !needs_all => continue,
            key => (key?, text.qualified_name(name)?),
        };
        let qualifier = text.at(alias.unwrap_or(after_name - 1));
        let column = |part: usize| format!("{qualifier}.{}", quote::name(&rels.column(key.columns[part]).name));
        let mut end = alias.map_or(text.skip(after_name, &["*"]), |alias| alias + 1);
        (name < 2 || text.after(name - 2, "only (").is_none()).then_some(())?;
        let Some(condition) = condition(table, &key.scheme, &column) else { continue };
        match query.writes().find(|write| write.target.rel == table.rel).map(|write| (write, &write.action)) {
            Some((write, Action::Insert(_))) => {
                if let Some(update) = text.find(end, "do update").filter(|_| is_guarded(write)) {
                    filter(
                        &mut added,
                        update,
                        &format!("CASE WHEN {condition} THEN true ELSE keyway.reject_other_key() END"),
                    );
                }
            }
            Some((_, Action::Merge(_))) => return None,
            Some(_) => filter(&mut added, end, &condition),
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
    Some(added)
}

/// Skips foreign rows in a statement that can't be printed from its tree.
pub(super) fn restricted(text: &Text<'_>, rels: &Rels, query: &Query) -> Option<Sql> {
    let added =
        additions(text, rels, query, true, &|_, scheme, column| Some(scheme.test(OWNED_SHARDS, column)), &|_| false)?;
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
