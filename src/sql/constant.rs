//! Literals and parameters, and what they are as shard keys at one execution.

use std::borrow::Cow;

use super::lex::Token;
use super::quote;
use crate::placement::{Comparison, Key, KeyKind, KeyValue, Spans};
use crate::wire::request::{Arguments, Value};
use crate::wire::{array, oid};

#[derive(Clone, Debug, PartialEq)]
pub struct Constant {
    pub origin: Origin,
    pub negated: bool,
    /// Set when it is cast, and only ever to types of one kind of key.
    pub cast: Option<Cast>,
    /// Set when it is stored in a `varchar` of this length, which cuts off the spaces beyond.
    pub max_length: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cast {
    pub kind: KeyKind,
    pub array: bool,
}

#[derive(Clone, Debug)]
pub enum Origin {
    Null,
    /// `position` counts the statement's literals; a view's own have none.
    Literal {
        text: Box<str>,
        position: Option<usize>,
    },
    /// Counted from 0.
    Parameter(usize),
}

/// Expressions are matched as Postgres matches them: by value, wherever they stand.
impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) => true,
            (Self::Literal { text, .. }, Self::Literal { text: other, .. }) => text == other,
            (Self::Parameter(number), Self::Parameter(other)) => number == other,
            _ => false,
        }
    }
}

/// The literals and parameters of one execution.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub sql: &'a [u8],
    pub literals: &'a [Token],
    pub standard_strings: bool,
    pub arguments: &'a Arguments,
    /// As declared, or as Postgres inferred them.
    pub types: &'a [u32],
}

