//! The file as it is written. A value that is checked against others keeps its place in the text.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;

use super::value::{self, Name, SecretSource};
use super::{Access, Activity, HttpListen, Limits, Log, Moves, Pool, Rebalance};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    #[serde(deserialize_with = "value::listen")]
    pub listen: Option<SocketAddr>,
    #[serde(deserialize_with = "value::http_listen")]
    pub http_listen: HttpListen,
    pub unix_socket_directory: Option<Spanned<PathBuf>>,
    pub reuse_port: bool,
    pub database_logins: bool,
    pub database: Option<Name>,
    pub threads: Option<Spanned<NonZeroU32>>,
    pub io_uring: Option<bool>,
    pub busy_poll: Option<bool>,
    pub pipeline_reads: Option<bool>,
    pub auto_prepare: Option<bool>,
    pub control: Option<Control>,
    pub machines: Vec<Machine>,
    pub users: Vec<User>,
    pub access: Vec<Spanned<Access>>,
    pub tables: Vec<TableSection>,
    pub tls: Option<Tls>,
    pub pool: Pool,
    pub limits: Limits,
    pub moves: Moves,
    pub rebalance: Rebalance,
    pub activity: Activity,
    pub log: Log,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [control] section")]
pub struct Control {
    pub user: Name,
    pub password: Option<Spanned<SecretSource>>,
    pub password_command: Option<Spanned<String>>,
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
    pub machine_password_command: Option<Spanned<String>>,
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
    pub client_ca: Option<Spanned<PathBuf>>,
}
