//! A write that needs several machines, to a table with statement-level triggers. The machines hold those back, and they are
//! interpreted once, before or after it.

use std::rc::Rc;

use itertools::Itertools;
use serde::Deserialize;

use super::evaluate::{Datum, Type};
use super::frame::{Frame, Held, Transition, Variable};
use super::{run_statement, steps};
use crate::error::{Error, Result, code};
use crate::exec::budget::Budget;
use crate::exec::copy::execute_copy;
use crate::exec::{Call, Context, Outcome, StatementRun};
use crate::placement::MachineSet;
use crate::placement::schema::Relation;
use crate::sql::command::{Command, classify};
use crate::sql::copy::Subject;
use crate::sql::program::{Obstacle, Step, read_plpgsql};
use crate::sql::text::Text;
use crate::sql::{columns, quote};
use crate::wire::oid;
use crate::wire::request::Value;

#[derive(Deserialize)]
struct Trigger {
    name: String,
    function: String,
    source: String,
    is_before: bool,
    operations: Vec<String>,
    /// Those of UPDATE OF.
    columns: Vec<String>,
    old_table: Option<String>,
    new_table: Option<String>,
    argument_count: u32,
    /// An array as text.
    arguments: Option<String>,
    obstacle: Option<Obstacle>,
}

/// A statement's one write.
struct Write<'a> {
    table: &'a Relation,
    /// In the order of their BEFORE triggers, which is the reverse of the others'.
    operations: Vec<&'static str>,
    assigned: Vec<String>,
}

/// Some of the rows that it has changed, as `keyway.take_transitions` gives them.
struct Changed {
    operation: String,
    is_old: bool,
    items: String,
}

impl<'a> Write<'a> {
    fn of(text: &Text<'_>, context: &'a Context) -> Result<Self, Obstacle> {
        let start = |at: usize| {
            let verbs =
                [("insert into", "INSERT"), ("delete from", "DELETE"), ("merge into", "MERGE"), ("update", "UPDATE")];
            let own = verbs.into_iter().find_map(|(words, verb)| Some((text.after(at, words)?, verb)));
            own.filter(|_| !text.follows(at, &["for", "key", "do", "then", ".", "as"]))
        };
        let (name, verb, target) = match classify(text) {
            Ok(Command::Copy(ref copy)) if let Subject::Table(name) = &copy.subject => {
                (name.clone(), "INSERT", text.len())
            }
            _ => {
                let (target, verb) =
                    (0..text.len()).filter_map(start).exactly_one().map_err(|_| "a statement of several writes")?;
                let target = text.skip(target, &["only"]);
                (text.qualified_name(target).unwrap_or_default().0, verb, target)
            }
        };
        let table = context.names().relation(&name).filter(|own| own.key().is_some() && verb != "MERGE");
        let table = table.ok_or("a MERGE, or a write that reaches its table through another")?;
        let updates = (text.find(target, "do update").is_some()).then_some("UPDATE");
        let assigned = columns::assignments(text, target).into_iter().map(|(name, _)| name).collect();
        Ok(Self { table, operations: [verb].into_iter().chain(updates).collect(), assigned })
    }

    fn fires(&self, trigger: &Trigger, operation: &str) -> bool {
        let is_watched = trigger.columns.is_empty() || trigger.columns.iter().any(|own| self.assigned.contains(own));
        trigger.operations.iter().any(|own| own == operation) && (operation != "UPDATE" || is_watched)
    }

    /// An UPDATE that moves a row to another machine has deleted and inserted it.
    fn transition(&self, name: &str, is_old: bool, operation: &str, changed: &[Changed]) -> Transition {
        let own = changed
            .iter()
            .filter(|own| own.is_old == is_old && (own.operation == operation || self.operations.len() == 1));
        let array = format!("{{{}}}", own.map(|own| &own.items).format(","));
        let rows = Datum { oid: oid::UNSPECIFIED, bytes: Some(array.into()), is_binary: false };
        Transition { name: name.to_owned(), row_type: quote::qualified(&[&self.table.schema, &self.table.name]), rows }
    }
}

