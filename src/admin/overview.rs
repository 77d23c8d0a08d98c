//! The cluster as home and the machines report it, for `keyway status` and the dashboard.

use std::time::Duration;

use futures::future::join_all;
use indicatif::HumanCount;
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;

use crate::backend::{Dialer, HostStatus};
use crate::catalog::Machine;
use crate::config::HOME;
use crate::error::{Error, Result};
use crate::txn::recovery;

const LIMIT: Duration = Duration::from_secs(10);

#[derive(Serialize)]
pub struct Overview {
    pub cluster: String,
    pub epoch: i64,
    pub machines: Vec<MachineStatus>,
    pub tables: Vec<TableOverview>,
    pub proxies: Vec<Proxy>,
    /// Those that have yet to end.
    pub moves: Vec<Move>,
    pub hot_shards: Vec<ShardLoad>,
    pub hot_keys: Vec<HotKey>,
    pub in_doubt: Vec<InDoubt>,
}

#[derive(Deserialize, Serialize)]
pub struct MachineStatus {
    #[serde(skip_serializing)]
    id: i32,
    pub name: String,
    pub home: bool,
    /// `active`, `draining`, `isolated` or `leaving`.
    pub duty: String,
    pub shards: i32,
    pub requests_per_second: f64,
    pub hot: bool,
    #[serde(flatten, skip_deserializing)]
    pub own: OwnReport,
}

