//! The client's end of a statement: its replies, its cancels and its timeouts.

mod clock;
pub mod edge;

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use futures::FutureExt;
use futures::task::AtomicWaker;
use pgwire::tokio::server::MaybeTls;
use tokio_util::either::Either;

use self::clock::Clock;
use self::edge::Edge;
use super::{Call, Description, Doing, Order, Presence};
use crate::error::{Error, Result, code};
use crate::net::Socket;
use crate::wire::charset::UNTRANSLATABLE;
use crate::wire::request::Formats;
use crate::wire::response::{self, Field, Severity};
use crate::wire::{Frame, Link, put_body, tag};

/// Past this many unsent bytes, nothing more is read from the machines.
const HIGH_WATER: usize = 64 * 1024;
/// How far ahead of the running statement the client's messages are read.
const READ_AHEAD: usize = 16 * 1024;

/// pgwire sets up TLS on a socket of its own kind, whose writes are therefore not batched.
pub type ClientSocket = Either<Socket, MaybeTls>;

/// Set by a cancel request. The session itself acts on it, while it still holds the connections, so
/// a late one can't reach another client's statement.
#[derive(Default)]
pub struct CancelSignal {
    raised: AtomicBool,
    waker: AtomicWaker,
}

impl CancelSignal {
    pub fn raise(&self) {
        self.raised.store(true, Ordering::Release);
        self.waker.wake();
    }

    pub fn take(&self) -> bool {
        self.raised.load(Ordering::Acquire) && self.raised.swap(false, Ordering::AcqRel)
    }

    /// Ready once for each request.
    pub fn poll(&self, cx: &Context<'_>) -> Poll<()> {
        self.waker.register(cx.waker());
        if self.take() { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// Why a wait has ended early.
pub enum Stop {
    Cancel(Error),
    Gone(Error),
}

impl From<Stop> for Error {
    fn from((Stop::Cancel(error) | Stop::Gone(error)): Stop) -> Self {
        error
    }
}

pub fn client_gone() -> Error {
    Error::new(code::CONNECTION_FAILURE, "the client has gone")
}

/// The client is sent the details in this error's place.
fn unconvertible() -> Error {
    Error::new(UNTRANSLATABLE, "a reply can't be put in the client's encoding")
}

pub struct ClientIo {
    pub link: Edge,
    pub signal: Arc<CancelSignal>,
    pub clock: Clock,
    /// Replies held back until a machine has accepted the statement, in this order.
    pub owes_parse: bool,
    pub owes_bind: bool,
    owed_description: BytesMut,
    /// The Sync after the running statement has been read, and is yet to be answered.
    pub took_sync: bool,
    /// It has sent all that it will.
    ended: bool,
}

impl ClientIo {
    pub fn new(link: Link<ClientSocket>, presence: Rc<Presence>) -> Self {
        Self {
            signal: Arc::clone(&presence.signal),
            link: Edge::new(link, presence),
            clock: Clock::default(),
            owes_parse: false,
            owes_bind: false,
            owed_description: BytesMut::new(),
            took_sync: false,
            ended: false,
        }
    }

    pub fn send(&mut self, tag: u8, body: &[u8]) {
        put_body(&mut self.link.output, tag, body);
        self.link.convert();
    }

    pub fn acknowledge_parse(&mut self) {
        if std::mem::take(&mut self.owes_parse) {
            self.send(tag::PARSE_COMPLETE, &[]);
        }
    }

    pub fn acknowledge(&mut self) {
        self.acknowledge_parse();
        if std::mem::take(&mut self.owes_bind) {
            self.send(tag::BIND_COMPLETE, &[]);
        }
        if !self.owed_description.is_empty() {
            self.link.output.extend_from_slice(&std::mem::take(&mut self.owed_description));
        }
    }

    /// `None` stands for a statement that gives no rows.
    pub fn owe_description(&mut self, fields: Option<&[Field]>, formats: Formats<'_>) {
        match fields {
            Some(fields) => response::row_description(&mut self.owed_description, fields, formats),
            None => put_body(&mut self.owed_description, tag::NO_DATA, &[]),
        }
    }

    pub fn owe_parameters(&mut self, types: &[u32]) {
        response::parameter_description(&mut self.owed_description, types);
    }

    /// Checks the call's arguments as Bind would, and owes the description if the call asks for it.
    pub fn describe(&mut self, call: Call<'_>, description: &Description) -> Result<()> {
        self.acknowledge_parse();
        description.check(call.arguments)?;
        if call.describe.is_some() && (call.arguments.is_some() || description.fields.is_some()) {
            let formats = call.arguments.map(|arguments| arguments.results()).unwrap_or_default();
            self.owe_description(description.fields.as_deref(), formats);
        }
        Ok(())
    }

    pub fn promise_no_rows(&mut self, call: Call<'_>) {
        if call.describe.is_some() && call.arguments.is_some() {
            self.owe_description(None, Default::default());
        }
        self.acknowledge();
    }

    pub fn report(&mut self, severity: Severity, error: &Error) {
        response::report(&mut self.link.output, severity, error);
    }

    /// For a statement that starts over in another way.
    pub fn forget_description(&mut self) {
        self.owed_description.clear();
    }

    pub fn forget_debts(&mut self) {
        (self.owes_parse, self.owes_bind) = (false, false);
        self.owed_description.clear();
    }

    /// Whether `poll_interrupt` must be called before more is read from the machines.
    pub fn is_congested(&self) -> bool {
        self.link.output.len() > HIGH_WATER || self.link.needs_attention()
    }

    /// For use while waiting on something else. Also sends what has been written so far.
    pub fn poll_interrupt(&mut self, cx: &mut Context<'_>) -> Poll<Stop> {
        if self.signal.poll(cx).is_ready() {
            return Poll::Ready(Stop::Cancel(Error::cancelled()));
        }
        if self.link.presence.order() >= Order::End || matches!(self.link.poll_flush(cx), Poll::Ready(Err(_))) {
            return Poll::Ready(Stop::Gone(client_gone()));
        }
        if self.link.raise_fault(false) {
            return Poll::Ready(Stop::Gone(unconvertible()));
        }
        while !self.ended
            && self.link.unread() < READ_AHEAD
            && let Poll::Ready(read) = self.link.poll_fill(cx)
        {
            self.ended = read.is_err();
        }
        // A client that said goodbye, or sent more, before closing still wants its statement run.
        if self.ended && self.link.unread() == 0 { Poll::Ready(Stop::Gone(client_gone())) } else { Poll::Pending }
    }

    /// Runs a future that may be dropped at any point, unless the client interrupts.
    pub async fn unless_interrupted<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending => self.poll_interrupt(cx).map(|stop| Err(stop.into())),
            done => done,
        })
        .await
    }

