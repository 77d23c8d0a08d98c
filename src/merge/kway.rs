//! Merges sorted streams of rows, holding one row of each.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem;

use bytes::Bytes;

use super::{SortKey, encode_key};
use crate::error::{Error, Result};

/// The caller gives each source's first row, and refills the source that it popped before it pops again.
pub struct KWay {
    keys: Vec<SortKey>,
    /// The encoded key of each held row, and its source.
    heap: BinaryHeap<Reverse<(Vec<u8>, usize)>>,
    held: Vec<Option<Bytes>>,
    last_key: Vec<u8>,
    /// The key before the last, whose memory the next push uses.
    spare: Vec<u8>,
}

impl KWay {
    pub fn new(sources: usize, keys: Vec<SortKey>) -> Self {
        let heap = BinaryHeap::with_capacity(sources);
        Self { keys, heap, held: vec![None; sources], last_key: Vec::new(), spare: Vec::new() }
    }

    pub fn push(&mut self, source: usize, row: Bytes) -> Result<()> {
        let Some(slot @ None) = self.held.get_mut(source) else {
            return Err(Error::internal(format!("the merge has no room for a row from source {source}")));
        };
        let mut key = mem::take(&mut self.spare);
        key.clear();
        encode_key(&row, &self.keys, &mut key)?;
        *slot = Some(row);
        self.heap.push(Reverse((key, source)));
        Ok(())
    }

    /// Takes the least row. Among equals it is the lowest source's.
    pub fn pop(&mut self) -> Option<(usize, Bytes)> {
        let Reverse((key, source)) = self.heap.pop()?;
        self.spare = mem::replace(&mut self.last_key, key);
        Some((source, self.held[source].take()?))
    }

    /// The encoded key of the row last popped.
    pub fn last_key(&self) -> &[u8] {
        &self.last_key
    }
}
