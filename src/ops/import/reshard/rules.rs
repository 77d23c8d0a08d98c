//! What `--rules` may hold. It runs while the tables are empty, so nothing in it may read or write rows, or commit.

use crate::error::{Error, Result};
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

pub fn check(rules: &str) -> Result<()> {
    let mut statements = shape::statements(rules.as_bytes(), true).into_iter().map(|range| &rules[range]);
    statements.find(|sql| !is_allowed(&Text::new(sql, true))).map_or(Ok(()), |sql| {
        Err(Error::refusal(
            format!("this can't be part of the rules: {sql}"),
            "They may call keyway's functions with constants, and add or drop constraints, indexes and defaults. \
             Run all else before or afterwards.",
        ))
    })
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
    #[test]
    fn allows_only_what_needs_no_rows() {
        let allowed = "SELECT; SELECT keyway.range_table('a', 'k', ARRAY['1', '2']), keyway.salt_key('b', '1', 4, 'n', in_place => false);
            ALTER TABLE ONLY s.a DROP CONSTRAINT a_pkey, ADD PRIMARY KEY (k, id), ALTER COLUMN id DROP DEFAULT; CREATE INDEX ON a (k)";
        assert_eq!(super::check(allowed), Ok(()));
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
            assert!(super::check(sql).is_err(), "{sql}");
        }
    }
}