    /// The same, unless the statement's time runs out.
    pub async fn wait<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending => self.poll_stop(cx).map(|stop| Err(stop.into())),
            done => done,
        })
        .await
    }

    pub async fn rest_for(&mut self, time: Duration) -> Result<()> {
        self.wait(tokio::time::sleep(time).map(Ok)).await
    }

    pub fn poll_stop(&mut self, cx: &mut Context<'_>) -> Poll<Stop> {
        match self.poll_interrupt(cx) {
            Poll::Pending => self.clock.poll(cx).map(Stop::Cancel),
            stop => stop,
        }
    }

    /// Waits until the client has taken enough of its rows.
    pub async fn relieve(&mut self) -> Result<()> {
        poll_fn(|cx| match self.poll_stop(cx) {
            Poll::Pending if !self.is_congested() => Poll::Ready(Ok(())),
            waiting => waiting.map(|stop| Err(stop.into())),
        })
        .await
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.send_all().await?;
        if self.link.raise_fault(true) { Err(unconvertible()) } else { Ok(()) }
    }

    async fn send_all(&mut self) -> Result<()> {
        poll_fn(|cx| self.link.poll_flush(cx)).await.map_err(|_| client_gone())
    }

    /// Reads more of a request, having sent all that was written. Gives false at the end of the stream.
    pub fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        let more = self.poll_any(cx);
        if more.is_pending() {
            self.note_unread();
        }
        more
    }

    fn note_unread(&self) {
        let since = &self.link.presence.unread_since;
        since.set(since.get().or_else(|| Some(Instant::now())));
    }

    fn poll_any(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        if self.ended || self.must_leave() || matches!(self.link.poll_flush(cx), Poll::Ready(Err(_))) {
            return Poll::Ready(false);
        }
        self.link.poll_fill(cx).map(|read| read.is_ok())
    }

    fn must_leave(&self) -> bool {
        match self.link.presence.order() {
            Order::None => false,
            Order::Leave => self.link.presence.doing.get() == Doing::Idle,
            Order::End | Order::Terminate => true,
        }
    }

    /// The next message between statements; `None` when the client has gone, or must.
    pub async fn next_message(&mut self) -> Result<Option<Frame>> {
        if self.link.output.len() > HIGH_WATER {
            self.send_all().await?;
        }
        while !self.must_leave() {
            if let Some(frame) = self.link.take(true)? {
                return Ok(Some(frame));
            }
            let more = poll_fn(|cx| {
                let more = self.poll_any(cx);
                match more {
                    Poll::Pending if self.link.unread() > 0 => self.note_unread(),
                    // An idle client holds no buffer, and the next to need one gets memory that is still in the cache.
                    Poll::Pending => self.link.shrink(0),
                    Poll::Ready(_) => {}
                }
                more
            });
            if !more.await {
                break;
            }
            // Nothing was running, so a cancel that came meanwhile has nothing to stop.
            self.signal.take();
        }
        Ok(None)
    }

    /// A Bind, Describe or Execute that has come already, unless something else must be seen to first.
    pub fn next_step(&mut self) -> Result<Option<Frame>> {
        let is_step = matches!(self.link.next_tag(), Some(tag::BIND | tag::DESCRIBE | tag::EXECUTE));
        if is_step && self.link.output.len() <= HIGH_WATER && !self.must_leave() {
            self.link.take(true)
        } else {
            Ok(None)
        }
    }

    /// Takes the next message if it is a Sync. A client must send that or a Flush before it may wait
    /// for replies, so waiting for the message delays nothing.
    pub async fn take_sync(&mut self) -> Result<bool> {
        if self.link.transcoder.as_ref().is_some_and(|own| own.defers_commit()) {
            return Ok(false);
        }
        loop {
            match self.link.next_tag() {
                Some(tag::SYNC) if self.link.take(false)?.is_some() => {
                    self.took_sync = true;
                    return Ok(true);
                }
                Some(tag::SYNC) | None if poll_fn(|cx| self.poll_more(cx)).await => {}
                _ => {
                    // The statement now runs, however long it takes.
                    self.link.presence.unread_since.set(None);
                    return Ok(false);
                }
            }
        }
    }
}
