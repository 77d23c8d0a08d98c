//! `keyway machine list`.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::catalog::{CONTROL_LIMIT, Members};
use crate::config::{Config, HOME};
use crate::error::Result;

#[derive(Serialize, Deserialize)]
struct Listed {
    name: String,
    home: bool,
    state: String,
    #[serde(default, rename(deserialize = "is_paused"))]
    paused: bool,
    shards: u32,
    weight: f64,
    capacity: Option<u64>,
    url: String,
}

#[derive(Serialize)]
struct List {
    machines: Vec<Listed>,
}

pub async fn print(config: &Config, json: bool) -> Result<()> {
    let sql = "SELECT json_agg(own ORDER BY home DESC, id)::text FROM (
                   SELECT *, is_home AS home, address AS url, (SELECT count(*) FROM keyway.shard WHERE machine_id = m.id) AS shards
                   FROM keyway.machine m) own";
    let (_, members) = Members::inspect(config).await?;
    let row = members[HOME].control(CONTROL_LIMIT).await?.query_typed_one(sql, &[]).await?;
    let mut machines: Vec<Listed> = serde_json::from_str(row.try_get(0)?)?;
    for machine in &mut machines {
        // The config file's address wins over the stored one.
        let used = members.iter().find(|own| own.dialer.name == machine.name);
        used.inspect(|own| machine.url = own.dialer.address.to_string());
    }
    super::print(&List { machines }, json, render)
}

fn render(list: &List) -> String {
    let rows = list.machines.iter().map(|own| {
        [
            format!("{}{}", own.name, if own.home { " (home)" } else { "" }),
            format!("{}{}", own.state, if own.paused { ", paused" } else { "" }),
            own.shards.to_string(),
            own.weight.to_string(),
            own.capacity.map(|bytes| ByteSize(bytes).to_string()).unwrap_or_default(),
            own.url.clone(),
        ]
    });
    super::grid(["Machine", "State", "Shards", "Weight", "Capacity", "URL"], rows).unwrap_or_default()
}
