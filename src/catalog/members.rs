//! The machines of the cluster: matching the catalog's list with the settings', and making sure
//! that an address leads to the machine that it should.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{FromSqlOwned, Type};
use tokio_postgres::{Client, Row};

use super::control::{Lease, Link, Pool};
use super::migrations::FORMAT;
use super::signpost;
use crate::backend::{Dialer, HomeMarks, Lineage};
use crate::config::{Address, Config, Credentials};
use crate::error::{Error, Result, code};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Member,
    /// It gets no more statements, but may have transactions to finish.
    Leaving,
    /// It only keeps the others' positions from changing.
    Gone,
}

#[derive(Clone)]
pub struct Machine {
    /// Stable for the life of the cluster, unlike a position in a snapshot.
    pub id: i32,
    pub dialer: Arc<Dialer>,
    pub standing: Standing,
    pub is_paused: bool,
    cluster: Arc<str>,
    credentials: Arc<Credentials>,
    pool: Pool,
    /// Shared by all the machines.
    home_marks: Arc<ArcSwap<HomeMarks>>,
}

impl Machine {
    /// A pooled connection as the control role, which is closed if it is kept beyond `limit`.
    pub async fn control(&self, limit: Duration) -> Result<Lease> {
        if self.standing == Standing::Gone {
            return Err(self.dialer.unreachable("it has been removed from the cluster"));
        }
        let lease = self.pool.lease(limit, self.connect(limit)).await;
        lease.unwrap_or_else(|| Err(self.dialer.unreachable(format!("no answer in {limit:?}"))))
    }

    /// A connection of one's own. Recovery trusts what a machine says, so each is checked first.
    pub async fn connect(&self, limit: Duration) -> Result<Link> {
        let link = Link::open(&self.dialer, &self.credentials, limit).await?;
        let name = &self.dialer.name;
        match Identity::read(name, &link).await? {
            Some(found) if *found.cluster == *self.cluster && found.machine_id == self.id => {
                self.check_home(&link, found.is_home).await.map(|()| link)
            }
            Some(found) => Err(found.mismatch(name)),
            None => Err(misconfigured(format!("the database given for machine \"{name}\" is not part of any cluster"))),
        }
    }

    pub fn home_marks(&self) -> Arc<HomeMarks> {
        self.home_marks.load_full()
    }

    /// It will serve whichever home comes next.
    pub async fn forget_home(&self) -> Result<()> {
        let link = Link::open(&self.dialer, &self.credentials, super::CONTROL_LIMIT).await?;
        match link.batch_execute("DELETE FROM keyway.known_home").await {
            Err(error) if error.code() != Some(&SqlState::UNDEFINED_TABLE) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Every machine is asked whether it agrees with what is known of home, and then home for its latest marks.
    pub(super) async fn check_home(&self, client: &Client, is_home: bool) -> Result<()> {
        let HomeMarks { marks, progress } = &*self.home_marks();
        let values = [(marks as _, Type::TEXT_ARRAY), (progress as _, Type::INT8)];
        if !once_upgraded(client.query_typed_one("SELECT keyway.serve_home($1, $2)", &values).await)?.unwrap_or(true) {
            return Err(self.dialer.serves_another_home());
        }
        if is_home {
            self.home_marks.store(Arc::new(read_marks(client, &self.dialer).await?));
        }
        Ok(())
    }
}

/// Has the other machines remember home's run, and how far its catalog has come. One that is down learns of it when it is next reached.
pub async fn share_home_marks(home: &Machine, machines: &[Machine]) {
    let check = async |machine: &Machine| {
        machine.check_home(&*machine.control(super::CONTROL_LIMIT).await?, machine.id == home.id).await
    };
    if check(home).await.is_ok() {
        join_all(machines.iter().filter(|machine| machine.id != home.id).map(check)).await;
    }
}

/// What a function of this release's catalog gave, unless the machine has yet to get that.
fn once_upgraded<T: FromSqlOwned>(row: Result<Row, tokio_postgres::Error>) -> Result<Option<T>> {
    match row {
        Err(error) if error.code() == Some(&SqlState::UNDEFINED_FUNCTION) => Ok(None),
        row => Ok(row?.try_get(0)?),
    }
}

pub async fn read_marks(home: &Client, dialer: &Dialer) -> Result<HomeMarks> {
    // A dump that is restored in the same server has other OIDs.
    let run = "SELECT concat_ws(' ', 'run', system_identifier, extract(epoch FROM pg_postmaster_start_time()), current_database(),
                                'keyway.cluster'::regclass::oid) FROM pg_control_system()";
    let routes = dialer.address.hosts.iter().map(|host| format!("at {host}/{}", dialer.address.database));
    let marks = routes.chain([home.query_typed_one(run, &[]).await?.try_get(0)?]).collect();
    let progress = once_upgraded(home.query_typed_one("SELECT keyway.home_progress()", &[]).await)?.unwrap_or(0);
    Ok(HomeMarks { marks, progress })
}

/// What a database says it is.
pub struct Identity {
    pub cluster: String,
    pub machine_id: i32,
    pub machine_name: String,
    pub is_home: bool,
}

impl Identity {
    pub async fn read(name: &str, client: &Client) -> Result<Option<Self>> {
        if !client.query_one("SELECT to_regclass('keyway.identity') IS NOT NULL", &[]).await?.try_get::<_, bool>(0)? {
            return Ok(None);
        }
        let row = client.query_one("SELECT * FROM keyway.identity", &[]).await?;
        let format: i32 = row.try_get("format")?;
        if format > FORMAT && row.try_get::<_, i32>("oldest_format")? > FORMAT {
            let message =
                format!("machine \"{name}\" has catalog format {format}, and this Keyway knows up to {FORMAT}");
            return Err(Error::new(code::WRONG_STATE, message).hint("Upgrade Keyway."));
        }
        Ok(Some(Self {
            cluster: row.try_get("cluster")?,
            machine_id: row.try_get("machine_id")?,
            machine_name: row.try_get("machine_name")?,
            is_home: row.try_get("is_home")?,
        }))
    }

