//! A mover's connections to its two machines, and what it changes there besides the copy.
//!
//! A mover may be paused at any point, and wake after another has taken over. So every transaction
//! that writes begins by checking that its turn is still the one that has claimed the machine.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::tables::MovedTable;
use super::turn::Turn;
use crate::backend::{Conn, Reply};
use crate::catalog::Machine;
use crate::error::{Result, code};
use crate::ops::queries::{run_gently, text};
use crate::replication::stream;
use crate::sql::quote;

const PAGES_PER_BATCH: u64 = 128;

pub struct Work<'a> {
    pub conn: Conn,
    turn: &'a Turn<'a>,
    machine: &'a Machine,
}

impl<'a> Work<'a> {
    /// Shuts out all earlier turns.
    pub async fn claim(turn: &'a Turn<'a>, machine: &'a Machine) -> Result<Self> {
        let mut work = Self { conn: turn.connect(machine, false).await?, turn, machine };
        // No proxy need have started since the control role was a superuser.
        work.conn.run("SELECT keyway.try_renewing_guards()").await?;
        loop {
            work.end_others(turn.number - 1).await?;
            match work.conn.run(&format!("SET LOCAL lock_timeout = '1s'; {}", work.claim_sql(true))).await {
                Err(error) if error.code() == code::LOCK_NOT_AVAILABLE => {}
                outcome => return outcome.map(|_| work),
            }
        }
    }

    fn claim_sql(&self, stays_open: bool) -> String {
        let Turn { id, number, .. } = self.turn;
        format!(
            "SET LOCAL synchronous_commit = on; SELECT keyway.claim_move({id}, {number}, {}, {stays_open})",
            self.machine.id
        )
    }

