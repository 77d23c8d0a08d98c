//! Which databases a command works on.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::{ConfigFile, say};
use crate::backend::Target;
use crate::catalog::{CONTROL_LIMIT, Members, databases};
use crate::config::{CONTROL_USER, Config, HOME, Rate, control_password};
use crate::ops::moves::Mover;

#[derive(Args)]
pub struct Scope {
    #[command(flatten)]
    config: ConfigFile,
    /// Work on this database alone
    #[arg(long, value_name = "NAME", global = true)]
    database: Option<String>,
}

impl Scope {
    /// The database that was named, or else the first.
    pub async fn one(&self) -> Result<Config> {
        let first = self.config.load()?;
        let Some(name) = self.database.as_ref().filter(|name| !databases::is_first(&first, name)) else {
            return Ok(first);
        };
        let found = databases::others(&first).await?.into_iter().find(|other| other.database == *name);
        Ok(found.ok_or_else(|| databases::unknown(name))?)
    }

    /// The config file's proxy, with the control role's rights.
    pub async fn proxy(&self) -> Result<Target> {
        let (_, machines) = Members::inspect(&self.config.load()?).await?;
        let secret: Vec<u8> =
            machines[HOME].control(CONTROL_LIMIT).await?.query_one_scalar("SELECT key FROM keyway.secret", &[]).await?;
        Ok(Target::proxy_of(&self.one().await?, CONTROL_USER, Some(&control_password(&secret)))?)
    }

    /// For a command that sees to every database by itself.
    pub fn whole(&self) -> Result<Config> {
        ensure!(self.database.is_none(), "this command works on every database\nhint: Leave out --database.");
        Ok(self.config.load()?)
    }

    /// The database that was named, or else all in turn. One that is created after the first's turn takes after the first.
    pub async fn each(&self, has_headings: bool, mut work: impl AsyncFnMut(Config) -> Result<()>) -> Result<()> {
        let config = self.one().await?;
        work(config.clone()).await?;
        if self.database.is_none() {
            for other in databases::others(&config).await? {
                let name = other.database.clone();
                if has_headings {
                    say(&format!("\nIn database {name}:"))?;
                }
                work(other).await.with_context(|| format!("in database \"{name}\""))?;
            }
        }
        Ok(())
    }
}

pub async fn mover(mut config: Config, rate: Option<Rate>) -> Result<Arc<Mover>> {
    config.moves.rate = rate.map_or(config.moves.rate, |rate| rate.0);
    Ok(Mover::open(Arc::new(config)).await?)
}
