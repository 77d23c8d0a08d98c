//! COPY, in either direction.

mod from;
mod to;

use self::from::copy_in;
use self::to::{copy_query, copy_table, own_rows};
use super::effects::interleave::interleave_sequences;
use super::effects::observe::check_arguments;
use super::effects::{align_sequences, begin_checks, confine, finish_checks};
use super::placement::{enter_everywhere, may_meet_foreign_rows};
use super::run::draws::{ask_after_copy, watch_copy};
use super::{Call, Fetch, Outcome, StatementRun, run_direct, with_job};
use crate::error::{Error, Result};
use crate::placement::MachineSet;
use crate::placement::schema::{Generated, Relation};
use crate::plan::{self, Access};
use crate::sql::copy::{Copy, Subject};
use crate::sql::names::Effect;
use crate::sql::quote;

fn needs_client() -> Error {
    Error::refusal(
        "COPY with a file or program on the server would see one machine's rows",
        "Use STDIN or STDOUT, as psql's \\copy does.",
    )
}

/// The columns that the client's rows have, in their order.
fn listed_columns<'a>(copy: &'a Copy, table: &'a Relation) -> Vec<&'a String> {
    let stored = table.columns.iter().filter(|column| column.generated != Some(Generated::Expression));
    if copy.columns.is_empty() { stored.map(|column| &column.name).collect() } else { copy.columns.iter().collect() }
}

pub async fn execute_copy(run: &mut StatementRun<'_>, call: Call<'_>, copy: &Copy) -> Result<Outcome> {
    run.client.promise_no_rows(call);
    // It has no parameters, so the machines get it in the simple protocol.
    let call = Call { arguments: None, describe: None, fetch: Fetch::All, ..call };
    let name = match &copy.subject {
        Subject::Table(name) => name,
        Subject::Query(query) => {
            let inner = call.statement.inner(query.clone());
            let inner = Call { statement: &inner, ..call };
            return with_job(run, inner, async |run, job, machines| {
                let confined = job.confining(call.statement, query.clone());
                let call = Call { statement: confined.as_ref().unwrap_or(call.statement), ..call };
                copy_query(run, call, copy, job, job.fallback.unwrap_or(machines)).await
            })
            .await;
        }
    };
    let context = enter_everywhere(run).await?;
    let table = context.names().relation(name).cloned();
    let is_sharded = table.as_ref().is_some_and(|table| table.key().is_some());
    if table.as_ref().zip(context.key_column.as_ref()).is_some_and(|(table, column)| table.key_part(column).is_some()) {
        return Err(plan::cannot_confine("a COPY of a table").hint("Use COPY (SELECT ...) TO, or INSERT."));
    }
    if is_sharded && !copy.with_client {
        return Err(needs_client());
    }
    if copy.inward {
        let columns: Vec<String> = copy.columns.iter().map(|column| quote::name(column)).collect();
        let list = if columns.is_empty() { String::new() } else { format!("({})", columns.join(", ")) };
        let insert = format!("INSERT INTO {} {list}", quote::qualified(name));
        let effects = context.names().effects_of_code(&insert);
        let (nextvals, all) = (&effects.conduct.nextvals, context.snapshot.map.machines());
        plan::check_functions(&effects)?;
        check_arguments(call, &effects, &context)?;
        interleave_sequences(run, nextvals, if is_sharded { all } else { MachineSet::EMPTY }, &context).await?;
        watch_copy(run, nextvals, &context).await;
        begin_checks(run, call, &effects)?;
        let tag = copy_in(run, call, copy, table.as_deref(), &context).await;
        confine(run.txn, &effects.conduct, MachineSet::EMPTY);
        let tag = tag.inspect_err(|_| run.env.sequences.doubt_after(nextvals))?;
        ask_after_copy(run, nextvals).await?;
        finish_checks(run, call, &effects, false, &context).await?;
        // A trigger's SET must not reach the next client.
        if effects.has(Effect::Settings) {
            run.txn.distrust_settings();
        }
        if effects.has(Effect::SetsSequence) {
            align_sequences(run, &context).await?;
        }
        return Ok(Outcome::Done(tag));
    }
    if let Some(table) = table.filter(|_| is_sharded) {
        let owned_only = may_meet_foreign_rows(run.txn, &context);
        let sql = |machine| match owned_only {
            true => own_rows(copy, &table, &context.snapshot.map.shards_of(machine)).into(),
            false => call.statement.sql.clone(),
        };
        return copy_table(run, sql, copy, &table, &context).await.map(Outcome::Done);
    }
    run.enlist(run.only_home(), Access::Reads, &context).await?;
    run_direct(run, call, run.home(), &context).await
}
