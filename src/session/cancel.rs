//! The sessions' pids, and the keys by which a cancel request finds one.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::exec::CancelSignal;

#[derive(Default)]
pub(super) struct Cancels(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// Each with the secret that goes with it.
    by_pid: HashMap<i32, (Box<[u8]>, Arc<CancelSignal>)>,
    latest: i32,
}

impl Cancels {
    /// Gives the next of these pids that is free.
    pub fn register(&self, pids: RangeInclusive<i32>, secret: &[u8], signal: &Arc<CancelSignal>) -> Option<i32> {
        let mut known = self.0.lock();
        let later = known.latest.saturating_add(1).max(*pids.start())..=*pids.end();
        known.latest = later.chain(pids).find(|pid| !known.by_pid.contains_key(pid))?;
        let pid = known.latest;
        known.by_pid.insert(pid, (secret.into(), Arc::clone(signal)));
        Some(pid)
    }

    pub fn forget(&self, pid: i32) {
        self.0.lock().by_pid.remove(&pid);
    }

    pub fn raise(&self, pid: i32, secret: &[u8]) {
        if let Some((_, signal)) = self.0.lock().by_pid.get(&pid).filter(|(own, _)| **own == *secret) {
            signal.raise();
        }
    }
}
