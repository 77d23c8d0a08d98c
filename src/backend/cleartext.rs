//! Keeping tokio-postgres from answering a request for a password in clear, which it has no setting for.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, Join, ReadBuf, ReadHalf, WriteHalf};

use super::{Dialer, Stream};
use crate::config::SslMode;

const REQUEST: &[u8] = b"R\0\0\0\x08\0\0\0\x03";
pub(super) const REFUSAL: &str = "it asks for the password in clear, over a connection that doesn't prove who it is; \
    use scram-sha-256 in its pg_hba.conf, or sslmode=verify-full";

pub type Guarded = Join<GuardedReader, WriteHalf<Stream>>;

pub struct GuardedReader {
    stream: ReadHalf<Stream>,
    /// What has yet to come for the server's first message to be that request. Absent once it can't be.
    rest: Option<&'static [u8]>,
}

impl Dialer {
    pub(super) fn may_send_password(&self) -> bool {
        self.address.ssl_mode == SslMode::VerifyFull
    }

    pub fn guard(&self, stream: Stream) -> Guarded {
        let (stream, writer) = tokio::io::split(stream);
        tokio::io::join(GuardedReader { stream, rest: (!self.may_send_password()).then_some(REQUEST) }, writer)
    }
}

impl AsyncRead for GuardedReader {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let new = &buffer.filled()[start..];
        if self.rest.is_some_and(|rest| new.starts_with(rest)) {
            buffer.set_filled(start);
            return Poll::Ready(Err(io::Error::other(REFUSAL)));
        }
        self.rest = self.rest.and_then(|rest| rest.strip_prefix(new));
        Poll::Ready(Ok(()))
    }
}
