//! Functions and triggers that use sharded tables. They run on one machine and see only its rows, so
//! each must keep to the keys that it is given: by an admin's word, or because all its statements can be shown to.

use std::collections::HashMap;

use itertools::Itertools;

use super::checks::{NEEDS_FIRING, check_fires_once, check_functions, check_write};
use super::variables::{Subject, parameter, variables};
use super::{body, keys, references};
use crate::error::{Error, Result, field};
use crate::placement::KeyKind;
use crate::placement::schema::{Event, Function, Relation, Trigger};
use crate::sql::bind::{Abridged, Variables, bind, bind_inlined, bind_with};
use crate::sql::constant::Origin;
use crate::sql::names::{Effect, Effects, Names, own_path};
use crate::sql::quote;
use crate::sql::text::Text;
use crate::sql::tree::{Call, Expr, Keyed, Kind, Query, Table, Tree};
use crate::sql::walk::{Node, NodeMut};

/// How deep functions may call each other and still be followed.
const MAX_CALLS: usize = 12;

/// The constraint in the refusal of code that `exec::interpreter` may be able to run.
pub const NEEDS_INTERPRETER: &str = "keyway_interpreter";

pub(super) fn for_interpreter(refusal: Error) -> Error {
    refusal.with(field::CONSTRAINT, NEEDS_INTERPRETER)
}

/// Binds a statement, and finds the key of each call that needs one.
pub fn resolve(text: &Text<'_>, names: Names<'_>, max_depth: usize) -> Result<Tree> {
    resolve_with(text, names, max_depth, None)
}

pub(super) fn resolve_with(
    text: &Text<'_>,
    names: Names<'_>,
    max_depth: usize,
    abridged: Abridged<'_>,
) -> Result<Tree> {
    let tree = with_keys(bind(text, names, max_depth, abridged)?, names, max_depth);
    tree.or_else(|error| resolve_inlined(text, names, max_depth).map_err(|_| error))
}

/// The same, with the queries of functions in place of their calls.
pub(super) fn resolve_inlined(text: &Text<'_>, names: Names<'_>, max_depth: usize) -> Result<Tree> {
    with_keys(bind_inlined(text, names, max_depth)?, names, max_depth)
}

fn with_keys(mut tree: Tree, names: Names<'_>, max_depth: usize) -> Result<Tree> {
    references::tie_joins(&mut tree.query);
    Prover::new(max_depth).find_keys(&mut tree.query, names).map(|()| tree).map_err(for_interpreter)
}

/// Refuses a COPY or TRUNCATE whose triggers, checks or defaults would miss rows.
pub fn check_bulk_write(table: &Relation, event: Event, names: Names<'_>, max_depth: usize) -> Result<()> {
    check_fires_once(table, names.fired_apart, |own| own == event)?;
    let effects = names.effects_of_write(table, event);
    check_functions(&effects)?;
    check_triggers(&effects, names, max_depth)?;
    effects.confined_by.filter(|_| table.key().is_some()).map_or(Ok(()), |why| {
        Err(Error::refusal(
            format!("{why}, whose rows only the home machine has"),
            "Make that table a reference table, or shard it by the same key.",
        ))
    })
}

pub(super) fn check_triggers(effects: &Effects, names: Names<'_>, max_depth: usize) -> Result<()> {
    let mut prover = Prover::new(max_depth);
    let unproven = effects.triggers.iter().find(|own| !prover.trigger_keeps(own, names));
    let Some(Trigger { table, function, is_statement, .. }) = unproven else { return Ok(()) };
    let refusal = Error::refusal(
        format!(
            "trigger function \"{}\" on \"{}\" may use other keys' rows, and would see only one machine's",
            function.name, table.name
        ),
        format!(
            "Tie each sharded table in it to the key of NEW or OLD. If it does keep to that key, declare so with \
             keyway.route_function({}, 'NEW').",
            quote::literal(&function.name)
        ),
    );
    Err(if *is_statement { refusal.with(field::CONSTRAINT, NEEDS_FIRING) } else { refusal })
}

