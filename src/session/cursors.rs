//! SQL cursors: their names, their lives, and those that one machine keeps.
//!
//! A cursor that one machine can answer is declared there. The rest are the proxy's own; see `fetch`.

mod fetch;

use std::collections::HashMap;
use std::rc::Rc;

use self::fetch::{OwnCursor, fetch_own, open_cursor};
use crate::error::{Error, Result, code};
use crate::exec::{
    Call, Context, Description, Outcome, StatementRun, check_arguments, close_portal, describe_on, description_in,
    failed_transaction, run_code_on, run_direct, timestamp, validate, with_job, with_literals, with_stand_ins,
};
use crate::placement::{MachineId, MachineSet};
use crate::plan::Route;
use crate::sql::command::{Declare, Motion, is_query};
use crate::sql::names::{Effect, Nextvals};
use crate::sql::quote;
use crate::txn::{State, Transaction};
use crate::wire::request::Value;
use crate::wire::response::Tag;

#[derive(Default)]
pub struct Cursors {
    by_name: HashMap<String, SqlCursor>,
}

struct SqlCursor {
    place: Place,
    /// It outlives its transaction.
    held: bool,
    /// How many savepoints it lies within. Absent once its transaction has committed.
    depth: Option<usize>,
    size: usize,
    /// Its row of `pg_cursors`.
    row: serde_json::Value,
}

enum Place {
    /// With its query's route and draws, if each FETCH may have effects to follow up.
    Machine(MachineId, Option<Rc<(Route, Nextvals)>>),
    Proxy(Box<OwnCursor>),
    /// A FETCH is using it, or has failed.
    Spoiled,
}

impl Cursors {
    pub async fn declare(
        &mut self,
        run: &mut StatementRun<'_>,
        call: Call<'_>,
        declare: Declare,
        other_bytes: usize,
    ) -> Result<Outcome> {
        let Declare { ref name, binary, hold, .. } = declare;
        let size = size_of::<SqlCursor>() + size_of::<OwnCursor>() + 2 * call.statement.sql.len();
        let others: usize = self.by_name.values().map(|cursor| cursor.size).sum();
        run.check_session_size(other_bytes + others + size)?;
        let inner = call.statement.inner(declare.query.clone());
        if !is_query(&inner.sql) || self.by_name.contains_key(name) {
            validate(run, call.statement).await?;
            run.client.acknowledge();
            return Err(Error::new(code::DUPLICATE_PORTAL, format!("cursor \"{name}\" already exists")));
        }
        let arguments = call.arguments.cloned().unwrap_or_default().with_results(binary);
        let query = Call { statement: &inner, arguments: Some(&arguments), describe: None, ..call };
        let place = with_job(run, query, async |run, job, machines| {
            let confined = job.confining(call.statement, declare.query.clone());
            let call = Call { statement: confined.as_ref().unwrap_or(call.statement), ..call };
            let machines = job.fallback.unwrap_or(machines);
            let needed = if hold { machines.union(run.only_home()) } else { machines };
            let nextvals = with_literals(&job.route.effects.conduct.nextvals, &job.values, job.context.names());
            let route = Some(job.route)
                .filter(|own| own.has_effects() || own.effects.conduct.leftovers.any() || !nextvals.is_empty());
            let needs_statement = |own: &Route| {
                let is_special = own.effects.has(Effect::ChangesRules | Effect::ReadsLastValue);
                own.has_effects() && (hold || is_special || !own.config_calls.is_empty())
            };
            if needed.len() > 1 || route.is_some_and(needs_statement) {
                let description = description_in(run, call.statement, job.context).await?;
                run.client.describe(call, &description)?;
                run.client.acknowledge();
                if !hold && run.txn.state() == State::Idle {
                    let message = "DECLARE CURSOR can only be used in transaction blocks";
                    return Err(Error::new(code::NO_TRANSACTION, message));
                }
                return Ok(Place::Proxy(Box::new(open_cursor(run, &declare, job, machines).await?)));
            }
            check_arguments(job.call, &job.route.effects, job.context)?;
            if hold {
                run.txn.pin();
                run.env.changes.portals = true;
            }
            let replaced = with_stand_ins(run, call.statement, job, needed, false).await?;
            let call = Call { statement: replaced.as_ref().unwrap_or(call.statement), ..call };
            let machine = run.enlist_one(needed, job.route.access, job.context).await?;
            run_direct(run, call, machine, job.context).await?;
            let query = route.filter(|_| !hold).map(|own| Rc::new((own.clone(), nextvals.into_owned())));
            Ok(Place::Machine(machine, query))
        })
        .await?;
        let depth = (run.txn.state() != State::Idle).then(|| run.txn.depth());
        let row = serde_json::json!({
            "name": name, "statement": String::from_utf8_lossy(&call.statement.sql), "is_holdable": hold, "is_binary": binary,
            "is_scrollable": declare.scroll == Some(true), "creation_time": timestamp(std::time::Instant::now()),
        });
        self.by_name.insert(declare.name, SqlCursor { place, held: hold, depth, size, row });
        Ok(Outcome::Done(Tag::new("DECLARE CURSOR")))
    }

