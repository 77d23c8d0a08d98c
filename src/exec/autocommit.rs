//! The short way for an *autocommit* query: one that is its own transaction, goes as written to one machine, and needs
//! nothing of its session.
//!
//! It takes the steps that `execute` would. But each query's code has left the processor's cache by the next,
//! so its cost is in how much code it passes through, and this passes by all that waits or is rare.

use std::hash::Hash;
use std::rc::Rc;
use std::sync::Arc;

use quick_cache::Equivalent;

use super::Executor;
use super::context::Context;
use super::statement::{Call, Fetch, Needs, Outcome, Routed, Statement};
use crate::activity::KeyName;
use crate::cold::cold;
use crate::error::Result;
use crate::placement::{MachineId, MachineSet};
use crate::plan::Route;
use crate::sql::command::is_query;
use crate::wire::request::{Arguments, Object};

/// A query that doesn't qualify is routed again, which a long one shouldn't pay for.
const MAX_TEXT: usize = 4096;

/// A borrowed key of `Worker::texts`.
#[derive(Hash)]
struct TextIn<'a>(u64, &'a [u8]);

impl Equivalent<(u64, Box<[u8]>)> for TextIn<'_> {
    fn equivalent(&self, (context, sql): &(u64, Box<[u8]>)) -> bool {
        self.0 == *context && *self.1 == **sql
    }
}

/// An autocommit query that has been routed and has entered.
pub struct Autocommit {
    pub context: Rc<Context>,
    plan: Rc<(Route, Needs)>,
    pub machine: MachineId,
    key: Option<KeyName>,
}

/// A call for all rows that is the last of its batch, and owns its parts.
#[derive(Clone)]
pub struct Query {
    pub statement: Rc<Statement>,
    /// Absent in the simple protocol.
    pub arguments: Option<Arguments>,
    pub describe: Option<Object>,
}

impl Query {
    pub fn call(&self) -> Call<'_> {
        let (statement, arguments) = (&*self.statement, self.arguments.as_ref());
        Call { statement, arguments, describe: self.describe, fetch: Fetch::All, last: true }
    }
}

impl Executor {
    /// After `None`, which also stands for any error, `execute` finds things as they were.
    pub fn route_autocommit(&mut self, statement: &Statement, arguments: &Arguments) -> Option<Autocommit> {
        if !self.txn.holds_nothing() || self.has_quotas() || statement.sql.len() > MAX_TEXT {
            return None;
        }
        let context = self.context.clone().filter(|context| self.is_current(context))?;
        if context.replica_reads || self.minds_view(&context) {
            return None;
        }
        let Routed { plan, literals } = self.route_if_query(statement, arguments, &context)?;
        let (route, needs) = &*plan;
        let description = match statement.routes_by_description(route, arguments) {
            true => Some(statement.described_in(&context)?),
            false => None,
        };
        let values = statement.values(&literals, arguments, description.as_deref(), &context);
        let machines = route.machines(&values, &context.snapshot.map);
        let machine = machines.first().filter(|_| machines.len() == 1)?;
        if route.effects.held || route.has_effects() || self.needs_session(route, needs, machines) {
            return None;
        }
        let key = self.tracked_key(route, &values);
        self.enter_at_once(&context, machines).then_some(Autocommit { context, plan, machine, key })
    }

    fn route_if_query(&self, statement: &Statement, arguments: &Arguments, context: &Context) -> Option<Routed> {
        let (sql, texts) = (&statement.sql[..], &self.worker.texts);
        // With its values in parameters, the same text is likely to come again.
        let is_kept = statement.digest.is_none() && arguments.count() > 0;
        if is_kept && let Some(routed) = texts.get(&TextIn(context.id, sql)) {
            return Some(Routed::clone(&routed));
        }
        let routed = is_query(sql).then(|| self.route(statement, context))?.ok()?;
        if is_kept {
            // It keeps its plan alive after the cache of routes has dropped that.
            let size = sql.len() + size_of_val(&routed.literals[..]) + routed.plan.1.size;
            texts.insert((context.id, sql.into()), routed.clone(), size);
        }
        Some(routed)
    }

    pub async fn run_autocommit(&mut self, autocommit: Autocommit, query: &Query) -> Result<Outcome> {
        let (start, needs) = (self.note_start(), &autocommit.plan.1);
        self.client.link.presence.shape.set(Some(Arc::clone(&needs.shape)));
        // How long it waited for a connection, if it might have been batched but runs alone.
        let mut pool_wait = None;
        let outcome = async {
            if let Some(batches) = needs.batches.as_ref().filter(|own| self.may_batch(own, &autocommit, query))
                && let Some(result) = self.run_batched(batches, &autocommit, query).await?
            {
                self.txn.seen.note_wait(autocommit.machine, start);
                self.txn.seen.hear(MachineSet::only(autocommit.machine));
                return self.relay_result(&result, query.call(), autocommit.machine, &autocommit.context);
            }
            if self.txn.holds_nothing() && !self.enlist_at_once(&autocommit) {
                cold(|| self.enlist_autocommit(&autocommit)).await?;
            }
            pool_wait = needs.batches.is_some().then(|| start.elapsed());
            self.await_commits(MachineSet::only(autocommit.machine), true, &autocommit.context);
            self.direct(query.call(), autocommit.machine, &autocommit.context)
                .await
                .inspect(|_| self.txn.note_seen(true))
        };
        let (outcome, time) = (outcome.await, start.elapsed());
        match (&needs.batches, pool_wait) {
            (Some(batches), Some(wait)) => batches.eligibility.note_alone(time, wait, outcome.is_err()),
            (Some(batches), None) if outcome.is_ok() => batches.eligibility.note_shared(time),
            _ => {}
        }
        self.note_query(
            &query.statement.sql,
            needs,
            autocommit.key,
            MachineSet::only(autocommit.machine),
            time,
            outcome.is_err(),
        );
        outcome
    }

    /// False if that would take a wait.
    pub fn enlist_at_once(&mut self, autocommit: &Autocommit) -> bool {
        let has_joined = self.txn.join_at_once(autocommit.machine, &autocommit.context.snapshot);
        if has_joined {
            self.note_enlisted(MachineSet::only(autocommit.machine), autocommit.plan.0.access);
        }
        has_joined
    }

    pub async fn enlist_autocommit(&mut self, autocommit: &Autocommit) -> Result<()> {
        self.enlist_without_waiting(MachineSet::only(autocommit.machine), autocommit.plan.0.access, &autocommit.context)
            .await
    }
}
