//! Turns values into bytes that sort, and are equal, as the values are in Postgres.
//!
//! No value's bytes are a prefix of another's. So keys can be joined end to end, and inverting one reverses its order.

use super::numeric::{Numeric, Sign};
use super::{field, fixed, malformed};
use crate::error::Result;
use crate::wire::oid;

const MICROSECONDS_PER_DAY: i128 = 86_400_000_000;
const DAYS_PER_MONTH: i128 = 30;

/// How the binary values of a type compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparable {
    /// Fixed-width two's complement: integers, money, dates and times.
    Signed,
    /// Fixed-width and bytewise: bool, "char", oid and uuid.
    Unsigned,
    Float,
    Numeric,
    Interval,
    Bytea,
    Text,
    /// `char(n)`, whose trailing blanks don't count.
    PaddedText,
}

impl Comparable {
    pub fn of(type_oid: u32) -> Option<Self> {
        Some(match type_oid {
            oid::INT2 | oid::INT4 | oid::INT8 | oid::MONEY => Self::Signed,
            oid::DATE | oid::TIME | oid::TIMESTAMP | oid::TIMESTAMPTZ => Self::Signed,
            oid::BOOL | oid::CHAR | oid::OID | oid::UUID => Self::Unsigned,
            oid::FLOAT4 | oid::FLOAT8 => Self::Float,
            oid::NUMERIC => Self::Numeric,
            oid::INTERVAL => Self::Interval,
            oid::BYTEA => Self::Bytea,
            oid::TEXT | oid::VARCHAR | oid::NAME => Self::Text,
            oid::BPCHAR => Self::PaddedText,
            _ => return None,
        })
    }

    /// Whether the order is right only under a bytewise collation, and equality only under a deterministic one.
    pub fn is_collatable(self) -> bool {
        matches!(self, Self::Text | Self::PaddedText)
    }

    pub(super) fn encode(self, value: &[u8], out: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::Signed => put_signed(value, out)?,
            Self::Unsigned => out.extend_from_slice(value),
            Self::Float if value.len() == 4 => put_float(f32::from_be_bytes(fixed(value)?).into(), out),
            Self::Float => put_float(f64::from_be_bytes(fixed(value)?), out),
            Self::Numeric => put_numeric(&Numeric::read(value)?, out),
            Self::Interval => put_signed(&interval_span(fixed(value)?).to_be_bytes(), out)?,
            Self::Bytea | Self::Text => put_bytes(value, out),
            Self::PaddedText => {
                let length = value.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1);
                put_bytes(&value[..length], out);
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct SortKey {
    pub column: usize,
    pub kind: Comparable,
    pub descending: bool,
    pub nulls_first: bool,
}

impl SortKey {
    pub(super) fn encode(&self, value: Option<&[u8]>, out: &mut Vec<u8>) -> Result<()> {
        out.push(u8::from(value.is_some() == self.nulls_first));
        let Some(value) = value else { return Ok(()) };
        let start = out.len();
        self.kind.encode(value, out)?;
        if self.descending {
            invert(&mut out[start..]);
        }
        Ok(())
    }
}

/// Appends bytes whose order and equality are the row's under `keys`.
pub fn encode_key(row: &[u8], keys: &[SortKey], out: &mut Vec<u8>) -> Result<()> {
    keys.iter().try_for_each(|key| key.encode(field(row, key.column)?, out))
}

fn invert(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
}

fn put_signed(value: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let (first, rest) = value.split_first().ok_or_else(malformed)?;
    out.push(first ^ 0x80);
    out.extend_from_slice(rest);
    Ok(())
}

fn put_float(value: f64, out: &mut Vec<u8>) {
    let ordered = if value.is_nan() {
        u64::MAX
    } else if value < 0.0 {
        !value.to_bits()
    } else {
        // Setting the sign bit also makes the two zeros one.
        value.to_bits() | 1 << 63
    };
    out.extend_from_slice(&ordered.to_be_bytes());
}

fn put_numeric(value: &Numeric<'_>, out: &mut Vec<u8>) {
    let zero = value.digits().len() == 0;
    out.push(match value.sign {
        Sign::NegativeInfinity => 0,
        Sign::Negative if !zero => 1,
        Sign::Negative | Sign::Positive if zero => 2,
        Sign::Negative | Sign::Positive => 3,
        Sign::Infinity => 4,
        Sign::NaN => 5,
    });
    if zero {
        return;
    }
    let start = out.len();
    out.extend_from_slice(&(value.weight ^ i16::MIN).to_be_bytes());
    // Digits are raised by one, so that the closing zero sorts before any of them.
    out.extend(value.digits().map(|digit| digit + 1).chain([0]).flat_map(u16::to_be_bytes));
    if value.sign == Sign::Negative {
        invert(&mut out[start..]);
    }
}

fn interval_span(value: [u8; 16]) -> i128 {
    let bits = i128::from_be_bytes(value);
    let (microseconds, days, months) = (bits >> 64, i128::from((bits >> 32) as i32), i128::from(bits as i32));
    (months * DAYS_PER_MONTH + days) * MICROSECONDS_PER_DAY + microseconds
}

/// A zero byte becomes 0 1, and 0 0 closes the value.
fn put_bytes(value: &[u8], out: &mut Vec<u8>) {
    let mut start = 0;
    for zero in memchr::memchr_iter(0, value) {
        out.extend_from_slice(&value[start..=zero]);
        out.push(1);
        start = zero + 1;
    }
    out.extend_from_slice(&value[start..]);
    out.extend_from_slice(&[0, 0]);
}
