//! What a name stands for in one session, and what calling a function may touch.

mod nextvals;
mod scan;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use enumflags2::{BitFlags, bitflags};

pub use self::nextvals::Nextvals;
use self::scan::{Scan, is_clock};
use super::text::Text;
use crate::placement::KeyKind;
use crate::placement::schema::{Event, Function, Placement, Relation, Schema, Trigger};
use crate::wire::oid::FIRST_USER;

pub(super) const CLOCK_FUNCTIONS: &[&str] = &["now", "transaction_timestamp", "statement_timestamp"];
/// Each with its type.
pub(super) const CLOCK_WORDS: &[(&str, &str)] = &[
    ("current_timestamp", "timestamptz"),
    ("current_date", "date"),
    ("current_time", "timetz"),
    ("localtime", "time"),
    ("localtimestamp", "timestamp"),
];

/// Stands for the custom settings whose names code works out.
pub const ANY_CUSTOM: &str = "*.*";

#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub schema: &'a Schema,
    /// The schemas that the session really searches, in order.
    pub path: &'a [String],
    pub temporary: &'a [Arc<Relation>],
    /// The table whose statement-level triggers the proxy fires for this statement.
    pub fired_apart: Option<u32>,
}

/// The worst that holds of any function of a name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    pub aggregate: bool,
    pub volatile: bool,
    pub returns_set: bool,
    /// Every function of the name is Postgres's own.
    pub builtin: bool,
    /// Some are aggregates and some are not.
    pub is_ambiguous: bool,
    /// It uses something that only home has.
    pub home: bool,
    /// It may use sharded tables, so a call must run on the machine of its key.
    pub sharded: bool,
    pub tables: Vec<Use>,
}

/// A table that is read or written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Use {
    pub family: u32,
    pub name: String,
    pub is_written: bool,
    pub is_reference: bool,
}

impl Use {
    pub fn of(table: &Relation, is_written: bool) -> Self {
        let is_reference = table.placement == Placement::Reference;
        Self { family: table.family, name: table.name.clone(), is_written, is_reference }
    }
}

/// What a piece of SQL or a function's body may touch, judged by the names in it. A name that only
/// looks like a table's counts too, which errs towards refusing.
#[derive(Clone, Debug, Default)]
pub struct Effects {
    pub flags: BitFlags<Effect>,
    /// A sharded table that it names.
    pub sharded: Option<String>,
    /// Of every kind, but without those that only triggers use.
    pub tables: Vec<Use>,
    pub conduct: Conduct,
    /// A trigger function that may supply a unique value at the commit.
    pub supplies_late: Option<String>,
    /// A system catalog that it writes to, or a table that configures an extension.
    pub written_catalog: Option<String>,
    /// A function that may touch sharded tables out of the planner's sight.
    pub opaque_function: Option<String>,
    /// One of those that no key can place, since no call of it is in sight.
    pub unseen_function: Option<String>,
    /// One of those that may change the schema or the rules.
    pub defining_function: Option<String>,
    /// Of the sharded tables that it or its functions name; `None` for a key that isn't one hashed column.
    pub key_kinds: Vec<Option<KeyKind>>,
    /// The triggers that it may fire and that may use sharded tables.
    pub triggers: Vec<Trigger>,
    /// Why it is right only if all of it runs on home.
    pub confined_by: Option<String>,
    /// A function of the catalog's that only the proxy may call.
    pub internal_function: Option<String>,
}

/// What it may do, where nothing more needs to be known.
#[bitflags]
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It names a reference table, or one that leads to such a table.
    Reference,
    /// It names a table or function that only home can serve.
    Plain,
    /// It runs SQL that is put together at run time.
    Dynamic,
    /// It holds DDL.
    Defines,
    /// That DDL isn't only about temporary relations.
    DefinesLasting,
    /// It may give a value for a unique index without the shard key.
    Supplies,
    /// It may do so in place of a default that never repeats.
    OverridesDefault,
    /// It may change a row at either end of a foreign key that spans machines.
    Refers,
    /// Such a foreign key may then have to change other rows.
    Cascades,
    /// It may leave such a value to its default.
    DrawsUnique,
    /// It reads or writes the rows of a table, as opposed to only naming one.
    UsesRows,
    Volatile,
    /// It reads a setting, or the session's role.
    ReadsSession,
    /// It reads a clock, or the state of its backend.
    Varies,
    /// It names a function that may do more than compute from rows. Any that isn't Postgres's own counts, since a
    /// stable one can call a volatile one.
    MayAct,
    /// It names a volatile function that isn't Postgres's own, which may take any lock.
    MayLock,
    /// Its code calls `pg_notify`.
    Notifies,
    /// It may leave a setting changed.
    Settings,
    /// It may do so where the planner can't see which, as in a function's body.
    SettingsInCode,
    /// It may take a lock that outlasts the transaction.
    SessionLocks,
    /// A write to a sharded table of its, or of its triggers', may change a global index.
    Indexed,
    /// It may use a table that is about to get another rule.
    Held,
    /// A trigger may give a row another key than the one that it was routed by.
    ChangesKeys,
    /// A function, or the trigger of a table that isn't sharded, may write to a reference table.
    FunctionWritesReference,
    /// It may run a policy, check, rule or trigger's condition that reads the clock.
    StoredClock,
    SetsSequence,
    ReadsLastValue,
    ChangesRules,
    /// It does so by a function that gives up on a lock, rather than wait for it.
    LocksBriefly,
}

