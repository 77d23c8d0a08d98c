//! Has the linker put the functions of a keyed query side by side.
//! Spread over a hundred pages, they cost 2 to 4% more CPU.

use std::env;

const SCRIPT: &str = "benches/layout/hot.ld";

fn main() {
    println!("cargo::rerun-if-changed={SCRIPT}");
    let setting = |name: &str| env::var(name).unwrap_or_default();
    // Rust brings its own linker for this target. Another one might not read the script.
    let has_usual_linker = setting("TARGET") == "x86_64-unknown-linux-gnu"
        && setting("RUSTC_LINKER").is_empty()
        && !setting("CARGO_ENCODED_RUSTFLAGS").contains("link");
    if has_usual_linker && setting("PROFILE") == "release" {
        println!("cargo::rustc-link-arg-bins=-T{}/{SCRIPT}", setting("CARGO_MANIFEST_DIR"));
    }
}
