//! Utility statements, and the client's transaction commands.

use std::sync::Arc;

use crate::backend::IDLE_TIMEOUTS;
use crate::error::{Error, Result, code, field};
use crate::exec::{Call, Context, Executor, Fetch, Outcome, SavepointEnd, check_temporary, failed_transaction};
use crate::placement::{HOME, MachineSet};
use crate::plan::{self, Access, Route};
use crate::sql::command::{self, Command, Control};
use crate::sql::names::Nextvals;
use crate::sql::shape;
use crate::sql::text::Text;
use crate::txn::{State, View};
use crate::wire::response::{Severity, Tag};
use crate::wire::{request, tag};

pub fn several_commands() -> Error {
    Error::new(code::SYNTAX_ERROR, "cannot insert multiple commands into a prepared statement")
}

impl Executor {
    pub fn classify(&self, text: &Text<'_>) -> Result<Command> {
        if text.mentions(";") && shape::statements(text.sql.as_bytes(), text.standard_strings).len() > 1 {
            return Err(several_commands());
        }
        command::classify(text)
    }

    /// Postgres parses a whole query before it runs any of it. Rolling back gives the same effect,
    /// unless the query commits on the way, so only then, or for a plain typo, is a machine asked.
    pub async fn check_syntax(&mut self, sql: &[u8], statements: &[std::ops::Range<usize>]) -> Result<()> {
        let is_suspect = |(index, range): (usize, &std::ops::Range<usize>)| {
            let text = (!command::is_query(&sql[range.clone()]))
                .then(|| Text::from_bytes(&sql[range.clone()], self.standard_strings()));
            text.and_then(Result::ok).is_some_and(|text| match command::classify(&text) {
                Ok(Command::Transaction(Control::Commit { .. })) => index + 1 < statements.len(),
                other => matches!(other, Ok(Command::Anywhere)) && !text.is(0, "show"),
            })
        };
        if !statements.iter().enumerate().any(is_suspect) {
            return Ok(());
        }
        // Even a sound query fails as a Parse, for having several statements.
        const SAVEPOINT: &str = "SAVEPOINT \"keyway: syntax\"";
        let is_open = self.txn.state() != State::Idle;
        let machine = self.join_somewhere(&self.worker.cluster.catalog.snapshot()).await?;
        if is_open {
            self.ask(machine, SAVEPOINT, &[]).await?;
        }
        let conn = self.txn.conn(machine)?;
        request::parse(conn.request(), b"", sql, &[]);
        conn.sync();
        match self.replies(MachineSet::only(machine)).await {
            Err(error) if error.get(field::ROUTINE) != Some("exec_parse_message") => return Err(error),
            _ => self.txn.quiesce().await,
        }
        if is_open {
            self.txn.conn(machine)?.query(format!("ROLLBACK TO {SAVEPOINT}; RELEASE {SAVEPOINT}").as_bytes());
            self.replies(MachineSet::only(machine)).await?;
        }
        Ok(())
    }

