//! The tables that hold sharded rows, as one machine describes them.

use serde::Deserialize;

use super::CONTROL_LIMIT;
use crate::catalog::Machine;
use crate::error::{Error, Result};
use crate::placement::{Scheme, ShardSet};
use crate::sql::quote;

#[derive(Deserialize)]
pub struct MovedTable {
    pub oid: u32,
    /// Qualified and quoted.
    pub name: String,
    pub key: Vec<String>,
    pub scheme: Scheme,
    /// An estimate, over all of the machine's shards.
    pub rows: u64,
    /// Its constraints and unique indexes.
    pub definitions: Vec<String>,
    /// Whether Postgres logs enough to say which row was updated or deleted.
    pub has_identity: bool,
    pub is_published: bool,
    /// Why it can't be moved, and what to do.
    pub obstacle: Option<(String, String)>,
    /// Without the generated ones.
    pub columns: Vec<Column>,
}

#[derive(Deserialize)]
pub struct Column {
    pub name: String,
    pub type_name: String,
    /// Without its domains.
    pub base_type: String,
    /// No UPDATE can assign it.
    pub is_fixed: bool,
    /// The operator to find a row by, if the column is part of the table's primary key or replica identity.
    pub equals: Option<String>,
}

impl MovedTable {
    pub async fn list(machine: &Machine) -> Result<Vec<Self>> {
        let row = machine.control(CONTROL_LIMIT).await?.query_one("SELECT keyway.moved_tables()", &[]).await?;
        serde_json::from_str(row.try_get(0)?).map_err(|cause| Error::internal(format!("cannot list tables: {cause}")))
    }

    pub fn column_list(&self) -> String {
        self.columns.iter().map(|column| quote::name(&column.name)).collect::<Vec<_>>().join(", ")
    }

    /// SQL that is true of the rows of these shards.
    pub fn in_shards(&self, shards: &ShardSet) -> String {
        self.scheme.test(&shards.literal(), |part| quote::name(&self.key[part]))
    }
}
