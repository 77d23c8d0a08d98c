//! Carries out one client's statements.
//!
//! A keyed query takes `execute` (or its short cut, `autocommit`), `route` and `direct`, and makes one write each way. A
//! query for several machines goes on to `spread`, which runs it as written, as a merge (`stream`) or in `steps`.
//! Utility statements start in `command`. Any error may simply be returned: `fail` then ends whatever
//! is under way on the machines.

mod attempts;
mod autocommit;
mod budget;
mod client;
mod context;
mod copy;
mod direct;
mod effects;
pub mod oids;
mod pinning;
mod placement;
mod presence;
mod query;
mod quota;
mod rising;
mod run;
mod statement;
mod stream;
mod utility;
mod worker;

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use statement::{Needs, Routed};

use self::attempts::Attempt;
pub use self::autocommit::{Autocommit, Query};
pub use self::client::edge::{Errand, Fault, Show, Stage, Transcoder};
pub use self::client::{CancelSignal, Client, ClientSocket};
pub use self::context::Context;
use self::context::has_standard_strings;
use self::effects::observe::Observation;
pub use self::effects::observe::check_arguments;
pub use self::presence::{Order, Presence};
pub use self::query::render::Column;
use self::quota::Turn;
use self::run::draws::Sequences;
pub use self::run::draws::with_literals;
pub use self::run::output::{Buffered, arguments};
pub use self::statement::{Call, Description, Fetch, Job, Outcome, Statement};
pub use self::stream::{Cursor, Source, Stream};
pub use self::utility::temporary::check_temporary;
use self::worker::record::{count_error, key_of};
pub use self::worker::upkeep::WorkerReport;
pub use self::worker::{Cluster, Worker};
use crate::activity::Strategy;
use crate::backend::{Reported, Settings};
use crate::catalog::{Footprint, Role};
use crate::cold::cold;
use crate::config::User;
use crate::error::{Error, Result, code, field};
use crate::placement::{HOME, MachineId, MachineSet, ShardMap};
use crate::plan::{self, Access};
use crate::session::command::several_commands;
use crate::session::cursors::SqlCursor;
use crate::session::listen::Listening;
use crate::session::prepared::Statements;
use crate::session::settings::CONSISTENT_READS;
use crate::session::settings::timeouts::{Changed, Clock};
use crate::sql::command::{Level, is_query};
use crate::sql::text::Text;
use crate::txn::{State, Transaction};
use crate::wire::request::Arguments;

/// A query that takes longer is not run before its snapshots are known to agree.
pub const SLOW_QUERY: Duration = Duration::from_millis(100);

pub struct Executor {
    pub worker: Rc<Worker>,
    pub client: Client,
    pub txn: Transaction,
    pub user: Arc<User>,
    /// What RESET returns to.
    pub login_settings: Arc<Settings>,
    /// Those that `login_settings` are on top of.
    pub role_defaults: Option<Arc<Role>>,
    /// The reported settings as the client knows them.
    pub parameter_status: Arc<Reported>,
    pub context: Option<Rc<Context>>,
    pub changes: Changes,
    pub footprint: Rc<RefCell<Footprint>>,
    pub sequences: Sequences,
    pub statements: Statements,
    pub cursors: HashMap<String, SqlCursor>,
    pub listening: Option<Box<Listening>>,
    pub clock: Clock,
    pub running: StatementRun,
    /// Its connection to home has loaded a library, which can't be undone.
    pub has_loaded: bool,
    pub portals_opened: u64,
    /// Changes to `parameter_status` that the client has yet to be sent.
    pub owed_status: Vec<(String, String)>,
    /// Why the session can't go on.
    pub fatal: Option<Error>,
    /// That of the running statement, once it is known.
    pub strategy: Option<Strategy>,
    pub turn: Option<Box<Turn>>,
    /// When `user` was read.
    pub config_generation: u32,
    /// Left for the session, whose portals follow it.
    pub savepoint_end: Option<SavepointEnd>,
}

