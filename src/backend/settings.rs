//! The settings that a client has changed, in a form that any connection can take on.

mod timeouts;

use std::collections::{BTreeMap, BTreeSet};

pub use self::timeouts::{IDLE_TIMEOUTS, Timeouts, duration, stand_in};
use crate::sql::quote;

/// Set last and in this order: the others may need the login role's privileges.
const IDENTITY: [&str; 2] = ["session_authorization", "role"];

/// By lower-case name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Settings {
    pub values: BTreeMap<String, String>,
    /// The custom settings that the session has ever set. From then on such a one reads '' instead of NULL, and
    /// Postgres can't undo that. So a connection serves only sessions that have set all that it knows.
    pub custom: BTreeSet<String>,
}

pub fn is_custom(name: &str) -> bool {
    name.contains('.') && !name.starts_with("keyway.")
}

impl From<BTreeMap<String, String>> for Settings {
    fn from(values: BTreeMap<String, String>) -> Self {
        Self { custom: values.keys().filter(|name| is_custom(name)).cloned().collect(), values }
    }
}

impl Settings {
    /// One query that replaces whatever a connection had. `RESET ALL` leaves the role alone. Its first
    /// row has the role's own timeouts.
    pub fn replacing_sql(&self) -> String {
        let (defaults, own, disarming) =
            (Timeouts::reading_sql(), self.sql(|_| true, false), Timeouts::disarming_sql());
        format!("SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; {defaults}; {own}; {disarming}")
    }

    /// One statement that makes the chosen settings.
    pub fn sql(&self, chosen: impl Fn(&str) -> bool, local: bool) -> String {
        let ordinary = self.values.iter().filter(|(name, _)| !IDENTITY.contains(&name.as_str()));
        let all = ordinary.chain(IDENTITY.iter().filter_map(|name| self.values.get_key_value(*name)));
        let call = |(name, value): (&String, &String)| {
            format!("pg_catalog.set_config({}, {}, {local})", quote::literal(name), quote::literal(value))
        };
        format!("SELECT {}", all.filter(|(name, _)| chosen(name)).map(call).collect::<Vec<_>>().join(", "))
    }

    pub fn size(&self) -> usize {
        self.values.iter().flat_map(|(name, value)| [name, value]).chain(&self.custom).map(|own| own.len() + 32).sum()
    }
}