fn pairs_by_order(source: &str) -> bool {
    let code = Text::new(source, true);
    ["over", "array", "loop", "ordinality", "limit", "offset"].into_iter().any(|word| code.mentions(word))
        || source.to_ascii_lowercase().contains("agg")
}

impl Trigger {
    fn program(&self, text: &Text<'_>, moves_rows: bool, context: &Context) -> Result<Step, Obstacle> {
        let (own, statement) =
            (context.names().effects_of_code(&self.source), context.names().effects_of_code(text.sql));
        let is_used = |family| statement.tables.iter().any(|table| table.family == family);
        match () {
            () if let Some(obstacle) = &self.obstacle => Err(obstacle.clone()),
            () if own.conduct.reads_query_text => Err("a call of current_query or pg_trigger_depth".to_owned()),
            // Rows that have moved come in another order than they had.
            () if moves_rows
                && self.old_table.is_some()
                && self.new_table.is_some()
                && pairs_by_order(&self.source) =>
            {
                Err("old and new rows that are paired by their order, and a change of key".to_owned())
            }
            // The statement's snapshot is older than what the trigger writes.
            () if self.is_before && own.tables.iter().any(|own| own.is_written && is_used(own.family)) => {
                Err("a write, before the statement, to a table that the statement uses".to_owned())
            }
            () => read_plpgsql(&self.source),
        }
    }

    fn frame(&self, write: &Write<'_>, operation: &str, changed: &[Changed], depth: usize) -> Frame {
        let (table, timing) = (write.table, if self.is_before { "BEFORE" } else { "AFTER" });
        let values = [
            ("tg_name", "name", oid::NAME, Some(self.name.clone())),
            ("tg_when", "text", oid::TEXT, Some(timing.to_owned())),
            ("tg_level", "text", oid::TEXT, Some("STATEMENT".to_owned())),
            ("tg_op", "text", oid::TEXT, Some(operation.to_owned())),
            ("tg_relid", "oid", oid::OID, Some(table.oid.to_string())),
            ("tg_relname", "name", oid::NAME, Some(table.name.clone())),
            ("tg_table_name", "name", oid::NAME, Some(table.name.clone())),
            ("tg_table_schema", "name", oid::NAME, Some(table.schema.clone())),
            ("tg_nargs", "integer", oid::INT4, Some(self.argument_count.to_string())),
            ("tg_argv", "text[]", oid::TEXT_ARRAY, self.arguments.clone()),
        ];
        let mut frame = Frame { label: self.function.clone(), ..Frame::of_block(depth) };
        frame.variables.extend(values.map(|(name, sql, oid, value)| {
            let value = Datum { oid, bytes: value.map(Into::into), is_binary: false };
            Variable { names: vec![name.to_owned()], value: Held::Typed(Type::builtin(sql, oid), value) }
        }));
        frame
            .variables
            .push(Variable { names: vec!["new".to_owned(), "old".to_owned()], value: Held::Record(Vec::new()) });
        let tables = [(&self.old_table, true), (&self.new_table, false)].into_iter();
        frame.transitions = tables
            .filter_map(|(name, is_old)| Some(write.transition(name.as_ref()?, is_old, operation, changed)))
            .collect();
        frame
    }
}

/// A write, with the triggers that it fires.
pub struct Firing<'a> {
    write: Write<'a>,
    programs: Vec<(Trigger, Step)>,
}

