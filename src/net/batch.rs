//! The writes that this thread has accepted, and the task that sends them.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::task::spawn_local;

use super::Writer;

/// A longer write gains less from company than it loses by being copied.
const MAX_WRITE: usize = 4096;
pub(super) const MAX_WRITES: usize = 128;
/// How long the rest of a write is kept for a peer that doesn't read, once its socket has been dropped.
const LINGER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Batch {
    pub bytes: Vec<u8>,
    /// Each with the part of `bytes` that is still to be sent.
    pub writes: Vec<(Arc<Writer>, Range<usize>)>,
}

thread_local! {
    /// With the task that sends it. Absent on a thread that doesn't batch.
    static BATCH: RefCell<Option<(Batch, Waker)>> = const { RefCell::new(None) };
    static UNFINISHED: Cell<usize> = const { Cell::new(0) };
}

/// Whether this thread has accepted bytes that the kernel has had no room for.
pub fn has_unsent() -> bool {
    UNFINISHED.get() > 0
}

/// False if the caller must send the bytes itself.
pub(super) fn add(writer: &Arc<Writer>, bytes: &[u8]) -> bool {
    BATCH.with_borrow_mut(|own| {
        let has_room = |(batch, _): &&mut (Batch, Waker)| batch.writes.len() < MAX_WRITES && bytes.len() <= MAX_WRITE;
        let Some((batch, sender)) = own.as_mut().filter(has_room) else { return false };
        if batch.writes.is_empty() {
            // It joins the back of the queue, behind the tasks that may have more to add.
            sender.wake_by_ref();
        }
        writer.is_behind.store(true, Ordering::Release);
        batch.writes.push((Arc::clone(writer), batch.bytes.len()..batch.bytes.len() + bytes.len()));
        batch.bytes.extend_from_slice(bytes);
        true
    })
}

/// For a thread with a local runtime. After an error its sockets make one system call for each write.
#[cfg(target_os = "linux")]
pub fn start_batching() -> io::Result<()> {
    let mut ring = super::ring::Ring::new()?;
    spawn_local(poll_fn(move |cx| {
        BATCH.with_borrow_mut(|own| {
            let (batch, _) = own.get_or_insert_with(|| (Batch::default(), cx.waker().clone()));
            let sent = match &mut batch.writes[..] {
                [(writer, rest)] => {
                    rest.start += writer.half.try_write(&batch.bytes).unwrap_or(0);
                    Ok(())
                }
                _ => ring.send(batch),
            };
            batch.settle();
            let Err(cause) = sent else { return Poll::Pending };
            tracing::warn!("io_uring has failed, and is no longer used: {cause}");
            *own = None;
            Poll::Ready(())
        })
    }));
    Ok(())
}

#[cfg(not(target_os = "linux"))]
pub fn start_batching() -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

impl Batch {
    fn settle(&mut self) {
        for (writer, rest) in self.writes.drain(..) {
            match rest.is_empty() {
                true => writer.catch_up(),
                false => drop(spawn_local(finish(writer, self.bytes[rest].to_vec()))),
            }
        }
        self.bytes.clear();
    }
}

/// Sends what the kernel had no room for. If that fails, nothing may follow the gap.
async fn finish(writer: Arc<Writer>, bytes: Vec<u8>) {
    UNFINISHED.set(UNFINISHED.get() + 1);
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        match tokio::time::timeout(LINGER, poll_fn(|cx| writer.poll_send(cx, rest))).await {
            Ok(Ok(sent)) => rest = &rest[sent..],
            Err(_) if Arc::strong_count(&writer) > 1 => {}
            _ => {
                writer.cut();
                break;
            }
        }
    }
    UNFINISHED.set(UNFINISHED.get() - 1);
    writer.catch_up();
}
