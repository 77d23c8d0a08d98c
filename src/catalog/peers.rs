//! Waiting for the other proxies to learn of a change to the schema.
//!
//! Each proxy puts the version that it has in the name of the connection on which it follows home. One
//! that is killed loses that connection, and so is not waited for.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_postgres::types::Type;
use tracing::warn;

use super::members::Standing;
use super::{Catalog, Snapshot};
use crate::error::Result;
use crate::placement::HOME;

const PATIENCE: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(20);

const BEHIND: &str = "SELECT application_name FROM pg_stat_activity, \
    regexp_match(application_name, '^keyway proxy ([0-9a-f]+) schema ([0-9]{1,18})$') AS part \
    WHERE datname = current_database() AND usename = session_user AND part[1] <> $1 AND part[2]::int8 < $2";

/// The version of the schema up to which the snapshot has every machine's types too.
fn whole_version(snapshot: &Snapshot) -> i64 {
    let others = snapshot.machines.iter().zip(&snapshot.types).skip(1);
    let members = others.filter(|(machine, _)| machine.standing == Standing::Member);
    members.filter_map(|(_, types)| types.schema_version).fold(snapshot.stamp.schema_version, i64::min)
}

impl Catalog {
    /// Names the connection after the schema that this proxy has now.
    pub(super) fn naming_sql(&self) -> String {
        format!("SET application_name = 'keyway proxy {} schema {}'", self.proxy, whole_version(&self.snapshot()))
    }

    /// After a change has committed. A proxy that stays silent isn't waited for again until it speaks.
    pub async fn spread_schema(&self) -> Result<()> {
        self.refresh().await?;
        let (wanted, deadline, mut pause) = (whole_version(&self.snapshot()), Instant::now() + PATIENCE, FIRST_PAUSE);
        loop {
            let home = self.control(HOME).await?;
            let rows = home.query_typed(BEHIND, &[(&self.proxy, Type::TEXT), (&wanted, Type::INT8)]).await?;
            let behind: Vec<String> = rows.iter().filter_map(|row| row.try_get(0).ok()).collect();
            if behind.iter().all(|name| self.silent.lock().contains(name)) {
                return Ok(());
            }
            if Instant::now() >= deadline {
                warn!(proxies = ?behind, "some proxies did not say that they have the new schema");
                *self.silent.lock() = behind;
                return Ok(());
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
}
