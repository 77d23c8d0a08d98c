//! Sending rows to a `COPY ... FROM STDIN`, no faster than its server takes them.

use std::future::poll_fn;

use bytes::BytesMut;

use super::Checksum;
use crate::backend::Conn;
use crate::error::Result;
use crate::wire::{put_body, tag};

pub const CHUNK: usize = 64 * 1024;

pub struct CopyIn<'a> {
    target: &'a mut Conn,
    chunk: BytesMut,
    chunk_size: usize,
    /// Of the rows so far.
    pub checksum: Checksum,
}

impl<'a> CopyIn<'a> {
    /// `sql` may have other statements around its COPY.
    pub async fn start(target: &'a mut Conn, sql: &str, chunk_size: usize) -> Result<Self> {
        target.query(sql.as_bytes());
        while poll_fn(|cx| target.poll_reply(cx)).await?.tag != tag::COPY_IN_RESPONSE {}
        Ok(Self { target, chunk: BytesMut::new(), chunk_size, checksum: Checksum::default() })
    }

    /// Gives whether the chunk is full, and should be flushed.
    pub fn add(&mut self, row: &[u8]) -> bool {
        self.checksum.add(row);
        self.chunk.extend_from_slice(row);
        self.chunk.len() >= self.chunk_size
    }

    /// Fills the chunk from a `COPY ... TO STDOUT`, or takes the rest of its rows.
    pub async fn fill_from(&mut self, source: &mut Conn) -> Result<()> {
        while source.next_copy_row().await?.is_some_and(|row| !self.add(&row)) {}
        Ok(())
    }

    /// Gives the number of bytes that it sent.
    pub async fn flush(&mut self) -> Result<usize> {
        let length = self.chunk.len();
        put_body(&mut self.target.link.output, tag::COPY_DATA, &self.chunk);
        self.chunk.clear();
        self.target.send_copy_data().await.map(|()| length)
    }

    pub async fn finish(mut self) -> Result<Checksum> {
        self.flush().await?;
        self.target.end_copy(true);
        self.target.finish().await.map(|_| self.checksum)
    }
}
