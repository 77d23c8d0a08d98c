//! `keyway machine`.

use anyhow::Result;
use bytesize::ByteSize;
use clap::{ArgGroup, Args, Subcommand};
use percent_encoding::percent_decode_str;
use serde_json::json;
use tracing::warn;
use url::Url;

use super::moves::complete;
use super::rebalance::Moving;
use super::scope::{Scope, mover};
use super::{Common, say, stop_signal};
use crate::config::{Address, Config, Credentials, Rate, Secret};
use crate::ops::join::{Outcome, Request};
use crate::ops::machines;
use crate::ops::moves::Mover;
use crate::ops::moves::balance::{self, Goal};

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Command {
    /// Show what the catalog has on each machine; only home need be up
    List,
    /// Check a server, and give it the roles, the schema and the reference tables; it starts with no shards
    Add {
        #[arg(value_parser = name)]
        name: String,
        /// postgres://host:port/database; the database is created if it doesn't exist
        url: String,
        /// Its share of the data, relative to the other machines'
        #[arg(long, value_name = "W", value_parser = weight, default_value = "1")]
        weight: f64,
        /// The room that it has, such as 500GiB, for rebalance.start_at
        #[arg(long, value_name = "SIZE", value_parser = capacity)]
        capacity: Option<Capacity>,
    },
    /// Move all shards off a machine, and give it no more
    Drain {
        name: String,
        #[command(flatten)]
        moving: Moving,
    },
    /// Move the catalog, the plain tables and their sequences to this machine
    Home {
        name: String,
        /// How fast it copies, such as 50MiB/s, or unlimited [default: the file's moves.rate]
        #[arg(long)]
        rate: Option<Rate>,
    },
    /// Forget a machine that has no shards
    Remove { name: String },
    /// Change a machine's weight, capacity or address, or end its draining or isolation
    #[command(group = ArgGroup::new("change").required(true).multiple(true))]
    Set {
        name: String,
        /// Its share of the data, relative to the other machines'
        #[arg(long, value_name = "W", value_parser = weight, group = "change")]
        weight: Option<f64>,
        /// The room that it has, such as 500GiB, or none
        #[arg(long, value_name = "SIZE", value_parser = capacity, group = "change")]
        capacity: Option<Capacity>,
        /// Where the same database is now: postgres://host:port/database
        #[arg(long, group = "change")]
        url: Option<String>,
        /// Let it take shards again
        #[arg(long, group = "change")]
        active: bool,
    },
}

/// In bytes; absent for none.
#[derive(Clone, Copy)]
struct Capacity(Option<i64>);

fn capacity(text: &str) -> Result<Capacity, &'static str> {
    let bytes =
        text.parse::<ByteSize>().ok().and_then(|size| i64::try_from(size.as_u64()).ok()).filter(|size| *size > 0);
    (bytes.is_some() || text == "none").then_some(Capacity(bytes)).ok_or("expected a size, such as 500GiB, or none")
}

fn weight(text: &str) -> Result<f64, &'static str> {
    let weight = text.parse().ok().filter(|weight| (0.001..=1e6).contains(weight));
    weight.ok_or("expected a number from 0.001 to 1000000; to empty a machine, drain it")
}

fn name(text: &str) -> Result<String, &'static str> {
    let is_valid = (1..=63).contains(&text.len()) && !text.contains(char::is_control) && !text.contains("://");
    is_valid.then(|| text.to_owned()).ok_or("expected a name of 1 to 63 bytes, and then the URL")
}

