//! `keyway reshard`: giving tables that have rows other rules, by importing them into themselves.
//!
//! It is one transaction through a proxy, so it happens whole or not at all, and the tables keep their views,
//! grants and triggers. Their rows wait in a file while they are emptied and the rules change.

use std::future::poll_fn;
use std::io::{self, SeekFrom};
use std::time::Instant;

use indicatif::HumanCount;
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufWriter};

use super::copy::CHUNK;
use super::{AS_REPLICA, SETTINGS, check_references};
use crate::backend::{Conn, Target};
use crate::error::{Error, Result, code};
use crate::moves::hold::Hold;
use crate::moves::{Mover, Tally};
use crate::pause;
use crate::wire::put_body;

pub struct Request {
    pub proxy: Target,
    pub tables: Vec<String>,
    /// The statements that change the rules.
    pub rules: String,
    pub say: fn(&str),
}

fn spool_failed(cause: io::Error) -> Error {
    Error::new(code::WRONG_STATE, format!("cannot keep the rows in a temporary file: {cause}"))
        .hint("Set TMPDIR to a folder with room for the tables.")
}

pub async fn run(mover: &Mover, request: &Request) -> Result<()> {
    let mut conn = request.proxy.open(&[SETTINGS, AS_REPLICA, &[("search_path", "public")]].concat()).await?;
    let (start, hold) = (Instant::now(), Hold::take(mover, &request.tables).await?);
    pause::at("reshard-held").await;
    if let Err(error) = rewrite(&mut conn, &hold, request).await {
        conn.drain().await;
        let _ = (conn.run("ROLLBACK").await, Hold::release(mover).await);
        return Err(error);
    }
    (request.say)(&format!("Done. Statements on these tables waited for up to {} ms.", start.elapsed().as_millis()));
    let names: Vec<&str> = hold.tables.iter().map(|(name, _)| name.as_str()).collect();
    conn.run(&format!("ANALYZE {}", names.join(", "))).await.map(drop)
}

async fn rewrite(conn: &mut Conn, hold: &Hold, request: &Request) -> Result<()> {
    let all = hold.tables.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
    let stored: Vec<&String> = hold.tables.iter().filter(|(_, has_rows)| *has_rows).map(|(name, _)| name).collect();
    let take = format!("SELECT keyway.take_hold({}, {})", hold.barrier, hold.tables.len());
    conn.run(&format!("BEGIN; SET LOCAL lock_timeout = '5s'; {take}; LOCK {all}")).await?;
    // Rules that would be refused are found before anything is read.
    let change = format!("TRUNCATE {all}; {}", request.rules);
    conn.run(&format!("SAVEPOINT trial; {change}\n; ROLLBACK TO trial; RELEASE trial")).await?;

    let mut spool = BufWriter::new(File::from_std(tempfile::tempfile().map_err(spool_failed)?));
    let mut parts = Vec::new();
    for table in &stored {
        parts.push(read(conn, table, Some(&mut spool)).await?);
    }
    spool.seek(SeekFrom::Start(0)).await.map_err(spool_failed)?;
    conn.run(&change).await?;
    for (table, (tally, length)) in stored.into_iter().zip(parts) {
        write(conn, table, (&mut spool).take(length)).await?;
        if read(conn, table, None).await?.0 != tally {
            return Err(Error::new(
                code::WRONG_STATE,
                format!("the rows of table {table} were not stored as they were read"),
            )
            .hint("Look for an ALWAYS or REPLICA trigger. Nothing has changed."));
        }
        (request.say)(&format!("Placed {table}: {} rows.", HumanCount(tally.rows)));
    }
    check_references(conn, hold.tables.iter().map(|(name, _)| name)).await?;
    pause::at("reshard-committing").await;
    conn.run("COMMIT").await.map(drop)
}

/// Also gives the number of bytes.
async fn read(conn: &mut Conn, table: &str, mut spool: Option<&mut BufWriter<File>>) -> Result<(Tally, u64)> {
    let (mut tally, mut length) = (Tally::default(), 0);
    conn.query(format!("COPY {table} TO STDOUT").as_bytes());
    while let Some(row) = conn.next_copy_row().await? {
        tally.add(&row);
        length += row.len() as u64;
        if let Some(spool) = &mut spool {
            spool.write_all(&row).await.map_err(spool_failed)?;
        }
    }
    Ok((tally, length))
}

/// Frozen, the rows are there even for a snapshot that is older.
async fn write(conn: &mut Conn, table: &str, mut rows: impl AsyncReadExt + Unpin) -> Result<()> {
    conn.query(format!("COPY {table} FROM STDIN (FREEZE)").as_bytes());
    while poll_fn(|cx| conn.poll_reply(cx)).await?.tag != b'G' {}
    let mut chunk = vec![0; CHUNK];
    while let length @ 1.. = rows.read(&mut chunk).await.map_err(spool_failed)? {
        put_body(&mut conn.link.output, b'd', &chunk[..length]);
        conn.send_copy_data().await?;
    }
    conn.end_copy(true);
    conn.finish().await.map(drop)
}
