//! What a query on one machine must bring about on the others.

pub mod foreign_keys;
pub mod indexes;
pub mod interleave;
pub mod notifications;
pub mod observe;
pub mod reference;
pub mod schema;
pub mod supplied;

use self::foreign_keys::{carry_out_actions, confine_constraints, finish_referring};
use self::indexes::finish_indexing;
use self::observe::{check_arguments, finish_observing};
use self::reference::{ship_changes, start_shipping};
use self::schema::on_home_then_others;
use self::supplied::finish_probing;
use super::monitor::signals::send_signals;
use super::run::Probing;
use super::run::draws::check_last_values;
use super::run::observation::Observation;
use super::{Call, ChangedSetting, Context, StatementRun};
use crate::catalog::sequences;
use crate::error::{Error, Result, code};
use crate::placement::MachineSet;
use crate::plan::Route;
use crate::sql::constant::Values;
use crate::sql::names::{Conduct, Effect, Effects};
use crate::txn::{self, State, Transaction};

pub async fn before_effects(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    route: &Route,
    context: &Context,
) -> Result<()> {
    check_arguments(call, &route.effects, context)?;
    if route.effects.has(Effect::ReadsLastValue) {
        check_last_values(run)?;
    }
    if route.effects.has(Effect::SessionLocks) {
        run.txn.pin();
        run.txn.has_session_locks = true;
    }
    if route.ships {
        start_shipping(run, context).await?;
    }
    run.indexing = route.indexes.then_some(MachineSet::EMPTY);
    begin_checks(run, call, &route.effects)
}

/// For what can be checked only once the statement has run.
pub fn begin_checks(run: &mut StatementRun<'_>, call: Call<'_>, effects: &Effects) -> Result<()> {
    let ends_with_it = call.last && matches!(run.txn.state(), State::Idle | State::Implicit);
    if effects.conduct.sets_unnamed.is_some_and(|may_last| may_last || !ends_with_it) {
        return Err(Error::refusal(
            "this statement's code changes a setting whose name Keyway can't read, so other machines would miss it",
            "Name the setting with a literal, or set it from the client.",
        ));
    }
    run.env.changes.sets_sequence = effects.has(Effect::SetsSequence);
    run.stores_draws = effects.has(Effect::DrawsUnique);
    run.env.changes.unguarded.extend_from_slice(&effects.conduct.unguarded);
    run.env.changes.unguarded.sort_unstable();
    run.env.changes.unguarded.dedup();
    let probing = Probing { machines: MachineSet::EMPTY, includes_drawn: effects.has(Effect::OverridesDefault) };
    (run.probing, run.referring) =
        (effects.has(Effect::Supplies).then_some(probing), effects.has(Effect::Refers).then_some(MachineSet::EMPTY));
    run.observation = Observation::of(effects);
    Ok(())
}

/// Once it has run. `ships` says that its changes to reference tables are still to be shipped.
pub async fn finish_checks(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    effects: &Effects,
    ships: bool,
    context: &Context,
) -> Result<()> {
    confine_constraints(run, effects)?;
    carry_out_actions(run, effects, context).await?;
    finish_observing(run, call, context).await?;
    if ships {
        ship_changes(run, context).await?;
        // The copies' own cascades may have set off more.
        carry_out_actions(run, effects, context).await?;
    }
    let checks = async {
        finish_probing(run, context).await?;
        finish_referring(run, context).await?;
        finish_indexing(run, context).await
    };
    checks.await.map_err(|error| match error.code() {
        code::UNIQUE_VIOLATION | code::FOREIGN_KEY_VIOLATION if effects.conduct.catches_violations => Error::refusal(
            "a constraint is violated across machines, where this code's exception handler or ON CONFLICT can't see that",
            "Catch the error in the client, or add the shard key to the constraint.",
        )
        .detail(error.message()),
        _ => error,
    })
}

