//! Statements for every machine: DDL, rule changes and maintenance.
//!
//! DDL is sent as written. What it did is then read from `pg_catalog` by `keyway.reconcile`, in the same
//! transaction, which guards new tables and refuses what can't hold across machines.

use std::collections::BTreeSet;

use super::reading::{check_calls, gives_number, without_validation};
use super::temporary::is_temporary;
use crate::error::{Error, Result, code, field};
use crate::exec::Executor;
use crate::exec::attempts::Locks;
use crate::exec::context::Context;
use crate::exec::run::members::name_machine;
use crate::exec::statement::{Call, Fetch, Job, Outcome, Statement};
use crate::exec::stream::Source;
use crate::placement::schema::{Event, Placement};
use crate::placement::{HOME, MachineId, MachineSet};
use crate::plan::{self, Access};
use crate::sql::command::{Definition, Fill};
use crate::sql::introspect::Introspection;
use crate::sql::quote;
use crate::sql::session::Replacement;
use crate::sql::text::Text;
use crate::txn::State;
use crate::wire::request::Value;
use crate::wire::response::Tag;

const DEFINES_BY_QUERY: &[&str] = &["create policy", "alter policy", "create materialized view", "create cast"];

fn others(context: &Context) -> MachineSet {
    context.snapshot.map.machines().minus(MachineSet::only(HOME))
}

impl Executor {
    /// A context for statements that read no names unless there are temporary tables. Within a
    /// migration, loading the real one would read the whole schema after each statement.
    async fn rough_context(&mut self, exact: bool) -> Result<std::rc::Rc<Context>> {
        match self.changes.earlier.clone().filter(|_| !exact && !self.txn.pins) {
            Some(context) => Ok(context),
            None => self.context().await,
        }
    }

    async fn join_all(&mut self, context: &Context) -> Result<MachineSet> {
        let all = context.snapshot.map.machines();
        if self.minds_view(context) {
            self.align_view(all, context).await?;
        }
        self.join_all_as_they_are(context).await
    }

    async fn join_all_as_they_are(&mut self, context: &Context) -> Result<MachineSet> {
        let all = context.snapshot.map.machines();
        self.join(all, &context.snapshot).await?;
        self.txn.note_access(all, Access::MayWrite);
        Ok(all)
    }

    /// Joins all machines for a change to the schema, which no move may overlap.
    pub async fn begin_change(&mut self, exact: bool) -> Result<std::rc::Rc<Context>> {
        self.await_no_moves().await?;
        loop {
            let context = self.rough_context(exact).await?;
            self.join_all(&context).await?;
            if !self.learn_members(&context.snapshot, true).await? {
                return Ok(context);
            }
            (self.context, self.changes.earlier) = (None, None);
        }
    }

    pub async fn reconcile(&mut self, context: &Context) -> Result<()> {
        self.changes.schema = true;
        self.changes.earlier = self.context.take().or(self.changes.earlier.take());
        // A new unique index has checked only each machine's own rows.
        self.join(context.snapshot.map.machines(), &context.snapshot).await?;
        self.running.probing = Some(MachineSet::EMPTY);
        self.start_probing(context.snapshot.map.machines());
        let outcome = self.on_home_then_others("keyway.reconcile", context).await;
        // The catalog's call stack would bury the hint.
        outcome
            .map_err(|error| if error.get(field::HINT).is_some() { error.without(field::CONTEXT) } else { error })?;
        self.finish_probing(context).await?;
        // A new global index gets the rows that are there.
        self.carry_entries(context.snapshot.map.machines(), true, context).await
    }

    async fn on_home_alone(&mut self, text: &Text<'_>, context: &Context) -> Result<Tag> {
        self.enlist(MachineSet::only(HOME), Access::MayWrite, context).await?;
        (self.changes.context, self.context) = (true, None);
        self.txn.distrust_settings();
        Ok(self.ask(HOME, text.sql, &[]).await?.tag)
    }

