//! Copying the reference tables.
//!
//! They are copied while writers go on. Then writers are locked out, and only the tables that have
//! changed meanwhile are copied again.

use tokio_postgres::Client;

use super::{locks, text, texts};
use crate::error::Result;
use crate::pause;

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
    let mut sums = Vec::new();
    for table in &tables {
        // Rolling back gives up the read lock, which would hold up a TRUNCATE and all that queues behind it.
        home.batch_execute("SAVEPOINT copying").await?;
        copy_table(home, newcomer, table).await?;
        home.batch_execute("ROLLBACK TO copying; RELEASE copying").await?;
        sums.push(checksum(newcomer, table).await?);
    }
    pause::at("join-copied").await;

    // This mode lets in readers and the checks of foreign keys.
    let lock = format!("LOCK TABLE {} IN SHARE MODE", tables.join(", "));
    locks::in_short_tries(home, home, &lock, "the reference tables").await?;
    for (table, sum) in tables.iter().zip(sums) {
        if checksum(home, table).await? != sum {
            copy_table(home, newcomer, table).await?;
        }
    }
    Ok(newcomer.batch_execute(&checks).await?)
}

async fn checksum(client: &Client, table: &str) -> Result<String> {
    Ok(client.query_one("SELECT keyway.checksum($1::text::regclass)", &[&table]).await?.try_get(0)?)
}

async fn copy_table(home: &Client, newcomer: &Client, table: &str) -> Result<()> {
    let parts = "SELECT part::text FROM keyway.family($1::text::regclass) part JOIN pg_class c ON c.oid = part
                 WHERE relkind = 'r'";
    let load = newcomer.prepare("SELECT keyway.load_rows($1, $2)").await?;
    for part in home.query(parts, &[&table]).await? {
        let part: &str = part.try_get(0)?;
        newcomer.execute(&load, &[&part, &None::<Vec<&str>>]).await?;
        home.batch_execute(&format!("DECLARE source NO SCROLL CURSOR FOR SELECT format('%s', t.*) FROM ONLY {part} t"))
            .await?;
        let mut count = 16;
        loop {
            let fetched = home.query_typed(&format!("FETCH {count} FROM source"), &[]).await?;
            let rows = fetched.iter().map(|row| row.try_get(0)).collect::<Result<Vec<&str>, _>>()?;
            if rows.is_empty() {
                break;
            }
            newcomer.execute(&load, &[&part, &rows]).await?;
            let bytes: usize = rows.iter().map(|row| row.len()).sum();
            count = (BATCH_BYTES * rows.len() / bytes.max(1)).clamp(1, MAX_BATCH_ROWS.min(count * 4));
        }
        home.batch_execute("CLOSE source").await?;
    }
    Ok(())
}
