//! Free ports, in blocks that no other test, or test process, will take.

use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Below the range that the system gives to outgoing connections.
const FIRST: u16 = 21_000;
const BLOCKS: usize = 125;
const BLOCK: u16 = 8;

/// The ports from `first` to `first + 6`.
pub struct Ports {
    pub first: u16,
    /// Listening on the block's last port is the claim.
    _claim: TcpListener,
}

impl Ports {
    pub fn claim() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let listen = |port| TcpListener::bind(("127.0.0.1", port)).ok();
        let try_next = |_| {
            let block = (std::process::id() as usize + NEXT.fetch_add(1, Ordering::Relaxed)) % BLOCKS;
            let first = FIRST + block as u16 * BLOCK;
            let claim = listen(first + BLOCK - 1)?;
            (first..first + BLOCK - 1).all(|port| listen(port).is_some()).then_some(Self { first, _claim: claim })
        };
        (0..4 * BLOCKS).find_map(try_next).expect("no block of ports is free")
    }

    pub fn http(&self) -> u16 {
        self.first + BLOCK - 2
    }
}
