//! The client's link, where text changes between its encoding and UTF-8. Nothing further in sees any
//! other encoding, and for a UTF-8 client this is the link and no more.
//!
//! Replies are converted in the output buffer, before they are sent. One that can't be is a *fault*: the
//! rest are dropped, and the running statement is interrupted so that its transaction fails.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;

use super::ClientSocket;
use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::exec::presence::{Order, Presence};
use crate::session::encoding::inbound::failing_message;
use crate::wire::charset::Charset;
use crate::wire::{Frame, Link};

pub struct Edge {
    link: Link<ClientSocket>,
    transcoder: Option<Box<Transcoder>>,
    pub presence: Rc<Presence>,
}

/// For each column of a result, its type if it is in binary.
pub type BinaryTypes = Arc<[Option<u32>]>;

pub struct Transcoder {
    pub charset: Arc<Charset>,
    pub catalog: Arc<Catalog>,
    /// How much of the output is in the client's encoding already.
    pub converted: usize,
    /// What was wrong with the input that the session was given bad UTF-8 for.
    pub bad_input: Option<Error>,
    pub fault: Option<Fault>,
    /// Messages for the session, ahead of any more of the client's.
    pub queue: VecDeque<Frame>,
    pub errand: Errand,
    /// The start of a character that a CopyData ended in.
    pub cut: Vec<u8>,
    /// Of the portals that give rows.
    pub portals: HashMap<Bytes, BinaryTypes>,
    pub latest_portal: Bytes,
    pub columns: Option<BinaryTypes>,
    pub in_query: bool,
    pub in_execute: bool,
    /// No transaction or batch is open.
    pub idle: bool,
    pub show: Show,
}

pub struct Fault {
    pub error: Error,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    New,
    /// No statement is running, so it waits for the session to take a message.
    Waiting,
    Raised,
}

/// Messages of our own, whose replies the client doesn't get.
pub enum Errand {
    None,
    /// An empty statement with no Sync, so that the client's Query is in a transaction that a fault can fail.
    Opening,
    /// A Describe ahead of this Bind, whose binary values can't be converted without their types.
    Describing {
        bind: Bytes,
        parameters: Option<Vec<u32>>,
        results: Option<Option<Vec<u32>>>,
    },
}

/// A machine answers `SHOW client_encoding` with its own, and only the tag tells that it was a SHOW.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Show {
    No,
    Perhaps,
    /// The row has been kept back.
    Held,
}

impl Edge {
    pub fn new(link: Link<ClientSocket>, presence: Rc<Presence>) -> Self {
        Self { link, transcoder: None, presence }
    }

    /// Holds for what is written or taken from here on.
    pub fn set_charset(&mut self, charset: Option<Arc<Charset>>, catalog: &Arc<Catalog>) {
        self.convert();
        match (charset, &mut self.transcoder) {
            (Some(charset), Some(transcoder)) => transcoder.charset = charset,
            (Some(charset), None) => {
                self.transcoder = Some(Box::new(Transcoder {
                    charset,
                    catalog: Arc::clone(catalog),
                    converted: self.link.output.len(),
                    bad_input: None,
                    fault: None,
                    queue: VecDeque::new(),
                    errand: Errand::None,
                    cut: Vec::new(),
                    portals: HashMap::new(),
                    latest_portal: Bytes::new(),
                    columns: None,
                    in_query: true,
                    in_execute: false,
                    idle: false,
                    show: Show::No,
                }));
            }
            (None, _) => self.transcoder = None,
        }
    }

    pub fn converts(&self) -> bool {
        self.transcoder.is_some()
    }

    #[inline]
    pub fn convert(&mut self) {
        if let Some(transcoder) = &mut self.transcoder {
            transcoder.convert_replies(&mut self.link.output);
        }
    }

    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.transcoder.as_ref().is_some_and(|transcoder| {
            transcoder.converted < self.link.output.len()
                || transcoder.fault.as_ref().is_some_and(|fault| fault.stage == Stage::New)
        })
    }

    /// True once for each fault. The caller must then fail the statement.
    pub fn raise_fault(&mut self) -> bool {
        let fault = self.transcoder.as_mut().and_then(|transcoder| transcoder.fault.as_mut());
        fault.is_some_and(|fault| std::mem::replace(&mut fault.stage, Stage::Raised) != Stage::Raised)
    }

    /// The same for a caller whose error would end the session, unless a Query is running.
    pub fn raise_fault_in_query(&mut self) -> bool {
        match self.transcoder.as_deref_mut() {
            Some(Transcoder { in_query: true, .. }) => return self.raise_fault(),
            Some(Transcoder { fault: Some(Fault { stage: stage @ Stage::New, .. }), .. }) => *stage = Stage::Waiting,
            _ => {}
        }
        false
    }

    /// Whether the running Execute must not commit by itself, since its rows may yet fail it.
    pub fn defers_commit(&self) -> bool {
        self.transcoder.as_ref().is_some_and(|transcoder| !transcoder.queue.is_empty() || transcoder.columns.is_some())
    }

    pub fn has_frame(&self) -> bool {
        self.link.has_frame() || self.transcoder.as_ref().is_some_and(|transcoder| !transcoder.queue.is_empty())
    }

    /// The next message, if all of it has arrived.
    #[inline]
    pub fn take(&mut self) -> Result<Option<Frame>> {
        let frame = match &mut self.transcoder {
            None => self.link.take()?,
            Some(transcoder) => transcoder.take(&mut self.link)?,
        };
        Ok(frame.inspect(|_| self.presence.unread_since.set(None)))
    }

    /// The same between statements, where only a message can raise a fault.
    #[inline]
    pub fn take_request(&mut self) -> Result<Option<Frame>> {
        self.convert();
        if self.raise_fault() { Ok(Some(failing_message())) } else { self.take() }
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
        if let Some(transcoder) = &mut self.transcoder {
            transcoder.converted = self.link.output.len();
        }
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
