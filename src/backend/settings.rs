//! The settings that a client has changed, in a form that any connection can take on.

mod timeouts;

use std::collections::BTreeMap;

pub use self::timeouts::{IDLE_TIMEOUTS, Timeouts, duration, stand_in};
use crate::sql::quote;

/// Set last and in this order: the others may need the login role's privileges.
const IDENTITY: [&str; 2] = ["session_authorization", "role"];

/// By lower-case name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Settings(pub BTreeMap<String, String>);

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
        let ordinary = self.0.iter().filter(|(name, _)| !IDENTITY.contains(&name.as_str()));
        let all = ordinary.chain(IDENTITY.iter().filter_map(|name| self.0.get_key_value(*name)));
        let call = |(name, value): (&String, &String)| {
            format!("pg_catalog.set_config({}, {}, {local})", quote::literal(name), quote::literal(value))
        };
        format!("SELECT {}", all.filter(|(name, _)| chosen(name)).map(call).collect::<Vec<_>>().join(", "))
    }

    pub fn size(&self) -> usize {
        self.0.iter().map(|(name, value)| name.len() + value.len() + 64).sum()
    }
}
