//! From the file's text to checked settings.
//!
//! Errors give the file, the line's number and the key, but never the line: it may hold a password.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use itertools::Itertools;
use toml::Spanned;

use super::value::SecretSource;
use super::{Address, Config, Credentials, Machine, Quota, Secret, TableRule, Tls, User, file};
use crate::error::{Error, Result, code, field};

const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6432);
pub const DEFAULT_HTTP_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9432);
const DEFAULT_POOL_SIZE: u32 = 50;
const MAX_THREADS: u32 = 1024;
/// As many as a set of machines has bits.
pub const MAX_MACHINES: usize = 128;

pub fn default_threads() -> usize {
    thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 8))
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let unreadable = |cause| Error::new(code::CONFIG_FILE, format!("cannot read {}: {cause}", path.display()));
        let bytes = fs::read(path).map_err(unreadable)?;
        let mut directory = std::path::absolute(path).map_err(unreadable)?;
        directory.pop();
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let source = Source { path, directory, text: &String::from_utf8_lossy(bytes) };
        if let Some(offset) = str::from_utf8(bytes).err().map(|bad| bad.valid_up_to()).or(memchr::memchr(0, bytes)) {
            return Err(source.error_at(offset, "the file is not UTF-8 text").hint("Save it as UTF-8."));
        }
        source.resolve(toml::from_str(source.text).map_err(|error| source.describe(&error))?)
    }
}

fn database_user(pool_size: u32) -> User {
    User {
        name: String::new(),
        password: None,
        on_machines: Credentials::default(),
        admin: false,
        pool_size,
        pool_mode: Default::default(),
        fan_out: true,
        consistent_reads: true,
        replica_reads: false,
        quota: Quota::default(),
        key_quota: Quota::default(),
    }
}

struct Source<'a> {
    path: &'a Path,
    /// Where relative paths start.
    directory: PathBuf,
    text: &'a str,
}

