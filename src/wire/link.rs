//! A buffered stream of frames.

use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::tag;
use crate::error::{Error, Result, code};

const HEADER: usize = 5;
const SMALLEST_READ: usize = 4096;
/// Room for a usual reply or request, so that writing one allocates once.
const SMALLEST_WRITE: usize = 256;
const LARGEST_READ: usize = 64 * 1024;

#[derive(Clone, Debug)]
pub struct Frame {
    pub tag: u8,
    pub body: Bytes,
}

/// Appends one frame, whose length is filled in after its body is written.
pub fn put_frame(out: &mut BytesMut, tag: u8, body: impl FnOnce(&mut BytesMut)) {
    if out.capacity() == 0 {
        out.reserve(SMALLEST_WRITE);
    }
    out.extend_from_slice(&[tag, 0, 0, 0, 0]);
    let start = out.len() - 4;
    body(out);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

pub fn put_body(out: &mut BytesMut, tag: u8, body: &[u8]) {
    if out.capacity() == 0 {
        out.reserve(SMALLEST_WRITE);
    }
    let [a, b, c, d] = (body.len() as u32 + 4).to_be_bytes();
    out.extend_from_slice(&[tag, a, b, c, d]);
    if !body.is_empty() {
        out.extend_from_slice(body);
    }
}

/// Takes the tag and body of a whole frame off the front.
pub fn split_frame<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (tag, length) = header(bytes)?;
    let body = bytes.get(HEADER..length)?;
    *bytes = &bytes[length..];
    Some((tag, body))
}

/// The tag and whole length of the frame that starts `bytes`.
fn header(bytes: &[u8]) -> Option<(u8, usize)> {
    let &[tag, a, b, c, d] = bytes.first_chunk::<HEADER>()?;
    Some((tag, u32::from_be_bytes([a, b, c, d]) as usize + 1))
}

pub struct Link<S> {
    io: S,
    input: BytesMut,
    pub output: BytesMut,
    max_frame: usize,
    /// Grows while reads are long, so that busy links read in bulk.
    read_size: usize,
    /// The most that either buffer has held since it was last released.
    peak: usize,
    /// TLS may still hold bytes that were written.
    unflushed: bool,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Link<S> {
    pub fn new(io: S, already_read: &[u8], max_frame: usize) -> Self {
        let (input, output) = (BytesMut::from(already_read), BytesMut::new());
        Self { io, input, output, max_frame, read_size: SMALLEST_READ, peak: 0, unflushed: false }
    }

    pub fn has_frame(&self) -> bool {
        header(&self.input).is_some_and(|(_, length)| length <= self.input.len())
    }

    /// The next frame's tag, as soon as its first byte is here.
    pub fn next_tag(&self) -> Option<u8> {
        self.input.first().copied()
    }

    pub fn unread(&self) -> usize {
        self.input.len()
    }

    pub fn input(&self) -> &[u8] {
        &self.input
    }

    /// The first `length` bytes of the input, which are whole frames.
    pub fn take_frames(&mut self, length: usize) -> Bytes {
        self.input.split_to(length).freeze()
    }

    pub fn skip_frames(&mut self, length: usize) {
        self.input.advance(length);
    }

    /// The next frame, if all of it has arrived.
    pub fn take(&mut self) -> Result<Option<Frame>> {
        let Some((tag, length)) = header(&self.input) else { return Ok(None) };
        if length < HEADER || length > i32::MAX as usize {
            return Err(Error::protocol("invalid message length"));
        }
        if length - HEADER > self.max_frame {
            let message = format!("a message of {length} bytes is over the limit of {}", self.max_frame);
            return Err(Error::new(code::LIMIT_EXCEEDED, message)
                .hint("Send less at a time, or raise limits.max_message_size."));
        }
        if self.input.len() < length {
            return Ok(None);
        }
        self.input.advance(HEADER);
        let body = if length == HEADER { Bytes::new() } else { self.input.split_to(length - HEADER).freeze() };
        Ok(Some(Frame { tag, body }))
    }

    /// Moves the whole DataRows at the front into `out` in one copy, and gives their number.
    pub fn move_rows(&mut self, out: &mut BytesMut) -> u64 {
        let (mut end, mut rows) = (0, 0);
        while let Some((tag::DATA_ROW, length)) = header(&self.input[end..])
            && (HEADER..=self.input.len() - end).contains(&length)
        {
            (end, rows) = (end + length, rows + 1);
        }
        out.put_slice(&self.input[..end]);
        self.input.advance(end);
        rows
    }

    /// Reads once. The end of the stream is an error.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let read = if self.read_size == SMALLEST_READ {
            // By way of the stack, so that waiting takes no memory and a message no more than its size.
            let mut scratch = [MaybeUninit::uninit(); SMALLEST_READ];
            let mut scratch = ReadBuf::uninit(&mut scratch);
            ready!(Pin::new(&mut self.io).poll_read(cx, &mut scratch))?;
            self.input.put_slice(scratch.filled());
            scratch.filled().len()
        } else {
            if self.input.capacity() - self.input.len() < self.read_size / 2 {
                self.input.reserve(self.read_size);
            }
            ready!(tokio_util::io::poll_read_buf(Pin::new(&mut self.io), cx, &mut self.input))?
        };
        if read == 0 {
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")));
        }
        if read >= self.read_size / 2 {
            self.read_size = (self.read_size * 2).min(LARGEST_READ);
        }
        self.peak = self.peak.max(self.input.len());
        Poll::Ready(Ok(()))
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.peak = self.peak.max(self.output.len());
        while !self.output.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.output))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.output.advance(written),
            }
            self.unflushed = true;
        }
        if self.unflushed {
            ready!(Pin::new(&mut self.io).poll_flush(cx))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    /// Frees buffers that grew past `keep` bytes and are now empty.
    pub fn shrink(&mut self, keep: usize) {
        if self.peak > keep && self.input.is_empty() && self.output.is_empty() {
            (self.input, self.output) = (BytesMut::new(), BytesMut::new());
            (self.read_size, self.peak) = (SMALLEST_READ, 0);
        }
    }
}
