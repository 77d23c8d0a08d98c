//! DO and CALL, whose statements the planner never sees.

use super::ddl::define;
use super::times::block_with_one_time;
use crate::error::{Error, Result, code};
use crate::exec::effects::interleave::interleave_sequences;
use crate::exec::effects::notifications::gather_notifications;
use crate::exec::effects::observe::{match_new_columns, require_equal_schemas};
use crate::exec::effects::{after_effects, before_effects, confine, confine_temporary_tables};
use crate::exec::placement::enter_everywhere;
use crate::exec::run::draws::watch_code;
use crate::exec::{Call, Context, Outcome, Statement, StatementRun, run_direct, with_job};
use crate::placement::{MachineId, MachineSet};
use crate::plan::{self, Route};
use crate::sql::command::Definition;
use crate::sql::names::{Effect, Nextvals};
use crate::sql::quote;
use crate::sql::session::replace;
use crate::sql::text::Text;
use crate::txn::State;

/// What messages call a DO block, as Postgres's do.
const BLOCK: &str = "inline_code_block";

/// The kinds of DDL that neither read rows nor store them.
const PLAIN_DDL: &[&str] = &[
    "alter",
    "drop",
    "grant",
    "revoke",
    "comment",
    "create index",
    "create unique index",
    "create policy",
    "create trigger",
    "create type",
    "create role",
    "create user",
    "create schema",
    "create extension",
    "create sequence",
];

/// Whether each EXECUTE starts with a string that shows it to be one such statement.
fn builds_only_ddl(code: &Text<'_>) -> bool {
    let executes =
        (0..code.len()).filter(|&at| code.is(at, "execute") && !code.is_any(at + 1, &["function", "procedure", "on"]));
    executes.into_iter().all(|at| {
        let strings: Vec<String> =
            (at..code.len()).take_while(|&own| !code.is(own, ";")).filter_map(|own| code.string(own)).collect();
        code.string(code.skip(at + 1, &["format (", "pg_catalog . format ("])).is_some_and(|start| {
            let start = Text::new(&start, true);
            start.after_any(0, PLAIN_DDL).is_some()
                || start.after(0, "create table").is_some() && start.find(0, "partition of").is_some()
        }) && strings.iter().all(|own| !own.trim_end_matches([';', ' ']).contains(';'))
    })
}

/// The tokens of a block that aren't in a CREATE, which stores its code.
fn run_now(body: &Text<'_>) -> impl Iterator<Item = usize> {
    let mut end = 0;
    (0..body.len()).filter(move |&at| {
        if at >= end && body.is(at, "create") && body.follows(at, &[";", "begin", "then", "else", "loop"]) {
            let first = body.find(at, ";").unwrap_or(body.len());
            let atomic = body.find(at, "begin atomic").filter(|&own| own < first);
            end = atomic.and_then(|own| body.find(own, "; end")).unwrap_or(first);
        }
        at >= end
    })
}

/// For a block that may run on every machine, and notifies: a statement that does so on home alone, and its code.
fn notifying_once(text: &Text<'_>, code: &str) -> Option<(Statement, String)> {
    let body = Text::new(code, text.standard_strings);
    let stand_in = |at: usize| {
        if body.after(at, "pg_notify (").is_some() {
            return Some((
                at - if body.follows(at, &["."]) { at.min(2) } else { 0 }..at + 1,
                "keyway.notify_on_home".to_owned(),
            ));
        }
        let channel = body
            .name(at + 1)
            .filter(|_| body.is(at, "notify") && body.follows(at, &[";", "begin", "then", "else", "loop"]))?;
        let (payload, end) = if body.is(at + 2, ",") { (body.at(at + 3), at + 4) } else { ("''", at + 2) };
        Some((at..end, format!("PERFORM keyway.notify_on_home({}, {payload})", quote::literal(&channel))))
    };
    let stand_ins = Some(Vec::from_iter(run_now(&body).filter_map(stand_in))).filter(|own| !own.is_empty())?;
    let (written, new) =
        ((0..text.len()).find(|&at| text.string(at).is_some_and(|own| own == code))?, replace(&body, stand_ins));
    Some((
        Statement::unnamed(
            replace(text, vec![(written..written + 1, quote::literal(&new))]).into(),
            Default::default(),
        ),
        new,
    ))
}

pub async fn run_block(run: &mut StatementRun<'_>, call: Call<'_>, text: &Text<'_>, code: &str) -> Result<Outcome> {
    let was_alone = run.txn.state() == State::Idle && call.last;
    let outcome = run_code(run, call, text, Some(code)).await.map_err(|error| match error.code() {
        code::INVALID_TERMINATION if was_alone => Error::refusal(
            "this block can't commit or roll back, since Keyway must check or repeat what it does",
            "Send each of its transactions as a block of its own.",
        ),
        _ => error,
    });
    // These change the connection, and an error doesn't undo all of them.
    let code = Text::new(code, true);
    if ["deallocate", "prepare"].into_iter().any(|word| code.mentions(word)) {
        run.txn.conns(run.txn.machines()).for_each(|(_, conn)| conn.retire());
    }
    outcome
}

