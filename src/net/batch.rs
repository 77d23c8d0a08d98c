//! The writes that this thread has accepted, and the task that sends them.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::task::spawn_local;

use super::ring::Ring;
use super::{Batch, MAX_WRITES, Writer};

/// A longer write gains less from company than it loses by being copied.
const MAX_WRITE: usize = 4096;
/// How long the rest of a write is kept for a peer that doesn't read, once its socket has been dropped.
const LINGER: Duration = Duration::from_secs(30);

struct Batcher {
    batch: Batch,
    ring: Ring,
    /// Sends the batch when its turn comes.
    task: Waker,
}

thread_local! {
    /// Absent on a thread that doesn't batch.
    static BATCHER: RefCell<Option<Batcher>> = const { RefCell::new(None) };
    static UNFINISHED: Cell<usize> = const { Cell::new(0) };
}

/// Whether this thread has accepted bytes that the kernel has had no room for.
pub fn has_unsent() -> bool {
    UNFINISHED.get() > 0
}

/// False if the caller must send the bytes itself.
pub(super) fn add(writer: &Arc<Writer>, bytes: &[u8]) -> bool {
    BATCHER.with_borrow_mut(|own| {
        if own.as_ref().is_some_and(|own| own.batch.writes.len() == MAX_WRITES) {
            send(own);
        }
        let Some(Batcher { batch, task, .. }) = own.as_mut().filter(|_| bytes.len() <= MAX_WRITE) else { return false };
        if batch.writes.is_empty() {
            // It joins the back of the queue, behind the tasks that may have more to add.
            task.wake_by_ref();
        }
        writer.is_behind.store(true, Ordering::Release);
        batch.writes.push((Arc::clone(writer), batch.bytes.len()..batch.bytes.len() + bytes.len()));
        batch.bytes.extend_from_slice(bytes);
        true
    })
}

/// For a thread with a local runtime. After an error its sockets make one system call for each write.
pub fn start_batching() -> io::Result<()> {
    let ring = Ring::new()?;
    spawn_local(async {
        let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        BATCHER.set(Some(Batcher { batch: Batch::default(), ring, task }));
        loop {
            // Until `add` wakes it.
            futures::pending!();
            // The tasks that the first ones have woken get their turn too.
            let_others_run().await;
            BATCHER.with_borrow_mut(send);
        }
    });
    Ok(())
}

/// Goes to the back of the queue of ready tasks. `yield_now` makes no promise of that order.
pub fn let_others_run() -> impl Future<Output = ()> {
    let mut has_waited = false;
    poll_fn(move |cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}

fn send(batcher: &mut Option<Batcher>) {
    let Some(Batcher { batch, ring, .. }) = batcher else { return };
    let sent = match &mut batch.writes[..] {
        [(writer, rest)] => {
            rest.start += writer.half.try_write(&batch.bytes).unwrap_or(0);
            Ok(())
        }
        _ => ring.send(batch),
    };
    batch.settle();
    if let Err(cause) = sent {
        tracing::warn!("io_uring has failed, and is no longer used: {cause}");
        *batcher = None;
    }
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
