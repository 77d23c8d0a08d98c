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
mod rules;
mod schema;
mod source;
mod trial;
mod way_back;

use std::path::PathBuf;

use self::follow::Follower;
use self::progress::Progress;
pub use self::rules::Rules;
use self::source::ImportedTable;
pub use self::trial::{Finding, Findings, Original};
use super::queries::{text, texts};
use crate::backend::{Conn, Target};
use crate::catalog::rights::KNOWN_SUPERUSER;
use crate::error::{Error, Result, code};
use crate::sql::quote;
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
    /// Return to a source that has followed the cluster since the cutover.
    GoBack,
    /// Try the rules and the schema, and change nothing.
    DryRun,
}

pub struct Request {
    pub source: Target,
    pub cluster: Target,
    pub ending: Ending,
    /// After the cutover, the source is to follow the cluster.
    pub follows_back: bool,
    /// Declared when the import begins.
    pub rules: Rules,
    /// Queries to run on both sides.
    pub reads: Vec<String>,
    pub find_pg_dump: fn(u32) -> Option<PathBuf>,
    /// Takes each line of progress.
    pub say: fn(&str),
}

impl Request {
    /// It may be a superuser's, so no function of the source's users may stand in for one of Postgres's.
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
    let mut cluster = request.cluster.open(&[replication::SETTINGS, SETTINGS].concat()).await?;
    cluster.run(replication::AS_REPLICA).await?;
    // The schema may have what only a superuser can create.
    let superuser = text(&mut cluster, KNOWN_SUPERUSER).await?;
    if !superuser.is_empty() {
        cluster.run(&format!("SET ROLE {}", quote::name(&superuser))).await?;
    }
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
    if !is_new && request.ending == Ending::GoBack {
        return Err(Error::new(code::WRONG_STATE, "the import has not finished")
            .hint("Run it with --cutover, or with --abort."));
    }
    if !is_new && request.ending == Ending::DryRun {
        return Err(Error::new(code::WRONG_STATE, "the import has begun, so its rules can't be tried any more")
            .hint("Go on without --dry-run, or end it with --abort."));
    }
    let mut import = Import { request, source, cluster, progress: known.unwrap_or_else(|| Progress::new(identity)) };
    import.check_way_back().await?;
    if request.ending == Ending::DryRun {
        return import.dry_run().await;
    } else if request.ending == Ending::GoBack {
        return import.go_back().await;
    } else if is_new {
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
    /// Opens a transaction in the cluster, and gives it the rules and the schema. It finds all that is wrong at once.
    async fn try_schema(&mut self) -> Result<(Vec<ImportedTable>, Findings)> {
        let (script, digest) = self.read_schema().await?;
        self.progress.schema_digest = digest;
        let mut findings = Findings::default();
        self.cluster.run("BEGIN").await?;
        findings.load(&mut self.cluster, &self.request.rules, &script).await?;
        let tables = self.tables().await?;
        let faults = self.faults(&tables).await?;
        findings.obstacles.splice(..0, faults.into_iter().map(|fault| Finding::new("the source", fault)));
        Ok((tables, findings))
    }

    async fn dry_run(&mut self) -> Result<()> {
        let (_, mut findings) = self.try_schema().await?;
        findings.examine(&mut self.cluster, &mut self.source, &self.request.reads).await?;
        self.cluster.run("ROLLBACK").await?;
        (self.request.say)(&findings.render());
        findings.verdict()
    }

    /// Nothing is changed on either side unless all of the checks pass.
    async fn begin(&mut self) -> Result<()> {
        let (tables, findings) = self.try_schema().await?;
        if !findings.is_clear() {
            let message = format!("the source can't be imported as it is. {}", findings.render());
            return Err(Error::new(code::WRONG_STATE, message));
        }
        self.progress.borrowed = tables.iter().filter_map(ImportedTable::lacking_identity).collect();
        self.finish_schema().await?;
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
