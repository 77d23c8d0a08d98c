//! Comparing two sets of rows without holding either.

use std::hash::{BuildHasher, Hash};
use std::iter::Sum;
use std::pin::pin;

use foldhash::quality::FixedState;
use futures::{Stream, TryStreamExt};

/// A count and a checksum of rows, in any order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Checksum {
    pub rows: u64,
    sum: u64,
}

impl Checksum {
    pub async fn of<E>(rows: impl Stream<Item = Result<impl AsRef<[u8]>, E>>) -> Result<Self, E> {
        let (mut rows, mut checksum) = (pin!(rows), Self::default());
        while let Some(row) = rows.try_next().await? {
            checksum.add(row.as_ref());
        }
        Ok(checksum)
    }

    pub fn add(&mut self, row: impl Hash) {
        (self.rows, self.sum) = (self.rows + 1, self.sum.wrapping_add(FixedState::default().hash_one(row)));
    }
}

impl Sum for Checksum {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts
            .fold(Self::default(), |all, part| Self { rows: all.rows + part.rows, sum: all.sum.wrapping_add(part.sum) })
    }
}
