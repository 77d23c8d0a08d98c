//! Copying the shards' rows at one snapshot, and checking that they all arrived.

use std::future::poll_fn;
use std::hash::BuildHasher;
use std::time::Duration;

use bytes::BytesMut;
use foldhash::quality::FixedState;
use tokio::time::{Instant, sleep_until};

use super::drive::Turn;
use super::tables::{Column, MovedTable};
use crate::backend::Conn;
use crate::error::Result;
use crate::sql::quote;
use crate::wire::put_body;
use crate::wire::tag;

const CHUNK: usize = 64 * 1024;
/// Reading the copy back costs its machine much less than writing it did.
const CHECK_SPEEDUP: u64 = 4;

/// A count and a checksum of rows, in any order.
#[derive(Default, PartialEq, Eq)]
pub struct Tally {
    pub rows: u64,
    sum: u64,
}

impl Tally {
    pub fn add(&mut self, row: &[u8]) {
        (self.rows, self.sum) = (self.rows + 1, self.sum.wrapping_add(FixedState::default().hash_one(row)));
    }
}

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
    let (name, columns) = (&table.name, table.column_list());
    let [suspend, resume] =
        [true, false].map(|is_on| format!("SELECT keyway.suspend_checks({}, {is_on})", quote::literal(name)));
    target.query(format!("{}; {suspend}; COPY {name} ({columns}) FROM STDIN; {resume}", turn.check_sql()).as_bytes());
    while poll_fn(|cx| target.poll_reply(cx)).await?.tag != tag::COPY_IN_RESPONSE {}
    source.query(read_sql(turn, table, &columns).as_bytes());

    let (mut sent, mut chunk, mut pace) = (Tally::default(), BytesMut::new(), Pace::new(turn.rate));
    let (chunk_size, mut counted) = (turn.rate.map_or(CHUNK, |rate| CHUNK.min(rate as usize / 10)), 0);
    while source.is_busy() {
        while chunk.len() <= chunk_size
            && let Some(row) = source.next_copy_row().await?
        {
            sent.add(&row);
            chunk.extend_from_slice(&row);
        }
        put_body(&mut target.link.output, tag::COPY_DATA, &chunk);
        target.send_copy_data().await?;
        turn.note(|progress| {
            progress.rows_copied += sent.rows - counted;
            progress.bytes_copied += chunk.len() as u64;
        });
        counted = sent.rows;
        pace.spend(chunk.len()).await;
        chunk.clear();
    }
    target.end_copy(true);
    target.finish().await?;
    if compared_columns(table) != columns {
        sent = tally(turn, table, source).await?;
    }
    Ok(tally(turn, table, target).await? == sent)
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
pub async fn tally(turn: &Turn<'_>, table: &MovedTable, conn: &mut Conn) -> Result<Tally> {
    let (mut stored, mut unpaid) = (Tally::default(), 0);
    let mut pace = Pace::new(turn.rate.map(|rate| rate.saturating_mul(CHECK_SPEEDUP)));
    conn.query(read_sql(turn, table, &compared_columns(table)).as_bytes());
    while let Some(row) = conn.next_copy_row().await? {
        stored.add(&row);
        unpaid += row.len();
        if unpaid > CHUNK {
            pace.spend(std::mem::take(&mut unpaid)).await;
        }
    }
    Ok(stored)
}
