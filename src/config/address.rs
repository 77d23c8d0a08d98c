//! A machine's address, as a `postgres://` URL.

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::{Host, Url};

use super::{Address, SslMode};
use crate::error::{Error, Result, code};

const ESCAPED_IN_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_NAME.remove(b'/');

impl SslMode {
    const ALL: [Self; 4] = [Self::Disable, Self::Prefer, Self::Require, Self::VerifyFull];

    fn name(self) -> &'static str {
        match self {
            Self::Disable => "disable",
            Self::Prefer => "prefer",
            Self::Require => "require",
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
        let url = Url::parse(text).map_err(|cause| malformed(&format!("is not valid: {cause}")))?;
        if !matches!(url.scheme(), "postgres" | "postgresql") {
            return Err(malformed("must start with postgres://"));
        }
        if url.fragment().is_some() {
            return Err(malformed("must have any # written as %23"));
        }
        let host = match url.host() {
            Some(Host::Ipv6(address)) => address.to_string(),
            Some(host) => host.to_string(),
            None => return Err(malformed("names no host")),
        };
        if host.contains([',', '%']) {
            return Err(malformed("must name one host, reached over TCP"));
        }
        let port = url.port().unwrap_or(5432);
        if port == 0 {
            return Err(malformed("can't have port 0"));
        }
        let database = decode(url.path().strip_prefix('/').unwrap_or_default())?.into_owned();
        if database.is_empty() {
            return Err(malformed("names no database"));
        }
        let mut address = Self { host, port, database, ssl_mode: SslMode::Prefer, ssl_root_cert: None };
        for option in url.query().unwrap_or_default().split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            address.set_option(name, &decode(value)?)?;
        }
        if address.ssl_root_cert.is_some() && address.ssl_mode != SslMode::VerifyFull {
            return Err(malformed("has an sslrootcert, which only sslmode=verify-full checks"));
        }
        Ok(address)
    }
}

impl Address {
    fn set_option(&mut self, name: &str, value: &str) -> Result<()> {
        match name {
            "sslmode" => {
                let mode = SslMode::ALL.into_iter().find(|mode| mode.name() == value);
                self.ssl_mode =
                    mode.ok_or_else(|| malformed("must have an sslmode of disable, prefer, require or verify-full"))?;
            }
            "sslrootcert" if value.is_empty() => return Err(malformed("has an empty sslrootcert")),
            "sslrootcert" => self.ssl_root_cert = Some(PathBuf::from(value)),
            "user" | "password" => return Err(has_credentials()),
            _ => return Err(malformed("takes no options but sslmode and sslrootcert")),
        }
        Ok(())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, close) = if self.host.contains(':') { ("[", "]") } else { ("", "") };
        let database = utf8_percent_encode(&self.database, ESCAPED_IN_NAME);
        write!(f, "postgres://{open}{}{close}:{}/{database}", self.host, self.port)?;
        let mut separator = '?';
        if self.ssl_mode != SslMode::Prefer {
            write!(f, "?sslmode={}", self.ssl_mode.name())?;
            separator = '&';
        }
        if let Some(file) = &self.ssl_root_cert {
            write!(f, "{separator}sslrootcert={}", utf8_percent_encode(&file.to_string_lossy(), ESCAPED_IN_PATH))?;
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
            "postgres://[::1]:6000/my%20shop%2F%40?sslmode=disable",
            "postgres://127.0.0.1:1/a?sslmode=verify-full&sslrootcert=/etc/a%2Bb%26c/ca.pem",
        ] {
            assert_eq!(url.parse::<Address>().unwrap().to_string(), url);
        }
    }

    #[test]
    fn fills_in_defaults_and_decodes() {
        let address: Address = "postgresql://[::1]/caf%C3%A9".parse().unwrap();
        assert_eq!((address.host.as_str(), address.port, address.database.as_str()), ("::1", 5432, "café"));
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
            ("postgres://a,b/d", "one host"),
            ("postgres://h:0/d", "port 0"),
            ("postgres://h", "no database"),
            ("postgres://h/d%00", "escape"),
            ("postgres://h/d?sslmode=hunter2", "sslmode"),
            ("postgres://h/d?hunter2", "no options"),
            ("postgres://h/d?sslmode=require&sslrootcert=ca.pem", "only sslmode=verify-full"),
        ] {
            let error = url.parse::<Address>().unwrap_err();
            assert!(error.message().contains(fault) && !error.to_string().contains("hunter2"), "{url}: {error}");
        }
    }
}
