//! One test's cluster and proxy.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::join_all;
use nix::sys::signal::Signal;
use tokio::sync::OnceCell;
use tokio_postgres::Client;

use super::databases::{Databases, EMPTY, FOUNDED};
use super::{
    CONTROL, Finished, Login, Machines, PASSWORD, Process, Proxy, Relay, SUPERUSER, Scratch, Script, current, rows,
    run, value, wait_until,
};

pub struct Cluster {
    /// The proxy's process: its pid, its output, `kill` and `restart`.
    pub server: Proxy,
    pub machines: Arc<Machines>,
    /// The same name on the proxy, the machines and the oracle.
    pub database: String,
    oracle: Arc<Machines>,
    folder: Scratch,
    _databases: Databases,
}

#[derive(Default)]
pub struct Builder {
    settings: String,
    sections: String,
    url_options: String,
    env: Vec<(String, String)>,
    roles: Vec<String>,
    machines: Option<Arc<Machines>>,
    replicas: Vec<(usize, u16)>,
    has_own_oracle: bool,
    is_control_super: bool,
    program: Option<PathBuf>,
}

impl Builder {
    /// Adds a top-level line, such as `threads = 2`, to the config file.
    pub fn setting(mut self, line: &str) -> Self {
        self.settings += &format!("{line}\n");
        self
    }

    /// Adds whole sections to the config file.
    pub fn config(mut self, sections: &str) -> Self {
        self.sections += &format!("{sections}\n");
        self
    }

