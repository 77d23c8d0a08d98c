//! What Postgres says of a statement's parameters and columns.

use std::rc::Rc;

use super::direct::send_as_written;
use super::{Call, Context, Description, Fetch, Outcome, Statement, StatementRun, failed_transaction, oids};
use crate::cold::cold;
use crate::error::{Error, Result, code, field};
use crate::placement::{MachineId, MachineSet};
use crate::txn::State;
use crate::wire::request::{self, Object};
use crate::wire::tag;

/// Has a machine check the statement, as a client's Parse does, and keeps what it says.
pub async fn validate(run: &mut StatementRun<'_>, statement: &Statement) -> Result<Rc<Description>> {
    let (id, description) = describe_afresh(run, &statement.sql, &statement.declared).await?;
    Ok(statement.keep_description(id, description.into()))
}

/// Also gives the id of the context in which that holds.
pub async fn describe_afresh(run: &mut StatementRun<'_>, sql: &[u8], types: &[u32]) -> Result<(u64, Description)> {
    if run.txn.state() == State::Failed {
        return Err(failed_transaction());
    }
    let context = run.context().await?;
    run.take_due_snapshot().await?;
    let machine = run.join_any(&context).await?;
    let description = describe_on(run, machine, sql, types, &context).await?;
    if run.txn.state() == State::Idle {
        run.txn.release();
    }
    Ok((context.id, description))
}

pub async fn describe_on(
    run: &mut StatementRun<'_>,
    machine: MachineId,
    sql: &[u8],
    types: &[u32],
    context: &Context,
) -> Result<Description> {
    let snapshot = &context.snapshot;
    let conn = run.txn.conn(machine)?;
    request::parse(conn.request(), b"", sql, &oids::on_machine(types, machine, snapshot));
    request::describe(conn.request(), Object::Statement, b"");
    conn.sync();
    read_description(run, machine, context).await
}

/// The reply to a Describe of a statement.
pub async fn read_description(
    run: &mut StatementRun<'_>,
    machine: MachineId,
    context: &Context,
) -> Result<Description> {
    let mut description = Description::default();
    loop {
        let (_, frame) = run.next(MachineSet::only(machine)).await?;
        if frame.tag == tag::READY_FOR_QUERY {
            return Ok(description);
        }
        description.add(frame.tag, &frame.body, machine, &context.snapshot)?;
    }
}

/// The statement's description in this context, from a machine only if none is at hand.
pub async fn description_in(
    run: &mut StatementRun<'_>,
    statement: &Statement,
    context: &Context,
) -> Result<Rc<Description>> {
    if let Some(description) = statement.described_in(context) {
        return Ok(description);
    }
    cold(|| describe_in(run, statement, context)).await
}

async fn describe_in(run: &mut StatementRun<'_>, statement: &Statement, context: &Context) -> Result<Rc<Description>> {
    let earlier = statement.described();
    // Once described, its parameters keep their types.
    let fixed = statement.inner(0..statement.sql.len());
    let key = fixed.text_key(context);
    let description = match run.worker.descriptions.get(&key) {
        Some(description) => description,
        None => {
            let (_, description) = cold(|| describe_afresh(run, &fixed.sql, &fixed.declared)).await?;
            let size = key.sql.len() + description.size();
            run.worker.descriptions.insert(key.owned(), description, size)
        }
    };
    // The client would decode the new rows by the old description.
    if earlier.is_some_and(|earlier| !earlier.column_types().eq(description.column_types())) {
        let error = Error::new(code::NOT_SUPPORTED, "cached plan must not change result type");
        return Err(error.with(field::ROUTINE, "RevalidateCachedQuery"));
    }
    Ok(statement.keep_description(context.id, description))
}

/// Answers a Bind without starting anything.
pub async fn defer(run: &mut StatementRun<'_>, call: Call<'_>) -> Result<Outcome> {
    let description = match call.statement.described() {
        Some(description) => description,
        None => validate(run, call.statement).await?,
    };
    run.client.describe(call, &description)?;
    run.client.acknowledge();
    Ok(Outcome::Deferred)
}

/// An invalid statement gets Postgres's own error, not a refusal.
pub async fn postgres_error_or(run: &mut StatementRun<'_>, refusal: Error, statement: &Statement) -> Error {
    if refusal.code() != code::NOT_SUPPORTED {
        return refusal;
    }
    validate(run, &statement.inner(0..statement.sql.len())).await.err().unwrap_or(refusal)
}

/// EXPLAIN checks a statement's privileges without running it.
pub async fn check_privileges_on(
    run: &mut StatementRun<'_>,
    machine: MachineId,
    call: Call<'_>,
    types: &[u32],
    context: &Context,
) -> Result<()> {
    let statement = Statement::unnamed([b"EXPLAIN ", &call.statement.sql[..]].concat().into(), types.into());
    let arguments = call.arguments.cloned().unwrap_or_default().with_results(false);
    let call =
        Call { statement: &statement, arguments: Some(&arguments), describe: None, fetch: Fetch::All, last: false };
    send_as_written(run.txn, call, machine, b"", Fetch::All, context)?;
    run.replies(MachineSet::only(machine)).await.map(drop)
}
