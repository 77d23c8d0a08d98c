//! Carrying rows from one server to another, no faster than that takes them.

use std::future::poll_fn;
use std::pin::pin;

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};

use super::Checksum;
use crate::backend::Conn;
use crate::error::Result;
use crate::wire::{put_body, tag};

pub const CHUNK: usize = 64 * 1024;

/// Hands the rows to `write` in chunks of about `chunk_size` bytes, each with its size.
pub async fn pump<R: AsRef<[u8]>>(
    rows: impl Stream<Item = Result<R>>,
    chunk_size: usize,
    mut write: impl AsyncFnMut(&[R], usize) -> Result<()>,
) -> Result<Checksum> {
    let (mut rows, mut checksum) = (pin!(rows), Checksum::default());
    let (mut chunk, mut bytes) = (Vec::new(), 0);
    while let Some(row) = rows.try_next().await? {
        checksum.add(row.as_ref());
        bytes += row.as_ref().len();
        chunk.push(row);
        if bytes >= chunk_size {
            write(&chunk, std::mem::take(&mut bytes)).await?;
            chunk.clear();
        }
    }
    if !chunk.is_empty() {
        write(&chunk, bytes).await?;
    }
    Ok(checksum)
}

/// The rows of a `COPY ... TO STDOUT`.
pub fn copy_out<'a>(source: &'a mut Conn, sql: &str) -> impl Stream<Item = Result<Bytes>> + use<'a> {
    source.query(sql.as_bytes());
    stream::try_unfold(source, |source| async { Ok(source.next_copy_row().await?.map(|row| (row, source))) })
}

/// Feeds a `COPY ... FROM STDIN`, which `sql` may have other statements around. `sent` is told each chunk's rows and bytes.
pub async fn copy_in(
    target: &mut Conn,
    sql: &str,
    rows: impl Stream<Item = Result<Bytes>>,
    chunk_size: usize,
    mut sent: impl AsyncFnMut(usize, usize),
) -> Result<Checksum> {
    target.query(sql.as_bytes());
    while poll_fn(|cx| target.poll_reply(cx)).await?.tag != tag::COPY_IN_RESPONSE {}
    let write = async |chunk: &[Bytes], bytes| {
        put_body(&mut target.link.output, tag::COPY_DATA, &chunk.concat());
        target.send_copy_data().await?;
        sent(chunk.len(), bytes).await;
        Ok(())
    };
    let checksum = pump(rows, chunk_size, write).await?;
    target.end_copy(true);
    target.finish().await.map(|_| checksum)
}