    /// One backend connection for each machine, so that every client meets what the last one left.
    pub fn one_connection(self) -> Self {
        self.setting("threads = 1").config("[pool]\nsize = 1")
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Creates a login role on the machines and the oracle. Tests share roles, so must not alter them.
    pub fn role(mut self, name: &str) -> Self {
        self.roles.push(name.into());
        self
    }

    /// Adds a user to the proxy, with a role of its own. `keys` are more lines of its section.
    pub fn user(self, name: &str, keys: &str) -> Self {
        self.role(name).config(&format!("[[users]]\nname = \"{name}\"\npassword = \"{PASSWORD}\"\n{keys}"))
    }

    /// Appends to each machine's URL, as in `?sslmode=require`.
    pub fn url_options(self, options: &str) -> Self {
        Self { url_options: options.into(), ..self }
    }

    /// Uses these machines, from [`Machines::private`], instead of the shared four.
    pub fn machines(self, machines: Arc<Machines>) -> Self {
        Self { machines: Some(machines), ..self }
    }

    /// Starts a plain Postgres for this test alone. Making a replication slot waits for every transaction on its server.
    pub fn own_oracle(self) -> Self {
        Self { has_own_oracle: true, ..self }
    }

    /// Has another build of Keyway set the cluster up and serve it.
    pub fn program(self, program: PathBuf) -> Self {
        Self { program: Some(program), ..self.superuser_control() }
    }

    pub fn superuser_control(self) -> Self {
        Self { is_control_super: true, ..self }
    }

    /// Lists another host for a machine, ahead of its primary.
    pub fn replica(mut self, machine: usize, port: u16) -> Self {
        self.replicas.push((machine, port));
        self
    }

    pub async fn start(self) -> Cluster {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let database = format!("test_{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let oracle = if self.has_own_oracle { Machines::private(1).await } else { Machines::oracle().await };
        let (machines, template) = match &self.machines {
            Some(machines) => (machines.clone(), EMPTY),
            None if self.is_control_super => (Machines::shared().await, EMPTY),
            None => (Self::founded().await, FOUNDED),
        };
        let servers = (0..machines.count).map(|index| (machines.login(index), template));
        let servers = servers.chain([(oracle.login(0), EMPTY)]);
        let databases = Databases::create(servers.collect(), &database, &self.roles).await;
        let folder = Scratch::create();
        let config = folder.write("keyway.toml", self.config_text(&machines, &database));
        let server = Proxy::start_program(self.program.unwrap_or_else(current), &config, &database, self.env).await;
        Cluster { server, machines, database, oracle, folder, _databases: databases }
    }

    async fn founded() -> Arc<Machines> {
        static DONE: OnceCell<()> = OnceCell::const_new();
        let machines = Machines::shared().await;
        let found = async || {
            let create = format!("CREATE DATABASE {FOUNDED} OWNER {CONTROL} TEMPLATE {EMPTY}");
            join_all((0..machines.count).map(async |index| run(&machines.login(index).connect().await, &create).await))
                .await;
            let folder = Scratch::create();
            let config = folder.write("keyway.toml", Self::default().config_text(&machines, FOUNDED));
            Proxy::start(&config, FOUNDED, Vec::new()).await.process.stop(Signal::SIGTERM).await;
        };
        DONE.get_or_init(found).await;
        machines
    }

    fn config_text(&self, machines: &Machines, database: &str) -> String {
        let Self { settings, sections, url_options, .. } = self;
        // Two threads, so that a test means the same on any computer, and covers what threads share.
        let threads = if settings.contains("threads") { "" } else { "threads = 2\n" };
        let control = if self.is_control_super { SUPERUSER } else { CONTROL };
        let mut text = format!(
            "database = \"{database}\"\n{threads}{settings}\n\
             [control]\nuser = \"{control}\"\npassword = \"{PASSWORD}\"\n\n\
             [[users]]\nname = \"{SUPERUSER}\"\npassword = \"{PASSWORD}\"\nadmin = true\n\n"
        );
        for index in 0..machines.count {
            let replicas = self.replicas.iter().filter(|(machine, _)| *machine == index);
            let replicas: String = replicas.map(|(_, port)| format!("127.0.0.1:{port},")).collect();
            let url = format!("postgres://{replicas}127.0.0.1:{}/{database}{url_options}", machines.port(index));
            text += &format!("[[machines]]\nname = \"m{}\"\nurl = \"{url}\"\n\n", index + 1);
        }
        text + sections
    }
}

impl Cluster {
    pub async fn new() -> Self {
        Self::builder().start().await
    }

    pub fn builder() -> Builder {
        Builder::default()
    }

    pub fn config_path(&self) -> PathBuf {
        self.folder.path().join("keyway.toml")
    }

    /// Replaces the config file, has the proxy reload it, and gives what the proxy says to that.
    pub async fn reload(&mut self, config: &str) -> String {
        self.folder.write("keyway.toml", config);
        let process = &mut self.server.process;
        let known = process.output().len();
        process.signal(Signal::SIGHUP);
        wait_until("the proxy reloads", async || process.output()[known..].contains("the configuration")).await;
        process.output()[known..].to_owned()
    }

    /// Another proxy in front of the same databases.
    pub async fn another_proxy(&self, env: &[(&str, &str)]) -> Proxy {
        let env = env.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Proxy::start(&self.config_path(), &self.database, env).await
    }

    /// Another proxy, which reaches each machine through a relay of its own.
    pub async fn relayed_proxy(&self) -> (Proxy, Vec<Relay>) {
        let mut text = std::fs::read_to_string(self.config_path()).unwrap();
        let mut relays = Vec::new();
        for port in (0..self.machines.count).map(|index| self.machines.port(index)) {
            let relay = Relay::to(port).await;
            text = text.replace(&format!("127.0.0.1:{port}/"), &format!("127.0.0.1:{}/", relay.port));
            relays.push(relay);
        }
        let config = self.folder.write(&format!("relayed-{}.toml", relays[0].port), text);
        (Proxy::start(&config, &self.database, Vec::new()).await, relays)
    }

    /// Runs `keyway` with this cluster's config, to its end.
    pub async fn command(&self, arguments: &[&str]) -> Finished {
        Finished::run(self.cli(arguments)).await
    }

    /// The same for a command that must succeed.
    pub async fn succeed(&self, arguments: &[&str]) -> Finished {
        let finished = self.command(arguments).await;
        assert!(finished.status.success(), "{arguments:?}:\n{}", finished.output());
        finished
    }

    /// The same in the background, with more environment, such as [`super::Pauses::env`].
    pub fn spawn(&self, arguments: &[&str], env: &[(&str, &str)]) -> Process {
        Process::spawn(self.cli(arguments).envs(env.iter().copied()))
    }

    fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.server.program);
        command.args(arguments).env("KEYWAY_CONFIG", self.config_path());
        command
    }

