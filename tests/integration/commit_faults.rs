//! A fault at each step of a commit.