    pub async fn define(&mut self, call: Call<'_>, text: &Text<'_>, definition: &Definition) -> Result<Tag> {
        let names_catalog = |at| text.name(at).is_some_and(|name| name == "keyway");
        if text.after_any(0, &["drop schema", "alter schema"]).is_some() && (0..text.len()).any(names_catalog) {
            return Err(Error::refusal("schema \"keyway\" holds the cluster's state", "Leave it out."));
        }
        self.open_transaction();
        let rewrites =
            definition.alters.is_some() && ["add", "type", "expression"].iter().any(|own| text.mentions(own));
        let calls_functions = rewrites || text.after_any(0, DEFINES_BY_QUERY).is_some();
        let reshapes = rewrites || (definition.alters.is_some() && text.mentions("drop"));
        let exact = calls_functions || reshapes || definition.fills.is_some();
        let context = self.rough_context(exact).await?;
        if self.txn.pins && is_temporary(text, &context)? {
            return self.on_home_alone(text, &context).await;
        }
        let altered = definition.alters.as_ref().filter(|_| rewrites).and_then(|name| context.names().relation(name));
        if altered.is_some_and(|table| table.placement == Placement::Reference || table.key().is_some()) {
            let nextvals = context.names().effects_of_code(text.sql).conduct.nextvals;
            self.interleave_sequences(&nextvals, context.snapshot.map.machines(), &context).await?;
        }
        let is_first = !self.txn.may_have_written();
        let context = self.begin_change(exact).await?;
        let all = context.snapshot.map.machines();
        // DDL can run code, whose SET must not reach the next client.
        self.txn.distrust_settings();
        if definition.truncates_only {
            let (names, max_depth) = (context.names(), self.worker.config().limits.max_nesting_depth);
            let tables = (0..text.len()).filter(|&at| !text.follows(at, &["."]));
            for table in tables.filter_map(|at| names.relation(&text.qualified_name(at)?.0)) {
                plan::check_bulk_write(table, Event::Truncate, names, max_depth)?;
            }
            return self.lock_everywhere(all, is_first, text.sql).await;
        }
        if calls_functions {
            check_calls(text, &context)?;
        }
        if let Some(fill) = &definition.fills {
            return self.fill(call, text, fill, &context).await;
        }
        let altered = definition.alters.as_ref().filter(|_| reshapes).and_then(|name| context.names().relation(name));
        let name = altered.map(|table| quote::qualified(&[&table.schema, &table.name])).unwrap_or_default();
        // Postgres won't drop or retype a column that a trigger's condition reads.
        let is_guarded = |name: String| {
            altered.is_some_and(|table| table.guarded_columns().any(|at| table.columns[at].name == name))
        };
        let recomputes = |at| text.after(at + 1, "set expression").is_some() && text.name(at).is_some_and(is_guarded);
        if (0..text.len()).any(recomputes) {
            return Err(Error::refusal(
                "SET EXPRESSION would leave the column's global index with the old values",
                "In one transaction, drop the unique constraint, set the expression, and add the constraint again.",
            ));
        }
        let retypes = |at| text.after_any(at + 1, &["type", "set data type"]).is_some();
        let drops = |at| text.follows(at, &["drop", "column", "exists"]) && text.is_any(at + 1, &["", ",", "restrict"]);
        let lifts_guard = (0..text.len()).any(|at| (retypes(at) || drops(at)) && text.name(at).is_some_and(is_guarded));
        let unvalidated = definition.alters.as_ref().and_then(|_| without_validation(text));
        let change = async |executor: &mut Self| {
            if text.is(0, "alter") && (0..text.len()).any(|at| text.is(at, "increment") && gives_number(text, at + 1)) {
                executor.txn.conn(HOME)?.precede("SET LOCAL keyway.increment_given = on");
            }
            if lifts_guard {
                executor.lead_then_follow(all, &format!("SELECT keyway.lift_guard({})", quote::literal(&name))).await?;
            }
            let tag = match &unvalidated {
                Some(unvalidated) => executor.add_foreign_keys(text.sql, unvalidated, &context).await?,
                None => executor.lead_then_follow(all, text.sql).await?.tag,
            };
            executor.reconcile(&context).await.map(|()| tag)
        };
        // These lock no table, and within a savepoint Postgres wouldn't let the transaction use an enum's new values.
        let is_of_enum =
            text.after(0, "create type").is_some() || text.find(0, "add value").is_some() && text.is(1, "type");
        let tag = match is_of_enum {
            true => change(self).await?,
            false => self.with_attempts(Locks::Tables, is_first, change).await?,
        };
        if rewrites && altered.is_some_and(|table| table.placement == Placement::Reference) {
            self.repair_copies(&name, &context).await?;
        }
        Ok(tag)
    }

