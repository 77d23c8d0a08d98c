//! The session's timeouts. A machine sees only its own part of a statement or a transaction, and none of
//! the waiting, so the proxy keeps the time.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::backend::{IDLE_TIMEOUTS, Settings, Timeouts, stand_in};
use crate::error::{Error, Result, code};
use crate::exec::{Call, Description, Executor, Outcome, Source, Stream};
use crate::placement::{HOME, MachineSet};
use crate::sql::command::Set;
use crate::sql::quote;
use crate::txn::State;
use crate::wire::response::Tag;

/// How long machines that were told to cancel are waited for, before the rest of their replies is thrown away.
const WIND_DOWN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Limit {
    Statement,
    Transaction,
    IdleInTransaction,
    IdleSession,
    WindDown,
}

impl From<Limit> for Error {
    fn from(limit: Limit) -> Self {
        let ends = |code, which: &str| Self::new(code, format!("terminating connection due to {which} timeout"));
        match limit {
            Limit::Statement => Self::new(code::CANCELED, "canceling statement due to statement timeout"),
            Limit::Transaction => ends(code::TRANSACTION_TIMEOUT, "transaction"),
            Limit::IdleInTransaction => ends(code::IDLE_IN_TRANSACTION_TIMEOUT, "idle-in-transaction"),
            Limit::IdleSession => ends(code::IDLE_SESSION_TIMEOUT, "idle-session"),
            Limit::WindDown => Self::cancelled(),
        }
    }
}

#[derive(Default)]
pub struct Clock {
    defaults: Timeouts,
    /// The session's, and the settings that they were read from.
    session: Timeouts,
    read_from: Option<Arc<Settings>>,
    /// A transaction's serial, and when it was first timed.
    begun: Option<(u64, Instant)>,
    timer: Option<Pin<Box<Sleep>>>,
    running: Option<Limit>,
    expired: Option<Limit>,
}

/// The timeouts that a transaction has set, in order, each within so many savepoints.
pub type Changed = Vec<(usize, Timeouts)>;

impl Clock {
    pub fn set_defaults(&mut self, defaults: Timeouts) {
        (self.defaults, self.read_from) = (defaults, None);
    }

    pub fn stop(&mut self) {
        (self.running, self.expired) = (None, None);
    }

    /// Ready once, when the time is up.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let (Some(limit), Some(timer)) = (self.running, &mut self.timer) else { return Poll::Pending };
        ready!(timer.as_mut().poll(cx));
        (self.running, self.expired) = (None, self.expired.or(Some(limit)));
        Poll::Ready(limit.into())
    }

    /// Times the wait for machines that have been told to cancel.
    pub fn wind_down(&mut self) {
        self.start((Limit::WindDown, WIND_DOWN), None);
    }

    pub fn is_winding_down(&self) -> bool {
        self.running == Some(Limit::WindDown)
    }

    /// Gives a cancel's error, which `blame` puts down to a timeout if that was its cause.
    pub fn end_wind_down(&mut self) -> Error {
        self.running = None;
        Limit::WindDown.into()
    }

    /// Runs a future that may be dropped at any point, unless the time runs out.
    pub async fn within<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = pin!(work);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending => self.poll(cx).map(Err),
            done => done,
        })
        .await
    }

    /// A machine that was told to cancel says that the user asked for it.
    pub fn blame(&mut self, error: Error) -> Error {
        let expired = self.expired.filter(|_| error.code() == code::CANCELED);
        self.stop();
        expired.map_or(error, Error::from)
    }

    /// Times whichever of the two ends first. `transaction` is absent between transactions.
    fn start(&mut self, (limit, time): (Limit, Duration), transaction: Option<(u64, Duration)>) {
        let now = Instant::now();
        let whole = transaction.filter(|(_, time)| !time.is_zero()).map(|(serial, time)| {
            let begun = self.begun.filter(|(own, _)| *own == serial).unwrap_or((serial, now));
            (Limit::Transaction, self.begun.insert(begun).1 + time)
        });
        let own = (!time.is_zero()).then(|| (limit, now + time));
        if let Some((limit, deadline)) = whole.into_iter().chain(own).min_by_key(|(_, deadline)| *deadline) {
            self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline))).as_mut().reset(deadline);
            self.running = Some(limit);
        }
    }
}

impl Executor {
    /// Those in force; none if all are off.
    fn timeouts(&mut self) -> Option<Timeouts> {
        let (clock, settings) = (&mut self.clock, &self.txn.settings);
        if !clock.read_from.as_ref().is_some_and(|known| Arc::ptr_eq(known, settings)) {
            (clock.session, clock.read_from) = (clock.defaults.under(settings), Some(Arc::clone(settings)));
        }
        let timeouts = self.changes.timeouts.last().map_or(&clock.session, |(_, timeouts)| timeouts);
        (*timeouts != Timeouts::default()).then_some(*timeouts)
    }

    pub fn start_statement(&mut self) {
        self.clock.stop();
        if let Some(timeouts) = self.timeouts() {
            self.clock.start((Limit::Statement, timeouts.statement), Some((self.txn.serial, timeouts.transaction)));
        }
    }