    pub async fn command(&mut self, call: Call<'_>) -> Result<Outcome> {
        // A query does this with its context, which many commands don't need.
        self.follow_role(&self.worker.cluster.catalog.snapshot());
        let text = Text::from_bytes(&call.statement.sql, self.standard_strings())?;
        let command = self.classify(&text)?;
        if self.txn.state() == State::Failed && !command.ends_failure() {
            return Err(failed_transaction());
        }
        if call.fetch == Fetch::Nothing {
            // Their columns are those of whatever has the name now.
            if matches!(command, Command::Execute(_) | Command::Fetch { .. }) {
                self.validate(call.statement).await?;
            }
            return self.defer(call).await;
        }
        // In the extended protocol, the first statement of a batch may still be one that needs no transaction.
        let may_stand_alone =
            matches!(command, Command::Maintain | Command::IndexConcurrently { .. } | Command::DiscardAll);
        if !call.last && !may_stand_alone && !matches!(command, Command::Transaction(_)) {
            self.open_transaction();
        }
        self.txn.may_hold_more_than_rows |=
            matches!(command, Command::Lock | Command::Do { .. } | Command::Call | Command::Copy(_));
        let tag = match command {
            Command::Copy(copy) => return self.copy(call, &copy).await,
            Command::Explain(explain) => {
                return match &explain.execute {
                    Some(execute) => self.execute_named(call, &text, execute, Some(&explain)).await,
                    None => self.explain(call, &explain).await,
                };
            }
            Command::Execute(execute) => return self.execute_named(call, &text, &execute, None).await,
            Command::Declare(declare) => return self.declare(call, declare).await,
            Command::Fetch { name, motion, moves } => return self.fetch(call, &name, motion, moves).await,
            Command::Do { code } => return self.run_block(call, &text, &code).await,
            Command::Call => return self.run_code(call, &text, None).await,
            Command::Home { pins } => return self.on_home(call, &text, pins).await,
            Command::Show(name) if IDLE_TIMEOUTS.contains(&name.as_str()) => {
                return self.show_idle_timeout(call, &name).await;
            }
            Command::Anywhere | Command::Show(_) | Command::Query => {
                let context = self.context().await?;
                let machine = self.join_any(&context).await?;
                return self.direct(call, machine, &context).await;
            }
            command => {
                self.promise_no_rows(call);
                match command {
                    Command::Transaction(control) => self.control(control).await?,
                    Command::Set(set) => {
                        if let command::Set::Settings { names, .. } = &set {
                            self.txn.note_custom(names);
                        }
                        self.txn.only_sets = true;
                        let outcome = self.set_minding_timeouts(set, text.sql).await;
                        self.txn.only_sets = false;
                        outcome?
                    }
                    Command::DiscardAll => {
                        self.discard_all().await?;
                        (self.listening, self.has_loaded) = (None, false);
                        self.deallocate(None).map(|_| Tag::new("DISCARD ALL"))?
                    }
                    Command::Listen(listen) => self.listen(listen)?,
                    Command::Prepare(prepare) => self.prepare_named(&text, &prepare).await?,
                    Command::Deallocate(name) => self.deallocate(name.as_deref())?,
                    Command::Define(definition) => self.define(call, &text, &definition).await?,
                    Command::Lock | Command::Maintain => self.maintain(&text).await?,
                    Command::IndexConcurrently { table, name } => {
                        self.index_concurrently(&text, &table, name.as_deref()).await?
                    }
                    Command::Close(None) => self.close_cursors().await?,
                    Command::Close(Some(name)) => self.close_cursor(&name).await.map(|()| Tag::new("CLOSE CURSOR"))?,
                    _ => return Ok(Outcome::Empty),
                }
            }
        };
        Ok(Outcome::Done(tag))
    }

    pub fn promise_no_rows(&mut self, call: Call<'_>) {
        if call.describe.is_some() && call.arguments.is_some() {
            self.client.owe_description(None, Default::default());
        }
        self.client.acknowledge();
    }

    fn warn(&mut self, code: &str, message: &str) {
        self.client.report(Severity::Warning, &Error::new(code, message));
    }

    async fn control(&mut self, control: Control) -> Result<Tag> {
        let state = self.txn.state();
        let in_block = matches!(state, State::Block | State::Failed);
        let needs_block = |what: &str| match in_block {
            true => Ok(()),
            false => Err(Error::new(code::NO_TRANSACTION, format!("{what} can only be used in transaction blocks"))),
        };
        let tag = match control {
            Control::Begin { modes, tag } => {
                if in_block {
                    self.warn(code::ACTIVE_TRANSACTION, "there is already a transaction in progress");
                }
                self.txn.open(State::Block);
                if self.txn.machines().is_empty() {
                    self.txn.add_modes(modes);
                } else if !modes.is_empty() {
                    self.set_modes(modes, &format!("SET TRANSACTION{modes}")).await?;
                }
                tag
            }
            Control::Commit { chain } | Control::Rollback { chain } => {
                let commits = matches!(control, Control::Commit { .. });
                if chain {
                    needs_block(if commits { "COMMIT AND CHAIN" } else { "ROLLBACK AND CHAIN" })?;
                } else if !in_block {
                    self.warn(code::NO_TRANSACTION, "there is no transaction in progress");
                }
                let modes = if chain { Some(self.txn.current_modes().await.unwrap_or(self.txn.modes)) } else { None };
                let commits = commits && state != State::Failed;
                if commits {
                    self.commit().await?
                } else {
                    self.roll_back().await
                }
                if let Some(modes) = modes {
                    self.txn.open(State::Block);
                    self.txn.modes = modes;
                }
                if commits { "COMMIT" } else { "ROLLBACK" }
            }
            Control::Savepoint(name) => {
                needs_block("SAVEPOINT")?;
                self.client.unless_interrupted(self.txn.savepoint(&name)).await?;
                self.check_session_size(0)?;
                "SAVEPOINT"
            }
            Control::Release(name) => {
                needs_block("RELEASE SAVEPOINT")?;
                self.client.unless_interrupted(self.txn.release_savepoint(&name)).await?;
                let depth = self.txn.depth();
                self.keep_cursors(Some(depth));
                self.keep_listens(depth);
                self.keep_timeouts(depth);
                self.savepoint_end = Some(SavepointEnd::Released(depth));
                "RELEASE"
            }
            Control::RollbackTo(name) => {
                needs_block("ROLLBACK TO SAVEPOINT")?;
                self.client.unless_interrupted(self.txn.roll_back_to(&name)).await?;
                self.undo(self.txn.depth());
                self.savepoint_end = Some(SavepointEnd::Undone(self.txn.depth()));
                self.context.take_if(|context| context.private);
                if self.changes.any_setting {
                    self.report_as_on_machines()?;
                }
                "ROLLBACK"
            }
        };
        Ok(Tag::new(tag))
    }