/// What a machine says of itself.
#[derive(Default, Serialize)]
pub struct OwnReport {
    pub address: String,
    pub state: &'static str,
    pub version: Option<String>,
    pub size_bytes: Option<i64>,
    /// Postgres's estimate, for the sharded tables.
    pub rows: Option<i64>,
    /// Backends that wait for a lock.
    pub lock_waits: Option<i64>,
    /// Empty where it has only one.
    pub hosts: Vec<HostStatus>,
    pub error: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct TableOverview {
    pub schema: String,
    pub name: String,
    pub kind: String,
    pub key: Option<String>,
    /// False for a rule whose table doesn't exist.
    pub present: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Proxy {
    pub name: String,
    pub host: String,
    pub listen: String,
    pub version: String,
    pub clients: i32,
    pub epoch: i64,
}

#[derive(Deserialize, Serialize)]
pub struct Move {
    pub id: i64,
    pub state: String,
    pub source: String,
    pub target: String,
    pub shards: i32,
    pub rows_expected: u64,
    pub rows_copied: u64,
    /// Why it is getting nowhere.
    pub stuck: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct ShardLoad {
    pub shard: usize,
    pub machine: String,
    pub requests_per_second: f64,
    pub hot: bool,
}

#[derive(Deserialize, Serialize)]
pub struct HotKey {
    pub key: String,
    pub table_name: Option<String>,
    pub shard: i32,
    pub machine: String,
    pub requests_per_second: f64,
    pub share: Option<f64>,
}

#[derive(Serialize)]
pub struct InDoubt {
    pub machine: String,
    pub name: String,
    pub age_seconds: f64,
}

const MOVES: &str =
    "SELECT v.*, CASE WHEN lease_until < now() - interval '10 seconds' THEN 'no proxy is carrying it on'
                                     WHEN turn >= 5 THEN m.error END AS stuck
    FROM keyway.moves v JOIN keyway.move m USING (id) WHERE m.finished_at IS NULL ORDER BY id";

/// The rows of a query, by their columns' names.
pub(super) async fn select<T: DeserializeOwned>(home: &Machine, query: &str) -> Result<Vec<T>> {
    let query = format!("SELECT coalesce(json_agg(rows), '[]')::text FROM ({query}) rows");
    let row = home.control(LIMIT).await?.query_typed_one(&query, &[]).await?;
    serde_json::from_str(row.try_get(0)?).map_err(|cause| Error::internal(format!("cannot read the catalog: {cause}")))
}

impl Overview {
    /// `machines` has home first.
    pub async fn gather(cluster: &str, machines: &[Machine]) -> Result<Self> {
        let home = &machines[HOME];
        let listed = "SELECT id, name, home, state AS duty, shards, requests_per_second, hot
                      FROM keyway.machines JOIN keyway.machine USING (id, name) JOIN keyway.machine_load ON machine = name
                      ORDER BY NOT home, id";
        let hot_shards = "SELECT * FROM keyway.shard_load WHERE hot ORDER BY requests_per_second DESC LIMIT 10";
        let epoch = home.control(LIMIT).await?.query_typed_one("SELECT epoch FROM keyway.cluster", &[]).await?;
        let mut overview = Self {
            cluster: cluster.to_owned(),
            epoch: epoch.try_get(0)?,
            machines: select(home, listed).await?,
            tables: select(home, "SELECT * FROM keyway.tables ORDER BY 1, 2").await?,
            proxies: select(home, "SELECT * FROM keyway.proxies ORDER BY host, listen").await?,
            moves: select(home, MOVES).await?,
            hot_shards: select(home, hot_shards).await?,
            hot_keys: select(home, "TABLE keyway.hot_keys").await?,
            in_doubt: Vec::new(),
        };
        let answers = join_all(machines.iter().map(|machine| ask(cluster, machine))).await;
        for (machine, (own, in_doubt)) in machines.iter().zip(answers) {
            if let Some(status) = overview.machines.iter_mut().find(|status| status.id == machine.id) {
                status.own = own;
            }
            overview.in_doubt.extend(in_doubt);
        }
        Ok(overview)
    }
}

impl OwnReport {
    pub(super) async fn read(client: &Client) -> Result<Self> {
        let query = "SELECT split_part(current_setting('server_version'), ' ', 1), pg_database_size(current_database()),
                            (SELECT coalesce(sum(greatest(pg_stat_get_live_tuples(relation), 0)), 0)::int8
                             FROM keyway.binding WHERE kind = 'sharded'),
                            (SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock')";
        let row = client.query_typed_one(query, &[]).await?;
        let (version, size_bytes, rows, lock_waits) =
            (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
        Ok(Self { version, size_bytes, rows, lock_waits, state: "up", ..Self::default() })
    }

    pub(super) fn of(dialer: &Dialer, read: Result<Self>) -> Self {
        let down = |error: Error| Self { state: "down", error: Some(error.message().to_owned()), ..Self::default() };
        let hosts = if dialer.can_fail_over() { dialer.hosts() } else { Vec::new() };
        Self { address: dialer.address.to_string(), hosts, ..read.unwrap_or_else(down) }
    }

    /// Its version, size and rows.
    pub(super) fn cells(&self) -> [String; 3] {
        let size = self.size_bytes.map(|bytes| format!("{} MiB", bytes >> 20));
        let rows = self.rows.map(|rows| HumanCount(rows.unsigned_abs()).to_string());
        [self.version.clone(), size, rows].map(Option::unwrap_or_default)
    }
}

async fn ask(cluster: &str, machine: &Machine) -> (OwnReport, Vec<InDoubt>) {
    let mut prepared = Vec::new();
    let asking = async {
        let own = OwnReport::read(&*machine.control(LIMIT).await?).await?;
        prepared = recovery::in_doubt(cluster, machine).await?;
        Ok(own)
    };
    let own = OwnReport::of(&machine.dialer, asking.await);
    let in_doubt = prepared.into_iter().map(|prepared| InDoubt {
        machine: machine.dialer.name.clone(),
        name: prepared.name,
        age_seconds: prepared.age.as_secs_f64(),
    });
    (own, in_doubt.collect())
}

impl MachineStatus {
    /// Its name, and what is special about it.
    pub fn label(&self) -> String {
        let notes = [self.home.then_some("home"), (self.duty != "active").then_some(self.duty.as_str())];
        match notes.into_iter().flatten().join(", ") {
            notes if notes.is_empty() => self.name.clone(),
            notes => format!("{} ({notes})", self.name),
        }
    }

    pub fn requests(&self) -> String {
        format!("{:.0}{}", self.requests_per_second, if self.hot { " HOT" } else { "" })
    }
}

impl Move {
    pub const HEADS: [&str; 6] = ["MOVE", "STATE", "FROM", "TO", "SHARDS", "ROWS COPIED"];

    pub fn cells(&self) -> [String; 6] {
        let (Self { id, state, source, target, shards, .. }, rows) = (self, self.rows_copied);
        let copied = format!("{rows} of about {}", self.rows_expected.max(rows));
        [id.to_string(), state.clone(), source.clone(), target.clone(), shards.to_string(), copied]
    }
}

impl HotKey {
    pub const HEADS: [&str; 6] = ["KEY", "TABLE", "SHARD", "MACHINE", "REQUESTS/S", "SHARE"];

    pub fn cells(&self) -> [String; 6] {
        let (table, rate) = (self.table_name.clone().unwrap_or_default(), format!("{:.1}", self.requests_per_second));
        let share = format!("{:.1}%", 100.0 * self.share.unwrap_or(0.0));
        [self.key.clone(), table, self.shard.to_string(), self.machine.clone(), rate, share]
    }
}

impl Proxy {
    pub const HEADS: [&str; 5] = ["PROXY", "LISTENS ON", "VERSION", "CLIENTS", "EPOCH"];

    pub fn cells(&self) -> [String; 5] {
        [self.host.clone(), self.listen.clone(), self.version.clone(), self.clients.to_string(), self.epoch.to_string()]
    }
}
