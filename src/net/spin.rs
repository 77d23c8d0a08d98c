//! Polling for a reply instead of sleeping. It saves the time that waking takes, and costs CPU meanwhile.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use tokio::task::{spawn_local, yield_now};

/// How long the thread stays awake after a write.
const WINDOW: Duration = Duration::from_micros(200);

thread_local! {
    static HAS_WRITTEN: Cell<bool> = const { Cell::new(false) };
    static POLLER: Cell<Option<Waker>> = const { Cell::new(None) };
}

pub(super) fn note_write() {
    HAS_WRITTEN.set(true);
    POLLER.take().into_iter().for_each(Waker::wake);
}

async fn next_write() {
    poll_fn(|cx| {
        if HAS_WRITTEN.take() {
            return Poll::Ready(());
        }
        POLLER.set(Some(cx.waker().clone()));
        Poll::Pending
    })
    .await;
}

/// For a thread with a local runtime.
pub fn start_busy_polling() {
    spawn_local(async {
        loop {
            next_write().await;
            let mut written_at = Instant::now();
            while written_at.elapsed() < WINDOW {
                // The runtime looks at its sockets before it comes back here.
                yield_now().await;
                if HAS_WRITTEN.take() {
                    written_at = Instant::now();
                } else {
                    // Whoever is to reply may be waiting for this very core.
                    std::thread::yield_now();
                }
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A thread that polls never parks.
    #[tokio::test]
    async fn a_polling_thread_sleeps_once_its_writes_have_stopped() {
        let parks = || tokio::runtime::Handle::current().metrics().worker_park_count(0);
        let polling = async {
            start_busy_polling();
            for _ in 0..3 {
                yield_now().await;
                note_write();
                let (before, start) = (parks(), Instant::now());
                while parks() == before {
                    assert!(start.elapsed() < Duration::from_secs(60));
                    tokio::time::sleep(10 * WINDOW).await;
                }
            }
        };
        tokio::task::LocalSet::new().run_until(polling).await;
    }
}
