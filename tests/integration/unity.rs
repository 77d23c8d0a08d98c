//! A transaction on several machines behaves as one.
