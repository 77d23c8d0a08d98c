//! `pg_cancel_backend`, `pg_terminate_backend` and `pg_drop_replication_slot`. Their stand-ins only note their arguments, and the
//! proxy then acts on the notes.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde_json::{Value as Json, json};
use tokio_postgres::types::Type;

use super::activity::{Activity, Owner, Rights};
use crate::error::Result;
use crate::exec::StatementRun;
use crate::exec::clients::Question;
use crate::replication::publisher::slots::{self, Slot};

/// How long the statement waits for the clients that it has ended to let go of their locks.
const ENDING_LIMIT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(5);

/// The sessions that the statement could see. A client could write any pid in the notes.
#[derive(Default)]
pub struct Targets(HashMap<i32, (Owner, Rights)>);

/// Gives each pid, with the role's rights over it.
pub(super) fn offer(run: &mut StatementRun<'_>, activity: &Activity) -> Json {
    let all = || activity.sessions.iter();
    run.targets = Some(Box::new(Targets(all().map(|(&pid, own)| (pid, (own.owner, own.rights))).collect())));
    Json::Object(all().map(|(pid, own)| (pid.to_string(), json!(own.rights))).collect())
}

/// Gives the names of the cluster's slots.
pub(super) async fn offer_slots(run: &mut StatementRun<'_>) -> Result<Json> {
    run.targets.get_or_insert_default();
    let home = run.worker.database.catalog.home().await?;
    Ok(slots::all(&home).await?.into_iter().map(|slot| slot.name).collect())
}

pub async fn send_signals(run: &mut StatementRun<'_>) -> Result<()> {
    let Some(targets) = run.targets.take() else { return Ok(()) };
    let reply = run.ask(run.home(), "SELECT keyway.take_signals()", &[]).await?;
    let notes = reply.text(0, 0).unwrap_or_default().split(' ').filter_map(|own| own.split_once(':'));
    let (drops, signals): (Vec<_>, Vec<_>) = notes.partition(|(verb, _)| *verb == "drop");
    let (mut cancelled, mut ended) = (Vec::new(), Vec::new());
    for (verb, pid) in signals {
        let allows = |(_, own): &&(Owner, Rights)| if verb == "cancel" { own.may_cancel } else { own.may_terminate };
        match pid.parse().ok().and_then(|pid| Some((pid, &targets.0.get(&pid).filter(allows)?.0))) {
            Some((pid, Owner::Proxy)) if verb == "cancel" => cancelled.push(pid),
            Some((pid, Owner::Proxy)) => ended.push(pid),
            Some((_, &Owner::Machine(machine, pid, started))) => {
                let call =
                    if verb == "cancel" { "keyway.signal(pid, false)" } else { "keyway.signal(pid, true, 5000)" };
                let sql = format!(
                    "SELECT {call} FROM pg_stat_get_activity($1) WHERE keyway.microseconds(backend_start) = $2"
                );
                let control = run.worker.database.catalog.control(machine).await?;
                control.query_typed(&sql, &[(&pid, Type::INT4), (&started, Type::INT8)]).await?;
            }
            None => {}
        }
    }
    let (clients, began) = (&run.worker.database.clients, Instant::now());
    if !cancelled.is_empty() {
        clients.ask(Question::Cancel(cancelled)).await?;
    }
    while !ended.is_empty() && began.elapsed() < ENDING_LIMIT {
        ended = clients.ask(Question::Terminate(ended)).await?.iter().map(|own| own.pid).collect();
        run.client.rest_for(POLL).await?;
    }
    for (_, name) in drops {
        let catalog = &run.worker.database.catalog;
        slots::require_right(catalog, &run.env.user.on_machines.user).await?;
        Slot::find(catalog, name).await?.remove(catalog).await?;
    }
    Ok(())
}
