//! All that a plan depends on besides the statement.

use std::hash::Hash;
use std::sync::Arc;

use crate::backend::{Reported, Settings, Timeouts};
use crate::catalog::Snapshot;
use crate::error::{Error, Result, code};
use crate::placement::MachineSet;
use crate::placement::schema::Relation;
use crate::sql::command::Level;
use crate::sql::names::Names;

/// What sessions must have in common to share a context.
#[derive(PartialEq, Eq, Hash)]
pub struct ContextKey {
    pub role: String,
    /// The user's own, for the settings of those names.
    pub switches: [bool; 3],
    pub settings: Arc<Settings>,
    pub version: u64,
}

#[derive(Clone)]
pub struct Context {
    /// Equal for contexts in which every statement means the same.
    pub id: u64,
    pub snapshot: Arc<Snapshot>,
    /// The catalog's version when this was made.
    pub version: u64,
    /// It shows what only the current transaction can see.
    pub private: bool,
    pub path: Vec<String>,
    pub temporary: Vec<Arc<Relation>>,
    /// As in `Names`.
    pub fired_apart: Option<u32>,
    pub standard_strings: bool,
    pub default_level: Level,
    pub default_read_only: bool,
    pub consistent_reads: bool,
    pub fan_out: bool,
    pub replica_reads: bool,
    /// The column that `keyway.key` names.
    pub key_column: Option<String>,
    pub rounds_floats: bool,
    pub array_nulls: bool,
    pub reported: Arc<Reported>,
    pub settings: Arc<Settings>,
    pub default_timeouts: Timeouts,
}

impl Context {
    pub fn check_fan_out(&self, machines: MachineSet) -> Result<()> {
        if machines.len() > 1 && !self.fan_out {
            return Err(Error::refusal(
                format!("this statement needs {} machines, and fan-outs are off for this session", machines.len()),
                "Add a condition on the shard key. The settings are keyway.fan_out and the user's fan_out.",
            ));
        }
        Ok(())
    }

    pub fn names(&self) -> Names<'_> {
        Names {
            schema: &self.snapshot.schema,
            path: &self.path,
            temporary: &self.temporary,
            fired_apart: self.fired_apart,
        }
    }
}

pub fn has_standard_strings(reported: &Reported) -> bool {
    reported.get("standard_conforming_strings").is_none_or(|value| value == "on")
}

pub const FAN_OUT: &str = "keyway.fan_out";

pub const CONSISTENT_READS: &str = "keyway.consistent_reads";

pub const REPLICA_READS: &str = "keyway.replica_reads";

/// To a machine our settings are any text, so they are read here as Postgres reads a Boolean. One that
/// was never set is empty.
pub fn switch(name: &str, value: &str) -> Result<Option<bool>> {
    match value.to_ascii_lowercase().as_str() {
        "" => Ok(None),
        word if matches!(word, "on" | "1") || "true".starts_with(word) || "yes".starts_with(word) => Ok(Some(true)),
        word if matches!(word, "off" | "of" | "0") || "false".starts_with(word) || "no".starts_with(word) => {
            Ok(Some(false))
        }
        _ => Err(Error::new(code::INVALID_PARAMETER, format!("parameter \"{name}\" requires a Boolean value"))
            .hint("Use on or off.")),
    }
}

pub const KEY: &str = "keyway.key";

/// The column in a value of `keyway.key`.
pub fn key_column(value: &str) -> Result<Option<String>> {
    match value.split_once('=') {
        None if value.is_empty() => Ok(None),
        Some((column, _)) if !column.trim().is_empty() => Ok(Some(column.trim().to_owned())),
        _ => Err(Error::new(code::INVALID_PARAMETER, format!("invalid value for parameter \"{KEY}\""))
            .hint("Give the key's column and its value, as in 'org=42'.")),
    }
}

/// Of any setting, of which only Keyway's own mean anything here.
pub fn check_own_setting(name: &str, value: &str) -> Result<()> {
    match name {
        KEY => key_column(value).map(drop),
        FAN_OUT | CONSISTENT_READS | REPLICA_READS => switch(name, value).map(drop),
        _ => Ok(()),
    }
}
