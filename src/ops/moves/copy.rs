//! Copying the shards' rows at one snapshot, and checking that they all arrived.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::tables::MovedTable;
use super::turn::Turn;
use crate::backend::Conn;
use crate::error::Result;
use crate::replication::{CHUNK, Checksum, Column, column_list, copy_in, copy_out, pump};
use crate::sql::quote;

/// Reading the copy back costs its machine much less than writing it did.
const CHECK_SPEEDUP: u64 = 4;

/// Keeps to a rate. Time that was not used isn't saved up.
struct Pace {
    rate: Option<u64>,
    due: Instant,
}

impl Pace {
    fn new(rate: Option<u64>) -> Self {
        Self { rate, due: Instant::now() }
    }

    async fn spend(&mut self, bytes: usize) {
        if let Some(rate) = self.rate {
            let earliest = Instant::now() - Duration::from_millis(10);
            self.due = self.due.max(earliest) + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
            sleep_until(self.due).await;
        }
    }
}

/// `source` is in the transaction that holds the snapshot. Gives whether the copy is exact.
pub async fn table(turn: &Turn<'_>, table: &MovedTable, source: &mut Conn, target: &mut Conn) -> Result<bool> {
    let (name, columns) = (&table.name, column_list(&table.columns));
    // COPY can't write to a table whose policies apply.
    let load = match table.has_policies {
        false => format!("COPY {name} ({columns}) FROM STDIN"),
        true => format!(
            "CREATE TEMPORARY TABLE keyway_rows AS SELECT {columns} FROM ONLY {name} WITH NO DATA; COPY pg_temp.keyway_rows FROM STDIN;
             INSERT INTO {name} ({columns}) OVERRIDING SYSTEM VALUE TABLE pg_temp.keyway_rows; DROP TABLE pg_temp.keyway_rows"
        ),
    };
    let write = format!("{}; {load}", turn.check_sql());
    let chunk_size = turn.rate.map_or(CHUNK, |rate| CHUNK.min(rate as usize / 10));
    let (rows, mut pace) = (copy_out(source, &read_sql(turn, table, &columns)), Pace::new(turn.rate));
    let count = async |rows, bytes| {
        turn.note(|progress| {
            progress.rows_copied += rows as u64;
            progress.bytes_copied += bytes as u64;
        });
        pace.spend(bytes).await;
    };
    let mut sent = copy_in(target, &write, rows, chunk_size, count).await?;
    if compared_columns(table) != columns {
        sent = checksum(turn, table, source).await?;
    }
    Ok(checksum(turn, table, target).await? == sent)
}

fn read_sql(turn: &Turn<'_>, table: &MovedTable, columns: &str) -> String {
    format!("COPY (SELECT {columns} FROM ONLY {} WHERE {}) TO STDOUT", table.name, table.in_shards(&turn.shards))
}

/// Each time that an xml value is printed, it loses one of its leading line breaks.
fn compared_columns(table: &MovedTable) -> String {
    let compared = |column: &Column| match quote::name(&column.name) {
        name if column.base_type.ends_with("xml") => format!("ltrim(format('%s', {name}), chr(10)), {name} IS NULL"),
        name if column.base_type.ends_with("xml[]") => format!("translate({name}::text, chr(10) || '\"', '')"),
        name => name,
    };
    table.columns.iter().map(compared).collect::<Vec<_>>().join(", ")
}

/// Of the table's rows in the moving shards.
pub async fn checksum(turn: &Turn<'_>, table: &MovedTable, conn: &mut Conn) -> Result<Checksum> {
    let mut pace = Pace::new(turn.rate.map(|rate| rate.saturating_mul(CHECK_SPEEDUP)));
    let rows = copy_out(conn, &read_sql(turn, table, &compared_columns(table)));
    let keep_pace = async |_: &[_], bytes| {
        if bytes >= CHUNK {
            pace.spend(bytes).await;
        }
        Ok(())
    };
    pump(rows, CHUNK, keep_pace).await
}