enum Raw<'a> {
    Null,
    Number(&'a [u8]),
    /// Text of no type yet, which takes the type that its context asks for.
    Untyped(Cow<'a, [u8]>),
    Typed {
        type_oid: u32,
        bytes: &'a [u8],
        binary: bool,
    },
}

impl Constant {
    pub fn new(origin: Origin) -> Self {
        Self { origin, negated: false, cast: None, max_length: None }
    }

    /// A literal that isn't one of the statement's.
    pub fn literal(text: &str) -> Self {
        Self::new(Origin::Literal { text: text.into(), position: None })
    }

    /// Which of the statement's literals it is.
    pub fn position(&self) -> Option<usize> {
        if let Origin::Literal { position, .. } = self.origin { position } else { None }
    }

    /// Reads it as a boolean.
    pub fn truth(&self, values: &Values<'_>) -> Option<bool> {
        let text = match self.raw(values)? {
            Raw::Null => return Some(false),
            Raw::Typed { bytes, binary: true, .. } => return Some(bytes != [0]),
            Raw::Typed { bytes, .. } | Raw::Number(bytes) => bytes.into(),
            Raw::Untyped(text) => text,
        };
        Some(matches!(&text.trim_ascii().to_ascii_lowercase()[..], [b't' | b'y' | b'1', ..] | b"on"))
    }

    fn raw<'a>(&'a self, values: &Values<'a>) -> Option<Raw<'a>> {
        let text = match &self.origin {
            Origin::Null => return Some(Raw::Null),
            Origin::Literal { position: Some(position), .. } => &values.sql[values.literals.get(*position)?.range()],
            Origin::Literal { text, position: None } => text.as_bytes(),
            Origin::Parameter(index) => {
                let Value { bytes, binary } = values.arguments.get(*index)?;
                let Some(bytes) = bytes else { return Some(Raw::Null) };
                return Some(match values.types.get(*index).copied().unwrap_or(oid::UNSPECIFIED) {
                    oid::UNSPECIFIED | oid::UNKNOWN if !binary => Raw::Untyped(bytes.into()),
                    oid::NUMERIC if !binary => Raw::Number(bytes),
                    type_oid => Raw::Typed { type_oid, bytes, binary },
                });
            }
        };
        match text.first()? {
            b'0'..=b'9' | b'.' => Some(Raw::Number(text)),
            _ => quote::unquote_string(text, values.standard_strings).map(Raw::Untyped),
        }
    }

    /// The key that it equals, when the conversion is exact.
    pub fn key<'a>(&'a self, kind: KeyKind, values: &Values<'a>) -> KeyValue<'a> {
        if self.cast.is_some_and(|cast| cast != Cast { kind, array: false }) {
            return KeyValue::Unknown;
        }
        let value = match self.raw(values) {
            Some(Raw::Null) => KeyValue::Null,
            Some(Raw::Number(text)) if kind == KeyKind::Integer => kind.read_text(without_zero_fraction(text)),
            Some(Raw::Untyped(text)) => kind.read_text(text),
            Some(Raw::Typed { type_oid, bytes, binary }) => match KeyKind::of_type(type_oid) {
                Some(own) if own == kind && binary => kind.read_binary(bytes),
                Some(own) if own == kind || (own == KeyKind::Text && self.cast.is_some()) => kind.read_text(bytes),
                _ => KeyValue::Unknown,
            },
            _ => KeyValue::Unknown,
        };
        match value {
            KeyValue::Key(Key::Integer(value)) if self.negated => {
                value.checked_neg().map_or(KeyValue::Unknown, |value| KeyValue::Key(Key::Integer(value)))
            }
            KeyValue::Key(_) if self.negated => KeyValue::Unknown,
            KeyValue::Key(Key::Text(text)) if self.max_length.is_some() && text.ends_with(b" ") => {
                let mut starts = str::from_utf8(&text).unwrap_or_default().char_indices();
                let end =
                    self.max_length.and_then(|length| starts.nth(length as usize)).map_or(text.len(), |(at, _)| at);
                KeyValue::Key(Key::Text(text[..end].to_vec().into()))
            }
            value => value,
        }
    }

    /// The values of a column that compare so with it.
    pub fn spans<'a>(&'a self, comparison: Comparison, kind: KeyKind, values: &Values<'a>) -> Spans<'a> {
        match self.key(kind, values) {
            KeyValue::Unknown if kind.is_time() => comparison.spans_near(kind, self.local_time(kind, values)?),
            value => comparison.spans(value),
        }
    }

    /// A date, or a time with no zone, for a column of this kind.
    fn local_time(&self, kind: KeyKind, values: &Values<'_>) -> Option<i64> {
        let (bare, cast) = (Self { cast: None, ..self.clone() }, self.cast.map(|cast| cast.kind));
        let own = match self.raw(values)? {
            Raw::Typed { type_oid, .. } => {
                KeyKind::of_type(type_oid).filter(|own| cast.is_none_or(|cast| cast == *own))?
            }
            _ => cast.unwrap_or(kind),
        };
        // Such a value would depend on the zone even for a column that doesn't.
        (own != KeyKind::Timestamptz || kind == own).then_some(())?;
        bare.key(if own == KeyKind::Timestamptz { KeyKind::Timestamp } else { own }, values).known()?.local_time()
    }

    /// Passes each element of an array constant to `each`. Gives `None` if it can't be read.
    pub fn elements(&self, kind: KeyKind, values: &Values<'_>, mut each: impl FnMut(KeyValue<'_>)) -> Option<()> {
        if self.cast.is_some_and(|cast| cast != Cast { kind, array: true }) {
            return None;
        }
        let text = match self.raw(values)? {
            Raw::Null => return Some(()),
            Raw::Untyped(text) => text,
            Raw::Typed { bytes, binary: true, .. } => {
                let (element_oid, elements) = array::binary_elements(bytes)?;
                (KeyKind::of_type(element_oid)? == kind).then_some(())?;
                elements.into_iter().for_each(|element| each(kind.read_binary(element)));
                return Some(());
            }
            Raw::Typed { type_oid, bytes, .. } if element_kind(type_oid) == Some(kind) => bytes.into(),
            _ => return None,
        };
        for element in array::text_elements(&text)? {
            // As text, the word may be a key; asking its machine too does no harm.
            if kind == KeyKind::Text || !element.eq_ignore_ascii_case(b"null") {
                each(kind.read_text(element));
            }
        }
        Some(())
    }
}

fn element_kind(array_oid: u32) -> Option<KeyKind> {
    match array_oid {
        oid::INT2_ARRAY | oid::INT4_ARRAY | oid::INT8_ARRAY => Some(KeyKind::Integer),
        oid::TEXT_ARRAY | oid::VARCHAR_ARRAY => Some(KeyKind::Text),
        oid::UUID_ARRAY => Some(KeyKind::Uuid),
        oid::DATE_ARRAY => Some(KeyKind::Date),
        oid::TIMESTAMP_ARRAY => Some(KeyKind::Timestamp),
        oid::TIMESTAMPTZ_ARRAY => Some(KeyKind::Timestamptz),
        _ => None,
    }
}

fn without_zero_fraction(number: &[u8]) -> &[u8] {
    match memchr::memchr(b'.', number) {
        Some(point) if number[point + 1..].iter().all(|&digit| digit == b'0') => &number[..point],
        _ => number,
    }
}
