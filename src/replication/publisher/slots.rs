//! The cluster's replication slots. Each is a row on home, and a slot on every machine.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_postgres::{Client, Row};

use super::journal::Cut;
use crate::catalog::{CONTROL_LIMIT, Catalog, Machine, Standing, is_outage};
use crate::error::{Error, Result, code};

pub const UNDEFINED: &str = "42704";
/// A consumer's connections to the machines take a moment to end.
pub(super) const IN_USE_LIMIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(50);
/// Several times as long as consumers take to say how far they are.
const CONSUMERS_LIMIT: Duration = Duration::from_secs(45);
/// On RDS a role stands in for the attribute. Elsewhere anyone who may create roles could make one of that name.
const MAY_REPLICATE: &str = "SELECT rolreplication OR rolsuper OR pg_has_role(oid, to_regrole('rds_replication'), 'USAGE') IS TRUE
    AND (SELECT NOT (rolreplication OR rolsuper) FROM pg_roles WHERE rolname = session_user) FROM pg_roles WHERE rolname = $1";

pub struct Slot {
    pub name: String,
    pub id: String,
    /// Absent while it is being made.
    pub confirmed: Option<u64>,
}

fn prefix(cluster: &str) -> String {
    format!("keyway_slot_{cluster}_")
}

pub async fn all(home: &Client) -> Result<Vec<Slot>> {
    // A machine has no rows before it becomes home, nor after.
    home.batch_execute("SELECT keyway.require_home()").await?;
    let rows = home.query_typed("SELECT name::text, id, confirmed FROM keyway.slot ORDER BY name", &[]).await?;
    home.batch_execute("SELECT keyway.require_home()").await?;
    let read = |row: &Row| {
        let confirmed = row.try_get::<_, Option<i64>>(2)?.map(i64::unsigned_abs);
        Ok(Slot { name: row.try_get(0)?, id: row.try_get(1)?, confirmed })
    };
    rows.iter().map(read).collect()
}

pub async fn require_right(catalog: &Catalog, role: &str) -> Result<()> {
    match catalog.home().await?.query_opt_scalar(MAY_REPLICATE, &[&role]).await? {
        Some(true) => Ok(()),
        _ => Err(Error::new(code::NO_PRIVILEGE, "permission denied to use replication")
            .hint("The role needs the REPLICATION attribute.")),
    }
}

impl Slot {
    /// Names are shared by all databases of a server.
    pub fn name_on(&self, cluster: &str, machine: i32) -> String {
        format!("{}{}_{machine}", prefix(cluster), self.id)
    }

    pub async fn find(catalog: &Catalog, name: &str) -> Result<Self> {
        let found = all(&*catalog.home().await?).await?.into_iter().find(|slot| slot.name == name);
        found.ok_or_else(|| Error::new(UNDEFINED, format!("replication slot \"{name}\" does not exist")))
    }

    /// Takes the name. It is of use once `beginning::begin` has been called, and must otherwise be dropped.
    pub async fn reserve(catalog: &Catalog, name: &str) -> Result<Self> {
        let id = format!("{:016x}", rand::random::<u64>());
        let insert =
            "INSERT INTO keyway.slot SELECT $1::text, $2 WHERE keyway.require_home() IS NULL ON CONFLICT DO NOTHING";
        match catalog.home().await?.execute(insert, &[&name, &id]).await? {
            0 => Err(Error::new("42710", format!("replication slot \"{name}\" already exists"))),
            _ => Ok(Self { name: name.to_owned(), id, confirmed: None }),
        }
    }

    /// It fails with `OBJECT_IN_USE` while a consumer has it. Home's goes first, so nothing has changed then.
    pub async fn remove(&self, catalog: &Catalog) -> Result<()> {
        // One that is being made must never be finished. `sweep` drops the parts that are busy now.
        if self.forget(catalog, "confirmed IS NULL").await? {
            return self.drop_parts(catalog).await.or(Ok(()));
        }
        let began = Instant::now();
        loop {
            match self.drop_parts(catalog).await {
                Err(error) if error.code() == code::OBJECT_IN_USE && began.elapsed() < IN_USE_LIMIT => {
                    sleep(POLL).await
                }
                Err(error) => return Err(error),
                Ok(()) => return self.forget(catalog, "true").await.map(drop),
            }
        }
    }

    async fn forget(&self, catalog: &Catalog, condition: &str) -> Result<bool> {
        let home = catalog.home().await?;
        let count =
            home.execute(&format!("DELETE FROM keyway.slot WHERE id = $1 AND {condition}"), &[&self.id]).await?;
        home.batch_execute("SELECT keyway.require_home()").await?;
        Ok(count > 0)
    }

