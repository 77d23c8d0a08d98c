//! Giving the shadows the tables' rows.
//!
//! Each step reads all machines at one moment, and takes from their logs just the changes that it sees. So after
//! each the shadows are as the tables once were, and no constraint fails over a row that was on its way.

use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::try_join_all;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use indicatif::HumanCount;
use serde::Deserialize;
use serde_json::Value;

use super::Request;
use crate::backend::Conn;
use crate::error::{Error, Result, code};
use crate::ops::import::SETTINGS;
use crate::ops::import::copy::{SAY_EVERY, load};
use crate::ops::import::pending::{MAX_BYTES, Pending};
use crate::ops::import::source::ImportedTable;
use crate::replication::pgoutput::Datum;
use crate::replication::{self, Checksum, copy_out, settle};
use crate::txn::cluster_snapshot::{self, Obstacle, Reader};

/// A step that takes no longer than this leaves little for the hold.
const SHORT_STEP: Duration = Duration::from_millis(100);
const IS_SHARDED: &str = "SELECT FROM keyway.binding WHERE relation = $1::text::regclass AND kind = 'sharded'";

#[derive(Deserialize)]
struct Plan {
    name: String,
    shadow: String,
    key: Vec<String>,
}

struct Pair<'a> {
    /// Qualified and quoted.
    name: String,
    /// The machines that have its rows, or the first copy of them.
    sources: &'a [Reader],
    shadow: ImportedTable,
}

pub struct Filler<'a> {
    say: fn(&str),
    readers: &'a [Reader],
    pairs: Vec<Pair<'a>>,
    proxy: Conn,
}

impl Pair<'_> {
    /// In COPY's format.
    fn rows(&self) -> impl Stream<Item = Result<Bytes>> {
        let read = async |source: &Reader| source.copy_out(&self.shadow.copy_sql(&self.name, "TO STDOUT")).await;
        stream::iter(self.sources).then(read).try_flatten().err_into()
    }
}

async fn connect(request: &Request) -> Result<Conn> {
    request.proxy.open(&[replication::SETTINGS, SETTINGS, &[("search_path", "public")]].concat()).await
}

impl<'a> Filler<'a> {
    pub async fn open(request: &Request, readers: &'a [Reader], plans: &[Value]) -> Result<Self> {
        let listed = readers[0].query_one(&format!("SELECT ({})::text", ImportedTable::LIST), &[]).await?;
        let unreadable = |cause| Error::internal(format!("cannot read what the shadows are like: {cause}"));
        let (tables, plans) = (serde_json::from_str(listed.try_get(0)?), Vec::deserialize(Value::from(plans)));
        let (tables, plans): (Vec<ImportedTable>, Vec<Plan>) =
            (tables.map_err(unreadable)?, plans.map_err(unreadable)?);
        let mut pairs = Vec::new();
        for mut shadow in tables {
            let is_its = |plan: &&Plan| shadow.family == [["keyway_reshard", &plan.shadow]];
            let Some(Plan { name, key, .. }) = plans.iter().find(is_its) else { continue };
            // The log has whole rows, so each can be sought on its own machine.
            let is_unique = shadow.columns.iter().any(|column| column.identifies);
            shadow.columns.iter_mut().for_each(|column| column.identifies |= is_unique && key.contains(&column.name));
            shadow.key.clone_from(key);
            let sources = if readers[0].query(IS_SHARDED, &[name]).await?.is_empty() { &readers[..1] } else { readers };
            pairs.push(Pair { name: name.clone(), sources, shadow });
        }
        if pairs.len() != plans.len() {
            return Err(Error::new(code::WRONG_STATE, "a shadow has been dropped").hint("Run the command again."));
        }
        Ok(Self { say: request.say, readers, pairs, proxy: connect(request).await? })
    }

    async fn begin_step(&self) -> Result<()> {
        self.take_snapshot().await?;
        self.on_all("SELECT keyway.require_every_row(relation) FROM keyway.shadow").await
    }

    async fn take_snapshot(&self) -> Result<()> {
        cluster_snapshot::begin(self.readers, true).await.map_err(|obstacle| match obstacle {
            Obstacle::Failed(_, error) => error,
            Obstacle::CommitInDoubt(at) => {
                let message = format!("a commit is in doubt on machine \"{}\"", self.readers[at].name);
                Error::new(code::WRONG_STATE, message).hint("See keyway status.")
            }
        })
    }

