//! Comparing two sets of rows without holding either.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

/// A count and a checksum of rows, in any order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Checksum {
    pub rows: u64,
    sum: u64,
}

impl Checksum {
    pub fn add(&mut self, row: &[u8]) {
        (self.rows, self.sum) = (self.rows + 1, self.sum.wrapping_add(FixedState::default().hash_one(row)));
    }
}
