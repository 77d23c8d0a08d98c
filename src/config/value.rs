//! The kinds of value that the file holds, each checked as it is read.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;

use super::HttpListen;

/// Postgres truncates longer names, so two that differ could come to mean the same.
const MAX_NAME_BYTES: usize = 63;
/// Keeps every deadline far from overflowing the clock.
const MAX_INTERVAL: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let valid = (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.contains(char::is_control);
        valid.then_some(Self(text)).ok_or("expected a name of 1 to 63 bytes, with no control characters")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub SocketAddr);

impl TryFrom<String> for Listen {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        listen_address(&text).map(Self)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct ListenOrOff(pub HttpListen);

impl TryFrom<String> for ListenOrOff {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl FromStr for HttpListen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "off" { Ok(Self::Off) } else { listen_address(text).map(Self::At) }
    }
}

/// Reads `host:port`. A name that has both kinds of address means its IPv4 one.
pub fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    address.ok_or("expected an address and a port, such as \"127.0.0.1:6432\" or \"[::]:6432\"")
}

/// Accepts any value, so that a bare number gets the message that names the units.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Interval(pub Duration);

impl TryFrom<toml::Value> for Interval {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value.as_str().and_then(|text| humantime::parse_duration(text).ok()) {
            Some(duration) if (Duration::from_millis(1)..=MAX_INTERVAL).contains(&duration) => Ok(Self(duration)),
            Some(_) => Err("expected a duration from 1ms to 365d"),
            None => Err("expected a duration with its unit, such as \"500ms\", \"30s\" or \"10m\""),
        }
    }
}

impl FromStr for Interval {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::try_from(toml::Value::from(text))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Size(pub usize);

impl TryFrom<toml::Value> for Size {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let bytes = match value {
            toml::Value::Integer(bytes) => isize::try_from(bytes).ok(),
            toml::Value::String(text) => text.parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok()),
            _ => None,
        };
        let bytes = bytes.filter(|bytes| *bytes > 0).map(|bytes| Self(bytes.unsigned_abs()));
        bytes.ok_or("expected a size above zero, such as \"64KiB\" or \"256MiB\"")
    }
}

/// Bytes a second; absent for no limit.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Rate(pub Option<usize>);

impl TryFrom<toml::Value> for Rate {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value.as_str() {
            Some("unlimited") => Ok(Self(None)),
            Some(text) => Size::try_from(toml::Value::from(text.trim_end_matches("/s"))).map(|size| Self(Some(size.0))),
            None => Size::try_from(value).map(|size| Self(Some(size.0))),
        }
        .map_err(|_| "expected a rate, such as \"10MiB/s\", or \"unlimited\"")
    }
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        toml::Value::from(text).try_into().map_err(|_| "expected a rate, such as 10MiB/s, or unlimited")
    }
}

/// A part of a whole, from 0 to 1.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Share(pub f64);

impl TryFrom<toml::Value> for Share {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        value.as_str().unwrap_or_default().parse()
    }
}

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
        let share = percent.filter(|percent| (0.0..=100.0).contains(percent)).map(|percent| Self(percent / 100.0));
        share.ok_or("expected a percentage from \"0%\" to \"100%\"")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum SecretSource {
    Text(String),
    Env(String),
    File(PathBuf),
}

impl TryFrom<toml::Value> for SecretSource {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let only = |key| value.as_table().filter(|table| table.len() == 1)?.get(key)?.as_str().map(str::to_owned);
        (value.as_str().map(|text| Self::Text(text.to_owned())))
            .or_else(|| only("env").map(Self::Env))
            .or_else(|| only("file").map(|path| Self::File(path.into())))
            .ok_or("expected \"text\", { env = \"NAME\" } or { file = \"path\" }")
    }
}
