//! One time, and one session's sequence values, whichever machines a statement runs on.

use crate::error::{Error, Result, code, field};
use crate::exec::aside::aside;
use crate::exec::describe::check_privileges_on;
use crate::exec::effects::schema::others;
use crate::exec::monitor::show_cluster;
use crate::exec::statement::needs::Needs;
use crate::exec::{Call, Context, Environment, Job, Statement, StatementRun};
use crate::placement::MachineSet;
use crate::plan::{Access, Route};
use crate::sql::introspect::Introspection;
use crate::sql::names::Effect;
use crate::sql::session::{self, Replacement};
use crate::sql::text::Text;
use crate::sql::{clocks, quote};
use crate::txn::{State, Transaction};

pub fn needs_session(txn: &Transaction, route: &Route, needs: &Needs, machines: MachineSet) -> bool {
    needs_one_time(txn, route, needs, machines)
        || needs.recalls
        || needs.lists_channels
        || route.effects.conduct.leftovers.any()
        || !route.effects.conduct.custom.is_empty()
        || needs.may_draw
        || route.introspects
}

/// The copies of a reference table run its checks too.
fn needs_one_time(txn: &Transaction, route: &Route, needs: &Needs, machines: MachineSet) -> bool {
    needs.reads_clock && (spans_clocks(txn, machines) || route.ships && route.effects.has(Effect::StoredClock))
}

/// The statement, which is the job's or holds it, with calls of the catalog's stand-ins. Gives `None`
/// if it is right as it is.
pub async fn with_stand_ins(
    run: &mut StatementRun<'_>,
    statement: &Statement,
    job: &Job<'_>,
    machines: MachineSet,
    last_values: bool,
) -> Result<Option<Statement>> {
    let context = job.context;
    let clock = needs_one_time(run.txn, job.route, job.needs, machines);
    if clock {
        share_time(run, machines, &statement.sql, context).await?;
    }
    if job.needs.lists_channels && machines.len() > 1 {
        return Err(Error::refusal(
            "pg_listening_channels can't be used across machines",
            "Call it in a query of its own.",
        ));
    }
    let introspects = job.route.introspects && machines.len() <= 1;
    if !clock && !last_values && !job.needs.lists_channels && !introspects {
        return Ok(None);
    }
    let (sql, own, is_all) = (statement.sql.clone(), context.clone(), !job.needs.lists_channels && !introspects);
    let found = aside(sql.len(), move || {
        let mut text = Text::from_bytes(&sql, own.standard_strings)?;
        // The job's own statement has had its defaults and views written out, but not one that holds it.
        let shown = if clock { clocks::shown(&text, own.names())? } else { None };
        shown.iter().for_each(|shown| text = Text::new(&shown.sql, own.standard_strings));
        let mut replacements = if clock { session::clock_calls(&text, own.names()) } else { Vec::new() };
        if last_values {
            replacements.extend(session::last_value_calls(&text, own.names()));
        }
        Ok(if is_all {
            (session::replace(&text, replacements), Vec::new())
        } else {
            (text.sql.to_owned(), replacements)
        })
    });
    let (sql, mut replacements) = run.client.wait(found).await?;
    if is_all {
        return Ok(Some(statement.reworded(sql)));
    }
    let text = Text::new(&sql, context.standard_strings);
    if job.needs.lists_channels {
        replacements.extend(with_channels(run.env, &text));
    }
    if introspects {
        replacements.extend(hide_own_objects(run, &text, context).await?);
        replacements.extend(show_cluster(run, &text, context).await?);
    }
    Ok(Some(statement.reworded(session::replace(&text, replacements))))
}

