//! From SQL text to a tree with every name resolved, and back.
//!
//! `lex` and `shape` serve the keyed path, which parses nothing. On a cache miss, `command` sorts
//! out utility statements by their tokens. Queries and writes go through `parse`, which hides from
//! sqlparser what it can't read or print, and `bind`, which gives a `tree`. `print` turns a
//! rewritten tree into SQL again.

pub mod bind;
pub mod clocks;
pub mod columns;
pub mod command;
pub mod constant;
pub mod copy;
pub mod extent;
pub mod from;
mod hide;
pub mod introspect;
pub mod lex;
pub mod lift;
pub mod lists;
mod modes;
pub mod monitor;
pub mod names;
mod parse;
pub mod print;
pub mod program;
pub mod quote;
pub mod redact;
pub mod relative;
pub mod session;
pub mod shape;
pub mod text;
pub mod tree;
pub mod walk;
