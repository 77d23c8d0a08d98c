//! The client's transaction commands, and what the end of a transaction does to its session.

use std::sync::Arc;

use super::settings::set_modes;
use super::state::{SavepointEnd, SessionState};
use crate::catalog::spread_schema;
use crate::cold::cold;
use crate::error::{Error, Result, code};
use crate::exec::{
    ClientIo, StatementRun, check_deferred, count_error, finish_interleaving, realign_sequences, settle_notifications,
};
use crate::plan::Access;
use crate::sql::command::Control;
use crate::txn::{self, Leasing, State};
use crate::wire::response::{Severity, Tag};
use crate::wire::tag;

fn send_warning(client: &mut ClientIo, code: &str, message: &str) {
    client.report(Severity::Warning, &Error::new(code, message));
}

pub async fn control_transaction(
    run: &mut StatementRun<'_>,
    state: &mut SessionState,
    control: Control,
) -> Result<Tag> {
    let before = run.txn.state();
    let in_block = matches!(before, State::Block | State::Failed);
    let needs_block = |what: &str| match in_block {
        true => Ok(()),
        false => Err(Error::new(code::NO_TRANSACTION, format!("{what} can only be used in transaction blocks"))),
    };
    let tag = match control {
        Control::Begin { modes, tag } => {
            if in_block {
                send_warning(run.client, code::ACTIVE_TRANSACTION, "there is already a transaction in progress");
            }
            run.txn.open(State::Block);
            if run.txn.machines().is_empty() {
                run.txn.add_modes(modes);
            } else if !modes.is_empty() {
                set_modes(run, modes, &format!("SET TRANSACTION{modes}")).await?;
            }
            tag
        }
        Control::Commit { chain } | Control::Rollback { chain } => {
            let commits = matches!(control, Control::Commit { .. });
            if chain {
                needs_block(if commits { "COMMIT AND CHAIN" } else { "ROLLBACK AND CHAIN" })?;
            } else if !in_block {
                send_warning(run.client, code::NO_TRANSACTION, "there is no transaction in progress");
            }
            let modes = if chain { Some(run.txn.current_modes().await.unwrap_or(run.txn.current.modes)) } else { None };
            let commits = commits && before != State::Failed;
            if commits {
                commit(run, state).await?
            } else {
                roll_back(run, state).await
            }
            if let Some(modes) = modes {
                run.txn.open(State::Block);
                run.txn.current.modes = modes;
            }
            if commits { "COMMIT" } else { "ROLLBACK" }
        }
        Control::Savepoint(name) => {
            needs_block("SAVEPOINT")?;
            run.client.unless_interrupted(run.txn.savepoint(&name)).await?;
            run.check_session_size(0)?;
            "SAVEPOINT"
        }
        Control::Release(name) => {
            needs_block("RELEASE SAVEPOINT")?;
            run.client.unless_interrupted(run.txn.release_savepoint(&name)).await?;
            let depth = run.txn.depth();
            state.cursors.release(Some(depth));
            state.listens.release(depth);
            run.env.release(depth);
            state.settings.keep_timeouts(depth);
            state.savepoint_end = Some(SavepointEnd::Released(depth));
            "RELEASE"
        }
        Control::RollbackTo(name) => {
            needs_block("ROLLBACK TO SAVEPOINT")?;
            run.client.unless_interrupted(run.txn.roll_back_to(&name)).await?;
            undo_savepoints(state, run.txn.depth());
            state.savepoint_end = Some(SavepointEnd::Undone(run.txn.depth()));
            run.env.undo(run.txn.depth());
            if state.settings.changes.any {
                state.settings.report_as_on_machines(run)?;
            }
            "ROLLBACK"
        }
    };
    Ok(Tag::new(tag))
}

pub async fn roll_back(run: &mut StatementRun<'_>, state: &mut SessionState) {
    run.txn.roll_back().await;
    finish_interleaving(run).await;
    undo_savepoints(state, 0);
    forget_transaction(run, state);
}

/// Undoes what the proxy itself did within so many savepoints or more.
fn undo_savepoints(state: &mut SessionState, depth: usize) {
    state.cursors.undo(depth);
    state.listens.undo(depth);
    state.settings.undo_timeouts(depth);
}

