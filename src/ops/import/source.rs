//! The database that is imported: its tables, the checks before anything starts, and what is added to it
//! meanwhile. Its rows are never changed.

use serde::Deserialize;

use super::{Import, SETTINGS};
use crate::backend::Conn;
use crate::error::{Error, Result, code};
use crate::ops::queries::{json, run_gently, text, texts};
use crate::replication::{self, Applier, Column, column_list, stream};
use crate::sql::quote;

pub const LARGE_OBJECTS: &str = "It has large objects, whose changes can't be followed.";

/// Without the encoding, which the import converts. C and its kin all sort by code point.
const COLLATION: &str = "SELECT concat_ws(' ', regexp_replace(lower(split_part(name, '.', 1)), '^(posix|pg_unicode_fast)$', 'c'),
                                         CASE datlocprovider WHEN 'i' THEN 'of ICU' END, j ->> 'daticurules')
    FROM pg_catalog.pg_database d, pg_catalog.to_jsonb(d) j, coalesce(j ->> 'daticulocale', j ->> 'datlocale', datcollate) name
    WHERE datname = current_database()";

#[derive(Deserialize)]
pub struct ImportedTable {
    pub oid: u32,
    /// Qualified and quoted.
    pub name: String,
    /// An estimate.
    pub rows: u64,
    is_logged: bool,
    /// The schemas and names of it and its ancestors, one of which may have a rule.
    pub family: Vec<[String; 2]>,
    /// Its replica identity, if that doesn't say which row was changed.
    weak_identity: Option<String>,
    /// The log leaves such a column out, so it would not say which row was changed.
    has_generated_identity: bool,
    pub columns: Vec<Column>,
    /// The columns that the cluster shards it by.
    #[serde(skip)]
    pub key: Vec<String>,
}

impl ImportedTable {
    /// Gives JSON for all of a database's.
    pub const LIST: &str = include_str!("tables.sql");

    pub fn applier(&self) -> Applier {
        Applier::new(self.oid, &self.name, &self.columns, &self.key, None)
    }

    /// A COPY of its columns, in this table or one like it.
    pub fn copy_sql(&self, table: &str, direction: &str) -> String {
        format!("COPY {table} ({}) {direction}", column_list(&self.columns))
    }

    pub fn lacking_identity(&self) -> Option<(String, String)> {
        Some((self.name.clone(), self.weak_identity.clone()?))
    }
}

pub(super) async fn set_identity(source: &mut Conn, table: &str, identity: &str) -> Result<()> {
    let alter = format!("SET LOCAL lock_timeout = '50ms'; ALTER TABLE {table} REPLICA IDENTITY {identity}");
    run_gently(source, &alter).await.map(drop)
}