    pub fn list(&self) -> serde_json::Value {
        self.by_name.values().map(|own| own.row.clone()).collect()
    }

    /// Joins the machine that has the cursor, or one that will say that there is none.
    async fn join_cursor(&mut self, run: &mut StatementRun<'_>, name: &str, context: &Context) -> Result<MachineId> {
        if let Some(SqlCursor { place: Place::Machine(machine, _), .. }) = self.by_name.get(name) {
            return run.join_one(*machine, context).await;
        }
        // A function may have opened it, on the machine where that ran.
        let used = run.txn.used();
        if used.len() > 1 {
            let sql = "SELECT FROM pg_catalog.pg_cursors WHERE name = $1";
            let replies = run.ask_each(used, sql, &[Value::text(name)]).await?;
            if let Some((machine, _)) = used.iter().zip(replies).find(|(_, reply)| !reply.rows.is_empty()) {
                return Ok(machine);
            }
        }
        run.join_any(context).await
    }

    pub async fn fetch(
        &mut self,
        run: &mut StatementRun<'_>,
        call: Call<'_>,
        name: &str,
        motion: Motion,
        moves: bool,
    ) -> Result<Outcome> {
        let Some(cursor) = self.by_name.get_mut(name).filter(|cursor| !matches!(cursor.place, Place::Machine(..)))
        else {
            let context = run.context().await?;
            let machine = self.join_cursor(run, name, &context).await?;
            run.txn.note_heard(MachineSet::only(machine));
            // What it was described as may be an earlier cursor of the name.
            let statement = call.statement.inner(0..call.statement.sql.len());
            if call.arguments.is_some_and(|arguments| arguments.results().any_binary()) && machine != run.home() {
                let description = describe_on(run, machine, &statement.sql, &statement.declared, &context).await?;
                statement.keep_description(context.id, description.into());
            }
            let call = Call { statement: &statement, ..call };
            return match self.by_name.get(name).map(|cursor| &cursor.place) {
                Some(Place::Machine(_, Some(query))) => {
                    let (route, nextvals) = &*Rc::clone(query);
                    run_code_on(run, machine, call, nextvals, route, &context).await
                }
                _ => run_direct(run, call, machine, &context).await,
            };
        };
        let Place::Proxy(mut own) = std::mem::replace(&mut cursor.place, Place::Spoiled) else {
            run.client.acknowledge();
            return Err(Error::new(code::WRONG_STATE, format!("portal \"{name}\" cannot be run")));
        };
        let outcome = fetch_own(run, call, &mut own, motion, moves).await?;
        cursor.place = Place::Proxy(own);
        Ok(outcome)
    }

    /// The columns that a FETCH would give; none if there is no such cursor.
    pub async fn description(&mut self, run: &mut StatementRun<'_>, name: &str) -> Result<Description> {
        if let Some(SqlCursor { place: Place::Proxy(own), .. }) = self.by_name.get(name) {
            return Ok(Description { parameters: Vec::new(), fields: own.description.fields.clone() });
        }
        let context = run.context().await?;
        let machine = self.join_cursor(run, name, &context).await?;
        describe_on(run, machine, format!("FETCH {}", quote::name(name)).as_bytes(), &[], &context).await
    }

