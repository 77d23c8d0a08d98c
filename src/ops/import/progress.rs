//! How far an import has got. It is the one row of a plain table in the cluster, which goes when the import ends.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::backend::Conn;
use crate::error::{Error, Result, code};
use crate::ops::queries::{json, text};
use crate::sql::quote;

const FORMAT: u32 = 1;
/// A killed run's session may still be committing, and holds the lock until it has ended.
const LOCK: &str = "SET LOCAL lock_timeout = '15s'; SELECT pg_advisory_lock(1801812343, 102)";

#[derive(Default, Deserialize, Serialize)]
pub struct Progress {
    format: u32,
    /// The source's system and database.
    pub source: String,
    /// Of its slot and publication there.
    pub name: String,
    pub schema_digest: String,
    /// The tables that have `REPLICA IDENTITY FULL` for the import, each with the clause that it had.
    pub borrowed: Vec<(String, String)>,
    /// The tables that have been copied. Each has the commits before its position in the source's log.
    pub copied: BTreeMap<String, u64>,
    /// The commits before this position have been applied.
    pub applied: u64,
    /// A cutover has begun, so the source may be read-only.
    pub is_freezing: bool,
    pub is_cut_over: bool,
}

impl Progress {
    pub fn new(source: String) -> Self {
        Self { format: FORMAT, source, name: format!("keyway_import_{:08x}", rand::random::<u32>()), ..Self::default() }
    }

    /// Shuts out any other import.
    pub async fn open(cluster: &mut Conn) -> Result<Option<Self>> {
        if text(cluster, "SELECT to_regclass('keyway.shards') IS NOT NULL").await? != "t" {
            return Err(Error::new(code::WRONG_STATE, "the target is not a Keyway cluster").hint("Give a proxy's URL."));
        }
        cluster.run(LOCK).await.map_err(|error| match error.code() {
            code::LOCK_NOT_AVAILABLE => Error::new(code::WRONG_STATE, "an import is running")
                .hint("Stop it first; this one will go on from there."),
            _ => error,
        })?;
        // A consistent read waits for the commits that are in doubt.
        let exists = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT to_regclass('keyway_import.progress') IS NOT NULL; COMMIT";
        if text(cluster, exists).await? != "t" {
            return Ok(None);
        }
        let stored: serde_json::Value = json(cluster, "SELECT state FROM keyway_import.progress").await?;
        let known = serde_json::from_value(stored).ok().filter(|progress: &Self| progress.format == FORMAT);
        known.map(Some).ok_or_else(|| {
            Error::new(code::WRONG_STATE, "another version of Keyway began this import").hint("Use that version.")
        })
    }

    pub async fn create(&self, cluster: &mut Conn) -> Result<()> {
        cluster.run("CREATE SCHEMA keyway_import; CREATE TABLE keyway_import.progress (state json NOT NULL)").await?;
        cluster.run(&format!("INSERT INTO keyway_import.progress VALUES ({})", self.literal())).await.map(drop)
    }

    fn literal(&self) -> String {
        quote::literal(&serde_json::to_string(self).unwrap_or_default())
    }

    /// Ends the open transaction, whose work this must now describe.
    pub async fn commit(&self, cluster: &mut Conn) -> Result<()> {
        cluster.run(&format!("UPDATE keyway_import.progress SET state = {}; COMMIT", self.literal())).await.map(drop)
    }

    pub async fn forget(&self, cluster: &mut Conn) -> Result<()> {
        cluster.run("DROP TABLE keyway_import.progress; DROP SCHEMA keyway_import").await.map(drop)
    }
}
