//! The first stage of planning: all that the keyed path needs, cached by a statement's shape.

use super::checks::{arbiters_elsewhere, check_functions, check_write};
use super::keys::{self, Keys, Lookup, OpenKeys};
use super::policies::check_policies;
use super::routine::{check_hidden_calls, check_triggers, for_interpreter, not_routed};
use super::sample::{Sample, resolve_whole};
use super::tables::Tables;
use super::{locality, tenant, whole};
use crate::error::{Error, Result, field};
use crate::placement::schema::{Generated, Trait};
use crate::placement::{Key, KeyKind, KeyValue, MachineId, MachineSet, ShardMap};
use crate::sql::command;
use crate::sql::constant::{Constant, Values};
use crate::sql::introspect::Introspection;
use crate::sql::lex::Kind as Lexed;
use crate::sql::monitor::{Monitoring, Topic, resets_counters};
use crate::sql::names::{Effect, Effects, Names};
use crate::sql::text::Text;
use crate::sql::tree::{Action, Expr, Kind, Query, Table, Tree, Write};
use crate::sql::walk::{Node, NodeMut};

/// The constraint in the refusal of a query that is really DDL.
pub const SELECTS_INTO: &str = "keyway_select_into";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    #[default]
    Reads,
    /// Only the machine can tell whether it wrote.
    MayWrite,
    Writes,
}

#[derive(Clone, Debug, Default)]
pub struct Route {
    pub keys: Keys,
    /// The same in more detail, if the session's settings have a say in them.
    pub by_settings: Option<Box<OpenKeys>>,
    pub lookup: Option<Box<Lookup>>,
    pub single_row: Option<Box<keys::SingleRow>>,
    pub needs_home: bool,
    /// On several machines, each can run the client's own text.
    pub as_written: bool,
    pub access: Access,
    /// Empty unless it was parsed, as it is whenever it may need several machines.
    pub tables: Tables,
    /// It may write to a reference table, whose changes must be shipped from home.
    pub ships: bool,
    /// It may change a global index, whose entries must be carried to their machines.
    pub indexes: bool,
    pub upsert: Option<Box<Upsert>>,
    pub effects: Effects,
    pub config_calls: Vec<ConfigCall>,
    /// The plan holds only for statements with these literals.
    pub structural_literals: Vec<(usize, Box<str>)>,
    /// A parameter is used twice, so its type may not be the one that its use as a key suggests.
    pub reuses_parameters: bool,
    /// It reads catalogs or sequences that would show Keyway's own doings, or only one machine's.
    pub introspects: bool,
    /// It may cancel or terminate other sessions.
    pub signals: bool,
    /// Why it is refused if it needs several machines.
    pub unsplittable: Option<Box<Error>>,
}

/// An INSERT that may have to look for its machine, mostly since its ON CONFLICT may be meant for a row with another key.
#[derive(Clone, Debug)]
pub struct Upsert {
    /// The names of the indexes under which it may.
    pub arbiters: Vec<String>,
    /// It uses nothing but its target, so it means the same on any machine.
    pub is_portable: bool,
    /// It calls `set_config`, so one machine must run all of it.
    pub is_whole: bool,
    pub gives_rows: bool,
}

/// A call of `set_config`.
#[derive(Clone, Debug)]
pub struct ConfigCall {
    pub name: Constant,
    pub local: Constant,
}

impl Access {
    pub(super) fn of(query: &Query) -> Self {
        let node = Node::Query(query);
        if query.has_writes() {
            Self::Writes
        } else if node.is_volatile() || node.has_locks() {
            Self::MayWrite
        } else {
            Self::Reads
        }
    }
}

impl Route {
    /// For a DO block or a CALL, given the machines that its use of sharded tables is known to need.
    pub fn of_code(effects: Effects, keyed: Option<MachineSet>, home: MachineId) -> Result<(Self, MachineId)> {
        check_functions(&effects)?;
        let machines = match effects.touches_sharded() {
            false => Some(MachineSet::only(home)),
            true if effects.has(Effect::Settings) => None,
            true if effects.has(Effect::Plain)
                || effects.confined_by.is_some()
                || effects.has(Effect::FunctionWritesReference) =>
            {
                keyed.map(|keyed| keyed.union(MachineSet::only(home)))
            }
            true => keyed.map(|own| own.or(home)),
        };
        let is_opaque = effects.has(Effect::Dynamic | Effect::Defines | Effect::ChangesRules);
        let Some(machine) = machines.filter(|machines| machines.len() == 1 && !is_opaque).and_then(MachineSet::first)
        else {
            return Err(for_interpreter(Error::refusal(
                "this code isn't known to stay on one machine: it uses sharded tables without literal keys, or changes rules",
                "Send its statements from the client, or put them in a function and declare its key with \
                 keyway.route_function.",
            )));
        };
        let ships = machine == home && (effects.has(Effect::Reference | Effect::FunctionWritesReference));
        let (access, indexes) = (Access::MayWrite, effects.has(Effect::Indexed));
        Ok((Self { access, ships, indexes, ..unparsed(&Text::new("", true), effects) }, machine))
    }

