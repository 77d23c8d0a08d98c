//! Shard keys, and the exact conversions from what clients send.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::time::{self, DAY, Written};
use super::{Shard, hash};
use crate::wire::oid;

pub(super) const SEED: u64 = 4096;

/// Types whose equal values hash and sort alike.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "lowercase")]
pub enum KeyKind {
    Integer,
    Text,
    Uuid,
    Date,
    Timestamp,
    Timestamptz,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key<'a> {
    Integer(i64),
    Text(Cow<'a, [u8]>),
    Uuid([u8; 16]),
    Date(i32),
    Timestamp(i64),
    Timestamptz(i64),
}

/// What a value means as a key of some kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyValue<'a> {
    Key(Key<'a>),
    Null,
    /// Only Postgres can say what it equals, or that it is invalid.
    Unknown,
}

impl Key<'_> {
    /// In a table that is sharded by the hash of this one column.
    pub fn shard(&self) -> Shard {
        Shard::from_hash(self.hash(SEED))
    }

    pub fn into_owned(self) -> Key<'static> {
        match self {
            Key::Text(text) => Key::Text(text.into_owned().into()),
            Key::Integer(value) => Key::Integer(value),
            Key::Uuid(uuid) => Key::Uuid(uuid),
            Key::Date(days) => Key::Date(days),
            Key::Timestamp(time) => Key::Timestamp(time),
            Key::Timestamptz(time) => Key::Timestamptz(time),
        }
    }

    pub(super) fn hash(&self, seed: u64) -> u64 {
        match self {
            Key::Integer(value) | Key::Timestamp(value) | Key::Timestamptz(value) => hash::integer(*value, seed),
            Key::Text(text) => hash::bytes(text, seed),
            Key::Uuid(uuid) => hash::bytes(uuid, seed),
            Key::Date(days) => hash::integer(time::midnight(*days).unwrap_or(0), seed),
        }
    }

    /// Bytes that sort as the values do, text by its own bytes. No value's bytes begin another's.
    pub fn sortable(&self) -> Vec<u8> {
        match self {
            Key::Integer(value) | Key::Timestamp(value) | Key::Timestamptz(value) => {
                (value ^ i64::MIN).to_be_bytes().into()
            }
            Key::Text(text) => [&text[..], &[0]].concat(),
            Key::Uuid(uuid) => uuid.into(),
            Key::Date(days) => (days ^ i32::MIN).to_be_bytes().into(),
        }
    }

    /// What a date or a timestamp shows on a clock.
    pub fn local_time(&self) -> Option<i64> {
        match *self {
            Key::Date(days) => time::midnight(days),
            Key::Timestamp(time) => Some(time),
            _ => None,
        }
    }
}

impl<'a> KeyValue<'a> {
    pub fn known(self) -> Option<Key<'a>> {
        if let Self::Key(key) = self { Some(key) } else { None }
    }
}

/// As the key's type would read it.
impl std::fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Key::Integer(value) => write!(f, "{value}"),
            Key::Text(text) => f.write_str(&String::from_utf8_lossy(text)),
            Key::Uuid(uuid) => write!(f, "{:032x}", u128::from_be_bytes(*uuid)),
            Key::Date(i32::MAX) | Key::Timestamp(i64::MAX) | Key::Timestamptz(i64::MAX) => f.write_str("infinity"),
            Key::Date(i32::MIN) | Key::Timestamp(i64::MIN) | Key::Timestamptz(i64::MIN) => f.write_str("-infinity"),
            &Key::Date(days) => time::print(f, days.into(), None),
            Key::Timestamp(at) => time::print(f, at.div_euclid(DAY), Some((at.rem_euclid(DAY), ""))),
            Key::Timestamptz(at) => time::print(f, at.div_euclid(DAY), Some((at.rem_euclid(DAY), "+00"))),
        }
    }
}