impl Import<'_> {
    pub(super) async fn tables(&mut self) -> Result<Vec<ImportedTable>> {
        let mut tables: Vec<ImportedTable> = json(&mut self.source, ImportedTable::LIST).await?;
        let rules = "SELECT coalesce(json_agg(json_build_array(schema, name, key_columns)), '[]') FROM keyway.tables WHERE kind = 'sharded'";
        for (schema, name, key) in json::<Vec<(String, String, Vec<String>)>>(&mut self.cluster, rules).await? {
            let ruled = [schema, name];
            tables
                .iter_mut()
                .filter(|table| table.family.contains(&ruled))
                .for_each(|table| table.key.clone_from(&key));
        }
        Ok(tables)
    }

    /// What is wrong with the source, whatever the cluster makes of its schema.
    pub(super) async fn faults(&mut self, tables: &[ImportedTable]) -> Result<Vec<String>> {
        let general = format!(
            "SELECT fault FROM (VALUES
            (current_setting('wal_level') <> 'logical', 'Its wal_level must be logical, which takes a restart.'),
            (current_setting('server_version_num')::int < 150000, 'It must be Postgres 15 or later.'),
            (to_regclass('keyway.identity') IS NOT NULL, 'It is part of a Keyway cluster.'),
            (EXISTS (SELECT FROM pg_catalog.pg_largeobject_metadata), {})
        ) checks (fails, fault) WHERE fails",
            quote::literal(LARGE_OBJECTS)
        );
        let mut faults = texts(&mut self.source, &general).await?;
        let [theirs, ours] = [text(&mut self.source, COLLATION).await?, text(&mut self.cluster, COLLATION).await?];
        if theirs != ours {
            faults.push(format!("It has collation {theirs} and the cluster {ours}, so text would sort differently. Create the machines' databases with its collation."));
        }
        if tables.iter().all(|table| table.key.is_empty()) {
            faults.push(
                "None of its tables has a rule that shards it. Give --rules-file, which keyway advise writes.".into(),
            );
        }
        for table @ ImportedTable { name, .. } in tables {
            if !table.is_logged {
                faults.push(format!("Table {name} is unlogged, so its changes can't be followed. Make it logged."));
            }
            if table.columns.is_empty() || table.has_generated_identity {
                faults.push(format!(
                    "Table {name} needs a primary key without generated columns as its replica identity."
                ));
            }
        }
        Ok(faults)
    }

    /// Has the source keep its changes from here on, unless it does already.
    pub(super) async fn publish(&mut self, tables: &[ImportedTable]) -> Result<()> {
        let name = &self.progress.name;
        let slot = format!("SELECT wal_status FROM pg_catalog.pg_replication_slots WHERE slot_name = '{name}'");
        match &*text(&mut self.source, &slot).await? {
            "" if self.progress.copied.is_empty() => {}
            "" | "lost" => {
                return Err(Error::new(
                    code::WRONG_STATE,
                    format!("the source no longer has the changes of slot {name}"),
                )
                .hint("End this import with --abort, empty the cluster, and start again."));
            }
            _ => return Ok(()),
        }
        // Published without it, such a table would refuse the application's updates.
        for (table, _) in &self.progress.borrowed {
            set_identity(&mut self.source, table, "FULL").await?;
        }
        self.source.run(&stream::publication_sql(name, tables.iter().map(|table| &table.name))).await?;
        self.source.run(&format!("SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')")).await.map(drop)
    }

    pub(super) async fn replication(&self) -> Result<Conn> {
        // Nothing is read from the stream while the two sides are compared.
        let own =
            [("replication", "database"), ("wal_sender_timeout", "0"), ("client_connection_check_interval", "1s")];
        self.request.source.open(&[replication::SETTINGS, SETTINGS, &own].concat()).await
    }

    /// A transaction on the source, and the position in its log before which it sees every commit.
    pub(super) async fn snapshot(&self) -> Result<(Conn, u64)> {
        let (mut conn, slot) = (self.replication().await?, format!("keyway_snapshot_{:08x}", rand::random::<u32>()));
        stream::snapshot(&mut conn, &slot).await.map(|position| (conn, position))
    }

    /// Commits a message, and gives a position that is past every earlier commit and not past this one.
    pub(super) async fn mark(&mut self) -> Result<u64> {
        let marked = text(&mut self.source, "SELECT pg_logical_emit_message(true, 'keyway_import', '')").await?;
        stream::position(&marked).ok_or_else(|| Error::protocol("a message has no position"))
    }

    /// Takes back all that `publish` did, and then forgets the import.
    pub(super) async fn clean_up(&mut self) -> Result<()> {
        let (name, slot) = (&self.progress.name, "FROM pg_catalog.pg_replication_slots WHERE slot_name =");
        self.source.run(&format!("SELECT pg_terminate_backend(active_pid, 10000) {slot} '{name}'")).await?;
        self.source.run(&format!("SELECT pg_drop_replication_slot(slot_name) {slot} '{name}'")).await?;
        self.source.run(&format!("DROP PUBLICATION IF EXISTS {name}")).await?;
        for (table, original) in &self.progress.borrowed {
            set_identity(&mut self.source, &format!("IF EXISTS {table}"), original).await?;
        }
        self.settle_way_back().await?;
        self.progress.forget(&mut self.cluster).await?;
        (self.request.say)(match self.progress.is_cut_over {
            true => "The import is done. Point the application at the cluster.",
            false => "The import has been ended. The cluster's tables stay as they are.",
        });
        Ok(())
    }
}