pub(super) fn not_routed(function: &str) -> Error {
    Error::refusal(
        format!("function \"{function}\" may use sharded tables, and isn't known to keep to one key"),
        format!(
            "If it keeps to the key in one argument, declare so with keyway.route_function({}, 'argument'). \
             Otherwise send its statements from the client, or put them in a view.",
            quote::literal(function)
        ),
    )
}

pub(super) fn unplaced(call: &Call) -> Error {
    if call.facts.home {
        return Error::refusal(
            format!("function \"{}\" needs both its key's machine and the home machine", call.name),
            "It uses a plain table, or writes or locks a reference table's rows. Shard that table by the same key, or use it in a \
             statement of its own.",
        );
    }
    Error::refusal(
        format!("this call of function \"{}\" can't be sent to the machine of its key", call.name),
        "Give the argument that keyway.route_function names as a literal or parameter, with all keys on one machine, \
         or as the shard key of the rows that it is called for.",
    )
}

/// Each by its position, with its kind.
type KeyArguments = Vec<(usize, KeyKind)>;

struct Prover {
    max_depth: usize,
    /// For each function, by address, the arguments that it keeps to.
    proven: HashMap<usize, Option<KeyArguments>>,
    depth: usize,
}

impl Prover {
    fn new(max_depth: usize) -> Self {
        Self { max_depth, proven: HashMap::new(), depth: 0 }
    }

    fn find_keys(&mut self, query: &mut Query, names: Names<'_>) -> Result<()> {
        let mut found = Ok(());
        NodeMut::Query(query).walk(&mut |node| {
            if let NodeMut::Expr(Expr { kind: Kind::Call(call), .. }) = node
                && let Some(keyed) = &mut call.keyed
            {
                match self.keys_of_call(&call.name, keyed, names) {
                    Ok(keys) => keyed.keys = keys,
                    Err(error) => found = Err(error),
                }
            }
            found.is_ok()
        });
        found
    }

    /// Types aren't resolved, so all the functions that the call could mean must agree.
    fn keys_of_call(&mut self, name: &str, call: &Keyed, names: Names<'_>) -> Result<KeyArguments> {
        let fits = |function: &&Function| {
            let is_known = |label: &String| function.routine.arguments.iter().any(|own| own.name == *label);
            (function.routine.arity.0..=function.routine.arity.1).contains(&call.labels.len())
                && call.labels.iter().flatten().all(is_known)
        };
        let mut agreed = None;
        for function in names.functions(&call.name).into_iter().filter(fits) {
            let effects = names.effects_of_function(function);
            if !effects.touches_sharded() {
                continue;
            }
            if effects.key_kinds.contains(&None) {
                return Err(Error::refusal(
                    format!(
                        "function \"{name}\" uses a table with a compound, salted or range key, so no argument can route it"
                    ),
                    "Send its statements from the client, or put them in a view.",
                ));
            }
            let keys = self.keys_of_function(function, names).ok_or_else(|| not_routed(name))?;
            if !effects.key_kinds.is_empty() && keys.iter().any(|(_, kind)| !effects.key_kinds.contains(&Some(*kind))) {
                return Err(Error::refusal(
                    format!("function \"{name}\" is routed by an argument of another type than its tables' keys"),
                    "Give the argument the key's type, or name another with keyway.route_function.",
                ));
            }
            let operand = |(position, kind): (usize, KeyKind)| {
                let name = &function.routine.arguments[position].name;
                let by_name = call.labels.iter().position(|label| label.as_ref() == Some(name));
                Some((by_name.or_else(|| (call.labels.get(position) == Some(&None)).then_some(position))?, kind))
            };
            let operands = keys.into_iter().map(operand).collect::<Option<KeyArguments>>();
            agreed = Some(operands.filter(|own| agreed.as_ref().is_none_or(|other| other == own)).ok_or_else(|| {
                Error::refusal(
                    format!("Keyway can't tell the key of this call of function \"{name}\""),
                    "Pass the argument that keyway.route_function names. Overloads must agree on its place and type.",
                )
            })?);
        }
        agreed.ok_or_else(|| not_routed(name))
    }

