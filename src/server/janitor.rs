//! Looking after the databases that are not open, through the first one's connections.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;
use tokio_postgres::types::Type;
use tracing::debug;

use super::keeper::Shared;
use crate::catalog::Machine;
use crate::catalog::databases::{self, Entry, State, Turn};
use crate::error::Result;
use crate::txn::recovery;

const POLL: Duration = Duration::from_secs(1);
const LOOK_LIMIT: Duration = Duration::from_secs(3);

/// Never returns.
pub async fn run(shared: &Shared) {
    // Apart, since a machine that hangs during a DROP must not hold up recovery.
    tokio::join!(repeat(shared, settle), repeat(shared, recover));
}

async fn repeat(shared: &Shared, chore: impl AsyncFn(&Shared, &[Entry]) -> Result<()>) {
    loop {
        sleep(POLL).await;
        let round = async {
            let entries = databases::list(&*shared.first.catalog.home().await?).await?;
            chore(shared, &entries).await
        };
        if let Err(error) = round.await {
            debug!("cannot look after the other databases: {}", error.message());
        }
    }
}

/// Cleans up after a CREATE or DROP whose proxy is gone.
async fn settle(shared: &Shared, entries: &[Entry]) -> Result<()> {
    if !entries.iter().all(Entry::is_settled) {
        let first = shared.first.config.borrow().clone();
        if let Some(turn) = Turn::take_if_free(&first).await? {
            turn.settle().await?;
        }
    }
    Ok(())
}

/// Settles the commits in doubt that no open database's recovery would find.
async fn recover(shared: &Shared, entries: &[Entry]) -> Result<()> {
    let ready: Vec<&str> = entries.iter().filter(|own| own.state == State::Ready).map(|own| &*own.name).collect();
    if ready.is_empty() {
        return Ok(());
    }
    let in_doubt = async |machine: &Machine| -> Result<Vec<String>> {
        let query = "SELECT database::text FROM pg_prepared_xacts
                     WHERE database = ANY ($1) AND starts_with(gid, 'keyway:') AND prepared < now() - make_interval(secs => $2)";
        let values = [(&ready as _, Type::TEXT_ARRAY), (&recovery::GRACE.as_secs_f64() as _, Type::FLOAT8)];
        let rows = machine.control(LOOK_LIMIT).await?.query_typed(query, &values).await?;
        let name = machine.dialer.name.clone();
        metrics::gauge!("keyway_in_doubt_transactions", "machine" => name, "databases" => "other")
            .set(rows.len() as f64);
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    };
    let snapshot = shared.first.catalog.snapshot();
    let mut names: Vec<String> =
        join_all(snapshot.present().map(in_doubt)).await.into_iter().flatten().flatten().collect();
    names.sort_unstable();
    names.dedup();
    names.retain(|name| shared.open.borrow().iter().all(|open| open.database.config.borrow().database != *name));
    for name in names {
        recovery::sweep_once(&shared.config_of(&name)).await;
    }
    Ok(())
}
