//! Points at which a test can stop a debug build. A release build has none.
//!
//! `KEYWAY_PAUSE_DIR` names a folder. While it holds a file named after a point, whatever reaches that
//! point creates `<point>.reached` and waits.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

static FOLDER: LazyLock<Option<PathBuf>> = LazyLock::new(|| std::env::var_os("KEYWAY_PAUSE_DIR").map(PathBuf::from));

fn file(name: &str) -> Option<PathBuf> {
    if cfg!(debug_assertions) { FOLDER.as_ref().map(|folder| folder.join(name)) } else { None }
}

pub async fn at(point: &str) {
    let Some(path) = file(point).filter(|path| path.exists()) else { return };
    let _ = std::fs::write(path.with_extension("reached"), "");
    while path.exists() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Whether the folder holds `no-<mechanism>`, with which a test shows that it would notice the lack, or keeps
/// clear of a rule that depends on timing.
pub fn is_off(mechanism: &str) -> bool {
    cfg!(debug_assertions) && file(&format!("no-{mechanism}")).is_some_and(|path| path.exists())
}
