//! `keyway status`. It changes nothing and needs no proxy.

use serde::Serialize;

use super::grid;
use super::overview::{HotKey, Move, Overview, Proxy};
use super::without_home::Remainder;
use crate::backend::Dialer;
use crate::catalog::databases::{self, State};
use crate::catalog::{CONTROL_LIMIT, Members};
use crate::config::{Config, HOME};
use crate::error::{Result, code};

/// A key with less of the requests than this is not worth a line.
const NOTABLE_SHARE: f64 = 0.01;

#[derive(Serialize)]
struct Status<'a> {
    #[serde(flatten)]
    overview: &'a Overview,
    other_databases: Vec<String>,
}

/// Returns whether every machine is up and no move is stuck.
pub async fn print(config: &Config, json: bool) -> Result<bool> {
    let (cluster, machines) = match Members::inspect(config).await {
        Err(error) if error.code() == code::CANNOT_CONNECT => {
            let dialers = config.machines.iter().map(|own| Dialer::of_machine(&own.name, &own.address, config));
            let remainder = Remainder::gather(&error, &dialers.collect::<Result<Vec<_>>>()?, &config.control).await;
            super::print(&remainder, json, |own| grid(Remainder::HEADS, own.rows()).unwrap_or_default())?;
            return Err(error);
        }
        found => found?,
    };
    let overview = Overview::gather(&cluster, &machines).await?;
    let others = databases::list(&*machines[HOME].control(CONTROL_LIMIT).await?).await?;
    let other_databases = others.into_iter().filter(|own| own.state == State::Ready).map(|own| own.name).collect();
    super::print(&Status { overview: &overview, other_databases }, json, render)?;
    Ok(overview.machines.iter().all(|machine| machine.own.error.is_none())
        && overview.moves.iter().all(|own| own.stuck.is_none()))
}

fn render(Status { overview: status, other_databases }: &Status<'_>) -> String {
    let machines = status.machines.iter().map(|machine| {
        let [version, size, rows] = machine.own.cells();
        [
            machine.label(),
            machine.own.state.to_owned(),
            version,
            machine.shards.to_string(),
            size,
            rows,
            machine.requests(),
            machine.own.address.clone(),
        ]
    });
    let hosts = status.machines.iter().flat_map(|machine| {
        machine.own.hosts.iter().map(|own| [own.host.clone(), machine.name.clone(), own.role.clone()])
    });
    let tables = status.tables.iter().map(|table| {
        [
            format!("{}.{}{}", table.schema, table.name, if table.present { "" } else { " (not created)" }),
            table.kind.clone(),
            table.key.clone().unwrap_or_default(),
        ]
    });
    let shards = (status.hot_shards.iter())
        .map(|own| [own.shard.to_string(), own.machine.clone(), format!("{:.1}", own.requests_per_second)]);
    let keys = status.hot_keys.iter().filter(|key| key.share >= Some(NOTABLE_SHARE) && key.requests_per_second >= 1.0);
    let in_doubt = (status.in_doubt.iter())
        .map(|prepared| [prepared.name.clone(), prepared.machine.clone(), format!("{:.1} s", prepared.age_seconds)]);

    let mut sections = vec![format!("Database {}, map epoch {}", status.cluster, status.epoch)];
    sections
        .extend(grid(["MACHINE", "STATE", "POSTGRES", "SHARDS", "SIZE", "ROWS", "REQUESTS/S", "ADDRESS"], machines));
    sections.extend(status.machines.iter().filter_map(|machine| machine.own.error.clone()));
    sections.extend(grid(["HOST", "MACHINE", "ROLE"], hosts));
    sections.push(grid(Proxy::HEADS, status.proxies.iter().map(Proxy::cells)).unwrap_or("No proxy is running.".into()));
    sections.push(grid(["TABLE", "KIND", "KEY"], tables).unwrap_or("No tables.".into()));
    sections.extend(grid(Move::HEADS, status.moves.iter().map(Move::cells)));
    sections.extend(
        status.moves.iter().filter_map(|own| Some(format!("Move {} is stuck: {}", own.id, own.stuck.as_ref()?))),
    );
    sections.extend(grid(["HOT SHARD", "MACHINE", "REQUESTS/S"], shards));
    sections.extend(grid(HotKey::HEADS, keys.take(5).map(HotKey::cells)));
    sections.push(grid(["IN DOUBT", "MACHINE", "AGE"], in_doubt).unwrap_or("No transactions in doubt.".into()));
    sections.extend(grid(["OTHER DATABASE"], other_databases.iter().map(|name| [name.clone()])));
    sections.join("\n\n")
}
