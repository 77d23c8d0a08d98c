//! `keyway import`: bringing a live, unsharded database into a cluster.
//!
//! All writing goes through a proxy, which places the rows. How far the import has got is a table in the
//! cluster, changed in the same transaction as the rows, so a run that is killed has done each step once or
//! not at all. `copy` loads each table at a snapshot, `follow` applies what has changed since, `compare`
//! checks both sides at one position of the source's log, and `cutover` ends it.

mod apply;
mod compare;
mod copy;
mod cutover;
mod follow;
mod progress;
pub mod reshard;
mod schema;
mod source;

use std::path::PathBuf;

use self::follow::{Follower, Until};
use self::progress::Progress;
use self::source::ImportedTable;
use crate::backend::{Conn, Target};
use crate::error::{Error, Result, code};
use crate::{pause, replication};

/// No policy may hide a row.
const SETTINGS: &[(&str, &str)] =
    &[("application_name", "keyway import"), ("row_security", "off"), ("synchronous_commit", "on")];

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// Keep following the source.
    Never,
    CutOver,
    Abort,
}

pub struct Request {
    pub source: Target,
    pub cluster: Target,
    pub ending: Ending,
    /// Queries to run on both sides.
    pub reads: Vec<String>,
    pub find_pg_dump: fn(u32) -> Option<PathBuf>,
    /// Takes each line of progress.
    pub say: fn(&str),
}

impl Request {
    /// It is a superuser's, so no function of the source's users may stand in for one of Postgres's.
    async fn open_source(&self) -> Result<Conn> {
        self.source.open(&[replication::SETTINGS, SETTINGS, &[("search_path", "pg_catalog")]].concat()).await
    }
}

struct Import<'a> {
    request: &'a Request,
    source: Conn,
    cluster: Conn,
}

pub async fn run(request: &Request) -> Result<()> {
    let source = request.open_source().await?;
    let cluster = request.cluster.open(&[replication::SETTINGS, SETTINGS, replication::AS_REPLICA].concat()).await?;
    let mut import = Import { request, source, cluster };
    let mut known = Progress::open(&mut import.cluster).await?;
    let identity = import.identity().await?;
    if let Some(other) = known.as_ref().filter(|known| known.source != identity) {
        return Err(Error::new(
            code::WRONG_STATE,
            format!("the cluster is importing another database ({})", other.source),
        )
        .hint("Finish that import, or end it with --abort."));
    }
    if let Some(progress) = known.as_mut().filter(|known| known.is_freezing && !known.is_cut_over) {
        import.thaw(progress).await?;
    }
    let mut progress = match known {
        Some(progress) if progress.is_cut_over || request.ending == Ending::Abort => {
            return import.clean_up(&progress).await;
        }
        None if request.ending == Ending::Abort => {
            return Err(Error::new(code::WRONG_STATE, "no import into this cluster is under way")
                .hint("One into a lost cluster leaves a slot and a publication on the source, named keyway_import_*. Drop those."));
        }
        Some(progress) => progress,
        None => import.begin(identity).await?,
    };
    let tables = import.tables().await?;
    import.publish(&progress, &tables).await?;
    // From here on, the log shows a change to a table's columns.
    import.check_schema_is(&progress.schema_digest).await?;
    import.copy(&mut progress, &tables).await?;
    pause::at("import-copied").await;

    let mut follower = Follower::start(&import, &progress, &tables).await?;
    follower.run(&mut import, &mut progress, Until::CaughtUp).await?;
    import.compare(&mut follower, &mut progress, &tables).await?;
    if request.ending == Ending::Never {
        (request.say)("Following the source. Run this again with --cutover when you are ready.");
        return follower.run(&mut import, &mut progress, Until::Stopped).await;
    }
    import.cut_over(follower, &mut progress, &tables).await?;
    pause::at("import-cut-over").await;
    import.clean_up(&progress).await
}

impl Import<'_> {
    /// Nothing is changed on either side unless all of the checks pass.
    async fn begin(&mut self, identity: String) -> Result<Progress> {
        let tables = self.tables().await?;
        self.check(&tables).await?;
        let (script, digest) = self.read_schema().await?;
        let borrowed = tables.iter().filter_map(ImportedTable::lacking_identity).collect();
        self.cluster.run("BEGIN").await?;
        self.create_schema(&script).await?;
        let progress = Progress::create(&mut self.cluster, identity, digest, borrowed).await?;
        self.cluster.run("COMMIT").await?;
        (self.request.say)(&format!("Created the schema, with {} tables.", tables.len()));
        Ok(progress)
    }
}

/// Tests the rows against the foreign keys of `keyway.reference_check` that meet a condition.
async fn check_references(cluster: &mut Conn, which: &str) -> Result<()> {
    for statements in texts(cluster, &format!("SELECT statements FROM keyway.reference_check WHERE {which}")).await? {
        cluster.run(&statements).await?;
    }
    Ok(())
}

/// The first column of each row.
async fn texts(conn: &mut Conn, query: &str) -> Result<Vec<String>> {
    let reply = conn.run(query).await?;
    Ok((0..reply.rows.len()).filter_map(|row| reply.text(row, 0)).map(str::to_owned).collect())
}

async fn text(conn: &mut Conn, query: &str) -> Result<String> {
    Ok(texts(conn, query).await?.pop().unwrap_or_default())
}

async fn json<T: serde::de::DeserializeOwned>(conn: &mut Conn, query: &str) -> Result<T> {
    serde_json::from_str(&text(conn, query).await?)
        .map_err(|cause| Error::internal(format!("cannot read a reply: {cause}")))
}
