//! The session's timeouts. A machine sees only its own part of a statement or a transaction, and none of
//! the waiting, so the proxy keeps the time.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::backend::{Settings, Timeouts};
use crate::error::{Error, code};
use crate::txn::{State, Transaction};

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

    /// The session's own, as of its last commit.
    pub fn timeouts_under(&mut self, settings: &Arc<Settings>) -> Timeouts {
        if !self.read_from.as_ref().is_some_and(|known| Arc::ptr_eq(known, settings)) {
            (self.session, self.read_from) = (self.defaults.under(settings), Some(Arc::clone(settings)));
        }
        self.session
    }

    pub fn start_statement(&mut self, timeouts: Timeouts, txn: &Transaction) {
        self.stop();
        if timeouts != Timeouts::default() {
            self.start((Limit::Statement, timeouts.statement), Some((txn.serial, timeouts.transaction)));
        }
    }

    /// Gives whether the wait for the client's next message has a limit.
    pub fn start_idling(&mut self, timeouts: Timeouts, txn: &Transaction, is_ready: bool) -> bool {
        self.stop();
        if timeouts == Timeouts::default() {
            return false;
        }
        let transaction = (txn.state() != State::Idle).then_some((txn.serial, timeouts.transaction));
        let limit = match transaction {
            _ if !is_ready => (Limit::IdleSession, Duration::ZERO),
            Some(_) => (Limit::IdleInTransaction, timeouts.idle_in_transaction),
            None => (Limit::IdleSession, timeouts.idle_session),
        };
        self.start(limit, transaction);
        self.running.is_some()
    }

    /// `poll`, for a wait that needs the client meanwhile. Absent if nothing is being timed.
    pub fn expiry(&self) -> Option<impl Future<Output = Error> + use<>> {
        let (limit, timer) = self.running.zip(self.timer.as_ref())?;
        Some(sleep_until(timer.deadline()).map(move |()| limit.into()))
    }
}
