//! The right to create and drop databases, and to change the machines that they are on.
//!
//! None of that can be done in a transaction. So home's list says what has been begun, and whoever next has the turn
//! finishes or undoes it. The turn is a lock on every machine, held by the very connection that does the work there:
//! a process that was paused and has lost its turn can do nothing more.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_postgres::types::ToSql;
use tracing::warn;

use super::{Entry, State, config_of, drop, find, hold, list};
use crate::catalog::{CONTROL_LIMIT, Link, Machine, Members, Standing, install};
use crate::config::{Config, HOME};
use crate::error::{Error, Result};

const LOCK: &str = "1801812343, 102";
/// A copy may take any time. The machine ends the turn of a process that has stopped.
const SETTINGS: &str = "SET statement_timeout = 0; SET synchronous_commit = on; SET idle_session_timeout = '20s';
    SET idle_in_transaction_session_timeout = '20s'";
const HEARTBEAT: Duration = Duration::from_secs(4);

pub(super) struct Server {
    pub machine: Machine,
    pub link: Arc<Link>,
    /// Equal for two machines that are databases of one server.
    mark: String,
}

pub struct Turn {
    /// The first database's.
    pub(super) config: Config,
    pub(super) members: Members,
    /// Home first. Each server is here once, as it can have only one database of a name.
    pub(super) servers: Vec<Server>,
    /// Why a machine is not among them.
    absence: Option<Error>,
    heartbeats: JoinSet<()>,
}

async fn connect(machine: &Machine) -> Result<Server> {
    let link = machine.connect(CONTROL_LIMIT).await?;
    link.batch_execute(SETTINGS).await?;
    let mark = "SELECT concat(system_identifier, ' ', extract(epoch FROM pg_postmaster_start_time())) FROM pg_control_system()";
    let mark = link.query_one_scalar(mark, &[]).await?;
    link.close_at(None);
    Ok(Server { machine: machine.clone(), link: Arc::new(link), mark })
}

impl Turn {
    pub async fn take(first: &Config) -> Result<Self> {
        let (members, machines) = Members::open(first).await?;
        Self::begin(first, members, connect(&machines[HOME]).await?).await
    }

    /// Gives nothing if another process has it.
    pub async fn take_if_free(first: &Config) -> Result<Option<Self>> {
        let (members, machines) = Members::open(first).await?;
        let home = connect(&machines[HOME]).await?;
        match home.link.query_one_scalar(&format!("SELECT pg_try_advisory_lock({LOCK})"), &[]).await? {
            true => Self::begin(first, members, home).await.map(Some),
            false => Ok(None),
        }
    }

    async fn begin(first: &Config, members: Members, home: Server) -> Result<Self> {
        let mut turn =
            Self { config: first.clone(), members, servers: Vec::new(), absence: None, heartbeats: JoinSet::new() };
        turn.lock(home).await?;
        turn.reach_machines().await?;
        Ok(turn)
    }

    async fn lock(&mut self, server: Server) -> Result<()> {
        server.link.batch_execute(&format!("SELECT pg_advisory_lock({LOCK}); SET lock_timeout = '30s'")).await?;
        let link = Arc::clone(&server.link);
        self.heartbeats.spawn(async move {
            sleep(HEARTBEAT).await;
            while link.batch_execute("").await.is_ok() {
                sleep(HEARTBEAT).await;
            }
        });
        self.servers.push(server);
        Ok(())
    }

    /// Takes in the machines that it has yet to reach.
    pub async fn reach_machines(&mut self) -> Result<()> {
        let mut machines = self.members.list(self.home()).await?;
        machines.retain(|machine| machine.standing == Standing::Member && !self.covers(&machine.dialer.name));
        self.absence = None;
        for server in join_all(machines.iter().map(connect)).await {
            let outcome = match server {
                Ok(server) if self.servers.iter().any(|other| other.mark == server.mark) => continue,
                Ok(server) => self.lock(server).await,
                Err(error) => Err(error),
            };
            self.absence = self.absence.take().or(outcome.err());
        }
        Ok(())
    }

    /// Whether the other databases belong on this machine.
    pub fn covers(&self, machine: &str) -> bool {
        self.servers.iter().any(|server| server.machine.dialer.name == machine)
    }

    pub fn require_every_machine(&self) -> Result<()> {
        self.absence.clone().map_or(Ok(()), Err)
    }

    /// Fails if another process may have the turn.
    pub async fn confirm(&self) -> Result<()> {
        Ok(self.home().batch_execute("").await?)
    }

    pub(super) fn home(&self) -> &Link {
        &self.servers[HOME].link
    }

    pub(super) fn links(&self) -> impl Iterator<Item = &Link> {
        self.servers.iter().map(|server| &*server.link)
    }

    pub(super) async fn everywhere(&self, sql: &str) -> Result<()> {
        try_join_all(self.links().map(|link| link.batch_execute(sql))).await?;
        Ok(())
    }

    /// Changes home's list, and tells the proxies.
    pub(super) async fn record(&self, change: &str, values: &[&(dyn ToSql + Sync)]) -> Result<()> {
        self.home()
            .query(&format!("WITH changed AS ({change}) SELECT pg_notify('keyway_catalog', '')"), values)
            .await?;
        Ok(())
    }

    /// Connections to a database on every server. They are to the one that this turn knows by that name, since
    /// dropping it would end them.
    pub(super) async fn enter(&self, name: &str) -> Result<(Config, Vec<Link>)> {
        let config = config_of(&self.config, self.servers.iter().map(|server| &server.machine), name);
        let links = install::connect(&config).await?;
        self.confirm().await.map(|()| (config, links))
    }

    /// A database that exists, after what was left undone of it has been done.
    pub(super) async fn settled(&self, name: &str) -> Result<Option<Entry>> {
        match find(self.home(), name).await? {
            Some(entry) if !entry.is_settled() => self.conclude(&entry).await?,
            entry => return Ok(entry),
        }
        find(self.home(), name).await
    }

    /// Finishes or undoes all that has been begun, as far as the machines that are up allow.
    pub async fn settle(&self) -> Result<()> {
        let mut outcome = Ok(());
        for entry in list(self.home()).await?.iter().filter(|entry| !entry.is_settled()) {
            outcome = outcome.and(self.conclude(entry).await.inspect_err(|error| {
                warn!(
                    database = entry.name,
                    "cannot yet clean up after a CREATE or DROP DATABASE: {}",
                    error.message()
                );
            }));
        }
        outcome
    }

    async fn conclude(&self, entry: &Entry) -> Result<()> {
        match entry.state {
            State::Ready => hold::release(self, &entry.name).await,
            State::Creating | State::Dropping => drop::remove(self, entry).await,
        }
    }
}