impl<'a> Firing<'a> {
    pub async fn of(
        run: &mut StatementRun<'_>,
        text: &Text<'_>,
        context: &'a Context,
    ) -> Result<Result<Self, Obstacle>> {
        let write = match Write::of(text, context) {
            _ if context.fired_apart.is_some() => {
                return Ok(Err("a write that reaches its table through another".to_owned()));
            }
            Ok(_) if context.names().effects(text).opaque_function.is_some() => {
                return Ok(Err("a statement that calls other code".to_owned()));
            }
            Ok(write) => write,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        let (name, machine) =
            (quote::qualified(&[&write.table.schema, &write.table.name]), run.join_any(context).await?);
        let reply = run.ask(machine, "SELECT keyway.statement_triggers($1)", &[Value::text(&name)]).await?;
        let triggers: Vec<Trigger> = serde_json::from_str(reply.text(0, 0).unwrap_or_default())
            .map_err(|error| Error::internal(format!("a table's triggers can't be read: {error}")))?;
        // One that can't be held back would also fire for the DELETE and INSERT that move a row.
        let moves_rows = write.assigned.iter().any(|name| write.table.key_part(name).is_some());
        let is_due = |own: &Trigger| {
            write.operations.iter().any(|verb| write.fires(own, verb)) || moves_rows && own.obstacle.is_some()
        };
        let programs = triggers
            .into_iter()
            .filter(is_due)
            .map(|own| own.program(text, moves_rows, context).map(|program| (own, program)));
        Ok(programs.collect::<Result<_, _>>().map(|programs| Self { write, programs }))
    }

    /// The client is owed no description.
    pub async fn run(
        &self,
        run: &mut StatementRun<'_>,
        call: Call<'_>,
        text: &Text<'_>,
        depth: usize,
    ) -> Result<Outcome> {
        for operation in &self.write.operations {
            self.fire(run, operation, None, depth).await?;
        }
        let (outcome, changed) = write_holding_triggers(run, call, text, self.write.table, depth).await?;
        for operation in self.write.operations.iter().rev() {
            self.fire(run, operation, Some(&changed), depth).await?;
        }
        Ok(outcome)
    }

    /// `changed` is absent before the write.
    async fn fire(
        &self,
        run: &mut StatementRun<'_>,
        operation: &str,
        changed: Option<&[Changed]>,
        depth: usize,
    ) -> Result<()> {
        let is_due =
            |(own, _): &&(Trigger, Step)| own.is_before == changed.is_none() && self.write.fires(own, operation);
        for (trigger, program) in self.programs.iter().filter(is_due) {
            let mut frame = trigger.frame(&self.write, operation, changed.unwrap_or_default(), depth);
            if !steps::run_block(run, &mut frame, program).await? {
                return Err(Error::new(code::NO_RETURN, "control reached end of trigger procedure without RETURN"));
            }
        }
        Ok(())
    }
}

async fn write_holding_triggers(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    text: &Text<'_>,
    table: &Relation,
    depth: usize,
) -> Result<(Outcome, Vec<Changed>)> {
    let usual = run.context().await?;
    let id = usual.id ^ u64::from(table.oid) << 32;
    run.env.context =
        Some(Rc::new(Context { id, private: true, fired_apart: Some(table.oid), ..Context::clone(&usual) }));
    run.holding_triggers = Some(MachineSet::EMPTY);
    let outcome = match classify(text) {
        Ok(Command::Copy(copy)) => Box::pin(execute_copy(run, call, &copy)).await,
        _ => run_statement(run, call, depth).await,
    };
    run.env.context = run.env.context.take().and(Some(usual));
    let (outcome, machines) =
        (outcome?, run.holding_triggers.take().unwrap_or_default().intersection(run.txn.machines()));
    let (mut changed, mut budget) = (Vec::new(), Budget::new(run.worker));
    for reply in run.ask_each(machines, "SELECT * FROM keyway.take_transitions()", &[]).await? {
        for row in 0..reply.rows.len() {
            let [operation, is_old, items] =
                [0, 1, 2].map(|column| reply.text(row, column).unwrap_or_default().to_owned());
            budget.spend(items.len(), 0)?;
            changed.push(Changed { operation, is_old: is_old == "t", items });
        }
    }
    Ok((outcome, changed))
}
