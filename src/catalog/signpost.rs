//! Finding home, which may have moved since the configuration was written, or since this process last looked.
//!
//! Once it has, every machine has a *signpost* that leads there, perhaps by way of a former home.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use super::members::{Entry, misconfigured};
use super::{CONTROL_LIMIT, Identity, Link, Machine, Members, Standing};
use crate::backend::Dialer;
use crate::config::{Config, MAX_MACHINES};
use crate::error::{Error, Result};

/// For a machine that is only asked the way.
const ASKING_LIMIT: Duration = Duration::from_secs(2);

struct Signpost {
    epoch: i64,
    home: Entry,
    /// As JSON, with all that the new home must be given, if this is the machine that resigned.
    handover: Option<(String, String)>,
}

impl Signpost {
    async fn read(client: &Client) -> Result<Option<Self>> {
        let row = match client.query_typed_opt("SELECT epoch, home::text, estate::text FROM keyway.signpost", &[]).await
        {
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => None,
            row => row?,
        };
        let Some(row) = row else { return Ok(None) };
        let (home, estate): (String, Option<String>) = (row.try_get(1)?, row.try_get(2)?);
        Ok(Some(Self { epoch: row.try_get(0)?, home: super::parse(&home)?, handover: estate.map(|own| (home, own)) }))
    }

    /// The process that moved home may have been killed between the old home's part and the new one's.
    async fn complete(&self, heir: &Client) -> Result<()> {
        if let Some((entry, estate)) = &self.handover {
            heir.execute(
                "SELECT keyway.take_over($1, $2::text::jsonb, $3::text::jsonb)",
                &[&self.epoch, entry, estate],
            )
            .await?;
        }
        Ok(())
    }
}

/// Gives the machine at which the signposts end, and whether that is home.
async fn follow(config: &Config, mut dialer: Arc<Dialer>, limit: Duration) -> Result<(Arc<Dialer>, Link, bool)> {
    let mut link = Link::open(&dialer, &config.control, limit).await?;
    let Some(mut identity) = Identity::read(&dialer.name, &link).await? else { return Ok((dialer, link, false)) };
    for _ in 0..MAX_MACHINES {
        if identity.is_home || identity.machine_name != dialer.name {
            break;
        }
        let Some(signpost) = Signpost::read(&link).await? else { break };
        dialer = Dialer::of_machine(&signpost.home.name, &signpost.home.address(config)?, config)?;
        link = Link::open(&dialer, &config.control, limit).await?;
        match Identity::read(&dialer.name, &link).await? {
            Some(found) if found.cluster == identity.cluster => signpost.complete(&link).await?,
            _ => {
                return Err(misconfigured(format!(
                    "the database given for machine \"{}\" is not this cluster's",
                    dialer.name
                )));
            }
        }
        identity = Identity::read(&dialer.name, &link).await?.unwrap_or(identity);
    }
    Ok((dialer, link, identity.is_home))
}

/// Where no machine leads to a home, gives the first, which may be that of a new cluster.
pub(super) async fn find_home(config: &Config, limit: Duration) -> Result<(Arc<Dialer>, Link)> {
    let mut dialers = config.machines.iter().map(|machine| Dialer::of_machine(&machine.name, &machine.address, config));
    let first =
        follow(config, dialers.next().ok_or_else(|| misconfigured("no machine is configured".into()))??, limit).await;
    if !first.as_ref().is_ok_and(|(.., is_home)| *is_home) {
        let ask = async |dialer: Result<Arc<Dialer>>| {
            timeout(ASKING_LIMIT, follow(config, dialer.ok()?, limit)).await.ok()?.ok()
        };
        for (dialer, link, is_home) in join_all(dialers.map(ask)).await.into_iter().flatten() {
            // In a cluster whose home has never moved, the first is still meant to be it.
            if is_home && (!config.is_first || Signpost::read(&link).await?.is_some()) {
                return Ok((dialer, link));
            }
        }
    }
    first.map(|(dialer, link, _)| (dialer, link))
}

impl Members {
    /// For a process whose `home` has failed it. Gives the machine that the latest signpost names, if that is elsewhere.
    pub async fn next_home(&self, home: &Machine) -> Result<Option<Machine>> {
        let read = async |machine: &Machine| Signpost::read(&*machine.control(ASKING_LIMIT).await.ok()?).await.ok()?;
        let signpost = match home.control(ASKING_LIMIT).await {
            Ok(client) => Signpost::read(&client).await?,
            Err(_) => {
                let others: Vec<Machine> = self
                    .known()
                    .into_iter()
                    .filter(|own| own.id != home.id && own.standing != Standing::Gone)
                    .collect();
                join_all(others.iter().map(read)).await.into_iter().flatten().max_by_key(|own| own.epoch)
            }
        };
        let Some(signpost) = signpost else { return Ok(None) };
        let next = self.machine(&signpost.home)?;
        if Arc::ptr_eq(&next.dialer, &home.dialer) {
            return Ok(None);
        }
        let client = next.control(CONTROL_LIMIT).await?;
        signpost.complete(&client).await?;
        // It may have resigned in its turn.
        if !client.query_one_scalar::<bool, _>("SELECT keyway.at_home()", &[]).await? {
            drop(client);
            return Box::pin(self.next_home(&next)).await;
        }
        next.check_home(&client, true).await.map(|()| Some(next))
    }
}

/// Has these machines lead to home as it is now.
pub async fn post_signs(home: &Machine, machines: &[Machine]) -> Result<()> {
    let sign = "SELECT epoch, keyway.entry_of(m)::text FROM keyway.cluster, keyway.machine m WHERE is_home";
    let sign = home.control(CONTROL_LIMIT).await?.query_one(sign, &[]).await?;
    let (epoch, entry): (i64, String) = (sign.try_get(0)?, sign.try_get(1)?);
    let post = async |machine: &Machine| {
        let client = machine.control(CONTROL_LIMIT).await?;
        Ok::<_, Error>(
            client.execute("SELECT keyway.post_sign($1, $2::text::jsonb)", &[&epoch, &entry]).await.map(drop)?,
        )
    };
    join_all(machines.iter().map(post)).await.into_iter().collect()
}