/// What code may do that only running it will show.
#[derive(Clone, Debug, Default)]
pub struct Conduct {
    /// A function that may do anything: an extension's, or one that builds SQL.
    pub unread: Option<String>,
    /// One of those may leave something in its backend's memory.
    pub keeps_state: bool,
    /// One of those that builds SQL, names a sharded table, or may be passed a name that is out of sight.
    pub may_read_any: Option<String>,
    /// The strings that it builds SQL from name a sharded table.
    pub builds_sharded: bool,
    pub leftovers: Leftovers,
    pub nextvals: Nextvals,
    /// The settings that it may change, each with whether that may outlast the transaction.
    pub settings: BTreeMap<String, bool>,
    /// Set if it may change one whose name is worked out at run time, to the same.
    pub sets_unnamed: Option<bool>,
    /// The custom settings that it defines where no footprint shows that: in a function's SET clause, or unnamed.
    pub custom: BTreeSet<String>,
    /// Those that it reads, with `*` for a computed name, and `all` for Postgres's list.
    pub settings_read: BTreeSet<String>,
    /// A trigger function that may change one for the session at the commit.
    pub sets_late: Option<String>,
    /// A statement-level trigger is among what confines it to home.
    pub confined_by_statement: bool,
    /// Its code may run SET CONSTRAINTS.
    pub sets_constraints: bool,
    /// It may fire a trigger that waits for the commit.
    pub defers: bool,
    /// It may handle a constraint's violation, which a check on other machines finds too late for that.
    pub catches_violations: bool,
    /// The families of the tables that its foreign keys change across machines, and of those that its code uses.
    pub cascades_to: Vec<u32>,
    pub used_by_code: Vec<u32>,
    /// It calls `current_query` or `pg_trigger_depth`, which show how its code was reached.
    pub reads_query_text: bool,
    /// The families of the sharded tables that point to reference rows which it locks FOR UPDATE, on home alone.
    pub unguarded: Vec<u32>,
    /// The strings, and the numbers of the parameters, that unread functions are passed.
    pub strings: Vec<String>,
    pub parameters: Vec<usize>,
}

/// What code may leave in its connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leftovers {
    pub notifies: bool,
    pub listens: bool,
    pub prepares: bool,
    /// A cursor WITH HOLD, or a session's advisory lock.
    pub holds: bool,
}

impl Leftovers {
    pub fn any(self) -> bool {
        self != Self::default()
    }

    fn add(&mut self, other: Self) {
        self.notifies |= other.notifies;
        self.listens |= other.listens;
        self.prepares |= other.prepares;
        self.holds |= other.holds;
    }
}

impl Conduct {
    pub fn needs_watching(&self) -> bool {
        self.unread.is_some() || !self.settings.is_empty()
    }

    fn add(&mut self, other: &Self) {
        self.defers |= other.defers;
        self.sets_constraints |= other.sets_constraints;
        self.reads_query_text |= other.reads_query_text;
        self.sets_late = self.sets_late.take().or_else(|| other.sets_late.clone());
        self.custom.extend(other.custom.iter().cloned());
        self.settings_read.extend(other.settings_read.iter().cloned());
        self.unread = self.unread.take().or_else(|| other.unread.clone());
        self.keeps_state |= other.keeps_state;
        self.builds_sharded |= other.builds_sharded;
        self.may_read_any = self.may_read_any.take().or_else(|| other.may_read_any.clone());
        self.leftovers.add(other.leftovers);
        self.nextvals.add(&other.nextvals);
        self.strings.extend_from_slice(&other.strings);
        self.catches_violations |= other.catches_violations;
        self.cascades_to.extend_from_slice(&other.cascades_to);
        self.used_by_code.extend_from_slice(&other.used_by_code);
        self.unguarded.extend_from_slice(&other.unguarded);
        self.sets_unnamed = self.sets_unnamed.max(other.sets_unnamed);
        other.settings.iter().for_each(|(name, may_last)| *self.settings.entry(name.clone()).or_default() |= may_last);
    }
}

/// What is known of the type of a call's argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Given {
    Exactly(u32),
    Builtin,
    Unknown,
}

impl Given {
    fn is_builtin(self) -> bool {
        matches!(self, Self::Builtin | Self::Exactly(..FIRST_USER))
    }
}

impl Effects {
    /// Any of them.
    pub fn has(&self, wanted: impl Into<BitFlags<Effect>>) -> bool {
        self.flags.intersects(wanted)
    }

