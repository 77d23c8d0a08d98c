//! One statement while it runs.

pub mod draws;
pub mod members;
pub mod output;
pub mod view;
pub mod watch;
