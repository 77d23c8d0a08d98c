//! The first stage of planning: all that the keyed path needs, cached by a statement's shape.

use super::keys::{self, Keys, Lookup, key_change, target_key};
use super::locality;
use super::routine::{check_hidden_calls, check_triggers, resolve};
use super::tables::Tables;
use super::whole;
use crate::error::{Error, Result, code};
use crate::placement::schema::{Generated, Trait};
use crate::placement::{HOME, Key, KeyKind, KeyValue, MachineId, MachineSet, ShardMap};
use crate::sql::constant::{Constant, Origin, Values};
use crate::sql::introspect::Introspection;
use crate::sql::lex::Kind as Lexed;
use crate::sql::names::{Effects, Names};
use crate::sql::text::Text;
use crate::sql::tree::{Action, Expr, From, Kind, Query, Tree, Write};
use crate::sql::walk::{Node, NodeMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Reads,
    /// Only the machine can tell whether it wrote.
    MayWrite,
    Writes,
}

#[derive(Clone, Debug)]
pub struct Route {
    pub keys: Keys,
    pub lookup: Option<Box<Lookup>>,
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
    pub effects: Effects,
    pub config_calls: Vec<ConfigCall>,
    /// The plan holds only for statements with these literals.
    pub structural_literals: Vec<(usize, Box<str>)>,
    /// A parameter is used twice, so its type may not be the one that its use as a key suggests.
    pub reuses_parameters: bool,
    /// It reads catalogs or sequences that would show Keyway's own doings.
    pub introspects: bool,
    /// Why it is refused if it needs several machines.
    pub unsplittable: Option<Box<Error>>,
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
        if writes(query).next().is_some() {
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
    pub fn of_code(effects: Effects, keyed: Option<MachineSet>) -> Result<(Self, MachineId)> {
        check_functions(&effects)?;
        let home = MachineSet::only(HOME);
        let machines = match effects.touches_sharded() {
            false => Some(home),
            true if effects.settings => None,
            true if effects.plain || effects.confined_by.is_some() || effects.function_writes_reference => {
                keyed.map(|keyed| keyed.union(home))
            }
            true => keyed.map(MachineSet::or_home),
        };
        let is_opaque = effects.dynamic || effects.defines || effects.changes_rules;
        let Some(machine) = machines.filter(|machines| machines.len() == 1 && !is_opaque).and_then(MachineSet::first)
        else {
            return Err(Error::refusal(
                "this code isn't known to stay on one machine: it uses sharded tables without literal keys, \
                 builds SQL at run time, or mixes DDL with rows",
                "Send its statements from the client, or put them in a function and declare its key with \
                 keyway.route_function.",
            ));
        };
        let ships = machine == HOME && (effects.reference || effects.function_writes_reference);
        Ok((
            Self {
                access: Access::MayWrite,
                ships,
                indexes: effects.indexed,
                ..unparsed(&Text::new("", true), effects)
            },
            machine,
        ))
    }

    /// For a CALL, given what `machines` says of it.
    pub fn machine_of_call(&self, machines: MachineSet) -> Result<MachineId> {
        machines.or_home().first().filter(|_| machines.len() <= 1).ok_or_else(|| {
            Error::refusal(
                "this CALL can't be sent to the machine of its key",
                "Give the argument that keyway.route_function names as a literal or parameter. The procedure can't \
                 also use plain tables or write reference tables.",
            )
        })
    }

    /// Whether it may run a trigger or function that uses other keys than its own, which only the guards check.
    pub fn runs_trusted_code(&self) -> bool {
        self.effects.opaque_function.is_some() || !self.effects.triggers.is_empty() || self.effects.changes_keys
    }

    /// Where it must run. Empty when any machine will do.
    pub fn machines(&self, values: &Values<'_>, map: &ShardMap) -> MachineSet {
        let home = if self.needs_home { MachineSet::only(HOME) } else { MachineSet::EMPTY };
        self.keys.machines(values, map).union(home)
    }

    /// A change to a reference row may cascade to any shard, and an index's entries or a value's duplicate may be in any.
    pub fn reaches_any_shard(&self) -> bool {
        self.ships || self.indexes || self.effects.supplies
    }

    /// Whether it needs more than to be forwarded.
    pub fn has_effects(&self) -> bool {
        let Effects { settings, session_locks, sets_sequence, reads_last_value, changes_rules, defines, .. } =
            self.effects;
        self.reaches_any_shard()
            || settings
            || session_locks
            || sets_sequence
            || reads_last_value
            || changes_rules
            || defines
            || self.effects.conduct.needs_watching()
            || !self.effects.conduct.unguarded.is_empty()
    }
}

/// Writes stand only at the top of a statement and in its WITH.
pub(super) fn writes(query: &Query) -> impl Iterator<Item = &Write> {
    query.with.iter().map(|cte| &cte.query).chain([query]).filter_map(Query::write)
}

pub fn check_functions(effects: &Effects) -> Result<()> {
    if let Some(function) = &effects.internal_function {
        return Err(Error::new(code::NO_PRIVILEGE, format!("only Keyway itself calls keyway.{function}")));
    }
    if let Some(catalog) = &effects.written_catalog {
        return Err(Error::refusal(
            format!("a write to {catalog} would change only one machine's copy"),
            "Use the ALTER statement that has the same effect, or run this on each machine itself.",
        ));
    }
    if effects.conduct.leftovers.listens {
        return Err(Error::refusal(
            "LISTEN is not supported inside a function or DO block",
            "Send it from the client.",
        ));
    }
    if let Some(function) = &effects.supplies_late {
        return Err(Error::refusal(
            format!(
                "deferrable trigger function \"{function}\" may supply a unique value too late for it to be checked"
            ),
            "Make the trigger immediate, or leave the column to its default.",
        ));
    }
    // A statement that changes rules runs on every machine.
    let repeated = effects.opaque_function.as_ref().filter(|_| effects.changes_rules);
    effects.defining_function.as_ref().or(effects.unseen_function.as_ref()).or(repeated).map_or(Ok(()), |function| {
        Err(Error::refusal(
            format!(
                "function \"{function}\" may use sharded tables or change the schema, and would reach only one machine"
            ),
            "Send its statements from the client, or put them in a view.",
        ))
    })
}

pub fn route(text: &Text<'_>, names: Names<'_>, max_depth: usize) -> Result<Route> {
    if text.is(0, "call") {
        // A procedure goes where a function would. The literals keep their order, which is all that a route knows of them.
        let select = format!("SELECT {}", text.slice(1..text.len()));
        let route = route(&Text::new(&select, text.standard_strings), names, max_depth)?;
        return Ok(Route { access: route.access.max(Access::MayWrite), ..route });
    }
    let effects = names.effects(text);
    check_functions(&effects)?;
    check_triggers(&effects, names, max_depth)?;
    if text.level(0).any(|at| text.is(at, "into") && !text.follows(at, &["insert", "merge", "as", "."])) {
        return Err(Error::refusal("SELECT INTO is not supported through Keyway", "Use CREATE TABLE ... AS."));
    }
    let must_parse = effects.touches_sharded() || text.mentions("set_config");
    let tree = match must_parse || effects.reference {
        true => {
            resolve(text, names, max_depth).map(Some).or_else(|error| if must_parse { Err(error) } else { Ok(None) })?
        }
        false => None,
    };
    let route = match tree {
        Some(tree) if effects.opaque_function.is_some() => {
            check_hidden_calls(&tree.query, names).and_then(|()| analyzed(text, tree, effects))
        }
        Some(tree) => analyzed(text, tree, effects),
        None => Ok(unparsed(text, effects)),
    }?;
    whole::check_object_ids(text, &route.effects, names)?;
    let unsplittable = route.effects.sharded.as_ref().and_then(|_| whole::unsplittable(text)).map(Box::new);
    Ok(Route { introspects: route.needs_home && !Introspection::of(text, names).is_empty(), unsplittable, ..route })
}

/// Home has every row of the tables that aren't sharded.
fn unparsed(text: &Text<'_>, effects: Effects) -> Route {
    let may_write = ["insert", "update", "delete", "merge", "share"].into_iter().any(|word| text.mentions(word));
    let may_read = text.mentions("from") || text.mentions("table");
    Route {
        keys: Keys::NONE,
        lookup: None,
        indexes: false,
        needs_home: may_write
            || may_read
            || effects.plain
            || effects.confined_by.is_some()
            || effects.conduct.unread.is_some()
            || effects.volatile && !effects.reads_last_value
            || asks_about_server(text),
        as_written: false,
        access: if may_write || effects.volatile { Access::MayWrite } else { Access::Reads },
        tables: Tables::default(),
        ships: (may_write && effects.reference) || effects.function_writes_reference,
        effects,
        config_calls: Vec::new(),
        structural_literals: Vec::new(),
        reuses_parameters: false,
        introspects: false,
        unsplittable: None,
    }
}

/// OIDs and the like differ between machines, and clients see home's.
fn asks_about_server(text: &Text<'_>) -> bool {
    let telling =
        |name: &String| ["pg_", "reg", "to_reg", "inet_", "format_type"].iter().any(|start| name.starts_with(start));
    (0..text.len()).filter_map(|at| text.name(at)).any(|name| telling(&name))
}

fn analyzed(text: &Text<'_>, tree: Tree, effects: Effects) -> Result<Route> {
    let Tree { query, rels, structural_literals, .. } = tree;
    let node = Node::Query(&query);
    writes(&query).try_for_each(check_write)?;
    let ships = effects.function_writes_reference || writes(&query).any(writes_reference);
    let (access, config_calls) = (Access::of(&query), config_calls(&query)?);
    let mut parameters: Vec<&str> =
        (0..text.len()).filter(|&at| text.kind(at) == Some(Lexed::Parameter)).map(|at| text.at(at)).collect();
    parameters.sort_unstable();
    let locks_copies = node.locks_copies();
    Ok(Route {
        keys: if locks_copies { Keys::All } else { keys::demand(&rels, &query) },
        lookup: (effects.indexed && !locks_copies).then(|| keys::lookup(&rels, &query)).flatten().map(Box::new),
        indexes: effects.indexed
            && access > Access::Reads
            && (effects.opaque_function.is_some() || !effects.triggers.is_empty() || writes(&query).any(changes_index)),
        needs_home: ships
            || effects.confined_by.is_some()
            || node.needs_home()
            || !node.has_sharded()
                && !node.has_keyed_call()
                && (access > Access::Reads || effects.conduct.unread.is_some() || asks_about_server(text)),
        as_written: !ships
            && config_calls.is_empty()
            && effects.confined_by.is_none()
            && locality::is_spread(&rels, &query)
            && writes(&query).all(|write| fires_once(write).is_ok()),
        access,
        tables: Tables::of(&query),
        ships,
        effects,
        config_calls,
        structural_literals,
        reuses_parameters: parameters.windows(2).any(|pair| pair[0] == pair[1]),
        introspects: false,
        unsplittable: None,
    })
}

fn writes_reference(write: &Write) -> bool {
    let target = Node::Table(&write.target);
    let reaches =
        |table: &crate::sql::tree::Table| table.relation().is_some_and(|table| table.has(Trait::ReachesReference));
    !target.has_sharded() && target.any_table(|table| table.is_reference() || reaches(table))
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
        _ => Node::Table(&write.target).any_table(|own| own.relation().is_some_and(|own| own.has(Trait::ReachesIndex))),
    }
}