    /// For code that runs on home, and is judged by what it does there.
    pub fn of_observed_code(mut effects: Effects, name: &str, names: Names<'_>) -> Result<Self> {
        check_functions(&effects)?;
        if let Some(function) = &effects.opaque_function {
            return Err(not_routed(function));
        }
        let ships = effects.has(Effect::Reference | Effect::FunctionWritesReference)
            || effects.has(Effect::Dynamic) && names.schema.has_reference_table;
        effects.conduct.unread = Some(name.to_owned());
        // Nothing is spared from the observation.
        (effects.sharded, effects.tables, effects.triggers) = (None, Vec::new(), Vec::new());
        Ok(Self { access: Access::MayWrite, ships, ..unparsed(&Text::new("", true), effects) })
    }

    /// For a CALL, given what `machines` says of it.
    pub fn machine_of_call(&self, machines: MachineSet, home: MachineId) -> Result<MachineId> {
        machines.or(home).first().filter(|_| machines.len() <= 1).ok_or_else(|| {
            for_interpreter(Error::refusal(
                "this CALL can't be sent to the machine of its key",
                "Give the argument that keyway.route_function names as a literal or parameter. The procedure can't \
                 also use plain tables or write reference tables.",
            ))
        })
    }

    /// Whether it may run a trigger or function that uses other keys than its own, which only the guards check.
    pub fn runs_trusted_code(&self) -> bool {
        self.effects.opaque_function.is_some()
            || !self.effects.triggers.is_empty()
            || self.effects.has(Effect::ChangesKeys)
    }

    /// Where it must run. Empty when any machine will do.
    pub fn machines(&self, values: &Values<'_>, map: &ShardMap) -> MachineSet {
        self.machines_of(&self.keys, values, map)
    }

    /// The same for narrower keys than its own.
    pub fn machines_of(&self, keys: &Keys, values: &Values<'_>, map: &ShardMap) -> MachineSet {
        let home = if self.needs_home { MachineSet::only(map.home) } else { MachineSet::EMPTY };
        keys.machines(values, map).union(home)
    }

    /// A change to a reference row may cascade to any shard, and an index's entries or a constraint's other row may be in any.
    pub fn reaches_any_shard(&self) -> bool {
        self.ships || self.indexes || self.effects.has(Effect::Supplies | Effect::Refers)
    }

    /// Whether it needs more than to be forwarded.
    pub fn has_effects(&self) -> bool {
        let on_session = Effect::Settings | Effect::SessionLocks | Effect::SetsSequence | Effect::ReadsLastValue;
        self.reaches_any_shard()
            || self.signals
            || self.effects.has(on_session | Effect::ChangesRules | Effect::Defines)
            || self.effects.conduct.needs_watching()
            || self.effects.conduct.sets_constraints
            || !self.effects.conduct.unguarded.is_empty()
    }
}

/// A CALL as a query. A procedure goes where a function would, and the literals keep their order, which is all that a route knows of them.
pub(super) fn as_query(text: &Text<'_>) -> Option<String> {
    text.is(0, "call").then(|| format!("SELECT {}", text.slice(1..text.len())))
}

