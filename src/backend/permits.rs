//! Who may hold a connection while it waits for another.
//!
//! A permit for all machines counts against every pool, and one for a single machine against that pool alone.
//! No pool has more of the two kinds together than it has connections, so whoever has a permit gets its
//! connection without waiting for another transaction's. Those with a permit for all machines never need
//! a second, so they finish, and nobody waits in a ring.

use std::cell::Cell;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub enum Permit {
    AllMachines(OwnedSemaphorePermit),
    OneMachine(OwnedSemaphorePermit),
}

/// The permits of one kind, given out in order of arrival.
pub(super) struct Permits {
    free: Arc<Semaphore>,
    pub waiting: Cell<u32>,
}

impl Permits {
    pub fn new(count: u32) -> Self {
        Self { free: Arc::new(Semaphore::new(count as usize)), waiting: Cell::new(0) }
    }

    pub fn at_once(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.free).try_acquire_owned().ok()
    }

    /// How many are free, less how many are waited for.
    pub fn room(&self) -> i64 {
        self.free.available_permits() as i64 - i64::from(self.waiting.get())
    }

    pub async fn next(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.free).acquire_owned().await.ok()
    }
}

/// How many of a pool's connections go with permits for its machine alone. One always stays for the other kind.
pub(super) fn set_aside(size: u32, share: f64) -> u32 {
    // In binary, 29% of 100 is just under 29.
    ((f64::from(size) * share + 1e-6) as u32).min(size.saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use super::set_aside;

    #[test]
    fn a_share_rounds_down_and_leaves_one_connection() {
        let cases = [(50, 0.0, 0), (50, 0.75, 37), (100, 0.29, 29), (3, 0.25, 0), (8, 1.0, 7), (1, 1.0, 0)];
        for (size, share, expected) in cases {
            assert_eq!(set_aside(size, share), expected, "{share} of {size}");
        }
    }
}
