//! The dashboard: one page, drawn on the server, which the browser loads again every few seconds.

mod map;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{RawQuery, State};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use indicatif::HumanCount;
use maud::{Markup, html};
use serde::Deserialize;
use tokio::sync::Mutex;

use self::map::Colouring;
use super::html::{bar, bars, cells, document, head, table};
use super::overview::{HotKey, Move, Overview, Proxy, ShardLoad, select};
use super::without_home::Remainder;
use crate::catalog::{Catalog, Machine};
use crate::config::{Credentials, HOME};
use crate::error::Result;
use crate::ops::moves::balance;

const REFRESH_SECONDS: u32 = 5;
/// Measuring reads the tables.
const SIZES_LAST: Duration = Duration::from_secs(300);
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'";

struct Dashboard {
    catalog: Arc<Catalog>,
    control: Credentials,
    /// Each shard's bytes, and when they were measured.
    sizes: Mutex<Option<(Instant, Vec<u64>)>>,
}

#[derive(Deserialize)]
struct FanOut {
    statement: String,
    strategy: String,
    calls: u64,
    total_ms: f64,
    mean_ms: f64,
    machines: f64,
}

/// Each row is the table's cells, as text.
#[derive(Deserialize)]
struct Cells {
    cells: [String; 5],
}

const LATENCY: &str = "SELECT ARRAY[strategy, sum(calls)::text, sum(errors)::text,
        round((sum(total_ms) / greatest(sum(calls), 1))::numeric, 2)::text, round(max(max_ms)::numeric, 1)::text] AS cells
    FROM keyway.statements GROUP BY strategy ORDER BY strategy";
const POOLS: &str = "SELECT ARRAY[user_name, machine, sum(size)::text, sum(busy)::text, sum(waiting)::text] AS cells
    FROM keyway.pools GROUP BY user_name, machine ORDER BY sum(waiting) DESC, sum(busy) DESC, user_name, machine LIMIT 20";

pub fn routes(catalog: Arc<Catalog>, control: Credentials) -> Router {
    Router::new().route("/", get(show)).with_state(Arc::new(Dashboard { catalog, control, sizes: Mutex::default() }))
}

async fn show(State(dashboard): State<Arc<Dashboard>>, RawQuery(query): RawQuery) -> impl IntoResponse {
    let by = query.as_deref().unwrap_or_default().split('&').find_map(|part| part.strip_prefix("by="));
    let (status, body) = match dashboard.body(by.unwrap_or_default()).await {
        Ok(body) => (StatusCode::OK, body),
        Err(error) => {
            let dialers = Vec::from_iter(dashboard.catalog.snapshot().present().map(|own| Arc::clone(&own.dialer)));
            let remainder = Remainder::gather(&error, &dialers, &dashboard.control).await;
            let body = html! {
                p.bad { "The cluster can't be read: " (remainder.error) }
                section #machines { h2 { "Machines" } (table(Remainder::HEADS, remainder.rows())) }
            };
            (StatusCode::SERVICE_UNAVAILABLE, body)
        }
    };
    let headers = [(header::CACHE_CONTROL, "no-store"), (header::CONTENT_SECURITY_POLICY, POLICY)];
    (status, headers, Html(document("Keyway", Some(REFRESH_SECONDS), &body)))
}

impl Dashboard {
    async fn sizes(&self, machines: &[Machine], shards: &[ShardLoad]) -> Result<Vec<u64>> {
        let mut kept = self.sizes.lock().await;
        if let Some((_, sizes)) = kept.as_ref().filter(|(at, _)| at.elapsed() < SIZES_LAST) {
            return Ok(sizes.clone());
        }
        let measured = futures::future::try_join_all(machines.iter().map(balance::shard_bytes)).await?;
        let on_owner = |own: &ShardLoad| {
            let owner = machines.iter().position(|machine| machine.dialer.name == own.machine);
            owner.map_or(0, |owner| measured[owner][own.shard])
        };
        Ok(kept.insert((Instant::now(), shards.iter().map(on_owner).collect())).1.clone())
    }

