//! Statement and idle timeouts.
