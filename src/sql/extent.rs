//! What a statement may change in the schema, as far as its words tell. `keyway.note_change` works out the rest.

use super::command::{object_kind, subject_table};
use super::lex::Kind;
use super::quote;
use super::text::Text;

/// The objects that are relations, or belong to one.
const OF_RELATIONS: &[&str] =
    &["table", "index", "view", "materialized", "sequence", "trigger", "policy", "rule", "statistics"];
const TABLE_RULES: &[&str] = &["shard_table", "reference_table", "plain_table", "colocate_references"];

/// The names are those of the relations that it alters, without their schemas. There may be too many.
#[derive(Debug, PartialEq)]
pub enum Extent {
    All,
    Named(Vec<String>),
    /// It holds no lock on them.
    Unlocked(Vec<String>),
    /// It may also have cut their ties to any relation that the transaction has locked.
    Dropped(Vec<String>),
    /// Only the transaction's locks tell which it alters.
    Locked,
}

impl Extent {
    pub fn of(text: &Text<'_>) -> Self {
        let has = |phrase| (0..text.len()).any(|at| text.after(at, phrase).is_some());
        let kind = object_kind(text);
        if text.is(0, "select") {
            return ruled_tables(text).map_or(Self::All, Self::Unlocked);
        }
        if text.is(0, "comment") || text.after(0, "create index").is_some() {
            return Self::Named(Vec::new());
        }
        let drops = |at| text.is(at, "drop") && text.after_any(at + 1, &["not null", "default"]).is_none();
        let drops = (0..text.len()).any(drops) || has("detach partition");
        let cascades = |at| text.is(at + 2, "cascade") && text.after_any(at, &["on delete", "on update"]).is_none();
        // These change what they don't lock, or what is no relation's. Nor are names with an escape character of their own read.
        if !text.is_any(0, &["create", "alter", "drop"])
            || !text.is_any(kind, OF_RELATIONS)
            || drops && (0..text.len()).any(cascades)
            || ["drop policy", "no inherit", "uescape"].into_iter().any(has)
        {
            return Self::All;
        }
        match (text.after(0, "drop index"), drops) {
            (Some(_), _) => Self::Locked,
            (None, true) => Self::Dropped(altered(text, kind)),
            (None, false) => Self::Named(altered(text, kind)),
        }
    }

    /// The arguments for `keyway.reconcile`.
    pub fn sql(&self) -> String {
        let (extent, names): (_, &[String]) = match self {
            Self::All => ("all", &[]),
            Self::Named(names) => ("named", names),
            Self::Unlocked(names) => ("unlocked", names),
            Self::Dropped(names) => ("dropped", names),
            Self::Locked => ("locked", &[]),
        };
        format!("'{extent}', {}::pg_catalog.name[]", quote::text_array(names))
    }
}

/// A table's statement leaves its parent and the targets of its foreign keys as they are, and those have the most dependents.
fn altered(text: &Text<'_>, kind: usize) -> Vec<String> {
    let name_at = |at| text.qualified_name(at)?.0.pop();
    let table = match text.find(0, "attach partition") {
        _ if !text.is(kind, "table") => None,
        _ if text.is(0, "create") => name_at(text.skip(kind + 1, &["if not exists"])),
        Some(at) if text.find(at, "for values").is_some() => name_at(at + 2),
        _ if text.find(0, "rename to").is_some() => None,
        _ => subject_table(text).and_then(|mut name| name.pop()),
    };
    table.map_or_else(|| text.names().collect(), |name| vec![name])
}

/// The tables of a statement that only gives rules to tables, by literals.
fn ruled_tables(text: &Text<'_>) -> Option<Vec<String>> {
    let mut tables = Vec::new();
    for call in text.level(1).filter(|&at| at == 1 || text.follows(at, &[","])) {
        let open = text.after(call, "keyway .").filter(|&at| text.is_any(at, TABLE_RULES) && text.is(at + 1, "("))? + 1;
        let end = text.step(open);
        let is_plain = (open + 1..end - 1).all(|at| text.kind(at) == Some(Kind::String) || text.is(at, ","));
        let written = text.string(open + 1).filter(|_| is_plain && text.is_any(end, &[",", ""]))?;
        tables.push(Text::new(&written, true).qualified_name(0)?.0.pop()?);
    }
    Some(tables)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_forms_have_a_narrow_extent() {
        let names = |list: &str| list.split_whitespace().map(str::to_owned).collect();
        for (sql, extent) in [
            ("CREATE TABLE s.\"A\" PARTITION OF b DEFAULT", Extent::Named(names("A"))),
            ("ALTER TABLE b ATTACH PARTITION s.a FOR VALUES IN (1)", Extent::Named(names("a"))),
            ("ALTER TABLE a DROP b, ADD c int REFERENCES d ON DELETE CASCADE", Extent::Dropped(names("a"))),
            ("SELECT keyway.shard_table('s.A', 'k'), keyway.plain_table('b')", Extent::Unlocked(names("a b"))),
            ("DROP INDEX a", Extent::Locked),
            ("DROP TABLE a CASCADE", Extent::All),
            ("ALTER TABLE U&\"\\0061\" ADD b int", Extent::Named(names("a"))),
            ("ALTER TABLE U&\"!0061\" UESCAPE '!' ADD b int", Extent::All),
            ("SELECT keyway.shard_table('a' || 'b', 'k')", Extent::All),
            ("SELECT keyway.plain_table('a') FROM f()", Extent::All),
            ("GRANT SELECT (a) ON b TO c", Extent::All),
        ] {
            assert_eq!(Extent::of(&Text::new(sql, true)), extent, "{sql}");
        }
    }
}
