//! A userfaultfd of the application's own, which puts pages into its memory.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::Step;

const API: usize = 0xAA;
const USER_MODE_ONLY: i32 = 1;
const MODE_WRITE_PROTECT: usize = 2;
const MODE_MINOR: usize = 4;

const REGISTER: u8 = 0;
pub(super) const COPY: u8 = 3;
pub(super) const MOVE: u8 = 5;
const CONTINUE: u8 = 7;
const HANDSHAKE: u8 = 0x3F;

/// It asks for no event, and nothing here faults on its ranges, so it needs no reader.
pub struct ForeignUffd(OwnedFd);

impl ForeignUffd {
    /// Takes a range, and protects none of it.
    pub fn on(addr: usize, len: usize) -> Step<Self> {
        Self::with_mode(addr, len, MODE_WRITE_PROTECT)
    }

    /// Takes a range of shared memory, whose pages are then its to map.
    pub fn gating(addr: usize, len: usize) -> Step<Self> {
        Self::with_mode(addr, len, MODE_MINOR)
    }

    fn with_mode(addr: usize, len: usize, mode: usize) -> Step<Self> {
        let fd = raw!(SYS_userfaultfd(libc::O_CLOEXEC | USER_MODE_ONLY))?;
        // SAFETY: the descriptor is new, so nobody else owns it.
        let uffd = Self(unsafe { OwnedFd::from_raw_fd(fd as i32) });
        uffd.ask(HANDSHAKE, [API, 0, 0])?;
        uffd.ask(REGISTER, [addr, len, mode, 0])?;
        Ok(uffd)
    }

    /// Maps pages that it gates. It fails if they are mapped already.
    pub fn admit(&self, addr: usize, len: usize) -> Step {
        self.ask(CONTINUE, [addr, len, 0, 0])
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
