//! The other proxies: waiting for them to learn of a change to the schema, and cutting off those that are silent.
//!
//! Each proxy puts the version that it has in the name of the connection on which it follows home. A silent one is
//! *evicted* on home and then *fenced* on the machines: they end its connections, and admit new ones only under an
//! epoch that tells the proxy of its eviction.

use std::time::Duration;

use futures::TryFutureExt;
use futures::future::join_all;
use tokio::time::{Instant, sleep};
use tokio_postgres::types::Type;
use tracing::warn;

use super::members::Machine;
use super::{Catalog, Snapshot};
use crate::error::Result;

/// For a proxy that has lost its connection to home, and tries again each second.
const PATIENCE_IF_GONE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(20);
const FENCE_LIMIT: Duration = Duration::from_secs(5);

/// Each with whether it follows home at all.
const BEHIND: &str = "SELECT name, max(part[2]::int8) IS NOT NULL FROM keyway.proxy LEFT JOIN (pg_stat_activity \
    CROSS JOIN regexp_match(application_name, '^keyway proxy ([0-9a-f]+) schema ([0-9]{1,18})$') AS part) \
    ON datname = current_database() AND part[1] = name \
    AND usename IN (SELECT rolname FROM pg_roles WHERE rolsuper OR rolname = session_user) \
    WHERE name <> $1 GROUP BY name HAVING (max(part[2]::int8) >= $2) IS NOT TRUE";

/// The version of the schema up to which the snapshot has every machine's types too.
fn whole_version(snapshot: &Snapshot) -> i64 {
    snapshot.type_versions().filter_map(|(_, version)| version).fold(snapshot.stamp.schema_version, i64::min)
}

/// Names the connection after the schema that this proxy has now.
pub(super) fn naming_sql(catalog: &Catalog) -> String {
    format!("SET application_name = 'keyway proxy {} schema {}'", catalog.proxy, whole_version(&catalog.snapshot()))
}

/// After a change has committed. Once this returns, no proxy can reach a machine with an older schema.
pub async fn spread_schema(catalog: &Catalog) -> Result<()> {
    let began = Instant::now();
    catalog.refresh().await?;
    // The others read the same schema, perhaps on a slower computer.
    let (wanted, reading_time, mut pause) = (whole_version(&catalog.snapshot()), 4 * began.elapsed(), FIRST_PAUSE);
    loop {
        let home = catalog.home().await?;
        let rows = home.query_typed(BEHIND, &[(&catalog.proxy, Type::TEXT), (&wanted, Type::INT8)]).await?;
        if rows.is_empty() {
            return Ok(());
        }
        let is_any_following = rows.iter().any(|row| row.try_get(1).unwrap_or(true));
        if began.elapsed() >= if is_any_following { PATIENCE + reading_time } else { PATIENCE_IF_GONE } {
            drop(home);
            return cut_off(catalog, rows.iter().filter_map(|row| row.try_get(0).ok()).collect()).await;
        }
        // They heard of it when home committed, which is before the other machines did.
        if pause == FIRST_PAUSE {
            home.batch_execute("SET LOCAL synchronous_commit = off; NOTIFY keyway_catalog").await?;
        }
        drop(home);
        sleep(pause).await;
        pause = MAX_PAUSE.min(pause * 2);
    }
}

async fn cut_off(catalog: &Catalog, proxies: Vec<String>) -> Result<()> {
    warn!(?proxies, "cutting off proxies that did not say that they have the new schema");
    let home = catalog.home().await?;
    home.query("SELECT keyway.evict_proxies($1), keyway.commit_durably()", &[&proxies]).await?;
    let row =
        home.query_one("SELECT fence_epoch, ARRAY(SELECT name FROM keyway.proxy) FROM keyway.cluster", &[]).await?;
    let (epoch, live): (i64, Vec<String>) = (row.try_get(0)?, row.try_get(1)?);
    drop(home);
    // No later DDL will wait for them, so a machine gets a second chance.
    let insist = async |machine| fence(machine, epoch, &live).or_else(|_| fence(machine, epoch, &live)).await;
    join_all(catalog.snapshot().present().map(insist)).await.into_iter().collect()
}

/// Has the machine require the epoch, and end the older connections of all but the `live` proxies.
pub async fn fence(machine: &Machine, epoch: i64, live: &[String]) -> Result<()> {
    let client = machine.control(FENCE_LIMIT).await?;
    // Admission share-locks this row, so a connection is either refused, or listed by the next query.
    let require =
        "WITH raised AS (UPDATE keyway.epoch SET required = $1 WHERE required < $1) SELECT keyway.commit_durably()";
    client.query(require, &[&epoch]).await?;
    while client.query_one("SELECT keyway.end_evicted($1) > 0", &[&live]).await?.try_get(0)? {
        sleep(FIRST_PAUSE).await;
    }
    Ok(())
}
