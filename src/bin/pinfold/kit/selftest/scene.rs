//! The buffer that a case changes.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use pinfold::{Access, Domain, Nic};

use super::actors::{Child, Sleeper};
use super::foreign::ForeignUffd;
use super::memory::Memory::{self, ReadSharedFile};
use super::step::{Step, skip};

/// The pages of a buffer.
pub(super) const PAGES: usize = 8;

/// A buffer, and all that a case needs around it.
pub(super) struct Scene {
    pub(super) addr: usize,
    pub(super) len: usize,
    /// The length of the mapping that starts with the buffer.
    pub(super) mapped: usize,
    /// The block from `malloc` that holds the buffer.
    pub(super) block: Range<usize>,
    pub(super) file: Option<File>,
    pub(super) child: Option<Child>,
    pub(super) sleeper: Option<Sleeper>,
    pub(super) foreign: Option<ForeignUffd>,
    pub(super) cache: (Domain, Nic),
    pub(super) memory: Memory,
    /// The mapping's flags.
    pub(super) flags: i32,
    /// Inaccessible address space on both sides, for cases to move and grow into.
    pub(super) reserved: Range<usize>,
}

impl Scene {
    pub(super) fn allocate(size: usize) -> Step<Range<usize>> {
        match call!(malloc(size))? {
            0 => skip("malloc found no memory"),
            block => Ok(block..block + size),
        }
    }

    pub(super) fn fd(&self) -> i32 {
        self.file.as_ref().map_or(-1, File::as_raw_fd)
    }

    pub(super) fn access(&self) -> Access {
        match self.memory.is_only_read() {
            true => Access::REMOTE_READ,
            false => Access::REMOTE_READ | Access::REMOTE_WRITE,
        }
    }

    /// The buffer as the process sees it.
    pub(super) fn bytes(&self) -> Vec<u8> {
        // SAFETY: the buffer is mapped, and nothing writes it while the slice lives.
        unsafe { std::slice::from_raw_parts(self.addr as *const u8, self.len) }.to_vec()
    }

    pub(super) fn write(&self, byte: u8) -> Step {
        if self.memory == ReadSharedFile {
            return self.write_file(byte);
        }
        // SAFETY: the buffer is mapped and writable, and no reference points into it.
        unsafe { (self.addr as *mut u8).write_bytes(byte, self.len) };
        Ok(())
    }

    pub(super) fn write_file(&self, byte: u8) -> Step {
        let bytes = vec![byte; self.len];
        call!(pwrite(self.fd(), bytes.as_ptr(), self.len, 0)).map(drop)
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        let _ = call!(munmap(self.reserved.start, self.reserved.len()));
        // SAFETY: the block is null or came from `malloc`, and is not used again.
        unsafe { libc::free(self.block.start as _) };
    }
}
