//! Which part of the proxy carries out a statement.

use std::ops::Range;
use std::sync::Arc;

use super::describe::{classify, describe_statement};
use super::prepared::arguments_of;
use super::settings::defaults::check_defaults;
use super::settings::timeouts::show_idle_timeout;
use super::state::{SessionState, lost_session};
use super::transaction::control_transaction;
use crate::backend::{IDLE_TIMEOUTS, Settings};
use crate::cold::cold;
use crate::error::{Error, Result, code, field};
use crate::exec::{
    Call, Fetch, Outcome, Statement, StatementRun, defer, execute_query, execute_utility, failed_transaction,
    interpret, needs_interpreter,
};
use crate::placement::MachineSet;
use crate::plan::SELECTS_INTO;
use crate::sql::command::{Command, Control, Execute, Explain, is_query, select_into};
use crate::sql::text::Text;
use crate::txn::{State, custom};
use crate::wire::request::{self, Types};
use crate::wire::response::Tag;

/// Postgres parses a whole query before it runs any of it. Rolling back gives the same effect,
/// unless the query commits on the way, so only then, or for a plain typo, is a machine asked.
pub async fn check_syntax(
    run: &mut StatementRun<'_>,
    sql: &[u8],
    statements: &[Range<usize>],
    standard_strings: bool,
) -> Result<()> {
    let is_suspect = |(index, range): (usize, &Range<usize>)| {
        let text = (!is_query(&sql[range.clone()])).then(|| Text::from_bytes(&sql[range.clone()], standard_strings));
        text.and_then(Result::ok).is_some_and(|text| match classify(&text) {
            Ok(Command::Transaction(Control::Commit { .. })) => index + 1 < statements.len(),
            other => matches!(other, Ok(Command::Anywhere)) && !text.is(0, "show"),
        })
    };
    if !statements.iter().enumerate().any(is_suspect) {
        return Ok(());
    }
    // Even a sound query fails as a Parse, for having several statements.
    const SAVEPOINT: &str = "SAVEPOINT \"keyway: syntax\"";
    let is_open = run.txn.state() != State::Idle;
    let machine = run.join_somewhere(&run.snapshot()).await?;
    if is_open {
        run.ask(machine, SAVEPOINT, &[]).await?;
    }
    let conn = run.txn.conn(machine)?;
    request::parse(conn.request(), b"", sql, &[]);
    conn.sync();
    match run.replies(MachineSet::only(machine)).await {
        Err(error) if error.get(field::ROUTINE) != Some("exec_parse_message") => return Err(error),
        _ => run.txn.quiesce().await,
    }
    if is_open {
        run.txn.conn(machine)?.query(format!("ROLLBACK TO {SAVEPOINT}; RELEASE {SAVEPOINT}").as_bytes());
        run.replies(MachineSet::only(machine)).await?;
    }
    Ok(())
}

pub async fn execute(run: &mut StatementRun<'_>, state: &mut SessionState, call: Call<'_>) -> Result<Outcome> {
    run.client.link.presence.start_statement(&call.statement.sql);
    run.session_lists = state.lists_for(&call.statement.sql);
    if run.txn.notice_lost_connections() {
        return Err(lost_session());
    }
    if !run.env.newer_defaults.is_empty() || run.env.context.as_ref().is_none_or(|own| !run.is_current(own)) {
        check_defaults(run, call, state.settings.standard_strings())?;
    }
    let outcome = match is_query(&call.statement.sql) {
        true => match execute_query(run, call).await {
            Err(error) if error.get(field::CONSTRAINT) == Some(SELECTS_INTO) => {
                cold(|| create_table(run, state, call)).await
            }
            outcome => outcome,
        },
        false => cold(|| timed_command(run, state, call)).await,
    };
    let outcome = match outcome {
        Err(refusal) if needs_interpreter(&refusal) => cold(|| interpret(run, call, refusal)).await?,
        outcome => outcome?,
    };
    if !run.changed_settings.is_empty() {
        cold(|| state.settings.adopt_changes(run)).await?;
    }
    if !run.txn.current.doubtful_custom.is_empty() {
        cold(|| custom::settle(run.txn, None)).await;
    }
    Ok(outcome)
}

/// For a SELECT INTO.
async fn create_table(run: &mut StatementRun<'_>, state: &mut SessionState, call: Call<'_>) -> Result<Outcome> {
    let sql =
        select_into(&Text::from_bytes(&call.statement.sql, state.settings.standard_strings())?).unwrap_or_default();
    let statement = call.statement.reworded(sql);
    timed_command(run, state, Call { statement: &statement, ..call })
        .await
        .map_err(|error| error.without(field::POSITION))
}

async fn timed_command(run: &mut StatementRun<'_>, state: &mut SessionState, call: Call<'_>) -> Result<Outcome> {
    let start = run.client.link.presence.since.get();
    let (outcome, time) = (execute_command(run, state, call).await, start.elapsed());
    if time >= run.worker.slow_statement.get() {
        let standard_strings = state.settings.standard_strings();
        run.worker.log_slow(&call.statement.sql, standard_strings, &run.env.user, ("utility", run.txn.used()), time);
    }
    outcome.inspect(|_| run.end_statement())
}

