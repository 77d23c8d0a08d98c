//! `keyway dev`: real Postgres servers on this computer, with the proxy in front of them.

mod account;
mod folder;
mod install;
mod machine;
mod postgres;
mod sample;
mod scratch;

use std::io::{self, IsTerminal, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::signal::unix::{SignalKind, signal};

use self::folder::Folder;
use self::machine::Machine;
use self::postgres::Postgres;
pub use self::postgres::find_pg_dump;
pub use self::scratch::with_scratch;
use crate::catalog::{Members, is_outage};
use crate::config::{Address, Config, HOME, MAX_MACHINES, Secret};
use crate::error::code;
use crate::server::Server;

const DATABASE: &str = "keyway";
const SUPERUSER: &str = "postgres";
const DEFAULT_MACHINES: u16 = 4;
/// How many servers are created or started at once.
const AT_ONCE: usize = 8;
/// Whoever presses Ctrl-C doesn't want to wait for a forgotten psql.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);

#[derive(clap::Args, Default)]
pub struct Options {
    /// How many Postgres servers to run [default: 4, or as many as DIR has]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<u16>::new().range(1..=MAX_MACHINES as u64))]
    machines: Option<u16>,
    /// The proxy's port; the servers take the next N [default: 6432, or as last time]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// The port for the dashboard, metrics and health [default: 9432, or a free one]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    http_port: Option<u16>,
    /// Where the data, the servers' logs and keyway.toml are kept
    #[arg(long, default_value = ".keyway")]
    dir: PathBuf,
    /// The password of a new cluster's user `postgres` [default: random]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    password: Option<String>,
    /// Run only the Postgres servers
    #[arg(long)]
    no_proxy: bool,
    /// Create a small shop to try queries on
    #[arg(long, conflicts_with = "no_proxy")]
    sample: bool,
}

/// What has to be stopped, however far starting got.
#[derive(Default)]
struct Cluster {
    machines: Vec<Machine>,
    proxy: Option<Server>,
}

pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    let folder = Folder::lock(&options.dir)?;
    let mut cluster = Cluster::default();
    let (mut hangups, has_terminal) = (signal(SignalKind::hangup())?, io::stdout().is_terminal());
    let outcome = tokio::select! {
        outcome = async {
            cluster.start(&options, &folder).await?;
            // Without a terminal, a hang-up means to reload, as for `keyway serve`. With one, it has been closed.
            while hangups.recv().await.is_some() && !has_terminal {
                if let Some(proxy) = &cluster.proxy {
                    proxy.reload(Config::load(&folder.config_path())).await;
                }
            }
            Ok(())
        } => outcome,
        () = stop => Ok(()),
    };
    outcome.and(cluster.stop().await)
}

impl Cluster {
    async fn stop(self) -> Result<()> {
        // The proxy goes first, so that it can finish its commits.
        if let Some(proxy) = self.proxy {
            proxy.stop(tokio::time::sleep(DRAIN_LIMIT)).await;
        }
        join_all(self.machines.iter().map(Machine::stop)).await.into_iter().collect()
    }

    async fn start(&mut self, options: &Options, folder: &Folder) -> Result<()> {
        let count = folder.machine_count(options.machines)?;
        let plan = folder.plan(options, count)?;
        let postgres = Postgres::find_or_install(folder.postgres_version()).await?;
        self.machines = Machine::all(folder, count, plan.listen.port(), &postgres)?;

        // We hold the folder's lock, so a server that is running in it was left by an earlier run.
        join_all(self.machines.iter().map(Machine::stop)).await.into_iter().collect::<Result<()>>()?;
        if !options.no_proxy {
            check_free(plan.listen, "the proxy", "--port")?;
        }
        for machine in &self.machines {
            check_free(machine.address(), &format!("machine {}", machine.name), "--port")?;
        }
        let last_port = plan.last_port;
        let config = folder.save(plan, options, count)?;

        let password = config.control.password.as_ref().map(Secret::expose).unwrap_or_default();
        let starts = stream::iter(&self.machines).map(|machine| machine.start(&config.control.user, password));
        starts.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        if last_port != config.listen.port() {
            follow_ports(&config, last_port, count).await?;
        }
        if !options.no_proxy {
            self.proxy = Some(Server::start(config.clone()).await?);
        }
        if options.sample {
            sample::load(&proxy_url(&config)?).await.context("cannot create the sample shop")?;
        }
        let greeting = self.greeting(&config, folder, options.sample)?;
        // A closed stdout is no reason to stop the cluster.
        io::stdout().write_all(greeting.as_bytes()).ok();
        Ok(())
    }