/// What the running statement has under way. An error drops it.
#[derive(Default)]
pub struct StatementRun {
    /// Set while its rows are not for the client.
    pub buffered: Option<Box<Buffered>>,
    /// The client speaks the simple protocol, although its statement has been given parameters.
    pub tag_awaits_commit: bool,
    /// Machines whose notices would repeat another's.
    pub muted: MachineSet,
    /// Set if it may change a global index, to the machines that note what it does.
    pub indexing: Option<MachineSet>,
    /// The same if it may supply a unique value.
    pub probing: Option<MachineSet>,
    pub observation: Option<Box<Observation>>,
    /// Set if it may start over.
    pub attempt: Option<Box<Attempt>>,
    /// It may have called `setval`, which nothing undoes.
    pub sets_sequence: bool,
}

/// Each with the number of savepoints that are left.
#[derive(Clone, Copy)]
pub enum SavepointEnd {
    Released(usize),
    Undone(usize),
}

/// What the current transaction has changed besides rows.
#[derive(Default)]
pub struct Changes {
    pub schema: bool,
    /// A context from before the latest change to the schema.
    pub earlier: Option<Rc<Context>>,
    /// Something that names are resolved by.
    pub context: bool,
    /// It has opened a portal on a machine.
    pub portals: bool,
    /// The families of the tables that its queries have named.
    pub tables: Vec<u32>,
    /// Those of the tables whose new rows its code's locks would have kept out on one server.
    pub unguarded: Vec<u32>,
    /// Any setting, even for the transaction alone.
    pub any_setting: bool,
    /// What the client had been told before that.
    pub parameter_status: Option<Arc<Reported>>,
    /// Settings that may outlast it, each with the machine that alone knows, if code has made it there.
    pub settings: BTreeMap<String, Option<MachineId>>,
    /// The timeouts that it has set.
    pub timeouts: Changed,
}

pub fn lost_session() -> Error {
    Error::new(
        code::CONNECTION_FAILURE,
        "the session's own connection to a machine was lost, with its temporary tables and locks",
    )
}

pub fn failed_transaction() -> Error {
    Error::new(
        code::FAILED_TRANSACTION,
        "current transaction is aborted, commands ignored until end of transaction block",
    )
}

impl Executor {
    pub fn new(worker: Rc<Worker>, client: Client, user: Arc<User>, mut settings: Settings) -> Self {
        let default = if user.consistent_reads { "on" } else { "off" };
        settings.values.entry(CONSISTENT_READS.to_owned()).or_insert_with(|| default.to_owned());
        let (cluster, login_settings) = (&worker.cluster, Arc::new(settings));
        let (catalog, deadlocks) = (Arc::clone(&cluster.catalog), Arc::clone(&cluster.deadlocks));
        let (gates, settings) = (Arc::clone(&cluster.gates), Arc::clone(&login_settings));
        let txn = Transaction::new(catalog, worker.pools(&user), deadlocks, gates, settings, user.pool_mode);
        Self {
            footprint: worker.traffic.add_session(),
            // A reload may have come during the login.
            config_generation: worker.config_generation.get().wrapping_sub(1),
            worker,
            client,
            txn,
            user,
            login_settings,
            role_defaults: None,
            parameter_status: Arc::default(),
            context: None,
            changes: Changes::default(),
            sequences: Default::default(),
            statements: Default::default(),
            cursors: HashMap::new(),
            listening: None,
            clock: Default::default(),
            running: StatementRun::default(),
            has_loaded: false,
            portals_opened: 0,
            owed_status: Vec::new(),
            fatal: None,
            strategy: None,
            turn: None,
            savepoint_end: None,
        }
    }

    pub fn standard_strings(&self) -> bool {
        has_standard_strings(&self.parameter_status)
    }

