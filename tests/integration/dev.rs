//! `keyway dev`, and the command line.

use std::fs::{self, Permissions};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::*;

pub struct Dev {
    ports: Ports,
    pub folder: Scratch,
}

impl Dev {
    pub async fn new() -> Self {
        // Postgres is installed, if it has to be, before tests race to do it.
        Machines::oracle().await;
        Self { ports: Ports::claim(), folder: Scratch::create() }
    }

    fn command(&self, options: &str) -> Command {
        let mut command = keyway();
        command.current_dir(self.folder.path()).arg("dev").args(options.split_whitespace());
        command.arg(format!("--port={}", self.ports.first)).arg(format!("--http-port={}", self.ports.http()));
        command
    }

    pub async fn start(&self, options: &str) -> Process {
        Process::spawn(&mut self.command(options)).ready().await
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(".keyway").join(name)
    }

    fn listens(&self, offset: u16) -> bool {
        TcpStream::connect(("127.0.0.1", self.ports.first + offset)).is_ok()
    }
}

/// The logins of the URLs that it printed.
pub fn printed(dev: &Process) -> Vec<Login> {
    let login = |url: &str| {
        let url = url::Url::parse(url).unwrap();
        Login::superuser(url.port().unwrap(), &url.path()[1..]).user(url.username()).password(url.password().unwrap())
    };
    dev.output().split_whitespace().filter(|word| word.starts_with("postgres://")).map(login).collect()
}

async fn assert_fails(command: &mut Command, message: &str) {
    let mut process = Process::spawn(command);
    assert_eq!(process.wait().await.code(), Some(1));
    assert!(process.output().contains(message), "no {message:?}");
}

#[tokio::test]
async fn machines_are_set_up_for_sharding_even_under_a_private_folder() {
    let dev = Dev::new().await;
    fs::set_permissions(dev.folder.path(), Permissions::from_mode(0o700)).unwrap();
    let mut process = dev.start("--no-proxy --machines 2").await;
    let mut identifiers = Vec::new();
    for login in printed(&process) {
        let client = login.connect().await;
        let settings = "SELECT setting FROM pg_settings WHERE name IN ('fsync', 'listen_addresses', 'max_connections', \
                        'max_prepared_transactions', 'server_encoding', 'wal_level') ORDER BY name";
        assert_eq!(rows(&client, settings).await, ["on", "127.0.0.1", "300", "300", "UTF8", "logical"]);
        assert_eq!(value(&client, "SELECT current_user, current_database(), 'B' < 'a'").await, "postgres|keyway|t");
        identifiers.push(value(&client, "SELECT system_identifier FROM pg_control_system()").await);
        let refused = login.password("wrong").try_connect().await.unwrap_err();
        assert_eq!(refused.code().unwrap().code(), "28P01");
    }
    assert_ne!(identifiers[0], identifiers[1]);
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(dev.path("keyway.toml")), mode(dev.folder.path().into())), (0o600, 0o700));
    assert!(!dev.listens(0));

    assert!(process.stop(Signal::SIGINT).await.success());
    assert!(!dev.listens(1) && !dev.listens(2));
}

#[tokio::test]
async fn a_later_run_keeps_data_and_edits_and_follows_the_port() {
    let mut dev = Dev::new().await;
    let mut first = dev.start("--no-proxy --machines 2").await;
    run(&printed(&first)[1].connect().await, "CREATE TABLE kept AS SELECT 7").await;
    assert_fails(&mut dev.command("--no-proxy"), "already running").await;
    assert!(first.stop(Signal::SIGTERM).await.success());

    assert_fails(&mut dev.command("--machines 3"), "2 machines, not 3").await;
    assert_fails(&mut dev.command("--password other"), "another password").await;
    let edit = "\n# Mine.\n[pool]\nsize = 3\n";
    fs::write(dev.path("keyway.toml"), fs::read_to_string(dev.path("keyway.toml")).unwrap() + edit).unwrap();
    dev.ports = Ports::claim();
    let second = dev.start("--no-proxy").await;
    let login = &printed(&second)[1];
    assert_eq!((login.port, &login.password), (dev.ports.first + 2, &printed(&first)[1].password));
    assert_eq!(value(&login.connect().await, "TABLE kept").await, "7");
    let config = fs::read_to_string(dev.path("keyway.toml")).unwrap();
    assert!(config.contains(edit) && config.contains(&format!("127.0.0.1:{}/keyway", login.port)), "{config}");
}

