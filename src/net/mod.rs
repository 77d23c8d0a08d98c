//! TCP sockets whose small writes a worker thread sends together.
//!
//! Most of a keyed query's cost is in the kernel, and much of that in waking the peer of each write and
//! giving way to it. So a write only joins its thread's `batch`, which goes out in one system call once
//! every task that was ready has had its turn. To the writer that is a longer kernel buffer: what was
//! accepted is sent in order, even after the socket is dropped, and a failure shows on the reading side.

mod batch;
#[cfg_attr(not(target_os = "linux"), path = "no_ring.rs")]
mod ring;
mod spin;
pub mod tls;

use std::io;
use std::net::Shutdown;
use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

pub use batch::{has_unsent, let_others_run, start_batching};
use futures::task::AtomicWaker;
use socket2::{SockRef, TcpKeepalive};
pub use spin::start_busy_polling;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

/// In one batch.
const MAX_WRITES: usize = 128;

pub struct Socket {
    reader: OwnedReadHalf,
    writer: Arc<Writer>,
}

struct Writer {
    half: OwnedWriteHalf,
    /// Bytes that were accepted have yet to reach the kernel, and no later ones may pass them.
    is_behind: AtomicBool,
    caught_up: AtomicWaker,
}

#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    /// Each with the part of `bytes` that is still to be sent.
    writes: Vec<(Arc<Writer>, Range<usize>)>,
}

/// Ends a connection from any thread.
pub struct Cutter(Weak<Writer>);

/// Sends small writes at once, and notices a peer that vanished without closing.
pub fn tune(tcp: &TcpStream) -> io::Result<()> {
    tcp.set_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5));
    SockRef::from(tcp).set_tcp_keepalive(&probes.with_retries(3))
}

impl Socket {
    pub fn new(tcp: TcpStream) -> Self {
        let (reader, half) = tcp.into_split();
        let writer = Writer { half, is_behind: AtomicBool::new(false), caught_up: AtomicWaker::new() };
        Self { reader, writer: Arc::new(writer) }
    }

    pub fn cutter(&self) -> Cutter {
        Cutter(Arc::downgrade(&self.writer))
    }
}

impl Cutter {
    pub fn is_open(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// Whoever waits on the connection finds it closed, and what it has yet to send is dropped.
    pub fn cut(&self) {
        self.0.upgrade().inspect(|writer| writer.cut());
    }
}

impl Writer {
    fn cut(&self) {
        let socket = SockRef::from(self.half.as_ref());
        let _ = (socket.set_linger(Some(Duration::ZERO)), socket.shutdown(Shutdown::Both));
    }

    fn poll_caught_up(&self, cx: &Context<'_>) -> Poll<()> {
        if self.is_behind.load(Ordering::Acquire) {
            self.caught_up.register(cx.waker());
        }
        if self.is_behind.load(Ordering::Acquire) { Poll::Pending } else { Poll::Ready(()) }
    }

    fn catch_up(&self) {
        self.is_behind.store(false, Ordering::Release);
        self.caught_up.wake();
    }

    fn poll_send(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.half.as_ref().poll_write_ready(cx))?;
            match self.half.try_write(bytes) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome),
            }
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.writer.poll_caught_up(cx));
        spin::note_write();
        if batch::add(&self.writer, bytes) { Poll::Ready(Ok(bytes.len())) } else { self.writer.poll_send(cx, bytes) }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.writer.poll_caught_up(cx));
        Poll::Ready(SockRef::from(self.writer.half.as_ref()).shutdown(Shutdown::Write))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;
    use tokio::task::{LocalSet, spawn_local, yield_now};

    use super::*;

    async fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (near, listener.accept().await.unwrap().0)
    }

    /// The buffers are so small that most batches are sent only in part.
    #[tokio::test]
    async fn every_byte_arrives_in_order_though_the_buffers_fill_and_the_socket_is_dropped() {
        let stream = async |seed: usize| {
            let (near, mut far) = pair().await;
            tune(&near).unwrap();
            SockRef::from(&near).set_send_buffer_size(1).unwrap();
            let sent: Vec<u8> = (0..600_000).map(|at| ((at + seed) % 251) as u8).collect();
            let (mut socket, bytes) = (Socket::new(near), sent.clone());
            spawn_local(async move {
                let mut rest = &bytes[..];
                for size in [1, 90, 3000, 4000, 20_000].into_iter().cycle().skip(seed) {
                    let Some(piece) = rest.split_off(..size.min(rest.len())).filter(|own| !own.is_empty()) else {
                        break;
                    };
                    socket.write_all(piece).await.unwrap();
                }
            });
            for _ in 0..200 {
                yield_now().await;
            }
            let mut received = Vec::new();
            far.read_to_end(&mut received).await.unwrap();
            assert!(received == sent, "{} of {} bytes arrived", received.len(), sent.len());
        };
        let streams = async {
            // Where there is no ring, this covers the plain writes.
            let _ = start_batching();
            futures::future::join_all((0..5).map(stream)).await;
        };
        LocalSet::new().run_until(streams).await;
    }

    #[tokio::test]
    async fn a_cut_wakes_the_reader() {
        let (near, _far) = pair().await;
        let mut socket = Socket::new(near);
        let cutter = socket.cutter();
        let (read, ()) = tokio::join!(socket.read_u8(), async { cutter.cut() });
        assert!(read.is_err() && socket.write_all(b"x").await.is_err());
        drop(socket);
        assert!(!cutter.is_open());
    }
}
