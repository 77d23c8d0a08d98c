//! Watching every machine's hosts, and sharing with the other proxies which timeline is the latest.

use std::collections::HashMap;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;
use tracing::debug;

use super::{Catalog, Machine};
use crate::error::Result;

const RECORD_EVERY: Duration = Duration::from_millis(250);

pub(super) async fn watch_machines(catalog: &Catalog) {
    let (mut changes, mut known, mut watches) = (catalog.changes(), HashMap::new(), FuturesUnordered::new());
    loop {
        for machine in catalog.snapshot().present().filter(|machine| {
            known.insert(machine.id, machine.dialer.address.clone()).as_ref() != Some(&machine.dialer.address)
        }) {
            watches.push(watch_machine(catalog, machine.clone()));
        }
        tokio::select! {
            Some(()) = watches.next() => {}
            _ = changes.changed() => {}
        }
    }
}

/// Returns when the machine has been removed, or has another address.
async fn watch_machine(catalog: &Catalog, machine: Machine) {
    let removal = async {
        let mut changes = catalog.changes();
        while catalog
            .snapshot()
            .present()
            .any(|other| other.id == machine.id && other.dialer.address == machine.dialer.address)
        {
            let _ = changes.changed().await;
        }
    };
    tokio::select! {
        () = machine.dialer.watch() => {}
        () = record_timelines(catalog, &machine), if machine.dialer.can_fail_over() => {}
        () = removal => {}
    }
}

async fn record_timelines(catalog: &Catalog, machine: &Machine) {
    let mut recorded = None;
    loop {
        sleep(RECORD_EVERY).await;
        let Some(lineage) = machine.dialer.lineage().filter(|lineage| recorded != Some(*lineage)) else { continue };
        let record = async {
            let (home, record) = (catalog.home().await?, "SELECT keyway.record_timeline($1, $2, $3)");
            Result::<_>::Ok(home.query(record, &[&machine.id, &lineage.system, &lineage.timeline]).await?)
        };
        match record.await {
            Ok(_) => recorded = Some(lineage),
            Err(error) => debug!(machine = machine.dialer.name, "cannot record a timeline: {}", error.message()),
        }
    }
}
