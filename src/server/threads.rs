//! Starting threads.

use std::thread::{self, JoinHandle};

use tokio::runtime::Builder;
use tracing::Span;

use crate::error::{Error, Result};

pub fn spawn(thread: thread::Builder, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread.spawn(work).map_err(|cause| Error::internal(format!("cannot start a thread: {cause}")))
}

/// Whatever `work` has spawned ends with it.
pub fn spawn_with_runtime(name: &'static str, work: impl AsyncFnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let span = Span::current();
    spawn(thread::Builder::new().name(name.to_owned()), move || {
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => span.in_scope(|| runtime.block_on(work())),
            Err(cause) => tracing::error!("cannot start the {name}: {cause}"),
        }
    })
}