impl Source<'_> {
    fn resolve(&self, mut file: file::File) -> Result<Config> {
        let control = file
            .control
            .ok_or_else(|| self.missing("[control]", "the role that Keyway itself uses on the machines"))?;
        if let Some(threads) = file.threads.as_ref().filter(|threads| threads.get_ref().get() > MAX_THREADS) {
            return Err(self.error(threads, format!("expected at most {MAX_THREADS}")));
        }
        let has_client_ca = file.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some());
        if let Some(rule) = file.access.iter().find(|rule| rule.get_ref().method.needs_certificate() && !has_client_ca)
        {
            return Err(self.error(rule, "a rule that asks for a certificate needs client_ca under [tls]"));
        }
        let pool_size = file.pool.size.take().map_or(DEFAULT_POOL_SIZE, NonZeroU32::get);
        if file.users.is_empty() && !file.database_logins {
            return Err(self.missing("[[users]]", "each user who may log in"));
        }
        let directory = file.unix_socket_directory.as_ref();
        Ok(Config {
            listen: file.listen.unwrap_or(DEFAULT_LISTEN),
            http_listen: file.http_listen,
            unix_socket_directory: directory.map(|path| self.existing_file(path, path.get_ref())).transpose()?,
            reuse_port: file.reuse_port,
            database: file.database.map_or_else(|| "keyway".to_owned(), |name| name.0),
            is_first: true,
            timelines: Default::default(),
            threads: file.threads.map_or_else(default_threads, |threads| threads.get_ref().get() as usize),
            io_uring: file.io_uring.unwrap_or(true),
            busy_poll: file.busy_poll.unwrap_or(false),
            pipeline_reads: file.pipeline_reads.unwrap_or(true),
            auto_prepare: file.auto_prepare.unwrap_or(true),
            control: self.credentials(control.user.0, control.password, control.password_command)?,
            machines: self.machines(file.machines)?,
            users: self.users(file.users, pool_size)?,
            database_user: file.database_logins.then(|| database_user(pool_size)),
            access: file.access.into_iter().map(Spanned::into_inner).collect(),
            tables: self.tables(file.tables)?,
            tls: file.tls.map(|tls| self.tls(&tls)).transpose()?,
            pool: file.pool,
            limits: file.limits,
            moves: file.moves,
            rebalance: file.rebalance,
            activity: file.activity,
            log: file.log,
        })
    }

    fn machines(&self, entries: Vec<file::Machine>) -> Result<Vec<Machine>> {
        if entries.is_empty() {
            return Err(self.missing("[[machines]]", "each Postgres server"));
        }
        if let Some(extra) = entries.get(MAX_MACHINES) {
            return Err(self.error(&extra.name, format!("a cluster has at most {MAX_MACHINES} machines")));
        }
        self.distinct("machine", entries.iter().map(|entry| (&entry.name, entry.name.get_ref().0.as_str())))?;
        let mut machines: Vec<Machine> = Vec::new();
        for file::Machine { name, url } in entries {
            let mut address: Address = url.get_ref().parse().map_err(|error: Error| {
                let placed = self.error(&url, error.message());
                error.with(field::CODE, placed.code()).with(field::MESSAGE, placed.message())
            })?;
            if let Some(twin) = machines.iter().find(|other| address.overlaps(&other.address)) {
                return Err(self.error(&url, format!("machine \"{}\" is already this database", twin.name)));
            }
            for path in [&mut address.ssl_root_cert, &mut address.ssl_cert, &mut address.ssl_key].into_iter().flatten()
            {
                *path = self.existing_file(&url, path)?;
            }
            machines.push(Machine { name: name.into_inner().0, address });
        }
        Ok(machines)
    }

    fn users(&self, entries: Vec<file::User>, pool_size: u32) -> Result<Vec<User>> {
        self.distinct("user", entries.iter().map(|entry| (&entry.name, entry.name.get_ref().0.as_str())))?;
        entries.into_iter().map(|entry| self.user(entry, pool_size)).collect()
    }

    fn user(&self, entry: file::User, pool_size: u32) -> Result<User> {
        let name = entry.name.get_ref().0.clone();
        if entry.trust == entry.password.is_some() {
            let (fault, hint) = if entry.trust {
                ("both a password and trust = true", "Remove one. The password for the machines is machine_password.")
            } else {
                ("no password", "Give it one, or set trust = true to let anyone log in under this name.")
            };
            return Err(self.error(&entry.name, format!("user \"{name}\" has {fault}")).hint(hint));
        }
        let password = self.secret(entry.password)?;
        let role = entry.machine_user.map_or_else(|| name.clone(), |name| name.0);
        let mut on_machines = self.credentials(role, entry.machine_password, entry.machine_password_command)?;
        if on_machines.password.is_none() && on_machines.command.is_none() {
            on_machines.password = password.clone();
        }
        let quota = |rate: Option<NonZeroU32>, concurrency: Option<NonZeroU32>| Quota {
            rate: rate.map(NonZeroU32::get),
            concurrency: concurrency.map(NonZeroU32::get),
        };
        Ok(User {
            name,
            password,
            on_machines,
            admin: entry.admin,
            pool_size: entry.pool_size.map_or(pool_size, NonZeroU32::get),
            pool_mode: entry.pool_mode,
            fan_out: entry.fan_out.unwrap_or(true),
            consistent_reads: entry.consistent_reads.unwrap_or(true),
            replica_reads: entry.replica_reads,
            quota: quota(entry.max_rate, entry.max_concurrency),
            key_quota: quota(entry.max_key_rate, entry.max_key_concurrency),
        })
    }

    fn credentials(
        &self,
        user: String,
        password: Option<Spanned<SecretSource>>,
        command: Option<Spanned<String>>,
    ) -> Result<Credentials> {
        if let Some(command) = command.as_ref().filter(|_| password.is_some()) {
            return Err(self.error(command, "expected a password or a command for it, not both"));
        }
        let command = command.map(|command| Secret(command.into_inner()));
        Ok(Credentials { user, password: self.secret(password)?, command, keys: None })
    }

    fn tables(&self, entries: Vec<file::TableSection>) -> Result<Vec<TableRule>> {
        self.distinct("table", entries.iter().map(|entry| (&entry.name, entry.name.get_ref().as_str())))?;
        let rule = |file::TableSection { name, key, reference }| {
            if name.get_ref().trim().is_empty() || name.get_ref().contains('\0') {
                return Err(self.error(&name, "expected a table's name"));
            }
            if key.is_some() == reference {
                let fault = format!("table \"{}\" needs either a key or reference = true", name.get_ref());
                return Err(self.error(&name, fault).hint("A plain table needs no [[tables]] section."));
            }
            Ok(TableRule { name: name.into_inner(), key: key.map(|name| name.0) })
        };
        entries.into_iter().map(rule).collect()
    }

    fn tls(&self, tls: &file::Tls) -> Result<Tls> {
        let existing = |path: &Spanned<PathBuf>| self.existing_file(path, path.get_ref());
        let client_ca = tls.client_ca.as_ref().map(existing).transpose()?;
        Ok(Tls { certificate: existing(&tls.certificate)?, key: existing(&tls.key)?, require: tls.require, client_ca })
    }

    fn secret(&self, source: Option<Spanned<SecretSource>>) -> Result<Option<Secret>> {
        let Some(source) = source else { return Ok(None) };
        let text = match source.get_ref() {
            SecretSource::Text(text) => text.clone(),
            SecretSource::Env(name) => env::var(name).map_err(|cause| {
                let fault = if cause == env::VarError::NotPresent { "not set" } else { "not UTF-8 text" };
                self.error(&source, format!("the environment variable {name} is {fault}"))
            })?,
            SecretSource::File(path) => {
                let path = self.directory.join(path);
                let text = fs::read_to_string(&path)
                    .map_err(|cause| self.error(&source, format!("cannot read {}: {cause}", path.display())))?;
                text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()
            }
        };
        if text.is_empty() || text.contains('\0') {
            return Err(self.error(&source, "a password can't be empty or hold a zero byte"));
        }
        Ok(Some(Secret(text)))
    }

    fn existing_file<T>(&self, place: &Spanned<T>, path: &Path) -> Result<PathBuf> {
        // A key pasted in place of its path must not be quoted back.
        if path.to_string_lossy().contains("-----BEGIN") {
            return Err(self.error(place, "expected the path of a PEM file, not its contents"));
        }
        let path = self.directory.join(path);
        match fs::metadata(&path) {
            Ok(_) => Ok(path),
            Err(cause) => Err(self.error(place, format!("cannot read {}: {cause}", path.display()))),
        }
    }

    fn distinct<'a, T: 'a>(&self, kind: &str, names: impl Iterator<Item = (&'a Spanned<T>, &'a str)>) -> Result<()> {
        let Some((place, name)) = names.duplicates_by(|(_, name)| *name).next() else { return Ok(()) };
        Err(self.error(place, format!("{kind} \"{name}\" is listed twice")))
    }

    fn describe(&self, error: &toml::de::Error) -> Error {
        // Serde's "invalid type: string ..., expected ..." quotes the value.
        let quotes_value = ["invalid type", "invalid value"].iter().any(|start| error.message().starts_with(start));
        let message = match error.message().rsplit_once(", expected ") {
            Some((_, wanted)) if quotes_value => match wanted {
                "a nonzero u32" => "expected a whole number above zero".to_owned(),
                "a sequence" => {
                    "expected a list of sections, each headed by its name in [[double brackets]]".to_owned()
                }
                _ => format!("expected {wanted}"),
            },
            _ => error.message().replace("unknown field", "unknown key").replace("missing field", "missing key"),
        };
        self.error_at(error.span().map_or(0, |span| span.start), message)
    }

    fn error<T>(&self, place: &Spanned<T>, message: impl Display) -> Error {
        self.error_at(place.span().start, message)
    }

    fn error_at(&self, offset: usize, message: impl Display) -> Error {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let line = before.matches('\n').count() + 1;
        // Only a bare key that opens the line is safe to repeat.
        let key = before.rsplit('\n').next().and_then(|start| start.trim_end().strip_suffix('=')).map(str::trim);
        let key = key.filter(|key| !key.is_empty() && key.chars().all(|c| c.is_ascii_lowercase() || c == '_'));
        let key = key.map(|key| format!("{key}: ")).unwrap_or_default();
        Error::new(code::CONFIG_FILE, format!("{}:{line}: {key}{message}", self.path.display()))
    }

    fn missing(&self, section: &str, purpose: &str) -> Error {
        Error::new(code::CONFIG_FILE, format!("{}: there is no {section} section", self.path.display()))
            .hint(format!("Add one for {purpose}."))
    }
}