pub fn route(text: &Text<'_>, names: Names<'_>, max_depth: usize) -> Result<Route> {
    if let Some(select) = as_query(text) {
        let route = route(&Text::new(&select, text.standard_strings), names, max_depth)?;
        return Ok(Route { access: route.access.max(Access::MayWrite), ..route });
    }
    let effects = names.effects(text);
    check_functions(&effects)?;
    check_triggers(&effects, names, max_depth)?;
    for table in effects.tables.iter().flat_map(|own| names.schema.relations_named(&own.name)) {
        check_policies(table, names, max_depth)?;
    }
    if command::select_into(text).is_some() {
        let refusal = Error::refusal("SELECT INTO can't be part of another statement", "Use CREATE TABLE ... AS.");
        return Err(refusal.with(field::CONSTRAINT, SELECTS_INTO));
    }
    let must_parse = effects.touches_sharded() || text.mentions("set_config");
    let resolve = || match Sample::of(text, names, max_depth) {
        Some(sample) => Ok((sample.keys(), sample.tree)),
        None => resolve_whole(text, names, max_depth).map(|tree| (None, tree)),
    };
    let route = match (must_parse || effects.has(Effect::Reference)).then(resolve) {
        Some(Ok((of_rows, mut tree))) => {
            if effects.opaque_function.is_some() {
                check_hidden_calls(&tree.query, names)?;
            }
            let may_narrow = of_rows.is_none() && text.standard_strings && !Node::Query(&tree.query).locks_copies();
            let narrow =
                || tenant::narrowed(&tree.rels, &tree.query, &effects, names, max_depth, &mut tree.structural_literals);
            let by_settings = may_narrow.then(narrow).flatten().map(Box::new);
            let route = Route { by_settings, ..analyzed(text, tree, effects)? };
            match of_rows {
                Some(of_rows) => Route { keys: Keys::union([route.keys, of_rows]), lookup: None, ..route },
                None => route,
            }
        }
        Some(Err(error)) if must_parse => return Err(error),
        _ => unparsed(text, effects),
    };
    whole::check_object_ids(text, &route.effects, names)?;
    let monitoring = Monitoring::of(text, names);
    let of_cluster = monitoring.needing_home().map(|name| {
        Error::refusal(
            format!("{name} can't tell of the whole cluster in a statement on sharded tables"),
            "Use it in a statement of its own.",
        )
    });
    let resets = resets_counters(text);
    let needs_home = route.needs_home || of_cluster.is_some() || resets;
    Ok(Route {
        introspects: needs_home && !Introspection::of(text, names).is_empty()
            || monitoring.topics().next().is_some()
            || resets,
        signals: monitoring.topics().any(|own| matches!(own, Topic::Signals | Topic::SlotsToDrop)),
        unsplittable: route
            .effects
            .sharded
            .as_ref()
            .and_then(|_| of_cluster.or_else(|| whole::unsplittable(text)))
            .map(Box::new),
        needs_home,
        ..route
    })
}

/// Home has every row of the tables that aren't sharded.
fn unparsed(text: &Text<'_>, effects: Effects) -> Route {
    let may_write = ["insert", "update", "delete", "merge", "share"].into_iter().any(|word| text.mentions(word));
    let may_read = text.mentions("from") || text.mentions("table");
    Route {
        keys: Keys::NONE,
        needs_home: may_write
            || may_read
            || effects.has(Effect::Plain)
            || effects.confined_by.is_some()
            || effects.conduct.unread.is_some()
            || effects.has(Effect::Volatile) && !effects.has(Effect::ReadsLastValue)
            || asks_about_server(text),
        access: if may_write || effects.has(Effect::Volatile) { Access::MayWrite } else { Access::Reads },
        ships: (may_write && effects.has(Effect::Reference)) || effects.has(Effect::FunctionWritesReference),
        effects,
        ..Route::default()
    }
}

/// OIDs and the like differ between machines, and clients see home's.
fn asks_about_server(text: &Text<'_>) -> bool {
    text.names()
        .any(|name| ["pg_", "reg", "to_reg", "inet_", "format_type"].iter().any(|start| name.starts_with(start)))
}

