//! Keeping each machine to its share of a sequence, apart from the client's transaction.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use tokio::time::sleep;

use super::{CONTROL_LIMIT, Catalog};
use crate::error::{Error, Result, code};
use crate::placement::MachineSet;

/// Other draws queue behind each try.
const BEGIN: &str = "BEGIN; SET LOCAL lock_timeout = '100ms'; SELECT keyway.commit_durably()";
const BETWEEN_TRIES: Duration = Duration::from_millis(50);

/// `names` is an array in SQL.
pub async fn interleave(catalog: &Catalog, names: &str, patience: Duration) -> Result<()> {
    let began = Instant::now();
    loop {
        match try_interleaving(catalog, names).await {
            Ok(true) => return super::spread_schema(catalog).await,
            Ok(false) => catalog.refresh().await?,
            Err(error) if error.code() != code::LOCK_NOT_AVAILABLE => return Err(error),
            Err(_) if began.elapsed() < patience => sleep(BETWEEN_TRIES).await,
            Err(_) => {
                let message = "a sequence can't be shared between machines while an open transaction has drawn from it";
                return Err(Error::new(code::LOCK_NOT_AVAILABLE, message).hint("Run the statement again."));
            }
        }
    }
}

/// After a `setval` whose statement has failed, home may stand on another machine's values.
pub async fn realign(catalog: &Catalog) {
    let attempt = async || -> Result<()> {
        let align = "SET LOCAL lock_timeout = '1s'; SELECT keyway.align_sequences(NULL); DELETE FROM keyway.supplied";
        Ok(catalog.home().await?.batch_execute(align).await?)
    };
    if let Err(error) = attempt().await {
        tracing::warn!("cannot return home to its share of a sequence: {}", error.message());
    }
}

/// Home commits last. Until it has, no proxy lets another machine draw, and the next to need one starts again.
/// Gives false if the machines have changed.
async fn try_interleaving(catalog: &Catalog, names: &str) -> Result<bool> {
    let snapshot = catalog.snapshot();
    let home = snapshot.home().connect(CONTROL_LIMIT).await?;
    let request = format!("SELECT keyway.lock_schema(), set_config('keyway.interleaving', {names}::text, true)");
    home.batch_execute(&format!("{BEGIN}; {request}")).await?;
    if home.query_one("SELECT keyway.members_epoch(false)", &[]).await?.try_get::<_, i64>(0)?
        > snapshot.moves.members_epoch
    {
        return Ok(false);
    }
    let orders: String =
        home.query_one("SELECT keyway.lead_sequences(keyway.every_relation())::text", &[]).await?.try_get(0)?;
    let follow = async |machine: usize| -> Result<()> {
        let link = snapshot.machines[machine].connect(CONTROL_LIMIT).await?;
        link.batch_execute(BEGIN).await?;
        link.execute("SELECT keyway.follow_sequences($1::text::jsonb)", &[&orders]).await?;
        Ok(link.batch_execute("SELECT keyway.announce(); COMMIT").await?)
    };
    try_join_all(snapshot.map.machines().minus(MachineSet::only(snapshot.map.home)).iter().map(follow)).await?;
    home.batch_execute("SELECT keyway.announce(); COMMIT").await?;
    Ok(true)
}
