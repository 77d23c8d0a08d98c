//! Ending the source's writes, and handing over. The source is left read-only, with all of its rows.

use std::time::{Duration, Instant};

use super::Import;
use super::follow::Follower;
use super::schema::schema_changed;
use super::source::{ImportedTable, LARGE_OBJECTS};
use crate::backend::Conn;
use crate::error::{Error, Result, code};
use crate::ops::queries::{text, texts};
use crate::pause;

/// Gives the sessions that were told to end.
const END_SESSIONS: &str = "WITH others AS MATERIALIZED (SELECT pid FROM pg_stat_activity
        WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid())
    SELECT coalesce(array_agg(pid), '{}') FROM others WHERE pg_terminate_backend(pid)";
const IS_READ_ONLY: &str = "SELECT 'default_transaction_read_only=on' = ANY (setconfig) FROM pg_db_role_setting
    WHERE setrole = 0 AND setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())";
const STAYS_READ_ONLY: &str = "The source is read-only until you run this again, or with --abort.";
const PATIENCE: Duration = Duration::from_secs(5);
pub(super) const SEQUENCES: &str = "SELECT format('SELECT format(''SELECT pg_catalog.setval(%%L, %%s, %%L)'', %L, last_value, is_called) FROM %s', name, name)
    FROM (SELECT format('%I.%I', schemaname, sequencename) FROM pg_catalog.pg_sequences WHERE schemaname !~ '^pg_temp') own (name)";
/// Each comes after those that it reads, also through views.
pub(super) const VIEWS: &str = "WITH RECURSIVE reader (relation, path) AS (
        SELECT oid, ARRAY[oid] FROM pg_catalog.pg_class WHERE relkind = 'm'
        UNION SELECT ev_class, path || ev_class FROM reader
        JOIN pg_catalog.pg_depend ON (refclassid, refobjid, classid) = ('pg_class'::regclass, relation, 'pg_rewrite'::regclass)
        JOIN pg_catalog.pg_rewrite r ON r.oid = objid WHERE ev_class <> ALL (path))
    SELECT format('SELECT pg_catalog.set_config(''role'', (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = %L::regclass), true);
                   REFRESH MATERIALIZED VIEW %1$s', relation::regclass) FROM reader JOIN pg_catalog.pg_class c ON c.oid = relation
    WHERE relkind = 'm' AND relispopulated GROUP BY relation ORDER BY max(cardinality(path)), relation";

impl Import<'_> {
    pub(super) async fn cut_over(&mut self, mut follower: Follower<'_>, tables: &[ImportedTable]) -> Result<()> {
        self.check_schema().await?;
        // A replica's writes aren't checked for pointing to a row with another key.
        super::check_references(&mut self.cluster, "is_local").await?;
        for refresh in texts(&mut self.source, VIEWS).await? {
            self.cluster.run(&refresh).await?;
        }
        let held_back = self.held_back().await?;
        self.prepare_way_back(tables).await?;
        // Recorded first, so that whichever run comes next opens the source again.
        self.progress.is_freezing = true;
        self.cluster.run("BEGIN").await?;
        self.progress.commit(&mut self.cluster).await?;
        follower.catch_up(self).await?;
        pause::at("import-freezing").await;

        let start = Instant::now();
        if let Err(error) = self.prepare_handover(&mut follower, tables, &held_back).await {
            // Nothing has been handed over. The source's first connection may be what has failed.
            let reopened = async { set_read_only(&mut self.request.open_source().await?, false).await }.await;
            return Err(if reopened.is_ok() { error } else { error.hint(STAYS_READ_ONLY) });
        }
        self.progress.is_cut_over = true;
        self.progress.commit(&mut self.cluster).await.map_err(|error| error.hint(STAYS_READ_ONLY))?;
        let pause = start.elapsed().as_millis();
        (self.request.say)(&format!("Cut over, after {pause} ms without writes. The source stays read-only."));
        Ok(())
    }

    /// After a run that ended in the middle of its cutover.
    pub(super) async fn thaw(&mut self) -> Result<()> {
        if text(&mut self.source, IS_READ_ONLY).await? == "t" {
            set_read_only(&mut self.source, false).await?;
            (self.request.say)("An unfinished cutover had left the source read-only. It takes writes again.");
        }
        self.progress.is_freezing = false;
        self.cluster.run("BEGIN").await?;
        self.progress.commit(&mut self.cluster).await
    }

    /// Waits for prepared transactions, and for sessions that have made themselves writable.
    async fn await_writers(&mut self, tables: &[ImportedTable]) -> Result<()> {
        let names: Vec<String> = tables.iter().map(|table| format!("ONLY {}", table.name)).collect();
        let lock =
            format!("SET LOCAL lock_timeout = {}; LOCK {} IN SHARE MODE", PATIENCE.as_millis(), names.join(", "));
        match self.source.run(&lock).await {
            Err(error) if error.code() == code::LOCK_NOT_AVAILABLE => Err(still_written()),
            outcome => outcome.map(drop),
        }
    }

    /// Leaves the cluster in the transaction whose commit is the cutover.
    async fn prepare_handover(
        &mut self,
        follower: &mut Follower<'_>,
        tables: &[ImportedTable],
        held_back: &[String],
    ) -> Result<()> {
        set_read_only(&mut self.source, true).await?;
        self.await_writers(tables).await?;
        // The log shows neither a new table nor a large object.
        if !self.tables().await?.iter().map(|table| table.oid).eq(tables.iter().map(|table| table.oid)) {
            return Err(schema_changed());
        }
        if text(&mut self.source, "SELECT EXISTS (SELECT FROM pg_largeobject_metadata)").await? == "t" {
            return Err(Error::new(code::WRONG_STATE, format!("the source can't be imported. {LARGE_OBJECTS}")));
        }
        pause::at("import-frozen").await;
        let mark = self.mark().await?;
        follower.apply_before(self, mark).await?;
        self.begin_way_back().await?;

        let mut positions = Vec::new();
        for read in texts(&mut self.source, SEQUENCES).await? {
            positions.push(text(&mut self.source, &read).await?);
        }
        self.cluster.run("BEGIN").await?;
        for sql in positions.iter().chain(held_back) {
            self.cluster.run(sql).await?;
        }
        pause::at("import-sequences-set").await;
        // A client that overrides the setting would go on writing, and what it wrote would be lost.
        self.await_writers(tables).await?;
        let mark = self.mark().await?;
        if follower.finds_changes_before(mark).await? { Err(still_written()) } else { Ok(()) }
    }
}

/// An open session keeps its settings, so each is ended, and comes back with the new one.
pub(super) async fn set_read_only(source: &mut Conn, is_on: bool) -> Result<()> {
    let database = text(source, "SELECT quote_ident(current_database())").await?;
    let change = if is_on { "SET default_transaction_read_only = on" } else { "RESET default_transaction_read_only" };
    source.run(&format!("ALTER DATABASE {database} {change}")).await?;
    let (ending, start) = (text(source, END_SESSIONS).await?, Instant::now());
    let remain = format!("SELECT count(*) FROM pg_stat_activity WHERE pid = ANY ('{ending}')");
    while is_on && text(source, &remain).await? != "0" {
        if start.elapsed() > PATIENCE {
            return Err(still_written());
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

fn still_written() -> Error {
    Error::new(code::WRONG_STATE, "something still writes to the source")
        .hint("Look for prepared transactions, and for clients that ask for READ WRITE. Stop them, and run this again.")
}
