//! Sending on many sockets in one system call, through io_uring.

use std::io;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, Probe, opcode, types};
use nix::libc::{MSG_DONTWAIT, MSG_NOSIGNAL};

use super::{Batch, MAX_WRITES};

pub(super) struct Ring(IoUring);

impl Ring {
    pub fn new() -> io::Result<Self> {
        // These flags need Linux 6.1, and so rule out the kernels that would hand a send to another thread.
        let ring = IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(MAX_WRITES as u32)?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if probe.is_supported(opcode::Send::CODE) { Ok(Self(ring)) } else { Err(io::ErrorKind::Unsupported.into()) }
    }

    /// Takes what was sent off each write. No send waits for room. After an error, drop the ring.
    pub fn send(&mut self, batch: &mut Batch) -> io::Result<()> {
        let (mut queue, mut waiting) = (self.0.submission(), 0);
        for (place, (writer, rest)) in batch.writes.iter().enumerate() {
            let socket = types::Fd(writer.half.as_ref().as_raw_fd());
            let send = opcode::Send::new(socket, batch.bytes[rest.clone()].as_ptr(), rest.len() as u32);
            let send = send.flags(MSG_DONTWAIT | MSG_NOSIGNAL).build().user_data(place as u64);
            // SAFETY: the batch keeps the socket and the bytes until every send has completed, or they are leaked.
            waiting += usize::from(unsafe { queue.push(&send) }.is_ok());
        }
        drop(queue);
        while waiting > 0 {
            match self.0.submit_and_wait(waiting) {
                Err(cause) if cause.kind() != io::ErrorKind::Interrupted => {
                    // What has been sent is unknown, so none of these streams can go on.
                    for (writer, _) in &batch.writes {
                        writer.cut();
                        writer.catch_up();
                    }
                    std::mem::forget(std::mem::take(batch));
                    return Err(cause);
                }
                _ => {}
            }
            for done in self.0.completion() {
                batch.writes[done.user_data() as usize].1.start += usize::try_from(done.result()).unwrap_or(0);
                waiting -= 1;
            }
        }
        Ok(())
    }
}