fn analyzed(text: &Text<'_>, tree: Tree, effects: Effects) -> Result<Route> {
    let Tree { query, rels, structural_literals, .. } = tree;
    let node = Node::Query(&query);
    query.writes().try_for_each(check_write)?;
    let ships = effects.has(Effect::FunctionWritesReference) || query.writes().any(writes_reference);
    let (access, config_calls) = (Access::of(&query), config_calls(&query)?);
    let mut parameters: Vec<&str> =
        (0..text.len()).filter(|&at| text.kind(at) == Some(Lexed::Parameter)).map(|at| text.at(at)).collect();
    parameters.sort_unstable();
    let locks_copies = node.locks_copies();
    let arbiters: Vec<String> = query.writes().flat_map(arbiters_elsewhere).map(|own| own.name.clone()).collect();
    let sets =
        |own: &Query| Node::Query(own).any_expr(|expr| expr.call().is_some_and(|call| call.name == "set_config"));
    let is_whole =
        node.queries().into_iter().any(|own| own.write().is_some_and(|write| write.insert().is_some()) && sets(own));
    let upsert = (!arbiters.is_empty() || is_whole).then(|| {
        let is_alone = node.tables().into_iter().filter(|table| table.is_sharded()).count() == 1 && !node.needs_home();
        let reads_others =
            |table: &Table| table.relation().is_some_and(|own| own.policies.iter().any(|own| own.reads_sharded));
        let is_alone = is_alone && !node.any_table(reads_others);
        let has_code =
            effects.opaque_function.is_some() || !effects.triggers.is_empty() || effects.confined_by.is_some();
        Box::new(Upsert {
            arbiters,
            is_portable: is_alone && !has_code && !ships,
            is_whole,
            gives_rows: query.width() > 0,
        })
    });
    Ok(Route {
        keys: if locks_copies { Keys::All } else { keys::demand(&rels, &query) },
        lookup: (effects.has(Effect::Indexed) && !locks_copies)
            .then(|| keys::lookup(&rels, &query))
            .flatten()
            .map(Box::new),
        single_row: keys::single_row(&rels, &query).filter(|_| !locks_copies).map(Box::new),
        indexes: effects.has(Effect::Indexed)
            && access > Access::Reads
            && (effects.opaque_function.is_some() || !effects.triggers.is_empty() || query.writes().any(changes_index)),
        needs_home: ships
            || effects.confined_by.is_some()
            || node.needs_home()
            || !node.has_sharded()
                && !node.has_keyed_call()
                && (access > Access::Reads || effects.conduct.unread.is_some() || asks_about_server(text)),
        as_written: !ships
            && config_calls.is_empty()
            && effects.confined_by.is_none()
            && locality::runs_as_written(&rels, &query),
        access,
        tables: Tables::of(&query),
        ships,
        upsert,
        effects,
        config_calls,
        structural_literals,
        reuses_parameters: parameters.windows(2).any(|pair| pair[0] == pair[1]),
        ..Route::default()
    })
}

fn writes_reference(write: &Write) -> bool {
    let target = Node::Table(&write.target);
    !target.has_sharded() && target.any_table(|table| table.is_reference() || table.has(Trait::ReachesReference))
}

fn changes_index(write: &Write) -> bool {
    match (&write.action, write.target.relation()) {
        (Action::Update(set), Some(table)) if write.target.is_sharded() && !table.has(Trait::RowTriggers) => {
            let is_set = |column: usize| {
                table.columns[column].generated == Some(Generated::Expression)
                    || set.iter().any(|own| own.columns.contains(&column))
            };
            let is_referenced = |column: usize| table.has(Trait::Cascades) && table.columns[column].is_referenced;
            table.has(Trait::ReachesIndex)
                && table.guarded_columns().chain((0..table.columns.len()).filter(|&own| is_referenced(own))).any(is_set)
        }
        _ => Node::Table(&write.target).any_table(|own| own.has(Trait::ReachesIndex)),
    }
}

/// Across machines, one must make all the calls of `set_config`, so that the last of them counts. Gives whether
/// there is any.
pub fn keep_settings_at_home(query: &mut Query) -> bool {
    let mut found = false;
    NodeMut::Query(query).each(|node| {
        if let NodeMut::Expr(Expr { kind: Kind::Call(call), .. }) = node
            && call.name == "set_config"
        {
            (call.facts.home, found) = (true, true);
        }
    });
    found
}

impl ConfigCall {
    pub fn name(&self, values: &Values<'_>) -> Option<String> {
        let KeyValue::Key(Key::Text(name)) = self.name.key(KeyKind::Text, values) else { return None };
        Some(String::from_utf8_lossy(&name).to_ascii_lowercase())
    }
}

fn config_calls(query: &Query) -> Result<Vec<ConfigCall>> {
    // pg_dump sets what only some versions have by `set_config(name, ...) FROM pg_settings WHERE name = '...'`.
    let constant = |name: &Expr| {
        let mut equal = query.filter().iter().flat_map(Expr::equated).filter(|(own, _)| *own == name);
        name.constant().or_else(|| equal.find_map(|(_, value)| value.constant()))
    };
    let read = |name: &Expr, local: &Expr| {
        let word = ["true", "false"].into_iter().find(|word| *local == Expr::sql(*word));
        let word = word.map(|word| Constant::literal(&format!("'{word}'")));
        Some(ConfigCall { name: constant(name)?, local: word.or_else(|| local.constant())? })
    };
    let is_call = |expr: &&Expr| expr.args.len() == 3 && expr.call().is_some_and(|call| call.name == "set_config");
    let calls = Node::Query(query).exprs().into_iter().filter(is_call).map(|call| read(&call.args[0], &call.args[2]));
    calls.collect::<Option<_>>().ok_or_else(|| {
        Error::refusal(
            "Keyway can't tell which setting this set_config changes",
            "Give its first and last arguments as literals or parameters.",
        )
    })
}
