//! The HTTP server. Health and metrics are open to all, and every other route needs an admin's login.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::join_all;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::dashboard;
use crate::catalog::{Catalog, Machine};
use crate::config::Config;
use crate::exec::Database;

const PROBE_LIMIT: Duration = Duration::from_secs(1);
const MAX_CONNECTIONS: usize = 256;
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
/// Measuring the shards may take this long.
const CONNECTION_LIMIT: Duration = Duration::from_secs(150);
/// Slows down the guessing of passwords.
const REFUSAL_PAUSE: Duration = Duration::from_millis(250);

/// `draining` turns `/readyz` off.
pub async fn serve(listener: TcpListener, database: Database, draining: CancellationToken) {
    let catalog = Arc::clone(&database.catalog);
    let guarded = dashboard::routes(Arc::clone(&catalog), database.config.borrow().control.clone());
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async move || readiness(&catalog, &draining).await))
        .with_state(database.clone())
        .merge(guarded.route_layer(middleware::from_fn_with_state(database, require_admin)));
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(hyper_util::rt::TokioTimer::new())
        .header_read_timeout(REQUEST_LIMIT)
        .keep_alive(false)
        .max_buf_size(16 << 10);
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((tcp, peer)) => {
                    let service = TowerToHyperService::new(routes.clone().layer(Extension(peer.ip())));
                    let serving = http.serve_connection(TokioIo::new(tcp), service);
                    connections.spawn(timeout(CONNECTION_LIMIT, serving));
                }
                Err(_) => sleep(REFUSAL_PAUSE).await,
            },
        }
    }
}

async fn require_admin(State(database): State<Database>, request: Request, next: Next) -> Response {
    if !request.extensions().get::<IpAddr>().is_some_and(|peer| is_private(*peer, request.headers())) {
        let refusal =
            "A login here would send the password in clear. Use an SSH tunnel, or a web server with TLS in front.\n";
        return (StatusCode::FORBIDDEN, refusal).into_response();
    }
    let offered = request.headers().get(header::AUTHORIZATION).map(|value| value.as_bytes());
    if offered.is_some_and(|offered| is_admin(&database.config.borrow(), offered)) {
        return next.run(request).await;
    }
    if offered.is_some() {
        sleep(REFUSAL_PAUSE).await;
    }
    let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"Keyway\", charset=\"UTF-8\"")];
    (StatusCode::UNAUTHORIZED, challenge, "Log in as a user that has admin = true and a password.\n").into_response()
}

/// Whether the browser's own connection is on loopback or has TLS. Behind a port that is forwarded or a web
/// server, only its headers show that. They are believed, since this protects their sender.
fn is_private(peer: IpAddr, headers: &HeaderMap) -> bool {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()?.parse::<Authority>().ok());
    let is_loopback = |name: &str| {
        name == "localhost" || name.trim_matches(['[', ']']).parse().is_ok_and(|own: IpAddr| own.is_loopback())
    };
    peer.to_canonical().is_loopback()
        || host.is_some_and(|host| is_loopback(host.host()))
        || headers.get("x-forwarded-proto").is_some_and(|own| own == "https")
}

fn is_admin(config: &Config, authorization: &[u8]) -> bool {
    let encoded = authorization.split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "));
    let Some(offered) = encoded.and_then(|(_, encoded)| BASE64_STANDARD.decode(encoded).ok()) else { return false };
    let admins = config.users.iter().filter(|user| user.admin);
    let mut logins = admins.filter_map(|user| Some(format!("{}:{}", user.name, user.password.as_ref()?.expose())));
    logins.any(|login| login.as_bytes().ct_eq(&offered).into())
}

async fn metrics(State(database): State<Database>) -> impl IntoResponse {
    let up = probe(&database.catalog).await;
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], super::metrics::render(&database, &up))
}

/// Ready while any machine answers. All proxies lose a machine together, and taking them all out of
/// service would stop the traffic for the other machines too.
async fn readiness(catalog: &Catalog, draining: &CancellationToken) -> (StatusCode, String) {
    if draining.is_cancelled() {
        return (StatusCode::SERVICE_UNAVAILABLE, "draining\n".to_owned());
    }
    let machines = probe(catalog).await;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_taken_only_on_loopback_or_behind_tls() {
        let allows = |peer: &str, name: &'static str, value: &str| {
            is_private(peer.parse().unwrap(), &HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]))
        };
        assert!(allows("::ffff:127.0.0.1", "host", "db.example") && allows("172.17.0.1", "host", "[::1]:9432"));
        assert!(allows("10.0.0.2", "x-forwarded-proto", "https"));
        assert!(!allows("10.0.0.2", "host", "db.example:9432") && !allows("10.0.0.2", "x-forwarded-proto", "http"));
    }
}
