//! What code does besides using rows: its DDL, its settings, and the unique values that it supplies.

use super::Scan;
use crate::placement::schema::{Placement, Relation};
use crate::sql::command::{self, Command, Set};
use crate::sql::text::Text;

const DEFINES: &[&str] = &["create", "alter", "drop", "grant", "revoke", "comment"];
const ENDS_ASSIGNMENTS: &[&str] = &["from", "where", "returning", "when", ";"];

fn starts_statement(text: &Text<'_>, at: usize) -> bool {
    at == 0 || text.follows(at, &[";", "begin", "then", "else", "loop"])
}

/// A variable may have a keyword for its name.
fn is_assignment(text: &Text<'_>, at: usize) -> bool {
    text.is_any(at + 1, &[":=", "=", "."])
}

/// The tokens of the statement that starts here, without those in parentheses.
fn statement<'t>(text: &'t Text<'_>, start: usize) -> impl Iterator<Item = usize> + 't {
    text.level(start).take_while(|&at| !text.is(at, ";"))
}

impl Scan<'_> {
    pub(super) fn note_conduct(&mut self, text: &Text<'_>) {
        for at in (0..text.len()).filter(|&at| starts_statement(text, at) && !is_assignment(text, at)) {
            self.reach.defines |= text.is_any(at, DEFINES) || text.is(at, "truncate");
            self.reach.defines_lasting |= text.is_any(at, DEFINES) && !self.is_temporary(text, at);
        }
        self.note_settings(text);
    }

    pub(super) fn note_settings(&mut self, text: &Text<'_>) {
        for at in 0..text.len() {
            if text.is(at, "set_config") && text.is(at + 1, "(") {
                let name = text.string(at + 2).filter(|_| text.is_any(at + 3, &[",", "::"]));
                let is_local = text.follows(text.step(at + 1) - 1, &["true"]);
                self.note_setting(name.map(|name| name.to_ascii_lowercase()), is_local);
            }
            if text.is_any(at, &["set", "reset"]) && starts_statement(text, at) && !is_assignment(text, at) {
                self.reach.settings = true;
                let end = statement(text, at).last().map_or(at, |last| text.step(last));
                let name = text.qualified_name(text.skip(at + 1, &["local", "session"]));
                // Code may add the name to this text.
                if name.is_none_or(|(_, end)| text.is(end, "%")) {
                    self.note_setting(None, text.is(at + 1, "local"));
                }
                match command::classify(&Text::new(text.slice(at..end), true)) {
                    Ok(Command::Set(Set::Settings { names, local, .. })) => {
                        names.into_iter().for_each(|name| self.note_setting(Some(name), local));
                    }
                    Ok(Command::Set(Set::ResetAll)) => self.note_setting(None, false),
                    _ => {}
                }
            }
        }
    }

    /// Of a call of unread code, which may be given a table's name or a query.
    pub(super) fn note_arguments(&mut self, text: &Text<'_>, open: usize, is_statement: bool) {
        for at in open..text.step(open) {
            let conduct = &mut self.reach.conduct;
            conduct.strings.extend(text.string(at));
            conduct.parameters.extend(
                text.at(at).strip_prefix('$').filter(|_| is_statement).and_then(|own| own.parse::<usize>().ok()),
            );
        }
    }

    fn note_setting(&mut self, name: Option<String>, is_local: bool) {
        let conduct = &mut self.reach.conduct;
        *match name {
            Some(name) => conduct.settings.entry(name).or_default(),
            None => conduct.sets_unnamed.get_or_insert_default(),
        } |= !is_local;
    }

    /// Whether the DDL that starts here is about temporary relations alone.
    fn is_temporary(&self, text: &Text<'_>, at: usize) -> bool {
        let is_in_pg_temp = |name: &[String]| name.len() == 2 && name[0] == "pg_temp";
        let is_not_lasting = |start: usize| {
            text.qualified_name(text.skip(start, &["only"])).is_some_and(|(name, _)| {
                is_in_pg_temp(&name) || name.len() == 1 && self.schema.relations_named(&name[0]).is_empty()
            })
        };
        let kind = text.skip(text.skip(at + 1, &["or replace"]), &["global", "local", "unique"]);
        let name = text.skip(kind + 1, &["if not exists", "if exists"]);
        match () {
            () if text.is(at, "create") && text.is(kind, "index") => {
                statement(text, at).find(|&own| text.is(own, "on")).is_some_and(|on| is_not_lasting(on + 1))
            }
            () if text.is(at, "create") => {
                text.is_any(kind, &["temp", "temporary"])
                    || text.qualified_name(name).is_some_and(|(name, _)| is_in_pg_temp(&name))
            }
            () if !text.is_any(kind, &["table", "view", "sequence"]) => false,
            () if text.is(at, "drop") => {
                is_not_lasting(name)
                    && statement(text, at).filter(|&own| text.is(own, ",")).all(|own| is_not_lasting(own + 1))
            }
            () => text.is(at, "alter") && is_not_lasting(name),
        }
    }

    /// Whether the write whose target starts here may give a unique value that no default has drawn.
    pub(super) fn may_supply(&self, text: &Text<'_>, start: usize, table: &Relation) -> bool {
        if let Placement::View { definition } = &table.placement {
            let reach = Scan::new(self.schema).whole(|scan| scan.names(&Text::new(definition, true), None));
            let mut tables = reach.tables.iter().flat_map(|own| self.schema.relations_named(&own.name));
            return !text.follows(start, &["from"]) && tables.any(|own| !own.probed.is_empty());
        }
        let assigned = assigned_columns(text, start);
        let given = text.after(start.max(2) - 2, "insert into").map(|_| given_columns(text, start, table));
        let merges =
            text.follows(start, &["into"]) && given.is_none() && statement(text, start).any(|at| text.is(at, "insert"));
        table.probed.iter().any(|index| {
            merges
                || index.columns.iter().any(|column| assigned.contains(column))
                || given.as_ref().is_some_and(|given| index.drawn.iter().all(|column| given.contains(column)))
        })
    }
}