/// Refuses a write on several machines where each would fire what should fire once.
pub(super) fn fires_once(write: &Write) -> Result<()> {
    match write.target.relation() {
        Some(table) if table.has(Trait::StatementTriggers) => Err(Error::refusal(
            format!("\"{}\" has a statement-level trigger, which would fire on each machine", table.name),
            "Write one key at a time, or use a row-level trigger.",
        )),
        _ => Ok(()),
    }
}

/// Whether a write to a view may assign a column that the subqueries in its condition depend on.
fn may_change_subqueries(write: &Write) -> bool {
    let (Action::Update(set), Some(view)) = (&write.action, write.target.query().and_then(Query::select)) else {
        return true;
    };
    let is_assigned = |expr: &Expr| set.iter().flat_map(|own| &own.columns).any(|&at| view.items.get(at) == Some(expr));
    let is_of_table = matches!(&view.from[..], [From::Table(base)] if base.is_sharded());
    !is_of_table || view.filter.iter().map(Node::Expr).any(|own| own.has_sharded() && own.any_expr(is_assigned))
}

pub(super) fn check_write(write: &Write) -> Result<()> {
    let Some(table) = write.target.relation().filter(|_| Node::Table(&write.target).has_sharded()) else {
        return Ok(());
    };
    let refuse = |cause: &str, hint: &str| Err(Error::refusal(format!("{cause} of \"{}\"", table.name), hint));
    let is_view = write.target.query().is_some();
    if table.has(Trait::Rules) || (is_view && table.has(Trait::RowTriggers)) {
        return refuse("Keyway can't follow the rules or INSTEAD OF triggers", "Write to the tables themselves.");
    }
    let Some(key) = target_key(&write.target) else {
        return refuse("the shard key is not a column", "Write to the sharded table itself.");
    };
    let (mut sharded, mut checks_new_rows) = (0, false);
    Node::Table(&write.target).any_table(|table| {
        sharded += usize::from(table.is_sharded());
        checks_new_rows |= table.relation().is_some_and(|own| own.has(Trait::CheckOption));
        false
    });
    match &write.action {
        // The conditions bound the keys that the subqueries need for the old rows only.
        Action::Update(_) | Action::Merge(_) if sharded > 1 && checks_new_rows && may_change_subqueries(write) => {
            return refuse("the check option can't evaluate the subqueries", "Write to the table itself.");
        }
        Action::Insert(insert) => {
            if sharded > 1 {
                return refuse("an INSERT can't evaluate the subqueries", "Insert into the table itself.");
            }
            let Some(conflict) = &insert.conflict else { return Ok(()) };
            let is_given = |column: &usize| {
                let Some(at) = insert.columns.iter().position(|own| own == column) else { return false };
                keys::listed_rows(insert).is_none_or(|rows| rows.iter().any(|row| row[at].kind != Kind::Default))
            };
            // Only a default that never repeats is allowed in place of a global index.
            let may_repeat = |column: &usize| {
                let own = &table.columns[*column];
                let is_filled = own.default.is_some() || own.generated.is_some();
                is_given(column) || is_filled && table.global_indexes.iter().any(|index| index.column == *column)
            };
            let mut loose =
                keys::base_table(&write.target).relation().into_iter().flat_map(|base| &base.unique_without_key);
            let may_lie_elsewhere = match (&conflict.columns, &conflict.constraint) {
                (Some(columns), _) => {
                    !key.columns.iter().all(|own| columns.contains(&own.index))
                        && table.id_column.is_none_or(|id| !columns.contains(&id))
                }
                (_, Some(name)) => loose.any(|index| index.name == *name),
                _ => loose.any(|index| is_view || index.columns.iter().all(may_repeat)),
            };
            if may_lie_elsewhere {
                return refuse(
                    "ON CONFLICT must name the shard key",
                    "A conflict on other columns may lie on another machine.",
                );
            }
            // An ORM's upsert repeats the row's own key, as a constant.
            let repeats = |value: &Expr| {
                let is_given = keys::key_positions(insert, &key).all(|at| at.is_some());
                value.constant().is_some() && is_given && keys::listed_rows(insert).is_some_and(|rows| rows.len() == 1)
            };
            let mut changes =
                key.columns.iter().filter_map(|&own| key_change(&conflict.set, own, Some(conflict.excluded)));
            if changes.any(|change| !repeats(&change.value)) {
                return refuse("ON CONFLICT can't change the shard key", "Use a separate UPDATE.");
            }
        }
        Action::Merge(clauses) => {
            let is_joined = |column, value: &Expr| {
                let mut pairs = write.filter.iter().flat_map(Expr::equated);
                matches!(value.kind, Kind::Column(_))
                    && pairs.any(|(own, other)| own.kind == Kind::Column(column) && other == value)
            };
            let changes = |action: &Action| {
                let Action::Update(set) = action else { return false };
                key.columns
                    .iter()
                    .any(|&own| key_change(set, own, None).is_some_and(|change| !is_joined(own, &change.value)))
            };
            if clauses.iter().filter_map(|clause| clause.action.as_ref()).any(changes) {
                return refuse("MERGE can't change the shard key", "Use a separate UPDATE.");
            }
        }
        Action::Update(_) | Action::Delete => {}
    }
    Ok(())
}