    pub async fn execute(&mut self, call: Call<'_>) -> Result<Outcome> {
        let start = self.note_start();
        if self.txn.notice_lost_connections() {
            return Err(lost_session());
        }
        if !is_query(&call.statement.sql) {
            let outcome = cold(|| self.command(call)).await;
            self.sequences.end_statement();
            self.note_command(&call.statement.sql, start);
            return outcome.inspect(|_| self.end_statement());
        }
        if self.txn.state() == State::Failed {
            return Err(failed_transaction());
        }
        if !call.last {
            self.open_transaction();
        }
        self.with_job(call, async |executor, job, machines| {
            executor.client.link.presence.shape.set(Some(Arc::clone(&job.needs.shape)));
            // Only a portal that has run shows whether an index's answer still held.
            let mut machines = job.fallback.filter(|_| call.fetch == Fetch::Nothing).unwrap_or(machines);
            let mut outcome = executor.run_query(job, machines).await;
            while job.fallback.is_some() && matches!(&outcome, Ok(Outcome::Done(tag)) if tag.rows() == 0) {
                executor.end_statement();
                let Some(now) = cold(|| executor.look_up_again(job, machines)).await? else { break };
                let again = Job { call: Call { describe: None, ..call }, ..*job };
                (machines, outcome) = (now, cold(|| executor.run_query(&again, now)).await);
            }
            let (key, time) = (executor.tracked_key(job.route, &job.values), start.elapsed());
            job.needs.is_slow.set(time > SLOW_QUERY);
            executor.note_query(&call.statement.sql, job.needs, key, machines, time, outcome.is_err());
            outcome.inspect(|_| executor.end_statement())
        })
        .await
    }

    /// After a statement that has succeeded.
    pub fn end_statement(&mut self) {
        self.txn.note_seen(true);
        self.txn.release_statement();
    }

    pub async fn run_query(&mut self, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
        if self.needs_session(job.route, job.needs, machines) {
            return cold(|| self.run_for_session(job, machines)).await;
        }
        self.txn.replicas_since = self.replicas_since(job, machines);
        let outcome = self.run(job, machines).await;
        self.txn.replicas_since = None;
        outcome
    }

    /// For a statement that may read replicas, the time before which they must have every commit: the
    /// session's own, the catalog's, and all that are older than the bound on lag.
    pub fn replicas_since(
        &self,
        &Job { call, context, route, needs, .. }: &Job<'_>,
        machines: MachineSet,
    ) -> Option<Instant> {
        let may_use_them = context.replica_reads
            && (call.last && call.fetch == Fetch::All && self.txn.state() == State::Idle)
            && (route.access == Access::Reads && !route.has_effects() && !route.needs_home && !needs.names_unlogged)
            && ((machines.len() < 2 || !context.consistent_reads) && context.default_level < Level::RepeatableRead)
            && (!self.txn.pins && !self.txn.is_in_session_mode() && context.snapshot.moves.running.is_empty());
        let oldest = may_use_them.then(|| Instant::now().checked_sub(self.worker.config().pool.max_replica_lag))?;
        oldest.into_iter().chain([self.txn.wrote_at, context.snapshot.read_at]).max()
    }

    pub async fn run(&mut self, job: &Job<'_>, machines: MachineSet) -> Result<Outcome> {
        let Job { call, context, route, .. } = *job;
        // The commit makes sure that the session's locks are held until the write is decided.
        if self.txn.has_session_locks && route.access > Access::Reads && machines != MachineSet::only(HOME) {
            self.open_transaction();
        }
        if machines.len() > 1 || route.has_effects() || call.fetch == Fetch::Nothing {
            return cold(|| self.indirect(job, machines)).await;
        }
        let machine = self.enlist_one(machines, route.access, context).await?;
        self.direct(call, machine, context).await
    }

