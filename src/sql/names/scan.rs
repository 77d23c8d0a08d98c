//! Follows the names in SQL through views, functions, defaults and triggers, without parsing any of it.

mod conduct;
mod writes;

use std::collections::HashSet;
use std::sync::Arc;

use self::writes::{GivenColumns, may_cause};
use super::{CLOCK_FUNCTIONS, CLOCK_WORDS, Effect, Effects, Names, Use};
use crate::placement::schema::{Event, Function, Placement, Reach, Relation, Schema, Trait, Trigger, Unread};
use crate::sql::lex::Kind;
use crate::sql::text::Text;

const BEFORE_TABLE: &[&str] = &["from", "join", "into", "update", "table", "using", "truncate", "copy", "lock", "on"];
/// These read tables, or their changes, that no name in the statement shows.
const RUNS_SQL: &[&str] = &[
    "query_to_xml",
    "table_to_xml",
    "schema_to_xml",
    "database_to_xml",
    "ts_stat",
    "crosstab",
    "pg_logical_slot_",
    "pg_create_logical_replication_slot",
    "pg_copy_logical_replication_slot",
    "pg_replication_slot_advance",
];
const HOME_ONLY: &[&str] = &["pg_advisory_", "pg_try_advisory_", "lo_", "loread", "lowrite", "setval", "pg_notify"];
/// Though stable, some of these give the transaction an id, or tell it from others. `keyway.acts_only_by_name` has
/// the same list.
const OF_THE_BACKEND: &[&str] = &["pg_", "txid_", "statement_timestamp"];
const OF_THE_SESSION: &[&str] = &["current_setting", "current_user", "session_user", "current_role"];
const CHANGES_RULES: &[&str] = &[
    "shard_table",
    "range_table",
    "reference_table",
    "plain_table",
    "colocate_references",
    "route_function",
    "id_column",
    "global_index",
    "trust_unique",
    "set_default",
    "take_hold",
    "empty_tables",
    "create_shadows",
    "adopt_shadows",
    "drop_shadows",
];
const HANDLES_VIOLATIONS: &[&str] = &[
    "unique_violation",
    "foreign_key_violation",
    "integrity_constraint_violation",
    "when others",
    "when sqlstate",
    "on conflict",
];
/// The name under which `keyway.describe_operators` lists them.
const IMPLICIT_CAST: &str = "::";

/// The catalog's stand-ins for Postgres's functions give the transaction's one time on any machine.
pub(super) fn is_clock(function: &Function) -> bool {
    let name = function.name.as_str();
    function.schema == "keyway"
        && (CLOCK_FUNCTIONS.contains(&name) || CLOCK_WORDS.iter().any(|(word, _)| *word == name))
}

fn may_act(function: &Function) -> bool {
    let is_builtin = function.schema == "pg_catalog" && function.source.is_none();
    function.volatile || !is_builtin || OF_THE_BACKEND.iter().any(|prefix| function.name.starts_with(prefix))
}

pub(super) struct Scan<'a> {
    schema: &'a Schema,
    /// Views and functions already entered, by address.
    seen: HashSet<usize>,
    /// The functions among those that may touch sharded tables.
    opaque: HashSet<usize>,
    fired: Vec<Trigger>,
    /// As in `Names`, for the next write.
    pub fired_apart: Option<u32>,
    pub effects: Effects,
}

impl<'a> Scan<'a> {
    pub fn new(schema: &'a Schema) -> Self {
        Self {
            schema,
            seen: HashSet::new(),
            opaque: HashSet::new(),
            fired: Vec::new(),
            fired_apart: None,
            effects: Effects::default(),
        }
    }