#[tokio::test]
async fn machines_may_be_crashed_and_restarted_by_hand() {
    let dev = Dev::new().await;
    let mut process = dev.start("--no-proxy --machines 2").await;
    Machines::pg_ctl(&dev.path("m1"), &["stop", "--mode=immediate"]).await;
    wait_until("dev notices", async || process.output().contains("m1 has stopped")).await;
    Machines::pg_ctl(&dev.path("m1"), &["start"]).await;
    for login in printed(&process) {
        assert_eq!(value(&login.connect().await, "SHOW max_prepared_transactions").await, "300");
    }

    // The server that pg_ctl started outlives a killed dev, and the next run takes its place.
    assert_eq!(process.stop(Signal::SIGKILL).await.code(), None);
    if cfg!(target_os = "linux") {
        wait_until("dev's own server stops", async || !dev.listens(2)).await;
    }
    assert!(dev.listens(1));
    let mut process = dev.start("--no-proxy").await;
    Machines::pg_ctl(&dev.path("m2"), &["restart"]).await;
    assert!(process.stop(Signal::SIGTERM).await.success());
    assert!(!dev.listens(1) && !dev.listens(2));
}

#[tokio::test]
async fn mistakes_are_named_before_anything_is_made() {
    let dev = Dev::new().await;
    for (offset, purpose) in [(0, "the proxy"), (2, "machine m2"), (dev.ports.http() - dev.ports.first, "HTTP")] {
        let port = dev.ports.first + offset;
        let _busy = TcpListener::bind(("127.0.0.1", port)).unwrap();
        assert_fails(&mut dev.command("--machines 2"), &format!("port {port} for {purpose}")).await;
    }
    assert_fails(dev.command("").env("KEYWAY_PG_BIN", dev.folder.path()), "KEYWAY_PG_BIN is").await;
    assert!(!dev.path("m1").exists() && !dev.path("keyway.toml").exists());
}

#[tokio::test]
async fn the_sample_shop_survives_a_restart() {
    let dev = Dev::new().await;
    let mut process = dev.start("--machines 2 --sample").await;
    let client = printed(&process)[0].connect().await;
    let output = process.output();
    let suggested: Vec<_> = output.lines().filter(|line| line.starts_with("    ") && line.ends_with(';')).collect();
    assert!(!suggested.is_empty());
    for query in suggested {
        assert!(!rows(&client, query).await.is_empty(), "{query}");
    }
    run(&client, "DELETE FROM orders WHERE customer_id = 42").await;
    let totals = "SELECT count(*), sum(total) FROM orders";
    let before = value(&client, totals).await;
    assert!(process.stop(Signal::SIGINT).await.success());
    assert!((0..=2).all(|offset| !dev.listens(offset)));

    let process = dev.start("--sample").await;
    assert_eq!(value(&printed(&process)[0].connect().await, totals).await, before);

    let status = || keyway().current_dir(dev.folder.path()).args(["status", "--json"]).output().unwrap();
    assert!(status().status.success());
    assert!(serde_json::from_slice::<serde_json::Value>(&status().stdout).unwrap().to_string().contains("orders"));
    Machines::pg_ctl(&dev.path("m2"), &["stop"]).await;
    assert_eq!(status().status.code(), Some(1));
}

#[tokio::test]
async fn the_config_file_is_looked_for_in_order() {
    let folder = Scratch::create();
    let serve = || {
        let mut command = keyway();
        command.current_dir(folder.path()).arg("serve");
        command
    };
    assert_fails(&mut serve(), "--config").await;
    fs::create_dir(folder.path().join(".keyway")).unwrap();
    for name in [".keyway/keyway.toml", "keyway.toml"] {
        folder.write(name, "\nlisen = 1");
        assert_fails(&mut serve(), &format!("error: {name}:2: unknown key `lisen`")).await;
    }
    assert_fails(serve().env("KEYWAY_CONFIG", "a.toml"), "cannot read a.toml").await;
    assert_fails(serve().env("KEYWAY_CONFIG", "a.toml").arg("--config=b.toml"), "cannot read b.toml").await;
}
