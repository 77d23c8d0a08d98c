//! `/metrics`, `/healthz` and `/readyz`.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use futures::future::join_all;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;
use tracing::error;

use crate::catalog::{Catalog, Machine};

const PROBE_LIMIT: Duration = Duration::from_secs(1);
const UPKEEP_EVERY: Duration = Duration::from_secs(5);

static METRICS: OnceLock<PrometheusHandle> = OnceLock::new();

/// Metrics made before this call are never recorded.
pub fn install_metrics() {
    METRICS.get_or_init(|| {
        let recorder = PrometheusBuilder::new().build_recorder();
        let handle = recorder.handle();
        if metrics::set_global_recorder(recorder).is_err() {
            error!("another metrics recorder is installed, so /metrics will be empty");
        }
        metrics::gauge!("keyway_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
        handle
    });
}

pub async fn serve(listener: TcpListener, catalog: Arc<Catalog>) {
    let routes = Router::new()
        .route("/metrics", get(render_metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .with_state(catalog);
    tokio::select! {
        Err(cause) = axum::serve(listener, routes) => error!("the HTTP server stopped: {cause}"),
        () = upkeep() => {}
    }
}

/// Histograms keep every sample until they are drained, whether or not anyone reads them.
async fn upkeep() {
    loop {
        tokio::time::sleep(UPKEEP_EVERY).await;
        METRICS.get().inspect(|handle| handle.run_upkeep());
    }
}

async fn render_metrics(State(catalog): State<Arc<Catalog>>) -> impl IntoResponse {
    metrics::gauge!("keyway_map_epoch").set(catalog.snapshot().epoch as f64);
    for (name, up) in probe(&catalog).await {
        metrics::gauge!("keyway_machine_up", "machine" => name).set(u8::from(up));
    }
    let text = METRICS.get().map(PrometheusHandle::render).unwrap_or_default();
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text)
}

/// Ready while any machine answers. All proxies lose a machine together, and taking them all out of
/// service would stop the traffic for the other machines too.
async fn readiness(State(catalog): State<Arc<Catalog>>) -> (StatusCode, String) {
    let machines = probe(&catalog).await;
    let status = if machines.iter().any(|(_, up)| *up) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, machines.iter().map(|(name, up)| format!("{name} {}\n", if *up { "up" } else { "down" })).collect())
}

async fn probe(catalog: &Catalog) -> Vec<(String, bool)> {
    let snapshot = catalog.snapshot();
    let answers = join_all(snapshot.present().map(is_up)).await;
    snapshot.present().map(|machine| machine.dialer.name.clone()).zip(answers).collect()
}

async fn is_up(machine: &Machine) -> bool {
    let Ok(client) = machine.control(PROBE_LIMIT).await else { return false };
    client.batch_execute("SELECT").await.is_ok()
}
