//! All that a plan depends on besides the statement.

use std::hash::{BuildHasher, Hash, RandomState};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use serde::Deserialize;

use super::Executor;
use crate::backend::{Reported, Settings, Timeouts};
use crate::catalog::Snapshot;
use crate::cold::cold;
use crate::error::{Error, Result};
use crate::placement::schema::Relation;
use crate::placement::{HOME, MachineId, MachineSet};
use crate::session::settings::{CONSISTENT_READS, FAN_OUT, REPLICA_READS, switch};
use crate::sql::command::Level;
use crate::sql::names::Names;

/// Postgres leaves out of the search path the schemas that are missing or forbidden, so it is asked.
/// `parsing` only goes into the id: it has the unreported settings that give a prepared statement its meaning.
const ENVIRONMENT: &str = "SELECT pg_catalog.json_build_object(\
    'path', pg_catalog.current_schemas(false), \
    'isolation', pg_catalog.current_setting('default_transaction_isolation'), \
    'read_only', pg_catalog.current_setting('default_transaction_read_only')::pg_catalog.bool, \
    'consistent_reads', coalesce(pg_catalog.current_setting('keyway.consistent_reads', true), ''), \
    'fan_out', coalesce(pg_catalog.current_setting('keyway.fan_out', true), ''), \
    'replica_reads', coalesce(pg_catalog.current_setting('keyway.replica_reads', true), ''), \
    'rounds_floats', pg_catalog.current_setting('extra_float_digits')::pg_catalog.int4 < 1, \
    'parsing', ARRAY(SELECT pg_catalog.current_setting(name) FROM pg_catalog.unnest(ARRAY['backslash_quote', \
        'lc_monetary', 'timezone_abbreviations', 'transform_null_equals', 'xmloption']) name), \
    'array_nulls', pg_catalog.current_setting('array_nulls')::pg_catalog.bool, \
    'temporary', ARRAY(SELECT pg_catalog.json_build_object('schema', 'pg_temp', 'name', relname, 'placement', 'plain', \
        'columns', ARRAY(SELECT pg_catalog.json_build_object('name', attname, 'type_oid', atttypid::int8) \
            FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)) \
        FROM pg_catalog.pg_class c WHERE pg_catalog.pg_my_temp_schema() <> 0 \
        AND relnamespace = pg_catalog.pg_my_temp_schema() AND relkind IN ('r', 'p', 'v', 'S')))";

/// What sessions must have in common to share a context.
#[derive(PartialEq, Eq, Hash)]
pub struct ContextKey {
    role: String,
    /// The user's own, for the settings of those names.
    switches: [bool; 3],
    settings: Arc<Settings>,
    version: u64,
}

#[derive(Deserialize)]
struct Environment {
    path: Vec<String>,
    isolation: String,
    read_only: bool,
    consistent_reads: String,
    fan_out: String,
    replica_reads: String,
    rounds_floats: bool,
    array_nulls: bool,
    temporary: Vec<Relation>,
}

#[derive(Clone)]
pub struct Context {
    /// Equal for contexts in which every statement means the same.
    pub id: u64,
    pub snapshot: Arc<Snapshot>,
    /// The catalog's version when this was made.
    version: u64,
    /// It shows what only the current transaction can see.
    pub private: bool,
    path: Vec<String>,
    pub temporary: Vec<Arc<Relation>>,
    pub standard_strings: bool,
    pub default_level: Level,
    pub default_read_only: bool,
    pub consistent_reads: bool,
    pub fan_out: bool,
    pub replica_reads: bool,
    pub rounds_floats: bool,
    pub array_nulls: bool,
    pub reported: Arc<Reported>,
    settings: Arc<Settings>,
    default_timeouts: Timeouts,
}

impl Context {
    pub fn check_fan_out(&self, machines: MachineSet) -> Result<()> {
        if machines.len() > 1 && !self.fan_out {
            return Err(Error::refusal(
                format!("this statement needs {} machines, and fan-outs are off for this session", machines.len()),
                "Add a condition on the shard key. The settings are keyway.fan_out and the user's fan_out.",
            ));
        }
        Ok(())
    }

    pub fn names(&self) -> Names<'_> {
        Names { schema: &self.snapshot.schema, path: &self.path, temporary: &self.temporary }
    }
}

pub fn has_standard_strings(reported: &Reported) -> bool {
    reported.get("standard_conforming_strings").is_none_or(|value| value == "on")
}

impl Executor {
    pub async fn context(&mut self) -> Result<Rc<Context>> {
        let version = self.worker.cluster.catalog.version();
        if let Some(context) = self.context.as_ref().filter(|context| context.version == version) {
            return Ok(Rc::clone(context));
        }
        let context = cold(|| self.load_context()).await?;
        self.clock.set_defaults(context.default_timeouts);
        Ok(Rc::clone(self.context.insert(context)))
    }