    fn keys_of_function(&mut self, function: &Function, names: Names<'_>) -> Option<KeyArguments> {
        let address = std::ptr::from_ref(function).addr();
        if self.proven.contains_key(&address) || self.depth >= MAX_CALLS {
            return self.proven.get(&address).cloned().flatten();
        }
        let arguments = &function.routine.arguments;
        let is_declared = |&at: &usize| {
            function
                .routine
                .rule
                .as_ref()
                .is_some_and(|own| *own == arguments[at].name || *own == format!("${}", at + 1))
        };
        let with_kinds =
            |found: Vec<usize>| found.into_iter().map(|at| Some((at, arguments[at].key_kind?))).collect::<Option<_>>();
        let declared: Vec<usize> = (0..arguments.len()).filter(is_declared).collect();
        // A function that calls itself finds this.
        self.proven.insert(address, with_kinds(declared.clone()).filter(|_| !declared.is_empty()));
        self.depth += 1;
        let all: Vec<usize> = (0..arguments.len()).collect();
        let found = match function.routine.rule {
            Some(_) if declared.is_empty() => None,
            // An admin's word counts for what can't be read, and not against a statement that plainly keeps to other arguments.
            Some(_) => {
                let [own, any] = [&declared, &all].map(|among| self.arguments_used(function, among, names));
                let others = own.iter().flatten().zip(any.into_iter().flatten()).filter(|(own, _)| own.is_none());
                Some(declared.iter().copied().chain(others.flat_map(|(_, any)| any).flatten()).unique().collect())
            }
            None => all.chunks(1).chain([&all[..]]).find_map(|among| {
                let used = self.arguments_used(function, among, names).filter(|_| is_static(function, names))?;
                let used: Vec<usize> =
                    used.into_iter().collect::<Option<Vec<_>>>()?.into_iter().flatten().unique().collect();
                Some(if used.is_empty() { among.get(..1)?.to_vec() } else { used })
            }),
        };
        self.depth -= 1;
        let keys = found.and_then(with_kinds);
        self.proven.insert(address, keys.clone());
        keys
    }

    /// For each of the function's statements, those of these arguments that it keeps to, if it does.
    fn arguments_used(
        &mut self,
        function: &Function,
        among: &[usize],
        names: Names<'_>,
    ) -> Option<Vec<Option<Vec<usize>>>> {
        let arguments = &function.routine.arguments;
        let subjects: Vec<Subject<'_>> = among.iter().map(|&at| Subject::Argument(function, &arguments[at])).collect();
        let position = |parameter: usize| arguments.iter().position(|own| own.number == Some(parameter + 1));
        let used = self.parameters_used(&subjects, function, names)?;
        Some(used.into_iter().map(|own| own?.into_iter().map(position).collect()).collect())
    }

    fn trigger_keeps(&mut self, trigger: &Trigger, names: Names<'_>) -> bool {
        let table = names.schema.relation(&trigger.table.schema, &trigger.table.name);
        table.zip(names.schema.trigger_function(trigger)).is_some_and(|(table, function)| {
            let mut used = || self.parameters_used(&[Subject::Row(table)], function, names);
            function.routine.rule.as_deref() == Some("new")
                || is_static(function, names) && used().is_some_and(|all| all.iter().all(Option::is_some))
        })
    }

