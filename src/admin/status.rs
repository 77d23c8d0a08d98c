//! `keyway status`: the cluster as its machines report it. It changes nothing and needs no proxy.

use std::time::Duration;

use futures::future::join_all;
use serde::Serialize;

use super::grid;
use crate::catalog::{Machine, Members};
use crate::config::Config;
use crate::error::Result;
use crate::placement::HOME;
use crate::txn::recovery;

const LIMIT: Duration = Duration::from_secs(10);

#[derive(Serialize)]
struct Status {
    cluster: String,
    epoch: i64,
    machines: Vec<MachineStatus>,
    tables: Vec<TableStatus>,
    in_doubt: Vec<InDoubt>,
}

#[derive(Serialize)]
struct MachineStatus {
    name: String,
    address: String,
    home: bool,
    state: &'static str,
    shards: i32,
    version: Option<String>,
    size_bytes: Option<i64>,
    error: Option<String>,
}

#[derive(Serialize)]
struct TableStatus {
    schema: String,
    name: String,
    kind: String,
    key: Option<String>,
    /// False for a rule whose table doesn't exist.
    present: bool,
}

#[derive(Serialize)]
struct InDoubt {
    machine: String,
    name: String,
    age_seconds: f64,
}

/// Returns whether every machine is up.
pub async fn print(config: &Config, json: bool) -> Result<bool> {
    let status = gather(config).await?;
    super::print(&status, json, Status::render)?;
    Ok(status.machines.iter().all(|machine| machine.error.is_none()))
}

async fn gather(config: &Config) -> Result<Status> {
    let (cluster, machines) = Members::inspect(config).await?;
    let reports = join_all(machines.iter().map(|machine| report(&cluster, machine))).await;
    let home = machines[HOME].control(LIMIT).await?;
    let epoch = home.query_one("SELECT epoch FROM keyway.cluster", &[]).await?.try_get(0)?;
    let mut status = Status { cluster, epoch, machines: Vec::new(), tables: Vec::new(), in_doubt: Vec::new() };

    for (machine, report) in machines.iter().zip(reports) {
        let row = home.query_one("SELECT home, shards FROM keyway.machines WHERE id = $1", &[&machine.id]).await?;
        let (state, version, size_bytes, error) = match report {
            Ok((version, size, in_doubt)) => {
                status.in_doubt.extend(in_doubt);
                ("up", Some(version), Some(size), None)
            }
            Err(error) => ("down", None, None, Some(error.message().to_owned())),
        };
        let (name, address) = (machine.dialer.name.clone(), machine.dialer.address.to_string());
        let (home, shards) = (row.try_get(0)?, row.try_get(1)?);
        status.machines.push(MachineStatus { name, address, home, state, shards, version, size_bytes, error });
    }
    for row in home.query("SELECT schema, name, kind, key, present FROM keyway.tables ORDER BY 1, 2", &[]).await? {
        status.tables.push(TableStatus {
            schema: row.try_get(0)?,
            name: row.try_get(1)?,
            kind: row.try_get(2)?,
            key: row.try_get(3)?,
            present: row.try_get(4)?,
        });
    }
    Ok(status)
}

/// A machine's version of Postgres, its size and its prepared transactions.
async fn report(cluster: &str, machine: &Machine) -> Result<(String, i64, Vec<InDoubt>)> {
    let query = "SELECT split_part(current_setting('server_version'), ' ', 1), pg_database_size(current_database())";
    let row = machine.control(LIMIT).await?.query_one(query, &[]).await?;
    let in_doubt = recovery::in_doubt(cluster, machine).await?.into_iter().map(|prepared| InDoubt {
        machine: machine.dialer.name.clone(),
        name: prepared.name,
        age_seconds: prepared.age.as_secs_f64(),
    });
    Ok((row.try_get(0)?, row.try_get(1)?, in_doubt.collect()))
}

impl Status {
    fn render(&self) -> String {
        let machines = self.machines.iter().map(|machine| {
            [
                format!("{}{}", machine.name, if machine.home { " (home)" } else { "" }),
                machine.state.to_owned(),
                machine.version.clone().unwrap_or_default(),
                machine.shards.to_string(),
                machine.size_bytes.map(|bytes| format!("{} MiB", bytes >> 20)).unwrap_or_default(),
                machine.address.clone(),
            ]
        });
        let tables = self.tables.iter().map(|table| {
            [
                format!("{}.{}{}", table.schema, table.name, if table.present { "" } else { " (not created)" }),
                table.kind.clone(),
                table.key.clone().unwrap_or_default(),
            ]
        });
        let in_doubt = (self.in_doubt.iter()).map(|prepared| {
            [prepared.name.clone(), prepared.machine.clone(), format!("{:.1} s", prepared.age_seconds)]
        });

        let mut sections = vec![format!("Cluster {}, map epoch {}", self.cluster, self.epoch)];
        sections.extend(grid(["MACHINE", "STATE", "POSTGRES", "SHARDS", "SIZE", "ADDRESS"], machines));
        sections.extend(self.machines.iter().filter_map(|machine| machine.error.clone()));
        sections.push(grid(["TABLE", "KIND", "KEY"], tables).unwrap_or_else(|| "No tables.".into()));
        sections
            .push(grid(["IN DOUBT", "MACHINE", "AGE"], in_doubt).unwrap_or_else(|| "No transactions in doubt.".into()));
        sections.join("\n\n")
    }
}
