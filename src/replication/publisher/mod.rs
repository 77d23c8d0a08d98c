//! One stream of changes for the whole cluster, in Postgres's logical replication protocol.
//!
//! `feed` reads each machine's slot. Of the streams with the same publications, whichever is furthest has its `planner` choose the next
//! cuts, and stores them in the `journal`. Each then sends what lies between two stored cuts as one transaction.

pub mod beginning;
mod feed;
mod interleave;
pub mod journal;
mod order;
mod output;
mod part;
mod planner;
mod serial;
pub mod slots;
pub mod survey;

use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_postgres::types::Type;

use self::feed::Feed;
pub use self::feed::Options;
use self::journal::{Chain, Cut, Step};
use self::output::Output;
use self::planner::Planner;
use self::serial::{Queue, next_commit};
use self::slots::{IN_USE_LIMIT, Slot};
use crate::catalog::{self, Catalog, Standing};
use crate::config::Credentials;
use crate::error::{Error, Result, code};
use crate::pause;

/// Cuts are stored in runs, each of which costs a commit on home.
const RUN_EVERY: Duration = Duration::from_millis(20);
const LOOK_EVERY: Duration = Duration::from_millis(200);
/// For a cut that only lets the machines forget their logs, and for telling them so.
const CONFIRM_EVERY: Duration = Duration::from_secs(1);
/// How long a stream waits for a machine that is away.
const OUTAGE_LIMIT: Duration = Duration::from_secs(30);

pub struct Stream<'a> {
    catalog: &'a Catalog,
    control: &'a Credentials,
    slot: Slot,
    options: Options,
    feeds: Vec<Feed>,
    /// The ids of machines that have left. Each was read to its end first.
    former: Vec<i32>,
    /// The last that has been sent.
    cut: Cut,
    confirmed: Cut,
    chain: Chain,
    planner: Planner,
}

impl<'a> Stream<'a> {
    /// It goes on after `start`, or after what the consumer has confirmed if that is later.
    pub async fn open(
        catalog: &'a Catalog,
        control: &'a Credentials,
        name: &str,
        start: u64,
        options: Options,
    ) -> Result<Self> {
        let began = Instant::now();
        loop {
            let slot = Slot::find(catalog, name).await?;
            let confirmed = slot.confirmed;
            pause::at("stream-opening").await;
            let outcome = Self::open_slot(catalog, control, slot, start, options.clone()).await;
            // Its last consumer may be just leaving, and may have confirmed more.
            let is_in_use = outcome.as_ref().is_err_and(|error| error.code() == code::OBJECT_IN_USE);
            if is_in_use && began.elapsed() > IN_USE_LIMIT
                || !is_in_use && Slot::find(catalog, name).await?.confirmed == confirmed
            {
                return outcome;
            }
            drop(outcome);
            sleep(RUN_EVERY).await;
        }
    }

    async fn open_slot(
        catalog: &'a Catalog,
        control: &'a Credentials,
        slot: Slot,
        start: u64,
        options: Options,
    ) -> Result<Self> {
        let confirmed = slot.confirmed.ok_or_else(|| {
            Error::new(code::WRONG_STATE, format!("replication slot \"{}\" has not been finished", slot.name))
                .hint("Wait for that, or drop it.")
        })?;
        let home = catalog.home().await?;
        let confirmed = Cut::confirmed(&home, confirmed).await?;
        let cut = if start <= confirmed.position { Some(confirmed.clone()) } else { Cut::at(&home, start).await? };
        drop(home);
        let cut = cut.filter(|own| includes(catalog, own, &confirmed)).ok_or_else(|| {
            Error::new(code::WRONG_STATE, format!("the stream has no position {}", journal::show(start)))
                .hint("Give one that this slot has sent, or 0/0.")
        })?;
        let chain = Chain::of(&format!("{} {}", options.wants_messages, options.passed_on));
        let (feeds, former, planner) = Default::default();
        let mut own = Self { catalog, control, slot, options, feeds, former, cut, confirmed, chain, planner };
        own.connect().await.map(|()| own)
    }