async fn execute_command(run: &mut StatementRun<'_>, state: &mut SessionState, call: Call<'_>) -> Result<Outcome> {
    let text = Text::from_bytes(&call.statement.sql, state.settings.standard_strings())?;
    let command = classify(&text)?;
    if run.txn.state() == State::Failed && !command.ends_failure() {
        return Err(failed_transaction());
    }
    if call.fetch == Fetch::Nothing {
        // The columns of these two are those of whatever has the name now.
        if matches!(command, Command::Execute(_) | Command::Fetch { .. }) || call.statement.described().is_none() {
            describe_statement(run, state, call.statement).await?;
        }
        return defer(run, call).await;
    }
    // In the extended protocol, the first statement of a batch may still be one that needs no transaction.
    let may_stand_alone = matches!(
        command,
        Command::Maintain | Command::IndexConcurrently { .. } | Command::DiscardAll | Command::Database(_)
    );
    if !call.last && !may_stand_alone && !matches!(command, Command::Transaction(_)) {
        run.open_transaction();
    }
    match command {
        Command::Explain(ref explain @ Explain { execute: Some(ref execute), .. }) => {
            execute_named(run, state, call, &text, execute, Some(explain)).await
        }
        Command::Execute(execute) => execute_named(run, state, call, &text, &execute, None).await,
        Command::Declare(declare) => state.cursors.declare(run, call, declare, state.statements.bytes).await,
        Command::Fetch { name, motion, moves } => state.cursors.fetch(run, call, &name, motion, moves).await,
        Command::Show(name) if IDLE_TIMEOUTS.contains(&name.as_str()) => show_idle_timeout(run, call, &name).await,
        Command::Empty
        | Command::Transaction(_)
        | Command::Set(_)
        | Command::ImportSnapshot(_)
        | Command::DiscardAll
        | Command::Listen(_)
        | Command::Prepare(_)
        | Command::Deallocate(_)
        | Command::Close(_) => {
            run.client.promise_no_rows(call);
            change_session(run, state, &text, command).await
        }
        command => execute_utility(run, call, &text, command).await,
    }
}

async fn change_session(
    run: &mut StatementRun<'_>,
    state: &mut SessionState,
    text: &Text<'_>,
    command: Command,
) -> Result<Outcome> {
    Ok(Outcome::Done(match command {
        Command::Transaction(control) => control_transaction(run, state, control).await?,
        Command::Set(set) => state.settings.set_minding_timeouts(run, set, text.sql).await?,
        Command::ImportSnapshot(exported) => run.import_snapshot(&exported).await.map(|()| Tag::new("SET"))?,
        Command::DiscardAll => discard_all(run, state).await.map(|()| Tag::new("DISCARD ALL"))?,
        Command::Listen(listen) => state.listens.listen(run, listen, state.statements.bytes)?,
        Command::Prepare(prepare) => state.statements.prepare(run, text, &prepare).await?,
        Command::Deallocate(name) => state.statements.deallocate(name.as_deref())?,
        Command::Close(None) => state.cursors.close_all(run).await?,
        Command::Close(Some(name)) => state.cursors.close(run, &name).await.map(|()| Tag::new("CLOSE CURSOR"))?,
        _ => return Ok(Outcome::Empty),
    }))
}

async fn discard_all(run: &mut StatementRun<'_>, state: &mut SessionState) -> Result<()> {
    if run.txn.state() != State::Idle {
        return Err(Error::new(code::ACTIVE_TRANSACTION, "DISCARD ALL cannot run inside a transaction block"));
    }
    run.txn.unpin().await;
    (state.cursors, state.listens, state.statements) = Default::default();
    (run.env.sequences, run.env.channels) = Default::default();
    let custom = run.txn.settings.custom.clone();
    run.env.login_settings = Arc::new(Settings { custom, values: run.env.login_settings.values.clone() });
    (run.txn.settings, run.env.context) = (Arc::clone(&run.env.login_settings), None);
    state.settings.start(run).await
}

/// EXECUTE, alone or in an EXPLAIN.
async fn execute_named(
    run: &mut StatementRun<'_>,
    state: &mut SessionState,
    call: Call<'_>,
    text: &Text<'_>,
    named: &Execute,
    explain: Option<&Explain>,
) -> Result<Outcome> {
    let prepared = state.statements.get(named.name.as_bytes())?;
    if !is_query(&prepared.sql)
        && let Command::Execute(_) | Command::Explain(Explain { execute: Some(_), .. }) =
            classify(&Text::from_bytes(&prepared.sql, text.standard_strings)?)?
    {
        return Err(Error::refusal("an EXECUTE can't run another EXECUTE", "Execute the inner statement."));
    }
    let description = prepared.described().unwrap_or_default();
    let results = call.arguments.map(|arguments| arguments.results().codes()).unwrap_or_default();
    let arguments = arguments_of(run, text, named, &description.parameters, &results).await?;
    state.settings.adopt_changes(run).await?;
    let explained = explain.map(|explain| {
        let sql = [&call.statement.sql[..explain.statement.start], &prepared.sql].concat();
        Statement::unnamed(sql.into(), Types::from_slice(&description.parameters))
    });
    // The simple protocol has no NoData.
    let describe =
        call.describe.filter(|_| call.arguments.is_some() || explain.is_some() || description.fields.is_some());
    let statement = explained.as_ref().unwrap_or(&prepared);
    run.speaks_simple = call.arguments.is_none();
    let outcome =
        Box::pin(execute(run, state, Call { statement, arguments: Some(&arguments), describe, ..call })).await;
    outcome.map_err(|error| error.without(field::POSITION))
}
