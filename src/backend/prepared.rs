//! The statements prepared on one connection, shared by all the clients that use it.

use bytes::BytesMut;
use foldhash::HashMap;

use crate::wire::request::{self, Object};

/// Each costs the machine a cached plan, so both their number and their text are bounded.
const MAX_STATEMENTS: usize = 500;
const MAX_BYTES: usize = 8 << 20;

/// Equal for statements that Postgres would prepare alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StatementKey {
    /// Of the text and the parameter types.
    pub digest: u128,
    /// Of the schema and of the settings that parsing depends on.
    pub context: u64,
}

/// A statement's name on the machine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Name([u8; 11]);

impl Name {
    fn new(number: u32) -> Self {
        let mut name = *b"kw_00000000";
        for (place, digit) in name[3..].iter_mut().rev().enumerate() {
            *digit = b"0123456789abcdef"[(number >> (4 * place) & 15) as usize];
        }
        Self(name)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

struct Entry {
    name: Name,
    size: usize,
    last_use: u64,
}

#[derive(Default)]
pub struct Prepared {
    entries: HashMap<StatementKey, Entry>,
    bytes: usize,
    clock: u64,
    named: u32,
    /// To be closed ahead of the next request. Behind an error, a Close would be skipped.
    evicted: Vec<Name>,
}

impl Prepared {
    pub fn get(&mut self, key: StatementKey) -> Option<Name> {
        self.clock += 1;
        let entry = self.entries.get_mut(&key)?;
        entry.last_use = self.clock;
        Some(entry.name)
    }

    pub fn add(&mut self, key: StatementKey, size: usize) -> Name {
        while (self.entries.len() >= MAX_STATEMENTS || self.bytes + size > MAX_BYTES)
            && let Some((&oldest, _)) = self.entries.iter().min_by_key(|(_, entry)| entry.last_use)
        {
            self.remove(oldest);
        }
        self.named = self.named.wrapping_add(1);
        let name = Name::new(self.named);
        self.entries.insert(key, Entry { name, size, last_use: self.clock });
        self.bytes += size;
        name
    }

    pub fn remove(&mut self, key: StatementKey) {
        if let Some(entry) = self.entries.remove(&key) {
            self.bytes -= entry.size;
            self.evicted.push(entry.name);
        }
    }

    pub fn clear(&mut self) {
        self.evicted.extend(self.entries.drain().map(|(_, entry)| entry.name));
        self.bytes = 0;
    }

    pub fn close_evicted(&mut self, out: &mut BytesMut) {
        self.evicted.drain(..).for_each(|name| request::close(out, Object::Statement, name.as_bytes()));
    }
}
