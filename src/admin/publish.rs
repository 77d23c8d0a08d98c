//! Telling home what this proxy is doing, for the `keyway.*` views.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::Serialize;
use tokio::time::sleep;
use tokio_postgres::types::Type;
use tracing::debug;

use crate::activity::Summary;
use crate::backend::HostStatus;
use crate::error::Result;
use crate::exec::{Database, WorkerReport};

/// A report stands for three intervals and this much more.
const SLACK: Duration = Duration::from_secs(5);

#[derive(Serialize)]
struct Report<'a> {
    host: String,
    listen: String,
    version: &'static str,
    threads: usize,
    clients: usize,
    epoch: i64,
    uptime_seconds: f64,
    hosts: HashMap<&'a str, Vec<HostStatus>>,
    workers: &'a [WorkerReport],
    #[serde(flatten)]
    summary: &'a Summary,
}

pub async fn run(database: Database) {
    let (started_at, mut summed_at) = (Instant::now(), Instant::now());
    loop {
        let since = std::mem::replace(&mut summed_at, Instant::now());
        if let Err(error) = publish(&database, started_at.elapsed(), summed_at - since).await {
            debug!("cannot publish this proxy's activity: {}", error.message());
        }
        let interval = database.config.borrow().activity.interval;
        sleep(interval).await;
    }
}

async fn publish(database: &Database, uptime: Duration, elapsed: Duration) -> Result<()> {
    let (config, snapshot) = (database.config.borrow().clone(), database.catalog.snapshot());
    let names: Vec<&str> = snapshot.machines.iter().map(|machine| machine.dialer.name.as_str()).collect();
    let summary = database.totals.lock().summarize(elapsed, &names);
    let report = {
        let workers = database.reports.lock();
        serde_json::to_string(&Report {
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            listen: config.listen.to_string(),
            version: env!("CARGO_PKG_VERSION"),
            threads: config.threads,
            clients: workers.iter().map(|worker| worker.sessions).sum(),
            epoch: snapshot.epoch,
            uptime_seconds: uptime.as_secs_f64(),
            hosts: snapshot.present().map(|machine| (machine.dialer.name.as_str(), machine.dialer.hosts())).collect(),
            workers: &workers,
            summary: &summary,
        })?
    };
    let valid_seconds = (3 * config.activity.interval + SLACK).as_secs_f64();
    let values = [
        (&database.catalog.proxy as _, Type::TEXT),
        (&valid_seconds as _, Type::FLOAT8),
        (&report as _, Type::TEXT),
        (&summary.shard_rates as _, Type::FLOAT4_ARRAY),
    ];
    database.catalog.home().await?.query_typed("SELECT keyway.publish($1, $2, $3::jsonb, $4)", &values).await?;
    Ok(())
}
