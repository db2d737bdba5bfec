//! A userfaultfd of the application's own, which puts pages into its memory.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::Step;

const API: usize = 0xAA;
const USER_MODE_ONLY: i32 = 1;
const MODE_WRITE_PROTECT: usize = 2;

pub(super) const COPY: u8 = 3;
pub(super) const MOVE: u8 = 5;

pub(super) struct ForeignUffd(OwnedFd);

impl ForeignUffd {
    /// It asks for no event and protects nothing, so it needs no reader.
    pub(super) fn on(addr: usize, len: usize) -> Step<Self> {
        let fd = raw!(SYS_userfaultfd(libc::O_CLOEXEC | USER_MODE_ONLY))?;
        // SAFETY: the descriptor is new, so nobody else owns it.
        let uffd = Self(unsafe { OwnedFd::from_raw_fd(fd as i32) });
        uffd.ask(0x3F, [API, 0, 0])?;
        uffd.ask(0, [addr, len, MODE_WRITE_PROTECT, 0])?;
        Ok(uffd)
    }

    /// `UFFDIO_COPY` or `UFFDIO_MOVE`.
    pub(super) fn fill(&self, how: u8, to: usize, from: usize, len: usize) -> Step {
        self.ask(how, [to, from, len, 0, 0])
    }

    fn ask<const WORDS: usize>(&self, number: u8, words: [usize; WORDS]) -> Step {
        let mut words = words.map(|word| word as u64);
        let code = nix::request_code_readwrite!(API, number, size_of_val(&words));
        raw!(SYS_ioctl(self.0.as_raw_fd(), code, words.as_mut_ptr())).map(drop)
    }
}
