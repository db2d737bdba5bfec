//! Memory to register.

use std::ptr;

/// An anonymous mapping that can be replaced in place.
pub struct Memory {
    pub addr: usize,
    pub len: usize,
}

impl Memory {
    pub fn new(len: usize) -> Self {
        let addr = Self::map(0, len, 0);
        Self { addr, len }
    }

    fn map(addr: usize, len: usize, flags: i32) -> usize {
        let (rights, kind) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        // SAFETY: the range is new, or this mapping's own.
        let mapped = unsafe {
            libc::mmap(
                ptr::without_provenance_mut(addr),
                len,
                rights,
                kind | flags,
                -1,
                0,
            )
        };
        assert_ne!(mapped, libc::MAP_FAILED);
        mapped.expose_provenance()
    }

    fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.addr)
    }

    /// Writes a pattern, and returns it.
    pub fn fill(&self, seed: u64) -> Vec<u8> {
        let bytes = pattern(seed, self.len);
        // SAFETY: the mapping is that long, and nothing borrows it.
        unsafe { self.as_ptr().copy_from(bytes.as_ptr(), self.len) };
        bytes
    }

    pub fn bytes(&self) -> Vec<u8> {
        // SAFETY: the mapping is that long, and no transfer is running.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }.to_vec()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.as_ptr().cast(), self.len) };
    }
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
