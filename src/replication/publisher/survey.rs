//! How far behind each slot is on each machine, for `pg_replication_slots` and the metrics.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value as Json, json};
use tokio::time::sleep;

use super::journal::show;
use super::slots::{Slot, all, sweep};
use crate::catalog::{Catalog, Machine};
use crate::error::Result;

const REPORT_EVERY: Duration = Duration::from_secs(5);
const REPORTS_FOR_A_SWEEP: u64 = 12;

/// A slot's part on one machine.
struct Share {
    machine: String,
    is_active: bool,
    consumer: Option<i32>,
    wal_status: String,
    wal_bytes: i64,
    lag_bytes: i64,
}

/// A machine that doesn't answer is left out.
async fn survey(catalog: &Catalog) -> Result<Vec<(Slot, Vec<Share>)>> {
    let (slots, machines) = (all(&*catalog.home().await?).await?, catalog.snapshot().home_first());
    let ask = async |slot: &Slot, machine: &Machine| -> Result<Share> {
        let query = "SELECT active IS TRUE, coalesce(wal_status, 'lost'), coalesce(pg_current_wal_lsn() - restart_lsn, 0)::int8,
                            coalesce(pg_current_wal_lsn() - confirmed_flush_lsn, 0)::int8,
                            (SELECT substring(application_name, '^keyway (\\d+) ')::int FROM pg_stat_replication WHERE pid = active_pid)
                     FROM (SELECT) one LEFT JOIN pg_replication_slots ON slot_name = $1";
        let row = machine
            .control(Duration::from_secs(2))
            .await?
            .query_one(query, &[&slot.name_on(&catalog.cluster, machine.id)])
            .await?;
        let machine = machine.dialer.name.clone();
        Ok(Share {
            machine,
            is_active: row.try_get(0)?,
            wal_status: row.try_get(1)?,
            wal_bytes: row.try_get(2)?,
            lag_bytes: row.try_get(3)?,
            consumer: row.try_get(4)?,
        })
    };
    let mut surveyed = Vec::new();
    for slot in slots {
        let shares = join_all(machines.iter().map(|machine| ask(&slot, machine))).await.into_iter().flatten().collect();
        surveyed.push((slot, shares));
    }
    Ok(surveyed)
}

/// As rows of `pg_replication_slots`, with the worst machine's figures.
pub async fn rows(catalog: &Catalog) -> Result<Json> {
    let database = catalog.snapshot().home().dialer.address.database.clone();
    let row = |(slot, shares): (Slot, Vec<Share>)| {
        let status = ["lost", "unreserved", "extended"]
            .into_iter()
            .find(|worst| shares.iter().any(|own| own.wal_status == *worst));
        let position = slot.confirmed.map(show);
        json!({
            "slot_name": slot.name, "plugin": "pgoutput", "slot_type": "logical", "database": database, "temporary": false, "two_phase": false,
            "active": shares.iter().any(|own| own.is_active), "active_pid": shares.iter().find_map(|own| own.consumer),
            "confirmed_flush_lsn": position,
            "wal_status": status.unwrap_or("reserved"),
            "wal_bytes": shares.iter().map(|own| own.wal_bytes).max(), "lag_bytes": shares.iter().map(|own| own.lag_bytes).max(),
        })
    };
    Ok(survey(catalog).await?.into_iter().map(row).collect())
}

/// Keeps the slots' metrics, and drops what is left of former slots. Never returns.
pub async fn report(catalog: Arc<Catalog>) {
    let mut gauges: Vec<metrics::Gauge> = Vec::new();
    for count in 0_u64.. {
        sleep(REPORT_EVERY).await;
        if count % REPORTS_FOR_A_SWEEP == 0 {
            join_all(catalog.snapshot().present().map(|machine| sweep(&catalog, machine))).await;
        }
        let Ok(slots) = survey(&catalog).await else { continue };
        gauges.drain(..).for_each(|gauge| gauge.set(0));
        for (slot, shares) in slots {
            for Share { machine, wal_bytes, lag_bytes, .. } in shares {
                let labels = [("slot", slot.name.clone()), ("machine", machine)];
                let own = [
                    metrics::gauge!("keyway_slot_wal_bytes", &labels),
                    metrics::gauge!("keyway_slot_lag_bytes", &labels),
                ];
                own.iter().zip([wal_bytes, lag_bytes]).for_each(|(gauge, bytes)| gauge.set(bytes as f64));
                gauges.extend(own);
            }
        }
    }
}
