//! Keeping the steps that few statements take out of the way of the rest.

use futures::future::LocalBoxFuture;

/// Starts a step on the heap, and out of line. With `Box::pin` in its place, the caller's stack frame would have
/// room for the step's whole state and its code would hold the step's, so that every poll touched more pages.
#[cold]
#[inline(never)]
pub fn cold<'a, F: Future + 'a>(start: impl FnOnce() -> F) -> LocalBoxFuture<'a, F::Output> {
    Box::pin(start())
}
