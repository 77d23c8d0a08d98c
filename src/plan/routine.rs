//! Functions and triggers that use sharded tables. They run on one machine and see only its rows, so
//! each must keep to one key: by an admin's word, or because all its statements can be shown to.

use std::collections::HashMap;

use super::checks::{check_functions, check_write};
use super::variables::{Subject, parameter, variables};
use super::{body, keys, references};
use crate::error::{Error, Result};
use crate::placement::KeyKind;
use crate::placement::schema::{Event, Function, Relation, Trigger};
use crate::sql::bind::{Abridged, Variables, bind, bind_with};
use crate::sql::constant::Origin;
use crate::sql::names::{Effect, Effects, Names};
use crate::sql::quote;
use crate::sql::text::Text;
use crate::sql::tree::{Call, Expr, Keyed, Kind, Query, Table, Tree};
use crate::sql::walk::{Node, NodeMut};

/// How deep functions may call each other and still be followed.
const MAX_CALLS: usize = 12;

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
    let mut tree = bind(text, names, max_depth, abridged)?;
    references::tie_joins(&mut tree.query);
    Prover::new(max_depth).find_keys(&mut tree.query, names).map(|()| tree)
}

/// Refuses a COPY or TRUNCATE whose triggers, checks or defaults would miss rows.
pub fn check_bulk_write(table: &Relation, event: Event, names: Names<'_>, max_depth: usize) -> Result<()> {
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
    let Some(Trigger { table, function, .. }) = unproven else { return Ok(()) };
    Err(Error::refusal(
        format!(
            "trigger function \"{}\" on \"{}\" may use other keys' rows, and would see only one machine's",
            function.name, table.name
        ),
        format!(
            "Tie each sharded table in it to the key of NEW or OLD. If it does keep to that key, declare so with \
             keyway.route_function({}, 'NEW').",
            quote::literal(&function.name)
        ),
    ))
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
        "Give the argument that keyway.route_function names as a literal or parameter, for one key in a statement, \
         or as the shard key of the rows that it is called for.",
    )
}

