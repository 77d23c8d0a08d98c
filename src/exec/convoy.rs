//! Lone reads that are ready at the same moment share one request, and so one write and one read.
//!
//! A *convoy* is executions of one statement, on one machine and with the same settings, so that none waits for a lock
//! that it would not have met alone. The session that came first *leads*: it leases the connection, sends them all
//! with one Sync, and hands out the results. They share a transaction, which starts after each has been asked for
//! and ends before any is answered, so each sees what it might have seen alone.
//!
//! A convoy is only an attempt. After an error, a notice, a long result or a long wait, each runs alone, and what the
//! machine still says on the shared connection is thrown away. So only statements that can be run twice take part,
//! and no client's error, cancel or timeout ever ends another's statement.

mod standing;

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

use self::standing::{PATIENCE, Standing};
use super::direct::add_call;
use super::lone::{Lone, Query};
use super::{Context, Executor};
use crate::aside::aside;
use crate::backend::{Conn, Pools, Settings, StatementKey};
use crate::error::Result;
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
const MAX_BOARDING: usize = 128;
const MAX_ARGUMENTS: usize = 4096;
/// After a convoy, so many leaders in a row may look for followers in vain. Each look is a system call.
const HOPE: u8 = 4;

/// Those of one statement, on one thread.
#[derive(Default)]
pub(super) struct Convoys {
    /// A convoy is its leader's, and goes from here by being dropped.
    boarding: RefCell<Vec<Weak<Convoy>>>,
    hope: Cell<u8>,
    pub standing: Standing,
}

struct Convoy {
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

impl Convoys {
    /// For a route whose statements may be run twice with nobody the wiser.
    pub fn of(route: &Route, schema: &Schema) -> Option<Self> {
        let may_act = route.reach.may_act || !schema.acts_only_by_name;
        (route.access == Access::Reads && !route.needs_home && !may_act).then(Self::default)
    }

    /// A convoy with room that goes the same way.
    fn find(&self, lone: &Lone, txn: &Transaction) -> Option<Rc<Convoy>> {
        let mut boarding = self.boarding.borrow_mut();
        boarding.retain(|own| own.upgrade().is_some_and(|own| own.followers.borrow().len() < MAX_FOLLOWERS));
        boarding.iter().filter_map(Weak::upgrade).find(|own| {
            own.machine == lone.machine
                && Rc::ptr_eq(&own.context, &lone.context)
                && Rc::ptr_eq(&own.pools, &txn.pools)
                && own.settings == txn.settings
        })
    }

    fn open(&self, lone: &Lone, txn: &Transaction) -> Rc<Convoy> {
        let (context, pools, settings) = (Rc::clone(&lone.context), Rc::clone(&txn.pools), Arc::clone(&txn.settings));
        let convoy = Rc::new(Convoy { machine: lone.machine, context, pools, settings, followers: RefCell::default() });
        let mut boarding = self.boarding.borrow_mut();
        if boarding.len() < MAX_BOARDING {
            boarding.push(Rc::downgrade(&convoy));
        }
        convoy
    }
}

impl Executor {
    pub(super) fn may_travel(&self, convoys: &Convoys, lone: &Lone, query: &Query) -> bool {
        self.worker.pipelines_reads.get()
            && (convoys.standing.is_good() || pause::is_off("convoy-standing"))
            && query.arguments.as_ref().is_none_or(|own| own.size() <= MAX_ARGUMENTS)
            // The wait would take the snapshot that the reads share.
            && (lone.context.default_level < Level::RepeatableRead || self.ahead_of(lone).is_empty())
    }

    fn ahead_of(&self, lone: &Lone) -> MachineSet {
        if lone.context.consistent_reads { self.txn.ahead_of(lone.machine) } else { MachineSet::EMPTY }
    }

    /// Gives the query's replies. After `None` it must be run alone, and its machine may have joined.
    pub(super) async fn travel(&mut self, convoys: &Convoys, lone: &Lone, query: &Query) -> Result<Option<Bytes>> {
        if let Some(convoy) = convoys.find(lone, &self.txn) {
            let (sender, result) = oneshot::channel();
            convoy.followers.borrow_mut().push(Follower {
                query: query.clone(),
                ahead: self.ahead_of(lone),
                result: sender,
            });
            drop(convoy);
            return self.client.unless_interrupted(self.clock.within(async { Ok(result.await.ok()) })).await;
        }
        let followers = self.gather(convoys, lone).await?;
        if followers.is_empty() {
            return Ok(None);
        }
        let ahead = followers.iter().fold(self.ahead_of(lone), |all, follower| all.union(follower.ahead));
        let (limit, conn) = (self.patience(), self.txn.conn(lone.machine)?);
        if !ahead.is_empty() {
            add_wait((lone.machine, conn), ahead, |_| Duration::ZERO, &lone.context.snapshot, limit);
        }
        for query in followers.iter().map(|follower| &follower.query).chain([query]) {
            add_call(conn, query.call(), lone.machine, b"", &lone.context);
        }
        forbid_writes(conn);
        conn.sync();
        self.worker.counters.pipelined.increment(1 + followers.len() as u64);
        let patience = if pause::is_off("convoy-patience") { 600 * PATIENCE } else { PATIENCE };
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
                self.break_up(convoys, lone.machine)?;
                failure
            }
        }
    }

    /// Has the machine join, and gives those that have come meanwhile.
    async fn gather(&mut self, convoys: &Convoys, lone: &Lone) -> Result<Vec<Follower>> {
        let mut convoy = Some(convoys.open(lone, &self.txn));
        if !self.enlist_at_once(lone) {
            aside(|| async {
                // A follower's own wait starts only when it is let go, so that is done long before the pool gives up.
                let limit = self.worker.config().pool.wait_timeout / 10;
                let mut enlisting = pin!(self.enlist_lone(lone));
                match timeout(limit, &mut enlisting).await {
                    Ok(outcome) => outcome,
                    Err(_) => {
                        convoy = None;
                        enlisting.await
                    }
                }
            })
            .await?;
        }
        if convoys.hope.get() > 0 {
            // The replies that are ready go out and the sockets are looked at again, but nothing is waited for.
            yield_now().await;
        }
        let_others_run().await;
        if cfg!(debug_assertions) {
            aside(|| pause::at("convoy-boarding")).await;
        }
        let followers = convoy.map(|convoy| convoy.followers.take()).unwrap_or_default();
        convoys.hope.update(|hope| if followers.is_empty() { hope.saturating_sub(1) } else { HOPE });
        Ok(followers)
    }

    #[cold]
    fn break_up(&mut self, convoys: &Convoys, machine: MachineId) -> Result<()> {
        metrics::counter!("keyway_pipelines_broken_total").increment(1);
        convoys.standing.bench();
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

/// A write that the schema didn't reveal, or that DDL has just added, would be doubled if the convoy committed and
/// then broke up. This fails its transaction first. It comes last, where a read-only mode would show to the reads.
fn forbid_writes(conn: &mut Conn) {
    const CHECK: &[u8] = b"/* Fails if a pipelined read wrote. */ \
        SELECT WHERE pg_catalog.pg_current_xact_id_if_assigned()::pg_catalog.text::boolean";
    let name = conn.prepare(StatementKey { digest: 0, context: 0 }, CHECK, Default::default);
    request::bind(conn.request(), b"", name.as_bytes(), &[], &[]);
    request::execute(conn.request(), b"", 0);
}