    pub async fn roll_back(&mut self) {
        self.txn.roll_back().await;
        self.finish_interleaving().await;
        self.undo(0);
        self.forget_transaction();
    }

    /// Undoes what the proxy itself did within so many savepoints or more.
    fn undo(&mut self, depth: usize) {
        self.undo_cursors(depth);
        self.undo_listens(depth);
        self.undo_timeouts(depth);
    }

    /// Once begun, a commit runs to its end even if the client leaves.
    pub async fn commit(&mut self) -> Result<()> {
        let catalog = Arc::clone(&self.worker.cluster.catalog);
        let (snapshot, changed_schema) = (catalog.snapshot(), self.changes.schema);
        self.clock.stop();
        let mut listens = None;
        let committed = async {
            listens = self.begin_listens().await?;
            // Only a machine can tell what is left of the settings, and a statement that started over may have let all go.
            if self.changes.any_setting && self.txn.state() != State::Idle && self.txn.machines().is_empty() {
                self.join_somewhere(&snapshot).await?;
            }
            // PREPARE TRANSACTION makes a SET last, even if the commit then fails.
            if !self.changes.settings.is_empty() {
                self.txn.distrust_settings();
            }
            if changed_schema {
                self.lead_then_follow(self.txn.machines(), "SELECT keyway.announce()").await?;
                self.txn.note_access(self.txn.machines(), Access::Writes);
                self.txn.note_unpreparable(MachineSet::only(HOME));
            }
            if self.txn.state() == State::Idle {
                return Ok(Vec::new());
            }
            // If this proxy died, home would free them while the writes could still commit.
            if self.txn.has_session_locks && self.txn.may_have_written() {
                self.txn.join(MachineSet::only(HOME), &snapshot).await?;
                self.txn.note_access(MachineSet::only(HOME), Access::MayWrite);
                self.txn.may_hold_more_than_rows = true;
            }
            // Home's COMMIT then runs the cursor's query, and so may take long or fail.
            if self.has_new_held_cursor() && self.txn.can_decide(HOME) {
                self.txn.note_access(MachineSet::only(HOME), Access::Writes);
            }
            self.txn.commit(&snapshot, |cx| self.client.signal.poll(cx)).await
        };
        let committed = committed.await;
        // A deferred check can wait for another commit, or fail because of one.
        if self.txn.state() != State::Idle && self.txn.may_have_written() {
            self.txn.seen.hear(self.txn.used());
        }
        // A cancel that came too late for the commit is not meant for the next statement.
        self.client.signal.take();
        metrics::counter!("keyway_commits_total", "outcome" => if committed.is_ok() { "committed" } else { "failed" })
            .increment(1);
        self.end_listens(listens, committed.is_ok());
        match committed {
            Ok(notices) => notices.iter().for_each(|notice| self.client.send(tag::NOTICE_RESPONSE, notice)),
            Err(error) => {
                let error = self.blame_deadlock(error);
                self.txn.quiesce().await;
                if !self.changes.settings.is_empty() {
                    self.txn.forget_own_settings();
                }
                self.roll_back().await;
                return Err(error);
            }
        }
        // The commit stands, so what fails from here on must not be reported as its failure.
        if let Err(error) = self.keep_settings().await {
            self.fatal = Some(error);
        }
        self.txn.end();
        self.keep_cursors(None);
        if changed_schema && let Err(error) = crate::catalog::spread_schema(&catalog).await {
            tracing::warn!("cannot read the schema after a change: {}", error.message());
        }
        self.forget_transaction();
        Ok(())
    }

