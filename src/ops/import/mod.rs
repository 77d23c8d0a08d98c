//! `keyway import`: bringing a live, unsharded database into a cluster.
//!
//! All writing goes through a proxy, which places the rows. How far the import has got is a table in the
//! cluster, changed in the same transaction as the rows, so a run that is killed has done each step once or
//! not at all. `copy` loads each table at a snapshot, `follow` applies what has changed since, `compare`
//! checks both sides at one position of the source's log, and `cutover` ends it.

mod compare;
mod copy;
mod cutover;
mod follow;
mod pending;
mod progress;
pub mod reshard;
mod schema;
mod source;

use std::path::PathBuf;

use self::follow::Follower;
use self::progress::Progress;
use self::source::ImportedTable;
use super::queries::{text, texts};
use crate::backend::{Conn, Target};
use crate::error::{Error, Result, code};
use crate::{pause, replication};

/// No policy may hide a row.
const SETTINGS: &[(&str, &str)] =
    &[("application_name", "keyway import"), ("row_security", "off"), ("synchronous_commit", "on")];

const IDENTITY: &str = "SELECT current_database() || ' of system ' || system_identifier FROM pg_control_system()";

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
    progress: Progress,
}

pub async fn run(request: &Request) -> Result<()> {
    let mut source = request.open_source().await?;
    let mut cluster =
        request.cluster.open(&[replication::SETTINGS, SETTINGS, replication::AS_REPLICA].concat()).await?;
    let known = Progress::open(&mut cluster).await?;
    let identity = text(&mut source, IDENTITY).await?;
    if let Some(other) = known.as_ref().filter(|known| known.source != identity) {
        return Err(Error::new(
            code::WRONG_STATE,
            format!("the cluster is importing another database ({})", other.source),
        )
        .hint("Finish that import, or end it with --abort."));
    }
    let is_new = known.is_none();
    if is_new && request.ending == Ending::Abort {
        return Err(Error::new(code::WRONG_STATE, "no import into this cluster is under way").hint(
            "One into a lost cluster leaves a slot and a publication on the source, named keyway_import_*. Drop those.",
        ));
    }
    let mut import = Import { request, source, cluster, progress: known.unwrap_or_else(|| Progress::new(identity)) };
    if is_new {
        import.begin().await?;
    } else if import.progress.is_freezing && !import.progress.is_cut_over {
        import.thaw().await?;
    }
    if import.progress.is_cut_over || request.ending == Ending::Abort {
        return import.clean_up().await;
    }
    let tables = import.tables().await?;
    import.publish(&tables).await?;
    // From here on, the log shows a change to a table's columns.
    import.check_schema().await?;
    import.copy(&tables).await?;
    pause::at("import-copied").await;

    let mut follower = Follower::start(&import, &tables).await?;
    follower.catch_up(&mut import).await?;
    import.compare(&mut follower, &tables).await?;
    if request.ending == Ending::Never {
        (request.say)("Following the source. Run this again with --cutover when you are ready.");
        return follower.apply_before(&mut import, u64::MAX).await;
    }
    import.cut_over(follower, &tables).await?;
    pause::at("import-cut-over").await;
    import.clean_up().await
}

impl Import<'_> {
    /// Nothing is changed on either side unless all of the checks pass.
    async fn begin(&mut self) -> Result<()> {
        let tables = self.tables().await?;
        self.check(&tables).await?;
        let (script, digest) = self.read_schema().await?;
        self.progress.schema_digest = digest;
        self.progress.borrowed = tables.iter().filter_map(ImportedTable::lacking_identity).collect();
        self.cluster.run("BEGIN").await?;
        self.create_schema(&script).await?;
        self.progress.create(&mut self.cluster).await?;
        self.cluster.run("COMMIT").await?;
        (self.request.say)(&format!("Created the schema, with {} tables.", tables.len()));
        Ok(())
    }
}

/// Tests the rows against the foreign keys of `keyway.reference_check` that meet a condition.
async fn check_references(cluster: &mut Conn, which: &str) -> Result<()> {
    for statements in texts(cluster, &format!("SELECT statements FROM keyway.reference_check WHERE {which}")).await? {
        cluster.run(&statements).await?;
    }
    Ok(())
}