    pub fn mismatch(&self, name: &str) -> Error {
        let Self { machine_name, cluster, .. } = self;
        misconfigured(format!(
            "the database given for machine \"{name}\" is machine \"{machine_name}\" of cluster {cluster}"
        ))
    }
}

pub(super) fn misconfigured(message: String) -> Error {
    Error::new(code::CONFIG_FILE, message).hint("Check the machines' names and URLs in the configuration.")
}

/// False too for an installation that was cut short.
pub(super) async fn is_installed(home: &Client) -> Result<bool> {
    let row = home.query_one("SELECT to_regclass('keyway.cluster') IS NOT NULL", &[]).await?;
    Ok(row.try_get(0)? && home.query_opt("SELECT FROM keyway.cluster WHERE NOT ready", &[]).await?.is_none())
}

/// Turns the catalog's rows into machines, keeping each one's pool from snapshot to snapshot.
pub struct Members {
    pub cluster: String,
    pub(super) config: Config,
    known: Mutex<Vec<Machine>>,
    home_marks: Arc<ArcSwap<HomeMarks>>,
    /// Those that the users log in to the machines as.
    pub(super) roles: Mutex<BTreeSet<String>>,
}

/// A row of `keyway.machine`.
#[derive(Clone, Deserialize)]
pub(super) struct Entry {
    pub id: i32,
    pub name: String,
    address: String,
    /// Those of its latest primary.
    system: Option<i64>,
    timeline: Option<i64>,
    #[serde(default)]
    state: String,
    #[serde(default)]
    is_home: bool,
    #[serde(default)]
    is_paused: bool,
    #[serde(default)]
    former_addresses: Vec<String>,
}

impl Entry {
    /// The settings' address wins, since proxies may reach one machine by different routes. One that it has left does not.
    pub fn address(&self, config: &Config) -> Result<Address> {
        let is_left = |given: &Address| {
            self.former_addresses
                .iter()
                .filter_map(|own| own.parse::<Address>().ok())
                .any(|own| own.is_same_place(given))
        };
        match config.machines.iter().find(|machine| machine.name == self.name && !is_left(&machine.address)) {
            Some(machine) => Ok(machine.address.clone()),
            None => self.address.parse().map_err(|cause| misconfigured(format!("machine \"{}\": {cause}", self.name))),
        }
    }
}

/// The entries as JSON. All proxies have the machines in this order, in which they take locks.
pub(super) const ENTRIES: &str = "SELECT json_agg(m ORDER BY id)::text FROM keyway.machine m";

impl Members {
    /// The cluster's name and machines, read without changing anything.
    pub async fn inspect(config: &Config) -> Result<(String, Vec<Machine>)> {
        Self::open(config).await.map(|(members, machines)| (members.cluster, machines))
    }