    async fn lock_everywhere(&mut self, all: MachineSet, is_first: bool, sql: &str) -> Result<Tag> {
        let lock = async |executor: &mut Self| Ok(executor.lead_then_follow(all, sql).await?.tag);
        self.with_attempts(Locks::Tables, is_first, lock).await
    }

    /// A machine checks a new foreign key against its own rows, so one that spans machines seems
    /// violated. Added unchecked, it gets as far as its refusal.
    async fn add_foreign_keys(&mut self, sql: &str, unvalidated: &str, context: &Context) -> Result<Tag> {
        const SAVEPOINT: &str = "SAVEPOINT \"keyway: foreign key\"";
        let all = context.snapshot.map.machines();
        self.follow(all, SAVEPOINT, &[]).await?;
        let violation = match self.lead_then_follow(all, sql).await {
            Ok(reply) => return self.follow(all, &format!("RELEASE {SAVEPOINT}"), &[]).await.map(|()| reply.tag),
            Err(error) if error.code() == code::FOREIGN_KEY_VIOLATION => error,
            Err(error) => return Err(error),
        };
        self.txn.quiesce().await;
        self.follow(all, &format!("ROLLBACK TO {SAVEPOINT}"), &[]).await?;
        if self.follow(all, unvalidated, &[]).await.is_err() {
            return Err(violation);
        }
        let refusal = self.reconcile(context).await.err().filter(|error| error.code() == code::NOT_SUPPORTED);
        Err(refusal.unwrap_or(violation))
    }

    /// A new column's default, such as `now()`, may have given each copy other values.
    async fn repair_copies(&mut self, table: &str, context: &Context) -> Result<()> {
        let sums =
            self.ask_each(context.snapshot.map.machines(), "SELECT keyway.checksum($1)", &[Value::text(table)]).await?;
        if sums.iter().any(|sum| sum.rows != sums[0].rows) {
            self.ask(HOME, "SELECT keyway.ship_table($1)", &[Value::text(table)]).await?;
            self.ship(context).await?;
        }
        Ok(())
    }

    /// CREATE ... AS and REFRESH. A table is made empty and then filled by an INSERT, which puts each
    /// row where its rule says. A materialized view has its rows on home.
    async fn fill(&mut self, call: Call<'_>, text: &Text<'_>, fill: &Fill, context: &Context) -> Result<Tag> {
        let empty = format!("{} WITH NO DATA", &text.sql[fill.definition.clone()]);
        let Some((table, query)) = &fill.table else {
            let run = async |executor: &mut Self| executor.ask(HOME, text.sql, &[]).await;
            let (reply, verdict) = self.filling_on_home(run).await?;
            // `reconcile` refuses one that names a sharded table, with the better cause.
            if text.is(0, "create") {
                self.follow(others(context), &empty, &[]).await?;
                self.reconcile(context).await?;
            }
            return verdict.map(|()| reply.tag);
        };
        let existed = context.names().relation(table).is_some() && text.find(0, "if not exists").is_some();
        let tag = self.lead_then_follow(context.snapshot.map.machines(), &empty).await?.tag;
        if existed {
            return Ok(tag);
        }
        self.reconcile(context).await?;
        let insert = format!("INSERT INTO {} {}", quote::qualified(table), &text.sql[query.clone()]);
        let statement = Statement::unnamed(insert.into(), Default::default());
        let call = Call { statement: &statement, arguments: None, describe: None, fetch: Fetch::All, ..call };
        match Box::pin(self.execute(call)).await? {
            Outcome::Done(inserted) => Ok(Tag::counted("SELECT", inserted.rows())),
            _ => Ok(tag),
        }
    }

