//! Comparing the two sides while the source is in use: it is read at a snapshot, and the cluster is held at
//! the same position in the log.

use std::future::poll_fn;

use indicatif::HumanCount;

use super::Import;
use super::follow::Follower;
use super::source::ImportedTable;
use crate::backend::Conn;
use crate::error::{Error, Result};
use crate::replication::{Checksum, column_list};
use crate::sql::redact::redact;
use crate::wire::{Frame, tag};

async fn checksum(conn: &mut Conn, sql: &str) -> Result<Checksum> {
    let mut checksum = Checksum::default();
    conn.query(sql.as_bytes());
    while conn.is_busy() {
        if let Frame { tag: tag::DATA_ROW, body } = poll_fn(|cx| conn.poll_reply(cx)).await? {
            checksum.add(&body);
        }
    }
    Ok(checksum)
}

/// The inner error is the query's own.
async fn outcome(conn: &mut Conn, sql: &str) -> Result<Result<Checksum>> {
    conn.run("SAVEPOINT sample").await?;
    let outcome = checksum(conn, sql).await;
    conn.drain().await;
    conn.run("ROLLBACK TO sample; RELEASE sample").await.map(|_| outcome)
}

impl Import<'_> {
    pub(super) async fn compare(&mut self, follower: &mut Follower<'_>, tables: &[ImportedTable]) -> Result<()> {
        let (mut snapshot, position) = self.snapshot().await?;
        self.mark().await?;
        follower.apply_before(self, position).await?;
        self.cluster.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        let (mut differences, mut rows) = (Vec::new(), 0);
        for table in tables {
            let sum = format!(
                "pg_catalog.sum(pg_catalog.hashtextextended(pg_catalog.md5(pg_catalog.convert_to(ROW({})::text, 'UTF8')) COLLATE \"C\", 0))",
                column_list(&table.columns)
            );
            let query = format!("SELECT pg_catalog.count(*), {sum} FROM ONLY {}", table.name);
            let (theirs, ours) = tokio::try_join!(snapshot.run(&query), self.cluster.run(&query))?;
            let [expected, found] = [&theirs, &ours].map(|reply| reply.text(0, 0).unwrap_or_default());
            rows += expected.parse().unwrap_or(0);
            if theirs.rows != ours.rows {
                differences.push(format!(
                    "{}: the checksums differ; the source has {expected} rows, and the cluster {found}",
                    table.name
                ));
            }
        }
        if !differences.is_empty() {
            return Err(Error::new("XX001", format!("the cluster differs from the source:\n  {}", differences.join("\n  ")))
                .hint("Nothing else may write to the cluster meanwhile. End this import with --abort, empty the cluster, and start again."));
        }
        (self.request.say)(&format!(
            "The counts and checksums of {} tables agree: {} rows.",
            tables.len(),
            HumanCount(rows)
        ));
        self.replay(&mut snapshot).await?;
        self.cluster.run("COMMIT").await.map(drop)
    }

    async fn replay(&mut self, snapshot: &mut Conn) -> Result<()> {
        let (reads, say, mut mismatches, mut skipped) = (&self.request.reads, self.request.say, 0, 0);
        for sql in reads {
            let cause = match tokio::try_join!(outcome(snapshot, sql), outcome(&mut self.cluster, sql))? {
                // It writes, or has parameters.
                (Err(_), _) => {
                    skipped += 1;
                    continue;
                }
                (Ok(theirs), Ok(ours)) if theirs == ours => continue,
                (Ok(theirs), Ok(ours)) => {
                    format!("the rows differ; the source gives {}, and the cluster {}", theirs.rows, ours.rows)
                }
                (Ok(_), Err(error)) => format!("the cluster says: {}", error.message()),
            };
            mismatches += 1;
            say(&format!("Mismatch in {}: {cause}.", redact(sql.as_bytes(), true)));
        }
        if !reads.is_empty() {
            say(&format!(
                "Replayed {} reads, with {mismatches} mismatches. {skipped} more could not run on the source.",
                reads.len() - skipped
            ));
        }
        if mismatches > 0 && self.request.ending == super::Ending::CutOver {
            return Err(Error::new(crate::error::code::WRONG_STATE, "not cutting over, since reads differ")
                .hint("A read with random(), now(), or a LIMIT and no order may differ rightly. Leave those out, or all of --replay."));
        }
        Ok(())
    }
}
