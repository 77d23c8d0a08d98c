//! Shard keys, and the exact conversions from what clients send.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{Shard, hash};
use crate::wire::oid;

const SEED: u64 = 4096;

/// Types that hash alike. Tables whose keys are of one kind are co-located.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "lowercase")]
pub enum KeyKind {
    Integer,
    Text,
    Uuid,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key<'a> {
    Integer(i64),
    Text(Cow<'a, [u8]>),
    Uuid([u8; 16]),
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
    pub fn shard(&self) -> Shard {
        Shard::from_hash(match self {
            Key::Integer(value) => hash::integer(*value, SEED),
            Key::Text(text) => hash::bytes(text, SEED),
            Key::Uuid(uuid) => hash::bytes(uuid, SEED),
        })
    }
}

/// As the key's type would read it.
impl std::fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Key::Integer(value) => write!(f, "{value}"),
            Key::Text(text) => f.write_str(&String::from_utf8_lossy(text)),
            Key::Uuid(uuid) => write!(f, "{:032x}", u128::from_be_bytes(*uuid)),
        }
    }
}

impl KeyKind {
    pub fn of_type(type_oid: u32) -> Option<Self> {
        match type_oid {
            oid::INT2 | oid::INT4 | oid::INT8 => Some(Self::Integer),
            oid::TEXT | oid::VARCHAR => Some(Self::Text),
            oid::UUID => Some(Self::Uuid),
            _ => None,
        }
    }

    /// The widest type of this kind.
    pub fn type_name(self) -> &'static str {
        match self {
            Self::Integer => "pg_catalog.int8",
            Self::Text => "pg_catalog.text",
            Self::Uuid => "pg_catalog.uuid",
        }
    }

    /// Reads a value as the type's input function would. Text that some supported version of
    /// Postgres accepts always gives a key.
    pub fn read_text<'a>(self, text: impl Into<Cow<'a, [u8]>>) -> KeyValue<'a> {
        let text = text.into();
        let key = match self {
            Self::Integer => integer(&text).map(Key::Integer),
            Self::Text => Some(Key::Text(text)),
            Self::Uuid => uuid(&text).map(Key::Uuid),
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
        };
        key.map_or(KeyValue::Unknown, KeyValue::Key)
    }
}

fn integer(text: &[u8]) -> Option<i64> {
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
}
