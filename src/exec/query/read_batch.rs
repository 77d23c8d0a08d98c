//! Autocommit reads that are ready at the same moment share one request, and so one write and one read.
//!
//! A *read batch* is executions of one statement, on one machine and with the same settings, so that none waits for a lock
//! that it would not have met alone. The session that came first *leads*: it leases the connection, sends them all
//! with one Sync, and hands out the results. They share a transaction, which starts after each has been asked for
//! and ends before any is answered, so each sees what it might have seen alone.
//!
//! A batch is only an attempt. After an error, a notice, a long result or a long wait, each runs alone, and what the
//! machine still says on the shared connection is thrown away. So only statements that can be run twice take part,
//! and no client's error, cancel or timeout ever ends another's statement.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::channel::oneshot;
use tokio::task::{spawn_local, yield_now};
use tokio::time::timeout;

use crate::backend::{Conn, Pools, Settings, StatementKey};
use crate::cold::cold;
use crate::error::Result;
use crate::exec::Executor;
use crate::exec::autocommit::{Autocommit, Query};
use crate::exec::context::Context;
use crate::exec::direct::add_call;
use crate::exec::statement::batches::eligibility::{Eligibility, PATIENCE};
use crate::net::let_others_run;
use crate::pause;
use crate::placement::schema::Schema;
use crate::placement::{MachineId, MachineSet};
use crate::plan::{Access, Route};
use crate::sql::command::Level;
use crate::txn::{Transaction, add_wait};
use crate::wire::{request, split_frame, tag};

const MAX_FOLLOWERS: usize = 63;
/// Of one statement. Each newcomer looks through them all.
const MAX_OPEN: usize = 128;
const MAX_ARGUMENTS: usize = 4096;
/// After a batch, so many leaders in a row may look for followers in vain. Each look is a system call.
const LOOKS: u8 = 4;

/// Those of one statement, on one thread.
#[derive(Default)]
pub struct ReadBatches {
    /// A batch is its leader's, and goes from here by being dropped.
    open: RefCell<Vec<Weak<ReadBatch>>>,
    looks_left: Cell<u8>,
    pub eligibility: Eligibility,
}

struct ReadBatch {
    machine: MachineId,
    context: Rc<Context>,
    pools: Rc<Pools>,
    settings: Arc<Settings>,
    followers: RefCell<Vec<Follower>>,
}

/// Dropping it has its session run the query alone.
struct Follower {
    query: Query,
    /// The machines whose commits it must wait for.
    ahead: MachineSet,
    result: oneshot::Sender<Bytes>,
}

impl ReadBatches {
    /// For a route whose statements may be run twice with nobody the wiser.
    pub fn of(route: &Route, schema: &Schema) -> Option<Self> {
        let may_act = route.effects.may_act || !schema.acts_only_by_name;
        (route.access == Access::Reads && !route.needs_home && !may_act).then(Self::default)
    }

    /// A batch with room that goes the same way.
    fn find(&self, autocommit: &Autocommit, txn: &Transaction) -> Option<Rc<ReadBatch>> {
        let mut open = self.open.borrow_mut();
        open.retain(|own| own.upgrade().is_some_and(|own| own.followers.borrow().len() < MAX_FOLLOWERS));
        open.iter().filter_map(Weak::upgrade).find(|own| {
            own.machine == autocommit.machine
                && Rc::ptr_eq(&own.context, &autocommit.context)
                && Rc::ptr_eq(&own.pools, &txn.pools)
                && own.settings == txn.settings
        })
    }

    fn open(&self, autocommit: &Autocommit, txn: &Transaction) -> Rc<ReadBatch> {
        let (context, pools, settings) =
            (Rc::clone(&autocommit.context), Rc::clone(&txn.pools), Arc::clone(&txn.settings));
        let batch =
            Rc::new(ReadBatch { machine: autocommit.machine, context, pools, settings, followers: RefCell::default() });
        let mut open = self.open.borrow_mut();
        if open.len() < MAX_OPEN {
            open.push(Rc::downgrade(&batch));
        }
        batch
    }
}

impl Executor {
    pub fn may_batch(&self, batches: &ReadBatches, autocommit: &Autocommit, query: &Query) -> bool {
        self.worker.pipelines_reads.get()
            && (batches.eligibility.is_eligible() || pause::is_off("read-batch-eligibility"))
            && query.arguments.as_ref().is_none_or(|own| own.size() <= MAX_ARGUMENTS)
            // The wait would take the snapshot that the reads share.
            && (autocommit.context.default_level < Level::RepeatableRead || self.ahead_of(autocommit).is_empty())
    }

    fn ahead_of(&self, autocommit: &Autocommit) -> MachineSet {
        if autocommit.context.consistent_reads { self.txn.ahead_of(autocommit.machine) } else { MachineSet::EMPTY }
    }