    fn add_if(&mut self, effect: impl Into<BitFlags<Effect>>, holds: bool) {
        if holds {
            self.flags |= effect.into();
        }
    }

    pub fn touches_sharded(&self) -> bool {
        self.sharded.is_some() || self.opaque_function.is_some()
    }
}

/// The search path in a function's SET clause.
pub fn own_path(function: &Function) -> Option<Vec<String>> {
    Some(Text::new(function.routine.search_path.as_deref()?, true).names().collect())
}

impl<'a> Names<'a> {
    pub fn relation(&self, name: &[String]) -> Option<&'a Arc<Relation>> {
        let temporary = |name: &String| self.temporary.iter().find(|relation| relation.name == *name);
        match name {
            [name] => {
                temporary(name).or_else(|| self.path.iter().find_map(|schema| self.schema.relation(schema, name)))
            }
            [.., schema, name] if schema == "pg_temp" => temporary(name),
            [.., schema, name] => self.schema.relation(schema, name),
            [] => None,
        }
    }

    pub fn functions(&self, name: &[String]) -> Vec<&'a Function> {
        let Some((name, qualifiers)) = name.split_last() else { return Vec::new() };
        let visible = |function: &&Function| match qualifiers.last() {
            Some(schema) => function.schema == *schema,
            None => function.schema == "pg_catalog" || self.path.contains(&function.schema),
        };
        self.schema.functions_named(name).filter(visible).collect()
    }

    /// The overloads that Postgres may choose for these arguments.
    fn overloads(&self, name: &[String], arguments: &[Given]) -> Vec<&'a Function> {
        let mut functions = self.functions(name);
        let takes = |function: &Function, suits: fn(u32, Given) -> bool| {
            let fit = |own: &Vec<u32>| {
                own.len() == arguments.len() && own.iter().zip(arguments).all(|(&own, &given)| suits(own, given))
            };
            function.takes.as_ref().is_none_or(fit)
        };
        if functions.iter().any(|own| takes(own, |_, _| true)) {
            functions.retain(|own| takes(own, |_, _| true));
        }
        // One whose type a domain or an implicit cast leads to has no `takes`, and stays.
        let is_builtin_aggregate = |own: &&Function| own.aggregate && own.schema == "pg_catalog";
        if functions.iter().any(is_builtin_aggregate) && arguments.iter().all(|own| own.is_builtin()) {
            functions.retain(|own| !own.aggregate || own.takes.iter().flatten().all(|&oid| oid < FIRST_USER));
        }
        let is_exact = |own: &Function| takes(own, |own, given| given == Given::Exactly(own));
        if functions.iter().any(|own| own.takes.is_some() && is_exact(own)) {
            functions.retain(|own| is_exact(own));
        }
        functions
    }

    pub fn facts(&self, name: &[String], arguments: &[Given]) -> Facts {
        let functions = self.overloads(name, arguments);
        let mut scan = Scan::new(self.schema);
        functions.iter().for_each(|function| scan.function(function));
        Facts {
            // These two are grammar, not entries of the catalog.
            aggregate: functions.iter().any(|function| function.aggregate)
                || matches!(name, [only] if only == "json_arrayagg" || only == "json_objectagg"),
            is_ambiguous: functions.iter().any(|own| own.aggregate != functions[0].aggregate)
                && functions.iter().any(|own| own.schema != "pg_catalog"),
            volatile: scan.effects.has(Effect::Volatile),
            returns_set: functions.iter().any(|function| function.returns_set),
            builtin: functions.iter().all(|function| function.schema == "pg_catalog" || is_clock(function)),
            home: name.first().is_some_and(|schema| schema == "pg_temp")
                || scan.effects.has(Effect::Plain)
                // A transaction can notify on only one of the machines that it writes to.
                || (scan.effects.has(Effect::Notifies) && scan.effects.opaque_function.is_none())
                || scan.effects.has(Effect::FunctionWritesReference),
            sharded: scan.effects.opaque_function.is_some(),
            tables: scan.effects.tables,
        }
    }

    pub fn effects(&self, text: &Text<'_>) -> Effects {
        Scan::new(self.schema).whole(|scan| scan.names(text, Some(self)))
    }

    /// The effects of procedural code, such as a DO block's.
    pub fn effects_of_code(&self, code: &str) -> Effects {
        Scan::new(self.schema).whole(|scan| scan.code(&Text::new(code, true)))
    }

    /// What such a write to the table sets off.
    pub fn effects_of_write(&self, table: &Relation, event: Event) -> Effects {
        Scan::new(self.schema).whole(|scan| {
            scan.fired_apart = self.fired_apart;
            scan.written(table, |own| own == event, |_| event == Event::Insert)
        })
    }

    pub fn effects_of_function(&self, function: &Function) -> Effects {
        Scan::new(self.schema).whole(|scan| scan.function(function))
    }
}
