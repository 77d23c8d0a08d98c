//! Adding a machine to a running cluster.
//!
//! One transaction on home holds the lock that keeps DDL out, and its commit makes the newcomer a
//! member. Until then no proxy knows of the machine, so an attempt can end anywhere: the next one wipes
//! what it left. Only the halving of a share of the sequences touches the members, and that is safe alone.

pub mod dump;
mod fitness;
mod locks;
mod reference;
mod roles;
mod sequences;

use std::path::PathBuf;

use tokio_postgres::{Client, Transaction};
use tracing::info;

use self::fitness::Found;
pub use self::sequences::reclaim_share;
use crate::backend::Dialer;
use crate::catalog::migrations::{self, FORMAT};
use crate::catalog::{INSTALL_LIMIT, Link, Machine, Members, Standing, routines};
use crate::config::{Address, Config, HOME, MAX_MACHINES};
use crate::error::{Error, Result, code, field};
use crate::pause;
use crate::placement::SHARDS;
use crate::replication::publisher::slots;

/// How often an attempt may start over to let DDL pass.
const ATTEMPTS: usize = 5;

pub struct Request {
    pub name: String,
    pub address: Address,
    pub weight: f64,
    pub capacity: Option<i64>,
    /// Finds a `pg_dump` that can read this major version.
    pub find_pg_dump: fn(u32) -> Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Added,
    AlreadyMember,
}

/// To one database, whose settings are `without_newcomer`.
pub async fn add(config: &Config, request: &Request) -> Result<Outcome> {
    for _ in 1..ATTEMPTS {
        match attempt(config, request).await {
            Err(error) if error.code() == code::DEADLOCK => info!("starting over: {}", error.message()),
            outcome => return outcome,
        }
    }
    attempt(config, request).await
}

/// The settings may list the machine already. Their address would then win over the catalog's.
pub fn without_newcomer(config: &Config, Request { name, address, .. }: &Request) -> Result<Config> {
    let mut config = config.clone();
    if let Some(position) = config.machines.iter().position(|machine| machine.name == *name) {
        let listed = &config.machines[position].address;
        if !listed.overlaps(address) {
            let message = format!("the configuration already has a machine \"{name}\", at {listed}");
            return Err(Error::new(code::WRONG_STATE, message).hint(
                "Choose another name. If that machine was removed, delete it from every proxy's configuration.",
            ));
        }
        if position != HOME {
            config.machines.remove(position);
        }
    }
    Ok(config)
}

async fn attempt(config: &Config, request: &Request) -> Result<Outcome> {
    let (cluster, listed) = Members::inspect(config).await?;
    let dialer = Dialer::of_machine(&request.name, &request.address, config)?;
    if let Some(member) = listed.iter().find(|machine| machine.dialer.name == request.name) {
        fitness::check_is_member(config, &dialer, &cluster, member).await?;
        sequences::catch_up(&*listed[HOME].connect(INSTALL_LIMIT).await?, &*member.connect(INSTALL_LIMIT).await?)
            .await?;
        return Ok(Outcome::AlreadyMember);
    }

    let home = listed[HOME].connect(INSTALL_LIMIT).await?;
    migrations::require_same_release(&home).await?;
    locks::keep_ddl_out(&home).await?;
    // Under the lock, no machine comes or goes.
    let (_, mut machines) = Members::inspect(config).await?;
    check_room(&machines, &request.name)?;
    machines.retain(|machine| machine.standing == Standing::Member);
    let members = locks::connect_when_settled(&machines).await?;
    let pg_dump = dump::find(&home, request.find_pg_dump).await?;
    let (mut newcomer, found) = fitness::open(config, &dialer, &cluster, &home).await?;

    info!("copying the roles and the schema to machine {}", request.name);
    let script = dump::schema(&pg_dump, &machines[HOME].dialer, &config.control, true).await?;
    roles::copy(config, &home, &machines[HOME].dialer, &newcomer, &request.address.database)
        .await
        .map_err(|error| giving("the roles", error))?;
    roles::check_logins(config, &machines[HOME].dialer, &dialer).await?;
    let share = sequences::free_a_share(&home, &machines, &members).await?;

    // A new slot would wait for home's transaction if that had written, and the two shared a server.
    let id =
        members[HOME].query_one("SELECT nextval(pg_get_serial_sequence('keyway.machine', 'id'))::int", &[]).await?;
    // Read outside home's transaction, which would keep its locks on the sequences.
    let welcome = text(&members[HOME], "SELECT keyway.welcome()::text").await?;
    let transaction = newcomer.transaction().await?;
    let joining = Joining { request, cluster, id: id.try_get(0)?, share, home: &home, newcomer: transaction };
    joining.furnish(found, &script, &welcome).await.map_err(|error| giving("the schema", error))?;
    pause::at("join-furnished").await;
    info!("copying the reference tables");
    let copy = joining.newcomer.client();
    reference::copy(&home, copy).await.map_err(|error| giving("the reference tables", error))?;
    sequences::start_beyond(&members, copy).await?;
    let (cluster, id, share) = joining.commit().await?;
    enrol(request, &cluster, id, &share, &home, &newcomer).await?;
    sequences::catch_up(&home, &newcomer).await?;
    Ok(Outcome::Added)
}

