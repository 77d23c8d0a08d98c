//! One stream of changes for the whole cluster, in Postgres's logical replication protocol.
//!
//! `feed` reads each machine's slot. Whichever stream is furthest plans the next cuts by `order`, and stores them in the
//! `journal`. Every stream then sends what lies between two stored cuts as one transaction, so all agree on each position.

pub mod beginning;
mod feed;
mod interleave;
pub mod journal;
mod order;
mod output;
mod part;
pub mod slots;
pub mod survey;

use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::try_join_all;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_postgres::types::Type;

use self::feed::Feed;
pub use self::feed::Options;
use self::journal::{Cut, Step, cut_at};
use self::order::{Begun, Head};
use self::output::Output;
use self::slots::Slot;
use crate::catalog::{self, CONTROL_LIMIT, Catalog, Standing};
use crate::config::Credentials;
use crate::error::{Error, Result, code};

/// Cuts are stored in runs, each of which costs a commit on home.
const RUN_EVERY: Duration = Duration::from_millis(20);
const LOOK_EVERY: Duration = Duration::from_millis(200);
/// For a cut that only lets the machines forget their logs, and for telling them so.
const CONFIRM_EVERY: Duration = Duration::from_secs(1);
/// How long a stream waits for a machine that is away, and for its last consumer's connections to end.
const OUTAGE_LIMIT: Duration = Duration::from_secs(30);
const IN_USE_LIMIT: Duration = Duration::from_secs(2);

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
    confirmed: i64,
    /// By feed: a time, and how far the machine's log had come by then.
    horizons: Vec<(i64, u64)>,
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
        let slot = Slot::find(catalog, name).await?;
        let confirmed = slot.confirmed.ok_or_else(|| {
            Error::new(code::WRONG_STATE, format!("replication slot \"{name}\" has not been finished"))
                .hint("Wait for that, or drop it.")
        })?;
        let cut = Cut::read(&*catalog.home().await?, confirmed.max(cut_at(start))).await?;
        if cut.number != confirmed.max(cut_at(start)) {
            return Err(Error::new(code::WRONG_STATE, format!("the stream has no position {}", journal::show(start)))
                .hint("Give one that this cluster's stream has sent, or 0/0."));
        }
        let mut own = Self {
            catalog,
            control,
            slot,
            options,
            feeds: Vec::new(),
            former: Vec::new(),
            cut,
            confirmed,
            horizons: Vec::new(),
        };
        let began = Instant::now();
        loop {
            match own.connect().await {
                Err(error) if error.code() == code::OBJECT_IN_USE && began.elapsed() < IN_USE_LIMIT => {
                    sleep(RUN_EVERY).await
                }
                outcome => return outcome.map(|()| own),
            }
        }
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
            let start =
                self.cut.positions.get(&machine.id).copied().unwrap_or(first.try_get::<_, i64>(1)?.unsigned_abs());
            self.feeds.push(
                Feed::open(self.catalog, self.control, (place, machine), &self.slot, start, &self.options).await?,
            );
        }
        self.horizons = vec![(i64::MIN, 0); self.feeds.len()];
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
                output.keep_alive(self.cut.number, false);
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
                self.gather().await?;
                steps = self.plan(is_due).await?;
            }
            let home = self.catalog.home().await?;
            if steps.is_empty() || !self.cut.extend(&home, &steps).await? {
                steps = self.cut.following(&home).await?;
                is_last = steps.is_empty();
            }
            drop(home);
            output.read_clock();
            for step in &steps {
                self.send(step, output).await?;
            }
            if is_due || !steps.is_empty() {
                output.keep_alive(self.cut.number, is_due);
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
        loop {
            let limit = if self.feeds.iter().any(|feed| !feed.parts.is_empty()) { RUN_EVERY } else { LOOK_EVERY };
            let Some(left) = limit.checked_sub(began.elapsed()) else { return Ok(()) };
            timeout(left, self.read()).await.unwrap_or(Ok(()))?;
            if self.feeds.iter().any(Feed::is_full) {
                return Ok(());
            }
        }
    }

    async fn plan(&mut self, is_due: bool) -> Result<Vec<Step>> {
        let (mut taken, mut begun) = (vec![0; self.feeds.len()], Begun::default());
        let (mut steps, mut step) = (Vec::new(), Step::new());
        loop {
            let heads = self.feeds.iter().zip(&taken);
            let heads: Vec<Head<'_>> = heads
                .map(|(feed, &count)| Head {
                    machine: feed.machine.id,
                    part: feed.parts.get(count),
                    position: feed.position,
                })
                .collect();
            // A machine with no part may yet send an earlier one, which may free a unique value that this one takes.
            let earliest = heads.iter().filter_map(|head| head.part).map(|part| part.time).min().unwrap_or(i64::MAX);
            let is_clear = |(head, &(time, position)): (&Head<'_>, &(i64, u64))| {
                head.part.is_some() || earliest <= time && head.position >= position
            };
            if begun.is_empty() && !heads.iter().zip(&self.horizons).all(is_clear) {
                break;
            }
            let Some(chosen) = begun.take_next(&heads) else { break };
            for at in chosen {
                step.extend(
                    heads[at]
                        .part
                        .into_iter()
                        .flat_map(|part| part.after.into_iter().chain([(heads[at].machine, part.end)])),
                );
                taken[at] += 1;
            }
            if begun.is_empty() {
                steps.push(std::mem::take(&mut step));
            }
        }
        // One transaction of the stream may be made of more parts than are usually read ahead.
        for (feed, count) in self.feeds.iter_mut().zip(taken).filter(|_| steps.is_empty()) {
            if count == feed.parts.len() {
                feed.make_room();
            }
        }
        let is_idle = self.feeds.iter().all(|feed| feed.parts.is_empty());
        if is_due && steps.is_empty() {
            let idle =
                self.feeds.iter().filter(|feed| feed.parts.is_empty() && feed.position > self.cut.on(feed.machine.id));
            steps.extend(
                Some(idle.map(|feed| (feed.machine.id, feed.position)).collect::<Step>()).filter(|own| !own.is_empty()),
            );
        }
        if is_due || !is_idle {
            self.look_ahead().await?;
        }
        Ok(steps)
    }

    /// Renews the horizons that have been reached.
    async fn look_ahead(&mut self) -> Result<()> {
        let ask = async |(feed, &known): (&Feed, &(i64, u64))| {
            if feed.position < known.1 {
                return Ok(known);
            }
            let query =
                "SELECT keyway.microseconds(now()) - 946684800000000, (pg_current_wal_flush_lsn() - '0/0')::int8";
            let row = feed.machine.control(CONTROL_LIMIT).await?.query_typed_one(query, &[]).await?;
            Ok::<_, Error>((row.try_get(0)?, row.try_get::<_, i64>(1)?.unsigned_abs()))
        };
        self.horizons = try_join_all(self.feeds.iter().zip(&self.horizons).map(ask)).await?;
        Ok(())
    }

    /// Sends all that lies before the next cut.
    async fn send(&mut self, step: &Step, output: &mut Output) -> Result<()> {
        for &(machine, _) in step {
            if self.feeds.iter().all(|feed| feed.machine.id != machine) && !self.former.contains(&machine) {
                if self
                    .catalog
                    .home()
                    .await?
                    .query_opt("SELECT FROM keyway.machine WHERE id = $1", &[&machine])
                    .await?
                    .is_some()
                {
                    return Err(machines_changed());
                }
                self.former.push(machine);
            }
        }
        let (number, mut begun) = (self.cut.number + 1, Begun::default());
        let bound =
            |feed: &Feed| step.iter().filter(|own| own.0 == feed.machine.id).map(|own| own.1).max().unwrap_or_default();
        loop {
            while self.feeds.iter().any(|feed| feed.parts.is_empty() && feed.position < bound(feed)) {
                output.flush().await?;
                self.read().await?;
            }
            let heads = self.feeds.iter().map(|feed| {
                let part = feed.parts.front().filter(|part| part.end <= bound(feed));
                Head { machine: feed.machine.id, part, position: feed.position }
            });
            let heads: Vec<Head<'_>> = heads.collect();
            if heads.iter().all(|head| head.part.is_none()) && begun.is_empty() {
                break;
            }
            let chosen = begun.take_next(&heads).ok_or_else(|| {
                Error::new(code::WRONG_STATE, "a machine's log lacks its part of a transaction")
                    .hint("Drop the slot, make a new one, and copy the tables afresh.")
            })?;
            let parts = chosen.into_iter().filter_map(|at| self.feeds[at].pop()).collect();
            output.write(number, parts).await?;
        }
        output.commit(number);
        self.cut.advance(step);
        Ok(())
    }

    /// Home learns of it first, so no machine forgets what a consumer could still ask for.
    pub async fn confirm(&mut self, flushed: u64) -> Result<()> {
        let reached = cut_at(flushed).min(self.cut.number);
        if reached > self.confirmed {
            let home = self.catalog.home().await?;
            let cut = Cut::read(&home, reached).await?;
            home.query_typed(
                "SELECT keyway.confirm_slot($1, $2)",
                &[(&self.slot.id, Type::TEXT), (&reached, Type::INT8)],
            )
            .await?;
            self.confirmed = reached;
            for feed in self.feeds.iter_mut().filter(|feed| cut.positions.contains_key(&feed.machine.id)) {
                feed.confirm(cut.on(feed.machine.id));
            }
        }
        Ok(())
    }
}

fn machines_changed() -> Error {
    Error::new(code::SERIALIZATION_FAILURE, "the cluster's machines have changed").hint("Start the stream again.")
}
