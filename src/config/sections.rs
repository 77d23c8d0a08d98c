//! The sections whose keys all have defaults, and are used as they are read.

use std::num::NonZeroU32;
use std::time::Duration;

use serde::Deserialize;
use smart_default::SmartDefault;

use super::value::{count, interval, message_size, rate, share, size, some_interval};

const MIB: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [pool] section")]
pub struct Pool {
    /// Loading moves it to each `User::pool_size`, so that a change leaves the pools of users with their own alone.
    pub(super) size: Option<NonZeroU32>,
    /// The part of each pool that is set aside for transactions that need a permit for that machine alone.
    #[serde(deserialize_with = "share")]
    pub single_machine_share: f64,
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(30))]
    pub wait_timeout: Duration,
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(5))]
    pub connect_timeout: Duration,
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(600))]
    pub idle_timeout: Duration,
    /// How long a connection is used for.
    #[serde(deserialize_with = "some_interval")]
    pub max_age: Option<Duration>,
    /// How long a database other than the first stays open after its last client.
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(5))]
    pub database_idle_timeout: Duration,
    /// Clients that may wait for one user's connections to one machine, over all threads.
    #[serde(deserialize_with = "count")]
    #[default(10_000)]
    pub max_waiting: u32,
    /// How long statements wait for a machine that has lost its primary.
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(15))]
    pub failover_wait: Duration,
    /// How far behind its primary a replica may be, and still serve reads.
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(1))]
    pub max_replica_lag: Duration,
}

#[derive(Clone, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [limits] section")]
pub struct Limits {
    #[serde(deserialize_with = "count")]
    #[default(20_000)]
    pub max_clients: usize,
    /// Besides the first.
    #[serde(deserialize_with = "count")]
    #[default(32)]
    pub max_open_databases: usize,
    /// Bytes of one protocol message, in either direction, and of one COPY row.
    #[serde(deserialize_with = "message_size")]
    #[default(256 * MIB)]
    pub max_message_size: usize,
    /// Levels of parentheses, brackets and CASE in one statement.
    #[serde(deserialize_with = "count")]
    #[default(500)]
    pub max_nesting_depth: usize,
    /// Bytes of prepared statements, portals and replayed settings that one client may hold.
    #[serde(deserialize_with = "size")]
    #[default(512 * MIB)]
    pub max_session_size: usize,
    /// Bytes of rows that the proxy may hold for one statement.
    #[serde(deserialize_with = "size")]
    #[default(256 * MIB)]
    pub max_gather_size: usize,
    /// The same, for all statements at once.
    #[serde(deserialize_with = "size")]
    #[default(1024 * MIB)]
    pub max_total_gather_size: usize,
    /// Bytes of notifications that may wait for one client.
    #[serde(deserialize_with = "size")]
    #[default(16 * MIB)]
    pub max_listener_queue: usize,
    /// Bytes of cached plans, over all threads.
    #[serde(deserialize_with = "size")]
    #[default(32 * MIB)]
    pub plan_cache_size: usize,
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(30))]
    pub login_timeout: Duration,
    /// How long a client may take over one message, or leave its replies unread.
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(600))]
    pub stall_timeout: Duration,
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(25))]
    pub drain_timeout: Duration,
}

#[derive(Clone, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [activity] section")]
pub struct Activity {
    /// Whether statements are counted by shape, shard and key, and timed for the metrics.
    #[default(true)]
    pub track: bool,
    /// How often the views are brought up to date.
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(5))]
    pub interval: Duration,
}

#[derive(Clone, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [log] section")]
pub struct Log {
    pub format: LogFormat,
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(1))]
    pub slow_statement: Duration,
    /// Whether a slow query is logged with its values.
    pub literals: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [moves] section")]
pub struct Moves {
    /// Bytes a second that one move copies; absent for no limit.
    #[serde(deserialize_with = "rate")]
    #[default(Some(8 * MIB))]
    pub rate: Option<usize>,
    /// Moves that one machine takes part in at a time.
    #[serde(deserialize_with = "count")]
    #[default(1)]
    pub per_machine: usize,
    /// Bytes of WAL that a move may keep on its source.
    #[serde(deserialize_with = "size")]
    #[default(8192 * MIB)]
    pub max_wal: usize,
    /// The longest that statements for the moving shards are held at a time.
    #[serde(deserialize_with = "interval")]
    #[default(Duration::from_secs(1))]
    pub max_hold: Duration,
}

#[derive(Clone, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [rebalance] section")]
pub struct Rebalance {
    /// How far from its due a machine's share may be before anything moves, as a part of that due.
    #[serde(deserialize_with = "share")]
    #[default(0.05)]
    pub threshold: f64,
    /// The part of a machine's capacity at which a proxy starts a rebalance by itself.
    #[serde(deserialize_with = "share")]
    pub start_at: Option<f64>,
}
