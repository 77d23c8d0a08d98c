//! The utility statements that the machines carry out. The session sees to the rest.

pub mod code;
mod database;
mod ddl;
pub mod explain;
mod fill;
mod foreign_keys;
mod maintain;
mod passwords;
mod reading;
mod temporary;
mod times;

use self::code::{run_block, run_code};
use self::database::change_databases;
use self::ddl::define;
use self::explain::execute_explain;
use self::fill::fill_temporary;
use self::maintain::{index_concurrently, maintain};
use self::temporary::check_temporary;
use super::copy::execute_copy;
use super::effects::notifications::gather_notifications;
use super::effects::observe::filling_on_home;
use super::{Call, Outcome, StatementRun, run_direct};
use crate::error::Result;
use crate::plan::Access;
use crate::sql::command::{Command, Fill};
use crate::sql::text::Text;
use crate::txn::View;

pub async fn execute_utility(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    text: &Text<'_>,
    command: Command,
) -> Result<Outcome> {
    run.txn.current.may_hold_more_than_rows |=
        matches!(command, Command::Lock | Command::Do { .. } | Command::Call | Command::Copy(_));
    if let Command::Define(_) | Command::Lock | Command::Maintain | Command::IndexConcurrently { .. } = command {
        run.client.promise_no_rows(call);
    }
    match command {
        Command::Copy(copy) => execute_copy(run, call, &copy).await,
        Command::Explain(explain) => execute_explain(run, call, &explain).await,
        Command::Do { code } => run_block(run, call, text, &code).await,
        Command::Call => run_code(run, call, text, None).await,
        Command::Home { pins } => on_home(run, call, text, pins).await,
        Command::Define(definition) => define(run, call, text, &definition).await.map(Outcome::Done),
        Command::Database(command) => {
            run.client.promise_no_rows(call);
            change_databases(run, &command).await.map(Outcome::Done)
        }
        Command::Lock | Command::Maintain => maintain(run, text).await.map(Outcome::Done),
        Command::IndexConcurrently { table, name } => {
            index_concurrently(run, text, &table, name.as_deref()).await.map(Outcome::Done)
        }
        _ => {
            let context = run.context().await?;
            let machine = run.join_any(&context).await?;
            run_direct(run, call, machine, &context).await
        }
    }
}

async fn on_home(run: &mut StatementRun<'_>, call: Call<'_>, text: &Text<'_>, pins: bool) -> Result<Outcome> {
    let context = run.context().await?;
    if pins && text.is(0, "create") {
        check_temporary(text, &context)?;
        if text.find(1, "as").is_some() {
            reading::check_no_settings(text, &context)?;
        }
        if let Some(what) = Fill::read(text).filter(|_| context.names().effects(text).touches_sharded()) {
            return fill_temporary(run, call, text, &what, &context).await.map(Outcome::Done);
        }
    }
    let has_unread_code = pins && text.is(0, "create") && context.names().effects(text).conduct.unread.is_some();
    if has_unread_code {
        run.open_transaction();
    }
    if text.after(0, "discard sequences").is_some() {
        run.env.sequences = Default::default();
    }
    if pins {
        if text.is(0, "load") { run.txn.pin_for_good() } else { run.txn.pin() }
    }
    // NOTIFY takes no snapshot, so the isolation level may still be set after it.
    if text.is(0, "notify") {
        gather_notifications(run, run.only_home(), &context.snapshot).await?;
    }
    if text.is(0, "notify") && run.txn.current.view == View::Separate {
        run.join_one(run.home(), &context).await?;
        run.txn.note_access(run.only_home(), Access::MayWrite);
    } else {
        run.enlist(run.only_home(), Access::MayWrite, &context).await?;
    }
    if text.is(0, "notify") {
        run.txn.note_unpreparable(run.only_home());
    }
    if run.txn.is_pinned() {
        run.env.change_context();
    }
    let work = async |run: &mut StatementRun<'_>| run_direct(run, call, run.home(), &context).await;
    let (outcome, verdict) =
        if has_unread_code { filling_on_home(run, work).await? } else { (work(run).await?, Ok(())) };
    verdict.map(|()| outcome)
}