pub async fn run(Options { command, common }: Options) -> Result<()> {
    let report = |name: &str, state: &str, text: String| {
        say(&if common.json { json!({ "machine": name, "state": state }).to_string() } else { text })
    };
    match command {
        Command::List => Ok(crate::admin::machines::print(&common.scope.one().await?, common.json).await?),
        Command::Add { name, url, weight, capacity } => {
            let config = common.scope.whole()?;
            let (address, capacity) = (address(&url, &config.control)?, capacity.and_then(|capacity| capacity.0));
            let request = Request { name, address, weight, capacity, find_pg_dump: crate::tools::dev::find_pg_dump };
            let Request { name, address, .. } = &request;
            let added = format!("Added machine {name} at {address}. Give it shards with keyway rebalance.");
            match machines::add(&config, &request).await? {
                Outcome::Added => report(name, "added", added),
                Outcome::AlreadyMember => report(name, "present", format!("Machine {name} is already in the cluster.")),
            }
        }
        Command::Drain { name, moving } => {
            let drain = async |config: Config| {
                let mover = mover(config, moving.rate).await?;
                if lacks(&mover, &name).await? {
                    return Ok(());
                }
                balance::check_drainable(&mover, &name).await?;
                if !moving.dry_run {
                    balance::start_draining(&mover, &name).await?;
                }
                moving.run(&mover, Goal::Drain(&name), common.json).await
            };
            common.scope.each(!common.json, drain).await
        }
        Command::Home { name, rate } => {
            common.scope.whole()?;
            let change = async |config: Config| {
                let mover = mover(config, rate).await?;
                complete(&mover, &mover.record_home(&name).await?, common.json).await
            };
            common.scope.each(!common.json, change).await?;
            report(&name, "home", format!("Machine {name} is home."))
        }
        Command::Remove { name } => {
            machines::remove(&common.scope.whole()?, &name).await?;
            report(&name, "removed", format!("Removed machine {name}. Its database may be dropped."))
        }
        Command::Set { name, weight, capacity, url, active } => {
            if let Some(url) = url {
                let config = common.scope.whole()?;
                let address = address(&url, &config.control)?;
                machines::set_address(&config, &name, &address).await?;
                if weight.is_none() && capacity.is_none() && !active {
                    return report(
                        &name,
                        "moved",
                        format!("Machine {name} is now at {address}. Running proxies follow it."),
                    );
                }
            }
            let (capacity, mut first_state) = (capacity.map(|capacity| capacity.0), None);
            let adjust = async |config: Config| {
                let mover = mover(config, None).await?;
                if !lacks(&mover, &name).await? {
                    first_state.get_or_insert(balance::adjust(&mover, &name, weight, capacity, active).await?);
                }
                Ok(())
            };
            common.scope.each(false, adjust).await?;
            let text = format!("Changed machine {name}. keyway rebalance moves the data to match.");
            report(&name, &first_state.unwrap_or_default(), text)
        }
    }
}

pub async fn pause(scope: &Scope, name: Option<&str>, timeout: std::time::Duration) -> Result<()> {
    let pause = async |config: Config| {
        let mover = mover(config, None).await?;
        if name.is_none() || !lacks(&mover, name.unwrap_or_default()).await? {
            mover.pause(name, timeout).await?;
        }
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = scope.each(false, pause) => outcome,
        () = stop_signal()? => Err(anyhow::anyhow!("interrupted")),
    };
    if outcome.is_err() {
        let _ = resume(scope, name).await;
    }
    outcome.and_then(|()| say("Paused. Statements wait until keyway resume."))
}

pub async fn resume(scope: &Scope, name: Option<&str>) -> Result<()> {
    let resume = async |config: Config| {
        let mover = mover(config, None).await?;
        if name.is_none() || !lacks(&mover, name.unwrap_or_default()).await? {
            mover.resume(name).await?;
        }
        Ok(())
    };
    scope.each(false, resume).await
}

/// A database other than the first needn't be on every machine.
async fn lacks(mover: &Mover, name: &str) -> Result<bool> {
    Ok(!mover.config().is_first && mover.machines().await?.iter().all(|machine| machine.dialer.name != name))
}

/// Reads a URL without its user and password, which are never stored or shown.
fn address(text: &str, control: &Credentials) -> Result<Address> {
    let Ok(mut url) = Url::parse(text) else { return Ok(text.parse()?) };
    let (user, password) = (Some(control.user.as_str()), control.password.as_ref().map(Secret::expose));
    let differs = |given: &str, used: Option<&str>| {
        !given.is_empty() && used != Some(&percent_decode_str(given).decode_utf8_lossy())
    };
    let mut has_other_login = differs(url.username(), user) || differs(url.password().unwrap_or_default(), password);
    let mut options = Vec::new();
    for option in url.query().unwrap_or_default().split('&') {
        match option.split_once('=') {
            Some(("user", given)) => has_other_login |= differs(given, user),
            Some(("password", given)) => has_other_login |= differs(given, password),
            _ => options.push(option.to_owned()),
        }
    }
    url.set_query(Some(&options.join("&")));
    // These fail only for a URL with no host, which is refused next.
    let _ = (url.set_username(""), url.set_password(None));
    let address = url.as_str().parse()?;
    if has_other_login {
        warn!("the URL's user and password are not used: Keyway logs in to every machine with those of [control]");
    }
    Ok(address)
}