    async fn on_home(&mut self, call: Call<'_>, text: &Text<'_>, pins: bool) -> Result<Outcome> {
        let context = self.context().await?;
        if pins && text.is(0, "create") {
            check_temporary(text, &context)?;
        }
        let has_unread_code = pins && text.is(0, "create") && context.names().effects(text).conduct.unread.is_some();
        if has_unread_code {
            self.open_transaction();
        }
        if text.after(0, "discard sequences").is_some() {
            self.sequences = Default::default();
        }
        if pins {
            self.txn.pin();
            self.has_loaded |= text.is(0, "load");
        }
        // NOTIFY takes no snapshot, so the isolation level may still be set after it.
        if text.is(0, "notify") && self.txn.view == View::Separate {
            self.join_one(HOME, &context).await?;
            self.txn.note_access(MachineSet::only(HOME), Access::MayWrite);
        } else {
            self.enlist(MachineSet::only(HOME), Access::MayWrite, &context).await?;
        }
        if text.is(0, "notify") {
            self.txn.note_unpreparable(MachineSet::only(HOME));
        }
        if self.txn.pins {
            (self.changes.context, self.context) = (true, None);
        }
        let run = async |executor: &mut Self| executor.direct(call, HOME, &context).await;
        let (outcome, verdict) =
            if has_unread_code { self.filling_on_home(run).await? } else { (run(self).await?, Ok(())) };
        verdict.map(|()| outcome)
    }

    async fn run_block(&mut self, call: Call<'_>, text: &Text<'_>, code: &str) -> Result<Outcome> {
        let outcome = self.run_code(call, text, Some(code)).await;
        // These change the connection, and an error doesn't undo all of them.
        let code = Text::new(code, true);
        if ["deallocate", "prepare"].into_iter().any(|word| code.mentions(word)) {
            self.txn.conns(self.txn.machines()).for_each(|(_, conn)| conn.retire());
        }
        outcome
    }

    /// DO or CALL, whose statements the planner never sees.
    async fn run_code(&mut self, call: Call<'_>, text: &Text<'_>, block: Option<&str>) -> Result<Outcome> {
        let context = self.context().await?;
        let effects = block.map_or_else(|| context.names().effects(text), |code| context.names().effects_of_code(code));
        if effects.defines
            && !effects.uses_rows
            && !effects.dynamic
            && effects.opaque_function.is_none()
            && !effects.conduct.leftovers.listens
        {
            self.promise_no_rows(call);
            let tag = self.define(call, text, &command::Definition::default()).await?;
            return self.confine_temporary_tables().await.map(|()| Outcome::Done(tag));
        }
        if block.is_none() && effects.touches_sharded() {
            return self
                .with_job(call, async |executor, job, machines| {
                    let machine = job.route.machine_of_call(machines)?;
                    let nextvals = job.context.names().effects_of_code(text.sql).conduct.nextvals;
                    executor.run_code_on(machine, call, &nextvals, job.route, job.context).await
                })
                .await;
        }
        let context = self.enter_everywhere().await?;
        let (map, max_depth) = (&context.snapshot.map, self.worker.config().limits.max_nesting_depth);
        let readable =
            block.filter(|_| context.standard_strings && (!text.mentions("language") || text.mentions("plpgsql")));
        let keyed = readable.and_then(|code| plan::machines_of_code(code, context.names(), map, max_depth));
        let (route, machine) = Route::of_code(effects, keyed)?;
        let nextvals = match block {
            Some(_) => route.effects.conduct.nextvals.clone(),
            None => context.names().effects_of_code(text.sql).conduct.nextvals,
        };
        self.run_code_on(machine, call, &nextvals, &route, &context).await
    }

    /// `nextvals` has the sequences that literals name, which a route leaves to each execution.
    pub async fn run_code_on(
        &mut self,
        machine: crate::placement::MachineId,
        call: Call<'_>,
        nextvals: &Nextvals,
        route: &Route,
        context: &Context,
    ) -> Result<Outcome> {
        if route.has_effects() {
            self.open_transaction();
        }
        let only = MachineSet::only(machine);
        self.interleave_sequences(nextvals, only, context).await?;
        self.watch_code(nextvals, context).await;
        self.before_effects(call, route, context).await?;
        self.enlist(only, route.access, context).await?;
        let outcome = self.direct(call, machine, context).await;
        self.confine(&route.effects.conduct, only);
        let outcome = outcome?;
        self.after_effects(call, route, None, only, context).await.map(|()| outcome)
    }
}
