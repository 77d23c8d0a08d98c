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
        let (holder, mut all) =
            (Arc::new(Holder { backend: (pid, started), client: AtomicI32::new(0) }), self.0.lock());
        all.retain(|own| own.strong_count() > 0);
        all.push(Arc::downgrade(&holder));
        holder
    }

    pub fn list_into(&self, by_client: &mut HashMap<i32, Vec<(i32, i64)>>) {
        for holder in self.0.lock().iter().filter_map(Weak::upgrade) {
            by_client.entry(holder.client.load(Ordering::Relaxed)).or_default().push(holder.backend);
        }
    }
}
