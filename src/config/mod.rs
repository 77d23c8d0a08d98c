//! The settings of one proxy, as read from its TOML file.

mod access;
mod address;
mod control;
mod credentials;
mod file;
mod load;
mod reload;
mod sections;
#[cfg(test)]
mod tests;
mod value;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

pub use access::{Access, Applicant, Method};
pub use control::{CONTROL_USER, control_password};
pub use credentials::{Credentials, PassedKeys, ScramKeys, Secret};
pub use load::{DEFAULT_HTTP_LISTEN, MAX_MACHINES, default_threads};
pub use sections::{Activity, Limits, Log, LogFormat, Moves, Pool, Rebalance};
pub use value::{Rate, listen_address, parse_interval, parse_share};

/// Where home stands in a list of machines that the configuration or the catalog gives.
pub const HOME: usize = 0;

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub http_listen: HttpListen,
    /// Where to listen on a Unix socket as well, which is named for the port as Postgres's is.
    pub unix_socket_directory: Option<PathBuf>,
    /// Whether another proxy may listen on the same ports, to take over from this one.
    pub reuse_port: bool,
    /// The database name that clients connect to.
    pub database: String,
    /// False in the settings of another database, which are made from the file's.
    pub is_first: bool,
    /// For another database: the system and timeline of each machine's latest primary, as the first knows them.
    pub timelines: BTreeMap<String, (i64, i64)>,
    /// Worker threads. Each has its own share of every pool.
    pub threads: usize,
    /// Whether small writes are sent in batches, where the system allows it.
    pub io_uring: bool,
    /// Whether a worker polls for a moment after each write, instead of sleeping.
    pub busy_poll: bool,
    /// Whether keyed reads that are ready together may share one request.
    pub pipeline_reads: bool,
    pub auto_prepare: bool,
    /// The role that keeps the catalog and settles prepared transactions.
    pub control: Credentials,
    /// The first is home.
    pub machines: Vec<Machine>,
    pub users: Vec<User>,
    /// Set if the database's other roles may log in, to the settings that they get.
    pub database_user: Option<User>,
    pub access: Vec<Access>,
    pub tables: Vec<TableRule>,
    pub tls: Option<Tls>,
    pub pool: Pool,
    pub limits: Limits,
    pub moves: Moves,
    pub rebalance: Rebalance,
    pub activity: Activity,
    pub log: Log,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum HttpListen {
    /// On loopback, if the usual port is free.
    #[default]
    Default,
    At(SocketAddr),
    Off,
}

impl HttpListen {
    pub fn given(self) -> Option<SocketAddr> {
        if let Self::At(address) = self { Some(address) } else { None }
    }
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
    /// Trusted roots; for `verify-full`, the system's when absent.
    pub ssl_root_cert: Option<PathBuf>,
    /// The certificate that the proxy shows, and its key. Both or neither.
    pub ssl_cert: Option<PathBuf>,
    pub ssl_key: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    pub name: String,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Debug, PartialEq)]
pub struct User {
    pub name: String,
    /// Absent where the file says `trust = true`, and for a role that only the database knows.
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

impl Config {
    /// The user for a role that has logged in by the database's password, if that is allowed.
    pub fn user_of_role(&self, role: &Credentials) -> Option<User> {
        let is_listed = self.users.iter().any(|own| own.name == role.user);
        let usual = self.database_user.clone().filter(|_| role.keys.is_some() && !is_listed)?;
        Some(User { name: role.user.clone(), on_machines: role.clone(), ..usual })
    }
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
    /// The roots of clients' certificates.
    pub client_ca: Option<PathBuf>,
}
