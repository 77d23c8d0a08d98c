//! The file as it is written. A value that is checked against others keeps its place in the text.

use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;

use super::value::{Interval, Listen, ListenOrOff, Name, Rate, SecretSource, Share, Size};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub listen: Option<Listen>,
    pub http_listen: Option<ListenOrOff>,
    pub database: Option<Name>,
    pub threads: Option<Spanned<NonZeroU32>>,
    pub io_uring: Option<bool>,
    pub busy_poll: Option<bool>,
    pub pipeline_reads: Option<bool>,
    pub control: Option<Control>,
    #[serde(default)]
    pub machines: Vec<Machine>,
    #[serde(default)]
    pub users: Vec<User>,
    #[serde(default)]
    pub tables: Vec<TableSection>,
    pub tls: Option<Tls>,
    #[serde(default)]
    pub pool: Pool,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub moves: Moves,
    #[serde(default)]
    pub rebalance: Rebalance,
    #[serde(default)]
    pub activity: Activity,
    #[serde(default)]
    pub log: Log,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [control] section")]
pub struct Control {
    pub user: Name,
    pub password: Option<Spanned<SecretSource>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[machines]] section")]
pub struct Machine {
    pub name: Spanned<Name>,
    pub url: Spanned<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[users]] section")]
pub struct User {
    pub name: Spanned<Name>,
    pub password: Option<Spanned<SecretSource>>,
    #[serde(default)]
    pub trust: bool,
    #[serde(default)]
    pub admin: bool,
    pub machine_user: Option<Name>,
    pub machine_password: Option<Spanned<SecretSource>>,
    pub pool_size: Option<NonZeroU32>,
    #[serde(default)]
    pub pool_mode: super::PoolMode,
    pub fan_out: Option<bool>,
    pub consistent_reads: Option<bool>,
    #[serde(default)]
    pub replica_reads: bool,
    pub max_rate: Option<NonZeroU32>,
    pub max_concurrency: Option<NonZeroU32>,
    pub max_key_rate: Option<NonZeroU32>,
    pub max_key_concurrency: Option<NonZeroU32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[tables]] section")]
pub struct TableSection {
    pub name: Spanned<String>,
    pub key: Option<Name>,
    #[serde(default)]
    pub reference: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [tls] section")]
pub struct Tls {
    pub certificate: Spanned<PathBuf>,
    pub key: Spanned<PathBuf>,
    #[serde(default)]
    pub require: bool,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [pool] section")]
pub struct Pool {
    pub size: Option<NonZeroU32>,
    pub single_machine_share: Option<Share>,
    pub wait_timeout: Option<Interval>,
    pub connect_timeout: Option<Interval>,
    pub idle_timeout: Option<Interval>,
    pub max_waiting: Option<NonZeroU32>,
    pub failover_wait: Option<Interval>,
    pub max_replica_lag: Option<Interval>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [limits] section")]
pub struct Limits {
    pub max_clients: Option<NonZeroU32>,
    pub max_message_size: Option<Spanned<Size>>,
    pub max_nesting_depth: Option<NonZeroU32>,
    pub max_session_size: Option<Size>,
    pub max_gather_size: Option<Size>,
    pub max_total_gather_size: Option<Size>,
    pub max_listener_queue: Option<Size>,
    pub plan_cache_size: Option<Size>,
    pub login_timeout: Option<Interval>,
    pub stall_timeout: Option<Interval>,
    pub drain_timeout: Option<Interval>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [moves] section")]
pub struct Moves {
    pub rate: Option<Rate>,
    pub per_machine: Option<NonZeroU32>,
    pub max_wal: Option<Size>,
    pub max_hold: Option<Interval>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [rebalance] section")]
pub struct Rebalance {
    pub threshold: Option<Share>,
    pub start_at: Option<Share>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [activity] section")]
pub struct Activity {
    pub track: Option<bool>,
    pub interval: Option<Interval>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [log] section")]
pub struct Log {
    pub format: super::LogFormat,
    pub slow_statement: Option<Interval>,
    pub literals: bool,
}
