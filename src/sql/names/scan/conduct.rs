//! What code does besides using rows: its DDL, its settings, its draws, and what it leaves in its connection.

use super::Scan;
use crate::placement::schema::{Event, Trigger};
use crate::sql::columns::statement;
use crate::sql::command::{self, Command, Set};
use crate::sql::lex::Kind;
use crate::sql::names::{ANY_CUSTOM, Effect, Names};
use crate::sql::text::Text;

const DEFINES: &[&str] = &["create", "alter", "drop", "grant", "revoke", "comment"];
const ENDS_TARGETS: &[&str] = &["from", "where", "returning", "when", ";"];

fn starts_statement(text: &Text<'_>, at: usize) -> bool {
    at == 0 || text.follows(at, &[";", "begin", "then", "else", "loop"])
}

/// A variable may have a keyword for its name.
fn is_assignment(text: &Text<'_>, at: usize) -> bool {
    text.is_any(at + 1, &[":=", "=", "."])
}

impl Scan<'_> {
    pub(super) fn note_conduct(&mut self, text: &Text<'_>) {
        for at in (0..text.len()).filter(|&at| starts_statement(text, at) && !is_assignment(text, at)) {
            self.effects.add_if(Effect::Defines, text.is_any(at, DEFINES) || text.is(at, "truncate"));
            self.effects.add_if(Effect::DefinesLasting, text.is_any(at, DEFINES) && !self.is_temporary(text, at));
            // Postgres would run the view's query on this machine alone.
            let view = text
                .after(at, "refresh materialized view")
                .and_then(|at| text.qualified_name(text.skip(at, &["concurrently"])));
            for view in
                view.iter().filter_map(|(name, _)| name.last()).flat_map(|name| self.schema.relations_named(name))
            {
                self.effects.flags |= Effect::Plain;
                self.written(view, |event| event == Event::Insert, |_| false);
            }
            let is_command =
                |word, next: &[&str]| text.is(at, word) && text.name(at + 1).is_some() && text.is_any(at + 2, next);
            let leftovers = &mut self.effects.conduct.leftovers;
            leftovers.notifies |= is_command("notify", &["", ";", ","]);
            leftovers.listens |= is_command("listen", &["", ";"]);
            leftovers.prepares |= is_command("prepare", &["as", "("]) || text.is(at, "deallocate");
        }
        self.effects.conduct.leftovers.holds |= text.sql.to_ascii_lowercase().contains("with hold");
        self.note_settings(text);
    }

    /// For a call, whose name is here, of one of the functions of Postgres's own that the session must know of.
    pub(super) fn note_call(&mut self, text: &Text<'_>, at: usize, name: &str, is_statement: bool) {
        // The planner sees only the calls in a query's own text.
        if name == "set_config" && (!is_statement || text.is_any(0, &["call", "create"])) {
            self.note_config_call(text, at);
        }
        let (conduct, argument) = (&mut self.effects.conduct, at + 2);
        if name == "current_setting" {
            let own = text.string(argument).filter(|_| text.is_any(text.skip(argument + 1, &[":: text"]), &[")", ","]));
            conduct.settings_read.insert(own.map_or("*".to_owned(), |own| own.to_ascii_lowercase()));
        }
        conduct.leftovers.notifies |= name == "pg_notify";
        conduct.leftovers.holds |= name.starts_with("pg_") && name.contains("_advisory_lock");
        conduct.nextvals.read_in_code |= matches!(name, "currval" | "lastval") && !is_statement;
        if !matches!(name, "nextval" | "setval") {
            return;
        }
        let end = text.skip(text.skip(argument + 1, &[":: text"]), &[":: regclass"]);
        let is_whole = text.is_any(end, &[")", ","]);
        let parameter = text.at(argument).strip_prefix('$').and_then(|own| own.parse::<usize>().ok()?.checked_sub(1));
        if text.is(text.skip(argument, &["pg_catalog ."]), "pg_get_serial_sequence") {
            // A table owns it, so it is interleaved already if it needs to be.
            conduct.nextvals.unknown = true;
        } else if let Some(index) = parameter.filter(|_| is_statement && is_whole) {
            conduct.nextvals.parameters.push(index);
        } else if text.kind(argument) != Some(Kind::String) || !is_whole {
            conduct.nextvals.computed = true;
        } else if is_statement {
            conduct.nextvals.literals.push(text.tokens[..argument].iter().filter(|token| token.is_literal()).count());
        } else {
            let names = Names { schema: self.schema, path: &[], temporary: &[], fired_apart: None };
            conduct.nextvals.add_named(text.string(argument).as_deref(), names);
        }
    }

    pub(super) fn note_settings(&mut self, text: &Text<'_>) {
        for at in 0..text.len() {
            if text.is(at, "set_config") && text.is(at + 1, "(") {
                self.note_config_call(text, at);
            }
            if text.is_any(at, &["set", "reset"]) && starts_statement(text, at) && !is_assignment(text, at) {
                self.effects.flags |= Effect::Settings;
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
                    Ok(Command::Set(Set::Constraints(_))) => self.effects.conduct.sets_constraints = true,
                    _ => {}
                }
            }
        }
    }

    /// Of a call of unread code, which may be given a table's name or a query. Gives whether all are plain values.
    pub(super) fn note_arguments(&mut self, text: &Text<'_>, open: usize, is_statement: bool) -> bool {
        let (conduct, mut is_plain) = (&mut self.effects.conduct, true);
        for at in open..text.step(open) {
            let parameter = text.at(at).strip_prefix('$').filter(|_| is_statement).and_then(|own| own.parse().ok());
            conduct.strings.extend(text.string(at));
            conduct.parameters.extend(parameter.iter());
            is_plain &= parameter.is_some()
                || text.tokens[at].is_literal()
                || text.is_any(at, &["(", ")", "[", "]", ",", "::", "=>", "-", "null", "true", "false", "array"])
                || text.follows(at, &["::"]) && !text.is_any(at, &["regclass", "oid"])
                || text.is(at + 1, "=>");
        }
        is_plain
    }

    fn note_config_call(&mut self, text: &Text<'_>, at: usize) {
        let name = text.string(at + 2).filter(|_| text.is_any(at + 3, &[",", "::"]));
        let is_local = text.follows(text.step(at + 1) - 1, &["true"]);
        self.note_setting(name.map(|name| name.to_ascii_lowercase()), is_local);
    }

    /// A deferrable trigger may run at the commit, when no one reads settings back.
    pub(super) fn note_late_settings(&mut self, trigger: &Trigger) {
        let source = self.schema.trigger_function(trigger).and_then(|own| own.source.as_deref());
        self.effects.conduct.defers |= trigger.is_deferrable;
        let Some(source) = source.filter(|_| trigger.is_deferrable) else { return };
        let own = self.alone(|scan| scan.note_settings(&Text::new(source, true))).conduct;
        if own.settings.values().chain(&own.sets_unnamed).any(|may_last| *may_last) {
            self.effects.conduct.sets_late = Some(trigger.function.name.clone());
        }
        self.effects.conduct.custom.extend(own.settings.into_keys());
    }

    fn note_setting(&mut self, name: Option<String>, is_local: bool) {
        let conduct = &mut self.effects.conduct;
        conduct.custom.extend(name.is_none().then(|| ANY_CUSTOM.to_owned()));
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
}

/// Whether a trigger's code may set this column of its row.
pub(super) fn assigns_column(source: &str, column: &str) -> bool {
    let text = Text::new(source, true);
    let assigns = |at: usize| {
        text.is(at, "new")
            && (starts_statement(&text, at) || text.follows(at, &["into", "strict", ","]) && is_after_into(&text, at))
            && (!text.is(at + 1, ".") || text.name(at + 2).is_some_and(|name| name == column))
    };
    let returns_other = |at: usize| {
        text.is(at, "return")
            && text.after_any(at + 1, &["new ;", "old ;", "null ;", "coalesce ( new , old )"]).is_none()
    };
    (0..text.len()).any(|at| assigns(at) || returns_other(at))
}

/// Whether only names stand between the last INTO and here.
fn is_after_into(text: &Text<'_>, at: usize) -> bool {
    let is_target =
        |&own: &usize| text.is_any(own, &[",", "."]) || text.name(own).is_some() && !text.is_any(own, ENDS_TARGETS);
    (0..at).rev().take_while(is_target).any(|own| text.is(own, "into"))
}