    fn greeting(&self, config: &Config, folder: &Folder, sample: bool) -> Result<String> {
        let mut lines = Vec::new();
        if self.proxy.is_some() {
            lines.push(format!("Keyway is ready. Connect with:\n\n    psql {}\n", proxy_url(config)?));
            if let Some(address) = config.http_listen.given() {
                lines.push(format!("dashboard http://{address}\nmetrics   http://{address}/metrics"));
            }
        } else {
            lines.push(
                "The machines are ready. Start the proxy with `keyway serve --config` and the file below.\n".into(),
            );
        }
        for machine in &self.machines {
            let url = url(&config.control.user, config.control.password.as_ref(), machine.address(), DATABASE);
            // Where the proxy's URL is shown, it is the only one, so that scripts can pick it out.
            let place = if self.proxy.is_some() { machine.address().to_string() } else { url };
            lines.push(format!("{:<9} {place}", machine.name));
        }
        lines.push(format!("config    {}\n", folder.config_path().display()));
        if sample {
            lines.push(sample::QUERIES.to_owned());
        }
        lines.push("Press Ctrl-C to stop.\n".into());
        Ok(lines.join("\n"))
    }
}

/// Machines that were added are not in the config file, so the catalog must know their new ports.
async fn follow_ports(config: &Config, last_port: u16, servers: u16) -> Result<()> {
    let machines = match Members::inspect(config).await {
        Err(error) if error.code() == code::WRONG_STATE => return Ok(()),
        inspected => inspected?.1,
    };
    let home = machines[HOME].control(Duration::from_secs(10)).await?;
    for row in home.query("SELECT id, address FROM keyway.machine", &[]).await? {
        let (id, address): (i32, Address) = (row.try_get(0)?, row.try_get::<_, &str>(1)?.parse()?);
        if let Some(number) = folder::server_at(&address, last_port, servers) {
            let moved = address.on_port(config.listen.port() + number).to_string();
            home.execute("UPDATE keyway.machine SET address = $2 WHERE id = $1", &[&id, &moved]).await?;
        }
    }
    // Home has a new address and a new run, as a restored copy would.
    for machine in Members::inspect(config).await?.1 {
        machine.forget_home().await.or_else(|error| if is_outage(&error) { Ok(()) } else { Err(error) })?;
    }
    Ok(())
}

fn check_free(address: SocketAddr, purpose: &str, option: &str) -> Result<()> {
    TcpListener::bind(address).map(drop).map_err(|cause| {
        anyhow!("cannot use port {} for {purpose}: {cause}\nhint: Choose another with {option}.", address.port())
    })
}

fn proxy_url(config: &Config) -> Result<String> {
    let user = config.users.iter().find(|user| user.admin).or(config.users.first());
    let user = user.context("the config file has no users")?;
    let mut address = config.listen;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok(url(&user.name, user.password.as_ref(), address, &config.database))
}

fn url(user: &str, password: Option<&Secret>, address: SocketAddr, database: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    let escape = |text| utf8_percent_encode(text, ESCAPED);
    let password = password.map(|password| format!(":{}", escape(password.expose()))).unwrap_or_default();
    format!("postgres://{}{password}@{address}/{}", escape(user), escape(database))
}
