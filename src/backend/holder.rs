//! Which client each backend is serving, for other threads to see.

use std::collections::HashMap;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub struct Holder {
    /// Its pid, and its start in microseconds.
    backend: (i32, i64),
    /// Zero while it is in its pool.
    client: AtomicI32,
    /// The last client whose transaction may have notified on it, or zero.
    pub(super) notifier: AtomicI32,
}

impl Holder {
    pub fn set(&self, client: i32) {
        self.client.store(client, Ordering::Relaxed);
    }
}

/// One machine's.
#[derive(Default)]
pub struct Holders(Mutex<Vec<Weak<Holder>>>);

impl Holders {
    pub(super) fn add(&self, pid: i32, started: i64) -> Arc<Holder> {
        let (holder, mut all) = (
            Arc::new(Holder { backend: (pid, started), client: AtomicI32::new(0), notifier: AtomicI32::new(0) }),
            self.0.lock(),
        );
        all.retain(|own| own.strong_count() > 0);
        all.push(Arc::downgrade(&holder));
        holder
    }

    /// The pid that a backend's notification is shown with.
    pub fn notifier_of(&self, pid: i32) -> i32 {
        let holder = self.0.lock().iter().filter_map(Weak::upgrade).find(|own| own.backend.0 == pid);
        holder.map(|own| own.notifier.load(Ordering::Relaxed)).filter(|client| *client != 0).unwrap_or(pid)
    }

    pub fn list_into(&self, by_client: &mut HashMap<i32, Vec<(i32, i64)>>) {
        for holder in self.0.lock().iter().filter_map(Weak::upgrade) {
            by_client.entry(holder.client.load(Ordering::Relaxed)).or_default().push(holder.backend);
        }
    }
}
