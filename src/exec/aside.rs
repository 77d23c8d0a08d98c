//! Planning a long statement on a thread of its own, so that the serving thread's other clients don't wait for it.

use std::thread;

use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};

use crate::error::{Error, Result};
use crate::pause;

/// Planning recurses as deep as a statement nests. Only the pages that it touches take memory.
pub const PLANNING_STACK: usize = 512 << 20;
/// This many bytes are planned in a few milliseconds at most.
pub const LONG_STATEMENT: usize = 16 << 10;

static THREADS: Semaphore = Semaphore::const_new(8);

/// `work` costs about as much as planning so many bytes. If its client stops waiting, it still runs to its end.
pub async fn aside<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    if bytes <= LONG_STATEMENT {
        return work();
    }
    let (permit, runtime, (done, outcome)) = (THREADS.acquire().await, Handle::current(), oneshot::channel());
    let started = thread::Builder::new().name("planner".to_owned()).stack_size(PLANNING_STACK).spawn(move || {
        runtime.block_on(pause::at("planning-aside"));
        drop((done.send(work()), permit));
    });
    started.map_err(|cause| Error::internal(format!("cannot start a thread to plan a long statement: {cause}")))?;
    outcome.await.map_err(|_| Error::internal("planning a long statement failed"))?
}