    async fn drop_parts(&self, catalog: &Catalog) -> Result<()> {
        for machine in catalog.snapshot().home_first() {
            let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1";
            let dropping = async {
                Ok::<_, Error>(
                    machine
                        .control(CONTROL_LIMIT)
                        .await?
                        .execute(drop, &[&self.name_on(&catalog.cluster, machine.id)])
                        .await?,
                )
            };
            match dropping.await {
                Err(error) if error.code() == code::OBJECT_IN_USE => return Err(self.in_use()),
                Err(error) if machine.standing == Standing::Leaving && is_outage(&error) => continue,
                outcome => outcome?,
            };
        }
        Ok(())
    }

    pub fn in_use(&self) -> Error {
        Error::new(code::OBJECT_IN_USE, format!("replication slot \"{}\" is active", self.name))
    }
}

pub(super) async fn log_position(machine: &Machine) -> Result<u64> {
    Ok(machine
        .control(CONTROL_LIMIT)
        .await?
        .query_one_scalar::<i64, _>("SELECT keyway.log_position()", &[])
        .await?
        .unsigned_abs())
}

/// The bytes of a machine's log that the slowest slot has yet to confirm.
pub(super) async fn backlog(cluster: &str, machine: &Client) -> Result<u64> {
    let query =
        "SELECT greatest(pg_current_wal_insert_lsn() - min(confirmed_flush_lsn), 0)::int8 FROM pg_replication_slots
                 WHERE starts_with(slot_name, $1) AND wal_status <> 'lost'";
    Ok(machine.query_one_scalar::<i64, _>(query, &[&prefix(cluster)]).await?.unsigned_abs())
}

/// Gives a machine that is about to join its part of each slot. Gives the position at which they begin.
pub async fn extend_to(cluster: &str, home: &Client, newcomer: &Client, id: i32) -> Result<i64> {
    drop_all(cluster, newcomer).await?;
    for slot in all(home).await?.iter().filter(|slot| slot.confirmed.is_some()) {
        newcomer.execute("SELECT keyway.create_slot($1)", &[&slot.name_on(cluster, id)]).await?;
    }
    Ok(newcomer.query_one_scalar("SELECT keyway.log_position()", &[]).await?)
}

/// Drops a machine's parts of slots that are gone, as when one was dropped while the machine joined. They would keep its log for ever.
pub(super) async fn sweep(catalog: &Catalog, machine: &Machine) -> Result<()> {
    let own = "FROM pg_replication_slots WHERE database = current_database() AND NOT active";
    let list = format!("SELECT slot_name::text {own} AND starts_with(slot_name, $1)");
    // A slot has its row before any part, so the parts are listed first.
    let mut parts: Vec<String> =
        machine.control(CONTROL_LIMIT).await?.query_scalar(&list, &[&prefix(&catalog.cluster)]).await?;
    if !parts.is_empty() {
        let slots = all(&*catalog.home().await?).await?;
        parts.retain(|part| slots.iter().all(|slot| slot.name_on(&catalog.cluster, machine.id) != *part));
        let drop = format!("SELECT pg_drop_replication_slot(slot_name) {own} AND slot_name = ANY ($1::text[])");
        machine.control(CONTROL_LIMIT).await?.execute(&drop, &[&parts]).await?;
    }
    Ok(())
}

/// On a machine that is not in the cluster.
pub async fn drop_all(cluster: &str, machine: &Client) -> Result<()> {
    let own = "FROM pg_replication_slots WHERE database = current_database() AND starts_with(slot_name, $1)";
    for call in ["pg_terminate_backend(active_pid, 5000)", "pg_drop_replication_slot(slot_name)"] {
        machine.execute(&format!("SELECT {call} {own}"), &[&prefix(cluster)]).await?;
    }
    Ok(())
}

/// Until no consumer needs anything more of a machine that takes no more statements.
pub async fn await_consumers(home: &Machine, leaver: &Machine) -> Result<()> {
    let (start, mut end) = (Instant::now(), None);
    loop {
        let client = home.control(CONTROL_LIMIT).await?;
        let mut behind = None;
        for Slot { name, confirmed, .. } in all(&client).await? {
            let Some(confirmed) = confirmed else { continue };
            let hint = "Let its consumer catch up, or drop the slot, and run this again.";
            let needed = match end {
                Some(end) => end,
                None => *end.insert(
                    log_position(leaver)
                        .await
                        .map_err(|error| error.hint(format!("Slot \"{name}\" needs it. {hint}")))?,
                ),
            };
            if Cut::at(&client, confirmed).await?.is_none_or(|cut| cut.on(leaver.id) < needed) {
                behind = Some(
                    Error::new(
                        code::WRONG_STATE,
                        format!("replication slot \"{name}\" has yet to get the machine's last changes"),
                    )
                    .hint(hint),
                );
            }
        }
        match behind {
            Some(error) if start.elapsed() > CONSUMERS_LIMIT => return Err(error),
            Some(_) => sleep(POLL).await,
            None => return Ok(()),
        }
    }
}