impl KeyKind {
    pub fn of_type(type_oid: u32) -> Option<Self> {
        match type_oid {
            oid::INT2 | oid::INT4 | oid::INT8 => Some(Self::Integer),
            oid::TEXT | oid::VARCHAR => Some(Self::Text),
            oid::UUID => Some(Self::Uuid),
            oid::DATE => Some(Self::Date),
            oid::TIMESTAMP => Some(Self::Timestamp),
            oid::TIMESTAMPTZ => Some(Self::Timestamptz),
            _ => None,
        }
    }

    /// The widest type of this kind.
    pub fn type_name(self) -> &'static str {
        match self {
            Self::Integer => "pg_catalog.int8",
            Self::Text => "pg_catalog.text",
            Self::Uuid => "pg_catalog.uuid",
            Self::Date => "pg_catalog.date",
            Self::Timestamp => "pg_catalog.timestamp",
            Self::Timestamptz => "pg_catalog.timestamptz",
        }
    }

    pub fn is_time(self) -> bool {
        matches!(self, Self::Date | Self::Timestamp | Self::Timestamptz)
    }

    /// Reads a value as the type's input function would. Text that some supported version of
    /// Postgres accepts always gives a key, except for a time that depends on the session's settings.
    pub fn read_text<'a>(self, text: impl Into<Cow<'a, [u8]>>) -> KeyValue<'a> {
        let text = text.into();
        let key = match self {
            Self::Integer => integer(&text).map(Key::Integer),
            Self::Text => Some(Key::Text(text)),
            Self::Uuid => uuid(&text).map(Key::Uuid),
            Self::Date => Written::read(&text).map(|written| Key::Date(written.days)),
            Self::Timestamp => Written::read(&text).and_then(|written| written.local()).map(Key::Timestamp),
            Self::Timestamptz => Written::read(&text).and_then(|written| written.instant()).map(Key::Timestamptz),
        };
        key.map_or(KeyValue::Unknown, KeyValue::Key)
    }

    /// Reads the binary form of a type of this kind.
    pub fn read_binary(self, bytes: &[u8]) -> KeyValue<'_> {
        let key = match (self, bytes) {
            (Self::Integer, &[a, b]) => Some(Key::Integer(i16::from_be_bytes([a, b]).into())),
            (Self::Integer, &[a, b, c, d]) => Some(Key::Integer(i32::from_be_bytes([a, b, c, d]).into())),
            (Self::Integer, _) => bytes.try_into().ok().map(|bytes| Key::Integer(i64::from_be_bytes(bytes))),
            (Self::Text, _) => Some(Key::Text(bytes.into())),
            (Self::Uuid, _) => bytes.try_into().ok().map(Key::Uuid),
            (Self::Date, _) => bytes.try_into().ok().map(|bytes| Key::Date(i32::from_be_bytes(bytes))),
            (Self::Timestamp, _) => bytes.try_into().ok().map(|bytes| Key::Timestamp(i64::from_be_bytes(bytes))),
            (Self::Timestamptz, _) => bytes.try_into().ok().map(|bytes| Key::Timestamptz(i64::from_be_bytes(bytes))),
        };
        key.map_or(KeyValue::Unknown, KeyValue::Key)
    }
}

fn integer(text: &[u8]) -> Option<i64> {
    // So few digits can't overflow.
    let add = |value: i64, byte: &u8| byte.is_ascii_digit().then(|| value * 10 + i64::from(byte - b'0'));
    let plain = (1..=18).contains(&text.len()).then(|| text.iter().try_fold(0, add));
    plain.flatten().or_else(|| any_integer(text))
}