    /// Function bodies resolve names when they run, so without `names` every schema counts.
    pub fn names(&mut self, text: &Text<'_>, names: Option<&Names<'_>>) {
        for at in 0..text.len() {
            if text.kind(at) == Some(Kind::Operator) {
                self.unseen_call(text.at(at), |_| true);
            }
            let Some(name) = text.name(at) else { continue };
            if name == "pg_settings" && text.mentions("update") {
                self.effects.flags |= Effect::Settings | Effect::SettingsInCode;
                self.effects.conduct.unread.get_or_insert_with(|| name.clone());
            }
            if name == "pg_settings" {
                self.effects.conduct.settings_read.insert("all".to_owned());
            }
            self.effects.add_if(Effect::ReadsSession, text.is_any(at, OF_THE_SESSION));
            let is_clock =
                CLOCK_FUNCTIONS.iter().chain(CLOCK_WORDS.iter().map(|(word, _)| word)).any(|word| *word == name);
            let varies =
                is_clock || name == "age" || OF_THE_BACKEND.iter().chain(&["inet_"]).any(|own| name.starts_with(own));
            self.effects.add_if(Effect::Varies, varies && !matches!(&*name, "pg_catalog" | "pg_has_role"));
            if text.is(at, "uescape") {
                self.effects.sharded.get_or_insert_with(|| "with an escaped name".to_owned());
            }
            let qualified = |start: usize| if start > 1 && text.follows(start, &["."]) { start - 2 } else { start };
            // By its schema, and then by its database.
            let start = qualified(qualified(at));
            let is_cast = text.follows(start, &["as"]) && text.is_any(at + 1, &[")", "["]);
            // In code, a domain may also be a variable's type.
            let is_declared = names.is_none() && !text.is_any(at + 1, &["(", "."]);
            if is_cast || is_declared || text.follows(start, &["::"]) || text.kind(at + 1) == Some(Kind::String) {
                self.unseen_call(&format!("::{name}"), |_| true);
            }
            let start = start - usize::from(start > 1 && text.after(start - 2, "only (").is_some());
            let start = start - usize::from(text.follows(start, &["only"]));
            let is_target =
                text.follows(start, &["into", "update"]) || text.after(start.max(2) - 2, "delete from") == Some(start);
            if is_target && is_catalog_write(text, start, at, &name) && self.schema.relations_named(&name).is_empty() {
                self.effects.written_catalog = Some(name.clone());
            }
            // A temporary table's defaults aren't known here.
            self.effects.conduct.nextvals.unknown |= text.after(start.max(2) - 2, "insert into") == Some(start)
                && !text.is(at + 1, ".")
                && (self.schema.relations_named(&name).is_empty()
                    || names.is_some_and(|names| names.temporary.iter().any(|own| own.name == name)));
            // In code, a variable may share a table's name.
            if !self.schema.relations_named(&name).is_empty() && (names.is_some() || may_be_table(text, start)) {
                let resolved = names.zip(text.qualified_name(text.skip(start, &["only (", "only"])));
                let resolved = resolved.and_then(|(names, (name, _))| names.relation(&name));
                for relation in self.schema.relations_named(&name) {
                    self.relation(relation);
                    self.effects.conduct.used_by_code.extend(names.is_none().then_some(relation.family));
                    if is_target && (names.is_none() || resolved.is_some_and(|own| Arc::ptr_eq(own, relation))) {
                        let columns = GivenColumns::of(text, start, relation);
                        self.fired_apart = names.and_then(|names| names.fired_apart);
                        self.written(relation, |event| may_cause(text, start, event), |own| columns.defaults(own));
                        if relation.has(Trait::Configuration) {
                            self.effects.written_catalog = Some(name.clone());
                        }
                        self.note_supplies(&columns, relation);
                        self.note_checks(relation, |event| columns.may_set_off(relation, start, event));
                        self.effects.add_if(Effect::DrawsUnique, columns.may_draw(relation));
                    }
                }
            }
            if !text.is(at + 1, "(") || text.follows(start, &["into"]) {
                // `row.f` can mean `f(row)`.
                if text.follows(at, &["."]) && !is_target {
                    self.effects.add_if(Effect::MayAct, self.schema.functions_named(&name).any(may_act));
                    let may_be_column = self.schema.has_column(&name);
                    let is_named = |table: &String| text.names().any(|own| own == *table);
                    self.unseen_call(&name, |own| {
                        !may_be_column || own.routine.row_type.as_ref().is_some_and(is_named)
                    });
                }
                continue;
            }
            self.note_call(text, at, &name, names.is_some());
            // Listeners hear every machine, so code can notify wherever its rows are.
            if names.is_none() && name == "pg_notify" {
                self.effects.flags |= Effect::Volatile | Effect::MayAct | Effect::Notifies;
                continue;
            }
            let qualifier = text.follows(at, &["."]).then(|| text.name(at.checked_sub(2)?)).flatten();
            let functions = match names {
                Some(names) => names.functions(&qualifier.into_iter().chain([name]).collect::<Vec<_>>()),
                None => self.functions_in_code(qualifier.as_deref(), &name),
            };
            if functions.iter().any(|function| function.unread.is_some()) {
                let is_plain = self.note_arguments(text, at + 1, names.is_some());
                if let Some(function) = functions.iter().find(|own| own.reach.is_some() && !is_plain) {
                    self.effects.conduct.may_read_any = Some(function.name.clone());
                }
            }
            functions.into_iter().for_each(|function| self.function(function));
        }
    }