pub async fn run_code(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    text: &Text<'_>,
    block: Option<&str>,
) -> Result<Outcome> {
    let context = run.context().await?;
    let effects = block.map_or_else(|| context.names().effects(text), |code| context.names().effects_of_code(code));
    let is_dynamic = effects.has(Effect::Dynamic);
    let once = block.filter(|_| effects.has(Effect::Defines) || is_dynamic).and_then(|code| notifying_once(text, code));
    let (statement, block) = once.as_ref().map_or((call.statement, block), |(own, code)| (own, Some(code.as_str())));
    let (call, reworded) = (
        Call { statement, ..call },
        once.as_ref().map(|_| Text::from_bytes(&statement.sql, text.standard_strings)).transpose()?,
    );
    let text = reworded.as_ref().unwrap_or(text);
    if once.is_some() {
        run.open_transaction();
        gather_notifications(run, run.only_home(), &context.snapshot).await?;
    }
    if (effects.has(Effect::Defines) || is_dynamic)
        && !effects.has(Effect::UsesRows)
        && (!is_dynamic || block.is_some_and(|code| builds_only_ddl(&Text::new(code, true))))
        && effects.opaque_function.is_none()
        && !effects.conduct.leftovers.listens
    {
        run.client.promise_no_rows(call);
        run.open_transaction();
        let timed = match block {
            Some(code) => block_with_one_time(run, text, code, &context).await?,
            None => None,
        };
        let text = &Text::new(timed.as_deref().unwrap_or(text.sql), text.standard_strings);
        let tag = define(run, call, text, &Definition::default()).await?;
        if is_dynamic {
            require_equal_schemas(run, BLOCK, &context).await?;
        }
        match_new_columns(run, BLOCK, &context).await?;
        return confine_temporary_tables(run).await.map(|()| Outcome::Done(tag));
    }
    if block.is_some() && effects.touches_sharded() && context.key_column.is_some() {
        return Err(plan::cannot_confine("a DO block"));
    }
    if block.is_none() && effects.touches_sharded() {
        return with_job(run, call, async |run, job, machines| {
            let machine = job.route.machine_of_call(machines, run.home())?;
            let nextvals = job.context.names().effects_of_code(text.sql).conduct.nextvals;
            run_code_on(run, machine, call, &nextvals, job.route, job.context).await
        })
        .await;
    }
    let context = enter_everywhere(run).await?;
    let (map, max_depth) = (&context.snapshot.map, run.worker.config().limits.max_nesting_depth);
    let readable =
        block.filter(|_| context.standard_strings && (!text.mentions("language") || text.mentions("plpgsql")));
    let keyed = readable.and_then(|code| plan::machines_of_code(code, context.names(), map, max_depth));
    let (route, machine) =
        match block.is_some() && effects.has(Effect::Dynamic | Effect::Defines) && !effects.has(Effect::ChangesRules) {
            true => (Route::of_observed_code(effects, BLOCK, context.names())?, run.home()),
            false => Route::of_code(effects, keyed, run.home())?,
        };
    let nextvals = match block {
        Some(_) => route.effects.conduct.nextvals.clone(),
        None => context.names().effects_of_code(text.sql).conduct.nextvals,
    };
    run_code_on(run, machine, call, &nextvals, &route, &context).await
}

/// `nextvals` has the sequences that literals name, which a route leaves to each execution.
pub async fn run_code_on(
    run: &mut StatementRun<'_>,
    machine: MachineId,
    call: Call<'_>,
    nextvals: &Nextvals,
    route: &Route,
    context: &Context,
) -> Result<Outcome> {
    if route.has_effects() {
        run.open_transaction();
    }
    let only = MachineSet::only(machine);
    interleave_sequences(run, nextvals, only, context).await?;
    if route.effects.conduct.leftovers.notifies {
        gather_notifications(run, only, &context.snapshot).await?;
    }
    watch_code(run, nextvals, context).await;
    before_effects(run, call, route, context).await?;
    run.enlist(only, route.access, context).await?;
    let outcome = run_direct(run, call, machine, context).await;
    confine(run.txn, &route.effects.conduct, only);
    let outcome = outcome.inspect_err(|_| run.env.sequences.doubt_after(nextvals))?;
    after_effects(run, call, route, None, only, context).await.map(|()| outcome)
}
