//! The kinds of value that the file holds, each checked as it is read.

use std::fmt::Display;
use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;
use serde::de::{Deserializer, Error};
use toml::Value;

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

pub fn listen<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    listen_address(&String::deserialize(from)?).map(Some).map_err(D::Error::custom)
}

pub fn http_listen<'de, D: Deserializer<'de>>(from: D) -> Result<HttpListen, D::Error> {
    String::deserialize(from)?.parse().map_err(D::Error::custom)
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

pub fn count<'de, D: Deserializer<'de>, T: TryFrom<u32, Error: Display>>(from: D) -> Result<T, D::Error> {
    NonZeroU32::deserialize(from)?.get().try_into().map_err(D::Error::custom)
}

/// Accepts any value, so that a bare number gets the message that names the units.
fn with_unit<'de, D: Deserializer<'de>, T>(from: D, parse: fn(&str) -> Result<T, &'static str>) -> Result<T, D::Error> {
    parse(Value::deserialize(from)?.as_str().unwrap_or_default()).map_err(D::Error::custom)
}

pub fn interval<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    with_unit(from, parse_interval)
}

pub fn some_interval<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    interval(from).map(Some)
}

pub fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    match humantime::parse_duration(text) {
        Ok(duration) if (Duration::from_millis(1)..=MAX_INTERVAL).contains(&duration) => Ok(duration),
        Ok(_) => Err("expected a duration from 1ms to 365d"),
        Err(_) => Err("expected a duration with its unit, such as \"500ms\", \"30s\" or \"10m\""),
    }
}

pub fn share<'de, D: Deserializer<'de>, T: From<f64>>(from: D) -> Result<T, D::Error> {
    with_unit(from, parse_share).map(T::from)
}

/// A part of a whole, from 0 to 1.
pub fn parse_share(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let share = percent.filter(|percent| (0.0..=100.0).contains(percent)).map(|percent| percent / 100.0);
    share.ok_or("expected a percentage from \"0%\" to \"100%\"")
}

fn bytes(value: &Value) -> Option<usize> {
    let bytes = match value {
        Value::Integer(bytes) => isize::try_from(*bytes).ok()?,
        other => other.as_str()?.parse::<ByteSize>().ok()?.as_u64().try_into().ok()?,
    };
    (bytes > 0).then_some(bytes.unsigned_abs())
}

pub fn size<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    let expected = "expected a size above zero, such as \"64KiB\" or \"256MiB\"";
    bytes(&Value::deserialize(from)?).ok_or_else(|| D::Error::custom(expected))
}

pub fn message_size<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    let size = Some(size(from)?).filter(|size| (1 << 10..=1 << 30).contains(size));
    size.ok_or_else(|| D::Error::custom("expected a size from 1KiB to 1GiB, which is Postgres's own limit"))
}

/// Bytes a second; absent for no limit.
#[derive(Clone, Copy)]
pub struct Rate(pub Option<usize>);

impl Rate {
    fn of(value: &Value) -> Option<Self> {
        let bytes = match value.as_str() {
            Some("unlimited") => return Some(Self(None)),
            Some(text) => bytes(&text.trim_end_matches("/s").into())?,
            None => bytes(value)?,
        };
        Some(Self(Some(bytes)))
    }
}

pub fn rate<'de, D: Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    let rate = Rate::of(&Value::deserialize(from)?).map(|rate| rate.0);
    rate.ok_or_else(|| D::Error::custom("expected a rate, such as \"10MiB/s\", or \"unlimited\""))
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::of(&text.into()).ok_or("expected a rate, such as 10MiB/s, or unlimited")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub enum SecretSource {
    Text(String),
    Env(String),
    File(PathBuf),
}

impl TryFrom<Value> for SecretSource {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let only = |key| value.as_table().filter(|table| table.len() == 1)?.get(key)?.as_str().map(str::to_owned);
        (value.as_str().map(|text| Self::Text(text.to_owned())))
            .or_else(|| only("env").map(Self::Env))
            .or_else(|| only("file").map(|path| Self::File(path.into())))
            .ok_or("expected \"text\", { env = \"NAME\" } or { file = \"path\" }")
    }
}
