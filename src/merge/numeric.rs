//! Postgres's `numeric`: its binary format, and sums and averages with its scale and rounding.

use std::mem;

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{Signed, Zero};

use super::malformed;
use crate::error::{Error, Result, code};

/// A digit of the binary format holds four decimal ones.
const BASE: u16 = 10_000;
const BASE_DIGITS: i32 = 4;
const MAX_SCALE: u16 = 0x3fff;
/// A quotient gets at least this many significant digits, and at most this scale.
const QUOTIENT_DIGITS: i32 = 16;
const MAX_QUOTIENT_SCALE: i32 = 1000;
/// The scale field that Postgres sends with an infinity.
const INFINITY_SCALE: u16 = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u16)]
pub enum Sign {
    Positive = 0,
    Negative = 0x4000,
    NaN = 0xc000,
    Infinity = 0xd000,
    NegativeInfinity = 0xf000,
}

/// A value in binary format. As Postgres sends it, its first and last digits are not zero.
pub struct Numeric<'a> {
    pub sign: Sign,
    /// The power of 10,000 that the first digit stands for.
    pub weight: i16,
    /// Decimal digits shown after the point.
    scale: u16,
    digits: &'a [[u8; 2]],
}

impl<'a> Numeric<'a> {
    pub fn read(value: &'a [u8]) -> Result<Self> {
        let ([count, weight, sign, scale, digits @ ..], []) = value.as_chunks() else { return Err(malformed()) };
        let sign = [Sign::Positive, Sign::Negative, Sign::NaN, Sign::Infinity, Sign::NegativeInfinity]
            .into_iter()
            .find(|&known| known as u16 == u16::from_be_bytes(*sign))
            .ok_or_else(malformed)?;
        let value = Self { sign, weight: i16::from_be_bytes(*weight), scale: u16::from_be_bytes(*scale), digits };
        let valid = usize::from(u16::from_be_bytes(*count)) == digits.len()
            && value.scale <= MAX_SCALE
            && value.digits().all(|digit| digit < BASE);
        valid.then_some(value).ok_or_else(malformed)
    }

    pub fn digits(&self) -> impl ExactSizeIterator<Item = u16> {
        self.digits.iter().copied().map(u16::from_be_bytes)
    }

    /// The power of ten that turns the digits, read as one integer, into units of `scale`.
    fn shift_to(&self, scale: u16) -> i32 {
        (i32::from(self.weight) + 1 - self.digits.len() as i32) * BASE_DIGITS + i32::from(scale)
    }

    fn small_units(&self, scale: u16) -> Option<i128> {
        let whole =
            self.digits().try_fold(0i128, |sum, digit| sum.checked_mul(BASE.into())?.checked_add(digit.into()))?;
        let shift = self.shift_to(scale);
        let power = 10i128.checked_pow(shift.unsigned_abs())?;
        let units = if shift < 0 { whole / power } else { whole.checked_mul(power)? };
        Some(if self.sign == Sign::Negative { -units } else { units })
    }

    fn large_units(&self, scale: u16) -> BigInt {
        let whole = self.digits().fold(BigInt::ZERO, |sum, digit| sum * BASE + digit);
        let units = shifted(whole, self.shift_to(scale));
        if self.sign == Sign::Negative { -units } else { units }
    }
}

/// An exact sum, `(small + large) / 10^scale`. It allocates only when `small` overflows.
#[derive(Clone, Debug, Default)]
pub struct Total {
    small: i128,
    large: BigInt,
    scale: u16,
    /// NaN or an infinity, which hides the rest.
    special: Option<Sign>,
}

impl Total {
    pub fn add_integer(&mut self, value: i64) {
        if self.scale == 0 {
            self.add_units(value.into());
        } else {
            self.large += shifted(value.into(), self.scale.into());
        }
    }

    pub fn add(&mut self, value: &Numeric<'_>) {
        if !matches!(value.sign, Sign::Positive | Sign::Negative) {
            self.special =
                Some(if self.special.is_none_or(|sign| sign == value.sign) { value.sign } else { Sign::NaN });
            return;
        }
        if value.scale > self.scale {
            self.rescale(value.scale);
        }
        match value.small_units(self.scale) {
            Some(units) => self.add_units(units),
            None => self.large += value.large_units(self.scale),
        }
    }

    fn add_units(&mut self, units: i128) {
        match self.small.checked_add(units) {
            Some(sum) => self.small = sum,
            None => self.large += units,
        }
    }

