//! A machine's address, as a `postgres://` URL.

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

use super::{Address, Host, SslMode};
use crate::error::{Error, Result, code};

const MAX_HOSTS: usize = 16;
const ESCAPED_IN_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_NAME.remove(b'/');

impl SslMode {
    const ALL: [Self; 5] = [Self::Disable, Self::Prefer, Self::Require, Self::VerifyCa, Self::VerifyFull];

    pub fn name(self) -> &'static str {
        match self {
            Self::Disable => "disable",
            Self::Prefer => "prefer",
            Self::Require => "require",
            Self::VerifyCa => "verify-ca",
            Self::VerifyFull => "verify-full",
        }
    }
}

/// No error quotes any part of the URL: a mistyped one can hold a password anywhere.
impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.split('?').next().is_some_and(|before_options| before_options.contains('@')) {
            return Err(has_credentials());
        }
        // A list of hosts is no part of a URL, so each is read in a URL of its own.
        let (scheme, rest) = text.split_at(text.find("://").map_or(0, |at| at + 3));
        let (list, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let urls = list.split(',').map(|host| Url::parse(&format!("{scheme}{host}{tail}")));
        let urls: Vec<Url> = urls.try_collect().map_err(|cause| malformed(&format!("is not valid: {cause}")))?;
        let url = &urls[0];
        if !matches!(url.scheme(), "postgres" | "postgresql") {
            return Err(malformed("must start with postgres://"));
        }
        if url.fragment().is_some() {
            return Err(malformed("must have any # written as %23"));
        }
        let hosts = urls.iter().map(Host::of).collect::<Result<Vec<Host>>>()?;
        if hosts.len() > MAX_HOSTS || !hosts.iter().all_unique() {
            return Err(malformed(&format!("must name each host once, and at most {MAX_HOSTS}")));
        }
        let database = decode(url.path().strip_prefix('/').unwrap_or_default())?.into_owned();
        if database.is_empty() {
            return Err(malformed("names no database"));
        }
        let mut address = Self::new(hosts, database);
        for option in url.query().unwrap_or_default().split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            address.set_option(name, &decode(value)?)?;
        }
        match (address.ssl_mode, &address.ssl_root_cert) {
            // Any site can get a certificate from the system's roots.
            (SslMode::VerifyCa, None) => Err(malformed("needs an sslrootcert for sslmode=verify-ca")),
            (SslMode::Disable | SslMode::Prefer | SslMode::Require, Some(_)) => {
                Err(malformed("has an sslrootcert, which only sslmode=verify-full and verify-ca check"))
            }
            _ if address.ssl_cert.is_some() != address.ssl_key.is_some() => {
                Err(malformed("must have both sslcert and sslkey, or neither"))
            }
            _ => Ok(address),
        }
    }
}

impl Host {
    fn of(url: &Url) -> Result<Self> {
        let name = match url.host() {
            Some(url::Host::Ipv6(address)) => address.to_string(),
            Some(host) => host.to_string().to_ascii_lowercase(),
            None => return Err(malformed("names no host")),
        };
        match url.port().unwrap_or(5432) {
            _ if name.contains('%') => Err(malformed("must name hosts that are reached over TCP")),
            0 => Err(malformed("can't have port 0")),
            port => Ok(Self { name, port }),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, close) = if self.name.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "{open}{}{close}:{}", self.name, self.port)
    }
}

impl Address {
    pub fn new(hosts: Vec<Host>, database: String) -> Self {
        Self { hosts, database, ssl_mode: SslMode::Prefer, ssl_root_cert: None, ssl_cert: None, ssl_key: None }
    }

    /// Each with libpq's name for it.
    pub fn ssl_files(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let all = [("sslrootcert", &self.ssl_root_cert), ("sslcert", &self.ssl_cert), ("sslkey", &self.ssl_key)];
        all.into_iter().filter_map(|(name, file)| Some((name, file.as_ref()?)))
    }

    pub fn host_list(&self) -> String {
        self.hosts.iter().join(",")
    }

    pub fn is_same_place(&self, other: &Self) -> bool {
        self.hosts == other.hosts && self.database == other.database
    }

