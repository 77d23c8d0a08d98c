//! The rules that `import` and `reshard` are given, put in an order that works.
//!
//! They run while the tables are empty, so nothing in them may read or write rows, or commit.

use itertools::{Itertools, chain};

use crate::error::{Error, Result, code};
use crate::sql::columns::items;
use crate::sql::lex::Kind;
use crate::sql::shape;
use crate::sql::text::Text;

const ON_INDEXES: &[&str] = &["create index", "create unique index", "drop index"];
const ON_CONSTRAINTS: &[&str] = &[
    "add constraint",
    "add primary key",
    "add unique",
    "add foreign key",
    "add check",
    "add exclude using",
    "add exclude (",
    "drop constraint",
    "validate constraint",
];
const ON_COLUMNS: &[&str] = &["set not null", "drop not null", "set default", "drop default", "drop identity"];

/// The other functions add to a rule that one of these has declared.
const PLACING: &[&str] = &["shard_table", "range_table", "reference_table", "plain_table"];
/// These look at the table as its rule has made it.
const LATE: &[&str] = &["split_range", "salt_key"];

#[derive(Default)]
pub struct Rules {
    /// DDL that makes way for the rules: what is written before them, and all up to the last that drops something.
    pub before: Vec<String>,
    calls: Vec<Call>,
    pub after: Vec<String>,
    pub has_ddl: bool,
}

struct Call {
    function: String,
    table: Option<String>,
    sql: String,
}

impl Call {
    fn at(text: &Text<'_>, at: usize) -> Option<Self> {
        let (mut name, open) = text.qualified_name(at)?;
        let named = items(text, open)
            .find(|&at| text.is(at, "name"))
            .and_then(|at| (at..at + 4).find_map(|at| text.string(at)));
        let function = name.pop()?;
        let table = text.string(open + 1).or(named).filter(|_| function != "route_function");
        Some(Self { function, table, sql: text.slice(at..text.step(open)).to_owned() })
    }

    fn is_any(&self, functions: &[&str]) -> bool {
        functions.contains(&&*self.function)
    }
}

/// One statement, since a foreign key may hold only once all of its tables have changed.
fn together<'a>(calls: impl Iterator<Item = &'a Call>) -> Option<String> {
    Some(calls.map(|call| &call.sql).join(", ")).filter(|list| !list.is_empty()).map(|list| format!("SELECT {list}"))
}

impl Rules {
    pub fn parse(script: &str) -> Result<Self> {
        let mut rules = Self::default();
        for sql in shape::statements(script.as_bytes(), true).into_iter().map(|range| &script[range]) {
            let text = Text::new(sql, true);
            if !is_allowed(&text) {
                return Err(Error::refusal(
                    format!("this can't be part of the rules: {sql}"),
                    "They may call keyway's functions with constants, and add or drop constraints, indexes and defaults. \
                     End each statement with a semicolon, and run all else before or afterwards.",
                ));
            } else if text.is(0, "select") {
                rules.calls.extend(items(&text, 0).filter_map(|at| Call::at(&text, at)));
                continue;
            }
            rules.has_ddl = true;
            rules.after.push(text.slice(0..text.len()).to_owned());
            if rules.calls.is_empty() || text.mentions("drop") {
                rules.before.append(&mut rules.after);
            }
        }
        rules.calls.sort_by_key(|call| !call.is_any(PLACING));
        rules.after.splice(..0, together(rules.calls.iter().filter(|call| call.is_any(LATE))));
        Ok(rules)
    }

    /// A file's order means nothing, so no rule in it may undo another.
    pub fn of_file(script: &str) -> Result<Self> {
        let rules = Self::parse(script)?;
        let placing = rules.calls.iter().filter(|call| call.is_any(PLACING)).unique_by(|call| &call.sql);
        let name = |table: &str| {
            let mut parts = Text::new(table, true).qualified_name(0).unwrap_or_default().0;
            parts.splice(..0, (parts.len() == 1).then(|| "public".to_owned()));
            parts
        };
        let fault = match placing.filter_map(|call| call.table.as_ref()).duplicates_by(|table| name(table)).next() {
            Some(table) => format!("table {table} has two rules"),
            None if rules.tables().is_empty() => "it has no rule for a table".to_owned(),
            None => return Ok(rules),
        };
        Err(Error::new(code::INVALID_PARAMETER, fault)
            .hint("Give each table one, as in SELECT keyway.shard_table('orders', 'user_id');"))
    }

