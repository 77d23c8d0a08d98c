//! `currval` and `lastval`, for a session whose statements run on many connections that others use too.
//!
//! A statement that may draw from a sequence is followed, in the same write, by a question for what it
//! drew. The session keeps the answers, and sends them along with a statement that asks.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::cold::cold;
use crate::error::{Error, Result};
use crate::exec::Executor;
use crate::exec::context::Context;
use crate::exec::rising::lifting_sql;
use crate::exec::statement::{Job, Needs};
use crate::exec::worker::Cluster;
use crate::placement::{MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::names::{Names, Nextvals};
use crate::sql::{constant, quote};
use crate::wire::oid;

/// The name under which a machine reports `lastval`.
const LAST: &str = "";
const MAX_SEQUENCES: usize = 4096;

type Values = BTreeMap<String, i64>;

#[derive(Default)]
pub struct Sequences {
    values: Values,
    /// The name in `values` that `lastval` gives.
    last: Option<String>,
    /// What the running statement needs.
    watch: Option<Watch>,
    /// Those that the transaction has interleaved, with the values that it may draw.
    pub reserves: BTreeMap<String, RangeInclusive<i64>>,
}

#[derive(Default)]
struct Watch {
    /// Follows each of its requests.
    question: Option<Arc<str>>,
    /// It calls the stand-ins for `currval` and `lastval`.
    recalls: bool,
    /// Code that it runs calls Postgres's own, which give the connection's values.
    read_in_code: bool,
    /// What it draws may be stored on another machine.
    hands_out: bool,
    /// The machine with an INSERT's last row, whose values count as the latest, and those once known.
    latest: Option<(MachineId, Values)>,
    /// The sequences whose values must rise, and the schema that they are of.
    rising: Option<(BTreeSet<String>, u64)>,
    /// A connection may have values of one in its cache, which others have since passed or been supplied with.
    is_cached: bool,
}

impl Watch {
    fn of(nextvals: &Nextvals, rising: Option<(BTreeSet<String>, u64)>, context: &Context) -> Self {
        let is_cached = context.snapshot.schema.cached_sequences.iter().any(|own| nextvals.sequences.contains(own));
        Self { rising, is_cached, ..Self::default() }
    }
}

/// With the sequences that this execution's literals and parameters name.
pub fn with_literals<'a>(nextvals: &'a Nextvals, values: &constant::Values<'_>, names: Names<'_>) -> Cow<'a, Nextvals> {
    let mut all = Cow::Borrowed(nextvals);
    for token in nextvals.literals.iter().filter_map(|&index| values.literals.get(index)) {
        let name = quote::unquote_string(&values.sql[token.range()], values.standard_strings);
        all.to_mut().add_named(name.as_deref().and_then(|name| str::from_utf8(name).ok()), names);
    }
    for &index in &nextvals.parameters {
        let is_text = values.types.get(index).is_some_and(|own| [oid::TEXT, oid::VARCHAR].contains(own));
        let name = values.arguments.get(index).filter(|own| is_text || !own.binary).and_then(|own| own.bytes);
        all.to_mut().add_named(name.and_then(|name| str::from_utf8(name).ok()), names);
    }
    all
}

impl Sequences {
    pub fn end_statement(&mut self) {
        self.watch = None;
    }

    pub fn is_watching(&self) -> bool {
        self.watch.is_some()
    }

    pub fn note_last_row(&mut self, machine: Option<MachineId>) {
        self.watch.iter_mut().for_each(|watch| watch.latest = machine.map(|machine| (machine, Values::new())));
    }

    fn learn(&mut self, mut drawn: Values) {
        if let Some(last) = drawn.remove(LAST) {
            let source = drawn.iter().find(|(_, value)| **value == last).map_or(LAST, |(name, _)| name).to_owned();
            drawn.insert(source.clone(), last);
            self.last = Some(source);
        }
        self.values.extend(drawn);
        while self.values.len() > MAX_SEQUENCES {
            self.values.pop_first();
        }
    }

    /// Whether another machine has since given a newer value for one of a connection's.
    fn has_overtaken(&self, drawn: &Values) -> bool {
        drawn.iter().filter(|(name, _)| *name != LAST).any(|(name, value)| self.values.get(name) != Some(value))
    }

    fn as_setting(&self) -> String {
        let last = self.last.as_ref().and_then(|name| self.values.get(name));
        let json = serde_json::json!({ "last": last, "each": self.values }).to_string();
        format!("SELECT pg_catalog.set_config('keyway.drawn', {}, true)", quote::literal(&json))
    }
}

impl Executor {
    pub async fn watch_sequences(&mut self, job: &Job<'_>, machines: MachineSet) {
        let Needs { question, recalls, .. } = job.needs;
        let nextvals = with_literals(&job.route.effects.conduct.nextvals, &job.values, job.context.names());
        let question = if matches!(nextvals, Cow::Owned(_)) { Some(nextvals.query().into()) } else { question.clone() };
        if question.is_some() || *recalls {
            let hands_out = question.is_some() && (machines.len() > 1 || !job.needs.names_a_write);
            // Its commit makes the draws durable.
            if hands_out {
                self.open_transaction();
            }
            let rising =
                if job.route.effects.sets_sequence { None } else { self.learn_furthest(&nextvals, job.context).await };
            let (recalls, read_in_code) = (*recalls, nextvals.read_in_code);
            self.sequences.watch =
                Some(Watch { question, recalls, read_in_code, hands_out, ..Watch::of(&nextvals, rising, job.context) });
        }
    }