    /// Gives whether the wait for the client's next message has a limit.
    pub fn start_idling(&mut self, is_ready: bool) -> bool {
        self.clock.stop();
        let Some(timeouts) = self.timeouts() else { return false };
        let transaction = (self.txn.state() != State::Idle).then_some((self.txn.serial, timeouts.transaction));
        let limit = match transaction {
            _ if !is_ready => (Limit::IdleSession, Duration::ZERO),
            Some(_) => (Limit::IdleInTransaction, timeouts.idle_in_transaction),
            None => (Limit::IdleSession, timeouts.idle_session),
        };
        self.clock.start(limit, transaction);
        self.clock.running.is_some()
    }

    pub fn undo_timeouts(&mut self, depth: usize) {
        self.changes.timeouts.retain(|(own, _)| *own < depth);
    }

    /// After a RELEASE that leaves so many savepoints.
    pub fn keep_timeouts(&mut self, depth: usize) {
        self.changes.timeouts.iter_mut().for_each(|(own, _)| *own = depth.min(*own));
    }

    fn note_timeout(&mut self, name: &str, value: &str) {
        let (mut timeouts, depth) = (self.timeouts().unwrap_or_default(), self.txn.depth());
        timeouts.set(name, value);
        self.changes.timeouts.pop_if(|(own, _)| *own == depth);
        self.changes.timeouts.push((depth, timeouts));
    }

    /// Runs statements on one member, and gives the value that they SHOW. Unlike a query, that takes no snapshot.
    pub async fn shown(&mut self, sql: &str) -> Result<String> {
        let machine = self.txn.machines().first().unwrap_or(HOME);
        self.txn.conn(machine)?.query(sql.as_bytes());
        let replies = self.replies(MachineSet::only(machine)).await?;
        Ok(replies[0].text(0, 0).unwrap_or_default().to_owned())
    }

    /// Gives the client's value of an idle timeout to its stand-in.
    async fn set_idle_timeout(&mut self, name: &str, value: &str, local: bool) -> Result<()> {
        let sql = format!("SET{} {} = {}", scope(local), stand_in(name), quote::literal(value));
        self.set(Set::Settings { names: vec![stand_in(name)], local, resets: false }, &sql).await?;
        self.note_timeout(name, value);
        Ok(())
    }

    /// After the members have changed a setting, which may be a timeout.
    pub async fn follow_timeout(&mut self, name: &str, local: bool) -> Result<()> {
        if !Timeouts::NAMES.contains(&name) || self.txn.state() == State::Idle {
            return Ok(());
        }
        let value = self.shown(&format!("SHOW {name}")).await?;
        if !IDLE_TIMEOUTS.contains(&name) {
            self.note_timeout(name, &value);
            return Ok(());
        }
        if value != "0" {
            let off = format!("SET{} {name} = 0", scope(local));
            self.follow(self.txn.machines(), &off, &[]).await?;
            self.txn.record(off);
        }
        self.set_idle_timeout(name, &value, local).await
    }

    pub async fn set_minding_timeouts(&mut self, set: Set, sql: &str) -> Result<Tag> {
        let (names, local) = match &set {
            Set::Settings { names, local, .. } => (names.clone(), *local),
            // Only a server that has `transaction_timeout` can have been given one.
            Set::ResetAll => {
                let has_all = self.timeouts().is_some_and(|timeouts| !timeouts.transaction.is_zero());
                let names = Timeouts::NAMES.into_iter().filter(|name| has_all || *name != "transaction_timeout");
                (names.map(str::to_owned).collect(), false)
            }
            Set::Transaction(_) | Set::Constraints => (Vec::new(), false),
        };
        if let (Set::Settings { resets: false, .. }, [name]) = (&set, &names[..])
            && IDLE_TIMEOUTS.contains(&name.as_str())
            && !(local && self.txn.state() == State::Idle)
        {
            // One machine checks it, and has it switched off again before it can be idle.
            self.open_transaction();
            self.join_somewhere(&self.worker.cluster.catalog.snapshot()).await?;
            let value = self.shown(&format!("{sql}\n; SHOW {name}; SET{} {name} = 0", scope(local))).await?;
            return self.set_idle_timeout(name, &value, local).await.map(|()| Tag::new("SET"));
        }
        let tag = self.set(set, sql).await?;
        for name in &names {
            self.follow_timeout(name, local).await?;
        }
        Ok(tag)
    }

    pub async fn show_idle_timeout(&mut self, call: Call<'_>, name: &str) -> Result<Outcome> {
        let snapshot = self.worker.cluster.catalog.snapshot();
        let machine = self.join_somewhere(&snapshot).await?;
        let rows = self.ask(machine, &format!("SHOW {}", stand_in(name)), &[]).await?.rows;
        let fields = Some(vec![crate::wire::response::Field::new(name, crate::wire::oid::TEXT, -1)]);
        let parameters = call.statement.declared.to_vec();
        self.owe_description(call, &Description { parameters, fields })?;
        let mut stream = Stream::new(MachineSet::EMPTY, Vec::new(), &snapshot, self.no_rows().budget);
        (stream.source, stream.is_write, stream.tag) = (Source::Held(rows.into()), true, Tag::new("SHOW"));
        self.deliver(stream, call.fetch).await
    }
}

fn scope(local: bool) -> &'static str {
    if local { " LOCAL" } else { "" }
}