    pub fn proxy_login(&self) -> Login {
        self.server.login()
    }

    pub fn oracle_login(&self) -> Login {
        self.oracle.login(0).database(&self.database)
    }

    pub fn machine_login(&self, index: usize) -> Login {
        self.machines.login(index).database(&self.database)
    }

    pub async fn proxy(&self) -> Client {
        self.proxy_login().connect().await
    }

    pub async fn oracle(&self) -> Client {
        self.oracle_login().connect().await
    }

    /// Straight to a machine. Home is 0.
    pub async fn machine(&self, index: usize) -> Client {
        self.machine_login(index).connect().await
    }

    /// Runs SQL, which must succeed, on the oracle and through the proxy.
    pub async fn both(&self, sql: &str) {
        run(&self.oracle().await, sql).await;
        run(&self.proxy().await, sql).await;
    }

    /// Declares a sharded table, and creates it on both sides.
    pub async fn sharded(&self, table: &str, key: &str, columns: &str) {
        run(&self.proxy().await, &format!("SELECT keyway.shard_table('{table}', '{key}')")).await;
        self.both(&format!("CREATE TABLE {table} ({columns})")).await;
    }

    /// Declares a reference table, and creates it on both sides.
    pub async fn reference(&self, table: &str, columns: &str) {
        run(&self.proxy().await, &format!("SELECT keyway.reference_table('{table}')")).await;
        self.both(&format!("CREATE TABLE {table} ({columns})")).await;
    }

    /// For each of the first `N` machines, the least positive integer key that it owns.
    pub async fn keys<const N: usize>(&self) -> [i64; N] {
        let owner = format!("(hashint8extended(k, 4096) & 4095) * {} / 4096", self.machines.count);
        let query = format!("SELECT min(k) FROM generate_series(1::int8, 1000) k GROUP BY {owner} ORDER BY {owner}");
        let keys = rows(&self.oracle().await, &query).await;
        std::array::from_fn(|index| keys[index].parse().unwrap())
    }

    /// The single value that a query gives on each machine.
    pub async fn on_machines(&self, query: &str) -> Vec<String> {
        join_all((0..self.machines.count).map(async |index| value(&self.machine(index).await, query).await)).await
    }

    /// Plays a script in a new session on each side, and returns the transcript, which must be the same.
    pub async fn same(&self, script: Script) -> Vec<String> {
        self.same_with(&[], script).await
    }

    /// The same, with startup parameters.
    pub async fn same_with(&self, parameters: &[(&str, &str)], script: Script) -> Vec<String> {
        let expected = self.oracle_login().raw_with(parameters).await.play(&script).await;
        let mut proxy = self.proxy_login().raw_with(parameters).await;
        let actual = proxy.play(&script).await;
        if let Some(at) = (0..expected.len().max(actual.len())).find(|&at| expected.get(at) != actual.get(at)) {
            let near = |lines: &[String]| lines[at.saturating_sub(12)..lines.len().min(at + 6)].join("\n    ");
            panic!(
                "line {at} differs: Postgres has {:?}, the proxy {:?}\nPostgres:\n    {}\nproxy:\n    {}\n\
                 the proxy's last error: {:?}",
                expected.get(at),
                actual.get(at),
                near(&expected),
                near(&actual),
                proxy.last_error
            );
        }
        actual
    }
}
