//! The bytes of rows that the proxy holds for statements.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::worker::Worker;
use crate::error::{Error, Result, code};

/// Taken from the shared count in lumps, so that a row costs no atomic operation.
const LUMP: usize = 64 * 1024;
/// What holding a row costs besides its bytes.
pub const ROW_OVERHEAD: usize = 40;

/// One statement's share, given back when it is dropped.
pub struct Budget {
    all: Arc<AtomicUsize>,
    used: usize,
    taken: usize,
    max_own: usize,
    max_all: usize,
}

impl Budget {
    pub fn new(worker: &Worker) -> Self {
        let limits = &worker.config().limits;
        let (max_own, max_all) = (limits.max_gather_size, limits.max_total_gather_size);
        Self { all: Arc::clone(&worker.database.gathered), used: 0, taken: 0, max_own, max_all }
    }

    /// `step` is counted from 0.
    pub fn spend(&mut self, bytes: usize, step: usize) -> Result<()> {
        let over = |whose: &str, limit: usize, setting: &str| {
            let message = format!(
                "step {} would bring the rows gathered for {whose} past {}",
                step + 1,
                bytesize::ByteSize(limit as u64)
            );
            let hint = format!(
                "EXPLAIN (ROUTE) shows the step. Filter earlier, join on the shard key, or raise limits.{setting}."
            );
            Err(Error::new(code::LIMIT_EXCEEDED, message).hint(hint))
        };
        self.used += bytes;
        if self.used > self.max_own {
            return over("this statement", self.max_own, "max_gather_size");
        }
        if self.used > self.taken {
            let more = (self.used - self.taken).max(LUMP.min(self.max_all / 64));
            self.taken += more;
            if self.all.fetch_add(more, Ordering::Relaxed) + more > self.max_all {
                return over("all statements", self.max_all, "max_total_gather_size");
            }
        }
        Ok(())
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn is_overspent(&self) -> bool {
        self.used > self.max_own
    }

    /// What is left of the statement's own limit.
    pub fn room(&self) -> usize {
        self.max_own.saturating_sub(self.used)
    }

    pub fn refund(&mut self, bytes: usize) {
        self.used = self.used.saturating_sub(bytes);
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.all.fetch_sub(self.taken, Ordering::Relaxed);
    }
}
