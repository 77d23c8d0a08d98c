//! Queries that need more than forwarding: several machines, or work before and after.

use std::cell::Cell;
use std::rc::Rc;

use super::launch::Launch;
use super::prepare::{Plan, Prepared, TypedMerge, count};
use super::render::{Portal, Rendered};
use crate::activity::Strategy;
use crate::backend::Conn;
use crate::error::{Error, Result, code, field};
use crate::exec::attempts::Locks;
use crate::exec::budget::Budget;
use crate::exec::direct::add_call;
use crate::exec::statement::{Call, Description, Fetch, Job, Outcome};
use crate::exec::stream::{Source, Stream};
use crate::exec::{Executor, oids};
use crate::merge::Groups;
use crate::placement::MachineSet;
use crate::plan::{Access, Tables, Trust};
use crate::sql::command::Level;
use crate::sql::constant::Values;

impl Executor {
    pub async fn indirect(&mut self, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
        let Job { call, context, route, .. } = *job;
        if call.fetch == Fetch::Nothing
            && (route.access == Access::Writes || route.has_effects() || job.needs.question.is_some())
        {
            return self.defer(call).await;
        }
        // A plain read needs no transaction, which saves it a round trip.
        if route.access > Access::Reads
            || route.has_effects()
            || call.fetch != Fetch::All
            || context.default_level >= Level::RepeatableRead
        {
            self.open_transaction();
        }
        if route.effects.changes_rules {
            return self.change_rules(job).await;
        }
        // If it can read none, a connection that knows them already will do.
        let names = || route.config_calls.iter().filter_map(|own| own.name(&job.values));
        if job.needs.reads_no_setting {
            self.txn.note_custom(names());
        }
        let outcome = self.run_with_effects(job, machines).await;
        self.txn.note_custom(names());
        outcome
    }

    async fn run_with_effects(&mut self, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
        let Job { call, context, route, .. } = *job;
        self.before_effects(call, route, context).await?;
        if route.has_effects() && call.fetch != Fetch::All {
            return self.run_ahead(job, machines).await;
        }
        let outcome = if machines.len() > 1 {
            let stream = self.spread(job, machines).await?;
            self.deliver(stream, call.fetch).await?
        } else {
            let machine = self.enlist_one(machines, route.access, context).await?;
            self.direct(call, machine, context).await?
        };
        self.after_effects(call, route, Some(&job.values), machines, context).await?;
        Ok(outcome)
    }

    /// Effects are followed up only once, so the query runs to its end however few rows are wanted.
    async fn run_ahead(&mut self, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
        let whole = &Job { call: Call { fetch: Fetch::All, ..job.call }, ..*job };
        let mut stream = if machines.len() > 1 {
            self.spread(whole, machines).await?
        } else {
            self.runs_as(Strategy::Direct);
            let machine = self.enlist_one(machines, job.route.access, job.context).await?;
            self.as_written(whole, MachineSet::only(machine)).await?
        };
        self.hold(&mut stream).await?;
        // The planner doesn't read a statement that only home could run, so it may be a write.
        stream.is_write |= stream.tag.split().is_some_and(|(verb, _)| !matches!(verb, "SELECT" | "FETCH"));
        self.after_effects(job.call, job.route, Some(&job.values), machines, job.context).await?;
        self.deliver(stream, job.call.fetch).await
    }

    /// Answers a Bind without starting anything.
    pub async fn defer(&mut self, call: Call<'_>) -> Result<Outcome> {
        let description = match call.statement.described() {
            Some(description) => description,
            None => self.validate(call.statement).await?,
        };
        self.owe_description(call, &description)?;
        self.client.acknowledge();
        Ok(Outcome::Deferred)
    }

    pub fn owe_description(&mut self, call: Call<'_>, description: &Description) -> Result<()> {
        self.client.acknowledge_parse();
        description.check(call.arguments)?;
        if call.describe.is_some() && (call.arguments.is_some() || description.fields.is_some()) {
            let formats = call.arguments.map(|arguments| arguments.results()).unwrap_or_default();
            self.client.owe_description(description.fields.as_deref(), formats);
        }
        Ok(())
    }

