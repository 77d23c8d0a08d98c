//! Stopping a debug build at the points that `src/pause.rs` offers.

use std::fs;

use super::{Scratch, wait_until};

/// Every [`super::Proxy`] has its own. Give [`Pauses::env`] to any other process that should obey one.
pub struct Pauses(Scratch);

impl Pauses {
    pub fn create() -> Self {
        Self(Scratch::create())
    }

    pub fn env(&self) -> (&'static str, &str) {
        ("KEYWAY_PAUSE_DIR", self.0.path().to_str().unwrap())
    }

    /// Whatever reaches the point from now on waits there.
    pub fn arm(&self, point: &str) {
        let _ = fs::remove_file(self.0.path().join(format!("{point}.reached")));
        self.0.write(point, "");
    }

    pub fn is_reached(&self, point: &str) -> bool {
        self.0.path().join(format!("{point}.reached")).exists()
    }

    pub async fn reached(&self, point: &str) {
        wait_until(&format!("{point} is reached"), async || self.is_reached(point)).await;
    }

    pub fn release(&self, point: &str) {
        fs::remove_file(self.0.path().join(point)).unwrap_or_else(|cause| panic!("{point} was not armed: {cause}"));
    }

    pub fn switch_off(&self, mechanism: &str) {
        self.0.write(&format!("no-{mechanism}"), "");
    }

    pub fn switch_on(&self, mechanism: &str) {
        self.release(&format!("no-{mechanism}"));
    }
}
