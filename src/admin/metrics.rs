//! The recorder behind `/metrics`, and the gauges that are read when it is asked.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use metrics::{counter, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tracing::error;

use crate::exec::Database;

const UPKEEP_EVERY: Duration = Duration::from_secs(1);
const SECONDS: [f64; 14] = [0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0];

static METRICS: OnceLock<PrometheusHandle> = OnceLock::new();

/// Metrics made before this call are never recorded.
pub fn install() {
    METRICS.get_or_init(|| {
        let recorder = PrometheusBuilder::new().set_buckets(&SECONDS).unwrap_or_default().build_recorder();
        let handle = recorder.handle();
        if metrics::set_global_recorder(recorder).is_err() {
            error!("another metrics recorder is installed, so /metrics will be empty");
        }
        super::metric_help::describe();
        gauge!("keyway_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
        gauge!("keyway_config_reload_failed").set(0);
        // An alert on a counter's increase would miss its first event.
        for name in ["keyway_pool_timeouts_total", "keyway_pool_refusals_total"] {
            counter!(name).increment(0);
        }
        handle
    });
}

/// Histograms keep every sample until they are drained, whether or not anyone reads them.
pub async fn upkeep() {
    loop {
        tokio::time::sleep(UPKEEP_EVERY).await;
        METRICS.get().inspect(|handle| handle.run_upkeep());
    }
}

/// `up` has the machines that answer just now.
pub(super) fn render(database: &Database, up: &[(String, bool)]) -> String {
    let (snapshot, workers) = (database.catalog.snapshot(), database.reports.lock());
    gauge!("keyway_map_epoch").set(snapshot.epoch as f64);
    gauge!("keyway_moves_running").set(snapshot.moves.running.len() as f64);
    gauge!("keyway_plan_cache_bytes").set(workers.iter().map(|worker| worker.plan_cache_bytes).sum::<u64>() as f64);
    let mut pools: BTreeMap<&str, [u32; 2]> = BTreeMap::new();
    for pool in workers.iter().flat_map(|worker| &worker.pools) {
        let [busy, waiting] = pools.entry(&pool.machine).or_default();
        (*busy, *waiting) = (*busy + pool.busy, *waiting + pool.waiting);
    }
    for (at, machine) in snapshot.machines.iter().enumerate() {
        let (name, dialer) = ([("machine", machine.dialer.name.clone())], &machine.dialer);
        // A series can't be withdrawn, so a machine that was removed reads as no number.
        let is_up =
            up.iter().find(|(own, _)| *own == dialer.name).map_or(f64::NAN, |(_, is_up)| u8::from(*is_up).into());
        gauge!("keyway_machine_up", &name).set(is_up);
        gauge!("keyway_machine_shards", &name).set(snapshot.map.shards_of(at).len() as f64);
        let [busy, waiting] = pools.get(dialer.name.as_str()).copied().unwrap_or_default();
        gauge!("keyway_pool_busy_connections", &name).set(busy);
        gauge!("keyway_pool_waiting_clients", &name).set(waiting);
        for host in dialer.hosts().into_iter().filter(|_| dialer.can_fail_over()) {
            counter!("keyway_failovers_total", &name).increment(0);
            let lag = if host.role == "primary" { 0.0 } else { host.lag_seconds.unwrap_or(f64::INFINITY) };
            gauge!("keyway_replica_lag_seconds", "machine" => dialer.name.clone(), "host" => host.host).set(lag);
        }
    }
    drop(workers);
    METRICS.get().map(PrometheusHandle::render).unwrap_or_default()
}
