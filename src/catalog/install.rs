//! Setting up a new cluster.
//!
//! Home is written first and marked ready last. After a crash in between, the next start finds the
//! cluster's name and secret on home, knows the machines that carry them as its own, and goes on.

use tokio_postgres::Transaction;
use tracing::{info, warn};

use super::control::Link;
use super::members::Identity;
use super::migrations::{self, FORMAT};
use super::{INSTALL_LIMIT, preflight, routines, rules};
use crate::backend::Dialer;
use crate::config::{Config, HOME};
use crate::error::{Error, Result};
use crate::placement::{MachineId, ShardMap};

struct Founding<'a> {
    config: &'a Config,
    cluster: String,
    secret: Vec<u8>,
    map: ShardMap,
}

pub async fn new_cluster(config: &Config) -> Result<()> {
    found(config, &mut connect(config).await?, None, ShardMap::even(config.machines.len())?).await
}

/// To databases that need have no catalog.
pub async fn connect(config: &Config) -> Result<Vec<Link>> {
    let mut links = Vec::new();
    for machine in &config.machines {
        let dialer = Dialer::of_machine(&machine.name, &machine.address, config)?;
        links.push(Link::open(&dialer, &config.control, INSTALL_LIMIT).await?);
    }
    Ok(links)
}

/// With a `name`, it goes on only from a set-up that had that name.
pub async fn found(config: &Config, links: &mut [Link], name: Option<&str>, map: ShardMap) -> Result<()> {
    let home = links.first().ok_or_else(|| Error::internal("a cluster needs a machine"))?;
    let (cluster, secret) = match Identity::read(&config.machines[HOME].name, home).await? {
        Some(begun) => (begun.cluster, home.query_one("SELECT key FROM keyway.secret", &[]).await?.try_get(0)?),
        None => (format!("{:016x}", rand::random::<u64>()), rand::random::<[u8; 64]>().to_vec()),
    };
    let founding = Founding { config, cluster: name.map_or(cluster, str::to_owned), secret, map };
    founding.check(links).await?;

    for (machine, link) in links.iter_mut().enumerate() {
        let name = &config.machines[machine].name;
        // An earlier release may have begun the work.
        if Identity::read(name, link).await?.is_some() {
            migrations::upgrade(name, link).await?;
        }
        let transaction = link.transaction().await?;
        founding.enroll(machine, &transaction).await?;
        transaction.commit().await?;
    }
    rules::change_everywhere(links, &[], "UPDATE keyway.cluster SET ready = true").await?;
    info!(cluster = founding.cluster, machines = links.len(), "set up a new cluster");
    Ok(())
}

impl Founding<'_> {
    /// Nothing is written until every machine has passed.
    async fn check(&self, links: &[Link]) -> Result<()> {
        let (token, mut faults) = (rand::random(), preflight::Faults::default());
        for (machine, link) in self.config.machines.iter().zip(links) {
            faults.of_machine(&machine.name, link).await?;
        }
        faults.verdict()?;
        for (machine, link) in self.config.machines.iter().zip(links) {
            preflight::check_distinct(&machine.name, link, token).await?;
            match Identity::read(&machine.name, link).await? {
                Some(other) if other.cluster != self.cluster => return Err(other.mismatch(&machine.name)),
                _ => {}
            }
        }
        let locale = preflight::locale(&links[HOME]).await?;
        let tables = preflight::tables(&links[HOME]).await?;
        for (machine, link) in self.config.machines.iter().zip(links).skip(1) {
            preflight::check_locale(&machine.name, link, &locale).await?;
            preflight::check_no_rows(&machine.name, link).await?;
            let present = preflight::tables(link).await?;
            if let Some(table) = tables.iter().find(|table| !present.contains(table)) {
                warn!(machine = machine.name, table, "a machine lacks a table that home has; DDL on it will fail");
            }
        }
        Ok(())
    }

    async fn enroll(&self, machine: MachineId, transaction: &Transaction<'_>) -> Result<()> {
        let name = &self.config.machines[machine].name;
        transaction.batch_execute("SET LOCAL synchronous_commit = on").await?;
        if Identity::read(name, transaction.client()).await?.is_none() {
            migrations::create(transaction).await?;
            transaction.execute("INSERT INTO keyway.secret (key) VALUES ($1)", &[&self.secret]).await?;
        }
        // An earlier attempt may have had other machines, so what it wrote is replaced.
        transaction.batch_execute("DELETE FROM keyway.identity").await?;
        let (slot, slots) = (machine as i32, self.config.machines.len() as i32);
        let identity = "INSERT INTO keyway.identity
                            (format, cluster, machine_name, sequence_slot, sequence_slots, machine_id, is_home)
                        VALUES ($1, $2, $3, $4::int, $5, $4 + 1, $4 = 0)";
        transaction.execute(identity, &[&FORMAT, &self.cluster, name, &slot, &slots]).await?;
        routines::sync(transaction).await?;
        transaction.execute("SELECT keyway.own_shards($1)", &[&self.map.shards_of(machine).bitmap()]).await?;
        if machine == HOME { self.record_map(transaction).await } else { Ok(()) }
    }

    async fn record_map(&self, home: &Transaction<'_>) -> Result<()> {
        let reset = "TRUNCATE keyway.shard, keyway.sequence_share, keyway.machine, keyway.cluster RESTART IDENTITY;
                     INSERT INTO keyway.cluster (ready, epoch, revision) VALUES (false, 1, 0)";
        home.batch_execute(reset).await?;
        for (position, machine) in self.config.machines.iter().enumerate() {
            let entry = "INSERT INTO keyway.machine (name, address, is_home) VALUES ($1, $2, $3)";
            home.execute(entry, &[&machine.name, &machine.address.to_string(), &(position == HOME)]).await?;
        }
        let shares = "INSERT INTO keyway.sequence_share SELECT id - 1, count(*) OVER (), id FROM keyway.machine";
        home.batch_execute(shares).await?;
        let owners: Vec<i32> = self.map.owners().map(|owner| owner as i32 + 1).collect();
        let shards = "INSERT INTO keyway.shard SELECT n - 1, id FROM unnest($1::int[]) WITH ORDINALITY s (id, n)";
        home.execute(shards, &[&owners]).await?;
        Ok(())
    }
}