    /// Joins several machines for a query that is only explained.
    pub async fn enlist_many(&mut self, machines: MachineSet, access: Access, job: &Job<'_>) -> Result<()> {
        job.check_fan_out(machines)?;
        self.enlist(machines, access.min(Access::MayWrite), job.context).await
    }

    pub fn stream(&self, machines: MachineSet, portal: Vec<u8>, job: &Job<'_>) -> Stream {
        Stream::new(machines, portal, &job.context.snapshot, Budget::new(&self.worker))
    }

    async fn spread(&mut self, job: &Job<'_>, machines: MachineSet) -> Result<Stream> {
        if let Some(refusal) = &job.route.unsplittable {
            return Err(Error::clone(refusal));
        }
        let prepared = if job.runs_as_written() { None } else { Some(self.prepare(job).await?) };
        let mut values = Values { ..job.values };
        if let Some(prepared) = &prepared {
            self.owe_description(job.call, &prepared.description)?;
            values.types = &prepared.description.parameters;
        }
        let job = &Job { values, ..*job };
        let plan = prepared.as_deref().map(|prepared| (prepared, &prepared.plan));
        self.runs_as(match plan {
            Some((_, Plan::Steps(pipeline, _))) if !pipeline.is_split_insert() => Strategy::Finish,
            _ => Strategy::Merge,
        });
        let is_described = Cell::new(plan.is_some());
        let start = async |executor: &mut Self| {
            if let Some(choosing) = executor.plan_after_miss(job, plan.map(|(_, plan)| plan)).await?
                && let Plan::Steps(pipeline, columns) = &choosing.plan
            {
                if !is_described.replace(true) {
                    executor.owe_description(job.call, &choosing.description)?;
                }
                let job = &Job { values: Values { types: &choosing.description.parameters, ..job.values }, ..*job };
                return Box::pin(executor.steps(job, &choosing, pipeline, columns, None)).await;
            }
            match plan {
                None => executor.as_written(job, machines).await,
                Some((prepared, Plan::Merge(merge))) => executor.merge(job, prepared, merge).await,
                Some((prepared, Plan::Steps(pipeline, columns))) => {
                    executor.steps(job, prepared, pipeline, columns, None).await
                }
            }
        };
        let may_start_over =
            |access, tables: &Tables| !tables.locks.is_empty() || access == Access::Writes && tables.reads;
        let may_start_over = match plan {
            Some((_, Plan::Steps(pipeline, _))) => {
                pipeline.steps.iter().any(|step| may_start_over(step.access, &step.tables))
            }
            _ => may_start_over(job.route.access, &job.route.tables),
        };
        let mut stream = match may_start_over {
            true => Box::pin(self.with_attempts(Locks::Rows, !self.txn.may_have_written(), start)).await?,
            false => start(self).await?,
        };
        self.complete_write(&mut stream, job.call.fetch).await?;
        Ok(stream)
    }

    /// A machine can say only that some row has left a table, which may happen all the time. So a statement that
    /// has heard so twice goes on by a plan that knows its own rows, if there is one.
    async fn plan_after_miss(&mut self, job: &Job<'_>, usual: Option<&Plan>) -> Result<Option<Rc<Prepared>>> {
        let chooses = |plan: &Plan| matches!(plan, Plan::Steps(pipeline, _) if pipeline.steps.iter().any(|step| step.chosen.is_some()));
        if self.running.attempt.as_ref().is_none_or(|attempt| attempt.misses < 2) || usual.is_some_and(chooses) {
            return Ok(None);
        }
        match Box::pin(self.prepare_with(job, Trust::NotEvenWrites)).await {
            // One that a machine has had a part in has failed the transaction.
            Err(error) if error.code() == code::NOT_SUPPORTED && error.get(field::DETAIL).is_none() => Ok(None),
            prepared => prepared.map(|own| Some(own).filter(|own| chooses(&own.plan))),
        }
    }

