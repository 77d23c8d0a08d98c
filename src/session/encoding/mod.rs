//! A client's encoding. Text changes between it and UTF-8 at the edge, so nothing further in sees any other.
//!
//! Replies are converted in the output buffer, before they are sent. One that can't be is a *fault*: the
//! rest are dropped, and the running statement is interrupted so that its transaction fails.

pub mod charsets;
mod inbound;
mod outbound;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use self::inbound::failing_message;
use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::exec::{ClientSocket, Edge, Transcode};
use crate::wire::charset::Charset;
use crate::wire::{Frame, Link};

/// For each column of a result, its type if it is in binary.
type BinaryTypes = Arc<[Option<u32>]>;

struct Transcoder {
    charset: Arc<Charset>,
    catalog: Arc<Catalog>,
    /// How much of the output is in the client's encoding already.
    converted: usize,
    /// What was wrong with the input that the session was given bad UTF-8 for.
    bad_input: Option<Error>,
    fault: Option<Fault>,
    /// Messages for the session, ahead of any more of the client's.
    queue: VecDeque<Frame>,
    errand: Errand,
    /// The start of a character that a CopyData ended in.
    cut: Vec<u8>,
    /// Of the portals that give rows.
    portals: HashMap<Bytes, BinaryTypes>,
    latest_portal: Bytes,
    columns: Option<BinaryTypes>,
    in_query: bool,
    in_execute: bool,
    /// No transaction or batch is open.
    idle: bool,
    show: Show,
}

struct Fault {
    error: Error,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    /// No statement is running, so it waits for the session to take a message.
    Waiting,
    Raised,
}

/// Messages of our own, whose replies the client doesn't get.
enum Errand {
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
enum Show {
    No,
    Perhaps,
    /// The row has been kept back.
    Held,
}

/// Holds for what is written or taken from here on.
pub fn set_charset(edge: &mut Edge, charset: Option<Arc<Charset>>, catalog: &Arc<Catalog>) {
    edge.convert();
    match (charset, &mut edge.transcoder) {
        (Some(charset), Some(transcoder)) => transcoder.set_charset(charset),
        (Some(charset), None) => {
            edge.transcoder = Some(Box::new(Transcoder {
                charset,
                catalog: Arc::clone(catalog),
                converted: edge.output.len(),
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
        (None, _) => edge.transcoder = None,
    }
}

impl Transcode for Transcoder {
    fn set_charset(&mut self, charset: Arc<Charset>) {
        self.charset = charset;
    }

    fn convert(&mut self, output: &mut BytesMut) {
        self.convert_replies(output);
    }

    fn note_flush(&mut self, unsent: usize) {
        self.converted = unsent;
    }

    fn needs_attention(&self, unsent: usize) -> bool {
        self.converted < unsent || self.fault.as_ref().is_some_and(|fault| fault.stage == Stage::New)
    }

    fn raise_fault(&mut self, needs_query: bool) -> bool {
        let Some(fault) = self.fault.as_mut().filter(|fault| fault.stage != Stage::Raised) else { return false };
        fault.stage = if needs_query && !self.in_query { Stage::Waiting } else { Stage::Raised };
        fault.stage == Stage::Raised
    }

    fn defers_commit(&self) -> bool {
        self.has_frame() || self.columns.is_some()
    }

    fn has_frame(&self) -> bool {
        !self.queue.is_empty()
    }

    fn take(&mut self, link: &mut Link<ClientSocket>, may_fail: bool) -> Result<Option<Frame>> {
        self.convert_replies(&mut link.output);
        if may_fail && self.raise_fault(false) { Ok(Some(failing_message())) } else { self.take_converted(link) }
    }
}