    /// Answers a Describe that names a cursor as its portal. False if there is none.
    pub async fn describe(&mut self, run: &mut StatementRun<'_>, name: &[u8]) -> Result<bool> {
        let name = String::from_utf8_lossy(name);
        let is_known = self.by_name.contains_key(&*name);
        if run.txn.state() == State::Failed {
            return if is_known { Err(failed_transaction()) } else { Ok(false) };
        }
        if !is_known && (name.is_empty() || run.txn.used().is_empty()) {
            return Ok(false);
        }
        let Some(fields) = self.description(run, &name).await?.fields else { return Ok(false) };
        run.client.owe_description(Some(&fields), Default::default());
        run.client.acknowledge();
        Ok(true)
    }

    /// A machine doesn't know a cursor that the proxy keeps.
    pub fn blame(&self, error: Error) -> Error {
        let is_named = |(name, own): (&String, &SqlCursor)| {
            matches!(own.place, Place::Proxy(_)) && error.message().contains(&format!("\"{name}\""))
        };
        if error.code() != code::UNKNOWN_PORTAL || !self.by_name.iter().any(is_named) {
            return error;
        }
        Error::refusal(
            "WHERE CURRENT OF and functions can't use a cursor that spans machines",
            "Name the row by its primary key.",
        )
    }

    pub fn contains(&self, name: &[u8]) -> bool {
        str::from_utf8(name).is_ok_and(|name| self.by_name.contains_key(name))
    }

    /// Whether this transaction has declared one on home that is to outlive it.
    pub fn has_new_held_cursor(&self) -> bool {
        self.by_name.values().any(|own| own.held && own.depth.is_some() && matches!(own.place, Place::Machine(..)))
    }

    pub async fn close(&mut self, run: &mut StatementRun<'_>, name: &str) -> Result<()> {
        run.txn.doubt_pin();
        if self.by_name.get(name).is_none_or(|cursor| matches!(cursor.place, Place::Machine(..))) {
            let context = run.context().await?;
            let machine = self.join_cursor(run, name, &context).await?;
            run.ask(machine, &format!("CLOSE {}", quote::name(name)), &[]).await?;
        }
        self.by_name.remove(name).into_iter().for_each(|cursor| discard_cursor(run.txn, cursor));
        Ok(())
    }

    pub async fn close_all(&mut self, run: &mut StatementRun<'_>) -> Result<Tag> {
        run.txn.doubt_pin();
        let mut machines = run.txn.used();
        for (_, cursor) in std::mem::take(&mut self.by_name) {
            if let Place::Machine(machine, _) = cursor.place {
                machines = machines.union(MachineSet::only(machine));
            }
            discard_cursor(run.txn, cursor);
        }
        let snapshot = run.snapshot();
        run.join(machines, &snapshot).await?;
        run.follow(machines, "CLOSE ALL", &[]).await?;
        Ok(Tag::new("CLOSE CURSOR ALL"))
    }

    /// Forgets those declared within so many savepoints or more. The machines have closed theirs.
    pub fn undo(&mut self, depth: usize) {
        self.by_name.retain(|_, cursor| cursor.depth < Some(depth));
    }

    /// After a RELEASE that leaves so many savepoints, or with none, a commit.
    pub fn release(&mut self, depth: Option<usize>) {
        self.by_name.values_mut().for_each(|cursor| cursor.depth = cursor.depth.min(depth));
    }

    /// At the end of a transaction.
    pub fn end_transaction(&mut self) {
        self.by_name.retain(|_, cursor| cursor.held);
    }
}

fn discard_cursor(txn: &mut Transaction, cursor: SqlCursor) {
    if let Place::Proxy(own) = cursor.place {
        own.portal().into_iter().for_each(|portal| close_portal(txn, portal));
    }
}
