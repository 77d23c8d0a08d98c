//! Finishing the commits that their proxy left unfinished.
//!
//! A commit happened if its decision row says so. With no row, recovery tries to insert one that
//! says it didn't, and the row's primary key lets only one of the two in. Time decides only when to
//! ask, and when to end a deciding transaction that stays open.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tracing::{debug, info, warn};

use super::id::CommitId;
use crate::catalog::{CONTROL_POOL_SIZE, Catalog, Machine, Members};
use crate::config::Config;
use crate::error::{Error, Result, code};
use crate::pause;

const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// A younger prepared transaction is left to its own proxy.
pub const GRACE: Duration = Duration::from_secs(2);
/// The decider of an older one is ended.
const OVERDUE: Duration = Duration::from_secs(6);
const STEP_LIMIT: Duration = Duration::from_secs(3);

const COLLECT_EVERY: Duration = Duration::from_secs(5);
/// A proxy that lost the reply to its COMMIT has this long to ask what happened.
const RETENTION: Duration = Duration::from_secs(30);
const COLLECT_BATCH: usize = 20_000;

/// A prepared transaction of this cluster.
pub struct InDoubt {
    pub name: String,
    pub id: CommitId,
    pub age: Duration,
}

/// The gauge of transactions in doubt is the first database's.
pub async fn run(catalog: Arc<Catalog>, sets_gauge: bool) {
    tokio::join!(sweep_for_ever(&catalog, sets_gauge), collect_for_ever(&catalog));
}

/// For a proxy that is still opening the catalog. A commit in doubt may hold the locks that an upgrade needs.
pub async fn while_starting(config: &Config) -> Infallible {
    loop {
        sleep(SWEEP_EVERY).await;
        sweep_once(config).await;
    }
}

/// For a database that is not open.
pub async fn sweep_once(config: &Config) {
    if let Ok((cluster, machines)) = Members::inspect(config).await {
        join_all(machines.iter().map(|machine| sweep(&cluster, &machines, machine, config.is_first))).await;
    }
}

/// Decides a commit now, ending its deciding transaction if that is still open, and finishes it on
/// every machine that answers. True means committed; an error, that the outcome is not known.
pub async fn settle(catalog: &Catalog, id: &CommitId) -> Result<bool> {
    let snapshot = catalog.snapshot();
    let unknown = |why: &str| Error::new(code::OUTCOME_UNKNOWN, format!("the outcome of the commit is unknown: {why}"));
    let committed = decide(&snapshot.machines, id, true).await?.ok_or_else(|| unknown("it is still under way"))?;
    let answered_in_time = id.age() < RETENTION - STEP_LIMIT;
    let participants = snapshot.present().filter(|machine| machine.id != id.decider);
    join_all(participants.map(|machine| async move {
        if let Err(error) = finish(machine, &id.prepared_name(machine.id), committed).await {
            debug!(machine = machine.dialer.name, "leaving a prepared transaction for later: {}", error.message());
        }
    }))
    .await;
    // By now a commit could have been finished everywhere by others, and its row collected.
    if committed || answered_in_time { Ok(committed) } else { Err(unknown("its record may have expired")) }
}

/// The same, when whatever broke the client's connection may have broken the idle control ones too.
pub async fn settle_afresh(catalog: &Catalog, id: &CommitId) -> Result<bool> {
    for _ in 0..CONTROL_POOL_SIZE {
        match settle(catalog, id).await {
            Err(error) if error.code() == code::CONNECTION_FAILURE => {}
            outcome => return outcome,
        }
    }
    settle(catalog, id).await
}

/// Oldest first.
pub async fn in_doubt(cluster: &str, machine: &Machine) -> Result<Vec<InDoubt>> {
    let query = "SELECT gid, extract(epoch FROM clock_timestamp() - prepared)::float8 FROM pg_prepared_xacts
                 WHERE database = current_database() ORDER BY prepared";
    let mut found = Vec::new();
    for row in machine.control(STEP_LIMIT).await?.query_typed(query, &[]).await? {
        let name: String = row.try_get(0)?;
        let age = Duration::try_from_secs_f64(row.try_get(1)?).unwrap_or_default();
        found.extend(CommitId::parse(cluster, &name).map(|(id, _)| InDoubt { name, id, age }));
    }
    Ok(found)
}

/// Each machine is swept on its own schedule, so one that hangs delays no other.
async fn sweep_for_ever(catalog: &Catalog, sets_gauge: bool) {
    let mut ticks = interval(SWEEP_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut busy = HashSet::new();
    let mut sweeps = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(id) = sweeps.next() => drop(busy.remove(&id)),
            _ = ticks.tick() => {
                for machine in catalog.snapshot().present().filter(|machine| busy.insert(machine.id)).cloned() {
                    sweeps.push(async move {
                        if let Err(error) = sweep(&catalog.cluster, &catalog.snapshot().machines, &machine, sets_gauge).await {
                            debug!(machine = machine.dialer.name, "cannot list prepared transactions: {}", error.message());
                        }
                        machine.id
                    });
                }
            }
        }
    }
}