struct Prover {
    max_depth: usize,
    /// For each function, by address, the position and kind of the argument that it keeps to.
    proven: HashMap<usize, Option<(usize, KeyKind)>>,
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
                match self.key_of_call(&call.name, keyed, names) {
                    Ok(key) => keyed.key = Some(key),
                    Err(error) => found = Err(error),
                }
            }
            found.is_ok()
        });
        found
    }

    /// Types aren't resolved, so all the functions that the call could mean must agree.
    fn key_of_call(&mut self, name: &str, call: &Keyed, names: Names<'_>) -> Result<(usize, KeyKind)> {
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
            let (position, kind) = self.key_of_function(function, names).ok_or_else(|| not_routed(name))?;
            if let Some(other) = self.second_key(function, position, names) {
                return Err(Error::refusal(
                    format!(
                        "function \"{name}\" also finds rows by its argument \"{other}\", which may be another machine's key"
                    ),
                    "Split it into one function for each key, and call them in one transaction.",
                ));
            }
            if !effects.key_kinds.is_empty() && !effects.key_kinds.contains(&Some(kind)) {
                return Err(Error::refusal(
                    format!("function \"{name}\" is routed by an argument of another type than its tables' keys"),
                    "Give the argument the key's type, or name another with keyway.route_function.",
                ));
            }
            let by_name =
                call.labels.iter().position(|label| label.as_ref() == Some(&function.routine.arguments[position].name));
            let operand = by_name.or_else(|| (call.labels.get(position) == Some(&None)).then_some(position));
            let key = operand.map(|operand| (operand, kind)).filter(|key| agreed.is_none_or(|other| other == *key));
            agreed = Some(key.ok_or_else(|| {
                Error::refusal(
                    format!("Keyway can't tell the key of this call of function \"{name}\""),
                    "Pass the argument that keyway.route_function names. Overloads must agree on its place and type.",
                )
            })?);
        }
        agreed.ok_or_else(|| not_routed(name))
    }

    fn key_of_function(&mut self, function: &Function, names: Names<'_>) -> Option<(usize, KeyKind)> {
        let mut arguments = function.routine.arguments.iter().enumerate();
        if let Some(rule) = &function.routine.rule {
            let (position, argument) =
                arguments.find(|(at, own)| own.name == *rule || format!("${}", at + 1) == *rule)?;
            return Some((position, argument.key_kind?));
        }
        let address = std::ptr::from_ref(function).addr();
        if self.proven.contains_key(&address) || self.depth >= MAX_CALLS {
            return self.proven.get(&address).copied().flatten();
        }
        // A function that calls itself finds this.
        self.proven.insert(address, None);
        self.depth += 1;
        let found = arguments.find(|(_, own)| self.keeps_to(Subject::Argument(function, own), function, names));
        self.depth -= 1;
        let key = found.and_then(|(position, argument)| Some((position, argument.key_kind?)));
        self.proven.insert(address, key);
        key
    }

    /// An admin's word counts for what can't be read, and not against a statement that plainly keeps to another argument.
    fn second_key<'f>(&mut self, function: &'f Function, declared: usize, names: Names<'_>) -> Option<&'f str> {
        let body = function.source.as_deref().filter(|_| function.routine.rule.is_some()).and_then(body::read)?;
        if self.depth >= MAX_CALLS {
            return None;
        }
        self.depth += 1;
        let path = own_path(function);
        let names = Names { path: path.as_deref().unwrap_or(names.path), ..names };
        let mut keeps_to = |argument, sql: &str| {
            let subject = Subject::Argument(function, argument);
            let known = variables(subject, &body, names, self.max_depth);
            known.and_then(|known| self.prove_statement(subject, sql, &known, names)).is_some()
        };
        let arguments = &function.routine.arguments;
        let found = body.statements.iter().find_map(|own| match keeps_to(&arguments[declared], &own.sql) {
            true => None,
            false => arguments.iter().find(|other| other.key_kind.is_some() && keeps_to(other, &own.sql)),
        });
        self.depth -= 1;
        found.map(|argument| argument.name.as_str())
    }

    fn trigger_keeps(&mut self, trigger: &Trigger, names: Names<'_>) -> bool {
        let table = names.schema.relation(&trigger.table.schema, &trigger.table.name);
        table.zip(names.schema.trigger_function(trigger)).is_some_and(|(table, function)| {
            function.routine.rule.as_deref() == Some("new") || self.keeps_to(Subject::Row(table), function, names)
        })
    }

    fn keeps_to(&mut self, subject: Subject<'_>, function: &Function, names: Names<'_>) -> bool {
        let own_path = own_path(function);
        let names = Names { path: own_path.as_deref().unwrap_or(names.path), ..names };
        let source = function.source.as_deref().filter(|_| function.routine.is_sql && subject.key().is_some());
        let Some(body) =
            source.filter(|source| !names.effects_of_code(source).has(Effect::Dynamic)).and_then(body::read)
        else {
            return false;
        };
        let Some(known) = variables(subject, &body, names, self.max_depth) else { return false };
        body.statements.iter().all(|own| self.prove_statement(subject, &own.sql, &known, names).is_some())
    }

    /// Succeeds if it keeps to the subject. The triggers that it fires are among those of the client's statement, and
    /// are checked with them.
    fn prove_statement(&mut self, subject: Subject<'_>, sql: &str, known: &Variables, names: Names<'_>) -> Option<()> {
        let text = Text::new(sql, true);
        let effects = names.effects(&text);
        check_functions(&effects).ok()?;
        if !effects.touches_sharded() {
            return Some(());
        }
        let (key, kind) = subject.key()?;
        let Tree { mut query, rels, .. } = bind_with(&text, names, self.max_depth, known, None).ok()?;
        check_hidden_calls(&query, names).ok()?;
        self.find_keys(&mut query, names).ok()?;
        NodeMut::Query(&mut query).replace(&mut |expr| subject.is_key(expr).then(|| parameter(key)));
        if let Subject::Row(table) = subject {
            tie_by_identity(&mut query, table, key);
        }
        query.writes().try_for_each(check_write).ok()?;
        keys::demand(&rels, &query).is_only(kind, key).then_some(())
    }
}

fn own_path(function: &Function) -> Option<Vec<String>> {
    Some(Text::new(function.routine.search_path.as_deref()?, true).names().collect())
}

/// Some clauses are kept as text, where no key can be found for a call.
pub(super) fn check_hidden_calls(query: &Query, names: Names<'_>) -> Result<()> {
    let hidden = Node::Query(query).exprs().into_iter().find_map(|expr| {
        let Kind::Template(parts) = &expr.kind else { return None };
        names.effects_of_code(&parts.join(" ")).opaque_function
    });
    hidden.map_or(Ok(()), |function| Err(not_routed(&function)))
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
