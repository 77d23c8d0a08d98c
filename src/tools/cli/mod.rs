//! The command line.

mod bench;
mod import;
mod machine;
mod moves;
mod progress;
mod rebalance;
mod reshard;
mod scope;

use std::io::{self, IsTerminal, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use self::scope::Scope;
use crate::admin::{restore_point, status};
use crate::catalog;
use crate::config::{Config, HttpListen, LogFormat, default_threads, listen_address};
use crate::error::{Error, code};
use crate::ops::verify;
use crate::server::Server;
use crate::tools::{advise, dev};

#[derive(Parser)]
#[command(name = "keyway", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start Postgres servers on this computer, and the proxy in front of them
    Dev(dev::Options),
    /// Run the proxy
    Serve {
        #[command(flatten)]
        config: ConfigFile,
        /// Accept clients here, instead of at the file's `listen`
        #[arg(long, value_name = "ADDR", value_parser = listen_address)]
        listen: Option<SocketAddr>,
        /// Serve the dashboard, metrics and health here, instead of at the file's `http_listen`
        #[arg(long, value_name = "ADDR")]
        http_listen: Option<HttpListen>,
        /// Only read the config file, and the certificates that it names
        #[arg(long)]
        check: bool,
    },
    /// Show the machines, proxies, tables and hot spots; exit with 1 if something is down or stuck
    Status(Common),
    /// Check that rows lie on their owners and that copies and schemas agree; exit with 1 if not
    Verify(Common),
    /// List the machines, or add, drain, weigh or remove one
    Machine(machine::Options),
    /// Move shards to another machine, and wait until they are there
    Move(moves::Options),
    /// Even out the data, or the load, over the machines
    Rebalance(rebalance::Options),
    /// Give one key's shard a machine to itself, and pin it there
    Isolate(rebalance::Isolate),
    /// Hold new statements for a machine, and return when it has none left, so that its server can be restarted
    Pause {
        /// [default: every machine]
        machine: Option<String>,
        /// Give up if open transactions take longer than this to end
        #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
        timeout: std::time::Duration,
        #[command(flatten)]
        scope: Scope,
    },
    /// Let the statements that `pause` has held go on
    Resume {
        /// [default: every machine]
        machine: Option<String>,
        #[command(flatten)]
        scope: Scope,
    },
    /// Make a point in every machine's log that no commit across machines straddles, to restore backups to
    RestorePoint {
        /// Without a name, or without the right to name a point, it gives a time
        #[arg(value_parser = point_name)]
        name: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Make a cluster of its own out of restored machines, at the addresses in the config file
    Adopt {
        /// Allow machines that are still at their old addresses; they leave their old cluster
        #[arg(long)]
        with_originals: bool,
        #[command(flatten)]
        scope: Scope,
    },
    /// Compare shard keys for an existing database, by its rows and its workload
    Advise(advise::Options),
    /// Bring a live, unsharded database into the cluster, and follow its changes
    Import(import::Options),
    /// Shard tables that have rows, or change their keys, while they are in use
    Reshard(reshard::Options),
    /// Run an online shop's traffic against a cluster or plain Postgres; exit with 1 if a write is lost
    Bench(bench::Options),
    /// Print a script that completes these commands in a shell
    Completions { shell: Shell },
}

/// The options of every command that works on a cluster.
#[derive(Args)]
struct Common {
    #[command(flatten)]
    scope: Scope,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Args)]
struct ConfigFile {
    /// The config file [default: ./keyway.toml, else ./.keyway/keyway.toml]
    #[arg(long = "config", short = 'c', value_name = "FILE", env = "KEYWAY_CONFIG", global = true)]
    path: Option<PathBuf>,
}

impl ConfigFile {
    fn load(&self) -> crate::error::Result<Config> {
        let usual = || ["keyway.toml", ".keyway/keyway.toml"].map(Path::new).into_iter().find(|path| path.exists());
        Config::load(self.path.as_deref().or_else(usual).ok_or_else(|| {
            Error::new(code::CONFIG_FILE, "there is no ./keyway.toml or ./.keyway/keyway.toml")
                .hint("Name a config file with --config, or start a local cluster with `keyway dev`.")
        })?)
    }
}