    async fn connect(&mut self) -> Result<()> {
        self.feeds.clear();
        self.catalog.refresh().await?;
        let starts = self.catalog.home().await?.query("SELECT id, stream_start FROM keyway.machine", &[]).await?;
        let snapshot = self.catalog.snapshot();
        // One at a time, so that of two consumers one gets them all.
        for (place, machine) in snapshot.machines.iter().enumerate().filter(|(_, own)| own.standing != Standing::Gone) {
            let first =
                starts.iter().find(|row| row.try_get(0).ok() == Some(machine.id)).ok_or_else(machines_changed)?;
            let start = self.cut.logs.get(&machine.id).copied().unwrap_or(first.try_get::<_, i64>(1)?.unsigned_abs());
            self.feeds.push(
                Feed::open(self.catalog, self.control, (place, machine), &self.slot, start, &self.options).await?,
            );
        }
        self.planner = Planner::new(self.feeds.len());
        Ok(())
    }

    /// Sends CopyData messages until something fails. `flushed` is the position that the consumer last reported.
    pub async fn run(&mut self, consumer: mpsc::Sender<Bytes>, flushed: &watch::Receiver<u64>) -> Error {
        let mut output = Output::new(consumer);
        loop {
            let Err(mut error) = self.follow(&mut output, flushed).await;
            let began = Instant::now();
            // A server that is stopping waits for its walsenders.
            self.feeds.clear();
            loop {
                let may_pass = catalog::is_outage(&error)
                    || [code::SERIALIZATION_FAILURE, code::OBJECT_IN_USE].contains(&error.code());
                if output.is_in_transaction() || !may_pass || began.elapsed() > OUTAGE_LIMIT {
                    return error;
                }
                output.keep_alive(self.cut.position, false);
                sleep(LOOK_EVERY).await;
                match output.flush().await.and(self.connect().await) {
                    Ok(()) => break,
                    Err(again) => error = again,
                }
            }
        }
    }

    async fn follow(
        &mut self,
        output: &mut Output,
        flushed: &watch::Receiver<u64>,
    ) -> Result<std::convert::Infallible> {
        let (mut confirmed_at, mut is_last) = (Instant::now(), false);
        // The feeds have its OIDs.
        let first_home = self.catalog.snapshot().home().id;
        loop {
            let snapshot = self.catalog.snapshot();
            let is_same = |(machine, feed): (&catalog::Machine, &Feed)| {
                std::sync::Arc::ptr_eq(&machine.dialer, &feed.machine.dialer)
            };
            if snapshot.home().id != first_home
                || snapshot.present().count() != self.feeds.len()
                || !snapshot.present().zip(&self.feeds).all(is_same)
            {
                return Err(machines_changed());
            }
            let (is_due, mut steps) = (confirmed_at.elapsed() >= CONFIRM_EVERY, Vec::new());
            if is_last {
                steps = self.plan(is_due).await?;
                // Others may have gone on from a beginning.
                is_last = steps
                    .last()
                    .is_some_and(|step| self.planner.beginning.as_ref().is_none_or(|own| step.end < own.position));
            }
            if steps.is_empty() {
                let home = self.catalog.home().await?;
                steps = self.chain.following(&home, &self.cut).await?;
                is_last = steps.is_empty();
                if is_last {
                    self.planner.beginning = self.cut.next_beginning(&home).await?;
                }
            }
            output.read_clock();
            for step in &steps {
                self.send(step, output).await?;
            }
            if is_due || !steps.is_empty() {
                output.keep_alive(self.cut.position, is_due);
            }
            output.flush().await?;
            if is_due {
                let reached = *flushed.borrow();
                self.confirm(reached).await?;
                confirmed_at = Instant::now();
            }
        }
    }

    /// Reads from the machines until one has got further.
    async fn read(&mut self) -> Result<()> {
        poll_fn(|cx| {
            let mut progress = Poll::Pending;
            for feed in &mut self.feeds {
                while feed.poll_read(self.catalog, cx)?.is_ready() {
                    progress = Poll::Ready(Ok(()));
                }
            }
            progress
        })
        .await
    }

    /// Waits for parts to plan.
    async fn gather(&mut self) -> Result<()> {
        let began = Instant::now();
        while self.planner.beginning_reached(&self.feeds).is_none() {
            let limit = if self.feeds.iter().any(|feed| !feed.parts.is_empty()) { RUN_EVERY } else { LOOK_EVERY };
            let Some(left) = limit.checked_sub(began.elapsed()) else { break };
            timeout(left, self.read()).await.unwrap_or(Ok(()))?;
            if self.feeds.iter().any(Feed::is_full) {
                break;
            }
        }
        Ok(())
    }