    fn rescale(&mut self, scale: u16) {
        let shift = scale - mem::replace(&mut self.scale, scale);
        match 10i128.checked_pow(shift.into()).and_then(|power| self.small.checked_mul(power)) {
            Some(small) if self.large.is_zero() => self.small = small,
            _ => self.large = shifted(mem::take(&mut self.large) + mem::take(&mut self.small), shift.into()),
        }
    }

    fn units(&self) -> BigInt {
        &self.large + self.small
    }

    pub fn heap_bytes(&self) -> usize {
        self.large.bits().div_ceil(8) as usize
    }

    /// The sum of integers, if it fits.
    pub fn to_i64(&self) -> Option<i64> {
        self.small.try_into().ok().filter(|_| self.large.is_zero())
    }

    /// Divides by a positive count, as `avg` does.
    pub fn average(&self, count: i64) -> Self {
        if self.special.is_some() {
            return self.clone();
        }
        let (sum, count) = (self.units(), BigInt::from(count));
        // Postgres estimates the quotient's size from the leading digits alone, and the scale follows that estimate.
        let ((sum_weight, sum_digits), (count_weight, count_digits)) = (to_base(&sum, self.scale), to_base(&count, 0));
        let weight = sum_weight - count_weight - i32::from(sum_digits.first() <= count_digits.first());
        let scale = (QUOTIENT_DIGITS - weight * BASE_DIGITS).max(self.scale.into()).min(MAX_QUOTIENT_SCALE);
        // One more digit, cut off, decides the rounding: halves go away from zero.
        let tenths = shifted(sum, scale + 1 - i32::from(self.scale)) / count;
        let half = tenths.signum() * 5;
        Self { large: (tenths + half) / 10, scale: scale as u16, ..Self::default() }
    }

    pub fn write(&self, binary: bool, out: &mut Vec<u8>) -> Result<()> {
        let units = if self.special.is_some() { BigInt::ZERO } else { self.units() };
        let sign = self.special.unwrap_or(if units.is_negative() { Sign::Negative } else { Sign::Positive });
        let (weight, digits) = to_base(&units, self.scale);
        let weight =
            i16::try_from(weight).map_err(|_| Error::new(code::OUT_OF_RANGE, "value overflows numeric format"))?;
        if binary {
            let scale = match sign {
                Sign::Positive | Sign::Negative => self.scale,
                Sign::NaN => 0,
                Sign::Infinity | Sign::NegativeInfinity => INFINITY_SCALE,
            };
            let header = [digits.len() as u16, weight as u16, sign as u16, scale];
            out.extend(header.into_iter().chain(digits).flat_map(u16::to_be_bytes));
            return Ok(());
        }
        out.extend_from_slice(match sign {
            Sign::Positive => b"",
            Sign::Negative => b"-",
            Sign::NaN => b"NaN",
            Sign::Infinity => b"Infinity",
            Sign::NegativeInfinity => b"-Infinity",
        });
        if self.special.is_none() {
            let scale = usize::from(self.scale);
            out.extend_from_slice(format!("{:0>1$}", units.magnitude(), scale + 1).as_bytes());
            if scale > 0 {
                out.insert(out.len() - scale, b'.');
            }
        }
        Ok(())
    }
}

/// `value * 10^places`, cut towards zero.
fn shifted(value: BigInt, places: i32) -> BigInt {
    let power = BigInt::from(10).pow(places.unsigned_abs());
    if places < 0 { value / power } else { value * power }
}

/// The weight and digits that Postgres stores for `units / 10^scale`. Zero has no digits.
fn to_base(units: &BigInt, scale: u16) -> (i32, Vec<u16>) {
    if units.is_zero() {
        return (0, Vec::new());
    }
    let scale = i32::from(scale);
    let padding = (-scale).rem_euclid(BASE_DIGITS);
    let mut decimal = units.magnitude().to_radix_be(10);
    decimal.resize(decimal.len() + padding as usize, 0);
    let groups = decimal.rchunks(BASE_DIGITS as usize).rev();
    let mut digits: Vec<u16> = groups.map(|group| group.iter().fold(0, |sum, &d| sum * 10 + u16::from(d))).collect();
    let weight = digits.len() as i32 - 1 - (scale + padding) / BASE_DIGITS;
    while digits.pop_if(|digit| *digit == 0).is_some() {}
    (weight, digits)
}