    /// The same in terms of the subjects' parameters. A subject that the code changes is left out.
    fn parameters_used(
        &mut self,
        subjects: &[Subject<'_>],
        function: &Function,
        names: Names<'_>,
    ) -> Option<Vec<Option<Vec<usize>>>> {
        let own_path = own_path(function);
        let names = Names { path: own_path.as_deref().unwrap_or(names.path), ..names };
        let (body, mut known, mut kept) = (body::read(function.source.as_deref()?)?, Variables::default(), Vec::new());
        for &subject in subjects {
            if let Some(own) = variables(subject, &body, names, self.max_depth) {
                known.extend(own);
                kept.push(subject);
            }
        }
        let statements = body.statements.iter().map(|own| self.prove_statement(&kept, &own.sql, &known, names));
        (!kept.is_empty()).then(|| statements.collect())
    }

    /// The subjects' parameters that it keeps to. The triggers that it fires are among those of the client's statement,
    /// and are checked with them.
    fn prove_statement(
        &mut self,
        subjects: &[Subject<'_>],
        sql: &str,
        known: &Variables,
        names: Names<'_>,
    ) -> Option<Vec<usize>> {
        let text = Text::new(sql, true);
        let effects = names.effects(&text);
        check_functions(&effects).ok()?;
        if !effects.touches_sharded() {
            return Some(Vec::new());
        }
        let keys: Vec<(usize, KeyKind)> = subjects.iter().filter_map(|own| own.key()).collect();
        let Tree { mut query, rels, .. } = bind_with(&text, names, self.max_depth, known, None).ok()?;
        check_hidden_calls(&query, names).ok()?;
        self.find_keys(&mut query, names).ok()?;
        for (&subject, &(key, _)) in subjects.iter().zip(&keys) {
            NodeMut::Query(&mut query).replace(&mut |expr| subject.is_key(expr).then(|| parameter(key)));
            if let Subject::Row(table) = subject {
                tie_by_identity(&mut query, table, key);
            }
        }
        query.writes().try_for_each(check_write).ok()?;
        Some(keys::demand(&rels, &query).among(&keys).parameters()?.into_iter().map(|(at, _)| at).collect())
    }
}

/// Whether all that it runs stands in its body.
fn is_static(function: &Function, names: Names<'_>) -> bool {
    function.routine.is_sql
        && function.source.as_deref().is_some_and(|own| !names.effects_of_code(own).has(Effect::Dynamic))
}

/// Some clauses are kept as text, where no key can be found for a call.
pub(super) fn check_hidden_calls(query: &Query, names: Names<'_>) -> Result<()> {
    let hidden = Node::Query(query).exprs().into_iter().find_map(|expr| {
        let Kind::Template(parts) = &expr.kind else { return None };
        names.effects_of_code(&parts.join(" ")).opaque_function
    });
    hidden.map_or(Ok(()), |function| Err(for_interpreter(not_routed(&function))))
}

/// Adds the key to conditions such as `orders.id = NEW.order_id`, where both name one row of one table.
fn tie_by_identity(query: &mut Query, row: &Relation, key: usize) {
    let relation = |table: &Table| Some((table.rel, table.relation()?.clone()));
    let tables: HashMap<_, _> = Node::Query(query).tables().into_iter().filter_map(relation).collect();
    let implied = |(own, value): (&Expr, &Expr)| {
        let (Kind::Column(column), Kind::Constant(constant)) = (&own.kind, &value.kind) else { return None };
        let (Origin::Parameter(field), table) = (&constant.origin, tables.get(&column.rel)?) else { return None };
        let (own_key, _) = table.hashed_key()?;
        let identity = table.columns.get(column.index)?.identifies.as_ref()?;
        (row.columns.get(*field)?.identifies.as_ref() == Some(identity))
            .then(|| Expr::equals(Expr::column(column.rel, own_key), parameter(key)))
    };
    NodeMut::Query(query).each_query(|query| {
        let added: Vec<Expr> = query.filter().iter().flat_map(Expr::equated).filter_map(implied).collect();
        query.add_filter(added);
    });
}