    async fn body(&self, by: &str) -> Result<Markup> {
        let machines = self.catalog.snapshot().home_first();
        let (overview, home) = (Overview::gather(&self.catalog.cluster, &machines).await?, &machines[HOME]);
        let shards: Vec<ShardLoad> = select(home, "SELECT * FROM keyway.shard_load ORDER BY shard").await?;
        let costliest = "SELECT * FROM keyway.statements WHERE machines > 1 ORDER BY total_ms DESC LIMIT 10";
        let fan_outs: Vec<FanOut> = select(home, costliest).await?;
        let cells_of =
            async |query| select::<Cells>(home, query).await.map(|rows| rows.into_iter().map(|own| own.cells));
        let (latency, pools) = (cells_of(LATENCY).await?, cells_of(POOLS).await?);
        let colouring = match by {
            "size" => Colouring::Size(self.sizes(&machines, &shards).await?),
            "load" => Colouring::Load,
            _ => Colouring::Owner,
        };
        let requests: f64 = overview.machines.iter().map(|machine| machine.requests_per_second).sum();
        let clients: i32 = overview.proxies.iter().map(|proxy| proxy.clients).sum();
        let moves = overview.moves.iter().map(|own| (own.cells(), own.rows_copied as f64, own.rows_expected as f64));
        let fan_outs = fan_outs.into_iter().map(|own| {
            let [total, mean, machines] =
                [own.total_ms / 1e3, own.mean_ms, own.machines].map(|own| format!("{own:.1}"));
            ([own.statement, own.strategy, HumanCount(own.calls).to_string(), machines, mean, total], own.total_ms)
        });
        Ok(html! {
            p {
                "Database " (overview.cluster) ", map epoch " (overview.epoch) ". "
                (clients) " clients, and " (HumanCount(requests as u64)) " requests a second to the machines."
            }
            @for error in overview.machines.iter().filter_map(|machine| machine.own.error.as_ref()) { p.bad { (error) } }
            @let overdue = overview.in_doubt.iter().filter(|own| own.age_seconds > 2.0).count();
            @if overdue > 0 { p.bad { (overdue) " transactions are in doubt." } }
            div.columns {
                section #shards { (map::draw(&overview.machines, &shards, &colouring)) }
                div {
                    section #machines { h2 { "Machines" } (machine_table(&overview)) }
                    @if !overview.moves.is_empty() {
                        section #moves {
                            h2 { "Moves" }
                            table { (head(&Move::HEADS)) @for (row, done, all) in moves { tr { (cells(&row)) (bar(done, all.max(done))) } } }
                        }
                    }
                    section #keys {
                        h2 { "Hot keys" }
                        div.scroll { (bars(HotKey::HEADS, overview.hot_keys.iter().map(|own| (own.cells(), own.requests_per_second)))) }
                    }
                }
            }
            div.columns {
                section #latency { h2 { "Latency and errors" } (table(["STRATEGY", "CALLS", "ERRORS", "MEAN MS", "MAX MS"], latency)) }
                section #pools { h2 { "Busiest pools" } div.scroll { (table(["USER", "MACHINE", "SIZE", "BUSY", "WAITING"], pools)) } }
            }
            section #fan-outs {
                h2 { "Costliest fan-outs" }
                (bars(["STATEMENT", "STRATEGY", "CALLS", "MACHINES", "MEAN MS", "TOTAL S"], fan_outs))
            }
            section #proxies { h2 { "Proxies" } (table(Proxy::HEADS, overview.proxies.iter().map(Proxy::cells))) }
        })
    }
}

fn machine_table(overview: &Overview) -> Markup {
    let rows = |machine: &super::overview::MachineStatus| machine.own.rows.unwrap_or(0).unsigned_abs();
    let most_rows = overview.machines.iter().map(rows).max().unwrap_or(0) as f64;
    let most_requests = overview.machines.iter().map(|machine| machine.requests_per_second).fold(0.0, f64::max);
    html! {
        table {
            (head(&["MACHINE", "SHARDS", "ROWS", "", "REQUESTS/S", "", "LOCK WAITS"]))
            @for (place, machine) in overview.machines.iter().enumerate() {
                tr {
                    td.bad[machine.own.error.is_some()] {
                        span.swatch style={ "background:" (map::colour_of(place)) } {} (machine.label())
                        @if machine.own.error.is_some() { ", down" }
                    }
                    td { (machine.shards) }
                    td { (HumanCount(rows(machine))) } (bar(rows(machine) as f64, most_rows))
                    td.bad[machine.hot] { (machine.requests()) } (bar(machine.requests_per_second, most_requests))
                    td { (machine.own.lock_waits.unwrap_or(0)) }
                }
            }
        }
    }
}
