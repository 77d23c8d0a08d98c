//! SQL cursors: their names, their lives, and those that one machine keeps.
//!
//! A cursor that one machine can answer is declared there. The rest are the proxy's own; see `fetch`.

mod fetch;

use std::rc::Rc;

use self::fetch::OwnCursor;
use crate::error::{Error, Result, code};
use crate::exec::{Call, Context, Description, Executor, Outcome, check_arguments, failed_transaction, with_literals};
use crate::placement::{HOME, MachineId, MachineSet};
use crate::plan::Route;
use crate::sql::command::{Declare, Motion};
use crate::sql::names::{Effects, Nextvals};
use crate::sql::quote;
use crate::txn::State;
use crate::wire::request::Value;
use crate::wire::response::Tag;

pub struct SqlCursor {
    place: Place,
    /// It outlives its transaction.
    pub held: bool,
    /// How many savepoints it lies within. Absent once its transaction has committed.
    depth: Option<usize>,
    size: usize,
}

enum Place {
    /// With its query's route and draws, if each FETCH may have effects to follow up.
    Machine(MachineId, Option<Rc<(Route, Nextvals)>>),
    Proxy(Box<OwnCursor>),
    /// A FETCH is using it, or has failed.
    Spoiled,
}

impl Executor {
    pub async fn declare(&mut self, call: Call<'_>, declare: Declare) -> Result<Outcome> {
        let Declare { ref name, binary, hold, .. } = declare;
        let size = size_of::<SqlCursor>() + size_of::<OwnCursor>() + call.statement.sql.len();
        let others: usize = self.cursors.values().map(|cursor| cursor.size).sum();
        self.check_session_size(self.statements.bytes + others + size)?;
        let inner = call.statement.inner(declare.query.clone());
        if !crate::sql::command::is_query(&inner.sql) || self.cursors.contains_key(name) {
            self.validate(call.statement).await?;
            self.client.acknowledge();
            return Err(Error::new(code::DUPLICATE_PORTAL, format!("cursor \"{name}\" already exists")));
        }
        let arguments = call.arguments.cloned().unwrap_or_default().with_results(binary);
        let query = Call { statement: &inner, arguments: Some(&arguments), describe: None, ..call };
        let place = self
            .with_job(query, async |executor, job, machines| {
                let machines = job.fallback.unwrap_or(machines);
                let needed = if hold { machines.union(MachineSet::only(HOME)) } else { machines };
                let nextvals = with_literals(&job.route.effects.conduct.nextvals, &job.values, job.context.names());
                let route = Some(job.route)
                    .filter(|own| own.has_effects() || own.effects.conduct.leftovers.any() || !nextvals.is_empty());
                let needs_statement = |own: &Route| {
                    let Effects { changes_rules, reads_last_value, .. } = own.effects;
                    own.has_effects() && (hold || changes_rules || reads_last_value || !own.config_calls.is_empty())
                };
                if needed.len() > 1 || route.is_some_and(needs_statement) {
                    let description = executor.description(call.statement, job.context).await?;
                    executor.owe_description(call, &description)?;
                    executor.client.acknowledge();
                    if !hold && executor.txn.state() == State::Idle {
                        let message = "DECLARE CURSOR can only be used in transaction blocks";
                        return Err(Error::new(code::NO_TRANSACTION, message));
                    }
                    return Ok(Place::Proxy(Box::new(executor.open_cursor(&declare, job, machines).await?)));
                }
                check_arguments(job.call, &job.route.effects, job.context)?;
                if hold {
                    executor.txn.pin();
                }
                let replaced = executor.with_stand_ins(call.statement, job, needed, false).await?;
                let call = Call { statement: replaced.as_ref().unwrap_or(call.statement), ..call };
                let machine = executor.enlist_one(needed, job.route.access, job.context).await?;
                executor.direct(call, machine, job.context).await?;
                Ok(Place::Machine(
                    machine,
                    route.filter(|_| !hold).map(|own| Rc::new((own.clone(), nextvals.into_owned()))),
                ))
            })
            .await?;
        let depth = (self.txn.state() != State::Idle).then(|| self.txn.depth());
        self.cursors.insert(declare.name, SqlCursor { place, held: hold, depth, size });
        Ok(Outcome::Done(Tag::new("DECLARE CURSOR")))
    }

    /// Joins the machine that has the cursor, or one that will say that there is none.
    async fn join_cursor(&mut self, name: &str, context: &Context) -> Result<MachineId> {
        if let Some(SqlCursor { place: Place::Machine(machine, _), .. }) = self.cursors.get(name) {
            return self.join_one(*machine, context).await;
        }
        // A function may have opened it, on the machine where that ran.
        let used = self.txn.used();
        if used.len() > 1 {
            let sql = "SELECT FROM pg_catalog.pg_cursors WHERE name = $1";
            let replies = self.ask_each(used, sql, &[Value::text(name)]).await?;
            if let Some((machine, _)) = used.iter().zip(replies).find(|(_, reply)| !reply.rows.is_empty()) {
                return Ok(machine);
            }
        }
        self.join_any(context).await
    }

