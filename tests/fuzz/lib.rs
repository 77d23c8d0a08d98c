//! Keyway keeps these modules private, so they are compiled again here.

#[path = "../../src"]
mod layers {
    pub mod error;
    pub mod sql {
        pub mod lex;
        pub mod redact;
        pub mod shape;
    }
    pub mod wire;
}

pub use layers::*;
