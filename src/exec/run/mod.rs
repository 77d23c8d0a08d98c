//! One statement while it runs: what it borrows from its session, and what ends with it.
//!
//! Its methods are the means that every statement needs: machines (`members`), their replies (`replies`), a snapshot
//! (`view`), a context (`context`) and a place for its rows (`output`). All else in `exec` is functions on top of those.

pub mod attempt;
mod context;
pub mod draws;
pub mod members;
pub mod observation;
pub mod output;
pub mod replies;
pub mod view;
pub mod watch;

use std::sync::Arc;
use std::time::Duration;

use self::attempt::Attempt;
use self::draws::Draws;
use self::observation::Observation;
use self::output::Output;
use super::monitor::SessionLists;
use super::monitor::signals::Targets;
use super::{ClientIo, Environment, Worker};
use crate::activity::Strategy;
use crate::catalog::Snapshot;
use crate::error::{Error, Result, code};
use crate::placement::{MachineId, MachineSet};
use crate::txn::{Leasing, State, Transaction, Tries, custom};

pub struct StatementRun<'a> {
    pub worker: &'a Worker,
    pub client: &'a mut ClientIo,
    pub env: &'a mut Environment,
    pub txn: &'a mut Transaction,
    pub output: Output,
    pub leasing: Leasing,
    /// Once it is known.
    pub strategy: Option<Strategy>,
    /// The client speaks the simple protocol, even if its statement has been given parameters.
    pub speaks_simple: bool,
    /// The client sent it unprepared, and must not see it fail for being prepared.
    pub is_auto_prepared: bool,
    /// The client may have had a part of its result before an error.
    pub has_answered: bool,
    /// Its machine may be the wrong one. The client is sent nothing, and this stays set, unless it finds a row there.
    pub is_guessing: bool,
    /// The last of several machines to say that it had rows.
    pub found_on: Option<MachineId>,
    /// Machines whose notices would repeat another's.
    pub muted: MachineSet,
    /// Set if it may change a global index, to the machines that note what it does.
    pub indexing: Option<MachineSet>,
    /// The same if it may supply a unique value.
    pub probing: Option<Probing>,
    /// The same if it may change either end of a foreign key that spans machines.
    pub referring: Option<MachineSet>,
    /// The same if the proxy fires its statement-level triggers.
    pub holding_triggers: Option<MachineSet>,
    /// It has `Effect::DrawsUnique`.
    pub stores_draws: bool,
    pub draws: Option<Box<Draws>>,
    pub observation: Option<Box<Observation>>,
    /// Set if it may start over.
    pub attempt: Option<Box<Attempt>>,
    /// Set if it may read `pg_prepared_statements` or `pg_cursors`.
    pub session_lists: Option<Box<SessionLists>>,
    /// Set if it may cancel or terminate other sessions.
    pub targets: Option<Box<Targets>>,
    /// For the session, which carries them to the other machines.
    pub changed_settings: Vec<ChangedSetting>,
}

#[derive(Clone, Copy)]
pub struct Probing {
    pub machines: MachineSet,
    /// Otherwise the indexes that a default fills are left alone.
    pub includes_drawn: bool,
}

impl Probing {
    pub fn of_all_indexes(machines: MachineSet) -> Self {
        Self { machines, includes_drawn: true }
    }
}

/// What a query or its code has done to the settings of one machine.
pub enum ChangedSetting {
    /// Until the transaction ends.
    Local(String, MachineId),
    Session(String, MachineId),
    /// One or the other, as only the end of the transaction will show.
    Either(String, MachineId),
    /// It may have changed any.
    Unseen,
}

pub fn failed_transaction() -> Error {
    Error::new(
        code::FAILED_TRANSACTION,
        "current transaction is aborted, commands ignored until end of transaction block",
    )
}

impl<'a> StatementRun<'a> {
    pub fn new(
        worker: &'a Worker,
        client: &'a mut ClientIo,
        env: &'a mut Environment,
        txn: &'a mut Transaction,
    ) -> Self {
        Self {
            worker,
            client,
            env,
            txn,
            output: Output::Client,
            leasing: Leasing::Usual,
            strategy: None,
            speaks_simple: false,
            is_auto_prepared: false,
            has_answered: false,
            is_guessing: false,
            found_on: None,
            muted: MachineSet::EMPTY,
            indexing: None,
            probing: None,
            referring: None,
            holding_triggers: None,
            stores_draws: false,
            draws: None,
            observation: None,
            attempt: None,
            session_lists: None,
            targets: None,
            changed_settings: Vec::new(),
        }
    }

    /// The latest, which may be newer than the statement's context.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.worker.database.catalog.snapshot()
    }

    pub fn home(&self) -> MachineId {
        self.txn.home
    }

    pub fn only_home(&self) -> MachineSet {
        MachineSet::only(self.txn.home)
    }

    pub fn patience(&self) -> Duration {
        self.worker.config().pool.wait_timeout
    }

    pub fn tries(&self) -> Tries {
        self.attempt.as_ref().map_or_else(|| Tries::new(self.patience()), |attempt| attempt.tries)
    }

    pub fn runs_as(&mut self, strategy: Strategy) {
        self.worker.counters.statements[strategy as usize].increment(1);
        self.strategy = Some(strategy);
    }

    /// Makes the statement part of a transaction that the session will end.
    pub fn open_transaction(&mut self) {
        if self.txn.state() == State::Idle {
            self.txn.open(State::Implicit);
        }
    }

    /// After it has succeeded.
    pub fn end_statement(&mut self) {
        self.txn.note_seen(true);
        self.txn.release_statement();
    }

    /// Also after an error, which undoes nothing in a library's memory. That stays with this session, or is ended.
    pub fn end_observation(&mut self) -> Option<Box<Observation>> {
        let observation = self.observation.take()?;
        let marked = if observation.conduct.keeps_state { observation.machines } else { MachineSet::EMPTY };
        if marked.intersection(self.txn.machines()).contains(self.home()) {
            self.txn.pin_for_good();
        }
        self.txn.conns(marked.minus(self.only_home())).for_each(|(_, conn)| conn.retire());
        Some(observation)
    }

    /// `other_bytes` is what the session holds besides its settings.
    pub fn check_session_size(&self, other_bytes: usize) -> Result<()> {
        let limit = self.worker.config().limits.max_session_size;
        if other_bytes + self.txn.settings.size() + self.txn.log_size() > limit {
            return Err(Error::new(
                code::LIMIT_EXCEEDED,
                "this session holds too many prepared statements, portals or settings",
            )
            .hint("Close statements that are no longer needed, or raise limits.max_session_size."));
        }
        Ok(())
    }
}

impl Drop for StatementRun<'_> {
    /// An observation is left only if the statement has failed, with its code's work unknown.
    fn drop(&mut self) {
        if let Some(observation) = self.end_observation() {
            custom::doubt(self.txn, observation.conduct.settings.keys());
            self.txn.distrust_settings();
        }
    }
}