    pub async fn open(config: &Config) -> Result<(Self, Vec<Machine>)> {
        let (dialer, home) = signpost::find_home(config, super::CONTROL_LIMIT).await?;
        if !is_installed(&home).await? {
            let error = Error::new(code::WRONG_STATE, "the cluster has not been set up");
            return Err(error.hint("Run keyway serve once to set it up."));
        }
        let members = Self::read(config, &dialer, &home).await?;
        let machines = members.list(&home).await?;
        Ok((members, machines))
    }

    pub(super) async fn read(config: &Config, dialer: &Dialer, home: &Client) -> Result<Self> {
        let name = &dialer.name;
        let identity = Identity::read(name, home).await?.ok_or_else(|| Error::internal("the catalog is missing"))?;
        if identity.machine_name != *name {
            return Err(identity.mismatch(name));
        }
        if !identity.is_home {
            return Err(misconfigured(format!("machine \"{name}\" is listed first, but is not the cluster's home")));
        }
        let members = Self {
            cluster: identity.cluster,
            config: config.clone(),
            known: Mutex::default(),
            home_marks: Arc::new(ArcSwap::from_pointee(read_marks(home, dialer).await?)),
            roles: Mutex::new(super::roles_of(config)),
        };
        let listed = members.list(home).await?;
        let former = home.query_one("SELECT ARRAY(SELECT name FROM keyway.former_machine)", &[]).await?;
        let mut names: Vec<String> = former.try_get(0)?;
        names.extend(listed.iter().map(|machine| machine.dialer.name.clone()));
        // Another database has the first's list, which is ahead of its own while a machine is being added.
        match config.machines.iter().find(|wanted| config.is_first && !names.contains(&wanted.name)) {
            Some(stranger) => Err(misconfigured(format!("machine \"{}\" is not part of this cluster", stranger.name))
                .hint("Add it with keyway machine add, using a configuration that doesn't list it yet.")),
            None => Ok(members),
        }
    }

    /// Home first.
    pub async fn list(&self, home: &Client) -> Result<Vec<Machine>> {
        let entries: Option<String> = home.query_one_scalar(ENTRIES, &[]).await?;
        let moved = || Error::new(code::SERIALIZATION_FAILURE, "home has just moved").hint("Try again.");
        let entries: Vec<Entry> = super::parse(&entries.ok_or_else(moved)?)?;
        let home = entries.iter().find(|entry| entry.is_home).map(|entry| entry.id);
        let mut machines = self.resolve(entries)?;
        machines.retain(|machine| machine.standing != Standing::Gone);
        machines.sort_by_key(|machine| Some(machine.id) != home);
        Ok(machines)
    }

    pub(super) fn known(&self) -> Vec<Machine> {
        self.known.lock().clone()
    }

    /// The list only grows, because pools and open transactions know a machine by its position.
    pub(super) fn resolve(&self, entries: Vec<Entry>) -> Result<Vec<Machine>> {
        entries.iter().try_for_each(|entry| self.machine(entry).map(drop))?;
        let mut known = self.known.lock();
        for machine in known.iter_mut() {
            let entry = entries.iter().find(|entry| entry.id == machine.id);
            machine.is_paused = entry.is_some_and(|entry| entry.is_paused);
            machine.standing = match entry {
                Some(entry) if entry.state == "leaving" => Standing::Leaving,
                Some(_) => Standing::Member,
                None => Standing::Gone,
            };
        }
        Ok(known.clone())
    }

    /// The one that is known, unless it has a new address.
    pub(super) fn machine(&self, entry: &Entry) -> Result<Machine> {
        let (address, mut known) = (entry.address(&self.config)?, self.known.lock());
        let place = known.iter().position(|machine| machine.id == entry.id).unwrap_or(known.len());
        if known.get(place).is_none_or(|machine| machine.dialer.address != address) {
            let machine = Machine {
                id: entry.id,
                dialer: Dialer::of_machine(&entry.name, &address, &self.config)?,
                standing: Standing::Member,
                is_paused: entry.is_paused,
                cluster: self.cluster.as_str().into(),
                credentials: Arc::new(self.config.control.clone()),
                pool: Pool::new(),
                home_marks: Arc::clone(&self.home_marks),
            };
            match known.get_mut(place) {
                Some(former) => std::mem::replace(former, machine).dialer.abandon(),
                None => known.push(machine),
            }
        }
        if let (Some(system), Some(timeline)) = (entry.system, entry.timeline) {
            known[place].dialer.learn(Lineage { system, timeline });
        }
        Ok(known[place].clone())
    }
}
