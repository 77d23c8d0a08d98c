//! The keys by which a cancel request finds its session.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::exec::CancelSignal;

/// What a client takes for its backend's pid, and the secret that goes with it.
pub(super) type CancelKey = (i32, Box<[u8]>);

#[derive(Default)]
pub(super) struct Cancels(Mutex<HashMap<CancelKey, Arc<CancelSignal>>>);

impl Cancels {
    pub fn register(&self, signal: &Arc<CancelSignal>, secret_length: usize) -> CancelKey {
        let mut sessions = self.0.lock();
        let secret = || rand::random_iter().take(secret_length).collect();
        let keys = std::iter::repeat_with(|| (rand::random_range(1..=i32::MAX), secret()));
        let key = keys.take(16).find(|key| !sessions.contains_key(key)).unwrap_or_default();
        sessions.insert(key.clone(), Arc::clone(signal));
        key
    }

    pub fn forget(&self, key: &CancelKey) {
        self.0.lock().remove(key);
    }

    pub fn raise(&self, pid: i32, secret: &[u8]) {
        if let Some(signal) = self.0.lock().get(&(pid, secret.into())) {
            signal.raise();
        }
    }
}
