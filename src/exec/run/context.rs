//! Finding the context that a statement runs in: the session's last, one that others share, or a new one from a machine.

use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use serde::Deserialize;

use super::StatementRun;
use crate::backend::Reply;
use crate::catalog::Snapshot;
use crate::cold::cold;
use crate::error::{Error, Result, code};
use crate::exec::Order;
use crate::exec::context::{
    CONSISTENT_READS, Context, ContextKey, FAN_OUT, REPLICA_READS, has_standard_strings, key_column, switch,
};
use crate::placement::schema::Relation;
use crate::sql::command::Level;
use crate::txn::cut_off;
use crate::wire::request::Value;

/// Postgres leaves out of the search path the schemas that are missing or forbidden, so it is asked.
/// `parsing` only goes into the id: it has the unreported settings that give a prepared statement its meaning.
const QUESTION: &str = "SELECT pg_catalog.json_build_object(\
    'path', pg_catalog.current_schemas(false), \
    'isolation', pg_catalog.current_setting('default_transaction_isolation'), \
    'read_only', pg_catalog.current_setting('default_transaction_read_only')::pg_catalog.bool, \
    'consistent_reads', coalesce(pg_catalog.current_setting('keyway.consistent_reads', true), ''), \
    'fan_out', coalesce(pg_catalog.current_setting('keyway.fan_out', true), ''), \
    'replica_reads', coalesce(pg_catalog.current_setting('keyway.replica_reads', true), ''), \
    'key', pg_catalog.regexp_replace(coalesce(pg_catalog.current_setting('keyway.key', true), ''), '=.*', '='), \
    'rounds_floats', pg_catalog.current_setting('extra_float_digits')::pg_catalog.int4 < 1, \
    'parsing', ARRAY(SELECT pg_catalog.current_setting(name) FROM pg_catalog.unnest(ARRAY['backslash_quote', \
        'lc_monetary', 'timezone_abbreviations', 'transform_null_equals', 'xmloption']) name), \
    'array_nulls', pg_catalog.current_setting('array_nulls')::pg_catalog.bool, \
    'temporary', ARRAY(SELECT pg_catalog.json_build_object('schema', 'pg_temp', 'name', relname, 'placement', 'plain', \
        'columns', ARRAY(SELECT pg_catalog.json_build_object('name', attname, 'type_oid', atttypid::int8) \
            FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)) \
        FROM pg_catalog.pg_class c WHERE pg_catalog.pg_my_temp_schema() <> 0 \
        AND relnamespace = pg_catalog.pg_my_temp_schema() AND relkind IN ('r', 'p', 'v', 'S')))";

#[derive(Deserialize)]
struct Answer {
    path: Vec<String>,
    isolation: String,
    read_only: bool,
    consistent_reads: String,
    fan_out: String,
    replica_reads: String,
    /// Without its value, so that all keys share their plans.
    key: String,
    rounds_floats: bool,
    array_nulls: bool,
    temporary: Vec<Relation>,
}