async fn sweep(cluster: &str, machines: &[Machine], machine: &Machine, sets_gauge: bool) -> Result<()> {
    // A machine that has yet to be upgraded lacks the function.
    let _ = machine.control(STEP_LIMIT).await?.batch_execute("SELECT keyway.end_intruders()").await;
    if pause::is_off("recovery") {
        return Ok(());
    }
    let mut by_decider: BTreeMap<i32, Vec<InDoubt>> = BTreeMap::new();
    for prepared in in_doubt(cluster, machine).await?.into_iter().filter(|prepared| prepared.age >= GRACE) {
        by_decider.entry(prepared.id.decider).or_default().push(prepared);
    }
    let count = by_decider.values().map(Vec::len).sum::<usize>();
    if sets_gauge {
        metrics::gauge!("keyway_in_doubt_transactions", "machine" => machine.dialer.name.clone()).set(count as f64);
    }

    let outcomes = join_all(by_decider.values().map(|group| recover(machines, machine, group))).await;
    for error in outcomes.into_iter().filter_map(Result::err) {
        warn!(machine = machine.dialer.name, "a prepared transaction is still in doubt: {}", error.message());
    }
    Ok(())
}

/// Settles transactions that have one decider, stopping if it doesn't answer.
async fn recover(machines: &[Machine], machine: &Machine, group: &[InDoubt]) -> Result<()> {
    for prepared in group {
        let Some(committed) = decide(machines, &prepared.id, prepared.age >= OVERDUE).await? else { continue };
        if finish(machine, &prepared.name, committed).await? {
            let outcome = if committed { "committed" } else { "rolled back" };
            info!(machine = machine.dialer.name, transaction = prepared.name, "{outcome} a prepared transaction");
            metrics::counter!("keyway_recovered_transactions_total", "outcome" => outcome).increment(1);
        }
    }
    Ok(())
}

/// None while the deciding transaction is open.
async fn decide(machines: &[Machine], id: &CommitId, overdue: bool) -> Result<Option<bool>> {
    let decider = machines.iter().find(|machine| machine.id == id.decider);
    let decider = decider.ok_or_else(|| Error::internal(format!("commit {} names no known machine", id.decision())))?;
    let client = decider.control(STEP_LIMIT).await?;
    // `query` reads to the end of the reply, so the row that was inserted has committed.
    let settle = "SELECT keyway.settle($1, $2, $3, $4)";
    let rows = client.query(settle, &[&id.decision(), &id.pid, &id.backend_start, &overdue]).await?;
    Ok(rows.first().map(|row| row.try_get(0)).transpose()?.flatten())
}

/// False if someone else has finished it, or is doing so.
async fn finish(machine: &Machine, name: &str, committed: bool) -> Result<bool> {
    let elsewhere = [SqlState::UNDEFINED_OBJECT, SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE];
    match crate::catalog::rights::finish_prepared(&*machine.control(STEP_LIMIT).await?, name, committed).await {
        Ok(()) => Ok(true),
        Err(error) if error.code().is_some_and(|state| elsewhere.contains(state)) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

async fn collect_for_ever(catalog: &Catalog) {
    loop {
        sleep(COLLECT_EVERY).await;
        for machine in catalog.snapshot().present() {
            if let Err(error) = collect(catalog, machine).await {
                debug!(machine = machine.dialer.name, "keeping old decisions for now: {}", error.message());
                break;
            }
        }
    }
}

async fn collect(catalog: &Catalog, decider: &Machine) -> Result<()> {
    // Captured changes are taken before their transaction ends, so any that committed are litter.
    let litter = "DELETE FROM keyway.change; DELETE FROM keyway.large_value;
                  SELECT keyway.forget_key_changes(), keyway.forget_claims()";
    decider.control(STEP_LIMIT).await?.batch_execute(litter).await?;
    let old = format!(
        "SELECT ARRAY(SELECT id FROM keyway.decision WHERE decided_at < now() - interval '{} s' LIMIT {COLLECT_BATCH})",
        RETENTION.as_secs()
    );
    loop {
        // Every participant is prepared before its decision commits. So a decision that was read
        // first, and that no prepared transaction names afterwards, will never be asked for.
        let mut ids: Vec<String> = decider.control(STEP_LIMIT).await?.query_one(&old, &[]).await?.try_get(0)?;
        let more = ids.len() == COLLECT_BATCH;
        if ids.is_empty() {
            return Ok(());
        }
        // A machine that has just joined may have prepared transactions too.
        catalog.refresh().await?;
        let snapshot = catalog.snapshot();
        let lists = try_join_all(snapshot.present().map(|machine| in_doubt(&catalog.cluster, machine))).await?;
        let needed: HashSet<&str> = lists.iter().flatten().map(|prepared| prepared.id.decision()).collect();
        ids.retain(|id| !needed.contains(id.as_str()));
        // A replica that lacks a COMMIT PREPARED would need the decision after its promotion.
        let replicate = async |machine: &Machine| -> Result<()> {
            Ok(machine.control(STEP_LIMIT).await?.batch_execute("SELECT keyway.await_replica()").await?)
        };
        try_join_all(snapshot.present().map(replicate)).await?;
        let delete = "DELETE FROM keyway.decision WHERE id = ANY ($1)";
        decider.control(STEP_LIMIT).await?.query_typed(delete, &[(&ids, Type::TEXT_ARRAY)]).await?;
        if !more || ids.is_empty() {
            return Ok(());
        }
    }
}