pub async fn after_effects(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    route: &Route,
    values: Option<&Values<'_>>,
    ran_on: MachineSet,
    context: &Context,
) -> Result<()> {
    if run.attempt.is_none() {
        run.txn.release_statement();
    }
    finish_checks(run, call, &route.effects, route.ships, context).await?;
    send_signals(run).await?;
    // What code has set must not reach the next client.
    if route.effects.has(Effect::SettingsInCode)
        || (route.effects.has(Effect::Settings) && route.config_calls.is_empty())
    {
        run.txn.distrust_settings();
        run.changed_settings.push(ChangedSetting::Unseen);
    }
    if route.effects.has(Effect::Defines) {
        confine_temporary_tables(run).await?;
    }
    if route.effects.has(Effect::SetsSequence) {
        align_sequences(run, context).await?;
    }
    if route.effects.has(Effect::Settings) {
        // A plan for several machines leaves `set_config` to home.
        let machine = match ran_on.len() {
            2.. if !route.config_calls.is_empty() => run.join_one(run.home(), context).await?,
            _ => ran_on.first().or(run.txn.used().first()).unwrap_or(run.home()),
        };
        for (call, values) in route.config_calls.iter().filter_map(|call| Some((call, values?))) {
            if let Some(name) = call.name(values)
                && let Some(local) = call.local.truth(values)
            {
                // The commit could then not write its decision.
                if name == "transaction_read_only" && run.txn.used().len() > 1 {
                    let cause = "set_config can't change transaction_read_only once several machines are in use";
                    return Err(Error::refusal(cause, "Use SET TRANSACTION READ ONLY."));
                }
                let change = if local { ChangedSetting::Local } else { ChangedSetting::Session };
                run.changed_settings.push(change(name, machine));
            } else {
                return Err(Error::refusal(
                    "Keyway can't read this set_config's arguments",
                    "Give them as plain literals.",
                ));
            }
        }
    }
    Ok(())
}

/// After a statement on these machines, even one that failed: an error undoes few of these.
pub fn confine(txn: &mut Transaction, Conduct { leftovers, custom, .. }: &Conduct, machines: MachineSet) {
    txn::custom::doubt(txn, custom);
    let machines = if machines.is_empty() { txn.used() } else { machines };
    if leftovers.notifies {
        txn.note_unpreparable(machines);
    }
    if leftovers.holds && txn.used().contains(txn.home) {
        txn.pin();
        txn.has_session_locks = true;
    }
    let home = txn.home;
    for (machine, conn) in txn.conns(txn.used()) {
        if leftovers.prepares || (leftovers.holds && machine != home && machines == MachineSet::only(machine)) {
            conn.retire();
        }
    }
}

/// After `setval`.
pub async fn align_sequences(run: &mut StatementRun<'_>, context: &Context) -> Result<()> {
    on_home_then_others(run, "keyway.align_sequences($1)", context).await?;
    run.worker.database.furthest.forget();
    // A sequence that was set back must pass the ids that other machines have.
    run.probing = Some(Probing::of_all_indexes(context.snapshot.map.machines()));
    finish_probing(run, context).await.map(|()| run.env.changes.sets_sequence = false)
}

/// After code that may have made temporary tables. On home they stay with the session, and
/// elsewhere they end with the transaction.
pub async fn confine_temporary_tables(run: &mut StatementRun<'_>) -> Result<()> {
    let machines = run.txn.used();
    let replies = run.ask_each(machines, "SELECT pg_catalog.pg_my_temp_schema() <> 0", &[]).await?;
    for (machine, _) in machines.iter().zip(replies).filter(|(_, reply)| reply.text(0, 0) == Some("t")) {
        if machine == run.home() {
            run.txn.pin();
            run.env.change_context();
        } else {
            run.txn.conn(machine)?.retire();
            run.txn.note_unpreparable(MachineSet::only(machine));
        }
    }
    Ok(())
}

/// After a statement that failed, and its rollback.
pub async fn realign_sequences(run: &mut StatementRun<'_>) {
    if std::mem::take(&mut run.env.changes.sets_sequence) {
        sequences::realign(&run.worker.database.catalog).await;
        run.worker.database.furthest.forget();
    }
}
