//! Polling for a reply instead of sleeping. It saves the time that waking takes, and costs CPU meanwhile.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::sync::Notify;
use tokio::task::{spawn_local, yield_now};

/// How long the thread stays awake after a write.
const WINDOW: Duration = Duration::from_micros(200);

thread_local! {
    static WRITES: OnceCell<Rc<Notify>> = const { OnceCell::new() };
}

pub(super) fn note_write() {
    WRITES.with(|writes| writes.get().map(|writes| writes.notify_one()));
}

/// For a thread with a local runtime.
pub fn start_busy_polling() {
    let writes = WRITES.with(|writes| Rc::clone(writes.get_or_init(Rc::default)));
    spawn_local(async move {
        loop {
            writes.notified().await;
            let mut written_at = Instant::now();
            while written_at.elapsed() < WINDOW {
                // The runtime looks at its sockets before it comes back here.
                yield_now().await;
                match writes.notified().now_or_never() {
                    Some(()) => written_at = Instant::now(),
                    // Whoever is to reply may be waiting for this very core.
                    None => std::thread::yield_now(),
                }
            }
        }
    });
}
