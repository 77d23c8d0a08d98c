//! One Postgres server of a dev cluster: creating, starting and stopping it.

use std::cell::Cell;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use nix::fcntl::OFlag;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_postgres::NoTls;
use tokio_postgres::error::SqlState;

use super::account::{Account, Entrance};
use super::folder::{Folder, loopback, machine_name};
use super::postgres::{Postgres, character_locale};
use super::{DATABASE, SUPERUSER};

const POLL: Duration = Duration::from_millis(25);
/// Long enough for crash recovery.
const START_TIMEOUT: Duration = Duration::from_secs(300);
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

const CLIENT_AUTHENTICATION: &str = "\
host all         all 127.0.0.1/32 scram-sha-256
host replication all 127.0.0.1/32 scram-sha-256
";

/// These go in a file, not on the command line, so that `pg_ctl start` brings back the same server.
const SETTINGS: &str = "\
# Rewritten by each `keyway dev`. To change a setting, use ALTER SYSTEM or the end of postgresql.conf.
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
max_connections = 300
max_prepared_transactions = 300
wal_level = logical
logging_collector = off
";

pub struct Machine {
    pub name: String,
    data: PathBuf,
    port: u16,
    /// Other servers of the cluster use all the cores when a query fans out.
    is_crowded: bool,
    postgres: Postgres,
    account: Account,
    supervisor: Cell<Option<Supervisor>>,
}

/// The task that waits for the server that we started.
struct Supervisor {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Machine {
    /// All of a cluster's machines, on the ports after the proxy's. None is made or started yet.
    pub fn all(folder: &Folder, count: u16, proxy_port: u16, postgres: &Postgres) -> Result<Vec<Self>> {
        let account = Account::choose(&folder.data(1))?;
        let is_crowded = std::thread::available_parallelism().is_ok_and(|cores| cores.get() <= usize::from(count));
        let machine = |number| {
            let (name, data, port) = (machine_name(number), folder.data(number), proxy_port + number);
            Self { name, data, port, is_crowded, postgres: postgres.clone(), account, supervisor: Cell::new(None) }
        };
        Ok((1..=count).map(machine).collect())
    }

    fn settings(&self) -> String {
        let parallel = if self.is_crowded { "max_parallel_workers_per_gather = 0\n" } else { "" };
        format!("{SETTINGS}{parallel}port = {}\n", self.port)
    }

    pub fn address(&self) -> SocketAddr {
        loopback(self.port)
    }

    /// Returns once the server has accepted this login.
    pub async fn start(&self, user: &str, password: &str) -> Result<()> {
        let start = async {
            self.renew_log()?;
            if !self.data.join("PG_VERSION").exists() {
                self.create(password).await?;
            }
            self.write(&self.data.join("keyway.conf"), &self.settings(), false)?;
            let entrance = self.account.entrance(&self.data).await?;
            let child = self.command("postgres", &entrance)?.spawn().with_context(|| self.cannot_run("postgres"))?;
            let (stop, stopping) = oneshot::channel();
            let task = tokio::spawn(supervise(child, stopping, self.name.clone(), self.log_path()));
            let process = task.abort_handle();
            self.supervisor.set(Some(Supervisor { stop, task }));
            let ready = self.wait_for_login(user, password, || process.is_finished());
            timeout(START_TIMEOUT, ready).await.unwrap_or_else(|_| Err(self.failure("it did not come up in time")))
        };
        start.await.with_context(|| format!("cannot start machine {}", self.name))
    }

    /// Stops whichever server has the data, even one that somebody else started with `pg_ctl`.
    pub async fn stop(&self) -> Result<()> {
        if let Some(Supervisor { stop, task }) = self.supervisor.take() {
            drop(stop);
            task.await?;
        }
        for signal in [Signal::SIGINT, Signal::SIGQUIT] {
            let Some(pid) = self.running_server() else { return Ok(()) };
            kill(pid, signal).ok();
            let gone = async {
                while self.running_server() == Some(pid) {
                    sleep(POLL).await;
                }
            };
            if timeout(STOP_TIMEOUT, gone).await.is_ok() {
                return Ok(());
            }
        }
        bail!("machine {} does not stop; see {}", self.name, self.data.join("postmaster.pid").display())
    }

    /// Builds the data beside its place and then moves it in, so that an interrupted run leaves no half-made server.
    async fn create(&self, password: &str) -> Result<()> {
        tracing::info!("creating machine {} in {}", self.name, self.data.display());
        // Each draft has a new name, because an interrupted initdb may still be emptying its own.
        let prefix = format!("{}.draft-", self.name);
        for entry in fs::read_dir(self.data.with_file_name("."))?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                fs::remove_dir_all(entry.path()).ok();
            }
        }
        let draft = self.data.with_file_name(format!("{prefix}{:08x}", rand::random::<u32>()));
        DirBuilder::new().mode(0o700).create(&draft)?;
        self.account.give(&draft)?;
        let entrance = self.account.entrance(&draft).await?;