fn check_room(machines: &[Machine], name: &str) -> Result<()> {
    if machines.iter().any(|machine| machine.dialer.name == name) {
        return Err(fitness::name_in_use(name));
    }
    if machines.len() >= MAX_MACHINES {
        let message = format!("a cluster has at most {MAX_MACHINES} machines");
        return Err(Error::new(code::LIMIT_EXCEEDED, message).hint("Drain and remove one first."));
    }
    Ok(())
}

fn giving(what: &str, error: Error) -> Error {
    let message = format!("cannot give the new machine {what}: {}", error.message());
    error.with(field::MESSAGE, message)
}

struct Joining<'a> {
    request: &'a Request,
    cluster: String,
    id: i32,
    share: sequences::Share,
    /// In the transaction that holds the locks.
    home: &'a Link,
    newcomer: Transaction<'a>,
}

impl Joining<'_> {
    /// Gives what `enrol` needs.
    async fn commit(self) -> Result<(String, i32, sequences::Share)> {
        self.newcomer.commit().await?;
        Ok((self.cluster, self.id, self.share))
    }

    /// Gives the newcomer the catalog and the schema.
    async fn furnish(&self, found: Found, script: &str, welcome: &str) -> Result<()> {
        let Self { request, cluster, id, share, home, newcomer } = self;
        // As a replica, it fires none of the user's event triggers.
        newcomer
            .batch_execute("SET LOCAL synchronous_commit = on; SET LOCAL session_replication_role = replica")
            .await?;
        if found == Found::Leftovers {
            roles::assume_superuser(newcomer.client()).await?;
            newcomer.batch_execute(concat!(include_str!("wipe.sql"), "RESET ROLE")).await?;
        }
        // The schema comes second, since its guards and the user's own objects call Keyway's functions.
        migrations::create(newcomer).await?;
        let secret: Vec<u8> = home.query_one("SELECT key FROM keyway.secret", &[]).await?.try_get(0)?;
        newcomer.execute("INSERT INTO keyway.secret (key) VALUES ($1)", &[&secret]).await?;
        let identity = "INSERT INTO keyway.identity
                            (format, cluster, machine_id, machine_name, is_home, sequence_slot, sequence_slots)
                        VALUES ($1, $2, $3, $4, false, $5, $6)";
        newcomer.execute(identity, &[&FORMAT, cluster, id, &request.name, &share.slot, &share.slots]).await?;
        routines::sync(newcomer).await?;
        newcomer.execute("SELECT keyway.own_shards($1)", &[&vec![0_u8; SHARDS / 8]]).await?;
        dump::restore(script, home, newcomer.client()).await?;
        newcomer.execute("SELECT keyway.settle_in($1::text::jsonb)", &[&welcome]).await?;
        Ok(())
    }
}

/// The newcomer has committed, so home never lists a machine that isn't whole.
async fn enrol(
    request: &Request,
    cluster: &str,
    id: i32,
    share: &sequences::Share,
    home: &Link,
    newcomer: &Link,
) -> Result<()> {
    let start = slots::extend_to(cluster, home, newcomer, id).await?;
    home.batch_execute(locks::SHORT_LEASH).await?;
    let entry = "INSERT INTO keyway.machine (id, name, address, is_home, weight, capacity, stream_start)
                 VALUES ($1, $2, $3, false, $4, $5, $6)";
    let address = request.address.to_string();
    home.execute(entry, &[&id, &request.name, &address, &request.weight, &request.capacity, &start]).await?;
    share.assign(home, id).await?;
    // This locks the row, so no proxy is evicted between here and the commit without the newcomer knowing.
    let announce = "UPDATE keyway.cluster SET epoch = epoch + 1, members_epoch = epoch + 1 RETURNING fence_epoch";
    let fence: i64 = home.query_one(announce, &[]).await?.try_get(0)?;
    newcomer
        .execute("WITH own AS (UPDATE keyway.epoch SET required = $1) SELECT keyway.commit_durably()", &[&fence])
        .await?;
    pause::at("join-committing").await;
    Ok(home.batch_execute("NOTIFY keyway_catalog; SET LOCAL synchronous_commit = on; COMMIT").await?)
}

async fn text(client: &Client, query: &str) -> Result<String> {
    Ok(client.query_one_scalar(query, &[]).await?)
}

/// The first column of each row.
async fn texts(client: &Client, query: &str) -> Result<Vec<String>> {
    Ok(client.query_scalar(query, &[]).await?)
}