    /// Gives the next steps, once home has them.
    async fn plan(&mut self, is_due: bool) -> Result<Vec<Step>> {
        self.gather().await?;
        if let Some(beginning) = self.planner.beginning_reached(&self.feeds) {
            return Ok(vec![beginning.leap()]);
        }
        let parts = self.feeds.iter().flat_map(|feed| &feed.parts);
        self.require_known(parts.flat_map(|part| &part.after).map(|own| own.0).collect()).await?;
        let mut drafts = self.planner.plan(&mut self.feeds);
        if is_due {
            drafts.extend(self.planner.skip_idle(&self.feeds, &self.cut));
        }
        if self.feeds.iter().any(|feed| !feed.parts.is_empty()) {
            self.planner.look_ahead(&self.feeds).await?;
        }
        if drafts.is_empty() {
            return Ok(Vec::new());
        }
        self.chain.extend(&*self.catalog.home().await?, &self.cut, self.planner.beginning.as_ref(), drafts).await
    }

    /// Fails if one of these machines has joined since the feeds were opened.
    async fn require_known(&mut self, machines: Vec<i32>) -> Result<()> {
        for machine in machines {
            if self.feeds.iter().all(|feed| feed.machine.id != machine) && !self.former.contains(&machine) {
                let home = self.catalog.home().await?;
                if home.query_opt("SELECT FROM keyway.machine WHERE id = $1", &[&machine]).await?.is_some() {
                    return Err(machines_changed());
                }
                self.former.push(machine);
            }
        }
        Ok(())
    }

    /// Sends all that lies before the next cut.
    async fn send(&mut self, step: &Step, output: &mut Output) -> Result<()> {
        self.require_known(step.logs.iter().map(|own| own.0).collect()).await?;
        let mut bounds = Cut::default();
        bounds.advance(step);
        let bound = |feed: &Feed| bounds.on(feed.machine.id);
        let mut signal_at = Instant::now() + CONFIRM_EVERY;
        while self.feeds.iter().any(|feed| feed.position < bound(feed)) {
            self.feeds
                .iter_mut()
                .filter(|feed| feed.position < bound(feed) && feed.is_full())
                .for_each(Feed::make_room);
            // Decoding a large transaction may take longer than a consumer waits for a sign of life.
            if Instant::now() >= signal_at {
                output.read_clock();
                output.keep_alive(self.cut.position, false);
                signal_at = Instant::now() + CONFIRM_EVERY;
            }
            output.flush().await?;
            timeout(LOOK_EVERY, self.read()).await.unwrap_or(Ok(()))?;
        }
        loop {
            let queues = self.feeds.iter().map(|feed| Queue {
                machine: feed.machine.id,
                parts: &feed.parts,
                bound: bound(feed),
            });
            let queues: Vec<Queue<'_>> = queues.collect();
            if queues.iter().all(Queue::is_empty) {
                break;
            }
            let chosen = next_commit(&queues).ok_or_else(|| {
                Error::new(code::WRONG_STATE, "a machine's log lacks its part of a transaction")
                    .hint("Drop the slot, make a new one, and copy the tables afresh.")
            })?;
            let parts = chosen.into_iter().filter_map(|(at, place)| self.feeds[at].take(place)).collect();
            output.write(step, parts).await?;
        }
        output.commit(step);
        self.cut.advance(step);
        Ok(())
    }

    /// Home learns of it first, so no machine forgets what a consumer could still ask for.
    pub async fn confirm(&mut self, flushed: u64) -> Result<()> {
        let reached = flushed.min(self.cut.position);
        if reached <= self.confirmed.position {
            return Ok(());
        }
        let home = self.catalog.home().await?;
        // A position that this stream never sent may be another chain's.
        let is_own = |own: &Cut| includes(self.catalog, &self.cut, own) && includes(self.catalog, own, &self.confirmed);
        let Some(cut) = Cut::at(&home, reached).await?.filter(is_own) else { return Ok(()) };
        let values = [(&self.slot.id as _, Type::TEXT), (&(cut.position as i64) as _, Type::INT8)];
        home.query_typed("SELECT keyway.confirm_slot($1, $2)", &values).await?;
        for feed in self.feeds.iter_mut().filter(|feed| cut.logs.contains_key(&feed.machine.id)) {
            feed.confirm(cut.on(feed.machine.id));
        }
        self.confirmed = cut;
        Ok(())
    }
}

/// Whether a cut has all that an earlier one has.
fn includes(catalog: &Catalog, later: &Cut, earlier: &Cut) -> bool {
    later.position >= earlier.position
        && catalog.snapshot().present().all(|machine| later.on(machine.id) >= earlier.on(machine.id))
}

fn machines_changed() -> Error {
    Error::new(code::SERIALIZATION_FAILURE, "the cluster's machines have changed").hint("Start the stream again.")
}
