//! The last release, built from the repository's history.

use std::path::{Path, PathBuf};
use std::process::Command;

const COMMIT: &str = "9d136ff";

/// It shares this build's folder, so that only Keyway itself is compiled. With its own version and name it
/// overwrites nothing there.
const BUILD: &str = r#"
    mkdir -p "$SOURCE" && git archive -o "$SOURCE.tar" "$COMMIT" && cd "$SOURCE" && tar -xf "$SOURCE.tar" &&
    awk '/^version = / && !done { sub(/"$/, "-released\""); done = 1 } 1' Cargo.toml > manifest &&
    printf '[[bin]]\nname = "keyway-released"\npath = "src/main.rs"\n' | cat manifest - > Cargo.toml &&
    "$CARGO" build --bin keyway-released --profile "$PROFILE" --target-dir "$TARGET"
"#;

/// `KEYWAY_RELEASED` names a build that is at hand.
pub fn released() -> PathBuf {
    if let Some(program) = std::env::var_os("KEYWAY_RELEASED") {
        return program.into();
    }
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let mut build = Command::new("sh");
    build.args(["-c", BUILD]).current_dir(env!("CARGO_MANIFEST_DIR")).env("SOURCE", scratch.join(COMMIT));
    build.env("COMMIT", COMMIT).env("CARGO", env!("CARGO")).env("TARGET", scratch.parent().unwrap());
    let output = build.env("PROFILE", if cfg!(debug_assertions) { "dev" } else { "release" }).output().unwrap();
    assert!(output.status.success(), "cannot build commit {COMMIT}: {}", String::from_utf8_lossy(&output.stderr));
    super::current().with_file_name("keyway-released")
}
