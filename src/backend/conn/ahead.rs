//! Looking at a request's replies without taking them, so that they can still be thrown away.

use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::Conn;
use crate::error::Error;
use crate::wire::{split_frame, tag};

const MAX_AHEAD: usize = 256 * 1024;

pub enum Ahead {
    /// With the row of the statement that `end_with_own` added.
    Ended(Option<Bytes>),
    /// The machine has more to say than is read ahead.
    Full,
    /// With the machine's error, unless the connection was lost.
    Failed(Option<Error>),
}

impl Conn {
    pub fn poll_ahead(&mut self, cx: &mut Context<'_>) -> Poll<Ahead> {
        loop {
            let (mut rest, mut last_row) = (self.link.input(), None);
            while let Some((tag, body)) = split_frame(&mut rest) {
                match tag {
                    tag::DATA_ROW => last_row = Some(body).filter(|_| self.has_trailer),
                    tag::ERROR_RESPONSE => return Poll::Ready(Ahead::Failed(Some(Error::from_body(body)))),
                    tag::READY_FOR_QUERY => return Poll::Ready(Ahead::Ended(last_row.map(Bytes::copy_from_slice))),
                    _ => {}
                }
            }
            if self.link.unread() > MAX_AHEAD {
                return Poll::Ready(Ahead::Full);
            }
            let is_lost = self.is_broken() || matches!(self.link.poll_flush(cx), Poll::Ready(Err(_)));
            if is_lost || ready!(self.link.poll_fill(cx)).is_err() {
                return Poll::Ready(Ahead::Failed(None));
            }
        }
    }
}
