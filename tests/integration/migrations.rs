//! Schema changes as migration tools make them.
