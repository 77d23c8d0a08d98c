//! `keyway verify`.