#[cold]
fn any_integer(text: &[u8]) -> Option<i64> {
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t'..=b'\r');
    let start = text.iter().position(|byte| !is_blank(byte))?;
    let end = text.iter().rposition(|byte| !is_blank(byte))?;
    let (sign, unsigned) = match &text[start..=end] {
        [b'-', rest @ ..] => (-1, rest),
        [b'+', rest @ ..] => (1, rest),
        rest => (1, rest),
    };
    let (radix, digits) = match unsigned {
        [b'0', b'x' | b'X', rest @ ..] => (16, rest),
        [b'0', b'o' | b'O', rest @ ..] => (8, rest),
        [b'0', b'b' | b'B', rest @ ..] => (2, rest),
        rest => (10, rest),
    };
    let mut digits = digits.iter().filter(|&&byte| byte != b'_').peekable();
    digits.peek()?;
    digits.try_fold(0_i64, |value, &byte| {
        let digit = char::from(byte).to_digit(radix)?;
        value.checked_mul(radix.into())?.checked_add(sign * i64::from(digit))
    })
}

fn uuid(text: &[u8]) -> Option<[u8; 16]> {
    let bare = text.strip_prefix(b"{").and_then(|rest| rest.strip_suffix(b"}")).unwrap_or(text);
    let mut digits = bare.iter().filter(|&&byte| byte != b'-');
    let mut value = 0_u128;
    for _ in 0..32 {
        value = value << 4 | u128::from(char::from(*digits.next()?).to_digit(16)?);
    }
    digits.next().is_none().then(|| value.to_be_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shard(kind: KeyKind, text: &str) -> Option<usize> {
        match kind.read_text(text.as_bytes()) {
            KeyValue::Key(key) => Some(key.shard().number()),
            _ => None,
        }
    }

    #[test]
    fn shards_never_change() {
        assert_eq!(shard(KeyKind::Integer, "42"), Some(2095));
        assert_eq!(shard(KeyKind::Integer, "-7"), Some(18));
        assert_eq!(shard(KeyKind::Integer, "9007199254740993"), Some(2339));
        assert_eq!(shard(KeyKind::Text, "acme"), Some(1267));
        assert_eq!(shard(KeyKind::Text, "Zoë"), Some(2882));
        assert_eq!(shard(KeyKind::Uuid, "00000000-0000-0000-0000-000000000001"), Some(2130));
    }

    #[test]
    fn every_spelling_gives_the_same_key() {
        for spelling in [" 42\n", "+42", "0042", "0x2A", "0o52", "0b10_1010", "4_2"] {
            assert_eq!(shard(KeyKind::Integer, spelling), Some(2095), "{spelling}");
        }
        assert_eq!(shard(KeyKind::Uuid, "{00000000000000000000000000000001}"), Some(2130));
        assert_eq!(integer(b"-9223372036854775808"), Some(i64::MIN));
        for invalid in ["", "-", "4 2", "42.0", "9223372036854775808"] {
            assert_eq!(shard(KeyKind::Integer, invalid), None, "{invalid}");
        }
    }

    #[test]
    fn a_time_is_read_only_where_no_setting_could_change_it() {
        let read = |kind: KeyKind, text: &str| kind.read_text(text.as_bytes()).known().map(|key| key.to_string());
        for (kind, text, printed) in [
            (KeyKind::Date, "2024-02-29 23:00 -08", "2024-02-29"),
            (KeyKind::Date, "5874897-12-31", "5874897-12-31"),
            (KeyKind::Timestamp, "0044-03-15T12:00:00.5+01 BC", "0044-03-15 12:00:00.500000 BC"),
            (KeyKind::Timestamptz, "2000-01-01 00:00+05:30", "1999-12-31 18:30:00.000000+00"),
            (KeyKind::Timestamptz, "-infinity", "-infinity"),
        ] {
            assert_eq!(read(kind, text).as_deref(), Some(printed));
        }
        for text in
            ["2024-01-02", "01/02/2024 00:00Z", "2023-02-29 00:00Z", "2024-01-02 24:00Z", "now", "2024-01-02 00:00 EST"]
        {
            assert_eq!(read(KeyKind::Timestamptz, text), None, "{text}");
        }
    }
}
