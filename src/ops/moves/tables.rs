//! The tables whose rows a move takes, as one machine describes them.

use serde::Deserialize;

use super::CONTROL_LIMIT;
use crate::catalog::Machine;
use crate::error::{Error, Result};
use crate::placement::{Scheme, ShardSet};
use crate::replication::Column;
use crate::sql::quote;

#[derive(Deserialize)]
pub struct MovedTable {
    pub oid: u32,
    /// Qualified and quoted.
    pub name: String,
    pub key: Vec<String>,
    /// Absent for a plain table.
    pub scheme: Option<Scheme>,
    /// An estimate, over all of the machine's shards.
    pub rows: u64,
    /// Its constraints and unique indexes.
    pub definitions: Vec<String>,
    /// Whether Postgres logs enough to say which row was updated or deleted.
    pub has_identity: bool,
    /// Whether row security binds the control role.
    pub has_policies: bool,
    pub is_published: bool,
    /// Why it can't be moved, and what to do.
    pub obstacle: Option<(String, String)>,
    pub columns: Vec<Column>,
}

impl MovedTable {
    pub async fn list(machine: &Machine, are_plain: bool) -> Result<Vec<Self>> {
        let row =
            machine.control(CONTROL_LIMIT).await?.query_one("SELECT keyway.moved_tables($1)", &[&are_plain]).await?;
        serde_json::from_str(row.try_get(0)?).map_err(|cause| Error::internal(format!("cannot list tables: {cause}")))
    }

    /// SQL that is true of the rows of these shards.
    pub fn in_shards(&self, shards: &ShardSet) -> String {
        let test = |scheme: &Scheme| scheme.test(&shards.literal(), |part| quote::name(&self.key[part]));
        self.scheme.as_ref().map_or_else(|| "true".to_owned(), test)
    }
}
