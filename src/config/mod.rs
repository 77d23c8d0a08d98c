//! The settings of one proxy, as read from its TOML file.

mod address;
mod file;
mod load;
mod reload;
#[cfg(test)]
mod tests;
mod value;

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

pub use load::{DEFAULT_HTTP_LISTEN, MAX_MACHINES, default_threads};
pub use value::{Interval, Rate, Share, listen_address};

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub http_listen: HttpListen,
    /// The database name that clients connect to.
    pub database: String,
    /// Worker threads. Each has its own share of every pool.
    pub threads: usize,
    /// Whether small writes are sent in batches, where the system allows it.
    pub io_uring: bool,
    /// Whether a worker polls for a moment after each write, instead of sleeping.
    pub busy_poll: bool,
    /// Whether keyed reads that are ready together may share one request.
    pub pipeline_reads: bool,
    /// The superuser that keeps the catalog and settles prepared transactions.
    pub control: Credentials,
    /// The first is home.
    pub machines: Vec<Machine>,
    pub users: Vec<User>,
    pub tables: Vec<TableRule>,
    pub tls: Option<Tls>,
    pub pool: Pool,
    pub limits: Limits,
    pub moves: Moves,
    pub rebalance: Rebalance,
    pub activity: Activity,
    pub log: Log,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HttpListen {
    /// On loopback, if the usual port is free.
    Default,
    At(SocketAddr),
    Off,
}

impl HttpListen {
    pub fn given(self) -> Option<SocketAddr> {
        if let Self::At(address) = self { Some(address) } else { None }
    }
}

/// A password. It has no `Display`, and its `Debug` hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Credentials {
    pub user: String,
    pub password: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    pub name: String,
    pub address: Address,
}

/// Where a machine is. It parses from, and prints as, a `postgres://` URL with no credentials.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// At least one. Of several, one is the primary and the others its replicas.
    pub hosts: Vec<Host>,
    pub database: String,
    pub ssl_mode: SslMode,
    /// Trusted roots for `verify-full`; the system's when absent.
    pub ssl_root_cert: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyFull,
}

#[derive(Clone, Debug, PartialEq)]
pub struct User {
    pub name: String,
    /// Absent only where the file says `trust = true`.
    pub password: Option<Secret>,
    /// The role and password used on the machines; the user's own by default.
    pub on_machines: Credentials,
    pub admin: bool,
    /// Connections to each machine, over all threads.
    pub pool_size: u32,
    pub pool_mode: PoolMode,
    /// Whether a statement may go to more than one machine.
    pub fan_out: bool,
    /// The value of `keyway.consistent_reads` in a session that has not set it.
    pub consistent_reads: bool,
    /// The same for `keyway.replica_reads`.
    pub replica_reads: bool,
    pub quota: Quota,
    /// For each key that it uses.
    pub key_quota: Quota,
}

impl User {
    pub fn has_quotas(&self) -> bool {
        self.quota != Quota::default() || self.key_quota != Quota::default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Quota {
    /// Statements a second.
    pub rate: Option<u32>,
    /// Transactions at once.
    pub concurrency: Option<u32>,
}

/// How long a client keeps a connection to a machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PoolMode {
    #[default]
    Transaction,
    Session,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TableRule {
    /// As written in SQL: optionally qualified and quoted.
    pub name: String,
    /// The shard key's column, or none for a reference table.
    pub key: Option<String>,
}

/// TLS towards clients.
#[derive(Clone, Debug)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub require: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// The part of each pool that is set aside for transactions that need a permit for that machine alone.
    pub single_machine_share: f64,
    pub wait_timeout: Duration,
    pub connect_timeout: Duration,
    pub idle_timeout: Duration,
    /// Clients that may wait for one user's connections to one machine, over all threads.
    pub max_waiting: u32,
    /// How long statements wait for a machine that has lost its primary.
    pub failover_wait: Duration,
    /// How far behind its primary a replica may be, and still serve reads.
    pub max_replica_lag: Duration,
}

#[derive(Clone, Debug)]
pub struct Limits {
    pub max_clients: usize,
    /// Bytes of one protocol message, in either direction, and of one COPY row.
    pub max_message_size: usize,
    /// Levels of parentheses, brackets and CASE in one statement.
    pub max_nesting_depth: usize,
    /// Bytes of prepared statements, portals and replayed settings that one client may hold.
    pub max_session_size: usize,
    /// Bytes of rows that the proxy may hold for one statement.
    pub max_gather_size: usize,
    /// The same, for all statements at once.
    pub max_total_gather_size: usize,
    /// Bytes of notifications that may wait for one client.
    pub max_listener_queue: usize,
    /// Bytes of cached plans, over all threads.
    pub plan_cache_size: usize,
    pub login_timeout: Duration,
    /// How long a client may take over one message, or leave its replies unread.
    pub stall_timeout: Duration,
    pub drain_timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct Activity {
    /// Whether statements are counted by shape, shard and key, and timed for the metrics.
    pub track: bool,
    /// How often the views are brought up to date.
    pub interval: Duration,
}

#[derive(Clone, Debug)]
pub struct Log {
    pub format: LogFormat,
    pub slow_statement: Duration,
    /// Whether a slow query is logged with its values.
    pub literals: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Debug)]
pub struct Moves {
    /// Bytes a second that one move copies; absent for no limit.
    pub rate: Option<usize>,
    /// Moves that one machine takes part in at a time.
    pub per_machine: usize,
    /// Bytes of WAL that a move may keep on its source.
    pub max_wal: usize,
    /// The longest that statements for the moving shards are held at a time.
    pub max_hold: Duration,
}

#[derive(Clone, Debug)]
pub struct Rebalance {
    /// How far from its due a machine's share may be before anything moves, as a part of that due.
    pub threshold: f64,
    /// The part of a machine's capacity at which a proxy starts a rebalance by itself.
    pub start_at: Option<f64>,
}

impl Default for Moves {
    fn default() -> Self {
        Self { rate: Some(8 << 20), per_machine: 1, max_wal: 8 << 30, max_hold: Duration::from_secs(1) }
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            single_machine_share: 0.0,
            wait_timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(5),
            idle_timeout: Duration::from_secs(600),
            max_waiting: 10_000,
            failover_wait: Duration::from_secs(15),
            max_replica_lag: Duration::from_secs(1),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        const MIB: usize = 1 << 20;
        Self {
            max_clients: 20_000,
            max_message_size: 256 * MIB,
            max_nesting_depth: 500,
            max_session_size: 512 * MIB,
            max_gather_size: 256 * MIB,
            max_total_gather_size: 1024 * MIB,
            max_listener_queue: 16 * MIB,
            plan_cache_size: 32 * MIB,
            login_timeout: Duration::from_secs(30),
            stall_timeout: Duration::from_secs(600),
            drain_timeout: Duration::from_secs(25),
        }
    }
}
