//! Which sequences a statement may draw from, judged by the names in it and in the code that it runs.
//! Naming too many costs only time.

use std::collections::{BTreeSet, HashSet};

use super::lex::Kind;
use super::names::Names;
use super::quote;
use super::text::Text;
use crate::placement::schema::{Placement, Relation};

#[derive(Clone, Debug, Default)]
pub struct Draws {
    /// As the machines name them.
    pub sequences: BTreeSet<String>,
    /// Those of the statement's literals that name one. Statements of one shape differ in them.
    pub literals: Vec<usize>,
    /// It may draw from one that can't be named.
    any: bool,
    /// Code that it runs calls `currval` or `lastval`.
    pub read_in_code: bool,
}

impl Draws {
    pub fn of_statement(text: &Text<'_>, names: Names<'_>) -> Self {
        Scan::run(names, |scan| scan.text(text, true))
    }

    pub fn of_code(code: &str, names: Names<'_>) -> Self {
        Scan::run(names, |scan| scan.code(code))
    }

    /// Of adding rows that have these columns; all, if none is named.
    pub fn of_copy(table: &Relation, columns: &[String], names: Names<'_>) -> Self {
        Scan::run(names, |scan| {
            scan.table(table, &|name| !columns.is_empty() && !columns.iter().any(|own| own == name))
        })
    }

    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty() && self.literals.is_empty() && !self.any && !self.read_in_code
    }

    /// Adds every sequence that the argument of a `nextval` may mean.
    pub fn add(&mut self, argument: Option<&str>, names: Names<'_>) {
        let name = argument.and_then(|argument| Text::new(argument, true).qualified_name(0)?.0.pop());
        let Some(name) = name else { return self.any = true };
        let temporary = names.temporary.iter().filter(|relation| relation.name == name);
        let mut found = names.schema.relations_named(&name).iter().chain(temporary).peekable();
        self.any |= found.peek().is_none();
        self.sequences.extend(found.map(|own| own.sequence.clone().unwrap_or_else(|| qualified(own))));
    }

    /// A query for what the connection last drew from each.
    pub fn query(&self) -> String {
        let argument = if self.any { "NULL".to_owned() } else { quote::text_array(&self.sequences) };
        format!("SELECT keyway.drawn({argument})")
    }
}

fn qualified(relation: &Relation) -> String {
    quote::qualified(&[&relation.schema, &relation.name])
}

struct Scan<'a> {
    names: Names<'a>,
    /// Code already entered, by address.
    seen: HashSet<usize>,
    draws: Draws,
}

impl<'a> Scan<'a> {
    fn run(names: Names<'a>, work: impl FnOnce(&mut Self)) -> Draws {
        let mut scan = Self { names, seen: HashSet::new(), draws: Draws::default() };
        work(&mut scan);
        scan.draws
    }

    fn code(&mut self, code: &str) {
        if self.seen.insert(code.as_ptr().addr()) {
            self.text(&Text::new(code, true), false);
        }
    }

    fn call(&mut self, name: &str) {
        let sources = self.names.schema.functions_named(name).filter_map(|function| function.source.as_deref());
        sources.for_each(|source| self.code(source));
    }

    fn text(&mut self, text: &Text<'_>, is_statement: bool) {
        let sets_defaults = text.mentions("default") || text.mentions("overriding");
        for at in 0..text.len() {
            if let Some(target) = text.after_any(at, &["insert into", "merge into", "update", "delete from"]) {
                let Some((name, end)) = text.qualified_name(text.skip(target, &["only"])) else { continue };
                let list = if text.is(end, "as") { end + 2 } else { end };
                let is_listed = text.is(at, "insert") && text.is(list, "(") && text.is_any(list + 2, &[",", ")"]);
                let given = if is_listed { text.name_list(list) } else { Vec::new() };
                let adds_rows = text.is_any(at, &["insert", "merge"]);
                self.target(&name, &|column| sets_defaults || adds_rows && !given.iter().any(|own| own == column));
            }
            let Some(name) = text.name(at) else { continue };
            match name.as_str() {
                _ if !text.is(at + 1, "(") => self.view(&name),
                "nextval" | "setval" => self.argument(text, at + 2, is_statement),
                "currval" | "lastval" => self.draws.read_in_code |= !is_statement,
                _ => self.call(&name),
            }
        }
    }

    fn argument(&mut self, text: &Text<'_>, at: usize, is_statement: bool) {
        let end = text.skip(at + 1, &[":: regclass"]);
        if text.kind(at) != Some(Kind::String) || !text.is_any(end, &[")", ","]) {
            self.draws.any = true;
        } else if is_statement {
            self.draws.literals.push(text.tokens[..at].iter().filter(|token| token.is_literal()).count());
        } else {
            self.draws.add(text.string(at).as_deref(), self.names);
        }
    }

    fn view(&mut self, name: &str) {
        for relation in self.names.schema.relations_named(name) {
            if let Placement::View { definition } = &relation.placement {
                self.code(definition);
            }
        }
    }

    fn target(&mut self, name: &[String], defaults: &dyn Fn(&str) -> bool) {
        let (names, Some(bare)) = (self.names, name.last()) else { return };
        let temporary = names.temporary.iter().filter(|table| table.name == *bare);
        names.schema.relations_named(bare).iter().chain(temporary).for_each(|table| self.table(table, defaults));
    }

    fn table(&mut self, table: &Relation, defaults: &dyn Fn(&str) -> bool) {
        // The defaults of these aren't known here.
        self.draws.any |= defaults("")
            && (table.schema == "pg_temp"
                || matches!(table.placement, Placement::View { .. })
                || !table.rewritten_to.is_empty());
        for column in table.columns.iter().filter(|column| defaults(&column.name)) {
            self.draws.sequences.extend(column.sequence.clone());
            column.default.iter().for_each(|default| self.code(default));
        }
        table.triggers.iter().for_each(|function| self.call(function));
        table.fires.iter().for_each(|trigger| self.call(&trigger.function.name));
    }
}
