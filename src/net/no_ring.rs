//! A system without io_uring can't make a ring, and so doesn't batch.

use std::io;

use super::Batch;

pub(super) enum Ring {}

impl Ring {
    pub fn new() -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn send(&mut self, _: &mut Batch) -> io::Result<()> {
        match *self {}
    }
}