    /// The catalog's count only where they are meant.
    fn functions_in_code(&self, qualifier: Option<&str>, name: &str) -> Vec<&'a Function> {
        let (ours, others): (Vec<_>, _) = self.schema.functions_named(name).partition(|own| own.schema == "keyway");
        if others.is_empty() || qualifier == Some("keyway") { ours } else { others }
    }

    /// What some code reaches, of which nothing counts for the whole.
    fn alone(&mut self, scan: impl FnOnce(&mut Self)) -> Effects {
        let (outer, seen) = (std::mem::take(&mut self.effects), self.seen.clone());
        scan(self);
        self.seen = seen;
        std::mem::replace(&mut self.effects, outer)
    }

    /// What some of the user's code reaches, apart from all else. What it does to the session counts for the whole.
    fn apart(&mut self, scan: impl FnOnce(&mut Self)) -> Effects {
        let own = self.alone(scan);
        let whole = &mut self.effects;
        whole.flags |= own.flags
            & (Effect::Held
                | Effect::StoredClock
                | Effect::ReadsSession
                | Effect::Varies
                | Effect::MayAct
                | Effect::Settings
                | Effect::Defines
                | Effect::SetsSequence
                | Effect::Supplies
                | Effect::OverridesDefault
                | Effect::Refers
                | Effect::Cascades
                | Effect::DrawsUnique);
        whole.add_if(Effect::SettingsInCode, own.has(Effect::Settings));
        whole.supplies_late = whole.supplies_late.take().or_else(|| own.supplies_late.clone());
        whole.conduct.add(&own.conduct);
        whole.written_catalog = whole.written_catalog.take().or_else(|| own.written_catalog.clone());
        own
    }

    /// A call that the planner can't see, and so can't move to the machine that it needs.
    fn unseen_call(&mut self, name: &str, fits: impl Fn(&Function) -> bool) {
        for function in self.schema.functions_named(name).filter(|own| own.source.is_some() && fits(own)) {
            let name = name.trim_start_matches("::");
            let effects = self.apart(|scan| scan.function(function));
            if effects.touches_sharded() {
                self.unseen(name.to_owned());
            } else if effects.has(Effect::Plain) {
                self.effects.confined_by = Some(format!("\"{name}\" uses a plain table"));
            }
        }
    }

    /// Nothing in a statement shows that it runs an implicit cast. So while one uses tables, all statements are observed.
    fn implicit_casts(&mut self) {
        for cast in self.schema.functions_named(IMPLICIT_CAST) {
            let call = Text::new(cast.source.as_deref().unwrap_or_default(), true);
            let Some(function) = call.name(0) else { continue };
            let own = self.alone(|scan| scan.code(&call));
            let is_shared =
                |table: &Use| !table.is_reference && self.effects.tables.iter().any(|own| own.family == table.family);
            if own.touches_sharded() && self.effects.sharded.is_some() && own.tables.iter().any(is_shared) {
                self.unseen(function);
            } else if own.touches_sharded() || own.has(Effect::Plain) {
                self.effects.conduct.unread.get_or_insert(function);
            }
        }
    }

    fn unseen(&mut self, function: String) {
        self.effects.opaque_function = Some(function.clone());
        self.effects.unseen_function = Some(function);
    }

    fn note_use(&mut self, table: &Relation, is_written: bool) {
        if !self.effects.tables.iter().any(|own| (own.family, own.is_written) == (table.family, is_written)) {
            self.effects.tables.push(Use::of(table, is_written));
        }
    }

    fn relation(&mut self, relation: &Relation) {
        self.effects.add_if(Effect::Held, relation.has(Trait::Held));
        self.note_use(relation, false);
        for policy in relation.evaluates.iter().filter(|own| own.on == Event::Use) {
            self.evaluate(relation, policy);
        }
        match &relation.placement {
            Placement::Plain => {
                self.effects.flags |= Effect::Plain;
                self.effects.add_if(Effect::Reference, relation.has(Trait::ReachesReference));
            }
            Placement::Reference => self.effects.flags |= Effect::Reference,
            Placement::Sharded { .. } => {
                self.effects.sharded.get_or_insert_with(|| relation.name.clone());
                let kind = relation.hashed_key().map(|(_, kind)| kind);
                self.effects.key_kinds.extend((!self.effects.key_kinds.contains(&kind)).then_some(kind));
                self.effects.add_if(Effect::Indexed, relation.has(Trait::ReachesIndex));
            }
            Placement::View { .. } if relation.schema == "keyway" => self.effects.flags |= Effect::Plain,
            Placement::View { definition } => {
                if self.seen.insert(std::ptr::from_ref(relation).addr()) {
                    self.names(&Text::new(definition, true), None);
                }
            }
        }
    }

    pub fn code(&mut self, text: &Text<'_>) {
        self.names(text, None);
        self.note_conduct(text);
        self.effects.conduct.catches_violations |=
            HANDLES_VIOLATIONS.iter().any(|words| (0..text.len()).any(|at| text.after(at, words).is_some()));
        for at in 0..text.len() {
            if text.is(at, "execute") && !text.is_any(at + 1, &["function", "procedure", "on"]) {
                self.effects.flags |= Effect::Dynamic;
                // Its strings may show some of the tables that it will use.
                let pieces = (at..text.len()).take_while(|&at| !text.is(at, ";")).filter_map(|at| text.string(at));
                for (position, piece) in pieces.enumerate() {
                    let piece = Text::new(&piece, true);
                    let own = self.apart(|scan| {
                        scan.names(&piece, None);
                        // A later piece may start in the middle of an UPDATE.
                        if position == 0 {
                            scan.note_settings(&piece);
                        }
                    });
                    self.effects.conduct.builds_sharded |= own.touches_sharded();
                    self.effects.key_kinds.extend(own.key_kinds);
                    self.effects.conduct.nextvals.computed |= piece.mentions("nextval");
                    self.effects.add_if(
                        Effect::Supplies | Effect::OverridesDefault,
                        ["insert", "update", "merge"].into_iter().any(|verb| piece.mentions(verb))
                            && self.schema.has_probed_index,
                    );
                }
            }
            if text.is_any(at, &["from", "join", "into", "update"])
                && let Some((name, _)) = text.qualified_name(text.skip(at + 1, &["only"]))
            {
                self.effects.add_if(
                    Effect::UsesRows,
                    text.follows(at, &["insert"])
                        || name.last().is_some_and(|name| !self.schema.relations_named(name).is_empty()),
                );
            }
            // A reference row has its one lock on home, like a plain table's.
            for table in self.locked_references(text, at) {
                self.effects.flags |= Effect::Plain;
                if text.is(at + 1, "update") {
                    self.effects.conduct.unguarded.extend(&table.sharded_children);
                }
            }
        }
    }

    /// A function's code, among effects that have yet to meet any DDL or EXECUTE.
    fn body(&mut self, function: &str, text: &Text<'_>) {
        self.code(text);
        let writes = ["insert", "update", "delete", "merge"].into_iter().any(|verb| text.mentions(verb));
        self.effects.add_if(Effect::FunctionWritesReference, self.effects.has(Effect::Reference) && writes);
        if self.effects.has(Effect::Dynamic | Effect::DefinesLasting) {
            self.effects.conduct.unread.get_or_insert_with(|| function.to_owned());
        }
    }

    /// If a locking clause starts here, the reference tables that it may apply to.
    fn locked_references(&self, text: &Text<'_>, at: usize) -> Vec<&'a Arc<Relation>> {
        let Some(end) = text.after_any(at, &["for update", "for no key update", "for share", "for key share"]) else {
            return Vec::new();
        };
        let (mut depth, mut own) = (0, Vec::new());
        for before in (0..at).rev().take_while(|&before| !text.is(before, ";")) {
            depth += i32::from(text.is(before, ")")) - i32::from(text.is(before, "("));
            if depth < 0 || depth == 0 && text.is_any(before, &["select", "perform"]) {
                break;
            }
            own.extend((depth == 0).then_some(before));
        }
        let listed = (end + 1..).step_by(2).take_while(|&name| text.follows(name, &["of", ","]));
        let listed: Vec<String> = listed.filter_map(|name| text.name(name)).collect();
        let is_listed = |table: usize| text.name(table).is_some_and(|own| listed.contains(&own));
        own.retain(|&table| {
            may_be_table(text, if text.follows(table, &["."]) { table.saturating_sub(2) } else { table })
                && (listed.is_empty() || is_listed(table) || is_listed(text.skip(table + 1, &["as"])))
        });
        let named =
            own.into_iter().filter_map(|table| text.name(table)).flat_map(|name| self.schema.relations_named(&name));
        named.filter(|table| table.placement == Placement::Reference).collect()
    }

    pub fn function(&mut self, function: &Function) {
        if is_clock(function) {
            self.effects.flags |= Effect::StoredClock;
            return;
        }
        let (effects, name) = (&mut self.effects, function.name.as_str());
        effects.add_if(Effect::Volatile, function.volatile);
        effects.conduct.custom.extend(function.routine.custom_settings.iter().cloned());
        effects.add_if(Effect::MayAct, may_act(function));
        effects.add_if(Effect::MayLock, function.volatile && function.schema != "pg_catalog");
        self.unread_function(function);
        let effects = &mut self.effects;
        if function.schema == "keyway" {
            // These answer on any machine.
            effects.add_if(
                Effect::Plain,
                !matches!(name, "currval" | "lastval" | "next_id" | "reject_other_key" | "assigned"),
            );
            match name {
                "split_range" | "salt_key" => effects.flags |= Effect::ChangesRules | Effect::LocksBriefly,
                _ if CHANGES_RULES.contains(&name) => effects.flags |= Effect::ChangesRules,
                "shard_of" | "checksum" | "next_id" | "reject_other_key" | "assigned" => {}
                _ => effects.internal_function = Some(name.to_owned()),
            }
        } else if let Some(source) = &function.source {
            let address = std::ptr::from_ref(function).addr();
            if self.seen.insert(address) && self.enter(function, &Text::new(source, true)) {
                self.opaque.insert(address);
            }
            if self.opaque.contains(&address) {
                self.effects.opaque_function = Some(name.to_owned());
            }
        } else {
            effects.add_if(Effect::Plain, HOME_ONLY.iter().any(|prefix| name.starts_with(prefix)));
            effects.add_if(Effect::SessionLocks, name.contains("_advisory_lock"));
            effects.add_if(Effect::Settings, name == "set_config");
            effects.add_if(Effect::SetsSequence, name == "setval");
            effects.conduct.reads_query_text |= matches!(name, "current_query" | "pg_trigger_depth");
            effects.add_if(Effect::ReadsLastValue, matches!(name, "currval" | "lastval"));
            if RUNS_SQL.iter().any(|prefix| name.starts_with(prefix)) {
                self.unseen(name.to_owned());
            }
        }
    }

    /// Notes a function whose code Keyway doesn't read, if it is one. A trigger's rule vouches that it keeps to its row's key.
    fn unread_function(&mut self, function: &Function) {
        let Some(unread) = function.unread else { return };
        self.effects.conduct.unread.get_or_insert_with(|| function.name.clone());
        self.effects.conduct.keeps_state |= unread == Unread::KeepsState;
        let mut may_read_any = function.reach == Some(Reach::AnyTable);
        if let Some(source) = function.unread_source.as_ref().filter(|own| self.seen.insert(own.as_ptr().addr())) {
            let (fired, own) = (self.fired.clone(), self.alone(|scan| scan.code(&Text::new(source, true))));
            self.fired = fired;
            may_read_any |= own.has(Effect::Dynamic) || own.touches_sharded() || own.conduct.may_read_any.is_some();
            self.effects.conduct.leftovers.add(own.conduct.leftovers);
            self.effects.conduct.settings_read.extend(own.conduct.settings_read);
            self.effects.conduct.nextvals.add(&own.conduct.nextvals);
        }
        if may_read_any && function.routine.rule.is_none() {
            self.effects.conduct.may_read_any = Some(function.name.clone());
        }
    }

    /// Gives whether the function may touch sharded tables. What it calls unseen is its own affair.
    fn enter(&mut self, function: &Function, text: &Text<'_>) -> bool {
        let (opaque, unseen) = (self.effects.opaque_function.take(), self.effects.unseen_function.take());
        let (sharded, outer) = (self.effects.sharded.take(), self.effects.flags);
        self.effects
            .flags
            .remove(Effect::Reference | Effect::Dynamic | Effect::Settings | Effect::Defines | Effect::DefinesLasting);
        self.body(&function.name, text);
        let effects = &mut self.effects;
        effects.add_if(Effect::SettingsInCode, effects.has(Effect::Settings));
        // Its DDL would reach one machine. So would a TRUNCATE, which is all that a plain table needs.
        let truncates_copies =
            (effects.has(Effect::Reference) || effects.sharded.is_some()) && text.mentions("truncate");
        let defines = effects.has(Effect::DefinesLasting)
            || (effects.has(Effect::Defines) && truncates_copies)
            || (effects.has(Effect::ChangesRules) && !outer.contains(Effect::ChangesRules));
        if defines {
            effects.defining_function = Some(function.name.clone());
        }
        // SQL that it builds is observed, unless that is plainly for sharded tables.
        let builds_sharded = effects.has(Effect::Dynamic) && effects.conduct.builds_sharded;
        let is_opaque = effects.touches_sharded() || builds_sharded || defines || function.routine.rule.is_some();
        if effects.has(Effect::Dynamic) && !is_opaque {
            effects.conduct.may_read_any = Some(function.name.clone());
            effects.add_if(Effect::FunctionWritesReference, self.schema.has_reference_table && function.volatile);
        }
        (effects.opaque_function, effects.unseen_function, effects.sharded) = (opaque, unseen, sharded);
        effects.flags = effects.flags & !(Effect::Reference | Effect::Dynamic) | outer;
        is_opaque
    }
}

