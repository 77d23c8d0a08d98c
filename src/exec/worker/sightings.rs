//! The machines where rows were last seen. An entry may be lost or wrong.

use std::cell::{Cell, OnceCell};

use crate::placement::MachineId;

/// Of two bytes each.
const ENTRIES: usize = 1 << 20;

/// Each entry has some bits of its row's digest, and the machine's position plus one.
#[derive(Default)]
pub struct Sightings(OnceCell<Box<[Cell<[u8; 2]>]>>);

impl Sightings {
    pub fn get(&self, digest: u64) -> Option<MachineId> {
        let [tag, machine] = self.0.get()?[digest as usize % ENTRIES].get();
        usize::from(machine).checked_sub(1).filter(|_| tag == (digest >> 56) as u8)
    }

    pub fn note(&self, digest: u64, machine: MachineId) {
        let entries = self.0.get_or_init(|| vec![Cell::default(); ENTRIES].into());
        entries[digest as usize % ENTRIES].set([(digest >> 56) as u8, machine as u8 + 1]);
    }
}