/// The call's statement with the defaults and views that read the clock written out, if it has any.
pub async fn show_clocks(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    types: &[u32],
    context: &Context,
) -> Result<Option<Statement>> {
    let (sql, own) = (call.statement.sql.clone(), context.clone());
    let shown = aside(sql.len(), move || clocks::shown(&Text::from_bytes(&sql, own.standard_strings)?, own.names()));
    let Some(shown) = run.client.wait(shown).await? else { return Ok(None) };
    let statement = call.statement.reworded(shown.sql);
    if shown.needs_more {
        run.take_due_snapshot().await?;
        let machine = run.join_any(context).await?;
        check_privileges_on(run, machine, call, types, context).await?;
        let checked = check_privileges_on(run, machine, Call { statement: &statement, ..call }, types, context).await;
        checked.map_err(|error| match error.code() {
            code::NO_PRIVILEGE => clocks::own_time(
                "a view or default that this role can't see into",
                "Grant it SELECT on the view's tables, or INSERT on the column.",
            )
            .detail(error.message()),
            _ => error.without(field::POSITION),
        })?;
    }
    Ok(Some(statement))
}

/// Whether a statement on these machines can't read the clocks there.
pub fn spans_clocks(txn: &Transaction, machines: MachineSet) -> bool {
    let machines = if txn.is_pinned() { machines.or(txn.home) } else { machines };
    let used = if txn.state() == State::Idle { MachineSet::EMPTY } else { txn.used() };
    txn.current.time.is_some() || machines.union(used).len() > 1
}

/// Takes the transaction's time from the machine that it used first, and the statement's if `sql` may ask for that.
pub async fn share_time(run: &mut StatementRun<'_>, machines: MachineSet, sql: &[u8], context: &Context) -> Result<()> {
    run.open_transaction();
    if run.txn.current.time.is_some()
        && !Text::from_bytes(sql, context.standard_strings)?.mentions("statement_timestamp")
    {
        return Ok(());
    }
    let first = run.txn.current.timekeeper.or(run.txn.used().first()).or(machines.first()).unwrap_or(run.home());
    if run.txn.current.timekeeper.is_none() {
        run.enlist(MachineSet::only(first), Access::Reads, context).await?;
    }
    let first = run.txn.current.timekeeper.unwrap_or(first);
    run.txn
        .current
        .time
        .clone()
        .iter()
        .for_each(|time| run.txn.conns(MachineSet::only(first)).for_each(|(_, conn)| conn.precede(time)));
    // JSON's form of a time reads the same under any DateStyle.
    let times = "SELECT pg_catalog.to_json(keyway.now()), pg_catalog.to_json(pg_catalog.statement_timestamp())";
    let reply = run.ask(first, times, &[]).await?;
    let [now, statement] = [0, 1].map(|at| quote::literal(reply.text(0, at).unwrap_or_default().trim_matches('"')));
    run.txn.current.time = Some(format!(
        "SELECT pg_catalog.set_config('keyway.now', {now}, true), pg_catalog.set_config('keyway.statement_time', {statement}, true)"
    ));
    Ok(())
}

/// What a query of the catalogs needs replaced. A sequence's value depends on every machine.
pub async fn hide_own_objects(
    run: &mut StatementRun<'_>,
    text: &Text<'_>,
    context: &Context,
) -> Result<Vec<Replacement>> {
    let (introspection, mut replies) = (Introspection::of(text, context.names()), Vec::new());
    if let Some(question) = introspection.question() {
        run.open_transaction();
        run.enlist(context.snapshot.map.machines(), Access::Reads, context).await?;
        replies = run.ask_each(others(context), &question, &[]).await?;
    }
    Ok(introspection.replacements(&replies.iter().filter_map(|reply| reply.text(0, 0)).collect::<Vec<_>>()))
}

/// Gives the session's channels to the catalog's stand-in.
pub fn with_channels(env: &Environment, text: &Text<'_>) -> Vec<Replacement> {
    let list = env.channels.iter().map(|channel| quote::literal(channel)).collect::<Vec<_>>().join(", ");
    let call = format!("keyway.pg_listening_channels(ARRAY[{list}]::pg_catalog.text[]");
    session::channel_lists(text).map(|tokens| (tokens, call.clone())).collect()
}