    /// Starts the client's own statement.
    async fn as_written(&mut self, job: &Job<'_>, machines: MachineSet) -> Result<Stream> {
        let (call, is_write) = (job.call, job.route.access == Access::Writes);
        let portal = if is_write { Vec::new() } else { self.portal_for(call) };
        let only_bound = Call { describe: None, fetch: Fetch::Nothing, ..call };
        let bind = |machine, conn: &mut Conn| add_call(conn, only_bound, machine, &portal, job.context);
        let launch = Launch {
            describes: call.describe.is_some(),
            is_as_written: true,
            ..Launch::whole(job, machines, &portal, &bind)
        };
        let key_check = self.launch(job, &launch).await?;
        let mut stream = self.stream(machines, portal, job);
        (stream.as_written, stream.is_write) = (Some(job.values.arguments.clone()), is_write);
        stream.key_check = key_check;
        (stream.describes, stream.is_simple) = (call.describe.is_some(), call.arguments.is_none());
        if let Some(known) = call.statement.described() {
            stream.translated =
                oids::Columns::of(known.column_types(), job.values.arguments.results(), &job.context.snapshot);
        }
        Ok(stream)
    }

    /// A write runs to its end at the first Execute, however few rows that asks for.
    async fn complete_write(&mut self, stream: &mut Stream, fetch: Fetch) -> Result<()> {
        if stream.is_write && fetch != Fetch::All && matches!(stream.source, Source::AnyOrder) {
            stream.source = Source::Held(self.collect(stream).await?.into_iter().map(|(_, row)| row).collect());
        }
        Ok(())
    }

    async fn merge(&mut self, job: &Job<'_>, prepared: &Prepared, merge: &TypedMerge) -> Result<Stream> {
        let (plan, snapshot, formats) = (&merge.plan, &job.context.snapshot, job.values.arguments.results());
        let machines = plan.keys.machines(&job.values, &snapshot.map).or_home();
        let portal = if merge.groups.is_some() { Vec::new() } else { self.portal_for(job.call) };
        let binary: Vec<bool> =
            plan.shown_as.iter().map(|shown| shown.is_none_or(|column| formats.is_binary(column))).collect();
        let mut rendered = Rendered::new("", job.values.types, &[]);
        rendered.add(&plan.sql)?;
        let bound = Portal { name: &portal, binary: &binary, cursor: None };
        let bind =
            |machine, conn: &mut Conn| rendered.bind((machine, conn), snapshot, job.call.arguments, |_, _| None, bound);
        let key_check = self.launch(job, &Launch::whole(job, machines, &portal, &bind)).await?;

        let mut stream = self.stream(machines, portal, job);
        stream.key_check = key_check;
        let shown = prepared.description.column_types().count();
        stream.shown = Some(shown).filter(|&shown| merge.groups.is_some() || shown < binary.len());
        stream.remaining = count(plan.limit.as_ref(), &job.values).flatten();
        stream.skip = count(plan.offset.as_ref(), &job.values).flatten().unwrap_or(0);
        let Some((keys, outputs)) = &merge.groups else {
            stream.translated = oids::Columns::of(prepared.description.column_types(), formats, snapshot);
            if !merge.order.is_empty() {
                stream.source = Source::sorted(machines, merge.order.clone(), plan.distinct);
            }
            return Ok(stream);
        };
        let outputs = outputs
            .iter()
            .enumerate()
            .map(|(index, combine)| (combine.clone(), index >= shown || formats.is_binary(index)));
        let mut groups = Groups::new(keys.clone(), outputs.collect());
        while let Some((_, row)) = self.pull(&mut stream, machines).await? {
            let before = groups.size();
            groups.add(&row)?;
            stream.budget.spend(groups.size().saturating_sub(before), 0)?;
        }
        stream.source = Source::Held(groups.finish(&merge.order)?.into());
        Ok(stream)
    }
}
