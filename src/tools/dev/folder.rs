//! The folder of a dev cluster: its lock, its machines' data and its config file.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rand::distr::{Alphanumeric, SampleString};
use toml_edit::{DocumentMut, Item, Value};

use super::{DATABASE, DEFAULT_MACHINES, Options, SUPERUSER, check_free};
use crate::config::{Address, Config, DEFAULT_HTTP_LISTEN, MAX_MACHINES, Secret};

const DEFAULT_PORT: u16 = 6432;

pub struct Folder {
    path: PathBuf,
    /// The system releases it when this process ends, however it ends.
    _lock: File,
}

/// The config file that this run will use, not yet saved.
pub struct Plan {
    pub listen: SocketAddr,
    /// The proxy's port in the last run.
    pub last_port: u16,
    http_listen: Option<SocketAddr>,
    document: DocumentMut,
}

impl Folder {
    pub fn lock(path: &Path) -> Result<Self> {
        let cannot_use = || format!("cannot use the folder {}", path.display());
        if !path.exists() {
            fs::create_dir_all(path).with_context(cannot_use)?;
            // It holds a password, and is often made inside a repository.
            fs::write(path.join(".gitignore"), "*\n").with_context(cannot_use)?;
        }
        let lock = File::options().create(true).append(true).open(path.join("dev.lock")).with_context(cannot_use)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.canonicalize().with_context(cannot_use)?, _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!(
                "another `keyway dev` is already running in {}\nhint: Stop it, or choose another --dir and --port.",
                path.display()
            ),
            Err(TryLockError::Error(cause)) => Err(cause).with_context(cannot_use),
        }
    }

    pub fn config_path(&self) -> PathBuf {
        self.path.join("keyway.toml")
    }

    pub fn data(&self, machine: u16) -> PathBuf {
        self.path.join(machine_name(machine))
    }

    /// The major version that made the data, if there is any.
    pub fn postgres_version(&self) -> Option<u32> {
        fs::read_to_string(self.data(1).join("PG_VERSION")).ok()?.trim().parse().ok()
    }

    pub fn machine_count(&self, wanted: Option<u16>) -> Result<u16> {
        let Some(existing) = (1..=MAX_MACHINES as u16).rfind(|&n| self.data(n).exists()) else {
            return Ok(wanted.unwrap_or(DEFAULT_MACHINES));
        };
        if let Some(lost) = (1..existing).map(|n| self.data(n)).find(|data| !data.exists()) {
            bail!("{} is missing\nhint: Put it back, or start a new cluster with another --dir.", lost.display());
        }
        if let Some(wanted) = wanted.filter(|wanted| *wanted != existing) {
            bail!(
                "{} holds a cluster of {existing} machines, not {wanted}\n\
                 hint: Leave out --machines, or start a new cluster with another --dir.",
                self.path.display()
            );
        }
        Ok(existing)
    }

    pub fn plan(&self, options: &Options, machines: u16) -> Result<Plan> {
        let mut plan =
            if self.config_path().exists() { self.saved_plan(options)? } else { self.new_plan(options, machines)? };
        let port = options.port.unwrap_or(plan.listen.port());
        ensure!(
            port.checked_add(machines).is_some(),
            "the {machines} ports after {port} don't all exist\nhint: Choose a lower --port."
        );
        if port != plan.listen.port() {
            plan.listen.set_port(port);
            replace(&mut plan.document["listen"], plan.listen);
        }
        plan.point_at_machines(machines);
        Ok(plan)
    }

    fn saved_plan(&self, options: &Options) -> Result<Plan> {
        let path = self.config_path();
        let config = Config::load(&path)?;
        let saved = config.control.password.as_ref().map(Secret::expose);
        ensure!(
            options.password.is_none() || options.password.as_deref() == saved,
            "this cluster was made with another password\nhint: Leave out --password: it is in {}.",
            path.display()
        );
        let document =
            fs::read_to_string(&path)?.parse().ok().with_context(|| format!("cannot edit {}", path.display()))?;
        Ok(Plan {
            listen: config.listen,
            last_port: config.listen.port(),
            http_listen: config.http_listen.given(),
            document,
        })
    }

    fn new_plan(&self, options: &Options, machines: u16) -> Result<Plan> {
        ensure!(
            options.password.is_some() || self.postgres_version().is_none(),
            "{} is missing, and the machines' password with it\n\
             hint: Give it with --password, or start a new cluster with another --dir.",
            self.config_path().display()
        );
        let password = options.password.clone().unwrap_or_else(|| Alphanumeric.sample_string(&mut rand::rng(), 24));
        let password = Value::from(password);
        let (listen, http_listen) = (loopback(DEFAULT_PORT), DEFAULT_HTTP_LISTEN);
        let mut text = format!(
            "# Written by `keyway dev`, which keeps your edits and changes only the ports.\n\n\
             listen = \"{listen}\"\nhttp_listen = \"{http_listen}\"\ndatabase = \"{DATABASE}\"\ndatabase_logins = true\n\n\
             [control]\nuser = \"{SUPERUSER}\"\npassword = {password}\n\n\
             [[users]]\nname = \"{SUPERUSER}\"\npassword = {password}\nadmin = true\n"
        );
        for n in 1..=machines {
            let (name, address) = (machine_name(n), loopback(DEFAULT_PORT + n));
            text += &format!("\n[[machines]]\nname = \"{name}\"\nurl = \"postgres://{address}/{DATABASE}\"\n");
        }
        Ok(Plan { listen, last_port: DEFAULT_PORT, http_listen: Some(http_listen), document: text.parse()? })
    }

    /// Commits the folder to this many machines and to the password, before any server is made with it.
    pub fn save(&self, mut plan: Plan, options: &Options, machines: u16) -> Result<Config> {
        plan.choose_http_port(options, machines)?;
        let (path, text) = (self.config_path(), plan.document.to_string());
        if fs::read_to_string(&path).ok().as_ref() != Some(&text) {
            write_private(&path, &text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        for data in (1..=machines).map(|n| self.data(n)) {
            fs::create_dir_all(&data).with_context(|| format!("cannot create {}", data.display()))?;
        }
        Ok(Config::load(&path)?)
    }
}

impl Plan {
    fn point_at_machines(&mut self, machines: u16) {
        for index in 0.. {
            // `get_mut` would create a missing key, so the entry is read through `get`.
            let Some(entry) = self.document.get("machines").and_then(|list| list.get(index)) else { break };
            let text = |key| entry.get(key).and_then(Item::as_str);
            let Some(address) = text("url").and_then(|url| url.parse::<Address>().ok()) else { continue };
            let named = (1..=machines).find(|&n| text("name") == Some(&machine_name(n)));
            // A machine that was added may be another database of one of these servers, or be far away.
            let number = named.filter(|_| is_local(&address)).or(server_at(&address, self.last_port, machines));
            if let Some(number) = number
                && address.hosts[0].port != self.listen.port() + number
            {
                let moved = address.on_port(self.listen.port() + number);
                replace(&mut self.document["machines"][index]["url"], moved);
            }
        }
    }

    fn choose_http_port(&mut self, options: &Options, machines: u16) -> Result<()> {
        let taken = self.listen.port()..=self.listen.port() + machines;
        let chosen = match (options.http_port, self.http_listen) {
            (Some(port), saved) => {
                ensure!(!taken.contains(&port), "--http-port {port} is the port of the proxy or of a machine");
                let address = saved.map_or(loopback(port), |saved| SocketAddr::new(saved.ip(), port));
                if !options.no_proxy {
                    check_free(address, "HTTP", "--http-port")?;
                }
                address
            }
            (None, Some(saved)) if taken.contains(&saved.port()) || TcpListener::bind(saved).is_err() => {
                TcpListener::bind((saved.ip(), 0)).and_then(|free| free.local_addr()).context("no port for HTTP")?
            }
            (None, _) => return Ok(()),
        };
        if Some(chosen) != self.http_listen {
            replace(&mut self.document["http_listen"], chosen);
        }
        Ok(())
    }
}

fn is_local(address: &Address) -> bool {
    matches!(&address.hosts[..], [only] if ["127.0.0.1", "localhost"].contains(&only.name.as_str()))
}

/// Which of the servers an address led to while the proxy had `port`.
pub fn server_at(address: &Address, port: u16, machines: u16) -> Option<u16> {
    address.hosts[0].port.checked_sub(port).filter(|number| is_local(address) && (1..=machines).contains(number))
}

pub fn machine_name(number: u16) -> String {
    format!("m{number}")
}

pub fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// Changes a value and keeps the comment beside it.
fn replace(item: &mut Item, text: impl ToString) {
    let mut value = Value::from(text.to_string());
    if let Some(old) = item.as_value() {
        *value.decor_mut() = old.decor().clone();
    }
    *item = Item::Value(value);
}

/// Replaces the file whole, so that a crash can't lose the password.
fn write_private(path: &Path, text: &str) -> std::io::Result<()> {
    let draft = path.with_extension("toml.new");
    fs::remove_file(&draft).ok();
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)
}