    /// As they are written.
    pub fn tables(&self) -> Vec<String> {
        self.calls.iter().filter_map(|call| call.table.clone()).unique().collect()
    }

    fn early_calls(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(|call| !call.is_any(LATE))
    }

    /// For tables that don't exist yet, where each can succeed or fail by itself.
    pub(super) fn declarations(&self) -> Vec<String> {
        self.early_calls().map(|call| format!("SELECT {}", call.sql)).collect()
    }

    /// All of it, for tables that exist.
    pub(super) fn script(&self) -> String {
        let calls = together(self.early_calls());
        chain!(&self.before, &calls, &self.after).join("; ")
    }
}

fn is_allowed(text: &Text<'_>) -> bool {
    if text.is(0, "select") {
        return text.len() == 1 || items(text, 0).all(|at| is_rule_call(text, at));
    }
    let Some(table) = text.after(0, "alter table") else { return text.after_any(0, ON_INDEXES).is_some() };
    let is_kept_whole = |at: usize| {
        text.after_any(at, ON_CONSTRAINTS).is_some()
            || text.is(at, "alter") && text.after_any(text.skip(at + 1, &["column"]) + 1, ON_COLUMNS).is_some()
    };
    let name = text.qualified_name(text.skip(text.skip(table, &["if exists"]), &["only"]));
    name.is_some_and(|(_, end)| items(text, end - 1).all(is_kept_whole))
}

fn is_rule_call(text: &Text<'_>, at: usize) -> bool {
    let Some((name, open)) = text.qualified_name(at) else { return false };
    let end = text.step(open);
    let is_code =
        |at: usize| text.is(at, "(") && text.kind(at - 1) == Some(Kind::Word) || text.is_any(at, &["select", "table"]);
    matches!(&name[..], [schema, _] if schema == "keyway")
        && text.is(open, "(")
        && (end == text.len() || text.is(end, ","))
        && !(open + 1..end).any(is_code)
}

#[cfg(test)]
mod tests {
    use super::Rules;

    #[test]
    fn any_order_gives_the_same_script() {
        let [drop, shard, colocate, salt] = [
            "DROP INDEX i",
            "keyway.shard_table(key => 'k', name => 'a')",
            "keyway.colocate_references('a')",
            "keyway.salt_key('a', '1', 4, 'n')",
        ];
        let rules = Rules::of_file(&format!("SELECT {salt}; SELECT {colocate}, {shard} -- why\n; {drop}")).unwrap();
        assert_eq!(rules.script(), format!("{drop}; SELECT {shard}, {colocate}; SELECT {salt}"));
        assert_eq!(rules.tables(), ["a"]);
        assert!(Rules::of_file(&format!("SELECT {shard}; SELECT keyway.reference_table('public.A')")).is_err());
    }

    #[test]
    fn allows_only_what_needs_no_rows() {
        let allowed = "SELECT; SELECT keyway.range_table('a', 'k', ARRAY['1', '2']), keyway.salt_key('b', '1', 4, 'n', in_place => false);
            ALTER TABLE ONLY s.a DROP CONSTRAINT a_pkey, ADD PRIMARY KEY (k, id), ALTER COLUMN id DROP DEFAULT; CREATE INDEX ON a (k)";
        assert!(Rules::parse(allowed).is_ok());
        for sql in [
            "COMMIT",
            "SELECT keyway.plain_table('a'); END",
            "DELETE FROM a",
            "CREATE TABLE b AS TABLE a",
            "ALTER TABLE a ADD UNIQUE (k), ALTER v TYPE text USING upper(v)",
            "ALTER TABLE a ADD exclude int",
            "SELECT setval('s', 1)",
            "SELECT keyway.plain_table('a'), setval('s', 1)",
            "SELECT keyway.plain_table('a') FROM a",
            "SELECT keyway.range_table('a', 'k', ARRAY(SELECT k::text FROM a))",
        ] {
            assert!(Rules::parse(sql).is_err(), "{sql}");
        }
    }
}
