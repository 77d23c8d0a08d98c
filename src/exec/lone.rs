//! The short way for a *lone* query: one that is its own transaction, goes as written to one machine, and needs
//! nothing of its session.
//!
//! It takes the steps that `execute` would. But each query's code has left the processor's cache by the next,
//! so its cost is in how much code it passes through, and this passes by all that waits or is rare.

use std::rc::Rc;
use std::sync::Arc;

use quick_cache::Equivalent;

use super::statement::{Call, Needs, Outcome, Routed, Statement};
use super::{Context, Executor};
use crate::activity::KeyName;
use crate::aside::aside;
use crate::error::Result;
use crate::placement::{MachineId, MachineSet};
use crate::plan::Route;
use crate::sql::command::is_query;
use crate::wire::request::Arguments;

/// One that proves not to be lone is routed again, which a long one shouldn't pay for.
const MAX_TEXT: usize = 4096;

/// A borrowed key of `Worker::texts`.
#[derive(Hash)]
struct TextIn<'a>(u64, &'a [u8]);

impl Equivalent<(u64, Box<[u8]>)> for TextIn<'_> {
    fn equivalent(&self, (context, sql): &(u64, Box<[u8]>)) -> bool {
        self.0 == *context && *self.1 == **sql
    }
}

/// A lone query that has been routed and has entered.
pub struct Lone {
    context: Rc<Context>,
    plan: Rc<(Route, Needs)>,
    machine: MachineId,
    key: Option<KeyName>,
}

impl Executor {
    /// After `None`, which also stands for any error, `execute` finds things as they were.
    pub fn route_lone(&mut self, statement: &Statement, arguments: &Arguments) -> Option<Lone> {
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
        if route.reach.held || route.has_effects() || self.needs_session(route, needs, machines) {
            return None;
        }
        let key = self.tracked_key(route, &values);
        self.enter_at_once(&context, machines).then_some(Lone { context, plan, machine, key })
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

    /// The call must be for all rows, and the last of its batch.
    pub async fn run_lone(&mut self, lone: Lone, call: Call<'_>) -> Result<Outcome> {
        let (start, machines, (route, needs)) = (self.note_start(), MachineSet::only(lone.machine), &*lone.plan);
        self.client.link.presence.shape.set(Some(Arc::clone(&needs.shape)));
        let outcome = async {
            match self.txn.join_at_once(lone.machine, &lone.context.snapshot) {
                true => self.note_enlisted(machines, route.access),
                false => aside(|| self.enlist(machines, route.access, &lone.context)).await?,
            }
            self.direct(call, lone.machine, &lone.context).await
        };
        let outcome = outcome.await;
        self.note_query(&call.statement.sql, needs, lone.key, machines, start, outcome.is_err());
        outcome
    }
}