    pub async fn fetch(&mut self, call: Call<'_>, name: &str, motion: Motion, moves: bool) -> Result<Outcome> {
        let Some(cursor) = self.cursors.get_mut(name).filter(|cursor| !matches!(cursor.place, Place::Machine(..)))
        else {
            let context = self.context().await?;
            let machine = self.join_cursor(name, &context).await?;
            self.txn.note_heard(MachineSet::only(machine));
            // What it was described as may be an earlier cursor of the name.
            let statement = call.statement.inner(0..call.statement.sql.len());
            if call.arguments.is_some_and(|arguments| arguments.results().any_binary()) && machine != HOME {
                let description = self.describe_on(machine, &statement.sql, &statement.declared, &context).await?;
                *statement.description.borrow_mut() = Some((context.id, description.into()));
            }
            let call = Call { statement: &statement, ..call };
            return match self.cursors.get(name).map(|cursor| &cursor.place) {
                Some(Place::Machine(_, Some(query))) => {
                    let (route, nextvals) = &*Rc::clone(query);
                    self.run_code_on(machine, call, nextvals, route, &context).await
                }
                _ => self.direct(call, machine, &context).await,
            };
        };
        let Place::Proxy(mut own) = std::mem::replace(&mut cursor.place, Place::Spoiled) else {
            self.client.acknowledge();
            return Err(Error::new(code::WRONG_STATE, format!("portal \"{name}\" cannot be run")));
        };
        let outcome = self.fetch_own(call, &mut own, motion, moves).await?;
        self.cursors.get_mut(name).into_iter().zip([own]).for_each(|(cursor, own)| cursor.place = Place::Proxy(own));
        Ok(outcome)
    }

    /// The columns that a FETCH would give; none if there is no such cursor.
    pub async fn cursor_description(&mut self, name: &str) -> Result<Description> {
        if let Some(SqlCursor { place: Place::Proxy(own), .. }) = self.cursors.get(name) {
            return Ok(Description { parameters: Vec::new(), fields: own.description.fields.clone() });
        }
        let context = self.context().await?;
        let machine = self.join_cursor(name, &context).await?;
        self.describe_on(machine, format!("FETCH {}", quote::name(name)).as_bytes(), &[], &context).await
    }

    /// Answers a Describe that names a cursor as its portal. False if there is none.
    pub async fn describe_cursor(&mut self, name: &[u8]) -> Result<bool> {
        let name = String::from_utf8_lossy(name);
        let is_known = self.cursors.contains_key(&*name);
        if self.txn.state() == State::Failed {
            return if is_known { Err(failed_transaction()) } else { Ok(false) };
        }
        if !is_known && (name.is_empty() || self.txn.used().is_empty()) {
            return Ok(false);
        }
        let Some(fields) = self.cursor_description(&name).await?.fields else { return Ok(false) };
        self.client.owe_description(Some(&fields), Default::default());
        self.client.acknowledge();
        Ok(true)
    }

    /// A machine doesn't know a cursor that the proxy keeps.
    pub fn blame_cursor(&self, error: Error) -> Error {
        let is_named = |(name, own): (&String, &SqlCursor)| {
            matches!(own.place, Place::Proxy(_)) && error.message().contains(&format!("\"{name}\""))
        };
        if error.code() != code::UNKNOWN_PORTAL || !self.cursors.iter().any(is_named) {
            return error;
        }
        Error::refusal(
            "WHERE CURRENT OF and functions can't use a cursor that spans machines",
            "Name the row by its primary key.",
        )
    }

    pub fn has_cursor(&self, name: &[u8]) -> bool {
        str::from_utf8(name).is_ok_and(|name| self.cursors.contains_key(name))
    }

    /// Whether this transaction has declared one on home that is to outlive it.
    pub fn has_new_held_cursor(&self) -> bool {
        self.cursors.values().any(|own| own.held && own.depth.is_some() && matches!(own.place, Place::Machine(..)))
    }

    pub async fn close_cursor(&mut self, name: &str) -> Result<()> {
        self.txn.doubt_pin();
        match self.cursors.get(name).map(|cursor| &cursor.place) {
            None | Some(Place::Machine(..)) => {
                let context = self.context().await?;
                let machine = self.join_cursor(name, &context).await?;
                self.ask(machine, &format!("CLOSE {}", quote::name(name)), &[]).await?;
            }
            Some(_) => {}
        }
        self.cursors.remove(name).into_iter().for_each(|cursor| self.discard_cursor(cursor));
        Ok(())
    }

    fn discard_cursor(&mut self, cursor: SqlCursor) {
        match cursor.place {
            Place::Proxy(own) => own.portal().into_iter().for_each(|portal| self.close(portal)),
            Place::Machine(..) | Place::Spoiled => {}
        }
    }

    pub async fn close_cursors(&mut self) -> Result<Tag> {
        self.txn.doubt_pin();
        let mut machines = self.txn.used();
        for (_, cursor) in std::mem::take(&mut self.cursors) {
            if let Place::Machine(machine, _) = cursor.place {
                machines = machines.union(MachineSet::only(machine));
            }
            self.discard_cursor(cursor);
        }
        let snapshot = self.worker.cluster.catalog.snapshot();
        self.join(machines, &snapshot).await?;
        self.follow(machines, "CLOSE ALL", &[]).await?;
        Ok(Tag::new("CLOSE CURSOR ALL"))
    }

    /// Forgets those declared within so many savepoints or more. The machines have closed theirs.
    pub fn undo_cursors(&mut self, depth: usize) {
        self.cursors.retain(|_, cursor| cursor.depth < Some(depth));
    }

    /// After a RELEASE that leaves so many savepoints, or with none, a commit.
    pub fn keep_cursors(&mut self, depth: Option<usize>) {
        self.cursors.values_mut().for_each(|cursor| cursor.depth = cursor.depth.min(depth));
    }
}
