//! The timeouts that the proxy keeps for a session, since a machine sees only a part of it.

use std::time::Duration;

use super::Settings;
use crate::sql::quote;

/// A machine would end a connection that is idle while its session is not, so there these stay at zero,
/// and the client's value is kept under another name.
pub const IDLE_TIMEOUTS: [&str; 2] = ["idle_in_transaction_session_timeout", "idle_session_timeout"];

/// Zero stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timeouts {
    pub statement: Duration,
    pub transaction: Duration,
    pub idle_in_transaction: Duration,
    pub idle_session: Duration,
}

/// Where a machine keeps the client's value of one of `IDLE_TIMEOUTS`.
pub fn stand_in(name: &str) -> String {
    format!("keyway_client.{name}")
}

/// Reads a value that Postgres has accepted.
pub fn duration(value: &str) -> Duration {
    const MILLISECONDS: [(&str, f64); 6] =
        [("us", 1e-3), ("ms", 1.0), ("s", 1e3), ("min", 6e4), ("h", 3.6e6), ("d", 8.64e7)];
    let value = value.trim();
    let with_unit = MILLISECONDS.iter().find_map(|(unit, scale)| Some((value.strip_suffix(unit)?.trim(), *scale)));
    let (number, scale) = with_unit.unwrap_or((value, 1.0));
    let whole = match number.as_bytes() {
        [b'0', b'x' | b'X', ..] => u32::from_str_radix(&number[2..], 16).ok(),
        [b'0', ..] => u32::from_str_radix(number, 8).ok(),
        _ => None,
    };
    let number = whole.map(f64::from).or(number.parse().ok()).unwrap_or(0.0);
    Duration::from_millis(((number * scale).round() as u32).into())
}

impl Timeouts {
    pub const NAMES: [&str; 4] = ["statement_timeout", "transaction_timeout", IDLE_TIMEOUTS[0], IDLE_TIMEOUTS[1]];

    /// Ignores a name that isn't one of these.
    pub fn set(&mut self, name: &str, value: &str) {
        let all = [&mut self.statement, &mut self.transaction, &mut self.idle_in_transaction, &mut self.idle_session];
        all.into_iter().zip(Self::NAMES).filter(|(_, own)| *own == name).for_each(|(time, _)| *time = duration(value));
    }

    /// With the session's settings in place of these defaults.
    pub fn under(mut self, settings: &Settings) -> Self {
        for name in Self::NAMES {
            let kept = settings.values.get(&stand_in(name)).filter(|value| !value.is_empty());
            kept.or(settings.values.get(name)).into_iter().for_each(|value| self.set(name, value));
        }
        self
    }

    /// A query for the values in force, in the order of `NAMES`.
    pub(super) fn reading_sql() -> String {
        let call = |name| format!("pg_catalog.current_setting('{name}', true)");
        format!("SELECT {}", Self::NAMES.map(call).join(", "))
    }

    /// A query that switches off the machine's own idle timeouts, and keeps their values.
    pub(super) fn disarming_sql() -> String {
        let calls = |name: &str| {
            let kept = quote::literal(&stand_in(name));
            format!(
                "pg_catalog.set_config({kept}, coalesce(nullif(pg_catalog.current_setting({kept}, true), ''), \
                 pg_catalog.current_setting('{name}')), false), pg_catalog.set_config('{name}', '0', false)"
            )
        };
        format!("SELECT {}", IDLE_TIMEOUTS.map(calls).join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_in_postgres() {
        let cases = [("0", 0), ("250", 250), (" 1.5 s", 1500), ("2min", 120_000), ("1600us", 2), ("0x10", 16), ("", 0)];
        for (text, milliseconds) in cases {
            assert_eq!(duration(text), Duration::from_millis(milliseconds), "{text}");
        }
    }
}
