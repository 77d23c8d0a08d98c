//! A cluster that lasts for one piece of work, in a temporary folder.

use anyhow::{Context, Result, anyhow};
use futures::future::try_join_all;
use tracing::subscriber::{NoSubscriber, set_default};

use super::folder::{Folder, loopback};
use super::machine::Machine;
use super::postgres::Postgres;
use super::{Cluster, DATABASE, Options, check_free, url};
use crate::backend::Target;
use crate::config::{HttpListen, Secret};
use crate::server::Server;

/// The fewest on which something can span machines.
const MACHINES: u16 = 2;
/// Below those that systems give to outgoing connections.
const PORTS: std::ops::Range<u16> = 12_000..20_000;

/// Starts Postgres of this major version or a later one, runs `setup` on each machine, and gives `work` the proxy.
pub async fn with_scratch<T>(
    major: u32,
    setup: &str,
    work: impl AsyncFnOnce(&Target) -> crate::error::Result<T>,
) -> Result<T> {
    let postgres = Postgres::at_least(major)?;
    let _quiet = set_default(NoSubscriber::new());
    let place =
        tempfile::Builder::new().prefix("keyway-scratch-").tempdir().context("cannot make a temporary folder")?;
    let (folder, mut cluster) = (Folder::lock(place.path())?, Cluster::default());
    let whole = async {
        let is_free = |port: &u16| (0..=MACHINES).all(|n| check_free(loopback(port + n), "", "").is_ok());
        let port = (0..100).map(|_| rand::random_range(PORTS)).find(is_free).context("no ports are free")?;
        let options = Options { port: Some(port), ..Options::default() };
        cluster.machines = Machine::all(&folder, MACHINES, port, &postgres)?;
        let mut config = folder.save(folder.plan(&options, MACHINES)?, &options, MACHINES)?;
        config.http_listen = HttpListen::Off;
        let (user, secret) = (&config.control.user, config.control.password.as_ref());
        let password = secret.map(Secret::expose).unwrap_or_default();
        try_join_all(cluster.machines.iter().map(|machine| machine.start(user, password))).await?;
        cluster.proxy = Some(Server::start(config.clone()).await?);
        for machine in &cluster.machines {
            url(user, secret, machine.address(), DATABASE).parse::<Target>()?.open(&[]).await?.run(setup).await?;
        }
        Ok(work(&Target::of_config(&config)?).await?)
    };
    let outcome = tokio::select! {
        outcome = whole => outcome,
        Ok(()) = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    let stopped = cluster.stop().await;
    outcome.and_then(|outcome| stopped.map(|()| outcome))
}