fn point_name(text: &str) -> Result<String, &'static str> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.:".contains(letter);
    let is_valid = (1..=63).contains(&text.len()) && text.chars().all(is_plain);
    is_valid.then(|| text.to_owned()).ok_or("expected 1 to 63 letters, digits, or any of - _ . :")
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    // `serve` reports a file that can't be read.
    let served = if let Command::Serve { config, .. } = &cli.command { config.load().ok() } else { None };
    start_logging(served.map(|config| config.log.format).unwrap_or_default());
    raise_open_file_limit();
    // The proxy starts worker threads of its own; this one only waits.
    let runtime = match cli.command {
        Command::Bench(_) if default_threads() > 1 => {
            Builder::new_multi_thread().worker_threads(default_threads()).enable_all().build()
        }
        _ => Builder::new_current_thread().enable_all().build(),
    };
    let outcome = runtime.context("cannot start the runtime").and_then(|runtime| runtime.block_on(run(cli.command)));
    let all_is_well = outcome.inspect_err(|error| eprintln!("error: {error:#}")).unwrap_or(false);
    if all_is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Gives false if the command ran, and found something wrong.
async fn run(command: Command) -> Result<bool> {
    match command {
        Command::Dev(options) => dev::run(options, stop_signal()?).await?,
        Command::Serve { config, check: true, .. } => {
            Server::check(config.load()?)?;
            say("The configuration is valid.")?;
        }
        Command::Serve { config, listen, http_listen, .. } => {
            let load = || {
                let mut config = config.load()?;
                config.listen = listen.unwrap_or(config.listen);
                config.http_listen = http_listen.unwrap_or(config.http_listen);
                Ok(config)
            };
            serve(load).await?;
        }
        Command::Status(Common { scope, json }) => return Ok(status::print(&scope.one().await?, json).await?),
        Command::Verify(Common { scope, json }) => {
            let mut report = verify::Report { ok: true, ..Default::default() };
            let check = async |config: Config| {
                report.include(verify::verify(&config).await?, &config);
                Ok(())
            };
            // If home is down, the report says so, and the other databases can't be listed.
            scope.each(false, check).await.or_else(|error| if report.ok { Err(error) } else { Ok(()) })?;
            crate::admin::print(&report, json, verify::Report::render)?;
            return Ok(report.ok);
        }
        Command::Machine(options) => machine::run(options).await?,
        Command::Move(options) => moves::run(options).await?,
        Command::Rebalance(options) => rebalance::run(options).await?,
        Command::Advise(options) => advise::run(options).await?,
        Command::Import(options) => import::run(options).await?,
        Command::Reshard(options) => reshard::run(options).await?,
        Command::Isolate(options) => rebalance::isolate(options).await?,
        Command::Pause { machine, timeout, scope } => machine::pause(&scope, machine.as_deref(), timeout).await?,
        Command::Resume { machine, scope } => {
            machine::resume(&scope, machine.as_deref()).await?;
            say("Resumed.")?;
        }
        Command::RestorePoint { name, common } => {
            restore_point::make(&common.scope.whole()?, name.as_deref(), common.json).await?
        }
        Command::Adopt { with_originals, scope } => {
            let adopt = async |config: Config| {
                let cluster = catalog::adopt(&config, with_originals).await?;
                say(&format!("The machines now form cluster {cluster}."))
            };
            scope.each(true, adopt).await?;
            say("Run keyway verify, and then start the proxies.")?;
        }
        Command::Bench(options) => return bench::run(options).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "keyway", &mut script);
            say(String::from_utf8_lossy(&script).trim_end())?;
        }
    }
    Ok(true)
}

async fn serve(load: impl Fn() -> crate::error::Result<Config>) -> Result<()> {
    let (mut stop, mut hangups) = (std::pin::pin!(stop_signal()?), signal(SignalKind::hangup())?);
    let server = tokio::select! {
        server = Server::start(load()?) => server?,
        () = &mut stop => return Ok(()),
    };
    let reloading = async {
        while hangups.recv().await.is_some() {
            server.reload(load()).await;
        }
    };
    tokio::select! {
        () = reloading => {}
        () = stop => {}
    }
    server.stop(stop_signal()?).await;
    Ok(())
}

/// Catches SIGINT and SIGTERM from this call on, not only from the first poll.
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        tracing::info!("stopping");
    })
}

fn start_logging(format: LogFormat) {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).with_env_var("KEYWAY_LOG");
    let log = tracing_subscriber::fmt().with_env_filter(filter.from_env_lossy()).with_writer(io::stderr);
    let log = log.with_target(false).log_internal_errors(false);
    match format {
        LogFormat::Text => log.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
}

/// Every client takes a descriptor, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    /// macOS reports no hard limit, yet refuses more than this.
    const OPEN_MAX: nix::libc::rlim_t = 10_240;
    let raised = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(soft, hard)| {
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
            .or_else(|_| setrlimit(Resource::RLIMIT_NOFILE, soft.max(OPEN_MAX), hard))
    });
    if let Err(cause) = raised {
        tracing::warn!("cannot raise the limit on open files: {cause}");
    }
}

/// A reader that has gone, such as `head`, is no failure.
fn say(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(cause.into()),
        _ => Ok(()),
    }
}