/// Those that an INSERT gives something other than DEFAULT.
fn given_columns(text: &Text<'_>, target: usize, table: &Relation) -> Vec<String> {
    let end = text.qualified_name(target).map_or(target, |(_, end)| end);
    let list = if text.is(end, "as") { end + 2 } else { end };
    let is_listed = text.is(list, "(") && !text.is_any(list + 1, &["select", "with", "values", "table", "("]);
    let columns: Vec<String> = match is_listed {
        true => text.name_list(list),
        false => table.columns.iter().map(|column| column.name.clone()).collect(),
    };
    let source = text.skip(if is_listed { text.step(list) } else { list }, &["overriding system value"]);
    if text.is(source, "default") {
        return Vec::new();
    }
    if !text.is(source, "values") {
        return columns;
    }
    let (mut is_given, mut row) = (vec![false; columns.len()], source + 1);
    while text.is(row, "(") {
        let values = text.level(row + 1).filter(|&at| at == row + 1 || text.follows(at, &[","]));
        is_given.iter_mut().zip(values).for_each(|(is_given, at)| *is_given |= !text.is(at, "default"));
        row = Some(text.step(row)).filter(|&next| text.is(next, ",")).map_or(text.len(), |comma| comma + 1);
    }
    columns.into_iter().zip(is_given).filter_map(|(name, is_given)| is_given.then_some(name)).collect()
}

/// Those in the SET lists of an UPDATE, a MERGE or an ON CONFLICT.
fn assigned_columns(text: &Text<'_>, target: usize) -> Vec<String> {
    let (mut names, mut is_in_list) = (Vec::new(), false);
    for at in statement(text, target) {
        if is_in_list && text.follows(at, &["set", ","]) {
            names.extend(if text.is(at, "(") { text.name_list(at) } else { text.name(at).into_iter().collect() });
        }
        // These words also occur within values, so a list may seem longer than it is, but never shorter.
        is_in_list = text.is(at, "set") || is_in_list && !text.is_any(at, &ENDS_ASSIGNMENTS[1..3]);
    }
    names
}

/// Whether a trigger's code may set a column of one of the table's probed indexes.
pub(super) fn assigns_unique(source: &str, table: &Relation) -> bool {
    let text = Text::new(source, true);
    let is_unique = |name: String| table.probed.iter().any(|index| index.columns.contains(&name));
    let assigns = |at: usize| {
        text.is(at, "new")
            && (starts_statement(&text, at) || text.follows(at, &["into", "strict", ","]) && is_after_into(&text, at))
            && (!text.is(at + 1, ".") || text.name(at + 2).is_some_and(is_unique))
    };
    let returns_other = |at: usize| {
        text.is(at, "return")
            && text.after_any(at + 1, &["new ;", "old ;", "null ;", "coalesce ( new , old )"]).is_none()
    };
    !table.probed.is_empty() && (0..text.len()).any(|at| assigns(at) || returns_other(at))
}

/// Whether only names stand between the last INTO and here.
fn is_after_into(text: &Text<'_>, at: usize) -> bool {
    let is_target =
        |&own: &usize| text.is_any(own, &[",", "."]) || text.name(own).is_some() && !text.is_any(own, ENDS_ASSIGNMENTS);
    (0..at).rev().take_while(is_target).any(|own| text.is(own, "into"))
}
