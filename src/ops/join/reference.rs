//! Copying the reference tables.
//!
//! They are copied while writers go on. Then writers are locked out, and only the tables that have
//! changed meanwhile are copied again.

use futures::{Stream, TryStreamExt, stream};
use tokio_postgres::Client;

use super::{locks, text, texts};
use crate::error::{Error, Result};
use crate::pause;
use crate::replication::pump;

const BATCH_BYTES: usize = 1 << 20;
const MAX_BATCH_ROWS: usize = 10_000;

/// Rows must print as `keyway.apply_changes` reads them.
const PRINTING: &str = "SET LOCAL DateStyle = ISO, YMD; SET LOCAL IntervalStyle = postgres; SET LOCAL TimeZone = UTC;
    SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex; SET LOCAL lc_monetary = 'C'";

/// Both are in a transaction. Home's keeps writers out from here until it ends.
pub async fn copy(home: &Client, newcomer: &Client) -> Result<()> {
    let tables = "SELECT relation::text FROM keyway.binding WHERE kind = 'reference' AND is_root ORDER BY 1";
    let tables = texts(home, tables).await?;
    if tables.is_empty() {
        return Ok(());
    }
    home.batch_execute(PRINTING).await?;
    let checks = text(newcomer, "SELECT keyway.lift_unvalidated_checks()").await?;
    // The tables that hold the rows, which are the partitions if there are any.
    let parts = "SELECT relation::text FROM keyway.binding JOIN pg_class c ON c.oid = relation
                 WHERE kind = 'reference' AND relkind = 'r' ORDER BY 1";
    let (parts, mut sums) = (texts(home, parts).await?, Vec::new());
    for part in &parts {
        // Rolling back gives up the read lock, which would hold up a TRUNCATE and all that queues behind it.
        home.batch_execute("SAVEPOINT copying").await?;
        copy_table(home, newcomer, part).await?;
        home.batch_execute("ROLLBACK TO copying; RELEASE copying").await?;
        sums.push(checksum(newcomer, part).await?);
    }
    pause::at("join-copied").await;

    // This mode lets in readers and the checks of foreign keys.
    let lock = format!("LOCK TABLE {} IN SHARE MODE", tables.join(", "));
    locks::in_short_tries(home, home, &lock, "the reference tables").await?;
    for (part, sum) in parts.iter().zip(sums) {
        if checksum(home, part).await? != sum {
            copy_table(home, newcomer, part).await?;
        }
    }
    Ok(newcomer.batch_execute(&checks).await?)
}

/// On the machine itself, since writers wait meanwhile.
async fn checksum(client: &Client, table: &str) -> Result<String> {
    Ok(client.query_one_scalar("SELECT keyway.checksum($1::text::regclass)", &[&table]).await?)
}

/// Unlike a COPY, `load_rows` runs the table's checks and indexes with its owner's rights.
async fn copy_table(home: &Client, newcomer: &Client, table: &str) -> Result<()> {
    let load = newcomer.prepare("SELECT keyway.load_rows($1, $2)").await?;
    newcomer.execute(&load, &[&table, &None::<Vec<&str>>]).await?;
    let write = async |chunk: &[String], _| {
        for rows in chunk.chunks(MAX_BATCH_ROWS) {
            newcomer.execute(&load, &[&table, &rows]).await?;
        }
        Ok(())
    };
    pump(read(home, table).await?, BATCH_BYTES, write).await.map(drop)
}

/// Between a cursor's batches home is idle, so `locks::SHORT_LEASH` frees the writers if this process is paused.
async fn read(home: &Client, table: &str) -> Result<impl Stream<Item = Result<String>>> {
    let declare = format!("DECLARE source NO SCROLL CURSOR FOR SELECT format('%s', t.*) FROM ONLY {table} t");
    home.batch_execute(&declare).await?;
    let batches = stream::try_unfold(16, move |count: usize| async move {
        let rows = texts(home, &format!("FETCH {count} FROM source")).await?;
        if rows.is_empty() {
            home.batch_execute("CLOSE source").await?;
            return Ok::<_, Error>(None);
        }
        let bytes: usize = rows.iter().map(String::len).sum();
        let count = (BATCH_BYTES * rows.len() / bytes.max(1)).clamp(1, MAX_BATCH_ROWS.min(count * 4));
        Ok(Some((stream::iter(rows.into_iter().map(Ok)), count)))
    });
    Ok(batches.try_flatten())
}