    /// Whether both lead to one database.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.database == other.database && self.hosts.iter().any(|host| other.hosts.contains(host))
    }

    /// The same, with its first host on another port.
    pub fn on_port(mut self, port: u16) -> Self {
        self.hosts[0].port = port;
        self
    }

    fn set_option(&mut self, name: &str, value: &str) -> Result<()> {
        match name {
            "sslmode" => {
                let mode = SslMode::ALL.into_iter().find(|mode| mode.name() == value);
                self.ssl_mode = mode.ok_or_else(|| {
                    malformed("must have an sslmode of disable, prefer, require, verify-ca or verify-full")
                })?;
            }
            "sslrootcert" | "sslcert" | "sslkey" if value.is_empty() => {
                return Err(malformed(&format!("has an empty {name}")));
            }
            "sslrootcert" => self.ssl_root_cert = Some(value.into()),
            "sslcert" => self.ssl_cert = Some(value.into()),
            "sslkey" => self.ssl_key = Some(value.into()),
            "user" | "password" => return Err(has_credentials()),
            _ => return Err(malformed("takes no options but sslmode, sslrootcert, sslcert and sslkey")),
        }
        Ok(())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let database = utf8_percent_encode(&self.database, ESCAPED_IN_NAME);
        write!(f, "postgres://{}/{database}", self.host_list())?;
        let mut separator = '?';
        if self.ssl_mode != SslMode::Prefer {
            write!(f, "?sslmode={}", self.ssl_mode.name())?;
            separator = '&';
        }
        for (name, file) in self.ssl_files() {
            write!(f, "{separator}{name}={}", utf8_percent_encode(&file.to_string_lossy(), ESCAPED_IN_PATH))?;
            separator = '&';
        }
        Ok(())
    }
}

fn decode(text: &str) -> Result<Cow<'_, str>> {
    let decoded = percent_decode_str(text).decode_utf8().ok().filter(|decoded| !decoded.contains('\0'));
    decoded.ok_or_else(|| malformed("has a % escape that isn't text"))
}

fn malformed(fault: &str) -> Error {
    Error::new(code::INVALID_PARAMETER, format!("a machine's URL {fault}"))
        .hint("Write it as postgres://host:5432/database?sslmode=verify-full&sslrootcert=ca.pem; the options may be left out.")
}

fn has_credentials() -> Error {
    Error::new(code::INVALID_PARAMETER, "a machine's URL can't hold a user or a password")
        .hint("Put them under [control] and [[users]] in the config file. URLs are stored and shown.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_what_it_parsed() {
        for url in [
            "postgres://db1.example:5432/shop",
            "postgres://a:1,[::1]:2,b:5432/shop?sslmode=require",
            "postgres://[::1]:6000/my%20shop%2F%40?sslmode=disable",
            "postgres://127.0.0.1:1/a?sslmode=verify-full&sslrootcert=/etc/a%2Bb%26c/ca.pem",
            "postgres://h:1/a?sslmode=verify-ca&sslrootcert=ca.pem&sslcert=own.pem&sslkey=own.key",
        ] {
            assert_eq!(url.parse::<Address>().unwrap().to_string(), url);
        }
    }

    #[test]
    fn fills_in_defaults_and_decodes() {
        let address: Address = "postgresql://[::1]/caf%C3%A9".parse().unwrap();
        assert_eq!((address.host_list().as_str(), address.database.as_str()), ("[::1]:5432", "café"));
        assert_eq!(address.ssl_mode, SslMode::Prefer);
        let address: Address = "postgres://h/d?sslrootcert=pg@15/a+b.pem&sslmode=verify-full".parse().unwrap();
        assert_eq!(address.ssl_root_cert, Some("pg@15/a+b.pem".into()));
    }

    #[test]
    fn refuses_without_quoting() {
        for (url, fault) in [
            ("postgres://app:hunter2@h/d", "user or a password"),
            ("postgres://app:1/hunter2@h/d", "user or a password"),
            ("postgres://h/d?password=hunter2", "user or a password"),
            ("postgres://app:hunter2?@h/d", "not valid"),
            ("host=h password=hunter2", "not valid"),
            ("mysql://h/d", "postgres://"),
            ("postgres:///d", "no host"),
            ("postgres://a,b,A:5432/d", "each host once"),
            ("postgres://a,/d", "no host"),
            ("postgres://%2Ftmp/d", "over TCP"),
            ("postgres://h:0/d", "port 0"),
            ("postgres://h", "no database"),
            ("postgres://h/d%00", "escape"),
            ("postgres://h/d?sslmode=hunter2", "sslmode"),
            ("postgres://h/d?hunter2", "no options"),
            ("postgres://h/d?sslmode=require&sslrootcert=ca.pem", "only sslmode=verify-full"),
            ("postgres://h/d?sslmode=verify-ca", "needs an sslrootcert"),
            ("postgres://h/d?sslcert=own.pem", "both sslcert and sslkey"),
        ] {
            let error = url.parse::<Address>().unwrap_err();
            assert!(error.message().contains(fault) && !error.to_string().contains("hunter2"), "{url}: {error}");
        }
    }
}