        let locale = format!("--lc-ctype={}", character_locale());
        let options = ["--no-sync", "--auth=reject", "--encoding=UTF8", "--locale=C", &locale, "--username", SUPERUSER];
        self.run("initdb", &options, "", &entrance).await?;
        // Only the password's verifier is sent, so no log can show the password.
        let verifier = postgres_protocol::password::scram_sha_256(password.as_bytes());
        let script = format!("ALTER ROLE {SUPERUSER} PASSWORD '{verifier}'\nCREATE DATABASE {DATABASE}\n");
        self.run("postgres", &["--single", "-F", "-c", "exit_on_error=on", "postgres"], &script, &entrance).await?;
        self.write(&draft.join("pg_hba.conf"), CLIENT_AUTHENTICATION, false)?;
        self.write(&draft.join("postgresql.conf"), "include_if_exists = 'keyway.conf'\n", true)?;
        self.run("initdb", &["--sync-only"], "", &entrance).await?;
        fs::rename(&draft, &self.data).with_context(|| format!("cannot put the data in {}", self.data.display()))
    }

    async fn run(&self, program: &str, arguments: &[&str], input: &str, entrance: &Entrance) -> Result<()> {
        let (reader, mut writer) = io::pipe()?;
        // The input is far smaller than a pipe's buffer.
        writer.write_all(input.as_bytes())?;
        drop(writer);
        let status = self.command(program, entrance)?.args(arguments).stdin(reader).status().await;
        if !status.with_context(|| self.cannot_run(program))?.success() {
            return Err(self.failure(&format!("{program} failed")));
        }
        Ok(())
    }

    fn command(&self, program: &str, entrance: &Entrance) -> Result<Command> {
        let log = File::options().append(true).open(self.log_path())?;
        let mut command = self.account.command(self.postgres.program(program));
        command.env("PGDATA", &entrance.path).env("LC_ALL", "C").stdout(log.try_clone()?).stderr(log);
        // SIGINT is Postgres's fast shutdown. It comes when the spawning thread ends, which here is the main one.
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        #[cfg(target_os = "linux")]
        unsafe {
            command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGINT)?));
        }
        Ok(command)
    }

    async fn wait_for_login(&self, user: &str, password: &str, has_exited: impl Fn() -> bool) -> Result<()> {
        let mut login = tokio_postgres::Config::new();
        login.hostaddr(self.address().ip()).port(self.port).dbname(DATABASE).user(user).password(password);
        while !has_exited() {
            let Err(error) = login.connect(NoTls).await else { return Ok(()) };
            match error.as_db_error() {
                // The database of a machine that was removed may have been dropped.
                Some(refusal) if *refusal.code() == SqlState::INVALID_CATALOG_NAME => return Ok(()),
                Some(refusal) if *refusal.code() != SqlState::CANNOT_CONNECT_NOW => {
                    bail!("{}\nhint: Check [control] in keyway.toml.", refusal.message())
                }
                _ => sleep(POLL).await,
            }
        }
        Err(self.failure("postgres exited"))
    }

    /// The pid file alone proves nothing: it outlives a crash, and is copied with its folder.
    fn running_server(&self) -> Option<Pid> {
        let text = fs::read_to_string(self.data.join("postmaster.pid")).ok()?;
        let lines: Vec<&str> = text.lines().collect();
        let pid = Pid::from_raw(lines.first()?.parse().ok().filter(|pid| *pid > 1)?);
        kill(pid, None).ok()?;
        let data = fs::metadata(&self.data).ok()?;
        let is_data = |other: fs::Metadata| (other.dev(), other.ino()) == (data.dev(), data.ino());
        // A server works in its data folder. Where the system won't say, trust the file if its port answers.
        let is_ours = match fs::metadata(format!("/proc/{pid}/cwd")) {
            Ok(folder) => is_data(folder),
            Err(_) => {
                fs::metadata(lines.get(1)?).is_ok_and(is_data)
                    && TcpStream::connect(loopback(lines.get(3)?.parse().ok()?)).is_ok()
            }
        };
        is_ours.then_some(pid)
    }

    /// Root writes here among another user's files, so it follows no link.
    fn write(&self, path: &Path, text: &str, append: bool) -> Result<()> {
        let mut options = File::options();
        options.create(true).write(true).append(append).truncate(!append);
        options.mode(0o600).custom_flags(OFlag::O_NOFOLLOW.bits());
        (options.open(path).and_then(|mut file| file.write_all(text.as_bytes())))
            .and_then(|()| self.account.give(path))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn log_path(&self) -> PathBuf {
        self.data.with_extension("log")
    }

    /// Keeps the logs of this run and the last.
    fn renew_log(&self) -> Result<()> {
        fs::rename(self.log_path(), self.data.with_extension("log.old")).ok();
        self.write(&self.log_path(), "", false)
    }

    fn cannot_run(&self, program: &str) -> String {
        format!("cannot run {} as the servers' user", self.postgres.program(program).display())
    }

    fn failure(&self, what: &str) -> anyhow::Error {
        let log = fs::read(self.log_path()).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let end = log.lines().tail(8).join("\n    ");
        anyhow!("{what}; {} ends with:\n    {end}", self.log_path().display())
    }
}

/// Reaps the server as soon as it dies: Postgres won't start again while its old pid exists.
async fn supervise(mut child: Child, stopping: oneshot::Receiver<()>, name: String, log: PathBuf) {
    tokio::select! {
        _ = child.wait() => return tracing::warn!("machine {name} has stopped; its log is {}", log.display()),
        _ = stopping => {}
    }
    for signal in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGKILL] {
        let Some(pid) = child.id().map(|pid| Pid::from_raw(pid.cast_signed())) else { return };
        // A paused server acts on the first signal once the second wakes it.
        kill(pid, signal).and_then(|()| kill(pid, Signal::SIGCONT)).ok();
        timeout(STOP_TIMEOUT, child.wait()).await.ok();
    }
}