/// Once begun, a commit runs to its end even if the client leaves.
pub async fn commit(run: &mut StatementRun<'_>, state: &mut SessionState) -> Result<()> {
    let catalog = Arc::clone(&run.worker.database.catalog);
    let (snapshot, changed_schema) = (catalog.snapshot(), run.env.changes.schema);
    run.client.clock.stop();
    let mut listens = None;
    let committed = async {
        if !run.env.changes.deferred_on.is_empty() {
            cold(|| check_deferred(run)).await?;
        }
        listens = state.listens.before_commit(run).await?;
        // Only a machine can tell what is left of the settings, and a statement that started over may have let all go.
        if state.settings.changes.any && run.txn.state() != State::Idle && run.txn.machines().is_empty() {
            run.join_somewhere(&snapshot).await?;
        }
        // PREPARE TRANSACTION makes a SET last, even if the commit then fails.
        if !state.settings.changes.lasting.is_empty() {
            run.txn.distrust_settings();
        }
        if changed_schema {
            run.lead_then_follow(run.txn.machines(), "SELECT keyway.announce()").await?;
            run.txn.note_access(run.txn.machines(), Access::Writes);
            run.txn.note_unpreparable(run.only_home());
        }
        if run.txn.state() == State::Idle {
            return Ok(Vec::new());
        }
        if !run.txn.unpreparable().is_empty() {
            cold(|| settle_notifications(run, &snapshot)).await?;
        }
        // If this proxy died, home would free them while the writes could still commit.
        if run.txn.has_session_locks && run.txn.may_have_written() {
            run.txn.join(run.only_home(), &snapshot, Leasing::Usual).await?;
            run.txn.note_access(run.only_home(), Access::MayWrite);
            run.txn.current.may_hold_more_than_rows = true;
        }
        // Home's COMMIT then runs the cursor's query, and so may take long or fail.
        if state.cursors.has_new_held_cursor() && run.txn.can_decide(run.home()) {
            run.txn.note_access(run.only_home(), Access::Writes);
        }
        txn::commit(run.txn, &snapshot, |cx| run.client.signal.poll(cx)).await
    };
    let committed = committed.await;
    // A deferred check can wait for another commit, or fail because of one.
    if run.txn.state() != State::Idle && run.txn.may_have_written() {
        run.txn.seen.hear(run.txn.used());
    }
    // A cancel that came too late for the commit is not meant for the next statement.
    run.client.signal.take();
    metrics::counter!("keyway_commits_total", "outcome" => if committed.is_ok() { "committed" } else { "failed" })
        .increment(1);
    state.listens.after_commit(run.worker, run.env, listens, committed.is_ok());
    match committed {
        Ok(notices) => notices.iter().for_each(|notice| run.client.send(tag::NOTICE_RESPONSE, notice)),
        Err(error) => {
            let error = run.txn.blame_deadlock(error);
            run.txn.quiesce().await;
            if !state.settings.changes.lasting.is_empty() {
                run.txn.forget_own_settings();
            }
            roll_back(run, state).await;
            return Err(error);
        }
    }
    // The commit stands, so what fails from here on must not be reported as its failure.
    if let Err(error) = state.settings.after_commit(run).await {
        state.fatal = Some(error);
    }
    if !run.txn.current.doubtful_custom.is_empty() {
        txn::custom::settle(run.txn, None).await;
    }
    run.txn.end();
    state.cursors.release(None);
    if changed_schema && let Err(error) = spread_schema(&catalog).await {
        tracing::warn!("cannot read the schema after a change: {}", error.message());
    }
    forget_transaction(run, state);
    Ok(())
}

/// Cleans up after an error, and gives what the client should be told.
pub async fn fail(run: &mut StatementRun<'_>, state: &mut SessionState, error: Error) -> Error {
    let error = state.cursors.blame(run.txn.blame_deadlock(error));
    let mut error = run.client.clock.blame(error);
    if run.txn.state() == State::Idle {
        error = txn::in_doubt(run.txn, error);
    }
    count_error(&error);
    run.client.forget_debts();
    run.txn.fail().await;
    realign_sequences(run).await;
    state.settings.undo_timeouts(run.txn.depth());
    match run.txn.state() {
        State::Idle => roll_back(run, state).await,
        _ if state.settings.changes.any && run.txn.machines().is_empty() => state.settings.report_as_before(run),
        _ if state.settings.changes.any => drop(state.settings.report_as_on_machines(run)),
        _ => {}
    }
    error
}

/// Drops what only the ended transaction knew.
fn forget_transaction(run: &mut StatementRun<'_>, state: &mut SessionState) {
    state.settings.report_as_before(run);
    if std::mem::take(&mut state.settings.changes).any {
        run.env.computed = None;
    }
    run.env.end_transaction();
    state.cursors.end_transaction();
}