/// Whether the name at `at`, which is a write's target from `start` on, is a catalog's that every machine has rows in.
fn is_catalog_write(text: &Text<'_>, start: usize, at: usize, name: &str) -> bool {
    let is_variable = text.follows(start, &["into"]) && !text.follows(start - 1, &["insert", "merge"]);
    let is_elsewhere = text.is(at + 1, ".") || at > 1 && text.follows(at, &["."]) && !text.is(at - 2, "pg_catalog");
    name.starts_with("pg_")
        && name != "pg_settings"
        && !name.starts_with("pg_largeobject")
        && !is_variable
        && !is_elsewhere
}

/// Whether a name that starts here may be a table's. After a comma or a parenthesis, that depends on whose list it is in.
fn may_be_table(text: &Text<'_>, mut start: usize) -> bool {
    while text.follows(start, &[",", "(", "only", "lateral"]) {
        start -= 1;
        if text.is(start, ",") {
            let mut depth = 0;
            let opens_list = |&at: &usize| {
                depth += i32::from(text.is(at, ")")) - i32::from(text.is(at, "("));
                depth < 0 || (depth == 0 && (text.is(at, ";") || text.is_any(at, BEFORE_TABLE)))
            };
            start = (0..start).rfind(opens_list).map_or(0, |at| at + 1);
        }
    }
    start == 0 || text.follows(start, BEFORE_TABLE)
}
