//! Waking the domain's thread. It is a pipe, so that `pinfold stat` can ring it too.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use nix::fcntl::OFlag;
use nix::unistd;

pub(crate) struct Doorbell {
    rung: AtomicBool,
    pipe: (OwnedFd, OwnedFd),
}

impl Doorbell {
    pub(super) fn new() -> io::Result<Self> {
        let pipe = unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        Ok(Self {
            rung: AtomicBool::new(false),
            pipe,
        })
    }

    pub(crate) fn ring(&self) {
        if !self.rung.swap(true, SeqCst) {
            // SAFETY: it reads one byte of the string. Unlike `write`, this is no cancellation point.
            unsafe {
                libc::syscall(
                    libc::SYS_write,
                    self.pipe.1.as_raw_fd(),
                    c"".as_ptr(),
                    1usize,
                )
            };
        }
    }

    /// Silences it, ahead of doing what it rang for. Gives the bytes that rang it.
    pub(crate) fn answer(&self) -> [u8; 256] {
        let mut rings = [0; 256];
        let _ = unistd::read(&self.pipe.0, &mut rings);
        self.rung.store(false, SeqCst);
        rings
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.0.as_fd()
    }
}