    /// Routes a query and passes it, with its machines, to `run`.
    pub async fn with_job<T>(
        &mut self,
        call: Call<'_>,
        run: impl AsyncFnOnce(&mut Self, &Job<'_>, MachineSet) -> Result<T>,
    ) -> Result<T> {
        let (mut is_charged, mut has_queued, mut has_interleaved) = (!self.has_quotas(), false, false);
        let reworded: OnceCell<Box<Statement>> = OnceCell::new();
        loop {
            let call = Call { statement: reworded.get().map_or(call.statement, |own| own), ..call };
            let (statement, context) = (call.statement, self.context().await?);
            let Routed { plan, literals } = match self.route(statement, &context) {
                Ok(routed) => routed,
                Err(refusal) => return Err(cold(|| self.postgres_error_or(refusal, statement)).await),
            };
            let (route, needs) = &*plan;
            if route.effects.held && !cold(|| self.pass_table_hold(&context)).await? {
                continue;
            }
            let none = Arguments::default();
            let arguments = call.arguments.unwrap_or(&none);
            let mut description = None;
            if statement.routes_by_description(route, arguments) {
                description = Some(self.description(statement, &context).await?);
            }
            let values = statement.values(&literals, arguments, description.as_deref(), &context);
            if !std::mem::replace(&mut is_charged, true) {
                cold(|| async { self.await_turn(key_of(route, &values).as_ref()).await }).await?;
            }
            let mut machines = route.machines(&values, &context.snapshot.map);
            if needs.hides_clock && reworded.get().is_none() && self.spans_clocks(machines) {
                let shown = cold(|| self.show_clocks(call, values.types, &context)).await?;
                if shown.is_some_and(|own| reworded.set(Box::new(own)).is_ok()) {
                    continue;
                }
            }
            if needs.question.is_some() && !context.snapshot.schema.free_sequences.is_empty() && !has_interleaved {
                let nextvals = with_literals(&route.effects.conduct.nextvals, &values, context.names());
                has_interleaved = cold(|| self.interleave_sequences(&nextvals, machines, &context)).await?;
                if has_interleaved {
                    continue;
                }
            }
            let is_open = self.txn.state() != State::Idle;
            if self.worker.cluster.catalog.awaited.has_any() && (is_open || machines.len() > 1) && !has_queued {
                cold(|| self.queue_behind_ddl(route)).await?;
                has_queued = true;
                continue;
            }
            let reached = if route.reaches_any_shard() { context.snapshot.map.machines() } else { machines };
            if !self.enter_at_once(&context, reached) {
                let owners = |map: &ShardMap| {
                    if route.reaches_any_shard() { map.machines() } else { route.keys.machines(&values, map) }
                };
                if !cold(|| self.enter(&context, reached, route.runs_trusted_code(), owners)).await? {
                    continue;
                }
            }
            let owned_only = machines.len() > 1 && self.may_meet_foreign_rows(&context);
            let mut fallback = None;
            if route.lookup.is_some()
                && machines.len() > 1
                && !owned_only
                && let Some(found) = cold(|| self.look_up(route, &values, &context)).await?
            {
                fallback = (context.consistent_reads && found.len() == 1).then_some(machines);
                machines = found;
            }
            if !self.changes.unguarded.is_empty() {
                self.check_guarded(route, machines)?;
            }
            self.txn.may_hold_more_than_rows |=
                route.access > Access::Reads && (route.effects.plain || route.effects.may_lock);
            for table in route.effects.tables.iter().filter(|_| is_open) {
                if !self.changes.tables.contains(&table.family) {
                    self.changes.tables.push(table.family);
                }
            }
            let job = Job { call, context: &context, route, needs, values, owned_only, fallback };
            let outcome = run(self, &job, machines).await;
            return outcome
                .map_err(|error| if reworded.get().is_some() { error.without(field::POSITION) } else { error });
        }
    }

    pub fn route(&self, statement: &Statement, context: &Context) -> Result<Routed> {
        if let Some((_, routed)) = statement.routed.borrow().as_ref().filter(|(id, _)| *id == context.id) {
            return Ok(routed.clone());
        }
        let (sql, mut shape) = (&statement.sql, self.worker.shape.borrow_mut());
        shape.scan(context.id, sql, context.standard_strings);
        if shape.several {
            return Err(several_commands());
        }
        let literals = shape.literals.iter().copied().collect();
        let agrees = |(position, text): &(usize, Box<str>)| sql[shape.literals[*position].range()] == *text.as_bytes();
        let cached = self.worker.routes.get(&shape.key[..]);
        let plan = match cached.filter(|plan| plan.0.structural_literals.iter().all(agrees)) {
            Some(plan) => plan,
            None => self.route_afresh(sql, &shape.key, context)?,
        };
        shape.shrink();
        let routed = Routed { plan, literals };
        if statement.digest.is_some() {
            *statement.routed.borrow_mut() = Some((context.id, routed.clone()));
        }
        Ok(routed)
    }

    #[cold]
    pub fn route_afresh(&self, sql: &[u8], key: &[u8], context: &Context) -> Result<Rc<(plan::Route, Needs)>> {
        let text = Text::from_bytes(sql, context.standard_strings)?;
        let route = plan::route(&text, context.names(), self.worker.config().limits.max_nesting_depth)?;
        let needs = Needs::of(&text, context.names(), &route);
        let size = needs.size;
        self.worker.counters.plan_misses.increment(1);
        Ok(self.worker.routes.insert(key.into(), (route, needs), size))
    }

    /// An invalid statement gets Postgres's own error, not a refusal.
    pub async fn postgres_error_or(&mut self, refusal: Error, statement: &Statement) -> Error {
        if refusal.code() != code::NOT_SUPPORTED {
            return refusal;
        }
        self.validate(&statement.inner(0..statement.sql.len())).await.err().unwrap_or(refusal)
    }

    /// Joins the one machine in `machines`, or any if it is empty.
    pub async fn enlist_one(&mut self, machines: MachineSet, access: Access, context: &Context) -> Result<MachineId> {
        let machine = match machines.first() {
            Some(machine) => machine,
            None => cold(|| self.join_any(context)).await?,
        };
        self.enlist_query(MachineSet::only(machine), access, context).await.map(|()| machine)
    }

    /// Ends the client's implicit transaction, if that is all it has.
    pub async fn end_batch(&mut self) -> Result<()> {
        match self.txn.state() {
            State::Idle if !self.changes.any_setting && !self.changes.context => {
                self.note_machines_used();
                self.txn.end();
            }
            State::Idle | State::Implicit => cold(|| self.commit()).await?,
            State::Block | State::Failed => {}
        }
        Ok(())
    }

    /// The detector ends its victim's wait with a cancel.
    pub fn blame_deadlock(&self, error: Error) -> Error {
        if error.code() != code::CANCELED || !self.txn.is_deadlock_victim() {
            return error;
        }
        Error::new(code::DEADLOCK, "deadlock detected")
            .detail("Transactions on several machines were waiting for each other.")
    }

    /// A session that has lost state which the client relies on must end, as a lost backend would.
    pub fn check_alive(&mut self) -> Result<()> {
        if self.txn.lost_session_state() {
            return Err(lost_session());
        }
        self.fatal.take().map_or(Ok(()), Err)
    }

    /// Cleans up after an error, and gives what the client should be told.
    pub async fn fail(&mut self, error: Error) -> Error {
        let error = self.blame_cursor(self.blame_deadlock(error));
        let mut error = self.clock.blame(error);
        if self.txn.state() == State::Idle {
            error = self.txn.in_doubt(error);
        }
        count_error(&error);
        self.client.forget_debts();
        self.sequences.end_statement();
        if let Some(observation) = self.end_observation() {
            self.txn.note_custom(observation.conduct.settings.keys());
            self.txn.distrust_settings();
        }
        let StatementRun { sets_sequence, .. } = std::mem::take(&mut self.running);
        self.txn.fail().await;
        if sets_sequence {
            self.worker.cluster.catalog.realign_sequences().await;
            self.worker.cluster.furthest.forget();
        }
        self.undo_timeouts(self.txn.depth());
        match self.txn.state() {
            State::Idle => self.roll_back().await,
            _ if self.changes.any_setting && self.txn.machines().is_empty() => self.report_as_before(),
            _ if self.changes.any_setting => drop(self.report_as_on_machines()),
            _ => {}
        }
        error
    }
}
