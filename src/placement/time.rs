//! Dates and timestamps as Postgres stores them, in days and in microseconds since 2000, and their ISO text.

use std::fmt;

use chrono::{Datelike, NaiveDate};

pub const DAY: i64 = 86_400_000_000;
const SECOND: i64 = 1_000_000;
/// The calendar repeats after 400 years, which brings all of Postgres's dates within chrono's.
const CYCLE: i64 = 146_097;
const EPOCH: i32 = 730_120;

/// A value as it was written. Infinities have the extreme `days`.
pub struct Written {
    pub days: i32,
    time: i64,
    /// East of UTC.
    offset: Option<i64>,
}

struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    fn eat(&mut self, text: &str) -> bool {
        self.0.strip_prefix(text.as_bytes()).map(|rest| self.0 = rest).is_some()
    }

    /// With how many digits it has.
    fn number(&mut self, lengths: std::ops::RangeInclusive<usize>) -> Option<(i64, usize)> {
        let digits = self.0.split_off(..self.0.iter().take_while(|byte| byte.is_ascii_digit()).count())?;
        let value = || digits.iter().fold(0, |value, digit| value * 10 + i64::from(digit - b'0'));
        lengths.contains(&digits.len()).then(|| (value(), digits.len()))
    }

    /// Hours below `hours`, then perhaps minutes and seconds; with how many of the three there are.
    fn clock(&mut self, hours: i64) -> Option<(i64, usize)> {
        let (mut seconds, mut parts) = (0, 0);
        while parts == 0 || (parts < 3 && self.eat(":")) {
            let (value, _) = self.number(2..=2).filter(|(value, _)| *value < if parts == 0 { hours } else { 60 })?;
            (seconds, parts) = (seconds + value * [3600, 60, 1][parts], parts + 1);
        }
        Some((seconds * SECOND, parts))
    }
}

impl Written {
    /// Reads only forms that mean the same in every `DateStyle`, which include all that the ISO style prints.
    pub fn read(text: &[u8]) -> Option<Self> {
        if let b"infinity" | b"-infinity" = text {
            return Some(Self { days: if text[0] == b'-' { i32::MIN } else { i32::MAX }, time: 0, offset: Some(0) });
        }
        let mut text = Cursor(text);
        let (year, _) = text.number(4..=7).filter(|(year, _)| *year > 0)?;
        let mut part = || text.eat("-").then(|| text.number(2..=2))?.map(|(value, _)| value as u32);
        let (month, day, mut time) = (part()?, part()?, 0);
        let has_time = matches!(text.0, [b' ' | b'T', b'0'..=b'9', ..]);
        if has_time {
            text.0 = &text.0[1..];
            let (clock, parts) = text.clock(24).filter(|(_, parts)| *parts > 1)?;
            let (fraction, digits) = if parts == 3 && text.eat(".") { text.number(1..=6)? } else { (0, 0) };
            time = clock + fraction * 10_i64.pow(6 - digits as u32);
        }
        let signs = [(" +", 1), (" -", -1), ("+", 1), ("-", -1)];
        let offset = match signs[..if has_time { 4 } else { 2 }].iter().find(|(sign, _)| text.eat(sign)) {
            Some((_, sign)) => Some(sign * text.clock(16)?.0),
            None => (has_time && text.eat("Z")).then_some(0),
        };
        let year = if text.eat(" BC") { 1 - year } else { year };
        let date = NaiveDate::from_ymd_opt(year.rem_euclid(400) as i32, month, day).filter(|_| text.0.is_empty())?;
        let days = i64::from(date.num_days_from_ce() - EPOCH) + year.div_euclid(400) * CYCLE;
        Some(Self { days: days.try_into().ok()?, time, offset })
    }

    /// As a `timestamp`, which ignores an offset.
    pub fn local(&self) -> Option<i64> {
        midnight(self.days)?.checked_add(self.time)
    }

    /// Without an offset, it would depend on the session's time zone.
    pub fn instant(&self) -> Option<i64> {
        self.local()?.checked_sub(self.offset?)
    }
}

/// `None` past the last timestamp.
pub fn midnight(days: i32) -> Option<i64> {
    match days {
        i32::MIN => Some(i64::MIN),
        i32::MAX => Some(i64::MAX),
        _ => i64::from(days).checked_mul(DAY),
    }
}

/// `time` is within the day, and has what is to follow it.
pub fn print(f: &mut fmt::Formatter<'_>, days: i64, time: Option<(i64, &str)>) -> fmt::Result {
    let date = NaiveDate::from_num_days_from_ce_opt(EPOCH + days.rem_euclid(CYCLE) as i32).unwrap_or_default();
    let year = i64::from(date.year()) + 400 * days.div_euclid(CYCLE);
    write!(f, "{:04}-{:02}-{:02}", if year > 0 { year } else { 1 - year }, date.month(), date.day())?;
    if let Some((time, zone)) = time {
        let seconds = time / SECOND;
        write!(f, " {:02}:{:02}:{:02}.{:06}{zone}", seconds / 3600, seconds / 60 % 60, seconds % 60, time % SECOND)?;
    }
    f.write_str(if year > 0 { "" } else { " BC" })
}