/// Across machines, one must make all the calls of `set_config`, so that the last of them counts. Gives whether
/// there is any.
pub fn keep_settings_at_home(query: &mut Query) -> bool {
    let mut found = false;
    NodeMut::Query(query).walk(&mut |node| {
        if let NodeMut::Expr(Expr { kind: Kind::Call(call), .. }) = node
            && call.name == "set_config"
        {
            (call.facts.home, found) = (true, true);
        }
        true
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
    let mut calls = Vec::new();
    // pg_dump sets what only some versions have by `set_config(name, ...) FROM pg_settings WHERE name = '...'`.
    let constant = |name: &Expr| {
        let mut equal = query.filter().iter().flat_map(Expr::equated).filter(|(own, _)| *own == name);
        name.constant().or_else(|| equal.find_map(|(_, value)| value.constant()))
    };
    let unreadable = Node::Query(query).any_expr(|expr| {
        let (Some("set_config"), [name, _, local]) = (expr.call().map(|call| call.name.as_str()), &expr.args[..])
        else {
            return false;
        };
        let word = ["true", "false"].into_iter().find(|word| *local == Expr::sql(*word));
        let word = word.map(|word| Constant::new(Origin::Literal { text: format!("'{word}'").into(), position: None }));
        let call = constant(name).zip(word.or_else(|| local.constant()));
        call.map(|(name, local)| calls.push(ConfigCall { name, local })).is_none()
    });
    if unreadable {
        return Err(Error::refusal(
            "Keyway can't tell which setting this set_config changes",
            "Give its first and last arguments as literals or parameters.",
        ));
    }
    Ok(calls)
}
