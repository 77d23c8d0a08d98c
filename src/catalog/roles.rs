//! What home says of the roles that the users log in as. A pooled connection outlives a change to its role, and a
//! machine may have other defaults than home, so neither can be left to Postgres.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::{Members, parse};
use crate::error::Result;

/// By name.
pub type Roles = BTreeMap<String, Arc<Role>>;

#[derive(Deserialize, PartialEq, Eq)]
pub struct Role {
    pub oid: Option<u32>,
    /// Changes with anything that decides whether it may log in.
    pub login: i64,
    /// The control role can't read it, so `login` says nothing of it.
    #[serde(default)]
    pub hides_password: bool,
    /// What a new session of it has on home.
    pub settings: Arc<BTreeMap<String, String>>,
    /// The names of those that the role or the database sets.
    #[serde(default)]
    chosen: BTreeSet<String>,
    /// The server's own values of those that only a role or the database sets.
    #[serde(default)]
    overridden: BTreeMap<String, String>,
    /// Its other defaults, which only Postgres can apply, at a login.
    #[serde(default)]
    pub privileged: BTreeMap<String, String>,
}

impl Role {
    /// What must be set on a new connection to give it the role's and the database's defaults as they were before.
    /// A change to the server's own reaches open sessions in Postgres too.
    pub fn changes_since<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = (&'a String, &'a String)> {
        before.chosen.union(&self.chosen).filter_map(|name| {
            let value = before.settings.get(name).or(self.overridden.get(name))?;
            (self.settings.get(name) != Some(value)).then_some((name, value))
        })
    }

    /// The settings whose change no SET can undo: a custom one that didn't exist, and those that the role may not set.
    pub fn lasting_changes_since<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = &'a String> {
        let is_first = |name: &&String| !before.settings.contains_key(*name) && !self.overridden.contains_key(*name);
        let has_changed = |name: &&String| self.privileged.get(*name) != before.privileged.get(*name);
        let privileged = self.privileged.keys().chain(before.privileged.keys());
        self.chosen.iter().filter(is_first).chain(privileged.filter(has_changed))
    }
}

pub(super) async fn read(members: &Members, home: &Client) -> Result<Roles> {
    let names = Vec::from_iter(members.roles.lock().clone());
    parse(
        home.query_typed_one(
            "SELECT keyway.describe_roles($1) FROM keyway.load_extensions()",
            &[(&names, Type::TEXT_ARRAY)],
        )
        .await?
        .try_get(0)?,
    )
}
