//! Keeping each machine to its share of a sequence, apart from the client's transaction.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use tokio::time::sleep;

use super::{CONTROL_LIMIT, Catalog};
use crate::error::{Error, Result, code};
use crate::placement::{HOME, MachineSet};
use crate::sql::quote;

/// Other draws queue behind each try.
const BEGIN: &str = "BEGIN; SET LOCAL lock_timeout = '100ms'; SELECT keyway.commit_durably()";
const BETWEEN_TRIES: Duration = Duration::from_millis(50);

impl Catalog {
    /// `request` sets `keyway.interleaving` to their names.
    pub async fn interleave(&self, request: &str, patience: Duration) -> Result<()> {
        let began = Instant::now();
        loop {
            match self.try_interleaving(request).await {
                Ok(true) => return self.spread_schema().await,
                Ok(false) => self.refresh().await?,
                Err(error) if error.code() != code::LOCK_NOT_AVAILABLE => return Err(error),
                Err(_) if began.elapsed() < patience => sleep(BETWEEN_TRIES).await,
                Err(_) => {
                    let message =
                        "a sequence can't be shared between machines while an open transaction has drawn from it";
                    return Err(Error::new(code::LOCK_NOT_AVAILABLE, message).hint("Run the statement again."));
                }
            }
        }
    }

    /// After a `setval` whose statement has failed, home may stand on another machine's values.
    pub async fn realign_sequences(&self) {
        let realign = async || -> Result<()> {
            let align =
                "SET LOCAL lock_timeout = '1s'; SELECT keyway.align_sequences(NULL); DELETE FROM keyway.supplied";
            Ok(self.control(HOME).await?.batch_execute(align).await?)
        };
        if let Err(error) = realign().await {
            tracing::warn!("cannot return home to its share of a sequence: {}", error.message());
        }
    }

    /// Has home draw past these values.
    pub async fn skip_values(&self, sequence: &str, values: &RangeInclusive<i64>) {
        let (name, least, greatest) = (quote::literal(sequence), values.start(), values.end());
        let sql = format!(
            "SET LOCAL lock_timeout = '100ms'; \
             SELECT keyway.lift_sequence(s, CASE WHEN step > 0 THEN {greatest} ELSE {least} END) \
             FROM keyway.sequence s WHERE relation = to_regclass({name})"
        );
        let skip = async || -> Result<()> { Ok(self.control(HOME).await?.batch_execute(&sql).await?) };
        // While it is locked, the change has not been rolled back.
        if let Some(error) = skip().await.err().filter(|error| error.code() != code::LOCK_NOT_AVAILABLE) {
            tracing::warn!("cannot skip the values that a transaction drew: {}", error.message());
        }
    }

    /// Home commits last. Until it has, no proxy lets another machine draw, and the next to need one starts again.
    /// Gives false if the machines have changed.
    async fn try_interleaving(&self, request: &str) -> Result<bool> {
        let snapshot = self.snapshot();
        let home = snapshot.machines[HOME].connect(CONTROL_LIMIT).await?;
        home.batch_execute(&format!("{BEGIN}; SELECT keyway.lock_schema(); {request}")).await?;
        if home.query_one("SELECT keyway.members_epoch(false)", &[]).await?.try_get::<_, i64>(0)?
            > snapshot.moves.members_epoch
        {
            return Ok(false);
        }
        let orders: String = home.query_one("SELECT keyway.lead_sequences()::text", &[]).await?.try_get(0)?;
        let follow = async |machine: usize| -> Result<()> {
            let link = snapshot.machines[machine].connect(CONTROL_LIMIT).await?;
            link.batch_execute(BEGIN).await?;
            link.execute("SELECT keyway.follow_sequences($1::text::jsonb)", &[&orders]).await?;
            Ok(link.batch_execute("SELECT keyway.announce(); COMMIT").await?)
        };
        try_join_all(snapshot.map.machines().minus(MachineSet::only(HOME)).iter().map(follow)).await?;
        home.batch_execute("SELECT keyway.announce(); COMMIT").await?;
        Ok(true)
    }
}