    async fn on_all(&self, sql: &str) -> Result<()> {
        try_join_all(self.readers.iter().map(|reader| reader.batch_execute(sql))).await?;
        Ok(())
    }

    async fn end_step(&self) -> Result<()> {
        self.on_all("DELETE FROM keyway.row_change; COMMIT").await
    }

    /// The logs keep a failed step's changes. The connection is replaced, since an error may have skipped some of its Parses.
    pub async fn abandon_step(&mut self, request: &Request) -> Result<()> {
        self.proxy = connect(request).await?;
        self.on_all("ROLLBACK").await
    }

    pub async fn copy(&mut self) -> Result<()> {
        self.begin_step().await?;
        for pair @ Pair { name, shadow, .. } in &self.pairs {
            let say_count = |rows| (self.say)(&format!("Copying {name}: {} rows so far.", HumanCount(rows)));
            let count = load(&mut self.proxy, shadow, pair.rows(), say_count).await?;
            self.proxy.run(&format!("ANALYZE {}", shadow.name)).await?;
            (self.say)(&format!("Copied {name}: {} rows.", HumanCount(count)));
        }
        self.end_step().await
    }

    /// Gives the number of rows that were deleted or inserted.
    pub async fn apply_changes(&mut self) -> Result<u64> {
        self.begin_step().await?;
        let count = self.write_changes().await?;
        self.end_step().await.map(|()| count)
    }

    async fn write_changes(&mut self) -> Result<u64> {
        let (proxy, mut count) = (&mut self.proxy, 0);
        proxy.run("BEGIN").await?;
        for Pair { name, sources, shadow } in &self.pairs {
            let (mut pending, mut bytes) = (Pending::new(shadow), 0);
            // A value that one row has given up may be another's now, so all deletions come first.
            for (sign, source) in [-1, 1].into_iter().flat_map(|sign| sources.iter().map(move |own| (sign, own))) {
                let read = format!("SELECT keyway.net_row_changes($1::text::regclass, {sign})");
                let mut rows = pin!(source.query_raw(&read, [name]).await?);
                while let Some(row) = rows.try_next().await? {
                    let texts: Vec<Option<&str>> = row.try_get(0)?;
                    let row =
                        texts.iter().map(|own| own.map_or(Datum::Null, |own| Datum::Text(own.as_bytes()))).collect();
                    bytes += if sign < 0 { pending.delete(&row) } else { pending.insert(&row) };
                    if bytes > MAX_BYTES {
                        pending.write(proxy).await?;
                        bytes = 0;
                    }
                    count += 1;
                }
            }
            pending.write(proxy).await?;
        }
        settle(proxy).await?;
        proxy.run("COMMIT").await.map(|_| count)
    }

    /// Until a step is short, or no shorter than the last. Then it has caught up only if that is still brief.
    pub async fn catch_up(&mut self) -> Result<()> {
        let mut previous = Duration::MAX;
        loop {
            self.on_all("VACUUM (TRUNCATE off) keyway.row_change").await?;
            let start = Instant::now();
            let count = self.apply_changes().await?;
            let took = start.elapsed();
            if count == 0 || took < SHORT_STEP || took >= previous && took < SAY_EVERY {
                return Ok(());
            } else if took >= SAY_EVERY {
                (self.say)(&format!("Catching up: {} changes in {took:.1?}.", HumanCount(count)));
            }
            previous = took;
        }
    }

    /// By counts and checksums.
    pub async fn compare(&mut self) -> Result<()> {
        self.begin_step().await?;
        self.write_changes().await?;
        for pair @ Pair { name, shadow, .. } in &self.pairs {
            let original = Checksum::of(pair.rows()).await?;
            let copy = Checksum::of(copy_out(&mut self.proxy, &shadow.copy_sql(&shadow.name, "TO STDOUT"))).await?;
            if copy != original {
                return Err(Error::new(
                    code::WRONG_STATE,
                    format!("the shadow of table {name} has other rows than it"),
                )
                .hint("Run the command again. The tables keep their old rules."));
            }
            (self.say)(&format!("Compared {name}: {} rows, with equal checksums.", HumanCount(copy.rows)));
        }
        self.end_step().await
    }
}