    /// Gives the query's replies. After `None` it must be run alone, and its machine may have joined.
    pub async fn run_batched(
        &mut self,
        batches: &ReadBatches,
        autocommit: &Autocommit,
        query: &Query,
    ) -> Result<Option<Bytes>> {
        if let Some(batch) = batches.find(autocommit, &self.txn) {
            let (sender, result) = oneshot::channel();
            batch.followers.borrow_mut().push(Follower {
                query: query.clone(),
                ahead: self.ahead_of(autocommit),
                result: sender,
            });
            drop(batch);
            return self.client.unless_interrupted(self.clock.within(async { Ok(result.await.ok()) })).await;
        }
        let followers = self.gather(batches, autocommit).await?;
        if followers.is_empty() {
            return Ok(None);
        }
        let ahead = followers.iter().fold(self.ahead_of(autocommit), |all, follower| all.union(follower.ahead));
        let (limit, conn) = (self.patience(), self.txn.conn(autocommit.machine)?);
        if !ahead.is_empty() {
            add_wait((autocommit.machine, conn), ahead, |_| Duration::ZERO, &autocommit.context.snapshot, limit);
        }
        for query in followers.iter().map(|follower| &follower.query).chain([query]) {
            add_call(conn, query.call(), autocommit.machine, b"", &autocommit.context);
        }
        forbid_writes(conn);
        conn.sync();
        self.worker.counters.pipelined.increment(1 + followers.len() as u64);
        let patience = if pause::is_off("read-batch-patience") { 600 * PATIENCE } else { PATIENCE };
        let results = async { Ok(timeout(patience, poll_fn(|cx| conn.poll_shared_result(cx))).await.ok().flatten()) };
        match self.client.unless_interrupted(self.clock.within(results)).await {
            Ok(Some(mut results)) => {
                if !ahead.is_empty() {
                    next_result(&mut results);
                }
                // A follower's client may have cancelled.
                followers.into_iter().for_each(|follower| drop(follower.result.send(next_result(&mut results))));
                Ok(Some(next_result(&mut results)))
            }
            failure => {
                self.abandon(batches, autocommit.machine)?;
                failure
            }
        }
    }

    /// Has the machine join, and gives those that have come meanwhile.
    async fn gather(&mut self, batches: &ReadBatches, autocommit: &Autocommit) -> Result<Vec<Follower>> {
        let mut batch = Some(batches.open(autocommit, &self.txn));
        if !self.enlist_at_once(autocommit) {
            cold(|| async {
                // A follower's own wait starts only when it is let go, so that is done long before the pool gives up.
                let limit = self.worker.config().pool.wait_timeout / 10;
                let mut enlisting = pin!(self.enlist_autocommit(autocommit));
                match timeout(limit, &mut enlisting).await {
                    Ok(outcome) => outcome,
                    Err(_) => {
                        batch = None;
                        enlisting.await
                    }
                }
            })
            .await?;
        }
        if batches.looks_left.get() > 0 {
            // The replies that are ready go out and the sockets are looked at again, but nothing is waited for.
            yield_now().await;
        }
        let_others_run().await;
        if cfg!(debug_assertions) {
            cold(|| pause::at("read-batch-open")).await;
        }
        let followers = batch.map(|batch| batch.followers.take()).unwrap_or_default();
        batches.looks_left.update(|looks_left| if followers.is_empty() { looks_left.saturating_sub(1) } else { LOOKS });
        Ok(followers)
    }

    #[cold]
    fn abandon(&mut self, batches: &ReadBatches, machine: MachineId) -> Result<()> {
        metrics::counter!("keyway_pipelines_broken_total").increment(1);
        batches.eligibility.suspend();
        // Any of its Parses may have been skipped.
        self.txn.conn(machine)?.forget_statements();
        let mut abandoned = Box::new(self.txn.split_off());
        spawn_local(async move { abandoned.fail().await });
        Ok(())
    }
}

/// Takes the replies up to the first CommandComplete off the front.
fn next_result(results: &mut Bytes) -> Bytes {
    let mut rest = &results[..];
    while split_frame(&mut rest).is_some_and(|(tag, _)| tag != tag::COMMAND_COMPLETE) {}
    results.split_to(results.len() - rest.len())
}

/// A write that the schema didn't reveal, or that DDL has just added, would be doubled if the batch committed and
/// was then abandoned. This fails its transaction first. It comes last, where a read-only mode would show to the reads.
fn forbid_writes(conn: &mut Conn) {
    const CHECK: &[u8] = b"/* Fails if a pipelined read wrote. */ \
        SELECT WHERE pg_catalog.pg_current_xact_id_if_assigned()::pg_catalog.text::boolean";
    let name = conn.prepare(StatementKey { digest: 0, context: 0 }, CHECK, Default::default);
    request::bind(conn.request(), b"", name.as_bytes(), &[], &[]);
    request::execute(conn.request(), b"", 0);
}