    /// What a query of the catalogs needs replaced. A sequence's value depends on every machine.
    pub async fn hide_own_objects(&mut self, text: &Text<'_>, context: &Context) -> Result<Vec<Replacement>> {
        let (introspection, mut replies) = (Introspection::of(text, context.names()), Vec::new());
        if let Some(question) = introspection.question() {
            self.open_transaction();
            self.enlist(context.snapshot.map.machines(), Access::Reads, context).await?;
            replies = self.ask_each(others(context), &question, &[]).await?;
        }
        Ok(introspection.replacements(&replies.iter().filter_map(|reply| reply.text(0, 0)).collect::<Vec<_>>()))
    }

    /// A query that calls `keyway.shard_table` or its kin runs on every machine.
    pub async fn change_rules(&mut self, job: &Job<'_>) -> Result<Outcome> {
        let call = Call { fetch: Fetch::All, ..job.call };
        if !self.user.admin {
            return Err(Error::new(code::NO_PRIVILEGE, "only an admin may change table rules")
                .hint("Set admin = true for the user."));
        }
        if job.route.effects.sharded.is_some() && job.route.keys != crate::plan::Keys::NONE {
            return Err(Error::refusal(
                "a statement that changes rules can't also read sharded tables",
                "Use a statement for each.",
            ));
        }
        let (is_first, context) = (!self.txn.may_have_written(), &*self.begin_change(true).await?);
        let (all, description) = (context.snapshot.map.machines(), self.description(call.statement, context).await?);
        self.owe_description(call, &description)?;
        self.client.acknowledge();
        let change = async |executor: &mut Self| {
            executor.txn.conns(all).for_each(|(_, conn)| conn.precede("SET LOCAL keyway.everywhere = on"));
            executor.send_as_written(Call { describe: None, ..call }, HOME, b"", Fetch::All, context)?;
            let reply = executor.replies(MachineSet::only(HOME)).await?.pop().unwrap_or_default();
            executor.repeat_call(call, others(context), context).await?;
            executor.txn.conns(all).for_each(|(_, conn)| conn.precede("SET LOCAL keyway.everywhere = off"));
            executor.reconcile(context).await.map(|()| reply)
        };
        // These wait for a lock only briefly, and then fail. Starting over would have them wait for good.
        let text = Text::from_bytes(&call.statement.sql, context.standard_strings)?;
        let reply = match text.mentions("split_range") || text.mentions("salt_key") {
            true => Box::pin(change(self)).await?,
            false => Box::pin(self.with_attempts(Locks::Tables, is_first, change)).await?,
        };
        let mut stream = self.stream(MachineSet::EMPTY, Vec::new(), job);
        (stream.source, stream.is_write, stream.tag) = (Source::Held(reply.rows.into()), true, reply.tag);
        self.deliver(stream, Fetch::All).await
    }

    /// Runs what home has run, whose rows and notices the client has had.
    pub async fn repeat_call(&mut self, call: Call<'_>, machines: MachineSet, context: &Context) -> Result<()> {
        for machine in machines.iter() {
            self.send_as_written(Call { describe: None, ..call }, machine, b"", Fetch::All, context)?;
        }
        self.running.muted = machines;
        self.replies(machines).await?;
        self.running.muted = MachineSet::EMPTY;
        Ok(())
    }

    /// LOCK, VACUUM and the like. No transaction is opened, so Postgres decides whether one is needed.
    pub async fn maintain(&mut self, text: &Text<'_>) -> Result<Tag> {
        let (is_first, context) = (!self.txn.may_have_written(), self.rough_context(false).await?);
        if self.txn.pins && is_temporary(text, &context)? {
            return self.on_home_alone(text, &context).await;
        }
        let context = if text.is_any(0, &["drop", "alter"]) { self.begin_change(false).await? } else { context };
        let all = match text.is(0, "lock") && self.defers_snapshot(&context).await {
            true => self.join_all_as_they_are(&context).await?,
            false => self.join_all(&context).await?,
        };
        // Home goes last, so that a drop that fails midway can be run again with IF EXISTS.
        if text.is_any(0, &["drop", "alter"]) && self.txn.state() == State::Idle {
            self.follow(others(&context), text.sql, &[]).await?;
            let tag = self.ask(HOME, text.sql, &[]).await?.tag;
            return self.reconcile_alone(&context).await.map(|()| tag);
        }
        // These shut others out, and lose nothing by starting over.
        let is_exclusive = text.is(0, "cluster") || text.is(0, "reindex") && !text.mentions("concurrently");
        let tag = match self.txn.state() {
            State::Idle if is_exclusive || text.is(0, "vacuum") && text.mentions("full") => {
                let run = async |executor: &mut Self| {
                    executor.join_all(&context).await?;
                    executor.lead_then_follow(all, text.sql).await
                };
                self.with_attempts(Locks::Tables, true, run).await?.tag
            }
            State::Idle => self.lead_then_follow(all, text.sql).await?.tag,
            _ => self.lock_everywhere(all, is_first, text.sql).await?,
        };
        // The planner orders joins by home's row counts.
        if (text.mentions("analyze") || text.mentions("analyse")) && self.txn.state() == State::Idle {
            self.open_transaction();
            self.join_all(&context).await?;
            self.changes.schema = true;
        }
        Ok(tag)
    }

