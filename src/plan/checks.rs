//! Calls and writes that are refused, in a client's statement or in a function's.

use super::keys::{self, key_changes, target_key};
use crate::error::{Error, Result, code, field};
use crate::placement::schema::{Event, Relation, Trait, UniqueIndex};
use crate::sql::names::{Conduct, Effect, Effects};
use crate::sql::tree::{Action, Expr, From, Kind, Query, Write};
use crate::sql::walk::Node;

/// The constraint in the refusal of a write whose statement-level triggers `exec::interpreter` may be able to fire.
pub const NEEDS_FIRING: &str = "keyway_firing";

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
    if let Some(function) = &effects.conduct.sets_late {
        return Err(Error::refusal(
            format!(
                "deferrable trigger function \"{function}\" may change a setting too late for the session to keep it"
            ),
            "Make the trigger immediate, or have it use SET LOCAL.",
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
    let Conduct { cascades_to, used_by_code, .. } = &effects.conduct;
    if cascades_to.iter().any(|family| used_by_code.contains(family)) {
        return Err(Error::refusal(
            "a foreign key's action across machines comes after this statement's code, which uses the table that it changes",
            "Change the rows that point to the others first, or send the code's statements from the client.",
        ));
    }
    // A statement that changes rules runs on every machine.
    let repeated = effects.opaque_function.as_ref().filter(|_| effects.has(Effect::ChangesRules));
    effects.defining_function.as_ref().or(effects.unseen_function.as_ref()).or(repeated).map_or(Ok(()), |function| {
        Err(Error::refusal(
            format!(
                "function \"{function}\" may use sharded tables or change the schema, and would reach only one machine"
            ),
            "Send its statements from the client, or put them in a view.",
        ))
    })
}

/// Refuses a write on several machines where each would fire what should fire once.
pub(super) fn fires_once(write: &Write) -> Result<()> {
    let may_be = |event| match &write.action {
        Action::Insert(insert) => event == Event::Insert || event == Event::Update && insert.conflict.is_some(),
        Action::Delete => event == Event::Delete,
        // An UPDATE may move rows, by deleting and inserting them.
        Action::Update(_) | Action::Merge(_) => true,
    };
    write.target.relation().map_or(Ok(()), |table| check_fires_once(table, write.fired_apart, may_be))
}

pub(super) fn check_fires_once(
    table: &Relation,
    fired_apart: Option<u32>,
    may_be: impl Fn(Event) -> bool,
) -> Result<()> {
    let Some(trigger) = table.triggers_on_machines(fired_apart).find(|own| own.is_statement && may_be(own.on)) else {
        return Ok(());
    };
    let cause = format!("\"{}\" has a statement-level trigger, which would fire on each machine", trigger.table.name);
    Err(Error::refusal(cause, "Write one key at a time, or use a row-level trigger.")
        .with(field::CONSTRAINT, NEEDS_FIRING))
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

/// The unique indexes under which an INSERT's ON CONFLICT may be meant for a row on another machine.
pub(super) fn arbiters_elsewhere(write: &Write) -> Vec<&UniqueIndex> {
    let Some((insert, conflict)) = write.insert().and_then(|own| Some((own, own.conflict.as_ref()?))) else {
        return Vec::new();
    };
    let Some(base) = keys::base_table(&write.target).relation() else { return Vec::new() };
    let is_view = write.target.query().is_some();
    let may_repeat = |column: &usize| {
        let at = insert.columns.iter().position(|own| own == column);
        at.is_some_and(|at| {
            keys::listed_rows(insert).is_none_or(|rows| rows.iter().any(|row| row[at].kind != Kind::Default))
        })
    };
    let names_key = |columns: &[usize]| {
        target_key(&write.target).is_some_and(|key| key.columns.iter().all(|own| columns.contains(&own.index)))
    };
    let is_arbiter = |index: &&UniqueIndex| match (&conflict.columns, &conflict.constraint) {
        (Some(columns), _) if is_view => !names_key(columns),
        (Some(columns), _) => {
            index.columns.iter().all(|own| columns.contains(own))
                && columns.iter().all(|own| index.columns.contains(own))
        }
        (_, Some(name)) => index.name == *name,
        _ => is_view || index.is_exact || index.columns.iter().all(may_repeat),
    };
    base.unique_without_key.iter().filter(is_arbiter).collect()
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
    let target = Node::Table(&write.target);
    let sharded = target.tables().into_iter().filter(|table| table.is_sharded()).count();
    let checks_new_rows = target.any_table(|table| table.has(Trait::CheckOption));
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
            if arbiters_elsewhere(write).iter().any(|index| !index.is_exact) {
                return refuse(
                    "ON CONFLICT can't look on other machines for a trusted column",
                    "Name the shard key in the conflict, or have keyway.trust_unique check the column again.",
                );
            }
            // An ORM's upsert repeats the row's own key, as a constant.
            let repeats = |value: &Expr| {
                let is_given = keys::key_positions(insert, &key).all(|at| at.is_some());
                value.constant().is_some() && is_given && keys::listed_rows(insert).is_some_and(|rows| rows.len() == 1)
            };
            if key_changes(&key, &conflict.set, Some(conflict.excluded)).iter().any(|(_, value)| !repeats(value)) {
                return refuse("ON CONFLICT can't change the shard key", "Use a separate UPDATE.");
            }
        }
        Action::Merge(clauses) => {
            let is_joined = |column, value: &Expr| {
                let mut pairs = write.filter.iter().flat_map(Expr::equated);
                value.is_column() && pairs.any(|(own, other)| own.kind == Kind::Column(column) && other == value)
            };
            let changes = |action: &Action| {
                let Action::Update(set) = action else { return false };
                key_changes(&key, set, None).into_iter().any(|(column, value)| !is_joined(column, value))
            };
            if clauses.iter().filter_map(|clause| clause.action.as_ref()).any(changes) {
                return refuse("MERGE can't change the shard key", "Use a separate UPDATE.");
            }
        }
        Action::Update(_) | Action::Delete => {}
    }
    Ok(())
}
