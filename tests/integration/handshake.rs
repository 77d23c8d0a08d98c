//! Newer ways to log in.
