//! Sequence values, and what a session remembers of them.