    /// Ends the move's other connections up to this turn. Their slots go with them.
    async fn end_others(&mut self, last_turn: i32) -> Result<()> {
        let end = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE datname = current_database() AND usename = session_user AND pid <> pg_backend_pid()
               AND substring(application_name, '^{}([0-9]{{1,9}})$')::int <= {last_turn}",
            self.turn.label()
        );
        self.await_no_rows(&end, Duration::from_millis(5)).await
    }

    pub async fn finds_rows(&mut self, query: &str) -> Result<bool> {
        Ok(!self.conn.run(query).await?.rows.is_empty())
    }

    async fn await_no_rows(&mut self, query: &str, pause: Duration) -> Result<()> {
        while self.finds_rows(query).await? {
            sleep(pause).await;
        }
        Ok(())
    }

    /// One transaction. The reply's first row is the check's.
    pub async fn write(&mut self, sql: &str) -> Result<Reply> {
        self.conn.run(&format!("{}; {sql}", self.turn.check_sql())).await
    }

    pub async fn write_gently(&mut self, sql: &str) -> Result<Reply> {
        run_gently(&mut self.conn, &format!("{}; SET LOCAL lock_timeout = '20ms'; {sql}", self.turn.check_sql())).await
    }

    /// Sets whether the machine's guards take rows of the shards, durably.
    pub async fn own(&mut self, owned: bool) -> Result<()> {
        let shards = self.turn.shards.numbers();
        let change = format!("SELECT keyway.change_ownership(ARRAY{shards:?}::int[], {owned})");
        self.write(&format!("SET LOCAL synchronous_commit = on; {change}")).await.map(drop)
    }

    /// Waits for the writers that are open now. One whose proxy gave up on it is known to no barrier,
    /// and may have passed the guards before they changed.
    pub async fn outlast_writers(&mut self) -> Result<()> {
        let open = quote::literal(&text(&mut self.conn, "SELECT ARRAY(SELECT keyway.writers())").await?);
        let left = format!("SELECT FROM keyway.writers() writer WHERE writer = ANY ({open}::text[])");
        self.await_no_rows(&left, Duration::from_millis(20)).await
    }

    fn spoiled_rows(&self) -> String {
        format!(
            "keyway.spoiled_shard WHERE {} OR get_bit({}, shard) = 1",
            self.turn.is_of_home(),
            self.turn.shards.literal()
        )
    }

    pub async fn is_spoiled(&mut self) -> Result<bool> {
        self.finds_rows(&format!("SELECT FROM {} LIMIT 1", self.spoiled_rows())).await
    }

    /// Deletes the rows of the shards, in one pass over each table and in small transactions.
    pub async fn delete_rows(&mut self, tables: &[MovedTable]) -> Result<()> {
        for table in tables {
            let rows = format!("ONLY {} WHERE {}", table.name, table.in_shards(&self.turn.shards));
            // Under someone else's publication, Postgres would refuse the DELETE.
            if table.is_published && !table.has_identity {
                self.borrow_identity(table).await?;
            }
            let name = quote::literal(&table.name);
            let size = format!("SELECT pg_relation_size({name}) / current_setting('block_size')::int");
            // A pass can miss rows if the table is rewritten meanwhile.
            while self.finds_rows(&format!("SELECT FROM {rows} LIMIT 1")).await? {
                let pages = text(&mut self.conn, &size).await?.parse().unwrap_or(0);
                for first in (0..pages).step_by(PAGES_PER_BATCH as usize) {
                    let (start, end) = (Instant::now(), first + PAGES_PER_BATCH);
                    self.write(&format!("DELETE FROM {rows} AND ctid >= '({first},0)' AND ctid < '({end},0)'")).await?;
                    if self.turn.rate.is_some() {
                        sleep(start.elapsed() * 4).await;
                    }
                }
            }
        }
        self.write(&format!("DELETE FROM {}", self.spoiled_rows())).await.map(drop)
    }

    async fn borrow_identity(&mut self, table: &MovedTable) -> Result<()> {
        self.write_gently(&format!("SELECT keyway.borrow_identity({})", quote::literal(&table.name))).await.map(drop)
    }

    /// Lets in the rows that are older than a NOT VALID check, until the move is finished.
    pub async fn spare_old_rows(&mut self, tables: &[MovedTable]) -> Result<()> {
        let names = quote::text_array(tables.iter().map(|table| &table.name));
        let wrap = format!("SELECT keyway.spare_old_rows({names}::regclass[]::oid[], true)");
        while self.write_gently(&wrap).await?.text(1, 0) == Some("t") {}
        Ok(())
    }

    /// Until then a failover would lose rows that the other machine is about to delete.
    pub async fn await_replicas(&mut self) -> Result<()> {
        let now = quote::literal(&text(&mut self.conn, "SELECT pg_current_wal_flush_lsn()").await?);
        self.await_no_rows(&format!("SELECT keyway.replicas_behind({now})"), Duration::from_millis(20)).await
    }

    pub async fn publication_state(&mut self) -> Result<String> {
        text(&mut self.conn, &format!("SELECT keyway.publication_state('{}')", self.turn.publication())).await
    }

    /// Gives the publication's state.
    pub async fn publish(&mut self, tables: &[MovedTable], needs_whole_rows: &HashSet<String>) -> Result<String> {
        for table in tables.iter().filter(|table| !table.has_identity || needs_whole_rows.contains(&table.name)) {
            self.borrow_identity(table).await?;
        }
        let create = stream::publication_sql(&self.turn.publication(), tables.iter().map(|table| &table.name));
        // From Postgres 18, a table can't be updated unless its whole replica identity is published.
        let version = self.conn.reported.get("server_version").map_or("", String::as_str);
        let major = version.split(|letter: char| !letter.is_ascii_digit()).next().and_then(|major| major.parse().ok());
        let options = if major >= Some(18) { "WITH (publish_generated_columns = stored)" } else { "" };
        self.write(&format!("{create} {options}")).await?;
        self.publication_state().await
    }

    /// Leaves nothing of the move behind. Its foreign rows must be gone.
    pub async fn finish(mut self) -> Result<()> {
        self.end_stream().await?;
        self.write(&format!("DROP PUBLICATION IF EXISTS {}", self.turn.publication())).await?;
        // Closed first, so that of two moves that end together, at least one finds itself the last.
        self.conn.run(&self.claim_sql(false)).await?;
        let give_back = format!("SET LOCAL synchronous_commit = on; SELECT keyway.return_identity({})", self.turn.id);
        while self.write_gently(&give_back).await?.text(1, 0) == Some("t") {}
        Ok(())
    }

    /// Stops the stream of changes.
    pub async fn end_stream(&mut self) -> Result<()> {
        self.end_others(self.turn.number).await
    }
}
