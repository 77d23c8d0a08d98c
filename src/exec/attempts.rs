//! Statements that may start over, unnoticed by their clients.
//!
//! One that takes locks on several machines at once can form a ring with another, where one server would have
//! queued them. So when it waits on one machine, it *gives way*: it undoes its work on all, and tries again with
//! more patience. A write also starts over if its snapshots didn't agree, or if a row that it wanted changed its key.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures::future::try_join_all;

use super::run::StatementRun;
use super::run::attempt::{Attempt, CONFLICT_ELSEWHERE, FIRST_PATIENCE, GAVE_WAY, KEY_CHANGE, Locks, TORN};
use crate::backend::duration;
use crate::catalog::await_tables;
use crate::error::{Error, Result, code, field};
use crate::placement::MachineSet;
use crate::txn::{State, Tries};

/// The longest that a statement is kept from a table which DDL waits for. It may hold what that DDL's blocker needs.
pub const LONGEST_HOLD: Duration = Duration::from_secs(1);

/// The error that has a write start over because its snapshots didn't agree.
pub fn start_over_with(run: &mut StatementRun<'_>, tries: Tries) -> Error {
    run.attempt.iter_mut().for_each(|attempt| attempt.tries = tries);
    Error::new(code::SERIALIZATION_FAILURE, "could not take one snapshot of several machines")
        .with(field::CONSTRAINT, TORN)
}

/// Runs `work`, which must give the client nothing that it couldn't give twice, until it needn't start over.
/// `is_first` says that the transaction has neither written nor locked anything yet.
pub async fn with_attempts<T>(
    run: &mut StatementRun<'_>,
    locks: Locks,
    is_first: bool,
    work: impl AsyncFn(&mut StatementRun<'_>) -> Result<T>,
) -> Result<T> {
    if run.attempt.is_some() {
        return work(run).await;
    }
    let began = Instant::now();
    run.attempt = Some(Box::new(Attempt::new(Tries::new(run.patience()), locks, is_first)));
    run.txn.mark_statement();
    let mut table_locks = TableLocks::default();
    let outcome = loop {
        let outcome = match lock_tables_first(run, &mut table_locks).await {
            Ok(()) => work(run).await,
            Err(error) => Err(error),
        };
        let Err(error) = outcome else { break outcome };
        if let Err(error) = start_over(run, error, began, &mut table_locks).await {
            break Err(error);
        }
    };
    run.release_notices();
    run.attempt = None;
    if !table_locks.names.is_empty() {
        let _ = await_tables(&run.worker.database.catalog, &table_locks.names(), Duration::ZERO).await;
    }
    outcome
}

/// Undoes the try that ended with this error, or gives the error for the client.
async fn start_over(
    run: &mut StatementRun<'_>,
    error: Error,
    first_began: Instant,
    table_locks: &mut TableLocks,
) -> Result<()> {
    let patience = run.patience();
    let Some(attempt) = &mut run.attempt else { return Err(error) };
    let (cause, locks) = (error.get(field::CONSTRAINT).unwrap_or_default(), attempt.locks);
    match cause {
        TORN | CONFLICT_ELSEWHERE => {}
        KEY_CHANGE if attempt.misses < 3 || first_began.elapsed() < patience => attempt.misses += 1,
        GAVE_WAY => attempt.gave_way += 1,
        _ if table_locks.has_failed(&error) => {}
        _ => return Err(error),
    }
    (attempt.notices, attempt.notice_bytes, attempt.locked_on) = (Vec::new(), 0, MachineSet::EMPTY);
    let is_first_wait = cause == GAVE_WAY && attempt.gave_way == 1;
    metrics::counter!("keyway_statements_restarted_total").increment(1);
    if cause == GAVE_WAY && locks == Locks::Tables {
        learn_table_locks(run, table_locks).await;
    }
    run.muted = MachineSet::EMPTY;
    run.observation.iter_mut().for_each(|observation| observation.machines = MachineSet::EMPTY);
    let undone = run.txn.undo_statement().await;
    run.txn.end_yielding();
    undone?;
    if is_first_wait {
        run.join_somewhere(&run.snapshot()).await?;
        let limit = duration(&run.shown("SHOW lock_timeout").await?);
        run.attempt.iter_mut().for_each(|own| own.lock_deadline = (!limit.is_zero()).then(|| Instant::now() + limit));
    }
    if cause == GAVE_WAY {
        // Those who were waiting for its locks get them, and two that gave way together don't meet again.
        let rest = FIRST_PATIENCE.mul_f64(rand::random::<f64>() + if locks == Locks::Tables { 2.0 } else { 0.0 });
        run.client.rest_for(rest).await?;
    }
    run.attempt.iter_mut().for_each(|attempt| attempt.began = Instant::now());
    Ok(())
}

/// Notes the locks that DDL holds or waits for, and has the proxies keep newcomers from those tables.
async fn learn_table_locks(run: &mut StatementRun<'_>, table_locks: &mut TableLocks) {
    let catalog = &run.worker.database.catalog;
    let backends: Vec<_> = run.txn.conns(run.txn.machines()).map(|(machine, conn)| (machine, conn.pid)).collect();
    let ask = async |&(machine, pid): &(_, i32)| -> Result<_> {
        Ok(catalog.control(machine).await?.query("SELECT * FROM keyway.table_locks($1)", &[&pid]).await?)
    };
    // Without them it only takes longer.
    for row in try_join_all(backends.iter().map(ask)).await.unwrap_or_default().into_iter().flatten() {
        table_locks.names.extend(row.try_get::<_, String>(0));
        table_locks.statements.extend(row.try_get::<_, String>(1).ok().filter(|_| !table_locks.are_refused));
    }
    if let Some(patience) = run.attempt.as_ref().and_then(|attempt| attempt.patience(0, Duration::ZERO)) {
        let _ = await_tables(catalog, &table_locks.names(), patience + LONGEST_HOLD / 2).await;
    }
}

/// Takes the locks that an earlier try wanted, so that no long work is done before the wait.
async fn lock_tables_first(run: &mut StatementRun<'_>, table_locks: &mut TableLocks) -> Result<()> {
    table_locks.is_taking = true;
    let is_open = run.txn.state() != State::Idle;
    for statement in table_locks.statements.iter().filter(|_| is_open) {
        run.follow(run.txn.machines(), statement, &[]).await?;
    }
    table_locks.is_taking = false;
    Ok(())
}

/// What a DDL statement's earlier tries have shown that it locks.
#[derive(Default)]
struct TableLocks {
    names: BTreeSet<String>,
    statements: BTreeSet<String>,
    is_taking: bool,
    are_refused: bool,
}

impl TableLocks {
    fn names(&self) -> Vec<String> {
        self.names.iter().cloned().collect()
    }

    /// LOCK may need other rights than the statement, and a table may have been renamed. It then goes without.
    fn has_failed(&mut self, error: &Error) -> bool {
        let has_failed = self.is_taking && ["42", "3F"].iter().any(|class| error.code().starts_with(class));
        if has_failed {
            (self.statements, self.are_refused) = (BTreeSet::new(), true);
        }
        has_failed
    }
}