    pub async fn watch_code(&mut self, nextvals: &Nextvals, context: &Context) {
        if !nextvals.is_empty() {
            let rising = self.learn_furthest(nextvals, context).await;
            self.sequences.watch =
                Some(Watch { question: Some(nextvals.query().into()), ..Watch::of(nextvals, rising, context) });
        }
    }

    /// Nothing can follow a COPY in its own write, so `ask_after_copy` asks instead.
    pub async fn watch_copy(&mut self, nextvals: &Nextvals, context: &Context) {
        let rising = self.learn_furthest(nextvals, context).await;
        self.sequences.watch =
            (!nextvals.is_empty()).then(|| Watch { hands_out: true, ..Watch::of(nextvals, rising, context) });
    }

    async fn learn_furthest(&self, nextvals: &Nextvals, context: &Context) -> Option<(BTreeSet<String>, u64)> {
        // The transaction may have restarted a sequence, or have locked it.
        if nextvals.sequences.is_empty() || self.changes.schema {
            return None;
        }
        let (furthest, snapshot) = (&self.worker.cluster.furthest, &context.snapshot);
        let due = furthest.due(&nextvals.sequences, snapshot.schema_id);
        if !due.is_empty() {
            cold(|| furthest.ask(due, snapshot)).await;
        }
        Some((nextvals.sequences.clone(), snapshot.schema_id))
    }

    pub async fn ask_after_copy(&mut self, nextvals: &Nextvals) -> Result<()> {
        if !self.sequences.is_watching() {
            return Ok(());
        }
        let (question, mut asked): (Arc<str>, _) = (nextvals.query().into(), MachineSet::EMPTY);
        for (machine, conn) in self.txn.conns(self.txn.machines()).filter(|(_, conn)| conn.drawn.is_some()) {
            conn.follow_with(&question);
            conn.sync();
            asked = asked.union(MachineSet::only(machine));
        }
        self.replies(asked).await.map(drop)
    }

    /// Readies the connections for their next request, which is the watched statement's.
    pub fn prime_sequences(&mut self, machines: MachineSet, access: Access) {
        let Some(watch) = self.sequences.watch.as_ref().filter(|watch| watch.recalls || access > Access::Reads) else {
            return;
        };
        let setting = watch.recalls.then(|| self.sequences.as_setting());
        for (machine, conn) in self.txn.conns(machines) {
            let Cluster { furthest, catalog, .. } = &self.worker.cluster;
            let ahead = watch.rising.as_ref().map(|(names, schema)| furthest.ahead_of(machine, names, *schema));
            if let Some(ahead) = ahead.filter(|ahead| !ahead.is_empty()) {
                conn.precede(&lifting_sql(&ahead, &catalog.secret));
            }
            let is_overtaken = |drawn: &Values| watch.read_in_code && self.sequences.has_overtaken(drawn);
            // The stand-ins prefer the connection's values, which must then be this statement's own.
            if conn.drawn.as_ref().is_none_or(is_overtaken) || watch.recalls || watch.is_cached {
                conn.discard_sequences();
            }
            setting.iter().for_each(|sql| conn.precede(sql));
            watch.question.iter().for_each(|question| conn.follow_with(question));
        }
    }

    /// At the end of a machine's request.
    pub fn collect_sequences(&mut self, machine: MachineId) -> Result<()> {
        let conn = self.txn.conn(machine)?;
        let Some(now) = conn.take_answer().and_then(|json| serde_json::from_slice::<Values>(&json).ok()) else {
            return Ok(());
        };
        // What the connection drew for an earlier statement may since have been overtaken elsewhere.
        let known = conn.drawn.get_or_insert_default();
        let mut drawn: Values = now.clone().into_iter().filter(|(name, new)| known.get(name) != Some(new)).collect();
        if let Some(&last) = now.get(LAST).filter(|last| drawn.values().any(|value| value == *last)) {
            drawn.insert(LAST.to_owned(), last);
        }
        known.extend(now);
        if !drawn.is_empty() && self.sequences.watch.as_ref().is_some_and(|watch| watch.hands_out) {
            self.txn.note_draw(machine);
        }
        if let Some((_, schema)) = self.sequences.watch.as_ref().and_then(|watch| watch.rising.as_ref()) {
            self.worker.cluster.furthest.note(machine, &drawn, *schema);
        }
        let reserves = &self.sequences.reserves;
        if let Some((name, _)) =
            drawn.iter().find(|(name, own)| reserves.get(*name).is_some_and(|all| !all.contains(own)))
        {
            return Err(Error::refusal(
                format!(
                    "sequence {name} has only begun to count on several machines, and a rollback would repeat so many values"
                ),
                "Run the transaction again.",
            ));
        }
        let mut latest = Values::new();
        if let Some((own, values)) = self.sequences.watch.as_mut().and_then(|watch| watch.latest.as_mut()) {
            if *own == machine {
                values.clone_from(&drawn);
            }
            latest.clone_from(values);
        }
        self.sequences.learn(drawn);
        self.sequences.learn(latest);
        Ok(())
    }

    /// Where the calls can't be replaced, only the connection's own values can serve.
    pub fn check_last_values(&mut self) -> Result<()> {
        if self.sequences.watch.as_ref().is_some_and(|watch| watch.recalls) {
            return Ok(());
        }
        if !self.txn.has_only_written_on_one_machine() {
            return Err(Error::refusal(
                "here currval and lastval work only in a transaction that has written on exactly one machine",
                "Call them in a query or a write of their own, or use INSERT ... RETURNING.",
            ));
        }
        self.sequences.watch.get_or_insert_default();
        Ok(())
    }
}