impl StatementRun<'_> {
    pub async fn context(&mut self) -> Result<Rc<Context>> {
        let version = self.worker.database.catalog.version();
        if let Some(context) = self.env.context.as_ref().filter(|context| context.version == version) {
            return Ok(Rc::clone(context));
        }
        let context = cold(|| self.load_context()).await?;
        self.client.clock.set_defaults(context.default_timeouts);
        Ok(Rc::clone(self.env.context.insert(context)))
    }

    /// A statement that has waited, or whose proxy was cut off, may find that home has moved under it.
    fn follow_home(&mut self, snapshot: &Snapshot) -> Result<()> {
        let (presence, began_at) = (&self.client.link.presence, self.env.footprint.borrow().began_at);
        let is_changing =
            presence.home.get() != snapshot.map.home || snapshot.moves.running.iter().any(|own| own.is_of_home);
        presence.is_pinned.set(self.txn.is_pinned());
        if !presence.follow_home(snapshot) {
            presence.give(Order::End);
            return Err(Error::new(code::SHUTTING_DOWN, "terminating connection because home has moved"));
        }
        if is_changing && began_at.is_some_and(|version| self.worker.database.catalog.was_evicted_since(version)) {
            return Err(cut_off());
        }
        self.txn.home = snapshot.map.home;
        Ok(())
    }

    async fn load_context(&mut self) -> Result<Rc<Context>> {
        let mut snapshot = self.client.wait(self.worker.database.catalog.usable_snapshot(self.patience())).await?;
        let version = snapshot.version;
        self.follow_home(&snapshot)?;
        self.env.follow_role(self.txn, &snapshot);
        let (role, settings) = (self.env.user.on_machines.user.clone(), Arc::clone(&self.txn.settings));
        let switches = [self.env.user.fan_out, self.env.user.consistent_reads, self.env.user.replica_reads];
        let key = ContextKey { role, switches, settings, version };
        let private = self.env.changes.schema || self.env.changes.context;
        let shared = !private && !self.txn.is_pinned();
        if shared && let Some(context) = self.shared_context(&key) {
            return Ok(context);
        }
        // The steps of a move change nothing that a machine would have to be asked about.
        if let Some(known) = self.env.context.as_ref().filter(|known| known.snapshot.schema_id == snapshot.schema_id) {
            let context = Context { snapshot, version, settings: Arc::clone(&key.settings), ..Context::clone(known) };
            return Ok(if shared && !context.private { self.share_context(key, context) } else { Rc::new(context) });
        }
        self.take_due_snapshot().await?;
        if self.env.changes.schema {
            snapshot = Arc::new(self.uncommitted(&snapshot).await?);
        }
        let machine = self.join_somewhere(&snapshot).await?;
        let reply = self.ask(machine, QUESTION, &[]).await?;
        let json = reply.text(0, 0).unwrap_or_default();
        let answer: Answer = serde_json::from_str(json).map_err(|cause| Error::internal(cause.to_string()))?;
        let reported = Arc::clone(&self.txn.conn(machine)?.reported);

        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let relevant: Vec<_> = reported.iter().filter(|(name, _)| *name != "application_name").collect();
        let context = Context {
            id: KEY.hash_one((snapshot.schema_id, json, relevant)),
            snapshot,
            version,
            private,
            path: answer.path,
            temporary: answer.temporary.into_iter().map(Arc::new).collect(),
            fired_apart: None,
            standard_strings: has_standard_strings(&reported),
            default_level: Level::named(&answer.isolation).unwrap_or(Level::ReadCommitted),
            default_read_only: answer.read_only,
            consistent_reads: switch(CONSISTENT_READS, &answer.consistent_reads)?
                .unwrap_or(self.env.user.consistent_reads),
            fan_out: switch(FAN_OUT, &answer.fan_out)?.unwrap_or(true) && self.env.user.fan_out,
            replica_reads: switch(REPLICA_READS, &answer.replica_reads)?.unwrap_or(self.env.user.replica_reads),
            key_column: key_column(&answer.key)?,
            rounds_floats: answer.rounds_floats,
            array_nulls: answer.array_nulls,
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
        context.version == self.worker.database.catalog.version()
    }

    /// The schema as this transaction has changed it.
    async fn uncommitted(&mut self, snapshot: &Snapshot) -> Result<Snapshot> {
        let others = snapshot.map.machines().minus(self.only_home());
        self.join(snapshot.map.machines(), snapshot).await?;
        let text = |reply: Reply| reply.text(0, 0).unwrap_or_default().to_owned();
        let samples = snapshot.schema.partition_samples();
        let known = [Value::text(&snapshot.schema.mark), Value::text(&samples)];
        let objects = text(self.ask(self.home(), "SELECT keyway.describe($1, $2)", &known).await?);
        let mut types = Vec::new();
        for machine in others.iter() {
            let mark = snapshot.types_mark(machine).map_or(Value::NULL, Value::text);
            types.push((machine, text(self.ask(machine, "SELECT keyway.user_types($1)", &[mark]).await?)));
        }
        snapshot.with_uncommitted(&objects, &types)
    }
}
