//! The client's link, where a session may have text converted. For a UTF-8 client it is the link and no more.

use std::io;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::BytesMut;

use super::ClientSocket;
use crate::error::Result;
use crate::exec::presence::{Order, Presence};
use crate::wire::charset::Charset;
use crate::wire::{Frame, Link};

pub struct Edge {
    link: Link<ClientSocket>,
    pub transcoder: Option<Box<dyn Transcode>>,
    pub presence: Rc<Presence>,
}

/// See `session::encoding`.
pub trait Transcode {
    fn set_charset(&mut self, charset: Arc<Charset>);
    /// Converts the replies that have been written since the last call.
    fn convert(&mut self, output: &mut BytesMut);
    fn note_flush(&mut self, unsent: usize);
    fn needs_attention(&self, unsent: usize) -> bool;
    /// True once for each reply that can't be converted. The caller must then fail the statement. One whose error would
    /// otherwise end the session `needs_query` to be running.
    fn raise_fault(&mut self, needs_query: bool) -> bool;
    /// Whether the running Execute must not commit by itself, since its rows may yet fail it.
    fn defers_commit(&self) -> bool;
    fn has_frame(&self) -> bool;
    /// Between statements only a message can raise a fault, so there it `may_fail`.
    fn take(&mut self, link: &mut Link<ClientSocket>, may_fail: bool) -> Result<Option<Frame>>;
}

impl Edge {
    pub fn new(link: Link<ClientSocket>, presence: Rc<Presence>) -> Self {
        Self { link, transcoder: None, presence }
    }

    pub fn converts(&self) -> bool {
        self.transcoder.is_some()
    }

    #[inline]
    pub fn convert(&mut self) {
        self.transcoder.iter_mut().for_each(|own| own.convert(&mut self.link.output));
    }

    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.transcoder.as_ref().is_some_and(|own| own.needs_attention(self.link.output.len()))
    }

    pub fn raise_fault(&mut self, needs_query: bool) -> bool {
        self.transcoder.as_mut().is_some_and(|own| own.raise_fault(needs_query))
    }

    pub fn has_frame(&self) -> bool {
        self.link.has_frame() || self.transcoder.as_ref().is_some_and(|own| own.has_frame())
    }

    /// The next message, if all of it has arrived.
    #[inline]
    pub fn take(&mut self, between_statements: bool) -> Result<Option<Frame>> {
        let frame = match &mut self.transcoder {
            None => self.link.take()?,
            Some(transcoder) => transcoder.take(&mut self.link, between_statements)?,
        };
        Ok(frame.inspect(|_| self.presence.unread_since.set(None)))
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.convert();
        if self.presence.order() == Order::End && self.presence.unsent_since.get().is_some() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        let before = self.link.output.len();
        let flushed = self.link.poll_flush(cx);
        let earlier = self.presence.unsent_since.get().filter(|_| self.link.output.len() == before);
        self.presence.unsent_since.set(flushed.is_pending().then(|| earlier.unwrap_or_else(Instant::now)));
        self.transcoder.iter_mut().for_each(|own| own.note_flush(self.link.output.len()));
        flushed
    }
}

impl Deref for Edge {
    type Target = Link<ClientSocket>;

    fn deref(&self) -> &Self::Target {
        &self.link
    }
}

impl DerefMut for Edge {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.link
    }
}