    async fn reconcile_alone(&mut self, context: &Context) -> Result<()> {
        self.open_transaction();
        self.reconcile(context).await
    }

    /// Each machine's indexes on the table, with whether they are valid.
    async fn indexes(&mut self, table: &str, machines: MachineSet) -> Result<Vec<BTreeSet<(String, bool)>>> {
        let sql = "SELECT indexrelid::pg_catalog.regclass::text, indisvalid FROM pg_catalog.pg_index \
                   WHERE indrelid = pg_catalog.to_regclass($1)";
        let replies = self.ask_each(machines, sql, &[Value::text(table)]).await?;
        let index =
            |reply: &crate::backend::Reply, row| Some((reply.text(row, 0)?.to_owned(), reply.text(row, 1)? == "t"));
        Ok(replies.iter().map(|reply| (0..reply.rows.len()).filter_map(|row| index(reply, row)).collect()).collect())
    }

    async fn drop_index(&mut self, machine: MachineId, index: &str) -> Result<()> {
        self.follow(MachineSet::only(machine), &format!("DROP INDEX CONCURRENTLY IF EXISTS {index}"), &[]).await
    }

    /// It can't be rolled back, so a failure drops what was built, and a rerun drops what that missed.
    pub async fn index_concurrently(&mut self, text: &Text<'_>, table: &[String], name: Option<&str>) -> Result<Tag> {
        let context = self.context().await?;
        if self.txn.state() != State::Idle || (self.txn.pins && is_temporary(text, &context)?) {
            return self.on_home_alone(text, &context).await;
        }
        let context = self.begin_change(true).await?;
        let (all, table) = (context.snapshot.map.machines(), quote::qualified(table));
        let mut before = self.indexes(&table, all).await?;
        let is_named = |index: &str| {
            name.is_some()
                && Text::new(index, true).qualified_name(0).and_then(|(mut parts, _)| parts.pop()).as_deref() == name
        };
        if !before.iter().all(|own| own.iter().any(|(index, valid)| *valid && is_named(index))) {
            for (machine, own) in all.iter().zip(&mut before) {
                for (index, _) in own.extract_if(.., |(index, _)| is_named(index)).collect::<Vec<_>>() {
                    self.drop_index(machine, &index).await?;
                }
            }
        }
        let built = async {
            let home = context.snapshot.machines[HOME].dialer.name.as_str();
            let blame = |error: Error| if error.code().starts_with("42") { error } else { name_machine(error, home) };
            self.ask(HOME, text.sql, &[]).await.map_err(blame)?;
            self.follow(others(&context), text.sql, &[]).await?;
            self.reconcile_alone(&context).await
        };
        let Err(error) = built.await else { return Ok(Tag::new("CREATE INDEX")) };
        self.txn.quiesce().await;
        self.roll_back().await;
        for (machine, before) in all.iter().zip(before) {
            let undone = async {
                self.join_one(machine, &context).await?;
                let now = self.indexes(&table, MachineSet::only(machine)).await?.pop().unwrap_or_default();
                for (index, _) in now.iter().filter(|(index, _)| before.iter().all(|(old, _)| old != index)) {
                    self.drop_index(machine, index).await?;
                }
                Ok::<(), Error>(())
            };
            if undone.await.is_err() {
                self.txn.quiesce().await;
            }
        }
        Err(error)
    }
}