    async fn load_context(&mut self) -> Result<Rc<Context>> {
        let mut snapshot = self.worker.cluster.catalog.snapshot();
        let version = snapshot.version;
        self.follow_role(&snapshot);
        let (role, settings) = (self.user.on_machines.user.clone(), Arc::clone(&self.txn.settings));
        let switches = [self.user.fan_out, self.user.consistent_reads, self.user.replica_reads];
        let key = ContextKey { role, switches, settings, version };
        let private = self.changes.schema || self.changes.context;
        let shared = !private && !self.txn.pins;
        if shared && let Some(context) = self.shared_context(&key) {
            return Ok(context);
        }
        // The steps of a move change nothing that a machine would have to be asked about.
        if let Some(known) = self.context.as_ref().filter(|known| known.snapshot.schema_id == snapshot.schema_id) {
            let context = Context { snapshot, version, settings: Arc::clone(&key.settings), ..Context::clone(known) };
            return Ok(if shared && !context.private { self.share_context(key, context) } else { Rc::new(context) });
        }
        self.take_due_snapshot().await?;
        if self.changes.schema {
            snapshot = Arc::new(self.uncommitted(&snapshot).await?);
        }
        let machine = self.join_somewhere(&snapshot).await?;
        let reply = self.ask(machine, ENVIRONMENT, &[]).await?;
        let json = reply.text(0, 0).unwrap_or_default();
        let environment: Environment =
            serde_json::from_str(json).map_err(|cause| Error::internal(cause.to_string()))?;
        let reported = Arc::clone(&self.txn.conn(machine)?.reported);

        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let relevant: Vec<_> = reported.iter().filter(|(name, _)| *name != "application_name").collect();
        let context = Context {
            id: KEY.hash_one((snapshot.schema_id, json, relevant)),
            snapshot,
            version,
            private,
            path: environment.path,
            temporary: environment.temporary.into_iter().map(Arc::new).collect(),
            standard_strings: has_standard_strings(&reported),
            default_level: Level::named(&environment.isolation).unwrap_or(Level::ReadCommitted),
            default_read_only: environment.read_only,
            consistent_reads: switch(CONSISTENT_READS, &environment.consistent_reads)?
                .unwrap_or(self.user.consistent_reads),
            fan_out: switch(FAN_OUT, &environment.fan_out)?.unwrap_or(true) && self.user.fan_out,
            replica_reads: switch(REPLICA_READS, &environment.replica_reads)?.unwrap_or(self.user.replica_reads),
            rounds_floats: environment.rounds_floats,
            array_nulls: environment.array_nulls,
            reported,
            default_timeouts: self.txn.conn(machine)?.default_timeouts,
            settings: Arc::clone(&self.txn.settings),
        };
        Ok(if shared { self.share_context(key, context) } else { Rc::new(context) })
    }

    fn shared_context(&mut self, key: &ContextKey) -> Option<Rc<Context>> {
        let context = self.worker.contexts.get(key)?;
        // Sessions with equal settings share one copy, so a connection's are compared by address.
        self.txn.settings = Arc::clone(&context.settings);
        Some(context)
    }

    fn share_context(&mut self, key: ContextKey, context: Context) -> Rc<Context> {
        // Sessions that asked a machine at the same time must still end up with one, or they couldn't form batches.
        if let Some(first) = self.shared_context(&key) {
            return first;
        }
        // Each context keeps its snapshot alive, so those of older ones go together.
        if self.worker.contexts_version.replace(context.version) != context.version {
            self.worker.contexts.clear();
        }
        let size = key.settings.size() + 64 * context.path.len() + 2048;
        self.worker.contexts.insert(key, context, size)
    }

    pub fn is_current(&self, context: &Context) -> bool {
        context.version == self.worker.cluster.catalog.version()
    }

    /// The schema as this transaction has changed it.
    async fn uncommitted(&mut self, snapshot: &Snapshot) -> Result<Snapshot> {
        let others = snapshot.map.machines().minus(MachineSet::only(HOME));
        self.join(snapshot.map.machines(), snapshot).await?;
        let objects = self.ask(HOME, "SELECT keyway.describe()", &[]).await?;
        let replies = self.ask_each(others, "SELECT keyway.user_types()", &[]).await?;
        let text = |reply: &crate::backend::Reply| reply.text(0, 0).unwrap_or_default().to_owned();
        let types: Vec<(MachineId, String)> = others.iter().zip(replies.iter().map(text)).collect();
        snapshot.with_uncommitted(&text(&objects), &types)
    }
}
